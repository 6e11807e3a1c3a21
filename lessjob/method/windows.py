"""Read rows of any length for `activations`, those that exceed `maxSeqLen` in overlapping windows."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lessjob.data.windows import get_window_indices
from lessjob.method.activations import LowerHalf, Whitening, extremes, row_means
from lessjob.method.batching import WINDOW, Row, passages, sides_of

MIN_WINDOW_SIZE = 2 * WINDOW  # the half after the context must hold a passage


class Window(NamedTuple):
    offset: int  # add it to a supervised token's index in `row` to get its index in the whole side
    row: Row


def split_into_windows(side: Row, window_size: int) -> list[Window]:
    """Split one side of a row into windows of at most `window_size` tokens.

    Each passage of `side` is a passage of exactly one window. A window's mask covers only its own passages,
    so a passage after the first window has at least half a window of context. A side that fits is one window.
    """
    window_size = max(window_size, MIN_WINDOW_SIZE)
    starts, ends = passages(side.mask)
    windows, first = [], 0
    while first < len(starts):
        fits_in_prefix = ends[first] <= window_size
        indices = get_window_indices(0 if fits_in_prefix else int(starts[first]), len(side), window_size)
        stop = int(np.searchsorted(ends, indices[-1] + 1, side="right"))
        indices = indices[indices < ends[stop - 1]]
        mask = side.mask[indices] & (indices >= starts[first])
        windows.append(Window(int(indices[1]) - 1, Row(side.id, side.tokens[indices], mask)))
        first = stop
    return windows


class PassageReader:
    """Gives the states of one side's passages, as the pass computes them. Each window is run at most once."""

    def __init__(self, half: LowerHalf, side: Row, window_size: int) -> None:
        self._half, self._windows = half, split_into_windows(side, window_size)
        self._states: dict[int, Tensor] = {}  # by the index of the window

    def read_states(self, start: int) -> Tensor:
        """Return the states of the passage that begins at token index `start`, of shape `(tokens, width)`."""
        for index, (offset, row) in enumerate(self._windows):
            starts, ends = passages(row.mask)
            if len(lengths := (ends - starts)[starts + offset == start]):
                if index not in self._states:
                    ((_, (self._states[index],)),) = self._half.states([row])
                return self._states[index][int(row.mask[: start - offset].sum()) :][: int(lengths[0])]
        raise ValueError(f"No passage begins at token index {start}.")


def compute_extremes(
    half: LowerHalf, rows: Sequence[Row], window_size: int, whitening: Whitening, queries: Sequence[Tensor]
) -> Iterator[tuple[Sequence[Row], list[dict[str, NDArray[Any]]]]]:
    """Yield each batch of `rows` with its `extremes`. A row beyond `window_size` is a batch by itself."""
    for is_long, group in _group_by_length(rows, window_size):
        if not is_long:
            for batch, states in half.states(group):
                yield batch, extremes(sides_of(batch), states, whitening, queries)
            continue
        for row in group:
            by_side = [
                _compute_windowed_extremes(half, side, window_size, whitening, queries) for side in row.sides
            ]
            yield [row], [_concatenate_chunks(chunks) for chunks in zip(*by_side, strict=True)]


def compute_row_means(half: LowerHalf, rows: Sequence[Row], window_size: int, whitening: Whitening) -> Tensor:
    """Return the `row_means` of `rows` on the CPU. Those that exceed `window_size` are read in windows."""
    means = []
    for is_long, group in _group_by_length(rows, window_size):
        if not is_long:
            means += [row_means(batch, states, whitening).cpu() for batch, states in half.states(group)]
            continue
        side_means = [_compute_windowed_mean(half, side, window_size) for side in sides_of(group)]
        means.append(row_means(group, side_means, whitening).cpu())
    return torch.cat(means)


def _group_by_length(rows: Sequence[Row], window_size: int) -> Iterator[tuple[bool, list[Row]]]:
    """Yield each run of consecutive rows that all exceed `window_size`, or that all fit in it."""

    def is_long(row: Row) -> bool:
        return max(map(len, row.sides)) > window_size

    return ((key, list(group)) for key, group in groupby(rows, is_long))


def _compute_windowed_extremes(
    half: LowerHalf, side: Row, window_size: int, whitening: Whitening, queries: Sequence[Tensor]
) -> list[dict[str, NDArray[Any]]]:
    """Return the `extremes` of one side. Only one batch of its windows' states is in memory at a time."""
    offsets, windows = zip(*split_into_windows(side, window_size), strict=True)
    by_batch = [extremes(batch, states, whitening, queries) for batch, states in half.states(windows)]
    merged = []
    for chunks in zip(*by_batch, strict=True):
        by_window = _concatenate_chunks(chunks)
        by_window["starts"] += np.array(offsets, np.int32)[:, None, None]
        cosines = by_window["cosines"]
        chosen = np.stack([cosines[:, 0].argmax(0), cosines[:, 1].argmin(0)])[None]
        merged.append({name: np.take_along_axis(values, chosen, 0) for name, values in by_window.items()})
    return merged


def _compute_windowed_mean(half: LowerHalf, side: Row, window_size: int) -> Tensor:
    """Return one side's mean state, of shape `(1, width)`. A token that two windows share counts once."""
    windows = split_into_windows(side, window_size)
    window_states = (states for _, batch in half.states([w.row for w in windows]) for states in batch)
    sums, previous_end = [], 0
    for window, states in zip(windows, window_states, strict=True):
        shared_count = np.count_nonzero(np.flatnonzero(window.row.mask) + window.offset < previous_end)
        sums.append(states[shared_count:].sum(0))
        previous_end = window.offset + len(window.row)
    return torch.stack(sums).sum(0, keepdim=True) / int(side.mask.sum())


def _concatenate_chunks(chunks: Sequence[dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
