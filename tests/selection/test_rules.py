from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lessjob.job.ranking import Warmup
from lessjob.method.schedule import warmup_sample
from lessjob.scoring.scores import RULES, Scores
from lessjob.selection.rules import (
    Partition,
    Quotas,
    RowLinks,
    build_queues,
    merge_queues,
    reverse_queues,
    shuffle_groups,
    take_rows,
)
from tests.report.synthetic import order_by


def scores_of(influence):
    values = np.array(influence, np.float32)
    ids = [f"row-{row:03d}" for row in range(len(values))]
    return Scores(ids, list("abc")[: values.shape[1]], values)


def drawn(rows, seed=0):
    return scores_of(np.random.default_rng(seed).normal(size=(rows, 3)))


def picks(scores, size, rule="balanced", *, names=None, barred=(), traits=None, bounds=None, bottom=False):
    count = len(scores.ids)
    links = RowLinks(Partition(names or []), Partition([]))
    queues = build_queues(scores, rule)
    ineligible = links.find_linking(np.isin(np.arange(count), list(barred)))
    queues = [reverse_queues(queues, ineligible)] if bottom else queues
    return take_rows(queues, size, links, ineligible, Quotas(traits or [None] * count, bounds or {}))


def rows(*arguments, **options):
    return [pick.position for pick in picks(*arguments, **options)]


@pytest.mark.parametrize("rule", [*RULES, "b", "subtask:b"])
def test_plain_selections_are_the_ends_of_the_published_ranking(rule):
    scores = drawn(50)
    order = (order_by(scores, rule) if rule in RULES else scores.by_subtask("b")).tolist()
    assert rows(scores, 20, rule) == order[:20]
    assert rows(scores, 20, rule, bottom=True) == order[::-1][:20]


def test_balanced_is_even_when_one_subtask_scores_far_higher():
    scores = scores_of(drawn(60).influence + np.array([100, 0, 0]))
    assert Counter(pick.subtask for pick in picks(scores, 12)) == {"a": 4, "b": 4, "c": 4}
    assert rows(scores, 12, "max") == scores.by_subtask("a")[:12].tolist()


def test_a_subtask_does_not_lose_its_turn_to_a_barred_row():
    scores = drawn(60)
    barred = scores.by_subtask("a")[:5].tolist()
    taken = picks(scores, 9, barred=barred)
    assert Counter(pick.subtask for pick in taken) == {"a": 3, "b": 3, "c": 3}
    assert taken[0].position == scores.by_subtask("a")[5]


def test_the_merged_order_without_ineligible_rows_begins_with_the_selection():
    scores = drawn(60)
    barred = scores.by_subtask("a")[:5].tolist()
    ineligible = np.isin(np.arange(60), barred)
    order = merge_queues(build_queues(scores, "balanced"), ineligible)
    assert sorted(order) == list(range(60))
    assert order[~ineligible[order]][:20].tolist() == rows(scores, 20, barred=barred)


def test_a_row_brings_its_group_without_displacing_a_top_row():
    scores, names = scores_of([[9], [4], [-9], [5], [2], [1]]), ["x", "y", "x", None, "y", None]
    assert rows(scores, 1, names=names) == [0, 2]
    assert rows(scores, 3, names=names) == [0, 2, 3, 1, 4]
    assert rows(scores, 3, names=names, barred=[4]) == [0, 2, 3, 5]


def test_quotas_cap_a_trait_and_hold_room_for_another():
    scores, traits = scores_of([[6], [5], [4], [3], [2], [1]]), ["x", "x", "x", None, "y", "y"]
    assert rows(scores, 3, traits=traits, bounds={"x": (0, 1)}) == [0, 3, 4]
    assert rows(scores, 3, traits=traits, bounds={"y": (2, 3)}) == [0, 4, 5]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([None, *"pqrs"]), st.sampled_from([None, *"xy"]), st.booleans()), min_size=1
    ),
    st.integers(1, 12),
    st.integers(0, 4),
    st.sampled_from(RULES),
)
def test_any_selection_is_whole_groups_within_its_limits_and_as_large_as_they_allow(pool, size, most, rule):
    names, traits, marks = map(list, zip(*pool, strict=True))
    units = {}
    for row, name in enumerate(names):
        units.setdefault(name or row, set()).add(row)
    barred = {row for row, marked in enumerate(marks) if marked}
    selected = picks(
        drawn(len(pool)), size, rule, names=names, barred=barred, traits=traits, bounds={"x": (0, most)}
    )
    taken, ranked_count = [pick.position for pick in selected], sum(p.reason == "rank" for p in selected)

    def allowed(chosen):
        return not chosen & barred and sum(traits[r] == "x" for r in chosen) <= most

    assert len(set(taken)) == len(taken)
    assert allowed(set(taken)) and ranked_count <= size
    for unit in units.values():
        assert unit <= set(taken) or unit.isdisjoint(taken)
        assert unit <= set(taken) or ranked_count == size or not allowed(unit | set(taken))


def test_random_draws_differ_from_each_other_and_from_the_warmup_sample():
    warmed = set(warmup_sample(2000, Warmup(), seed=0).tolist())
    first, second = (set(shuffle_groups(Partition([]), 2000, 0, draw)[:200].tolist()) for draw in (0, 1))
    assert max(len(first & warmed), len(second & warmed), len(first & second)) < 40  # 20 by chance
