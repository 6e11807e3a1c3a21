"""Write rows as JSON Lines, JSON, CSV, TSV or Parquet. A row that is in that format already is copied."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from lessjob.data.originals import ArrowOriginal, JsonOriginal, Original, TableOriginal
from lessjob.data.record import split_origin
from lessjob.data.tables import MISSING_VALUES
from lessjob.errors import JobError, one_line

if TYPE_CHECKING:
    import pyarrow as pa

_ROW_GROUP_ROWS, _ROW_GROUP_BYTES = 20_000, 64 << 20


class OutputRow(NamedTuple):
    origin: str
    get_values: Callable[[], dict[str, Any]] | None  # None for a row that can only be copied
    original: Original | None


# Takes a function that iterates over the rows, which it may call twice. Returns the origins of the rows
# without values that it has copied.
Writer = Callable[[Callable[[], Iterable[OutputRow]], BinaryIO], list[str]]


class _NotCopyableError(Exception):
    """The rows are not all in the output's format, with one header or schema."""


def write_json_lines(get_rows: Callable[[], Iterable[OutputRow]], file: BinaryIO) -> list[str]:
    for row in get_rows():
        if row.get_values:
            line_ending = row.original.line_ending if isinstance(row.original, JsonOriginal) else None
            file.write(_encode_json(row) + (line_ending or "\n").encode())
    return []


def write_json(get_rows: Callable[[], Iterable[OutputRow]], file: BinaryIO) -> list[str]:
    """Write one array. Rows of a `.json` file that holds JSON Lines keep that layout."""
    rows = iter(get_rows())
    first_row = next(rows)
    rows = chain([first_row], rows)
    is_line = isinstance(first_row.original, JsonOriginal) and first_row.original.line_ending is not None
    if is_line and split_origin(first_row.origin).file_name.lower().endswith(".json"):
        return write_json_lines(lambda: rows, file)
    separator = b"[\n"
    for row in rows:
        if row.get_values:
            file.write(separator + _encode_json(row))
            separator = b",\n"
    file.write(b"\n]\n")
    return []


def write_table(suffix: str, get_rows: Callable[[], Iterable[OutputRow]], file: BinaryIO) -> list[str]:
    """Write CSV or TSV. A value that is not a string is written as JSON text."""
    try:
        return _copy_table(suffix, get_rows(), file)
    except _NotCopyableError:
        _rewind_file(file)
    rows = [(row.origin, _format_cells(row)) for row in get_rows() if row.get_values]
    names = list(dict.fromkeys(name for _, cells in rows for name in cells))
    delimiter = "\t" if suffix == ".tsv" else ","
    file.write(delimiter.join(map(_quote_cell, names)).encode(errors="backslashreplace") + b"\n")
    for origin, cells in rows:
        try:
            file.write(delimiter.join(cells.get(name, "") for name in names).encode() + b"\n")
        except UnicodeEncodeError as error:
            raise JobError(f"{origin} has an unpaired surrogate, which only JSON can hold.") from error
    return []


