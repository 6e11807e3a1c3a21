"""Decide which fitted statistics a version of the pool uses, and which of its rows need a pass.

Each pass over the pool depends on statistics that are fitted on a sample of it: `gradients` on the warmup's
adapter and Adam moments, and `activations` on the whitening. A *generation* is one such fit with all the work
derived from it. A later pool joins a generation only if it is within `MAX_DRIFT` of the pool that the fit was
made on, so small edits accumulate. Otherwise it starts a generation, as it would in a new store.

`prepare` commits the decision with the pool, so every later process reads the same one.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lessjob.run.inputs import Inputs
from lessjob.run.pool import Pool, View, segment_sizes, stored_pools, view_of
from lessjob.store import layout
from lessjob.store.chain import Heads
from lessjob.store.layout import PASSES, PassName
from lessjob.store.manifest import Manifest

# A pool that grows in small steps is refitted at sizes in the ratio 1 / (1 - MAX_DRIFT), so its passes cost
# at most 1 / MAX_DRIFT times one pass over the final pool.
MAX_DRIFT = 0.25

STATISTICS_NAMES: Mapping[PassName, str] = {"gradients": "the warmup", "activations": "the whitening"}


class PoolRows(NamedTuple):
    """A pool's rows as statistics are fitted on them, which is truncated at `maxSeqLen`."""

    digests: Sequence[bytes]
    labels: Sequence[bool]  # `Index.wanted`, which decides what the warmup may train on


@dataclass(frozen=True)
class PassAssignment:
    """The stored work that a new pool reuses in one pass."""

    generation: str
    view: View
    segment_sizes: dict[str, int]
    # From the fit that it reuses, or else from the nearest one. None if the store has no fit for this pass.
    drift: float | None

    @property
    def is_refit(self) -> bool:
        return self.drift is not None and self.drift > MAX_DRIFT

    def describe_refit(self, pass_name: PassName) -> str:
        return (
            f"{self.drift:.0%} of the pool differs from the one that {STATISTICS_NAMES[pass_name]} was "
            f"fitted on (limit {MAX_DRIFT:.0%}), so it is fitted again and `{pass_name}` processes every row"
        )


def compute_drift(first: PoolRows, second: PoolRows) -> float:
    """Return the total variation distance between two pools' distributions of rows.

    Without duplicates, it is the fraction of the larger pool's rows that the smaller one lacks. It bounds the
    change in the mean of any statistic of a row, as a fraction of that statistic's range.
    """
    first_counts, second_counts = (Counter(zip(*rows, strict=True)) for rows in (first, second))
    first_size, second_size = first_counts.total(), second_counts.total()
    overlap = sum(min(n * second_size, second_counts[row] * first_size) for row, n in first_counts.items())
    return 1 - overlap / (first_size * second_size)


def assign_passes(
    heads: Heads, chain: str, rows: PoolRows, full_digests: Sequence[bytes]
) -> dict[PassName, PassAssignment]:
    """Choose each pass's generation and view for a pool that is about to be stored as `chain`.

    `activations` identifies rows by `full_digests`, so an edit beyond `maxSeqLen` redoes only that pass.
    """
    return {
        "gradients": _assign_pass(heads, chain, "gradients", rows, rows.digests),
        "activations": _assign_pass(heads, chain, "activations", rows, full_digests),
    }


def _assign_pass(
    heads: Heads, chain: str, pass_name: PassName, rows: PoolRows, digests: Sequence[bytes]
) -> PassAssignment:
    """Among the generations within `MAX_DRIFT`, take the one that leaves the fewest rows to compute."""

    def build_assignment(generation: str, drift: float | None) -> PassAssignment:
        view = view_of(digests, chain, heads, pass_name, generation)
        return PassAssignment(generation, view, segment_sizes(view, heads, pass_name), drift)

    drifts = {
        generation: _measure_drift(heads, fit, rows) for generation, fit in _list_fits(heads, pass_name)
    }
    candidates = [build_assignment(*item) for item in drifts.items() if item[1] <= MAX_DRIFT]
    if candidates:
        return min(candidates, key=lambda candidate: (candidate.segment_sizes.get(chain, 0), candidate.drift))
    return build_assignment(layout.name_generation(chain), min(drifts.values(), default=None))


def has_stale_statistics(pool: Pool, heads: Heads, inputs: Inputs) -> bool:
    """Return whether a pool that was stored without generations exceeds `MAX_DRIFT` from one of its fits.

    The check reads every row of both pools, so `inputs` caches its result in the store.
    """
    if "generations" in pool.manifest.meta:
        return False

    def exceeds_limit(fit: Manifest) -> bool:
        return inputs.recall(
            f"drift>{MAX_DRIFT}:{pool.manifest.digest}:{get_fit_pool_chain(fit)}",
            lambda: _measure_drift(heads, fit, _read_rows(pool)) > MAX_DRIFT,
        )

    fits = (heads.get(layout.name_statistics(name, layout.FIRST_GENERATION)) for name in PASSES)
    return any(exceeds_limit(fit) for fit in fits if fit and get_fit_pool_chain(fit) != pool.chain)


def get_fit_pool_chain(fit: Manifest) -> str:
    """Return the chain of the pool that a warmup or a whitening was fitted on."""
    return next(iter(fit.inputs)).rpartition("/")[0]


def _list_fits(heads: Heads, pass_name: PassName) -> Iterator[tuple[str, Manifest]]:
    """Yield each generation whose fit has a commit, with the latest one."""
    for generation in sorted({pool.generation for pool in stored_pools(heads, pass_name)}):
        if fit := heads.get(layout.name_statistics(pass_name, generation)):
            yield generation, fit


def _measure_drift(heads: Heads, fit: Manifest, rows: PoolRows) -> float:
    if fit.meta.get("origin", {}).get("has_moments"):  # imported whole, so independent of the pool
        return 0.0
    return compute_drift(_read_rows(Pool(heads, get_fit_pool_chain(fit))), rows)


def _read_rows(pool: Pool) -> PoolRows:
    return PoolRows(pool.digests, pool.index.wanted)
