"""Determine whether checkpoints of transformers' `Trainer` come from one training run.

A second run into the same output directory overwrites only the checkpoints whose steps it reaches.
"""

import io
import json
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NoReturn

SCHEDULER = "scheduler.pt"

_LOGGED_FIELDS = ("learning_rate", "loss")
# A resumed run may change these, so they are compared only if no logged step can be.
_SETTING_FIELDS = ("max_steps", "save_steps", "logging_steps", "train_batch_size")


@dataclass(frozen=True)
class TrainingHistory:
    """What one checkpoint records about the run that wrote it."""

    location: str
    trainer_state: Mapping[str, Any]
    peak_learning_rates: list[float] | None  # for each parameter group; None if unknown

    @property
    def logged_steps(self) -> list[Mapping[str, Any]]:
        return [entry for entry in self.trainer_state.get("log_history") or () if "learning_rate" in entry]


def group_by_training_run(histories: Sequence[TrainingHistory]) -> list[list[TrainingHistory]]:
    """Partition `histories`, which are in step order, so that each continues its predecessor in its group."""
    groups: list[list[TrainingHistory]] = []
    for history in histories:
        for group in groups:
            if not describe_difference(group[-1], history):
                group.append(history)
                break
        else:
            groups.append([history])
    return groups


def describe_difference(earlier: TrainingHistory, later: TrainingHistory) -> str | None:
    """Describe the first value that shows that `later` does not continue `earlier`, if there is one."""
    values: list[tuple[str, Any, Any]] = []
    if earlier.peak_learning_rates and later.peak_learning_rates:
        values.append(
            ("the peak learning rate", earlier.peak_learning_rates[0], later.peak_learning_rates[0])
        )
    entry_pairs = zip_longest(earlier.logged_steps, later.logged_steps, fillvalue=dict[str, Any]())
    for earlier_entry, later_entry in entry_pairs:
        # A checkpoint may have been saved before its own step was logged.
        if not earlier_entry and later_entry.get("step", 0) >= earlier.trainer_state.get("global_step", 0):
            break
        step = earlier_entry.get("step") or later_entry.get("step")
        values.append(("a logged step", earlier_entry.get("step"), later_entry.get("step")))
        values += [
            (f"{key} at step {step}", earlier_entry.get(key), later_entry.get(key)) for key in _LOGGED_FIELDS
        ]
    if not earlier.logged_steps:
        values += [
            (key, earlier.trainer_state.get(key), later.trainer_state.get(key)) for key in _SETTING_FIELDS
        ]
    for name, earlier_value, later_value in values:
        if json.dumps(earlier_value) != json.dumps(later_value):  # so that NaN equals NaN
            return f"{name} is {json.dumps(earlier_value)} in one and {json.dumps(later_value)} in the other"
    return None


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        """Refuse every global, so that loading a file can't run code."""
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def read_peak_learning_rates(scheduler_file: bytes) -> list[float] | None:
    """Read `base_lrs` from a scheduler.pt, without torch. Return None if the file is not plain data."""
    try:
        with zipfile.ZipFile(io.BytesIO(scheduler_file)) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            state = _PlainDataUnpickler(io.BytesIO(archive.read(name))).load()
        return [float(rate) for rate in state["base_lrs"]]
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError):
        return None
