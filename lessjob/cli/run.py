"""`run`, `evaluate` and `stage`: the commands that do work."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lessjob.cli import options
from lessjob.runners import scheduling
from lessjob.stages import STAGE_NAMES
from lessjob.store import hub, open_store

if TYPE_CHECKING:
    from lessjob.run.run import Run
    from lessjob.runners.kubernetes.controller import Work


@click.command()
@options.job_file
@click.option(
    "--until", type=click.Choice(STAGE_NAMES), default=STAGE_NAMES[-1], help="Stop after this stage."
)
@options.where
@options.request
@options.overrides
def run(
    job_file: Path, until: str, on: str, detach: bool, request: int | None, overrides: tuple[str, ...]
) -> None:
    """Start a run, resume it, or score a new target. It does whatever is missing."""
    from lessjob.cli.summary import print_comparison, print_summary
    from lessjob.run.opening import open_file

    opened = open_file(job_file, overrides, request)
    done = execute(opened, until, on=on, detach=detach)
    if "score" in done:
        print_summary(opened)
    if "evaluate" in done:
        print_comparison(opened)


@click.command()
@options.job_or_store
@click.option(
    "--top", metavar="K|P%,...", help="How many rows to select. Several sizes give a curve: 2%,5%,10%."
)
@click.option(
    "--arm",
    "arms",
    multiple=True,
    metavar="ARM",
    help="What to train on: [METHOD:]RULE, file:PATH, without:ARM, all or none. May be repeated.",
)
@click.option("--target", metavar="SET", help="The target set, if the job has several.")
@click.option("--metrics", metavar="loss,margin,exact", help="What to measure on the held-out rows.")
@click.option("--model", metavar="NAME", help="The model to train, if not the job's.")
@click.option("--seeds", type=int, help="How many times to train each arm; 3 by default.")
@click.option("--epochs", type=int, help="By default as in the warmup.")
@click.option("--batch-size", "batchSize", type=int, help="By default as in the warmup.")
@click.option("--lr", type=float, help="By default as in the warmup.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.where
@options.request
@options.overrides
def evaluate(
    job_or_store: str,
    as_json: bool,
    on: str,
    detach: bool,
    request: int | None,
    overrides: tuple[str, ...],
    **section: Any,
) -> None:
    """Train on a selection, or on the pool without it, and compare that with random rows.

    The options override the job's `evaluate` section. Whatever is missing of the ranking is done first.
    JOB may be a store's location: the options alone then define the evaluation, which runs locally.
    """
    from lessjob.cli.summary import print_comparison
    from lessjob.run.opening import is_store, load_job, open_job

    # Unlike those of `--set`, these paths start at the current folder.
    section["arms"] = [
        re.sub(r"^((?:without:)?file:)(.+)", _from_here, arm) for arm in section["arms"]
    ] or None
    if section["model"] and Path(section["model"]).is_dir():
        section["model"] = Path(section["model"]).absolute()
    # As JSON text, which `--set` reads whatever is in it.
    given = [
        f"evaluate.{key}={json.dumps(value if key == 'arms' else str(value), ensure_ascii=False)}"
        for key, value in section.items()
        if value is not None
    ]
    if is_store(job_or_store):
        if on != "local":
            raise click.UsageError("--on kubernetes needs a job file: a store has no `kubernetes` section.")
        opened = _open_stored_job(job_or_store, ["evaluate=null", *overrides, *given], section["target"])
    else:
        opened = open_job(load_job(Path(job_or_store), [*overrides, *given]), Path(job_or_store), request)
    if not opened.job.evaluate:
        raise click.UsageError("Say how many rows to train on, with --top or the job's evaluate.top.")
    if execute(opened, "evaluate", on=on, detach=detach):
        print_comparison(opened, as_json=as_json)


def _open_stored_job(location: str, overrides: Sequence[str], target: str | None) -> Run:
    """Open a store's last finished job with `overrides`, as a run that will commit a request of its own."""
    from lessjob.run.opening import open_run
    from lessjob.run.requests import read_request

    run = open_run(location, overrides, target)
    if run.request is not None:
        run.folder = read_request(run.heads, run.request).folder or run.folder
    run.request = None
    return run


