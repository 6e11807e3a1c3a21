"""What an evaluation consists of: a trial for each arm, size and seed, and for their random controls.

A trial's chain is named by a digest of its rows, recipe and seed, never by its arm or index. So arms can
be added, reordered or reworded, and no finished trial is trained again.
"""

import functools
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lessjob.errors import DataError, JobError, ModelError, NotReadyError
from lessjob.evaluation import trainee
from lessjob.job.evaluation import TRAINING_KEYS, Arm, Evaluate, Metric
from lessjob.job.ranking import Job, Lora, Warmup
from lessjob.job.selection import Choice, Selector
from lessjob.method.seeds import random_integer
from lessjob.run import settings
from lessjob.run.inputs import ARM, HELDOUT, target_label
from lessjob.run.pool import row_digest
from lessjob.run.run import Run
from lessjob.scoring.scorer import scorer_of
from lessjob.selection.candidates import Candidates, target_of
from lessjob.selection.duplicates import find_duplicates, refuse_heldout_in, require_apart, stock_prompts
from lessjob.store import layout
from lessjob.store.manifest import fingerprint

RANDOM = "random"


@dataclass(frozen=True)
class Variant:
    """An arm at one size, or the random rows that it is compared with."""

    family: str  # its label, whatever the size
    suffix: str  # names the size, if there are several
    arm: Arm
    top: int | str | None
    file: str | None  # the label of the set that holds a file's rows
    control: str | None  # the label of the random variant with as many rows
    is_random: bool = False

    @property
    def label(self) -> str:
        return self.family + self.suffix


@dataclass(frozen=True)
class Trial:
    variant: Variant
    number: int  # which of its seeds, from 0
    seed: int
    chosen: int  # how many rows were selected, to train on or to leave out
    source: str | None  # the key of the set that it trains on, if that isn't the pool
    positions: list[int]  # there, sorted
    digest: str

    @property
    def chain(self) -> str:
        return layout.trial(self.digest)


@dataclass(frozen=True)
class Experiment:
    """All the trials of one evaluation."""

    target: str
    key: str  # of the target set
    heldout_key: str
    recipe: Warmup
    lora: Lora
    metrics: list[Metric]
    model_key: str | None  # of `evaluate.model`
    trials: list[Trial]  # by index

    def measures(self, trial: Trial) -> dict[Metric, str]:
        """The chain of each."""
        return {metric: layout.measured(metric, trial.digest, self.heldout_key) for metric in self.metrics}

    @property
    def comparison_chain(self) -> str:
        parts = {(t.variant.label, chain) for t in self.trials for chain in self.measures(t).values()}
        order = [self.metrics] if self.metrics[1:] else []
        return f"{layout.comparisons(self.key)}{fingerprint([*sorted(parts), *order])[:16]}"

    def has_finished(self, run: Run, *trials: Trial) -> bool:
        """These trials, or else all."""
        return all(run.finished(chain) for t in trials or self.trials for chain in self.measures(t).values())


def variants(run: Run) -> list[Variant]:
    """Return the job's variants, followed by their random controls. It needs no scores."""
    section, own, controls = _section(run.job), dict[str, Variant](), dict[str, Variant]()
    names = Counter(PurePosixPath(file).name for file in {arm.file for arm in section.arms} if file)
    for number, arm in enumerate(section.arms):
        prefix, family, chance = "without:" * arm.without, arm.rows or _spelled(arm, run), RANDOM
        if arm.file:
            name = PurePosixPath(arm.file).name
            family = f"file:{name}" + (f" (arm {number + 1})" if names[name] > 1 else "")
        is_default = family == _spelled(Arm(), run)
        if arm.file or arm.quotas or (not is_default and _may_differ_in_size(run)):  # its own row count
            chance = f"{RANDOM} as {family}"
        for top in dict.fromkeys(section.top) if arm.is_ranked else [None]:
            suffix = f"@{top}" if top and section.top[1:] else ""
            control = None if arm.rows else prefix + chance + suffix
            variant = Variant(prefix + family, suffix, arm, top, arm.file and f"{ARM}{number}", control)
            own.setdefault(variant.label, variant)
            if control:
                controls.setdefault(
                    control, replace(variant, family=prefix + chance, control=None, is_random=True)
                )
    return [*own.values(), *controls.values()]


