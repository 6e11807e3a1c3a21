"""`gradients`: the features of one shard of the pool at one checkpoint."""

from collections.abc import Mapping
from functools import partial
from itertools import islice

from lessjob.job.ranking import Job
from lessjob.method.batching import shard_size
from lessjob.run import chunks, settings
from lessjob.run.inputs import POOL
from lessjob.run.run import Run
from lessjob.scoring.scorer import formulas_of, scorers_of
from lessjob.stages.stage import SCORED_EPOCHS, Cost, Sizes, Stage, Unit, Units, along, tokens_left
from lessjob.store import layout


def epoch_and_shard(run: Run, index: int) -> tuple[int, int]:
    """What an index stands for."""
    checkpoint, number = divmod(index, run.job.features.shards)
    return run.scored_epochs[checkpoint], number


def shares_forward_pass(job: Job) -> bool:
    """Return whether its first epoch also serves `activations`, whose states lie below the adapter."""
    required_stages = {stage for scorer in scorers_of(job.methods) for stage in scorer.needs}
    is_upper_half = not job.warmup.source and job.lora.layers <= 0.5
    return is_upper_half and {"activations", "gradients"} <= required_stages


def count_shared_rows(run: Run, sizes: Sizes) -> int:
    """Return how many rows it has yet to pass to `activations`."""
    if not shares_forward_pass(run.job):
        return 0
    first_epoch_units = islice(_units(run, sizes.segments["gradients"]), run.job.features.shards)
    return sum((unit.total or 0) - unit.done for unit in first_epoch_units)


def work(run: Run, index: int) -> None:
    from lessjob.compute.features import commit_features

    (epoch, number), job = epoch_and_shard(run, index), run.job
    activations_shard = number if shares_forward_pass(job) and epoch == run.scored_epochs[0] else None
    for owner in (segment.owner for segment in run.pool.segments):
        name, positions = (
            layout.gradients(owner.chain, epoch, number),
            owner.shard(number, job.features.shards),
        )
        pinned = settings.of_gradients(job)
        commit_features(
            run, name, formulas_of(job), pinned, epoch, owner, positions, activations_shard=activations_shard
        )


def _units(run: Run, segments: Mapping[str, int | None]) -> Units:
    """Each is one shard of every segment."""
    shards, methods = run.job.features.shards, formulas_of(run.job)

    def unit(index: int) -> Unit:
        epoch, number = epoch_and_shard(run, index)
        totals = {
            chain: rows and shard_size(rows, number, shards)
            for segment, rows in segments.items()
            for chain in chunks.chains_for(run.heads, layout.gradients(segment, epoch, number), methods)
        }
        return along(run, "gradients", index, f"epoch {epoch} shard {number}", totals)

    return Units(len(run.scored_epochs) * shards, unit)


def look(run: Run, index: int) -> None:
    names = [
        layout.gradients(segment, *epoch_and_shard(run, index))
        for segment in run.get_segment_sizes("gradients")
    ]
    run.heads.refresh(
        run.warmup_chain, *(chain for name in names for chain in chunks.spellings(run.heads, name))
    )


def cost(run: Run, sizes: Sizes) -> Cost:
    rows = sum((unit.total or 0) - unit.done for unit in _units(run, sizes.segments["gradients"]))
    features = len(formulas_of(run.job)) * len(run.scored_epochs) * sum(sizes.segments["gradients"].values())
    size = features * run.job.features.dim * run.job.features.bits // 8
    return Cost(rows, [(rows, sizes.pool)], {"pool features": size})


STAGE = Stage(
    name="gradients",
    summary="Computes the pool's gradient features, with an index for each scored epoch and shard.",
    image="model",
    needs=lambda _: ["warmup"],
    units=lambda run: _units(run, run.get_segment_sizes("gradients")),
    look=look,
    by_core=True,
    effort=partial(tokens_left, "gradients"),
    counts="rows",
    work=work,
    indexes=f"mulf ({SCORED_EPOCHS}) $job.features.shards",
    depends_on=lambda run: [
        run.keys[POOL],
        settings.of_warmup(run.job),
        settings.of_gradients(run.job),
        formulas_of(run.job),
    ],
    cost=cost,
)
