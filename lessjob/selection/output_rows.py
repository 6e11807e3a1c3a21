"""The pool's rows for an output file: as they were given, or in the chat form.

Rows are read from the pool's files if those are unchanged. Otherwise they come from the store, which has each
row as JSON text.
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from lessjob.curation.release.pooling import with_own_ids
from lessjob.data.containers import records
from lessjob.data.example import BadRow, RowError
from lessjob.data.labels import read_label
from lessjob.data.originals import ArrowOriginal, JsonOriginal, Original, TableOriginal
from lessjob.data.read import is_column_read
from lessjob.data.record import Record, split_origin
from lessjob.data.shapes import beside_turns
from lessjob.data.whole import fields_of, read_whole
from lessjob.data.writers import OutputRow
from lessjob.errors import DataError, StoreError
from lessjob.job.base import is_remote
from lessjob.run.inputs import POOL, SourceFile, content_of, local_copies
from lessjob.run.rows import Unscored
from lessjob.run.run import Run
from lessjob.store import hub

Form = Literal["given", "messages"]

_BESIDE_TURNS = (b"tools", b"functions", b"kwargs")  # a row with none of these in it is its turns alone
_TABULAR_FILE = re.compile(r"\.(csv|tsv|parquet|pq|arrow|feather)(\.\w+)?$", re.IGNORECASE)


class _StoredRow(NamedTuple):
    key: int
    origin: str
    given: bytes
    messages: bytes | None  # only of a scored row, and only for the chat form


class OutputRowSource:
    """Every row of the pool that is an object, by key.

    A scored row's key is its position in the pool. The keys of the `unscored` rows follow, in order.
    """

    def __init__(self, run: Run, form: Form) -> None:
        self._run, self._pool, self._form, self._settings = run, run.pool, form, run.job.data
        self._is_column_read: dict[str, bool] = {}

    @functools.cached_property
    def unscored(self) -> list[Unscored]:
        """The rows that are objects but could not be scored."""
        stored = self._pool.unscored()
        return list(self._find_unscored_in_files()) if stored is None else stored

    @functools.cached_property
    def lacks_original_values(self) -> bool:
        """Whether the rows come from the store although the pool's files hold more than JSON does."""
        return self._form == "given" and self._has_tabular_files and self._files is None

    @functools.cached_property
    def has_changed_files(self) -> bool:
        """Whether the pool's files exist, with another content than the one that was ranked."""
        return self._files is None and self._current_files is not None

    def list_keys(self) -> list[int]:
        """Return every key, in the order of the pool's files."""
        row_count = len(self._pool)
        order = [(position, 1, position) for position in range(row_count)]
        order += [(row.before, 0, row_count + number) for number, row in enumerate(self.unscored)]
        return [key for _, _, key in sorted(order)]

    def can_write(self, key: int) -> bool:
        """Return False for the rows that the chat form lacks: those labelled false, or of no known shape."""
        if self._form == "given":
            return True
        if key < len(self._pool):
            return self._pool.index.wanted[key]
        return self._convert_unscored(self.unscored[key - len(self._pool)]) is not None

    def iterate_rows(self, keys: Sequence[int], *, is_remainder: bool) -> Iterator[OutputRow]:
        """Yield the rows with `keys`, in that order.

        Args:
            keys: Keys for which `can_write` is true.
            is_remainder: Whether `keys` are the pool less some rows, in the pool's order. The rows are then
                streamed, with the rows of tables that could not be parsed among them.
        """
        required = set(keys)
        rows = self._iterate_keyed_rows(required)
        if is_remainder:
            yield from (row for _, row in rows)
        else:
            by_key = dict(rows)
            yield from (by_key[key] for key in keys)

    def _iterate_keyed_rows(self, keys: set[int]) -> Iterator[tuple[int | None, OutputRow]]:
        if self._form == "given" and self._files is not None:
            yield from self._iterate_file_rows(self._files, keys)
            return
        needs_unscored = max(keys) >= len(self._pool)
        for stored in self._iterate_stored_rows(self.unscored if needs_unscored else []):
            if stored.key in keys:
                text = stored.given.decode() if self._form == "given" else self._format_chat(stored)
                get_values = functools.partial(json.loads, text)
                # The layout of a `.json` file is not stored, and most are arrays.
                yield stored.key, OutputRow(stored.origin, get_values, JsonOriginal(text, None))

    def _iterate_stored_rows(self, unscored: Sequence[Unscored]) -> Iterator[_StoredRow]:
        """Yield the scored rows, with `unscored` among them, reading one stored part at a time."""
        pool, preceding = self._pool, defaultdict(list)
        for key, row in enumerate(unscored, len(pool)):
            preceding[row.before].append(_StoredRow(key, row.origin, row.given.encode(), None))
        for part in pool.parts():
            messages = pool.message_lines(part) if self._form == "messages" else [None] * len(part)
            for position, given, turns in zip(part, pool.given(part), messages, strict=True):
                yield from preceding.get(position, ())
                yield _StoredRow(position, pool.index.origins[position], given, turns)
        yield from preceding[len(pool)]

    def _iterate_file_rows(
        self, files: list[SourceFile], keys: set[int]
    ) -> Iterator[tuple[int | None, OutputRow]]:
        stored_rows = self._iterate_stored_rows(self.unscored)
        for record in _read_records(files):
            if not isinstance(record, Record) or not isinstance(record.value, dict):
                if isinstance(record.original, TableOriginal | ArrowOriginal):
                    yield None, OutputRow(record.origin, None, record.original)
                continue
            stored = next(stored_rows, None)
            if stored is None or split_origin(stored.origin).line != split_origin(record.origin).line:
                raise DataError(
                    f"{record.origin}: an earlier version of lessjob found other rows in this file. "
                    "Use `lessjob run` with the job file first."
                )
            if stored.key in keys:
                get_values = functools.partial(self._restore_values, stored.given, record.original)
                yield stored.key, OutputRow(stored.origin, get_values, record.original)

    def _restore_values(self, given: bytes, original: Original | None) -> dict[str, Any]:
        """Return the stored row, with the values that reading it normalized as the file has them."""
        if isinstance(original, ArrowOriginal):
            from lessjob.data.columnar import convert_exactly  # it imports pyarrow

            return convert_exactly(original)
        values: dict[str, Any] = json.loads(given)
        if isinstance(original, TableOriginal) and original.cells:
            for name, cell in zip(original.layout.column_names, original.cells, strict=False):
                is_changed = isinstance(values.get(name), str) and values[name] != cell
                # In a column that lessjob reads, NA means an absent field, as the empty string does.
                if is_changed and (values[name] or not self._reads_column(values, name, cell)):
                    values[name] = cell
        return values

    def _reads_column(self, values: dict[str, Any], name: str, cell: str) -> bool:
        if name not in self._is_column_read:
            if (is_read := is_column_read(values, name, cell, self._settings)) is None:
                return False
            self._is_column_read[name] = is_read
        return self._is_column_read[name]

    def _format_chat(self, stored: _StoredRow) -> str:
        if stored.messages is None:
            chat = self._convert_unscored(self.unscored[stored.key - len(self._pool)])
        else:
            tools, variables = None, dict[str, Any]()
            if self._settings.columns.tools or any(word in stored.given.lower() for word in _BESIDE_TURNS):
                fields = fields_of(json.loads(stored.given), self._settings)
                tools, variables = beside_turns(fields, self._settings)
            row_id = self._pool.index.ids[stored.key]
            chat = _build_chat(row_id, json.loads(stored.messages), tools, variables)
        return json.dumps(chat, ensure_ascii=False).encode(errors="backslashreplace").decode()

    def _convert_unscored(self, row: Unscored) -> dict[str, Any] | None:
        with suppress(RowError):
            fields = fields_of(json.loads(row.given), self._settings)
            if not (label := read_label(fields, self._settings)) or label.wanted:
                chosen = read_whole(fields, self._settings)[0].chosen
                row_id = self._skipped_ids.get(row.origin) or row.origin
                return _build_chat(row_id, chosen.messages, chosen.tools, chosen.variables)
        return None

    @functools.cached_property
    def _skipped_ids(self) -> dict[str, str | None]:
        return {row["origin"]: row["id"] for row in self._pool.skipped()}

    @functools.cached_property
    def _has_tabular_files(self) -> bool:
        names = {split_origin(origin).file_name for origin in self._pool.index.origins}
        return any(map(_TABULAR_FILE.search, names))

    @functools.cached_property
    def _files(self) -> list[SourceFile] | None:
        """The pool's files. None if they are missing, changed, or remote and no better than the store."""
        files = self._current_files
        return files if files and content_of(files) == self._pool.manifest.settings[POOL] else None

    @functools.cached_property
    def _current_files(self) -> list[SourceFile] | None:
        """The files that the job's `pool` names now, unless they are missing or not worth a download."""
        is_stored_whole = not self._has_tabular_files and self._pool.unscored() is not None
        if is_stored_whole and any(map(is_remote, self._run.job.pool)):
            return None
        with suppress(DataError, StoreError), hub.sparingly():
            return self._run.inputs.files(self._run.job.pool)
        return None

    def _find_unscored_in_files(self) -> Iterator[Unscored]:
        """Origins may name a file otherwise by now, but its lines are the same."""
        if self._files is None:
            raise DataError(
                f"{self._pool.counts['skipped']:,} pool rows were not scored, and a store of format 1 has no "
                "copy of them. Give the job file, with the pool's files as they were."
            )
        scored_lines, position = [split_origin(origin).line for origin in self._pool.index.origins], 0
        for record in _read_records(self._files):
            if scored_lines[position : position + 1] == [split_origin(record.origin).line]:
                position += 1
            elif isinstance(record, Record) and isinstance(record.value, dict):
                yield Unscored(position, record.origin, record.given.decode())


def _read_records(files: list[SourceFile]) -> Iterator[Record | BadRow]:
    for file in with_own_ids(local_copies(files), [source.file.location for source in files]):
        yield from records(file)


def _build_chat(
    row_id: str, messages: list[Any], tools: list[Any] | None, variables: dict[str, Any]
) -> dict[str, Any]:
    fields = {"id": row_id, "messages": messages, "tools": tools, "chat_template_kwargs": variables}
    return {name: value for name, value in fields.items() if value}
