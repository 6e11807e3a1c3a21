"""A file's rows, one at a time, with the line that each is on."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from lessjob.data.example import BadRow, DataFile
from lessjob.data.fields import TOO_DEEP, is_empty
from lessjob.data.jsonstream import JsonStream, TooLongError
from lessjob.data.originals import JsonOriginal
from lessjob.data.record import MAX_ROW, NOT_UTF8, TOO_LONG, Record, record_of
from lessjob.data.tables import DELIMITERS, table_records
from lessjob.errors import DataError, one_line


def _open_zstd(path: Path) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.input_stream(path, compression="zstd"))


# By ending: the format's name, how a file of it starts, and what opens one.
_COMPRESSED: dict[str, tuple[str, bytes, Callable[[Path], Any]]] = {
    ".gz": ("gzip", b"\x1f\x8b", gzip.open),
    ".bz2": ("bzip2", b"BZh", bz2.open),
    ".xz": ("xz", b"\xfd7zXZ", lzma.open),
    ".zst": ("Zstandard", b"\x28\xb5\x2f\xfd", _open_zstd),
}
_COLUMNAR = {".parquet": "Parquet", ".pq": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
_JSON = (".json", ".jsonl", ".ndjson")
ENDINGS = (*_COMPRESSED, *_COLUMNAR, *DELIMITERS, *_JSON)
_KINDS = "Give .jsonl, .json, .csv, .tsv, .parquet or .arrow"
# What is not read, whatever its name, by how it starts.
_REFUSED = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "a web page, not the data. Download the raw file",
    rb"(?s)PK\x03\x04.*(\[Content_Types]|opendocument|xl/|docProps/|_rels/)|\xd0\xcf\x11\xe0": (
        "a spreadsheet or an office document. Save its sheet as CSV UTF-8"
    ),
    rb"PK\x03\x04": "a zip archive. Unpack it, and name the files in it",
    rb"\x80[\x02-\x05]": "a Python pickle, which can't be opened safely. Save the rows as Parquet",
    rb"SQLite format 3": "a SQLite database. Export its table as CSV",
    rb"\xff\xfe|\xfe\xff": NOT_UTF8,
}
_OF_A_SAVED_FOLDER = ("state.json", "dataset_info.json", "dataset_dict.json")


def records(file: DataFile) -> Iterator[Record | BadRow]:
    """Blank rows are left out. A fault that hides the rows after it is a DataError."""
    return (record for record in _all_records(file) if not _is_blank(record))


def _all_records(file: DataFile) -> Iterator[Record | BadRow]:
    name = Path(file.path.name.lower())
    with file.path.open("rb") as raw:
        _refuse_by_start(raw.read(512), name, file.label)
    if name.suffix in _COLUMNAR:
        from lessjob.data.columnar import columnar_records  # it imports pyarrow

        yield from columnar_records(file, _COLUMNAR[name.suffix])
    elif name.suffix not in _COMPRESSED:
        yield from _text(lambda: file.path.open("rb"), name.suffix, file.label)
    else:
        kind, _, opener = _COMPRESSED[name.suffix]
        try:
            yield from _text(lambda: opener(file.path), Path(name.stem).suffix, file.label)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise DataError(
                f"{file.label}: not a whole {kind} file: {one_line(error)}. Fetch it again."
            ) from error


def _refuse_by_start(start: bytes, name: Path, label: str) -> None:
    """A file that is not what its name says is refused as what it is."""
    causes = [cause for pattern, cause in _REFUSED.items() if re.match(pattern, start)]
    for ending, (kind, magic, _) in _COMPRESSED.items():
        if start.startswith(magic) and name.suffix not in (ending, ".rds", ".rdata", ".rda"):
            causes.append(f"compressed with {kind}. End its name in {ending}")
    if name.suffix in _COMPRESSED and start.lstrip(b"\xef\xbb\xbf").startswith((b"{", b"[")):
        causes.append(f"not compressed. Take {name.suffix} off its name")
    for ending, magic in {".parquet": b"PAR1\x15", ".arrow": b"ARROW1\0"}.items():
        if start.startswith(magic) and _COLUMNAR.get(name.suffix) != _COLUMNAR[ending]:
            causes.append(f"in the {_COLUMNAR[ending]} format. End its name in {ending}")
    if name.suffix in (".rds", ".rdata", ".rda"):
        causes.append("R's own format. Save the table with write.csv")
    if name.name in _OF_A_SAVED_FOLDER and re.search(rb'"(_data_files|citation|features|splits)"', start):
        causes.append("it describes a saved data set, and holds no rows. Name the folder that it is in")
    if causes:
        raise DataError(f"{label}: {causes[0]}.")


def _text(opened: Callable[[], Any], ending: str, label: str) -> Iterator[Record | BadRow]:
    """Choose a text file's reader, by its name and by how it starts."""

    def as_text(newline: str | None = None, encoding: str = "utf-8-sig") -> TextIO:
        # Undecodable bytes are carried along, so that only the row that holds them is refused.
        return io.TextIOWrapper(opened(), encoding=encoding, errors="surrogateescape", newline=newline)

    with as_text() as text:
        start = (head := text.read(1 << 16)).lstrip()
    if head[257:262] == "ustar":
        raise DataError(f"{label}: a tar archive. Unpack it, and name the files in it.")
    if ending not in (*DELIMITERS, *_JSON) and start[:1] not in "[{":
        raise DataError(f"{label}: not a known kind of file. {_KINDS}.")
    if "\0" in head[:4]:
        raise DataError(f"{label}: {NOT_UTF8}.")
    if ending in DELIMITERS:
        with as_text(newline="", encoding="utf-8") as text:
            yield from table_records(text, start, ending, label)
    elif _is_one_a_line(start):  # either ending is used for either layout
        with as_text(newline="") as text:
            yield from _unframed(_lines(text, label))
    else:
        with as_text() as text:
            yield from _unframed(_values(text, label))


