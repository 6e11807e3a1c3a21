"""A prepared set of rows as it is stored: an index of every row, and the rows themselves in parts.

index.json                 a list per field of `Index`
part<n>.safetensors        the part's `tokens` and `mask`, end to end
part<n>.rejected.*         the same two kinds of file for its pairs' rejected sides, if it has any
part<n>.full.*             the whole `tokens` and `mask` of its sides that exceed maxSeqLen, if it has any
part<n>.given.jsonl        its rows as they were given
part<n>.messages.jsonl     its conversations, in one shape
skipped.jsonl              the rows that were left out, and why
unscored.jsonl             those of them that are JSON objects: [the rows before it, its origin, its text]
reread.jsonl               the origins of the rows that an earlier reader read differently, if there are any
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from lessjob.data import READER
from lessjob.data.example import BadRow, Example, FullSequence, Rejected
from lessjob.data.turns import gist, is_supervised
from lessjob.job.data import Data
from lessjob.method.batching import Row
from lessjob.run.inputs import Inputs
from lessjob.store import Store
from lessjob.store.chain import Chain, read_file
from lessjob.store.manifest import Manifest, fingerprint

PART_BYTES = 16 << 20
REREAD = "reread.jsonl"
_UNSCORED = "unscored.jsonl"
_VERDICTS: dict[str, bool] = {}  # of `needs_rereading`, for a process that opens a store many times

Positions = Sequence[int] | NDArray[np.intp]
Item = TypeVar("Item")


class Unscored(NamedTuple):
    """A row that was left out, as it was given."""

    before: int  # how many rows of the set come before it
    origin: str
    given: str


@dataclass
class Index:
    """The fields of `Example` that are small, a list each."""

    ids: list[str] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    subtasks: list[str] = field(default_factory=list)
    traits: list[str | None] = field(default_factory=list)
    groups: list[str | None] = field(default_factory=list)
    gists: list[str] = field(default_factory=list)  # see `turns.gist`
    truncated: list[bool] = field(default_factory=list)  # at maxSeqLen
    lengths: list[int] = field(default_factory=list)  # tokens, up to the last supervised one
    supervised: list[int] = field(default_factory=list)
    rejected_lengths: list[int] = field(default_factory=list)  # likewise; 0 unless the row is a pair
    full_lengths: list[int] = field(default_factory=list)  # of `Example.full`, or 0
    full_rejected_lengths: list[int] = field(default_factory=list)
    exceeds_token_limit: list[bool] = field(default_factory=list)
    wanted: list[bool] = field(default_factory=list)  # False for `label: false`
    part_starts: list[int] = field(default_factory=list)  # the position of each part's first row

    def add(self, row: Example) -> int:
        """Returns how many of the row's tokens are kept: what follows its last answer has no effect."""
        supervised = np.flatnonzero(row.mask)
        self.ids.append(row.id)
        self.origins.append(row.origin)
        self.subtasks.append(row.subtask)
        self.traits.append(row.trait)
        self.groups.append(row.group)
        self.gists.append(gist(row.messages))
        self.truncated.append(bool(row.cut_tokens or (row.rejected and row.rejected.cut_tokens)))
        self.rejected_lengths.append(int(np.flatnonzero(row.rejected.mask)[-1]) + 1 if row.rejected else 0)
        for lengths, side in ((self.full_lengths, row), (self.full_rejected_lengths, row.rejected)):
            lengths.append(len(side.full.tokens) if side and side.full else 0)
        self.exceeds_token_limit.append(any(side.exceeds_token_limit for side in (row, row.rejected) if side))
        self.wanted.append(row.wanted)
        self.lengths.append(int(supervised[-1]) + 1)
        self.supervised.append(len(supervised))
        return self.lengths[-1]

    @functools.cached_property
    def widths(self) -> NDArray[np.intp]:
        """Each row's longer side, by which rows are dealt into shards and batches."""
        return np.asarray(np.maximum(self.lengths, self.rejected_lengths), np.intp)

    @property
    def tokens(self) -> int:
        return sum(self.lengths) + sum(self.rejected_lengths)

    @property
    def windowed_tokens(self) -> int:
        """An estimate of the tokens that `activations` reads: windows overlap by half, after the first."""
        full_lengths = np.array([*self.full_lengths, *self.full_rejected_lengths])
        excess = full_lengths - [*self.lengths, *self.rejected_lengths]
        return self.tokens + 2 * int(excess[full_lengths > 0].sum())


