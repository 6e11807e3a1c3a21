"""The rows of CSV and TSV, as pandas, R and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, TextIO

from lessjob.data.example import BadRow
from lessjob.data.fields import spelling
from lessjob.data.originals import TableLayout, TableOriginal
from lessjob.data.record import MAX_ROW, TOO_LONG, Record, record_of
from lessjob.errors import DataError

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;"}  # those that a file with each suffix may have
MISSING_VALUES = ("NA", "#N/A")  # R's and Excel's, when they stand without quotes
_NAMED_DELIMITER = re.compile(r'"?sep=([,;\t|])"?\n')  # a first line that is meant for Excel
_ROW_NAME = re.compile(r'"\d+"')


def table_records(text: TextIO, start: str, suffix: str, label: str) -> Iterator[Record | BadRow]:
    """The rows under the header that is the first line. `start` is how the text begins.

    `text` must keep its line endings and its byte-order mark, which each record's `original` has.
    """
    table = _Table(text, start, suffix)
    header: list[str] = []
    origin = f"{label}:1"
    try:
        for cells in table.reader:
            lines, original_lines = table.take_lines()
            if not header:
                table.header_text += "".join(original_lines)
            if not any(cell.strip() for cell in cells):
                pass
            elif not header:
                header = _header(cells, origin)
            elif table.delimiter == "\t" and _are_rows(lines, len(header)):
                raise DataError(
                    f'{origin}: a " here runs on to line {table.reader.line_num}, though each of those lines '
                    'is a whole row. Put such cells in quotes, with " as "", or save the rows as JSON Lines.'
                )
            else:
                yield table.record(origin, header, cells, "".join(lines), original_lines)
            origin = f"{label}:{table.reader.line_num + 1}"
    except csv.Error as error:
        reason = TOO_LONG if "field limit" in str(error) else f"not valid CSV: {str(error)!r}"
        raise DataError(
            f'{origin}: {reason}. Check its quotes: a cell that holds one must be in quotes, with " as "".'
        ) from error


class _Table:
    def __init__(self, text: TextIO, start: str, suffix: str) -> None:
        csv.field_size_limit(MAX_ROW)
        named = _NAMED_DELIMITER.match(start)
        first_line = start[named.end() if named else 0 :].partition("\n")[0]
        # Spreadsheets in much of Europe write semicolons. Names seldom hold any; a tie goes to the first.
        self.delimiter = (
            named[1] if named else max(DELIMITERS[suffix], key=re.sub(r'"[^"]*"', "", first_line).count)
        )
        edge = re.escape(self.delimiter)
        # R's write.table quotes its header. It writes " as \", which no other table holds before a letter.
        self._may_be_of_r = first_line.startswith('"')
        self._escapes = self._may_be_of_r and bool(re.search(rf'\\"[^"{edge}\n]', start))
        self._missing = re.compile(rf'(?<![^{edge}]) *(?:("(?:[^"]|"")*+")|(?:NA|#N/A)(?![^{edge}\n]))')
        self._text, self._lines, self._skips_a_line = text, list[str](), bool(named)
        self._spaced = f"{self.delimiter} " in first_line
        self._suffix, self._original_lines, self.header_text = suffix, list[str](), ""
        self.reader = self._parse(self._read())

    def take_lines(self) -> tuple[list[str], list[str]]:
        """Return the lines that the last row was read from: normalized, and as the file has them."""
        lines = self._lines, self._original_lines
        self._lines, self._original_lines = [], []
        return lines

    def record(
        self, origin: str, header: list[str], cells: list[str], raw: str, original_lines: list[str]
    ) -> Record | BadRow:
        remark, original_cells = "", cells
        if len(original_lines) > 1:  # a cell has line breaks
            original_cells = next(self._parse(map(self._unescape_line, original_lines)))
        layout = TableLayout(tuple(header), self._suffix, self.delimiter, self._spaced, self._escapes)
        original = TableOriginal("".join(original_lines), None, self.header_text, layout)
        if any(word in cells for word in MISSING_VALUES):
            blanked = next(self._parse(iter([self._missing.sub(lambda match: match[1] or "", raw)])), cells)
            cells = [
                cell if kept or cell not in MISSING_VALUES else ""
                for cell, kept in zip_longest(cells, blanked[: len(cells)])
            ]
            remark = ". NA without quotes is an empty cell"
        if self._may_be_of_r and len(cells) == len(header) + 1 and header[0] and _ROW_NAME.match(raw):
            cells, original_cells = cells[1:], original_cells[1:]  # R's row names have no heading
        if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            return BadRow(
                origin,
                f"it has {len(cells)} cells, and the header has {len(header)}. The header must be the first "
                f"line and name every column, and text that holds {self.delimiter!r} or a line break must be "
                "in quotes",
                original=original,
            )
        values, original = dict(zip(header, cells, strict=False)), original._replace(cells=original_cells)
        return record_of(origin, values, untyped=True, remark=remark, original=original)

    def _read(self) -> Iterator[str]:
        for number, original_line in enumerate(iter(lambda: self._text.readline(2 * MAX_ROW), "")):
            self._original_lines.append(original_line)
            line = original_line if number else original_line.removeprefix("\ufeff")
            if line.endswith(("\r", "\r\n")):
                line = line.rstrip("\r\n") + "\n"
            if self._skips_a_line and line.strip():
                line, self._skips_a_line = "\n", False
            self._lines.append(self._unescape_line(line))
            yield self._lines[-1]

    def _unescape_line(self, line: str) -> str:
        return line.replace('\\"', '""') if self._escapes else line

    def _parse(self, lines: Iterator[str]) -> Any:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self._spaced, strict=True)


def _header(cells: list[str], origin: str) -> list[str]:
    while not cells[-1].strip():
        cells.pop()
    names = [spelling(cell) for cell in cells if cell.strip()]
    if len(set(names)) < len(names):
        raise DataError(f"{origin}: two columns have the same name. The first line must be the header.")
    return cells


def _are_rows(lines: list[str], columns: int) -> bool:
    """Whether the lines of one quoted row may as well be rows of a file that was written without quoting."""
    filled = [line for line in lines if line.strip()]
    is_whole = all(line.count("\t") == columns - 1 and not line.startswith("\t") for line in filled)
    return columns > 1 and len(filled) > 1 and is_whole
