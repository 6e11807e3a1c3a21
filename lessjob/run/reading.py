"""Read what a store lacks of a job's rows, and check it, for `prepare` and for `plan`."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, product
from pathlib import Path

from transformers import AutoConfig

from lessjob.curation.release import Release, require_separate
from lessjob.curation.release.pooling import release_of, require_held_out, with_own_ids
from lessjob.data import READER
from lessjob.data.encode import Encoder
from lessjob.data.example import BadRow, Example, FieldUse, RowError
from lessjob.data.read import read_examples
from lessjob.data.turns import Conversation
from lessjob.errors import ChangedError, DataError, ModelError, one_line
from lessjob.job.model import Model
from lessjob.job.ranking import Job
from lessjob.report.wording import counted
from lessjob.run import settings
from lessjob.run.inputs import (
    ARM,
    CONTROL,
    HELDOUT,
    POOL,
    SourceFile,
    content_of,
    local_copies,
    set_key,
    sets_of,
    spelled,
    target_label,
)
from lessjob.run.origin import CHAT_TEMPLATE
from lessjob.run.pool import Identity, pool_settings, row_digest, stored_pools
from lessjob.run.rows import StoredRows
from lessjob.run.run import Run
from lessjob.store import layout, open_store
from lessjob.store.chain import read_file
from lessjob.store.inputs import MissingInputError
from lessjob.store.manifest import canonical

BAD_ROWS_SHOWN = 200
_FIELDS_KEPT = 100
_REPEATED_REASON = 150  # characters, above which a reason is given only once
RELEASES = "releases.json"  # kept with the pool, since a set may be added when the pool's release is gone


def encoder_for(job: Job, model: Model, folder: Path, template: str | None) -> Encoder:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    except (OSError, ValueError) as error:
        raise ModelError(f"model: not a model that transformers knows: {one_line(error)}") from error
    max_len = job.max_seq_len
    if not getattr(config, "rope_parameters", None):  # learned positions, as in GPT-2, simply end
        max_len = min(max_len, getattr(config, "max_position_embeddings", None) or max_len)
    embeddings = getattr(config, "vocab_size", None)
    return Encoder(
        folder, template=template, template_args=model.template_args, max_len=max_len, embeddings=embeddings
    )


def require_trained_template(run: Run, folder: Path, encoder: Encoder) -> None:
    """An adapter that was trained under another chat template never saw rows as they would be read."""
    job = run.job
    if not job.warmup.source or job.model.chat_template or run.any_warmup:
        return
    turns = [{"role": role, "content": f"Text {n}."} for n, role in enumerate(["user", "assistant"] * 2)]

    def tokens(own: Encoder) -> list[int] | None:
        (found,) = own.encode([Conversation(turns)])
        return None if isinstance(found, RowError) else found.tokens.tolist()

    last = run.origin.checkpoints[-1]
    if CHAT_TEMPLATE in last.names:
        theirs = encoder_for(job, job.model, folder, last.read(CHAT_TEMPLATE).decode())
        if tokens(theirs) != tokens(encoder):
            raise last.refused(
                f"was trained with another chat template than the model's. Give its {CHAT_TEMPLATE} as "
                "model.chatTemplate."
            )


class Reader:
    """Reads a job's sets, and keeps every fault for one report."""

    def __init__(self, job: Job, encoder: Encoder) -> None:
        self._job, self._encoder = job, encoder
        self._pool_columns: set[str] = set()
        self._uses: dict[str, Counter[FieldUse]] = defaultdict(Counter)
        self._bad: list[BadRow] = []
        self._emptied: dict[str, BadRow] = {}  # the first row of each set or subtask that lost them all

    def read(self, label: str, files: list[SourceFile]) -> Iterator[Example | BadRow]:
        usable = set()
        first_lost: dict[str | None, BadRow] = {}  # by subtask
        copies = with_own_ids(local_copies(files), [source.file.location for source in files])
        for item in read_examples(copies, self._encoder, self._job.data):
            if isinstance(item, Example):
                usable.add(item.subtask)
                self._uses[label][item.fields] += 1
                if label == POOL:
                    self._pool_columns.update(item.columns)
            else:
                if label == POOL and item.given:  # a later mapping may make the row usable
                    self._pool_columns.update(json.loads(item.given))
                first_lost.setdefault(item.subtask, item)
                if self._job.bad_rows == "fail" and not item.truncated:
                    self._bad.append(item)
            yield item
        if not usable:
            self._emptied[label] = next(iter(first_lost.values()))
        elif label != POOL:
            for name, row in first_lost.items():
                if name and name not in usable:
                    self._emptied[f"subtask {name} of {label}"] = row

    @property
    def pool_columns(self) -> set[str]:
        return {settings.column_of(_storable(name)) for name in self._pool_columns}

    def fields(self, label: str) -> dict[str, list[str]]:
        """The names of a set's `used` and `unused` fields, the commonest first. One may be both."""
        counts: dict[str, Counter[str]] = {kind: Counter() for kind in FieldUse._fields}
        for use, rows in self._uses[label].items():
            for kind, names in use._asdict().items():
                counts[kind].update({_storable(name[:100]): rows for name in names})
        return {kind: [name for name, _ in found.most_common(_FIELDS_KEPT)] for kind, found in counts.items()}

    def require_usable(self) -> None:
        if bad := self._bad:
            lines, first = [], dict[str, BadRow]()
            for row in bad[:BAD_ROWS_SHOWN]:
                earlier = first.setdefault(row.reason, row)
                is_repeat = earlier is not row and len(row.reason) > _REPEATED_REASON
                lines.append(
                    f"  {row.origin}: {f'the same as {earlier.origin}' if is_repeat else row.reason}"
                )
            if more := len(bad) - len(lines):
                lines.append(f"  and {more:,} more; with badRows: skip, the results list every one")
            count = counted(len(bad), "row")
            raise DataError("\n".join([f"{count} can't be used. Fix them, or set badRows: skip.", *lines]))
        if self._emptied:
            raise DataError(
                "\n".join(
                    f"No usable row is left in {what}. Its first is {row.origin}: {row.reason}."
                    for what, row in list(self._emptied.items())[:BAD_ROWS_SHOWN]
                )
            )


