"""Checks on a ranking that need no labels: is it stable, targeted, and about more than length?"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import rankdata

from lessjob.scoring.scores import AGGREGATIONS, Order, Scores

MAX_TRAITS = 100  # that are listed for one top


@dataclass(frozen=True)
class RowFacts:
    """What is known of each pool row besides its scores."""

    traits: Sequence[str | None]
    supervised: Sequence[int]  # tokens
    in_warmup: NDArray[np.bool_]


class Tops(NamedTuple):
    """The rows that `select` would take, were it asked for `top_size` of them."""

    by_rule: Mapping[str, Order]
    by_subtask: Mapping[str, Order]
    turns: Sequence[str | None]  # under `balanced`, the subtask that took each


def top_size(rows: int) -> int:
    return max(1, rows // 10)


def diagnostics(
    scores: Scores,
    tops: Tops,
    others: Mapping[str, tuple[Scores, Tops]],
    control: tuple[Scores, Tops] | None,
    pool: RowFacts,
) -> dict[str, Any]:
    """diagnostics.json. Where one score per row is needed, it is `max`, the order of scores.jsonl."""
    size, parts = len(scores.ids), scores.checkpoints
    aggregations = {how: _centred_ranks(scores.aggregate(how)) for how in AGGREGATIONS}
    unmatched = scores.unmatched_subtasks
    subtasks = {
        name: np.zeros(size) if name in unmatched else _centred_ranks(column)
        for name, column in zip(scores.subtasks, scores.influence.T, strict=True)
    }
    checkpoints = (
        dict(zip(parts.names, map(_centred_ranks, parts.cosines.max(2)), strict=True)) if parts else {}
    )
    lengths, in_pool = _centred_ranks(pool.supervised), Counter(pool.traits)

    def with_best(other: Scores) -> float | None:
        return _correlation(aggregations["max"], _centred_ranks(other.aggregate("max")))

    def overlap(other: Tops, rule: str) -> float:
        return len(np.intersect1d(tops.by_rule[rule], other.by_rule[rule])) / len(tops.by_rule[rule])

    by_method = {name: with_best(other) for name, (other, _) in others.items()}
    return {
        "rows": size,
        "k": top_size(size),
        "unmatched_subtasks": unmatched,
        "agreement": {
            "checkpoints": _pairs(checkpoints),
            "subtasks": _pairs(subtasks),
            "aggregations": _pairs(aggregations),
            "methods": next(iter(by_method.values()), None),
            "by_method": by_method,
            "top_overlap": {name: overlap(theirs, "balanced") for name, (_, theirs) in others.items()},
        },
        "top": {
            rule: {**_make_up(top, pool, in_pool), "subtask_shares": _subtask_shares(scores, rule, tops)}
            for rule, top in tops.by_rule.items()
        },
        "top_by_subtask": {
            name: _make_up(top, pool, in_pool) | ({"traits": {}} if name in unmatched else {})
            for name, top in tops.by_subtask.items()
        },
        "length_spearman": {
            "aggregations": {how: _correlation(ranks, lengths) for how, ranks in aggregations.items()},
            "subtasks": {name: _correlation(ranks, lengths) for name, ranks in subtasks.items()},
        },
        "control": control
        and {
            "overlap": {rule: overlap(control[1], rule) for rule in tops.by_rule},
            "overlap_by_subtask": {
                name: len(np.intersect1d(top, control[1].by_rule["balanced"])) / len(top)
                for name, top in tops.by_subtask.items()
            },
            "has_matches": control[0].unmatched_subtasks != control[0].subtasks,
            "chance": top_size(size) / size,
            "spearman": with_best(control[0]),
        },
    }


def _centred_ranks(values: ArrayLike) -> NDArray[np.float64]:
    ranks = rankdata(np.asarray(values, float))
    return np.asarray(ranks - ranks.mean())


def _correlation(first: NDArray[np.float64], second: NDArray[np.float64]) -> float | None:
    spread = np.linalg.norm(first) * np.linalg.norm(second)
    return round(float(first @ second / spread), 6) if spread else None


def _pairs(ranks: Mapping[str, NDArray[np.float64]]) -> list[dict[str, Any]]:
    """The correlation of each two series."""
    return [{"a": a, "b": b, "spearman": _correlation(ranks[a], ranks[b])} for a, b in combinations(ranks, 2)]


def _subtask_shares(scores: Scores, rule: str, tops: Tops) -> dict[str, float]:
    """A row counts for the subtask whose turn took it, or else for the one that scores it highest."""
    favourites = (scores.subtasks[column] for column in scores.influence[tops.by_rule[rule]].argmax(1))
    owners = Counter(tops.turns if rule == "balanced" else favourites)
    return {subtask: owners[subtask] / owners.total() for subtask in scores.subtasks}


def _make_up(top: Order, pool: RowFacts, in_pool: Counter[str | None]) -> dict[str, Any]:
    """The traits and the warmup rows among the top rows, beside those of the pool."""
    in_top = Counter(pool.traits[row] for row in top.tolist())
    everyone = in_pool if len(in_pool) <= MAX_TRAITS else in_top
    listed = heapq.nsmallest(MAX_TRAITS, filter(None, everyone), key=lambda trait: (-in_top[trait], trait))
    traits = {
        trait: {
            "share": in_top[trait] / len(top),
            "pool_share": count / len(pool.traits),
            "enrichment": in_top[trait] * len(pool.traits) / (len(top) * count),
        }
        for trait, count in ((trait, in_pool[trait]) for trait in listed)
    }
    return {
        "traits": traits,
        "warmup": {"share": float(pool.in_warmup[top].mean()), "base_rate": float(pool.in_warmup.mean())},
    }