def _from_here(arm: re.Match[str]) -> str:
    return arm[0] if "://" in arm[2] else f"{arm[1]}{Path(arm[2]).expanduser().absolute()}"


def execute(run: Run, until: str, *, on: str, detach: bool) -> list[str]:
    """Do what is missing of the job's stages. Returns those that are now done: none, if detached."""
    from lessjob.results.publishing import Publication
    from lessjob.run.requests import claim, require_in_charge
    from lessjob.runners.notes import LOCAL_RUN, noting
    from lessjob.stages.table import stages_of, waves

    stages = stages_of(run.job, until)
    checks = [stage.check for stage in stages if stage.check]
    if any(stage.check for stage in stages[1:]) and not run.prepared and not detach:
        execute(run, "prepare", on=on, detach=False)  # so that the checks show a mistake early
    for check in checks if run.prepared else ():
        check(run)
    if on == "local":
        from lessjob.runners.local import run_locally

        claim(run)
        with noting(run.store, LOCAL_RUN):
            run_locally(run, stages)
    else:
        from lessjob.runners.kubernetes.ranking import Ranking

        names = [[stage.name for stage in wave] for wave in waves(run.job, stages)]
        on_kubernetes(Ranking(run), names, {"command": "run", "until": until}, detach=detach)
    if detach:
        return []
    require_in_charge(run)
    with hub.sparingly():
        run.inputs.require_unchanged()
    if any(stage.name == "score" for stage in stages):
        for name in run.job.targets:
            Publication(run, name).refresh()
    return [stage.name for stage in stages]


def on_kubernetes(
    work: Work, waves: Sequence[Sequence[str]], command: Mapping[str, str], *, detach: bool
) -> None:
    """`command` is how a controller in the cluster would be told to do the same."""
    from lessjob.runners.kubernetes import controller
    from lessjob.runners.notes import CONTROLLER, noting

    if detach:
        release = controller.detach(work, [stage for wave in waves for stage in wave], command)
        click.echo(f"{release.name} runs in the cluster. Follow it with `lessjob status` or `lessjob logs`.")
        return
    try:
        controller.require_bucket(work.store)
        namespace = work.kubernetes.namespace or os.environ.get("LESSJOB_NAMESPACE")
        with noting(open_store(work.store), CONTROLLER, namespace=namespace):
            controller.run(work, waves)
    except KeyboardInterrupt:
        click.echo("\nThe Jobs go on. Run this again to continue, or end them with `lessjob stop`.", err=True)
        raise


@click.command()
@click.argument("name", metavar="STAGE", type=click.Choice([*STAGE_NAMES, "curate"]))
@options.job_file
@click.option(
    "--index",
    type=int,
    default=scheduling.task_index,
    help="Which unit. By default this task's index in a Kubernetes Job or a Slurm array, or else 0.",
)
@click.option("--among", metavar="I,J,...", help="Count --index among these units, and not among all.")
@click.option("--of", "workers", type=click.IntRange(1), metavar="N", help="Share all units among N indexes.")
@options.code
@options.request
@options.overrides
def stage(
    name: str,
    job_file: Path,
    index: int,
    among: str | None,
    workers: int | None,
    request: int | None,
    overrides: tuple[str, ...],
) -> None:
    """Do one unit of one stage, as a pod or a task of a Slurm array does."""
    from lessjob.job.file import load
    from lessjob.runners.notes import noting

    if workers and not 0 <= index < workers:
        raise click.UsageError(
            f"--of {workers} is for indexes 0 to {workers - 1}, and this is index {index}."
        )
    if among:
        listed = among.split(",")
        if not 0 <= index < len(listed):
            raise click.UsageError(f"--among lists {len(listed)} units, so there is no index {index}.")
        index = click.INT(listed[index])
    if name == "curate":
        from lessjob.job.curation import Curation
        from lessjob.stages.curate import run_shard

        curation = load(Curation, job_file, overrides)
        with noting(open_store(curation.store), f"{name} {index}"):
            for shard in range(index, curation.shards, workers) if workers else [index]:
                run_shard(curation, shard)
    else:
        from lessjob.run.opening import open_file
        from lessjob.runners.local import run_by_index

        with hub.settled(name != "prepare"):
            opened = open_file(job_file, overrides, request)
        with noting(opened.store, f"{name} {index}"):
            run_by_index(opened, name, index, workers)
