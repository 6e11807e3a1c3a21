import json

import numpy as np
import pytest

from lessjob.evaluation.intervals import estimate
from lessjob.report.verdict import TOO_FEW_ROWS, TOO_FEW_TARGETS, build_verdict
from tests import tiny
from tests.report.synthetic import facts, noise, tokens

SOUND = {"influence": noise(0), "control": noise(1)}


def judged(comparisons=(), checks=None, **changes):
    diagnostics = facts(**SOUND | changes).rankings[0].diagnostics | (checks or {})
    return build_verdict(diagnostics, "whitened", comparisons)


def arm(name, *gaps, seeds=3, size=60):
    """Its loss less random's is about `gaps`, for each subtask."""
    tables = {f"task{n}": gap + 0.1 * noise(n, seeds, 20) for n, gap in enumerate(gaps)}
    difference = estimate([*tables.values()]) | {"per_subtask": {n: estimate([t]) for n, t in tables.items()}}
    is_removal = "without" in name
    found = {"arm": name, "family": name, "control": "random", "expects": -1 if is_removal else 1}
    found |= {"without": is_removal, "chosen": size, "rows": [size] * seeds}
    return found | {"differences": [{"against": "random", "metric": "loss", **difference}]}


def comparison(*arms):
    return {"arms": arms, "metrics": ["loss"], "enough": {}, "training": {}, "model": None}


WIN = [comparison(arm("whitened:balanced", -1, -1))]


def test_a_ranking_that_passes_every_check_is_green_only_after_an_evaluation():
    assert [found.status for found in judged().findings.values()] == ["unknown", *["passed"] * 5]
    assert (judged().status, judged(WIN).status) == ("unknown", "good")


@pytest.mark.parametrize(
    ("changes", "check", "answer", "overall"),
    [
        ({"control": noise(0) + 0.1 * noise(1)}, "control", "Failed", "bad"),
        ({"control": noise(0) + noise(1)}, "control", "Warning", "mixed"),
        ({"control": None}, "control", "Not tested", "unknown"),
        ({"influence": noise(0) * [9, 1, 1]}, "dominance", "Warning", "unknown"),
        ({"influence": noise(0) + tokens()[:, None] / 200}, "length", "Failed", "bad"),
        ({"influence": noise(0) - tokens()[:, None] / 200}, "length", "Failed", "bad"),
        (
            {"influence": noise(0) * [1, 1, 0.5] + (tokens()[:, None] - 1000) * [0, 0, 1 / 700]},
            "length",
            "Warning",
            "mixed",
        ),
        ({"supervised": np.full(600, 7)}, "length", "Not tested", "unknown"),
        ({"second_epoch": noise(2)}, "checkpoints", "Failed", "bad"),
        ({"checks": {"cohesion": {"a": 0.3, "b": 0.02}}}, "cohesion", "Failed", "bad"),
        ({"checks": {"cohesion": {"a": 0.3, "b": 0.001}}}, "cohesion", "Warning", "mixed"),
        ({"checks": {"cohesion": {"a": None}}}, "cohesion", TOO_FEW_TARGETS, "unknown"),
        ({"checks": {"cohesion": None}}, "cohesion", "Not tested", "unknown"),
    ],
)
def test_each_planted_fault_trips_its_own_check_alone_and_no_win_hides_it(changes, check, answer, overall):
    found = judged(**changes)
    tripped = {name: own.answer for name, own in found.findings.items() if own.status != "passed"}
    assert (tripped, found.status) == ({check: answer, "evaluation": "Not tested"}, overall)
    assert judged(WIN, **changes).status == ("mixed" if overall in ("bad", "mixed") else "good")


def test_two_subtasks_that_rank_the_pool_alike_are_pointed_out():
    twins = noise(0)[:, [0, 1, 1]] + 0.1 * noise(3)
    assert "correlated (Spearman +0.9" in judged(influence=twins).findings["dominance"].evidence
    assert "Spearman" not in judged().findings["dominance"].evidence


