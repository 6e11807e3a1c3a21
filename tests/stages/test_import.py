"""`warmup.from`, on checkpoints that TRL's SFTTrainer wrote."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lessjob.compute.loading import load_checkpoint
from lessjob.errors import EXIT_FATAL, ChangedError, FatalError
from lessjob.job.ranking import Job
from lessjob.run.opening import open_job
from lessjob.runners.kubernetes.pushing import pushed
from lessjob.scoring.scorer import read_scores
from lessjob.store import layout
from tests import oracle, tiny

WIDE = {"dim": 1 << 18, "shards": 1, "checkpoints": None}  # so that the sketch is nearly exact
GRADIENTS = "methods=[whitened, infadam]"


def train_adapter(model_directory, output_directory, resume_from=None, **overrides):
    """Train with TRL, saving every 4 steps, and return the trainer."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    arguments = {"max_steps": 12, "logging_steps": 1, "learning_rate": 0.01} | overrides
    settings = SFTConfig(
        str(output_directory), **arguments, save_steps=4, adam_beta2=0.95,
        per_device_train_batch_size=2, use_cpu=True, bf16=False, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    lora = LoraConfig(r=4, lora_alpha=6, use_rslora=True, target_modules="all-linear", task_type="CAUSAL_LM")
    rows = Dataset.from_list([{"messages": row["messages"]} for row in tiny.rows(12)])
    trainer = SFTTrainer(str(model_directory), args=settings, train_dataset=rows, peft_config=lora)
    trainer.train(resume_from)
    return trainer


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    """The output folder, with checkpoints after 4, 8 and 12 steps, and the moments at the last by name."""
    out = tmp_path_factory.mktemp("trained")
    trainer = train_adapter(tiny_model(), out)
    return out, {name: trainer.optimizer.state[p] for name, p in oracle.trainable(trainer.model).items()}


@pytest.fixture
def checkpoint(trained, tmp_path):
    return shutil.copytree(trained[0] / "checkpoint-12", tmp_path / "mine")


@pytest.fixture
def job(tmp_path, tiny_model):
    return tiny.write_job(tmp_path, tiny_model(), warmup={"from": "mine"}, features=WIDE)


def cosines(run, method):
    return read_scores(run, run.keys["targets.skills"], method).checkpoints.cosines


def gradients(run, model, folder):
    """Of the pool and of the targets, by PEFT and autograd."""
    peft, targets = oracle.peft_model(model, folder), run.rows(run.keys["targets.skills"])
    return [
        torch.stack([oracle.joined(oracle.gradient(peft, row)) for row in rows.rows(range(len(rows)))])
        for rows in (run.pool, targets)
    ]


def expected(run, pool, targets):
    columns = run.rows(run.keys["targets.skills"]).columns
    aims = torch.stack([targets[columns == column].mean(0) for column in range(3)])
    return torch.cosine_similarity(pool[:, None], aims, -1).numpy()


def test_a_trainers_checkpoints_score_as_peft_and_its_own_moments_do(trained, job, tiny_model):
    out, moments = trained
    run = tiny.run_job(job, f"warmup.from={out}/checkpoint-*", GRADIENTS)
    metas = [run.checkpoint(epoch).meta for epoch in run.scored_epochs]
    assert [meta["step"] for meta in metas] == [4, 8, 12]  # though 12 sorts first by name
    rates = 0.01 * (1 - np.arange(12) / 12)
    assert [meta["lr_mean"] for meta in metas] == pytest.approx(rates.reshape(3, 4).mean(1))
    ours = load_checkpoint(run.store, run.checkpoint(3))
    assert all(torch.equal(ours.adam[f"{n}.exp_avg_sq"], s["exp_avg_sq"]) for n, s in moments.items())

    pool, targets = gradients(run, tiny_model(), out / "checkpoint-12")
    m, v = (oracle.joined({n: s[part] for n, s in moments.items()}) for part in ("exp_avg", "exp_avg_sq"))
    root = (v / (1 - 0.95**12)).sqrt() + 1e-8
    adam = (0.9 * m + 0.1 * pool) / (0.95 * v + 0.05 * pool**2 + 1e-8).sqrt()
    assert cosines(run, "whitened")[2] == pytest.approx(expected(run, pool / root, targets / root), abs=0.02)
    assert cosines(run, "infadam")[2] == pytest.approx(expected(run, adam, targets), abs=0.02)
    assert not any(line["in_warmup"] for line in tiny.score_lines(run))


def test_an_adapter_alone_is_scaled_by_the_pool_and_has_no_infadam(checkpoint, job, tiny_model, cli):
    for name in ("optimizer.pt", "trainer_state.json"):
        (checkpoint / name).unlink()
    assert "1 of 1 unit, 1 step" in cli("plan", job).stdout
    run = tiny.run_job(job, until="explain")
    pool, targets = gradients(run, tiny_model(), checkpoint)
    root = pool.square().mean(0).sqrt() + 1e-8
    assert cosines(run, "whitened")[0] == pytest.approx(expected(run, pool / root, targets / root), abs=0.02)
    assert not run.store.list("results/skills/infadam")
    for asking in ("method=infadam", GRADIENTS):
        assert "needs Adam's moments" in cli("run", job, "--set", asking).stderr

    shutil.rmtree(checkpoint)  # the store has its own copy
    assert json.loads(cli("status", job, "--json").stdout)["finished"]
    assert json.loads(cli("status", job.parent / "store", "--json").stdout)["finished"]


def test_another_store_gives_its_own_scores_and_is_held_to_its_model(finished_job, cli, tiny_model, tmp_path):
    again = ("store=second", "warmup={from: store}", "lora=null")
    first, second = tiny.open_run(finished_job), tiny.run_job(finished_job, *again)
    assert tiny.score_bytes(second) == tiny.score_bytes(first)
    assert tiny.open_run(finished_job, *again, "store=third", "features.checkpoints=null").scored_epochs == [
        2
    ]
    with pytest.raises(FatalError, match="other model files"):
        tiny.open_run(finished_job, *again, "store=third", f"model.name={tiny_model('gemma2')}")

    cli("pull", finished_job, "--out", tmp_path / "out", "--checkpoints")
    pulled = tiny.run_job(finished_job, "store=pulled", f"warmup.from={tmp_path}/out/warmup/*", GRADIENTS)
    assert np.array_equal(cosines(pulled, "infadam"), cosines(first, "infadam"))


@pytest.mark.parametrize("source", ["mine", "moved/store"])
def test_pushed_checkpoints_are_the_same_work_on_s3(source, checkpoint, job, finished_job, bucket):
    given = (f"warmup.from={source}", "methods=[whitened]")
    values = pushed(tiny.open_run(job, *given, f"store={bucket}/run"))
    assert all(location.startswith(bucket) for location in values["warmup"]["from"])
    tiny.run_stages(there := open_job(Job.from_values(values), None), tiny.stages_of(there.job, "warmup"))
    here = tiny.run_job(job, *given, until="warmup")
    assert there.heads[layout.WARMUP].settings == here.heads[layout.WARMUP].settings


def test_a_store_is_held_to_its_checkpoints(trained, checkpoint, job):
    tiny.run_job(job, until="warmup")
    for change in (f"warmup.from={trained[0]}/checkpoint-4", "warmup.from=null"):
        with pytest.raises(ChangedError, match=r"warmup\.from"):
            tiny.open_run(job, change)
    assert tiny.open_run(job, f"warmup.from={trained[0]}/checkpoint-12").epochs == 1
    with pytest.raises(FatalError, match="only 1 checkpoint"):
        tiny.open_run(job, "features.checkpoints=[2]")


def configured(**changes):
    def spoil(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return spoil


def with_tensors(change):
    def spoil(folder):
        save_file(change(load_file(folder / layout.ADAPTER)), folder / layout.ADAPTER)

    return spoil


def with_states(change):
    def spoil(folder):
        stored = torch.load(folder / "optimizer.pt")
        torch.save(
            stored | {"state": {n: change(s) for n, s in stored["state"].items()}}, folder / "optimizer.pt"
        )

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (configured(use_dora=True), "DoRA"),
        (configured(modules_to_save=["lm_head"]), "modules_to_save"),
        (configured(init_lora_weights="pissa"), "pissa"),
        (configured(a_later_variant=3), "a_later_variant"),
        (
            lambda folder: (folder / "chat_template.jinja").write_text("Hi " + tiny.CHATML),
            "another chat template",
        ),
        (configured(peft_type="IA3"), "IA3"),
        (configured(base_model_name_or_path="acme/other"), "trained on acme/other"),
        (lambda folder: (folder / "optimizer.bin").touch(), "sharded optimiser"),
        (lambda folder: (folder / layout.ADAPTER).write_bytes(b"cut"), "no readable adapter_model"),
        (lambda folder: (folder / "adapter_config.json").rename(folder / "config.json"), "a whole model"),
        (lambda folder: torch.save({"state": shutil.rmtree}, folder / "optimizer.pt"), "not plain tensors"),
        (with_states(lambda s: {"step": 1, "state1": s["exp_avg"].to(torch.uint8)}), "8-bit"),
        (with_states(lambda s: s | {"exp_avg": s["exp_avg"][:1]}), "doesn't fit"),
        (with_tensors(lambda t: {n: v[:, 1:].contiguous() for n, v in t.items()}), "another base model"),
        (
            with_tensors(lambda t: t | {"base_model.model.lm_head.lora_A.weight": torch.ones(4, 32)}),
            "lm_head",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_refused_before_a_pass(spoil, message, checkpoint, job, writes):
    spoil(checkpoint)
    with pytest.raises(FatalError, match=message):
        tiny.run_job(job)
    assert not [
        key for _, key in writes if key.startswith("commits/") and key.split("/")[1] not in ("job", "prepare")
    ]


def test_a_base_model_with_the_same_name_and_other_weights_is_refused(checkpoint, job, tiny_model, tmp_path):
    twin = shutil.copytree(tiny_model(), tmp_path / tiny_model().name)
    assert tiny.open_run(job, f"model.name={twin}").epochs == 1
    weights = load_file(twin / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in weights.items()}, twin / "model.safetensors")
    with pytest.raises(FatalError, match="was trained on"):
        tiny.open_run(job, f"model.name={twin}")
    shutil.copytree(tiny_model(), tmp_path / "models" / twin.name)
    configured(base_model_name_or_path=f"models/{twin.name}")(checkpoint)
    with pytest.raises(FatalError, match="was trained on"):
        tiny.open_run(job, f"model.name={twin}")


def test_bare_adapters_are_in_the_order_of_their_numbers(trained, job, tmp_path):
    shutil.copytree(
        trained[0], tmp_path / "bare", ignore=shutil.ignore_patterns("*.pt", "trainer_state.json")
    )
    checkpoints = tiny.open_run(job, "warmup.from=bare/checkpoint-*").origin.checkpoints
    assert [saved.location.rpartition("-")[2] for saved in checkpoints] == ["4", "8", "12"]


def test_a_trainers_output_folder_is_met_with_the_glob_to_give(trained, job):
    with pytest.raises(FatalError, match=r"all as .*/checkpoint-\*"):
        tiny.open_run(job, f"warmup.from={trained[0]}")


@pytest.mark.parametrize(
    ("first_run", "second_run"),
    [
        ({}, {"learning_rate": 1e-4, "max_steps": 8}),
        pytest.param(
            {"lr_scheduler_type": "constant"},
            {"lr_scheduler_type": "constant", "seed": 1, "max_steps": 8},
            marks=pytest.mark.sweep,
        ),
        pytest.param({"logging_steps": 500}, {"logging_steps": 500, "max_steps": 8}, marks=pytest.mark.sweep),
    ],
    ids=["another learning rate", "only the losses differ", "nothing logged"],
)
def test_checkpoints_of_two_training_runs_are_refused(first_run, second_run, job, tiny_model, cli, tmp_path):
    output_directory = tmp_path / "output"
    for overrides in (first_run, second_run):
        train_adapter(tiny_model(), output_directory, **overrides)
    for command in ("plan", "run"):
        result = cli(command, job, "--set=warmup.from=output/checkpoint-*")
        assert result.exit_code == EXIT_FATAL and not (tmp_path / "store").exists()
        groups = [line.strip().split(", ") for line in result.stderr.splitlines()[-2:]]
        assert groups == [[f"{output_directory}/checkpoint-{n}" for n in steps] for steps in ([4, 8], [12])]
    assert cli("status", job, f"--set=warmup.from={json.dumps(groups[0])}").exit_code == 0


@pytest.mark.sweep
def test_unlogged_runs_that_differ_only_in_learning_rate_are_refused(job, tiny_model, cli, tmp_path):
    for name, learning_rate in (("first", 0.01), ("second", 1e-4)):
        train_adapter(
            tiny_model(), tmp_path / name, max_steps=8, logging_steps=500, learning_rate=learning_rate
        )
    result = cli("plan", job, "--set=warmup.from=[second/checkpoint-4, first/checkpoint-8]")
    assert result.exit_code == EXIT_FATAL and "0.0001" in result.stderr


def test_checkpoints_of_a_resumed_and_extended_run_are_accepted(trained, job, tiny_model, cli, tmp_path):
    output_directory = shutil.copytree(trained[0], tmp_path / "output")
    train_adapter(tiny_model(), output_directory, resume_from=True, max_steps=16, logging_steps=2)
    assert (output_directory / "checkpoint-16").is_dir()
    result = cli("status", job, "--set=warmup.from=output/checkpoint-*")
    assert result.exit_code == 0, result.output
