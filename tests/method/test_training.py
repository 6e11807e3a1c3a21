import pytest
import torch
from safetensors.torch import save_file

from lessjob.errors import ModelError
from lessjob.job.ranking import Warmup
from lessjob.method import memory
from lessjob.method.checkpoint import Checkpoint
from lessjob.method.dropout import Dropout, MaskKey
from lessjob.method.schedule import Schedule
from lessjob.method.team import Team
from lessjob.method.training import Backward, Trainer, advance_trainers
from tests import oracle

RECIPE = Warmup.model_validate({"epochs": 2, "batchSize": 4, "lr": 1e-3, "weightDecay": 0.1})


def train(network, rows, *, start=None, steps=4):
    with Backward(network, [0], Team()) as backward:
        trainer = Trainer(backward, rows, Schedule(len(rows), RECIPE), start)
        losses = [advance_trainers([trainer])[0] for _ in range(steps - trainer.step)]
        return Checkpoint.decode(*trainer.checkpoint().encode(), trainer.step), losses


def train_together(network, row_lists, seeds):
    with Backward(network, seeds, Team()) as backward:
        trainers = [
            Trainer(backward, rows, Schedule(len(rows), RECIPE), None, index)
            for index, rows in enumerate(row_lists)
        ]
        while active := [trainer for trainer in trainers if trainer.step < trainer.schedule.steps]:
            advance_trainers(active)
        return [Checkpoint.decode(*trainer.checkpoint().encode(), trainer.step) for trainer in trainers]


def assert_close(first, second):
    for ours, theirs in ((first.adapter, second.adapter), (first.adam, second.adam)):
        assert oracle.relative_error(oracle.joined(ours), oracle.joined(theirs)) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_training_equals_a_plain_loop_on_peft(kind, make_network, rows, tiny_model, tmp_path):
    network, schedule = make_network(kind), Schedule(len(rows), RECIPE)
    save_file(train(network, rows, steps=0)[0].adapter, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_bytes(network.adapter.peft_config("tiny", None))
    plain = oracle.peft_model(tiny_model(kind), tmp_path)
    parameters = oracle.trainable(plain)
    optimiser, losses, norms = torch.optim.AdamW(parameters.values(), weight_decay=0.1), [], []
    for step in range(schedule.steps):
        optimiser.zero_grad()
        loss = torch.stack([oracle.loss(plain, rows[n]) for n in schedule.batch(step, 0)]).mean()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0))
        optimiser.param_groups[0]["lr"] = schedule.lr(step)
        optimiser.step()
        losses.append(loss.item())
    adam = {
        f"{n}.{k}": optimiser.state[p][k] for n, p in parameters.items() for k in ("exp_avg", "exp_avg_sq")
    }

    ours, our_losses = train(network, rows)
    assert kind == "gpt2" or max(norms) > 1, "the clipping isn't being tested"
    assert our_losses == pytest.approx(losses, rel=1e-5)
    assert_close(ours, Checkpoint({name: p.detach() for name, p in parameters.items()}, adam, 4))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_micro_batches_and_recomputation_change_nothing(dropout, make_network, rows, monkeypatch):
    network = make_network("hybrid", dropout)
    whole, _ = train(network, rows)
    monkeypatch.setattr(memory, "CPU_BUDGET", 1)
    monkeypatch.setattr("lessjob.method.devices.free_memory", lambda _: 0)
    assert_close(train(network, rows)[0], whole)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_adapter_trained_beside_others_equals_one_trained_alone(kind, make_network, rows):
    network, row_lists, seeds = make_network(kind, dropout=0.1), [rows, rows[2:5], rows], [0, 0, 5]
    together = train_together(network, row_lists, seeds)
    assert [checkpoint.step for checkpoint in together] == [4, 2, 4]
    for checkpoint, own_rows, seed in zip(together, row_lists, seeds, strict=True):
        assert_close(checkpoint, train_together(network, [own_rows], [seed])[0])


def test_dropout_is_on_in_training(make_network, rows):
    assert train(make_network(dropout=0.5), rows)[1][1:] != train(make_network(), rows)[1][1:]


def test_dropout_masks_have_the_right_rate_and_are_unrelated():
    dropout = Dropout(0.25, [0], 512)

    def mask(row, step, layer):
        layer_dropout = dropout.bind_layer(layer, torch.device("cpu"), torch.float32)
        dropout.prepare([MaskKey(row, step)], 200)
        return layer_dropout(torch.ones(200, 512)) * layer_dropout.gain

    first = mask("a", 0, "q")
    assert first.mean() == pytest.approx(1, abs=0.01)
    for other in (
        mask("b", 0, "q"),
        mask("a", 1, "q"),
        mask("a", 0, "k"),
        first.roll(1, 0),
        first.roll(1, 1),
    ):
        assert (first * other).mean() == pytest.approx(1, abs=0.01 / 0.75**2)


def test_a_step_that_runs_out_of_memory_starts_over_cleanly(make_network, rows):
    network = make_network(dropout=0.1)
    expected, losses = train(network, rows)[0], network.losses

    def limited(batch, backward):
        result = losses(batch, backward=backward)
        if len(batch) > 1:
            raise torch.OutOfMemoryError
        return result

    network.losses = limited
    assert_close(train(network, rows)[0], expected)


def test_divergence_stops_training_before_the_step(make_network, rows):
    network = make_network()
    network.model.model.norm.weight.data[0] = float("inf")
    with pytest.raises(ModelError, match="diverged at step 1, on rows row-"):
        train(network, rows)
