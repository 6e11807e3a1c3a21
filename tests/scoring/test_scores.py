import numpy as np
import pytest
from scipy.stats import spearmanr

from lessjob.method.influence import BLOCK_ROWS, cosines, quantise
from lessjob.run import chunks
from lessjob.scoring.diagnostics import RowFacts, diagnostics
from lessjob.scoring.scores import Checkpoints, Scores
from tests.report.synthetic import order_by, tops_of


def scores(values, ids=None):
    values = np.array(values, np.float32)
    subtasks = ["x", "y", "z"][: values.shape[1]]
    return Scores.summed(
        ids or [f"r{n:02d}" for n in range(len(values))],
        subtasks,
        Checkpoints(["one", "two"], [0.75, 0.25], np.stack([values] * 2)),
    )


def test_balanced_gives_a_weak_subtask_its_turns():
    ranked = scores([[0.9, 0.3], [0.8, 0.0], [0.7, 0.1], [0.0, 0.2]])
    assert list(order_by(ranked, "max")) == [0, 1, 2, 3]
    assert list(order_by(ranked, "balanced")) == [0, 3, 1, 2]
    assert list(order_by(ranked, "min")) == [0, 2, 1, 3]


def test_ties_go_by_id():
    assert list(scores([[0.5], [0.5], [0.6], [0.5]], ids=["c", "a", "d", "b"]).by_aggregate("max")) == [
        2,
        1,
        3,
        0,
    ]


def test_cosines_are_close_and_the_same_however_the_rows_were_chunked():
    draw = np.random.default_rng(0)
    rows, directions = (draw.standard_normal((n, 10_000), np.float32) for n in (100, 12))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    integers, factors, norms = quantise(rows * 1e6, 8)
    assert norms == pytest.approx(np.linalg.norm(rows, axis=1) * 1e6, rel=1e-5)

    def streamed(cuts):
        parts = [{"rows": p, "x": integers[p], "factor": factors[p]} for p in np.split(np.arange(100), cuts)]
        blocks = chunks.in_blocks(parts, BLOCK_ROWS)
        return np.concatenate([cosines(b["x"], b["factor"], np.split(directions, [2])) for b in blocks])

    assert np.array_equal(streamed([]), streamed([1, 2, 37, 64, 99]))
    exact = rows @ directions.T / np.linalg.norm(rows, axis=1, keepdims=True)
    assert streamed([]) == pytest.approx(exact, abs=5e-4)


def test_orders_are_those_of_a_plain_sort():
    values = np.random.default_rng(0).choice([-3e38, -1.5, -1e-42, -0.0, 0.0, 1e-42, 0.25, 7.0], (200, 1))
    ranked = scores(values)
    plain = sorted(range(200), key=lambda row: (-values[row, 0], ranked.ids[row]))
    assert ranked.by_aggregate("max").tolist() == plain


def test_diagnostics_describe_a_ranking_whose_make_up_is_known():
    falling = np.linspace(1, 0.5, 20)
    ranked, control = scores(np.stack([falling, falling[::-1] / 10], 1)), scores(falling[::-1, None])
    lengths = np.random.default_rng(0).integers(1, 6, 20)
    pool = RowFacts(["good"] * 5 + ["other"] * 14 + [None], lengths, np.arange(20) % 10 == 0)
    found = diagnostics(
        ranked,
        tops_of(ranked),
        {"other": (control, tops_of(control))},
        (control, tops_of(control)),
        pool,
    )

    assert found["k"] == 2
    assert found["top"]["max"]["traits"]["good"] == {"share": 1.0, "pool_share": 0.25, "enrichment": 4.0}
    assert found["top"]["max"]["subtask_shares"] == {"x": 1.0, "y": 0.0}
    assert found["top"]["balanced"]["subtask_shares"] == {"x": 0.5, "y": 0.5}
    assert found["top"]["max"]["warmup"] == {"share": 0.5, "base_rate": 0.1}
    assert found["agreement"]["checkpoints"] == [{"a": "one", "b": "two", "spearman": 1.0}]
    assert found["agreement"]["subtasks"][0]["spearman"] == found["agreement"]["methods"] == -1.0
    assert found["length_spearman"]["subtasks"]["x"] == pytest.approx(
        spearmanr(falling, lengths)[0], abs=1e-6
    )
    assert (found["control"]["overlap"]["max"], found["control"]["overlap"]["balanced"]) == (0.0, 0.5)
    assert (found["control"]["chance"], found["control"]["spearman"]) == (0.1, -1.0)
