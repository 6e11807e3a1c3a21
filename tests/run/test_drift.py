"""A store whose pool has drifted ranks as a new store does, and a small edit costs only its new rows."""

import json
import shutil
import signal

import pytest

import lessjob
from tests import killing, tiny
from tests.formats.test_formats import unpack

pytestmark = pytest.mark.usefixtures("in_process")

METHODS = ("combined", "activations", "whitened", "infadam", "bm25")


@pytest.fixture
def rank_pool(cli):
    """`rank_pool(job_file, rows, *overrides)` writes the pool and runs the job up to its scores."""

    def rank(job_file, rows, *overrides):
        if rows:
            tiny.write_jsonl(job_file.parent / "pool.jsonl", rows)
        result = cli("run", job_file, "--until=score", *(f"--set={override}" for override in overrides))
        assert result.exit_code == 0, result.stderr

    return rank


def read_scores(store, methods=METHODS):
    return [(store / f"results/skills/{method}/scores/scores.jsonl").read_bytes() for method in methods]


def count_remaining_work(cli, job_file):
    """Return the rows or steps that `plan` lists for each stage that has any left."""
    section = cli("plan", job_file).stdout.partition("Work left\n")[2].partition("\n\n")[0]
    return {line.split()[0]: int(line.split()[-2]) for line in section.splitlines() if "," in line}


@pytest.mark.parametrize(
    "rows", [tiny.rows(24), tiny.rows(6), tiny.rows(8, "unrelated")], ids=["grown", "shrunk", "unrelated"]
)
def test_a_drifted_pool_gets_the_scores_of_a_new_store_at_the_planned_cost(
    rows, finished_job, rank_pool, cli
):
    directory, original_scores = finished_job.parent, read_scores(finished_job.parent / "store")
    tiny.write_jsonl(directory / "pool.jsonl", rows)
    remaining = count_remaining_work(cli, finished_job)
    expected = {
        "warmup": 2 * len(rows[::4]),
        "gradients": 2 * len(rows),
        "targets": 10,
        "activations": len(rows),
    }
    assert {stage: remaining[stage] for stage in expected} == expected

    rank_pool(finished_job, rows)
    rank_pool(finished_job, rows, "store=new")
    assert read_scores(directory / "store") == read_scores(directory / "new")
    assert cli("verify", finished_job).exit_code == 0

    tiny.write_jsonl(directory / "pool.jsonl", tiny.rows(12))
    assert count_remaining_work(cli, finished_job).keys() <= {"score", "explain"}
    rank_pool(finished_job, None)
    assert read_scores(directory / "store") == original_scores


def test_small_edits_cost_their_new_rows_until_their_drift_adds_up(job_file, rank_pool, cli):
    job_file.write_text(job_file.read_text() + "methods: [activations]\n")
    rank_pool(job_file, tiny.rows(20))
    for row_count, expected_cost in ((22, 2), (24, 2), (26, 2), (28, 28), (30, 2)):
        tiny.write_jsonl(job_file.parent / "pool.jsonl", tiny.rows(row_count))
        assert count_remaining_work(cli, job_file)["activations"] == expected_cost
        rank_pool(job_file, None)


def test_copies_of_one_row_count_as_drift(finished_job, cli):
    copies = [tiny.rows(1)[0] | {"id": f"copy-{index}"} for index in range(12)]
    tiny.write_jsonl(finished_job.parent / "pool.jsonl", [*tiny.rows(12), *copies])
    assert count_remaining_work(cli, finished_job)["activations"] == 24


def test_each_statistic_is_refitted_by_its_own_drift(job_file, rank_pool, cli):
    rank_pool(job_file, tiny.rows(10), "methods=[activations]")
    rank_pool(job_file, tiny.rows(13))
    tiny.write_jsonl(job_file.parent / "pool.jsonl", tiny.rows(14))
    remaining = count_remaining_work(cli, job_file)
    assert (remaining["activations"], remaining["gradients"], "warmup" in remaining) == (14, 2, False)


