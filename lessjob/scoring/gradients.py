"""`whitened` and `infadam`: stream the pool's gradient features past each set's.

However many sets wait, and for both methods, the pool's features are read once.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lessjob.errors import CorruptError, NotReadyError
from lessjob.log import progress
from lessjob.method.influence import BLOCK_ROWS, Floats, cosines, directions
from lessjob.run import chunks, settings
from lessjob.run.pool import Segment
from lessjob.run.rows import StoredRows
from lessjob.run.run import Run
from lessjob.run.settings import Settings
from lessjob.scoring import cohesion
from lessjob.scoring.scorer import Scored, Scorer
from lessjob.scoring.scores import Checkpoints, Scores
from lessjob.store import layout
from lessjob.store.chain import folder_url
from lessjob.store.manifest import Manifest

# For the methods whose features are stored together, the commits of each finished chain that holds them.
Passes = dict[tuple[str, ...], list[list[Manifest]]]


def pool_passes(run: Run, segment: Segment, epoch: int, methods: Sequence[str]) -> Passes:
    """Those of a segment's shards at a checkpoint."""
    if run.pool.is_pruned:
        raise NotReadyError(
            "`lessjob prune` has cleared features of this pool. Use `lessjob run` on its files."
        )
    names = [layout.gradients(segment.owner.chain, epoch, n) for n in range(run.job.features.shards)]
    inputs = [segment.owner.manifest, run.checkpoint(epoch)]
    return _passes(run, "gradients", names, methods, inputs, settings.of_gradients(run.job))


def target_passes(run: Run, key: str, epoch: int, methods: Sequence[str]) -> Passes:
    inputs = [run.rows(key).manifest, run.checkpoint(epoch)]
    return _passes(
        run, "targets", [run.get_targets_chain(key, epoch)], methods, inputs, settings.of_targets(run.job)
    )


def _passes(
    run: Run,
    stage: str,
    names: list[str],
    methods: Sequence[str],
    inputs: list[Manifest],
    made_with: Settings,
) -> Passes:
    chains = [item for name in names for item in chunks.chains_for(run.heads, name, methods).items()]
    commits = run.finished_passes([chain for chain, _ in chains], stage, inputs, made_with)
    # Methods are read together only if they are together in every shard, so that each has the same blocks.
    groups = [tuple(methods)] if len(chains) == len(names) else [(method,) for method in methods]
    return {
        group: [own for (_, held), own in zip(chains, commits, strict=True) if group[0] in held]
        for group in groups
    }


def features_in(run: Run, passes: Passes) -> Iterator[tuple[str, chunks.Chunk]]:
    """Each method with each chunk of its features."""
    for methods, chains in passes.items():
        for chunk in chunks.read(run.store, *chains):
            yield from ((method, chunk) for method in methods)


