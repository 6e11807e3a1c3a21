"""Copy a job's local inputs into the store, where pods can read them.

    inputs/<digest of the content>/<the file's own name>

Inputs count by content, so a job whose inputs were moved there is the same work.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from lessjob.curation.release import MANIFEST, open_release
from lessjob.errors import DataError
from lessjob.job.base import is_remote
from lessjob.log import log
from lessjob.run.inputs import CONTROL, HELDOUT, POOL, find_rows, target_label
from lessjob.run.run import Run
from lessjob.run.sizing import pod_needs
from lessjob.store import Store, layout, models, open_store
from lessjob.store.chain import Heads
from lessjob.store.inputs import InputFile, MissingInputError
from lessjob.store.manifest import fingerprint


class Uploads:
    def __init__(self, store: Store, digest: Callable[[InputFile], str] = InputFile.sha256) -> None:
        self._store, self._digest = store, digest

    def file(self, file: InputFile) -> str:
        return self._store.url(self._put(_folder(self._digest(file)), file))

    def matches(self, files: Sequence[InputFile], pattern: str) -> str:
        """A glob that finds these files in this order. Their names match `pattern`, and may repeat."""
        folder = _folder(fingerprint([[file.name, self._digest(file)] for file in files]))
        for number, file in enumerate(files):
            self._put(f"{folder}/{number:06d}", file)
        return self._store.url(f"{folder}/*/{pattern}")

    def folder(self, files: Sequence[InputFile], name: str = "") -> str:
        """Files that belong together, such as a model's."""
        folder = _folder(fingerprint({file.name: self._digest(file) for file in files}))
        folder += f"/{name}" if name else ""
        for file in files:
            self._put(folder, file)
        return self._store.url(folder)

    def warmup_of(self, heads: Heads, warmup_digest: str) -> str:
        """As much of another store as it takes to import its checkpoints."""
        folder, store = _folder(warmup_digest), heads.store
        for kind, chain in product(("objects", "commits"), ("prepare", layout.WARMUP)):
            for entry in store.list(f"{kind}/{chain}"):
                self._put(f"{folder}/{entry.key.rpartition('/')[0]}", InputFile(store, entry))
        return self._store.url(folder)

    def earlier_folder(self, digest: str) -> str:
        """Where `folder` put the files with this fingerprint, if it ever had them."""
        return self._store.url(_folder(digest))

    def _put(self, folder: str, file: InputFile) -> str:
        key, path = f"{folder}/{file.name}", Path(file.location)
        with suppress(FileNotFoundError):
            if self._store.stat(key).size == file.entry.size:
                return key
        log.info("uploading", file=file.location, bytes=file.entry.size)
        with path.open("rb") as source:
            self._store.upload(key, source)
        if open_store(str(path.parent)).stat(path.name).stamp != file.entry.stamp:
            self._store.delete(key)
            raise DataError(f"{file.location} changed while it was being uploaded. Run again.")
        return key


def _folder(digest: str) -> str:
    return f"inputs/{digest[:32]}"


def pushed(run: Run) -> dict[str, Any]:
    """Upload the job's local inputs, and return its values with their new locations."""
    uploads, values = Uploads(run.store, run.inputs.digest), run.job.to_values()
    has_pool = run.finished(layout.POOL)

    def moved(spec: Any, key: str | None) -> Any:
        """`key` is that of what the store holds in place of files that are gone."""
        try:
            return _each(spec, lambda location: _upload(uploads, location))
        except MissingInputError:
            if not key:
                raise
            return _each(spec, lambda location: run.store.url(f"inputs/absent/{key}/{Path(location).name}"))

    # Opening the run has refused any rows that are neither there nor stored.
    values[POOL] = moved(values[POOL], run.keys[POOL])
    values["targets"] = {
        name: moved(spec, run.keys[target_label(name)]) for name, spec in values["targets"].items()
    }
    values |= {
        label: moved(values[label], run.keys[label]) for label in (CONTROL, HELDOUT) if label in values
    }

    model = run.job.model
    if model.template_file:
        values["model"]["chatTemplate"] = moved([model.template_file], "template" if has_pool else None)[0]
    if not model.on_hub and not is_remote(model.name):
        try:
            values["model"]["name"] = uploads.folder(models.model_files(model))
        except models.MissingModelError:
            if not has_pool:
                raise
            values["model"]["name"] = uploads.earlier_folder(run.pin.name.removeprefix("sha256:"))
    if (source := run.job.warmup.source) and not all(map(is_remote, source)):
        values["warmup"]["from"] = _checkpoints(run, uploads)
    for arm in values["evaluate"]["arms"] if run.job.evaluate else ():
        if "file" in arm:
            arm["file"] = moved([arm["file"]], "arm")[0]
    if other := run.job.trained_model:
        if other.template_file:
            values["evaluate"]["model"]["chatTemplate"] = _upload(uploads, other.template_file)
        if not other.on_hub and not is_remote(other.name):
            values["evaluate"]["model"]["name"] = uploads.folder(
                models.model_files(other), Path(other.name).name
            )
    return values


def needs_of(run: Run) -> dict[str, Any]:
    """The chart values that size a pod which loads the model. There are none before `prepare`."""
    return {"requests": needs.requests} if (needs := pod_needs(run)) else {}


def _checkpoints(run: Run, uploads: Uploads) -> list[str]:
    """The new `warmup.from`."""
    try:
        origin = run.origin
    except MissingInputError:  # opening the run has made sure that the store holds them
        return [run.store.url("inputs/absent/checkpoints")]
    if origin.heads:
        return [uploads.warmup_of(origin.heads, origin.warmup.digest)]
    return [
        at if is_remote(at) else uploads.folder([*files.values()]) for at, files in origin.folders.items()
    ]


def _each(spec: Any, move: Callable[[str], str]) -> Any:
    """`spec` is a list of locations, or a mapping from subtasks to such lists."""
    if isinstance(spec, dict):
        return {subtask: _each(locations, move) for subtask, locations in spec.items()}
    return [move(location) for location in spec]


def _upload(uploads: Uploads, location: str) -> str:
    """Returns the new location. It ends as the old one does, so that messages and formats stay the same."""
    if is_remote(location):
        return location
    path = Path(location)
    if release := open_release(location):  # its manifest is what keeps training and evaluation rows apart
        files = [
            InputFile(release.store, release.store.stat(name)) for name in (*release.ranked_files, MANIFEST)
        ]
        return uploads.folder(files, path.name) if path.is_dir() else f"{uploads.folder(files)}/{path.name}"
    files = find_rows(location)
    pattern = "*.arrow" if path.is_dir() else path.name  # a folder that `datasets` saved
    return uploads.file(files[0]) if path.is_file() else uploads.matches(files, pattern)
