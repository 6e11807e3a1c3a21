"""The rows of Parquet and Arrow files."""

import json
import math
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lessjob.data.example import BadRow, DataFile
from lessjob.data.originals import ArrowOriginal
from lessjob.data.record import Record, record_of
from lessjob.errors import DataError, one_line

_BATCH = 64


def columnar_records(file: DataFile, kind: str) -> Iterator[Record | BadRow]:
    """`kind` is Parquet or Arrow."""
    try:
        batches = _parquet(file) if kind == "Parquet" else _arrow(file)
        for number, (row, original) in enumerate((row for batch in batches for row in _rows(batch)), 1):
            yield record_of(f"{file.label}:{number}", row, original=original)
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError, RecursionError) as error:
        raise DataError(f"{file.label}: not a readable {kind} file: {one_line(error)}") from error


def _parquet(file: DataFile) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
        yield from table.iter_batches(_BATCH, use_threads=False)


def _arrow(file: DataFile) -> Iterator[pa.RecordBatch]:
    """`datasets` writes Arrow's stream format, and pandas and R its file format, which is also Feather."""
    with pa.OSFile(str(file.path)) as source:
        if source.read_at(6, 0) == b"ARROW1":
            table = pa.ipc.open_file(source)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            source.seek(0)
            batches = pa.ipc.open_stream(source)
        for batch in batches:
            batch.validate(full=True)  # or a damaged offset would be followed out of its buffer
            yield from (batch.slice(start, _BATCH) for start in range(0, len(batch), _BATCH))


def convert_exactly(original: ArrowOriginal) -> dict[str, Any]:
    """Return a row as JSON would hold it, except that infinities, NaN and bytes that are not UTF-8 stay."""
    json_types = _find_json_types(original.batch)
    return {key: _plain(value, json_types.get(key), exact=True) for key, value in original.values.items()}


def _find_json_types(batch: pa.RecordBatch) -> dict[str, pa.DataType]:
    return {field.name: field.type for field in batch.schema if "arrow.json" in str(field.type)}


def _rows(batch: pa.RecordBatch) -> Iterator[tuple[dict[str, Any], ArrowOriginal]]:
    json_types = _find_json_types(batch)
    for row_index, values in enumerate(_convert_batch(batch)):
        row = {key: _plain(value, json_types.get(key)) for key, value in values.items()}
        yield row, ArrowOriginal(batch, row_index, values)


def _convert_batch(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    try:
        return list(batch.to_pylist(maps_as_pydicts="lossy"))
    except (ValueError, OverflowError):  # `datetime` has no nanoseconds, and no year after 9999
        columns = [c.cast(pa.string()) if pa.types.is_temporal(c.type) else c for c in batch.columns]
        return list(pa.record_batch(columns, names=batch.schema.names).to_pylist(maps_as_pydicts="lossy"))


def _plain(value: Any, kind: pa.DataType | None = None, exact: bool = False) -> Any:
    """As JSON would hold it. Arrow gives every object all keys that any has, so nulls are dropped.

    Where rows differ in type, `datasets` keeps them as JSON text. Then `kind` is given, and says where.
    """
    if isinstance(value, str):
        return json.loads(value) if isinstance(kind, pa.JsonType) else value
    if isinstance(value, dict):
        kinds = {field.name: field.type for field in kind} if isinstance(kind, pa.StructType) else {}
        return {str(k): _plain(item, kinds.get(k), exact) for k, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item, getattr(kind, "value_type", None), exact) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value if exact else value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value) and not exact:
        return None
    return value if value is None or isinstance(value, int | float) else str(value)