def score(run: Run, methods: Sequence[str], sets: Mapping[str, StoredRows]) -> Iterator[Scored]:
    pool, epochs = run.pool, run.scored_epochs
    # Everything is found, and its lineage checked, before any of it is read.
    shards = {epoch: [pool_passes(run, own, epoch, methods) for own in pool.segments] for epoch in epochs}
    targets = {(key, epoch): target_passes(run, key, epoch, methods) for key in sets for epoch in epochs}

    ends, signs = np.cumsum([len(rows.subtasks) for rows in sets.values()]), pool.signs
    found = {method: np.empty((len(epochs), len(pool), ends[-1]), np.float32) for method in methods}
    sample = cohesion.sample_of(len(pool), cohesion.POOL_ROWS)
    sampled: dict[str, dict[int, Floats]] = {method: {} for method in methods}  # in the end, the last epoch's
    for number, epoch in enumerate(epochs):
        progress(number, len(epochs))
        sums = [(target_sums(run, targets[key, epoch], rows), rows.subtasks) for key, rows in sets.items()]
        aims = {method: [directions(own[method], names) for own, names in sums] for method in methods}
        for segment, passes in zip(pool.segments, shards[epoch], strict=True):
            drawn = np.isin(segment.ours, sample)
            for method, values, kept in _cosines(run, segment, passes, aims, segment.theirs[drawn]):
                found[method][number, segment.ours] = values[segment.theirs] * signs[segment.ours]
                sampled[method].update(zip(segment.ours[drawn], kept, strict=True))

    names = [layout.checkpoint_name(epoch) for epoch in epochs]
    mean_lrs = [run.checkpoint(epoch).meta["lr_mean"] for epoch in epochs]
    pairs = np.array(pool.index.rejected_lengths)[sample] > 0
    for (key, rows), end in zip(sets.items(), ends, strict=True):
        read = [*(own for epoch in epochs for own in shards[epoch]), *(targets[key, e] for e in epochs)]
        wanted, vectors = np.concatenate(cohesion.tested(rows)), {m: dict[int, Floats]() for m in methods}
        for method, chunk in features_in(run, targets[key, epochs[-1]]):
            vectors[method] |= _beginnings(chunk, method, wanted)
        for method in methods:
            sources = [c[-1] for passes in read for held in passes if method in held for c in passes[held]]
            others = np.stack([sampled[method][row] for row in sample])
            notes = {"cohesion": cohesion.cohesion(rows, vectors[method], others, pairs, signs[sample])}
            parts = Checkpoints(names, mean_lrs, found[method][:, :, end - len(rows.subtasks) : end])
            yield Scored(method, key, Scores.summed(pool.index.ids, rows.subtasks, parts), sources, notes)


def _beginnings(chunk: chunks.Chunk, method: str, wanted: NDArray[np.intp]) -> dict[int, Floats]:
    """By position, for `cohesion`: the start of each wanted row's feature, at unit length."""
    is_wanted = np.isin(chunk["rows"], wanted)
    values = chunk[method][is_wanted, : cohesion.WIDTH].astype(np.float32)
    values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    return dict(zip(chunk["rows"][is_wanted].tolist(), values, strict=True))


def target_sums(run: Run, passes: Passes, rows: StoredRows) -> dict[str, NDArray[np.float64]]:
    """For each method, [subtasks, dim]: the weighted sum of each subtask's features."""
    sums = {
        method: np.zeros((len(rows.subtasks), run.job.features.dim)) for held in passes for method in held
    }
    for method, chunk in features_in(run, passes):
        for position, feature in zip(chunk["rows"], chunk[method], strict=True):
            sums[method][rows.columns[position]] += rows.weights[position] * feature
    return sums


def _cosines(
    run: Run, segment: Segment, passes: Passes, aims: Mapping[str, list[Floats]], sample: NDArray[np.intp]
) -> Iterator[tuple[str, Floats, list[Floats]]]:
    """Each method, its cosines at a checkpoint, [the owner's rows, columns], and a sample's `_beginnings`."""
    size = len(segment.owner)
    for methods, chains in passes.items():
        found = {m: np.empty((size, sum(map(len, aims[m]))), np.float32) for m in methods}
        times_seen, kept = np.zeros(size, int), {method: dict[int, Floats]() for method in methods}
        for block in chunks.in_blocks(chunks.read(run.store, *chains), BLOCK_ROWS):
            np.add.at(times_seen, block["rows"], 1)
            for method in methods:
                kept[method] |= _beginnings(block, method, sample)
                found[method][block["rows"]] = cosines(block[method], block[f"{method}.factor"], aims[method])
        if (times_seen[segment.theirs] != 1).any():
            folder = folder_url(run.store, chains[0][0].chain.rpartition("/")[0])
            raise CorruptError(
                f"The shards in {folder} don't hold each pool row once. Delete it, and run again."
            )
        yield from ((method, found[method], [kept[method][row] for row in sample]) for method in methods)


SCORERS = (
    Scorer(
        name="whitened",
        version=1,
        answers="Would training on the row move the model as training on the targets does?",
        needs=("gradients", "targets"),
        score=score,
    ),
    Scorer(
        name="infadam",
        version=1,
        answers="Would an Adam step on the row lower the targets' loss? This is the LESS paper's formula.",
        needs=("gradients", "targets"),
        score=score,
    ),
)
