"""A pool that is edited keeps the features of every row that it had."""

import json
import shutil
import signal

import pytest
import torch

import lessjob
from lessjob.checks.verify import verify_store
from tests import killing, oracle, tiny


def by_id(run, method="whitened"):
    return {line["less_id"]: line for line in tiny.score_lines(run, method)}


def rows_computed(run):
    return sum(head.done for head in run.heads.under("gradients/"))


def test_relabelling_reordering_and_removing_rows_computes_nothing(finished_job, writes):
    before = by_id(tiny.open_run(finished_job))
    pool = [row | {"id": f"new-{row['id']}", "metadata": {"trait_id": "x"}} for row in tiny.rows(12)[:1:-1]]
    tiny.write_jsonl(finished_job.parent / "pool.jsonl", pool)
    after = by_id(tiny.run_job(finished_job))
    assert {key.split("/")[1] for _, key in writes if key.startswith("commits/")} == {
        "job",
        "prepare",
        "scores",
    }
    assert after.keys() == {row["id"] for row in pool}
    for name, line in after.items():
        old = before[name.removeprefix("new-")]
        assert (line["per_subtask"], line["in_warmup"], line["trait_id"]) == (
            old["per_subtask"],
            old["in_warmup"],
            "x",
        )
    assert sorted(lessjob.select(finished_job, "100%").rows, key=pool.index) == pool


def test_only_new_rows_are_computed_and_they_score_as_they_would_have(in_process, finished_job, cli):
    before = by_id(tiny.open_run(finished_job))
    target = tiny.rows(5, "target")[2] | {"id": "planted"}  # the only row of the subtask `lists`
    for added, computed in (([target], 13), ([*tiny.rows(2, "more"), target], 15)):
        tiny.write_jsonl(finished_job.parent / "pool.jsonl", [*added, *tiny.rows(12)])
        planned = " ".join(cli("plan", finished_job).stdout.split())
        assert (
            f"of 4 units, {2 * (computed - rows_computed(tiny.open_run(finished_job)) // 2)} rows" in planned
        )
        run = tiny.run_job(finished_job)
        assert rows_computed(run) == 2 * computed
        after = by_id(run)
        assert all(after[name]["per_subtask"] == line["per_subtask"] for name, line in before.items())
        assert [each["lists"] for each in after["planted"]["per_checkpoint"].values()] == pytest.approx(
            [1, 1], abs=1e-4
        )
    for said in (
        cli("run", finished_job).stdout,
        run.store.get("results/skills/report.html").decode(),
    ):
        assert "made from an earlier version of this pool" in said
    assert not verify_store(run.store).faults


def test_new_rows_score_as_the_oracle_does_at_the_stores_checkpoints(job_file, tiny_model, cli):
    folder, wide = job_file.parent, [f"features.dim={1 << 18}", "methods=[whitened,infadam]"]
    tiny.write_jsonl(folder / "pool.jsonl", tiny.rows(4))
    tiny.write_jsonl(folder / "targets.jsonl", tiny.rows(2, "target"))
    tiny.run_job(job_file, *wide)
    tiny.write_jsonl(folder / "pool.jsonl", [*tiny.rows(2, "more"), *tiny.rows(4)[1:]])
    run = tiny.run_job(job_file, *wide)
    cli("pull", folder / "store", "--out", folder / "out", "--checkpoints")
    for name in ("ckpt_epoch1", "ckpt_epoch2"):
        new, targets = (
            oracle.features(
                tiny_model(), folder / "out/warmup" / name, rows.rows([0, 1]), pool=rows is run.pool
            )
            for rows in (run.pool, run.rows(run.scored_keys()[0]))
        )
        for method in run.job.methods:
            found = [by_id(run, method)[f"more-00{n}"]["per_checkpoint"][name].popitem()[1] for n in (0, 1)]
            exact = torch.cosine_similarity(new[method], targets[method].mean(0)[None])
            assert found == pytest.approx(exact.tolist(), abs=5e-3)


def test_a_pool_edited_before_the_warmup_ranks_as_in_a_new_store(job_file, tmp_path):
    tiny.run_job(job_file, until="prepare")
    tiny.write_jsonl(tmp_path / "pool.jsonl", tiny.rows(8)[2:])
    edited, fresh = tiny.run_job(job_file), tiny.run_job(job_file, "store=fresh")
    assert tiny.score_bytes(edited) == tiny.score_bytes(fresh)
    assert rows_computed(edited) == 2 * 6
    assert not json.loads(edited.store.get("results/skills/bm25/scores/diagnostics.json"))[
        "warmup_of_another_pool"
    ]


@pytest.mark.sweep
def test_killed_at_every_write_an_edit_of_the_pool_resumes_to_the_same_bytes(finished_job, writes):
    folder = finished_job.parent
    tiny.write_jsonl(folder / "pool.jsonl", [*tiny.rows(11), *tiny.rows(1, "more")])
    shutil.copytree(folder / "store", folder / "clean")
    finished_job.write_text(finished_job.read_text() + "methods: combined\n")
    writes.clear()
    clean = tiny.score_bytes(tiny.run_job(finished_job, "store=clean"), "combined")
    for boundary in range(len(writes)):
        store = [f"store={shutil.copytree(folder / 'store', folder / f'killed-{boundary}')}"]
        process = killing.start(killing.run_until_killed, finished_job, store, boundary)
        assert killing.wait(process) == -signal.SIGKILL
        assert tiny.score_bytes(tiny.run_job(finished_job, *store), "combined") == clean
