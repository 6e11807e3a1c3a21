"""The memory plan: what each GPU needs for a model and its longest rows, from the model's config alone.

One block of each kind is run on the meta device, and back, as the warmup would run it. A GPU's peak is then

    its blocks' weights and adapters + the input of each block with a backward pass + its hungriest block

which holds with every block recomputed. The first GPU also has the embeddings, the head and the logits.
"""

import bisect
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from lessjob.errors import one_line
from lessjob.job.ranking import Lora
from lessjob.log import log
from lessjob.method import kernels
from lessjob.method.anatomy import Decoder, blocks_of, positions_up_to
from lessjob.method.dropout import MaskKey
from lessjob.method.gradients import MERGE_UP_TO_BYTES
from lessjob.method.lora import Adapter, LoraLayer
from lessjob.method.memory import TRUST, scratch_bytes
from lessjob.method.model import lower_half, skeleton, unserved
from lessjob.method.network import GPU_LOGITS
from lessjob.method.preflight import GPU_TOKENS
from lessjob.method.simulation import Meter, gpu_kernels

CONTEXT_BYTES = 1 << 30  # CUDA's context, its kernels and cuBLAS's workspace

_ADAPTER_BYTES = 18  # per parameter: itself, a bfloat16 copy, and three fp32 tensors for Adam or the features
_STATE_BYTES = 24  # per value of the last states: copies of them and of their gradient, some in fp32 or fp64
_FIT_BYTES = 40  # per entry of the covariance that `activations` fits, with its eigenvectors, in fp64


class BatchShape(NamedTuple):
    """Of a batch that can't be split: a row, or the two sides of a pair."""

    sides: int
    width: int

    @property
    def tokens(self) -> int:
        return self.sides * self.width


class _Block(NamedTuple):
    resident: int  # its weights and its adapter
    kept: int  # its input, if it has a backward pass
    working: int


class Footprint:
    """Of the model in `folder` with the adapter `lora` or, without one, of its lower half."""

    def __init__(self, folder: Path, dtype: str, lora: Lora | None, shapes: Iterable[BatchShape]) -> None:
        model = skeleton(folder, dtype) if lora else lower_half(skeleton(folder, dtype))
        blocks, width = blocks_of(model), model.config.get_text_config().hidden_size
        self.weights, weights = _bytes(model), [_bytes(block) for block in blocks]
        self._outside = self.weights - sum(weights)

        adapter = Adapter(model, lora) if lora else None
        layers = adapter.layers if adapter else []
        adapters = [sum(p.numel() for p in block.parameters() if p.requires_grad) for block in blocks]
        backward = [below > 0 for below in accumulate(adapters)]

        preflights = BatchShape(2, positions_up_to(model, GPU_TOKENS))
        shapes = _hardest({*shapes, preflights})
        with adapter.open_training([0]) if adapter else nullcontext():
            working, around = zip(*(_trace(model, backward, adapter, shape) for shape in shapes), strict=True)
        values = width * max(shape.tokens for shape in shapes)  # of a block's input
        self._blocks = [
            _Block(
                resident=weights[at] + _ADAPTER_BYTES * adapters[at],
                kept=backward[at] * values * model.dtype.itemsize,
                # Loading may hold a second copy of a block, as it joins experts or dequantises them.
                working=max(weights[at], *(peaks[at] for peaks in working)),
            )
            for at in range(len(blocks))
        ]
        self._around: int = max(around) + _for_row_gradients(layers)
        last = scratch_bytes(GPU_LOGITS, 0, 0) if lora else _FIT_BYTES * width**2
        self._head: int = _STATE_BYTES * values + last

    def peaks(self, gpus: int, *, margin: bool = True) -> list[int]:
        """Each GPU's. The `margin` is for the allocator's fragments; without it, these are a floor."""
        ends = pairwise(accumulate(self.spread(gpus), initial=0))
        return [self._peak(first, end, margin=margin) for first, end in ends]

    def gpus_needed(self, capacity: float, most: int) -> int | None:
        """None if not even `most` will do."""
        return next((gpus for gpus in range(1, most + 1) if max(self.peaks(gpus)) <= capacity), None)

    def spread(self, gpus: int) -> list[int]:
        """How many blocks each GPU takes, in order, so that the highest peak is least. Some may be unused."""
        if gpus == 1 or not self._blocks:
            return [len(self._blocks)]
        limits = range(self._peak(0, len(self._blocks)) + 1)
        least = bisect.bisect_left(limits, True, key=lambda limit: 0 < len(self._filled(limit)) <= gpus)
        return self._filled(least)

    def _filled(self, limit: int) -> list[int]:
        """The same, with each GPU filled up to a limit. Empty if some block is over it alone."""
        counts: list[int] = []
        while (first := sum(counts)) < len(self._blocks):
            ends = range(first + 1, len(self._blocks) + 1)
            counts.append(bisect.bisect_right(ends, limit, key=lambda end: self._peak(first, end)))
            if not counts[-1]:
                return []
        return counts

    def _peak(self, first: int, end: int, *, margin: bool = True) -> int:
        own = self._blocks[first:end]
        resident = sum(block.resident for block in own) + (0 if first else self._outside)
        hungriest = max([0 if first else self._head, *(block.working for block in own)])
        passing = self._around + sum(block.kept for block in own) + hungriest
        return CONTEXT_BYTES + resident + int(passing / TRUST if margin else passing)


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _for_row_gradients(layers: Sequence[LoraLayer]) -> int:
    """A pair's gradients of one parameter, and the merged copy of a small float32 model's weights."""
    largest = max((p.numel() for layer in layers for p in (layer.a, layer.b)), default=0)
    merged = sum(layer.weight.nbytes for layer in layers if layer.weight.dtype == torch.float32)
    return scratch_bytes(0, 2, largest) + (merged if merged <= MERGE_UP_TO_BYTES else 0)


