"""Local outputs that neither replace an input nor become one."""

import glob
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from lessjob.errors import JobError
from lessjob.job.base import is_remote
from lessjob.store.folder import FolderStore
from lessjob.store.inputs import matches_pattern, split_pattern


class _InputPattern:
    """The paths that one local path or glob names now, and those that it would name if they existed."""

    def __init__(self, location: str) -> None:
        root, pattern = split_pattern(location)
        if Path(location).is_file():  # `find` does not treat the name of an existing file as a glob
            pattern = glob.escape(pattern)
        matches = [Path(location), *_expand_pattern(root, pattern)]
        self._paths = set(map(_resolve_path, matches))  # includes the targets of dangling symlinks
        self._file_ids = set(map(_get_file_id, matches)) - {None}
        # Each directory that a prefix of the pattern reaches, even by symlink, and the rest of the pattern.
        self._remainders: dict[Path, set[tuple[str, ...]]] = {}
        parts = Path(pattern).parts
        for depth in range(len(parts)):
            is_recursive = depth and parts[depth - 1] == "**"
            for directory in _expand_pattern(root, "/".join(parts[:depth]) + "/") if depth else [root]:
                remainder = parts[depth - 1 if is_recursive else depth :]
                self._remainders.setdefault(_resolve_path(directory), set()).add(remainder)

    def matches(self, path: Path) -> bool:
        if _get_file_id(path) in self._file_ids:
            return True
        # A writer may follow a symlink at `path`, or replace it.
        for candidate in {_resolve_path(path), _resolve_path(path.parent) / path.name}:
            if candidate in self._paths:
                return True
            for directory in candidate.parents:
                names = candidate.relative_to(directory).parts
                if any(matches_pattern(names, rest) for rest in self._remainders.get(directory, ())):
                    return True
        return False


class ProtectedInputs:
    """Refuses the output paths that some inputs name.

    Args:
        inputs: Pairs of a description for error messages and a path or glob. Remote locations are ignored.
    """

    def __init__(self, inputs: Iterable[tuple[str, str]]) -> None:
        self._patterns = [
            (description, _InputPattern(location))
            for description, location in dict.fromkeys(inputs)
            if not is_remote(location)
        ]

    def find_conflict(self, path: Path) -> str | None:
        """Return the description of the first input that `path` is, or would become a part of."""
        return next((description for description, pattern in self._patterns if pattern.matches(path)), None)

    def check_output(self, path: Path) -> None:
        """Raise `JobError` if writing `path` would change an input."""
        if description := self.find_conflict(path):
            raise JobError(
                f"{path} {'is' if path.exists() else 'would be'} among {description}. "
                "Write the output somewhere else."
            )


class OutputDirectory(FolderStore):
    """A directory in which no file of `protected` can be written or deleted."""

    def __init__(self, location: Path, protected: ProtectedInputs) -> None:
        super().__init__(location)
        self._protected = protected

    def check_keys(self, keys: Iterable[str]) -> None:
        """Raise `JobError` if any of `keys` is protected. Call it first to refuse before any write."""
        for key in keys:
            self._protected.check_output(self.root / key)

    def upload(self, key: str, source: BinaryIO) -> None:
        self.check_keys([key])
        super().upload(key, source)

    def create(self, key: str, data: bytes) -> bool:
        self.check_keys([key])
        return super().create(key, data)

    def delete(self, key: str) -> None:
        if os.path.lexists(self.root / key):
            self.check_keys([key])
            super().delete(key)

    def upload_with_sidecar(self, key: str, source: BinaryIO, sidecar_key: str, sidecar: BinaryIO) -> None:
        """Replace a file and the sidecar that describes it, so that no sidecar ever describes another file.

        Both are on disk before either is renamed, so a full disk leaves the earlier pair as it was.
        """
        self.check_keys([key, sidecar_key])
        with (
            self._errors(key),
            self._staged(key, source) as staged,
            self._staged(sidecar_key, sidecar) as staged_sidecar,
        ):
            (self.root / sidecar_key).unlink(missing_ok=True)
            staged.replace(self.root / key)
            staged_sidecar.replace(self.root / sidecar_key)


def _expand_pattern(root: Path, pattern: str) -> list[Path]:
    return [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a symlink loop


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which hard links share, or None if `path` cannot be reached."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
