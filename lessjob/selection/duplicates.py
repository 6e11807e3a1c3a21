"""Rows that repeat a row of another set. Rows are compared by their `gist`: a digest of each turn."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from lessjob.errors import DataError
from lessjob.run.inputs import HELDOUT, target_label
from lessjob.run.rows import Index
from lessjob.run.run import Run

_OVERLAPS_SHOWN = 20

Turns = list[str]


@dataclass(frozen=True)
class Duplicate:
    """The row of another set that a row repeats."""

    set: str
    id: str
    same: str  # "conversation", or only its "prompt"


def prompt_of(gist: str) -> str:
    """What comes before the last answer. A document has none, and stands for itself."""
    return gist.rpartition(" ")[0] or gist


def stock_prompts(pool: Index) -> set[str]:
    """Prompts that much of the pool shares, such as "Write a poem". To have one of these repeats nothing."""
    counts = Counter(map(prompt_of, pool.gists))
    return {prompt for prompt, count in counts.items() if count > max(10, len(pool.ids) / 10)}


def find_duplicates(
    rows: Index, others: Mapping[str, Index], stock: Collection[str] = ()
) -> dict[int, Duplicate]:
    """By position, the `rows` that repeat a row of `others`.

    Two rows have the same conversation if one has all the other's turns, in order. A row has another's
    prompt if it begins with it, whatever it answers.
    """
    names = [(label, name) for label, other in others.items() for name in other.ids]
    gists = [gist for other in others.values() for gist in other.gists]
    theirs = dict(enumerate(gist.split() for gist in gists))
    known = {turn for turns in theirs.values() for turn in turns}
    ours = {row: turns for row, turns in enumerate(map(str.split, rows.gists)) if not known.isdisjoint(turns)}

    prompts = {prompt: other for other, prompt in enumerate(map(prompt_of, gists)) if prompt not in stock}
    lengths = sorted({len(prompt) for prompt in prompts})
    found = {
        row: Duplicate(*names[prompts[start]], "prompt")
        for row in ours
        for start in (prompt_of(rows.gists[row])[:length] for length in lengths)
        if start in prompts
    }
    for row, other in [*_within(ours, theirs), *((row, other) for other, row in _within(theirs, ours))]:
        found[row] = Duplicate(*names[other], "conversation")
    return dict(sorted(found.items()))


def require_apart(run: Run) -> None:
    """Refuse held-out rows that are also targets: those of the set that is evaluated, or else of any."""
    for label in map(target_label, run.job.evaluated_sets) if run.job.heldout else ():
        why = "The selection is made to fit those, so they would flatter it. Remove them from heldout."
        refuse_heldout_in(run, label, "target", why)


def refuse_heldout_in(run: Run, label: str, noun: str, why: str) -> None:
    heldout, other = (run.rows(run.keys[own]).whole_index for own in (HELDOUT, label))
    found = find_duplicates(heldout, {label: other})
    if found := found and find_duplicates(heldout, {label: other}, stock_prompts(run.pool.whole_index)):
        lines = [f"  {heldout.origins[row]}: the {of.same} of {noun} {of.id}" for row, of in found.items()]
        heading = f"{len(lines):,} of the held-out rows are also in {label}. {why}"
        raise DataError("\n".join([heading, *lines[:_OVERLAPS_SHOWN]]))


def _within(shorter: Mapping[int, Turns], longer: Mapping[int, Turns]) -> Iterator[tuple[int, int]]:
    """Each pair whose second has all the turns of its first. A lone turn is a document, and in no chat."""
    holders = defaultdict(list)
    for number, turns in longer.items():
        for turn in set(turns):
            holders[turn].append(number)
    for number, turns in shorter.items():
        for candidate in min((holders.get(turn, []) for turn in turns), key=len):
            rest = iter(longer[candidate])
            if all(turn in rest for turn in turns) and (len(turns) > 1 or turns == longer[candidate]):
                yield number, candidate
