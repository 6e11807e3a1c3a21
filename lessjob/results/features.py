"""A job's gradient features and its sets, in files that need no lessjob to read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from lessjob.errors import NotReadyError
from lessjob.log import log
from lessjob.method.batching import Row
from lessjob.run import chunks
from lessjob.run.inputs import CONTROL, sets_of, target_label
from lessjob.run.pool import Segment
from lessjob.run.rows import StoredRows, jsonl
from lessjob.run.run import Run
from lessjob.scoring.gradients import Passes, pool_passes, target_passes
from lessjob.scoring.scorer import formulas_of
from lessjob.store import FolderStore, layout
from lessjob.store.chain import retrying

_FILE_ROWS = 512


def pull_features(run: Run, output_directory: FolderStore) -> Iterator[str]:
    """Yields the prefix of each directory once it is whole."""
    sets = {label: run.rows(run.keys[label]) for label in sets_of(run.job)}
    for label, rows in sets.items():
        output_directory.put(f"sets/{label}.jsonl", jsonl(_converted(rows)))
    yield "sets"
    if not (methods := formulas_of(run.job)):
        log.warning("there are no gradient features; only whitened and infadam make them")
        return
    for epoch in run.scored_epochs:
        prefix = f"features/{layout.checkpoint_name(epoch)}"
        # It is retried because a concurrent `prune` may replace a chunk.
        retrying(partial(_pull_checkpoint, run, epoch, methods, output_directory, prefix))
        yield prefix


def _pull_checkpoint(
    run: Run, epoch: int, methods: Sequence[str], output_directory: FolderStore, prefix: str
) -> None:
    about = {"lr_mean": json.dumps(run.checkpoint(epoch).meta["lr_mean"])}
    for label in (*map(target_label, run.job.targets), *([CONTROL] if run.job.control else [])):
        rows, passes = run.rows(run.keys[label]), target_passes(run, run.keys[label], epoch, methods)
        whole = chunks.joined(list(_chunks(run, passes, np.arange(len(rows)))))
        output_directory.put(f"{prefix}/{label}.safetensors", _encoded(whole, rows, about))
    written: dict[str, int] = {}  # the rows of each file
    for chunk in (own for segment in run.pool.segments for own in _of_pool(run, segment, epoch, methods)):
        output_directory.put(
            key := f"{prefix}/pool-{len(written):05d}.safetensors", _encoded(chunk, run.pool, about)
        )
        written[key] = len(chunk["rows"])
    for key in sorted(output_directory.keys(prefix)):
        if key.startswith(f"{prefix}/pool-") and key not in written:
            output_directory.delete(key)
    if sum(written.values()) != len(run.pool):
        raise NotReadyError(
            "Some of the pool's features were cleared meanwhile. Use `lessjob run`, and then pull again."
        )


def _converted(rows: StoredRows) -> Iterator[dict[str, object]]:
    def encoded(side: Row) -> dict[str, object]:
        return {"input_ids": side.tokens.tolist(), "mask": side.mask.astype(int).tolist()}

    everyone = range(len(rows))
    rejected, index = rows.rejected_messages(everyone), rows.index
    for position, row, messages in zip(
        everyone, rows.whole_rows(everyone), rows.messages(everyone), strict=True
    ):
        line = {"less_id": row.id, "subtask": index.subtasks[position], "label": index.wanted[position]}
        other = (
            {"rejected": {"messages": rejected[position], **encoded(row.rejected)}} if row.rejected else {}
        )
        yield {**line, "messages": messages, **encoded(row), **other}


def _chunks(run: Run, passes: Passes, wanted: NDArray[np.intp]) -> Iterator[chunks.Chunk]:
    """The `wanted` rows with the features of each of the job's methods, wherever those are stored.

    One method's chains may hold rows that `prune` has cleared from the other's, so those are dropped first.
    """
    streams = [
        chunks.in_blocks(
            (chunks.only(chunk, wanted) for chunk in chunks.read(run.store, *chains)), _FILE_ROWS
        )
        for chains in passes.values()
    ]
    for blocks in zip(*streams, strict=True):
        yield {
            name: values
            for methods, block in zip(passes, blocks, strict=True)
            for name, values in block.items()
            if name.partition(".")[0] in ("rows", *methods)
        }


def _of_pool(run: Run, segment: Segment, epoch: int, methods: Sequence[str]) -> Iterator[chunks.Chunk]:
    """As floats of unit length, under this pool's positions."""
    for chunk in _chunks(run, pool_passes(run, segment, epoch, methods), segment.theirs):
        places = np.full(len(segment.owner), -1)
        places[chunk["rows"]] = np.arange(len(chunk["rows"]))
        held = places[segment.theirs] >= 0
        found = {name: values[places[segment.theirs][held]] for name, values in chunk.items()}
        for method in methods:
            found[method] = found[method] * found.pop(f"{method}.factor")[:, None]
        yield found | {"rows": segment.ours[held].astype(np.int64)}


def _encoded(chunk: chunks.Chunk, rows: StoredRows, about: Mapping[str, str]) -> bytes:
    order = np.argsort(chunk["rows"])
    tensors = {
        name: values[order] for name, values in (chunk | {"sign": rows.signs[chunk["rows"], 0]}).items()
    }
    axes = {"less_id": [rows.index.ids[row] for row in tensors["rows"].tolist()]}
    return safetensors.numpy.save(tensors, metadata={**about, "axes": json.dumps(axes)})