@pytest.mark.parametrize("rows", [12, 48])
def test_a_small_top_gets_no_grade_whatever_the_control_shares(rows):
    for control in (noise(0, rows), noise(1, rows)):
        found = judged(influence=noise(0, rows), control=control)
        assert (found.status, found.findings["control"].answer) == ("unknown", TOO_FEW_ROWS)


@pytest.mark.parametrize(
    ("own", "status"),
    [
        (arm("whitened:max", -1, 0), "good"),
        (arm("whitened:max", -1, 0.3), "mixed"),
        (arm("whitened:max", 0.01, -0.01), "mixed"),
        (arm("whitened:max", 1, 0), "bad"),
        (arm("without:whitened:max", 1, 0), "good"),
        (arm("whitened:max", -1, -1, seeds=1), "unknown"),
    ],
)
def test_a_win_is_a_real_difference_in_the_arms_own_direction(own, status):
    assert judged([comparison(own)]).status == status


@pytest.mark.parametrize(
    ("other", "status"),
    [
        (arm("whitened:balanced", 1, 1, seeds=1, size=30), "good"),
        (arm("without:whitened:balanced", -1, -1, seeds=1), "good"),
        (arm("whitened:balanced", 0, 0, seeds=6, size=2), "good"),
        (arm("whitened:balanced", 0, 0, seeds=6), "mixed"),
        (arm("whitened:balanced", 1, 1, seeds=6, size=30), "bad"),
    ],
)
def test_the_stronger_evidence_decides_whichever_is_newer(other, status):
    assert judged([comparison(other), *WIN]).status == judged([*WIN, comparison(other)]).status == status


def test_the_headline_follows_the_default_arm_of_the_method_shown():
    others = [arm(name, -1, -1) for name in ("infadam:max", "bottom:whitened:balanced", "whitened:max")]
    assert judged([comparison(*others, arm("whitened:balanced", 1, 1))]).status == "bad"


@pytest.mark.parametrize("method", ["activations", "whitened"])
def test_targets_drawn_at_random_are_told_from_a_kind(method, tmp_path, tiny_model):
    job = tiny.write_job(tmp_path, tiny_model(), pool_rows=90, methods=[method], warmup={"fraction": 0.1})
    others, draw = tiny.rows(120, "others"), np.random.default_rng(0)
    drawn = [others[row] | {"subtask": f"random{n % 6}"} for n, row in enumerate(draw.permutation(120)[:48])]
    tiny.write_jsonl(
        tmp_path / "targets.jsonl",
        [*drawn, *(row | {"subtask": "sums"} for row in tiny.rows(24, "sums")[::3])],
    )
    checks = json.loads(tiny.run_job(job).store.get(f"results/skills/{method}/scores/diagnostics.json"))
    assert [name for name, share in checks["cohesion"].items() if share <= 0.005] == ["sums"]
    assert build_verdict(checks, method, []).headline.startswith("The model's weights look random")


def test_weights_that_are_noise_throughout_are_known_by_their_loss(job_file, perturbed_model):
    assert not tiny.run_job(
        job_file, f"model.name={perturbed_model}", "methods=[activations]"
    ).looks_untrained
    assert tiny.run_job(job_file, f"model.name={perturbed_model}", until="warmup").looks_untrained


def test_of_taking_and_removing_the_worse_counts_in_either_order():
    both = [arm("whitened:balanced", -1, -1), arm("without:whitened:balanced", -1, -1)]
    assert judged([comparison(*both)]).status == judged([comparison(*both[::-1])]).status == "bad"


def test_random_targets_from_a_labelled_pool_have_nothing_in_common(tmp_path, tiny_model):
    def labelled(rows):
        return [row | {"label": row["metadata"]["trait_id"] != "sums"} for row in rows]

    job = tiny.write_job(tmp_path, tiny_model(), methods=["activations"])
    tiny.write_jsonl(tmp_path / "pool.jsonl", labelled(tiny.rows(90)))
    tiny.write_jsonl(tmp_path / "targets.jsonl", labelled(tiny.rows(24, "drawn")))
    checks = json.loads(tiny.run_job(job).store.get("results/skills/activations/scores/diagnostics.json"))
    assert checks["cohesion"]["all"] > 0.05
