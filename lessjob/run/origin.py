"""The checkpoints that `warmup.from` names, and all that can be said of them without loading a tensor."""

import functools
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from lessjob.errors import ModelError, NotReadyError, one_line
from lessjob.job.model import Model
from lessjob.log import log
from lessjob.run.inputs import IMPORTED, Inputs
from lessjob.run.training_history import (
    SCHEDULER,
    TrainingHistory,
    describe_difference,
    group_by_training_run,
    read_peak_learning_rates,
)
from lessjob.store import layout, models, open_store
from lessjob.store.chain import Heads, chain_lengths, read_chain, read_file
from lessjob.store.inputs import InputFile, MissingInputError, find
from lessjob.store.layout import ADAM, ADAPTER, ADAPTER_CONFIG, META
from lessjob.store.manifest import Manifest, fingerprint

OPTIMIZER, TRAINER_STATE, CHAT_TEMPLATE = "optimizer.pt", "trainer_state.json", "chat_template.jinja"
_READ = (ADAPTER, ADAPTER_CONFIG, ADAM, META, OPTIMIZER, TRAINER_STATE, CHAT_TEMPLATE)
_SHARDED = ("global_step*", "optimizer_[0-9]*", "optimizer*.bin", "*rank*optim*", "optimizer.pt_*")
WITHOUT_IT = "To rank by the adapter alone, copy its two files to a folder of their own."

# The keys of PEFT's configuration that lessjob reproduces, or that leave no mark on a trained adapter. Any
# other that is in use is refused, so that a variant that PEFT gains later is never mistaken for plain LoRA.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config"),
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
}
_PLAIN = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_KNOWN_AS = {"use_dora": "DoRA (use_dora)"}


@dataclass(frozen=True)
class Saved:
    """One checkpoint: a folder, or a commit of another store."""

    location: str
    names: Collection[str]
    read: Callable[[str], bytes]

    def refused(self, why: str) -> ModelError:
        return ModelError(f"{IMPORTED}: {self.location} {why}")

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """PEFT's, once sure that it is of a plain LoRA."""
        config = self._json(ADAPTER_CONFIG)
        if config.get("peft_type") != "LORA":
            raise self.refused(f"is an adapter of the type {config.get('peft_type')}, and only LORA is read.")
        for key, value in config.items():
            if value and key not in _UNDERSTOOD and value not in _PLAIN.get(key, ()):
                name = _KNOWN_AS.get(key, f"{key}: {json.dumps(value)[:80]}")
                raise self.refused(f"was trained with {name}, which lessjob can't reproduce exactly.")
        if not all(
            isinstance(config.get(key), int | float) and config[key] > 0 for key in ("r", "lora_alpha")
        ):
            raise self.refused(f"has no positive r and lora_alpha in its {ADAPTER_CONFIG}.")
        return config

    @property
    def alpha(self) -> float:
        """With which alpha / r is the adapter's scale."""
        gain = math.sqrt(self.config["r"]) if self.config.get("use_rslora") else 1
        return float(self.config["lora_alpha"] * gain)

    @functools.cached_property
    def notes(self) -> dict[str, Any]:
        """meta.json, if lessjob made it."""
        return self._json(META) if ADAM in self.names else {}

    @property
    def has_moments(self) -> bool:
        return OPTIMIZER in self.names or (ADAM in self.names and not self.notes.get("fitted"))

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        return self._json(TRAINER_STATE) if TRAINER_STATE in self.names else {}

    @property
    def step(self) -> int:
        """0 if it isn't known."""
        return int(self.notes.get("step") or self._state.get("global_step") or 0)

    def mean_lr(self, since: int, last: "Saved") -> float:
        """Over the steps after `since`; 0 if it isn't known. The `last` checkpoint has the log."""
        logged = [line for line in last._state.get("log_history", ()) if "learning_rate" in line]
        if not logged or self.step <= since:
            return float(self.notes.get("lr_mean", 0))
        steps, rates = ([line[key] for line in logged] for key in ("step", "learning_rate"))
        return float(np.interp(np.arange(since, self.step) + 1, steps, rates).mean())

    def read_training_history(self) -> TrainingHistory | None:
        """Return None unless a `Trainer` wrote this checkpoint."""
        if not self._state:
            return None
        try:  # not among `names`, whose digests identify the warmup in existing stores
            peak_learning_rates = read_peak_learning_rates(open_store(self.location).get(SCHEDULER))
        except FileNotFoundError:
            peak_learning_rates = None
        return TrainingHistory(self.location, self._state, peak_learning_rates)

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.read(name)))
        except (KeyError, TypeError, ValueError) as error:
            raise self.refused(f"has no readable {name}: {one_line(error)}") from error


