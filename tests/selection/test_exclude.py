import json

import pytest

import lessjob
from lessjob.errors import DataError, JobError
from tests import tiny
from tests.formats.test_formats import unpack

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
POOL = [
    {"id": "unknown", "words": 3},
    *({**row, "group_id": f"g{n // 2}"} for n, row in enumerate(tiny.rows(8))),
    {"id": "long", "prompt": "otter " * 200, "completion": "Yes."},
    {"id": "alpaca", "instruction": "Name a bird", "output": "A heron", "licence": "é"},
    {"id": "pair", "prompt": "Name a tree", "chosen": "A maple", "rejected": "No"},
    {"id": "unwanted", "prompt": "Name a fish", "completion": "A violin", "label": False},
    {
        "id": "tools",
        "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}],
        "tools": json.dumps(TOOLS),
    },
    tiny.rows(5, "target")[0] | {"id": "copy"},
    {"id": "last", "messages": []},
]


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_model):
    job = tiny.write_job(
        tmp_path_factory.mktemp("exclude"), tiny_model(), methods=["bm25"], badRows="skip", maxSeqLen=100
    )
    lines = [json.dumps(row, separators=(" ,", ":  ")) for row in POOL]
    (job.parent / "pool.jsonl").write_text("\n".join([*lines[:3], "{broken", *lines[3:]]))
    tiny.run_job(job)
    (job.parent / "pool.jsonl").rename(job.parent / "gone.jsonl")
    return job


def test_the_rest_keeps_its_bytes_its_order_its_groups_and_its_unscored_rows(job, cli, tmp_path):
    said = cli("select", job, "--top", 4, "--exclude", "--out", tmp_path / "clean.jsonl").stdout
    removed = [
        row["less_id"] for row in json.loads((tmp_path / "clean.provenance.json").read_text())["removed"]
    ]
    given = [line for line in (job.parent / "gone.jsonl").read_text().splitlines() if line != "{broken"]
    assert (tmp_path / "clean.jsonl").read_text().splitlines() == [
        x for x in given if json.loads(x)["id"] not in removed
    ]
    assert removed == lessjob.select(job, 4, keep_duplicates=True).ids
    assert "copy" in removed  # a target's twin is the guiltiest row
    groups = [row["group_id"] for row in POOL if row["id"] in removed and "group_id" in row]
    assert groups and all(groups.count(group) == 2 for group in groups)
    assert "2 could not be scored" in said and "pool.jsonl:4" in said


def test_every_shape_is_written_as_messages_that_trl_trains_on(job, tiny_model, tmp_path):
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    chosen = lessjob.select(job, 1, rule="sums", exclude=True, form="messages")
    chosen.write(tmp_path / "clean.jsonl")
    rows = {row.pop("id"): row for row in chosen.rows}
    assert [*rows] == [row["id"] for row in POOL if row["id"] not in ("unknown", "last", "unwanted", "copy")]
    assert rows["pair"]["messages"][1] == {"role": "assistant", "content": "A maple"}
    assert (rows["tools"]["tools"], rows["alpaca"].keys()) == (TOOLS, {"messages"})
    assert "labelled false: 1" in chosen.describe()

    data = load_dataset(
        "json", data_files=str(tmp_path / "clean.jsonl"), cache_dir=str(tmp_path), split="train"
    )
    settings = SFTConfig(
        str(tmp_path), max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no"
    )
    trainer = SFTTrainer(str(tiny_model()), args=settings, train_dataset=data)
    assert (len(trainer.train_dataset), trainer.train().training_loss > 0) == (len(chosen), True)


def test_an_empty_file_is_not_written(finished_job):
    with pytest.raises(JobError, match="no row to write"):
        lessjob.select(finished_job, "100%", exclude=True)


def test_a_store_without_a_copy_of_its_unscored_rows_takes_them_from_the_files(job, tmp_path, monkeypatch):
    expected = lessjob.select(job, 2, exclude=True).rows
    monkeypatch.setattr("lessjob.run.rows.StoredRows.unscored", lambda _: None)  # as in format 1
    with pytest.raises(DataError, match="has no copy"):
        lessjob.select(job, 2, exclude=True)
    assert lessjob.select(job, 2, exclude=True, overrides=["pool=gone.jsonl"]).rows == expected


def test_a_store_of_format_1_is_split_in_two(tmp_path):
    store = unpack("v1", tmp_path) / "store"
    rest = lessjob.select(store, 2, exclude=True)
    everyone = lessjob.load(store).scores()["less_id"]
    assert sorted([*rest.ids, *(row["less_id"] for row in rest.removed)]) == sorted(everyone)


def test_a_second_copy_does_not_bring_a_removed_row_back(job_file):
    tiny.write_jsonl(job_file.parent / "pool.jsonl", 2 * tiny.rows(6))
    tiny.run_job(job_file, *(given := ("methods=[bm25]", "badRows=skip")))
    rest = lessjob.select(job_file, 2, exclude=True, overrides=given)
    assert [row["id"] for row in rest.rows] == 2 * rest.ids
