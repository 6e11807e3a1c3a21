"""A store holds the features that its jobs need, and a unit reads no more of it than its own."""

import shutil
import signal

import pytest
import yaml
from safetensors.numpy import load, load_file

import lessjob
from lessjob.checks import verify
from lessjob.checks.verify import verify_store
from lessjob.results import features
from lessjob.run.requests import claim
from lessjob.scoring.pruning import prune
from lessjob.scoring.scorer import read_scores
from lessjob.stages.table import do_unit
from lessjob.store import FolderStore, layout
from lessjob.store.chain import Chain
from tests import killing, tiny


def stored(run):
    """The rows that the store holds of each method's pool features."""
    files = [load(run.store.get(key)) for key in run.store.keys("objects/gradients")]
    return {m: sum(len(file.get(m, ())) for file in files) for m in ("whitened", "infadam")}


def scores(run, method="whitened", name="skills"):
    return {line["less_id"]: line["per_subtask"] for line in tiny.score_lines(run, method, name)}


def test_only_a_jobs_methods_are_stored_and_another_can_be_added(finished_job, cli, tmp_path):
    whole = tiny.open_run(finished_job)
    run = tiny.run_job(finished_job, "store=lean", "methods=combined")
    assert stored(run) == {"whitened": 24, "infadam": 0}
    assert "gradients 4 of 4 units, 24 rows" in " ".join(
        cli("plan", finished_job, "--set=store=lean").stdout.split()
    )
    run = tiny.run_job(finished_job, "store=lean")
    assert stored(run) == stored(whole) == {"whitened": 24, "infadam": 24}
    for method in run.job.methods:
        assert tiny.score_bytes(run, method) == tiny.score_bytes(whole, method)
    assert lessjob.load(run.store.location).explain("row-003").to_dict() == (
        lessjob.load(finished_job).explain("row-003").to_dict()
    )
    pulled = []
    for store in (run.store, whole.store):
        cli("pull", store.location, "--out", tmp_path / "out", "--features")
        tensors = load_file(tmp_path / "out/features/ckpt_epoch2/pool-00000.safetensors")
        pulled.append({name: values.tolist() for name, values in tensors.items()})
    assert pulled[0] == pulled[1]


def test_by_default_a_row_takes_64_kib_and_scores_as_it_would_at_16_bits(job_file):
    job = yaml.safe_load(job_file.read_text())
    job_file.write_text(yaml.safe_dump(job | {"features": {}, "methods": ["whitened", "infadam"]}))
    run, finer = tiny.run_job(job_file), tiny.run_job(job_file, "store=finer", "features.bits=16")
    assert sum(entry.size for entry in run.store.list("objects/gradients")) // 12 >> 10 == 64
    for method in run.job.methods:
        found, expected = (
            read_scores(r, r.scored_keys()[0], method).checkpoints.cosines for r in (run, finer)
        )
        assert found == pytest.approx(expected, abs=3e-3)


def test_a_unit_reads_no_more_when_there_are_more_shards(job_file, monkeypatch):
    def reads(shards):
        options = [f"store=of-{shards}", f"features.shards={shards}", "warmup.epochs=1"]
        run = tiny.run_job(job_file, *options, until="warmup")
        do_unit(run, "gradients", 0)
        first = run.heads[layout.gradients(layout.POOL, 1, 0)]
        for number in range(2, shards):
            name = layout.gradients(layout.POOL, 1, number)
            Chain(run.store, name, inputs=first.inputs, settings=first.settings).commit(done=0, total=0)
        keys, get = [], FolderStore.get
        with monkeypatch.context() as patch:
            patch.setattr(FolderStore, "get", lambda store, key: keys.append(key) or get(store, key))
            claim(pod := tiny.open_run(job_file, *options), again=False)
            do_unit(pod, "gradients", 1)
        assert pod.finished(layout.gradients(layout.POOL, 1, 1))
        return len(keys)

    assert reads(40) == reads(3)


@pytest.fixture
def shrunk(finished_job, monkeypatch):
    """Of the first pool's 12 rows, 5 are left. One row is new, and the warmup is kept."""
    monkeypatch.setattr("lessjob.run.drift.MAX_DRIFT", 1)
    tiny.write_jsonl(finished_job.parent / "pool.jsonl", [*tiny.rows(5), *tiny.rows(1, "more")])
    tiny.run_job(finished_job)
    return finished_job


AGAIN = "targets.again=other.jsonl"


def test_prune_clears_the_rows_that_left_and_they_can_return(shrunk, cli):
    folder = shrunk.parent
    tiny.write_jsonl(folder / "other.jsonl", tiny.rows(2, "other"))
    shutil.copytree(folder / "store", folder / "whole")
    assert "Would clear" in cli("prune", shrunk, "--dry-run").stdout
    assert stored(tiny.open_run(shrunk))["whitened"] == 2 * 13
    assert "Cleared" in cli("prune", folder / "store").stdout
    assert stored(run := tiny.open_run(shrunk)) == {"whitened": 2 * 6, "infadam": 2 * 6}
    assert "nothing to clear" in cli("prune", shrunk).stdout
    assert not verify_store(run.store).faults

    for pool, rows in (([*tiny.rows(5), *tiny.rows(1, "more")], 6), (tiny.rows(12), 13)):
        tiny.write_jsonl(folder / "pool.jsonl", pool)
        run, whole = (tiny.run_job(shrunk, AGAIN, f"store={store}") for store in ("store", "whole"))
        assert stored(run)["whitened"] == 2 * rows
        expected = scores(whole, name="again")
        assert scores(run, name="again") == {k: pytest.approx(v, abs=1e-5) for k, v in expected.items()}
    cli("prune", shrunk)
    assert stored(tiny.open_run(shrunk))["whitened"] == 2 * 12
    assert not verify_store(run.store).faults


