"""Pairs and `label: false`, as targets, in the pool and held out."""

import json

import numpy as np
import pytest
import torch

import lessjob
from lessjob.errors import DataError
from lessjob.evaluation import arms
from lessjob.scoring import METHODS
from lessjob.scoring.scorer import read_scores
from tests import oracle, tiny


def pairs(count, prefix, *, swapped=False):
    made = []
    for row in tiny.rows(count, prefix):
        question, answer = (turn["content"] for turn in row["messages"])
        sides = [f"{answer} otter!", answer[:3]][:: -1 if swapped else 1]
        made.append({"id": row["id"], "prompt": question, "chosen": sides[0], "rejected": sides[1]})
    return made


def scores_of(run, method, name="skills"):
    return read_scores(run, run.keys[f"targets.{name}"], method)


def test_a_pairs_gradient_is_that_of_the_difference_of_its_summed_losses(tiny_model, tmp_path, cli):
    job_file = tiny.write_job(
        tmp_path, tiny_model(), features={"dim": 1 << 20}, warmup={"epochs": 1}, methods=["whitened"]
    )
    tiny.write_jsonl(tmp_path / "pool.jsonl", [*tiny.rows(3), *pairs(3, "pair")])
    tiny.write_jsonl(
        tmp_path / "targets.jsonl", [*pairs(2, "target"), tiny.rows(1, "bad")[0] | {"kto_tag": False}]
    )
    run = tiny.run_job(job_file)
    cli("pull", job_file, "--out", tmp_path / "out", "--checkpoints")

    def feature(row):
        sides = oracle.features(tiny_model(), tmp_path / "out/warmup/ckpt_epoch1", row.sides, pool=False)[
            "whitened"
        ]
        counts = [int(side.mask.sum()) for side in row.sides]
        return (counts[0] * sides[0] - counts[1] * sides[1]) / np.mean(counts) if row.rejected else sides[0]

    pool, targets = (
        [feature(row) for row in rows.whole_rows(range(len(rows)))]
        for rows in (run.pool, run.rows(run.scored_keys()[0]))
    )
    exact = torch.cosine_similarity(torch.stack(pool), ((targets[0] + targets[1]) / 2 - targets[2])[None])
    assert scores_of(run, "whitened").checkpoints.cosines.flatten() == pytest.approx(exact.numpy(), abs=1e-4)


def test_swapping_the_targets_sides_turns_the_scores_and_swaps_the_passages(job_file, tmp_path):
    tiny.write_jsonl(tmp_path / "targets.jsonl", pairs(3, "target"))
    tiny.write_jsonl(tmp_path / "swapped.jsonl", pairs(3, "target", swapped=True))
    run = tiny.run_job(job_file, "targets.swapped=swapped.jsonl")
    for method in METHODS:
        ours, theirs = scores_of(run, method), scores_of(run, method, "swapped")
        scale = float(np.abs(ours.influence).max())
        assert scale > 0
        assert ours.influence == pytest.approx(-theirs.from_below.influence, abs=1e-4 * scale)
    assert np.array_equal(
        scores_of(run, "activations").passages, scores_of(run, "activations", "swapped").passages[:, ::-1]
    )


def test_in_the_pool_swapping_a_pairs_sides_or_a_label_turns_its_scores(job_file, tmp_path):
    turned = [
        row | {"id": f"not-{row['id']}"}
        for row in [*pairs(2, "pair", swapped=True), tiny.rows(1)[0] | {"kto_tag": False}]
    ]
    tiny.write_jsonl(tmp_path / "pool.jsonl", [*pairs(2, "pair"), *tiny.rows(4), *turned])
    run = tiny.run_job(job_file)
    for method in ("whitened", "infadam", "activations", "bm25"):
        found = scores_of(run, method)
        assert found.influence[6:] == pytest.approx(
            -found.from_below.influence[:3], abs=1e-4 * float(np.abs(found.influence).max())
        )
    ends = [json.loads(line) for line in run.store.get("results/skills/passages.jsonl").splitlines()]
    for ours, theirs in zip(ends[:3], ends[6:], strict=True):
        assert (ours["best"], ours["worst"]) == (theirs["worst"], theirs["best"])
    assert pairs(2, "pair")[0] in lessjob.select(job_file, "100%").rows
    assert b"rejected assistant" in run.store.get("results/skills/report.html")


def test_training_takes_the_chosen_side_and_never_a_row_labelled_false(job_file, tmp_path):
    unwanted = [row | {"kto_tag": False} for row in tiny.rows(4, "bad")]
    chosen = [
        {"id": row["id"], "prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(4, "pair")
    ]
    held = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(2, "held")]
    for name, rows in {
        "pool": [*unwanted, *pairs(4, "pair")],
        "plain": chosen,
        "plain-held": held,
        "held": [tiny.rows(1, "no")[0] | {"kto_tag": False}, *pairs(2, "held")],
    }.items():
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)
    job = ("methods=[whitened]", "warmup.fraction=1", "evaluate={top: 100%, seeds: 1}")
    run = tiny.run_job(job_file, *job, "heldout=held.jsonl", until="evaluate")
    plain = tiny.run_job(
        job_file, *job, "heldout=plain-held.jsonl", "pool=plain.jsonl", "store=plain", until="evaluate"
    )
    assert run.heads["warmup"].meta["losses"] == plain.heads["warmup"].meta["losses"]
    assert run.in_warmup().tolist() == [False] * 4 + [True] * 4
    assert all(trial.positions == [4, 5, 6, 7] for trial in arms.design(run).trials)
    ours, theirs = (
        json.loads(r.store.get("results/skills/evaluation.json"))["comparisons"][0] for r in (run, plain)
    )
    assert (ours["heldout_rows"], ours["arms"][0]["loss"]) == ({"all": 2}, theirs["arms"][0]["loss"])


def test_a_subtask_whose_rows_cancel_is_named(job_file, tmp_path):
    row = tiny.rows(1, "target")[0]
    tiny.write_jsonl(tmp_path / "targets.jsonl", [row, row | {"id": "again", "kto_tag": False}])
    with pytest.raises(DataError, match="subtask all cancel out"):
        tiny.run_job(job_file, "methods=[activations]")


def test_turning_labels_off_reads_the_pool_again(job_file, tmp_path):
    tiny.write_jsonl(
        tmp_path / "pool.jsonl",
        [{"prompt": f"Say {n}", "completion": "No", "label": False} for n in range(3)],
    )
    assert tiny.run_job(job_file, until="prepare").pool.index.wanted == [False] * 3
    assert tiny.run_job(job_file, "data.columns.label=none", until="prepare").pool.index.wanted == [True] * 3
