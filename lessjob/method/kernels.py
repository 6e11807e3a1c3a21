"""Which kernels a model runs on, and a switch to plain torch in their place."""

import importlib
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest.mock import patch

from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel
from transformers.integrations import hub_kernels

from lessjob.method import norms, products
from lessjob.method.anatomy import decoder_of
from lessjob.method.linear_attention import DELTA_RULE

LINEAR_ATTENTION = "fla.ops.gated_delta_rule"
ATTENTION = "scaled_dot_product_attention"


def attention_functions(model: PreTrainedModel) -> dict[str, ModuleType]:
    """Those behind which a fused kernel may stand, and where the model looks each one up."""
    modelling = sys.modules[type(decoder_of(model)).__module__]
    return {ATTENTION: functional} | ({DELTA_RULE: modelling} if hasattr(modelling, DELTA_RULE) else {})


def has_linear_attention(model: PreTrainedModel) -> bool:
    """Of the kind that flash-linear-attention has kernels for. They are compiled when first used."""
    return DELTA_RULE in attention_functions(model)


def kernels(model: PreTrainedModel) -> dict[str, str]:
    """What the model's attention runs on. Linear attention is far slower without its own kernels."""
    found = {"attention": str(model.config.get_text_config()._attn_implementation)}
    if has_linear_attention(model):
        for part, module in {"linear_attention": LINEAR_ATTENTION, "convolution": "causal_conv1d"}.items():
            fast = model.device.type == "cuda" and imports(module)
            found[part] = module.partition(".")[0] if fast else "torch"
    return found


def imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except Exception:  # transformers falls back to torch on any failure, and says nothing of why
        return False
    return True


@contextmanager
def plain_kernels(model: PreTrainedModel) -> Iterator[None]:
    """Attention by its formula, experts one by one, and transformers' own torch in place of any package's."""
    with (
        sdpa_kernel(SDPBackend.MATH),
        patch.object(decoder_of(model).config, "_experts_implementation_internal", "eager"),
        patch.object(products, "FEWEST_WEIGHTS", math.inf),
        patch.object(norms, "DEVICES", ()),
        # It has no public switch, but keeps to torch while a model is exported.
        patch.object(hub_kernels, "is_torchdynamo_exporting", lambda: True),
    ):
        yield
