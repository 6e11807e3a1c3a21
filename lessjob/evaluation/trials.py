"""A trial: fine-tune a fresh LoRA on one arm's rows with one seed, then measure it on the held-out rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import safetensors.torch
from torch import Tensor

from lessjob.compute.loading import Base, chosen_dtype, load_network, model_chain, own_base
from lessjob.compute.training import TrainingTask, train
from lessjob.errors import DataError, ModelError
from lessjob.evaluation import arms
from lessjob.evaluation.arms import Experiment, Trial
from lessjob.evaluation.comparisons import MEASURES
from lessjob.evaluation.trainee import Trainee
from lessjob.log import log
from lessjob.method.batching import Row, shard, sides_of
from lessjob.method.checkpoint import Checkpoint
from lessjob.method.memory import Batcher
from lessjob.method.network import Network
from lessjob.method.schedule import Schedule
from lessjob.method.team import Team
from lessjob.method.training import Backward, Trainer, get_max_stack_size
from lessjob.run.rows import StoredRows, jsonl
from lessjob.run.run import Run
from lessjob.run.settings import get_model_settings
from lessjob.store import layout
from lessjob.store.chain import Chain, read_file
from lessjob.store.manifest import Manifest
from lessjob.store.saving import Saver


def _loss(network: Network, batch: Sequence[Row]) -> list[float]:
    return network.losses(batch, backward=False).tolist()


def _margin(network: Network, batch: Sequence[Row]) -> list[float]:
    """log p(chosen) − log p(rejected)."""
    sides = sides_of(batch)
    sums = [-loss * int(side.mask.sum()) for side, loss in zip(sides, _loss(network, sides), strict=True)]
    return [chosen - rejected for chosen, rejected in zip(sums[::2], sums[1::2], strict=True)]


def _exact(network: Network, batch: Sequence[Row]) -> list[float]:
    """Greedy decoding gives an answer just if each of its tokens is the likeliest, so one pass tells."""
    return [float(is_greedy) for is_greedy in network.greedy(batch)]


_METRICS: dict[str, Callable[[Network, Sequence[Row]], list[float]]] = {
    "loss": _loss,
    "margin": _margin,
    "exact": _exact,
}


class Trials:
    """Runs an experiment's trials with the model that it trains."""

    def __init__(self, run: Run, experiment: Experiment) -> None:
        self._run, self._experiment, self._base, self._other = run, experiment, own_base(run), None
        if experiment.model_key and (model := run.job.trained_model):
            self._other = Trainee(run, model, experiment.model_key, chosen_dtype(model))
            self._base = Base(model, self._other.pin, self._other.dtype)

    def run_trials(self, indexes: Sequence[int]) -> None:
        """Finish the trial at `indexes[0]`, and as many of the others as fit on the model beside it."""
        trials, first_indexes = self._experiment.trials, dict[str, int]()
        for index in indexes:  # arms with equal rows, such as two controls of one size, share a chain
            first_indexes.setdefault(trials[index].chain, index)
        indexes = list(first_indexes.values())
        stack_size = get_max_stack_size(self._network()) if len(indexes) > 1 else 1
        chains = {index: self._open_chain(trials[index]) for index in indexes[:stack_size]}
        created = {i: self._create_task(i, chain) for i, chain in chains.items() if not chain.finished}
        if tasks := [task for task in created.values() if task]:
            seeds = [trials[task.unit_index].seed for task in tasks]
            with Backward(self._network(), seeds, Team()) as backward:
                train(backward, tasks, self._run.job.save_every_seconds)
        for index, chain in chains.items():
            for metric, name in self._experiment.measures(trials[index]).items():
                self._measure(trials[index], chain.commits[-1], metric, name)

    def _network(self) -> Network:
        experiment, pool = self._experiment, self._run.pool
        row_count = sum(len(trial.positions) for trial in experiment.trials) * experiment.recipe.epochs
        token_count = row_count * pool.index.tokens // len(pool)
        return load_network(self._run, experiment.lora, self._base, token_count=token_count)

    def _rows(self, stored: StoredRows, positions: list[int], *, pairs: bool = False) -> dict[int, Row]:
        """By position. Without `pairs`, a pair is its chosen side."""
        if not self._other or not positions:
            return dict(zip(positions, (stored.whole_rows if pairs else stored.rows)(positions), strict=True))
        if not (rows := self._other.rows(stored, list(dict.fromkeys(positions)))):
            raise DataError(
                "evaluate.model can take none of the rows. Raise maxSeqLen, or change its template."
            )
        return rows if pairs else {at: Row(row.id, row.tokens, row.mask) for at, row in rows.items()}

    def _get_source(self, trial: Trial) -> StoredRows:
        return self._run.rows(trial.source) if trial.source else self._run.pool

    def _open_chain(self, trial: Trial) -> Chain:
        """Its last commit holds the trained adapter."""
        run, recipe = self._run, self._experiment.recipe
        settings = {f"evaluate.{key}": value for key, value in arms.training_settings(recipe).items()}
        if layout.WARMUP not in run.heads and not self._other:
            settings |= {"model.dtype": self._base.dtype, **get_model_settings(run.job)}
        inputs = [self._get_source(trial).manifest, *([self._other.commit] if self._other else [])]
        return model_chain(run, trial.chain, *inputs, settings=settings)

    def _create_task(self, index: int, chain: Chain) -> TrainingTask | None:
        """Return the training of the trial at `index`. A trial without rows is committed at once instead."""
        trial = self._experiment.trials[index]
        if not trial.variant.arm.without and (skipped_count := trial.chosen - len(trial.positions)):
            log.warning(
                "selected rows that are labelled false are not trained on, as with `select --as messages`",
                arm=trial.variant.label,
                rows=skipped_count,
            )
        usable, adapter = self._rows(self._get_source(trial), trial.positions), self._network().adapter
        rows = [usable[position] for position in trial.positions if position in usable]
        schedule = Schedule(len(rows), self._experiment.recipe)

        def commit_adapter(saver: Saver, tensors: Mapping[str, Tensor], losses: list[float]) -> None:
            files = {
                layout.ADAPTER: Checkpoint(tensors, {}, 0).encode()[0],
                layout.ADAPTER_CONFIG: adapter.peft_config(self._base.model.name, self._base.pin.revision),
                layout.TRAINED_ON: "".join(f"{row.id}\n" for row in rows).encode(),
            }
            tokens = sum(int(row.mask.sum()) for row in rows)
            meta = {"losses": losses, "rows": len(rows), "supervised_tokens": tokens}
            saver.save(lambda: files, meta=meta, done=schedule.steps, total=schedule.steps)

        def commit_last_step(saver: Saver, trainer: Trainer, losses: list[float]) -> bool:
            if is_last_step := trainer.step == schedule.steps:
                commit_adapter(saver, trainer.checkpoint().adapter, losses)
            return is_last_step

        if rows:
            return TrainingTask(chain, rows, schedule, commit_last_step, index)
        with Saver(chain, self._run.job.save_every_seconds) as saver:  # a new adapter changes nothing
            commit_adapter(saver, adapter.create_initial_tensors(trial.seed), [])
        return None

    def _measure(self, trial: Trial, trained: Manifest, metric: str, name: str) -> None:
        """Commit a metric of each held-out row that has it, a stretch of rows at a time."""
        run, heldout = self._run, self._run.rows(self._experiment.heldout_key)
        chain = model_chain(run, name, trained, heldout.manifest, settings={})
        if chain.finished:
            return
        log.info("measuring the held-out rows", metric=metric)
        network, index, pairs = self._network(), heldout.index, metric == "margin"
        network.adapter.load(safetensors.torch.load(read_file(run.store, trained, layout.ADAPTER)))
        has_it = index.rejected_lengths if pairs else index.wanted
        order = shard(index.widths if pairs else index.lengths, 0, 1).tolist()
        usable = self._rows(heldout, [row for row in order if has_it[row]], pairs=pairs)
        positions, rows, done, batcher = list(usable), list(usable.values()), chain.done, Batcher(network)

        def values_from(start: int) -> list[float]:
            return _METRICS[metric](network, batcher.batch_at(rows, start))

        lines: list[dict[str, str | float]] = []
        with Saver(chain, run.job.save_every_seconds) as saver:
            while done < len(rows):
                for value in batcher.retrying(partial(values_from, done)):
                    if not math.isfinite(value):
                        raise ModelError(
                            f"After training on {trial.variant.label}, the {metric} of held-out row "
                            f"{rows[done].id} is not finite. Lower evaluate.lr."
                        )
                    lines.append(
                        {"less_id": rows[done].id, "subtask": index.subtasks[positions[done]], metric: value}
                    )
                    done += 1
                if done == len(rows) or saver.due:
                    saver.save(partial(_encode, lines), done=done, total=len(rows))
                    lines = []


def _encode(lines: list[dict[str, str | float]]) -> dict[str, bytes]:
    return {MEASURES: jsonl(lines)}
