"""A set's scores by one method, and the orders that they put the pool in."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from lessjob.method.influence import Floats, influence, views

Order = NDArray[np.intp]  # positions in the pool, best first

AGGREGATIONS = ("max", "mean", "min")
RULES = (*AGGREGATIONS, "balanced")
ZERO_TOLERANCE = 1e-12  # `bm25` scores that 0.2.0 stored have floating-point errors of about 1e-17


class Checkpoints(NamedTuple):
    """The parts of a score that is summed over checkpoints."""

    names: list[str]
    mean_lrs: list[float]
    cosines: Floats  # S: [checkpoints, rows, subtasks]


@dataclass(frozen=True)
class Scores:
    ids: list[str]
    subtasks: list[str]
    influence: Floats  # I: [rows, subtasks]
    checkpoints: Checkpoints | None = None
    # A method that goes by a row's best passage ranks the bottom by its worst: [rows, subtasks].
    lowest: Floats | None = None
    # Where those two begin: [rows, 2, subtasks]. A position p in a pair's rejected side is given as -1 - p.
    passages: NDArray[np.int32] | None = None
    requires_match: bool = False  # the method's `Scorer.requires_match`; it is not stored

    @classmethod
    def summed(cls, ids: list[str], subtasks: list[str], parts: Checkpoints) -> Self:
        return cls(ids, subtasks, influence(parts.cosines, parts.mean_lrs), parts)

    @functools.cached_property
    def from_below(self) -> "Scores":
        """The scores whose last rows are the bottom."""
        return self if self.lowest is None else Scores(self.ids, self.subtasks, self.lowest)

    def aggregate(self, how: str) -> Floats:
        """One score for each row, from those for its subtasks."""
        found = self.influence.mean(1, float) if how == "mean" else getattr(self.influence, how)(1)
        return np.asarray(found, np.float32)

    def by_aggregate(self, how: str) -> Order:
        return self._order(self.aggregate(how))

    def by_subtask(self, subtask: str) -> Order:
        return self._order(self.influence[:, self.subtasks.index(subtask)])

    def count_matches(self, values: Floats) -> int:
        """Count the rows that match, given one score for each. All do unless `requires_match` is set."""
        return int((values > ZERO_TOLERANCE).sum()) if self.requires_match else len(values)

    @functools.cached_property
    def match_counts(self) -> dict[str, int]:
        """The number of matching rows for each subtask."""
        return dict(zip(self.subtasks, map(self.count_matches, self.influence.T), strict=True))

    @property
    def unmatched_subtasks(self) -> list[str]:
        return [name for name, count in self.match_counts.items() if not count]

    def best_ranked(self, rows: Sequence[int]) -> Order:
        """For each row, the subtask that ranks it highest. Raw scores run higher for some than for others."""
        below = [np.searchsorted(np.sort(column), column[rows], "right") for column in self.influence.T]
        has_matches = ~np.isin(self.subtasks, self.unmatched_subtasks)
        return np.asarray(np.argmax(np.array(below) * has_matches[:, None], 0), np.intp)

    def _order(self, values: Floats) -> Order:
        """Highest first, and ties by id. To sort integers that hold both is ten times as fast as argsort."""
        bits = (0 - values[self._by_id]).astype(np.float32).view(np.int32).astype(np.int64)
        keys = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32 | np.arange(len(bits))
        return np.asarray(self._by_id[np.sort(keys) & 0xFFFFFFFF])

    @functools.cached_property
    def _by_id(self) -> Order:
        return np.array(sorted(range(len(self.ids)), key=self.ids.__getitem__), np.intp)

    def encode(self, **more: NDArray[Any]) -> bytes:
        """influence.safetensors, with any `more` tensors."""
        axes, tensors = {"less_id": self.ids, "subtask": self.subtasks}, {"influence": self.influence, **more}
        if self.lowest is not None and self.passages is not None:
            tensors |= {"lowest": self.lowest, "passages": self.passages}
        if parts := self.checkpoints:
            axes["checkpoint"] = parts.names
            tensors |= {"per_checkpoint": parts.cosines, "lr_mean": np.array(parts.mean_lrs)}
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        return safetensors.numpy.save(contiguous, metadata={"axes": json.dumps(axes)})

    @classmethod
    def decode(cls, data: bytes) -> Self:
        tensors, metadata = views(data)
        axes, parts = json.loads(metadata["axes"]), None
        if "checkpoint" in axes:
            parts = Checkpoints(axes["checkpoint"], tensors["lr_mean"].tolist(), tensors["per_checkpoint"])
        return cls(
            axes["less_id"],
            axes["subtask"],
            tensors["influence"],
            parts,
            tensors.get("lowest"),
            tensors.get("passages"),
        )
