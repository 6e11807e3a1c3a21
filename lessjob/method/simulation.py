"""Run a model on the meta device, where tensors have shapes and no values, and count its memory."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from lessjob.method.kernels import ATTENTION, attention_functions
from lessjob.method.linear_attention import DELTA_RULE

_CHUNK = 64  # flash-linear-attention's


class Meter(TorchDispatchMode):
    """Counts the bytes of the meta tensors that are made while it is open, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()  # "is no row packed?", and their like
        for given in _storages((args, kwargs)):
            self._seen.add(given)
        result = func(*args, **kwargs or {})
        for made in _storages(result):
            if made not in self._seen:
                self._seen.add(made)
                self.count(made)
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        self._add(size := storage.nbytes())
        weakref.finalize(storage, self._add, -size)

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_meta]


class _Kernel(torch.autograd.Function):
    """Stands in for a fused kernel: it keeps its inputs and `kept` bytes, and borrows `scratch` to run."""

    @staticmethod
    def forward(ctx: Any, shape: Sequence[int], kept: int, scratch: int, *inputs: Tensor) -> Tensor:
        ctx.scratch = scratch
        ctx.save_for_backward(_space(kept), *inputs)
        _borrowed = _space(scratch // 2)
        return inputs[0].new_empty(shape)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        _borrowed = _space(ctx.scratch)
        return None, None, None, *(x.new_empty(x.shape) for x in ctx.saved_tensors[1:])


def _space(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="meta")


def _fused_attention(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any) -> Tensor:
        if query.dtype == torch.float32 and options.get("enable_gqa"):  # CUDA has no fused kernel for that
            return plain(query, key, value, attn_mask, **options)
        shape = (*query.shape[:-1], value.shape[-1])
        mask = 0 if attn_mask is None else attn_mask.numel()  # which it copies into the queries' type
        kept = (math.prod(shape) + mask) * query.itemsize + 4 * math.prod(shape[:-1])
        # The queries' gradient is summed in fp32, and the keys' and values' are made for every head.
        output: Tensor = _Kernel.apply(shape, kept, 4 * query.nbytes, query, key, value)  # type: ignore[no-untyped-call]
        return output

    return attention


def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Any:
    """flash-linear-attention keeps a triangle for each chunk, and borrows the states between chunks."""
    tokens_and_heads = math.prod(value.shape[:-1])
    states = value.nbytes * key.shape[-1] // _CHUNK
    kept, scratch = tokens_and_heads * (_CHUNK * value.itemsize + 16), 2 * states + 7 * value.nbytes
    inputs = query.clone(), key.clone(), value.contiguous(), g, beta  # it normalises the first two
    return _Kernel.apply(value.shape, kept, scratch, *inputs), None  # type: ignore[no-untyped-call]


def _grouped_product(x: Tensor, weights: Tensor, **_: Any) -> Tensor:
    """torch's own has shapes for bfloat16 only."""
    return x @ weights[0]


@contextmanager
def gpu_kernels(model: PreTrainedModel, *, linear_attention: bool = True) -> Iterator[None]:
    """On the meta device, torch would take the plain paths, which need far more memory than a GPU's."""
    with ExitStack() as stack:
        attention = _fused_attention(functional.scaled_dot_product_attention)
        stack.enter_context(patch.object(functional, ATTENTION, attention))
        stack.enter_context(patch.object(functional, "grouped_mm", _grouped_product))
        if linear_attention and (modelling := attention_functions(model).get(DELTA_RULE)):
            stack.enter_context(patch.object(modelling, DELTA_RULE, delta_rule))
        yield
