"""The ranking job. This model is the source of the charts' schema and of the configuration reference."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    field_validator,
    model_validator,
)

from lessjob.job.base import (
    ONE_OR_MORE,
    Count,
    Epochs,
    Files,
    Name,
    Number,
    Positive,
    Section,
    StoreLocation,
    Whole,
)
from lessjob.job.data import Data
from lessjob.job.evaluation import Evaluate
from lessjob.job.file import parse
from lessjob.job.kubernetes import Kubernetes
from lessjob.job.model import Model
from lessjob.job.selection import Method
from lessjob.scoring import METHODS

MAX_DIM = 1 << 20
_SORTED = AfterValidator(lambda numbers: sorted(set(numbers)))


def _bits(bits: int) -> int:
    if bits not in (8, 16):
        raise ValueError("must be 8 or 16")
    return bits


class Lora(Section):
    r: Annotated[Count, Field(le=4096)] = 64
    """The rank."""
    alpha: Positive = 128
    """The adapter's output is scaled by alpha / r."""
    dropout: Annotated[Number, Field(lt=1)] = 0.05
    """Dropout on the adapter's input, in training only."""
    target_modules: Annotated[list[str], Field(min_length=1), AfterValidator(sorted)] | None = None
    """Name endings of the linear layers to adapt. By default those of attention and of dense MLPs."""
    layers: Annotated[Positive, Field(le=1)] = 0.5
    """The share of the model's blocks, from the top, that get an adapter. The LESS paper has 1.0."""


class Warmup(Section):
    fraction: Annotated[Positive, Field(le=1)] = 0.1
    """The share of the pool to train on; at least one batch is taken."""
    epochs: Epochs = 4
    """Passes over the sample. Each ends in a checkpoint."""
    lr: Positive = 1e-4
    """The peak learning rate."""
    batch_size: Count = 16
    """Rows per optimiser step."""
    warmup_ratio: Annotated[Number, Field(le=1)] = 0.05
    """The share of steps over which the learning rate rises."""
    weight_decay: Number = 0.01
    """AdamW's weight decay."""
    source: Annotated[Files | None, Field(alias="from")] = None
    """In place of a warmup: folders of PEFT adapters or Trainer checkpoints, or another run's store.
    `lora` and the keys above then apply only to `evaluate`."""


class Features(Section):
    dim: Annotated[Count, Field(ge=2, le=MAX_DIM)] = 32768
    """The sketch's width. Cosines are off by about 1/√dim."""
    bits: Annotated[Count, AfterValidator(_bits)] = 8
    """8 or 16, for each number of a pool row's stored feature. 8 adds next to nothing to that error."""
    seed: Whole = 0
    """Seeds the sketch, and the sample that `activations` is fitted on."""
    shards: Annotated[Count, Field(le=10_000)] = 4
    """Parts that the pool is split into. Each is a unit of work, for each scored checkpoint."""
    checkpoints: Literal["last", "all"] | Annotated[list[Count], Field(min_length=1), _SORTED] | None = None
    """The checkpoints to score: `last`, `all` as in the LESS paper, or epochs such as `[2, 4]`. Each costs a
    pass over the pool. By default `last`, but every folder that `warmup.from` names."""

    def scored(self, epochs: int, by_default: str = "last") -> list[int]:
        wanted = self.checkpoints or by_default
        return (
            wanted if isinstance(wanted, list) else list(range(1 if wanted == "all" else epochs, epochs + 1))
        )


def _set_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w .+-]{0,58}[\w+-])?", name):
        raise ValueError("a set's name is a folder's: up to 60 letters, digits, spaces and _ . + -")
    return name


TargetSet = Files | Annotated[dict[str, Files], Field(min_length=1)]


