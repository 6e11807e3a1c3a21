"""A set's files to examples."""

import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lessjob.data.containers import records
from lessjob.data.encode import Encoded, Encoder
from lessjob.data.example import DEFAULT_SUBTASK, BadRow, DataFile, Example, FieldUse, Rejected, RowError
from lessjob.data.fields import MAX_DEPTH, Fields, as_text, check_depth, decoded, key_of, quoted
from lessjob.data.labels import Label, has_ignored_false_label, read_label
from lessjob.data.pairs import Sides
from lessjob.data.record import Record
from lessjob.data.shapes import UnknownShapeError
from lessjob.data.speakers import holds_turns
from lessjob.data.turns import said
from lessjob.data.whole import fields_of, read_whole
from lessjob.errors import DataError
from lessjob.job.data import DEFAULT_TRAIT_FIELD, Data
from lessjob.log import log

MAX_NAME = 1000
_BATCH_ROWS, _BATCH_BYTES = 256, 1 << 20
_NOT_IN_AN_ID = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")  # rankings hold one id a line
_STRUCTURED = frozenset(
    map(
        key_of,
        ["messages", "history", "tools", "functions", "tool_config", "metadata", "chat_template_kwargs"],
    )
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class _Row(NamedTuple):
    record: Record
    sides: Sides
    wanted: bool
    id: str
    subtask: str
    trait: str | None
    group: str | None
    content: str
    use: FieldUse
    has_ignored_label: bool


def read_examples(files: Iterable[DataFile], encoder: Encoder, settings: Data) -> Iterator[Example | BadRow]:
    """One item for each row of one set, in order. A file is read to its end before the next is asked for."""
    ids = _Ids()
    for file in files:
        for batch in _batches(_rows(file, settings, ids)):
            sides = [side for row in batch if isinstance(row, _Row) for side in row.sides if side]
            encoded = iter(encoder.encode(sides))
            for row in batch:
                if isinstance(row, BadRow):
                    yield row
                else:
                    yield _example(row, next(encoded), next(encoded) if row.sides.rejected else None)


def is_column_read(values: dict[str, Any], name: str, cell: str, settings: Data) -> bool | None:
    """Return whether `cell` in column `name` would affect how a row is read, or None if it is a bad row."""

    def parse(row_values: dict[str, Any]) -> _Row | BadRow:
        return _row(Record("", row_values, b""), DataFile("", Path()), settings, _Ids())[0]

    if isinstance(parse(values), BadRow):
        return None
    changed = parse(values | {name: cell})
    return isinstance(changed, BadRow) or name in changed.use.used


class _Ids:
    def __init__(self) -> None:
        self._origins: dict[str, str] = {}
        self._repeats: Counter[str] = Counter()

    def claim(self, name: str, origin: str) -> None:
        if name in self._origins:
            raise RowError(f"its id {quoted(name)} is already that of {self._origins[name]}")
        self._origins[name] = origin

    def make(self, content: str, origin: str) -> str:
        name = stem = content[:16]
        while name in self._origins:
            self._repeats[stem] += 1
            name = f"{stem}-{self._repeats[stem] + 1}"
        self._origins[name] = origin
        return name


def _rows(file: DataFile, settings: Data, ids: _Ids) -> Iterator[_Row | BadRow]:
    any_known, ignored_label_count = False, 0
    faults: Counter[type] = Counter()  # of two kinds: rows that can't be parsed, and rows of no known shape
    first: dict[type, BadRow] = {}
    for record in records(file):
        row, known = _row(record, file, settings, ids) if isinstance(record, Record) else (record, False)
        any_known |= known
        if isinstance(row, BadRow) and not any_known:
            faults[type(record)] += 1
            first.setdefault(type(record), row)
        ignored_label_count += isinstance(row, _Row) and row.has_ignored_label
        yield row
    if ignored_label_count:
        log.warning(
            "`label: false` is read as a class outside KTO's shape (`prompt`, `completion`, `label`). If it "
            "marks an unwanted answer, set data.columns.label to label. If not, set it to none",
            file=file.label,
            rows=ignored_label_count,
        )
    if any_known:
        return
    if not faults:
        raise DataError(f"{file.label}: holds no rows. Remove it from the job, or correct the location.")
    # One message serves them all, and skipping them would be no cure.
    row = first[max(faults, key=faults.__getitem__)]
    raise DataError(f"{row.origin}: {row.reason}. No row of this file can be read.")


def _row(record: Record, file: DataFile, settings: Data, ids: _Ids) -> tuple[_Row | BadRow, bool]:
    """The row, and whether it is of a known shape."""
    name, group, subtask, columns = None, None, file.subtask, settings.columns
    try:
        fields = _fields(record, settings)
        label = functools.partial(_label, fields, record.untyped)
        group = label(columns.group, "group_id", "metadata.group_id", "group.id")  # the last is R's
        subtask = (
            subtask or _composed(label(columns.subtask, "subtask", "metadata.subtask")) or DEFAULT_SUBTASK
        )
        given = label(columns.id, "id", "metadata.less_id", "less_id")
        if given and _NOT_IN_AN_ID.search(given):
            raise RowError(f"its id {quoted(given)} holds a line break or a control character")
        if name := given:
            ids.claim(name, record.origin)
        usual = ("trait_id", "trait.id") if settings.trait_field == DEFAULT_TRAIT_FIELD else ()
        trait = _composed(label(settings.trait_field, *usual))
        preference, labels = read_label(fields, settings), set(fields.used)
        sides, use = read_whole(fields, settings)
        if sides.rejected and preference and not preference.wanted:
            raise RowError(
                f"it is a pair, and its `{preference.column}` is false. Remove that, and swap the sides if "
                "the rejected one is the better"
            )
        content, has_ignored_label = sides.digest(), has_ignored_false_label(fields, settings)
        if record.untyped:
            record = record._replace(given=_as_json(record, sides, fields.used - labels, preference))
    except RowError as error:
        known = not isinstance(error, UnknownShapeError)
        given_row = record.given if isinstance(record.value, dict) else None
        with suppress(RowError):
            if record.untyped:
                given_row = _as_json(record, None, set(), read_label(Fields(record.value), settings))
        return BadRow(record.origin, _reason(error, record), name, subtask, group, given=given_row), known
    name = name or ids.make(content, record.origin)
    wanted = preference is None or preference.wanted
    return _Row(record, sides, wanted, name, subtask, trait, group, content, use, has_ignored_label), True


def _reason(error: RowError, record: Record) -> str:
    """With the likely cause, where that is how the file was saved."""
    if "is empty" in str(error):
        return f"{error}{record.remark}"
    if str(error).endswith("not text") and all(isinstance(v, list | dict) for v in record.value.values()):
        return f'{error}. If this is a whole table, save one row a line, as pandas\' orient="records" does'
    return str(error)


def _fields(record: Record, settings: Data) -> Fields:
    if record.given.count(b"{") + record.given.count(b"[") > MAX_DEPTH:
        check_depth(record.value)
    return fields_of(record.value, settings)


def _label(fields: Fields, untyped: bool, *paths: str | None) -> str | None:
    """The first of these fields that has a value, as a name."""
    for path in filter(None, paths):
        if name := as_text(fields.take(path), f"`{path}`").strip():
            if len(name) > MAX_NAME:
                raise RowError(f"`{path}` is longer than {MAX_NAME:,} characters")
            if _SURROGATE.search(name):
                raise RowError(f"`{path}` holds half of a surrogate pair")
            # pandas writes 7 as 7.0 in a column that has gaps.
            return name[:-2] if untyped and name.endswith(".0") and name[:-2].isdecimal() else name
    return None


def _composed(name: str | None) -> str | None:
    """An accent may be saved as a character of its own, which must not split a subtask or a trait in two."""
    return name and unicodedata.normalize("NFC", name)


def _as_json(record: Record, sides: Sides | None, read: set[str], preference: Label | None) -> bytes:
    """A table's row, with the cells that hold turns, tools, metadata or a label as trainers want them.

    `read` has the keys that its conversation was read from.
    """
    texts = [text for side in sides or () if side for text in said(side)]  # an answer may itself be JSON
    cells, columns = dict(record.value), {key.partition(".")[0] for key in read} | read
    for name, cell in record.value.items():
        if preference and key_of(name) == key_of(preference.column):
            cells[name] = preference.wanted
        elif (inner := decoded(cell)) is not cell:
            is_read = (key_of(name) in columns or holds_turns(cell)) and not any(cell in t for t in texts)
            cells[name] = inner if is_read or key_of(name) in _STRUCTURED else cell
    return json.dumps(cells, ensure_ascii=False).encode(errors="backslashreplace")


def _batches(rows: Iterable[_Row | BadRow]) -> Iterator[list[_Row | BadRow]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row.record.given) if isinstance(row, _Row) else 0
        if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _example(row: _Row, chosen: Encoded | RowError, other: Encoded | RowError | None) -> Example | BadRow:
    which = "" if other is None else "the chosen side: "
    if isinstance(chosen, RowError):
        return _bad(row, f"{which}{chosen}")
    if isinstance(other, RowError):
        return _bad(row, f"the rejected side: {other}")
    if not chosen.mask.any():
        return _bad(row, which + _cut_short(chosen), truncated=True)
    rejected = None
    if other:
        if not other.mask.any():
            return _bad(row, f"the rejected side: {_cut_short(other)}", truncated=True)
        if np.array_equal(chosen.tokens, other.tokens) and np.array_equal(chosen.mask, other.mask):
            return _bad(row, _alike(chosen, other))
        rejected = Rejected(
            other.messages, other.tokens, other.mask, other.cut_tokens, other.full, other.exceeds_token_limit
        )
        chosen = chosen._replace(unrendered=max(chosen.unrendered, other.unrendered))
    return Example(
        id=row.id,
        origin=row.record.origin,
        given=row.record.given,
        subtask=row.subtask,
        trait=row.trait,
        group=row.group,
        content=row.content,
        rejected=rejected,
        wanted=row.wanted,
        fields=row.use,
        columns=tuple(row.record.value),
        **chosen._asdict(),
    )


def _bad(row: _Row, reason: str, truncated: bool = False) -> BadRow:
    return BadRow(row.record.origin, reason, row.id, row.subtask, row.group, truncated, row.record.given)


def _cut_short(encoded: Encoded) -> str:
    """Why a conversation has no supervised token."""
    return f"it has {len(encoded.tokens) + encoded.cut_tokens:,} or more tokens before its first answer"


def _alike(chosen: Encoded, rejected: Encoded) -> str:
    """Why two sides that differ have the same tokens."""
    if chosen.cut_tokens or rejected.cut_tokens:
        return (
            f"its sides are the same in the {len(chosen.tokens):,} tokens that maxSeqLen keeps. Raise "
            "maxSeqLen, or shorten the row"
        )
    return "its sides differ only in what the chat template leaves out. Change one, or remove the row"
