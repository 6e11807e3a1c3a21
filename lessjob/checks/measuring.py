"""`plan --measure`: load the model, check it, and time the real passes on a few of the job's rows."""

import resource
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch

from lessjob.checks.fitting import ranking_lora
from lessjob.checks.plan import Plan
from lessjob.compute.loading import Base, configure_compilation, dtype_of, load_checked
from lessjob.compute.placing import shapes_of
from lessjob.method import memory
from lessjob.method.activations import LowerHalf
from lessjob.method.batching import MAX_ROWS, Row
from lessjob.method.checkpoint import Checkpoint
from lessjob.method.features import features
from lessjob.method.kernels import kernels
from lessjob.method.model import skeleton
from lessjob.method.network import Network
from lessjob.method.preflight import Differences, check_compiled_states
from lessjob.method.schedule import Schedule, count_warmup_tokens
from lessjob.method.team import Team
from lessjob.method.training import Backward, StepRows, Trainer, advance_trainers
from lessjob.run.inputs import POOL
from lessjob.run.run import Run
from lessjob.stages.activations import SHARE_OF_A_PASS
from lessjob.stages.stage import Stage
from lessjob.stages.table import stages_of
from lessjob.store import layout, models

TRAINING, GRADIENTS, ACTIVATIONS = "training", "gradients", "activations"

_LENGTHS = 3  # usual rows that are timed. Each stands for an equal share of the pool's tokens.


@dataclass(frozen=True)
class Measurement:
    device: str
    gpus: int  # 0 on a CPU
    dtype: str
    kernels: dict[str, str]
    differences: Differences
    start_up: float  # seconds to fetch, load and check the model
    longest: Row
    peaks: list[int]  # bytes on each GPU, or else of the process
    rates: dict[str, float]  # by kind of pass, the pool's rows per second
    seconds: dict[str, float]  # by stage, for what is left of it


def measure(run: Run, plan: Plan) -> Measurement:
    """`plan` must have drawn some rows."""
    job, pool, began = run.job, plan.sets[POOL], time.perf_counter()
    pin = run.pin if run.finished(layout.POOL) else models.pin(job.model, run.inputs.digest)
    base, lora = Base(job.model, pin, dtype_of(run, layout.WARMUP)), ranking_lora(run, skeleton(plan.folder))
    subject, *_, differences = load_checked(
        run, base, lora, lambda: shapes_of(s.index for s in plan.sets.values())
    )
    start_up = time.perf_counter() - began

    longest = max((survey.longest for survey in plan.sets.values() if survey.longest), key=_tokens)
    # In the real pass a row's batch-mates are of its own length, so copies of it stand in for them.
    usual = [[row] * 3 * MAX_ROWS for row in _by_tokens(pool.drawn)]
    per_token = {}
    if isinstance(subject, Network):
        configure_compilation(subject, job.model, count_warmup_tokens(pool.index.tokens, job.warmup))
        checkpoint, per_token[TRAINING] = _train(run, subject, longest, pool.drawn)
        configure_compilation(subject, job.model, pool.index.tokens)

        def gradients(rows: Sequence[Row]) -> Iterator[int]:
            for batch in features(subject, checkpoint, job.features, rows, pool=True):
                yield len(next(iter(batch.values())))

        list(gradients([longest]))
        per_token[GRADIENTS] = _mean(_second_batch(gradients(rows), rows) for rows in usual)
    if ACTIVATIONS in map(_kind, _counted(run)):
        half = subject if isinstance(subject, LowerHalf) else LowerHalf(subject.model, whole=True)
        configure_compilation(half, job.model, pool.index.tokens)
        check_compiled_states(half, longest)
        list(half.states([longest]))
        per_token[ACTIVATIONS] = _mean(
            _second_batch((len(batch) for batch, _ in half.states(rows)), rows) for rows in usual
        )

    gpus = sorted({p.device for p in subject.model.parameters() if p.is_cuda}, key=str)
    rates = {kind: len(pool) / (pool.index.tokens * seconds) for kind, seconds in per_token.items()}
    return Measurement(
        torch.cuda.get_device_name(gpus[0]) if gpus else "the CPU",
        len(gpus),
        base.dtype,
        kernels(subject.model),
        differences,
        start_up,
        longest,
        [torch.cuda.max_memory_allocated(gpu) for gpu in gpus] or [_peak_of_process()],
        rates,
        _seconds_left(run, plan, per_token),
    )


def _tokens(row: Row) -> int:
    return sum(map(len, row.sides))


def _mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values)))


def _by_tokens(rows: Sequence[Row]) -> list[Row]:
    ordered = sorted(rows, key=_tokens)
    ends = np.cumsum([*map(_tokens, ordered)])
    return [ordered[at] for at in np.searchsorted(ends, ends[-1] * (np.arange(_LENGTHS) + 0.5) / _LENGTHS)]


def _second_batch(sizes: Iterator[int], rows: Sequence[Row]) -> float:
    """Seconds per token. The first batch may compile kernels. Each ends by waiting for the device.

    A GPU is given one batch ahead, so a third must follow for the second to be timed as in a real pass.
    """
    next(sizes)
    began = time.perf_counter()
    size = next(sizes)
    return (time.perf_counter() - began) / (size * _tokens(rows[0]))


def _train(run: Run, network: Network, longest: Row, drawn: Sequence[Row]) -> tuple[Checkpoint, float]:
    """One step of a warmup, and the seconds that a token takes in it."""
    job, rows = run.job, [replace(row, rejected=None) for row in islice(drawn, run.job.warmup.batch_size)]
    enough = 2 * (memory.CPU_BUDGET if network.device.type == "cpu" else memory.CUDA_BUDGETS[1])
    rows = rows[: np.searchsorted(np.cumsum([*map(len, rows)]), enough) + 1]
    with Backward(network, [job.seed], Team()) as backward:
        trainer = Trainer(backward, rows, Schedule(len(rows), job.warmup), None)
        backward([StepRows([replace(longest, rejected=None)], 0)])
        advance_trainers([trainer])
        began = time.perf_counter()
        backward([StepRows(rows, 1)])
        seconds = time.perf_counter() - began
    return Checkpoint.decode(*trainer.checkpoint().encode(), trainer.step), seconds / sum(map(len, rows))


def _peak_of_process() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _counted(run: Run) -> list[Stage]:
    """The stages that load the model, and whose rows are known before the ranking is."""
    return [stage for stage in stages_of(run.job) if stage.loads_model and stage.cost]


def _kind(stage: Stage) -> str:
    return TRAINING if stage.counts == "steps" else GRADIENTS if stage.adapted else ACTIVATIONS


def _seconds_left(run: Run, plan: Plan, per_token: dict[str, float]) -> dict[str, float]:
    sizes, found = plan.sizes(run), {}
    for stage in _counted(run):
        assert stage.cost
        cost = stage.cost(run, sizes)
        tokens = sum(rows * of.tokens / len(of.ids) for rows, of in cost.passes)
        if not stage.adapted:  # `passes` counts half of the model as a fraction of a row
            tokens /= SHARE_OF_A_PASS
        if tokens:
            found[stage.name] = tokens * per_token[_kind(stage)]
    return found
