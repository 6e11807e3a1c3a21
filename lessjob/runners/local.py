"""The local runner: a worker process for each copy of the model that the machine can hold."""

import os
import socket
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Self

from lessjob.errors import NotReadyError
from lessjob.log import PROGRESS, log
from lessjob.run.inputs import POOL
from lessjob.run.requests import claim, require_in_charge
from lessjob.run.run import Run
from lessjob.runners import scheduling
from lessjob.runners.display import Display
from lessjob.runners.worker import Event, Worker
from lessjob.scoring.scorer import commit_scores
from lessjob.stages.stage import Stage, Unit, run_unit
from lessjob.stages.table import STAGES, do_unit, stages_of, waves, with_their_needs
from lessjob.store.chain import retrying

Environment = Mapping[str, str]


def run_locally(run: Run, stages: Sequence[Stage], places: Sequence[Environment] | None = None) -> None:
    """Do what is missing of `stages`. `places` is each worker's environment; by default, one per GPU."""
    order = [stage for wave in waves(run.job, stages) for stage in wave]
    with Display(run, order) as display, _Runner(run, display, places) as runner:
        for stage in order:
            if pending := stage.missing(run):
                runner.do(stage, pending)
                run.refresh()
                display.refresh()


def run_by_index(run: Run, name: str, index: int, workers: int | None) -> None:
    """What a pod does: one unit or, as one of so many `workers`, its share of them.

    Helm sizes a Job without seeing the store, whose value of a key that the job leaves out may differ.
    """
    stage = STAGES[name]
    claim(run, again=stage.asks)
    units = stage.units(run) if stage in stages_of(run.job) else ()
    is_due = 0 <= index < len(units) and not units[index].finished
    if is_due and not units[index].done:
        scheduling.require_not_hounded(name)
    size = None if workers else scheduling.array_size()
    if size and size < len(units) and size < (left := len(stage.missing(run))):
        log.warning(
            f"this array has {size} tasks, and {name} has {left} units left. "
            f"Use an array of 0-{len(units) - 1}, or add --of {size}"
        )
    if stage.together and is_due and "WORLD_SIZE" not in os.environ:
        from lessjob.checks.fitting import gpu_groups

        if len(places := gpu_places(gpu_groups(run))) > 1:
            run_locally(run, [stage], places)
            return
    try:
        own_indexes = range(index, len(stage.units(run)) or 1, workers) if workers else [index]
        for position, own_index in enumerate(own_indexes, 1):
            do_unit(run, name, own_index, own_indexes[position:])
    except NotReadyError as error:
        before = with_their_needs(run.job, stage.needs(run.job))
        if not (lacking := [earlier.name for earlier in before if earlier.missing(run)]):
            raise
        raise NotReadyError(
            f"{name} needs {', '.join(lacking)} to have finished in {run.store.location}. "
            f"Run the {lacking[0]} stage first."
        ) from error


def score_in_process(run: Run) -> None:
    """Commit a job's scores, and publish nothing. The model stays loaded for the next call."""
    stages = stages_of(run.job, "score")[:-1]
    run.require(run.chain_of(POOL), "prepare")
    of_the_pool_alone = [stage for stage in stages if stage.depends_on]  # these are the long ones
    if unfinished := [stage.name for stage in of_the_pool_alone if stage.missing(run)]:
        raise NotReadyError(
            f"That would take the {unfinished[0]} stage, which has not finished. Use `lessjob run` first."
        )
    for stage in stages:
        for unit in stage.missing(run):
            run_unit(replace(stage, conclude=None), run, unit.index)
    for error in retrying(partial(commit_scores, run)).values():
        raise error


def gpu_places(groups: list[list[int]]) -> list[Environment]:
    """One environment per group of GPUs. A group counts among the visible ones."""
    if len(groups) < 2:
        return [{}]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(gpu) for group in groups for gpu in group]
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[gpu] for gpu in group)} for group in groups]


