"""How many GPUs or cores a job's models take, for `plan` and for the local runner."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from lessjob.compute.importing import checked_lora
from lessjob.compute.loading import adapter_of
from lessjob.compute.placing import choose_gpus, stored_shapes
from lessjob.job.model import MAX_GPUS, Model
from lessjob.job.ranking import Lora
from lessjob.method import devices
from lessjob.method.footprint import BatchShape, Footprint
from lessjob.method.memory import CPU_BUDGET
from lessjob.method.model import skeleton
from lessjob.run import sizing
from lessjob.run.run import Run
from lessjob.stages.table import stages_of
from lessjob.store import layout, models

_WORTH_MORE_WORKERS = 100_000  # tokens. For fewer, to start the workers takes longer than they save.
_CPU_MARGIN = 2  # a process that runs out of memory is killed, and can't retry with less


@dataclass(frozen=True)
class Fit:
    """One of a job's models on its GPUs."""

    use: str
    key: str  # of the job file
    gpus: int
    weights: int  # bytes
    peaks: list[int]  # each GPU's


def ranking_lora(run: Run, shapes: PreTrainedModel) -> Lora | None:
    """The adapter that the job's checkpoints are of, or will be. None if its methods need none."""
    stages = stages_of(run.job, "score")
    if not any(stage.loads_model and stage.adapted for stage in stages):
        return None
    is_known = not run.job.warmup.source or run.any_warmup
    return adapter_of(run, shapes, run.lora) if is_known else checked_lora(run.origin, shapes)


def fits(
    run: Run, folder: Path, shapes: Sequence[BatchShape], capacity: float, at_hand: int = MAX_GPUS
) -> list[Fit]:
    """`folder` has the config of the job's model, and `capacity` is one GPU's bytes."""
    found = []
    for use, spec, own, lora in _uses(run, folder):
        is_own = spec is run.job.model
        pinned = run.stored_settings.get("model.dtype") if is_own else None
        dtype = pinned or ("bfloat16" if spec.dtype == "auto" else spec.dtype)
        footprint, key = Footprint(own, dtype, lora, shapes), "model" if is_own else "evaluate.model"
        gpus = choose_gpus(footprint, capacity, asked=spec.gpus, at_hand=at_hand, key=key)
        found.append(Fit(use, key, gpus, footprint.weights, footprint.peaks(gpus)))
    return found


def _uses(run: Run, folder: Path) -> Iterator[tuple[str, Model, Path, Lora | None]]:
    job = run.job
    if any(stage.loads_model for stage in stages_of(job, "score")):
        yield "ranking", job.model, folder, ranking_lora(run, skeleton(folder))
    if job.evaluate:
        if other := job.trained_model:
            folder = models.fetch(other, models.pin(other, run.inputs.digest), weights=False)
        lora = job.lora.model_copy(update={"layers": job.evaluate.layers})
        yield "evaluation", other or job.model, folder, adapter_of(run, skeleton(folder), lora)


def gpu_groups(run: Run) -> list[list[int]]:
    """The visible GPUs, in equal groups that each hold one copy of any of the job's models."""
    if (count := devices.gpu_count()) < 2:
        return [[0]] * count
    folder = models.fetch(run.job.model, run.pin, weights=False)
    size = max(fit.gpus for fit in fits(run, folder, stored_shapes(run), devices.gpu_memory(), count))
    return [list(range(first, first + size)) for first in range(0, count - size + 1, size)]


def cpu_threads(run: Run) -> list[int]:
    """The threads of each worker that shares the pool's gradient pass on this machine's CPU.

    Workers of one thread each outrun one worker with all the threads, but each holds a copy of the model.
    """
    threads, size = torch.get_num_threads(), run.heads[layout.POOL].meta.get(sizing.RECORD)
    index = run.pool.index
    tokens = run.pool.tokens_left(np.array([len(run.pool.brought)]))[0]
    if devices.gpu_count() or not size or tokens < _WORTH_MORE_WORKERS or index.widths.max() > CPU_BUDGET:
        return [threads]
    each = _CPU_MARGIN * sizing.needs_of(run.job, size, index.tokens, "cpu").memory
    most = min(threads, devices.free_memory(torch.device("cpu")) // each)
    count = max(n for n in range(1, max(1, most) + 1) if not run.job.features.shards % n and not threads % n)
    return [threads // count] * count
