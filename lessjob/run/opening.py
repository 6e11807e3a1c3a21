"""From a job, or from a store's location, to a run. This is where a job is told which stored work is its own.

Nothing here writes.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lessjob.curation.release.reading import is_curation
from lessjob.data import READER
from lessjob.errors import ChangedError, CorruptError, JobError, StoreError
from lessjob.job.curation import Curation
from lessjob.job.file import overridden, parse, read
from lessjob.job.ranking import Job, TargetSet
from lessjob.log import log
from lessjob.run import format1, settings
from lessjob.run.drift import has_stale_statistics
from lessjob.run.inputs import (
    IMPORTED,
    MODEL,
    POOL,
    TEMPLATE,
    find_rows,
    inputs_of,
    locations,
    set_key,
    sets_of,
    template_digest,
)
from lessjob.run.outputs import check_store_location
from lessjob.run.pool import pool_settings, stored_pools
from lessjob.run.requests import Request, history, read_request
from lessjob.run.rows import StoredRows
from lessjob.run.run import Run
from lessjob.scoring import METHODS, NEEDS_MOMENTS
from lessjob.store import hub, layout, models, open_store
from lessjob.store.chain import Heads, folder_url
from lessjob.store.inputs import HubAwayError, MissingInputError


def is_store(argument: str) -> bool:
    """Whether a command's JOB argument is a store's location, and not a file."""
    return argument.startswith("s3://") or Path(argument).is_dir()


def load_either(path: Path, overrides: Sequence[str]) -> Job | Curation:
    """A ranking job, or a curation file, which alone has `rows`."""
    values = read(path)  # once only, as it may be a pipe
    keys = {*values, *(override.partition("=")[0] for override in overrides)}
    model: type[Job | Curation] = Curation if "rows" in keys and "pool" not in keys else Job
    return parse(model, values, overrides, source=str(path), folder=path.absolute().parent)


def load_job(path: Path, overrides: Sequence[str]) -> Job:
    if isinstance(job := load_either(path, overrides), Curation):
        raise JobError(
            f"{path} is a curation file, and this command is for a ranking job. Use `lessjob curate`."
        )
    return job


def store_and_namespace(job_or_store: str, overrides: Sequence[str]) -> tuple[str, str | None]:
    """For the commands that need nothing else of a job. None of its inputs is read."""
    if not is_store(job_or_store):
        job = load_either(Path(job_or_store), overrides)
        return job.store, job.kubernetes.namespace
    if overrides:
        raise JobError("This command has no use for --set when it is given a store. Leave it out.")
    return job_or_store, None


def open_run(job_or_store: str, overrides: Sequence[str], target: str | None = None) -> Run:
    """The run whose results a JOB argument means. For a store, the last that finished with `target`."""
    if not is_store(job_or_store):
        path = Path(job_or_store)
        return open_job(load_job(path, overrides), path, read_only=True)
    heads = _open_heads(job_or_store)
    newest = _newest(heads)
    finished = list(_finished(heads))
    chosen = next((r for r in finished if target in r.job["targets"]), finished[0] if finished else newest)
    if newest.number > (finished or [newest])[0].number:
        log.warning("a later job is under way, or was left unfinished; this is the last one that finished")
    return _reopen(chosen, heads, overrides)


def open_newest(location: str, overrides: Sequence[str]) -> Run:
    """The run of the last job that asked a store for anything, whether or not it has finished."""
    heads = _open_heads(location)
    return _reopen(_newest(heads), heads, overrides)


def earlier_runs(heads: Heads) -> Iterator[Run]:
    """Those of every job that finished, newest first."""
    return (request.to_run(heads) for request in _finished(heads))


def open_file(path: Path, overrides: Sequence[str], request: int | None = None) -> Run:
    return open_job(load_job(path, overrides), path, request)


def open_job(job: Job, path: Path | None, request: int | None = None, *, read_only: bool = False) -> Run:
    """Find a job's work by the content of its inputs, and refuse a job that doesn't fit the store.

    A controller does that once. Its workers give the number of its `request`, and so agree with it on
    what the job is, whatever has happened to the files since.

    A pool that was stored without its rows' tokens beyond `maxSeqLen` is to be prepared again, but its
    results still serve a `read_only` caller until then.
    """
    if request is None:
        check_store_location(job)
    heads = _open_heads(job.store)
    run = Run(job, heads, {})
    run.job = settings.adopted(job, run.stored_settings, job.model_dump(exclude_unset=True))
    if path:
        run.folder = os.path.normpath(path.absolute().parent)
    if request is None:
        run.is_read_only = read_only
        return _identified(run)
    run.keys, run.request = read_request(heads, request).keys, request
    _require_fit(run, {})
    return run


def reopened(run: Run, changes: Mapping[str, Any]) -> Run:
    """The run with other values for some top-level keys. The inputs that those leave alone are not read."""
    run.refresh()
    job = Job.from_values(run.job.to_values() | dict(changes))
    changed = Run(job, run.heads, _unchanged(run.keys, run.job, job))
    return _identified(changed, model_too=False, imports_too=False)


def _unchanged(keys: Mapping[str, str], before: Job, after: Job) -> dict[str, str]:
    """Those of the first job's `keys` whose inputs the second gives, and reads, in the same way."""
    ours, theirs = inputs_of(after), inputs_of(before) if after.data == before.data else {}
    return {label: key for label, key in keys.items() if ours.get(label) == theirs.get(label, [])}