_ENCODER = json.JSONEncoder(ensure_ascii=False)


def json_line(value: Any) -> bytes:
    return _ENCODER.encode(value).encode(errors="backslashreplace") + b"\n"


def jsonl(values: Iterable[Any]) -> bytes:
    return b"".join(map(json_line, values))


def _joined(sides: Sequence[tuple[Example | Rejected | FullSequence | None, int]]) -> bytes:
    """A part's safetensors file, from each side and how many of its tokens are kept."""
    return safetensors.numpy.save(
        {
            key: np.concatenate([getattr(side, key)[:n] for side, n in sides if side])
            for key in ("tokens", "mask")
        }
    )


def write_rows(chain: Chain, items: Iterable[Example | BadRow]) -> dict[str, int]:
    """Add a set's files to the next commit of `chain`, a part at a time, and return its counts."""
    index, skipped, unscored = Index(), [], list[Unscored]()
    part: list[tuple[Example, int]] = []
    size = unrendered = 0

    def flush() -> None:
        name = f"part{len(index.part_starts)}"
        index.part_starts.append(len(index.ids) - len(part))
        chain.add(f"{name}.safetensors", _joined(part))
        if any(row.rejected for row, _ in part):
            sides = [
                (row.rejected, n)
                for (row, _), n in zip(part, index.rejected_lengths[-len(part) :], strict=True)
            ]
            chain.add(f"{name}.rejected.safetensors", _joined(sides))
            chain.add(f"{name}.rejected.messages.jsonl", jsonl(side and side.messages for side, _ in sides))
        for suffix, full_sides in (
            ("full", [row.full for row, _ in part]),
            ("full.rejected", [row.rejected.full for row, _ in part if row.rejected]),
        ):
            if sequences := [(side, len(side.tokens)) for side in full_sides if side]:
                chain.add(f"{name}.{suffix}.safetensors", _joined(sequences))
        chain.add(f"{name}.given.jsonl", b"".join(row.given + b"\n" for row, _ in part))
        chain.add(f"{name}.messages.jsonl", jsonl(row.messages for row, _ in part))
        part.clear()

    for item in items:
        if isinstance(item, BadRow):
            skipped.append(
                {key: value for key, value in vars(item).items() if key not in ("given", "original")}
            )
            unscored += [Unscored(len(index.ids), item.origin, item.given.decode())] if item.given else []
            continue
        unrendered += bool(item.unrendered)
        part.append((item, index.add(item)))
        if (size := size + len(item.given) + (item.full or item).tokens.nbytes) >= PART_BYTES:
            size = 0
            flush()
    if part:
        flush()
    chain.add("index.json", jsonl([vars(index)]))
    chain.add("skipped.jsonl", jsonl(skipped))
    if skipped:
        chain.add(_UNSCORED, jsonl(unscored))
    return {
        "read": len(index.ids) + len(skipped),
        "rows": len(index.ids),
        "skipped": len(skipped),
        "truncated": sum(index.truncated),
        "partly_unrendered": unrendered,
        "pairs": sum(map(bool, index.rejected_lengths)),
        "unwanted": index.wanted.count(False),
        "tokens": index.tokens,
        "supervised_tokens": sum(index.supervised),
    }


