"""Whether a row that an earlier reader stored may be read in another way today.

It is told from the store alone, with no file and no tokenizer. A wrong yes costs one more reading of the
files, and no features. A mend that doesn't show in a row's turns needs a test here.
"""

import json
import re
from typing import Any, NamedTuple

from lessjob.data.example import RowError
from lessjob.data.fields import decoded
from lessjob.data.labels import read_label
from lessjob.data.turns import Message, split_reasoning
from lessjob.data.whole import fields_of, read_whole
from lessjob.job.data import Data

_PLAIN_COLUMNS = {"id", "messages", "metadata", "subtask", "trait_id", "group_id"}
_RESPELT_LABEL = re.compile(rb'"(trait|group|less)[ .-]?id"|"sub[ _-]task"', re.IGNORECASE)
_MARKUP = re.compile(
    r"<[|\uff5c]|[|\uff5c]>|</?(s|[be]os|think|tools?|tool_\w+|\w+_of_turn)>|\[/?[A-Z_]{4,}]"
)
_OF_A_TABLE = re.compile(r"\.(csv|tsv)(\.gz)?:\d+$", re.IGNORECASE)
# Why earlier readers skipped rows of the kinds that are read today.
_UNREAD = re.compile(
    r"no known shape|may or may not|is of type '(?!(input_)?(image|audio|video))|unknown role"
    r"|no `(role|content)`|not text|not a list|only an assistant turn|cells, and the header"
)


class AsStored(NamedTuple):
    origin: str
    given: bytes
    messages: list[Message]
    rejected: list[Message] | None
    wanted: bool


def may_be_readable(reason: str) -> bool:
    """Of a row that an earlier reader skipped."""
    return bool(_UNREAD.search(reason))


def has_stale_sign(given: bytes, settings: Data) -> bool:
    """Return whether a row that was stored as labelled false is not read as such any more."""
    try:
        label = read_label(fields_of(json.loads(given), settings), settings)
    except RowError:
        return True
    return not label or label.wanted


def may_be_readable_without_label(reason: str) -> bool:
    """Return whether version 3 of the reader skipped a row for a `label` that may now be a class."""
    return bool(re.search(r"its `label` (is false|and `kto_tag` disagree)", reason))


def may_differ(row: AsStored, settings: Data) -> bool:
    given = json.loads(row.given)
    if _RESPELT_LABEL.search(row.given) or any(map(_may_hold_markup, [*row.messages, *(row.rejected or ())])):
        return True
    if _OF_A_TABLE.search(row.origin) and any(map(_is_a_doubtful_cell, given.values())):
        return True
    if given.keys() <= _PLAIN_COLUMNS and given.get("messages") == row.messages:  # most rows, and quickly
        return False
    try:
        label = read_label(fields := fields_of(given, settings), settings)
        sides, _ = read_whole(fields, settings)
    except RowError:
        return True
    today = sides.chosen.messages, sides.rejected and sides.rejected.messages, not label or label.wanted
    has_new_tools = sides.chosen.tools and sides.chosen.tools != decoded(given.get("tools"))
    return bool(has_new_tools) or today != (row.messages, row.rejected, row.wanted)


def _may_hold_markup(turn: Message) -> bool:
    text = turn["content"]
    if turn["role"] == "assistant" and (inline := split_reasoning(text)) and inline[0]:
        text = inline[1] + inline[2] + "<think>" * ("reasoning_content" in turn)
    return bool(_MARKUP.search(text + turn.get("reasoning_content", "")))


def _is_a_doubtful_cell(cell: Any) -> bool:
    """A missing value, or several rows that a stray quote made into one."""
    return isinstance(cell, str) and (cell in ("NA", "#N/A") or ("\t" in cell and "\n" in cell))
