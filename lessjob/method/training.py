"""Train adapters with AdamW, a step at a time, from any checkpoint. Several can share each forward pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lessjob.errors import ModelError
from lessjob.method import devices
from lessjob.method.batching import Row
from lessjob.method.checkpoint import BETAS, EPSILON, Checkpoint
from lessjob.method.dropout import MaskKey
from lessjob.method.lora import copy_tensors
from lessjob.method.memory import Batcher
from lessjob.method.network import Network
from lessjob.method.preflight import check_compiled_pass
from lessjob.method.schedule import Schedule
from lessjob.method.team import Team

MAX_GRADIENT_NORM = 1.0
MAX_STACK_SIZE = 16  # a step of so many adapters fills a GPU, even with a small model

_STACK_MEMORY_SHARE = 1 / 4  # of a GPU's free memory; the rest is for activations
_TRAINING_BYTES = 16  # per parameter: itself, its gradient and Adam's moments


class StepRows(NamedTuple):
    """The rows of one adapter's next step."""

    rows: Sequence[Row]
    step: int
    adapter_index: int = 0


def get_max_stack_size(network: Network) -> int:
    """Return how many adapters to train at once. One adapter's rows already keep a CPU busy."""
    if network.device.type == "cpu":
        return 1
    adapter_bytes = _TRAINING_BYTES * sum(network.adapter_sizes)
    free_bytes = min(map(devices.free_memory, set(network.places)))
    return int(np.clip(_STACK_MEMORY_SHARE * free_bytes // adapter_bytes, 1, MAX_STACK_SIZE))


class Backward:
    """Sums rows' gradients into their adapters' `.grad`, with dropout on for as long as this is open."""

    def __init__(self, network: Network, seeds: Sequence[int], team: Team) -> None:
        """There is an adapter for each of `seeds`."""
        self.network, self.seeds, self.team = network, seeds, team
        self.adapters: list[dict[str, Tensor]] = []
        self._exit_stack = ExitStack()
        self._batcher: Batcher | None = None

    def __enter__(self) -> "Backward":
        self.adapters = self._exit_stack.enter_context(self.network.adapter.open_training(self.seeds))
        self._parameters: list[Tensor] = [p for x in self.network.adapter.layers for p in (x.a, x.b)]
        self._gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
        self.adapters, self._parameters, self._gradients = [], [], []

    def __call__(self, steps: Sequence[StepRows]) -> list[float]:
        """Return each adapter's sum of losses. Every member of the team calls this, and takes its share."""
        self.team.copy_from_leader(self._parameters)
        if self._batcher is None:  # made this late so that the optimiser's memory is already taken
            pass_key, sample = self.network.get_mode(), steps[0].rows[0]
            check_compiled_pass(self.network, pass_key, self._compute_gradients, sample, is_per_row=False)
            self._batcher = Batcher(self.network)
        examples = [(row, MaskKey(row.id, step, index)) for rows, step, index in steps for row in rows]
        examples.sort(key=lambda example: len(example[0]), reverse=True)
        share = examples[self.team.rank :: self.team.size]
        losses = self._batcher.retrying(partial(self._accumulate, self._batcher, share))
        self.team.add_up([losses, *self._gradients])
        return losses.tolist()

    def follow(self) -> None:
        for steps in self.team.orders():
            self(steps)

    def _accumulate(self, batcher: Batcher, examples: Sequence[tuple[Row, MaskKey]]) -> Tensor:
        torch._foreach_zero_(self._gradients)
        totals, keys = torch.zeros(len(self.seeds), device=self.network.device), (key for _, key in examples)
        for batch in batcher.batches([row for row, _ in examples]):
            batch_keys = [next(keys) for _ in batch]
            losses = self._run_batch(batch, batch_keys).to(totals.device)
            indexes = np.array([key.adapter_index for key in batch_keys])
            totals.index_add_(0, devices.upload_array(indexes, totals.device), losses)
        return totals

    def _run_batch(self, batch: Sequence[Row], keys: Sequence[MaskKey]) -> Tensor:
        self.network.adapter.prepare_batch(keys, max(map(len, batch)))
        return self.network.losses(batch, backward=True)

    def _compute_gradients(self, batch: Sequence[Row]) -> list[Tensor]:
        torch._foreach_zero_(self._gradients)
        self._run_batch(batch, [MaskKey(row.id, 0, n % len(self.seeds)) for n, row in enumerate(batch)])
        return [gradient.to("cpu", copy=True) for gradient in self._gradients]


class Trainer:
    """The optimiser and the schedule of one of `backward`'s adapters."""

    def __init__(
        self,
        backward: Backward,
        rows: Sequence[Row],
        schedule: Schedule,
        start: Checkpoint | None,
        adapter_index: int = 0,
    ) -> None:
        self.backward, self.rows, self.schedule, self.adapter_index = backward, rows, schedule, adapter_index
        self.seed, self.parameters = backward.seeds[adapter_index], backward.adapters[adapter_index]
        self.step = start.step if start else 0
        self._optimiser = torch.optim.AdamW(
            self.parameters.values(),
            betas=BETAS,
            eps=EPSILON,
            weight_decay=schedule.recipe.weight_decay,
            fused=True,
        )
        tensors = start.adapter if start else backward.network.adapter.create_initial_tensors(self.seed)
        copy_tensors(self.parameters, tensors)
        for name, parameter in self.parameters.items():
            m, v = start.moments(name, parameter) if start else (torch.zeros_like(parameter),) * 2
            step = torch.full((), float(self.step), device=parameter.device)
            self._optimiser.state[parameter] = {"step": step, "exp_avg": m.clone(), "exp_avg_sq": v.clone()}

    def get_step_rows(self) -> StepRows:
        rows = [self.rows[index] for index in self.schedule.batch(self.step, self.seed)]
        return StepRows(rows, self.step, self.adapter_index)

    def apply_gradients(self, rows: Sequence[Row], loss_sum: float) -> float:
        """Take an optimiser step with the summed gradients of `rows`, and return their mean loss."""
        parameters = list(self.parameters.values())
        torch._foreach_div_([p.grad for p in parameters if p.grad is not None], len(rows))
        norm = torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        if not (np.isfinite(loss_sum) and norm.isfinite()):
            raise ModelError(
                f"Training diverged at step {self.step + 1}, on rows {', '.join(row.id for row in rows)}: "
                "the loss or its gradient is not finite. Check the weights, or lower the learning rate."
            )
        self._optimiser.param_groups[0]["lr"] = self.schedule.lr(self.step)
        self._optimiser.step()
        self.step += 1
        return loss_sum / len(rows)

    def checkpoint(self) -> Checkpoint:
        """Views of the live tensors: encode them before the next step."""
        adam = {
            f"{name}.{moment}": self._optimiser.state[parameter][moment]
            for name, parameter in self.parameters.items()
            for moment in ("exp_avg", "exp_avg_sq")
        }
        return Checkpoint({name: value.detach() for name, value in self.parameters.items()}, adam, self.step)


def advance_trainers(trainers: Sequence[Trainer]) -> list[float]:
    """Take one step with each of `trainers`, which share a `Backward`, and return each one's mean loss."""
    backward, steps = trainers[0].backward, [trainer.get_step_rows() for trainer in trainers]
    backward.team.tell(steps)
    loss_sums = backward(steps)
    return [
        trainer.apply_gradients(step.rows, loss_sums[step.adapter_index])
        for trainer, step in zip(trainers, steps, strict=True)
    ]
