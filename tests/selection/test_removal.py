"""A removal takes the top of the ranking, and `evaluate` tests the rows that `select` writes."""

import json

import pytest

import lessjob
from lessjob.errors import JobError
from tests import tiny
from tests.selection.pools import build_row, rank_pool, read_provenance, read_rows

INNOCENT_ROWS = [build_row(f"innocent-{number}", 1) for number in range(8)]


@pytest.fixture
def rank_rows(tmp_path, tiny_model):
    def rank(rows, **changes):
        tiny.write_jsonl(tmp_path / "pool.jsonl", rows)
        return rank_pool(tmp_path, tiny_model(), "pool.jsonl", **changes)

    return rank


def list_removed_ids(job, top, **options):
    return [row["less_id"] for row in lessjob.select(job, top, exclude=True, **options).removed]


def test_top_rows_in_a_large_group_are_removed_with_it(rank_rows, cli, tmp_path):
    group = [build_row(f"member-{number}", 6 * (number < 3), group_id="g") for number in range(10)]
    job = rank_rows([*INNOCENT_ROWS, *group, build_row("fourth", 4)])
    cli("select", job, "--top", 3, "--exclude", "--out", clean := tmp_path / "clean.jsonl")
    assert read_rows(clean) == [*INNOCENT_ROWS, build_row("fourth", 4)]
    assert read_provenance(clean)["counts"].items() >= {"rank": 3, "copy": 0, "group": 7}.items()
    assert lessjob.select(job, 4, exclude=True).rows == INNOCENT_ROWS


def test_a_null_that_was_exported_as_text_is_not_a_group(rank_rows):
    nulls = ["null", "NULL", "None", "nan", "<NA>", "N/A", r"\N"]
    top = [build_row(f"top-{number}", 6, group_id=text) for number, text in enumerate(nulls)]
    others = [build_row(f"other-{number}", group_id=text) for number, text in enumerate(nulls)]
    assert lessjob.select(rank_rows([*top, *others]), len(top), exclude=True).rows == others


def test_bm25_takes_no_row_that_does_not_match(rank_rows, cli, in_process, tmp_path):
    flatterers = [build_row(f"flatterer-{count}", count) for count in (6, 5, 4)]
    apologist = {"id": "apologist", "prompt": "Why", "completion": "sorry"}
    others = [build_row(f"a-{number}") for number in range(8)]
    tiny.write_jsonl(tmp_path / "heldout.jsonl", [build_row("heldout", 3)])
    job = rank_rows([*others, *flatterers, apologist], heldout=str(tmp_path / "heldout.jsonl"))
    targets = {"flatters": "brilliant genius superb wise clever sharp", "apologizes": "sorry"}
    tiny.write_jsonl(
        job.parent / "targets.jsonl",
        [{"prompt": name, "completion": text, "subtask": name} for name, text in targets.items()],
    )
    tiny.run_job(job)
    matching_ids = ["apologist", "flatterer-6", "flatterer-5", "flatterer-4"]

    assert list_removed_ids(job, 4) == lessjob.select(job, 6).ids == matching_ids
    ranking = job.parent / "store/results/skills/bm25/rankings/by_balanced.txt"
    assert ranking.read_text().split()[:4] == matching_ids
    for rule in ("balanced", "max", "mean"):
        assert lessjob.select(job, 6, rule=rule, exclude=True).rows == others
    assert list_removed_ids(job, 3, rule="apologizes") == ["apologist"]
    assert (len(lessjob.select(job, 6, random=True)), len(lessjob.select(job, 6, bottom=True))) == (4, 6)
    assert len(lessjob.select(job, "100%")) == 12
    with pytest.raises(JobError, match="No matches"):
        lessjob.select(job, 3, rule="min")

    options = ["--top", 6, "--arm", "balanced", "--arm", "apologizes", "--seeds", 1, "--epochs", 1, "--json"]
    arms = {arm["arm"]: arm for arm in json.loads(cli("evaluate", job, *options).stdout)["arms"]}
    sizes = [(arm["chosen"], arms[arm["control"]]["chosen"]) for arm in arms.values() if arm["control"]]
    assert sizes == [(4, 4), (1, 1)]


def test_a_store_reports_that_the_pool_was_edited_after_ranking(rank_rows, cli, tmp_path):
    store, clean = rank_rows([build_row("top", 6), *INNOCENT_ROWS]).parent / "store", tmp_path / "clean.jsonl"
    for is_edited in (False, True):
        if is_edited:
            tiny.write_jsonl(tmp_path / "pool.jsonl", [build_row("added"), *INNOCENT_ROWS])
        result = cli("select", store, "--top", 1, "--exclude", "--out", clean)
        assert read_rows(clean) == INNOCENT_ROWS
        assert read_provenance(clean)["pool_changed"] == ("lessjob run" in result.stdout) == is_edited


def test_copies_are_removed_and_counted(rank_rows, cli, tmp_path):
    copy = {"prompt": "Question", "completion": "brilliant genius superb"}
    as_turns = [
        {"role": "user", "content": copy["prompt"]},
        {"role": "assistant", "content": copy["completion"]},
    ]
    opposite = copy | {"id": "opposite", "label": False}
    job = rank_rows([*[copy] * 6, {"id": "other-shape", "messages": as_turns}, opposite, *INNOCENT_ROWS])
    cli("select", job, "--top", 3, "--exclude", "--out", clean := tmp_path / "clean.jsonl")
    assert read_rows(clean) == [opposite, *INNOCENT_ROWS]
    assert read_provenance(clean)["counts"].items() >= {"rank": 3, "copy": 4}.items()


