"""A process that does units of work one after another, keeping its model loaded between them.

Orders go down its stdin and events come back on a pipe, as JSON lines. It exits when its stdin
closes, so it can't outlive the runner, however that ends.
"""

import functools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn, Self

import structlog
from structlog.typing import EventDict

from lessjob import errors
from lessjob.job.ranking import Job
from lessjob.redaction import print_redacted_traceback
from lessjob.run.opening import open_job
from lessjob.run.run import Run
from lessjob.stages.table import do_unit
from lessjob.store import outages

Event = dict[str, Any]


class Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs)],
            stdin=subprocess.PIPE,
            stdout=2,  # stdout is for results
            pass_fds=[theirs],
            env={**os.environ, **environment},
            text=True,
        )
        os.close(theirs)
        self._events = os.fdopen(ours)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._process.communicate()
        self._events.close()

    def kill(self) -> None:
        self._process.kill()

    def ask(self, run: Run, order: Mapping[str, Any], on_event: Callable[[Event], None]) -> Any:
        """Send an order, pass on its log events, and return its result or raise its error."""
        asking = {"job": json.dumps(run.job.to_values()), "request": run.request}
        with suppress(BrokenPipeError):  # if it has died, that is reported below
            print(json.dumps({**asking, **order}), file=self._process.stdin, flush=True)
        for line in self._events:
            message = json.loads(line)
            if "log" in message:
                on_event(message["log"])
            elif "error" in message:
                raise (errors.FatalError if message["fatal"] else errors.LessjobError)(message["error"])
            else:
                return message["result"]
        code = self._process.wait()
        if code > 0:  # an unhandled exception, which is likely to recur
            raise errors.LessjobError(
                f"A worker exited with code {code}, after the error above. Committed work is safe."
            )
        cause = (
            "was killed, perhaps for lack of memory"
            if code == -signal.SIGKILL
            else f"was terminated by signal {-code}"
        )
        raise errors.LessjobError(f"A worker {cause}. Committed work is safe; run again to continue.")


@functools.lru_cache(1)
def _open(job: str, request: int | None) -> Run:
    """Kept from one unit to the next, with all that it has read."""
    return open_job(Job.from_values(json.loads(job)), None, request)


@functools.lru_cache(1)
def _as_of(_stage: str | None, job: str, request: int | None) -> Run:
    """With all that was committed before a stage began. Each unit looks again at what is its own."""
    (run := _open(job, request)).refresh()
    return run


def _answer(order: Mapping[str, Any]) -> Any:
    """Do a unit or, if the order names none, say how the GPUs or the threads are to be shared out."""
    run = _as_of(order.get("stage"), order["job"], order["request"])
    if "stage" in order:
        return do_unit(run, order["stage"], order["index"], order.get("later_indexes", ()))
    from lessjob.checks.fitting import cpu_threads, gpu_groups

    return cpu_threads(run) if "threads" in order else gpu_groups(run)


def _serve(pipe: int) -> None:
    events = os.fdopen(pipe, "w")
    lock = threading.Lock()
    orders: queue.Queue[str] = queue.Queue()

    def send(**message: Any) -> None:
        with lock:
            print(json.dumps(message, default=str), file=events, flush=True)

    def forward(_logger: object, level: str, event: EventDict) -> NoReturn:
        send(log={**event, "level": level})
        raise structlog.DropEvent

    def listen() -> None:
        for line in sys.stdin:
            orders.put(line)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the runner's to handle
    sys.excepthook = print_redacted_traceback
    structlog.configure(processors=[forward])
    outages.expect(outages.BUCKET)  # the runner has read it
    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            send(result=_answer(json.loads(orders.get())))
        except errors.LessjobError as error:
            send(error=str(error), fatal=isinstance(error, errors.FatalError))


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
