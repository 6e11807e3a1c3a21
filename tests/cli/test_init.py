import json
import re

import pytest

from lessjob.bundled import bundled
from lessjob.job.curation import Curation
from lessjob.job.file import load
from lessjob.job.ranking import Job
from tests import tiny


def test_the_starter_sets_only_the_required_keys_and_its_comments_show_the_defaults(cli, tmp_path):
    assert cli("init", tmp_path).stdout == f"{tmp_path}/job.yaml\n"
    plain = load(Job, tmp_path / "job.yaml")
    assert plain.model_fields_set >= {"name", "store", "model", "pool", "targets"}
    assert plain.model_dump(exclude_defaults=True).keys() == {"name", "store", "model", "pool", "targets"}

    text = re.sub(r"(?m)^( *)#(?=\S)", r"\1", (tmp_path / "job.yaml").read_text())
    assert "\n  r: 64\n" in text
    (tmp_path / "all.yaml").write_text(text)
    uncommented = load(Job, tmp_path / "all.yaml").to_values()
    changed = {key for key, value in uncommented.items() if value != plain.to_values().get(key)}
    assert changed == {"control", "heldout", "evaluate", "kubernetes"}


def test_the_starter_runs_on_rows_like_the_one_it_shows(cli, tmp_path, tiny_model):
    cli("init", tmp_path, "--set", f"model.name={tiny_model()}", "--set", "features.dim=64")
    row = json.loads(re.search(r"#   (\{.*)", (tmp_path / "job.yaml").read_text())[1])
    (tmp_path / "data").mkdir()
    tiny.write_jsonl(tmp_path / "data/pool.jsonl", [*tiny.rows(2), row])
    tiny.write_jsonl(tmp_path / "data/targets.jsonl", [row])
    assert tiny.score_lines(tiny.run_job(tmp_path / "job.yaml"), name="behaviours")[0]["less_id"] == row["id"]


def test_set_values_come_back_as_they_were_typed(cli, tmp_path):
    name, template = "n: #1\n“é”", "{{ a }}\n# b"
    overrides = [
        f"name={name}",
        f"model.chatTemplate={json.dumps(template)}",
        "targets.mine=[a.csv, b.csv]",
        "evaluate={top: 9, arms: [max]}",
        "heldout=h.csv",
        "kubernetes.stages.warmup.gpus=2",
    ]
    assert cli("init", tmp_path / "new/my.yml", *(f"--set={o}" for o in overrides)).exit_code == 0
    job = load(Job, tmp_path / "new/my.yml")
    assert (job.name, job.model.chat_template) == (name, template)
    assert job.targets == {"mine": [f"{tmp_path}/new/a.csv", f"{tmp_path}/new/b.csv"]}
    assert (job.evaluate.arms[0].rule, job.kubernetes.stages["warmup"].gpus) == ("max", 2)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--set", "lora.rank=8"], 3, "unknown key lora.rank"),
        (["job.json"], 2, "JSON has no comments"),
        (["job.yaml", "--examples"], 2, "takes a folder"),
        (["/dev/null/x"], 3, "Not a directory"),
    ],
)
def test_a_mistake_writes_nothing(arguments, code, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refused = cli("init", *arguments)
    assert (refused.exit_code, message in refused.stderr) == (code, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("mine", "options"), [("job.yaml", []), ("jobs/demo/pool.jsonl", ["--examples"])])
def test_nothing_is_overwritten(mine, options, cli, tmp_path):
    (tmp_path / mine).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / mine).write_text("mine")
    assert f"{mine} exists already" in cli("init", tmp_path, *options).stderr
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_one_guide_can_follow_another_in_the_same_folder(cli, tmp_path):
    cli("init", tmp_path, "--examples")
    (tmp_path / "jobs/demo.yaml").unlink()
    again = cli("init", tmp_path, "--examples")
    assert (again.exit_code, again.stdout) == (0, f"{tmp_path}/jobs/demo.yaml\n")


def test_the_examples_find_their_data_and_keep_their_stores_in_the_folder(cli, tmp_path):
    assert cli("init", tmp_path, "--examples").exit_code == 0
    demo, curation = load(Job, tmp_path / "jobs/demo.yaml"), load(Curation, tmp_path / "jobs/curate.yaml")
    assert demo.store.startswith(f"{tmp_path}/runs/")
    assert curation.store.startswith(f"{tmp_path}/runs/")
    assert demo.pool == [f"{tmp_path}/jobs/demo/pool.jsonl"]
    assert (tmp_path / "jobs/demo/pool.jsonl").read_text() == (
        bundled("jobs") / "demo/pool.jsonl"
    ).read_text()
