import json
import os
import shutil
import subprocess
import sys

import pytest
import transformers
from click.testing import CliRunner

from lessjob.checks.costs import estimate
from lessjob.checks.plan import make_plan
from lessjob.cli.main import lessjob
from lessjob.errors import EXIT_FATAL
from lessjob.method.model import skeleton
from lessjob.stages.table import do_unit
from lessjob.store import open_store
from tests import tiny
from tests.data.support import chat


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model()


def plan(job, *options, exit_code=0):
    result = CliRunner().invoke(lessjob, ["plan", str(job), *options], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def costs_of(job, *overrides):
    run = tiny.open_run(job, *overrides)
    made = make_plan(run, 0)
    return estimate(run, made, skeleton(made.folder))


def test_plan_reads_no_weights_and_writes_nothing(model, tmp_path, bucket):
    (shutil.copytree(model, tmp_path / "model") / "model.safetensors").write_text("not weights")
    job = tiny.write_job(tmp_path, tmp_path / "model")
    before = sorted(tmp_path.rglob("*"))
    output = plan(job)
    assert "subtasks of targets.skills: sums 2, shouts 2, lists 1" in output
    assert "gradients   4 of 4 units, 24 rows" in output
    assert "at an assumed 280 TFLOP/s" in output and "Worth a look" not in output
    plan(job, "--set", f"store={bucket}/run")
    assert (sorted(tmp_path.rglob("*")), open_store(bucket).list()) == (before, [])


def test_supervised_tokens_are_bracketed_and_users_text_cannot_drive_the_terminal(model, tmp_path):
    job = tiny.write_job(tmp_path, model)
    tiny.write_jsonl(tmp_path / "targets.jsonl", [chat("q\x1b[2J", "[red]é", "r", "b", subtask="\x1b]0;x")])
    output = plan(job)
    assert r"q\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦[red]é<|im_end|>⟧\n<|im_start|>user" in output
    assert r"\x1b]0;x 1" in output and "\x1b" not in output


def test_what_would_mislead_a_ranking_is_pointed_out(model, tmp_path):
    job = tiny.write_job(tmp_path, model, control="control.jsonl", maxSeqLen=40)
    thought = {"content": "a", "reasoning_content": "r"}
    pool = [chat("q", "a"), chat("q", "a"), chat("p", "z" * 99), chat("z" * 99, "a"), chat("t", thought)]
    tiny.write_jsonl(tmp_path / "pool.jsonl", pool)
    tiny.write_jsonl(
        tmp_path / "targets.jsonl",
        [chat("q", "a"), chat("q", "b"), chat("o", "c"), chat("n", "d", subtask="All.")],
    )
    tiny.write_jsonl(tmp_path / "control.jsonl", [chat("o", "c")])
    output = plan(job)
    for finding in (
        "pool: rows truncated to 40 tokens for gradients: 2",
        "that the template leaves out: 1",
        "pool: duplicates of an earlier row: 1 (pool.jsonl:2 = pool.jsonl:1)",
        "targets.skills: 2 of the 3 rows of subtask all repeat one prompt",
        "targets.skills: 'all' and 'All.' are separate subtasks",
        "targets.skills: rows that are also in pool: 1 (targets.jsonl:1 = pool.jsonl:",
        "targets.skills: rows whose prompt is also in pool: 1 (targets.jsonl:2 and",
        "control: rows that are also in targets.skills: 1",
    ):
        assert finding in output


def test_bad_rows_of_every_file_fail_the_plan_together_unless_skipped(model, tmp_path):
    job = tiny.write_job(tmp_path, model)
    for name in ("pool.jsonl", "targets.jsonl"):
        with (tmp_path / name).open("a") as file:
            file.write("{cut\n")
    for output in (plan(job, exit_code=EXIT_FATAL), plan(job, "--set", "badRows=skip")):
        assert "pool.jsonl:13: not valid JSON" in output and "targets.jsonl:6: not valid JSON" in output
    tiny.write_jsonl(tmp_path / "targets.jsonl", [chat("q")])
    output = plan(job, "--set", "badRows=skip", exit_code=EXIT_FATAL)
    assert "No usable row" in output and "left out targets.jsonl:1: no assistant turn" in output


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("lora.targetModules=[nope]", "no linear layer named nope"),
        ("pool=absent.jsonl", "no such file"),
        ("store=pool.jsonl/run", "ot a "),
        ("store={bucket}-absent/run", "there is no bucket"),
        ("model.name={bare}", "no .safetensors weights"),
    ],
)
def test_a_job_that_could_not_run_fails_the_plan(model, tmp_path, bucket, override, cause):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    override = override.format(bucket=bucket, bare=bare)
    assert cause in plan(tiny.write_job(tmp_path, model), "--set", override, exit_code=EXIT_FATAL)


def test_the_plan_agrees_with_the_run_and_shrinks_as_it_goes(model, tmp_path):
    job = tiny.write_job(tmp_path, model, features={"dim": 4096}, lora={"r": 32})
    first, before = plan(job), costs_of(job)
    run = tiny.run_job(job, until="warmup")
    do_unit(run, "gradients", 0)
    (tmp_path / "pool.jsonl").unlink()
    partway = plan(job)
    assert first.partition("LoRA")[0] in partway
    assert "gradients   3 of 4 units, 18 rows" in partway and "warmup " not in partway
    assert 0 < costs_of(job).gpu_hours(4, 1) < before.gpu_hours(4, 1)

    entries = tiny.run_job(job, until="explain").store.list()
    assert "Work left\n  none" in plan(job)
    for what, folder in {
        "pool features": "gradients/",
        "target features": "targets/",
        "checkpoints": "warmup/",
    }.items():
        stored = sum(
            entry.size for entry in entries if folder in entry.key and entry.key.endswith("safetensors")
        )
        assert before.storage[what] == pytest.approx(stored, rel=0.05), what
    by_row = [
        e for e in entries if e.key.startswith("results/") and e.key.endswith((".jsonl", ".txt", "tensors"))
    ]
    assert before.storage["results"] == pytest.approx(sum(entry.size for entry in by_row), rel=0.25)


def test_a_27b_model_is_sized_from_its_config_alone(model, tmp_path):
    text = {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "vocab_size": 248320,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_value_heads": 48,
    }
    config = transformers.Qwen3_5Config(text_config=text, architectures=["Qwen3_5ForConditionalGeneration"])
    (shutil.copytree(model, tmp_path / "big") / "config.json").write_text(json.dumps(config.to_dict()))
    run = tiny.open_run(tiny.write_job(tmp_path, tmp_path / "big", lora={"r": 64}, methods=["whitened"]))
    made = make_plan(run, 0)
    costs = estimate(run, made, skeleton(made.folder))
    assert (costs.lora_parameters, costs.lora_tensors) == (318_767_104, 512)
    # Two epochs over the pool, the targets and the warmup's half of the pool, through some 25e9 weights.
    tokens = 2 * (1.5 * sum(made.sets["pool"].index.lengths) + sum(made.sets["targets.skills"].index.lengths))
    assert costs.gpu_hours(4, 400) == pytest.approx(4 * 25e9 * tokens / 400e12 / 3600, rel=0.03)


@pytest.mark.sweep
def test_the_commands_threads_soon_give_way_to_other_work(model, tmp_path):
    command = [sys.executable, "-m", "lessjob", "plan", tiny.write_job(tmp_path, model)]
    ran = subprocess.run(
        command, env=os.environ | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, check=True
    )
    assert b"GOMP_SPINCOUNT = '10000'" in ran.stderr
