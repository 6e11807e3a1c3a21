"""One row's scores, part by part: for a terminal, for a notebook and for the page."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import click

from lessjob.report.wording import printable, signed

Json = Mapping[str, Any]

FAINT = 0.05  # of the largest part. A token with less is not coloured.
_STRETCH, _LARGEST_SHOWN = 240, 5


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `lessjob explain` finds. It draws itself in a notebook, and prints as text."""

    less_id: str
    target: str
    methods: Mapping[str, Json]  # see docs/explaining.md

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return click.unstyle(self.coloured())

    def coloured(self) -> str:
        """With a terminal's colours."""
        lines = [printable(f"{self.less_id}, against {self.target}")]
        for method, found in self.methods.items():
            lines += ["", click.style(printable(f"{method}: {heading(found)}"), bold=True)]
            lines += [f"  {line}" for line in _lines(found)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from lessjob.report.page import templates

        return templates().get_template("notebook.html").render(explanation=self)


def heading(found: Json) -> str:
    if not found.get("has_matches", True):  # explanations stored by 0.2.0 lack the key
        return f"No matches for {found['subtask']}"
    higher = f"{found['rank']:,} of {found['rows']:,} rows score higher"
    return f"{number(found['score'])} for {found['subtask']}; {higher}"


def named(target: Json) -> str:
    return f"{target['id']}{'' if target['label'] else ' (labelled false, so dissimilarity counts)'}"


def number(value: float) -> str:
    return signed(value, ".3g")


def sums(found: Json) -> str:
    """How the score adds up."""
    parts = {"its tokens": sum(token["part"] for token in found["tokens"]), **found["beside_tokens"]}
    largest = max(map(abs, parts.values()))
    shown = (
        f"{number(part)} from {name}"
        for name, part in parts.items()
        if name != "rounding" or abs(part) > largest / 1000
    )
    return f"The score is {', '.join(shown)}."


def strengths(tokens: Sequence[Json]) -> list[float]:
    """Each token's part, as a share of the largest; 0 if it is `FAINT`."""
    largest = max((abs(token["part"]) for token in tokens), default=0) or 1
    return [share if abs(share := token["part"] / largest) >= FAINT else 0 for token in tokens]


def merged(tokens: Sequence[Json]) -> list[dict[str, Any]]:
    """With each run of faint tokens joined into one, and the middle of a long run left out."""
    marked, found = zip(tokens, strengths(tokens), itertools.count(), strict=False), []
    for _, run in itertools.groupby(
        marked, lambda m: (m[0]["side"], m[0]["supervised"], m[2] if m[1] else None)
    ):
        own, (strength, *_), _ = zip(*run, strict=True)
        text = "".join(token["text"] for token in own)
        if len(text) > 2 * _STRETCH:
            text = f"{text[:_STRETCH]} … {text[-_STRETCH:]}"
        found.append(
            {**own[0], "text": text, "part": sum(t["part"] for t in own), "strength": round(strength, 2)}
        )
    return found


def _lines(found: Json) -> Iterator[str]:
    pieces = merged(found["tokens"])
    for side, own in itertools.groupby(pieces, lambda piece: piece["side"]):
        yield ("Rejected: " if side == "rejected" else "") + "".join(map(_styled, own))
    largest = sorted((p for p in pieces if p["strength"]), key=lambda p: -abs(p["part"]))[:_LARGEST_SHOWN]
    if largest:
        yield "Largest parts: " + ", ".join(f"{piece['text']!r} {number(piece['part'])}" for piece in largest)
    yield sums(found)
    yield "Nearest targets:"
    for target in (target for target in found["targets"] if "answer" in target):
        yield printable(f"  {number(target['part']):>9}  {named(target)}  {target['answer'][:80]}")


def _styled(piece: Json) -> str:
    """Blue raises the score, and orange lowers it. Green is reserved for an evaluation's result."""
    text, strength = printable(piece["text"].replace("\n", "⏎")), piece["strength"]
    if not strength:
        return click.style(text, dim=not piece["supervised"])
    pale = int(235 - 165 * abs(strength))
    return click.style(
        text,
        fg=(0, 0, 0),
        bg=(pale, (pale + 255) // 2, 255) if strength > 0 else (255, (pale + 255) // 2, pale),
    )
