"""What a stage is, and the one function that does a unit of one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np
import structlog

from lessjob.errors import JobError
from lessjob.job.ranking import Job
from lessjob.log import log
from lessjob.report.wording import printable
from lessjob.run.rows import Index
from lessjob.run.run import Run
from lessjob.store.chain import retrying
from lessjob.store.layout import PassName

# For `Stage.indexes`.
SCORED_EPOCHS = 'include "lessjob.scoredEpochs" $job'


class View(Protocol):
    """A job file together with what its store held at the last `refresh`."""

    def refresh(self) -> None: ...


V = TypeVar("V", bound=View)


@dataclass(frozen=True)
class Unit:
    """The part of a stage that one worker or pod does at a time, and how far it has come."""

    stage: str
    index: int
    label: str
    finished: bool
    done: int = 0
    total: int | None = None  # None until it is known

    @property
    def name(self) -> str:
        return printable(f"{self.stage} {self.label}").strip()


@dataclass(frozen=True)
class Units(Sequence[Unit]):
    """Each is worked out when it is asked for, since a worker needs only one of perhaps thousands."""

    size: int
    make: Callable[[int], Unit]

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Unit]:
        return map(self.make, range(self.size))

    def __getitem__(self, index: Any) -> Any:
        return self.make(range(self.size)[index])


@dataclass(frozen=True, kw_only=True)
class Step(Generic[V]):
    """Work that is split into units. A ranking's stages are steps, and so are a curation's phases."""

    name: str
    units: Callable[[V], Sequence[Unit]]
    work: Callable[[V, int], None]  # does what is missing of one unit, from what is committed
    counts: str = ""  # the noun for a unit's `done` and `total`
    conclude: Callable[[V], None] | None = None  # called after every unit, even one that was finished
    look: Callable[[V, int], None] = lambda view, _: view.refresh()  # reads again what bears on one unit

    def missing(self, view: V) -> list[Unit]:
        return [unit for unit in self.units(view) if not unit.finished]


@dataclass(frozen=True)
class Sizes:
    """What `plan` has found out about a job, before anything of it is stored."""

    pool: Index
    sets: Mapping[str, Index]  # by key
    segments: Mapping[PassName, Mapping[str, int]]  # each pass's `Pool.segment_sizes`
    lora_parameters: int


@dataclass(frozen=True)
class Cost:
    """What is left of a stage's work, and what all of it takes in the store."""

    left: int  # of what the stage `counts`
    passes: Sequence[tuple[float, Index]] = ()  # so many rows like these go through the model, and back
    storage: Mapping[str, int] = field(default_factory=dict)  # bytes, by kind


@dataclass(frozen=True, kw_only=True)
class Stage(Step[Run]):
    """A step of a ranking, with an image and a chart. Its module imports torch only to do work."""

    summary: str  # a sentence, for its chart
    image: Literal["core", "text", "model"]  # what its work imports: see images/Dockerfile
    needs: Callable[[Job], Sequence[str]]  # the stages that must have finished, for this job
    # Earlier stages of the table that do some of its work as they go. A runner starts it after them.
    follows: Callable[[Job], Sequence[str]] = lambda _: ()
    # Whether a job wants it for its own sake. Without this, it runs if a stage that is wanted needs it.
    wanted: Callable[[Job], bool] | None = None
    indexes: str | None = None  # its number of units as Helm works it out from `$job`, if that isn't 1
    adapted: bool = True  # if it loads the model, whether it gives it the job's LoRA
    together: bool = False  # all of a machine's GPUs work on its one unit
    # In place of `work`, given also the worker's later units, of which it may do some in the same passes.
    work_jointly: Callable[[Run, int, Sequence[int]], None] | None = None
    by_core: bool = False  # on a CPU, its units are worth a worker for each core
    asks: bool = False  # to run it by hand is to ask for the job's results, and so takes the store over
    # The part of a job that its work follows from, if not all. Another change leaves its running Job alone.
    depends_on: Callable[[Run], Any] | None = None
    check: Callable[[Run], object] | None = None  # refuses, once the job is prepared, what it can't do
    cost: Callable[[Run, Sizes], Cost] | None = None  # without it, `plan` goes by its units
    # The work in the last so many of what each unit `counts`, in any measure that is proportional to time.
    effort: Callable[[Run, Sequence[int]], float] = lambda _, left: sum(left)

    @property
    def loads_model(self) -> bool:
        return self.image == "model"


def tokens_left(pass_name: PassName, run: Run, rows_left: Sequence[int]) -> float:
    """The `effort` of a pass over the pool's shards, which take their longest rows first."""
    return float(run.get_pool(pass_name).tokens_left(np.multiply(rows_left, run.job.features.shards)).sum())


def along(run: Run, stage: str, index: int, label: str, totals: Mapping[str, int | None]) -> Unit:
    """A unit that is some chains, each with the total that is expected until it has a commit."""
    heads = {chain: run.heads[chain] for chain in totals if chain in run.heads}
    known = [heads[chain].total if chain in heads else total for chain, total in totals.items()]
    done = sum(head.done for head in heads.values())
    total = None if None in known else sum(filter(None, known))
    return Unit(stage, index, label, all(map(run.finished, totals)), done, total)


def run_unit(step: Step[V], view: V, index: int) -> None:
    """Do what is missing of one unit. Every runner and every pod comes through here."""
    units = step.units(view)
    if not 0 <= index < len(units):
        raise JobError(f"{step.name} has indexes 0 to {len(units) - 1} in this job, and no index {index}.")

    def attempt() -> None:
        step.look(view, index)
        if not step.units(view)[index].finished:
            step.work(view, index)

    with structlog.contextvars.bound_contextvars(stage=step.name, index=index):
        if units[index].finished:
            log.info("already finished")
        else:
            retrying(attempt)
            step.look(view, index)
        if step.conclude:
            step.conclude(view)
