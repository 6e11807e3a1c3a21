import json

import numpy as np
import pytest
import torch

import lessjob
from lessjob.errors import JobError
from lessjob.scoring import METHODS
from lessjob.scoring.activations import _sides
from tests import oracle, ranked, tiny


def pair(name, chosen, rejected, **more):
    return {"id": name, "prompt": f"Say {name}", "chosen": chosen, "rejected": rejected, **more}


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_model):
    """With pairs, rows that are labelled false and awkward text, in the pool and among the targets."""
    job = tiny.write_job(tmp_path_factory.mktemp("explained"), tiny_model())
    turns = [
        {"role": "user", "content": "Say it"},
        {"role": "assistant", "content": f"OTTER 東京都 {ranked.MARKUP}\x1b[2J"},
    ]
    odd = [pair("pair", "OTTER MAPLE!", "otter, maple"), {"id": "odd", "messages": turns}]
    tiny.write_jsonl(
        job.parent / "pool.jsonl", [*tiny.rows(10), tiny.rows(2, "bad")[1] | {"kto_tag": False}, *odd]
    )
    targets = [*tiny.rows(5, "target", subtasks=True), pair("loud", "OTTER 東京!", "otter", subtask="shouts")]
    unwanted = tiny.rows(3, "quiet")[2] | {"subtask": "shouts", "kto_tag": False}
    tiny.write_jsonl(job.parent / "targets.jsonl", [*targets, unwanted])
    tiny.run_job(job, until="explain")
    return job


@pytest.mark.parametrize("name", ["row-001", "pair", "bad-001", "odd"])
def test_the_parts_add_up_to_the_published_score_with_next_to_no_rounding(job, name):
    found = lessjob.load(job).explain(name, subtask="shouts").methods
    assert found.keys() == METHODS.keys()
    for method, own in found.items():
        (line,) = (line for line in tiny.score_lines(tiny.open_run(job), method) if line["less_id"] == name)
        scale = sum(abs(token["part"]) for token in own["tokens"])
        assert own["score"] == line["per_subtask"]["shouts"]
        for way in ("tokens", "targets"):
            beside = own[f"beside_{way}"]
            assert sum(item["part"] for item in own[way]) + sum(beside.values()) == pytest.approx(
                own["score"]
            )
            assert abs(beside["rounding"]) <= 2e-3 * scale + 1e-9, (method, way)
        assert {target["id"] for target in own["targets"]} == {
            "target-001",
            "target-004",
            "loud",
            "quiet-002",
        }
    assert any(token["part"] for token in found["bm25"]["tokens"]) or name in ("row-001", "bad-001")


def test_a_passage_has_all_of_the_parts_and_they_make_its_cosine(job):
    run = tiny.open_run(job)
    tokens = (
        lessjob.load(job)
        .explain("row-004", method="activations", subtask="sums")
        .methods["activations"]["tokens"]
    )
    (line,) = (
        x
        for x in map(json.loads, run.store.get("results/skills/passages.jsonl").splitlines())
        if x["less_id"] == "row-004"
    )
    assert (
        "".join(t["text"] for t in tokens if t["part"]).removesuffix("<|im_end|>").strip()
        == line["best"]["sums"]
    )
    cosine = _sides(run, run.keys["targets.skills"])[0]["cosines"][4, 0, 2]
    assert sum(token["part"] for token in tokens) == pytest.approx(cosine * abs(cosine), abs=1e-5)


def test_a_tokens_part_is_what_its_position_adds_to_the_gradient_under_peft(
    job_file, cli, tiny_model, tmp_path
):
    tiny.run_job(job_file, "features={dim: 65536, shards: 1}", "methods=[whitened]")
    cli("pull", tmp_path / "store", "--out", tmp_path / "out", "--checkpoints")
    run, folder = tiny.open_run(job_file, "features=null"), tmp_path / "out/warmup/ckpt_epoch2"
    (row,), targets = run.pool.rows([2]), run.rows(run.keys["targets.skills"])
    aim = oracle.features(tiny_model(), folder, targets.rows([2]), pool=False)["whitened"][0]
    model, seen = oracle.peft_model(tiny_model(), folder), {}
    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            key = name.replace(".default", ".weight")
            module.register_forward_hook(
                lambda _, x, y, key=key: seen.update({key: (x[0], y)}) or y.retain_grad()
            )
    oracle.loss(model, row).backward()
    by_position = torch.stack(
        [
            oracle.joined({n: y.grad[0, p].outer(x[0, p].detach()) for n, (x, y) in seen.items()})
            for p in range(len(row) - 1)
        ]
    )
    whitened = oracle.features(tiny_model(), folder, [row], pool=True)["whitened"][0]
    scales = torch.nan_to_num(whitened / by_position.sum(0))
    exact = (by_position * scales) @ aim / aim.norm() / whitened.norm() * run.checkpoint(2).meta["lr_mean"]

    tokens = (
        lessjob.load(tmp_path / "store").explain("row-002", subtask="lists").methods["whitened"]["tokens"]
    )
    assert oracle.relative_error(torch.tensor([token["part"] for token in tokens[1:]]), exact) < 0.15


def test_the_command_prints_text_that_a_terminal_does_not_obey_and_json(job, cli):
    shown = cli("explain", job.parent / "store", "odd").stdout
    assert all(f"{method}: " in shown for method in METHODS)
    assert ("東京都" in shown, "\x1b" in shown, shown.count("Nearest targets")) == (True, False, 5)
    found = json.loads(cli("explain", job, "odd", "--method", "bm25", "--json").stdout)
    assert (found["less_id"], [*found["methods"]]) == ("odd", ["bm25"])
    assert "Did you mean row-001?" in cli("explain", job, "row_001").stderr


def test_a_notebook_gets_markup_as_text(job):
    drawn = lessjob.load(job).explain("odd")._repr_html_()
    assert ("<script" in drawn, "<img" in drawn, "background: rgb(" in drawn) == (False, False, True)
    with pytest.raises(JobError, match="no subtask named 'sum'"):
        lessjob.load(job).explain("odd", subtask="sum")


def test_the_report_explains_each_methods_top_rows_once(job, writes):
    run = tiny.run_job(job, until="explain")
    assert not [key for _, key in writes if key.startswith(("commits/explanations", "results"))]
    page, ids = run.store.get("results/skills/report.html").decode(), run.pool.index.ids
    for method in METHODS:
        best = lessjob.select(job, 10, method=method).ids
        assert np.all([f'data-why="{ids.index(name)} {method}"' in page for name in best])
