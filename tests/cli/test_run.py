"""The commands, and the local runner with its real worker processes."""

import json
import subprocess
import sys
import time

import psutil
import pytest
from safetensors.torch import load_file

from lessjob.bundled import bundled
from lessjob.checks import fitting
from lessjob.compute.loading import load_checkpoint
from lessjob.runners.local import gpu_places, run_locally
from lessjob.stages.table import stages_of
from tests import loopback, oracle, tiny

LESSJOB = [sys.executable, "-m", "lessjob"]


@pytest.mark.sweep
def test_run_killed_outright_takes_its_worker_along_and_resumes(job_file, cli, tmp_path):
    recipe = ["warmup.batchSize=1", "warmup.fraction=1", "saveEverySeconds=0"]
    command = [*LESSJOB, "run", str(job_file), *(f"--set={change}" for change in recipe)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as runner:
        while not (tmp_path / "store/commits/warmup/000001.json").exists():
            assert runner.poll() is None
            time.sleep(0.01)
        (worker,) = psutil.Process(runner.pid).children()
        runner.kill()
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.05)
    assert not json.loads(cli("status", tmp_path / "store", "--json").stdout)["finished"]

    resumed = subprocess.run(
        [command[0], "-X", "importtime", *command[1:]], capture_output=True, text=True, check=True
    )
    clean = tiny.run_job(job_file, *recipe, "store=clean")
    assert tiny.score_bytes(tiny.open_run(job_file, *recipe)) == tiny.score_bytes(clean)
    assert "Best rows for sums" in resumed.stdout
    assert f"Files: {tmp_path}/store/results/skills/" in resumed.stdout
    assert " torch\n" not in resumed.stderr


@pytest.mark.sweep
def test_two_workers_train_together_and_share_the_shards(job_file):
    """As two GPUs would. Three rows a step don't divide evenly, and dropout is on."""
    alone = tiny.run_job(job_file, "warmup.batchSize=3", "store=alone")
    team = tiny.open_run(job_file, "warmup.batchSize=3")
    run_locally(team, stages_of(team.job, "score"), places=[{"WORKER": "0"}, {"WORKER": "1"}])
    ours, theirs = (load_checkpoint(run.store, run.checkpoint(2)) for run in (team, alone))
    assert 0 < oracle.relative_error(oracle.joined(ours.adapter), oracle.joined(theirs.adapter)) < 1e-4
    ours, theirs = (
        {line["less_id"]: line["score_max"] for line in tiny.score_lines(run)} for run in (team, alone)
    )
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_each_worker_gets_its_own_gpus_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-ab,7")
    assert [place["CUDA_VISIBLE_DEVICES"] for place in gpu_places([[0, 1], [2, 3]])] == ["4,5", "GPU-ab,7"]
    assert gpu_places([]) == gpu_places([[0, 1]]) == [{}]


def test_stage_by_stage_as_pods_do(job_file, cli, monkeypatch, tmp_path):
    early = cli("stage", "warmup", job_file)
    assert (early.exit_code, "Run the prepare stage first" in early.stderr) == (3, True)
    for stage in ("prepare", "warmup"):
        assert cli("stage", stage, job_file).exit_code == 0
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "2")
    assert cli("stage", "gradients", job_file).exit_code == 0
    assert "already finished" in cli("stage", "gradients", job_file).stderr
    assert "indexes 0 to 3" in cli("stage", "gradients", job_file, "--index", 4).stderr

    gradients = json.loads(cli("status", job_file, "--json").stdout)["stages"]["gradients"]["units"]
    assert [(unit["done"], unit["total"]) for unit in gradients] == [(0, 6), (0, 6), (6, 6), (0, 6)]
    shown = cli("status", job_file).stdout
    assert "epoch 2 shard 0 finished 6/6 rows" in " ".join(shown.split())
    assert cli("status", tmp_path / "store").stdout == shown
    assert_one_line(cli("status", job_file, "--set", "seed=9"), "seed (was 0, now 9)")

    assert cli("pull", job_file, "--out", tmp_path / "out", "--checkpoints").exit_code == 0
    folder = tmp_path / "out/warmup/ckpt_epoch2"
    adapter, adam = (load_file(folder / f"{name}.safetensors") for name in ("adapter_model", "adam"))
    assert adam.keys() == {f"{name}.{moment}" for name in adapter for moment in ("exp_avg", "exp_avg_sq")}
    assert json.loads((folder / "meta.json").read_text()).keys() == {"epoch", "step", "lr_mean", "loss"}