class Origin:
    """Either some folders or one store. Its checkpoints are in the order that they were trained in."""

    def __init__(self, locations: Sequence[str], inputs: Inputs, imported_content: str | None = None) -> None:
        self._inputs, self.heads, self._imported_content = inputs, _store_at(locations), imported_content
        found = [] if self.heads else [folder for location in locations for folder in _folders(location)]
        self.folders = {folder: _files(folder) for folder in found}

    @functools.cached_property
    def warmup(self) -> Manifest:
        """The last commit of a store's warmup: the one with `imported_content`, or else the newest."""
        assert self.heads is not None
        finished = [head for head in self.heads.under(layout.WARMUP) if head.final]
        return max(finished, key=lambda head: (f"sha256:{head.digest}" == self._imported_content, head.time))

    @functools.cached_property
    def checkpoints(self) -> list[Saved]:
        if self.heads:
            store = self.heads.store
            return [
                Saved(store.location, commit.files, functools.partial(read_file, store, commit))
                for commit in read_chain(store, self.warmup.chain)
                if not commit.rolling
            ]
        saved = [Saved(at, files, functools.partial(self._read, files)) for at, files in self.folders.items()]
        return sorted(saved, key=lambda one: one.step) if all(one.step for one in saved) else saved

    @property
    def facts(self) -> dict[str, Any]:
        """What the warmup's commits record of it."""
        has_moments = all(saved.has_moments for saved in self.checkpoints)
        return {"count": len(self.checkpoints), "has_moments": has_moments, "is_store": bool(self.heads)}

    @property
    def content(self) -> str:
        if self.heads:
            return f"sha256:{self.warmup.digest}"
        folders = (self.folders[saved.location] for saved in self.checkpoints)
        return "sha256:" + fingerprint([{n: self._inputs.digest(f) for n, f in fs.items()} for fs in folders])

    def mean_lrs(self) -> list[float]:
        """η for each checkpoint. They are equal unless all are known."""
        steps = [0, *(saved.step for saved in self.checkpoints)]
        rates = [
            saved.mean_lr(since, self.checkpoints[-1])
            for saved, since in zip(self.checkpoints, steps, strict=False)
        ]
        return rates if all(rates) else [1 / len(rates)] * len(rates)

    def require_base(self, model: Model, *, by_name: bool) -> None:
        """Refuse checkpoints of another model, of several training runs, or that can't be reproduced."""
        configs = [saved.config for saved in self.checkpoints]
        if self.heads:
            theirs, ours = self.heads[layout.POOL].settings, models.pin(model, self._inputs.digest)
            if (theirs["model.name"], theirs["model.revision"]) != (ours.name, ours.revision):
                named = f"{theirs['model.name']} at {theirs['model.revision']}"
                raise self.checkpoints[0].refused(
                    f"was made with {named if theirs['model.revision'] else 'other model files'}, and not "
                    f"with {model.name}. Give this job the same model and revision."
                )
            return
        self._check_single_training_run()
        for saved, config in zip(self.checkpoints, configs, strict=True):
            base, revision = config.get("base_model_name_or_path"), config.get("revision")
            if by_name and base and not self._is_same(str(base), model):
                raise saved.refused(
                    f"was trained on {base}, and model.name is {model.name}. Give that model. If the two are "
                    f"one, correct base_model_name_or_path in its {ADAPTER_CONFIG}."
                )
            is_other = revision and model.on_hub and revision != (model.revision or "main")
            if is_other and revision != models.pin(model, self._inputs.digest).revision:
                raise saved.refused(f"was trained on the revision {revision}. Give it as model.revision.")

    def _check_single_training_run(self) -> None:
        histories = [history for saved in self.checkpoints if (history := saved.read_training_history())]
        groups = group_by_training_run(histories)
        if len(groups) < 2:
            return
        first_mismatch = groups[1][0]
        predecessor = histories[histories.index(first_mismatch) - 1]
        listing = "".join(f"\n  {', '.join(history.location for history in group)}" for group in groups)
        raise ModelError(
            f"{IMPORTED}: the training histories of {predecessor.location} and {first_mismatch.location} "
            f"differ: {describe_difference(predecessor, first_mismatch)}. A second training run into one "
            f"output directory causes this. Give only the checkpoints on one of these lines:{listing}"
        )

    def _is_same(self, base: str, model: Model) -> bool:
        """By content if both are at hand. Otherwise an adapter tells only its base's name."""
        if model.on_hub and re.fullmatch(r"\w[\w.-]*/[\w.-]+", base):
            return base.casefold() == model.name.casefold()
        # A relative path started where the training was run, which is most likely above its output.
        starts = [*(parent for folder in self.folders for parent in Path(folder).parents), Path.cwd()]
        found = next((start / base for start in starts if (start / base / "config.json").is_file()), None)
        if found and not model.on_hub:
            return self._weights(model) == self._weights(Model.model_validate({"name": str(found)}))
        return _last_name(base) == _last_name(model.name)

    def _weights(self, model: Model) -> set[str]:
        return {self._inputs.digest(f) for f in models.model_files(model) if f.name.endswith(models.WEIGHTS)}

    def _read(self, files: dict[str, InputFile], name: str) -> bytes:
        with files[name].local(self._inputs.digest(files[name])) as path:
            return path.read_bytes()


