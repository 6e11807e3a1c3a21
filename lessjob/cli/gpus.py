"""What `plan` says of GPUs: their memory, the pods' start-up, and what `--measure` found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lessjob.report.wording import counted

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from lessjob.checks.fitting import Fit
    from lessjob.checks.measuring import Measurement
    from lessjob.checks.startup import StartUp
    from lessjob.job.ranking import Job, Lora
    from lessjob.run.sizing import PodNeeds

ASSUMED_GIB = 80
_USABLE = 0.985  # of the size that a GPU is sold by. An H100 of "80 GB" has 79.2 GiB.


def gpus_to_plan_for(job: Job, gib: float | None) -> tuple[float, int, str]:
    """One GPU's bytes, how many there are, and where these come from."""
    import torch

    from lessjob.job.model import MAX_GPUS
    from lessjob.method import devices
    from lessjob.run.sizing import GIB

    is_for_here = not job.kubernetes.registry or devices.is_given()
    if not gib and is_for_here and torch.cuda.is_available():
        return devices.gpu_memory(), torch.cuda.device_count(), f"the {torch.cuda.get_device_name()} here"
    return _USABLE * GIB * (gib or ASSUMED_GIB), MAX_GPUS, f"GPUs of {gib or ASSUMED_GIB:g} GB (--gpu-memory)"


def adapter_lines(shapes: PreTrainedModel, lora: Lora) -> Iterator[str]:
    from lessjob.method.lora import coverage

    adapted, left_out = coverage(shapes, lora)
    yield f"adapts {', '.join(adapted)}"
    if left_out:
        yield f"leaves out {', '.join(left_out)}"


def memory_lines(job: Job, fits: Sequence[Fit], needs: PodNeeds | None) -> Iterator[str]:
    for fit in fits:
        yield (
            f"{fit.use:<11}{counted(fit.gpus, 'GPU')} for {_gib([fit.weights])} of weights; "
            f"with the longest row, a peak of {_gib(fit.peaks)}"
        )
    asked = {"model": job.model.gpus}
    if job.trained_model:
        asked["evaluate.model"] = job.trained_model.gpus
    for key, given in asked.items():
        if not given and (gpus := max((fit.gpus for fit in fits if fit.key == key), default=1)) > 1:
            yield f"A local run takes as many by itself. For Kubernetes, set {key}.gpus: {gpus}."
    if needs:
        yield (
            "Each pod requests "
            + " and ".join(f"{size} of {what}" for what, size in needs.requests.items())
            + "."
        )


def start_up_lines(start: StartUp, gpus: int, work_hours: float, *, cached: bool) -> tuple[str, list[str]]:
    from lessjob.checks.startup import COMPILE_SECONDS, DOWNLOAD_RATE

    def described(*, cached: bool) -> str:
        hours = gpus * start.seconds(cached=cached) / 3600
        return f"{hours:,.2f} GPU-hours, {hours / (hours + work_hours):.0%} of the whole"

    lines = [
        f"It assumes downloads at {DOWNLOAD_RATE / 1e6:.0f} MB/s, and {COMPILE_SECONDS // 60} minutes to "
        "compile any linear attention. A local worker starts only once."
    ]
    if not cached and start.pods > 1 and start.shareable > start.each:
        lines.append(f"With kubernetes.modelCache, one pod would do both for all: {described(cached=True)}.")
    return f"Start-up of {counted(start.pods, 'pod')} on Kubernetes: {described(cached=cached)}", lines


def measured_lines(found: Measurement, pods: int, uncounted: Sequence[str]) -> tuple[str, list[str]]:
    def spent(seconds: float) -> str:
        hours = seconds * max(1, found.gpus) / 3600
        amount, unit = (hours, "hours") if hours >= 0.5 else (60 * hours, "minutes")
        return f"{amount:,.1f} {'GPU-' * bool(found.gpus)}{unit}"

    in_a_batch, plain, *_ = found.differences
    rows = {
        "kernels": ", ".join(f"{part}: {kernel}" for part, kernel in found.kernels.items()),
        "check": f"passed: a row moves by {in_a_batch:.1e} in a batch, {plain:.1e} with plain kernels",
        "longest row": f"{max(map(len, found.longest.sides)):,} tokens",
        "peak memory": _gib(found.peaks),
        **{kind: f"{rate:,.2f} rows per second" for kind, rate in found.rates.items()},
        "work left": spent(sum(found.seconds.values()))
        + f", not counting {' and '.join(uncounted)}" * bool(uncounted),
        **{f"  {stage}": spent(seconds) for stage, seconds in found.seconds.items()},
        "start-up": f"{found.start_up:,.0f} s to fetch, load and check the model",
        f"  {counted(pods, 'pod')}": f"{spent(pods * found.start_up)}, if each takes as long",
    }
    where = f"{found.gpus} × {found.device}" if found.gpus else found.device
    return f"Measured on {where}, in {found.dtype}", [f"{what:<15}{value}" for what, value in rows.items()]


def _gib(sizes: Sequence[int]) -> str:
    return " and ".join(f"{size / (1 << 30):,.1f}" for size in sizes) + " GiB"
