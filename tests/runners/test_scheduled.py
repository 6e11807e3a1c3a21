"""`lessjob stage` under a scheduler, and what `status` can tell of it."""

import json
import time
from types import SimpleNamespace

import pytest

from lessjob import log
from lessjob.errors import LessjobError
from lessjob.runners import notes, scheduling
from lessjob.stages import STAGE_NAMES
from lessjob.store import open_store
from tests import tiny
from tests.curation.conftest import Lab


def test_shards_run_as_a_slurm_array(finished_job, cli, monkeypatch):
    there = "store=arrayed"
    tiny.run_job(finished_job, there, until="warmup")

    def array(tasks, *options):
        monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", str(len(tasks)))
        for task in tasks:
            monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
            yield cli("stage", "gradients", finished_job, f"--set={there}", *options)

    (only,) = array([3])
    assert "gradients has 4 units left. Use an array of 0-3" in only.stderr
    assert [unit.index for unit in tiny.missing(tiny.open_run(finished_job, there), "gradients")] == [0, 1, 2]
    assert [task.exit_code for task in array([2, 0, 1], "--of=2")] == [2, 0, 0]
    assert not tiny.missing(tiny.open_run(finished_job, there), "gradients")
    assert tiny.score_bytes(tiny.run_job(finished_job, there)) == tiny.score_bytes(
        tiny.open_run(finished_job)
    )


def test_an_array_shares_out_a_curation_s_shards(tmp_path, cli, monkeypatch):
    path, done = Lab(tmp_path, SimpleNamespace(url="http://127.0.0.1:1")).write(rows=10, shards=5), []
    monkeypatch.setattr("lessjob.stages.curate.run_shard", lambda _, shard: done.append(shard))
    for options in (["--index=0", "--of=2"], ["--index=1", "--of=2"], ["--index=1"]):
        assert cli("stage", "curate", path, *options).exit_code == 0
    assert done == [0, 2, 4, 1, 3, 1]


@pytest.mark.parametrize(
    ("name", "value", "index"),
    [
        ("PBS_ARRAY_INDEX", "4", 4),
        ("SGE_TASK_ID", "4", 3),
        ("SGE_TASK_ID", "undefined", 0),
        ("LSB_JOBINDEX", "0", 0),
    ],
)
def test_other_schedulers_indexes_count_from_0(monkeypatch, name, value, index):
    monkeypatch.setenv(name, value)
    assert scheduling.task_index() == index


def test_a_stage_that_is_run_too_early_names_the_one_it_needs(job_file, cli):
    def needed(stage):
        result = cli("stage", stage, job_file)
        assert result.exit_code == 3, stage
        return [
            name for name in STAGE_NAMES if f"Run the {name} stage" in result.stderr.partition("error: ")[2]
        ]

    for stage in ("warmup", "gradients", "targets", "activations", "score", "explain"):
        assert needed(stage) == ["prepare"], stage
    tiny.run_job(job_file, until="prepare")
    for stage in ("gradients", "targets", "score", "explain"):
        assert needed(stage) == ["warmup"], stage


def test_a_pod_that_is_always_evicted_before_it_commits_stops(job_file, cli, monkeypatch):
    monkeypatch.setenv("LESSJOB_EVICTIONS", "10")
    result = cli("stage", "prepare", job_file)
    assert (result.exit_code, "kubernetes.stages.prepare.resources.requests" in result.stderr) == (3, True)


def test_status_gives_a_failure_until_its_unit_is_tried_again(job_file, cli):
    tiny.run_job(job_file, until="prepare")
    cli("stage", "gradients", job_file, "--index=1")
    assert "gradients 1 failed at" in cli("status", job_file).stdout
    (failure,) = json.loads(cli("status", job_file, "--json").stdout)["failed"]
    assert "Run the warmup stage first" in failure["message"]
    with notes.noting(tiny.open_run(job_file).store, "gradients 1"):
        assert "failed" not in cli("status", job_file).stdout


def test_status_says_what_a_run_waits_for_and_when_its_controller_fell_silent(job_file, cli, monkeypatch):
    store = tiny.run_job(job_file, until="prepare").store
    monkeypatch.setattr(notes, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(notes, "current_waits", lambda: [log.Waiting("waiting for the hub: 429", 0)])
    with notes.noting(store, notes.CONTROLLER):
        while not notes.read_notes(store):
            time.sleep(0.01)
        assert (
            "the controller: since 1970-01-01 00:00:00 UTC, waiting for the hub"
            in cli("status", job_file).stdout
        )
        monkeypatch.setattr(notes, "SILENT_SECONDS", 0)
        assert "the controller has been silent since" in cli("status", job_file).stdout
    assert not notes.read_notes(store)


def test_a_mistyped_location_gets_no_note(tmp_path):
    with pytest.raises(LessjobError), notes.noting(open_store(str(tmp_path / "typo")), notes.CONTROLLER):
        raise LessjobError("The store has no commits.")
    assert not (tmp_path / "typo").exists()
