"""Load a base model from a folder, or refuse it from its config alone."""

import copy
import ctypes
import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedModel

from lessjob.errors import ModelError, one_line
from lessjob.method import devices, norms, products
from lessjob.method.anatomy import blocks_of, decoder_of, half_of, logits_from

# The formats that transformers can turn back into plain weights as it loads them.
_DEQUANTISED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}

transformers.logging.disable_progress_bar()


def default_dtype() -> str:
    return "bfloat16" if devices.gpu_count() else "float32"


def skeleton(folder: Path, dtype: str | None = None) -> PreTrainedModel:
    """The model on the meta device: every shape, and no weights. One that lessjob can't serve is refused."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _dequantising(config)
        if config.is_encoder_decoder:
            raise unserved(config, "is an encoder with a decoder")
        with torch.device("meta"):
            options = {"dtype": getattr(torch, dtype)} if dtype else {}
            model: PreTrainedModel = _builder(config)(config, **options).requires_grad_(False).eval()
    except (OSError, ValueError, ImportError) as error:
        raise ModelError(f"model: not a language model that transformers knows: {one_line(error)}") from error
    if not isinstance(model.get_output_embeddings(), nn.Linear):
        raise unserved(config, "has no plain head that predicts tokens")
    causal = [
        bool(module.is_causal) for module in decoder_of(model).modules() if hasattr(module, "is_causal")
    ]
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True)
    if is_encoder or (causal and not any(causal)):
        raise unserved(config, "lets a token see those after it")
    _require_known_logits(model)
    return model


def unserved(config: Any, because: str) -> ModelError:
    return ModelError(
        f"model: lessjob can't use this {config.model_type} model, which {because}. "
        "docs/models.md lists the families that are tested."
    )


def _builder(config: Any) -> Any:
    """The checkpoint's own class, so that the adapter's names are those that other tools will look for."""
    for name in config.architectures or ():
        if name.endswith("ForConditionalGeneration") and hasattr(transformers, name):
            return getattr(transformers, name)._from_config
    return AutoModelForCausalLM.from_config


def _dequantising(config: Any) -> dict[str, Any]:
    """The options that load quantised weights as plain ones."""
    stored = getattr(config, "quantization_config", None)
    if not (stored := stored or getattr(config.get_text_config(), "quantization_config", None)):
        return {}
    if (method := stored.get("quant_method", "bitsandbytes")) not in _DEQUANTISED:
        raise ModelError(
            f"model: its weights are quantised with {method!r}. Use the bfloat16 or float32 release of it."
        )
    return {"quantization_config": getattr(transformers, _DEQUANTISED[method])(dequantize=True)}


class _States(tuple[Tensor]):
    """A decoder's output, with nothing in it but the last states."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def _require_known_logits(model: PreTrainedModel) -> None:
    """Runs what lies around the decoder and the head, on made-up states. It needs no weights, as a rule."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    states = torch.linspace(-50, 50, 4 * head.in_features).view(1, 4, -1)
    theirs = None
    with (
        patch.object(decoder_of(model), "forward", lambda *_, **__: _States([states])),
        patch.object(head, "forward", lambda x: x),
        suppress(Exception),  # then preflight.py is the first that can tell
    ):
        theirs = model(input_ids=torch.arange(1, 5)[None], use_cache=False).logits.cpu().view_as(states)
    if theirs is not None:
        require_same_logits(model, logits_from(config, states), theirs)


def require_same_logits(model: PreTrainedModel, ours: Tensor, theirs: Tensor) -> None:
    if ours.shape != theirs.shape or (ours - theirs).norm() > 0.02 * theirs.norm():
        raise unserved(model.config, "makes its logits in a way that lessjob doesn't know")


def lower_half(whole: PreTrainedModel) -> PreTrainedModel:
    """A skeleton without the head and the later blocks, whose class then loads no weights for those.

    The config stays as it is, since some models work out their shapes or scales from their depth.
    """
    if not blocks_of(whole):
        raise unserved(whole.config, "has no blocks that lessjob can find, as `activations` must")
    base: Any = type(whole.base_model)

    def initialise(self: Any, *arguments: Any, **options: Any) -> None:
        base.__init__(self, *arguments, **options)
        blocks = blocks_of(self)
        for stack in [m for m in self.modules() if isinstance(m, nn.ModuleList) and blocks[0] in m]:
            del stack[half_of(blocks) :]

    # transformers goes by a class's name and module to convert its weights and to choose its kernels.
    halved = type(base.__name__, (base,), {"__init__": initialise, "__module__": base.__module__})
    with torch.device("meta"):
        shapes: PreTrainedModel = halved._from_config(copy.deepcopy(whole.config), dtype=whole.dtype)  # type: ignore[attr-defined]
    shapes.requires_grad_(False).eval()
    return shapes


def device_map(model: PreTrainedModel, counts: Sequence[int]) -> dict[str, int]:
    """So many blocks on each GPU in turn. The rest, such as the embeddings and the head, is on the first."""
    gpus = [gpu for gpu, count in enumerate(counts) for _ in range(count)]
    blocks, found = dict(zip(blocks_of(model), gpus, strict=True)), {}

    def place(module: nn.Module, path: str) -> None:
        if module in blocks or blocks.keys().isdisjoint(module.modules()):
            found[path.removesuffix(".")] = blocks.get(module, 0)
            return
        for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            found[path + name] = 0
        for name, child in module.named_children():
            place(child, f"{path}{name}.")

    place(model, "")
    return found


def load(folder: Path, dtype: str, *, halved: bool = False, spread: Sequence[int] = ()) -> PreTrainedModel:
    """The frozen model, with dropout off: on the CPU, on one GPU, or with `spread` blocks on several."""
    shapes = lower_half(skeleton(folder)) if halved else skeleton(folder)
    placement: Any = None
    if devices.gpu_count():
        # cuDNN's attention plans anew for each shape, and no two batches share one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        placement = device_map(shapes, spread) if len(spread) > 1 else {"": torch.cuda.current_device()}
    else:
        _keep_freed_memory()
    verbosity = transformers.logging.get_verbosity()
    try:
        if halved:  # or it lists every weight that is left out
            transformers.logging.set_verbosity_error()
        loaded: Any = type(shapes).from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            device_map=placement,
            use_safetensors=True,
            use_kernels=False,  # or, on a GPU, it downloads code from the hub and runs it
            output_loading_info=True,
            **_dequantising(shapes.config),
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        if devices.is_out_of_memory(error):
            raise ModelError(
                f"model: its {dtype} weights don't fit in the memory that is free. End other programs that "
                "use it, or raise model.gpus."
            ) from error
        raise ModelError(f"model: its safetensors weights can't be loaded: {one_line(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    model: PreTrainedModel = loaded[0]
    unused = {"norm.weight"} if halved else set()  # the last norm is never reached
    if missing := sorted(set(loaded[1]["missing_keys"]) - unused):  # transformers would fill these with noise
        raise ModelError(f"model: {len(missing)} weights are missing from its files, such as {missing[0]}.")
    return frozen(model)


def frozen(model: PreTrainedModel) -> PreTrainedModel:
    """With dropout off, and on the faster ways to multiply and to normalise."""
    products.use_in(model.requires_grad_(False).eval())
    norms.use_in(model)
    return model


def is_untrained(model: PreTrainedModel) -> bool:
    """Whether every norm's gain is still the one constant that it starts as. Any training moves them."""
    gains = [p for name, p in model.named_parameters() if p.ndim == 1 and name.endswith(".weight")]
    return bool(gains) and all(gain.min() == gain.max() for gain in gains)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, and faulting them in again slows every batch."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)  # never
        ctypes.CDLL(None).mallopt(mmap_threshold, 128 << 20)
