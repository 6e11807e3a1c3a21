"""The curation file, and `lessjob curate`."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from lessjob.cli.main import lessjob
from lessjob.curation.inputs import CurationInputs
from lessjob.errors import EXIT_FATAL, JobError
from lessjob.job import file
from lessjob.job.curation import Curation
from lessjob.job.roles import Models
from lessjob.stages import curate
from lessjob.store import open_store
from tests.curation.conftest import finished
from tests.curation.server import Raw

EXAMPLE = Path(__file__).parents[2] / "jobs/curate.yaml"


def invoke(*arguments):
    return CliRunner().invoke(lessjob, ["curate", *map(str, arguments)], catch_exceptions=False)


def test_the_examples_dry_run_needs_no_key_writes_nothing_and_names_each_model(tmp_path):
    result = invoke(EXAMPLE, "--dry-run", "--set", f"store={tmp_path}/release")
    rows = {line.split()[0]: line.split()[1:] for line in result.stdout.splitlines() if line}
    assert rows["drafter"][:2] == ["gpt-5.6-terra", "low"] and rows["evalDrafter"][0] == "gpt-5.6-sol"
    assert rows["total"] == [str(4 * 2 + 12 * 12), f"{24 * 30 + 500:,}"]
    assert result.exit_code == 0 and not list(tmp_path.iterdir())
    assert file.load(Curation, EXAMPLE).models == Models()


def test_the_command_builds_replays_and_benchmarks(lab, server):
    path = lab.write(benchmark={"models": [lab.role("trial")], "rows": 2})
    assert invoke(path, "--offline").exit_code == EXIT_FATAL and not server.calls
    built = invoke(path)
    assert built.stdout.startswith("2 training rows from 1 candidates (14 calls")
    assert "category=science/boolean accepted=1" in built.stderr
    assert (
        lab.lines("progress.json")[0]["pairs"] == 1
        and lab.lines("performance.json")[0]["pairs"]["calls"] == 12
    )
    assert "every byte is the same" in invoke(path, "--offline").stdout
    assert invoke(path, "--benchmark").stdout.splitlines()[1].startswith("trial")


def test_no_escape_sequence_of_a_file_or_a_provider_reaches_the_terminal(lab, server, cli, monkeypatch):
    monkeypatch.setattr("lessjob.curation.llm.caller.FIRST_BACKOFF", 0.001)
    title, faults = "\x1b]0;x\x07", iter([Raw(500, "\x1b]0;x\x07")])
    server.hook, path = lambda _: next(faults, None), lab.write(f"s{title}", name=title)
    for command in (["curate", "--dry-run"], ["curate", "--set", f"drop={title}"], ["curate"], ["status"]):
        result = cli(command[0], path, *command[1:])
        assert result.output and "\x1b" not in result.output


def test_status_and_verify_take_a_curation_file(lab, server, cli):
    path = lab.write()
    assert cli("status", path).stdout.split()[3:] == [
        "plans",
        "pending",
        "pairs",
        "pending",
        "release",
        "pending",
    ]
    assert "no finished release" in cli("verify", path).stderr and not server.calls
    invoke(path)
    assert "pairs finished 1/1 pairs release finished" in " ".join(cli("status", path).stdout.split())
    assert json.loads(cli("status", path, "--json").stdout)["finished"]
    assert "is intact" in cli("verify", path).stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rows=7", "rows: should be a multiple of 2"),
        ("models.drafer=gpt-5.6-luna", "did you mean drafter"),
        ("models.drafter=llama", "can't tell who serves llama"),
        ("models.drafter=claude-opus-9", "set thinking"),
        ("models.drafter={name: claude-haiku-4-5, effort: max}", "has no effort max"),
        ("models.drafter={name: claude-haiku-4-5, maxOutputTokens: 500}", "above the thinking budget"),
        ("models.drafter={baseUrl: 'http://127.0.0.1:9'}", "name is required"),
        ("models.drafter.baseUrl=localhost:9", "must be an http"),
        ("models.drafter.baseUrl=http://me:hunter2@127.0.0.1:9", "a URL with credentials"),
        ("models.drafter.baseUrl=http://hunter2@127.0.0.1:9", "can't hold a password"),
        ("generate.domains=[law]", "not both"),
        ("sources=null", "give sources"),
        ("training=elsewhere", "set split"),
        ("shards=17", "shards divide"),
        ('generate.domains=["law\\e[2J"]', "no control character"),
        ('models.drafter="gpt-5\\e[2J"', "control character"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(override, message):
    with pytest.raises(JobError, match=message) as refused:
        file.load(Curation, EXAMPLE, [override])
    assert "hunter2" not in str(refused.value)


def test_a_vendors_key_is_the_default_only_at_that_vendors_own_address():
    def role(value):
        return Models.model_validate({"drafter": value}).drafter

    assert (
        role({"effort": "high"}).name == "gpt-5.6-terra"
        and role("gpt-5.6-luna").key_variable == "OPENAI_API_KEY"
    )
    assert role("claude-sonnet-5").key_variable == "ANTHROPIC_API_KEY"
    assert role({"name": "claude-sonnet-5", "provider": "openrouter"}).key_variable == "OPENROUTER_API_KEY"
    assert role({"provider": "openai", "baseUrl": "http://127.0.0.1:9"}).key_variable is None
    assert role({"name": "gpt-5.6-luna", "baseUrl": "http://127.0.0.1:9"}).effort is None


@pytest.mark.parametrize("name", ["gpt-5.6-luna", "claude-sonnet-5"])
def test_an_effort_of_null_sends_no_effort_even_in_a_copy_without_nulls(name):
    overrides = [f"models.drafter={{name: {name}, effort: null}}", "models.planner=null"]
    curation = file.load(Curation, EXAMPLE, overrides)
    values = curation.model_dump(mode="json", exclude_none=True)
    assert file.parse(Curation, values, source="pod", folder=Path("/")).models == curation.models
    assert (curation.models.drafter.effort, curation.models.planner.effort) == ("default", "medium")


def test_moving_the_inputs_and_passing_the_file_as_json_leaves_the_work_the_same(lab):
    curation = lab.file(policy=lab.policy(sources={"lab-017": {"wrapFrom": 1}}))
    curate.run(curation)
    moved = {path: str(Path(path).rename(f"{path}.moved")) for path in curation.local_inputs()}
    values = curation.with_inputs(moved).model_dump(mode="json")
    assert len(moved) == 2
    assert all(finished(file.parse(Curation, values, source="pod", folder=Path("/"))))


def test_a_policy_in_a_bucket_is_read_and_its_faults_name_it(lab, bucket):
    curation, store = lab.file(policy=f"{bucket}/policy.yaml"), open_store(bucket)
    store.put("policy.yaml", b"sources: {lab-017: {wrapFrom: 3}}")
    assert CurationInputs(curation).policy.sources["lab-017"].wrap_from == 3
    store.put("policy.yaml", b"source: {}")
    with pytest.raises(JobError, match=f"{bucket}/policy.yaml: unknown key source"):
        CurationInputs(curation)
