import hashlib
import json
import subprocess
import sys
from collections import Counter

import pytest

import lessjob
from lessjob.errors import EXIT_FATAL
from lessjob.run.rows import Index
from lessjob.selection.duplicates import find_duplicates, stock_prompts
from tests import ranked, tiny


@pytest.fixture
def job(tmp_path, tmp_path_factory, tiny_model):
    return ranked.copy(tmp_path / "run", tmp_path_factory, tiny_model)


@pytest.fixture
def select(cli, job):
    """Runs `select`, and returns the provenance file."""

    def run(*options, source=job):
        result = cli("select", source, "--out", job.parent / "train.jsonl", *options)
        assert result.exit_code == 0, result.output
        return json.loads((job.parent / "train.provenance.json").read_text()) | {"said": result.stdout}

    return run


def ids(provenance):
    return [row["less_id"] for row in provenance["rows"]]


def test_rows_are_written_byte_for_byte_beside_their_scores(job, select):
    side = select("--top", "100%", "--keep-duplicates", "--method", "infadam")
    written = (job.parent / "train.jsonl").read_bytes()
    assert sorted(written.splitlines()) == sorted((job.parent / "pool.jsonl").read_bytes().splitlines())
    assert ids(side) == [json.loads(line)["id"] for line in written.splitlines()]
    assert side["sha256"] == hashlib.sha256(written).hexdigest()
    published = {line["less_id"]: line for line in tiny.score_lines(tiny.open_run(job), "infadam")}
    for row in side["rows"]:
        shared = row.keys() & published[row["less_id"]].keys()
        assert shared >= {"score_max", "per_subtask", "in_warmup", "trait_id"}
        assert all(row[key] == published[row["less_id"]][key] for key in shared)


def test_duplicates_of_targets_and_heldout_rows_are_flagged_and_left_out(select):
    side = select("--top", "100%")
    assert {row["less_id"]: row["duplicate_of"] for row in side["duplicates"]} == {
        "copy": {"set": "targets.skills", "id": "target-002", "same": "conversation"},
        "leak": {"set": "heldout", "id": "heldout-000", "same": "prompt"},
    }
    assert set(ids(side)) == {row["id"] for row in ranked.pool()} - {"copy", "leak"}
    assert "2, left out" in side["said"]
    assert "Fewer than the 36 asked for" in side["said"]

    (best,) = select("--top", 1, "--rule", "lists", "--keep-duplicates")["rows"]
    assert (best["less_id"], best["duplicate_of"]["id"]) == ("copy", "target-002")


def test_a_prompt_that_the_whole_pool_shares_makes_no_duplicate():
    names = [str(row) for row in range(20)]
    pool = Index(ids=names, gists=[f"poem {name}" for name in names])
    targets = Index(ids=["t"], gists=["poem 7"])
    assert list(find_duplicates(pool, {"t": targets}, stock_prompts(pool))) == [7]


@pytest.mark.parametrize("options", [(), ("--bottom",), ("--random",), ("--rule", "min"), ("--skip-warmup",)])
def test_pairs_are_taken_whole(select, options):
    side = select("--top", 25, *options)
    assert set(Counter(row["group_id"] for row in side["rows"] if row["group_id"]).values()) == {2}


