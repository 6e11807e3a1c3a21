"""A row as a file holds it, before anything is known of its shape."""

import json
from typing import Any, NamedTuple

from lessjob.data.example import BadRow
from lessjob.data.originals import Original

MAX_ROW = 8 << 20  # characters; some two million tokens
TOO_LONG = f"it is longer than {MAX_ROW:,} characters"
NOT_UTF8 = "not UTF-8 text. Save the file as UTF-8"


class Record(NamedTuple):
    origin: str
    value: Any
    given: bytes
    untyped: bool = False  # from CSV, where a number is text too
    remark: str = ""  # why a field may be empty that doesn't look so
    original: Original | None = None


class OriginParts(NamedTuple):
    file_name: str
    line: str  # as the origin spells it, such as "417" or "1 (row 3)"


def split_origin(origin: str) -> OriginParts:
    file_name, _, line = origin.rpartition(":")
    return OriginParts(file_name, line)


def record_of(
    origin: str,
    value: Any,
    line: str | None = None,
    untyped: bool = False,
    remark: str = "",
    original: Original | None = None,
) -> Record | BadRow:
    line = json.dumps(value, ensure_ascii=False) if line is None else line
    if len(line) > MAX_ROW:
        return BadRow(origin, TOO_LONG, original=original)
    try:
        return Record(origin, value, line.encode(), untyped, remark, original)
    except UnicodeEncodeError:
        return BadRow(origin, NOT_UTF8, original=original)
