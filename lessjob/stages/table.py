"""The table of stages, which the runners, `status`, `plan` and the packaging all read."""

import importlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from lessjob.errors import JobError
from lessjob.job.ranking import Job
from lessjob.log import log
from lessjob.run.run import Run
from lessjob.stages import STAGE_NAMES
from lessjob.stages.stage import Stage, run_unit

STAGES: dict[str, Stage] = {
    name: importlib.import_module(f"lessjob.stages.{name}").STAGE for name in STAGE_NAMES
}


def stages_of(job: Job, until: str = STAGE_NAMES[-1]) -> list[Stage]:
    """Those that the job needs, in the table's order, up to the place of `until`."""
    wanted = [name for name, stage in STAGES.items() if stage.wanted and stage.wanted(job)]
    last = STAGE_NAMES.index(until)
    return [stage for stage in with_their_needs(job, wanted) if STAGE_NAMES.index(stage.name) <= last]


def with_their_needs(job: Job, names: Iterable[str]) -> list[Stage]:
    """These stages and all that they need, directly or not, in the table's order."""
    needed = set(names)
    for name in reversed(STAGE_NAMES):
        if name in needed:
            needed.update(STAGES[name].needs(job))
    return [STAGES[name] for name in STAGE_NAMES if name in needed]


def waves(job: Job, stages: Sequence[Stage]) -> list[list[Stage]]:
    """The stages in groups that can run side by side.

    Within one, the warmup comes first, and then the table's later stages. So imported checkpoints, and the
    targets, which are few and often long, show their faults before the pool is paid for.
    """
    depths: dict[str, int] = {}
    for stage in stages:
        earlier = [*stage.needs(job), *stage.follows(job)]
        depths[stage.name] = 1 + max((depths.get(name, 0) for name in earlier), default=0)
    order = sorted(stages, key=lambda stage: (not stage.together, -STAGE_NAMES.index(stage.name)))
    return [[s for s in order if depths[s.name] == depth] for depth in sorted(set(depths.values()))]


def do_unit(run: Run, name: str, index: int, later_indexes: Sequence[int] = ()) -> None:
    """One unit of one of a ranking's stages, for a worker or a pod that also has `later_indexes` to do."""
    stage = STAGES[name]
    if stage in stages_of(run.job):
        if work_jointly := stage.work_jointly:
            stage = replace(stage, work=lambda run, index: work_jointly(run, index, later_indexes))
        if not (0 <= index < len(units := stage.units(run)) and units[index].finished):
            run.store.probe()
        run_unit(stage, run, index)
    elif name in Job.model_fields and stage.wanted:
        raise JobError(f"This job has no {name} section, so that stage has nothing to do. Add one.")
    else:
        log.info("none of the job's methods needs this stage", stage=name)