def _may_differ_in_size(run: Run) -> bool:
    """Return whether matches, groups, copies or labels can give two arms of one `top` other row counts."""
    methods = [arm.method or run.method for arm in _section(run.job).arms if arm.is_ranked]
    if len(methods) > 1 and any(scorer_of(method).requires_match for method in methods):
        return True
    if not run.prepared:
        return False
    index = run.pool.whole_index
    return any(index.groups) or not all(index.wanted) or len(set(index.gists)) < len(index.gists)


def _spelled(arm: Arm, run: Run) -> str:
    """A selection, as `--arm` takes it."""
    label = f"{'bottom:' * arm.bottom}{arm.method or run.method}:{arm.rule}"
    return " ".join([label, *(f"{trait}={quota}" for trait, quota in sorted(arm.quotas.items()))])


def slots(run: Run) -> list[tuple[Variant, int]]:
    """Each trial's variant and the number of its seed, by index. `none` needs only one."""
    if not (section := run.job.evaluate):
        return []
    return [(v, n) for v in variants(run) for n in range(1 if v.arm.rows == "none" else section.seeds)]


def training_settings(recipe: Warmup) -> dict[str, Any]:
    return recipe.model_dump(include=TRAINING_KEYS)


def check(run: Run) -> Candidates:
    """Refuse an evaluation that would be unfair or can't be done. The job must be prepared, but no more."""
    section = _section(run.job)
    candidates = Candidates(run, section.target)
    require_apart(run)
    _metrics(section, candidates)
    for variant in variants(run):
        if variant.top:
            candidates.check(_build_choice(section, variant, variant.arm, variant.top))
        elif variant.file and variant.arm.without:
            _Rows(candidates, section).of_file(variant)
        elif variant.file:
            refuse_heldout_in(run, variant.file, "its row", "Remove them from that file, or from heldout.")
    return candidates


def _metrics(section: Evaluate, candidates: Candidates) -> list[Metric]:
    heldout = candidates.sets[HELDOUT].index
    if not any(heldout.wanted):
        raise DataError("Every held-out row is labelled false, so there is no answer to measure the loss on.")
    if any(heldout.rejected_lengths):
        return list(dict.fromkeys(section.metrics or ["margin", "loss"]))
    if "margin" in section.metrics:
        raise DataError("evaluate.metrics: `margin` is measured on pairs, and heldout has none. Add some.")
    return list(dict.fromkeys(section.metrics or ["loss"]))


# At most one: runners ask at every poll, and a large pool takes seconds.
_designed: dict[str, Experiment] = {}


def design(run: Run) -> Experiment:
    """The trials that the job's `evaluate` section asks for. The pool must be scored."""
    job, section = run.job, _section(run.job)
    key = run.keys[target_label(target_of(job, section.target))]
    scores = [run.scores_commit(key, arm.method or run.method) for arm in (Arm(), *section.arms)]
    if None in scores:
        raise NotReadyError(f"{run.store.location} lacks this job's scores. Run the score stage first.")
    sources = [commit and commit.digest for commit in (*scores, run.heads.get(layout.WARMUP))]
    model_key = trainee.key_of(run)
    if (question := fingerprint([job.to_values(), run.keys, sources, model_key])) not in _designed:
        answer = _design(run, section, model_key)
        _designed.clear()
        _designed[question] = answer
    return _designed[question]


def designed(run: Run) -> Experiment | None:
    """None until there are scores to select by, and for an evaluation that the stage will refuse."""
    try:
        return design(run)
    except (DataError, JobError, ModelError, NotReadyError):
        return None


def _design(run: Run, section: Evaluate, model_key: str | None) -> Experiment:
    job, candidates = run.job, check(run)
    changes = section.model_dump(include=TRAINING_KEYS, exclude_none=True, by_alias=False)
    recipe = job.warmup.model_copy(update=changes)
    lora = job.lora.model_copy(update={"layers": section.layers})
    warmup, rows = run.heads.get(layout.WARMUP), _Rows(candidates, section)
    shared = {
        "pool": candidates.pool.manifest.digest,
        # A store has one dtype, so only the names that format 1 gave its trials need it.
        "dtype": warmup.settings["model.dtype"] if warmup and warmup.format == 1 else None,
        "lora": settings.as_first_hashed("lora", lora),
        "training": training_settings(recipe),
    } | ({"model": model_key} if model_key else {})

    def trial(variant: Variant, number: int) -> Trial:
        seed = random_integer(job.seed, "evaluation", number)  # shared by the arms, and never the warmup's
        source, chosen = rows.chosen(variant, number)
        positions = rows.list_training_rows(variant, source, chosen)
        if not positions and variant.arm.rows != "none":
            advice = "For no training, use `none`"
            if chosen and not variant.arm.without:
                advice = f"All {len(chosen):,} of its rows are labelled false. Raise evaluate.top"
            raise JobError(f"The arm {variant.label} leaves no row to train on. {advice}.")
        named = {**shared, "seed": seed, "rows": positions} | ({"set": source} if source else {})
        return Trial(variant, number, seed, len(chosen), source, positions, fingerprint(named)[:16])

    trials, metrics = [trial(*slot) for slot in slots(run)], _metrics(section, candidates)
    return Experiment(
        candidates.target, candidates.key, run.keys[HELDOUT], recipe, lora, metrics, model_key, trials
    )


