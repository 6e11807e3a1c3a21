"""The one policy for faults that pass: how long S3, the API server and the hub are waited for.

Each client decides which of its errors may pass. A missing permission, for one, never comes here.
"""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from lessjob import log
from lessjob.errors import JobError
from lessjob.redaction import redact_secrets

PATIENCE_VARIABLE, PATIENCE_SECONDS = "LESSJOB_PATIENCE_SECONDS", 3600
FIRST_CONTACT_SECONDS = 4  # for an address that has never answered, since it may be mistyped
BUCKET, HUB, API_SERVER = "the bucket", "the hub", "the API server"
CERTIFICATE_ERROR = "CERTIFICATE_VERIFY_FAILED"  # in a TLS error's message; it is never transient

# The charts set the first of these.
_SCHEDULED = ("LESSJOB_NAMESPACE", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "AWS_BATCH_JOB_ID")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 15.0
_QUIET_SECONDS = 3  # a shorter wait is no news

T = TypeVar("T")


class Fault(NamedTuple):
    """An error that may pass."""

    cause: str
    unreachable: bool = False  # no connection could be made
    seconds: float = float("inf")  # if it passes at all, it does so in this time
    waited: float = 0  # for a reply, before the request failed


@dataclass
class _Process:
    limit: float = float("inf")
    expected: frozenset[str] = frozenset()


_process, _ending = _Process(), threading.Event()


def patience() -> float:
    text = os.environ.get(PATIENCE_VARIABLE) or str(PATIENCE_SECONDS)
    if not text.replace(".", "", 1).isdecimal():
        raise JobError(f"{PATIENCE_VARIABLE} is {text[:40]!r}. Give a number of seconds, such as 7200.")
    return min(float(text), _process.limit)


@contextmanager
def briefly(seconds: float) -> Iterator[None]:
    """Inside, no thread of this process waits for longer."""
    before, _process.limit = _process.limit, seconds
    try:
        yield
    finally:
        _process.limit = before


def expect(kind: str) -> None:
    """Say that every service of this kind has answered the process that started this one."""
    _process.expected |= {kind}


def give_up() -> None:
    """End every thread's wait, as the process is ending and would otherwise wait for them."""
    _ending.set()


class Service:
    """One address of one kind of service, shared by all the threads that use it."""

    def __init__(self, kind: str, address: str | None = None) -> None:
        self.kind, self.name = kind, f"{kind} at {redact_secrets(address)}" if address else kind
        self.has_answered = False
        self._silent_since: float | None = None  # the first failure since any request's last success
        self._failed = self._announced = 0.0  # when either last happened

    def answered(self) -> None:
        self.has_answered, self._silent_since = True, None
        if self._announced:
            self._announced = 0.0
            log.resumed(self.name, f"{self.name} answers again")

    def wait(self, fault: Fault, began: float) -> bool:
        """Pause before another attempt at a request that first failed at `began`. False if time is up."""
        now = time.time()
        if self._silent_since is None or now - self._failed > 2 * log.REMINDER_SECONDS:
            self._silent_since = began
        # A request that starts late in an outage doesn't wait the whole time again.
        since, self._failed = min(began, self._silent_since or began), now
        left = min(since + self._patience(fault), began + fault.seconds) - now
        if left <= 0:
            return False
        if now - since > _QUIET_SECONDS and now - self._announced > log.REMINDER_SECONDS:
            self._announced = now
            log.waiting(self.name, f"waiting for {self.name}: {fault.cause}", since)
        pause = min(_SHORTEST_PAUSE + (now - began) / 3, _LONGEST_PAUSE)  # so it grows exponentially
        return not _ending.wait(min(pause * random.uniform(0.5, 1), left))

    def ask(self, attempt: Callable[[], T], fault_of: Callable[[Exception], Fault | None]) -> T:
        """Call `attempt` until it succeeds. Its last error is raised if that won't pass, or time is up."""
        began, limit = 0.0, None
        while True:
            try:
                result = attempt()
            except Exception as error:
                if not (fault := fault_of(error)):
                    raise
                if fault.seconds != limit:  # a refusal after an outage has its own time in which to pass
                    began, limit = time.time() - fault.waited, fault.seconds
                if not self.wait(fault, began):
                    raise
            else:
                self.answered()
                return result

    def _patience(self, fault: Fault) -> float:
        # Nobody is watching a scheduled job start, and it may start in the middle of an outage.
        is_known = self.has_answered or self.kind in _process.expected or os.environ.keys() & _SCHEDULED
        return patience() if is_known or not fault.unreachable else min(patience(), FIRST_CONTACT_SECONDS)
