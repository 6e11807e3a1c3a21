"""The errors that users see. Each message says what is wrong, where, and what to do."""

import difflib
from collections.abc import Collection
from itertools import islice

from lessjob.redaction import redact_secrets

EXIT_RETRYABLE = 1
EXIT_FATAL = 3  # 2 is a usage error. The charts fail a Job at once on this code.


class LessjobError(Exception):
    """A fault that running the same command again may cure."""

    exit_code = EXIT_RETRYABLE

    def __init__(self, message: str) -> None:
        """Redact `message`, which may quote a URL, a server's response or the user's input."""
        super().__init__(redact_secrets(message))


class OutageError(LessjobError):
    """A service stayed away for longer than it was waited for."""


class FatalError(LessjobError):
    """A fault that no retry can cure."""

    exit_code = EXIT_FATAL


class JobError(FatalError):
    """The job file, or an option, is wrong."""


class DataError(FatalError):
    """An input file is missing or holds rows that can't be used."""


class ModelError(FatalError):
    """The model can't be found, loaded or differentiated."""


class StoreError(FatalError):
    """The store is missing, refuses us, or lacks something that lessjob relies on."""


class ChangedError(FatalError):
    """The job differs from the one that made the work in the store."""


class TakenOverError(FatalError):
    """A later job, which wants other results, now works on the store."""


class NotReadyError(FatalError):
    """An earlier stage has not finished."""


class CorruptError(FatalError):
    """A stored object is not what its manifest says."""


def one_line(error: BaseException) -> str:
    """A library's error, fit to be quoted inside one of ours."""
    message = redact_secrets(str(error))  # before truncation, which could split a secret
    return " ".join(message.split())[:400] or type(error).__name__


def other_code(what: str) -> str:
    """For an image whose lessjob is not that of the command that started it."""
    return (
        f"{what} holds other code than the lessjob that started it. Push images of that code under a new "
        "kubernetes.tag: a node keeps an image that it has pulled, unless kubernetes.pullPolicy is Always. "
        "After upgrading both, run `lessjob push` again if you install the charts yourself."
    )


def unknown(what: str, name: str, known: Collection[str]) -> JobError:
    """For a name that the user gave, and that is not among the `known` ones."""
    listed = list(islice(known, 10_000))  # the search for a close one is slow
    close = difflib.get_close_matches(name[:200], listed, n=1)
    hint = (
        f"Did you mean {close[0]}?"
        if close
        else f"Choose from {', '.join(listed[:20])}{', …' if listed[20:] else '.'}"
    )
    return JobError(f"There is no {what} named {name[:200]!r}. {hint}")