class _Rows:
    """Which rows each variant stands for."""

    def __init__(self, candidates: Candidates, section: Evaluate) -> None:
        self._candidates, self._section = candidates, section
        self._own: dict[str, tuple[str | None, list[int]]] = {}

    def chosen(self, variant: Variant, number: int) -> tuple[str | None, list[int]]:
        """The rows to train on or to leave out, after the key of their set if they aren't the pool's."""
        if variant.label not in self._own:
            if variant.top:
                choice = _build_choice(self._section, variant, variant.arm, variant.top)
                self._own[variant.label] = None, sorted(self._candidates.select_rows(choice).positions)
            elif variant.file:
                self._own[variant.label] = self.of_file(variant)
            else:
                self._own[variant.label] = None, self.rest([]) if variant.arm.rows == "all" else []
        source, positions = self._own[variant.label]
        if not variant.is_random:
            return source, positions
        labels = [bool(source) or self._candidates.pool.index.wanted[position] for position in positions]
        choice = _build_choice(self._section, variant, Selector(), len(positions))
        return None, sorted(self._candidates.select_random_rows(choice, labels, number).positions)

    def list_training_rows(self, variant: Variant, source: str | None, selected: list[int]) -> list[int]:
        """Return the positions to fine-tune on: the rows that `select --as messages` writes.

        Supervised fine-tuning would learn the answer of a row that is labelled false, so it skips those.
        """
        if variant.arm.without:
            return self.rest(selected)
        return [position for position in selected if source or self._candidates.pool.index.wanted[position]]

    def of_file(self, variant: Variant) -> tuple[str | None, list[int]]:
        """As pool rows if they all are, so that a trial with the same rows is not trained again."""
        run = self._candidates.run
        rows = run.rows(key := run.keys[variant.file or ""])
        digests = [row_digest(row) for part in rows.parts() for row in rows.whole_rows(part)]
        places = {digest: row for row, digest in enumerate(run.pool.digests)}
        strangers = [row for row, digest in enumerate(digests) if digest not in places]
        if not variant.arm.without:
            wanted = np.flatnonzero(rows.index.wanted).tolist()
            return (key, wanted) if strangers else (None, sorted(places[digests[row]] for row in wanted))
        if strangers:
            raise DataError(
                f"{variant.label}: {len(strangers):,} of its rows are not in the pool, so they can't be left "
                f"out of it. The first is {rows.index.origins[strangers[0]]}."
            )
        named = set(digests)
        return None, [row for row, digest in enumerate(run.pool.digests) if digest in named]

    def rest(self, removed: list[int]) -> list[int]:
        rows: list[int] = np.setdiff1d(self._trainable, removed).tolist()
        return rows

    @functools.cached_property
    def _trainable(self) -> NDArray[np.intp]:
        """The pool, less the rows that are labelled false and those that repeat a held-out row."""
        candidates = self._candidates
        pool, heldout = candidates.pool.whole_index, {HELDOUT: candidates.sets[HELDOUT].whole_index}
        allowed = np.array(pool.wanted) & ~(candidates.in_warmup & self._section.skip_warmup)
        allowed[list(find_duplicates(pool, heldout, stock_prompts(pool)))] = False
        return np.flatnonzero(allowed)


def _build_choice(section: Evaluate, variant: Variant, selector: Selector, top: int | str) -> Choice:
    """Return the `Choice` that `select` builds from the same options."""
    values = {"top": top, "exclude": variant.arm.without, "skipWarmup": section.skip_warmup}
    return Choice.model_validate(selector.model_dump(include=set(Selector.model_fields)) | values)


def _section(job: Job) -> Evaluate:
    if not job.evaluate:
        raise JobError("This job has no evaluate section. Add one, such as `evaluate: {top: 5%}`.")
    return job.evaluate
