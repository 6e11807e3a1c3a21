"""Put a job's results for a set in results/<set>/, in the store or in a folder of the user's.

A receipt, written last, says what that copy is of, and holds each file's checksum. A copy without one,
or of other commits than the asking job's, is never given out. It is made again.
"""

import hashlib
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any, BinaryIO

from lessjob import __version__
from lessjob.errors import CorruptError, TakenOverError
from lessjob.evaluation.comparisons import comparisons, read_evaluation
from lessjob.explaining.explain import sources_of
from lessjob.results.card import card
from lessjob.run import format1
from lessjob.run.inputs import CONTROL, HELDOUT, target_label
from lessjob.run.requests import read_request, require_in_charge
from lessjob.run.run import Run
from lessjob.store import Store, layout
from lessjob.store.base import scratch, streamed_sha256
from lessjob.store.folder import PARTIAL
from lessjob.store.manifest import Manifest

RECEIPT, REPORT, EVALUATION, CARD = "published.json", "report.html", "evaluation.json", "card.json"
# Raise it when the same commits give other result files or another report. `run` then rewrites older copies.
RESULTS_VERSION = 2
# What an earlier copy may have left.
_LEFT_OVER = re.compile(
    r"[^/]+/((rankings|control)/(by_[^/]*|duplicates)\.txt|scores/(scores\.jsonl|influence\.safetensors|diagnostics\.json))"
    rf"|{re.escape(EVALUATION)}|passages\.jsonl|.*{re.escape(PARTIAL)}"
)

Receipt = dict[str, Any]
Writer = Callable[[BinaryIO], object]  # writes one file's content
Listing = dict[str, dict[str, Any]]  # each file's size and SHA-256, by name


def read_receipt(store: Store, set_name: str) -> Receipt | None:
    try:
        receipt: Receipt = json.loads(store.get(f"{layout.results(set_name)}/{RECEIPT}"))
    except (FileNotFoundError, ValueError):
        return None
    return receipt


