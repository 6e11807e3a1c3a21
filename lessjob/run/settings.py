"""The job keys that each stage's work depends on.

Every commit records its own. A key is free until a stage that reads it has committed. After that, a job
with another value is refused, and a job that leaves it out takes the stored one.
"""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic.alias_generators import to_camel

from lessjob.data import READER
from lessjob.data.fields import key_of
from lessjob.data.labels import LABEL_COLUMNS
from lessjob.job.base import Section
from lessjob.job.file import with_value
from lessjob.job.ranking import Job
from lessjob.log import log
from lessjob.store.manifest import LATER_SETTINGS, Manifest, differences, fingerprint

FORMULA = 1  # of method/features.py
SKETCH = 1  # of method/sketch.py

Settings = dict[str, Any]


def of_pool(job: Job, content: str) -> Settings:
    """What tells one pool of a store from another."""
    return {"pool": content, "reader": READER, **_dotted("data", job.data)}


def of_tokens(job: Job) -> Settings:
    """Every row's tokens also depend on the content of the model and of the chat template."""
    return {"model.templateArgs": job.model.template_args, "maxSeqLen": job.max_seq_len}


def get_model_settings(job: Job) -> Settings:
    """These are recorded wherever `model.dtype` is."""
    return {"model.precision": job.model.precision}


def of_warmup(job: Job) -> Settings:
    """The warmup also pins `model.dtype` and, if its checkpoints are imported, their content."""
    if job.warmup.source:
        return {"use of warmup.from": True, **get_model_settings(job)}
    recipe = {key: value for key, value in _dotted("warmup", job.warmup).items() if key != "warmup.source"}
    lora = _dotted("lora", job.lora)
    return {"use of warmup.from": False, "seed": job.seed, **lora, **recipe, **get_model_settings(job)}


def of_targets(job: Job) -> Settings:
    checkpoints = job.features.checkpoints
    if not job.warmup.source:
        epochs = job.features.scored(job.warmup.epochs)
        checkpoints = "all" if len(epochs) == job.warmup.epochs else epochs
    return {
        "features.dim": job.features.dim,
        "features.seed": job.features.seed,
        "features.checkpoints": checkpoints,
        "feature formula": FORMULA,
        "sketch layout": SKETCH,
    }


def of_gradients(job: Job) -> Settings:
    return {**of_targets(job), "features.shards": job.features.shards, "features.bits": job.features.bits}


def of_activations(job: Job) -> Settings:
    """They also pin `model.dtype`."""
    return {
        "features.seed": job.features.seed,
        "features.shards": job.features.shards,
        **get_model_settings(job),
    }


def fixed(job: Job) -> Settings:
    """All the keys that a store holds a job to."""
    return of_tokens(job) | of_warmup(job) | of_gradients(job)


def adopted(job: Job, stored: Settings, given: Mapping[str, Any]) -> Job:
    """The job with the stored value of each fixed key that its file's `given` values leave out."""

    def within(values: Any, key: str) -> Any:
        return functools.reduce(lambda inner, name: (inner or {}).get(name), key.split("."), values)

    values, taken = job.to_values(), {}
    for key, ours in fixed(job).items():
        is_a_job_key = " " not in key
        if is_a_job_key and stored.get(key, ours) != ours and within(given, key) is None:
            values, taken[key] = with_value(values, key, stored[key]), stored[key]
    if not taken:
        return job
    log.info("keys that the job leaves out have the store's values", **taken)
    return Job.from_values(values)


def pool_key(settings: Mapping[str, Any]) -> str:
    """Of the pool that these settings, or a commit's, describe."""
    own = {key: value for key, value in settings.items() if key.split(".")[0] in ("pool", "reader", "data")}
    return fingerprint({key: value for key, value in own.items() if value is not None})[:16]


def describes(wanted: Settings, pool: Manifest) -> bool:
    """Whether `of_pool` means this stored pool, by any reader.

    A key of `data.columns`, or a `data.ignore`, that names none of its columns can't change it, so one may
    be added for the sake of a new set.
    """

    def names_a_column(paths: str | list[str] | None) -> bool:
        listed = [paths] if isinstance(paths, str) else paths or []
        return any(column_of(path) in map(column_of, pool.meta["columns"]) for path in listed)

    usual = {"data.columns.label": [*LABEL_COLUMNS]}  # to name any column as the label turns these off
    return all(
        key.startswith(("data.columns.", "data.ignore"))
        and not any(map(names_a_column, (*values, usual.get(key))))
        for key, values in differences(pool.settings, wanted).items()
        if key != "reader"
    )


def column_of(path: str) -> str:
    """The top-level column that a dotted path begins with."""
    return key_of(path).partition(".")[0]


def conflicts(wanted: Mapping[str, Any], commits: Iterable[Manifest]) -> list[str]:
    """Each key of `wanted` that some commit was made with another value of, described."""
    found = {}
    for commit in commits:
        shared = {key: wanted[key] for key in commit.settings if key in wanted}
        for key, values in differences(commit.settings, shared).items():
            was, now = (json.dumps(value, ensure_ascii=False)[:80] for value in values)
            by_content = all(str(value).startswith("sha256:") for value in values)
            found[key] = f"{key} ({'other content' if by_content else f'was {was}, now {now}'})"
    return list(found.values())


def as_first_hashed(prefix: str, section: Section) -> Settings:
    """A section's values for a digest that must stay the same when the section gains a key."""
    implied = {key: value for key, (_, value) in LATER_SETTINGS.items()}
    values = section.model_dump(mode="json")
    return {key: value for key, value in values.items() if implied.get(f"{prefix}.{key}", ...) != value}


def _dotted(prefix: str, section: Section) -> Settings:
    found: Settings = {}
    for name, value in section:
        key = f"{prefix}.{to_camel(name)}"
        found |= _dotted(key, value) if isinstance(value, Section) else {key: value}
    return found
