"""A pass of the gradient features over some rows, committed as it goes."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lessjob.compute.activations import open_shared_scan
from lessjob.compute.loading import load_checkpoint, load_network, model_chain
from lessjob.log import progress
from lessjob.method.features import features
from lessjob.method.influence import FORMULAS
from lessjob.run import chunks
from lessjob.run.pool import Pool
from lessjob.run.rows import StoredRows
from lessjob.run.run import Run


def commit_features(
    run: Run,
    name: str,
    methods: Sequence[str],
    settings: Mapping[str, Any],
    epoch: int,
    stored: StoredRows,
    positions: NDArray[np.intp],
    *,
    activations_shard: int | None = None,
) -> None:
    """Make the features at an epoch's checkpoint of those rows at `positions` that the pass lacks.

    With `activations_shard`, the shard of `positions`, the pass also does that stage's work if it can.
    """
    checkpoint, pool = run.checkpoint(epoch), isinstance(stored, Pool)
    bits = run.job.features.bits if pool else None
    for chain_name, own in chunks.chains_for(run.heads, name, methods).items():
        chain = model_chain(run, chain_name, stored.manifest, checkpoint, settings=settings)
        if chain.finished:
            continue
        progress(chain.done, len(positions))
        network = load_network(run, token_count=stored.index.tokens * len(run.scored_epochs))
        rows = stored.whole_rows(positions[chain.done :])
        if not rows:  # there are more shards than rows
            chain.commit(done=0, total=0)
            continue
        held = FORMULAS if chain_name == name else own
        scan = None
        if activations_shard is not None and isinstance(stored, Pool):
            scan = open_shared_scan(run, network, stored, activations_shard, chain.done)
        batches = features(
            network,
            load_checkpoint(run.store, checkpoint),
            run.job.features,
            rows,
            pool=pool,
            methods=held,
            state_reader=scan,
        )
        with closing(batches):
            before_commit = scan.commit_rows if scan else None
            chunks.write(
                chain, positions, batches, run.job.save_every_seconds, bits=bits, before_commit=before_commit
            )
