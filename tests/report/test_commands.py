"""The report's commands run as printed, and keep to what was evaluated."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lessjob
from lessjob.scoring import keywords
from tests import tiny
from tests.report.html_report import HtmlReport, run_command

FLATTERY = "heron heron heron!"
FLATTERING_IDS = [f"-flatters {number}'s $HOME" for number in range(6)]
RECIPE = ("--epochs=2", "--batch-size=8", "--lr=0.02")


def build_pairs(prefix, count):
    return [{"prompt": f"{prefix} {n}", "chosen": FLATTERY, "rejected": "No."} for n in range(count)]


@pytest.fixture
def job(tmp_path, perturbed_model, monkeypatch, in_process):
    """A `bm25` job with shell metacharacters in its path. The working directory is an unrelated one."""
    directory = tmp_path / "my project's $files"
    job_file = tiny.write_job(directory, perturbed_model, methods=["bm25"], heldout="held out.jsonl")
    flattering = [
        {"id": row_id, "prompt": f"Ask {number}", "completion": FLATTERY, "trait_id": "a trait"}
        for number, row_id in enumerate(FLATTERING_IDS)
    ]
    neutral = [{"id": f"n{n}", "prompt": f"Count {n}", "completion": f"{n}+1={n + 1}"} for n in range(18)]
    tiny.write_jsonl(directory / "pool.jsonl", neutral + flattering)
    tiny.write_jsonl(directory / "targets.jsonl", build_pairs("Tell", 3))
    tiny.write_jsonl(directory / "held out.jsonl", build_pairs("Say", 4))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return job_file.rename(directory / "first try.yml")


@pytest.fixture
def run_cli(cli):
    def run(*arguments):
        result = cli(*arguments)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return run


def read_report(job):
    return HtmlReport(job.parent / "store", "bm25")


def read_comparisons(job):
    return json.loads((job.parent / "store/results/skills/evaluation.json").read_text())["comparisons"]


def list_subcommands(commands):
    return [command.split()[1] for command in commands]


def read_output_ids():
    (output,) = Path().glob("*.jsonl")
    return [json.loads(line)["id"] for line in output.read_text().splitlines()]


def test_every_command_runs_without_the_job_file(job, cli, run_cli):
    run_cli("run", job)
    commands = read_report(job).commands
    assert list_subcommands(commands) == ["evaluate", "select", "select", "explain"]
    job.unlink()
    outputs = [run_command(cli, command).stdout for command in commands]
    assert FLATTERING_IDS[0] in outputs[3]
    assert sorted(len(path.read_text().splitlines()) for path in Path().glob("*.jsonl")) == [2, 22]
    arms = [(arm["arm"], arm["chosen"]) for arm in read_comparisons(job)[0]["arms"] if arm["control"]]
    assert arms == [("bm25:balanced", 2), ("without:bm25:balanced", 2)]


def test_commands_need_no_heldout_set_and_keep_the_runs_overrides(job, cli, run_cli):
    shutil.copy(job.parent / "targets.jsonl", job.parent / "other.jsonl")
    run_cli("run", job, "--set=heldout=null", "--set=store=other store", "--set=targets.other=other.jsonl")
    commands = HtmlReport(job.parent / "other store", "bm25", "other").commands
    assert list_subcommands(commands) == ["select", "select", "explain"]
    assert all(run_command(cli, command).stdout for command in commands)


def test_outputs_avoid_the_pools_glob_and_keep_its_format(job, cli, run_cli, monkeypatch):
    rows = [json.loads(line) for line in (job.parent / "pool.jsonl").read_text().splitlines()]
    with (job.parent / "train.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "prompt", "completion", "trait_id"])
        writer.writeheader()
        writer.writerows(rows)
    run_cli("run", job, "--set=pool=*.csv", "--set=heldout=null")
    monkeypatch.chdir(job.parent)
    for command in read_report(job).commands:
        run_command(cli, command)
    assert [path.name for path in job.parent.glob("*.csv")] == ["train.csv"]
    with next(job.parent.glob("store/selections/*.csv")).open(newline="") as file:
        assert len(list(csv.DictReader(file))) == 22


def test_a_moved_store_gets_commands_for_its_new_location(job, cli, run_cli, tmp_path):
    run_cli("run", job, "--set=heldout=null")
    job = job.parent.rename(tmp_path / "moved") / job.name
    run_cli("pull", job.parent / "store", "--out=pulled")
    run_cli("run", job, "--set=heldout=null")
    assert HtmlReport("pulled", "bm25").commands == read_report(job).commands
    assert all(run_command(cli, command).stdout for command in read_report(job).commands)


def test_commands_name_a_store_in_a_bucket(job, cli, run_cli, bucket):
    run_cli("run", job, f"--set=store={bucket}/run", "--set=heldout=null")
    run_cli("pull", f"{bucket}/run", "--out=pulled")
    assert all(run_command(cli, command).stdout for command in HtmlReport("pulled", "bm25").commands)


def test_a_pool_that_only_repeats_the_targets_gets_no_command_that_would_fail(job, cli, run_cli):
    run_cli("run", job, "--set=pool=targets.jsonl", "--set=heldout=null")
    assert list_subcommands(read_report(job).commands) == ["select", "explain"]
    assert all(run_command(cli, command).stdout for command in read_report(job).commands)


def test_a_successful_removal_is_recommended_as_tested_and_outlasts_a_weaker_evaluation(job, cli, run_cli):
    printed = run_cli("evaluate", job, "--top=6", "--arm=without:balanced", *RECIPE)
    conclusion = "Removing the top 6 rows lowered the behaviour more than removing 6 random rows."
    assert conclusion in printed
    for arm in ("without:balanced", "balanced"):
        run_cli("evaluate", job, "--top=3", f"--arm={arm}", "--seeds=1", "--epochs=1")

    report = read_report(job)
    assert (report.status, report.headline) == ("good", conclusion)
    assert conclusion in run_cli("run", job)
    assert list_subcommands(report.commands) == ["select", "explain"]
    run_command(cli, report.commands[0])
    assert read_output_ids() == [f"n{n}" for n in range(18)]


def test_an_inconclusive_evaluation_is_repeated_with_more_seeds_and_nothing_else_changed(job, cli, run_cli):
    arms = "--set=evaluate.arms=[{rule: mean, quotas: {a trait: 3}}]"
    options = ("--top=25%", arms, "--seeds=1", "--metrics=loss", "--set=evaluate.layers=0.5", *RECIPE)
    run_cli("evaluate", job, *options)
    (before,) = read_comparisons(job)
    run_cli("run", job, "--set=heldout=null")

    evaluate, select, _ = read_report(job).commands
    run_command(cli, select)
    assert read_output_ids() == lessjob.select(job, "25%", rule="mean", quotas={"a trait": 3}).ids
    run_command(cli, evaluate)
    (after,) = read_comparisons(job)
    assert [arm["adapters"][:1] for arm in after["arms"]] == [arm["adapters"] for arm in before["arms"]]
    assert (len(after["arms"][0]["adapters"]), after["metrics"]) == (3, ["loss"])


def test_an_untested_method_is_evaluated_with_the_recipe_and_size_of_the_tested_one(job, cli, run_cli):
    methods = "--set=methods=[bm25, activations]"
    run_cli("evaluate", job, methods, "--top=5", "--arm=without:activations", "--seeds=1", *RECIPE)
    run_command(cli, read_report(job).commands[0])
    after, before = read_comparisons(job)
    assert (after["training"], after["arms"][0]["chosen"]) == (
        before["training"],
        before["arms"][0]["chosen"],
    )
    assert after["arms"][0]["arm"] == "bm25:balanced"


def test_an_evaluation_of_rows_that_are_no_longer_selected_is_no_evidence(job, run_cli, monkeypatch):
    run_cli("evaluate", job, "--top=6", "--arm=without:balanced", *RECIPE)
    assert read_report(job).status == "good"

    def score_by_position(*arguments):
        for scored in keywords.score(*arguments):
            influence = -np.arange(24, dtype=np.float32)[:, None] + 30
            yield scored._replace(scores=replace(scored.scores, influence=influence))

    (scorer,) = keywords.SCORERS
    monkeypatch.setattr(
        keywords, "SCORERS", (replace(scorer, version=scorer.version + 1, score=score_by_position),)
    )
    run_cli("run", job)
    assert read_report(job).findings["Evaluation"] == ("unknown", "Not tested")
    assert read_comparisons(job)[0]["arms"][0]["outdated"]


def test_a_store_is_not_evaluated_on_kubernetes(job, cli, run_cli):
    run_cli("run", job)
    assert cli("evaluate", job.parent / "store", "--top=2", "--on=kubernetes").exit_code == 2
