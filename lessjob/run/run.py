"""A job together with what its store holds. It only reads. opening.py makes one."""

import bisect
import functools
import json
import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lessjob.errors import NotReadyError
from lessjob.job.ranking import Job, Lora
from lessjob.run import format1
from lessjob.run.drift import get_fit_pool_chain
from lessjob.run.inputs import CONTROL, IMPORTED, POOL, Inputs, sets_of, target_label
from lessjob.run.origin import Origin
from lessjob.run.pool import Pool
from lessjob.run.rows import StoredRows
from lessjob.run.settings import pool_key
from lessjob.scoring import LEADERS
from lessjob.store import layout, models
from lessjob.store.chain import Heads, read_chain, read_file, read_manifest, require_same, side_by_side
from lessjob.store.layout import PassName
from lessjob.store.manifest import Manifest, fingerprint, lineage


class Run:
    def __init__(self, job: Job, heads: Heads, keys: dict[str, str]) -> None:
        self.job, self.store, self.heads = job, heads.store, heads
        noting = (layout.POOL, layout.JOB, layout.TRAINED_MODELS)
        noted = (head.meta.get("digests", {}) for head in heads.samples() if head.chain.startswith(noting))
        self.inputs = Inputs(ChainMap(*noted))
        self.keys = keys  # by label, what the pool and each set were when the job was opened
        self.folder = os.devnull  # where the job file's relative paths started, if it was a file
        self.request: int | None = None  # the number of the request that this process works for
        self.is_read_only = False  # see `open_job`
        self.planned_generations: Mapping[PassName, str] = {}  # set by `plan`, for an unprepared pool
        self._pools: dict[tuple[str, PassName], Pool] = {}
        self._checkpoints: dict[str, dict[int, Manifest]] = {}  # by warmup chain and epoch

    def refresh(self) -> None:
        self.heads.refresh()

    def finished(self, chain: str) -> bool:
        return chain in self.heads and self.heads[chain].final

    def require(self, chain: str, stage: str) -> Manifest:
        """The last commit of a chain that `stage` must have finished."""
        if not self.finished(chain):
            raise self.heads.damaged.get(chain) or NotReadyError(
                f"{self.store.location} lacks {chain}. Run the {stage} stage first."
            )
        return self.heads[chain]

    def finished_passes(
        self, chains: Sequence[str], stage: str, inputs: list[Manifest], settings: Mapping[str, Any]
    ) -> list[list[Manifest]]:
        """The commits of some chains that `stage` must have finished, of these inputs and settings."""
        for chain in chains:
            self.require(chain, stage)
        passes = side_by_side(functools.partial(read_chain, self.store), chains)
        for commit in (commit for commits in passes for commit in commits):
            require_same(self.store, commit, inputs=lineage(*inputs), settings=settings)
        return passes

    def chain_of(self, label: str) -> str:
        """Where the rows of the pool or of a set are, or will be."""
        key = self.keys[label]
        if label != POOL:
            return layout.prepared(key)
        first = self.heads.get(layout.POOL)
        return layout.POOL if not first or pool_key(first.settings) == key else layout.LATER_POOLS + key

    def done(self, chain: str) -> int:
        """The rows or steps that a chain has committed."""
        return self.heads[chain].done if chain in self.heads else 0

    def size(self, chain: str) -> int | None:
        """The rows of a pool or a set, once it is prepared."""
        return self.heads[chain].meta["counts"]["rows"] if chain in self.heads else None

    @property
    def prepared(self) -> bool:
        return all(self.finished(self.chain_of(label)) for label in (POOL, *sets_of(self.job)))

    @property
    def pool(self) -> Pool:
        return self._pool(self.chain_of(POOL))

    def get_pool(self, pass_name: PassName) -> Pool:
        """Return the job's pool with the segments of one pass. Those of `pool` are for `gradients`."""
        return self._pool(self.chain_of(POOL), pass_name)

    def get_segment_sizes(self, pass_name: PassName) -> Mapping[str, int | None]:
        """Return each segment's row count. An unprepared pool counts as one segment of unknown size."""
        chain = self.chain_of(POOL)
        return self.get_pool(pass_name).segment_sizes if self.finished(chain) else {chain: None}

    def get_generation(self, pass_name: PassName) -> str:
        """Return the generation of fitted statistics that the job's pool uses in a pass."""
        if self.finished(self.chain_of(POOL)):
            return self.get_pool(pass_name).generation
        return self.planned_generations.get(pass_name, layout.FIRST_GENERATION)

    @property
    def warmup_chain(self) -> str:
        return layout.name_statistics("gradients", self.get_generation("gradients"))

    @property
    def whitening_chain(self) -> str:
        return layout.name_statistics("activations", self.get_generation("activations"))

    def get_targets_chain(self, key: str, epoch: int) -> str:
        return layout.targets(key, epoch, self.get_generation("gradients"))

    def get_directions_chain(self, key: str) -> str:
        return layout.directions(key, self.get_generation("activations"))

    @property
    def any_warmup(self) -> Manifest | None:
        """The latest commit of the warmup that has come furthest, for what all generations share."""
        warmups = (head for head in self.heads.samples() if layout.is_warmup(head.chain))
        return max(warmups, key=lambda head: head.done / head.total, default=None)

    def rows(self, key: str) -> StoredRows:
        """A set's."""
        return StoredRows(self.store, self.require(layout.prepared(key), "prepare"))

    @property
    def pin(self) -> models.Pin:
        first = self.require(layout.POOL, "prepare")
        return models.Pin(
            first.settings["model.name"], first.settings["model.revision"], first.meta["model_files"]
        )

    @property
    def stored_settings(self) -> dict[str, Any]:
        stored = {key: value for head in self.heads.samples() for key, value in head.settings.items()}
        return (format1.DEFAULTS if self.began_in_format_1 else {}) | stored

    @property
    def began_in_format_1(self) -> bool:
        return layout.POOL in self.heads and self.heads[layout.POOL].format == 1

    @functools.cached_property
    def origin(self) -> Origin:
        """What `warmup.from` names now."""
        return Origin(self.job.warmup.source or [], self.inputs, self.stored_settings.get(IMPORTED))

    @property
    def imported(self) -> Mapping[str, Any]:
        """`Origin.facts`, from the store once it has them. Empty for a job with a warmup of its own."""
        if not self.job.warmup.source:
            return {}
        warmup = self.any_warmup
        return warmup.meta["origin"] if warmup else self.origin.facts

    @property
    def epochs(self) -> int:
        """How many checkpoints the warmup has. Imported ones are numbered as epochs are."""
        return int(self.imported.get("count", self.job.warmup.epochs))

    @property
    def scored_epochs(self) -> list[int]:
        return self.job.features.scored(self.epochs, "last" if self.imported.get("is_store", True) else "all")

    @property
    def lora(self) -> Lora:
        """The adapter that the checkpoints are of."""
        if not self.job.warmup.source:
            return self.job.lora
        return Lora.model_validate((self.any_warmup or self.checkpoint(1)).meta["lora"])

    @property
    def has_earlier_warmup(self) -> bool:
        """Whether the checkpoints were made from another version of the pool."""
        is_ours = self.warmup_chain in self.heads and not self.imported.get("has_moments")
        return is_ours and self.warmup_pool.chain != self.chain_of(POOL)

    @property
    def warmup_pool(self) -> Pool:
        """The pool that the warmup draws from: the job's, unless it began on another."""
        if warmup := self.heads.get(self.warmup_chain):
            return self._pool(get_fit_pool_chain(warmup))
        return self.pool

    @property
    def looks_untrained(self) -> bool | None:
        """Whether the model's norms are as they start, or it predicts the pool little better than chance.

        None if no commit tells.
        """
        noted = [head.meta["untrained"] for head in self.heads.samples() if "weights" in head.meta]
        if not noted or any(noted):
            return True if noted else None
        warmup = self.heads[self.warmup_chain].meta if self.warmup_chain in self.heads else {}
        return bool(warmup.get("losses", [0])[0] > 0.9 * np.log(warmup.get("vocabulary", np.inf)))

    def checkpoints(self) -> dict[int, Manifest]:
        """The warmup's commits so far that end an epoch, by epoch."""
        if not (head := self.heads.get(self.warmup_chain)):
            return {}

        def commit(number: int) -> Manifest:
            return read_manifest(self.store, head.chain, number)

        # A long warmup has thousands of rolling saves between them, so they are found by bisection.
        steps, checkpoints = head.total // self.epochs, self._checkpoints.setdefault(head.chain, {})
        for epoch in range(len(checkpoints) + 1, head.done // steps + 1):
            number = bisect.bisect_left(range(head.number), epoch * steps, key=lambda n: commit(n).done)
            checkpoints[epoch] = commit(number)
        return checkpoints

    def checkpoint(self, epoch: int) -> Manifest:
        if checkpoint := self.checkpoints().get(epoch):
            return checkpoint
        raise NotReadyError(
            f"{self.store.location} lacks {layout.checkpoint_name(epoch)}. Run the warmup stage first."
        )

    def in_warmup(self) -> NDArray[np.bool_]:
        """Whether the job's warmup, if there is one, trained on each row of the pool."""
        if not self.finished(self.warmup_chain):
            self.heads.require_intact(self.warmup_chain)
            return np.zeros(len(self.pool), bool)
        sample = json.loads(read_file(self.store, self.heads[self.warmup_chain], layout.SAMPLE))
        if self.warmup_pool is self.pool:
            return np.isin(np.arange(len(self.pool)), sample)
        trained = {self.warmup_pool.digests[row] for row in sample}
        return np.array([digest in trained for digest in self.pool.digests])

    def scored_keys(self, *names: str) -> list[str]:
        """The sets that the pool is scored against: the target sets, or those named, and the control."""
        labels = [*map(target_label, names or self.job.targets), *([CONTROL] if self.job.control else [])]
        return list(dict.fromkeys(self.keys[label] for label in labels))

    def scores_commit(self, key: str, method: str) -> Manifest | None:
        """The commit of the pool's scores against a set, by the method's newest version that has any."""
        if found := self.heads.under(layout.scores(self.keys[POOL], key, method)):
            return max(found, key=lambda head: int(head.chain.rpartition("/")[2]))
        return format1.scores_commit(self.heads, key, method) if self.chain_of(POOL) == layout.POOL else None

    def scored_methods(self, *names: str) -> list[str]:
        """Those of the job's methods that have scored all of `scored_keys`."""
        keys = self.scored_keys(*names)
        return [method for method in self.job.methods if all(self.scores_commit(key, method) for key in keys)]

    @property
    def ranked_in_part(self) -> str:
        return layout.ranked_in_part(fingerprint(self.keys)[:16])

    @property
    def is_ranked(self) -> bool:
        """Whether `score` has done all that it can for this job."""
        scored = self.scored_methods()
        return scored == self.job.methods or (self.method in scored and self.finished(self.ranked_in_part))

    @property
    def method(self) -> str:
        """The one that leads."""
        if self.job.method:
            return self.job.method
        is_old = self.began_in_format_1
        ranked = [
            m
            for m in (*(format1.METHODS[:1] if is_old else LEADERS), *self.job.methods)
            if m in self.job.methods
        ]
        scored = self.scored_methods() if self.finished(self.ranked_in_part) else []
        return next((method for method in ranked if method in scored), ranked[0])

    def _pool(self, chain: str, pass_name: PassName = "gradients") -> Pool:
        self.require(chain, "prepare")
        if (chain, pass_name) not in self._pools:
            self._pools[chain, pass_name] = Pool(self.heads, chain, pass_name)
        return self._pools[chain, pass_name]
