"""Choose rows for a target set from its committed scores. It needs no model, and commits nothing."""

import functools
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lessjob.errors import JobError, NotReadyError, unknown
from lessjob.job.ranking import Job
from lessjob.job.selection import EVERY_TRAIT, Choice, bounds_of, count_of
from lessjob.report.wording import some
from lessjob.run.inputs import HELDOUT, POOL, target_label
from lessjob.run.run import Run
from lessjob.scoring.scorer import read_scores
from lessjob.scoring.scores import RULES, Order, Scores
from lessjob.selection import rules
from lessjob.selection.copies import find_copies
from lessjob.selection.duplicates import Duplicate, find_duplicates, stock_prompts
from lessjob.selection.rules import Bounds, Partition, Pick, Queue, Quotas, RowLinks, RowMask
from lessjob.store import layout

_NULL_TEXTS = {"none", "null", "nan", "<na>", "n/a", r"\n"}  # from Python, pandas, Spark and SQL exports


def target_of(job: Job, name: str | None) -> str:
    """The target set that is named, or else the job's only one."""
    if name is None and len(job.targets) > 1:
        raise JobError(
            f"This job has several target sets. Choose one with --target: {some([*job.targets], 20)}."
        )
    if name is not None and name not in job.targets:
        raise unknown("target set", name, job.targets)
    return name or next(iter(job.targets))


@dataclass(frozen=True)
class SelectedRows:
    """The scored rows that `select` writes, that `select --exclude` removes, and that `evaluate` tests."""

    picks: list[Pick]  # in rank order, each followed by its copies and their groups
    exempt: list[int]  # the positions of top rows that a quota or `skip_warmup` exempts from a removal

    @property
    def positions(self) -> list[int]:
        return [pick.position for pick in self.picks]