def _open_heads(location: str) -> Heads:
    """Another pool or warmup mustn't slip in under work that was made from a deleted one."""
    heads = Heads(open_store(location))
    if layout.POOL in heads.damaged:
        raise heads.damaged[layout.POOL]
    sources = {ref.rpartition("/")[0] for head in heads.samples() for ref in head.inputs}
    required = {chain for chain in sources if chain == layout.POOL or layout.is_warmup(chain)}
    if missing := sorted(required - heads.lengths.keys()):
        raise CorruptError(
            f"{folder_url(heads.store, missing[0])} is gone, and other work was made from it. "
            "Restore it, or give this job a new store."
        )
    return heads


def _newest(heads: Heads) -> Request:
    if request := next(history(heads), None):
        return request
    if is_curation(heads.store):
        raise StoreError(
            f"{heads.store.location} is a curation's store, and holds no ranking. For its progress, give "
            "`lessjob status` its curation file. To rank its rows, make it a job's pool."
        )
    raise StoreError(f"{heads.store.location} holds no run yet. Start one with `lessjob run`.")


def _finished(heads: Heads) -> Iterator[Request]:
    """The requests, newest first, all of whose scores are there."""
    heads.require_intact("prepare/", "scores/", format1.SCORES)  # or an older job would pass for the last
    for request in history(heads):
        if (run := request.to_run(heads)).prepared and run.is_ranked:
            yield request


def _reopen(request: Request, heads: Heads, overrides: Sequence[str]) -> Run:
    """A stored job needs none of its inputs, apart from those that `overrides` change."""
    run = request.to_run(heads)
    before, given = run.job, overridden({}, overrides)
    if "store" in given:
        raise JobError(f"--set store: the store is named already, as {heads.store.location}.")
    job = parse(Job, before.to_values(), overrides, source="the stored job", folder=Path.cwd())
    if "model" not in given:  # a folder here mustn't be mistaken for its hub id
        job = job.model_copy(update={"model": before.model})
    run.job = settings.adopted(job, run.stored_settings, given)  # a later job may have fixed a free key
    run.keys = _unchanged(run.keys, before, job)
    return _identified(run, model_too="model" in given, imports_too=job.warmup.source != before.warmup.source)


def _identified(run: Run, *, model_too: bool = True, imports_too: bool = True) -> Run:
    """Fill in the keys that `run` lacks."""
    _require_fit(run, _model_contents(run) if model_too and layout.POOL in run.heads else {})
    if run.job.warmup.source:
        _fit_to_checkpoints(run, given=imports_too)
    for label, spec in {POOL: run.job.pool, **sets_of(run.job)}.items():
        if label not in run.keys:
            _identify(run, label, spec)
        rows = run.heads.get(run.chain_of(label))
        if rows and StoredRows(run.store, rows).needs_rereading(run.job.data, run.inputs):
            log.warning(
                f"{label} was read by an earlier reader, since mended. To read it again, run with its files"
            )
    if run.finished(run.chain_of(POOL)) and has_stale_statistics(run.pool, run.heads, run.inputs):
        log.warning("pool has drifted from its fitted statistics. To refit them, run with its files")
    return run


def _identify(run: Run, label: str, spec: TargetSet) -> None:
    """The hub is waited for only if no stored rows can stand in for its files."""
    try:
        with hub.sparingly():
            try:
                run.keys[label] = _key(run, label, run.inputs.content(spec))
            except MissingInputError as error:
                _use_stored(run, label, spec, error)
    except HubAwayError:
        run.keys[label] = _key(run, label, run.inputs.content(spec))


def _require_fit(run: Run, contents: dict[str, Any]) -> None:
    dtype = {} if run.job.model.dtype == "auto" else {"model.dtype": run.job.model.dtype}
    if changed := settings.conflicts(settings.fixed(run.job) | dtype | contents, run.heads.samples()):
        raise ChangedError(
            f"{run.store.location} holds work that was made with a different {', '.join(changed)}. "
            "Undo the change, or give this job a new store."
        )


