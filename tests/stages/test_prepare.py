import csv
import json

import numpy as np
import pytest

import lessjob
from lessjob.errors import DataError
from lessjob.run import rows as stored_rows
from lessjob.run.rows import StoredRows
from tests import tiny


def unanswered(name):
    return {"id": name, "messages": [{"role": "user", "content": "Anyone there?"}]}


@pytest.fixture
def low_token_limit(monkeypatch):
    """Make the answer of `too_long` begin beyond the tokens that are read of a row."""
    monkeypatch.setattr("lessjob.data.encode.MAX_ROW_TOKENS", 100)


def too_long(name, **extra):
    turns = [{"role": "user", "content": "otter " * 200}, {"role": "assistant", "content": "Yes."}]
    return {"id": name, "messages": turns, **extra}


def test_bad_rows_of_every_set_are_reported_together_and_nothing_is_kept(job_file, tmp_path):
    tiny.write_jsonl(tmp_path / "pool.jsonl", [*tiny.rows(3), unanswered("a"), unanswered("b")])
    tiny.write_jsonl(tmp_path / "targets.jsonl", [unanswered("c"), *tiny.rows(2, "target")])
    with pytest.raises(
        DataError, match=r"(?s)3 rows.*badRows: skip.*targets.jsonl:1.*pool.jsonl:4.*pool.jsonl:5"
    ):
        tiny.run_job(job_file)
    assert [entry.key for entry in tiny.open_run(job_file).store.list()] == [
        "commits/job/000000.json",
        "lessjob-store",
    ]


@pytest.mark.usefixtures("low_token_limit")
def test_rows_scored_plus_rows_listed_equal_rows_read(job_file, tmp_path):
    tiny.write_jsonl(tmp_path / "pool.jsonl", [unanswered("a"), *tiny.rows(5), too_long("b")])
    run = tiny.run_job(job_file, "badRows=skip", "maxSeqLen=100")
    skipped = [json.loads(line) for line in run.store.get("results/skills/skipped.jsonl").splitlines()]
    assert [(row["id"], row["origin"]) for row in skipped] == [("a", "pool.jsonl:1"), ("b", "pool.jsonl:7")]
    counts = json.loads(run.store.get("results/skills/whitened/scores/diagnostics.json"))["data"]["pool"]
    assert counts["read"] == 7 == len(tiny.score_lines(run)) + len(skipped)


@pytest.mark.usefixtures("low_token_limit")
def test_a_subtask_that_truncation_empties_is_an_error(job_file, tmp_path):
    tiny.write_jsonl(
        tmp_path / "targets.jsonl", [*tiny.rows(2, "t", subtasks=True), too_long("x", subtask="long")]
    )
    with pytest.raises(DataError, match=r"subtask long of targets\.skills.*targets.jsonl:3: it has"):
        tiny.run_job(job_file, "maxSeqLen=100")


def test_a_subtask_that_skipping_empties_is_named_with_the_cause_and_not_obeyed(job_file, tmp_path, cli):
    lost = unanswered("x") | {"subtask": "\x1b[2Jasks"}
    tiny.write_jsonl(tmp_path / "targets.jsonl", [*tiny.rows(2, "t", subtasks=True), lost])
    refused = cli("stage", "prepare", job_file, "--set", "badRows=skip").stderr
    assert "subtask  [2Jasks of targets.skills. Its first is targets.jsonl:3: no assistant turn" in refused


def test_rows_are_cut_where_a_models_learned_positions_end(tmp_path, tiny_model):
    job_file = tiny.write_job(tmp_path, {"name": str(tiny_model("gpt2")), "chatTemplate": tiny.CHATML})
    row = tiny.rows(1)[0]
    row["messages"][1]["content"] = "otter " * 200
    tiny.write_jsonl(tmp_path / "pool.jsonl", [row])
    counts = tiny.run_job(job_file, until="prepare").heads["prepare/pool"].meta["counts"]
    assert (counts["tokens"], counts["truncated"]) == (128, 1)


def test_rows_read_back_the_same_from_many_parts_as_from_one(job_file, monkeypatch):
    one = tiny.run_job(job_file, until="prepare")
    monkeypatch.setattr(stored_rows, "PART_BYTES", 1000)
    many = tiny.run_job(job_file, "store=parts", until="prepare")
    one, many = (StoredRows(run.store, run.heads["prepare/pool"]) for run in (one, many))
    assert len(one.index.part_starts) == 1 < len(many.index.part_starts)
    wanted = [11, 0, 5, 4]
    assert list(map(json.loads, many.given(wanted))) == [tiny.rows(12)[n] for n in wanted]
    assert many.messages(wanted) == one.messages(wanted)
    for ours, theirs in zip(many.rows(wanted), one.rows(wanted), strict=True):
        assert ours.id == theirs.id
        assert np.array_equal(ours.tokens, theirs.tokens)
        assert np.array_equal(ours.mask, theirs.mask)


@pytest.mark.usefixtures("low_token_limit")
def test_a_group_that_lost_a_row_is_never_selected_in_part(job_file, tmp_path):
    pool = [row | {"group_id": f"pair{n // 2}"} for n, row in enumerate([*tiny.rows(5), too_long("half")])]
    tiny.write_jsonl(tmp_path / "pool.jsonl", pool)
    tiny.run_job(job_file, "maxSeqLen=100")
    chosen = lessjob.select(job_file, "100%", overrides=["maxSeqLen=100"])
    assert sorted(row["id"] for row in chosen.rows) == sorted(row["id"] for row in pool)


def test_turns_in_a_csv_cell_are_kept_as_a_list_and_text_as_text(job_file, tmp_path):
    turns = tiny.rows(1)[0]["messages"]
    with (tmp_path / "pool.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages", "note"], [repr(turns), "[1, 2]"]])
    run = tiny.run_job(job_file, "pool=pool.csv", until="prepare")
    (given,) = StoredRows(run.store, run.heads["prepare/pool"]).given([0])
    assert json.loads(given) == {"messages": turns, "note": "[1, 2]"}
