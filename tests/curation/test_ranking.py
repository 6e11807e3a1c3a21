"""From releases to a ranking and its test."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest

from lessjob.errors import DataError
from lessjob.job.roles import SERVICES
from lessjob.stages import curate
from tests import tiny
from tests.curation.conftest import MIXED, WORKED, do
from tests.curation.scripted import source

GUIDE = Path(__file__).parents[2] / "docs/guides/curate.md"


def test_the_guide_can_be_followed_with_a_scripted_model_and_a_tiny_one(
    server, tmp_path, tiny_model, cli, monkeypatch, in_process
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SERVICES, "openai", (f"{server.url}/v1", "OPENAI_API_KEY"))
    monkeypatch.setenv("OPENAI_API_KEY", "testing")
    said = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", GUIDE.read_text(), re.DOTALL):
        if language == "yaml":
            with Path("jobs/curate.yaml").open("a") as file:
                file.write(block)
            job = Path("jobs/curate/rank.yaml")
            job.write_text(job.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model())))
        else:
            result = cli(*shlex.split(block.replace("\\\n", ""), comments=True)[1:])
            assert result.exit_code == 0, result.stderr
            said.append(result.stdout)
    _, guess, _, measured, *_, ranked, evaluated, _, _ = said
    assert "a guess" in guess and "$" in guess and "12 of 12 candidates" in measured
    assert "48 rows ranked" in ranked and "exact" in evaluated and "margin" in evaluated
    chosen = [json.loads(line) for line in Path("train.jsonl").read_text().splitlines()]
    assert set(Counter(row["group_id"] for row in chosen).values()) == {2} and 12 <= len(chosen) <= 24
    run = tiny.open_run("jobs/curate/rank.yaml")
    assert all(run.rows(run.keys["targets.policies"]).index.rejected_lengths)
    assert cli("verify", "heldout").exit_code == 0


def test_releases_with_the_same_ids_make_one_pool_and_the_targets_families_are_not_held_out(
    lab, tiny_model, cli
):
    sources = [*WORKED, source("v", split="validation"), source("e", split="eval")]
    for store in ("one", "two"):
        curate.run(lab.file(store, sources))
    for store, split, seed in (("targets", "validation", 0), ("again", "validation", 1), ("test", "eval", 0)):
        curate.run(lab.file(store, None, split=split, seed=seed, training=["one", "two"]))
    job = tiny.write_job(lab.folder, tiny_model(), pool=["one", "two"], targets={"skills": "targets"})
    pool = tiny.run_job(job, until="prepare").pool.index
    assert list(pool.groups) == ["0-lab-017-001"] * 2 + ["r2-0-lab-017-001"] * 2 and len(set(pool.ids)) == 4
    for heldout in ("again", "again/chat.jsonl"):
        refused = cli("stage", "prepare", job, "--set", f"heldout={heldout}")
        assert refused.exit_code == 3 and "shares the family science-validation" in refused.stderr
    assert cli("stage", "prepare", job, "--set", "heldout=test").exit_code == 0


def test_an_evaluation_release_is_kept_apart_from_each_training_release(lab, server):
    curate.run(lab.file("one", MIXED))
    curate.run(lab.file("two", [source("lab-900", family="other")], models={"drafter": lab.role("new")}))
    job = {"split": "eval", "training": ["one", "two"]}
    with pytest.raises(DataError, match=r"disagree about the source lab-900. Give `sources`"):
        curate.run(lab.file(sources=None, **job))
    with pytest.raises(DataError, match=r"shares the source lab-900 with .*two"):
        curate.run(lab.file(sources="one/sources.jsonl", **job))


def test_generated_families_go_to_all_three_splits(lab):
    do("plans", lab.file(sources=None, generate={"domains": ["law"], "families": 3}))
    splits = {line["family"]: line["split"] for line in lab.lines("sources.jsonl")}
    assert sorted(splits.values()) == ["eval", "train", "validation"]
