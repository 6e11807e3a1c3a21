"""A job's pool, as a view from its rows to the stored segments that hold their features.

Features belong to a row's tokens and mask, not to its id, labels or place. So a pool that was edited
brings to the store only the rows that no earlier pool had. Those rows are its segment:

    first pool    a b c         segment: a b c
    later pool    c a d         segment: d        view: first[2], first[0], its own [2]

A pool has a view for each pass, since each reuses only the work of its own generation: see drift.py.
"""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lessjob.data.example import Example, Rejected
from lessjob.job.ranking import Job
from lessjob.method.batching import Row, shard
from lessjob.run.rows import StoredRows
from lessjob.run.settings import Settings, of_pool, pool_key
from lessjob.store import layout
from lessjob.store.chain import Heads, read_file
from lessjob.store.layout import PassName

# Each pass's view file, and the key of its segment sizes in `meta`. A pool that was stored without
# generations has only those of `gradients`, which then serve both passes.
VIEW_FILES: Mapping[PassName, str] = {"gradients": "view.json", "activations": "activations.view.json"}
SEGMENT_KEYS: Mapping[PassName, str] = {"gradients": "segments", "activations": "activation_segments"}

# By the chain of the pool that brought them, some rows' positions in this pool and in that one.
View = dict[str, list[list[int]]]
Identity = tuple[str, bytes, bool]  # a row's origin, its `row_digest`, and whether it is wanted


def row_digest(row: Row | Example) -> bytes:
    """What a row is known by. Tokens after a side's last supervised one make no difference."""
    digest = hashlib.sha256()
    for side in (row, row.rejected) if row.rejected else (row,):
        end = int(np.flatnonzero(side.mask)[-1]) + 1
        digest.update(end.to_bytes(4) + side.tokens[:end].tobytes() + side.mask[:end].tobytes())
    return digest.digest()[:16]


def compute_full_digest(example: Example) -> bytes:
    """Return the `row_digest` of a row without truncation at `maxSeqLen`, as `activations` reads it."""

    def build_row(side: Example | Rejected, rejected: Row | None = None) -> Row:
        sequence = side.full or side
        return Row(example.id, sequence.tokens, sequence.mask, rejected)

    return row_digest(build_row(example, build_row(example.rejected) if example.rejected else None))


