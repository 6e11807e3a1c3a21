"""Whether a row's answer is one to move towards, or away from."""

from typing import Any, NamedTuple

from lessjob.data.example import RowError
from lessjob.data.fields import Fields, key_of, quoted, truth
from lessjob.job.data import Data

LABEL_COLUMNS = ("label", "kto_tag")


class Label(NamedTuple):
    column: str
    wanted: bool


def read_label(row: Fields, settings: Data) -> Label | None:
    """None for a row that states no preference."""
    mapped = settings.columns.label
    if not mapped and row.get(*LABEL_COLUMNS) is None:
        return None
    if mapped and row.has(mapped):
        return _required(mapped, row.take(mapped))
    taken = {key_of(path) for path in settings.paths()}
    tag = None if key_of("kto_tag") in taken else _required("kto_tag", row.take("kto_tag"))
    label = None if mapped or "label" in taken else _read_kto_label(row, has_tag=tag is not None)
    if tag and label and tag.wanted != label.wanted:
        raise RowError("its `label` and `kto_tag` disagree. Name the one to use in data.columns.label")
    return tag or label


def _required(column: str, value: Any) -> Label | None:
    """From a column that can hold nothing but a preference."""
    if value is None:
        return None
    if (wanted := truth(value, digits=True)) is None:
        raise RowError(f"`{column}` is {quoted(value)}. Use true or false, or 1 or 0")
    return Label(column, wanted)


def has_ignored_false_label(row: Fields, settings: Data) -> bool:
    """Return whether `label` is false in a row that `read_label` has read, and was given no meaning."""
    is_configured = settings.columns.label or "label" in map(key_of, settings.paths())
    return not is_configured and "label" not in row.used and truth(row.get("label")) is False


def _read_kto_label(row: Fields, has_tag: bool) -> Label | None:
    """Read `label` if it stands beside `prompt` and `completion`. In other shapes it is as often a class."""
    if row.get("prompt") is None or row.get("completion") is None:
        return None
    value = row.get("label")
    if (is_positive := truth(value)) is not None:
        row.take("label")
        return Label("label", is_positive)
    if not has_tag and truth(value, digits=True) is not None:
        raise RowError(
            "its `label` is 0 or 1, which may be a preference or a class. If 0 marks an unwanted answer, set "
            "`data: {columns: {label: label}}`. If not, set `data: {columns: {label: none}}`"
        )
    return None
