"""The commit protocol.

Each unit of work has a chain of commits, numbered from 0. A commit's files go to keys that no other
attempt writes. Its manifest is then created under the next number, only if that is absent. So a kill
leaves either a whole commit or none, and of two workers with the same number exactly one succeeds.

    commits/<chain>/<number>.json
    objects/<chain>/<number>-<attempt>-<file>
"""

import re
import secrets
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from lessjob.errors import ChangedError, CorruptError
from lessjob.log import log
from lessjob.store import layout
from lessjob.store.base import Sink, Store, streamed_sha256
from lessjob.store.manifest import File, Manifest, differences, lineage, sha256

ROLLING_KEPT = 2
REPLACES = "replaces"  # in a commit's `meta`: the number of an earlier one, whose place it takes
_READERS = 16
_MANIFEST_KEY = re.compile(r"commits/(.+)/(\d{6,})\.json")
_OBJECT_NAME = re.compile(r"(\d{6,})-[0-9a-f]{12}-[^/]+")

Item = TypeVar("Item")
Result = TypeVar("Result")


class SupersededError(Exception):
    """Another worker made this commit first. Continue from its state."""


def retrying(work: Callable[[], Result]) -> Result:
    """Call `work`, which starts from what is committed, again whenever another worker overtakes it.

    The loser must not just exit: Kubernetes would count its index as done, and the winner may yet die.
    """
    while True:
        try:
            return work()
        except SupersededError as error:
            log.info("another worker committed first; continuing from there", chain=str(error))


def side_by_side(ask: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """For requests to a store, which mostly wait."""
    if len(items) < 2:
        return list(map(ask, items))
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(ask, items))


def manifest_key(chain: str, number: int) -> str:
    return f"commits/{chain}/{number:06d}.json"


def folder_url(store: Store, chain: str) -> str:
    """Where a chain's manifests are, for messages."""
    return store.url(f"commits/{chain}") + "/"


def chain_lengths(store: Store, under: str = "") -> dict[str, int]:
    """The number of commits in each chain at or below `under`, from one listing."""
    lengths: dict[str, int] = {}
    for key in store.keys(f"commits/{under}"):
        if match := _MANIFEST_KEY.fullmatch(key):
            lengths[match[1]] = max(lengths.get(match[1], 0), int(match[2]) + 1)
    return lengths


def read_manifest(store: Store, chain: str, number: int) -> Manifest:
    key = manifest_key(chain, number)
    try:
        manifest = store.get_sound(key, partial(Manifest.decode, url=store.url(key)))
    except FileNotFoundError as error:
        raise CorruptError(f"{store.url(key)} is missing. Restore it from a backup.") from error
    if (manifest.chain, manifest.number) != (chain, number):
        raise CorruptError(f"{store.url(key)} is a copy of commit {manifest.ref}, and doesn't belong here.")
    return manifest


def read_chain(store: Store, chain: str) -> list[Manifest]:
    """Every commit of a chain, each checked against the one before."""
    length = chain_lengths(store, chain).get(chain, 0)
    commits = side_by_side(partial(read_manifest, store, chain), range(length))
    for commit, previous in zip(commits, [None, *(commit.digest for commit in commits)], strict=False):
        if commit.previous != previous:
            raise CorruptError(
                f"{store.url(manifest_key(chain, commit.number))} does not follow the commit before it. "
                "It comes from another run."
            )
    return commits