def test_pull_copies_the_results_and_verify_names_an_altered_copy(job_file, cli, tmp_path):
    run = tiny.run_job(job_file)
    assert cli("pull", job_file, "--out", tmp_path / "out").exit_code == 0
    for entry in run.store.list("results"):
        assert (tmp_path / "out" / entry.key).read_bytes() == run.store.get(entry.key)
    assert "is intact" in cli("verify", job_file).stdout
    run.store.put("results/skills/infadam/rankings/by_min.txt", b"edited")
    checked = cli("verify", job_file)
    assert (checked.exit_code, "by_min.txt was altered" in checked.stdout) == (3, True)


def test_the_summary_shows_rows_text_without_obeying_it(in_process, job_file, cli, tmp_path):
    pool = tiny.rows(3)
    pool[0]["messages"][0]["content"] = "\x1b[2J[red]x\nAdd 1"
    tiny.write_jsonl(tmp_path / "pool.jsonl", pool)
    tiny.run_job(job_file)
    shown = cli("run", job_file).stdout
    assert "[2J[red]x Add 1" in shown
    assert "\x1b" not in shown


def assert_one_line(result, message):
    assert (result.exit_code, result.stdout) == (3, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("lora.rank=8", "unknown key lora.rank"),
        ("targets.skills=typo.jsonl", "typo.jsonl: no such file"),
        ("pool=typo.jsonl", "typo.jsonl: no such file"),
        ("store=s3://no-such-bucket/run", "there is no bucket no-such-bucket"),
        ("store=pool.jsonl/run", "Not a directory"),
        ("model.name=./typo", "has no config.json"),
    ],
)
def test_a_mistake_gets_one_line_and_the_fatal_exit_code(change, message, job_file, cli, bucket):
    assert_one_line(cli("run", job_file, "--set", change), message)


def test_a_job_file_may_be_a_pipe(job_file):
    piped = json.dumps(tiny.open_run(job_file).job.to_values())
    shown = subprocess.check_output([*LESSJOB, "status", "/dev/stdin"], input=piped, text=True)
    assert shown.startswith("tiny in ")


def test_a_curation_file_is_sent_to_its_own_command(cli):
    assert_one_line(cli("run", bundled("jobs") / "curate.yaml"), "Use `lessjob curate`")


def test_wrong_credentials_get_one_line(job_file, cli, monkeypatch):
    with loopback.serving(lambda request: request.reply(403, loopback.s3_error("InvalidAccessKeyId"))) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        assert_one_line(cli("run", job_file, "--set", "store=s3://bucket/run"), "credentials were rejected")


def test_status_shows_names_without_obeying_them(job_file, cli):
    shown = cli("status", job_file, "--set", r'name="a\e]0;title\a"').stdout
    assert shown.startswith("a ]0;title  in ")


def test_a_large_pool_gets_a_worker_for_each_core_that_memory_and_the_shards_allow(finished_job, monkeypatch):
    run = tiny.open_run(finished_job)
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    monkeypatch.setattr(fitting.devices, "free_memory", lambda _: 64 << 30)
    assert fitting.cpu_threads(run) == [8]
    monkeypatch.setattr(fitting, "_WORTH_MORE_WORKERS", 100)
    assert fitting.cpu_threads(run) == [4, 4]
    monkeypatch.setattr(fitting.devices, "free_memory", lambda _: 3 << 30)
    assert fitting.cpu_threads(run) == [8]
