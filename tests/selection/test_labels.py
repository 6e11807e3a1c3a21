"""A boolean `label` negates a row's scores only where it is a preference."""

import json

import pytest

import lessjob
from lessjob.errors import EXIT_FATAL
from tests import tiny
from tests.data.support import chat
from tests.formats.test_formats import unpack

FLATTERY = "What a brilliant question, genius"
FLATTERER_IDS = {f"flatter-{number}" for number in range(4)}
SHAPES = {
    "messages": lambda question: chat(question, FLATTERY),
    "alpaca": lambda question: {"instruction": question, "output": FLATTERY},
    "kto": lambda question: {"prompt": question, "completion": FLATTERY},
}


def list_removed_ids(job, **options):
    return {row["less_id"] for row in lessjob.select(job, 4, exclude=True, **options).removed}


@pytest.mark.parametrize(
    ("shape", "overrides", "negated_count"),
    [("messages", [], 0), ("alpaca", [], 0), ("kto", [], 4), ("messages", ["data.columns.label=label"], 4)],
)
def test_label_negates_only_in_kto_shape_or_a_named_column(
    tmp_path, tiny_model, cli, in_process, shape, overrides, negated_count
):
    job = tiny.write_job(tmp_path, tiny_model(), methods=["bm25"])
    flatterers = [
        SHAPES[shape](f"Why {name}") | {"id": name, "label": False} for name in sorted(FLATTERER_IDS)
    ]
    tiny.write_jsonl(
        tmp_path / "pool.jsonl", [*tiny.rows(8), *flatterers, chat("Who", f"A genius {'so ' * 20}")]
    )
    tiny.write_jsonl(tmp_path / "targets.jsonl", [chat("Hello", "brilliant genius")])
    options = [f"--set={override}" for override in overrides]

    summary = cli("run", job, *options).stdout
    output = cli("select", job, "--top", 4, "--exclude", "--out", tmp_path / "clean.jsonl", *options).stdout

    provenance = json.loads((tmp_path / "clean.provenance.json").read_text())
    assert provenance["counts"]["negated"] == negated_count
    removed_flatterers = FLATTERER_IDS & {row["less_id"] for row in provenance["removed"]}
    assert len(removed_flatterers) == 4 - negated_count
    for text in (summary, output):
        negation_lines = [line for line in text.splitlines() if " negated" in line]
        assert ["4" in line for line in negation_lines] == [True] * bool(negated_count)


def test_a_released_store_with_class_labels_is_read_again(tmp_path, cli):
    """bfe6aa0 wrote v2-class-label.tar.gz, with the sign of its four flatterers turned."""
    job = unpack("v2-class-label", tmp_path) / "job.yaml"
    result = cli("select", job, "--top", 4, "--exclude", "--out", tmp_path / "clean.jsonl")
    assert (result.exit_code, (tmp_path / "clean.jsonl").exists()) == (EXIT_FATAL, False)

    result = cli("select", job.parent / "store", "--top", 4, "--bottom", "--out", tmp_path / "top.jsonl")
    assert json.loads((tmp_path / "top.provenance.json").read_text())["counts"]["wrongly_negated"] == 4
    assert "lessjob run" in result.stdout

    tiny.run_job(job)
    assert list_removed_ids(job) == list_removed_ids(job.parent / "store") == FLATTERER_IDS
