"""Read JSON values one at a time, from text of any length, knowing the line that each is on.

`json.load` would hold a whole pool in memory, and neither it nor ijson says which line a value is on.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

_BLANK = re.compile(r"[\s\ufeff]+")  # joined files keep their byte-order marks


class TooLongError(ValueError):
    """A value does not end within the window."""


class JsonStream:
    """A window on the text's `pieces` that always holds the next `longest` characters."""

    def __init__(self, pieces: Iterable[str], longest: int, decoder: json.JSONDecoder | None = None) -> None:
        self.last_text = ""  # of the last value
        self.line = 1  # how far it has read; after a fault of syntax, where that is
        self._pieces, self._longest, self._decoder = iter(pieces), longest, decoder or json.JSONDecoder()
        self._window, self._at, self._more = "", 0, True

    def at_end(self) -> bool:
        """Skip white space, and say whether the text ends there."""
        while True:
            if self._more and len(self._window) - self._at <= self._longest:
                piece = next(self._pieces, "")
                self._window, self._at, self._more = self._window[self._at :] + piece, 0, bool(piece)
            elif blank := _BLANK.match(self._window, self._at):
                self._move(blank.end())
            else:
                return self._at == len(self._window)

    def take(self, character: str) -> bool:
        """Step over `character`, if it comes next."""
        found = not self.at_end() and self._window[self._at] == character
        self._at += found
        return found

    def value(self) -> tuple[int, Any]:
        """The next value's first line, and the value. It raises what `json.loads` does, or TooLongError."""
        self.at_end()
        line = self.line
        try:
            value, end = self._decoder.raw_decode(self._window, self._at)
        except json.JSONDecodeError as error:
            if self._more and (error.pos - self._at > self._longest or error.msg.startswith("Unterminated")):
                raise TooLongError from error
            self._move(error.pos)
            raise
        self.last_text = self._window[self._at : end]
        self._move(end)
        return line, value

    def _move(self, to: int) -> None:
        self.line += self._window.count("\n", self._at, to)
        self._at = to
