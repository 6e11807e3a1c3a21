import json
import math
import statistics
from dataclasses import replace

import pytest

import lessjob
from lessjob.checks.verify import verify_store
from lessjob.errors import EXIT_FATAL, DataError, JobError
from lessjob.evaluation import arms
from lessjob.run.rows import StoredRows
from lessjob.stages.table import STAGES, do_unit
from lessjob.store import FolderStore, layout
from lessjob.store.chain import read_file
from tests import ranked, tiny
from tests.tiny import missing, units


@pytest.fixture
def job(tmp_path, tmp_path_factory, tiny_model):
    return ranked.copy(tmp_path / "run", tmp_path_factory, tiny_model)


@pytest.fixture
def steps(monkeypatch):
    """A list that grows with every training step."""
    from lessjob.method.training import Trainer

    taken, apply = [], Trainer.apply_gradients
    monkeypatch.setattr(
        Trainer, "apply_gradients", lambda self, *a: taken.append(self.step) or apply(self, *a)
    )
    return taken


class Killed(BaseException):
    pass


def published(run):
    return json.loads(run.store.get("results/skills/evaluation.json"))["comparisons"]


def page(run):
    return run.store.get("results/skills/report.html").decode()


def test_losses_are_those_of_the_pulled_adapters_under_peft(cli, job, tiny_model, tmp_path):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    run = ranked.evaluate(job)
    assert not verify_store(run.store).faults
    cli("pull", job.parent / "store", "--out", tmp_path / "out", "--checkpoints")
    assert (tmp_path / "out/results/skills/report.html").read_bytes().decode() == page(run)
    selected, random = published(run)[0]["arms"]
    heldout, pool = (
        StoredRows(run.store, run.heads[c]) for c in (layout.prepared(run.keys["heldout"]), layout.POOL)
    )

    for arm, seed, options in ((selected, 0, {}), (random, 1, {"random": True, "seed": 1})):
        folder, chosen = tmp_path / "out" / arm["adapters"][seed], lessjob.select(job, 4, **options)
        assert sorted((folder / "rows.txt").read_text().splitlines()) == sorted(chosen.ids)
        tokens = sum(pool.index.supervised[pool.index.ids.index(name)] for name in chosen.ids)
        assert (arm["rows"][seed], arm["supervised_tokens"][seed]) == (len(chosen), tokens)

        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model()), folder).eval()
        losses = {}
        for row, subtask in zip(heldout.rows(range(len(heldout))), heldout.index.subtasks, strict=True):
            ids = torch.tensor(row.tokens[None]).long()
            labels = ids.masked_fill(~torch.tensor(row.mask), -100)
            losses.setdefault(subtask, []).append(model(input_ids=ids, labels=labels).loss.item())
        means = {subtask: statistics.fmean(values) for subtask, values in losses.items()}
        assert {name: loss["seeds"][seed] for name, loss in arm["per_subtask"].items()} == pytest.approx(
            means
        )
        assert arm["loss"]["seeds"][seed] == pytest.approx(statistics.fmean(means.values()))
        assert arm["loss"]["spread"] == statistics.stdev(arm["loss"]["seeds"]) > 0


def test_only_what_changed_is_done_again(job, steps):
    first = published(ranked.evaluate(job, "evaluate.seeds=1"))[0]
    steps_per_epoch = [math.ceil(arm["rows"][0] / 2) for arm in first["arms"]]
    assert len(steps) == 2 * sum(steps_per_epoch)

    steps.clear()
    wider = ("evaluate.seeds=1", "evaluate.arms=[bottom, balanced]")
    (second,) = published(ranked.evaluate(job, *wider))
    bottom, balanced, *controls = second["arms"]
    assert len(steps) == 2 * 2 * math.ceil(bottom["rows"][0] / 2)  # the new arm, and a control of its size
    assert [arm["rows"] for arm in controls] == [bottom["rows"], balanced["rows"]]
    assert [balanced["metrics"], controls[1]["metrics"]] == [arm["metrics"] for arm in first["arms"]]

    steps.clear()
    tiny.write_jsonl(job.parent / "heldout.jsonl", ranked.heldout()[:4])
    with pytest.raises(FileNotFoundError):  # losses on the old rows are no longer shown
        published(tiny.run_job(job))
    (third,) = published(ranked.evaluate(job, *wider))
    assert not steps
    assert third["heldout_rows"] == {"lists": 1, "shouts": 1, "sums": 2}


def test_earlier_evaluations_stay_in_the_report_of_a_job_without_the_section(job):
    assert 'id="evaluation"' not in page(tiny.open_run(job))
    for top in (2, 3):
        ranked.evaluate(job, "evaluate.seeds=1", f"evaluate.top={top}")
    run = tiny.run_job(job, "method=infadam")
    assert [comparison["arms"][0]["rows"] for comparison in published(run)] == [[3], [2]]
    assert 'id="evaluation"' in page(run)
    assert 'value="infadam" autocomplete="off" checked' in page(run)


