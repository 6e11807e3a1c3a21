"""`prune`."""

import click

from lessjob.cli import options


@click.command()
@options.job_or_store
@click.option("--dry-run", is_flag=True, help="Say how much would be cleared, and change nothing.")
@options.overrides
def prune(job_or_store: str, dry_run: bool, overrides: tuple[str, ...]) -> None:
    """Clear the features of removed rows and dropped methods. JOB may be a store's location."""
    from rich.filesize import decimal

    from lessjob.run.opening import open_run
    from lessjob.scoring import pruning

    if freed := pruning.prune(open_run(job_or_store, overrides), dry=dry_run):
        cleared = f"{'Would clear' if dry_run else 'Cleared'} {decimal(freed)}"
        click.echo(f"{cleared} of features. No score or result is deleted.")
    else:
        click.echo("There is nothing to clear: every stored feature is still in use.")
