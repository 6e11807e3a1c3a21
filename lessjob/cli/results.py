"""`select`, `explain`, `pull` and `verify`: the commands that read what a run has stored."""

import json
from pathlib import Path
from typing import Any

import click

from lessjob.cli import options
from lessjob.errors import CorruptError, StoreError
from lessjob.scoring import METHODS


def _quotas(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    quotas = {}
    for text in given:
        trait, _, limit = (part.strip() for part in text.rpartition("="))
        if not trait:
            raise click.BadParameter(f"write {text!r} as TRAIT=LIMIT, such as math=25% or math=10..50.")
        if trait in quotas:
            raise click.BadParameter(f"{trait} is given twice. For both bounds, write {trait}=LEAST..MOST.")
        quotas[trait] = limit
    return quotas


@click.command()
@options.job_or_store
@click.option(
    "--top",
    required=True,
    metavar="K|P%",
    help="How many rows, or what share of the pool. Their copies and groups are added.",
)
@click.option(
    "--out",
    required=True,
    type=click.Path(),
    help="The file to write: .jsonl, .json, .csv, .tsv or .parquet.",
)
@click.option("--rule", default="balanced", help="balanced (the default), max, mean, min or a subtask.")
@click.option("--method", metavar="|".join(METHODS), help="Whose scores to use; by default the job's.")
@click.option("--target", metavar="SET", help="The target set, if the job has several.")
@click.option("--exclude", is_flag=True, help="Write the pool without these rows, in its own order.")
@click.option(
    "--as",
    "form",
    type=click.Choice(["given", "messages"]),
    default="given",
    help="The rows as they were given, or all in OpenAI's chat form.",
)
@click.option("--bottom", is_flag=True, help="Take the rows that the rule ranks last.")
@click.option("--random", is_flag=True, help="Take as many random rows instead, as a control.")
@click.option("--seed", type=click.IntRange(min=0), help="Which draw of --random; 0 by default.")
@click.option(
    "--quota",
    "quotas",
    multiple=True,
    callback=_quotas,
    metavar="TRAIT=LIMIT",
    help="The most rows of a trait (50, 25%) or a range (10..50, 10%..). * is every other. May be repeated.",
)
@click.option("--skip-warmup", is_flag=True, help="Leave out the rows that the warmup trained on.")
@click.option("--keep-duplicates", is_flag=True, help="Allow rows that repeat a target or a held-out row.")
@options.overrides
def select(job_or_store: str, out: str, **choice: Any) -> None:
    """Write the best rows, or the pool without them, as a training file. JOB may be a store's location."""
    from lessjob import api

    selection = api.select(job_or_store, **choice)
    provenance = selection.write(out)
    click.echo(f"{selection.describe()}\n  Rows: {out}\n  Ids, scores and provenance: {provenance}")


@click.command()
@options.job_or_store
@click.argument("less_id", metavar="ID")
@click.option("--target", metavar="SET", help="The target set, if the job has several.")
@click.option("--subtask", help="By default the one that ranks the row highest.")
@click.option("--method", multiple=True, help="By default all of the job's. May be repeated.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.overrides
def explain(job_or_store: str, as_json: bool, overrides: tuple[str, ...], **question: Any) -> None:
    """Show one row's score, by token and by target example. JOB may be a store's location."""
    from lessjob import api

    found = api.LoadedRun(job_or_store, overrides, question["target"]).explain(**question)
    click.echo(json.dumps(found.to_dict(), indent=2) if as_json else found.coloured())


@click.command()
@options.job_or_store
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder to fill."
)
@click.option(
    "--checkpoints", is_flag=True, help="Also copy the warmup's checkpoints and `evaluate`'s adapters."
)
@click.option(
    "--features", is_flag=True, help="Also write the gradient features, and the sets as lessjob read them."
)
@options.overrides
def pull(job_or_store: str, out: Path, checkpoints: bool, features: bool, overrides: tuple[str, ...]) -> None:
    """Copy the results so far, or a curated release, checking each file. JOB may be a store's location."""
    from lessjob.curation.release.reading import is_curation
    from lessjob.job.curation import Curation
    from lessjob.results.features import pull_features
    from lessjob.results.pulling import pull as pull_into
    from lessjob.run.opening import is_store, load_either, open_job, open_run
    from lessjob.run.outputs import protect_inputs
    from lessjob.store import open_store
    from lessjob.store.outputs import OutputDirectory

    job_file = None if is_store(job_or_store) else Path(job_or_store)
    job = job_file and load_either(job_file, overrides)
    if isinstance(job, Curation) or (not job and is_curation(open_store(job_or_store))):
        from lessjob.curation.release.pulling import pull_curation, pull_store

        if checkpoints or features or (overrides and not job):
            raise click.UsageError(
                "A release has no --checkpoints or --features, and its store takes no --set."
            )
        destination = OutputDirectory(out, protect_inputs([job] if job else [], job_file))
        if isinstance(job, Curation):
            pull_curation(job, destination)
        else:
            pull_store(open_store(job_or_store), destination)
        click.echo(out)
        return
    run = open_job(job, Path(job_or_store), read_only=True) if job else open_run(job_or_store, overrides)
    destination = OutputDirectory(out, protect_inputs([run.job], job_file))
    for prefix in pull_into(run, destination, checkpoints=checkpoints):
        click.echo(out / prefix)
    for prefix in pull_features(run, destination) if features else ():
        click.echo(out / prefix)


@click.command()
@options.job_or_store
@options.overrides
def verify(job_or_store: str, overrides: tuple[str, ...]) -> None:
    """Check every stored checksum and lineage. JOB may be a store's or a release's location."""
    from rich.filesize import decimal

    from lessjob.checks.verify import verify_store
    from lessjob.curation.release import open_release
    from lessjob.run.opening import store_and_namespace
    from lessjob.store import open_store

    store = open_store(store_and_namespace(job_or_store, overrides)[0])
    if release := open_release(store.location):
        from lessjob.curation.release.assembly import verify_release

        verify_release(release)
        click.echo(f"{store.location} is intact: every file and every certificate of the release.")
        return
    found = verify_store(store)
    if found.faults:
        click.echo("\n".join(found.faults))
        raise CorruptError(f"{store.location} failed {len(found.faults)} of its checks.")
    if not found.commits:
        raise StoreError(
            f"{store.location} holds no run and no finished release, so there is nothing to check."
        )
    checked = f"{found.commits:,} commits, {found.files:,} files, {decimal(found.size)}"
    click.echo(f"{store.location} is intact: {checked}.")
