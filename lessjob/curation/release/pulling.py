"""Copy a release, or what an unfinished curation has so far, to a directory."""

from lessjob.curation.pairs.filling import Filling
from lessjob.curation.records import read, write
from lessjob.curation.release import unfinished
from lessjob.curation.release.assembly import TOKENS
from lessjob.curation.release.reading import (
    MANIFEST,
    PREFERENCES,
    UNFINISHED,
    Release,
    find_release,
    is_curation,
    is_marked,
)
from lessjob.curation.workspace import Workspace
from lessjob.errors import NotReadyError, StoreError
from lessjob.job.curation import Curation
from lessjob.store import Store
from lessjob.store.outputs import OutputDirectory


def pull_curation(curation: Curation, out: OutputDirectory) -> None:
    """The file's own release. Short of that, its accepted pairs, from the cache."""
    space = Workspace(curation)
    space.check()
    if release := space.release():
        return _copy(release, out)
    raise _unfinished(space.store, unfinished.files_of(Filling.so_far(space)) if space.plans() else {}, out)


def pull_store(store: Store, out: OutputDirectory) -> None:
    """The store's last release. Short of that, the pairs that it had when it last stopped."""
    if release := find_release(store):
        return _copy(release, out)
    raise _unfinished(store, {key: store.get(key) for key in sorted(store.keys(UNFINISHED))}, out)


def _copy(release: Release, out: OutputDirectory) -> None:
    output_directory = _destination(out)
    files = {name: release.read(name) for name in release.manifest["files"]}
    files[MANIFEST] = release.store.get(MANIFEST)
    output_directory.check_keys(files)
    pulled_before = is_curation(output_directory)
    for name, data in () if pulled_before else files.items():
        if read(output_directory, name) not in (None, data):
            raise StoreError(f"{out.url(name)} exists, and is no part of a release. Give another --out.")
    write(output_directory, files, optional=[TOKENS, PREFERENCES] if pulled_before else [])
    if read(output_directory, f"{UNFINISHED}/{unfinished.NOTICE}"):
        unfinished.remove(output_directory)


def _unfinished(store: Store, files: dict[str, bytes], out: OutputDirectory) -> NotReadyError:
    output_directory = _destination(out)
    output_directory.check_keys(files)
    for key, data in files.items():
        output_directory.put(key, data)
    copied = f" Its pairs so far are now in {out.url(UNFINISHED)}." if files else ""
    return NotReadyError(
        f"{store.location} has no finished release yet.{copied} Finish it with `lessjob curate`."
    )


def _destination(out: OutputDirectory) -> OutputDirectory:
    if is_marked(out):
        raise StoreError(f"{out.location} is a curation's own store. Give another --out.")
    return out
