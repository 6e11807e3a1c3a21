"""The page's figures. None of them grows with the pool."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lessjob.report.evaluation import Comparison
from lessjob.report.facts import Facts, MethodFacts, Order
from lessjob.report.plot import Axis, Plot
from lessjob.report.wording import signed

MAX_SUBTASKS = 12  # that get figures of their own
MAX_TRAITS = 12
MAX_DOTS = 1200
MAX_STEPS = 400
_BINS = 40
_SERIES = 6  # the colours in report.css


class Grid(NamedTuple):
    title: str
    columns: Sequence[str]
    lines: Sequence[tuple[str, Sequence[Any]]]  # a name, and a cell for each column


class Strip(NamedTuple):
    """Each arm's results on one axis, as shares of its length."""

    title: str
    ticks: list[tuple[float, str]]
    # For each: its name, whether it is a selection, its mean, and each seed.
    arms: list[tuple[str, bool, float, list[float]]]


def score_unit(influence: NDArray[np.float32]) -> tuple[float, str]:
    """Gradient scores are sums of learning rates times cosines, so all are shown in a power of ten."""
    power = math.floor(math.log10(float(np.abs(influence).max()) or 1))
    raised = str(power).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    return 10.0**power, f"×10{raised}" if power else ""


def ranks(order: Order) -> Order:
    """Each row's place in an order, from 0."""
    row_ranks = np.empty_like(order)
    row_ranks[order] = np.arange(len(order))
    return row_ranks


def traits(ranking: MethodFacts) -> Grid | None:
    """The traits that are the largest part of any top, with their share of each."""
    checks = ranking.diagnostics
    if checks["unmatched_subtasks"] == [*checks["top_by_subtask"]]:
        return None
    tops = [(f"by {rule}", checks["top"][rule]["traits"]) for rule in ranking.orders]
    if len(checks["top_by_subtask"]) > 1:
        tops += [(name, top["traits"]) for name, top in checks["top_by_subtask"].items() if top["traits"]]
        del tops[len(ranking.orders) + MAX_SUBTASKS :]
    else:
        del tops[1:]
    absent = {trait: {**found[trait], "share": 0} for _, found in tops for trait in found}
    cells = {trait: [found.get(trait, absent[trait]) for _, found in tops] for trait in absent}
    lines = sorted(cells.items(), key=lambda line: -max(cell["share"] for cell in line[1]))[:MAX_TRAITS]
    title = f"The {len(lines)} leading traits" if len(cells) > MAX_TRAITS else ""
    return Grid(title, [name for name, _ in tops], lines) if lines else None


