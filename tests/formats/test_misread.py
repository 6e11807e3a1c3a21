"""v1-misread.tar.gz holds a job with its files, and the store that the first reader made of them.

Its model is the one in v1-unfinished.tar.gz. Two of its pool's rows were misread, one was skipped as
unreadable, and one of its targets was misread.
"""

import json

import pytest

from lessjob.run.rows import REREAD, StoredRows
from lessjob.store.chain import read_file
from tests import tiny
from tests.formats.test_formats import unpack


def test_an_old_store_names_the_rows_that_were_read_differently_and_computes_only_those(
    tmp_path, cli, monkeypatch
):
    monkeypatch.setattr("lessjob.run.drift.MAX_DRIFT", 0.5)  # 3 of its 7 rows change
    unpack("v1-unfinished", tmp_path)
    job_file = unpack("v1-misread", tmp_path) / "misread/job.yaml"
    store, methods = job_file.with_name("store"), "methods=[whitened]"
    before = dict((old := tiny.open_run(job_file, methods)).heads)
    scores = {line["less_id"]: line["per_subtask"] for line in tiny.score_lines(old, name="sound")}
    assert "pool was read by an earlier reader" in cli("status", store).stderr
    planned = cli("plan", job_file, "--set", methods).stdout
    assert (
        "pool: rows that an earlier reader read differently: 3 (pool.jsonl:5, pool.jsonl:6, pool.jsonl:7)"
        in planned
    )
    assert "targets.masked: rows that an earlier reader read differently: 1 (masked.jsonl:2)" in planned

    run = tiny.run_job(job_file, methods)
    named = map(json.loads, read_file(run.store, run.pool.manifest, REREAD).splitlines())
    assert list(named) == [f"pool.jsonl:{line}" for line in (5, 6, 7)]
    added = {chain: head for chain, head in run.heads.items() if chain not in before}
    assert sum(head.done for chain, head in added.items() if chain.startswith("gradients/")) == 3
    assert {chain.split("/")[1] for chain in added if chain.startswith("targets/")} == {
        run.keys["targets.masked"]
    }
    assert all(run.heads[chain] == head for chain, head in before.items() if chain != "job")
    after = {line["less_id"]: line["per_subtask"] for line in tiny.score_lines(run, name="sound")}
    moved = [name for name in after if after[name] != pytest.approx(scores.get(name, {}), rel=1e-3)]
    assert sorted(moved) == ["answered", "blocks", "masked"]
    monkeypatch.setattr("lessjob.run.rows._VERDICTS", {})  # as in a new process
    monkeypatch.setattr(StoredRows, "_doubts", lambda *_: pytest.fail("the stored rows were looked at again"))
    assert tiny.open_run(job_file, methods).keys == run.keys
    assert "earlier reader" not in cli("status", store).stderr
    assert cli("verify", store).exit_code == 0