def test_a_trial_killed_at_every_commit_ends_with_the_same_bytes(
    job, tmp_path, tmp_path_factory, tiny_model, monkeypatch, steps
):
    def outcome(run):
        trial = arms.design(run).trials[0]
        return read_file(run.store, run.heads[trial.chain], "adapter_model.safetensors"), published(run)

    monkeypatch.setattr("lessjob.method.memory.CPU_BUDGET", 100)  # so that the loss pass has several batches
    expected = outcome(
        ranked.evaluate(ranked.copy(tmp_path / "clean", tmp_path_factory, tiny_model), "evaluate.seeds=1")
    )
    create, kills = FolderStore.create, 0

    def die_after_a_commit(store, key, data):
        created = create(store, key, data)
        if key.startswith("commits/evaluate/"):
            raise Killed
        return created

    monkeypatch.setattr(FolderStore, "create", die_after_a_commit)
    for index in (0, 1):
        while True:  # as Kubernetes retries a pod
            run = tiny.open_run(job, *ranked.EVALUATE, "evaluate.seeds=1", "saveEverySeconds=0")
            try:
                do_unit(run, "evaluate", index)
                break
            except Killed:
                kills += 1
    assert kills > 2 * (4 + 2)
    assert outcome(run) == expected
    assert not verify_store(run.store).faults


def test_evaluate_concludes_after_its_last_worker_died_and_never_unfinishes_score(job, monkeypatch, steps):
    with monkeypatch.context() as patch:
        patch.setitem(STAGES, "evaluate", replace(STAGES["evaluate"], conclude=None))
        run = ranked.evaluate(job, "evaluate.seeds=1")
    assert not missing(run, "score")
    (last,) = missing(run, "evaluate")
    steps.clear()
    do_unit(run, "evaluate", last.index)
    assert not missing(run, "evaluate")
    assert (len(published(run)), steps) == (1, [])


def test_indexes_are_known_from_the_job_file_alone(job):
    run = tiny.open_run(job, *ranked.EVALUATE, "store=empty", "evaluate.arms=[balanced, 'infadam:max']")
    labels = [
        f"{arm} seed {seed}" for arm in ("combined:balanced", "infadam:max", "random") for seed in (0, 1)
    ]
    assert [unit.label for unit in missing(run, "evaluate")] == labels
    with pytest.raises(JobError, match="no evaluate section"):
        do_unit(tiny.open_run(job), "evaluate", 0)


def test_no_arm_trains_on_a_duplicate(job):
    run = tiny.open_run(job, *ranked.EVALUATE, "evaluate.top=100%")
    names = [row["id"] for row in ranked.pool()]
    for trial in arms.design(run).trials:
        assert set(names) - {names[row] for row in trial.positions} == {"copy", "leak"}


@pytest.mark.parametrize(("answer", "same"), [(None, "conversation"), ("Another answer", "prompt")])
def test_heldout_rows_that_are_targets_are_refused(job, steps, answer, same):
    row = ranked.targets()[1] | {"id": "renamed"}
    row["messages"][1]["content"] = answer or row["messages"][1]["content"]
    tiny.write_jsonl(job.parent / "heldout.jsonl", [*ranked.heldout(), row])
    with pytest.raises(DataError, match=rf"heldout\.jsonl:8: the {same} of target target-001"):
        ranked.evaluate(job)
    assert not steps
    assert len(units(tiny.open_run(job, *ranked.EVALUATE), "evaluate")) == 4  # `status` still works


def test_a_mistaken_arm_is_refused_before_the_warmup(cli, job, steps, in_process):
    result = cli("evaluate", job, "--top", 4, "--arm", "infadam:maxx", "--set", "store=new")
    assert (result.exit_code, steps) == (EXIT_FATAL, [])
    assert "Did you mean max?" in result.stderr


def test_the_commands_train_as_told_and_print_the_comparison(cli, job, steps, in_process):
    options = ("--top", "10%", "--seeds", 1, "--epochs", 1, "--batch-size", 3, "--lr", "3e-4")
    comparison = json.loads(cli("evaluate", job, *options, "--json").stdout)
    assert comparison["training"] == {
        "epochs": 1,
        "lr": 3e-4,
        "batchSize": 3,
        "warmupRatio": 0.05,
        "weightDecay": 0.01,
    }
    assert (len(steps), [comparison]) == (2, published(tiny.open_run(job)))

    section = "evaluate={top: 3, seeds: 1, epochs: 1, batchSize: 3, lr: 0.0003}"
    assert f"{comparison['arms'][0]['loss']['mean']:.3f}" in cli("run", job, "--set", section).stdout
    assert len(steps) == 2
    assert json.loads(cli("status", job.parent / "store", "--json").stdout)["stages"]["evaluate"]["finished"]