class StoredRows:
    """Reads a prepared set. Only the parts that hold the rows asked for are fetched."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest
        self.counts: dict[str, int] = manifest.meta["counts"]

    def __len__(self) -> int:
        return self.counts["rows"]

    @functools.cached_property
    def index(self) -> Index:
        stored = json.loads(read_file(self.store, self.manifest, "index.json"))
        stored = {"rejected_lengths": [0] * len(self), "wanted": [True] * len(self), **stored}  # for format 1
        stored = {"full_lengths": [0] * len(self), "full_rejected_lengths": [0] * len(self), **stored}
        return Index(**{item.name: stored.get(item.name, []) for item in fields(Index)})

    @functools.cached_property
    def whole_index(self) -> Index:
        """With the gists and the cuts, which format 1 didn't list. They are worked out from its rows."""
        if self.index.gists:
            return self.index
        gists, truncated = [], []
        limit = self.manifest.settings.get("maxSeqLen")
        for part in self.parts():
            for row, messages in zip(self.rows(part), self.messages(part), strict=True):
                answers_kept = np.count_nonzero(row.mask[1:] & ~row.mask[:-1])
                lost = len(row) == limit or answers_kept < sum(map(is_supervised, messages))
                gists.append(gist(messages))
                truncated.append(bool(self.counts["truncated"] and lost))
        return replace(self.index, gists=gists, truncated=truncated)

    @functools.cached_property
    def subtasks(self) -> list[str]:
        """Their names, in the order of the scores' columns."""
        return sorted(set(self.index.subtasks))

    @functools.cached_property
    def columns(self) -> NDArray[np.intp]:
        """Each row's subtask, as a column of the scores."""
        numbers = {name: column for column, name in enumerate(self.subtasks)}
        return np.array([numbers[name] for name in self.index.subtasks], np.intp)

    @functools.cached_property
    def weights(self) -> NDArray[np.float64]:
        """Weighted by these, a subtask's mean is that of its wanted rows less that of its unwanted ones."""
        kinds = 2 * self.columns + self.index.wanted
        shares = np.bincount(self.columns)[self.columns] / np.bincount(kinds)[kinds]
        return np.where(self.index.wanted, shares, -shares)

    @property
    def signs(self) -> NDArray[np.float32]:
        """[rows, 1]: what a pool row's scores are multiplied by."""
        return np.where(self.index.wanted, 1, -1).astype(np.float32)[:, None]

    def needs_rereading(self, settings: Data, inputs: Inputs) -> bool:
        """Whether today's reader may read its files in another way than the one that stored it.

        It takes a look at every row, so the answer is kept in the store by the next `run`.
        """
        if self.manifest.settings.get("reader", 1) >= READER:
            return False
        asked = fingerprint([self.manifest.digest, READER, settings.model_dump(exclude_none=True)])
        _VERDICTS[asked] = inputs.recall(
            f"reread:{asked}", lambda: _VERDICTS[asked] if asked in _VERDICTS else any(self._doubts(settings))
        )
        return _VERDICTS[asked]

    def count_stale_signs(self, settings: Data) -> int:
        """Return how many rows are stored as labelled false although their `label` is now read as a class."""
        from lessjob.data import mends

        if self.manifest.settings.get("reader", 1) >= 4:
            return 0
        negated = [position for position, is_positive in enumerate(self.index.wanted) if not is_positive]
        return sum(mends.has_stale_sign(given, settings) for given in self.given(negated))

    def _doubts(self, settings: Data) -> Iterator[bool]:
        """For each row, whether it may be read in another way today."""
        from lessjob.data import mends

        yield from (mends.may_be_readable_without_label(row["reason"]) for row in self.skipped())
        yield bool(self.count_stale_signs(settings))
        if self.manifest.settings.get("reader", 1) == 3:  # version 4 changed only how `label` is read
            return
        yield from (mends.may_be_readable(row["reason"]) for row in self.skipped())
        for part in self.parts():
            rejected = self.rejected_messages(part)
            for n, given, turns in zip(part, self.given(part), self.messages(part), strict=True):
                row = mends.AsStored(
                    self.index.origins[n], given, turns, rejected.get(n), self.index.wanted[n]
                )
                yield mends.may_differ(row, settings)

    def parts(self) -> Iterator[range]:
        """The positions of each stored part, for reading a whole set in bounded memory."""
        starts = self.index.part_starts
        return map(range, starts, [*starts[1:], len(self)])

    def rows(self, positions: Positions) -> list[Row]:
        """Of a pair, this gives the chosen side alone, which is what is trained on."""
        return self._sides(positions, "safetensors", self.index.lengths)

    def whole_rows(self, positions: Positions) -> list[Row]:
        """With the rejected sides of pairs."""
        paired = self._paired(positions)
        rejected = dict(
            zip(paired, self._sides(paired, "rejected.safetensors", self.index.rejected_lengths), strict=True)
        )
        return [
            replace(row, rejected=rejected[position]) if position in rejected else row
            for position, row in zip(positions, self.rows(positions), strict=True)
        ]

    @property
    def stores_full_sequences(self) -> bool:
        return "window_size" in self.manifest.meta

    @property
    def window_size(self) -> int:
        """The token limit of one forward pass. Without full sequences, every stored row fits in one."""
        return int(self.manifest.meta.get("window_size") or self.index.widths.max())

    @property
    def lacks_full_sequences(self) -> bool:
        """Whether reading its files again would add tokens or rows that were lost to `maxSeqLen`."""
        if self.stores_full_sequences:
            return False
        has_skipped_rows = self.counts["skipped"] and any(row.get("truncated") for row in self.skipped())
        return bool(self.counts["truncated"] or has_skipped_rows)

    def has_full_sequences(self, positions: Positions) -> bool:
        """Return whether any of these rows is longer in `read_full_rows` than in `whole_rows`."""
        full_lengths = (self.index.full_lengths, self.index.full_rejected_lengths)
        return any(lengths[position] for lengths in full_lengths for position in positions)

    def read_full_rows(self, positions: Positions) -> list[Row]:
        """Return the rows as `whole_rows` does, but without truncation at `maxSeqLen`."""

        def read_sides(ending: str, lengths: list[int]) -> dict[int, Row]:
            long_positions = [int(position) for position in positions if lengths[position]]
            return dict(zip(long_positions, self._sides(long_positions, ending, lengths), strict=True))

        chosen = read_sides("full.safetensors", self.index.full_lengths)
        rejected = read_sides("full.rejected.safetensors", self.index.full_rejected_lengths)
        return [
            replace(chosen.get(position, row), rejected=rejected.get(position, row.rejected))
            for position, row in zip(map(int, positions), self.whole_rows(positions), strict=True)
        ]

    def rejected_messages(self, positions: Positions) -> dict[int, list[dict[str, Any]]]:
        """By position, for those that are pairs."""
        paired = self._paired(positions)
        lines = self._gather(paired, "rejected.messages.jsonl", _lines)
        return dict(zip(paired, map(json.loads, lines), strict=True))

    def _paired(self, positions: Positions) -> list[int]:
        return [int(position) for position in positions if self.index.rejected_lengths[position]]

    def _sides(self, positions: Positions, ending: str, lengths: list[int]) -> list[Row]:
        def split(data: bytes, first: int) -> Callable[[int], Row]:
            tensors, ends = safetensors.numpy.load(data), np.cumsum(lengths[first:])

            def row(position: int) -> Row:
                span = slice(ends[position - first] - lengths[position], ends[position - first])
                return Row(
                    self.index.ids[position], tensors["tokens"][span].copy(), tensors["mask"][span].copy()
                )

            return row

        return self._gather(positions, ending, split)

    def given(self, positions: Positions) -> list[bytes]:
        return self._gather(positions, "given.jsonl", _lines)

    def messages(self, positions: Positions) -> list[list[dict[str, Any]]]:
        return [json.loads(line) for line in self.message_lines(positions)]

    def skipped(self) -> list[dict[str, Any]]:
        return [
            json.loads(line) for line in read_file(self.store, self.manifest, "skipped.jsonl").splitlines()
        ]

    def unscored(self) -> list[Unscored] | None:
        """None if there are some, and they weren't kept: format 1 only listed them."""
        if _UNSCORED not in self.manifest.files:
            return None if self.counts["skipped"] else []
        return [
            Unscored(*json.loads(line))
            for line in read_file(self.store, self.manifest, _UNSCORED).splitlines()
        ]

    def message_lines(self, positions: Positions) -> list[bytes]:
        return self._gather(positions, "messages.jsonl", _lines)

    def _gather(
        self, positions: Positions, ending: str, split: Callable[[bytes, int], Callable[[int], Item]]
    ) -> list[Item]:
        """`split` takes a part's file and its first position, and gives a function from position to item."""
        wanted = np.asarray(positions, np.intp)
        parts = np.searchsorted(self.index.part_starts, wanted, side="right") - 1
        found: dict[int, Item] = {}
        for part in np.unique(parts).tolist():
            data = read_file(self.store, self.manifest, f"part{part}.{ending}")
            item = split(data, self.index.part_starts[part])
            found |= {position: item(position) for position in wanted[parts == part].tolist()}
        return [found[position] for position in wanted.tolist()]


def _lines(data: bytes, first: int) -> Callable[[int], bytes]:
    lines = data.split(b"\n")
    return lambda position: lines[position - first]
