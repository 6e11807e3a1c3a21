"""The interface of a store, and the local disk that its objects pass through."""

import errno
import hashlib
import io
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

from lessjob.errors import CorruptError, LessjobError, StoreError

PROBE_KEY = "lessjob-store"
PROBE = b"This is a lessjob store. `lessjob status` shows what it holds.\n"
_REREADS = 8

Item = TypeVar("Item")
T = TypeVar("T")


class Entry(NamedTuple):
    key: str
    size: int
    stamp: str  # changes whenever the content does


class Sink(Protocol):
    def write(self, data: bytes, /) -> object: ...


def streamed_sha256(download: Callable[[Sink], None], sink: Sink | None = None) -> str:
    """The digest of what `download` writes, which is passed on to `sink`."""
    digest = hashlib.sha256()

    class Both:
        def write(self, data: bytes) -> None:
            digest.update(data)
            if sink:
                sink.write(data)

    download(Both())
    return digest.hexdigest()


def ahead(ask: Callable[[Item], T], items: Iterable[Item], most: int) -> Iterator[T]:
    """The answers in order, with up to `most` of them asked for or held at once."""
    with ThreadPoolExecutor(most) as pool:
        asked: deque[Future[T]] = deque()
        for item in items:
            asked.append(pool.submit(ask, item))
            if len(asked) == most:
                yield asked.popleft().result()
        while asked:
            yield asked.popleft().result()


@contextmanager
def filling(folder: Path | str, variable: str) -> Iterator[None]:
    """Name `folder` if the disk fills up inside. A store that is full has an error of its own."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise LessjobError(
            f"{folder}: {error.strerror}. Free some space there, or set {variable} to a larger folder. "
            "Committed work is safe."
        ) from error


@contextmanager
def scratch() -> Iterator[Path]:
    """A private temporary folder."""
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError as error:  # it has tried to write to each of the usual ones
        raise LessjobError(f"{error.strerror}. Set TMPDIR to a folder with room in it.") from error
    with filling(parent, "TMPDIR"), tempfile.TemporaryDirectory(prefix="lessjob-") as folder:
        yield Path(folder)


class Store(ABC):
    """Objects under slash-separated keys. Writes are atomic; reading an absent key is FileNotFoundError."""

    location: str

    def url(self, key: str) -> str:
        return f"{self.location}/{key}"

    def get_sound(self, key: str, check: Callable[[bytes], T]) -> T:
        """What `check` makes of an object. Its CorruptError stands only once two reads agree."""
        data = self.get(key)
        for _ in range(_REREADS):
            try:
                return check(data)
            except CorruptError:
                if data == (data := self.get(key)):
                    raise
        raise self.garbled(key)

    def garbled(self, key: str) -> LessjobError:
        return LessjobError(
            f"{self.url(key)} differs from one read to the next, so it is being damaged on its way here. "
            "Delete nothing. Check the network and any proxy, and run again."
        )

    def put(self, key: str, data: bytes) -> None:
        self.upload(key, io.BytesIO(data))

    def keys(self, folder: str) -> Iterator[str]:
        """The keys of `list`, in any order."""
        return (entry.key for entry in self.list(folder))

    def probe(self) -> None:
        """Refuse a store that can't be written, or where `create` would overwrite."""
        # A sound store keeps the first of two different texts.
        if self.create(PROBE_KEY, PROBE) and self.create(PROBE_KEY, b"overwritten"):
            raise self.unsafe("ignores If-None-Match, as Google Cloud Storage's S3 interface does")

    def unsafe(self, flaw: str) -> StoreError:
        return StoreError(
            f"{self.location} {flaw}, so two workers could overwrite each other's commits. "
            "Use a folder, or a store with atomic conditional writes such as AWS S3 or MinIO."
        )

    @abstractmethod
    def get(self, key: str) -> bytes: ...

    @abstractmethod
    def download(self, key: str, sink: Sink) -> None: ...

    @abstractmethod
    def upload(self, key: str, source: BinaryIO) -> None:
        """Write an object of any size, replacing one that is there."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write a small object only if it is absent. True if the key now holds `data`."""

    @abstractmethod
    def stat(self, key: str) -> Entry: ...

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove an object, if it is there."""

    @abstractmethod
    def list(self, folder: str = "") -> list[Entry]:
        """Everything below `folder`, at any depth, in key order."""
