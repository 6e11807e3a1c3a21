"""`targets`: the features of every target set, and of the control, at one checkpoint."""

from lessjob.method.batching import shard
from lessjob.run import chunks, settings
from lessjob.run.run import Run
from lessjob.scoring.scorer import formulas_of
from lessjob.stages.stage import SCORED_EPOCHS, Cost, Sizes, Stage, Unit, along
from lessjob.store import layout


def work(run: Run, index: int) -> None:
    from lessjob.compute.features import commit_features

    epoch, job = run.scored_epochs[index], run.job
    for key, rows in {key: run.rows(key) for key in run.scored_keys()}.items():
        name, positions = run.get_targets_chain(key, epoch), shard(rows.index.widths, 0, 1)
        commit_features(run, name, formulas_of(job), settings.of_targets(job), epoch, rows, positions)


def _chains(run: Run, epoch: int) -> dict[str, str]:
    """Those of a checkpoint, each with its set's key."""
    return {
        chain: key
        for key in run.scored_keys()
        for chain in chunks.chains_for(run.heads, run.get_targets_chain(key, epoch), formulas_of(run.job))
    }


def units(run: Run) -> list[Unit]:
    def unit(index: int, epoch: int) -> Unit:
        totals = {chain: run.size(layout.prepared(key)) for chain, key in _chains(run, epoch).items()}
        return along(run, "targets", index, f"epoch {epoch}", totals)

    return [unit(*each) for each in enumerate(run.scored_epochs)]


def cost(run: Run, sizes: Sizes) -> Cost:
    passes = [
        (len(sizes.sets[key].ids) - run.done(chain), sizes.sets[key])
        for epoch in run.scored_epochs
        for chain, key in _chains(run, epoch).items()
    ]
    rows = len(run.scored_epochs) * sum(len(sizes.sets[key].ids) for key in run.scored_keys())
    size = rows * len(formulas_of(run.job)) * run.job.features.dim * 4
    return Cost(sum(left for left, _ in passes), passes, {"target features": size})


STAGE = Stage(
    name="targets",
    summary="Computes the features of the target sets and the control, with an index for each scored epoch.",
    image="model",
    needs=lambda _: ["warmup"],
    units=units,
    counts="rows",
    work=work,
    indexes=f"float64 ({SCORED_EPOCHS})",
    cost=cost,
)
