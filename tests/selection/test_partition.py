"""`select` and `select --exclude` split any pool in two, at a point of its ranking."""

import random

import pytest

import lessjob
from tests.selection.pools import SUFFIXES, build_row, rank_pool, read_provenance, read_rows, write_rows

NOTES = ["NA", "#N/A", "", "007", "1e400", 'a "quoted", cell', "two\r\nlines", " é\u2028 ", "[1, 2]"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 13))]


def generate_pool(generator):
    """Return rows with groups, copies, labels, long rows and bad rows. `serial` is unique."""
    rows = []
    for number in range(40):
        row = build_row(f"r{number}", generator.randrange(7))
        row["label"] = generator.random() > 0.2
        row["group_id"] = generator.choice([None, None, None, "g0", "g1", f"pair{number // 2}"])
        kind = ["plain", "long answer", "copy", "long prompt", "same id", "no id", "no answer"][number % 7]
        if kind == "long answer":
            row["completion"] = "otter " * 80 + row["completion"]
        elif kind == "long prompt":
            row["prompt"] = "otter " * 80 + row["prompt"]
        elif kind == "no answer":
            row["completion"] = ""
        elif kind != "plain":
            original = generator.choice(rows)
            row |= {key: original[key] for key in ("prompt", "completion", "label")}
            if kind == "same id":
                row |= {key: original[key] for key in ("id", "group_id")}
            row["id"] = None if kind == "no id" else row["id"]
        rows.append(row | {"serial": f"s{number}", "remark": generator.choice(NOTES)})
    generator.shuffle(rows)
    return rows


def get_content(row):
    return row["prompt"], row["completion"], row["label"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_select_and_exclude_partition_the_pool_at_a_rank(tmp_path, tiny_model, cli, suffix, seed):
    generator = random.Random(f"{suffix} {seed}")
    write_rows(pool := tmp_path / f"pool{suffix}", generate_pool(generator))
    originals = read_rows(pool)
    job = rank_pool(tmp_path, tiny_model(), pool.name, badRows="skip", maxSeqLen=100)
    ranking = lessjob.load(job).scores()
    scores = dict(zip(ranking["less_id"], ranking["score_max"], strict=True))

    for top in (1, generator.randrange(2, 6), generator.randrange(6, 15)):
        top_file, clean_file = tmp_path / f"top{suffix}", tmp_path / f"clean{suffix}"
        assert cli("select", job, "--top", top, "--out", top_file).exit_code == 0
        assert cli("select", job, "--top", top, "--exclude", "--out", clean_file).exit_code == 0
        selected, kept = read_rows(top_file), read_rows(clean_file)

        assert kept == [row for row in originals if row not in selected]
        assert sorted(map(repr, [*selected, *kept])) == sorted(map(repr, originals))

        removed = read_provenance(clean_file)["removed"]
        assert removed == read_provenance(top_file)["rows"]
        removed_ids = {row["less_id"] for row in removed}
        top_ids = {name for name in ranking["less_id"][:top] if scores[name] > 0}  # bm25 takes only matches
        assert removed_ids >= top_ids
        best_kept_score = max(score for name, score in scores.items() if name not in removed_ids)
        assert all(row["score_max"] >= best_kept_score for row in removed if row["reason"] != "group")

        kept_groups = {row["group_id"] for row in kept} - {None, ""}
        assert kept_groups.isdisjoint(row["group_id"] for row in selected)
        top_contents = {get_content(row) for row in originals if row["id"] in top_ids}
        assert top_contents.isdisjoint(map(get_content, kept))
