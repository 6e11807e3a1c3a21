"""A frozen language model with an adapter: each row's loss, and the backward pass of their sum."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from itertools import dropwhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from lessjob.job.ranking import Lora
from lessjob.method import compilation
from lessjob.method.anatomy import Decoder, blocks_of, device_of, logits_from
from lessjob.method.batching import Row, padded
from lessjob.method.devices import upload_array
from lessjob.method.lora import Adapter, LoraLayer

# Logits held at once. All those of one long row can outweigh the rest of its activations.
CPU_LOGITS, GPU_LOGITS = 1 << 24, 1 << 27


def _is_frozen(block: torch.nn.Module) -> bool:
    return not any(isinstance(module, LoraLayer) for module in block.modules())


class Network(compilation.Compilable):
    def __init__(self, model: PreTrainedModel, lora: Lora) -> None:
        self.model, self.config = model, model.config.get_text_config()
        self.adapter = Adapter(model, lora)
        self.decoder, self._head = Decoder(model), model.get_output_embeddings()
        self.device = self.decoder.device
        self.logits_at_once = CPU_LOGITS if self.device.type == "cpu" else GPU_LOGITS
        # Those below the lowest adapter have no backward pass, and keep nothing for one.
        self.blocks = list(dropwhile(_is_frozen, blocks_of(model)))
        self.places = [device_of(block) for block in self.blocks]
        # The positions in `blocks` of those that keep only their input, and run again in the backward pass.
        self.recomputed: Collection[int] = ()
        self.kept: dict[Hashable, NDArray[np.float64]] = {}  # memory.py's measurements
        self.adapter_sizes = [sum(p.numel() for p in b.parameters() if p.requires_grad) for b in self.blocks]
        all_blocks = blocks_of(model)
        super().__init__(all_blocks, self.blocks)
        for position, block in enumerate(all_blocks, len(self.blocks) - len(all_blocks)):
            block.forward = partial(self._run_block, block, block.forward, position)

    def get_mode(self) -> tuple[bool, ...]:
        """Return what distinguishes the computations that the adapter's layers can be set to."""
        layer = self.adapter.layers[0]
        return layer.override is None, layer.dropout is None, self.adapter.stack_size == 1

    def losses(self, batch: Sequence[Row], *, backward: bool) -> Tensor:
        """Each row's mean loss over its supervised tokens. With `backward`, their sum is differentiated.

        The result stays on the device, and nothing here waits for it.
        """
        with torch.set_grad_enabled(backward):
            rows, hidden, parts = self._supervised(batch)
            counts = np.bincount(rows)
            losses, gradients = zip(*(self._cross_entropy(*part) for part in parts), strict=True)
            if backward:
                shares = upload_array(1 / counts[rows, None], hidden.device).float()
                hidden.backward((torch.cat(gradients) * shares).to(hidden.dtype))
        return torch.stack([part.mean() for part in torch.cat(losses).split(counts.tolist())])

    @torch.no_grad()
    def greedy(self, batch: Sequence[Row]) -> list[bool]:
        """For each row, whether every supervised token is the likeliest, given those before it."""
        rows, _, parts = self._supervised(batch)
        misses = torch.cat([self.logits(hidden).argmax(-1) != labels for hidden, labels in parts])
        return [not count for count in np.bincount(rows, misses.cpu().numpy())]

    def _supervised(
        self, batch: Sequence[Row]
    ) -> tuple[NDArray[np.intp], Tensor, list[tuple[Tensor, Tensor]]]:
        """Each supervised token's row and the state that predicts it; then states and tokens, in parts."""
        tokens, mask = padded(batch)
        rows, positions = np.nonzero(mask[:, 1:])  # position p predicts token p + 1
        # The last position predicts nothing, but `activations` may read its state from this pass.
        hidden = self.decoder(upload_array(tokens, self.device), [len(row) for row in batch])
        indexes = upload_array(rows * hidden.shape[1] + positions, hidden.device)
        hidden = hidden.flatten(0, 1).index_select(0, indexes)  # [supervised, width]
        labels = upload_array(tokens[rows, positions + 1], device_of(self._head))
        size = max(1, self.logits_at_once // self.config.vocab_size)
        return rows, hidden, list(zip(hidden.detach().split(size), labels.split(size), strict=True))

    def _cross_entropy(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each token's loss and, if gradients are on, its gradient with respect to `hidden`."""
        logits = self.logits(hidden.requires_grad_())
        log_p = logits.detach().log_softmax(-1, dtype=torch.float32)
        right = torch.arange(len(labels), device=logits.device), labels
        losses = -log_p[right]
        if not torch.is_grad_enabled():
            return losses, None
        # Made in place: autograd would take two more tensors as large as the logits.
        errors = log_p.exp_()
        errors[right] -= 1
        return losses, torch.autograd.grad(logits, hidden, errors.to(logits.dtype))[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return logits_from(self.config, self._head(hidden))

    def _run_block(
        self, block: torch.nn.Module, forward: Callable[..., Any], position: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        """`position` is the block's index in `blocks`, which is negative below the lowest adapter."""
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if self.is_compiled:
            forward = partial(compilation.run_compiled_block, block)
            if position == 0:  # so that it shares the graphs of the blocks above it
                args = (args[0].detach().requires_grad_(), *args[1:])
        # transformers' own switch works in train mode only, which would turn the base model's dropout on.
        if position in self.recomputed:
            return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return forward(*args, **kwargs)
