"""`lessjob curate`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lessjob.cli import options
from lessjob.cli.run import on_kubernetes
from lessjob.curation.llm.bill import KINDS, Bill, Prices, dollars
from lessjob.report.wording import printable

if TYPE_CHECKING:
    from lessjob.curation.forecast import Forecast
    from lessjob.curation.progress import Outlook, Tally, Watcher
    from lessjob.curation.release import Release
    from lessjob.job.curation import Curation


@click.command()
@click.argument("path", metavar="FILE", type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Check the file, and show the models, quotas and cost.")
@click.option("--offline", is_flag=True, help="Rebuild the release from its cache; fail if a byte differs.")
@click.option("--benchmark", is_flag=True, help="Compare the file's benchmark.models on a small target.")
@options.where
@options.overrides
def curate(
    path: Path,
    dry_run: bool,
    offline: bool,
    benchmark: bool,
    on: str,
    detach: bool,
    overrides: tuple[str, ...],
) -> None:
    """Build a release of contrastive pairs, or resume one."""
    if dry_run and (offline or benchmark):
        raise click.UsageError("--dry-run can't be combined with --offline or --benchmark.")
    if on == "kubernetes" and (offline or benchmark):
        raise click.UsageError("--offline and --benchmark run only on this machine.")
    from lessjob.curation.comparing import compare_models, replay_comparison
    from lessjob.curation.phases import replay
    from lessjob.job import file
    from lessjob.job.curation import Curation
    from lessjob.run.outputs import check_store_location
    from lessjob.stages import curate as stage

    curation = file.load(Curation, path, overrides)
    check_store_location(curation)
    prices = curation.prices
    if dry_run:
        show_estimate(curation)
    elif offline:
        if benchmark:
            show_comparison(replay_comparison(curation))
        else:
            show_release(replay(curation), prices)
        click.echo("Rebuilt from the cache with no calls: every byte is the same.")
    elif benchmark:
        with live_progress(prices) as watch:
            trials = compare_models(curation, watch)
        show_comparison(trials)
    elif on == "kubernetes":
        from lessjob.curation.release.reading import require_release
        from lessjob.runners.kubernetes.curation import STAGE, Curating

        work = Curating(curation, live_progress(prices))
        on_kubernetes(work, [[STAGE]], {"command": "curate"}, detach=detach)
        if not detach:
            show_release(require_release(curation.store), prices)
    else:
        with live_progress(prices) as watch:
            release = stage.run(curation, watch)
        show_release(release, prices)


def show_estimate(curation: Curation) -> None:
    """Print the dry run: the models, the quotas, the bounds on calls, and the likely bill."""
    from lessjob.curation.forecast import forecast
    from lessjob.curation.workspace import Workspace, estimate

    found = estimate(space := Workspace(curation))
    roles = [
        (field.alias, role, any(role is used for used in curation.roles.values()))
        for (_, role), field in zip(curation.models, type(curation.models).model_fields.values(), strict=True)
    ]
    _table(
        ["role", "model", "effort", "endpoint", "in this release"],
        [
            [name, role.name, role.sent_effort, role.endpoint, "yes" if used else "no"]
            for name, role, used in roles
        ],
    )
    plans = "no plans yet" if found.planned is None else f"{found.planned:,} with a plan"
    click.echo(f"\n{found.sources:,} sources in the {curation.split} split; {plans}.\n")
    _table(["category", "pairs"], list(found.quotas.items()))
    click.echo()
    _show_bounds(curation, found.calls)
    click.echo()
    _show_forecast(curation, forecast(space, found))


def _show_bounds(curation: Curation, calls: Mapping[str, tuple[int, int]]) -> None:
    limits, cap = curation.limits, curation.default_cap or curation.limits.max_calls
    bounds = {**calls, "total": tuple(map(sum, zip(*calls.values(), strict=True)))}
    rows = [[phase, least, max(least, min(most, cap or most))] for phase, (least, most) in bounds.items()]
    _table(["calls", "least", "most"], rows)
    default = f", its default for {curation.rows:,} rows" if curation.default_cap else ""
    for key, amount in {
        "maxCalls": cap and f"{cap:,}{default}",
        "maxTokens": limits.max_tokens and f"{limits.max_tokens:,}",
        "maxCost": limits.max_cost and dollars(limits.max_cost),
    }.items():
        if amount:
            click.echo(f"limits.{key} stops the run at {amount}.")
    if cap and cap < bounds["total"][0]:
        click.echo("That is too few to finish. Raise it, or use fewer sources.")


def _show_forecast(curation: Curation, found: Forecast) -> None:
    from lessjob.curation.forecast import ASSUMED_OUTPUT, ASSUMED_TRIES

    prices, total = curation.prices, found.paid + found.to_go
    bills = {"paid": found.paid, "to pay": found.to_go, "in all": total}
    kinds = [kind for kind in KINDS if kind != "cache_write_tokens" or total.total(kind)]
    _table(
        ["expected", *(kind.replace("_", " ") for kind in kinds), "cost"],
        [
            [name, *(round(bill.total(kind)) for kind in kinds), dollars(bill.cost(prices))]
            for name, bill in bills.items()
        ],
    )
    if measured := found.measured:
        click.echo(
            f"This goes by the {measured.accepted:,} of {measured.attempts:,} candidates accepted so far."
        )
    else:
        click.echo(
            f"No pair is accepted yet, so this is a guess: {ASSUMED_TRIES} times the least calls, and "
            f"{ASSUMED_OUTPUT:,} tokens in each reply."
        )
    _show_cost(total, curation.rows // 2, prices, "That comes to about")


def _show_cost(bill: Bill, pairs: int, prices: Prices, lead: str) -> None:
    if (cost := bill.cost(prices)) is not None:
        click.echo(f"{lead} {dollars(cost)}, or {dollars(cost / pairs)} for each accepted pair.")
    elif unpriced := sorted(bill.by_model.keys() - prices.keys()):
        click.echo(f"To see money, add {' and '.join(unpriced)} to `prices`.")


def show_release(release: Release, prices: Prices) -> None:
    manifest, purpose = release.manifest, "training" if release.is_training else "evaluation"
    counts = manifest["counts"]
    click.echo(
        f"{counts['rows']:,} {purpose} rows from {counts['candidates']:,} candidates "
        f"({counts['calls']:,} calls, {counts['tokens']:,} tokens): {printable(release.location)}"
    )
    if counts["rejected"]:
        click.echo("Rejected: " + ", ".join(f"{n:,} at {stage}" for stage, n in counts["rejected"].items()))
    if "usage" in manifest:
        bill = Bill.sum(map(Bill, manifest["usage"].values()))
        tokens = (
            f"{bill.total(kind):,} {kind.removesuffix('_tokens').replace('_', ' ')}" for kind in KINDS[1:]
        )
        click.echo(f"Tokens: {', '.join(tokens)}")
        if prices:
            _show_cost(bill, counts["rows"] // 2, prices, "Its replies cost")


def show_comparison(trials: Sequence[Mapping[str, Any]]) -> None:
    """A line for each model, and then where its rows are."""
    optional = ("cost", "cache_write")
    keys = [k for k in trials[0] if k != "rows" and (not k.startswith(optional) or any(t[k] for t in trials))]
    _table(
        [key.replace("_per_pair", "/pair").replace("_tokens", "").replace("_", " ") for key in keys],
        [[dollars(trial[key]) if key.startswith("cost") else trial[key] for key in keys] for trial in trials],
    )
    click.echo()
    for trial in trials:
        click.echo(printable(f"The rows of {trial['model']}: {trial['rows']}"))


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, int | float):
            return f"{round(value, 1):,}"
        return "-" if value is None else str(value)

    lines = [header, *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo(printable("  ".join(map(str.ljust, line, widths))).rstrip())


@contextmanager
def live_progress(prices: Prices) -> Iterator[Watcher]:
    """On a terminal, a bar for each category and one for the whole. Elsewhere, log lines."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

    from lessjob.curation.progress import Outlook, log_tally

    if not sys.stderr.isatty():
        yield log_tally
        return
    name, note = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}"))
    bars: dict[str, TaskID] = {}
    tallies: dict[str, Tally] = {}
    with Progress(name, BarColumn(), MofNCompleteColumn(), note, console=Console(stderr=True)) as display:

        def show(label: str, done: int, total: int, text: str) -> None:
            if label not in bars:
                bars[label] = display.add_task(printable(label), note="")
            display.update(bars[label], total=total, completed=done, note=text)

        def watch(category: str, tally: Tally) -> None:
            tallies[category] = tally
            outlook = Outlook.of(every := list(tallies.values()))
            show("all", outlook.accepted, sum(one.quota for one in every), _spending(outlook, prices))
            lost = f", most lost at {tally.worst_stage}" if tally.worst_stage else ""
            show(category, tally.accepted, tally.quota, f"{tally.attempts} tried{lost}")

        yield watch


def _spending(outlook: Outlook, prices: Prices) -> str:
    cost, per_pair, to_go = outlook.costs(prices).values()
    if cost is None:
        rest = f", about {outlook.to_go.calls:,.0f} to go" if outlook.to_go else ""
        return f"{outlook.spent.calls:,} calls{rest}"
    return dollars(cost) + (
        f", {dollars(per_pair)} a pair, about {dollars(to_go)} to go" if outlook.to_go else ""
    )
