"""What a pod that loads the model needs of its node, apart from GPU memory.

The controller has neither torch nor, perhaps, the hub. So `prepare` records a few of the model's numbers.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from lessjob.data.tokens import model_setting
from lessjob.errors import LessjobError
from lessjob.job.model import Model
from lessjob.job.ranking import Job
from lessjob.log import log
from lessjob.run.inputs import POOL
from lessjob.run.run import Run
from lessjob.store import layout, models, outages

RECORD = "model_size"  # in the first pool's commit
GIB = 1 << 30

_PROCESS_BYTES = {"cpu": 1 * GIB, "cuda": 6 * GIB}  # Python and torch; with CUDA's libraries and Triton
_SCRATCH_BYTES = {"cpu": 1 * GIB, "cuda": 4 * GIB}  # rows in transit; compiled kernels
# Per parameter: 12 in fp32 with Adam's moments, held as tensors, encoded and in transit.
_CHECKPOINT_BYTES = 3 * 12
_TOKEN_BYTES = 16  # of a shard's rows
_LARGE_VOCAB_SIZE = 1 << 18  # for a config.json that omits vocab_size, as Gemma 3's does
_CONFIG_RETRY_TIMEOUT_SECONDS = 60


class PodNeeds(NamedTuple):
    gpus: int
    memory: int  # bytes
    disk: int

    @property
    def requests(self) -> dict[str, str]:
        sizes = {"memory": self.memory, "ephemeral-storage": self.disk}
        return {name: f"{math.ceil(size / GIB)}Gi" for name, size in sizes.items()}


def size_of(model: Model, folder: Path) -> dict[str, int]:
    """`folder` has the model's config. The counts are a usual transformer's, and err on the high side."""
    try:
        config = _load_text_config(folder)
    except (OSError, ValueError):  # the stages that load the model will say why
        return {"files": 0, "parameters": 0, "widths": 0}

    def count(*names: str, otherwise: int = 0) -> int:
        return next((n for name in names if isinstance(n := getattr(config, name, None), int)), otherwise)

    width = count("hidden_size", "n_embd", "d_model")
    blocks = count("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    inner = count("intermediate_size", otherwise=4 * width)
    experts = count("num_local_experts", "num_experts", "n_routed_experts", otherwise=1)
    mlp = 3 * width * max(inner, experts * count("moe_intermediate_size", otherwise=inner))
    parameters = 2 * count("vocab_size", otherwise=_LARGE_VOCAB_SIZE) * width + blocks * (4 * width**2 + mlp)
    if model.on_hub:
        listed = model_setting(folder / "model.safetensors.index.json", "metadata") or {}
        files = listed.get("total_size") or parameters * (4 if "32" in str(config.dtype) else 2)
    else:
        files = sum(file.entry.size for file in models.model_files(model))
    return {"files": int(files), "parameters": parameters, "widths": blocks * (12 * width + 3 * inner)}


def _load_text_config(model_directory: Path) -> Any:
    """Load the language model's config. Without transformers, the architecture's defaults are missing."""
    try:
        from transformers import AutoConfig
    except ImportError:  # in the controller's image
        values = json.loads((model_directory / "config.json").read_bytes())
        values |= values.get("text_config") or {}
        return SimpleNamespace(**{"dtype": values.get("torch_dtype")} | values)
    return AutoConfig.from_pretrained(model_directory, trust_remote_code=False).get_text_config()


def is_cached(job: Job) -> bool:
    return any(level and level.model_cache for level in (job.kubernetes, job.kubernetes.model_stages))


def needs_of(job: Job, size: Mapping[str, int], pool_tokens: int, variant: str | None = None) -> PodNeeds:
    variant = variant or job.kubernetes.variant
    memory = _PROCESS_BYTES[variant] + _TOKEN_BYTES * pool_tokens // job.features.shards
    memory += int(_CHECKPOINT_BYTES * job.lora.r * job.lora.layers * size["widths"])
    if variant == "cpu":  # the weights, and half as much again for activations
        memory += size["parameters"] * (3 if job.model.dtype == "bfloat16" else 6)
    disk = _SCRATCH_BYTES[variant] + (0 if is_cached(job) else int(1.1 * size["files"]))
    return PodNeeds((job.model.gpus or 1) if variant == "cuda" else 0, memory, disk)


def pod_needs(run: Run) -> PodNeeds | None:
    """Compute what `plan` prints. Return None before `prepare`, or if the model's size can't be found."""
    if not (first_pool := run.heads.get(layout.POOL)):
        return None
    if not (size := first_pool.meta.get(RECORD) or _fetch_model_size(run)):
        return None
    current_pool = run.heads.get(run.chain_of(POOL)) or first_pool
    return needs_of(run.job, size, current_pool.meta["counts"].get("tokens", 0))


def _fetch_model_size(run: Run) -> dict[str, int] | None:
    """Read the size from the pinned model's config, for a store of format 1, which has no `RECORD`."""
    try:
        with outages.briefly(_CONFIG_RETRY_TIMEOUT_SECONDS):
            return size_of(run.job.model, models.fetch(run.job.model, run.pin, weights=False))
    except LessjobError as error:  # pods may still have the model, in `modelCache` or in the store
        log.warning(
            "can't read the model's size, so set kubernetes.modelStages.resources.requests",
            because=str(error),
        )
        return None
