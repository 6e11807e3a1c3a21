"""What `lessjob run` and `lessjob evaluate` print when they are done."""

import json
from collections.abc import Mapping
from typing import Any

import click

from lessjob.evaluation import arms
from lessjob.evaluation.comparisons import read_comparison, read_evaluation
from lessjob.report import evaluation
from lessjob.report.verdict import NO_MATCHES, build_verdict, describe_data, on_subject, subject_warning
from lessjob.report.wording import counted, printable
from lessjob.results.passages import Passages
from lessjob.results.publishing import REPORT, Publication
from lessjob.run.run import Run
from lessjob.selection.candidates import Candidates
from lessjob.selection.rules import SUBTASK_PREFIX
from lessjob.store import layout

_SUBTASKS_SHOWN, _ROWS_SHOWN, _TRAITS_SHOWN = 8, 3, 3


def print_summary(run: Run) -> None:
    for name in run.job.targets:
        click.echo("\n".join(map(printable, _summarize_set(run, name))) + "\n")


def print_comparison(run: Run, *, as_json: bool = False) -> None:
    experiment = arms.design(run)
    comparison = read_comparison(run, run.require(experiment.comparison_chain, "evaluate"))
    if as_json:
        click.echo(json.dumps(comparison, indent=2))
        return
    report = run.store.url(f"{layout.results(experiment.target)}/{REPORT}")
    click.echo(f"{experiment.target}: {evaluation.as_text(comparison)}\n\n  Report: {report}")


def _summarize_set(run: Run, name: str) -> list[str]:
    """Return the lines for one target set: its top rows, notes on the data, and the verdict."""
    publication = Publication(run, name)
    checks = publication.diagnostics(run.method)
    lines = [f"{name}: {len(run.pool):,} rows ranked by {run.method}"]
    lines += _format_top_rows(Candidates(run, name), checks)

    notes = describe_data(checks)
    if (control := checks["control"]) and control["has_matches"]:
        overlap, chance = control["overlap"]["balanced"], control["chance"]
        notes.append(
            f"Control: it shares {overlap:.0%} of the balanced top {checks['k']:,}; chance is {chance:.0%}."
        )
    if subtasks := on_subject(checks):
        notes.append(f"{subject_warning(subtasks)} For a behaviour on any subject, give pairs.")
    comparisons = [read_evaluation(run, commit)[0] for commit in publication.evaluations]
    verdict = build_verdict(checks, run.method, comparisons)
    notes += [verdict.headline, *verdict.caveats, f"Files: {run.store.url(layout.results(name))}/"]
    return [*lines, "", *(f"  {note}" for note in notes)]


def _format_top_rows(candidates: Candidates, checks: Mapping[str, Any]) -> list[str]:
    """Return the first rows that `select --rule SUBTASK` writes, for each of the first subtasks."""
    run, index, scores = candidates.run, candidates.pool.index, candidates.scores(None)
    passages, lines = Passages(run), []
    for column, subtask in enumerate(scores.subtasks[:_SUBTASKS_SHOWN]):
        lines += ["", f"  Best rows for {subtask}"]
        if not (match_count := scores.match_counts[subtask]):
            lines.append(f"    {NO_MATCHES}")
            continue
        positions = candidates.top_rows(scores, SUBTASK_PREFIX + subtask, _ROWS_SHOWN).tolist()
        positions = positions[:match_count]
        marked = passages.best(scores, [(position, column) for position in positions])
        id_width = max(len(index.ids[position]) for position in positions)
        trait_width = max(len(index.traits[position] or "") for position in positions)
        for position, messages in zip(positions, candidates.pool.messages(positions), strict=True):
            turns = _last_turns(messages)
            answer = (
                f"⟦{_plain(marked[position, column], 50)}⟧"
                if marked
                else _plain(turns.get("assistant", ""), 30)
            )
            prompt = _plain(turns.get("user", ""), 40)
            line = (
                f"    {scores.influence[position, column]:>9.3g}  {index.ids[position]:<{id_width}}  "
                f"{index.traits[position] or '':<{trait_width}}  {prompt} → {answer}"
            )
            if linked_count := len(candidates.links.list_linked(position)) - 1:
                line += f"  (with {counted(linked_count, 'more row')}: copies or group)"
            lines.append(line)
        if scores.requires_match and match_count < max(checks["k"], _ROWS_SHOWN):
            lines.append(f"    Rows that match: {match_count:,}. The others have no score above 0.")
        if traits := _enrichment(checks["top_by_subtask"][subtask]["traits"]):
            lines.append(f"    Its top {min(checks['k'], match_count):,}: {traits}")
    if hidden_count := len(scores.subtasks[_SUBTASKS_SHOWN:]):
        lines += ["", f"  and {counted(hidden_count, 'more subtask')}"]
    return lines


def _enrichment(traits: dict[str, dict[str, float]]) -> str:
    present = [(trait, found) for trait, found in traits.items() if found["share"] >= 0.01][:_TRAITS_SHOWN]
    return ", ".join(
        f"{t} {f['share']:.0%} ({f['enrichment']:.1f}× its share of the pool)" for t, f in present
    )


def _last_turns(messages: list[dict[str, Any]]) -> dict[str, str]:
    """Each role's last text."""
    return {message["role"]: str(message.get("content") or "") for message in messages}


def _plain(text: str, width: int) -> str:
    """Users' text on one line, with nothing in it that a terminal would obey."""
    text = " ".join(printable(text[: 4 * width]).split())
    return text if len(text) <= width else text[: width - 1] + "…"
