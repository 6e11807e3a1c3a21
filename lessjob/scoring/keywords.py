"""`bm25`: a keyword search over the supervised text. It is the baseline that a model's methods must beat.

Each target row is a query. A pool row's score for a subtask is its BM25 score for each word of a query,
averaged over the query's words and then over the subtask's rows, so a long target outweighs no other.
A rejected side, or a row that is labelled false, counts with its sign turned.
"""

import functools
import json
import unicodedata
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lessjob.data.turns import Message, is_supervised
from lessjob.data.weights import learnt_text
from lessjob.run.rows import StoredRows
from lessjob.run.run import Run
from lessjob.scoring.scorer import Scored, Scorer
from lessjob.scoring.scores import Scores

K1, B = 1.2, 0.75  # Lucene's
COUNTS = "counts.json"  # of the pool, as far as it takes to explain one row's score
MAX_ENTRIES = 16_000_000  # of one index, at about 25 bytes each. Past this, the words are indexed in turns.

# Scripts that put no space between words. Korean does, but joins endings to them.
UNSPACED = "".join(
    rf"\p{{scx={script}}}"
    for script in ("Han", "Hira", "Kana", "Hang", "Thai", "Laoo", "Khmr", "Mymr", "Tibt")
)
_ASCII_BREAKS = {code: " " for code in range(128) if not chr(code).isalnum()}
# A sum of opposite terms below this share of their magnitudes is a floating-point error, and is set to 0.
_CANCELLATION_TOLERANCE = 1e-9
_OTHER = 0  # the number of every word that no query has. Those count only towards a row's length.


def words(text: str) -> list[str]:
    """Runs of letters and digits, without case. An unspaced script gives each character, and each pair."""
    if text.isascii():
        return text.lower().translate(_ASCII_BREAKS).split()
    found = []
    for unspaced, word in _pattern().findall(unicodedata.normalize("NFKC", text).casefold()):
        found += [word] if word else [*unspaced, *map("".join, pairwise(unspaced))]
    return found


@functools.cache
def _pattern() -> Any:
    import regex  # `re` knows no scripts, and takes the vowel signs of Hindi or Tamil for breaks

    letter = r"[\p{L}\p{M}\p{N}]"
    unspaced = rf"[{letter}&&[{UNSPACED}]--\p{{scx=Latin}}]"
    return regex.compile(rf"({unspaced}+)|([{letter}--{unspaced}]+)", regex.V1)


def supervised_texts(rows: StoredRows, positions: Sequence[int]) -> Iterator[tuple[int, int, str]]:
    """For each side of each row: its position, its sign, and the text of its supervised turns."""

    def text(turn: Message) -> str:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
        return " ".join([learnt_text(turn, "reasoning_content"), learnt_text(turn, "content"), *calls])

    chosen = dict(zip(positions, rows.messages(positions), strict=True))
    for sign, sides in ((1, chosen), (-1, rows.rejected_messages(positions))):
        for row, messages in sides.items():
            yield row, sign, " ".join(text(turn) for turn in messages if is_supervised(turn)).strip()


def _answers(rows: StoredRows) -> Iterator[tuple[int, int, list[str]]]:
    return (
        (row, sign, words(text)) for part in rows.parts() for row, sign, text in supervised_texts(rows, part)
    )


def queries_of(rows: StoredRows) -> list[tuple[int, float, list[str]]]:
    """For each side of each target: its position, the weight of each of its words, and those."""
    shares = rows.weights / np.bincount(rows.columns)[rows.columns]
    return [(row, sign * shares[row] / len(query), query) for row, sign, query in _answers(rows) if query]


