"""The pass of `activations` over one shard, from its own forward passes or from those of `gradients`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lessjob.log import progress
from lessjob.method.activations import LowerHalf, Whitening, check_finite_states, extremes, select_states
from lessjob.method.batching import Row, sides_of
from lessjob.method.windows import compute_extremes
from lessjob.run import chunks
from lessjob.run.pool import Pool
from lessjob.store.chain import Chain
from lessjob.store.saving import Saver

_ROWS_AT_ONCE = 8192  # a shard's rows are read in spans, so that memory doesn't grow with the pool


class ShardScan:
    """One pass over a shard serves every set's chain. Each takes the rows past those that it has."""

    def __init__(
        self,
        half: LowerHalf,
        whitening: Whitening,
        pool: Pool,
        positions: NDArray[np.intp],
        queries: Mapping[Chain, Tensor],
    ) -> None:
        """`queries` has each set's chain, with the set's directions."""
        self.half, self._whitening, self._pool, self._positions = half, whitening, pool, positions
        self._queries = list(queries.values())
        self._starts = {chain: chain.done for chain in queries}
        self._uncommitted: dict[Chain, list[chunks.Chunk]] = {chain: [] for chain in queries}
        self.done, self.total = min(self._starts.values()), len(positions)

    def commit_remaining_rows(self, save_every_seconds: float) -> None:
        if not self.total:  # there are more shards than rows
            for chain in self._starts:
                chain.commit(done=0, total=0)
        with ExitStack() as stack:
            savers = {chain: stack.enter_context(Saver(chain, save_every_seconds)) for chain in self._starts}
            while self.done < self.total:
                progress(self.done, self.total)
                end = min(self.total, (self.done // _ROWS_AT_ONCE + 1) * _ROWS_AT_ONCE)
                for _ in self._scan_until(end):
                    if self.done == end or any(saver.due for saver in savers.values()):
                        for chain, pieces in self._take_uncommitted():
                            savers[chain].save(
                                partial(chunks.encode, pieces), done=self.done, total=self.total
                            )
                    progress(self.done, self.total)

    def read_batch(self, batch: Sequence[Row], hidden: Tensor) -> None:
        """Add the next rows from a gradient pass. Rows that it truncated are run again, in windows."""
        end = self.done + len(batch)
        if self._pool.has_full_sequences(self._positions[self.done : end]):
            list(self._scan_until(end))
            return
        sides = sides_of(batch)
        states = select_states(sides, hidden)
        check_finite_states(sides, states)
        self._append_batch(batch, extremes(sides, states, self._whitening, self._queries))

    def commit_rows(self) -> None:
        """Commit the rows that `read_batch` added.

        The gradient pass calls this before each of its own commits, so a resumed pass is never ahead.
        """
        for chain, pieces in self._take_uncommitted():
            for name, data in chunks.encode(pieces).items():
                chain.add(name, data)
            chain.commit(done=self.done, total=self.total)

    def _scan_until(self, end: int) -> Iterator[None]:
        """Run the model on the rows before index `end`, and yield after each batch."""
        rows, window_size = (
            self._pool.read_full_rows(self._positions[self.done : end]),
            self._pool.window_size,
        )
        for batch, by_set in compute_extremes(self.half, rows, window_size, self._whitening, self._queries):
            self._append_batch(batch, by_set)
            yield

    def _append_batch(self, batch: Sequence[Row], by_set: Sequence[chunks.Chunk]) -> None:
        indexes = np.repeat(np.arange(self.done, self.done + len(batch)), [len(row.sides) for row in batch])
        self.done += len(batch)
        shared: chunks.Chunk = {
            "rows": self._positions[indexes].astype(np.int64),
            "rejected": np.array([side is not row for row in batch for side in row.sides]),
            "tokens": np.array([side.mask.sum() for side in sides_of(batch)], np.int32),
        }
        for (chain, start), chunk in zip(self._starts.items(), by_set, strict=True):
            if (is_new := indexes >= start).any():
                piece = {name: values[is_new] for name, values in (shared | chunk).items()}
                self._uncommitted[chain].append(piece)

    def _take_uncommitted(self) -> list[tuple[Chain, list[chunks.Chunk]]]:
        taken = [(chain, pieces) for chain, pieces in self._uncommitted.items() if pieces]
        self._uncommitted = {chain: [] for chain in self._starts}
        return taken