def _hardest(known: set[BatchShape]) -> list[BatchShape]:
    """Those that no other covers."""
    return [
        a for a in known if not any(a != b and b.tokens >= a.tokens and b.width >= a.width for b in known)
    ]


def _trace(
    model: PreTrainedModel, backward: Sequence[bool], adapter: Adapter | None, shape: BatchShape
) -> tuple[list[int], int]:
    """The bytes that each block takes as it runs, and those that the decoder holds, such as masks."""
    blocks, meter, around = blocks_of(model), Meter(), [0]
    kinds = [(_kind(block), goes_back) for block, goes_back in zip(blocks, backward, strict=True)]
    peaks: dict[Hashable, int] = {}
    outputs: dict[Hashable, Any] = {}
    visits: list[nn.Module] = []

    def once_a_kind(block: nn.Module, kind: tuple[Hashable, bool]) -> Callable[..., Any]:
        def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            visits.append(block)
            if kind not in peaks:
                meter.peak = before = meter.now
                around.append(before)
                with torch.set_grad_enabled(kind[1]):
                    output = type(block).forward(
                        block, x := hidden.detach().requires_grad_(), *args, **kwargs
                    )
                    if kind[1]:
                        y = output if isinstance(output, Tensor) else output[0]
                        trained = [p for p in block.parameters() if p.requires_grad]
                        torch.autograd.grad(y, [x, *trained], torch.empty_like(y), allow_unused=True)
                peaks[kind], outputs[kind] = meter.peak - before, tree_map_only(Tensor, Tensor.detach, output)
            return outputs[kind]

        return forward

    for block, kind in zip(blocks, kinds, strict=True):
        block.forward = once_a_kind(block, kind)
    if adapter:
        adapter.prepare_batch([MaskKey("", 0)] * shape.sides, shape.width)
    # A machine with no GPU plans for the CUDA images, which have linear attention's kernels.
    fast = not torch.cuda.is_available() or kernels.imports(kernels.LINEAR_ATTENTION)
    try:
        with torch.no_grad(), gpu_kernels(model, linear_attention=fast), meter:
            Decoder(model)(torch.ones(shape, dtype=torch.int64), [shape.width] * shape.sides)
    except Exception as error:  # some models branch on their tensors' values, and there are none here
        log.warning("the memory plan leaves out some activations of this model", because=one_line(error))
    if adapter and len(set(visits)) < len(visits):
        raise unserved(
            model.config, "runs a block more than once, so that only `activations` can rank with it"
        )
    return [peaks.get(kind, 0) for kind in kinds], max(around)


def _kind(block: nn.Module) -> Hashable:
    """Blocks with the same shapes and switches take the same memory."""
    traits: list[object] = [parameter.shape for parameter in block.parameters()]
    for module in block.modules():
        own = [value for key, value in vars(module).items() if not key.endswith("name")]
        traits += [type(module), *(value for value in own if isinstance(value, bool | str | None))]
    return tuple(traits)