def distributions(facts: Facts, ranking: MethodFacts) -> list[Plot]:
    """A histogram of each subtask's scores."""
    unit, unit_name = score_unit(ranking.influence)
    scores = ranking.influence[:, :MAX_SUBTASKS].astype(float) / unit
    edges = np.histogram_bin_edges(scores, min(_BINS, max(20, len(scores) // 5)))
    top = ranking.top
    plots = []
    for name, column in zip(facts.subtasks, scores.T, strict=False):
        if name in ranking.diagnostics["unmatched_subtasks"]:
            continue
        counts, chosen = np.histogram(column, edges)[0], np.histogram(column[top], edges)[0]
        y = Axis("rows", [0, counts.max()], start=0, form=",.0f")
        plots.append(plot := Plot(name, Axis(f"score {unit_name}", edges), y))
        plot.bars("rest", edges, chosen, counts)
        plot.bars("chosen", edges, 0 * chosen, chosen)
    return plots


def lengths(facts: Facts, ranking: MethodFacts) -> list[Plot]:
    """Each subtask's scores against the rows' lengths."""
    unit, unit_name = score_unit(ranking.influence)
    sample, tokens = _sample(len(facts.supervised)), facts.supervised
    chosen = np.isin(sample, ranking.top)
    bands = np.array_split(np.argsort(tokens, kind="stable"), min(10, max(1, len(tokens) // 15)))
    plots = []
    for name, influence in zip(facts.subtasks[:MAX_SUBTASKS], ranking.influence.T, strict=False):
        if name in ranking.diagnostics["unmatched_subtasks"]:
            continue
        scores, rho = influence.astype(float) / unit, ranking.diagnostics["length_spearman"]["subtasks"][name]
        x, y = Axis("supervised tokens", tokens, log=True), Axis(f"score {unit_name}", scores[sample])
        plots.append(plot := Plot(name, x, y, f"Spearman {signed(rho)}"))
        for style, rows in (("rest", sample[~chosen]), ("chosen", sample[chosen])):
            plot.dots(style, tokens[rows], scores[rows])
        plot.line("trend", *([np.median(values[band]) for band in bands] for values in (tokens, scores)))
    return plots


def agreement(ranking: MethodFacts) -> list[Grid]:
    titles = {"checkpoints": "Checkpoints", "subtasks": "Subtasks", "aggregations": "Rules"}
    grids = []
    for kind, title in titles.items():
        values = {(pair["a"], pair["b"]): pair["spearman"] for pair in ranking.diagnostics["agreement"][kind]}
        names = list(dict.fromkeys(name for pair in values for name in pair))[:MAX_SUBTASKS]
        shown = [name.removeprefix("ckpt_") for name in names] if kind == "checkpoints" else names
        lines = [(shown[n], [values[a, names[n]] for a in names[:n]]) for n in range(1, len(names))]
        if lines:
            grids.append(Grid(title, shown[:-1], lines))
    return grids


def methods(ranking: MethodFacts, other: MethodFacts) -> Plot:
    """Each row's place by one method against its place by another."""
    size = len(ranking.influence)
    x, y = (Axis(f"percentile by {r.method}", [0, 100]) for r in (ranking, other))
    rho = ranking.diagnostics["agreement"]["by_method"][other.method]
    plot = Plot(f"Against {other.method}", x, y, f"Spearman {signed(rho)}")
    percentiles = (100 * (1 - (ranks(r.orders["max"])[_sample(size)] + 0.5) / size) for r in (ranking, other))
    plot.dots("rest", *percentiles)
    return plot


def control(ranking: MethodFacts) -> Plot | None:
    """The rows that the targets' top shares with the control's, at every size."""
    if ranking.control is None or not ranking.diagnostics["control"]["has_matches"]:
        return None
    size = len(ranking.control)
    # A row is in both tops from the worse of its two ranks on.
    joins = np.sort(np.maximum(ranks(ranking.orders["balanced"]), ranks(ranking.control)))
    tops = np.unique(np.ceil(np.linspace(0.02, 1, 50) * size).astype(int))
    x, y = (Axis(label, [0, 1], start=0, end=1, form=".0%") for label in ("top share of the pool", "in both"))
    checks = ranking.diagnostics
    plot = Plot(
        "Overlap with the control",
        x,
        y,
        f"{checks['control']['overlap']['balanced']:.0%} of the top {checks['k']:,}",
    )
    plot.line("chance", [0, 1], [0, 1])
    plot.line("chosen", tops / size, np.searchsorted(joins, tops) / tops)
    return plot


def warmup(facts: Facts) -> Plot:
    losses = np.array(facts.warmup_losses)
    steps = np.arange(1.0, len(losses) + 1)

    def means(parts: int) -> list[list[float]]:
        return [[part.mean() for part in np.array_split(values, parts)] for values in (steps, losses)]

    each, by_epoch = means(min(len(losses), MAX_STEPS)), means(facts.epochs)
    note = f"{by_epoch[1][0]:.2f} → {by_epoch[1][-1]:.2f}"
    plot = Plot("Warmup loss", Axis("step", steps, form=",.0f"), Axis("loss", each[1]), note)
    plot.line("rest", *each)
    plot.line("chosen", *by_epoch)
    plot.dots("chosen large", *by_epoch)
    return plot


def results(comparison: Comparison, metric: str) -> list[Strip]:
    def strip(title: str, by_arm: Sequence[Mapping[str, Any]]) -> Strip:
        axis = Axis("", [seed for found in by_arm for seed in found["seeds"]])
        dots = [(float(axis.share(found["mean"])), axis.share(found["seeds"]).tolist()) for found in by_arm]
        return Strip(
            title, axis.ticks(), [(a["arm"], bool(a["control"]), *d) for a, d in zip(arms, dots, strict=True)]
        )

    arms = comparison["arms"]
    overall = [arm["metrics"][metric] for arm in arms]
    subtasks = list(overall[0]["per_subtask"])[:MAX_SUBTASKS]
    each = [strip(name, [found["per_subtask"][name] for found in overall]) for name in subtasks]
    return [strip("Mean", overall), *(each if len(each) > 1 else [])]


def curves(comparison: Comparison, metric: str) -> list[Plot]:
    """The metric against the number of rows: one plot for selections, and one for removals."""
    levels = [arm for arm in comparison["arms"] if arm["arm"] in ("all", "none")]
    plots = []
    for without, title in ((False, "rows trained on"), (True, "rows left out")):
        families = defaultdict(list)
        for arm in sorted(comparison["arms"], key=lambda arm: arm["chosen"]):
            if arm["top"] and arm["without"] == without:
                families[arm["family"]].append(arm)
        if not any(sizes[1:] for sizes in families.values()):
            continue
        arms = [arm for sizes in families.values() for arm in sizes]
        ends = [arms[0]["chosen"], max(arm["chosen"] for arm in arms)]
        values = [seed for arm in (*arms, *levels) for seed in arm["metrics"][metric]["seeds"]]
        x = Axis(title, [arm["chosen"] for arm in arms], log=ends[1] > 10 * ends[0], form=",.0f")
        plots.append(plot := Plot("How many rows?", x, Axis(metric, values)))
        for level in levels:
            plot.line(style := f"chance level-{level['arm']}", ends, [level["metrics"][metric]["mean"]] * 2)
            plot.legend.append((style, level["arm"]))
        for number, (family, sizes) in enumerate(families.items()):
            style, counts = (
                f"series{number % _SERIES}" if sizes[0]["control"] else "rest",
                [a["chosen"] for a in sizes],
            )
            seeds = np.array([arm["metrics"][metric]["seeds"] for arm in sizes])
            plot.line(style, counts, seeds.mean(1))
            plot.dots(style, np.repeat(counts, seeds.shape[1]), seeds.ravel())
            plot.legend.append((style, family))
    return plots


def _sample(size: int) -> Order:
    """Spread evenly over the pool. Steps of the golden ratio can't fall in with kinds that alternate."""
    if size <= MAX_DOTS:
        return np.arange(size)
    return np.unique((np.arange(MAX_DOTS) * (5**0.5 - 1) / 2 % 1 * size).astype(np.intp))
