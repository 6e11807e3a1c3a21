"""A model's files, from the hub, a folder or S3. They are known by commit or by content, never by path."""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from lessjob.errors import ChangedError, LessjobError, ModelError
from lessjob.job.base import is_remote
from lessjob.job.model import Model
from lessjob.store import FolderStore, hub, open_store
from lessjob.store.base import filling
from lessjob.store.inputs import InputFile
from lessjob.store.manifest import differences, fingerprint

TOKENIZER_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken")
_TOKENIZER_AND_CONFIG = [f"*{ending}" for ending in TOKENIZER_FILES]
WEIGHTS = ".safetensors"
_WEIGHTS = [f"*{WEIGHTS}"]
_IGNORED = ["*/*", ".*", "consolidated*"]  # subfolders, and second copies of the weights in other layouts
_UNFINISHED = ".incomplete"  # the ending of a download under way, as the hub's client has it
_ABANDONED_SECONDS = 3600


class MissingModelError(ModelError):
    """Nothing is at a model's folder or prefix."""


@dataclass(frozen=True)
class Pin:
    name: str  # a hub id, or the digest of `files`
    revision: str | None = None  # the hub's commit
    files: dict[str, str] = field(default_factory=dict)  # each file's SHA-256, if it isn't from the hub


def pin(model: Model, digest: Callable[[InputFile], str]) -> Pin:
    """What the model's name stands for now."""
    if model.on_hub:
        from huggingface_hub import hf_hub_download

        get = partial(hf_hub_download, model.name, "config.json", revision=model.revision)
        with _hub_errors(model):
            config = hub.ask(get, f"model.name: {model.name} (which is no folder)")
        return Pin(model.name, revision=Path(config).parent.name)  # the cache keeps it under its commit
    digests = _digests(model_files(model), digest)
    return Pin(f"sha256:{fingerprint(digests)}", files=digests)


def _digests(files: list[InputFile], digest: Callable[[InputFile], str]) -> dict[str, str]:
    with ThreadPoolExecutor(8) as pool:
        return dict(zip((file.name for file in files), pool.map(digest, files), strict=True))


def model_files(model: Model) -> list[InputFile]:
    """The files that make up a model in a folder or on S3."""
    store = open_store(model.name)
    entries = [entry for entry in store.list() if _wanted(entry.key, weights=True)]
    if not any(entry.key == "config.json" for entry in entries):
        raise MissingModelError(
            f"model.name: {model.name} has no config.json. Give a model's folder or hub id."
        )
    return [InputFile(store, entry) for entry in entries]


def fetch(model: Model, pinned: Pin, *, weights: bool) -> Path:
    """A local folder with the pinned model in it. Downloads are kept under HF_HOME, which pods may share."""
    if pinned.revision:
        return _from_hub(model, pinned.name, pinned.revision, weights=weights)
    files = [file for file in model_files(model) if _wanted(file.name, weights=weights)]
    return _from_bucket(files, pinned) if is_remote(model.name) else Path(model.name)


