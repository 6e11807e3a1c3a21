"""A selection as users get it: its rows, a description, and the files that it is written to."""

import functools
import hashlib
import io
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lessjob import __version__
from lessjob.data.writers import WRITERS, OutputRow, Writer, write_json, write_json_lines
from lessjob.errors import JobError
from lessjob.job.selection import Choice, count_of
from lessjob.report.wording import counted, printable, some
from lessjob.run.inputs import CONTROL
from lessjob.scoring.coverage import find_partially_read_rows
from lessjob.scoring.scorer import read_scores
from lessjob.scoring.scores import AGGREGATIONS
from lessjob.selection.candidates import Candidates
from lessjob.selection.copies import compute_content_key
from lessjob.selection.output_rows import Form, OutputRowSource
from lessjob.selection.rules import Pick
from lessjob.store.base import scratch
from lessjob.store.outputs import OutputDirectory, ProtectedInputs

_UNSUPPORTED_SUFFIXES = {".xlsx", ".arrow", ".feather", ".gz", ".bz2", ".xz", ".zst", ".zip", ".yaml", ".yml"}
_NAMES_SHOWN = 6
_MAX_JOB_FILE_BYTES = 1 << 20


class Selection:
    """The selected rows in rank order or, with `exclude`, the rest of the pool in its own order."""

    def __init__(
        self,
        candidates: Candidates,
        choice: Choice,
        protect_inputs: Callable[[], ProtectedInputs],
        form: Form,
    ) -> None:
        self._candidates, self._index, self._form = candidates, candidates.pool.index, form
        self._method = choice.method or candidates.run.method
        self._choice = choice.model_copy(update={"method": self._method})
        self._protect_inputs, self._pool_rows = protect_inputs, OutputRowSource(candidates.run, form)
        self._selected = candidates.select_rows(choice)
        self._unscored_reasons = self._find_linked_unscored_rows()
        keys = [*self._selected.positions, *self._unscored_reasons]
        if choice.exclude:
            removed_keys = set(keys)
            keys = [key for key in self._pool_rows.list_keys() if key not in removed_keys]
        self._keys = list(filter(self._pool_rows.can_write, keys))
        self._unconvertible_keys = sorted(set(keys).difference(self._keys))
        self._positions = [key for key in self._keys if key < len(self._index.ids)]
        self._copied_origins: set[str] = set()  # of unparsed rows, which only some formats can hold
        if not self._keys:
            raise JobError("That would leave no row to write. Ask for another number of rows.")

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return self.describe()

    @property
    def ids(self) -> list[str]:
        """The ids of the rows that are written, apart from any that weren't scored."""
        return [self._index.ids[position] for position in self._positions]

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The rows as they are written to JSON Lines, for `datasets.Dataset.from_list`."""
        return [row.get_values() for row in self._iterate_rows() if row.get_values]

    @functools.cached_property
    def scores(self) -> list[dict[str, Any]]:
        """For each of `ids`, its origin and scores, for `pandas.DataFrame`."""
        picks = {pick.position: pick for pick in self._selected.picks}
        return self._describe_rows(self._positions, picks)

    @functools.cached_property
    def removed(self) -> list[dict[str, Any]]:
        """The same for the scored rows that `exclude` removes."""
        picks = {pick.position: pick for pick in self._selected.picks if self._choice.exclude}
        return self._describe_rows(list(picks), picks)

    @property
    def duplicates(self) -> list[dict[str, Any]]:
        """Every pool row that repeats a target or a held-out row, whether or not it was taken."""
        return self._candidates.listed_duplicates()

    def write(self, path: str | os.PathLike[str]) -> Path:
        """Write the rows, and their provenance beside them. A failure leaves earlier files as they were.

        Args:
            path: A local file. Its suffix sets the format: .json, .csv, .tsv, .parquet, or else JSON Lines.

        Returns:
            The path of the provenance file.

        Raises:
            JobError: If `path` is an input or would become one, or its format would change a row's value.
        """
        given_path = Path(path).expanduser()
        writer, output = self._choose_writer(given_path, os.fspath(path)), Path(os.path.realpath(given_path))
        sidecar = output.with_name(f"{output.name.removesuffix('.jsonl')}.provenance.json")
        protected = self._protect_inputs()
        for destination in (given_path.absolute(), sidecar):
            protected.check_output(destination)
        self._check_existing_file(output, sidecar)
        with scratch() as directory, (directory / "rows").open("w+b") as file:
            self._copied_origins = set(writer(self._iterate_rows, file))
            file.seek(0)
            provenance = self._build_provenance(hashlib.file_digest(file, "sha256").hexdigest())
            text = json.dumps(provenance, ensure_ascii=False, indent=1) + "\n"
            file.seek(0)
            OutputDirectory(output.parent, protected).upload_with_sidecar(
                output.name, file, sidecar.name, io.BytesIO(text.encode(errors="backslashreplace"))
            )
        return sidecar

    def describe(self) -> str:
        """Return what `lessjob select` prints."""
        choice, index, positions = self._choice, self._index, self._selected.positions
        order = f"the {'bottom' if choice.bottom else 'top'} by {self._method}:{choice.rule}"
        if choice.random is not None:
            order = f"random draw {choice.random}"
        token_count = sum(index.supervised[position] for position in positions)
        heading = (
            f"{self._candidates.target}: {'left out ' * choice.exclude}{len(positions):,} of "
            f"{counted(len(index.ids), 'row')}, {order}, with {token_count:,} supervised tokens"
        )
        details = [*self._describe_selection(), *self._describe_scores(), *self._describe_output()]
        return "\n".join(map(printable, [heading, *(f"  {line}" for line in details)]))

    def _iterate_rows(self) -> Iterator[OutputRow]:
        return self._pool_rows.iterate_rows(self._keys, is_remainder=self._choice.exclude)

    def _find_linked_unscored_rows(self) -> dict[int, str]:
        """Return the reason, by key, for each unscored row that is a selected row's copy or in its group."""
        pool, settings = self._candidates.pool, self._candidates.run.job.data
        if not (skipped := pool.skipped()):
            return {}
        groups = {self._candidates.group_ids[position] for position in self._selected.positions} - {None}
        linked_origins = {row["origin"] for row in skipped if row.get("group") in groups}
        if not (self._choice.exclude or linked_origins or pool.unscored()):  # format 1 would need the files
            return {}
        positions = [pick.position for pick in self._selected.picks if pick.reason != "group"]
        content_keys = {compute_content_key(given, settings) for given in pool.given(positions)}
        reasons = {}
        for key, row in enumerate(self._pool_rows.unscored, len(pool)):
            if compute_content_key(row.given, settings) in content_keys:
                reasons[key] = "copy"
            elif row.origin in linked_origins:
                reasons[key] = "group"
        return reasons

    def _get_unscored_origin(self, key: int) -> str:
        return self._pool_rows.unscored[key - len(self._index.ids)].origin

    @functools.cached_property
    def _partially_read(self) -> list[bool]:
        return list(map(bool, find_partially_read_rows(self._candidates.run, self._method)))

    @functools.cached_property
    def _counts(self) -> dict[str, int]:
        """The provenance file's `counts`."""
        reasons = Counter[str](pick.reason for pick in self._selected.picks)
        reasons.update(self._unscored_reasons.values())
        return {
            **{reason: reasons[reason] for reason in ("rank", "copy", "group")},
            "negated": self._index.wanted.count(False),
            "wrongly_negated": self._candidates.pool.count_stale_signs(self._candidates.run.job.data),
        }

    def _describe_rows(self, positions: Sequence[int], picks: dict[int, Pick]) -> list[dict[str, Any]]:
        index, scores = self._index, self._candidates.scores(self._method)
        scores = scores.from_below if self._choice.bottom else scores
        aggregates = {f"score_{name}": scores.aggregate(name) for name in AGGREGATIONS}
        return [
            {
                "less_id": index.ids[position],
                "origin": index.origins[position],
                "taken_for": picks[position].subtask if position in picks else None,
                "reason": picks[position].reason if position in picks else None,
                **{name: float(values[position]) for name, values in aggregates.items()},
                "per_subtask": dict(zip(scores.subtasks, scores.influence[position].tolist(), strict=True)),
                "trait_id": index.traits[position],
                "group_id": index.groups[position],
                "supervised_tokens": index.supervised[position],
                **self._candidates.flags(position),
            }
            for position in positions
        ]

    def _describe_selection(self) -> Iterator[str]:
        """Yield the lines about which rows were selected."""
        choice, index, selected, counts = self._choice, self._index, self._selected, self._counts
        if counts["copy"] or counts["group"]:
            yield (
                f"For their {'rank' if choice.random is None else 'draw'}: {counts['rank']:,}; as copies of "
                f"those: {counts['copy']:,}; as other rows of their groups: {counts['group']:,}"
            )
        requested_count = count_of(choice.top, len(index.ids))
        if exempt := [index.ids[position] for position in selected.exempt]:
            yield f"Top rows kept for a quota or --skip-warmup: {_format_names(exempt)}"
        elif len(selected.picks) < requested_count:
            needs_match = self._candidates.scores(self._method).requires_match and not choice.bottom
            cause = "no other row matches and is allowed" if needs_match else "no other row is allowed"
            yield f"Fewer than the {requested_count:,} asked for: {cause}."
        for title, names in {
            "Subtasks": [pick.subtask for pick in selected.picks],
            "Traits": [index.traits[position] for position in selected.positions],
        }.items():
            if shares := Counter(filter(None, names)).most_common():
                shown = ", ".join(f"{name[:40]} {count:,}" for name, count in shares[:_NAMES_SHOWN])
                yield f"{title}: {shown}{', …' if shares[_NAMES_SHOWN:] else ''}"
        if duplicates := self._candidates.duplicates:
            taken_count = sum(position in duplicates for position in selected.positions)
            outcome = f"{taken_count:,} taken" if choice.keep_duplicates or choice.exclude else "left out"
            yield f"Duplicates of targets or held-out rows: {len(duplicates):,}, {outcome}"

    def _describe_scores(self) -> Iterator[str]:
        """Yield the lines about what the scores cover, and how the control compares."""
        choice, index, run, counts = self._choice, self._index, self._candidates.run, self._counts
        positions = set(self._selected.positions)
        if counts["negated"]:
            selected_count = sum(not index.wanted[position] for position in positions)
            yield (
                f"Labelled false, so their scores are negated: {counted(counts['negated'], 'row')}, "
                f"{selected_count:,} of them {'left out' if choice.exclude else 'selected'}"
            )
        if counts["wrongly_negated"]:
            yield (
                f"{counts['wrongly_negated']:,} of those are not in KTO's shape, and an earlier version "
                "negated them. Use `lessjob run` with the pool's files to rank them again."
            )
        for is_selected in (True, False):
            partial_ids = [
                index.ids[position]
                for position, is_partial in enumerate(self._partially_read)
                if is_partial and (position in positions) == is_selected
            ]
            if partial_ids:
                outcomes = ("kept", "left out") if choice.exclude else ("not selected", "selected")
                yield (
                    f"Longer than maxSeqLen, so {self._method} saw only a part, and {outcomes[is_selected]}: "
                    f"{_format_names(partial_ids)}"
                )
        if run.job.control and choice.random is None and not choice.bottom:
            ranked = [pick.position for pick in self._selected.picks if pick.reason == "rank"]
            control_scores = read_scores(run, run.keys[CONTROL], self._method)
            control_top = self._candidates.top_rows(control_scores, "balanced", len(ranked)).tolist()
            overlap, chance = len(set(control_top) & set(ranked)) / len(ranked), len(ranked) / len(index.ids)
            yield f"The control's top has {overlap:.0%} of them; chance is {chance:.0%}."

    def _describe_output(self) -> Iterator[str]:
        """Yield the lines about what the file holds, where that is not simply the selected rows."""
        index, pool = self._index, self._candidates.pool
        if self._pool_rows.has_changed_files:
            yield (
                "The pool's files have changed since they were ranked, and these rows are from before that. "
                "Use `lessjob run` with the job file to include the changes."
            )
        if self._choice.exclude:
            origins = [self._get_unscored_origin(key) for key in self._keys if key >= len(index.ids)]
            origins += sorted(self._copied_origins)
            unscored = f", of which {len(origins):,} could not be scored ({some(origins)})" if origins else ""
            kept_count = len(self._positions) + len(origins)
            yield f"Kept, in the pool's order: {counted(kept_count, 'row')}{unscored}"
            parsed = {_get_line_key(row.origin) for row in self._pool_rows.unscored}
            parsed |= set(map(_get_line_key, self._copied_origins))
            if unparsed := [r["origin"] for r in pool.skipped() if _get_line_key(r["origin"]) not in parsed]:
                yield f"Not written, as they could not be parsed as rows: {_format_names(unparsed)}"
        if origins := list(map(self._get_unscored_origin, self._unscored_reasons)):
            outcome = "left out" if self._choice.exclude else "selected"
            yield f"Not scored, but {outcome} as copies or with their groups: {_format_names(origins)}"
        if self._pool_rows.lacks_original_values:
            yield "These are the stored rows, not the files' own: NA is empty, and inf is null."
        if self._form != "messages":
            return
        if negated_count := sum(key < len(index.ids) for key in self._unconvertible_keys):
            yield f"Not written, as the chat form can't say that they are labelled false: {negated_count:,}"
        if origins := [self._get_unscored_origin(key) for key in self._unconvertible_keys[negated_count:]]:
            yield f"Not written, as they have no chat form: {_format_names(origins)}"
        if pair_count := sum(bool(index.rejected_lengths[position]) for position in self._positions):
            yield f"Pairs, written as their chosen side: {pair_count:,}"
        if document_count := sum(" " not in pool.whole_index.gists[position] for position in self._positions):
            yield f"Plain texts, written as an answer with no prompt: {document_count:,}"

    def _build_provenance(self, digest: str) -> dict[str, Any]:
        run, ids = self._candidates.run, self._index.ids
        scores = run.scores_commit(self._candidates.key, self._method)
        return {
            "lessjob": __version__,
            "run": run.job.name,
            "store": run.store.location,
            "model": {"name": run.pin.name, "revision": run.pin.revision},
            "pool": run.pool.manifest.settings["pool"],
            "sets": {label: run.keys[label] for label in self._candidates.sets},
            "scores_commit": scores and scores.digest,
            "choice": {"target": self._candidates.target, **self._choice.model_dump(by_alias=False)},
            "sha256": digest,
            "as": self._form,
            "pool_changed": self._pool_rows.has_changed_files,
            "counts": self._counts,
            **({"removed": self.removed} if self._choice.exclude else {"rows": self.scores}),
            "unscored": [
                {"origin": self._get_unscored_origin(key), "reason": reason}
                for key, reason in self._unscored_reasons.items()
            ],
            "exempt": [ids[position] for position in self._selected.exempt],
            "partially_read": [name for name, flag in zip(ids, self._partially_read, strict=True) if flag],
            "duplicates": self.duplicates,
        }

    def _choose_writer(self, path: Path, as_typed: str) -> Writer:
        """Return the writer for the suffix of `path`, or raise `JobError` if it cannot be written."""
        is_stream = re.fullmatch(r"/dev/(std(in|out|err)|fd/\d+)|/proc/\w+/fd/\d+", as_typed)
        is_special = os.path.exists(path) and not path.is_file()  # noqa: PTH110 (Path's raises on some errors)
        if re.match(r"\w\w+:/", as_typed) or is_stream or is_special or as_typed.endswith("/"):
            raise JobError(f"{as_typed} is not a local file. Give a name such as train.jsonl.")
        if (suffix := path.suffix.lower()) in _UNSUPPORTED_SUFFIXES:
            raise JobError(
                f"{as_typed}: a selection is written as JSON Lines, JSON, CSV, TSV or Parquet. "
                "End its name in .jsonl, .json, .csv, .tsv or .parquet."
            )
        writer = WRITERS.get(suffix, write_json_lines)
        if self._pool_rows.lacks_original_values and writer not in (write_json_lines, write_json):
            raise JobError(
                f"{as_typed}: {suffix} is copied from the pool's files, which are missing or changed "
                f"({some(self._candidates.run.job.pool)}). Give their location with --set pool=PATH, or end "
                "--out in .jsonl."
            )
        return writer

    def _check_existing_file(self, output: Path, sidecar: Path) -> None:
        """Refuse to replace an input that the job names by another path, as a store does after a move."""
        if not os.path.isfile(output):  # noqa: PTH113
            return
        run = self._candidates.run
        pool_digest = run.pool.manifest.settings["pool"]
        with suppress(OSError), output.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            is_earlier_output = sidecar.is_file() and pool_digest.encode() in sidecar.read_bytes()
            is_input = digest in {*run.inputs.known.values(), *run.inputs.seen.values()}
            if not is_earlier_output and (is_input or _is_job_file(output)):
                raise JobError(f"{output} is among the job's inputs. Write the output somewhere else.")


def _is_job_file(path: Path) -> bool:
    """Return whether `path` is a job file in JSON. A store does not record the name of its job file."""
    with suppress(ValueError, RecursionError):
        values = json.loads(path.read_bytes()) if path.stat().st_size < _MAX_JOB_FILE_BYTES else None
        return isinstance(values, dict) and {"store", "pool", "targets"} <= values.keys()
    return False


def _get_line_key(origin: str) -> str:
    """Return `origin` without its file's directory, which differs between a store and moved files."""
    return origin.rpartition("/")[2]


def _format_names(names: Sequence[str]) -> str:
    return f"{len(names):,} ({some(names, _NAMES_SHOWN)})"
