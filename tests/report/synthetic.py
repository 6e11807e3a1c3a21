"""Rankings with known properties, made without a model."""

import numpy as np

from lessjob.report import table
from lessjob.report.facts import Facts, ListedRow, MethodFacts, ScoreView
from lessjob.report.figures import ranks
from lessjob.scoring.diagnostics import RowFacts, Tops, diagnostics, top_size
from lessjob.scoring.scores import RULES, Checkpoints, Scores
from lessjob.selection.rules import build_queues, merge_queues


def order_by(scores, rule):
    """Of a pool without groups or duplicates."""
    return merge_queues(build_queues(scores, rule), np.zeros(len(scores.ids), bool))


def tops_of(scores):
    k, names = top_size(len(scores.ids)), scores.subtasks
    by_subtask = {name: scores.by_subtask(name)[:k] for name in names}
    return Tops({rule: order_by(scores, rule)[:k] for rule in RULES}, by_subtask, (names * k)[:k])


def noise(seed, rows=600, subtasks=3):
    return np.random.default_rng(seed).normal(size=(rows, subtasks))


def tokens(rows=600):
    return np.random.default_rng(99).integers(1, 2000, rows)


def facts(influence, *, second_epoch=None, other=None, control=None, supervised=None, text="An answer."):
    """The other method and the second checkpoint agree with `influence`, unless they are given."""
    rows, count = influence.shape
    ids, subtasks = [f"row-{row}" for row in range(rows)], [f"task{n}" for n in range(count)]
    supervised = tokens(rows) if supervised is None else supervised

    def scores(first, second=None):
        both = np.stack([first, first if second is None else second]).astype(np.float32)
        return Scores.summed(ids, subtasks, Checkpoints(["ckpt_epoch1", "ckpt_epoch2"], [1e-4, 5e-5], both))

    ours, theirs = scores(influence, second_epoch), scores(influence if other is None else other)
    unrelated = None if control is None else scores(control)
    pool = RowFacts([f"trait{row % 50}" for row in range(rows)], supervised, np.arange(rows) % 10 == 0)
    counts = {"read": rows, "rows": rows, "skipped": 0, "truncated": 0, "partly_unrendered": 0}
    data = {
        "data": {"pool": counts, "targets": counts},
        "duplicates": 0,
        "partially_read": {"rows": 0, "ids": []},
        "subject": {},
        "cohesion": dict.fromkeys(subtasks, 0.001),
        "untrained": False,
        "warmup_of_another_pool": False,
    }
    both = {"whitened": ours, "infadam": theirs}
    orders = {m: {rule: order_by(own, rule) for rule in ("balanced", "max")} for m, own in both.items()}
    ends = {m: {rule: table.ends(rule, o, o, count) for rule, o in own.items()} for m, own in orders.items()}
    positions = table.collect_positions(ends.values())
    rankings = [
        MethodFacts(
            method,
            "A question?",
            diagnostics(
                own,
                tops_of(own),
                {m: (s, tops_of(s)) for m, s in both.items() if m != method},
                unrelated and (unrelated, tops_of(unrelated)),
                pool,
            )
            | data,
            own.influence,
            orders[method],
            tops_of(own).by_rule["balanced"],
            unrelated and order_by(unrelated, "balanced"),
            ends[method],
            {rule: ranks(order)[positions].tolist() for rule, order in orders[method].items()},
            {"top": ScoreView(own.influence[positions], dict.fromkeys(ends[method], [0] * len(positions)))},
        )
        for method, own in both.items()
    ]
    turns = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": text}]
    listed = {row: ListedRow(ids[row], pool.traits[row], turns, False, None) for row in positions}
    return Facts("run", "set", None, subtasks, rankings, supervised, listed, [2.0, 1.0], 2, [])
