"""Commit work at intervals, uploading in the background while the work goes on.

Work that is given notice to end commits once more first. That only saves time: a kill is as safe.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from lessjob.store.chain import Chain

MAX_SAVING_SHARE = 0.05
_FIRST_SHARE = 1 / 6  # of the full interval
_SHARE_AT_RISK = 1 / 4  # of the time worked so far

_open: set["Saver"] = set()
_owing: set["Saver"] = set()  # those that have been given notice, and have not committed since


class NoticeServed(BaseException):
    """All the work that was under way when notice was given has been committed."""


def give_notice() -> bool:
    """Have each saver commit at its next chance, and the last raise NoticeServed. False if none is open."""
    _owing.update(_open)
    return bool(_open)


class Saver:
    """One commit is in flight at a time. Its failure is raised by the next call, or on leaving."""

    def __init__(self, chain: Chain, every_seconds: float, *, saver_count: int = 1) -> None:
        """`saver_count` savers of one process divide `MAX_SAVING_SHARE` of its time among them."""
        self._chain, self._every, self._max_share = chain, every_seconds, MAX_SAVING_SHARE / saver_count
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None
        self._opened = time.monotonic()
        self._next = self._opened + self._interval(self._opened)

    def __enter__(self) -> Self:
        _open.add(self)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        _open.discard(self)
        _owing.discard(self)
        self._uploader.shutdown()
        if not failure:
            self._wait()

    @property
    def due(self) -> bool:
        if self._upload and self._upload.done():
            self._wait()
        is_time = self._upload is None and time.monotonic() >= self._next
        return is_time or self._every == 0 or self in _owing

    def save(self, encode: Callable[[], Mapping[str, bytes]], **commit: Any) -> None:
        """Call `encode` now, and commit its files with the arguments of `Chain.commit`."""
        self._wait()
        began = time.monotonic()
        files = encode()
        self._next = began + max(self._interval(began), (time.monotonic() - began) / self._max_share)
        self._upload = self._uploader.submit(self._commit, files, commit)
        if self in _owing:
            self._wait()
            _owing.remove(self)
            if not _owing:
                raise NoticeServed

    def _interval(self, now: float) -> float:
        """Shorter at first, as a whole interval is too much for a short unit or a short-lived pod to lose."""
        return min(self._every, max(self._every * _FIRST_SHARE, (now - self._opened) * _SHARE_AT_RISK))

    def _commit(self, files: Mapping[str, bytes], commit: Mapping[str, Any]) -> None:
        for name, data in files.items():
            self._chain.add(name, data)
        self._chain.commit(**commit)

    def _wait(self) -> None:
        upload, self._upload = self._upload, None
        if upload:
            upload.result()
