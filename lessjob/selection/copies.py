"""Pool rows that are copies of each other: the same conversation and label, under any id or metadata."""

import json
from collections import Counter
from collections.abc import Hashable

from lessjob.data.example import RowError
from lessjob.data.labels import read_label
from lessjob.data.whole import fields_of, read_whole
from lessjob.job.data import Data
from lessjob.run.pool import row_digest
from lessjob.run.rows import StoredRows
from lessjob.selection.rules import Partition


def find_copies(rows: StoredRows) -> Partition:
    """Partition the scored rows into sets of copies. Only rows whose gist is repeated are read."""
    index = rows.whole_index
    gist_counts = Counter(index.gists)
    keys: list[Hashable | None] = [None] * len(rows)
    for part in rows.parts():
        repeated = [position for position in part if gist_counts[index.gists[position]] > 1]
        # The tokens of a truncated row do not cover its end, so its text is compared too.
        truncated = [position for position in repeated if index.truncated[position]]
        texts = dict(zip(truncated, rows.message_lines(truncated), strict=True))
        rejected = rows.rejected_messages(truncated)
        for position, row in zip(repeated, rows.whole_rows(repeated), strict=True):
            whole_text = texts.get(position), json.dumps(rejected.get(position))
            keys[position] = (index.gists[position], index.wanted[position], row_digest(row), whole_text)
    return Partition(keys)


def compute_content_key(given: str | bytes, settings: Data) -> Hashable:
    """Return a key that is equal for copies, from a row's JSON text. It serves rows that have no tokens."""
    value = json.loads(given)
    try:
        fields = fields_of(value, settings)
        label = read_label(fields, settings)
        return read_whole(fields, settings)[0].digest(), not label or label.wanted
    except RowError:
        return json.dumps(value, sort_keys=True)