class Candidates:
    """The pool, with all that is known of it for one target set. Each part is read when it is first used."""

    def __init__(self, run: Run, target: str | None) -> None:
        self.run, self.target = run, target_of(run.job, target)
        labels = [target_label(self.target), *([HELDOUT] if run.job.heldout else [])]
        if unprepared := [label for label in (POOL, *labels) if not run.finished(run.chain_of(label))]:
            run.heads.require_intact(*map(run.chain_of, unprepared))
            edited = f"{unprepared[0]} is new or edited, or an earlier version of lessjob read it differently"
            raise NotReadyError(
                f"{edited if layout.POOL in run.heads else 'Nothing has run yet'}. Use `lessjob run` first."
            )
        self.pool, self.key = run.pool, run.keys[labels[0]]
        self.sets = {label: run.rows(run.keys[label]) for label in labels}
        self._scores: dict[str, Scores] = {}

    @functools.cached_property
    def group_ids(self) -> list[str | None]:
        """Each row's group id, or None if it has none or only a null that was exported as text."""
        return [None if str(group).lower() in _NULL_TEXTS else group for group in self.pool.index.groups]

    @functools.cached_property
    def links(self) -> RowLinks:
        return RowLinks(Partition(self.group_ids), find_copies(self.pool))

    @functools.cached_property
    def duplicates(self) -> dict[int, Duplicate]:
        """By position, the pool rows that repeat a target or a held-out row."""
        others = {label: rows.whole_index for label, rows in self.sets.items()}
        return find_duplicates(self.pool.whole_index, others, stock_prompts(self.pool.whole_index))

    @functools.cached_property
    def in_warmup(self) -> NDArray[np.bool_]:
        return self.run.in_warmup()

    def scores(self, method: str | None) -> Scores:
        if (method := method or self.run.method) not in self._scores:
            self._scores[method] = read_scores(self.run, self.key, method)
        return self._scores[method]

    def flags(self, row: int) -> dict[str, Any]:
        """What every result says of a row, beside its scores."""
        duplicate = self.duplicates.get(row)
        return {
            "in_warmup": bool(self.in_warmup[row]),
            "duplicate_of": duplicate and asdict(duplicate),
            "truncated": self.pool.whole_index.truncated[row],
        }

    def listed_duplicates(self) -> list[dict[str, Any]]:
        index = self.pool.index
        return [
            {"less_id": index.ids[row], "origin": index.origins[row], "duplicate_of": asdict(of)}
            for row, of in self.duplicates.items()
        ]

    def size(self, choice: Choice) -> int:
        return min(len(self.pool), max(1, count_of(choice.top, len(self.pool))))

    def check(self, choice: Choice) -> None:
        """Refuse the mistakes that show without any scores."""
        subtasks = self.sets[target_label(self.target)].subtasks
        if (subtask := rules.subtask_of(choice.rule)) is not None and subtask not in subtasks:
            raise unknown("rule or subtask", subtask, [*RULES, *subtasks])
        self._bounds(choice)

    def select_rows(self, choice: Choice) -> SelectedRows:
        """Select the `choice.top` highest rows, with their copies and the other rows of their groups.

        A selection for training skips ineligible rows and takes lower ones instead. A removal
        (`choice.exclude`) never does: it is the top of the ranking, or a part of it. Neither takes a row that
        does not match, unless `choice.top` is 100%.

        Args:
            choice: The size, the method, the rule and the limits.

        Returns:
            The selected rows. With `choice.random`, as many random rows with each label.

        Raises:
            JobError: If the choice is invalid, or no selection satisfies it.
        """
        self.check(choice)
        scores, size = self.scores(choice.method), self.size(choice)
        ineligible = self._find_ineligible(choice)
        skipped = np.zeros_like(ineligible) if choice.exclude else ineligible
        queues = rules.build_queues(scores.from_below if choice.bottom else scores, choice.rule)
        if choice.bottom:
            queues = [rules.reverse_queues(queues, skipped)]
        elif choice.top != "100%" and any(queue.match_count for queue in queues):
            queues = rules.drop_unmatched_rows(queues)
        elif choice.top != "100%" and choice.random is None:
            raise JobError(
                f"No matches: no row scores above 0 by {choice.method or self.run.method}:{choice.rule}, "
                "so there are no top rows. Use another method, or other targets."
            )
        selected = self._select_ranked(queues, size, ineligible, choice)
        if choice.random is None:
            return selected
        labels = [self.pool.index.wanted[position] for position in selected.positions]
        return self.select_random_rows(choice, labels, choice.random)

    def select_random_rows(self, choice: Choice, labels: list[bool], draw: int) -> SelectedRows:
        """Select a random row for each of `labels` (False for `label: false`), within `choice`'s limits."""
        index, ineligible = self.pool.index, self._find_ineligible(choice)
        order = rules.shuffle_groups(self.links.groups, len(self.pool), self.run.job.seed, draw)
        quotas = Quotas(index.traits, self._bounds(choice))
        picks = rules.take_matching_rows(order, labels, index.wanted, self.links, ineligible, quotas)
        self._check_result(picks, quotas, ineligible, choice)
        return SelectedRows(picks, [])

    def balanced(self, scores: Scores) -> Order:
        """Return the whole pool in the order that the default selection reaches its rows."""
        return rules.merge_queues(rules.build_queues(scores, "balanced"), self._ineligible_by_default)

    def top_rows(self, scores: Scores, rule: str, size: int) -> Order:
        """Return the positions of `top`."""
        if rule != "balanced":
            order = rules.drop_unmatched_rows(rules.build_queues(scores, rule))[0].positions
            if len(eligible := order[~self._ineligible_by_default[order]]):
                return eligible[:size].copy()
        return np.array([pick.position for pick in self.top(scores, rule, size)], np.intp)

    def top(self, scores: Scores, rule: str, size: int) -> list[Pick]:
        """Return the rows that `select_rows` takes for their rank by default, or else any top rows."""
        queues, ineligible = rules.build_queues(scores, rule), self._ineligible_by_default
        picks = rules.take_top(rules.drop_unmatched_rows(queues), size, ineligible)
        return picks or rules.take_top(queues, size, np.zeros_like(ineligible))

    @functools.cached_property
    def _ineligible_by_default(self) -> RowMask:
        return self._find_ineligible(Choice(top=1))

    def _mark_ineligible(self, choice: Choice) -> dict[str, RowMask]:
        """Return a mask of the rows that `choice` must not select, for each cause."""
        masks = {}
        if not choice.keep_duplicates and not choice.exclude:  # a removal includes a target's duplicates
            masks["duplicate"] = np.isin(np.arange(len(self.pool)), list(self.duplicates))
        if choice.skip_warmup:
            masks["warmup"] = self.in_warmup
        return masks

    def _find_ineligible(self, choice: Choice) -> RowMask:
        """Return the mask of the rows that are marked, or are linked to a marked row."""
        marked = np.zeros(len(self.pool), bool)
        for mask in self._mark_ineligible(choice).values():
            marked |= mask
        return self.links.find_linking(marked) if marked.any() else marked

    def _select_ranked(
        self, queues: list[Queue], size: int, ineligible: RowMask, choice: Choice
    ) -> SelectedRows:
        quotas, exempt = Quotas(self.pool.index.traits, self._bounds(choice)), []
        if choice.exclude:
            top = rules.take_top(queues, size, np.zeros_like(ineligible))
            picks = rules.filter_rows(top, self.links, ineligible, quotas)
            removed = {pick.position for pick in picks}
            exempt = [pick.position for pick in top if pick.position not in removed]
        else:
            picks = rules.take_rows(queues, size, self.links, ineligible, quotas)
        self._check_result(picks, quotas, ineligible, choice)
        return SelectedRows(picks, exempt)

    def _check_result(self, picks: list[Pick], quotas: Quotas, ineligible: RowMask, choice: Choice) -> None:
        """Raise `JobError` with the cause if `picks` is empty or misses a quota's minimum."""
        size = self.size(choice)
        needs_match = (
            choice.random is None and not choice.bottom and self.scores(choice.method).requires_match
        )
        rows = "matching rows" if needs_match else "rows"
        if shortfalls := [f"{trait} by {count:,}" for trait, count in quotas.find_shortfalls().items()]:
            cause = f"Too few {rows} are left to meet the quotas"
            if choice.exclude and choice.random is None:
                cause = f"--exclude removes no row below the top {size:,} to meet the quotas"
            raise JobError(f"{cause}, which miss {some(shortfalls, 20)}. Lower them.")
        if picks:
            return
        if needs_match and not choice.quotas and not ineligible.all():
            raise JobError("Every matching row is left out. See --keep-duplicates and --skip-warmup.")
        if ineligible.all():
            masks = self._mark_ineligible(choice)
            causes = ", ".join(f"{int(mask.sum()):,} {cause}" for cause, mask in masks.items() if mask.any())
            raise JobError(f"Every row is left out ({causes}). See --keep-duplicates and --skip-warmup.")
        limits = "the quotas" if choice.quotas else "--skip-warmup or the size of the groups"
        raise JobError(f"No row fits a selection of {size:,}, because of {limits}. Ask for more rows.")

    def _bounds(self, choice: Choice) -> Bounds:
        """The quotas, in rows."""
        if not choice.quotas:
            return {}
        traits, size = sorted(set(filter(None, self.pool.index.traits))), self.size(choice)
        if not traits:
            field = self.run.job.data.trait_field
            raise JobError(f"Quotas are by trait, and no pool row has one in {field} (data.traitField).")
        if strangers := sorted(choice.quotas.keys() - {*traits, EVERY_TRAIT}):
            raise unknown("trait", strangers[0], traits)
        quotas = {trait: choice.quotas.get(trait) or choice.quotas.get(EVERY_TRAIT) for trait in traits}
        bounds = {trait: bounds_of(quota, size) for trait, quota in quotas.items() if quota}
        if (needed := sum(least for least, _ in bounds.values())) > size:
            raise JobError(f"The quotas need {needed:,} rows, and the selection has {size:,}. Lower them.")
        if crossed := [trait for trait, (least, most) in bounds.items() if least > most]:
            raise JobError(f"The quota of {crossed[0]} starts above its end. Write it as LEAST..MOST.")
        return bounds
