"""`init` and `charts`: what ships with lessjob."""

import shlex
from collections.abc import Mapping
from pathlib import Path

import click

from lessjob.bundled import bundled
from lessjob.cli import options
from lessjob.errors import JobError


@click.command()
@click.argument("path", default=".", type=click.Path(path_type=Path))
@click.option("--examples", is_flag=True, help="Write the example jobs instead, to PATH/jobs.")
@options.overrides
def init(path: Path, examples: bool, overrides: tuple[str, ...]) -> None:
    """Write a commented job file to start from.

    PATH is a .yaml file, or a folder to put job.yaml in. Nothing is ever overwritten.
    """
    from lessjob.job.starter import starter

    is_file = path.suffix in (".yaml", ".yml")
    if path.suffix == ".json":
        raise click.UsageError("JSON has no comments. End the name in .yaml.")
    if examples and (overrides or is_file):
        raise click.UsageError("--examples takes a folder, and no --set.")
    if examples:
        root = bundled("jobs")
        shipped = sorted(file for file in root.rglob("*") if file.is_file())
        _create({path / "jobs" / file.relative_to(root): file.read_bytes() for file in shipped})
        advice = f"Try the demo: lessjob run {shlex.quote(str(path / 'jobs/demo.yaml'))}"
    else:
        job_file = path if is_file else path / "job.yaml"
        _create({job_file: starter(overrides).encode()})
        advice = f"Name your model and data in it, then check it: lessjob plan {shlex.quote(str(job_file))}"
    click.echo(advice, err=True)


def _create(files: Mapping[Path, bytes]) -> None:
    """A file that is there already, with the same bytes, is left alone."""
    try:
        missing = {
            path: content
            for path, content in files.items()
            if not path.is_file() or path.read_bytes() != content
        }
        if taken := next(filter(Path.exists, missing), None):
            raise JobError(f"{taken} exists already, and differs. Move it away, or give another path.")
        for path, content in missing.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
            click.echo(path)
    except OSError as error:
        raise JobError(f"{error.filename}: {error.strerror}. Give another path.") from error


@click.command()
def charts() -> None:
    """Print the folder of this installation's Helm charts."""
    click.echo(bundled("charts"))
