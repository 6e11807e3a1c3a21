"""Findings, and how numbers and names are put in them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

# `good` is the only green status, and only an evaluation gives it. A diagnostic is at best `passed`.
Status = Literal["good", "passed", "mixed", "bad", "unknown"]


class Finding(NamedTuple):
    title: str
    status: Status
    answer: str  # a word or two
    evidence: str


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def signed(value: float | None, form: str = ".2f") -> str:
    return "–" if value is None else format(value, f"+z{form}").replace("-", "−")


def printable(text: str, *, lines: bool = False) -> str:
    """With nothing in it that a terminal would obey, but line breaks if it may have several `lines`."""
    return "".join(c if c.isprintable() or (lines and c == "\n") else " " for c in text)


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")
