"""What a run would read, and what is wrong with it. No weights are loaded and the store is only read."""

import os
import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lessjob.data.encode import Encoder
from lessjob.data.example import BadRow, Example
from lessjob.errors import FatalError, ModelError, StoreError
from lessjob.method.batching import Row, padded_size
from lessjob.run.drift import PassAssignment, PoolRows, assign_passes
from lessjob.run.inputs import ARM, POOL, sets_of, target_label
from lessjob.run.pool import compute_full_digest, row_digest
from lessjob.run.reading import (
    Reader,
    encoder_for,
    read_differently,
    require_separate_releases,
    require_trained_template,
    unread_files,
)
from lessjob.run.rows import Index, StoredRows
from lessjob.run.run import Run
from lessjob.selection.duplicates import find_duplicates, prompt_of
from lessjob.stages.stage import Sizes
from lessjob.stages.table import stages_of
from lessjob.store import FolderStore, layout, models
from lessjob.store.inputs import InputFile
from lessjob.store.layout import PassName

_TOKEN_BYTES = 5  # an int32 and its mask


@dataclass
class Survey:
    """One set, as `prepare` has stored it or would."""

    index: Index = field(default_factory=Index)
    samples: list[Row] = field(default_factory=list)
    longest: Row | None = None
    drawn: list[Row] = field(default_factory=list)
    left_out: list[BadRow] = field(default_factory=list)
    partly_unrendered: int = 0
    size: int = 0  # in the store
    is_stored: bool = False
    digests: list[bytes] = field(default_factory=list)  # of a pool that isn't stored
    full_digests: list[bytes] = field(default_factory=list)
    fields: dict[str, list[str]] = field(default_factory=dict)  # see `Reader.fields`

    def __len__(self) -> int:
        return len(self.index.ids)


@dataclass(frozen=True)
class Plan:
    folder: Path  # of the model's config and tokenizer
    encoder: Encoder
    sets: dict[str, Survey]  # the pool first
    findings: list[str]  # what would make a ranking mislead, though it would not stop the run
    fault: FatalError | None  # what would stop it
    assignments: dict[PassName, PassAssignment]  # empty if the pool is stored

    def sizes(self, run: Run, lora_parameters: int = 0) -> Sizes:
        sets = {run.keys[label]: survey.index for label, survey in self.sets.items() if label != POOL}
        segments = {
            name: (self.assignments.get(name) or run.get_pool(name)).segment_sizes for name in layout.PASSES
        }
        return Sizes(self.sets[POOL].index, sets, segments, lora_parameters)


def make_plan(run: Run, samples: int, drawn: int = 0) -> Plan:
    """It keeps each set's first `samples` rows. With `drawn`, also its longest and so many at random."""
    job = run.job
    _require_writable(run)
    folder = model_folder(run)
    encoder = encoder_for(job, job.model, folder, run.inputs.template(job.model))
    require_trained_template(run, folder, encoder)
    reader, unread = Reader(job, encoder), unread_files(run)
    sets = {
        label: _fresh(reader.read(label, unread[label]), samples, drawn)
        if label in unread
        else _stored(StoredRows(run.store, run.heads[run.chain_of(label)]), samples, drawn)
        for label in (POOL, *sets_of(job))
    }
    fault, findings = None, list(_findings(sets, [*map(target_label, job.targets)]))
    for label in unread:
        index, sets[label].fields = sets[label].index, reader.fields(label)
        if origins := read_differently(
            run, label, zip(index.origins, sets[label].digests, index.wanted, strict=True)
        ):
            findings.append(f"{label}: rows that an earlier reader read differently: {_some(origins)}")
    try:
        require_separate_releases(run, unread)
        reader.require_usable()
        if other := job.trained_model:  # its mistakes would show only after the ranking
            theirs = models.fetch(other, models.pin(other, run.inputs.digest), weights=False)
            encoder_for(job, other, theirs, run.inputs.template(other))
    except FatalError as error:
        fault = error
    assignments = {}
    if POOL in unread and not fault:
        pool_rows = PoolRows(sets[POOL].digests, sets[POOL].index.wanted)
        assignments = assign_passes(run.heads, run.chain_of(POOL), pool_rows, sets[POOL].full_digests)
        run.planned_generations = {name: assignment.generation for name, assignment in assignments.items()}
    return Plan(folder, encoder, sets, findings, fault, assignments)


