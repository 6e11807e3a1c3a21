"""The curation file. This model is the source of the curate chart's schema and of its reference."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from lessjob.job.base import (
    ONE_OR_MORE,
    Count,
    Location,
    Name,
    Number,
    Positive,
    Section,
    StoreLocation,
    Whole,
    is_remote,
)
from lessjob.job.kubernetes import Kubernetes
from lessjob.job.model import Model
from lessjob.job.roles import Models, Role, with_defaults
from lessjob.job.secrets import SECRET_ADVICE

Split = Literal["train", "validation", "eval"]
Releases = Annotated[list[StoreLocation], ONE_OR_MORE]

# The default cap: five times the calls that the pairs need at the least, and room for plans.
CALLS_PER_ROW, SPARE_CALLS = 30, 500


class Generate(Section):
    domains: Annotated[list[Name], Field(min_length=1, max_length=1000)]
    """The fields to write sources about, such as `food safety`."""
    families: Annotated[Count, Field(le=100)] = 5
    """Subtopics per domain. Each is a family of six sources."""
    held_out: Whole = 1
    """How many of each domain's families go to the `eval` split, by a seeded draw."""
    validation: Whole | None = None
    """How many go to the `validation` split. By default 1, if that leaves a family to train on."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if not all(domain.strip() and domain.strip().isprintable() for domain in self.domains):
            raise ValueError("a domain must be one line of text, with no control character")
        if len({domain.strip().casefold() for domain in self.domains}) < len(self.domains):
            raise ValueError("a domain is given twice")
        if self.held_out + (self.validation or 0) >= self.families:
            raise ValueError("heldOut and validation leave no family to train on; raise families")
        return self

    @property
    def splits(self) -> list[Split]:
        """The split of each of a domain's families, in the order of the draw."""
        validation = int(self.families - self.held_out > 1) if self.validation is None else self.validation
        counts: dict[Split, int] = {"eval": self.held_out, "validation": validation}
        counts["train"] = self.families - self.held_out - validation
        return [split for split, count in counts.items() for _ in range(count)]


class Limits(Section):
    candidates: Count = 16
    """Candidate pairs in flight. A category has at most one."""
    requests: Count = 64
    """Requests in flight."""
    requests_per_minute: Count = 240
    """Requests in any rolling minute, retries included."""
    tokens_per_minute: Count = 1_000_000
    """Tokens in any rolling minute. A request counts as its bytes plus its output cap until answered."""
    max_calls: Count | None = None
    """The most replies that the store may pay for, over all runs. If no cap is given, the release may use 30
    for each of its `rows`, and 500 more."""
    max_tokens: Count | None = None
    """The most tokens that the store may pay for, over all runs."""
    max_cost: Positive | None = None
    """The most dollars that the store may cost, over all runs. It needs `prices`."""
    attempts_per_source: Annotated[int, Field(ge=3, le=100)] = 3
    """The planner's attempts at a source, and at its plan."""
    attempts_per_pair: Count = 32
    """A category gives up after this many candidates for each pair of its quota."""
    timeout_seconds: Positive = 600
    """How long to wait for one reply before sending the request again."""
    stall_seconds: Positive = 900
    """How long a call may keep failing before the run stops."""

    @property
    def caps(self) -> dict[str, float]:
        """The spending caps that are set."""
        given = {name: getattr(self, name) for name in ("max_calls", "max_tokens", "max_cost")}
        return {name: cap for name, cap in given.items() if cap is not None}


class Price(Section):
    input: Number
    """Dollars for a million input tokens."""
    output: Number
    """Dollars for a million output tokens, reasoning included."""
    cached: Number | None = None
    """Dollars for a million input tokens that the provider reads from its cache. By default as `input`."""
    cache_write: Number | None = None
    """Dollars for a million input tokens that the provider writes to its cache. By default as `input`."""


class Recovery(Section):
    stalled_after: Count = 8
    """After this many rejections in a row, a category gets all the help below until a pair is accepted."""
    guidance_from: Count = 16
    """From this attempt of a source, its drafting prompts carry advice on the usual failures."""
    exemplar_from: Count = 20
    """From this attempt of a source, its drafting prompts show its first accepted pair."""
    wrap_from: Count = 1
    """From this attempt of a source, a paragraph given where an object was wanted is wrapped in one."""
    adaptive_from: Count = 60
    """From this attempt of a category, four attempts in five go to its most successful source."""


class TokenExport(Section):
    tokenizer: str
    """A Hugging Face Hub id, a folder or an s3:// prefix."""
    revision: str | None = None
    """A branch, tag or commit of a hub tokenizer."""
    template_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    max_prompt_tokens: Count = 8192
    """A longer prompt is an error; none is cut."""

    @field_validator("tokenizer")
    @classmethod
    def _folder_or_hub_id(cls, name: str, info: ValidationInfo) -> str:
        return Model.model_validate({"name": name}, context=info.context).name


Rows = Annotated[Count, Field(multiple_of=2, le=1_000_000)]


class Benchmark(Section):
    models: Annotated[list[Role], Field(min_length=1)]
    """The models that `--benchmark` tries in turn as the drafter."""
    verifier: Role | None = None
    """One verifier for all of them. By default each verifies its own drafts."""
    rows: Rows = 20
    """The target of each trial."""

    @field_validator("models", mode="before", json_schema_input_type=list[str | Role])
    @classmethod
    def _names_or_roles(cls, value: Any) -> Any:
        return [with_defaults(v, {"effort": "low"}) for v in value] if isinstance(value, list) else value

    @field_validator("verifier", mode="before", json_schema_input_type=str | Role | None)
    @classmethod
    def _name_or_role(cls, value: Any) -> Any:
        return with_defaults(value, {"effort": "medium"})


