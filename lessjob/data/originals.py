"""A row exactly as its file holds it, from which it can be written again without any change."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pyarrow as pa


class JsonOriginal(NamedTuple):
    text: str
    line_ending: str | None  # None unless the file is JSON Lines


class TableLayout(NamedTuple):
    """What two CSV or TSV files must share for their rows to be concatenated as text."""

    column_names: tuple[str, ...]
    suffix: str
    delimiter: str
    skips_initial_space: bool
    escapes_quotes_with_backslash: bool


class TableOriginal(NamedTuple):
    text: str  # with its line endings
    cells: list[str] | None  # None if their number differs from the header's
    header_text: str  # all that precedes the first row, including a byte-order mark
    layout: TableLayout


class ArrowOriginal(NamedTuple):
    batch: "pa.RecordBatch"
    row_index: int  # in `batch`
    values: dict[str, Any]  # as pyarrow converts them


Original = JsonOriginal | TableOriginal | ArrowOriginal
