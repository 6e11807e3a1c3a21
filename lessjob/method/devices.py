"""The available devices: whether the GPUs work, their free memory, and copies to and from them."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from lessjob.errors import FatalError, one_line

GIVEN = "LESSJOB_GPUS"  # the charts set it in a pod that has GPUs

_LEAST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
# Only torch's own allocator has a class for it. Triton, CUDA and its libraries raise a RuntimeError.
_OUT_OF_MEMORY = re.compile(r"out[ _]of[ _]memory|_ALLOC(ATION)?_FAILED|can't allocate memory", re.IGNORECASE)


def is_given() -> bool:
    return os.environ.get(GIVEN, "0") not in ("", "0")


def gpu_count() -> int:
    """The GPUs to use. One that is there and doesn't work is an error, never a run on the CPU."""
    given = is_given()
    if not (given or torch.cuda.device_count()):  # this asks the driver's NVML, and works with any version
        return 0
    if fault := _fault():
        instead = "" if given else " To use the CPU, set CUDA_VISIBLE_DEVICES to the empty string."
        raise FatalError(
            f"This {'pod was given' if given else 'machine has'} a GPU, and can't use it: {fault}{instead}"
        )
    return torch.cuda.device_count()


@functools.cache
def _fault() -> str | None:
    if not torch.version.cuda and not torch.version.hip:
        return f"torch {torch.__version__} is a CPU build. Use the images of kubernetes.variant: cuda."
    try:
        torch.cuda.init()
        float(torch.ones(1, device="cuda").sum())
    except RuntimeError as error:
        said, major = one_line(error).partition(". ")[0], str(torch.version.cuda).partition(".")[0]
        if "no kernel image" in said:
            return f"this torch has no kernels for a {torch.cuda.get_device_name()}. Use a newer GPU."
        driver = (
            f"CUDA {major} needs an NVIDIA driver of version {_LEAST_DRIVERS.get(major, 'that supports it')}"
        )
        return (
            f"{said}. {driver} or later; nvidia-smi shows the node's. If a pod sees no driver at all, set "
            "kubernetes.runtimeClass to the cluster's GPU runtime, which is usually `nvidia`."
        )
    return None


def gpu_memory() -> int:
    """Of the smallest GPU."""
    return int(
        min(torch.cuda.get_device_properties(n).total_memory for n in range(torch.cuda.device_count()))
    )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    # A container sees the whole machine's memory, and is killed at its own limit.
    cgroup = Path("/sys/fs/cgroup")
    for limit_file, usage_file, field in _CGROUP_FILES:
        if (cgroup / limit_file).exists() and (limit := (cgroup / limit_file).read_text().strip()).isdigit():
            usage = dict(line.split() for line in (cgroup / usage_file).read_text().splitlines())
            free = min(free, int(limit) - int(usage[field]))
    return free


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `array` to `device` without waiting for the kernels that are queued there."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


class Download:
    """A copy of tensors to the host, queued behind the kernels that compute them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def wait_for_tensors(self) -> list[Tensor]:
        for event in self._events:
            event.synchronize()
        return self._copies


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
