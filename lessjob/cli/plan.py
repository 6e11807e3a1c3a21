"""`plan`."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lessjob.cli import gpus, options
from lessjob.report.wording import counted, some

if TYPE_CHECKING:
    from lessjob.checks.costs import Costs
    from lessjob.checks.plan import Plan
    from lessjob.method.batching import Row
    from lessjob.run.run import Run

_ASSUMED_TFLOPS = 280.0  # what the benchmark reached on an H200
_LISTED, _STRETCH = 10, 400
_DRAWN = 32  # rows of the pool, among which --measure finds some usual ones


@click.command()
@options.job_file
@click.option("--show", type=click.IntRange(0), default=2, show_default=True, help="Rows to print per set.")
@click.option(
    "--tflops",
    type=click.FloatRange(0, min_open=True),
    default=_ASSUMED_TFLOPS,
    show_default=True,
    help="The rate that the estimate assumes of one GPU, in TFLOP/s.",
)
@click.option(
    "--gpu-memory",
    type=click.FloatRange(1, 4096),
    metavar="GB",
    help=f"The size of one GPU. By default that of this machine's, or else {gpus.ASSUMED_GIB}.",
)
@click.option("--measure", is_flag=True, help="Load the model, check it, and time it on a few rows.")
@click.option(
    "--on", type=click.Choice(["local", "kubernetes"]), default="local", help="Where --measure runs."
)
@options.code
@options.overrides
def plan(
    job_file: Path,
    show: int,
    tflops: float,
    gpu_memory: float | None,
    measure: bool,
    on: str,
    overrides: tuple[str, ...],
) -> None:
    """Check a job and its data, and show the cost. Only --measure loads the weights."""
    from lessjob.run.opening import open_file

    if on == "kubernetes" and not measure:
        raise click.UsageError("--on kubernetes needs --measure. The rest of a plan is worked out here.")
    run = open_file(job_file, overrides)
    if on == "kubernetes":
        from lessjob.runners.kubernetes.measuring import plan_in_a_pod

        click.echo(plan_in_a_pod(run))
        return

    from lessjob.checks.growth import describe_growth
    from lessjob.checks.plan import make_plan  # after the quick checks: this loads transformers

    made = make_plan(run, show, _DRAWN * measure)
    _section(
        _safe(run.job.name),
        [
            f"store     {_safe(run.store.location)} (readable; `run` tests writing before any work)",
            f"model     {_safe(run.job.model.name)}",
            f"template  {made.encoder.template_origin}",
            f"methods   {', '.join(run.job.methods)}",
        ],
    )
    _section("Rows", _table(made))
    _section("Fields", _fields(made))
    _section("Masks: supervised tokens are in ⟦ ⟧", _samples(made))
    losses = _losses(made, skipping=run.job.bad_rows == "skip")
    _section("Worth a look", map(_safe, [*losses, *made.findings]))
    if made.fault:
        raise made.fault
    _section("Growth", describe_growth(run, len(made.sets["pool"]), made.assignments))
    costs = _work(run, made, tflops, gpu_memory)
    if measure:
        _measured(run, made, costs)


def _section(title: str, lines: Iterable[str]) -> None:
    if body := "".join(f"  {line}\n" for line in lines):
        click.echo(f"{click.style(title, bold=True)}\n{body}")


def _table(made: Plan) -> Iterator[str]:
    width = max(map(len, made.sets))
    headings = ("rows", "left out", "cut", "tokens", "median", "longest", "supervised")
    yield " " * width + "".join(f"{heading:>12}" for heading in headings)
    for label, survey in made.sets.items():
        lengths = survey.index.lengths or [0]
        counts = [len(survey), len(survey.left_out), sum(survey.index.truncated)]
        counts += [
            survey.index.tokens,
            statistics.median_low(lengths),
            max(lengths),
            sum(survey.index.supervised),
        ]
        yield label.ljust(width) + "".join(f"{count:>12,}" for count in counts)
    for label, survey in made.sets.items():
        kind, names = (
            ("traits", survey.index.traits) if label == "pool" else ("subtasks", survey.index.subtasks)
        )
        listed = [f"{_safe(name[:40])} {n:,}" for name, n in Counter(filter(None, names)).most_common()]
        pairs, unwanted = sum(map(bool, survey.index.rejected_lengths)), survey.index.wanted.count(False)
        if pairs or unwanted:
            yield f"pairs in {label}: {pairs:,}; rows labelled false: {unwanted:,}"
        yield f"{kind} of {label}: {some(listed, _LISTED) or 'none'}"


def _fields(made: Plan) -> Iterator[str]:
    for label, survey in made.sets.items():
        for kind, title in {"used": "used", "unused": "not used"}.items():
            if survey.fields:  # an earlier reader kept no list
                yield f"{title} in {label}: {_safe(', '.join(survey.fields[kind])) or 'none'}"


def _samples(made: Plan) -> Iterator[str]:
    for label, survey in made.sets.items():
        for origin, row in zip(survey.index.origins, survey.samples, strict=False):
            yield click.style(_safe(f"{label}, {origin}"), dim=True)
            yield f"  {_highlighted(made, row)}"


def _highlighted(made: Plan, row: Row) -> str:
    stretches = []
    for supervised, pairs in itertools.groupby(
        zip(row.mask, row.tokens.tolist(), strict=True), lambda p: p[0]
    ):
        text = made.encoder.tokens.decode([token for _, token in pairs])
        if len(text) > _STRETCH:  # the edges are what shows whether a mask is right
            text = f"{text[: _STRETCH // 2]} … {text[-_STRETCH // 2 :]}"
        stretches.append(click.style(f"⟦{_safe(text)}⟧", fg="green") if supervised else _safe(text))
    return "".join(stretches)


def _losses(made: Plan, *, skipping: bool) -> Iterator[str]:
    """The rows, and parts of rows, that would not be scored."""
    for label, survey in made.sets.items():
        if cut := sum(survey.index.truncated):
            yield f"{label}: rows truncated to {made.encoder.max_len:,} tokens for gradients: {cut:,}"
        if survey.partly_unrendered:
            yield (
                f"{label}: rows with reasoning, tools, tool use or a system message that the template "
                f"leaves out: {survey.partly_unrendered:,}"
            )
        # The error lists the others.
        rows = [row for row in survey.left_out if skipping or row.truncated or survey.is_stored]
        for row in rows[:_LISTED]:
            yield f"{label}: left out {row.origin}: {row.reason}"
        if len(rows) > _LISTED:
            yield f"{label}: left out {len(rows) - _LISTED:,} more; the results will list every one"


def _work(run: Run, made: Plan, tflops: float, gpu_memory: float | None) -> Costs:
    from lessjob.checks.costs import FLOPS_RECOMPUTED, estimate
    from lessjob.checks.fitting import fits, ranking_lora
    from lessjob.checks.startup import start_up
    from lessjob.compute.placing import NoRoomError, shapes_of
    from lessjob.method.kernels import has_linear_attention
    from lessjob.method.model import skeleton
    from lessjob.run import sizing
    from lessjob.stages.table import stages_of

    if not any(stage.loads_model for stage in stages_of(run.job)):  # then any model with a tokenizer will do
        _costs(costs := estimate(run, made, None), tflops, 1)
        return costs
    job, model, size = run.job, skeleton(made.folder), sizing.size_of(run.job.model, made.folder)
    costs = estimate(run, made, model)
    capacity, at_hand, which = gpus.gpus_to_plan_for(job, gpu_memory)
    shapes = shapes_of(survey.index for survey in made.sets.values())
    try:
        found = fits(run, made.folder, shapes, capacity, at_hand)
    except NoRoomError as error:
        raise NoRoomError(f"{error} To plan for other GPUs, give their size with --gpu-memory.") from error
    if lora := ranking_lora(run, model):
        count = f"{costs.lora_parameters:,} parameters in {costs.lora_tensors:,} tensors"
        _section("LoRA", [f"{count}, on a model of {costs.parameters:,}", *gpus.adapter_lines(model, lora)])
    if found:
        needs = sizing.needs_of(job, size, made.sets["pool"].index.tokens)
        _section(f"GPU memory, simulated for {which}", gpus.memory_lines(job, found, needs))
    spread = found[0].gpus if found else 1
    _costs(costs, tflops, spread)
    if (start := start_up(costs, size["files"], compiles=has_linear_attention(model))).pods:
        hours = spread * costs.gpu_hours(FLOPS_RECOMPUTED, tflops)
        _section(*gpus.start_up_lines(start, spread, hours, cached=sizing.is_cached(job)))
    return costs


def _measured(run: Run, made: Plan, costs: Costs) -> None:
    from lessjob.checks.measuring import measure
    from lessjob.stages.table import STAGES

    if not (loading := [left for left in costs.left if STAGES[left.stage].loads_model]):
        _section("Measured", ["nothing, since none of the job's methods loads the model"])
        return
    uncounted = [left.stage for left in loading if left.units and not STAGES[left.stage].cost]
    _section(*gpus.measured_lines(measure(run, made), sum(left.units for left in loading), uncounted))


def _costs(costs: Costs, tflops: float, spread: int) -> None:
    """The `spread` GPUs of one copy of the model take turns, so each is paid for while the others work."""
    from rich.filesize import decimal

    from lessjob.checks.costs import FLOPS_KEPT, FLOPS_RECOMPUTED

    _section(
        f"Storage: about {decimal(sum(costs.storage.values()))}, and the report",
        (f"{what:<17}{decimal(size):>10}" for what, size in costs.storage.items()),
    )
    left = [
        f"{w.stage:<11} {w.units} of {counted(w.of_units, 'unit')}"
        + (f", {counted(w.amount, w.noun.removesuffix('s'))}" if w.amount and w.noun else "")
        for w in costs.left
        if w.units
    ]
    _section("Work left", left or ["none"])
    low, high = (spread * costs.gpu_hours(flops, tflops) for flops in (FLOPS_KEPT, FLOPS_RECOMPUTED))
    if high:
        hours = f"{low:,.2f} to {high:,.2f}" if low >= 0.01 else "under 0.02"
        _section(
            f"GPU-hours left: {hours}, by arithmetic and not by measurement",
            [
                f"{FLOPS_KEPT} FLOPs per weight and token, or {FLOPS_RECOMPUTED} with recomputation, "
                f"at an assumed {tflops:g} TFLOP/s (--tflops).",
                *[f"That is times {spread}, since the GPUs that share the model take turns."] * (spread > 1),
                "Attention, sketching and saving come on top. `--measure` times the real passes.",
            ],
        )


def _safe(text: str) -> str:
    """Line breaks, and all that a terminal would obey, spelt out as escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
