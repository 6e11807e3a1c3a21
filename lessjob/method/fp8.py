"""`model.precision: fp8`: the products with the blocks' frozen weights, in 8-bit floats.

Inputs are scaled per token and weights per output channel, so a row's result doesn't depend on its batch.
Attention, the norms, the adapter and the head keep the model's dtype.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lessjob.errors import ModelError
from lessjob.method.anatomy import blocks_of

MIN_WIDTH = 128  # narrower layers are gates and routers, which are cheap and sensitive to rounding

_DTYPE = torch.float8_e4m3fn
_ALIGNMENT = 16  # cuBLAS requires it of both dimensions of the weight
_MIN_CAPABILITY = (8, 9)


def quantise_blocks(model: PreTrainedModel) -> None:
    """Convert the blocks' linear layers in place.

    Raises:
        ModelError: The GPU has no FP8 instructions.
    """
    if model.device.type == "cuda" and torch.cuda.get_device_capability(model.device) < _MIN_CAPABILITY:
        raise ModelError(
            f"model.precision: fp8 needs compute capability 8.9 or later, which "
            f"{torch.cuda.get_device_name(model.device)} lacks. Remove the key, or use a newer GPU."
        )
    for block in blocks_of(model):
        for name, layer in list(block.named_modules()):
            if type(layer) is nn.Linear and _is_convertible(layer.weight):
                block.set_submodule(name, Fp8Linear(layer))


def _is_convertible(weight: Tensor) -> bool:
    return all(size >= MIN_WIDTH and size % _ALIGNMENT == 0 for size in weight.shape)


class Fp8Linear(nn.Linear):
    """Holds the weight in both layouts, as cuBLAS requires. Together they are as large as one in bfloat16."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        weight, scales = _quantise_rows(layer.weight.detach())
        self.weight, self.transposed_weight, self.channel_scales = (
            nn.Parameter(tensor.contiguous(), requires_grad=False) for tensor in (weight, weight.T, scales.T)
        )
        self.bias, self.dtype = layer.bias, layer.weight.dtype

    def forward(self, input: Tensor) -> Tensor:
        flat = input.reshape(-1, self.in_features)
        y: Tensor = _Fp8Product.apply(flat, self.weight, self.transposed_weight, self.channel_scales)  # type: ignore[no-untyped-call]
        y = y.view(*input.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias


def _quantise_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` in FP8, and the float32 scale of each row: [rows, 1]."""
    limit = torch.finfo(_DTYPE).max
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-20) / limit
    return (x.float() / scales).clamp(-limit, limit).to(_DTYPE), scales


def _multiply_quantised(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return x Wᵀ in float32. The scales are applied outside cuBLAS, where they fuse with the next kernel."""
    quantised, scales = _quantise_rows(x)
    one = scales.new_ones(())
    return torch._scaled_mm(quantised.contiguous(), weight.T, one, one, out_dtype=dtype).float() * scales


class _Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed_weight: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(transposed_weight, scales)
        return (_multiply_quantised(x, weight, x.dtype) * scales).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (d,), (transposed_weight, scales) = output_gradients, ctx.saved_tensors
        return _multiply_quantised(d * scales, transposed_weight, d.dtype).to(d.dtype), None, None, None