def write_parquet(get_rows: Callable[[], Iterable[OutputRow]], file: BinaryIO) -> list[str]:
    """Write Parquet with the pool's schema or, for rows of other formats, with an inferred one."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        try:
            return _copy_parquet(get_rows(), file)
        except _NotCopyableError:
            _rewind_file(file)
        pq.write_table(_build_table([row for row in get_rows() if row.get_values]), file)
    except (pa.ArrowException, UnicodeError) as error:
        raise JobError(
            f"The rows do not fit one Parquet schema: {one_line(error)}. End --out in .jsonl."
        ) from error
    return []


WRITERS: dict[str, Writer] = {
    ".jsonl": write_json_lines,
    ".ndjson": write_json_lines,
    ".json": write_json,
    ".csv": partial(write_table, ".csv"),
    ".tsv": partial(write_table, ".tsv"),
    ".parquet": write_parquet,
    ".pq": write_parquet,
}


def _rewind_file(file: BinaryIO) -> None:
    file.seek(0)
    file.truncate()


def _dump_json(value: Any, origin: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise JobError(f"{origin} has binary data, which text cannot hold. End --out in .parquet.") from error


def _encode_json(row: OutputRow) -> bytes:
    """Return the row on one line. JSON text is copied, since parsing would round long decimals."""
    if not isinstance(row.original, JsonOriginal):
        return _dump_json(row.get_values and row.get_values(), row.origin).encode(errors="backslashreplace")
    if row.original.line_ending is not None:
        return row.original.text.encode()
    return re.sub(r"[\r\n][ \t\r\n]*", " ", row.original.text).encode()  # no JSON string has a line break


def _copy_table(suffix: str, rows: Iterable[OutputRow], file: BinaryIO) -> list[str]:
    layout, unparsed_origins = None, []
    for row in rows:
        original = row.original
        if not isinstance(original, TableOriginal) or original.layout.suffix != suffix:
            raise _NotCopyableError
        if layout is None:
            layout = original.layout
            file.write(original.header_text.encode(errors="surrogateescape"))
        elif original.layout != layout:
            raise _NotCopyableError
        text = original.text
        if not text.endswith(("\n", "\r")):  # the file's last row
            text += original.header_text[len(original.header_text.rstrip("\r\n")) :]
        file.write(text.encode(errors="surrogateescape"))
        unparsed_origins += [] if row.get_values else [row.origin]
    return unparsed_origins


def _quote_cell(text: str) -> str:
    """Quote `text` if any dialect needs it. `csv.writer` cannot tell the text NA from a missing value."""
    if text in MISSING_VALUES or text != text.strip() or re.search(r'[",;|\t\r\n]', text):
        return '"' + text.replace('"', '""') + '"'
    return text


def _format_cells(row: OutputRow) -> dict[str, str]:
    """Return each column's cell, quoted as needed."""
    values = row.get_values() if row.get_values else {}
    if isinstance(row.original, TableOriginal) and row.original.cells:
        cells = dict(zip(row.original.layout.column_names, row.original.cells, strict=False))
        is_quoted = {cell: f'"{cell}"' in row.original.text for cell in MISSING_VALUES}
        return {
            name: cell if cell in is_quoted and not (is_quoted[cell] and values[name]) else _quote_cell(cell)
            for name, cell in cells.items()
        }
    return {
        name: _quote_cell(value if isinstance(value, str) else _dump_json(value, row.origin))
        if value is not None
        else ""
        for name, value in values.items()
    }


def _copy_parquet(rows: Iterable[OutputRow], file: BinaryIO) -> list[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    unparsed_origins: list[str] = []

    def iterate_slices() -> Iterator["pa.RecordBatch"]:
        for row in rows:
            if not isinstance(row.original, ArrowOriginal):
                raise _NotCopyableError
            unparsed_origins.extend([] if row.get_values else [row.origin])
            yield row.original.batch.slice(row.original.row_index, 1)

    slices = iterate_slices()
    row_group = _take_row_group(slices)
    schema = row_group[0].schema
    with pq.ParquetWriter(file, schema) as writer:
        while row_group:
            if not all(piece.schema.equals(schema) for piece in row_group):
                raise _NotCopyableError
            writer.write_table(pa.Table.from_batches(row_group, schema).combine_chunks())
            row_group = _take_row_group(slices)
    return unparsed_origins


def _take_row_group(slices: Iterator["pa.RecordBatch"]) -> list["pa.RecordBatch"]:
    row_group, byte_count = [], 0
    for piece in islice(slices, _ROW_GROUP_ROWS):
        row_group.append(piece)
        byte_count += piece.nbytes
        if byte_count >= _ROW_GROUP_BYTES:
            break
    return row_group


def _build_table(rows: list[OutputRow]) -> "pa.Table":
    """Return a table with the union of the rows' columns, or raise `JobError` if a value would change."""
    import pyarrow as pa

    originals = [row.original for row in rows if isinstance(row.original, ArrowOriginal)]
    if len(originals) == len(rows):
        tables = [pa.Table.from_batches([item.batch.slice(item.row_index, 1)]) for item in originals]
        return pa.concat_tables(tables, promote_options="default").replace_schema_metadata().combine_chunks()
    values = [row.get_values() if row.get_values else {} for row in rows]
    names = dict.fromkeys(name for row_values in values for name in row_values)
    columns = {}
    for name in names:
        try:
            columns[name] = pa.array([row_values.get(name) for row_values in values])
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise JobError(
                f"No Parquet type fits every value of {name!r}: {one_line(error)}. End --out in .jsonl."
            ) from error
    table = pa.table(columns)
    for row, expected, actual in zip(rows, values, table.to_pylist(), strict=True):
        if _normalize_value(expected) != _normalize_value(actual):
            raise JobError(
                f"{row.origin}: Parquet would change a value, since a column has several types. "
                "End --out in .jsonl."
            )
    return table


def _normalize_value(value: Any) -> Any:
    """Return a form in which a null equals an absent field, NaN equals NaN, and True differs from 1."""
    if isinstance(value, dict):
        return {name: _normalize_value(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_normalize_value, value))
    if isinstance(value, bool) or (isinstance(value, float) and math.isnan(value)):
        return (repr(value),)
    return value
