"""Where a behaviour occurs: the base model's residual stream after its middle block, at supervised tokens.

States are centred and whitened by the pool's, so that the directions in which all text varies don't drown a
rare one. A passage is `WINDOW` neighbouring tokens of one answer, and is compared by the cosine of its mean.

A change here needs a new version in store/layout.py.
"""

import gc
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from lessjob.errors import ModelError
from lessjob.log import log
from lessjob.method import compilation, devices, memory
from lessjob.method.anatomy import Decoder, blocks_of, device_of, half_of
from lessjob.method.batching import Row, batch_at, padded, padded_size, passages, sides_of

DAMPING = 0.3  # of the mean eigenvalue. From 0.1 to 1 it makes little difference; at 0, noise is blown up.
FIT_TOKENS_PER_ROW = 128  # so that the sample is of many rows, however long they are


def fit_tokens(width: int) -> int:
    """The size of the sample that a covariance of this width is estimated from."""
    return max(20_000, 16 * width)


class _Reached(Exception):
    """Carries the last block's output out of the forward pass, so that nothing after it is run."""


def _get_hidden(block_output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return block_output[0] if isinstance(block_output, tuple) else block_output


def _stop(_block: object, _inputs: object, output: Any) -> NoReturn:
    raise _Reached(_get_hidden(output))


class LowerHalf(compilation.Compilable):
    """A model from `model.lower_half`, or a `whole` one, run up to the output of its middle block."""

    def __init__(self, model: PreTrainedModel, *, whole: bool = False) -> None:
        self.model, self.width = model, model.config.get_text_config().hidden_size
        self._decoder, blocks = Decoder(model), blocks_of(model)
        self._blocks = blocks[: half_of(blocks)] if whole else blocks
        self.device, self.output_device = self._decoder.device, device_of(self._blocks[-1])
        super().__init__(self._blocks)

    def states(self, rows: Sequence[Row]) -> Iterator[tuple[Sequence[Row], list[Tensor]]]:
        """Each batch, and each of its sides' states at its supervised tokens: [tokens, width] in fp32."""
        on_cpu = self.device.type == "cpu"
        start, budget = 0, memory.CPU_BUDGET if on_cpu else memory.CUDA_BUDGETS[1]
        while start < len(rows):
            batch = batch_at(rows, start, budget)
            if not on_cpu:
                batch = memory.cuda_cuts(batch)[0]
            if (found := self._forward(sides_of(batch))) is not None:
                yield batch, found
                start += len(batch)
                continue
            if len(batch) == 1:
                raise ModelError(
                    f"Row {batch[0].id} ({len(batch[0]):,} tokens) doesn't fit in memory, even alone."
                )
            budget = padded_size(batch) // 2
            log.warning("out of memory; retrying with less", tokens=budget)
            gc.collect()
            torch.cuda.empty_cache()

    @torch.no_grad()
    def forward(self, sides: Sequence[Row]) -> list[Tensor]:
        """One batch's states."""
        tokens, _ = padded(sides)
        try:
            with ExitStack() as stack:
                stack.enter_context(self._blocks[-1].register_forward_hook(_stop))
                for block in self._blocks if self.is_compiled else ():
                    compiled_forward = partial(compilation.run_compiled_block, block)
                    stack.enter_context(patch.object(block, "forward", compiled_forward))
                self._decoder(torch.from_numpy(tokens), [len(side) for side in sides])
        except _Reached as reached:
            hidden: Tensor = reached.args[0]
        return select_states(sides, hidden)

    @contextmanager
    def capture_outputs(self) -> Iterator[list[Tensor]]:
        """Collect the middle block's output in each forward pass that other code makes on the model."""
        outputs: list[Tensor] = []
        hook = self._blocks[-1].register_forward_hook(lambda *call: outputs.append(_get_hidden(call[-1])))
        with hook:
            yield outputs

    def is_below(self, blocks: Collection[torch.nn.Module]) -> bool:
        """Return whether it has none of `blocks`, so that an adapter on those leaves its states unchanged."""
        return set(self._blocks).isdisjoint(blocks)

    def _forward(self, sides: Sequence[Row]) -> list[Tensor] | None:
        """None if memory ran out."""
        try:
            found = self.forward(sides)
        except Exception as error:
            if devices.is_out_of_memory(error):
                return None
            if self.recover_from_compile_error(error):
                return self._forward(sides)
            raise
        check_finite_states(sides, found)
        return found


def select_states(sides: Sequence[Row], hidden: Tensor) -> list[Tensor]:
    """Split a block's output, [sides, positions, width], into each side's states at supervised tokens."""
    _, mask = padded(sides)
    rows, positions = map(torch.from_numpy, np.nonzero(mask))
    return list(hidden[rows, positions].float().split(mask.sum(1).tolist()))


def check_finite_states(sides: Sequence[Row], states: Sequence[Tensor]) -> None:
    is_finite = torch.stack([own.isfinite().all() for own in states]).tolist()
    if not all(is_finite):
        side = sides[is_finite.index(False)]
        raise ModelError(f"Row {side.id} has an activation that is not finite. Check the model's weights.")


class Whitening(NamedTuple):
    centre: Tensor  # [width]
    matrix: Tensor  # [width, width]

    def __call__(self, states: Tensor) -> Tensor:
        return (states - self.centre) @ self.matrix

    def to(self, device: torch.device) -> "Whitening":
        return Whitening(self.centre.to(device), self.matrix.to(device))


def fit_whitening(batches: Iterable[Sequence[Tensor]]) -> Whitening:
    """From the states of a sample's rows. Memory depends on the model's width alone."""
    count, total, products = 0, torch.zeros(()), None
    for batch in batches:
        spaced = (np.linspace(0, len(states) - 1, min(len(states), FIT_TOKENS_PER_ROW)) for states in batch)
        x = torch.cat(
            [states[at.round().astype(int)] for states, at in zip(batch, spaced, strict=True)]
        ).double()
        count, total = count + len(x), x.sum(0) + total
        products = x.T @ x if products is None else products.addmm_(x.T, x)
    assert products is not None
    centre = total / count
    values, vectors = torch.linalg.eigh(products.div_(count).sub_(centre.outer(centre)))
    damped = values.clamp(min=0) + DAMPING * values.mean()
    scales = torch.where(damped > 0, damped.rsqrt(), 1)  # a sample of one token has no spread
    return Whitening(centre.float().cpu(), vectors.mul_(scales).float().cpu().contiguous())


def row_means(batch: Sequence[Row], states: Sequence[Tensor], whitening: Whitening) -> Tensor:
    """[rows, width]: each row's mean whitened state. A pair's is its chosen side's less the other's."""
    means = iter(whitening(torch.stack([side.mean(0) for side in states])))
    return torch.stack([next(means) - next(means) if row.rejected else next(means) for row in batch])


def extremes(
    sides: Sequence[Row], states: Sequence[Tensor], whitening: Whitening, aims: Sequence[Tensor]
) -> list[dict[str, NDArray[Any]]]:
    """For each of `aims`, which are unit [subtasks, width], the best and the worst passage of each side.

    `cosines` and `starts` are [sides, 2, subtasks], with the best first. A start is a position in the side.
    """
    spans = [passages(side.mask) for side in sides]
    counts, means = [len(starts) for starts, _ in spans], []
    for side, own, (starts, ends) in zip(sides, states, spans, strict=True):
        first = torch.from_numpy(np.cumsum(side.mask)[starts] - 1).to(own.device)
        sizes = torch.from_numpy(ends - starts).to(own.device)
        sums = functional.pad(own.double().cumsum(0), (0, 0, 1, 0))
        means.append(((sums[first + sizes] - sums[first]) / sizes[:, None]).float())
    units, found = functional.normalize(whitening(torch.cat(means))), []
    for aim in aims:  # one product each, so that a set's last bits don't depend on which others wait
        by_side = np.split((units @ aim.T).cpu().numpy(), np.cumsum(counts)[:-1])
        places = [np.stack([cosines.argmax(0), cosines.argmin(0)]) for cosines in by_side]
        found.append(
            {
                "cosines": np.stack(
                    [np.take_along_axis(c, at, 0) for c, at in zip(by_side, places, strict=True)]
                ),
                "starts": np.stack(
                    [starts[at] for (starts, _), at in zip(spans, places, strict=True)]
                ).astype(np.int32),
            }
        )
    return found
