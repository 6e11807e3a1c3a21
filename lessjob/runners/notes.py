"""What a process is waiting for, or died of, kept in the store for `status`.

    .notes/<who>.json

Nothing else reads them, so one that can't be written costs only an explanation.
"""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field

from lessjob.errors import LessjobError, TakenOverError
from lessjob.log import REMINDER_SECONDS, Waiting, clock, current_waits
from lessjob.redaction import redact_secrets
from lessjob.store import Store, outages
from lessjob.store.base import PROBE_KEY

FOLDER = ".notes"
CONTROLLER, LOCAL_RUN = "the controller", "the local run"
SILENT_SECONDS = 5 * REMINDER_SECONDS  # after this, a note's writer is taken for dead

_LOOK_SECONDS, _LAST_WORDS_SECONDS = 1, 10
_LONGEST_ERROR = 4000


@dataclass(frozen=True)
class Note:
    who: str  # a controller, or a stage and an index
    time: float
    waits: list[Waiting] = field(default_factory=list)
    error: str | None = None
    namespace: str | None = None  # where a controller's Jobs are

    @classmethod
    def of_failure(cls, who: str, error: Exception, namespace: str | None = None) -> "Note":
        said = str(error) if isinstance(error, LessjobError) else f"{type(error).__name__}: {error}"
        return cls(who, time.time(), error=redact_secrets(said)[:_LONGEST_ERROR], namespace=namespace)

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str | bytes) -> "Note":
        values = json.loads(text)
        return cls(**values | {"waits": [Waiting(*wait) for wait in values["waits"]]})

    @property
    def is_stale(self) -> bool:
        return not self.error and time.time() - self.time > SILENT_SECONDS

    def lines(self) -> list[str]:
        if self.error:
            return [f"{self.who} failed at {clock(self.time)}: {self.error}"]
        if self.is_stale:
            return [
                f"{self.who} has been silent since {clock(self.time)}: it was ended, or can't reach the store"
            ]
        return [f"{self.who}: {wait}" for wait in self.waits]


def read_notes(store: Store) -> list[Note]:
    found = []
    for key in sorted(store.keys(FOLDER)):
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            found.append(Note.decode(store.get(key)))
    return found


@contextmanager
def noting(store: Store, who: str, *, namespace: str | None = None) -> Iterator[None]:
    """Keep this process's note up to date.

    A controller writes one each minute, so that its silence tells of a death that left no time for words.
    A local run's failure is not noted: it is on the screen.
    """
    key, ended = f"{FOLDER}/{who.removeprefix('the ').replace(' ', '-')}.json", threading.Event()
    written: Note | None = None

    def write(note: Note) -> None:
        nonlocal written
        with suppress(LessjobError, OSError):
            store.stat(PROBE_KEY)  # a mistyped location gets no note
            written = note
            store.put(key, note.encode().encode())

    def clear() -> None:
        nonlocal written
        with suppress(LessjobError, OSError):
            store.delete(key)
            written = None

    def keep() -> None:
        while not ended.wait(_LOOK_SECONDS):
            note = Note(who, time.time(), current_waits(), namespace=namespace)
            if not note.waits and who != CONTROLLER:
                if written:
                    clear()
            elif not written or note.waits != written.waits or note.time - written.time > REMINDER_SECONDS:
                write(note)

    # A new run of the whole job makes every earlier note moot.
    for earlier in [k for k in store.keys(FOLDER) if k == key or who in (CONTROLLER, LOCAL_RUN)]:
        store.delete(earlier)
    keeper, last = threading.Thread(target=keep, daemon=True), None
    keeper.start()
    try:
        yield
    except Exception as error:
        if who != LOCAL_RUN and not isinstance(error, TakenOverError):
            last = Note.of_failure(who, error, namespace)
        raise
    finally:
        ended.set()
        with outages.briefly(_LAST_WORDS_SECONDS):
            keeper.join()
            if last:
                write(last)
            elif written:
                clear()
