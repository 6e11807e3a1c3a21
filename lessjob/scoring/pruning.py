"""Clear the gradient features of rows that have left the pool, and of methods that jobs have dropped.

The store first records which pools are to lose rows and which chains are to lose methods, so that no later
job counts on those. Then each chunk with such features is replaced by a commit without them. A kill at any
point loses nothing that is kept.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lessjob.errors import LessjobError, NotReadyError
from lessjob.method.influence import FORMULAS
from lessjob.run import chunks
from lessjob.run.inputs import POOL
from lessjob.run.opening import earlier_runs
from lessjob.run.pool import Pool, drawn_on, has_pass_begun, stored_pools
from lessjob.run.requests import history
from lessjob.run.run import Run
from lessjob.scoring.scorer import formulas_of
from lessjob.store import layout
from lessjob.store.chain import REPLACES, Chain, Heads, live, retrying, sweep
from lessjob.store.manifest import Manifest

_NO_ROWS = np.zeros(0, np.intp)


def prune(run: Run, *, dry: bool = False) -> int:
    """Keep what this job, the newest and the last finished one need. Returns the bytes freed."""
    heads, newest = run.heads, next(history(run.heads, asked=False), None)
    others = [newest.to_run(heads) if newest else None, next(earlier_runs(heads), None)]
    runs = [run, *filter(None, others)]
    for each in runs:
        if not each.finished(each.chain_of(POOL)):
            whose = (
                "This job's pool" if each is run else f"The pool of {each.job.name}, the store's last job,"
            )
            raise NotReadyError(
                f"{whose} isn't prepared yet, so it can't be told which rows are needed. "
                "Use `lessjob run --until prepare` first."
            )
    kept, pools = {each.pool.chain for each in runs if not each.pool.is_pruned}, stored_pools(heads)
    needed = drawn_on(pool for pool in pools if pool.chain in kept)
    left = [pool.chain for pool in pools if _loses_rows(heads, pool, needed)]
    unused_methods = set(FORMULAS).difference(*(formulas_of(each.job) for each in runs))
    if not left and not unused_methods:
        return 0
    if not dry:
        retrying(partial(_leave_behind, run, left))
        for head in heads.under("gradients/") if unused_methods else ():
            retrying(partial(_mark_pruned_methods, run, head, unused_methods))
        if next(history(heads, asked=False), None) != newest:  # its pool may draw on what was to go
            raise LessjobError("A job began meanwhile, so nothing was cleared. Prune again after it.")
    freed: list[int] = []
    for pool in pools:
        rows = needed.get(pool.chain, _NO_ROWS)
        for head in heads.under(layout.segment_work(pool.chain, "gradients")):
            methods = _list_pruned_methods(head, unused_methods)
            if methods or len(rows) < pool.segment_sizes.get(pool.chain, 0):
                retrying(partial(_thin, run, head, rows, methods, dry, freed))
    return sum(freed)


def _list_pruned_methods(head: Manifest, unused_methods: set[str]) -> list[str]:
    """Return the methods that a chain loses or has lost. An unfinished chain must stay resumable."""
    return sorted(unused_methods.union(head.meta.get(chunks.PRUNED_METHODS, ()))) if head.final else []


def _mark_pruned_methods(run: Run, head: Manifest, unused_methods: set[str]) -> None:
    if not head.final:
        return
    chain = Chain.continuing(run.store, head)
    last = chain.commits[-1]
    methods = _list_pruned_methods(last, unused_methods)
    if methods != last.meta.get(chunks.PRUNED_METHODS):
        meta = {key: value for key, value in last.meta.items() if key != REPLACES}
        last = chain.commit(meta=meta | {chunks.PRUNED_METHODS: methods}, done=last.done, total=last.total)
    run.heads[head.chain] = last


def _loses_rows(heads: Heads, pool: Pool, needed: Mapping[str, NDArray[np.intp]]) -> bool:
    return not all(
        np.isin(rows, needed.get(chain, _NO_ROWS)).all()
        for chain, rows in drawn_on([pool]).items()
        if has_pass_begun(heads, chain, "gradients")
    )


def _leave_behind(run: Run, pools: Sequence[str]) -> None:
    chain = Chain(run.store, layout.PRUNED)
    before = set(chain.commits[-1].meta["pools"] if chain.commits else ())
    if not before.issuperset(pools):
        run.heads[layout.PRUNED] = chain.commit(meta={"pools": sorted(before.union(pools))})


def _thin(
    run: Run,
    head: Manifest,
    needed: NDArray[np.intp],
    pruned_methods: Sequence[str],
    dry: bool,
    freed: list[int],
) -> None:
    """Replace each chunk that holds other rows or `pruned_methods`, and append its bytes to `freed`."""
    chain = Chain.continuing(run.store, head)
    last, commits = chain.commits[-1], [commit for commit in live(chain.commits) if commit.files]
    for commit, chunk in zip(commits, chunks.read(run.store, list(chain.commits)), strict=True):
        kept = {
            name: values for name, values in chunk.items() if name.partition(".")[0] not in pruned_methods
        }
        thinned = chunks.only(kept, needed if kept.keys() - {"rows"} else _NO_ROWS)
        if not (freed_bytes := _count_bytes(chunk) - _count_bytes(thinned)):
            continue
        if not dry:
            if len(thinned["rows"]):
                chain.add(chunks.FILE, chunks.encode([thinned])[chunks.FILE])
            place = commit.meta.get(REPLACES, commit.number)
            chain.commit(meta=last.meta | {REPLACES: place}, done=last.done, total=last.total)
        freed.append(freed_bytes)
    if not dry:
        sweep(run.store, chain.commits)


def _count_bytes(chunk: chunks.Chunk) -> int:
    return sum(values.nbytes for values in chunk.values())
