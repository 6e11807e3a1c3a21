"""The three committed steps of `activations`: the fit, each set's directions, and the pass over the pool.

A token's state is too large to store, so a pass keeps only each row's extremes. Whichever unit comes first
makes the fit and the directions, and all the others use those very numbers.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
from torch import Tensor

from lessjob.compute.loading import dtype_of, load_lower_half, model_chain
from lessjob.compute.shard_scan import ShardScan
from lessjob.data.tokens import load_tokenizer
from lessjob.log import log
from lessjob.method import activations
from lessjob.method.activations import LowerHalf, Whitening
from lessjob.method.batching import shard
from lessjob.method.influence import directions
from lessjob.method.network import Network
from lessjob.method.seeds import permutation
from lessjob.method.windows import compute_row_means
from lessjob.run import settings
from lessjob.run.pool import Pool
from lessjob.run.run import Run
from lessjob.store import layout, models
from lessjob.store.chain import read_file
from lessjob.store.layout import AIMS, SAMPLE_MEANS, TOKENIZER, WHITENING
from lessjob.store.manifest import Manifest


def commit_shard(run: Run, number: int) -> None:
    """One shard of each of the pool's segments, against every set that it hasn't been compared with."""
    half = load_lower_half(run, token_count=run.pool.index.tokens)
    for segment in run.get_pool("activations").segments:
        if scan := _open_scan(run, half, segment.owner, number):
            scan.commit_remaining_rows(run.job.save_every_seconds)


def open_shared_scan(run: Run, network: Network, pool: Pool, number: int, start: int) -> ShardScan | None:
    """Return the scan that a gradient pass over a shard of `pool` can feed from row index `start`, if any.

    There is none if the adapter changes the states, if the shard has other rows in `activations`, or if the
    scan is finished or lacks earlier rows.
    """
    half, shard_count = LowerHalf(network.model, whole=True), run.job.features.shards
    owners = {segment.owner.chain: segment.owner for segment in run.get_pool("activations").segments}
    owner = owners.get(pool.chain)
    if owner is None or not half.is_below(network.blocks):
        return None
    if not np.array_equal(owner.shard(number, shard_count), pool.shard(number, shard_count)):
        return None
    scan = _open_scan(run, half, owner, number)
    if scan is None or scan.done < start:
        return None
    scan.done = start  # each chain skips the rows that it has
    return scan


def _open_scan(run: Run, half: LowerHalf, pool: Pool, number: int) -> ShardScan | None:
    """Commit the fit and the directions if they are missing. Return None if every set has the shard."""
    names = {key: layout.activations(pool.chain, number, key) for key in run.scored_keys()}
    if not (names := {key: name for key, name in names.items() if not run.finished(name)}):
        return None
    pinned = settings.of_activations(run.job) | {"model.dtype": dtype_of(run, run.whitening_chain)}
    fit = run.heads.get(run.whitening_chain) or _commit_fit(run, half, pinned)
    whitening, queries = read_whitening(run, fit, half), {}
    for key, name in names.items():
        directions_commit = _commit_directions(run, half, whitening, fit, key)
        chain = model_chain(run, name, pool.manifest, directions_commit, settings=pinned)
        if not chain.finished:
            tensors = safetensors.torch.load(read_file(run.store, directions_commit, AIMS))
            queries[chain] = tensors["directions"].to(half.output_device)
    positions = pool.shard(number, run.job.features.shards)
    return ShardScan(half, whitening, pool, positions, queries) if queries else None


def read_whitening(run: Run, fit: Manifest, half: LowerHalf) -> Whitening:
    return Whitening(**safetensors.torch.load(read_file(run.store, fit, WHITENING))).to(half.output_device)


def _commit_fit(run: Run, half: LowerHalf, pinned: Mapping[str, Any]) -> Manifest:
    """The whitening, from a seeded sample of the pool. The tokenizer goes with it, to spell passages out."""
    pool = run.pool
    chain = model_chain(run, run.whitening_chain, pool.manifest, settings=pinned)
    if chain.finished:
        return chain.commits[-1]
    order = permutation(len(pool), run.job.features.seed, "activations sample")
    tokens = np.minimum(pool.index.supervised, activations.FIT_TOKENS_PER_ROW)[order].cumsum()
    sample = order[: np.searchsorted(tokens, activations.fit_tokens(half.width)) + 1]
    log.info("fitting the pool's activations", rows=len(sample))
    rows = pool.whole_rows(sample := sample[shard(pool.index.widths[sample], 0, 1)])
    side_means: list[Tensor] = []

    def noting_means() -> Iterator[list[Tensor]]:
        for _, states in half.states(rows):
            side_means.extend(side.mean(0, keepdim=True).cpu() for side in states)
            yield states

    whitening = activations.fit_whitening(noting_means())
    chain.add(WHITENING, safetensors.torch.save(whitening._asdict()))
    means = activations.row_means(rows, side_means, whitening).numpy()
    about = {"is_pair": np.array([bool(row.rejected) for row in rows]), "signs": pool.signs[sample]}
    chain.add(SAMPLE_MEANS, safetensors.numpy.save({"means": means, **about}))
    tokenizer = load_tokenizer(models.fetch(run.job.model, run.pin, weights=False))
    chain.add(TOKENIZER, tokenizer.backend_tokenizer.to_str().encode())
    return chain.commit(meta={"rows": len(sample)})


def _commit_directions(run: Run, half: LowerHalf, whitening: Whitening, fit: Manifest, key: str) -> Manifest:
    """[subtasks, width]: the mean of each subtask's rows' means, at unit length. Those means are kept too."""
    rows = run.rows(key)
    chain = model_chain(run, run.get_directions_chain(key), rows.manifest, fit, settings={})
    if not chain.finished:
        order, sums = shard(rows.index.widths, 0, 1), np.zeros((len(rows.subtasks), half.width))
        means = compute_row_means(half, rows.read_full_rows(order), rows.window_size, whitening).numpy()
        np.add.at(sums, rows.columns[order], rows.weights[order, None] * means)
        tensors = {"directions": directions(sums, rows.subtasks), "means": means[np.argsort(order)]}
        chain.add(AIMS, safetensors.numpy.save(tensors))
        chain.commit()
    return chain.commits[-1]
