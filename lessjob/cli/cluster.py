"""`push`, `logs` and `stop`: the commands that are only for a cluster."""

import json
from pathlib import Path

import click

from lessjob.bundled import code_digest
from lessjob.cli import options
from lessjob.stages import STAGE_NAMES


@click.command()
@options.job_file
@click.option(
    "--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The job file to write."
)
@options.overrides
def push(job_file: Path, out: Path, overrides: tuple[str, ...]) -> None:
    """Upload local inputs, and write a job file for `helm install`."""
    from lessjob.job.file import yaml_text
    from lessjob.job.ranking import Job
    from lessjob.run.opening import load_either, open_job
    from lessjob.run.outputs import protect_inputs
    from lessjob.run.requests import note_paths
    from lessjob.runners.kubernetes import curation, pushing
    from lessjob.runners.kubernetes.controller import require_bucket
    from lessjob.store import FolderStore

    job = load_either(job_file, overrides)
    require_bucket(job.store)
    protect_inputs([job], job_file).check_output(out.absolute())
    own: dict[str, object] = {"code": code_digest()}
    if isinstance(job, Job):
        values = pushing.pushed(run := open_job(job, job_file))
        note_paths(run, run.job, Job.from_values(values))
        own |= pushing.needs_of(run)
    else:
        values = curation.pushed(job)
    values["lessjob"] = own
    as_json = out.suffix == ".json"
    text = json.dumps(values, ensure_ascii=False, indent=2) + "\n" if as_json else yaml_text(values)
    FolderStore(out.parent).put(out.name, text.encode())
    click.echo(out)


@click.command()
@options.job_or_store
@click.option("--stage", type=click.Choice([*STAGE_NAMES, "curate", "controller"]), help="Only this stage.")
@click.option("--index", type=click.IntRange(min=0), help="Only this index.")
@click.option("--tail", type=click.IntRange(min=1), default=50, show_default=True, help="Lines per pod.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the Jobs have ended.")
@options.namespace
@options.overrides
def logs(
    job_or_store: str,
    stage: str | None,
    index: int | None,
    tail: int,
    follow: bool,
    namespace: str | None,
    overrides: tuple[str, ...],
) -> None:
    """Show the pods' logs, and why any is waiting or failed. JOB may be a store's location."""
    from lessjob.runners.kubernetes.cluster import Cluster
    from lessjob.runners.kubernetes.logs import Logs

    store, namespace = _where(job_or_store, overrides, namespace)
    for line in Logs(Cluster(namespace), store, stage, index, tail).lines(follow=follow):
        click.echo(line)


@click.command()
@options.job_or_store
@options.namespace
@options.overrides
def stop(job_or_store: str, namespace: str | None, overrides: tuple[str, ...]) -> None:
    """End the run's Jobs on Kubernetes, and keep its store. JOB may be a store's location."""
    from lessjob.runners.kubernetes.releases import Releases

    store, namespace = _where(job_or_store, overrides, namespace)
    releases = Releases.open(store, namespace)
    if removed := releases.remove_all():
        click.echo(f"Removed {', '.join(removed)}. Committed work is safe in {store}.")
    else:
        click.echo(f"The namespace {releases.cluster.namespace} has no release for {store}.")


def _where(job_or_store: str, overrides: tuple[str, ...], namespace: str | None) -> tuple[str, str | None]:
    """The store and the namespace of a run's Jobs."""
    from lessjob.run.opening import store_and_namespace
    from lessjob.runners.kubernetes.controller import require_bucket

    store, in_the_job = store_and_namespace(job_or_store, overrides)
    require_bucket(store)
    return store, namespace or in_the_job