def _from_hub(model: Model, name: str, commit: str, *, weights: bool) -> Path:
    """A cached model takes no request. The client locks each file, and names it only once it is whole."""
    from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, snapshot_download

    patterns = _TOKENIZER_AND_CONFIG + _WEIGHTS * weights
    get = partial(snapshot_download, name, revision=commit, allow_patterns=patterns, ignore_patterns=_IGNORED)

    def attempt() -> str:
        cached = None
        with suppress(errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError):
            cached = str(get(local_files_only=True))
            get_cached_repo_tree(name, revision=commit)  # with this list, the client has checked every file
            return cached
        try:
            HfApi().model_info(name, revision=commit)
        except Exception:
            if cached and _looks_whole(Path(cached), weights=weights):  # another program downloaded it
                return cached
            raise
        _sweep(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs"))
        folder = str(get())
        try:
            get_cached_repo_tree(name, revision=commit)
        except errors.CachedRepoTreeNotFoundError as error:  # the client then gives whatever is cached
            if not _looks_whole(Path(folder), weights=weights):
                raise ConnectionError("it didn't list the model's files") from error
        return folder

    hub.expect()  # the pin came from it
    with _hub_errors(model), filling(constants.HF_HUB_CACHE, "HF_HOME"):
        return Path(hub.ask(attempt, f"model.name: {name}"))


def _looks_whole(folder: Path, *, weights: bool) -> bool:
    index = folder / f"model{WEIGHTS}.index.json"
    shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else [f"model{WEIGHTS}"]
    return all(
        (folder / name).exists()
        for name in ["config.json", "tokenizer_config.json", *(shards if weights else ())]
    )


def _from_bucket(files: list[InputFile], pinned: Pin) -> Path:
    """The lock only spares a second download, so this is safe where locks don't span nodes."""
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    folder = Path(constants.HF_HOME, "lessjob", pinned.name.removeprefix("sha256:"))

    def download(file: InputFile) -> None:
        if (path := folder / file.name).exists():
            return
        with WeakFileLock(folder / f".{file.name}.lock"):
            if path.exists():
                return
            unfinished = folder / f".{file.name}.{secrets.token_hex(4)}{_UNFINISHED}"
            try:
                with unfinished.open("xb") as sink:
                    if file.copy(sink) != pinned.files.get(file.name):
                        raise ModelError(
                            f"{file.location} is not the file that this run began with. Restore it."
                        )
                    sink.flush()
                    os.fsync(sink.fileno())
                if not path.exists():  # another pod may be using its own copy by now
                    unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)

    with filling(folder, "HF_HOME"), ThreadPoolExecutor(4) as pool:
        folder.mkdir(parents=True, exist_ok=True)
        _sweep(folder)
        list(pool.map(download, files))
    return folder


def _sweep(folder: Path) -> None:
    """Delete the downloads of pods that were killed, which would fill a shared cache."""
    for path in folder.glob(f"*{_UNFINISHED}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


class LocalCopy:
    """The folder that a stage reads its model from, checked against the pin and then watched.

    Weights on a CPU are memory-mapped, so a write to their file changes a model that is already loaded.
    Any write or rename moves a file's change time, even one that is later undone.
    """

    def __init__(
        self, model: Model, pinned: Pin, digest: Callable[[InputFile], str], *, weights: bool
    ) -> None:
        self.folder, self._weights = fetch(model, pinned, weights=weights), weights
        self._files = self._look()
        found = _digests(self._files, digest)
        self.require_unchanged()
        wanted = {name: value for name, value in pinned.files.items() if _wanted(name, weights=weights)}
        if wanted and (changed := differences(found, dict.fromkeys(found) | wanted)):
            raise self.not_ours(min(changed))
        self.weights = fingerprint({name: value for name, value in found.items() if name.endswith(WEIGHTS)})

    def not_ours(self, name: str) -> ChangedError:
        return ChangedError(
            f"model.name: {self.folder / name} is not what this store's work was made with. "
            "Restore it or, if it is a downloaded copy, delete it."
        )

    def changed(self) -> list[str]:
        """The names of the files that were touched since they were checked."""
        before, now = ({file.entry for file in files} for files in (self._files, self._look()))
        return sorted(entry.key for entry in before ^ now)

    def require_unchanged(self) -> None:
        if changed := self.changed():
            raise LessjobError(
                f"{self.folder / changed[0]} changed while the model was in use, so nothing computed "
                "since was kept. Restore it, and run again."
            )

    def _look(self) -> list[InputFile]:
        store = FolderStore(self.folder)
        names = sorted(path.name for path in self.folder.glob("*") if path.is_file())
        return [InputFile(store, store.stat(name)) for name in names if _wanted(name, weights=self._weights)]


def _wanted(key: str, *, weights: bool) -> bool:
    """Whether a file is part of the model."""

    def matches(patterns: list[str]) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in patterns)

    return matches(_TOKENIZER_AND_CONFIG + _WEIGHTS * weights) and not matches(_IGNORED)


@contextmanager
def _hub_errors(model: Model) -> Iterator[None]:
    from huggingface_hub import errors

    name = model.name
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"model.name: {name} is gated. Accept its terms on the hub, and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"model.revision: {name} has no revision {model.revision}.") from error
    except (
        errors.RepositoryNotFoundError,
        errors.RemoteEntryNotFoundError,
        errors.HFValidationError,
    ) as error:
        raise ModelError(
            f"model.name: {name} is neither a folder nor a model on the hub. If it is private, set HF_TOKEN."
        ) from error
