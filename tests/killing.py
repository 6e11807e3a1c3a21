"""Real processes to kill and to race. They fork from a server that has paid for the imports once."""

import itertools
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from unittest import mock

import structlog

from lessjob.scoring.pruning import prune
from lessjob.stages.table import do_unit
from lessjob.store.folder import FolderStore
from lessjob.store.s3 import S3Store
from tests import tiny

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


def start(target, *arguments):
    process = _CONTEXT.Process(target=_enter, args=(dict(os.environ), target, arguments))
    process.start()
    return process


def wait(process):
    process.join(300)
    process.kill()
    return process.exitcode


def barrier(parties):
    return _CONTEXT.Barrier(parties, timeout=120)


def _enter(environment, target, arguments):
    os.environ.clear()
    os.environ.update(environment)
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    target(*arguments)


def watch_writes(patch, before):
    """Have `before(operation, key)` called ahead of every change to any store. `patch` is a setattr."""

    def watched(operation, original):
        def call(store, key, *rest):
            before(operation, key)
            return original(store, key, *rest)

        return call

    for store in (FolderStore, S3Store):
        for operation in ("upload", "create", "delete"):
            patch(store, operation, watched(operation, getattr(store, operation)))


def run_until_killed(job_file, overrides, writes, prefix="", torn=False):
    """SIGKILL a run after this many writes under `prefix`; with `torn`, halfway through the next."""
    count = 0

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def tear(descriptor):
        if not os.path.isdir(descriptor):  # noqa: PTH112
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            die()

    def before(operation, key):
        nonlocal count
        if key.startswith(prefix) and (count := count + 1) > writes:
            if not torn or operation == "delete":
                die()
            os.fsync = tear

    watch_writes(setattr, before)
    tiny.run_job(job_file, *overrides)


def prune_until_killed(job_file, override, writes):
    countdown = iter(range(writes, -1, -1))
    watch_writes(setattr, lambda *_: next(countdown) or os.kill(os.getpid(), signal.SIGKILL))
    prune(tiny.open_run(job_file, override))


def race(job_file, stage, line, budget):
    """Do index 0, and meet the other worker just before the first commit."""
    from lessjob.method import memory

    memory.CPU_BUDGET = budget  # the two differ in their last bits, as GPUs would
    waiting = [line]

    def before(operation, key):
        if operation == "create" and key.startswith(f"commits/{stage}/") and waiting:
            waiting.pop().wait()

    watch_writes(setattr, before)
    do_unit(tiny.open_run(job_file), stage, 0)


def stage_until_told(job_file, stage, where, hangs=False):
    """`lessjob stage`, which gets SIGTERM as its second batch or step begins."""
    from lessjob.cli import main

    calls = itertools.count(1)

    def told(*arguments):
        if next(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600 * hangs)
        return original(*arguments)

    original, main.NOTICE_SECONDS = pkgutil.resolve_name(where), 1 if hangs else 200
    sys.argv = ["lessjob", "stage", stage, str(job_file), "--index=0"]
    with mock.patch(where, told):
        main.main()
