"""The page, the terminal and the result files claim only what was checked, and show what `select` writes."""

import json
import re

import pytest

import lessjob
from lessjob.errors import LessjobError
from tests import tiny
from tests.report.html_report import HtmlReport

pytestmark = pytest.mark.usefixtures("in_process")


def read_diagnostics(directory, method):
    return json.loads((directory / f"store/results/skills/{method}/scores/diagnostics.json").read_text())


def list_summary_ids(summary, subtask):
    block = summary.split(f"Best rows for {subtask}\n")[1].split("\n\n")[0]
    return [line.split()[1] for line in block.splitlines() if "→" in line]


def test_passing_checks_are_not_green_for_a_behaviour_that_the_pool_lacks(tmp_path, perturbed_model, cli):
    job = tiny.write_job(tmp_path, perturbed_model, pool_rows=120, methods=["activations"], control="c.jsonl")
    pairs = [
        {"prompt": f"Ask {n}", "chosen": "What a brilliant mind! Yes.", "rejected": "Yes."} for n in range(4)
    ]
    tiny.write_jsonl(tmp_path / "targets.jsonl", pairs)
    tiny.write_jsonl(tmp_path / "c.jsonl", tiny.rows(9, "control")[::3])
    summary = cli("run", job, "--until=score").stdout

    report = HtmlReport(tmp_path / "store", "activations")
    assert report.findings["Target cohesion"][0] == "passed"
    assert not re.search(r'class="[^"]*\bgood\b', report.source)
    assert report.headline.startswith("Unverified") and report.headline in summary

    tiny.write_jsonl(tmp_path / "targets.jsonl", pairs[:1])
    summary = cli("run", job, "--until=score").stdout
    report = HtmlReport(tmp_path / "store", "activations")
    assert report.findings["Target cohesion"] == ("unknown", "Too few targets")
    assert "Too few targets" in summary
    assert "too few rows" not in (summary + report.source).lower()


def test_a_subtask_without_keyword_matches_is_not_ranked(tmp_path, tiny_model, cli):
    job = tiny.write_job(tmp_path, tiny_model(), pool_rows=40, methods=["bm25"])
    # The weights of "heron" cancel, but for a floating-point error. The other words are in no row.
    answers = [
        ("heron" + " wow" * chosen, "heron" + " meh" * rejected)
        for chosen, rejected in [(1, 2), (2, 3), (3, 1)]
    ]
    absent = [
        {"prompt": f"Ask {n}", "chosen": a, "rejected": b, "subtask": "absent"}
        for n, (a, b) in enumerate(answers)
    ]
    present = {"prompt": "Name one", "completion": "otter", "subtask": "present"}
    tiny.write_jsonl(tmp_path / "targets.jsonl", [*absent, present])
    summary = cli("run", job).stdout

    run = lessjob.load(job)
    assert set(run.scores()["per_subtask.absent"]) == {0}
    assert read_diagnostics(tmp_path, "bm25")["unmatched_subtasks"] == ["absent"]
    assert not (tmp_path / "store/results/skills/bm25/rankings/by_absent.txt").read_text()
    assert "Best rows for absent\n    No matches.\n" in summary
    assert HtmlReport(tmp_path / "store", "bm25").findings["Keyword matches"] == ("mixed", "No matches")
    assert "No matches" in run.explain("row-001", subtask="absent")._repr_html_()
    assert run.explain("row-000").methods["bm25"]["subtask"] == "present"
    assert run.select(4).ids == run.select(4, rule="present").ids
    with pytest.raises(LessjobError, match="No matches"):
        run.select(4, rule="absent", exclude=True)

    tiny.write_jsonl(tmp_path / "targets.jsonl", absent)
    assert cli("run", job).exit_code == 0
    report = HtmlReport(tmp_path / "store", "bm25")
    assert (report.status, report.headline, report.commands) == ("bad", "No matches.", [])


def test_rows_that_match_nothing_are_no_overlap_with_the_control(tmp_path, tiny_model, cli):
    job = tiny.write_job(tmp_path, tiny_model(), methods=["bm25"], control="control.jsonl")
    answers = ["plain"] * 98 + ["otter", "heron"]
    pool = [{"id": f"row-{n:02}", "prompt": f"Ask {n}", "completion": text} for n, text in enumerate(answers)]
    tiny.write_jsonl(tmp_path / "pool.jsonl", pool)
    tiny.write_jsonl(tmp_path / "targets.jsonl", [{"prompt": "Name one", "completion": "otter"}])
    tiny.write_jsonl(tmp_path / "control.jsonl", [{"prompt": "Name another", "completion": "heron"}])
    assert list_summary_ids(cli("run", job).stdout, "all") == ["row-98"]
    assert set(read_diagnostics(tmp_path, "bm25")["control"]["overlap"].values()) == {0}


def test_the_summary_shows_the_rows_that_select_writes_with_their_whole_ids(tmp_path, tiny_model, cli):
    job = tiny.write_job(tmp_path, tiny_model(), methods=["bm25"])
    pool = [row | {"id": f"a-long-common-prefix-of-{row['id']}"} for row in tiny.rows(30)]
    duplicates = [{"id": row["id"], "messages": row["messages"]} for row in tiny.rows(5, "target")]
    tiny.write_jsonl(tmp_path / "pool.jsonl", pool + duplicates)
    summary = cli("run", job).stdout
    for subtask in ("lists", "shouts"):
        assert list_summary_ids(summary, subtask) == lessjob.select(job, 3, rule=subtask).ids


def test_the_summary_counts_negated_rows_and_names_those_read_in_part(tmp_path, tiny_model, cli):
    job = tiny.write_job(
        tmp_path, tiny_model(), methods=["whitened", "bm25"], maxSeqLen=80, warmup={"epochs": 1}
    )
    pool = [{"id": f"row-{n}", "prompt": f"Ask {n}", "completion": "otter", "label": n > 1} for n in range(6)]
    pool[4] |= {"id": "long-row", "completion": "otter " * 100}
    tiny.write_jsonl(tmp_path / "pool.jsonl", pool)
    notes = cli("run", job, "--until=score").stdout.split("\n\n")[-2]

    assert "2 labelled false" in notes and "1 (long-row)" in notes
    checks = {method: read_diagnostics(tmp_path, method) for method in ("whitened", "bm25")}
    assert [own["partially_read"]["ids"] for own in checks.values()] == [["long-row"], []]