def _fit_to_checkpoints(run: Run, *, given: bool) -> None:
    """Refuse checkpoints that aren't the store's or the model's, and drop the method that they can't give."""
    job = run.job
    try:
        if given and run.any_warmup:
            _require_fit(run, {IMPORTED: run.origin.content})
        elif given:  # a pushed model has lost its name, and was checked before that
            run.origin.require_base(job.model, by_name=not job.model.name.startswith(f"{job.store}/inputs/"))
        elif not run.any_warmup:
            return
    except MissingInputError:
        if not (run.any_warmup and run.any_warmup.final) or not _last_to_name(run, IMPORTED):
            raise
    if run.scored_epochs[-1] > run.epochs:
        raise JobError(f"features.checkpoints: {IMPORTED} names only {run.epochs} checkpoints.")
    if not run.imported["has_moments"] and NEEDS_MOMENTS in job.methods:
        named = [job.method, *(arm.method for arm in (job.evaluate.arms if job.evaluate else ()))]
        why = f"{NEEDS_MOMENTS} needs Adam's moments, and a checkpoint of {IMPORTED} has no optimizer.pt"
        if NEEDS_MOMENTS in named or job.methods != [*METHODS]:
            raise JobError(f"{why}. Leave that method out, or give a Trainer's checkpoint.")
        log.info(f"{why}, so it is left out")
        run.job = job.model_copy(update={"methods": [name for name in METHODS if name != NEEDS_MOMENTS]})


def _model_contents(run: Run) -> dict[str, Any]:
    """The settings that say what the model and the template are. For one that is gone, the store's hold."""
    model, first, found = run.job.model, run.heads[layout.POOL], dict[str, Any]()
    try:
        # A hub model's pin holds even if the branch that it came from has moved on.
        as_pinned = model.revision in (first.meta["revision_asked"], first.settings["model.revision"])
        if model.on_hub and (as_pinned or model.name != first.settings[MODEL]):
            found[MODEL] = model.name
        else:
            pin = models.pin(model, run.inputs.digest)
            found |= {MODEL: pin.name} | ({"model.revision": pin.revision} if model.on_hub else {})
    except models.MissingModelError:
        if not _last_to_name(run, MODEL):
            raise
        log.warning("the model is not there, so no new work can be done", model=model.name)
    try:
        found[TEMPLATE] = template_digest(run.inputs.template(run.job.model))
    except MissingInputError:  # `prepare` fails without it, and nothing else reads it
        if not first.settings[TEMPLATE] or not _last_to_name(run, TEMPLATE):
            raise
    return found


def _key(run: Run, label: str, content: str) -> str:
    """That of stored rows with this content, unless their reader has since been mended for them."""
    if label != POOL:
        keys = [set_key(run.job, content, reader) for reader in range(READER, 0, -1)]
        stored = (
            key
            for key in keys
            if run.finished(layout.prepared(key))
            and not run.rows(key).needs_rereading(run.job.data, run.inputs)
        )
        return next(stored, keys[0])
    wanted = settings.of_pool(run.job, content)
    pools = (pool for pool in stored_pools(run.heads) if settings.describes(wanted, pool.manifest))
    usable = [
        pool
        for pool in pools
        if not pool.is_pruned
        and not pool.needs_rereading(run.job.data, run.inputs)
        and not has_stale_statistics(pool, run.heads, run.inputs)
    ]
    usable = [pool for pool in usable if not pool.lacks_full_sequences] or (
        usable if run.is_read_only else []
    )
    return usable[0].key if usable else settings.pool_key(pool_settings(run.job, content, run.heads))


def _last_to_name(run: Run, label: str) -> Request | None:
    return next((r for r in history(run.heads, asked=False) if r.names_the_same_files(run, label)), None)


def _use_stored(run: Run, label: str, spec: TargetSet, missing: MissingInputError) -> None:
    """Let stored rows stand in for files that are gone, if they are what the same paths last stood for.

    Inputs may be lost, and a job may move to another machine. But a new path, or an edit to a file that
    is left, asks for something new.
    """
    if not (request := _last_to_name(run, label)):
        raise missing
    run.keys[label], known = request.keys[label], set(run.inputs.known.values())
    if not (rows := run.heads.get(run.chain_of(label))):
        raise missing
    if label == POOL and not settings.describes(settings.of_pool(run.job, rows.settings[POOL]), rows):
        raise missing
    for _, location in locations(spec):
        with suppress(MissingInputError):
            left = [run.inputs.digest(file) for file in find_rows(location)]
            if not known.issuperset(left):
                break
    else:
        log.info(f"using the stored {label}", because=str(missing))
        return
    raise missing
