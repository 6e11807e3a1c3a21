"""Features as they are stored: one file per commit, with the next rows of a pass.

rows               int64 [n]        positions in the set
<method>           [n, dim]         float32 for targets, integers of `features.bits` for the pool
<method>.factor    float32 [n]      for the pool: what brings each row to unit length
<method>.norm      float32 [n]      for the pool: each row's length before that; not in format 1
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from lessjob.errors import CorruptError
from lessjob.log import progress
from lessjob.method.influence import FORMULAS, Floats, quantise, views
from lessjob.store import Store, layout
from lessjob.store.base import ahead
from lessjob.store.chain import Chain, Heads, SupersededError, live, read_chain, read_file
from lessjob.store.manifest import Manifest
from lessjob.store.saving import Saver

FILE = "features.safetensors"
MAX_BYTES = 64 << 20  # a pass commits early at this size, which bounds its memory and that of `score`
_READ_AHEAD = 4
PRUNED_METHODS = "pruned_methods"  # in a chain's latest `meta`: those whose features it no longer holds

Chunk = dict[str, NDArray[Any]]


def spellings(heads: Heads, name: str) -> list[str]:
    """The chains that may hold the features of the pass `name`."""
    return [name, *(_get_single_method_chain(heads, name, method) for method in FORMULAS)]


def _get_single_method_chain(heads: Heads, name: str, method: str) -> str:
    chains = (layout.alone(name, method, count) for count in itertools.count())
    return next(chain for chain in chains if not _is_pruned(heads, chain, method))


def _is_pruned(heads: Heads, chain: str, method: str) -> bool:
    return chain in heads and method in heads[chain].meta.get(PRUNED_METHODS, ())


def chains_for(heads: Heads, name: str, methods: Sequence[str]) -> dict[str, list[str]]:
    """The chains that hold these methods' features of the pass `name`, or are to, each with its methods.

    A pass makes only those that its job needs. A method that a later job adds gets a pass of its own.
    """
    found: dict[str, list[str]] = {}
    is_shared = len(methods) == len(FORMULAS) and not any(chain in heads for chain in spellings(heads, name))
    for method in methods:
        alone = _get_single_method_chain(heads, name, method)
        usable = (chain for chain in (name, alone) if chain in heads and not _is_pruned(heads, chain, method))
        begun = sorted(usable, key=lambda chain: not heads[chain].final)
        found.setdefault(begun[0] if begun else name if is_shared else alone, []).append(method)
    return found


def write(
    chain: Chain,
    positions: NDArray[np.intp],
    batches: Iterable[Mapping[str, Floats]],
    every_seconds: float,
    *,
    bits: int | None,
    before_commit: Callable[[], None] | None = None,
) -> None:
    """Commit `batches` as they come. They are the features of those `positions` that `chain` lacks.

    They are rounded to `bits`, unless that is None.
    """
    done, total = chain.done, len(positions)
    pieces: list[Chunk] = []
    size = 0
    with Saver(chain, every_seconds) as saver:
        for batch in batches:
            start, done = done, done + len(next(iter(batch.values())))
            pieces.append(_pack(positions[start:done], batch, bits))
            size += sum(array.nbytes for array in pieces[-1].values())
            if done == total or size >= MAX_BYTES or saver.due:
                if before_commit:
                    before_commit()
                saver.save(partial(encode, pieces), done=done, total=total)
                pieces, size = [], 0
            progress(done, total)


def _pack(rows: NDArray[np.intp], features: Mapping[str, Floats], bits: int | None) -> Chunk:
    chunk: Chunk = {"rows": rows.astype(np.int64)}
    for method, values in features.items():
        if bits:
            chunk[method], chunk[f"{method}.factor"], chunk[f"{method}.norm"] = quantise(values, bits)
        else:
            chunk[method] = values
    return chunk


def joined(pieces: Sequence[Chunk]) -> Chunk:
    shared = [key for key in pieces[0] if all(key in piece for piece in pieces)]
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in shared}


def only(chunk: Chunk, rows: NDArray[np.intp]) -> Chunk:
    """Those of a chunk's rows that are among `rows`."""
    stays = np.isin(chunk["rows"], rows)
    return chunk if stays.all() else {name: values[stays] for name, values in chunk.items()}


def in_blocks(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """The same rows, `size` at a time, however they were cut."""
    pieces, room = [], size
    for chunk in chunks:
        start = 0
        while start < len(chunk["rows"]):
            pieces.append({key: values[start : start + room] for key, values in chunk.items()})
            start, room = start + room, room - len(pieces[-1]["rows"])
            if not room:
                yield joined(pieces) if pieces[1:] else pieces[0]
                pieces, room = [], size
    if pieces:
        yield joined(pieces)


def encode(pieces: Sequence[Chunk]) -> dict[str, bytes]:
    return {FILE: safetensors.numpy.save(joined(pieces))}


def read(store: Store, *chains: list[Manifest]) -> Iterator[Chunk]:
    """The chunks of some chains, each given by its commits, in order. They are fetched a few ahead."""

    def fetch(commit: Manifest) -> Chunk:
        try:
            return views(read_file(store, commit, FILE))[0]
        except CorruptError:
            if commit not in live(read_chain(store, commit.chain)):  # `prune` has just replaced it
                raise SupersededError(commit.chain) from None
            raise

    return ahead(
        fetch, (commit for commits in chains for commit in live(commits) if commit.files), _READ_AHEAD
    )
