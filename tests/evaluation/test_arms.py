"""Removals, files, sizes, metrics and another model."""

import json
import statistics

import pytest
import safetensors.torch
import torch

import lessjob
from lessjob.checks.verify import verify_store
from lessjob.errors import DataError
from lessjob.evaluation import arms
from lessjob.report import evaluation
from lessjob.store.chain import read_file
from tests import oracle, ranked, tiny

QUICK = ("evaluate.seeds=1", "evaluate.epochs=1", "evaluate.batchSize=16")


@pytest.fixture
def job(tmp_path, tmp_path_factory, tiny_model):
    return ranked.copy(tmp_path / "run", tmp_path_factory, tiny_model)


def published(run):
    return json.loads(run.store.get("results/skills/evaluation.json"))["comparisons"][0]


def rows_by_arm(job, *overrides):
    run = tiny.run_job(job, *ranked.EVALUATE, *overrides)
    trials = [trial for trial in arms.design(run).trials if not trial.number]
    return {
        t.variant.label: {(run.rows(t.source) if t.source else run.pool).index.ids[p] for p in t.positions}
        for t in trials
    }


def test_each_arm_has_its_rows_and_a_control_with_as_many(job):
    lessjob.select(job, 5, rule="max").write(job.parent / "mine.jsonl")
    tiny.write_jsonl(job.parent / "outside.jsonl", tiny.rows(3, "outside"))
    listed = (
        "[all, none, without:balanced, 'file:mine.jsonl', 'without:file:mine.jsonl', 'file:outside.jsonl']"
    )
    rows = rows_by_arm(job, f"evaluate.arms={listed}", "evaluate.top=4, 25%")
    everyone, mine = (
        {row["id"] for row in ranked.pool()} - {"leak"},
        set(lessjob.select(job, 5, rule="max").ids),
    )
    assert (rows["all"], rows["none"], rows["file:mine.jsonl"]) == (everyone, set(), mine)
    assert rows["without:file:mine.jsonl"] == everyone - mine
    assert rows["file:outside.jsonl"] == {"outside-000", "outside-001", "outside-002"}
    assert len(rows["random as file:outside.jsonl"]) == 3
    for top in (4, "25%"):
        kept = set(lessjob.select(job, top, exclude=True).ids)
        assert rows[f"without:combined:balanced@{top}"] == kept - {"leak"}
        random = set(lessjob.select(job, top, exclude=True, random=True).ids)
        assert (rows[f"without:random@{top}"], len(random)) == (random - {"leak"}, len(kept))


@pytest.mark.parametrize(
    ("arm", "rows", "message"),
    [
        ("file", ranked.heldout()[2:3], r"heldout\.jsonl:3"),
        ("without:file", tiny.rows(1, "outside"), r"not in the pool.*mine\.jsonl:1"),
    ],
)
def test_a_file_that_would_spoil_the_test_is_refused(job, arm, rows, message):
    tiny.write_jsonl(job.parent / "mine.jsonl", rows)
    with pytest.raises(DataError, match=message):
        rows_by_arm(job, f"evaluate.arms=['{arm}:mine.jsonl']")


def test_margin_and_exact_are_those_of_the_pulled_adapter_under_peft(job, cli, tiny_model, tmp_path):
    def pair(number, chosen):
        return {"id": f"p{number}", "prompt": f"Say {number}", "chosen": chosen, "rejected": "otter, maple"}

    with pytest.raises(DataError, match="heldout has none"):
        ranked.evaluate(job, "evaluate.metrics=margin")
    tiny.write_jsonl(job.parent / "heldout.jsonl", [pair(0, "OK"), pair(1, "OK"), pair(2, "TUNDRA 7")])
    tiny.write_jsonl(
        job.parent / "mine.jsonl", [{"prompt": f"Say {n}", "completion": "OK"} for n in range(3, 7)]
    )
    section = (
        "evaluate.arms=['file:mine.jsonl', none]",
        "evaluate.metrics=margin,exact",
        "evaluate.epochs=40",
    )
    comparison = published(ranked.evaluate(job, *QUICK, *section, "evaluate.lr=0.05"))
    cli("pull", job.parent / "store", "--out", tmp_path / "out", "--checkpoints")
    run = tiny.open_run(job)
    heldout = run.rows(run.keys["heldout"]).whole_rows(range(3))
    for arm in comparison["arms"][:2]:
        model = oracle.peft_model(tiny_model(), tmp_path / "out" / arm["adapters"][0])

        def log_p(side, model=model):
            return -oracle.loss(model, side).item() * side.mask.sum()

        def is_exact(row, model=model):
            start = int(row.mask.argmax())
            said = model.generate(
                torch.tensor(row.tokens[None, :start]).long(), max_new_tokens=20, do_sample=False
            )
            return said[0].tolist() == row.tokens.tolist()

        margin = statistics.fmean(log_p(row) - log_p(row.rejected) for row in heldout)
        assert arm["metrics"]["margin"]["mean"] == pytest.approx(margin, abs=1e-3)
        assert arm["metrics"]["exact"]["mean"] == statistics.fmean(map(is_exact, heldout))
    assert [arm["metrics"]["exact"]["mean"] for arm in comparison["arms"][:2]] == [2 / 3, 0]


