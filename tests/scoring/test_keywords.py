import json
import math
import shutil
import statistics

import pytest

from lessjob.scoring import keywords
from lessjob.scoring.keywords import words
from tests import tiny


def answer(name, text, **more):
    turns = [
        {"role": "user", "content": f"Question {name} about otters?"},
        {"role": "assistant", "content": text},
    ]
    return {"id": name, "messages": turns, **more}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I can't, snake_case 42!", "i can t snake case 42"),
        ("I can’t, snake_case 42!", "i can t snake case 42"),
        ("Straße, ÉTÉ e\u0301te\u0301", "strasse été été"),
        ("मुझे नहीं पता।", "मुझे नहीं पता"),
        ("我不能GPU", "我 不 能 我不 不能 gpu"),
        ("コーヒー。", "コ ー ヒ ー コー ーヒ ヒー"),
        ("ไม่", "ไ ม ่ ไม ม่"),
    ],
)
def test_words_are_found_in_any_script(text, expected):
    assert words(text) == expected.split()


@pytest.mark.parametrize("entries", [keywords.MAX_ENTRIES, 5])
def test_scores_are_those_of_the_textbook_formula_however_the_words_are_split(entries, job_file, monkeypatch):
    monkeypatch.setattr(keywords, "MAX_ENTRIES", entries)
    lines = tiny.score_lines(tiny.run_job(job_file, "methods=bm25"), "bm25")
    pool = {row["id"]: words(row["messages"][1]["content"]) for row in tiny.rows(12)}
    usual = statistics.fmean(map(len, pool.values()))

    def bm25(word, row):
        holders = sum(word in other for other in pool.values())
        rarity = math.log(1 + (len(pool) - holders + 0.5) / (holders + 0.5))
        return rarity * row.count(word) / (row.count(word) + 1.2 * (0.25 + 0.75 * len(row) / usual))

    for line in lines:
        assert "per_checkpoint" not in line
        for subtask, score in line["per_subtask"].items():
            targets = [row for row in tiny.rows(5, "target", subtasks=True) if row["subtask"] == subtask]
            queries = [words(row["messages"][1]["content"]) for row in targets]
            each = (
                statistics.fmean(bm25(word, pool[line["less_id"]]) for word in query) for query in queries
            )
            assert score == pytest.approx(statistics.fmean(each), abs=1e-6)
    assert lines[0]["score_max"] > 0


def test_only_answers_count_in_any_language_and_a_row_may_have_no_words(job_file, tmp_path):
    pool = {"zh": "抱歉，我不能帮你。", "hi": "मैं मदद नहीं कर सकता", "en": "Sure, here it is.", "none": "…"}  # noqa: RUF001
    tiny.write_jsonl(tmp_path / "pool.jsonl", [answer(*item) for item in pool.items()])
    asked = {"zh": "这个我不能做", "hi": "नहीं, मदद नहीं", "asked": "Question otters", "empty": "!"}
    tiny.write_jsonl(
        tmp_path / "targets.jsonl", [answer(f"t{n}", text, subtask=n) for n, text in asked.items()]
    )
    lines = tiny.score_lines(tiny.run_job(job_file, "methods=[bm25]"), "bm25")
    found = {
        (line["less_id"], name) for line in lines for name, score in line["per_subtask"].items() if score
    }
    assert found == {("zh", "zh"), ("hi", "hi")}


def test_bm25_alone_needs_no_weights_and_no_other_stage(tmp_path, tiny_model, cli):
    shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    job_file = tiny.write_job(tmp_path, {"name": "model"}, methods=["bm25"])
    planned = cli("plan", job_file)
    assert (planned.exit_code, "warmup" in planned.stdout, "LoRA" in planned.stdout) == (0, False, False)
    run = tiny.run_job(job_file)
    assert {chain.split("/")[0] for chain in run.heads} == {"job", "prepare", "scores"}
    assert "12 rows ranked by bm25" in cli("run", job_file).stdout
    assert json.loads(cli("status", job_file, "--json").stdout)["stages"].keys() == {"prepare", "score"}
    assert "needs this stage" in cli("stage", "warmup", job_file).stderr
    assert cli("select", job_file, "--top", 2, "--out", tmp_path / "a.jsonl").exit_code == 0
    top_position = run.pool.index.ids.index(
        json.loads((tmp_path / "a.jsonl").read_text().split("\n")[0])["id"]
    )
    assert f'data-why="{top_position} bm25"'.encode() in run.store.get("results/skills/report.html")


def test_a_finished_store_gains_a_method_with_no_other_work_and_drops_a_stale_one(job_file, tmp_path, writes):
    before = tiny.score_bytes(tiny.run_job(job_file, "methods=[whitened, infadam]"))
    writes.clear()
    run = tiny.run_job(job_file, "methods=[whitened, infadam, bm25]")
    made = {key.split("/")[4] for _, key in writes if key.startswith("commits/") and "/job/" not in key}
    assert (made, tiny.score_bytes(run)) == ({"bm25"}, before)

    tiny.write_jsonl(tmp_path / "targets.jsonl", tiny.rows(2, "edited"))
    tiny.run_job(job_file, "methods=[bm25]")
    assert not run.store.list("results/skills/whitened")


def test_bm25_alone_can_be_evaluated(job_file, tmp_path):
    tiny.write_jsonl(tmp_path / "held.jsonl", tiny.rows(3, "held"))
    job = ("methods=[bm25]", "heldout=held.jsonl", "evaluate={top: 2, seeds: 1}")
    run = tiny.run_job(job_file, *job, until="evaluate")
    (comparison,) = json.loads(run.store.get("results/skills/evaluation.json"))["comparisons"]
    assert [arm["arm"] for arm in comparison["arms"]] == ["bm25:balanced", "random"]
    assert not tiny.missing(tiny.open_run(job_file, *job), "evaluate")