class Curation(Section):
    name: Name
    """Names the release, and its Helm releases."""
    store: StoreLocation
    """The folder or s3:// prefix of the release and of its cache."""
    rows: Rows
    """How many rows to make: an even number, since rows come in pairs. It can be raised later."""
    split: Split = "train"
    """The sources to build on. `train` makes a training release; the others make an evaluation release."""
    sources: Location | None = None
    """A JSONL file of example tasks. By default, those of the `plans` or `training` release."""
    generate: Generate | None = None
    """Has the planner write the sources, when nothing else supplies them."""
    plans: StoreLocation | None = None
    """A curation of the same split. Its rule plans are used for the sources that the two share."""
    training: Releases = Field(default_factory=list)
    """The training release, or several, that this evaluation release must be separate from."""
    drop: Annotated[list[str], ONE_OR_MORE] = Field(default_factory=list)
    """Categories (`domain/type`) or domains to leave out. The others take over their share of `rows`."""
    earlier: Releases = Field(default_factory=list)
    """Releases that no new row may repeat or nearly repeat."""
    policy: Location | None = None
    """A YAML file of thresholds, windows and exemplars, set by hand for attempts not yet made."""
    donors: Releases = Field(default_factory=list)
    """Releases that hold the exemplars that the policy file names."""
    seed: Whole = 0
    """Starts every pair's id, varies the drafting prompts, and draws the held-out families."""
    edit_limit: Count = 8
    """The most words by which the two rows of a pair may differ."""
    shards: Annotated[Count, Field(le=1000)] = 1
    """On Kubernetes, the pods that share the categories and the limits. It never changes the release."""
    models: Models = Field(default_factory=Models)
    """The model in each role: a name, or a mapping."""
    limits: Limits = Field(default_factory=Limits)
    """Rates and spending, for all roles and shards together."""
    prices: dict[str, Price] = Field(default_factory=dict)
    """Each model's prices, under its name in `models`. With them, estimates and progress show money."""
    recovery: Recovery = Field(default_factory=Recovery)
    """When a stalled category starts to get help."""
    tokens: TokenExport | None = None
    """Adds `tokens.jsonl`, the rows as one tokenizer's ids, to the release."""
    benchmark: Benchmark | None = None
    """What `--benchmark` compares."""
    kubernetes: Kubernetes = Field(default_factory=Kubernetes)
    """Where and how the Jobs run."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.sources and self.generate:
            raise ValueError("give sources or generate, not both")
        if not (self.sources or self.generate or self.plans or self.training):
            raise ValueError("give sources (a file of example tasks) or generate.domains")
        if self.training and self.split == "train":
            raise ValueError("training is for an evaluation release; set split to eval or validation")
        if self.store in self.releases:
            raise ValueError("store is also named as another release; give this one a location of its own")
        limits = self.limits
        if self.shards > min(limits.candidates, limits.requests, limits.requests_per_minute):
            raise ValueError("shards divide limits.candidates, requests and requestsPerMinute; raise those")
        unpriced = [role.name for role in self.roles.values() if role.name not in self.prices]
        if limits.max_cost and unpriced:
            raise ValueError(f"limits.maxCost needs the prices of {unpriced[0]}; add them to prices")
        return self

    @model_validator(mode="after")
    def _check_keys_not_in_env(self) -> Self:
        roles = [role for _, role in self.models]
        roles += [*self.benchmark.models, self.benchmark.verifier] if self.benchmark else []
        if names := self.kubernetes.list_env_names() & {role.key_env for role in roles if role}:
            raise ValueError(
                f"kubernetes.env: {min(names)} is named by a keyEnv, so it holds a key. {SECRET_ADVICE}"
            )
        return self

    @property
    def default_cap(self) -> int | None:
        """The most calls that the release may use, unless the file has a cap of its own."""
        return None if self.limits.caps else CALLS_PER_ROW * self.rows + SPARE_CALLS

    @property
    def roles(self) -> dict[str, Role]:
        """The planner, drafter and verifier of this release."""
        models, training = self.models, self.split == "train"
        return {
            "planner": models.planner,
            "drafter": models.drafter if training else models.eval_drafter,
            "verifier": models.verifier if training else models.eval_verifier,
        }

    @property
    def releases(self) -> list[str]:
        return [place for place in (self.plans, *self.training, *self.earlier, *self.donors) if place]

    def local_inputs(self) -> list[str]:
        """The paths that a pod couldn't read. Of a folder, only the files at its top are ever read."""
        places = (self.sources, self.policy, *self.releases, self.tokens and self.tokens.tokenizer)
        return list(dict.fromkeys(p for p in places if p and not is_remote(p) and Path(p).is_absolute()))

    def with_inputs(self, moved: Mapping[str, str]) -> Self:
        """The same work, with each of `local_inputs` at the location that `moved` gives it."""
        update: dict[str, Any] = {}
        for key in ("sources", "policy", "plans"):
            update[key] = moved.get(getattr(self, key), getattr(self, key))
        for key in ("training", "earlier", "donors"):
            update[key] = [moved.get(place, place) for place in getattr(self, key)]
        if self.tokens and self.tokens.tokenizer in moved:
            update["tokens"] = self.tokens.model_copy(update={"tokenizer": moved[self.tokens.tokenizer]})
        return self.model_copy(update=update)
