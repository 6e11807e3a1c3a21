"""The `lessjob` command."""

import errno
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import click

from lessjob import __version__, log
from lessjob.errors import EXIT_RETRYABLE, LessjobError
from lessjob.redaction import print_redacted_traceback, redact_secrets
from lessjob.report.wording import printable
from lessjob.store import hub, outages, saving

CONTROLLER_VARIABLE = "LESSJOB_CONTROLLER"  # the pipeline chart sets it to its release's name
NOTICE_SECONDS = 20  # to commit after SIGTERM. Kubernetes and Slurm kill after 30.

# In the order of `--help`, each with its module.
COMMANDS = {
    "init": "starting",
    "plan": "plan",
    "run": "run",
    "status": "status",
    "logs": "cluster",
    "stop": "cluster",
    "explain": "results",
    "select": "results",
    "evaluate": "run",
    "pull": "results",
    "push": "cluster",
    "charts": "starting",
    "verify": "results",
    "prune": "pruning",
    "curate": "curate",
    "stage": "run",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"lessjob.cli.{COMMANDS[cmd_name]}"), cmd_name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _last_words():
                return super().invoke(ctx)
        except LessjobError as error:
            click.echo(f"error: {printable(str(error), lines=True)}", err=True)  # it may quote a row
            ctx.exit(error.exit_code)
        except click.UsageError as error:  # it quotes the arguments
            if (message := redact_secrets(error.format_message())) != error.format_message():
                raise click.UsageError(message, error.ctx) from None
            raise


@contextmanager
def _last_words() -> Iterator[None]:
    """A detached controller leaves whatever ends it with its release, for `status`."""
    if not (release := os.environ.get(CONTROLLER_VARIABLE)):
        yield
        return
    from lessjob.runners.kubernetes.survey import leave_last_words

    failure = None
    try:
        yield
    except Exception as error:
        failure = error
        raise
    finally:
        with suppress(LessjobError), outages.briefly(10):
            leave_last_words(release, failure)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="lessjob")
def lessjob() -> None:
    """Find the chat rows that teach a behaviour."""
    log.configure()
    hub.normalize_timeout_variables()


def main() -> None:
    # By default torch's threads spin for so long that one busy core makes a pass many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    sys.excepthook = print_redacted_traceback

    def end(number: int, _frame: object = None) -> NoReturn:
        outages.give_up()
        # A container's first process would ignore SIGTERM, and a pod that exits 0 counts as finished.
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def commit_and_end(number: int, _frame: object) -> None:
        signal.signal(signal.SIGTERM, end)
        if not saving.give_notice():
            end(number)
        signal.signal(signal.SIGALRM, lambda *_: end(number))
        signal.alarm(NOTICE_SECONDS)

    signal.signal(signal.SIGTERM, commit_and_end)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is for a script's background job
        signal.signal(signal.SIGINT, end)
    if isinstance(sys.stdout, io.TextIOWrapper):  # rows' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        lessjob()
    except saving.NoticeServed:
        end(signal.SIGTERM)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        click.echo(f"error: {error.filename or 'the output'}: {error.strerror}. Free some space.", err=True)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        sys.exit(EXIT_RETRYABLE)
