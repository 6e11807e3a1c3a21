"""The text of the passages that `activations` went by."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lessjob.method.batching import WINDOW, sides_of
from lessjob.run.run import Run
from lessjob.scoring.scores import Scores
from lessjob.store.chain import read_file
from lessjob.store.layout import TOKENIZER

MOST_SUBTASKS = 5  # whose passages are spelt out for a row: those that score it highest, and lowest


class Passages:
    def __init__(self, run: Run) -> None:
        self._run = run

    def best(
        self, scores: Scores, cells: Iterable[tuple[int, int]], *, worst: bool = False
    ) -> dict[tuple[int, int], str]:
        """For each row and column, the row's best or `worst` passage for that subtask, if there is one."""
        if scores.passages is None:
            return {}
        pairs, found = np.array(sorted(cells), np.intp).reshape(-1, 2), dict[tuple[int, int], str]()
        for own in np.split(pairs, np.searchsorted(pairs[:, 0], self._run.pool.index.part_starts[1:])):
            rows, columns = own.T.tolist()
            texts = self._texts(rows, scores.passages[rows, int(worst), columns][:, None])
            found |= zip(zip(rows, columns, strict=True), texts, strict=True)
        return found

    def lines(self, scores: Scores) -> Iterator[dict[str, Any]]:
        """Those of passages.jsonl, in the pool's order."""
        assert scores.passages is not None
        for part in self._run.pool.parts():
            rows = slice(part.start, part.stop)
            ends = np.stack([-scores.influence[rows], scores.from_below.influence[rows]], 1)
            columns = np.sort(np.argsort(ends, kind="stable")[:, :, :MOST_SUBTASKS])  # [rows, 2, subtasks]
            starts = np.take_along_axis(scores.passages[rows], columns, 2)
            texts = self._texts(part, starts.reshape(len(part), -1))
            for row, own in zip(part, columns.tolist(), strict=True):
                best, worst = ({scores.subtasks[column]: next(texts) for column in end} for end in own)
                yield {"less_id": scores.ids[row], "best": best, "worst": worst}

    def _texts(self, positions: Sequence[int], starts: NDArray[np.int32]) -> Iterator[str]:
        """The passages that begin at each of a row's `starts`, row by row."""
        if not positions:
            return iter(())
        rows = self._run.pool.read_full_rows(positions)
        sides = sides_of(rows)
        tokens = np.concatenate([*(side.tokens for side in sides), np.zeros(WINDOW, np.int32)])
        mask = np.concatenate([*(side.mask for side in sides), np.zeros(WINDOW, bool)])
        offsets = np.cumsum([0, *map(len, sides)])
        chosen = np.cumsum([0, *(len(row.sides) for row in rows[:-1])])  # the number of each row's first side
        firsts = offsets[chosen[:, None] + (starts < 0)] + np.maximum(starts, ~starts)
        distinct, places = np.unique(firsts.ravel(), return_inverse=True)
        windows = distinct[:, None] + np.arange(WINDOW)
        ends = offsets[np.searchsorted(offsets, distinct, "right"), None]
        lengths = (mask[windows] & (windows < ends)).cumprod(1).sum(1)  # a passage stays within one answer
        passages = [own[:n] for own, n in zip(tokens[windows].tolist(), lengths.tolist(), strict=True)]
        # An edge may fall inside a character.
        texts = [text.strip("\ufffd").strip() for text in self._tokenizer.decode_batch(passages)]
        return map(texts.__getitem__, places.tolist())

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_buffer(
            read_file(self._run.store, self._run.heads[self._run.whitening_chain], TOKENIZER)
        )
