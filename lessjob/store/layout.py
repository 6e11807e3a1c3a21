"""The names in a store. A set's or a pool's key is a digest of its files, so an edit makes a new one."""

import re
from typing import Literal

JOB = "job"
PRUNED = "pruned"
POOL = "prepare/pool"  # the store's first pool, which also pins the model
LATER_POOLS = "prepare/pools/"
WARMUP = "warmup"  # of the first generation; a job's own is `Run.warmup_chain`
TRAINED_MODELS = "evaluate/models/"  # below it is the pin of each `evaluate.model`

# Files of a checkpoint, or of an adapter that `evaluate` trained.
ADAPTER, ADAPTER_CONFIG, ADAM = "adapter_model.safetensors", "adapter_config.json", "adam.safetensors"
META, TRAINED_ON, SAMPLE = "meta.json", "rows.txt", "sample.json"
PULLED = {ADAPTER, ADAPTER_CONFIG, ADAM, META, TRAINED_ON}

# The passes over the pool. Each has its own generations of fitted statistics: see run/drift.py.
PassName = Literal["gradients", "activations"]
PASSES: tuple[PassName, ...] = ("gradients", "activations")
FIRST_GENERATION = ""


def is_warmup(chain: str) -> bool:
    return chain.partition("/")[0] == WARMUP


def prepared(key: str) -> str:
    return f"prepare/sets/{key}"


def name_generation(pool_chain: str) -> str:
    """Return the name of the generation that a pool starts, which for a later pool is its key."""
    return FIRST_GENERATION if pool_chain == POOL else pool_chain.removeprefix(LATER_POOLS)


def name_statistics(pass_name: PassName, generation: str) -> str:
    """Return the chain of the statistics that a pass depends on: the warmup, or the whitening."""
    if pass_name == "gradients":
        return f"{WARMUP}/{generation}" if generation else WARMUP
    return f"fits/activations/{_format_prefix(generation)}{ACTIVATIONS_VERSION}"


def _format_prefix(generation: str) -> str:
    return f"{generation}/" if generation else ""


def segment_work(pool_chain: str, pass_name: PassName) -> str:
    """Return the prefix of the chains that hold a pass over the rows that a pool added to the store."""
    level = "epoch" if pass_name == "gradients" else "shard"
    return f"{pass_name}/{_format_prefix(name_generation(pool_chain))}{level}"


def gradients(pool_chain: str, epoch: int, shard: int) -> str:
    return f"{segment_work(pool_chain, 'gradients')}{epoch}/shard{shard}"


def alone(features_chain: str, method: str, pruned_count: int = 0) -> str:
    """A chain of `gradients` or `targets` holds both methods' features. This twin of it holds one's.

    `pruned_count` is the number of earlier twins whose features `prune` has cleared.
    """
    return f"{features_chain}-{method}" + (f"-{pruned_count}" if pruned_count else "")


def family(chain: str) -> str:
    """What the shards of one pass have in common."""
    return re.sub(r"/shard\d+", "/shard", chain)


def activations(pool_chain: str, shard: int, key: str) -> str:
    return f"{segment_work(pool_chain, 'activations')}{shard}/{key}"


def directions(key: str, generation: str) -> str:
    return f"activations/{_format_prefix(generation)}sets/{key}"


def targets(key: str, epoch: int, generation: str) -> str:
    return f"targets/{_format_prefix(generation)}{key}/epoch{epoch}"


ACTIVATIONS_VERSION = 1
# The files of the fit of `activations`.
WHITENING, SAMPLE_MEANS, TOKENIZER = "whitening.safetensors", "sample.safetensors", "tokenizer.json"
AIMS = "directions.safetensors"  # the file of a set's `directions`


def scores(pool_key: str, key: str, method: str) -> str:
    """Not a chain: below it is one for each version of the method."""
    return f"scores/{pool_key}/{key}/{method}/"


def ranked_in_part(keys_digest: str) -> str:
    """An empty commit: `score` has ended for these keys, though some methods wait for another stage."""
    return f"scores/in-part/{keys_digest}"


def explanations(digest: str) -> str:
    return f"explanations/{digest}"


def trial(digest: str) -> str:
    return f"evaluate/trials/{digest}"


def measured(metric: str, trial_digest: str, heldout_key: str) -> str:
    return f"evaluate/{'losses' if metric == 'loss' else metric}/{trial_digest}/{heldout_key}"


def comparisons(key: str) -> str:
    """Not a chain: below it is one for each evaluation of a target set."""
    return f"evaluate/comparisons/{key}/"


def checkpoint_name(epoch: int) -> str:
    return f"ckpt_epoch{epoch}"


def results(set_name: str) -> str:
    """Not a chain: the folder where a set's results are published."""
    return f"results/{set_name}"
