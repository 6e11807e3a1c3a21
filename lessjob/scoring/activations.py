"""`activations`: a row's score is its best passage's cosine with a subtask, less what its length explains.

The more passages a row has, the higher its best one is by chance alone. For independent passages, the square
of that chance best grows with the logarithm of their number. So the score is the signed square, less its
trend on log length.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lessjob.method.influence import Floats, views
from lessjob.run import chunks
from lessjob.run.rows import StoredRows
from lessjob.run.run import Run
from lessjob.scoring import cohesion
from lessjob.scoring.length import beyond_length
from lessjob.scoring.scorer import Scored, Scorer
from lessjob.scoring.scores import Scores
from lessjob.store import layout
from lessjob.store.chain import read_file
from lessjob.store.manifest import Manifest


def score(run: Run, _methods: Sequence[str], sets: Mapping[str, StoredRows]) -> Iterator[Scored]:
    for key, rows in sets.items():
        found, sources = _scores(run, key, rows)
        yield Scored("activations", key, found, sources, {"cohesion": _cohesion(run, key, rows)})


def _scores(run: Run, key: str, rows: StoredRows) -> tuple[Scores, list[Manifest]]:
    sides, sources = _sides(run, key)
    is_rejected, starts, cosines = sides["rejected"], sides["starts"], sides["cosines"]
    for end, sign in enumerate((1, -1)):  # the best passage, and the worst
        cosines[:, end] = sign * _beyond_chance(sign * cosines[:, end], sides["tokens"])
    ends, places = cosines[~is_rejected], starts[~is_rejected]
    # A pair is for what its chosen side has more of than its rejected side, and against the reverse.
    pairs = sides["rows"][is_rejected]
    ends[pairs] = (ends[pairs, 0] - cosines[is_rejected, 0])[:, None]
    places[pairs, 1] = ~starts[is_rejected, 0]
    unwanted = np.logical_not(run.pool.index.wanted)
    ends[unwanted], places[unwanted] = -ends[unwanted, ::-1], places[unwanted, ::-1]
    return Scores(run.pool.index.ids, rows.subtasks, ends[:, 0], None, ends[:, 1], places), sources


def _cohesion(run: Run, key: str, rows: StoredRows) -> dict[str, float | None]:
    means = views(read_file(run.store, run.heads[run.get_directions_chain(key)], layout.AIMS))[0]["means"]
    sample = views(read_file(run.store, run.heads[run.whitening_chain], layout.SAMPLE_MEANS))[0]
    drawn = cohesion.sample_of(len(sample["means"]), cohesion.POOL_ROWS)
    return cohesion.cohesion(
        rows, dict(enumerate(means)), *(sample[n][drawn] for n in ("means", "is_pair", "signs"))
    )


def _sides(run: Run, key: str) -> tuple[chunks.Chunk, list[Manifest]]:
    """What the pass found for each side of each pool row, in the pool's order, and its last commits."""
    aimed, fit = (
        run.require(run.get_directions_chain(key), "activations"),
        run.require(run.whitening_chain, "activations"),
    )
    pieces, sources = [], []
    for segment in run.get_pool("activations").segments:
        names = [layout.activations(segment.owner.chain, n, key) for n in range(run.job.features.shards)]
        shards = run.finished_passes(names, "activations", [segment.owner.manifest, aimed], fit.settings)
        sources += [commits[-1] for commits in shards]
        stored = chunks.joined(list(chunks.read(run.store, *shards)))
        for is_rejected in (False, True):
            entry, own = np.full(len(segment.owner), -1), np.flatnonzero(stored["rejected"] == is_rejected)
            entry[stored["rows"][own]] = own
            has = entry[segment.theirs] >= 0
            pieces.append(
                {name: values[entry[segment.theirs][has]] for name, values in stored.items()}
                | {"rows": segment.ours[has]}
            )
        del stored  # each copy is 250 MB for a large pool with many subtasks
    sides = chunks.joined(pieces)
    del pieces
    order = np.argsort(sides["rows"], kind="stable")
    return {name: values[order] for name, values in sides.items()}, sources


def _beyond_chance(cosines: Floats, tokens: NDArray[np.int32]) -> Floats:
    return beyond_length(cosines * np.abs(cosines), tokens)


SCORERS = (
    Scorer(
        name="activations",
        version=layout.ACTIVATIONS_VERSION,
        answers="Does some passage of the row's answer look to the model like the targets' answers?",
        needs=("activations",),
        score=score,
    ),
)
