"""Gather what a set's report shows. Equal runs give equal pages, apart from the store's location."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np

from lessjob.data.record import split_origin
from lessjob.data.writers import WRITERS
from lessjob.errors import JobError
from lessjob.explaining.explain import MODULES, for_report
from lessjob.job.selection import Choice
from lessjob.report import table
from lessjob.report.evaluation import Comparison
from lessjob.report.facts import Ends, EvaluationConfig, Facts, ListedRow, MethodFacts, ScoreView
from lessjob.report.figures import ranks
from lessjob.report.page import render
from lessjob.results.files import Ranked, Results
from lessjob.run.inputs import locations, sets_of
from lessjob.run.run import Run
from lessjob.scoring.coverage import find_partially_read_rows
from lessjob.scoring.scorer import scorer_of
from lessjob.selection.rules import SUBTASK_PREFIX

_RULES = ("balanced", "max")
_MAX_PASSAGES = 10_000  # per view. Above it, a row has only the passages of the lists that it is in.


def report(results: Results, evaluations: Sequence[tuple[Comparison, EvaluationConfig | None]]) -> bytes:
    """Render report.html. `evaluations` are results of `read_evaluation`, newest first."""
    run, candidates, index = results.run, results.candidates, results.run.pool.index
    methods = sorted(results.ranked, key=lambda method: method != run.method)
    ends = {method: _list_ends(results.ranked[method]) for method in methods}
    positions = table.collect_positions(ends.values())
    rejected = run.pool.rejected_messages(positions)
    warmup = run.heads[run.warmup_chain].meta if run.finished(run.warmup_chain) else {}
    inputs = (
        location for spec in (run.job.pool, *sets_of(run.job).values()) for _, location in locations(spec)
    )
    facts = Facts(
        run=run.job.name,
        target=results.set_name,
        model=run.pin.name if run.pin.revision else None,  # any other model is known by its digest
        subtasks=run.rows(candidates.key).subtasks,
        rankings=[_build_method_facts(results, method, ends[method], positions) for method in methods],
        supervised=np.array(index.supervised),
        rows={
            row: ListedRow(
                index.ids[row],
                index.traits[row],
                messages,
                in_warmup=bool(candidates.in_warmup[row]),
                duplicate_of=candidates.flags(row)["duplicate_of"],
                rejected=rejected.get(row, ()),
                wanted=index.wanted[row],
                linked_count=len(candidates.links.list_linked(row)) - 1,
            )
            for row, messages in zip(positions, run.pool.messages(positions), strict=True)
        },
        warmup_losses=warmup.get("losses", []),
        epochs=warmup.get("epoch", 0),
        comparisons=[comparison for comparison, _ in evaluations],
        explanations=for_report(candidates),
        has_heldout=bool(run.job.heldout),
        evaluation_configs=[config for _, config in evaluations],
        store=run.store.location,
        input_patterns=[PurePosixPath(location).name for location in inputs],
        pool_suffix=_get_pool_suffix(run),
    )
    return render(facts)


def _list_ends(ranked: Ranked) -> dict[str, Ends]:
    subtasks, found = ranked.scores.subtasks, {}
    for rule in (*_RULES, *(SUBTASK_PREFIX + name for name in subtasks if subtasks[1:])):
        order = ranked.order(rule)
        from_below = order if ranked.from_below is ranked else ranked.from_below.order(rule)
        found[rule] = table.ends(rule, order, from_below, len(subtasks))
    return found


def _build_method_facts(
    results: Results, method: str, ends: Mapping[str, Ends], positions: list[int]
) -> MethodFacts:
    ranked = results.ranked[method]
    top, view_ends = ranked.tops.by_rule["balanced"], ["top"] + ["bottom"] * (ranked.from_below is not ranked)
    return MethodFacts(
        method,
        scorer_of(method).answers,
        results.diagnostics[method],
        ranked.scores.influence,
        {rule: ranked.order(rule) for rule in _RULES},
        top,
        results.controls[method].balanced if results.controls else None,
        ends,
        ranks={rule: ranks(ranked.order(rule))[positions].tolist() for rule in ends},
        views={end: _build_view(results, ranked, end, ends, positions) for end in view_ends},
        partially_read=np.flatnonzero(find_partially_read_rows(results.run, method)[positions]).tolist(),
        match_counts=[*ranked.scores.match_counts.values()] if ranked.scores.requires_match else None,
        possible_directions=[
            exclude
            for exclude in (False, True)
            if _can_select(
                results, Choice(top=results.diagnostics[method]["k"], method=method, exclude=exclude)
            )
        ],
        is_explainable=method in MODULES,
    )


def _build_view(
    results: Results, ranked: Ranked, end: str, ends: Mapping[str, Ends], positions: list[int]
) -> ScoreView:
    """Collect the scores and passages that `end`, which is `top` or `bottom`, is sorted by."""
    scores = ranked.scores if end == "top" else ranked.scores.from_below
    columns = {name: column for column, name in enumerate(scores.subtasks)}
    balanced = dict(zip(positions, scores.best_ranked(positions).tolist(), strict=True))
    if end == "top":
        picks = results.candidates.top(scores, "balanced", table.TOP_ROWS)
        balanced |= {
            pick.position: columns[pick.subtask or ""] for pick in picks if pick.position in balanced
        }
    deciding = {"balanced": [*balanced.values()], "max": scores.influence[positions].argmax(1).tolist()}

    if len(positions) * len(columns) <= _MAX_PASSAGES:
        cells = {(position, column) for position in positions for column in columns.values()}
    else:
        cells = {cell for by_row in deciding.values() for cell in zip(positions, by_row, strict=True)}
        for name, column in columns.items():
            cells |= {(position, column) for position in ends.get(SUBTASK_PREFIX + name, {}).get(end, ())}
    row_indexes = {position: index for index, position in enumerate(positions)}
    passages = defaultdict[int, dict[int, str]](dict)
    for (position, column), text in results.passages.best(
        ranked.scores, cells, worst=end == "bottom"
    ).items():
        passages[row_indexes[position]][column] = text
    return ScoreView(scores.influence[positions], deciding, passages)


def _can_select(results: Results, choice: Choice) -> bool:
    """Return whether `select` would write at least one row for `choice`."""
    try:
        selected = results.candidates.select_rows(choice)
    except JobError:
        return False
    return not choice.exclude or len(selected.picks) < len(results.run.pool)


def _get_pool_suffix(run: Run) -> str:
    """Return the suffix that the pool's files share if `select` writes that format, and otherwise .jsonl."""
    names = (split_origin(origin).file_name for origin in run.pool.index.origins)
    suffixes = {PurePosixPath(name).suffix.lower() for name in set(names)}
    return next((suffix for suffix in WRITERS if suffixes == {suffix}), ".jsonl")
