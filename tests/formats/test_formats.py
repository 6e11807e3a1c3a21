"""What earlier releases stored must still open. The archives are never made again.

v1.tar.gz holds a tiny model, an evaluated run whose data files are gone, and a curated release.
v2.tar.gz holds the same, with every method, and a pool that was edited after its first ranking.
v2-drifted.tar.gz holds a job with its files, and a store that ranked 8 rows with the statistics of 3.
v1-unfinished.tar.gz holds a job with its files, its finished store, and two that were killed on the way.
"""

import json
import tarfile
from pathlib import Path

import pytest

from lessjob.checks.verify import verify_store
from lessjob.errors import DataError
from lessjob.scoring.pruning import prune
from lessjob.store.chain import read_chain
from tests import tiny


def unpack(name, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz")) as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"


@pytest.fixture(params=["v1", "v2"])
def stored(request, tmp_path):
    return unpack(request.param, tmp_path)


def cosines(store, method):
    lines = (store / f"results/skills/{method}/scores/scores.jsonl").read_text().splitlines()
    return {
        (line["less_id"], checkpoint, subtask): value
        for line in map(json.loads, lines)
        for checkpoint, values in line["per_checkpoint"].items()
        for subtask, value in values.items()
    }


@pytest.mark.parametrize("store", ["in-warmup", "in-gradients", "finished", "new"])
def test_a_run_of_format_1_goes_on_to_the_scores_that_it_would_have_had(store, tmp_path, cli, monkeypatch):
    stored = unpack("v1-unfinished", tmp_path)
    expected = {method: cosines(stored / "finished", method) for method in ("whitened", "infadam")}
    monkeypatch.setattr("lessjob.method.memory.CPU_BUDGET", 100)  # as it was made with
    before = dict(tiny.open_run(stored / "job.yaml", f"store={store}").heads)
    assert store == "new" or cli("status", stored / store).exit_code == 0

    as_then = ["lora.layers=1", "features.checkpoints=all", "features.bits=16"] if store == "new" else []
    run = tiny.run_job(stored / "job.yaml", f"store={store}", *as_then)
    assert run.method == ("combined" if store == "new" else "whitened")
    for chain, head in before.items():
        assert head in read_chain(run.store, chain)
    for method, values in expected.items():  # made on another processor, perhaps
        assert cosines(stored / store, method) == pytest.approx(values, abs=2e-4)
    lines = tiny.score_lines(run, "bm25")
    flagged = {key: [line["less_id"] for line in lines if line[key]] for key in ("duplicate_of", "truncated")}
    assert flagged == {"duplicate_of": ["copy"], "truncated": ["row-001"]}
    assert cli("verify", stored / store).exit_code == 0


def test_a_pool_of_format_1_can_be_edited_but_not_mistyped(tmp_path):
    stored = unpack("v1-unfinished", tmp_path)
    with pytest.raises(DataError, match="no such file"):
        tiny.open_run(stored / "job.yaml", "pool=v2/pool.jsonl")
    tiny.write_jsonl(stored / "more.jsonl", tiny.rows(1, "more"))
    run = tiny.run_job(stored / "job.yaml", "pool=[more.jsonl, pool.jsonl]")
    assert list(run.pool.segment_sizes.values()) in ([10, 1], [1, 10])
    assert len(tiny.score_lines(run)) == 11


def test_a_store_of_format_1_can_be_pruned_and_can_lend_its_warmup(tmp_path, cli):
    stored = unpack("v1-unfinished", tmp_path)
    job, before = stored / "job.yaml", cosines(stored / "finished", "whitened")
    kept = (stored / "pool.jsonl").read_text().splitlines(keepends=True)[2:]
    (stored / "pool.jsonl").write_text("".join(kept))
    assert prune(tiny.run_job(job, "store=finished", until="prepare")) == 0  # the last to finish has them all
    assert prune(tiny.run_job(job, "store=finished", "methods=whitened"))
    (stored / "pool.jsonl").write_text("".join(reversed(kept)))
    tiny.run_job(job, "store=finished", "methods=whitened")
    assert not verify_store((run := tiny.open_run(job, "store=finished")).store).faults
    lent = tiny.run_job(
        job, "store=new", "warmup.from=finished", "methods=whitened", "features.checkpoints=all"
    )
    assert (run.job.features.bits, lent.job.features.bits) == (16, 8)
    for store, error in (("finished", 1e-6), ("new", 1e-2)):
        found = cosines(stored / store, "whitened")
        assert found == pytest.approx({key: before[key] for key in found}, abs=error)
        assert 0 < len(found) < len(before)


def test_a_stored_run_is_finished_and_its_trials_are_not_trained_again(stored, cli, writes):
    assert json.loads(cli("status", stored / "store", "--json").stdout)["finished"]
    tiny.run_job(stored / "job.yaml", until="evaluate")
    redone = ("commits/prepare", "commits/warmup", "commits/gradients", "commits/targets", "commits/evaluate")
    assert not [key for _, key in writes if key.startswith(redone) or "/whitened/1/" in key]


def test_a_stored_run_verifies_and_gives_its_results(stored, cli, tmp_path):
    assert cli("verify", stored / "store").exit_code == 0
    assert cli("pull", stored / "store", "--out", tmp_path / "out", "--checkpoints").exit_code == 0
    for name in ("whitened/scores/scores.jsonl", "evaluation.json"):
        pulled, kept = (folder / "results/skills" / name for folder in (tmp_path / "out", stored / "store"))
        assert pulled.read_bytes() == kept.read_bytes()
    assert cli("select", stored / "job.yaml", "--top", 2, "--out", tmp_path / "train.jsonl").exit_code == 0
    chosen = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    assert [row["messages"][0]["role"] for row in chosen] == ["user", "user"]


def test_a_stored_run_takes_a_new_target_in_the_basis_of_its_old_features(stored, cli):
    cli("select", stored / "store", "--top", 1, "--out", stored / "later.jsonl")
    before = dict(tiny.open_run(stored / "job.yaml").heads)
    run = tiny.run_job(stored / "job.yaml", "targets.later=later.jsonl", "evaluate.target=skills")
    assert all(run.heads[chain] == head for chain, head in before.items() if chain != "job")
    best = tiny.score_lines(run, name="later")[0]
    assert best["less_id"] == json.loads((stored / "later.jsonl").read_text())["id"]
    assert [cosines["all"] for cosines in best["per_checkpoint"].values()] == pytest.approx([1, 1], abs=1e-3)


def test_a_stored_release_verifies_and_is_ranked_against_new_targets(stored, cli):
    assert cli("verify", stored / "release").exit_code == 0
    job_file = tiny.write_job(stored / "new", stored / "model", pool=str(stored / "release"))
    run = tiny.run_job(job_file)
    assert run.heads["prepare/pool"].meta["counts"]["rows"] == 8 == len(tiny.score_lines(run))


def test_a_training_release_is_refused_as_targets_even_when_the_pools_is_gone(stored, cli):
    job_file = tiny.write_job(stored / "new", stored / "model", pool=str(stored / "release"))
    tiny.run_job(job_file, until="prepare")
    (stored / "release").rename(stored / "moved")
    refused = cli("stage", "prepare", job_file, "--set", "targets.pairs=../moved")
    assert (refused.exit_code, "is a training release" in refused.stderr) == (3, True)


@pytest.mark.parametrize(
    ("command", "argument", "manifest"),
    [
        ("run", "job.yaml", "store/commits/job/000099.json"),
        ("status", "store", "store/commits/job/000099.json"),
        ("verify", "release", "release/manifest.json"),
    ],
)
def test_what_a_later_release_stored_is_refused_and_left_alone(command, argument, manifest, stored, cli):
    (stored / manifest).write_text('{"format": 3}')
    before = {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}
    refused = cli(command, stored / argument)
    assert (refused.exit_code, "Upgrade lessjob" in refused.stderr) == (3, True)
    assert {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()} == before
