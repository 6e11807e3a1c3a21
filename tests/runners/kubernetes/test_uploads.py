import json
import shutil

import pytest

from lessjob.curation.release import open_release
from lessjob.errors import DataError
from lessjob.job.curation import Curation
from lessjob.job.file import load
from lessjob.job.ranking import Job
from lessjob.run.opening import open_file, open_newest
from lessjob.run.requests import claim
from lessjob.runners.kubernetes.pushing import pushed
from lessjob.stages import curate
from lessjob.stages.table import do_unit
from lessjob.store.inputs import InputFile
from lessjob.store.s3 import S3Store
from tests import tiny
from tests.curation.conftest import Lab
from tests.curation.server import Server
from tests.tiny import missing


@pytest.fixture
def push(cli, tmp_path):
    def push(job_file, out="elsewhere/pushed.yaml"):
        result = cli("push", job_file, "--out", tmp_path / out)
        assert result.exit_code == 0, result.output
        return tmp_path / out

    return push


@pytest.fixture
def local(tmp_path, tiny_model, bucket):
    """A job with every kind of local input, in a folder of its own."""
    folder = tmp_path / "job"
    shutil.copytree(tiny_model(), folder / "model")
    (folder / "chat.jinja").write_text(tiny.CHATML)
    for name in ("part [1]", "part 2", "sums", "control"):
        tiny.write_jsonl(folder / f"{name}.jsonl", tiny.rows(3, name))
    return tiny.write_job(
        folder,
        {"name": "model", "chatTemplate": "chat.jinja"},
        store=f"{bucket}/run",
        pool=["pool.jsonl", "part*.jsonl"],
        targets={"by subtask": {"n": "sums.jsonl"}},
        control="control.jsonl",
    )


@pytest.mark.parametrize("out", ["pushed.yaml", "pushed.json"])
def test_a_pushed_job_is_the_same_work_and_needs_no_local_file(local, push, out):
    values = push(local, out)
    assert str(local.parent) not in values.read_text()
    prepared = tiny.run_job(values, until="prepare")
    assert tiny.open_run(local).keys == prepared.keys
    assert not missing(tiny.open_run(local), "prepare")
    names = [source.file.name for source in prepared.inputs.files(prepared.job.pool)]
    assert names == ["pool.jsonl", "part 2.jsonl", "part [1].jsonl"]


def test_only_what_changed_is_uploaded_again(local, push, monkeypatch):
    push(local)
    tiny.write_jsonl(local.parent / "sums.jsonl", tiny.rows(4, "edited"))
    uploaded = []
    monkeypatch.setattr(S3Store, "upload", lambda _, key, source: uploaded.append(key.rpartition("/")[2]))
    push(local)
    assert uploaded == ["sums.jsonl"]


def test_inputs_that_are_prepared_may_be_gone(local, push):
    before = tiny.run_job(push(local), until="prepare")
    (local.parent / "pool.jsonl").unlink()
    (local.parent / "sums.jsonl").unlink()
    (local.parent / "model/config.json").unlink()

    after = tiny.open_run(push(local))
    assert after.prepared
    assert (after.keys, after.job.model.name) == (before.keys, before.job.model.name)


def test_the_store_keeps_the_digests_that_pods_paid_for(local, monkeypatch):
    claim(run := tiny.open_run(local))
    values = local.with_name("pushed.json")
    values.write_text(json.dumps(pushed(run)))
    do_unit(open_file(values, [], run.request), "prepare", 0)
    monkeypatch.setattr(InputFile, "copy", lambda file, _: pytest.fail(f"{file.location} was read"))
    assert tiny.open_run(values, "model.chatTemplate=" + json.dumps(tiny.CHATML)).prepared
    assert open_newest(run.store.location, []).job.pool == run.job.pool


def test_a_file_that_changes_on_its_way_up_is_not_kept(local, monkeypatch):
    run, upload = tiny.open_run(local), S3Store.upload

    def edit_meanwhile(store, key, source):
        tiny.write_jsonl(local.parent / "pool.jsonl", tiny.rows(12, "wor"))
        upload(store, key, source)

    monkeypatch.setattr(S3Store, "upload", edit_meanwhile)
    with pytest.raises(DataError, match="changed while it was being uploaded"):
        pushed(run)
    assert run.store.list("inputs") == []


@pytest.mark.parametrize(
    ("out", "override", "said"),
    [
        ("job.yaml", "seed=0", "it is the job file"),
        ("out.yaml", "store=folder", "Give an s3:// location"),
        ("out.yaml", "pool=mistyped.jsonl", "mistyped.jsonl: no such file"),
        ("out.yaml", "kubernetes.env.HF_TOKEN=hf_abc", "list NAME in kubernetes.secrets"),
    ],
)
def test_a_push_that_cannot_work_writes_nothing(local, cli, out, override, said):
    text = local.read_text()
    result = cli("push", local, "--out", local.with_name(out), "--set", override)
    assert (result.exit_code, local.read_text()) == (3, text)
    assert said in result.stderr
    assert "hf_abc" not in result.output
    assert not local.with_name("out.yaml").exists()


def test_releases_are_still_releases_once_uploaded(tmp_path, tiny_model, bucket, push):
    with Server() as server:
        lab = Lab(tmp_path, server)
        made = curate.run(lab.file("first"))
        later = load(Curation, push(lab.write(f"{bucket}/later", plans="first", earlier=["first"], seed=1)))
        assert later.local_inputs() == []
        assert curate.run(later).manifest["settings"]["earlier"] == [made.digest]

    for pool in ("first", "first/chat.jsonl"):
        job = load(Job, push(tiny.write_job(tmp_path, tiny_model(), store=f"{bucket}/run", pool=pool)))
        assert job.pool[0].startswith(bucket)
        assert job.pool[0].endswith(pool.rpartition("/")[2])
        assert open_release(job.pool[0]).manifest == made.manifest