class Heads(Mapping[str, Manifest]):
    """The newest commit of each chain. One that can't be read is set aside, to stop only what needs it.

    A pass may have thousands of shards, and a pod needs only its own, so theirs are read when asked for.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.damaged: dict[str, CorruptError] = {}
        self.lengths: dict[str, int] = {}
        self._read: dict[str, Manifest] = {}
        self._samples: dict[str, str] = {}
        self._read_singly = 0
        self.refresh()

    def refresh(self, *chains: str) -> None:
        """Look at the store again: at these chains, or else at all."""
        if chains:
            self.lengths |= {c: n for chain in chains for c, n in chain_lengths(self.store, chain).items()}
        else:
            self.lengths, self._samples = chain_lengths(self.store), {}
        for chain in chains or [*self._read]:
            if chain in self._read and self._read[chain].number + 1 != self.lengths.get(chain):
                del self._read[chain]
        known, self.damaged = self.damaged, {}
        for chain in self.lengths.keys() & chains if chains else sorted(self.lengths):
            self._samples.setdefault(layout.family(chain), chain)
        self._load([*self._samples.values(), *known, *chains], quiet=known)

    def samples(self) -> list[Manifest]:
        """All of them, but with one shard standing for the others of its pass, whose settings it shares."""
        return [self._read[chain] for chain in self._samples.values() if chain in self._read]

    def under(self, prefix: str) -> list[Manifest]:
        self._load(chains := [chain for chain in self.lengths if chain.startswith(prefix)])
        return [self._read[chain] for chain in chains if chain in self._read]

    def require_intact(self, *prefixes: str) -> None:
        self._load(chain for chain in self.lengths if chain.startswith(prefixes))
        for chain, error in self.damaged.items():
            if chain.startswith(prefixes):
                raise error

    def __getitem__(self, chain: str) -> Manifest:
        if self._is_unread(chain):
            self._read_singly += 1  # who asks for many will ask for all, and is served faster at once
            self._load([chain] if self._read_singly <= _READERS else self.lengths)
        return self._read[chain]

    def __setitem__(self, chain: str, head: Manifest) -> None:
        self._read[chain], self.lengths[chain] = head, head.number + 1
        self._samples.setdefault(layout.family(chain), chain)

    def __iter__(self) -> Iterator[str]:
        return (head.chain for head in self.under(""))

    def __len__(self) -> int:
        return len(self.under(""))

    def _is_unread(self, chain: str) -> bool:
        return chain in self.lengths and chain not in self._read and chain not in self.damaged

    def _load(self, chains: Iterable[str], quiet: Container[str] = ()) -> None:
        def read(chain: str) -> None:
            try:
                self._read[chain] = read_manifest(self.store, chain, self.lengths[chain] - 1)
            except CorruptError as error:
                self.damaged[chain] = error
                if chain not in quiet and chain != layout.POOL:  # without that, nothing can be opened
                    log.warning("part of the store is damaged; see `lessjob verify`", because=str(error))

        side_by_side(read, list(dict.fromkeys(filter(self._is_unread, chains))))


def read_file(store: Store, manifest: Manifest, name: str) -> bytes:
    """A committed file, checked against its manifest."""

    def checked(data: bytes) -> bytes:
        if sha256(data) != manifest.files[name].sha256:
            raise _damaged(store, manifest, name)
        return data

    try:
        return store.get_sound(manifest.files[name].key, checked)
    except FileNotFoundError as error:
        raise _damaged(store, manifest, name, "is missing") from error


def copy_file(store: Store, manifest: Manifest, name: str, sink: Sink | None) -> None:
    """The same for a file of any size. What `sink` was given is good only if this returns."""
    file = manifest.files[name]
    download = partial(store.download, file.key)
    try:
        if (digest := streamed_sha256(download, sink)) != file.sha256:
            raise (
                _damaged(store, manifest, name)
                if streamed_sha256(download) == digest
                else store.garbled(file.key)
            )
    except FileNotFoundError as error:
        raise _damaged(store, manifest, name, "is missing") from error


def _damaged(store: Store, manifest: Manifest, name: str, how: str = "fails its checksum") -> CorruptError:
    remedy = f"Restore it, or delete {_to_redo(store, manifest)}."
    if manifest.chain == layout.POOL or layout.is_warmup(manifest.chain):
        remedy = "Restore it from a backup or an earlier version, as later work is made from it."
    return CorruptError(f"{store.url(manifest.files[name].key)} {how}. {remedy}")


def _to_redo(store: Store, manifest: Manifest) -> str:
    """What to delete in order to have a commit made again."""
    folder = folder_url(store, manifest.chain)
    return f"{folder} and whatever `lessjob verify` then names, to have that work done again"


def live(commits: list[Manifest]) -> list[Manifest]:
    """The commits whose files are kept: not the replaced, nor rolling saves that nobody will resume from."""
    rolling = (
        [] if commits and commits[-1].final else [c.number for c in commits if c.rolling][-ROLLING_KEPT:]
    )
    by_place = {commit.meta.get(REPLACES, commit.number): commit for commit in commits}
    return [commit for commit in by_place.values() if not commit.rolling or commit.number in rolling]


def sweep(store: Store, commits: list[Manifest]) -> None:
    """Delete a chain's old rolling saves, and the files of attempts that lost or were killed.

    A file numbered past the head may belong to a commit in the making, so it stays.
    """
    if not commits:
        return
    head = commits[-1]
    folder = f"objects/{head.chain}/"
    kept = {file.key for commit in live(commits) for file in commit.files.values()}
    for key in sorted(store.keys(folder)):
        name = _OBJECT_NAME.fullmatch(key.removeprefix(folder))
        if name and key not in kept and int(name[1]) <= head.number:
            store.delete(key)


class Chain:
    """One worker's hold on a chain: what was committed when it looked, and its next commit.

    `witness` is called just before each commit. It raises to stop it, or returns more of its `meta`.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        *,
        inputs: Iterable[Manifest] | dict[str, str] = (),
        settings: Mapping[str, Any] | None = None,
        witness: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        self.store, self.name, self._witness = store, name, witness
        self.inputs = inputs if isinstance(inputs, dict) else lineage(*inputs)
        self.settings = dict(settings or {})
        self.commits = read_chain(store, name)
        if self.commits:
            require_same(store, self.commits[-1], inputs=self.inputs, settings=self.settings)
        self._attempt = secrets.token_hex(6)
        self._files: dict[str, File] = {}
        self._since = time.monotonic()

    @classmethod
    def continuing(cls, store: Store, head: Manifest) -> Self:
        """For more commits of the same inputs and settings."""
        return cls(store, head.chain, inputs=head.inputs, settings=head.settings)

    @property
    def done(self) -> int:
        return self.commits[-1].done if self.commits else 0

    @property
    def finished(self) -> bool:
        return bool(self.commits) and self.commits[-1].final

    def add(self, name: str, data: bytes) -> None:
        """Upload a file of the next commit. Nobody sees it until `commit`."""
        key = f"objects/{self.name}/{len(self.commits):06d}-{self._attempt}-{name.replace('/', '.')}"
        try:
            self.store.put(key, data)
        except FileNotFoundError as error:  # the winner of this number swept our upload
            if chain_lengths(self.store, self.name).get(self.name, 0) > len(self.commits):
                raise SupersededError(self.name) from error
            raise
        self._files[name] = File(key=key, size=len(data), sha256=sha256(data))

    def commit(
        self, *, meta: Mapping[str, Any] | None = None, done: int = 1, total: int = 1, rolling: bool = False
    ) -> Manifest:
        """Make the added files the next commit, or raise SupersededError."""
        now = time.monotonic()
        data = Manifest(
            chain=self.name,
            number=len(self.commits),
            previous=self.commits[-1].digest if self.commits else None,
            inputs=self.inputs,
            settings=self.settings,
            files=self._files,
            meta={**(meta or {}), **self._witness()},
            done=done,
            total=total,
            rolling=rolling,
            time=time.time(),
            seconds=now - self._since,
        ).encode()
        key = manifest_key(self.name, len(self.commits))
        if not self.store.create(key, data):
            self.discard()
            raise SupersededError(self.name)
        self.commits.append(Manifest.decode(data, self.store.url(key)))
        self._files, self._since = {}, now
        if rolling or self.finished:
            sweep(self.store, self.commits)
        return self.commits[-1]

    def discard(self) -> None:
        """Delete the files added since the last commit."""
        for file in self._files.values():
            self.store.delete(file.key)
        self._files = {}


def require_same(
    store: Store, manifest: Manifest, *, inputs: Mapping[str, str], settings: Mapping[str, Any]
) -> None:
    """Refuse to build on a commit that was made from other inputs or settings."""
    url = store.url(manifest_key(manifest.chain, manifest.number))
    if changed := differences(manifest.settings, dict.fromkeys(manifest.settings) | dict(settings)):
        raise ChangedError(
            f"{url} was made with another {', '.join(changed)}. It can't be mixed with this job."
        )
    if manifest.inputs != inputs:
        raise ChangedError(
            f"{url} was not made from this store's {', '.join(inputs)}. Delete {_to_redo(store, manifest)}."
        )