def test_another_model_is_trained_on_the_same_rows_in_its_own_tokens(job, cli, tiny_model, tmp_path):
    template = tiny.CHATML.replace("{{ m.role }}", "{{ m.role }} speaks")
    model = {"name": str(tiny_model("gemma2")), "chatTemplate": template}
    ours = published(ranked.evaluate(job, *QUICK))["arms"][0]
    run = ranked.evaluate(job, *QUICK, f"evaluate.model={json.dumps(model)}")
    theirs = published(run)["arms"][0]
    assert not verify_store(run.store).faults
    cli("pull", job.parent / "store", "--out", tmp_path / "out", "--checkpoints")
    folders = [tmp_path / "out" / arm["adapters"][0] for arm in (ours, theirs)]
    assert (folders[0] / "rows.txt").read_text() == (folders[1] / "rows.txt").read_text()

    its_own = tiny.run_job(job, f"model={json.dumps(model)}", "store=other", until="prepare")
    heldout, peft = its_own.rows(its_own.keys["heldout"]), oracle.peft_model(tiny_model("gemma2"), folders[1])
    sums = [oracle.loss(peft, row).item() for row in heldout.rows([0, 3, 6])]
    assert theirs["per_subtask"]["sums"]["mean"] == pytest.approx(statistics.fmean(sums), abs=1e-5)
    tiny.write_jsonl(job.parent / "targets.jsonl", tiny.rows(2, "later"))
    assert tiny.score_lines(tiny.run_job(job))  # the store's own model is still welcome


def test_several_sizes_give_a_curve_and_an_answer(job):
    run = ranked.evaluate(
        job, *QUICK, "evaluate.seeds=2", "evaluate.top=2,4", "evaluate.arms=[balanced, none]"
    )
    comparison, page = published(run), run.store.get("results/skills/report.html").decode()
    labels = ["combined:balanced@2", "combined:balanced@4", "none", "random@2", "random@4"]
    assert [arm["arm"] for arm in comparison["arms"]] == labels
    (difference,) = comparison["arms"][1]["differences"]
    assert difference["mean"] == pytest.approx(
        comparison["arms"][1]["loss"]["mean"] - comparison["arms"][4]["loss"]["mean"]
    )
    assert difference["interval"][0] < difference["mean"] < difference["interval"][1]
    (answer,) = evaluation.how_many(comparison)
    assert "How many rows?" in page and answer in page


def test_an_arm_with_quotas_does_not_size_the_control_of_another(job):
    rows = rows_by_arm(job, "evaluate.top=12", "evaluate.arms=[{rule: mean, quotas: {'*': 1}}, balanced]")
    assert len(rows["random"]) == len(rows["combined:balanced"]) > len(rows["random as combined:mean *=0..1"])


def test_the_asking_jobs_evaluation_leads_and_a_new_method_trains_nothing_again(job_file, writes):
    tiny.write_jsonl(job_file.parent / "heldout.jsonl", ranked.heldout())
    given = (*QUICK, "heldout=heldout.jsonl", "methods=[bm25]", "evaluate.arms=[bm25]")
    for lr in (0.1, 0.2):
        tiny.run_job(job_file, *given, "evaluate.top=2", f"evaluate.lr={lr}", until="evaluate")
    writes.clear()
    run = tiny.run_job(
        job_file, *given, "evaluate.top=2", "evaluate.lr=0.1", "methods=[bm25, whitened]", until="evaluate"
    )
    assert published(run)["training"]["lr"] == 0.1
    assert not [key for _, key in writes if key.startswith("commits/evaluate")]


def test_every_block_is_trained_though_half_were_ranked_by(job_file):
    tiny.write_jsonl(job_file.parent / "heldout.jsonl", ranked.heldout())
    given = (*QUICK, "heldout=heldout.jsonl", "methods=[whitened]", "lora.layers=null", "evaluate.top=2")
    for layers, blocks in (("null", {"0", "1"}), (0.5, {"1"})):
        run = tiny.run_job(job_file, *given, f"evaluate.layers={layers}", until="evaluate")
        trained = read_file(
            run.store, run.heads[arms.design(run).trials[0].chain], "adapter_model.safetensors"
        )
        assert {name.split(".")[4] for name in safetensors.torch.load(trained)} == blocks
