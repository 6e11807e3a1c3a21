"""Products with frozen weights, which are most of the work of every pass.

In float32 on a CPU, torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which
torch also holds and uses for bfloat16, is twice as fast there.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

FEWEST_WEIGHTS = 1 << 15  # for fewer, oneDNN's set-up for each new shape costs more than it saves

_HAS_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`, but only `x` gets a gradient."""
    if not _gains(weight):
        return functional.linear(x, weight, bias)
    y: Tensor = _OneDnn.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return y


def use_in(model: nn.Module) -> None:
    """Have a frozen model's own linear layers multiply in this way."""
    for layer in model.modules():
        if type(layer) is nn.Linear and _gains(layer.weight):
            layer.forward = partial(linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]


def _gains(weight: Tensor) -> bool:
    is_eager_cpu = weight.is_cpu and not torch.compiler.is_compiling()
    return _HAS_ONEDNN and is_eager_cpu and weight.dtype == torch.float32 and weight.numel() >= FEWEST_WEIGHTS


class _OneDnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return y

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, None, None]:
        return linear(outputs[0], ctx.weight.T), None, None
