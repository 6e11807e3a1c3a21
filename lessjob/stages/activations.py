"""`activations`: each row's passages nearest to and farthest from every set, for one shard of the pool."""

from collections.abc import Mapping
from functools import partial

from lessjob.method.batching import shard_size
from lessjob.run.run import Run
from lessjob.stages import gradients
from lessjob.stages.stage import Cost, Sizes, Stage, Unit, Units, along, tokens_left
from lessjob.store import layout

SHARE_OF_A_PASS = 1 / 4  # half of the blocks, and no backward pass


def work(run: Run, index: int) -> None:
    from lessjob.compute.activations import commit_shard

    commit_shard(run, index)


def _units(run: Run, segments: Mapping[str, int | None]) -> Units:
    """All sets share a unit's pass, so it has come as far as it has for the set that is furthest behind."""
    shards, keys = run.job.features.shards, run.scored_keys()

    def unit(number: int) -> Unit:
        sizes = {chain: rows and shard_size(rows, number, shards) for chain, rows in segments.items()}
        totals = [{layout.activations(c, number, key): rows for c, rows in sizes.items()} for key in keys]
        by_set = [along(run, "activations", number, f"shard {number}", own) for own in totals]
        return min(by_set, key=lambda unit: (unit.finished, unit.done))

    return Units(shards, unit)


def look(run: Run, number: int) -> None:
    keys, segments = run.scored_keys(), run.get_segment_sizes("activations")
    own = [layout.activations(segment, number, key) for segment in segments for key in keys]
    run.heads.refresh(run.whitening_chain, *map(run.get_directions_chain, keys), *own)


def cost(run: Run, sizes: Sizes) -> Cost:
    rows = sum((unit.total or 0) - unit.done for unit in _units(run, sizes.segments["activations"]))
    window_factor = sizes.pool.windowed_tokens / sizes.pool.tokens
    shared_rows = min(rows, gradients.count_shared_rows(run, sizes))
    return Cost(rows, [((rows * window_factor - shared_rows) * SHARE_OF_A_PASS, sizes.pool)])


STAGE = Stage(
    name="activations",
    summary="Finds the passages of the pool that are nearest to each set, with an index for each shard.",
    image="model",
    adapted=False,
    needs=lambda _: ["prepare"],
    follows=lambda job: ["gradients"] if gradients.shares_forward_pass(job) else [],
    units=lambda run: _units(run, run.get_segment_sizes("activations")),
    look=look,
    effort=partial(tokens_left, "activations"),
    counts="rows",
    work=work,
    indexes="float64 $job.features.shards",
    cost=cost,
)