class _Runner:
    def __init__(self, run: Run, display: Display, places: Sequence[Environment] | None) -> None:
        self._run, self._display, self._places = run, display, places
        self._open = ExitStack()
        self._environments: Sequence[Environment] = ()
        self._workers: list[Worker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def do(self, stage: Stage, pending: list[Unit]) -> None:
        if not stage.loads_model:
            self._drain(self._any_worker(), deque(pending))
            return
        if self._places is None:
            self._places = gpu_places(self._any_worker().ask(self._run, {}, _log))
        if stage.together and len(self._places) > 1:
            leader, *followers = self._start(_team(self._places))
            unit = {"stage": stage.name, "index": 0}
            self._together(
                [
                    partial(self._work, leader, pending[0]),
                    *(partial(w.ask, self._run, unit, _log) for w in followers),
                ]
            )
        else:
            places = self._by_core(stage, self._places)
            workers = self._start(places)
            queues = [deque(pending)] * len(workers)
            if stage.work_jointly:  # each worker must know which units are its own
                queues = [deque(pending[offset :: len(workers)]) for offset in range(len(workers))]
            self._together([partial(self._drain, *pair) for pair in zip(workers, queues, strict=True)])
            if places is not self._places:  # to free their copies of the model
                self._start([])

    def _by_core(self, stage: Stage, usual: Sequence[Environment]) -> Sequence[Environment]:
        """In place of one worker, several that share the CPU, if that is faster."""
        if not stage.by_core or len(usual) > 1:
            return usual
        counts = self._any_worker().ask(self._run, {"threads": True}, _log)
        shares = [{"OMP_NUM_THREADS": str(count), "MKL_NUM_THREADS": str(count)} for count in counts]
        return shares if len(shares) > 1 else usual

    def _any_worker(self) -> Worker:
        return (self._workers or self._start([{}]))[0]

    def _start(self, environments: Sequence[Environment]) -> list[Worker]:
        """A worker in each environment. Those that are running stay, if they are in the same ones."""
        if list(environments) != self._environments:
            self._open.close()
            self._environments = list(environments)
            self._workers = [self._open.enter_context(Worker(environment)) for environment in environments]
        return self._workers

    def _together(self, tasks: list[Callable[[], object]]) -> None:
        """Run the tasks side by side. If one fails, every worker is ended."""
        with ThreadPoolExecutor(len(tasks)) as pool:
            try:
                for future in as_completed([pool.submit(task) for task in tasks]):
                    future.result()
            except BaseException:
                for worker in self._workers:
                    worker.kill()
                raise

    def _drain(self, worker: Worker, queue: deque[Unit]) -> None:
        """Have a worker do units from a queue that others may share."""
        while True:
            try:
                unit = queue.popleft()
            except IndexError:
                return
            self._work(worker, unit, list(queue) if STAGES[unit.stage].work_jointly else [])

    def _work(self, worker: Worker, unit: Unit, later_units: Sequence[Unit] = ()) -> None:
        later_by_index = {later.index: later for later in later_units}

        def on_event(event: Event) -> None:
            if event["event"] == PROGRESS:
                self._display.advance(
                    later_by_index.get(event.get("index", -1), unit), event["done"], event["total"]
                )
            else:
                _log(event)

        if not STAGES[unit.stage].together:  # a pod's team must go on for the job that adopts it
            require_in_charge(self._run)
        self._display.advance(unit, unit.done, unit.total)
        order = {"stage": unit.stage, "index": unit.index, "later_indexes": list(later_by_index)}
        worker.ask(self._run, order, on_event)
        self._display.finish(unit)


def _log(event: Event) -> None:
    getattr(log, event.pop("level"))(**event)


def _team(places: Sequence[Environment]) -> list[Environment]:
    """The variables by which accelerate finds the other processes of a data-parallel run."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(len(places))}
    # Each process sees only its own GPUs, so the first of them is its local rank.
    return [{**place, **shared, "RANK": str(rank), "LOCAL_RANK": "0"} for rank, place in enumerate(places)]
