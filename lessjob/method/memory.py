"""Batch sizes and recomputation, chosen from each device's free memory, and cut back when it runs out."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lessjob.errors import ModelError
from lessjob.log import log
from lessjob.method import devices
from lessjob.method.anatomy import positions_up_to
from lessjob.method.batching import Row, batch_at, padded_size, sides_of
from lessjob.method.dropout import MaskKey
from lessjob.method.network import Network

# Padded tokens per batch. The CPU's is fixed, so that its results don't depend on what else is running.
CPU_BUDGET = 1024
CUDA_BUDGETS = (2048, 16384)  # under the first a GPU idles; over the second there is nothing to gain
TRUST = 0.85  # the share of free memory to plan with; the rest is for fragmentation

_CUDA_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # linear attention compiles kernels for each
_WORKING_BLOCKS = 3  # a block's backward pass peaks at about this many times what it keeps
_PROBE_TOKENS = 64  # linear attention works in chunks of this size

Result = TypeVar("Result")


def scratch_bytes(logits: int, sides: int, largest: int) -> int:
    """Four fp32 copies of the logits or, if that is larger, of the rows' gradients of one parameter."""
    return 4 * 4 * max(logits, sides * largest)


def cuda_cuts(batch: Sequence[Row]) -> list[Sequence[Row]]:
    """The beginnings of a batch that a GPU may be given, longest first."""
    return [batch[:size] for size in reversed(_CUDA_ROWS) if size <= len(batch)]


class Batcher:
    """Cuts rows into batches, and has the network recompute no more blocks than each batch needs."""

    def __init__(self, network: Network) -> None:
        self.network, self._on_cpu = network, network.device.type == "cpu"
        self._kept = _kept(network)
        self._input = network.config.hidden_size * network.model.dtype.itemsize  # what a recomputed one keeps
        self._largest = max(parameter.numel() for parameter in network.adapter.parameters.values())
        # With stacked adapters, each row of a batch holds a copy of its own.
        is_stacked, itemsize = network.adapter.stack_size > 1, network.model.dtype.itemsize
        self._kept_per_row = np.array(network.adapter_sizes) * itemsize * is_stacked
        self._rooms = {place: TRUST * devices.free_memory(place) for place in set(network.places)}
        self.budget = CPU_BUDGET if self._on_cpu else CUDA_BUDGETS[1]
        self._latest: Sequence[Row] = ()

    def batch_at(self, rows: Sequence[Row], start: int) -> Sequence[Row]:
        self._latest = batch_at(rows, start, self.budget)
        if not self._on_cpu:
            self._latest = next(filter(self._is_worth, cuda_cuts(self._latest)), self._latest[:1])
        self.network.recomputed = self._recomputed(self._latest)[0]
        return self._latest

    def batches(self, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
        start = 0
        while start < len(rows):
            batch = self.batch_at(rows, start)
            yield batch
            start += len(batch)

    def retrying(self, work: Callable[[], Result]) -> Result:
        """Call `work`, which takes its batches from here, with less memory each time that it runs out.

        If compiled code fails on a batch, `work` is repeated eagerly.
        """
        while True:
            try:
                return work()
            except Exception as error:  # the failed batch's tensors live until this clause is left
                if self.network.recover_from_compile_error(error):
                    self._kept = _kept(self.network)
                    continue
                if not devices.is_out_of_memory(error):
                    raise
            gc.collect()
            torch.cuda.empty_cache()
            self._cut_back()

    def _is_worth(self, batch: Sequence[Row]) -> bool:
        """Recomputation costs a third more, so it is spent only on reaching the size that fills a GPU."""
        recomputed, fits = self._recomputed(batch)
        return fits and (not recomputed or padded_size(batch) <= CUDA_BUDGETS[0])

    def _needs(self, batch: Sequence[Row]) -> Iterator[tuple[torch.device, dict[int, float], float]]:
        """By device, what recomputing each of its blocks would save, and its peak with none recomputed."""
        tokens, sides = padded_size(batch), len(sides_of(batch))
        kept = self._kept @ (tokens, tokens * tokens / sides) + sides * self._kept_per_row
        scratch = scratch_bytes(self.network.logits_at_once, sides, self._largest)
        for place in self._rooms:
            own = {at: kept[at] for at, where in enumerate(self.network.places) if where == place}
            peak = sum(own.values()) + _WORKING_BLOCKS * max(own.values()) + scratch
            yield place, {at: size - tokens * self._input for at, size in own.items()}, peak

    def _recomputed(self, batch: Sequence[Row]) -> tuple[set[int], bool]:
        """The blocks to recompute, and whether that is enough. Each device gives up its own, lowest first."""
        chosen, fits = set(), True
        for place, savings, peak in self._needs(batch):
            for position, saving in savings.items():
                if peak > self._rooms[place]:
                    chosen.add(position)
                    peak -= saving
            fits &= peak <= self._rooms[place]
        return chosen, fits

    def _cut_back(self) -> None:
        tokens, recomputed = padded_size(self._latest), self.network.recomputed
        is_all = len(recomputed) == len(self.network.blocks)
        if len(self._latest) > 1 and (tokens > CUDA_BUDGETS[0] or is_all):
            self.budget = tokens // 2
        elif not is_all:
            for place, _, peak in self._needs(self._latest):
                self._rooms[place] = 0.7 * min(self._rooms[place], peak)
        else:
            row = self._latest[0]
            raise ModelError(
                f"Row {row.id} ({len(row):,} tokens) doesn't fit in memory, even alone and with every block "
                "recomputed. Run again with more memory or a higher model.gpus, or use a new store with a "
                "lower maxSeqLen."
            )
        log.warning("out of memory; retrying with less", tokens=tokens, recomputed_blocks=len(recomputed))


def _kept(network: Network) -> NDArray[np.float64]:
    """[blocks, 2]: the bytes that each keeps for the backward pass, per token and per pair of a row's tokens.

    Eager attention keeps the second kind. They are measured with the layers as they are now.
    """
    mode = (*network.get_mode(), network.is_compiled)
    if mode not in network.kept:
        chunk = getattr(network.config, "mamba_chunk_size", _PROBE_TOKENS)
        step = positions_up_to(network.model, 3 * chunk) // 3
        # Differences leave out the weights, which are kept too.
        try:
            one, two, three = (_kept_at(network, times * step) for times in (1, 2, 3))
        except Exception as error:
            if network.recover_from_compile_error(error):
                return _kept(network)
            raise
        square = np.maximum(0, three - 2 * two + one) / (2 * step**2)
        network.kept[mode] = np.stack([np.maximum(1, (two - one) / step - 3 * step * square), square], 1)
    return network.kept[mode]


def _kept_at(network: Network, length: int) -> NDArray[np.float64]:
    sizes: list[int] = []
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    def close(*_: object) -> None:
        sizes.append(sum(storage.nbytes() for storage in storages.values()))
        storages.clear()

    network.adapter.prepare_batch([MaskKey("", 0)], length)
    network.recomputed = ()
    with ExitStack() as stack, torch.enable_grad():
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)))
        for block in dict.fromkeys(network.blocks):
            stack.enter_context(block.register_forward_hook(close))
        network.decoder(torch.ones(1, length, dtype=torch.int64), [length])
    return np.array(sizes, np.float64)
