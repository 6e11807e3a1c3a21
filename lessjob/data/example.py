"""What the readers hand to `prepare`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lessjob.data.originals import Original

DEFAULT_SUBTASK = "all"


@dataclass(frozen=True)
class DataFile:
    label: str  # how messages name it
    path: Path
    subtask: str | None = None  # given when the job has one file per subtask


class FieldUse(NamedTuple):
    """The names of a row's fields that have a value."""

    used: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


class FullSequence(NamedTuple):
    """A side that has supervised tokens beyond `maxSeqLen`, up to its last supervised token."""

    tokens: NDArray[np.int32]
    mask: NDArray[np.bool_]


@dataclass(frozen=True)
class Rejected:
    """The side of a pair to move away from. Its fields are as in `Example`."""

    messages: list[dict[str, Any]]
    tokens: NDArray[np.int32]
    mask: NDArray[np.bool_]
    cut_tokens: int
    full: FullSequence | None = None
    exceeds_token_limit: bool = False


@dataclass(frozen=True)
class Example:
    """A row. If it is a pair, its conversation, tokens and mask are those of the chosen side."""

    id: str
    origin: str  # `label:line`
    given: bytes  # the row as it was given: one line of JSON, without the line break
    messages: list[dict[str, Any]]  # the conversation, in OpenAI's shape
    subtask: str
    trait: str | None
    group: str | None
    content: str  # a digest of the conversation, the same in every form that it could be given in
    tokens: NDArray[np.int32]
    mask: NDArray[np.bool_]  # true for tokens that are supervised; never the first, and at least one
    cut_tokens: int  # lost to maxSeqLen
    unrendered: int  # pieces that the template leaves out: reasoning, tools and their use, system messages
    full: FullSequence | None = None  # None if `tokens` has every supervised token
    exceeds_token_limit: bool = False  # longer than `encode.MAX_ROW_TOKENS`, so even `full` is truncated
    rejected: Rejected | None = None
    wanted: bool = True  # False for `label: false`: an answer to move away from
    fields: FieldUse = field(default_factory=FieldUse)
    columns: tuple[str, ...] = ()  # all that it was given with, even empty or ignored


@dataclass(frozen=True)
class BadRow:
    origin: str
    reason: str
    id: str | None = None
    subtask: str | None = None
    group: str | None = None
    truncated: bool = False  # sound, but no supervised token is within the limit: listed, never fatal
    given: bytes | None = field(default=None, compare=False, repr=False)  # if it is a JSON object at least
    original: Original | None = field(default=None, compare=False, repr=False)


class RowError(Exception):
    """Why a row can't be used. It ends as a BadRow's reason."""
