"""RMS norms on torch's fused kernel. On a GPU, a model's own take a dozen passes over their input in fp32.

Families write their norms in a few ways under many names. So each norm is tried against the formulas here,
and keeps its own forward pass unless one of them matches.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from lessjob.method.anatomy import blocks_of

DEVICES = ("cuda",)  # a CPU gains nothing


def _normed(norm: Any, x: Tensor, weight: Tensor | None) -> Tensor:
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    return functional.rms_norm(x, norm.weight.shape, weight, epsilon)


def _scaled(norm: Any, x: Tensor) -> Tensor:
    return _normed(norm, x, norm.weight)


def _centred(norm: Any, x: Tensor) -> Tensor:
    """The gain is 1 + weight. That sum is never made, as bfloat16 would round a small weight away."""
    return torch.addcmul(y := _normed(norm, x, None), y, norm.weight)


def _gated(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    return _scaled(norm, x) * functional.silu(gate)


_INPUTS: dict[Callable[..., Tensor], int] = {_scaled: 1, _centred: 1, _gated: 2}


def use_in(model: PreTrainedModel) -> None:
    """Only in its blocks. The last norm of a spread model has a hook that fetches its input."""
    for norm in (module for block in blocks_of(model) for module in block.modules()):
        is_rms = "RMSNorm" in type(norm).__name__
        if is_rms and (formula := next((f for f in _INPUTS if _matches(norm, f)), None)):
            norm.__class__ = _create_fused_class(type(norm), formula)  # type: ignore[arg-type]


def _matches(norm: Any, formula: Callable[..., Tensor]) -> bool:
    """On a made-up weight, and on inputs so small that epsilon shows."""
    with suppress(AttributeError, TypeError, RuntimeError):  # it has other parts, or takes other inputs
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
        x, gate = draw(2, 3, *norm.weight.shape)
        inputs = (x * torch.tensor([[1e-3], [1], [10]]), gate)[: _INPUTS[formula]]
        with patch.dict(norm._parameters, weight=draw(norm.weight.shape)):
            return torch.allclose(formula(norm, *inputs), type(norm).forward(norm, *inputs), atol=1e-5)
    return False


@cache
def _create_fused_class(original: type[nn.Module], formula: Callable[..., Tensor]) -> type[nn.Module]:
    """A subclass, since blocks would not share compiled graphs if each norm had its own `forward`."""
    input_count = _INPUTS[formula]

    def forward(norm: Any, *inputs: Any, **options: Any) -> Any:
        is_as_tried = len(inputs) == input_count and not options and not torch.compiler.is_compiling()
        if is_as_tried and all(x.device.type in DEVICES and x.dtype == norm.weight.dtype for x in inputs):
            return formula(norm, *inputs)
        return original.forward(norm, *inputs, **options)

    return type(original.__name__, (original,), {"forward": forward, "__module__": original.__module__})