def _require_writable(run: Run) -> None:
    """Opening the run has listed the store. Only a write would tell more about a bucket."""
    if isinstance(run.store, FolderStore):
        nearest = next(path for path in (run.store.root, *run.store.root.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise StoreError(f"store: {nearest} is not a folder that you can write to. Choose another.")


def model_folder(run: Run) -> Path:
    """With the model's config and tokenizer in it."""
    model = run.job.model

    def is_weights(file: InputFile) -> bool:
        return file.name.endswith(models.WEIGHTS)

    needs_weights = any(stage.loads_model for stage in stages_of(run.job))
    if needs_weights and not model.on_hub and not any(map(is_weights, models.model_files(model))):
        raise ModelError(f"model.name: {model.name} has no .safetensors weights. Save the model with them.")
    if run.finished(layout.POOL):
        return models.fetch(model, run.pin, weights=False)
    # This pin is never stored, so it need not read the weights to hash them.
    pin = models.pin(model, lambda file: file.version if is_weights(file) else run.inputs.digest(file))
    return models.fetch(model, pin, weights=False)


def _fresh(items: Iterable[Example | BadRow], samples: int, drawn: int) -> Survey:
    """Of a set that is read from its files."""
    survey, draw = Survey(), random.Random(0)
    for item in items:
        if isinstance(item, BadRow):
            survey.left_out.append(item)
            continue
        length = survey.index.add(item)
        survey.digests.append(row_digest(item))
        survey.full_digests.append(compute_full_digest(item))
        survey.partly_unrendered += bool(item.unrendered)
        survey.size += 2 * len(item.given) + _TOKEN_BYTES * length  # as given, and as messages
        survey.size += _TOKEN_BYTES * (survey.index.full_lengths[-1] + survey.index.full_rejected_lengths[-1])
        other, end = item.rejected, survey.index.rejected_lengths[-1]
        rejected = Row(item.id, other.tokens[:end], other.mask[:end]) if other else None
        row = Row(item.id, item.tokens[:length], item.mask[:length], rejected)
        if len(survey.samples) < samples:
            survey.samples.append(row)
        if drawn:
            survey.longest = max(survey.longest or row, row, key=lambda row: padded_size([row]))
            survey.drawn.insert(draw.randrange(len(survey)), row)  # the head of a shuffle of all so far
            del survey.drawn[drawn:]
    return survey


def _stored(rows: StoredRows, samples: int, drawn: int) -> Survey:
    index = rows.whole_index
    longest = int(np.argmax(index.widths * (1 + np.greater(index.rejected_lengths, 0))))
    return Survey(
        index,
        rows.rows(range(min(samples, len(rows)))),
        rows.whole_rows([longest])[0] if drawn else None,
        rows.whole_rows(random.Random(0).sample(range(len(rows)), min(drawn, len(rows)))),
        [BadRow(**row) for row in rows.skipped()],
        rows.counts["partly_unrendered"],
        sum(file.size for file in rows.manifest.files.values()),
        is_stored=True,
        fields=rows.manifest.meta.get("fields", {}),
    )


def _findings(sets: dict[str, Survey], targets: list[str]) -> Iterator[str]:
    for label, survey in sets.items():
        yield from _duplicates(label, survey.index)
        if label in targets:
            yield from _repeated_prompts(label, survey.index)
            yield from _respelt_subtasks(label, survey.index)
    # A target in the pool finds itself. A control or held-out row among the others is no longer a check.
    for label in [label for label in sets if not label.startswith((POOL, ARM))]:
        for other in [POOL] if label in targets else [POOL, *targets]:
            yield from _overlap(label, sets[label].index, other, sets[other].index)


def _duplicates(label: str, index: Index) -> Iterator[str]:
    first: dict[str, str] = {}
    repeats = []
    for content, origin in zip(index.gists, index.origins, strict=True):
        if content in first:
            repeats.append(f"{origin} = {first[content]}")
        first.setdefault(content, origin)
    if repeats:
        yield f"{label}: duplicates of an earlier row: {_some(repeats)}"


def _repeated_prompts(label: str, index: Index) -> Iterator[str]:
    prompts: dict[str, Counter[str]] = defaultdict(Counter)
    for subtask, prompt in zip(index.subtasks, map(prompt_of, index.gists), strict=True):
        prompts[subtask][prompt] += 1
    for subtask, counts in prompts.items():
        if (most := max(counts.values())) > 1:
            yield (
                f"{label}: {most:,} of the {counts.total():,} rows of subtask {subtask} repeat one prompt, "
                "so its ranking may follow that prompt more than the behaviour"
            )


def _respelt_subtasks(label: str, index: Index) -> Iterator[str]:
    spellings = defaultdict(list)
    for name in dict.fromkeys(index.subtasks):
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    for names in spellings.values():
        if len(names) > 1:
            listed = " and ".join(map(repr, names))
            yield f"{label}: {listed} are separate subtasks. If they are one, spell it one way"


def _overlap(label: str, index: Index, other_label: str, other: Index) -> Iterator[str]:
    origins, whole, asked = dict(zip(other.ids, other.origins, strict=True)), [], []
    for row, of in find_duplicates(index, {other_label: other}).items():
        if of.same == "conversation":
            whole.append(f"{index.origins[row]} = {origins[of.id]}")
        else:
            asked.append(f"{index.origins[row]} and {origins[of.id]}")
    if whole:
        yield f"{label}: rows that are also in {other_label}: {_some(whole)}"
    if asked:
        yield f"{label}: rows whose prompt is also in {other_label}: {_some(asked)}"


def _some(cases: list[str]) -> str:
    return f"{len(cases):,} ({', '.join(cases[:3])}{', …' if cases[3:] else ''})"
