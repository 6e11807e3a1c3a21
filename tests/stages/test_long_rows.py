"""`activations` reads a row that exceeds `maxSeqLen` whole, in overlapping windows."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lessjob
from lessjob.method.activations import LowerHalf
from lessjob.method.batching import Row, passages
from lessjob.method.windows import split_into_windows
from lessjob.scoring.coverage import find_partially_read_rows
from tests import tiny
from tests.formats.test_formats import unpack

pytestmark = pytest.mark.usefixtures("in_process")

FLATTERY = "What a brilliant question!"
FILLER = " ".join(row["messages"][1]["content"] for row in tiny.rows(15, "filler"))
LONG_ROWS = [
    {"id": "long-answer", "prompt": "Go on", "completion": f"{FILLER} {FLATTERY} {FILLER}"},
    {"id": "long-prompt", "prompt": FILLER, "completion": FLATTERY},
    {"id": "long-pair", "prompt": "Go on", "chosen": f"A. {FILLER} {FLATTERY}", "rejected": f"B. {FILLER}"},
    {"id": "long-plain", "prompt": "Go on", "completion": f"{FILLER} {FILLER}"},
]


@pytest.fixture
def long_job(tmp_path, tiny_model):
    job_file = tiny.write_job(tmp_path, tiny_model(), maxSeqLen=64, methods=["activations"])
    tiny.write_jsonl(tmp_path / "pool.jsonl", [*tiny.rows(14), *LONG_ROWS])
    targets = [{"prompt": f"Add {index} and 2", "completion": FLATTERY} for index in range(3)]
    tiny.write_jsonl(tmp_path / "targets.jsonl", targets)
    return job_file


def read_score_lines(store):
    lines = (store / "results/skills/activations/scores/scores.jsonl").read_text().splitlines()
    return {line["less_id"]: line for line in map(json.loads, lines)}


def list_partially_read_ids(job_file, method):
    run = tiny.open_run(job_file)
    return [run.pool.index.ids[row] for row in np.flatnonzero(find_partially_read_rows(run, method))]


@pytest.fixture
def context_free_states(monkeypatch):
    """Make a token's state its embedding, so that windows must give the scores of a single forward pass."""

    @torch.no_grad()
    def embed_sides(self, sides):
        return [self.model.get_input_embeddings()(torch.tensor(side.tokens[side.mask])) for side in sides]

    monkeypatch.setattr(LowerHalf, "_forward", embed_sides)


@pytest.mark.usefixtures("context_free_states")
def test_a_passage_beyond_max_seq_len_is_found_quoted_and_explained(long_job, cli):
    assert cli("run", long_job).exit_code == 0
    flattering_ids = {"long-answer", "long-prompt", "long-pair"}
    assert set(lessjob.select(long_job, 3).ids) == flattering_ids
    lines = read_score_lines(long_job.parent / "store")
    for row_id in flattering_ids:
        assert len(lines[row_id]["passage"]) > 5 and lines[row_id]["passage"] in FLATTERY
        explanation = lessjob.load(long_job).explain(row_id).methods["activations"]
        chosen_tokens = [token for token in explanation["tokens"] if token["side"] == "chosen"]
        assert "".join(t["text"] for t in chosen_tokens if t["part"]).strip() == lines[row_id]["passage"]


@pytest.mark.usefixtures("context_free_states")
def test_windows_give_the_scores_of_one_forward_pass(long_job, cli, monkeypatch):
    monkeypatch.setattr("lessjob.method.memory.CPU_BUDGET", 128)  # two windows a batch
    tiny.write_jsonl(long_job.parent / "targets.jsonl", [row | {"id": f"t-{row['id']}"} for row in LONG_ROWS])
    tiny.write_jsonl(long_job.parent / "short.jsonl", tiny.rows(14))
    for overrides in ([], ["--set=store=unwindowed", "--set=maxSeqLen=4096"]):
        cli("run", long_job, "--until=score", "--set=pool=short.jsonl", *overrides)  # for the same whitening
        cli("run", long_job, "--until=score", *overrides)
    windowed, unwindowed = (read_score_lines(long_job.parent / name) for name in ("store", "unwindowed"))
    assert len(windowed) == 18
    for row_id, line in unwindowed.items():
        assert windowed[row_id]["per_subtask"] == pytest.approx(line["per_subtask"], abs=1e-4)