def _last_name(name: str) -> str:
    in_hub_cache = re.search(r"models--(?:[^/]+--)?([^/]+)/snapshots/", name)
    return (in_hub_cache[1] if in_hub_cache else PurePosixPath(name).name).casefold()


def _store_at(locations: Sequence[str]) -> Heads | None:
    for location in locations:
        if location.startswith("hf://") or Path(location).is_file():
            raise ModelError(f"{IMPORTED}: {location} is not a folder or an s3:// prefix. Give one of those.")
        if chain_lengths(store := open_store(location), layout.POOL):
            if locations[1:]:
                raise ModelError(f"{IMPORTED}: {location} is a store. Give it alone.")
            (heads := Heads(store)).require_intact(layout.POOL, layout.WARMUP)
            if not any(head.final for head in heads.under(layout.WARMUP)):
                raise NotReadyError(f"{IMPORTED}: {location} has no finished warmup. Run its job first.")
            return heads
    return None


def _folders(location: str) -> list[str]:
    """Those that a location names. It may be a glob."""
    try:
        configs = find(f"{location.rstrip('/')}/{ADAPTER_CONFIG}")
    except MissingInputError as error:
        names = set(open_store(location).keys(""))
        advice = "Give the folder of a PEFT adapter, of a Trainer's checkpoint or of a store."
        if any(fnmatchcase(name, f"checkpoint-*/{ADAPTER_CONFIG}") for name in names):
            advice = f"Name one of its checkpoints, or all as {location}/checkpoint-*."
        elif any(PurePosixPath(name).name == "config.json" for name in names):
            advice = "It holds a whole model: give that as model.name, and lessjob warms up an adapter on it."
        raise MissingInputError(f"{IMPORTED}: {location} has no {ADAPTER_CONFIG}. {advice}") from error
    folders = (config.location.rpartition("/")[0] for config in configs)
    return sorted(folders, key=lambda folder: re.sub(r"\d+", lambda digits: digits[0].zfill(20), folder))


def _files(folder: str) -> dict[str, InputFile]:
    """Those of a checkpoint that are read, by name."""
    store = open_store(folder)
    entries = {entry.key: entry for entry in store.list()}
    if shards := [
        name for name in entries if any(fnmatchcase(name.partition("/")[0], shard) for shard in _SHARDED)
    ]:
        raise ModelError(f"{IMPORTED}: {folder} has a sharded optimiser ({shards[0]}). {WITHOUT_IT}")
    if ADAPTER not in entries:
        raise ModelError(f"{IMPORTED}: {folder} has no {ADAPTER}. Save it again with today's PEFT.")
    if OPTIMIZER not in entries and any(fnmatchcase(name, f"checkpoint-*/{OPTIMIZER}") for name in entries):
        log.warning(
            f"{IMPORTED} names the adapter alone; its checkpoints have Adam's moments too",
            give=f"{folder}/checkpoint-*",
        )
    return {name: InputFile(store, entries[name]) for name in _READ if name in entries}