class Pool(StoredRows):
    """A stored pool. Its segments, shards and generation are those of the pass `pass_name`."""

    def __init__(self, heads: Heads, chain: str, pass_name: PassName = "gradients") -> None:
        super().__init__(heads.store, heads[chain])
        self._heads, self.chain, self.key = heads, chain, pool_key(heads[chain].settings)
        meta, self._pass_name = self.manifest.meta, pass_name
        self.generation: str = meta.get("generations", {}).get(pass_name, layout.FIRST_GENERATION)
        # The size of each segment that it draws on. The first pool is its own only segment.
        segment_sizes = meta.get(SEGMENT_KEYS[pass_name]) or meta.get(SEGMENT_KEYS["gradients"])
        self.segment_sizes: dict[str, int] = segment_sizes or {chain: len(self)}

    @functools.cached_property
    def digests(self) -> list[bytes]:
        return self.digests_of(np.arange(len(self)))

    def digests_of(self, positions: NDArray[np.intp], *, full: bool = False) -> list[bytes]:
        read_rows = self.read_full_rows if full else self.whole_rows
        parts = np.split(positions, np.searchsorted(positions, self.index.part_starts[1:]))
        return [row_digest(row) for part in parts for row in read_rows(part)]

    @property
    def is_pruned(self) -> bool:
        """Whether `prune` has left it behind, so that some of its rows may have lost their features."""
        return layout.PRUNED in self._heads and self.chain in self._heads[layout.PRUNED].meta["pools"]

    @functools.cached_property
    def segments(self) -> list["Segment"]:
        """Those that hold its rows."""
        pools = [
            self if chain == self.chain else Pool(self._heads, chain, self._pass_name)
            for chain in self.segment_sizes
        ]
        return [Segment(pool, *self.drawn_from(pool.chain)) for pool in pools]

    @functools.cached_property
    def brought(self) -> NDArray[np.intp]:
        """The positions of the rows of its own segment."""
        return self.drawn_from(self.chain)[0]

    def shard(self, number: int, count: int) -> NDArray[np.intp]:
        """The positions of one shard of its own segment, in the order of a pass."""
        return self.brought[shard(self.index.widths[self.brought], number, count)]

    def tokens_left(self, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """Those of so many rows at the end of a pass, which are the shortest of the ones that it brought."""
        return np.asarray(np.interp(rows, np.arange(len(self) + 1), self._tokens_from_the_end))

    @functools.cached_property
    def _tokens_from_the_end(self) -> NDArray[np.intp]:
        tokens = np.add(self.index.lengths, self.index.rejected_lengths)
        order = np.lexsort((self.index.widths, ~np.isin(np.arange(len(self)), self.brought)))
        return np.cumsum(np.append(0, tokens[order]))

    @functools.cached_property
    def _view(self) -> View:
        for name in (VIEW_FILES[self._pass_name], VIEW_FILES["gradients"]):
            if name in self.manifest.files:
                return dict(json.loads(read_file(self.store, self.manifest, name)))
        return {self.chain: [list(range(len(self)))] * 2}

    def drawn_from(self, chain: str) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The rows that it has from a segment: their positions here, and in the pool that brought them."""
        ours, theirs = self._view.get(chain, ([], []))
        return np.array(ours, np.intp), np.array(theirs, np.intp)


@dataclass(frozen=True)
class Segment:
    """The rows that one pool brought, as seen from a pool that draws on them."""

    owner: Pool
    ours: NDArray[np.intp]  # positions in the pool that draws on it
    theirs: NDArray[np.intp]  # the same rows' positions in `owner`


def stored_pools(heads: Heads, pass_name: PassName = "gradients") -> list[Pool]:
    return [
        Pool(heads, chain, pass_name) for chain in sorted(head.chain for head in heads.under(layout.POOL))
    ]


def pool_settings(job: Job, content: str, heads: Heads) -> Settings:
    """Return the settings of a pool that is about to be stored, with a key that no stored pool has.

    The same files are stored again if their stored pool is no longer usable, as after `prune`.
    """
    used_keys, base = {pool.key for pool in stored_pools(heads)}, of_pool(job, content)
    candidates = (base | ({"pool.returns": count} if count else {}) for count in itertools.count())
    return next(candidate for candidate in candidates if pool_key(candidate) not in used_keys)


def drawn_on(pools: Iterable[Pool]) -> dict[str, NDArray[np.intp]]:
    """For each segment, the positions of its rows that any of these pools has, in order."""
    found: dict[str, NDArray[np.intp]] = {}
    for pool in pools:
        for chain in pool.segment_sizes:
            theirs = pool.drawn_from(chain)[1]
            found[chain] = np.union1d(found.get(chain, theirs), theirs)
    return found


def view_of(digests: Sequence[bytes], chain: str, heads: Heads, pass_name: PassName, generation: str) -> View:
    """That of a pool with these rows, which is about to be stored as `chain`.

    It draws on the segments of `generation` that the pass has begun on. Any other would be computed whole.
    """
    known: dict[bytes, tuple[str, int]] = {}
    pools = [p for p in stored_pools(heads, pass_name) if p.generation == generation and not p.is_pruned]
    for segment, rows in sorted(drawn_on(pools).items()):
        if has_pass_begun(heads, segment, pass_name):
            stored_digests = Pool(heads, segment).digests_of(rows, full=pass_name == "activations")
            found = zip(stored_digests, rows.tolist(), strict=True)
            known |= {digest: (segment, row) for digest, row in found}
    view: View = {}
    for row, digest in enumerate(digests):
        owner, position = known.get(digest, (chain, row))
        ours, theirs = view.setdefault(owner, [[], []])
        ours.append(row)
        theirs.append(position)
    return view


def has_pass_begun(heads: Heads, segment: str, pass_name: PassName) -> bool:
    prefix = layout.segment_work(segment, pass_name)
    return any(chain.startswith(prefix) for chain in heads.lengths)


def segment_sizes(view: View, heads: Heads, pass_name: PassName) -> dict[str, int]:
    """The rows of each segment that `view_of` draws on."""
    return {
        chain: Pool(heads, chain, pass_name).segment_sizes[chain] if chain in heads else len(ours)
        for chain, (ours, _) in view.items()
    }