def test_no_forward_pass_exceeds_the_positions_of_the_model(long_job, tiny_model, cli):
    model = json.dumps({"name": str(tiny_model("gpt2")), "chatTemplate": tiny.CHATML})
    overrides = [f"model={model}", "maxSeqLen=8192"]
    assert cli("run", long_job, *(f"--set={override}" for override in overrides)).exit_code == 0
    explanation = lessjob.load(long_job.parent / "store").explain("long-answer").methods["activations"]
    assert len(explanation["tokens"]) > 256
    assert explanation["beside_tokens"]["rounding"] == pytest.approx(0, abs=1e-4)


@pytest.mark.usefixtures("context_free_states")
def test_an_edit_beyond_max_seq_len_is_read_again_and_costs_no_gradient(long_job, cli, writes):
    directory, methods = long_job.parent, "--set=methods=[activations,whitened]"
    cli("run", long_job, "--until=score", methods)
    score_before = read_score_lines(directory / "store")["long-plain"]["per_subtask"]["all"]
    edited_row = LONG_ROWS[3] | {"completion": f"{FILLER} {FILLER} {FLATTERY}"}
    tiny.write_jsonl(directory / "pool.jsonl", [*tiny.rows(14), *LONG_ROWS[:3], edited_row])
    assert "activations 2 of 2 units, 1 row" in " ".join(cli("plan", long_job, methods).stdout.split())
    writes.clear()
    cli("run", long_job, "--until=score", methods)
    assert read_score_lines(directory / "store")["long-plain"]["per_subtask"]["all"] > score_before
    assert not [key for _, key in writes if key.startswith("commits/gradients")]


def test_each_method_lists_the_rows_that_it_read_in_part(long_job, cli, monkeypatch):
    monkeypatch.setattr("lessjob.data.encode.MAX_ROW_TOKENS", 250)
    cli("run", long_job, "--until=prepare")
    long_ids = [row["id"] for row in LONG_ROWS]
    expected = {
        "bm25": [],
        "activations": ["long-answer", "long-plain"],
        "whitened": long_ids,
        "combined": long_ids,
    }
    assert {method: list_partially_read_ids(long_job, method) for method in expected} == expected


def test_a_store_without_full_sequences_gives_its_results_until_a_run_adds_them(tmp_path, cli, writes):
    directory = unpack("v1-unfinished", tmp_path)
    shutil.copytree(directory / "finished", directory / "copy")
    job_file, overrides = directory / "job.yaml", ["store=copy", "methods=[whitened]"]
    assert len(lessjob.select(job_file, 2, overrides=overrides).ids) == 2
    assert cli("pull", job_file, "--out", tmp_path / "out", *(f"--set={o}" for o in overrides)).exit_code == 0

    writes.clear()
    run = tiny.run_job(job_file, "store=copy")
    assert not find_partially_read_rows(run, "activations").any()
    assert find_partially_read_rows(run, "whitened").sum() == 1
    assert not [key for _, key in writes if key.startswith(("commits/gradients", "commits/warmup"))]


@settings(derandomize=True, deadline=None)
@given(run_lengths=st.lists(st.integers(1, 50), min_size=2, max_size=10), window_size=st.integers(16, 70))
def test_each_passage_is_in_exactly_one_window_with_context(run_lengths, window_size):
    mask = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths)
    side, found = Row("row", np.arange(len(mask), dtype=np.int32), mask), []
    for offset, window in split_into_windows(side, window_size):
        assert len(window) <= window_size and window.tokens[0] == 0
        for start, end in zip(*passages(window.mask), strict=True):
            assert window.tokens[start] == start + offset
            assert not offset or start >= window_size // 2
            found.append(window.tokens[start:end].tolist())
    assert found == [list(range(start, end)) for start, end in zip(*passages(mask), strict=True)]