def test_trl_trains_on_the_file_as_it_is(job, select, tiny_model, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    select("--top", "100%")
    rows = Dataset.from_json(str(job.parent / "train.jsonl"), cache_dir=str(tmp_path))
    settings = SFTConfig(
        tmp_path / "out", max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no"
    )
    trainer = SFTTrainer(str(tiny_model()), settings, train_dataset=rows)
    assert (len(trainer.train_dataset), trainer.train().global_step) == (34, 1)


def test_warmup_rows_stay_unless_they_are_skipped(select):
    assert sum(row["in_warmup"] for row in select("--top", "100%", "--keep-duplicates")["rows"]) == 7
    assert not any(row["in_warmup"] for row in select("--top", "100%", "--skip-warmup")["rows"])


def test_the_default_is_balanced_and_the_bottom_is_apart_from_it(select):
    top, bottom = select("--top", "34%"), select("--top", 6, "--bottom")
    assert (
        list(Counter(row["taken_for"] for row in top["rows"] if row["reason"] == "rank").values()) == [4] * 3
    )
    assert not set(ids(top)) & set(ids(bottom))


def test_random_rows_are_as_many_and_repeatable(select):
    first, again, other = (ids(select("--top", 9, "--random", *seed)) for seed in ((), (), ("--seed", 1)))
    assert len(first) == len(other) == len(ids(select("--top", 9)))
    assert first == again != other


def test_quotas_bound_each_trait(select):
    side = select("--top", 12, "--quota", "sums=7..", "--quota", "shouts=0", "--quota", "*=25%")
    counts = Counter(row["trait_id"] for row in side["rows"])
    assert (counts.total(), counts["shouts"]) == (12, 0)
    assert counts["sums"] >= 7
    assert counts["lists"] <= 3


def test_the_store_alone_and_the_api_give_the_same_rows(job, select):
    expected = ids(select("--top", 7, "--rule", "mean"))
    given = {row["id"]: row for row in ranked.pool()}
    for name in ("pool", "targets", "heldout"):
        (job.parent / f"{name}.jsonl").unlink()
    assert ids(select("--top", 7, "--rule", "mean", source=job.parent / "store")) == expected
    chosen = lessjob.select(job, 7, rule="mean")
    assert (chosen.ids, chosen.rows) == (expected, [given[name] for name in expected])


def test_the_job_s_method_is_the_default(select):
    by_job = select("--top", 9, "--set", "method=infadam")
    assert by_job["rows"] == select("--top", 9, "--method", "infadam")["rows"] != select("--top", 9)["rows"]


def test_selecting_and_reporting_import_no_torch_and_the_package_no_numpy(job):
    script = (
        "import sys, lessjob; assert 'numpy' not in sys.modules; import lessjob.stages.table, "
        "lessjob.results.page; print(len(lessjob.select(sys.argv[1], 3)), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, job], text=True) == "3 False\n"


def test_a_heldout_set_that_is_not_prepared_cannot_leak(cli, job):
    tiny.write_jsonl(job.parent / "heldout.jsonl", ranked.pool()[:3])
    result = cli("select", job, "--top", 3, "--out", job.parent / "train.jsonl")
    assert (result.exit_code, "heldout is new or edited" in result.stderr) == (EXIT_FATAL, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--top", "0.1"), "such as 5%"),
        (("--rule", "balance"), "Did you mean balanced?"),
        (("--method", "adam"), "choose from whitened, infadam, activations"),
        (("--target", "skill"), "Did you mean skills?"),
        (("--quota", "sum=1"), "Did you mean sums?"),
        (("--quota", "sums=3..", "--quota", "lists=3.."), "need 6 rows"),
        (("--quota", "sums=3..1"), "LEAST..MOST"),
        (("--top", 30, "--quota", "sums=20.."), "miss sums by"),
        (("--random", "--bottom"), "not both"),
        (("--seed", 1), "--random"),
        (("--out", "pool.jsonl"), "among the job's inputs"),
        (("--out", "job.yaml"), "JSON Lines"),
        (("--out", "pool2.jsonl", "--set", "pool=pool*.jsonl"), "among the job's inputs"),
        (("--out", "store/commits/job/000000.json"), "among the store's commits"),
        (("--out", "store"), "not a local file"),
        (("--out", "s3://bucket/train.jsonl"), "not a local file"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(cli, job, monkeypatch, options, message):
    def files():
        return {path: path.read_bytes() for path in job.parent.rglob("*") if path.is_file()}

    monkeypatch.chdir(job.parent)
    before, result = files(), cli("select", job, "--top", 5, "--out", "train.jsonl", *options)
    assert result.exit_code == EXIT_FATAL
    assert message in result.stderr
    assert files() == before
