"""A comparison of arms, as tables and sentences. The terminal and the page both show these."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lessjob.report.wording import Status, counted, printable, signed, some

Comparison = Mapping[str, Any]  # an entry of evaluation.json
Arm = Mapping[str, Any]

TOWARDS = {"loss": -1, "margin": 1, "exact": 1}  # how each moves as a model learns the held-out answers
MEANINGS = {
    "loss": "The loss is lower the likelier the held-out answers are.",
    "margin": "The margin is log p(chosen) − log p(rejected): how much the model prefers the chosen answers.",
    "exact": "The exact share is of the held-out answers that greedy decoding gives word for word.",
}
_QUANTITIES = {"loss": "the held-out loss", "margin": "the behaviour", "exact": "the held-out exact share"}


class Evidence(NamedTuple):
    """One arm's result against its random control, by the first metric of its comparison."""

    comparison: Comparison
    arm: Arm

    @property
    def metric(self) -> str:
        return str(self.comparison["metrics"][0])

    @property
    def difference(self) -> Mapping[str, Any]:
        return _difference(self.arm, self.arm["control"], self.metric)

    @property
    def seed_count(self) -> int:
        return len(self.arm["rows"])

    @property
    def status(self) -> Status:
        """That of the mean over subtasks."""
        return self._grade_difference(self.difference)

    def get_subtasks(self, status: Status) -> list[str]:
        """Return the held-out subtasks whose own difference has this `status`."""
        return [
            name
            for name, own in self.difference["per_subtask"].items()
            if self._grade_difference(own) == status
        ]

    def format_conclusion(self) -> str:
        """State what was done to which rows, and what it changed relative to random rows."""
        arm, rows = self.arm, counted(self.arm["chosen"], "row")
        action = "removing" if arm["without"] else "training on"
        source = arm["family"].removeprefix("without:")
        if source.startswith("file:"):
            treatment = f"{action} the {rows} of {source.removeprefix('file:')}"
        else:
            treatment = f"{action} the {'bottom' if source.startswith('bottom:') else 'top'} {rows}"
        if arm.get("outdated"):
            return "Outdated: the ranking has changed, and these options now select other rows."
        baseline = f"{action} {counted(arm['chosen'], 'random row')}"
        if self.status == "unknown":
            missing = "seeds" if self.seed_count < 2 else "held-out rows"
            return f"Inconclusive: too few {missing} to compare {treatment} with {baseline}."
        if self.status == "mixed":
            return f"Inconclusive: {treatment} did not differ significantly from {baseline}."
        change = f"{'raised' if self._expected_sign > 0 else 'lowered'} {_QUANTITIES[self.metric]}"
        degree = "more" if self.status == "good" else "less"
        return f"{treatment[0].upper()}{treatment[1:]} {change} {degree} than {baseline}."

    def format_details(self) -> str:
        """Give the difference with its interval, and the subtasks for which the conclusion does not hold."""
        sentences = [_sentence(self.arm, self.difference)]
        if self.status == "good" and (others := self.get_subtasks("mixed") + self.get_subtasks("unknown")):
            sentences.append(f"By subtask, it is not significant for {some(others)}.")
        if self.status != "bad" and (worse := self.get_subtasks("bad")):
            sentences.append(f"Random rows did significantly better for {some(worse)}.")
        return " ".join(sentences)

    @property
    def _expected_sign(self) -> int:
        return int(TOWARDS[self.metric] * self.arm["expects"])

    def _grade_difference(self, difference: Mapping[str, Any]) -> Status:
        if not difference["real"]:
            return "mixed" if difference["interval"] else "unknown"
        return "good" if difference["mean"] * self._expected_sign > 0 else "bad"


def find_strongest_evidence(method: str, comparisons: Sequence[Comparison]) -> list[Evidence]:
    """Find the strongest result for training on the top rows of `method`, and for removing them.

    A repeat of an experiment with more seeds replaces it. Of different experiments, a significant result
    outranks an inconclusive one, whichever way it went; then more seeds do, and then the newer.

    Args:
        method: The scoring method whose arms count.
        comparisons: Entries of evaluation.json, newest first.

    Returns:
        At most one result for each direction. One without an interval is omitted if the other has one.
    """
    strongest = []
    for prefix in (f"{method}:", f"without:{method}:"):
        by_experiment: dict[str, Evidence] = {}
        for comparison in comparisons:
            if evidence := _find_evidence(comparison, prefix):
                recipe = sorted(comparison["training"].items()), comparison["model"], evidence.metric
                key = repr((evidence.arm["family"], evidence.arm["chosen"], recipe))
                if key not in by_experiment or evidence.seed_count > by_experiment[key].seed_count:
                    by_experiment[key] = evidence
        if by_experiment:
            strongest.append(
                max(by_experiment.values(), key=lambda own: (bool(own.difference["real"]), own.seed_count))
            )
    return [evidence for evidence in strongest if evidence.status != "unknown"] or strongest


