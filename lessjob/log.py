"""Logs and progress. Both go to stderr; stdout is for results."""

import logging
import os
import sys
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

import structlog
from structlog.typing import EventDict

from lessjob.redaction import redact_secrets

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()

PROGRESS = "progress"
_PROGRESS_EVERY_SECONDS = 10
REMINDER_SECONDS = 60  # a wait is logged again this often, so that the end of any log shows it
_WAIT, _CLOCK = "wait", "%Y-%m-%d %H:%M:%S UTC"


class Waiting(NamedTuple):
    message: str
    since: float

    def __str__(self) -> str:
        return f"since {clock(self.since)}, {self.message}"


_waits: dict[str, Waiting] = {}


def progress(done: int, total: int) -> None:
    """Say how far the current unit of work is. The local runner draws this as a bar."""
    log.info(PROGRESS, done=done, total=total)


def clock(seconds: float) -> str:
    return time.strftime(_CLOCK, time.gmtime(seconds))


def waiting(subject: str, message: str, since: float) -> None:
    """Say what is being waited for. That stands until `resumed` is called for the same `subject`."""
    log.warning(message, since=clock(since), **{_WAIT: subject})


def resumed(subject: str, message: str) -> None:
    log.info(message, **{_WAIT: subject})


def current_waits() -> list[Waiting]:
    """Those of this process and of its workers."""
    return list(_waits.copy().values())


def waits_in(events: Iterable[EventDict]) -> list[Waiting]:
    """The same for another process, from the end of its log."""
    found: dict[str, Waiting] = {}
    for event in events:
        _note_wait(found, event)
    return list(found.values())


def _note_wait(waits: dict[str, Waiting], event: EventDict) -> None:
    if _WAIT in event and "since" in event:
        waits[event[_WAIT]] = Waiting(
            event["event"], datetime.strptime(event["since"], _CLOCK).replace(tzinfo=UTC).timestamp()
        )
    elif _WAIT in event:
        waits.pop(event[_WAIT], None)


def _noting_waits(_logger: object, _level: str, event: EventDict) -> EventDict:
    _note_wait(_waits, event)
    return event


def _redact_event(_logger: object, _level: str, event: EventDict) -> EventDict:
    return {key: redact_secrets(value) if isinstance(value, str) else value for key, value in event.items()}


def _plain(_logger: object, _level: str, event: EventDict) -> EventDict:
    event.pop(_WAIT, None)  # only programs need it
    return event


class _Thinned:
    """Lets through a progress event every few seconds, and the last one."""

    def __init__(self) -> None:
        self._next = 0.0

    def __call__(self, _logger: object, _level: str, event: EventDict) -> EventDict:
        if event["event"] == PROGRESS and event["done"] < event["total"]:
            if time.monotonic() < self._next:
                raise structlog.DropEvent
            self._next = time.monotonic() + _PROGRESS_EVERY_SECONDS
        return event


def configure() -> None:
    """Write JSON lines inside a pod, and plain ones elsewhere."""
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    plain = structlog.dev.ConsoleRenderer(colors=False, sort_keys=False, pad_level=False)
    _waits.clear()
    structlog.configure(
        processors=[
            _Thinned(),
            _redact_event,
            _noting_waits,
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso" if in_pod else "%H:%M:%S", utc=in_pod),
            *([structlog.processors.JSONRenderer()] if in_pod else [_plain, plain]),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        # Looked up at each call, because a live progress display swaps sys.stderr.
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )
