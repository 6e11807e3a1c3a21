import signal
import tempfile
from pathlib import Path

import pytest

from lessjob.checks.verify import verify_store
from lessjob.method import memory
from lessjob.method.training import Trainer
from lessjob.store.chain import live, read_chain
from lessjob.store.layout import ADAPTER
from tests import killing, tiny


@pytest.fixture
def job_file(tmp_path, tiny_model):
    """Two epochs of two steps with dropout on, saved at every step and batch; the pool takes two batches."""
    job = tiny.write_job(
        tmp_path, tiny_model(), features={"shards": 1}, saveEverySeconds=0, warmup={"fraction": 0.8}
    )
    pool = tiny.rows(5)
    pool[0]["messages"][0]["content"] += " please" * 12
    tiny.write_jsonl(tmp_path / "pool.jsonl", pool)
    tiny.write_jsonl(tmp_path / "targets.jsonl", tiny.rows(2, "target"))
    return job


def kill(job_file, overrides, writes, prefix="", torn=False):
    process = killing.start(killing.run_until_killed, job_file, overrides, writes, prefix, torn)
    assert killing.wait(process) == -signal.SIGKILL


def scores(run):
    return [tiny.score_bytes(run, method) for method in run.job.methods]


def assert_tidy(run):
    chains = [read_chain(run.store, chain) for chain in run.heads]
    kept = {file.key for chain in chains for commit in live(chain) for file in commit.files.values()}
    assert {entry.key for entry in run.store.list("objects")} == kept
    assert not verify_store(run.store).faults


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(4))
def test_killed_at_every_write_a_job_resumes_to_the_same_bytes(part, job_file, writes):
    # test_activations.py does the same for that stage.
    job_file.write_text(job_file.read_text() + "methods: [whitened, infadam]\n")
    clean = tiny.run_job(job_file)
    assert clean.heads["gradients/epoch1/shard0"].number > 0, "no kill would land in the middle of a pass"
    # The probe's writes change nothing once it exists, so a kill there is a kill at the write after.
    boundaries = [n for n, (_, key) in enumerate(writes) if key != "lessjob-store" or n < 2]
    for boundary in boundaries[part::4]:
        store = [f"store=killed-{boundary}"]
        kill(job_file, store, boundary, torn=bool(boundary % 2))
        resumed = tiny.run_job(job_file, *store)
        assert scores(resumed) == scores(clean), f"killed at {writes[boundary]}"
        assert_tidy(resumed)


def test_killed_again_and_again_on_s3_a_job_gives_the_bytes_of_a_clean_local_one(job_file, bucket):
    store = [f"store={bucket}/run"]
    for writes, prefix in [
        (2, "objects/prepare"),
        (0, "commits/warmup"),
        (1, "commits/warmup"),
        (8, "objects/warmup"),
        (1, "commits/gradients"),
        (0, "commits/scores"),
        (3, "results"),
    ]:
        kill(job_file, store, writes, prefix)
    resumed = tiny.run_job(job_file, *store)
    assert scores(resumed) == scores(tiny.run_job(job_file))
    assert_tidy(resumed)


def test_a_second_kill_before_any_new_save_loses_nothing(job_file, monkeypatch):
    kill(job_file, [], 3, "commits/warmup")
    kill(job_file, [], 0, "commits/warmup")
    apply, steps = Trainer.apply_gradients, []
    monkeypatch.setattr(
        Trainer, "apply_gradients", lambda self, *a: steps.append(self.step) or apply(self, *a)
    )
    tiny.run_job(job_file, until="warmup")
    assert steps == [3]


def test_committed_features_are_not_made_again(job_file, monkeypatch):
    kill(job_file, [], 1, "commits/gradients")
    committed = tiny.open_run(job_file).heads["gradients/epoch1/shard0"].done
    batch_at, rows = memory.batch_at, []
    monkeypatch.setattr(
        memory, "batch_at", lambda *arguments: rows.extend(batch := batch_at(*arguments)) or batch
    )
    tiny.run_job(job_file, until="gradients")
    assert committed > 0
    assert len(rows) == 2 * 5 - committed


@pytest.mark.parametrize(
    ("stage", "where", "hangs", "kept"),
    [
        ("warmup", "lessjob.method.training.Trainer.apply_gradients", False, 2),
        ("warmup", "lessjob.method.training.Trainer.apply_gradients", True, 0),
        ("gradients", "lessjob.method.features.Featurer.launch_batch", False, 2),
        ("activations", "lessjob.method.windows.extremes", False, 2),
    ],
)
def test_sigterm_keeps_the_work_so_far_unless_that_takes_too_long(
    stage, where, hangs, kept, tmp_path, tiny_model
):
    """Each row is a batch, and no commit is due. With a control, `activations` has two chains to commit."""
    warmup = {"epochs": 1, "batchSize": 1, "fraction": 1}
    job_file = tiny.write_job(
        tmp_path, tiny_model(), features={"shards": 1}, warmup=warmup, maxSeqLen=1000, control="control.jsonl"
    )
    for row in (pool := tiny.rows(4)):
        row["messages"][0]["content"] += " please" * 120
    tiny.write_jsonl(tmp_path / "pool.jsonl", pool)
    tiny.write_jsonl(tmp_path / "control.jsonl", tiny.rows(2, "control"))
    tiny.run_job(job_file, until="warmup" if stage == "gradients" else "prepare")

    assert killing.wait(killing.start(killing.stage_until_told, job_file, stage, where, hangs)) == 143
    assert tiny.units(tiny.open_run(job_file), stage)[0].done == kept
    assert scores(tiny.run_job(job_file)) == scores(tiny.run_job(job_file, "store=clean"))


def test_a_corrupt_rolling_save_costs_only_its_steps(job_file):
    clean = tiny.run_job(job_file, "store=clean")
    kill(job_file, [], 3, "commits/warmup")
    run = tiny.open_run(job_file)
    assert run.heads["warmup"].rolling
    run.store.put(run.heads["warmup"].files[ADAPTER].key, b"rotten")
    assert scores(tiny.run_job(job_file)) == scores(clean)


def test_rolling_saves_and_scratch_files_do_not_pile_up(job_file, monkeypatch, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    saves, scratch_files = [], []

    def look(operation, key):
        if operation == "create" and key.startswith("commits/warmup"):
            saves.append(len(list(Path(tmp_path, "store/objects/warmup").glob("*adam*"))))
            scratch_files.extend(path for path in scratch.rglob("*") if path.is_file())

    killing.watch_writes(monkeypatch.setattr, look)
    run = tiny.run_job(job_file, "warmup={epochs: 1, batchSize: 1, fraction: 1}", until="warmup")
    assert saves == [1, 2, 3, 3, 3]  # two, and the one being committed
    assert not scratch_files
    assert_tidy(run)
    assert len(list(Path(tmp_path, "store/objects/warmup").glob("*adam*"))) == 1


@pytest.mark.parametrize("on_s3", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_two_workers_on_one_index_make_one_sound_chain(on_s3, job_file, request):
    clean = tiny.run_job(job_file, "store=clean")
    if on_s3:
        store = f"store: {request.getfixturevalue('bucket')}"
        job_file.write_text(job_file.read_text().replace("store: store", store))
    for before, stage in (("prepare", "warmup"), ("warmup", "gradients")):
        tiny.run_job(job_file, until=before)
        line = killing.barrier(2)
        workers = [killing.start(killing.race, job_file, stage, line, budget) for budget in (1, 1024)]
        assert [killing.wait(worker) for worker in workers] == [0, 0]
    raced = tiny.run_job(job_file)
    assert_tidy(raced)
    ours, theirs = (
        {line["less_id"]: line["score_max"] for line in tiny.score_lines(run)} for run in (raced, clean)
    )
    assert ours == pytest.approx(theirs, abs=2e-4)  # Adam magnifies the rounding of tiny gradients