def test_prune_clears_a_dropped_methods_features_and_it_can_return(finished_job, cli):
    expected = scores(tiny.open_run(finished_job), "infadam")
    for attempt in range(2):  # first from the shared chain, and then from the method's own
        tiny.run_job(finished_job, "methods=[combined]")
        assert "Cleared" in cli("prune", finished_job.parent / "store").stdout
        assert "nothing to clear" in cli("prune", finished_job.parent / "store").stdout
        assert stored(tiny.open_run(finished_job)) == {"whitened": 2 * 12, "infadam": 0}

        targets = tiny.rows(5, "target", subtasks=True)
        tiny.write_jsonl(
            finished_job.parent / "other.jsonl", [row | {"id": f"{attempt}{row['id']}"} for row in targets]
        )
        run = tiny.run_job(finished_job, AGAIN)
        assert scores(run, "infadam", "again") == {k: pytest.approx(v, abs=1e-6) for k, v in expected.items()}
    assert not verify_store(run.store).faults


def test_prune_clears_the_features_of_a_superseded_warmup(finished_job, cli):
    expected = scores(tiny.open_run(finished_job))
    tiny.write_jsonl(finished_job.parent / "grown.jsonl", tiny.rows(18))
    tiny.run_job(finished_job, "pool=grown.jsonl")
    cli("prune", finished_job.parent / "store")
    assert stored(tiny.open_run(finished_job))["whitened"] == 2 * 18
    assert scores(tiny.run_job(finished_job)) == expected


def test_a_method_that_is_added_after_prune_is_pulled_with_the_right_rows(finished_job, cli, tmp_path):
    lean = ["store=lean", "methods=whitened"]
    tiny.run_job(finished_job, *lean)
    tiny.write_jsonl(finished_job.parent / "pool.jsonl", tiny.rows(12)[::2])
    prune(tiny.run_job(finished_job, *lean))
    pulled = []
    for store in ("lean", "store"):
        run = tiny.run_job(finished_job, f"store={store}", "methods=[whitened,infadam]")
        cli("pull", run.store.location, "--out", tmp_path / "out", "--features")
        tensors = load_file(tmp_path / "out/features/ckpt_epoch2/pool-00000.safetensors")
        pulled.append({name: values.tolist() for name, values in tensors.items()})
    assert pulled[0] == pulled[1]


@pytest.mark.parametrize("module", [features, verify])
def test_a_prune_at_work_disturbs_neither_pull_nor_verify(shrunk, cli, monkeypatch, tmp_path, module):
    name, waiting = "pool_passes" if module is features else "_broken_lineage", [tiny.open_run(shrunk)]
    original = getattr(module, name)

    def then_prune(*arguments):
        found = original(*arguments)  # the commits are known by now, and their files are not yet read
        assert not waiting or prune(waiting.pop())
        return found

    monkeypatch.setattr(module, name, then_prune)
    command = ["pull", shrunk, "--out", tmp_path, "--features"] if module is features else ["verify", shrunk]
    assert cli(*command).exit_code == 0
    assert not waiting


def test_a_pool_that_loses_no_row_to_prune_keeps_its_results(finished_job, cli):
    tiny.write_jsonl(finished_job.parent / "grown.jsonl", [*tiny.rows(12), *tiny.rows(1, "more")])
    assert not prune(tiny.run_job(finished_job, "pool=grown.jsonl"))
    assert tiny.open_run(finished_job).is_ranked


def test_prune_keeps_what_an_unfinished_job_and_the_last_finished_one_need(finished_job, cli):
    assert "nothing to clear" in cli("prune", finished_job).stdout
    tiny.write_jsonl(finished_job.parent / "pool.jsonl", tiny.rows(4))
    assert "isn't prepared" in cli("prune", finished_job).stderr
    tiny.run_job(finished_job, until="prepare")
    assert "nothing to clear" in cli("prune", finished_job).stdout
    assert stored(tiny.open_run(finished_job))["whitened"] == 2 * 12


@pytest.mark.sweep
def test_a_kill_at_any_write_of_prune_loses_nothing(shrunk, cli, writes):
    folder = shrunk.parent
    tiny.write_jsonl(folder / "other.jsonl", tiny.rows(2, "other"))
    shrunk.write_text(shrunk.read_text() + "methods: [whitened]\n")
    tiny.run_job(shrunk)
    shutil.copytree(folder / "store", folder / "clean")
    writes.clear()
    cli("prune", folder / "clean")
    count = len(writes)
    clean = scores(tiny.run_job(shrunk, AGAIN, "store=clean"), name="again")
    for boundary in range(count):
        store = f"store={shutil.copytree(folder / 'store', folder / f'killed-{boundary}')}"
        assert (
            killing.wait(killing.start(killing.prune_until_killed, shrunk, store, boundary))
            == -signal.SIGKILL
        )
        assert not verify_store(tiny.open_run(shrunk, store).store).faults
        cli("prune", shrunk, "--set", store)
        assert scores(run := tiny.run_job(shrunk, AGAIN, store), name="again") == clean
        assert stored(run) == {"whitened": 2 * 6, "infadam": 0}
