"""Input files, wherever they are: local paths, s3:// and hf://. They are known by content, never by path."""

import glob
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Protocol, TypeVar
from urllib.parse import unquote

from lessjob.errors import DataError, OutageError, one_line
from lessjob.store import Entry, hub, open_store
from lessjob.store.base import Sink, filling, scratch, streamed_sha256

_WILDCARD = re.compile(r"[*?\[]")
_HUB_LOCATION = re.compile(
    r"hf://datasets/(?P<name>[\w.-]+/[\w.-]+)(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?/(?P<path>.+)"
)

T = TypeVar("T")


class MissingInputError(DataError):
    """Nothing is at an input's location."""


class HubAwayError(MissingInputError):
    """The hub wasn't waited for, or wasn't asked, as stored rows may stand in for its files."""


class Source(Protocol):
    """As much of a store as it takes to read an input."""

    def url(self, key: str) -> str: ...

    def download(self, key: str, sink: Sink) -> None: ...


@dataclass(frozen=True)
class InputFile:
    store: Source
    entry: Entry

    @property
    def location(self) -> str:
        return self.store.url(self.entry.key)

    @property
    def name(self) -> str:
        return PurePosixPath(self.entry.key).name

    @property
    def version(self) -> str:
        """Equal for as long as the file is untouched."""
        return f"{self.location} {self.entry.size} {self.entry.stamp}"

    def sha256(self, known: Mapping[str, str] | None = None) -> str:
        """The content's digest. `known`, from `version` to digest, spares reading an untouched file."""
        if known and self.version in known:
            return known[self.version]
        return self.copy(None)

    def copy(self, sink: Sink | None) -> str:
        """Stream the content to `sink`, and return its digest."""
        return streamed_sha256(partial(self.store.download, self.entry.key), sink)

    @contextmanager
    def local(self, sha256: str) -> Iterator[Path]:
        """A private copy under the file's own name, sure to have this digest however long it is read."""
        with scratch() as folder:
            path = folder / self.name
            with path.open("wb") as file:
                if self.copy(file) != sha256:
                    raise DataError(f"{self.location} changed while it was being read. Run again.")
            yield path


def find(location: str) -> list[InputFile]:
    """The file at a location, or the files that match it as a glob, in name order."""
    if location.startswith("hf://"):
        files = _on_hub(location)
    else:
        try:
            files = [_file(location)]
        except FileNotFoundError:
            files = _in_bucket(location) if location.startswith("s3://") else _on_disk(location)
    if not files:
        if Path(location).is_dir():
            raise MissingInputError(f"{location} is a folder. Name its files, as in {location}/*.jsonl.")
        raise MissingInputError(f"{location}: no such file.")
    return files


def _file(location: str) -> InputFile:
    folder, _, name = location.rpartition("/")
    if not name or folder == "s3:/":
        raise FileNotFoundError(location)
    store = open_store(folder or ("/" if location.startswith("/") else "."))
    return InputFile(store, store.stat(name))


def split_pattern(location: str) -> tuple[Path, str]:
    """Split a local glob into its deepest existing directory and the pattern below that."""
    # A folder that exists is no pattern, whatever its name: the job file may be in one with brackets.
    root = next((parent for parent in Path(location).parents if parent.is_dir()), Path())
    return root, str(Path(location).relative_to(root))


def _on_disk(location: str) -> list[InputFile]:
    root, pattern = split_pattern(location)
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    return [_file(str(root / name)) for name in sorted(set(names)) if (root / name).is_file()]


def _in_bucket(location: str) -> list[InputFile]:
    wildcard = _WILDCARD.search(location)
    folder = location[: wildcard.start()].rpartition("/")[0] if wildcard else ""
    if folder in ("", "s3:/"):
        return []
    store, pattern = open_store(folder), location[len(folder) + 1 :].split("/")
    return [
        InputFile(store, entry) for entry in store.list() if matches_pattern(entry.key.split("/"), pattern)
    ]


def matches_pattern(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """As on disk: only `**` crosses folders, and no wildcard stands for a leading dot."""
    if not names or not pattern:
        return not names and not pattern
    hidden = names[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        deeper = not hidden and (matches_pattern(names[1:], pattern) or len(names) == len(pattern) == 1)
        return deeper or matches_pattern(names, pattern[1:])
    return not hidden and fnmatchcase(names[0], pattern[0]) and matches_pattern(names[1:], pattern[1:])


@dataclass(frozen=True)
class _HubDataset:
    """A data set at one commit, so that a branch that moves can't change a file between two reads."""

    name: str
    commit: str

    def url(self, key: str) -> str:
        return f"hf://datasets/{self.name}@{self.commit}/{key}"

    def download(self, key: str, sink: Sink) -> None:
        from huggingface_hub import constants, hf_hub_download

        get = partial(hf_hub_download, self.name, key, repo_type="dataset", revision=self.commit)
        # The hub has just listed this file, and no stored rows are known to stand in for it.
        with hub.sparingly(False), filling(constants.HF_HUB_CACHE, "HF_HOME"):
            cached = _ask_hub(get, self.url(key))
        with Path(cached).open("rb") as file:
            shutil.copyfileobj(file, sink)


def _on_hub(location: str) -> list[InputFile]:
    from huggingface_hub import HfApi, errors  # slow to import
    from huggingface_hub.hf_api import RepoFile

    if not (parts := _HUB_LOCATION.fullmatch(location)):
        raise DataError(f"{location}: write it as hf://datasets/owner/name[@revision]/path/of/file.")
    name, revision, path = parts["name"], unquote(parts["revision"] or "main"), parts["path"]
    folder = _WILDCARD.split(path)[0].rpartition("/")[0]
    api, is_deep = HfApi(), "/" in (rest := path[len(folder) :].lstrip("/")) or "**" in rest

    def listed() -> tuple[str, list[Entry]]:
        commit = api.dataset_info(name, revision=revision).sha or revision
        # That reply's own list of files leaves some out of a large data set.
        tree = api.list_repo_tree(
            name, folder or None, recursive=is_deep, revision=commit, repo_type="dataset"
        )
        try:
            return commit, sorted(Entry(f.path, f.size, f.blob_id) for f in tree if isinstance(f, RepoFile))
        except errors.RemoteEntryNotFoundError:
            return commit, []

    commit, entries = _ask_hub(listed, location)
    chosen = [entry for entry in entries if entry.key == path]
    chosen = chosen or [entry for entry in entries if matches_pattern(entry.key.split("/"), path.split("/"))]
    return [InputFile(_HubDataset(name, commit), entry) for entry in chosen]


def _ask_hub(request: Callable[[], T], location: str) -> T:
    from huggingface_hub import errors

    try:
        return hub.ask(request, location)
    except errors.GatedRepoError as error:
        raise DataError(f"{location}: the data set is gated. Accept its terms, and set HF_TOKEN.") from error
    except errors.RepositoryNotFoundError as error:
        raise MissingInputError(f"{location}: no such data set. If it is private, set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise MissingInputError(f"{location}: the data set has no such revision.") from error
    except (errors.RemoteEntryNotFoundError, errors.HFValidationError) as error:
        raise DataError(f"{location}: {one_line(error)}") from error
    except (OutageError, hub.OfflineError) as error:
        if not hub.is_optional.get():
            raise
        raise HubAwayError(str(error).removesuffix(" Run again.")) from error
