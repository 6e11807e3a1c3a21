"""No output replaces an input or becomes one, and a failed write changes nothing."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import lessjob
from lessjob.errors import EXIT_FATAL, EXIT_RETRYABLE, JobError, LessjobError
from tests import tiny


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def _ranked_project(tmp_path_factory, tiny_model):
    directory = tmp_path_factory.mktemp("project")
    shutil.copytree(tiny_model(), directory / "model")
    job = tiny.write_job(
        directory, {"name": "./model"}, methods=["bm25"], pool=["data/**/*.jsonl", "extra/*.json"]
    )
    for name in ("data", "extra", "elsewhere"):
        (directory / name).mkdir()
    (directory / "pool.jsonl").rename(directory / "data/pool.jsonl")
    (directory / "extra/more.json").write_text(json.dumps(tiny.rows(2, "more")))
    (directory / "job.json").write_text(json.dumps(yaml.safe_load(job.read_text())))
    tiny.run_job(job)
    return directory


@pytest.fixture
def project(_ranked_project, tmp_path, monkeypatch):
    """A moved copy of a ranked project, as the working directory, with links into and out of its inputs."""
    directory = shutil.copytree(_ranked_project, tmp_path / "project [1]")
    monkeypatch.chdir(directory)
    (directory / "symlink.jsonl").symlink_to("data/pool.jsonl")
    (directory / "hardlink.jsonl").hardlink_to(directory / "data/pool.jsonl")
    (directory / "alias").symlink_to("data")
    (directory / "data/mounted").symlink_to("../elsewhere")
    (directory / "data/dangling.jsonl").symlink_to("../future.jsonl")
    (directory / "trap.provenance.json").symlink_to("targets.jsonl")
    return directory


@pytest.mark.parametrize(
    "output",
    [
        "data/pool.jsonl",
        "data/clean.jsonl",
        "data/new/deeper/clean.jsonl",
        "elsewhere/../data/clean.jsonl",
        "targets.jsonl",
        "symlink.jsonl",
        "hardlink.jsonl",
        "alias/clean.jsonl",
        "elsewhere/clean.jsonl",
        "future.jsonl",
        "extra/clean.jsonl",  # its provenance file would match extra/*.json
        "trap.jsonl",
        "job.json",
        "model/config.json",
        "model/clean.jsonl",
        "store/objects/clean.jsonl",
    ],
)
def test_select_refuses_an_input(project, cli, output):
    files = read_tree(project)
    result = cli("select", "job.json", "--top", 2, "--out", output)
    assert (result.exit_code, read_tree(project)) == (EXIT_FATAL, files)
    assert "among the" in result.stderr


@pytest.mark.parametrize("output", ["data/clean.csv", "data/.hidden/clean.jsonl", "extra/deeper/clean.jsonl"])
def test_select_accepts_what_no_pattern_matches(project, cli, output):
    for top in (2, 3):
        assert cli("select", "job.yaml", "--top", top, "--out", output).exit_code == 0
    assert len(lessjob.load("job.yaml").scores()["less_id"]) == 14


@pytest.mark.parametrize("output", ["data/pool.jsonl", "targets.jsonl", "job.json"])
def test_a_moved_store_protects_the_inputs_that_moved_with_it(project, output):
    files = read_tree(project)
    with pytest.raises(JobError, match="inputs"):
        lessjob.select("store", 2).write(output)
    assert read_tree(project) == files


def test_inputs_that_a_notebook_or_an_override_replaces_stay_protected(project):
    run = lessjob.load("job.yaml")
    run.score(tiny.rows(2, "notebook"))
    with pytest.raises(JobError, match=r"targets\.jsonl"):
        run.select(2, target="notebook").write("targets.jsonl")
    shutil.copytree("data", "copy", ignore=shutil.ignore_patterns("dangling*"))
    with pytest.raises(JobError, match="inputs"):
        lessjob.select("job.yaml", 2, overrides=["pool=[copy/pool.jsonl, extra/more.json]"]).write(
            "data/a.jsonl"
        )


@pytest.mark.parametrize(
    "arguments",
    [
        ("pull", "job.yaml", "--out", "data"),
        ("pull", "job.yaml", "--out", "elsewhere/pulled"),
        ("run", "job.yaml", "--set", "store=data/store"),
        ("plan", "job.yaml", "--set", "store=alias/store"),
        ("run", "job.yaml", "--set", "pool=['**/*.jsonl']"),
        ("push", "job.yaml", "--out", "extra/values.json", "--set", "store=s3://bucket/run"),
        ("push", "job.yaml", "--out", "model/config.json", "--set", "store=s3://bucket/run"),
    ],
)
def test_other_commands_refuse_an_input(project, cli, arguments):
    files = read_tree(project)
    result = cli(*arguments)
    assert (result.exit_code, read_tree(project)) == (EXIT_FATAL, files)
    assert "among the job's inputs" in result.stderr


def test_pull_does_not_replace_an_input_with_a_converted_set(project, cli):
    (project / "sets").mkdir()
    targets = (project / "targets.jsonl").rename(project / "sets/targets.skills.jsonl")
    content = targets.read_bytes()
    override = "targets.skills=sets/targets.skills.jsonl"
    assert cli("pull", "job.yaml", "--out", ".", "--features", "--set", override).exit_code == EXIT_FATAL
    assert targets.read_bytes() == content


def test_imported_checkpoints_are_protected(finished_job, cli, monkeypatch):
    monkeypatch.chdir(finished_job.parent)
    cli("pull", "job.yaml", "--out", "out", "--checkpoints")
    job = yaml.safe_load(finished_job.read_text())
    job |= {"store": "imported", "warmup": {"from": "out/warmup/ckpt_*"}, "methods": ["bm25"]}
    del job["lora"]
    finished_job.write_text(yaml.safe_dump(job))
    tiny.run_job(finished_job)
    files = read_tree(finished_job.parent / "out")
    for output in ("out/warmup/ckpt_epoch1/adapter_config.json", "out/warmup/ckpt_epoch9/train.jsonl"):
        assert cli("select", "job.yaml", "--top", 2, "--out", output).exit_code == EXIT_FATAL
    assert read_tree(finished_job.parent / "out") == files


@pytest.mark.parametrize("failing_write", [1, 2])
def test_a_full_disk_leaves_the_earlier_rows_and_provenance(project, monkeypatch, failing_write):
    lessjob.select("job.yaml", 2).write("out/train.jsonl")
    files, selection, descriptors = read_tree(project / "out"), lessjob.select("job.yaml", 5), []

    def fail_fsync(descriptor):
        descriptors.append(descriptor)
        if len(descriptors) == failing_write:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(LessjobError, match="No space"):
        selection.write("out/train.jsonl")
    assert read_tree(project / "out") == files


def test_standard_output_is_refused_without_a_traceback(project):
    command = [sys.executable, "-m", "lessjob", "select", "job.yaml", "--top", "2", "--out", "/dev/stdout"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, "Traceback" in result.stderr) == (EXIT_FATAL, "", False)


def test_a_full_standard_output_is_an_error_without_a_traceback(project):
    command = [sys.executable, "-m", "lessjob", "status", "store"]
    with Path("/dev/full").open("wb") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (EXIT_RETRYABLE, 1)


def test_a_curation_refuses_a_store_that_its_sources_pattern_matches(tmp_path, cli):
    curation = {"name": "c", "store": "data/release", "rows": 2, "sources": "data/**/*.jsonl"}
    (tmp_path / "curate.yaml").write_text(yaml.safe_dump(curation))
    result = cli("curate", tmp_path / "curate.yaml", "--dry-run")
    assert (result.exit_code, "among the job's inputs" in result.stderr) == (EXIT_FATAL, True)
