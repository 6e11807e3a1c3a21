"""`prepare`: pin the model, and turn the pool and each set into tokens and masks.

Every file is read to its end before anything is committed, so that all bad rows are reported in one
go, and a job that fails here is free to change.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from lessjob.data import READER
from lessjob.data.example import BadRow, Example
from lessjob.data.names import meaning
from lessjob.errors import LessjobError
from lessjob.log import log
from lessjob.report.wording import printable, some
from lessjob.run import settings, sizing
from lessjob.run.drift import PoolRows, assign_passes
from lessjob.run.inputs import MODEL, POOL, TEMPLATE, SourceFile, content_of, template_digest
from lessjob.run.pool import (
    SEGMENT_KEYS,
    VIEW_FILES,
    Identity,
    compute_full_digest,
    pool_settings,
    row_digest,
)
from lessjob.run.rows import REREAD, jsonl, write_rows
from lessjob.run.run import Run
from lessjob.selection.duplicates import require_apart
from lessjob.stages.stage import Cost, Sizes, Stage, Unit
from lessjob.store import layout, models
from lessjob.store.chain import Chain, SupersededError, read_chain, require_same


def work(run: Run, _index: int) -> None:
    from lessjob.run import reading  # it imports transformers

    job, first, unread = run.job, run.heads.get(layout.POOL), reading.unread_files(run)
    releases = reading.require_separate_releases(run, unread)
    pin = run.pin if first else models.pin(job.model, run.inputs.digest)
    template = run.inputs.template(job.model)
    of_store = {MODEL: pin.name, "model.revision": pin.revision, TEMPLATE: template_digest(template)}
    if first:
        require_same(run.store, first, inputs={}, settings=first.settings | of_store)
    files = models.LocalCopy(job.model, pin, run.inputs.digest, weights=False)
    reader = reading.Reader(job, encoder := reading.encoder_for(job, job.model, files.folder, template))
    reading.require_trained_template(run, files.folder, encoder)
    files.require_unchanged()

    sets = {label: list(reader.read(label, files)) for label, files in unread.items() if label != POOL}
    if POOL in unread:
        described = (
            of_store | settings.of_tokens(job) | pool_settings(job, content_of(unread[POOL]), run.heads)
        )
        if read_chain(
            run.store, name := run.chain_of(POOL)
        ):  # by another worker, and perhaps of another pool
            raise SupersededError(name)
        chain = Chain(run.store, name, inputs=[first] if first else [], settings=described)
        noted: list[Identity] = []
        full_digests: list[bytes] = []
        meta: dict[str, Any] = {"model_files": pin.files, "revision_asked": job.model.revision}
        meta[sizing.RECORD] = sizing.size_of(job.model, files.folder)
        try:
            rows = reader.read(POOL, unread[POOL])
            meta["files"] = _described(unread[POOL])
            meta["counts"] = write_rows(chain, _noting(rows, noted, full_digests) if first else rows)
            reader.require_usable()
            meta["generations"] = dict.fromkeys(layout.PASSES, layout.FIRST_GENERATION)
            if first:
                _, digests, labels = zip(*noted, strict=True)
                meta |= _add_views(run, chain, PoolRows(digests, labels), full_digests)
                _name_reread(chain, POOL, reading.read_differently(run, POOL, noted))
        except LessjobError:
            chain.discard()
            raise
        if releases:
            chain.add(reading.RELEASES, releases)
        meta |= {
            "columns": sorted(reader.pool_columns),
            "fields": reader.fields(POOL),
            "digests": run.inputs.seen,
            "window_size": encoder.max_len,
        }
        run.heads[name] = chain.commit(meta=meta)
        _say_prepared(POOL, meta)
    reader.require_usable()

    for label, items in sets.items():
        chain = Chain(
            run.store, run.chain_of(label), inputs=[run.heads[layout.POOL]], settings={"reader": READER}
        )
        if not chain.finished:
            meta = {
                "counts": write_rows(chain, _noting(items, noted := [], [])),
                "fields": reader.fields(label),
            }
            _name_reread(chain, label, reading.read_differently(run, label, noted))
            chain.commit(meta=meta | {"files": _described(unread[label]), "window_size": encoder.max_len})
            _say_prepared(label, meta)


def _add_views(run: Run, chain: Chain, rows: PoolRows, full_digests: list[bytes]) -> dict[str, Any]:
    """Add each pass's view to a later pool's commit, and return the fields of `meta` that go with them."""
    meta: dict[str, Any] = {"generations": {}}
    for pass_name, assignment in assign_passes(run.heads, chain.name, rows, full_digests).items():
        chain.add(VIEW_FILES[pass_name], jsonl([assignment.view]))
        meta[SEGMENT_KEYS[pass_name]] = assignment.segment_sizes
        meta["generations"][pass_name] = assignment.generation
        if assignment.is_refit:
            log.info(assignment.describe_refit(pass_name))
    return meta


def _name_reread(chain: Chain, label: str, origins: list[str]) -> None:
    if origins:
        chain.add(REREAD, jsonl(origins))
        named = printable(some(origins))
        log.warning(f"{label}: rows that an earlier reader read differently: {len(origins):,} ({named})")


def _say_prepared(label: str, meta: dict[str, Any]) -> None:
    log.info("prepared", set=label, **meta["counts"])
    if unknown := [printable(name) for name in meta["fields"]["unused"] if meaning(name) is None]:
        log.warning(f"{label}: fields that are not used, and are not known as labels: {some(unknown)}")


def _described(files: list[SourceFile]) -> list[dict[str, str]]:
    return [{"name": source.file.name, "sha256": source.sha256} for source in files]


def _noting(
    items: Iterable[Example | BadRow], noted: list[Identity], full_digests: list[bytes]
) -> Iterator[Example | BadRow]:
    """Pass the rows on, and add what each is known by to `noted` and `full_digests`."""
    for item in items:
        if isinstance(item, Example):
            noted.append((item.origin, row_digest(item), item.wanted))
            full_digests.append(compute_full_digest(item))
        yield item


def units(run: Run) -> list[Unit]:
    rows = run.size(run.chain_of(POOL)) if run.prepared else None
    return [Unit("prepare", 0, "", run.prepared, rows or 0, rows)]


def cost(run: Run, sizes: Sizes) -> Cost:
    indexes = {run.chain_of(POOL): sizes.pool} | {
        layout.prepared(key): rows for key, rows in sizes.sets.items()
    }
    return Cost(sum(len(index.ids) for chain, index in indexes.items() if not run.finished(chain)))


STAGE = Stage(
    name="prepare",
    summary="Pins the model, and turns every row into tokens and a mask.",
    image="text",
    needs=lambda _: (),
    units=units,
    counts="rows",
    work=work,
    conclude=require_apart,
    check=require_apart,
    asks=True,
    cost=cost,
)
