"""`warmup`: train the LoRA on a sample of the pool and keep each epoch's checkpoint, or import some."""

from lessjob.method.schedule import Schedule, warmup_size
from lessjob.run import settings
from lessjob.run.inputs import POOL
from lessjob.run.run import Run
from lessjob.stages.stage import Cost, Sizes, Stage, Unit, along
from lessjob.store.chain import ROLLING_KEPT

_CHECKPOINT_BYTES = 12  # per parameter: itself and Adam's two moments, in fp32


def work(run: Run, _index: int) -> None:
    from lessjob.compute.importing import import_checkpoints
    from lessjob.compute.training import warm_up
    from lessjob.method.team import Team

    run.require(run.chain_of(POOL), "prepare")
    if not run.job.warmup.source:
        warm_up(run)
    elif not Team().rank:
        import_checkpoints(run)


def _schedule(run: Run, pool_size: int) -> Schedule:
    return Schedule(warmup_size(pool_size, run.job.warmup), run.job.warmup)


def units(run: Run) -> list[Unit]:
    if run.job.warmup.source:
        return [along(run, "warmup", 0, "", {run.warmup_chain: run.epochs})]
    counts = run.pool.counts if run.finished(run.chain_of(POOL)) else None
    rows = max(1, counts["rows"] - counts.get("unwanted", 0)) if counts else None
    return [along(run, "warmup", 0, "", {run.warmup_chain: rows and _schedule(run, rows).steps})]


def cost(run: Run, sizes: Sizes) -> Cost:
    if run.job.warmup.source:
        stored = {"checkpoints": _CHECKPOINT_BYTES * sizes.lora_parameters * run.epochs}
        return Cost(run.epochs - run.done(run.warmup_chain), storage=stored)
    schedule, head = _schedule(run, max(1, sum(sizes.pool.wanted))), run.heads.get(run.warmup_chain)
    steps, size = (
        head.total - head.done if head else schedule.steps,
        _CHECKPOINT_BYTES * sizes.lora_parameters,
    )
    storage = {"checkpoints": size * run.job.warmup.epochs, "rolling saves": size * ROLLING_KEPT}
    return Cost(steps, [(steps / schedule.steps_per_epoch * schedule.rows, sizes.pool)], storage)


STAGE = Stage(
    name="warmup",
    summary="Trains the LoRA, and keeps a checkpoint of every epoch.",
    image="model",
    needs=lambda _: ["prepare"],
    units=units,
    counts="steps",
    work=work,
    together=True,
    depends_on=lambda run: [settings.of_warmup(run.job), run.job.warmup.source, run.warmup_chain],
    cost=cost,
)