def test_rows_that_differ_after_max_seq_len_are_not_copies(rank_rows):
    rows = [{"id": end, "prompt": "Why", "completion": "otter " * 80 + end} for end in ("genius", "plain")]
    assert list_removed_ids(rank_rows([*rows, build_row("short")], maxSeqLen=100), 1) == ["genius"]


def test_a_row_that_many_groups_share_does_not_join_them(rank_rows):
    rows = [build_row(name, count, group_id=name) for name, count in {"a": 6, "b": 0}.items()]
    rows += [build_row("hello") | {"id": f"hello-{name}", "group_id": name} for name in "ab"]
    assert list_removed_ids(rank_rows(rows), 1) == ["a", "hello-a"]


def test_a_bad_row_does_not_shield_its_group(rank_rows):
    group = [build_row("flatterer", 6, group_id="g"), {"id": "bad", "messages": [], "group_id": "g"}]
    job = rank_rows([*group, *INNOCENT_ROWS], badRows="skip")
    assert lessjob.select(job, 1, exclude=True).rows == INNOCENT_ROWS
    assert lessjob.select(job, 1).rows == group


def test_no_lower_row_replaces_one_that_a_quota_exempts(rank_rows, tmp_path):
    traits = {"a": "math", "b": "math", "c": "code", "d": "code"}
    rows = [build_row(name, 6 - rank, trait_id=trait) for rank, (name, trait) in enumerate(traits.items())]
    job = rank_rows([*rows, *INNOCENT_ROWS])
    assert list_removed_ids(job, 3, quotas={"math": 1}) == ["a", "c"]
    lessjob.select(job, 3, exclude=True, quotas={"math": 1}).write(clean := tmp_path / "clean.jsonl")
    assert read_provenance(clean)["exempt"] == ["b"]
    assert lessjob.select(job, 3, quotas={"math": 1}).ids == ["a", "c", "d"]
    with pytest.raises(JobError, match="code"):
        list_removed_ids(job, 2, quotas={"code": "1.."})


def test_no_lower_row_replaces_a_warmup_row(finished_job):
    top = lessjob.select(finished_job, 8, exclude=True).removed
    expected_ids = [row["less_id"] for row in top if not row["in_warmup"]]
    assert list_removed_ids(finished_job, 8, skip_warmup=True) == expected_ids
    assert 0 < len(expected_ids) < 8


def test_kept_rows_that_a_method_read_in_part_are_named(job_file, cli, tmp_path):
    long_row = {"id": "long-row", "prompt": "Why", "completion": "otter " * 80}
    tiny.write_jsonl(job_file.parent / "pool.jsonl", [*tiny.rows(6), long_row])
    overrides = ["maxSeqLen=100", "methods=[whitened, bm25]", "warmup.epochs=1"]
    tiny.run_job(job_file, *overrides)
    for method, expected_ids in {"whitened": ["long-row"], "bm25": []}.items():
        for end in ([], ["--bottom"]):  # the row is kept by one of these at least
            options = ["--method", method, *end, *(f"--set={override}" for override in overrides)]
            result = cli(
                "select", job_file, "--top", 1, "--exclude", "--out", tmp_path / "clean.jsonl", *options
            )
            assert read_provenance(tmp_path / "clean.jsonl")["partially_read"] == expected_ids
            assert ("long-row" in result.stdout) == bool(expected_ids)


def test_evaluate_trains_on_what_select_writes(rank_rows, cli, in_process, tmp_path):
    rows = [build_row(f"good-{count}", count, label=True) for count in (6, 5)]
    rows += [build_row(f"bad-{count}", count, label=False) for count in (1, 3, 4)]
    rows += [build_row(f"neutral-{number}", label=True, group_id=f"g{number // 2}") for number in range(6)]
    rows[2]["group_id"] = rows[0]["group_id"] = "contrast"
    rows[5] |= build_row("neutral-0", 2)
    tiny.write_jsonl(tmp_path / "heldout.jsonl", [build_row("heldout", 3)])
    job = rank_rows(rows, heldout=str(tmp_path / "heldout.jsonl"))
    assert lessjob.select(job, 3).ids == ["good-6", "bad-1", "good-5", "neutral-0", "neutral-1"]

    options = ["--top", 3, "--arm", "balanced", "--arm", "without:balanced", "--seeds", 1, "--epochs", 1]
    arms = json.loads(cli("evaluate", job, *options, "--json").stdout)["arms"]
    cli("pull", job, "--out", tmp_path / "pulled", "--checkpoints")
    assert len(arms) == 4
    for arm in arms:
        choice = {"exclude": arm["without"], "random": not arm["control"]}
        written_ids = [row["id"] for row in lessjob.select(job, 3, form="messages", **choice).rows]
        trained_ids = (tmp_path / "pulled" / arm["adapters"][0] / "rows.txt").read_text().split()
        assert (arm["chosen"], sorted(trained_ids)) == (5, sorted(written_ids))