def _is_one_a_line(start: str) -> bool:
    if re.match(r"\[|\{ *\n", start):
        return False
    try:
        return "\n" not in start[: json.JSONDecoder().raw_decode(start)[1]]
    except (ValueError, RecursionError):  # a first row that is long, or bad
        return True


def _lines(text: TextIO, label: str) -> Iterator[Record | BadRow]:
    """The rows of JSON Lines. A bad line spoils no other."""
    for number, whole in enumerate(iter(lambda: text.readline(MAX_ROW + 1), ""), 1):
        origin = f"{label}:{number}"
        line = whole.rstrip("\r\n")
        line_ending, line = whole[len(line) :], line.removeprefix("\ufeff")  # joined files keep their BOMs
        if len(whole) > MAX_ROW and not line_ending:
            while whole and not whole.endswith(("\r", "\n")):
                whole = text.readline(MAX_ROW)
            yield BadRow(origin, TOO_LONG + ". If it is a whole table, save one row a line" * (number == 1))
        elif line.strip():
            try:
                yield record_of(origin, json.loads(line), line, original=JsonOriginal(line, line_ending))
            except (ValueError, RecursionError) as error:
                yield BadRow(origin, _json_fault(error))


def _values(text: TextIO, label: str) -> Iterator[Record | BadRow]:
    """The items of a JSON array, or indented objects one after another."""
    stream = JsonStream(iter(lambda: text.read(2 * MAX_ROW), ""), MAX_ROW)

    def fault(reason: str) -> DataError:
        return DataError(f"{label}:{stream.line}: {reason}.")

    in_array = stream.take("[")
    count, last_line = 0, 0
    while not (stream.take("]") if in_array else stream.at_end()):
        if in_array and count and not stream.take(","):
            raise fault("not valid JSON: a comma or the closing ] is missing")
        if in_array and count and stream.take("]"):
            raise fault("not valid JSON: a comma follows the last row. Remove it")
        try:
            line, value = stream.value()
        except (ValueError, RecursionError) as error:
            raise fault(_json_fault(error, column=False)) from error
        count += 1
        origin = f"{label}:{line}" + (f" (row {count})" if line == last_line else "")
        yield record_of(origin, value, original=JsonOriginal(stream.last_text, None))
        last_line = line
    if not stream.at_end():
        raise fault('more follows the array. Give one array, or one object a line: {"messages": […]}')


def _unframed(found: Iterator[Record | BadRow]) -> Iterator[Record | BadRow]:
    """Unless told otherwise, pandas writes a whole table as one object."""
    for record in islice(found, 1):
        rows = _frame(record.value) if isinstance(record, Record) and isinstance(record.value, dict) else None
        if rows:
            yield from (record_of(f"{record.origin} (row {n})", row) for n, row in enumerate(rows, 1))
        else:
            yield record
    yield from found


def _frame(whole: dict[str, Any]) -> list[Any] | None:
    """The rows of an object in one of the layouts of `DataFrame.to_json`."""
    names, rows = whole.get("columns"), whole.get("data")
    if whole.keys() == {"schema", "data"} and isinstance(rows, list):  # table
        return rows
    if whole.keys() - {"index"} == {"columns", "data"} and isinstance(names, list) and isinstance(rows, list):
        fit = all(isinstance(row, list) and len(row) == len(names) for row in rows)  # split
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if fit else None
    if not whole or not all(isinstance(value, dict) for value in whole.values()):
        return None
    if all(map(str.isdecimal, whole)):  # index
        return list(whole.values())
    index = next(iter(whole.values())).keys()  # columns
    if all(map(str.isdecimal, index)) and all(column.keys() == index for column in whole.values()):
        return [{name: column[row] for name, column in whole.items()} for row in index]
    return None


def _is_blank(record: Record | BadRow) -> bool:
    """What pandas makes of an empty line of a spreadsheet."""
    value = record.value if isinstance(record, Record) else None
    return isinstance(value, dict) and bool(value) and all(map(is_empty, value.values()))


def _json_fault(error: Exception, column: bool = True) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, TooLongError):
        return TOO_LONG
    if isinstance(error, json.JSONDecodeError):
        place = f" at column {error.colno}" if column else ""
        return f"not valid JSON: {error.msg.removesuffix(' at')}{place}"
    return f"not valid JSON: {one_line(error)}"
