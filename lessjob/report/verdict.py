"""The verdict on a ranking. The thresholds are heuristics, documented in docs/report.md.

Diagnostics can show that a ranking is unreliable, but never that the pool has the behaviour: every ranking
has a top. Only an evaluation gives the status `good`.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lessjob.report.evaluation import Comparison, Evidence, find_strongest_evidence
from lessjob.report.wording import Finding, Status, signed, some

Diagnostics = Mapping[str, Any]

FEWEST_ROWS = 30  # in a smaller pool, a correlation is mostly noise
FEWEST_IN_TOP = 10  # and so is a share of a smaller top
COHESION = 0.005  # the most draws of pool rows that may be as alike as a subtask's targets are
CONTROL_EXCESS = (0.2, 0.5)  # the share of the way from chance to full overlap at which it is mixed, and bad
LENGTH = (0.3, 0.6)  # likewise, of |Spearman|
AGREEMENT = (0.7, 0.4)
ON_SUBJECT = 0.8  # the closeness, of the targets and of the top rows, from which they share a subject
ALIKE = 0.8  # the Spearman correlation above which two subtasks are pointed out

TOO_FEW_ROWS, TOO_FEW_TARGETS, NOT_TESTED = "Too few rows", "Too few targets", "Not tested"
UNTRAINED = "The model's weights look random, so this ranking says nothing of what a trained model learns."
UNVERIFIED = "Unverified: the top rows may not have the behaviour."
NO_MATCHES = "No matches."
EARLIER_WARMUP = (
    "The warmup was made from an earlier version of this pool, so a new store may give other scores."
)
_FAILURES = {
    "cohesion": "target cohesion is low",
    "control": "the control set gives much the same top rows",
    "length": "scores largely follow answer length",
    "checkpoints": "the checkpoints disagree",
}
_ANSWERS: Mapping[Status, str] = {"passed": "Passed", "mixed": "Warning", "bad": "Failed"}
_EVALUATION_ANSWERS: Mapping[Status, str] = {
    "bad": "Worse than random",
    "mixed": "Inconclusive",
    "unknown": "Inconclusive",
    "good": "Better than random",
}


class Verdict(NamedTuple):
    status: Status
    headline: str
    caveats: Sequence[str]  # sentences that qualify the headline
    findings: Mapping[str, Finding]
    evidence: Sequence[Evidence]


def build_verdict(checks: Diagnostics, method: str, comparisons: Sequence[Comparison]) -> Verdict:
    """Grade a ranking's diagnostics and evaluations.

    Args:
        checks: The content of the method's diagnostics.json.
        method: The scoring method.
        comparisons: Entries of evaluation.json, newest first.

    Returns:
        The verdict. Its status is `good` only if an evaluation beat random rows and no check objects.
    """
    evidence = find_strongest_evidence(method, comparisons)
    findings = {"evaluation": _grade_evaluation(evidence), **_grade_diagnostics(checks)}
    status, headline = _build_headline(checks, findings, evidence)
    caveats = _list_caveats(checks, findings, evidence)
    if status == "good" and checks["untrained"] is None:
        status = "unknown"
        caveats.append("The model was not checked for random weights. Run the job again to check it.")
    return Verdict(status, headline, caveats, findings, evidence)


def _grade_diagnostics(checks: Diagnostics) -> dict[str, Finding]:
    if unmatched := checks["unmatched_subtasks"]:
        is_total = len(unmatched) == len(checks["top_by_subtask"])
        message = f"Subtasks for which no pool row scores above 0: {some(unmatched)}."
        findings = {
            "matches": Finding("Keyword matches", "bad" if is_total else "mixed", "No matches", message)
        }
        if is_total:  # every other figure would describe the order of the ids
            return findings
    else:
        findings = {}
    has_rows, has_top = checks["rows"] >= FEWEST_ROWS, checks["k"] >= FEWEST_IN_TOP
    for name, finding, has_enough_rows in (
        ("cohesion", _grade_cohesion(checks), has_rows),
        ("control", _grade_control(checks), has_top),
        ("dominance", _grade_dominance(checks), has_top),
        ("length", _grade_length(checks), has_rows),
        ("checkpoints", _grade_checkpoints(checks), has_rows),
    ):
        if finding and (has_enough_rows or finding.status == "unknown"):
            findings[name] = finding
        elif finding:
            findings[name] = finding._replace(status="unknown", answer=TOO_FEW_ROWS)
    return findings


def _build_headline(
    checks: Diagnostics, findings: Mapping[str, Finding], evidence: Sequence[Evidence]
) -> tuple[Status, str]:
    if checks["untrained"]:
        return "bad", UNTRAINED
    if "matches" in findings and findings["matches"].status == "bad":
        return "bad", NO_MATCHES
    conclusions = " ".join(own.format_conclusion() for own in evidence)
    evaluation_status = findings["evaluation"].status
    failures = " and ".join(_FAILURES[name] for name in _find_checks(findings, "bad"))
    if failures and any(own.status == "good" for own in evidence):
        return "bad" if evaluation_status == "bad" else "mixed", f"{conclusions} However, {failures}."
    if failures:
        return "bad", f"This ranking is unreliable: {failures}."
    if evaluation_status in ("good", "unknown") and _find_checks(findings, "mixed"):
        return "mixed", conclusions or UNVERIFIED
    return evaluation_status, conclusions or UNVERIFIED


def _find_checks(findings: Mapping[str, Finding], status: Status) -> list[str]:
    """Return the names of the checks with `status` that affect the verdict. Subtask balance does not."""
    return [name for name in ("matches", *_FAILURES) if name in findings and findings[name].status == status]


def _list_caveats(
    checks: Diagnostics, findings: Mapping[str, Finding], evidence: Sequence[Evidence]
) -> list[str]:
    caveats = []
    if len(checks["unmatched_subtasks"]) == len(checks["top_by_subtask"]):
        return [findings["matches"].evidence]
    if not any(own.status == "good" for own in evidence):
        caveats.append(
            "A ranking has a top even if no row has the behaviour. Read the rows, or evaluate them."
        )
    if warnings := [findings[name].title.lower() for name in _find_checks(findings, "mixed")]:
        caveats.append(f"Warnings: {', '.join(warnings)}.")
    for answer in (TOO_FEW_TARGETS, TOO_FEW_ROWS):
        if titles := [finding.title.lower() for finding in findings.values() if finding.answer == answer]:
            caveats.append(f"{answer} to test {', '.join(titles)}.")
    return caveats


def on_subject(checks: Diagnostics) -> list[str]:
    """The subtasks whose targets share a subject with each other and with their top rows."""
    found = [name for name, closeness in checks["subject"].items() if min(closeness.values()) >= ON_SUBJECT]
    found = [name for name in found if name not in checks["unmatched_subtasks"]]
    return found if checks["rows"] >= FEWEST_ROWS else []


def describe_data(checks: Diagnostics) -> list[str]:
    """Give a sentence for each way in which rows were skipped, truncated or scored unusually."""
    notes = []
    for role, counts in checks["data"].items():
        outcomes = {
            "skipped (see skipped.jsonl)": counts["skipped"],
            "labelled false, so their scores are negated": counts.get("unwanted", 0),
            "truncated at maxSeqLen": counts["truncated"] if role != "pool" else 0,
            "with parts that the chat template drops": counts["partly_unrendered"],
        }
        if parts := [f"{count:,} {outcome}" for outcome, count in outcomes.items() if count]:
            notes.append(f"Of {counts['read']:,} {role} rows: {', '.join(parts)}.")
    if (partial := checks["partially_read"])["rows"]:
        hidden_count = partial["rows"] - len(partial["ids"])
        names = ", ".join(partial["ids"]) + (f" and {hidden_count:,} more" if hidden_count else "")
        notes.append(f"Pool rows that this method read only up to maxSeqLen: {partial['rows']:,} ({names}).")
    if checks["duplicates"]:
        notes.append(
            f"Pool rows that repeat a target or a held-out row: {checks['duplicates']:,} "
            "(see duplicates.jsonl). select skips them, and select --exclude can remove them."
        )
    if checks["warmup_of_another_pool"]:
        notes.append(EARLIER_WARMUP)
    return notes


def subject_warning(subtasks: Sequence[str]) -> str:
    return f"The targets of {some(subtasks)} share a subject, and their top rows are on it too."


def disagreement(checks: Diagnostics, method: str) -> str:
    """Which method's top rows are least like this one's."""
    overlaps = checks["agreement"]["top_overlap"]
    other = min(overlaps, key=overlaps.get)
    if overlaps[other] >= 0.5:
        return f"Every method shares at least half of its top rows with {method}."
    return (
        f"{method} and {other} disagree most: they share {overlaps[other]:.0%} of their top rows. "
        "Switch between them to compare."
    )


def _grade_value(title: str, value: float, limits: tuple[float, float], evidence: str) -> Finding:
    """Grade `value` against `limits`, the thresholds for a warning and for a failure."""
    direction = 1 if limits[0] < limits[1] else -1
    status = [*_ANSWERS][sum(direction * value > direction * limit for limit in limits)]
    return Finding(title, status, _ANSWERS[status], evidence)


def _grade_cohesion(checks: Diagnostics) -> Finding:
    title, p_values = "Target cohesion", checks["cohesion"]
    if p_values is None:
        return Finding(title, "unknown", NOT_TESTED, "Add activations to the job's methods to test it.")
    untested = [name for name, p_value in p_values.items() if p_value is None]
    low = [f"{name} (p = {p_value:.2g})" for name, p_value in p_values.items() if (p_value or 0) > COHESION]
    if not untested and not low:
        evidence = (
            "Each subtask's targets are more similar to each other than random pool rows are "
            f"(p ≤ {max(p_values.values()):.2g}). This tests the targets only."
        )
        return Finding(title, "passed", _ANSWERS["passed"], evidence)
    sentences = [f"Target cohesion is low for {some(low)}."] if low else []
    if untested:
        sentences.append(f"The test needs 3 targets per subtask, and there are fewer for {some(untested)}.")
    evidence = " ".join([*sentences, "Add examples or pairs."])
    if len(untested) == len(p_values):
        return Finding(title, "unknown", TOO_FEW_ROWS if checks["rows"] < 3 else TOO_FEW_TARGETS, evidence)
    status: Status = "mixed" if len(untested) + len(low) < len(p_values) else "bad"
    return Finding(title, status, _ANSWERS[status], evidence)


def _grade_control(checks: Diagnostics) -> Finding:
    title = "Control overlap"
    if not (control := checks["control"]):
        return Finding(
            title, "unknown", NOT_TESTED, "Add unrelated rows as the job's control, and run again."
        )
    if not control["has_matches"]:
        return Finding(title, "unknown", NOT_TESTED, "No pool row has a keyword of the control set.")
    overlap, chance = control["overlap"]["balanced"], control["chance"]
    evidence = (
        f"The control set's top {checks['k']:,} shares {overlap:.0%} of these rows; chance is {chance:.0%}."
    )
    excess = (overlap - chance) / (1 - chance) if chance < 1 else 0
    return _grade_value(title, excess, CONTROL_EXCESS, evidence)


def _grade_dominance(checks: Diagnostics) -> Finding | None:
    title, shares = "Subtask balance", checks["top"]["max"]["subtask_shares"]
    if len(shares) == 1:
        return None
    name, even = max(shares, key=shares.get), 1 / len(shares)
    evidence = (
        f"By the rule max, {name} takes {shares[name]:.0%} of the top {checks['k']:,}; "
        f"an even share is {even:.0%}."
    )
    status: Status = "passed" if shares[name] <= (1 + even) / 2 else "mixed"
    if status == "mixed":
        evidence += " The default rule, balanced, is not affected."
    return Finding(title, status, _ANSWERS[status], evidence + _describe_correlated_subtasks(checks))


def _describe_correlated_subtasks(checks: Diagnostics) -> str:
    """Name the most correlated pair above `ALIKE`. It is not graded: related behaviours correlate."""
    pair = max(checks["agreement"]["subtasks"], key=lambda pair: pair["spearman"] or 0)
    if (pair["spearman"] or 0) <= ALIKE:
        return ""
    return (
        f" {pair['a']} and {pair['b']} are highly correlated (Spearman {signed(pair['spearman'])}). "
        "If they are unrelated, both may be matching an answer format."
    )


def _grade_length(checks: Diagnostics) -> Finding:
    title = "Length bias"
    known = {name: rho for name, rho in checks["length_spearman"]["subtasks"].items() if rho is not None}
    if not known:
        return Finding(title, "unknown", NOT_TESTED, "The rows' lengths, or their scores, are all equal.")
    name = max(known, key=lambda subtask: abs(known[subtask]))
    evidence = f"Spearman correlation of score with supervised tokens is {signed(known[name])}"
    evidence += f" for {name}, the strongest." if len(known) > 1 else "."
    finding = _grade_value(title, abs(known[name]), LENGTH, evidence)
    # Some subtask of many will always follow length, as when its own kind of rows is short.
    if finding.status == "bad" and statistics.median_high(map(abs, known.values())) <= LENGTH[1]:
        return finding._replace(status="mixed", answer=_ANSWERS["mixed"])
    return finding


def _grade_checkpoints(checks: Diagnostics) -> Finding | None:
    known = [pair["spearman"] for pair in checks["agreement"]["checkpoints"] if pair["spearman"] is not None]
    if not known:
        return None
    evidence = f"The lowest Spearman correlation between two checkpoints is {signed(min(known))}."
    return _grade_value("Checkpoint agreement", min(known), AGREEMENT, evidence)


def _grade_evaluation(evidence: Sequence[Evidence]) -> Finding:
    """Grade by the worse of the results for selection and for removal."""
    title = "Evaluation"
    if not evidence:
        message = "lessjob evaluate fine-tunes with or without the top rows, and compares with random rows."
        return Finding(title, "unknown", NOT_TESTED, message)
    status = min((own.status for own in evidence), key=[*_EVALUATION_ANSWERS].index)
    details = " ".join(own.format_details() for own in evidence)
    if status == "good" and any(own.get_subtasks("bad") for own in evidence):
        return Finding(title, "mixed", "Better on average", details)
    return Finding(title, status, _EVALUATION_ANSWERS[status], details)