def _storable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def unread_files(run: Run) -> dict[str, list[SourceFile]]:
    """By label, the files of the pool and of each set that the store doesn't hold. The pool comes first."""
    found = {}
    for label, spec in {POOL: run.job.pool, **sets_of(run.job)}.items():
        if not run.finished(run.chain_of(label)):
            found[label] = run.inputs.files(spec)
            content = content_of(found[label])
            key = settings.pool_key(pool_settings(run.job, content, run.heads)) if label == POOL else None
            if (key or set_key(run.job, content)) != run.keys[label]:
                raise ChangedError(f"{spelled(spec)} changed after this run began. Run again.")
    return found


def require_separate_releases(run: Run, unread: Mapping[str, list[SourceFile]]) -> bytes | None:
    """A curated pool must be separate from any release that it is ranked or evaluated against, and
    a held-out release from the targets'.

    Returns the content of `RELEASES` for a pool that has any.
    """
    if POOL in unread:
        training = _releases_among(unread[POOL])
    else:
        pool = run.pool.manifest
        stored = json.loads(read_file(run.store, pool, RELEASES)) if RELEASES in pool.files else []
        training = [Release(open_store(item["location"]), item["manifest"]) for item in stored]
    job, tests = run.job, defaultdict[str, list[Release]](list)
    for label, spec in sets_of(job).items():
        if unread and not label.startswith((CONTROL, ARM)):  # a stored set may meet a new pool or a new set
            with suppress(MissingInputError):
                tests[label] = _releases_among(unread.get(label) or run.inputs.files(spec))
    for pair in product(training, chain(*tests.values())):
        require_separate(*pair)
    of_targets = [release for name in job.evaluated_sets for release in tests[target_label(name)]]
    require_held_out(of_targets, tests[HELDOUT])
    described = [{"location": release.location, "manifest": release.manifest} for release in training]
    return canonical(described) if described else None


def read_differently(run: Run, label: str, rows: Iterable[Identity]) -> list[str]:
    """The origins of the rows that an earlier reader, given the same files, read otherwise or left out."""
    if not (earlier := _earlier_reading(run, label)):
        return []
    stored = (row_digest(row) for part in earlier.parts() for row in earlier.whole_rows(part))
    before = set(zip(stored, earlier.index.wanted, strict=True))
    return [origin for origin, digest, wanted in rows if (digest, wanted) not in before]


def _earlier_reading(run: Run, label: str) -> StoredRows | None:
    job = run.job
    content = content_of(run.inputs.files(job.pool if label == POOL else sets_of(job)[label]))
    if label == POOL:
        heads = [pool.manifest for pool in stored_pools(run.heads) if pool.manifest.settings[POOL] == content]
    else:  # readers before version 3 had no `data.ignore`
        plain = job.model_copy(update={"data": job.data.model_copy(update={"ignore": None})})
        keys = (set_key(plain if reader < 3 else job, content, reader) for reader in range(1, READER))
        chains = map(layout.prepared, keys)
        heads = [run.heads[chain] for chain in chains if run.finished(chain)]
    last = max(heads, key=lambda head: head.settings.get("reader", 1), default=None)
    return StoredRows(run.store, last) if last and last.settings.get("reader", 1) < READER else None


def _releases_among(files: list[SourceFile]) -> list[Release]:
    found = (release_of(source.file.location) for source in files)
    return [release for release in found if release]
