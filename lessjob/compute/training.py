"""A training run on a chain of commits, so that a kill loses only the steps since the last one."""

import json
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lessjob.compute.loading import checkpoint_files, dtype_of, load_checkpoint, load_network, model_chain
from lessjob.errors import CorruptError, DataError
from lessjob.log import PROGRESS, log
from lessjob.method.batching import Row
from lessjob.method.checkpoint import Checkpoint
from lessjob.method.schedule import Schedule, count_warmup_tokens, warmup_sample
from lessjob.method.team import Team
from lessjob.method.training import Backward, Trainer, advance_trainers
from lessjob.run import settings
from lessjob.run.run import Run
from lessjob.store import layout
from lessjob.store.chain import Chain, live, retrying
from lessjob.store.saving import Saver

# Makes a permanent commit, given the trainer and the loss of each step so far; False if this step has none.
Milestone = Callable[[Saver, Trainer, list[float]], bool]


class TrainingTask(NamedTuple):
    """One adapter's training."""

    chain: Chain
    rows: Sequence[Row]
    schedule: Schedule
    milestone: Milestone
    unit_index: int = 0  # of the stage's unit whose progress this is


@dataclass
class _ActiveTask:
    task: TrainingTask
    trainer: Trainer
    saver: Saver
    losses: list[float]  # of each step so far
    exit_stack: ExitStack  # closes the saver

    def report_progress(self) -> None:
        log.info(PROGRESS, done=self.trainer.step, total=self.task.schedule.steps, index=self.task.unit_index)

    def record_step(self, loss: float) -> None:
        trainer, step_count = self.trainer, self.task.schedule.steps
        self.losses = [*self.losses, loss]  # a commit in flight holds the previous list
        if not self.task.milestone(self.saver, trainer, self.losses) and self.saver.due:
            self.saver.save(
                lambda: checkpoint_files(trainer.checkpoint()),
                meta={"losses": self.losses},
                done=trainer.step,
                total=step_count,
                rolling=True,
            )
        self.report_progress()
        if trainer.step == step_count:
            self.exit_stack.close()


def train(backward: Backward, tasks: Sequence[TrainingTask], save_every: float) -> None:
    """Train each of `backward`'s adapters from its chain's last commit to its last step.

    The tasks share each forward pass. Each has its own rolling saves between its milestones.
    """
    with ExitStack() as exit_stack:
        active = []
        for adapter_index, task in enumerate(tasks):
            start, losses = _resume(task.chain)
            trainer = Trainer(backward, task.rows, task.schedule, start, adapter_index)
            del start  # 3.8 GB at 27B parameters
            own_stack = exit_stack.enter_context(ExitStack())
            saver = own_stack.enter_context(Saver(task.chain, save_every, saver_count=len(tasks)))
            active.append(_ActiveTask(task, trainer, saver, losses, own_stack))
            active[-1].report_progress()
        while active := [state for state in active if state.trainer.step < state.task.schedule.steps]:
            step_losses = advance_trainers([state.trainer for state in active])
            for state, loss in zip(active, step_losses, strict=True):
                state.record_step(loss)


def _resume(chain: Chain) -> tuple[Checkpoint | None, list[float]]:
    """The newest save that is intact, and the loss of each step up to it."""
    for commit in reversed(live(chain.commits)):
        try:
            return load_checkpoint(chain.store, commit), commit.meta["losses"]
        except CorruptError as error:
            if not commit.rolling:
                raise
            log.warning("going back to an earlier save", because=str(error).partition(". ")[0])
    return None, []


def warm_up(run: Run) -> None:
    """Train the LoRA on a sample of the pool, alone or with the other processes of a team."""
    team, token_count = Team(), count_warmup_tokens(run.warmup_pool.index.tokens, run.job.warmup)
    with Backward(load_network(run, token_count=token_count), [run.job.seed], team) as backward:
        if team.rank:
            backward.follow()
        else:
            retrying(lambda: _lead(run, backward))
            team.tell(None)


def _lead(run: Run, backward: Backward) -> None:
    run.refresh()
    job, pool = run.job, run.warmup_pool
    pinned = {**settings.of_warmup(job), "model.dtype": dtype_of(run, run.warmup_chain)}
    chain = model_chain(run, run.warmup_chain, pool.manifest, settings=pinned)
    if chain.finished:
        return
    if not len(trainable := np.flatnonzero(pool.index.wanted)):
        raise DataError("Every pool row is labelled false, so the warmup has nothing to train on.")
    sample = trainable[warmup_sample(len(trainable), job.warmup, job.seed)]
    schedule = Schedule(len(sample), job.warmup)

    def end_of_epoch(saver: Saver, trainer: Trainer, losses: list[float]) -> bool:
        epoch, steps_into_next = divmod(trainer.step, schedule.steps_per_epoch)
        if steps_into_next:
            return False
        meta = {
            "epoch": epoch,
            "step": trainer.step,
            "lr_mean": schedule.mean_lr(epoch),
            "loss": statistics.fmean(losses[-schedule.steps_per_epoch :]),
        }
        notes = {
            layout.ADAPTER_CONFIG: backward.network.adapter.peft_config(job.model.name, run.pin.revision),
            layout.META: json.dumps(meta, indent=2).encode(),
            layout.SAMPLE: json.dumps(sample.tolist()).encode(),
        }
        saver.save(
            lambda: checkpoint_files(trainer.checkpoint()) | notes,
            meta={**meta, "losses": losses},
            done=trainer.step,
            total=schedule.steps,
        )
        return True

    train(backward, [TrainingTask(chain, pool.rows(sample), schedule, end_of_epoch)], job.save_every_seconds)
