"""`evaluate`: a unit for each arm, size and seed, and then their comparison."""

from collections.abc import Sequence
from dataclasses import replace

from lessjob.evaluation import arms, trainee
from lessjob.evaluation.comparisons import commit_comparison
from lessjob.method.schedule import Schedule
from lessjob.results.publishing import Publication
from lessjob.run.run import Run
from lessjob.stages import explain
from lessjob.stages.stage import Stage, Unit
from lessjob.store.chain import retrying


def work(run: Run, index: int, later_indexes: Sequence[int] = ()) -> None:
    experiment = arms.design(run)
    unfinished = [
        i for i in (index, *later_indexes) if not experiment.has_finished(run, experiment.trials[i])
    ]
    if index in unfinished:
        from lessjob.evaluation.trials import Trials

        Trials(run, experiment).run_trials(unfinished)


def conclude(run: Run) -> None:
    """Whoever sees every trial finished compares them, so no unit has to wait for the others."""
    if (experiment := arms.designed(run)) and experiment.has_finished(run):
        retrying(lambda: commit_comparison(run, experiment))
        if not (publication := Publication(run, experiment.target)).is_current("evaluations"):
            publication.publish()


def units(run: Run) -> list[Unit]:
    slots = enumerate(arms.slots(run))
    found = [Unit("evaluate", index, f"{variant.label} seed {n}", False) for index, (variant, n) in slots]
    if not (experiment := arms.designed(run)):
        return found
    for index, trial in enumerate(experiment.trials):
        head, finished = run.heads.get(trial.chain), experiment.has_finished(run, trial)
        steps = head.total if head else Schedule(len(trial.positions), experiment.recipe).steps
        found[index] = replace(found[index], finished=finished, done=run.done(trial.chain), total=steps)
    if experiment.has_finished(run):  # the worker that was to conclude may have been killed
        published = Publication(run, experiment.target).is_current("evaluations")
        found[-1] = replace(found[-1], finished=published and run.finished(experiment.comparison_chain))
    return found


def check(run: Run) -> None:
    arms.check(run)
    trainee.check(run)


STAGE = Stage(
    name="evaluate",
    summary="Fine-tunes on selections and on random rows, with an index for each arm, size and seed.",
    image="model",
    # Both write the report, so they take turns.
    needs=lambda job: ["explain" if explain.is_wanted(job) else "score"],
    wanted=lambda job: bool(job.evaluate),
    units=units,
    counts="steps",
    work=work,
    work_jointly=work,
    conclude=conclude,
    # As if every arm were a selection, with random rows as one more.
    indexes='mulf (len $job.evaluate.arms | add1) (include "lessjob.sizes" $job) $job.evaluate.seeds',
    check=check,
)