class Publication:
    """A job's results for one target set, and the store's copy of them."""

    def __init__(self, run: Run, set_name: str) -> None:
        self._run, self._name, self.folder = run, set_name, layout.results(set_name)
        self._key = run.keys[target_label(set_name)]
        self.evaluations: list[Manifest] = comparisons(run, self._key)
        self.methods = run.scored_methods(set_name)
        commits = [
            run.scores_commit(key, method) for method in self.methods for key in run.scored_keys(set_name)
        ]
        # All that the result files depend on, and what more the report and evaluation.json do.
        self._source: dict[str, Any] = {
            "files": {
                "scores": [commit and commit.digest for commit in commits],
                "sets": [run.keys.get(label) for label in (CONTROL, HELDOUT)],
                "warmup": run.finished(run.warmup_chain) or run.warmup_chain in run.heads.damaged,
                "lessjob": __version__,
            },
            "name": run.job.name,
            "method": run.method,
            "evaluations": [comparison.digest for comparison in self.evaluations],
            "explanations": (commit := run.heads.get(sources_of(run, set_name)[0])) and commit.digest,
            "version": RESULTS_VERSION,
            "store": run.store.location,  # the report's commands name it
        }

    @property
    def exists(self) -> bool:
        """Whether there is anything to publish."""
        return bool(self.methods) and self._run.prepared

    def is_current(self, *additions: str) -> bool:
        """Whether the store's copy is whole and this job's, with any of `evaluations` and `explanations`."""
        return bool(self._copy_of("files", "name", "method", *additions))

    def diagnostics(self, method: str) -> dict[str, Any]:
        """From the store's copy if that is this job's and intact, which spares working them out."""
        from lessjob.results.files import Results, diagnostics_file

        name = diagnostics_file(method)
        with suppress(FileNotFoundError, KeyError):
            self._copy(name, self._copy_of("files", "version")[name]["sha256"], copy := io.BytesIO())
            return dict(json.loads(copy.getvalue()))
        return Results(self._run, self._name).diagnostics[method]

    def refresh(self) -> None:
        """Publish again if the store has moved, or if its copy has an earlier `RESULTS_VERSION`."""
        if self.exists and not self.is_current("version", "store"):
            self.publish()

    def publish(self) -> None:
        """Bring the store's copy up to date. Only the store's newest job may."""
        run = self._run
        kept = {
            name: file
            for name, file in self._copy_of("files", "version").items()
            if name not in (REPORT, EVALUATION, CARD)
        }
        require_in_charge(run)
        try:
            self._write(run.store, self._made(files=not kept), kept, lambda: require_in_charge(run))
        except TakenOverError:  # our last file may have landed on the other job's
            run.store.delete(f"{self.folder}/{RECEIPT}")
            raise

    def pull(self, destination: Store) -> None:
        """Copy the store's files if they are this job's and intact. Otherwise make them from the commits."""
        if listing := self._copy_of("files", "name", "method", "evaluations", "explanations"):
            copies: dict[str, Writer] = {
                n: partial(self._copy, n, file["sha256"]) for n, file in listing.items()
            }
            if CARD not in copies:  # format 1 had none
                copies[CARD] = _json(card(self._run, self._name))
            if not self.is_current("version", "store"):
                with suppress(CorruptError):  # the stored report is then the only one
                    copies[REPORT] = dict(self._made(files=False))[REPORT]
            with suppress(FileNotFoundError):
                return self._write(destination, copies.items(), {})
        return self._write(destination, self._made(files=True), {})

    def _copy_of(self, *parts: str) -> Listing:
        """The files of the store's copy, if all are there and it agrees with this job in these parts."""
        run = self._run
        if not self.exists or not (receipt := read_receipt(run.store, self._name)):
            return {}
        source = receipt["source"]
        if (
            format1.is_own_copy(receipt, run.heads, self._key, run.keys.get(CONTROL))
            and self.is_asked_in_format_1
        ):
            source = source | {"files": self._source["files"]}
        if any(source.get(part) != self._source[part] for part in parts):
            return {}
        sizes = {entry.key: entry.size for entry in run.store.list(self.folder)}
        listing: Listing = receipt["files"]
        return (
            listing if all(sizes.get(f"{self.folder}/{n}") == f["size"] for n, f in listing.items()) else {}
        )

    @property
    def is_asked_in_format_1(self) -> bool:
        number = self._run.request
        return number is not None and read_request(self._run.heads, number).folder is None

    def _copy(self, name: str, expected: str, file: BinaryIO) -> None:
        """Download a file of the store's copy. One that was altered counts as missing."""
        if streamed_sha256(partial(self._run.store.download, f"{self.folder}/{name}"), file) != expected:
            raise FileNotFoundError(name)

    def _made(self, *, files: bool) -> Iterator[tuple[str, Writer]]:
        """The report, the card and evaluation.json, after the other `files` if those are wanted too."""
        # These load scipy and jinja2, which asking whether a set is published mustn't.
        from lessjob.results.files import Results
        from lessjob.results.page import report

        results = Results(self._run, self._name)
        for name, pieces in results.files() if files else ():
            yield name, methodcaller("writelines", pieces)
        if evaluations := [read_evaluation(self._run, commit) for commit in self.evaluations]:
            yield EVALUATION, _json({"comparisons": [comparison for comparison, _ in evaluations]})
        yield CARD, _json(card(self._run, self._name))
        yield REPORT, methodcaller("write", report(results, evaluations))

    def _write(
        self,
        store: Store,
        files: Iterable[tuple[str, Writer]],
        kept: Listing,
        check: Callable[[], object] = tuple,
    ) -> None:
        """Replace a copy, but for the files that are `kept`. `check` is called between every two writes."""
        store.delete(f"{self.folder}/{RECEIPT}")
        listing = kept | {name: _put(store, f"{self.folder}/{name}", write, check) for name, write in files}
        for key in sorted(store.keys(self.folder)):
            if (name := key.removeprefix(f"{self.folder}/")) not in listing and _LEFT_OVER.fullmatch(name):
                check()
                store.delete(key)
        _put(store, f"{self.folder}/{RECEIPT}", _json({"source": self._source, "files": listing}), check)
        check()


def _json(value: Any) -> Writer:
    return methodcaller("write", json.dumps(value, indent=2).encode())


def _put(store: Store, key: str, write: Writer, check: Callable[[], object]) -> dict[str, Any]:
    """Returns the file's entry in the receipt. It goes by way of the disk, as scores.jsonl can be large."""
    with scratch() as folder, (folder / "file").open("w+b") as file:
        write(file)
        size = file.tell()
        file.seek(0)
        entry = {"size": size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
        check()
        try:
            file.seek(0)
            store.upload(key, file)
        except FileNotFoundError:  # a worker that finished the same copy took our upload for a left-over
            file.seek(0)
            store.upload(key, file)
    return entry