def test_stages_run_one_by_one_refit_and_the_new_warmup_is_the_one_exported(finished_job, rank_pool, cli):
    directory = finished_job.parent
    borrower = ("store=borrower", "warmup={from: store}", "lora=null", "methods=[whitened]")
    rank_pool(finished_job, None, *borrower)
    tiny.write_jsonl(directory / "other.jsonl", tiny.rows(6, "other"))
    for stage in ("prepare", "warmup", "gradients", "targets", "activations", "score", "explain"):
        assert cli("stage", stage, finished_job, "--of=1", "--set=pool=other.jsonl").exit_code == 0
    rank_pool(finished_job, None, *borrower)  # it still matches the first warmup
    rank_pool(finished_job, None, *borrower, "store=new-borrower", "pool=other.jsonl")
    rank_pool(finished_job, None, "store=new", "pool=other.jsonl")
    assert read_scores(directory / "store") == read_scores(directory / "new")
    assert read_scores(directory / "new-borrower", ["whitened"]) == read_scores(
        directory / "new", ["whitened"]
    )

    adapters = set()
    for store in ("store", "new"):
        cli("pull", directory / store, "--out", directory / "out", "--checkpoints")
        adapters.add((directory / "out/warmup/ckpt_epoch2/adapter_model.safetensors").read_bytes())
    assert len(adapters) == 1


def test_imported_moments_are_kept_and_fitted_ones_are_refitted(finished_job, rank_pool, cli):
    directory = finished_job.parent
    cli("pull", finished_job, "--out", directory / "out", "--checkpoints")
    checkpoint, methods = directory / "out/warmup/ckpt_epoch2", "methods=[whitened]"
    adapter = shutil.copytree(checkpoint, directory / "adapter", ignore=shutil.ignore_patterns("adam.*"))
    with_moments = ("store=moments", f"warmup.from={checkpoint}", methods)
    without_moments = ("store=fitted", f"warmup.from={adapter}", methods)
    for overrides in (with_moments, without_moments):
        rank_pool(finished_job, tiny.rows(3), *overrides)
    rank_pool(finished_job, tiny.rows(8), *without_moments, "store=new")

    planned = cli("plan", finished_job, *(f"--set={override}" for override in with_moments)).stdout
    assert "gradients 2 of 2 units, 5 rows" in " ".join(planned.split())
    shutil.rmtree(adapter)
    rank_pool(finished_job, None, *without_moments)
    assert read_scores(directory / "fitted", ["whitened"]) == read_scores(directory / "new", ["whitened"])


def test_a_pool_that_was_stored_with_stale_statistics_is_refitted(tmp_path, rank_pool, cli, writes):
    directory = unpack("v2-drifted", tmp_path)
    job_file, store = directory / "job.yaml", directory / "store"
    stale_scores = read_scores(store)
    assert json.loads(cli("status", store, "--json").stdout)["finished"]
    assert len(lessjob.select(store, 2).ids) == 2
    assert cli("select", job_file, "--top=2", "--out", tmp_path / "out.jsonl").exit_code == 3

    rank_pool(job_file, None)
    rank_pool(job_file, None, "store=new")
    assert read_scores(store) == read_scores(directory / "new") != stale_scores
    writes.clear()
    rank_pool(job_file, None)
    assert not writes


@pytest.mark.sweep
def test_killed_at_every_write_a_refit_resumes_to_the_same_bytes(finished_job, rank_pool, cli, writes):
    directory = finished_job.parent
    shutil.copytree(directory / "store", directory / "clean")
    writes.clear()
    rank_pool(finished_job, tiny.rows(4), "store=clean")
    for boundary in [index for index, (_, key) in enumerate(writes) if not key.startswith("results/")]:
        store = shutil.copytree(directory / "store", directory / f"killed-{boundary}")
        process = killing.start(killing.run_until_killed, finished_job, [f"store={store}"], boundary)
        assert killing.wait(process) == -signal.SIGKILL
        rank_pool(finished_job, None, f"store={store}")
        assert read_scores(store) == read_scores(directory / "clean")
        assert cli("verify", store).exit_code == 0