def score(run: Run, _methods: Sequence[str], sets: Mapping[str, StoredRows]) -> Iterator[Scored]:
    from scipy import sparse

    pool, queries = run.pool, {key: queries_of(rows) for key, rows in sets.items()}
    vocabulary = sorted({word for asked in queries.values() for _, _, query in asked for word in query})
    numbers = {word: number for number, word in enumerate(vocabulary, _OTHER + 1)}
    text, ends, owners, signs = array("i"), [0], array("i"), array("b")
    for row, sign, answer in _answers(pool):
        text.extend(map(numbers.get, answer, repeat(_OTHER)))
        ends.append(len(text))
        owners.append(row)
        signs.append(sign)

    weights = {key: _compute_word_weights(rows, queries[key], numbers) for key, rows in sets.items()}
    totals = {key: np.zeros((len(owners), len(rows.subtasks))) for key, rows in sets.items()}
    holders = np.zeros(len(numbers) + 1, int)
    for indexed, matrix in _indexes(np.frombuffer(text, np.int32), ends, len(numbers) + 1):
        holders[indexed] = np.diff(matrix.indptr)
        for key, total in totals.items():
            total += matrix @ weights[key][indexed]
    by_row = sparse.csr_array((np.array(signs, float), (np.array(owners), np.arange(len(owners)))))
    for key, rows in sets.items():
        sums = _zero_cancelled_sums(by_row @ totals[key], abs(by_row) @ np.abs(totals[key]))
        found = np.asarray(sums * pool.signs, np.float32)
        asked = {word: int(holders[numbers[word]]) for _, _, query in queries[key] for word in query}
        counts = json.dumps({"answers": len(owners), "words": len(text), "holders": asked}).encode()
        yield Scored("bm25", key, Scores(pool.index.ids, rows.subtasks, found), files={COUNTS: counts})


def _compute_word_weights(
    targets: StoredRows, queries: Sequence[tuple[int, float, list[str]]], numbers: Mapping[str, int]
) -> NDArray[np.float64]:
    """Sum each word's weights over each subtask's queries, into shape `(word_count + 1, subtask_count)`."""
    sums, magnitudes = np.zeros((2, len(numbers) + 1, len(targets.subtasks)))
    for row, weight, query in queries:
        indexes = [numbers[word] for word in query], targets.columns[row]
        np.add.at(sums, indexes, weight)
        np.add.at(magnitudes, indexes, abs(weight))
    return _zero_cancelled_sums(sums, magnitudes)


def _zero_cancelled_sums(sums: NDArray[np.float64], magnitudes: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(np.abs(sums) > _CANCELLATION_TOLERANCE * magnitudes, sums, 0)


def _indexes(text: NDArray[np.int32], ends: list[int], size: int) -> Iterator[tuple[NDArray[np.intp], Any]]:
    """Some words at a time: their numbers, and each one's BM25 score in each row, as [rows, words]."""
    import bm25s
    from scipy import sparse

    counts = np.zeros(size, np.int64)
    for start in range(0, len(text), MAX_ENTRIES):
        counts += np.bincount(text[start : start + MAX_ENTRIES], minlength=size)
    present = np.flatnonzero(counts[_OTHER + 1 :]) + _OTHER + 1
    turns = np.minimum(counts[present], len(ends) - 1).cumsum() // MAX_ENTRIES
    for turn in np.unique(turns):
        indexed = present[turns == turn]
        renumbered = np.zeros(size, np.int32)
        renumbered[indexed] = np.arange(1, len(indexed) + 1)
        index = bm25s.BM25(k1=K1, b=B, method="lucene", csc_backend="scipy").build_index_from_ids(
            list(range(len(indexed) + 1)), _Corpus(text, ends, renumbered), show_progress=False
        )
        parts = index["data"], index["indices"], index["indptr"]
        yield indexed, sparse.csc_array(parts, (len(ends) - 1, len(indexed) + 1))[:, 1:]


class _Corpus:
    """The rows as lists of numbers, made on demand. A large pool's would not all fit in memory."""

    def __init__(self, text: NDArray[np.int32], ends: list[int], renumbered: NDArray[np.int32]) -> None:
        self._text, self._ends, self._renumbered = text, ends, renumbered

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[list[int]]:
        return (self._renumbered.take(self._text[start:end]).tolist() for start, end in pairwise(self._ends))


SCORERS = (
    Scorer(
        name="bm25",
        version=1,
        answers="Does the row's answer use the words of the targets' answers?",
        requires_match=True,
        score=score,
    ),
)