def _find_evidence(comparison: Comparison, prefix: str) -> Evidence | None:
    """Find the arm whose label starts with `prefix`, preferring `balanced`, at its recommended size."""
    arms = [arm for arm in comparison["arms"] if arm["arm"].startswith(prefix) and arm["control"]]
    if not arms:
        return None
    family = min(arms, key=lambda arm: arm["family"] != f"{prefix}balanced")["family"]
    sizes = {arm["arm"]: arm for arm in arms if arm["family"] == family}
    arm = sizes[comparison["enough"].get(family) or [*sizes][-1]]
    return None if arm.get("outdated") else Evidence(comparison, arm)


def format_conclusions(comparison: Comparison) -> list[str]:
    """Give the conclusion for each arm that has a random control."""
    arms = (arm for arm in comparison["arms"] if arm["control"])
    return [f"{arm['arm']}: {Evidence(comparison, arm).format_conclusion()}" for arm in arms]


def caption(comparison: Comparison) -> str:
    training, seeds = comparison["training"], max(len(arm["rows"]) for arm in comparison["arms"])
    return (
        f"{counted(sum(comparison['heldout_rows'].values()), 'held-out row')}, after "
        + (f"training {comparison['model']} for " if comparison["model"] else "")
        + f"{counted(training['epochs'], 'epoch')} at batch {training['batchSize']}, lr {training['lr']:g}; "
        + (f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed")
    )


def table(comparison: Comparison, metric: str) -> list[list[str]]:
    """The header, then a line for each arm."""
    subtasks = comparison["arms"][0]["metrics"][metric]["per_subtask"]
    lines = [["arm", "rows", "supervised tokens", f"mean {metric}", "vs random", *subtasks]]
    for arm in comparison["arms"]:
        sizes = [f"{statistics.fmean(arm[key]):,.0f}" for key in ("rows", "supervised_tokens")]
        found, change = arm["metrics"][metric], ""
        if arm["control"]:
            difference = _difference(arm, arm["control"], metric)["mean"]
            change = signed(arm["against_random"], ".1%") if metric == "loss" else signed(difference, ".3f")
        lines.append(
            [arm["arm"], *sizes, _spread(found), change, *map(_spread, found["per_subtask"].values())]
        )
    return lines


def sentences(comparison: Comparison, metric: str) -> list[str]:
    """One for each difference."""
    return [
        _sentence(arm, d) for arm in comparison["arms"] for d in arm["differences"] if d["metric"] == metric
    ]


def how_many(comparison: Comparison) -> list[str]:
    """For each arm with several sizes, the answer to "how many rows should I take?"."""
    answers = []
    for family, label in comparison["enough"].items():
        sizes = [arm for arm in comparison["arms"] if arm["family"] == family]
        arm = next(arm for arm in sizes if arm["arm"] == label)
        advice = f"By {family}, {'remove' if arm['without'] else 'take'} {counted(arm['chosen'], 'row')}"
        if arm.get("outdated"):
            continue
        if Evidence(comparison, arm).status != "good":
            answers.append(f"By {family}, no size is recommended: the best is no clear win over random rows.")
        elif arm["chosen"] == max(size["chosen"] for size in sizes):
            answers.append(f"{advice}: no smaller size did as well. A larger one is untested.")
        else:
            answers.append(f"{advice}: no other size is significantly better.")
    return answers


def as_text(comparison: Comparison) -> str:
    parts = []
    for metric in comparison["metrics"]:
        lines = [list(map(printable, line)) for line in table(comparison, metric)]
        if len(lines) < len(lines[0]):  # on a terminal, whichever there are more of go down the page
            lines = [list(line) for line in zip(*lines, strict=True)]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        parts += [
            "",
            *("   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines),
        ]
        parts += ["", MEANINGS[metric], *map(printable, sentences(comparison, metric))]
    if answers := format_conclusions(comparison) + how_many(comparison):
        parts += ["", *map(printable, answers)]
    return "\n".join([printable(caption(comparison)), *(f"  {line}".rstrip() for line in parts)])


def _difference(arm: Arm, other: str, metric: str) -> Mapping[str, Any]:
    return dict(next(d for d in arm["differences"] if (d["against"], d["metric"]) == (other, metric)))


def _sentence(arm: Arm, difference: Mapping[str, Any]) -> str:
    name = "exact share" if difference["metric"] == "exact" else difference["metric"]
    change = signed(difference["mean"], ".3f")
    claim = f"Against {difference['against']}, {arm['arm']} changes the {name} by {change}"
    direction = "higher" if TOWARDS[difference["metric"]] * arm["expects"] > 0 else "lower"
    goal = f"For this arm, {direction} is better."
    if not difference["interval"]:
        return f"{claim} (a confidence interval needs two seeds and two held-out rows). {goal}"
    low, high = (signed(end, ".3f") for end in difference["interval"])
    significance = "significant" if difference["real"] else "not significant"
    return f"{claim} (95% interval {low} to {high}, {significance}). {goal}"


def _spread(found: Mapping[str, Any]) -> str:
    return f"{found['mean']:.3f}".replace("-", "−") + (
        "" if found["spread"] is None else f" ± {found['spread']:.3f}"
    )
