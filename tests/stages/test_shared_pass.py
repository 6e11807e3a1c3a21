"""With the adapter on the upper half, `gradients` also does the work of `activations`."""

import tempfile

import pytest

from lessjob.method.activations import LowerHalf
from lessjob.stages.table import STAGES, stages_of, waves
from tests import tiny
from tests.stages.test_kills import assert_tidy, kill, scores


@pytest.fixture
def job_file(tmp_path, tiny_model):
    """Its shard takes several batches. The first has a row past `maxSeqLen`, and the last has a pair."""
    job_file = tiny.write_job(
        tmp_path,
        tiny_model(),
        lora={"layers": 0.5},
        features={"shards": 1, "checkpoints": "last"},
        warmup={"epochs": 1, "fraction": 0.2},
        methods=["whitened", "activations"],
        control="control.jsonl",
        maxSeqLen=160,
        saveEverySeconds=0,
    )
    pool = tiny.rows(6)
    pool[0]["messages"][1]["content"] += " please" * 100
    pool[1]["messages"][0]["content"] += " please" * 12
    pair = {"id": "pair", "prompt": "Add 1 and 2", "chosen": "It is 3.", "rejected": "No."}
    tiny.write_jsonl(tmp_path / "pool.jsonl", [*pool, pair])
    tiny.write_jsonl(tmp_path / "control.jsonl", tiny.rows(2, "control"))
    return job_file


def test_one_pass_gives_the_scores_of_two(job_file, monkeypatch):
    run = tiny.run_job(job_file, "store=separate", until="prepare")
    tiny.run_stages(run, [STAGES["activations"]])
    expected = scores(tiny.run_job(job_file, "store=separate"))

    run = tiny.run_job(job_file, until="warmup")
    forward_ids, forward = [], LowerHalf.forward
    monkeypatch.setattr(
        LowerHalf,
        "forward",
        lambda half, sides: forward_ids.extend(s.id for s in sides) or forward(half, sides),
    )
    tiny.run_stages(run, [STAGES["gradients"]])
    run.refresh()
    assert not STAGES["activations"].missing(run)
    assert forward_ids.count("row-005") == 1  # for the fit alone
    assert forward_ids.count("row-000") > 2  # in windows
    assert scores(tiny.run_job(job_file)) == expected


@pytest.mark.parametrize(("layers", "expected_wave"), [(0.5, 3), (1.0, 1)])
def test_activations_waits_only_for_a_pass_that_serves_it(layers, expected_wave, job_file):
    job = tiny.open_run(job_file, f"lora.layers={layers}").job
    assert STAGES["activations"] in waves(job, stages_of(job))[expected_wave]


@pytest.mark.sweep
def test_killed_at_every_commit_the_pass_resumes_to_the_same_bytes(job_file):
    clean = tiny.run_job(job_file)
    chains = [chain for chain in clean.heads if chain.startswith(("gradients", "activations"))]
    commit_count = sum(clean.heads[chain].number + 1 for chain in chains)
    assert commit_count > 9
    for writes in range(commit_count):
        store = f"store={tempfile.mkdtemp(dir=job_file.parent)}"
        tiny.run_job(job_file, store, until="warmup")
        kill(job_file, [store], writes, ("commits/gradients", "commits/activations"))
        resumed = tiny.run_job(job_file, store)
        assert scores(resumed) == scores(clean)
        assert_tidy(resumed)