class Job(Section):
    name: Name
    """Names the run, and its Helm releases."""
    store: StoreLocation
    """The folder or s3:// prefix that holds all of the run's state."""
    model: Model
    pool: Files
    """The rows to rank: a file, a glob or a list of them; local, s3:// or hf://."""
    targets: Annotated[dict[Annotated[str, AfterValidator(_set_name)], TargetSet], Field(min_length=1)]
    """Named sets of examples. A set is its files, or a mapping from each subtask to its files."""
    control: Files | None = None
    """Rows unrelated to the targets, for the negative control."""
    heldout: TargetSet | None = None
    """Rows like the targets, for `evaluate`."""
    seed: Whole = 0
    """Seeds the warmup's sample, order, initial adapter and dropout, each on a stream of its own."""
    max_seq_len: Annotated[Count, Field(ge=2)] = 8192
    """Training and gradients use at most this many tokens of a row. `activations` reads all, in windows."""
    bad_rows: Literal["fail", "skip"] = "fail"
    """Whether a row that can't be used stops `prepare`, or is listed and left out."""
    data: Data = Field(default_factory=Data)
    lora: Lora = Field(default_factory=Lora)
    warmup: Warmup = Field(default_factory=Warmup)
    features: Features = Field(default_factory=Features)
    save_every_seconds: Number = 60
    """How often work is committed; more often at first, and less if saving is slow. 0: every batch."""
    evaluate: Evaluate | None = None
    """Fine-tunes on selections and on random rows, and compares them on `heldout`."""
    methods: Annotated[list[Method], Field(min_length=1), ONE_OR_MORE] = Field(default=[*METHODS])
    """The methods that rank the pool. Only the stages that they need are run."""
    method: Method | None = None
    """The method that `select`, the summary and the report lead with. By default, the first that `methods`
    has of `combined`, `activations`, `whitened` and the rest. In a store of format 1, `whitened`."""
    kubernetes: Kubernetes = Field(default_factory=Kubernetes)

    @property
    def trained_model(self) -> Model | None:
        """`evaluate.model`."""
        return self.evaluate.model if self.evaluate else None

    @property
    def evaluated_sets(self) -> list[str]:
        """The target sets that `heldout` must stay apart from."""
        return [self.evaluate.target] if self.evaluate and self.evaluate.target else [*self.targets]

    def to_values(self) -> dict[str, Any]:
        """The job as JSON values, with every path resolved."""
        return self.model_dump(mode="json", exclude_none=True)

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        # Paths are absolute already, and no folder here may be mistaken for a hub id.
        return parse(cls, values, source="the stored job", folder=Path(os.devnull))

    @field_validator("methods")
    @classmethod
    def _in_order(cls, methods: list[str]) -> list[str]:
        return [method for method in METHODS if method in methods]

    @model_validator(mode="after")
    def _computes_what_it_uses(self) -> Self:
        arms = self.evaluate.arms if self.evaluate else []
        for key, method in [("method", self.method), *(("evaluate.arms", arm.method) for arm in arms)]:
            if method and method not in self.methods:
                raise ValueError(
                    f"{key}: {method} is not among `methods` ({', '.join(self.methods)}). Add it"
                )
        return self

    @field_validator("targets")
    @classmethod
    def _distinct_folders(cls, targets: dict[str, TargetSet]) -> dict[str, TargetSet]:
        if len({name.casefold() for name in targets}) < len(targets):
            raise ValueError("two sets' names differ only in letter case, so they could share a folder")
        return targets

    @model_validator(mode="after")
    def _scores_its_own_epochs(self) -> Self:
        if not self.warmup.source and self.features.scored(self.warmup.epochs)[-1] > self.warmup.epochs:
            raise ValueError(f"features.checkpoints: the warmup has only {self.warmup.epochs} epochs")
        return self

    @model_validator(mode="after")
    def _evaluable(self) -> Self:
        if not self.evaluate:
            return self
        if not self.heldout:
            raise ValueError("evaluate needs heldout: rows like the targets, to measure the loss on")
        if self.evaluate.target not in self.targets and (self.evaluate.target or len(self.targets) > 1):
            raise ValueError(f"evaluate.target: name one of the target sets ({', '.join(self.targets)})")
        return self
