"""The `evaluate` section: which rows to train on, how, and what to measure."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lessjob.job.base import Count, Epochs, Location, Number, Positive, Section
from lessjob.job.model import Model
from lessjob.job.selection import Selector, Size
from lessjob.scoring import METHODS

TRAINING_KEYS = {"epochs", "lr", "batch_size", "warmup_ratio", "weight_decay"}
MAX_SEEDS = 100

Metric = Literal["loss", "margin", "exact"]


class Arm(Selector):
    without: bool = False
    """Train on the pool less these rows."""
    file: Location | None = None
    """In place of a ranking: a file of rows that were chosen elsewhere."""
    rows: Literal["all", "none"] | None = None
    """In place of a ranking: `all`, the whole pool, or `none`, the model as it is."""

    @property
    def is_ranked(self) -> bool:
        return not self.file and not self.rows

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        ranks = self.method or self.bottom or self.quotas or self.rule != Selector().rule
        if sum(map(bool, (ranks, self.file, self.rows))) > 1 or (self.rows and self.without):
            raise ValueError(
                "an arm is a selection, a file, `all` or `none`; only the first two can be left out"
            )
        return self


def _arm(value: Any) -> Any:
    """Spells out `all`, `none`, `[without:]file:PATH` and `[without:][bottom:][METHOD:][RULE]`."""
    if not isinstance(value, str):
        return value
    first, _, rest = (part.strip() for part in value.partition(":"))
    if first == "without":
        return _arm(rest or "balanced") | {"without": True}
    if first == "file" and rest:
        return {"file": rest}
    if first in ("all", "none") and not rest:
        return {"rows": first}
    if value.strip() == "random":
        raise ValueError("every arm is compared with as many random rows; list only the selections")
    words, arm = [word.strip() for word in value.split(":")], dict[str, Any]()
    if words[0] == "bottom":
        arm["bottom"] = bool(words.pop(0))
    if words and words[0] in METHODS:
        arm["method"] = words.pop(0)
    return arm | {"rule": ":".join(words)} if words else arm


def _listed(value: Any) -> Any:
    """Spells out `2%,5%` and `50, 100`. A comma before a zero, as in 1,000, can only group digits."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    items = []
    for text in re.split(r",\s+", value.strip()):
        if re.fullmatch(r"\d{1,3},[1-9]\d\d", text) or re.search(r"\d,\d+\s*%|,[1-9]\d\d,0\d\d\b", text):
            raise ValueError(
                f"{text} may be one size or several. Write each with no comma, and ', ' between them"
            )
        items += re.split(r",(?!0\d\d\b)", text)
    return items


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class Evaluate(Section):
    top: Annotated[
        list[Size],
        Field(max_length=20),
        BeforeValidator(_listed, json_schema_input_type=int | str | list[int | str]),
    ] = Field(default_factory=list)
    """The rows of each selection: a count, a share of the pool such as `5%`, or a list of those."""
    target: str | None = None
    """The target set to select for. Needed only if the job has several."""
    arms: Annotated[
        list[Annotated[Arm, BeforeValidator(_arm, json_schema_input_type=str | Arm)]],
        Field(min_length=1, max_length=50),
    ] = Field(default_factory=lambda: [Arm()])
    """What to train on, each a mapping or a text such as `infadam:max`, `without:balanced`, `file:PATH`,
    `all` or `none`. As many random rows are added for comparison."""
    metrics: Annotated[list[Metric], BeforeValidator(_listed, json_schema_input_type=str | list[str])] = (
        Field(default_factory=list)
    )
    """Of `loss`, `margin` and `exact`. The verdict goes by the first. By default `margin` if `heldout` has
    pairs, and `loss`."""
    model: Annotated[Model | None, BeforeValidator(_named, json_schema_input_type=str | Model | None)] = None
    """The model to train, if not the job's: a name, or a mapping."""
    layers: Annotated[Positive, Field(le=1)] = 1.0
    """In place of `lora.layers`, which is there to make ranking cheaper. Fine-tuning adapts every block."""
    seeds: Annotated[Count, Field(le=MAX_SEEDS)] = 3
    """How many times each arm is trained. Each time has its own initial adapter, order and random rows."""
    skip_warmup: bool = False
    """Train on none of the warmup's rows, unless a file names them."""
    epochs: Epochs | None = None
    """Passes over an arm's rows. By default as in the warmup."""
    lr: Positive | None = None
    """The peak learning rate. By default as in the warmup."""
    batch_size: Count | None = None
    """Rows per optimiser step. By default as in the warmup."""
    warmup_ratio: Annotated[Number, Field(le=1)] | None = None
    """The share of steps over which the learning rate rises. By default as in the warmup."""
    weight_decay: Number | None = None
    """AdamW's weight decay. By default as in the warmup."""

    @model_validator(mode="after")
    def _sized(self) -> Self:
        if not self.top and any(arm.is_ranked for arm in self.arms):
            raise ValueError("top is required: say how many rows to select, as in --top 5%")
        return self
