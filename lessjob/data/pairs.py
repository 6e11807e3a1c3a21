"""Rows that hold two answers to one prompt: a chosen one and a rejected one."""

import hashlib
import itertools
import re
from typing import Any, NamedTuple

from lessjob.data.example import RowError
from lessjob.data.fields import Fields, as_text, decoded, key_of, mapping, truth
from lessjob.data.shapes import (
    QUESTIONS,
    TURNS,
    IncompleteError,
    UnknownShapeError,
    after_history,
    asked_in,
    conversation_of,
    read_conversation,
    turns_column,
    with_detail,
    with_reasoning,
)
from lessjob.data.speakers import holds_turns, read_one_or_more, refuse_media
from lessjob.data.turns import Conversation, Message, answer, as_context, shared_turns
from lessjob.job.data import Data

_NAMES = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
)
_REJECTED_ALONE = ("rejected_response", "rejected_messages")  # ms-swift's, beside a whole conversation
_SIDE_COLUMNS = (*(name for names in _NAMES for name in names), "rejected_messages")
_SPEAKER = re.compile(r"(?:\A\s*(?=Human:)|\n\n)(Human|Assistant): ?")
_TRANSCRIPT = re.compile(r"\s*Human:.*?\n\nAssistant:", re.DOTALL)
_UNSPACED = r"\u0e00-\u0eff\u3000-\u9fff"  # Thai, Lao, Chinese and Japanese: a character counts as a word
# As in TRL, the space before a word goes with it, and so with the answer. Other white space stands alone.
_WORD = re.compile(rf" ?(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)|\s")
_FEWEST_WORDS = 3  # two answers whose prompt was lost often share an "It is"

_Names = tuple[str, str]  # the columns of the chosen and the rejected side
_Side = str | list[Message]


class Sides(NamedTuple):
    """What a row holds. One that is not a pair has only its `chosen`."""

    chosen: Conversation
    rejected: Conversation | None = None

    def digest(self) -> str:
        """The same in every form that the row could be given in."""
        if self.rejected is None:
            return self.chosen.digest()
        return hashlib.sha256(f"{self.chosen.digest()} {self.rejected.digest()}".encode()).hexdigest()[:32]


class _Prompt(NamedTuple):
    column: str
    turns: list[Message]
    is_transcript: bool = False


def read_sides(row: Fields, settings: Data) -> Sides:
    if settings.columns.chosen or row.get(*_SIDE_COLUMNS) is not None:
        if name := _rejected_alone(row, settings):
            return _beside_a_conversation(row, settings, name)
        if names := _names(row, settings):
            return _pair(row, settings, names)
    try:
        return Sides(read_conversation(row, settings))
    except UnknownShapeError:
        for chosen, rejected in _candidates(settings):
            if row.has(chosen) and row.has(rejected) and row.at(chosen) is row.at(rejected) is None:
                raise RowError(f"`{chosen}` and `{rejected}` are empty. Give both answers") from None
        raise


def _rejected_alone(row: Fields, settings: Data) -> str | None:
    """The column of a rejected side whose chosen one is the rest of the row."""
    name = next((name for name in _REJECTED_ALONE if row.get(name) not in (None, [])), None)
    if not name or any(row.at(chosen) is not None for chosen, _ in _candidates(settings)):
        return None
    return (
        name if not _mapped_otherwise(row, settings, (name, name)) and _stands_alone(row, settings) else None
    )


def _beside_a_conversation(row: Fields, settings: Data, name: str) -> Sides:
    names = turns_column(row) or "response", name
    chosen, side = read_conversation(row, settings).messages, _side(row, name, (name, name))
    last = max((n for n, turn in enumerate(chosen) if turn["role"] == "user"), default=0)
    before = chosen[:-1] if isinstance(side, str) else chosen[: last + 1]
    if not before:
        raise RowError(f"`{name}` answers no question. Add a `prompt`")
    return _parted(row, settings, [chosen, *_after(_Prompt(names[0], before), [side], (name,))], names)


def _candidates(settings: Data) -> tuple[_Names, ...]:
    chosen, rejected = settings.columns.chosen, settings.columns.rejected
    return ((chosen, rejected), *_NAMES) if chosen and rejected else _NAMES


def _names(row: Fields, settings: Data) -> _Names | None:
    """The columns of the row's sides, or None if it is not a pair."""
    columns = settings.columns
    for names in _candidates(settings):
        if not (given := [value for name in names if (value := row.at(name)) is not None]):
            continue
        if names == (columns.chosen, columns.rejected):
            # `chosen` may be mapped to a column, such as `response`, that other files' plain rows have.
            if row.has(names[1]) or not _stands_alone(row, settings):
                return names
            continue
        if _mapped_otherwise(row, settings, names):
            continue
        flags = all(truth(value, digits=len(given) == 1) is not None for value in given)
        if not (flags and _stands_alone(row, settings)):
            return names
    return None


def _mapped_otherwise(row: Fields, settings: Data, names: _Names) -> bool:
    """Whether the job file gives the row a single answer, or gives one of these columns another use."""
    columns = settings.columns
    if any(row.at(path) is not None for path in (columns.completion, columns.text) if path):
        return True
    others = set(settings.paths()) - {columns.chosen, columns.rejected}
    return not {*map(key_of, others)}.isdisjoint(map(key_of, names))


def _stands_alone(row: Fields, settings: Data) -> bool:
    """Whether the row's other columns hold a conversation that ends in an answer."""
    try:
        return bool(read_conversation(Fields(row.given), settings).messages[-1]["role"] == "assistant")
    except RowError:
        return False


def _pair(row: Fields, settings: Data, names: _Names) -> Sides:
    refuse_media(row)
    given = [_side(row, name, names) for name in names]
    prompt = _prompt(row, settings)
    whole = _after(prompt, given, names) if prompt else _alone(row, settings, given, names)
    thoughts = row.take(settings.columns.reasoning, "chosen_reasoning"), row.take("rejected_reasoning")
    whole = [with_reasoning(a, as_text(b, "the reasoning")) for a, b in zip(whole, thoughts, strict=True)]
    return _parted(row, settings, whole, names)


def _parted(row: Fields, settings: Data, whole: list[list[Message]], names: _Names) -> Sides:
    """The two conversations, in which the turns that they share are context."""
    parted, sides = _parting(whole, names), []
    for name, turns in zip(names, whole, strict=True):
        try:
            sides.append(conversation_of([*as_context(turns[:parted]), *turns[parted:]], row, settings))
        except RowError as error:
            raise RowError(f"`{name}`: {error}") from None
    return Sides(*sides)


def _side(row: Fields, name: str, names: _Names) -> _Side:
    if not row.has(name):
        chosen, rejected = (path if row.has(path) else "…" for path in names)
        raise RowError(
            f"it has no `{name}`, and a pair needs both sides. Add it, or name the columns of the two: "
            + mapping(chosen=chosen, rejected=rejected)
        )
    value = row.take(name)
    # In a table's cell, `[]` is no turns if the other side has turns, and otherwise an answer.
    is_turns = isinstance(value, list | dict) or holds_turns(value)
    is_turns = is_turns or (value == "[]" and any(holds_turns(row.at(path)) for path in names))
    side: _Side = _turns(value, name) if is_turns else as_text(value, f"`{name}`")
    if not (side.strip() if isinstance(side, str) else side):
        raise RowError(f"`{name}` is empty. Give both answers, or remove the row")
    return side


def _turns(value: Any, column: str) -> list[Message]:
    try:
        return read_one_or_more(value, column)
    except RowError as error:
        raise RowError(str(error) if f"`{column}`" in str(error) else f"`{column}`: {error}") from None


def _transcript(text: str, column: str) -> list[Message]:
    """The turns of HH-RLHF's "Human: … Assistant: …"."""
    _, *parts = _SPEAKER.split(text)
    turns = [{"role": role, "content": said} for role, said in zip(parts[::2], parts[1::2], strict=True)]
    return _turns(turns, column)


def _is_whole(side: _Side) -> bool:
    """Whether a side brings its own question."""
    return bool(_TRANSCRIPT.match(side)) if isinstance(side, str) else side[0]["role"] in ("system", "user")


def _prompt(row: Fields, settings: Data) -> _Prompt | None:
    """The prompt that is given apart from the sides."""
    columns = settings.columns
    if columns.prompt and any(row.at(path) is not None for path in columns.prompt):
        if absent := [path for path in columns.prompt if not row.has(path)]:
            raise UnknownShapeError(f"data.columns names `{absent[0]}`, which this row lacks")
        return _asked(row, columns.prompt, columns.history)
    for path in filter(None, (columns.messages, "input.messages", turns_column(row))):
        if (value := row.take(path)) is not None and (turns := _turns(value, path)):
            return _Prompt(path, after_history(turns, row, columns.history))
    for name in QUESTIONS:
        if decoded(row.get(name)) not in (None, []):
            return _asked(row, with_detail(row, name), columns.history, "history")
    return None


def _asked(row: Fields, columns: list[str], *histories: str | None) -> _Prompt:
    turns, first = asked_in(row, columns), row.at(columns[0])
    alone = isinstance(first, str) and all(row.at(name) is None for name in columns[1:])
    if is_transcript := bool(
        alone and _TRANSCRIPT.match(first) and first.rstrip().endswith("\n\nAssistant:")
    ):
        turns = _transcript(first, columns[0])[:-1]
    if not turns:
        raise RowError(f"`{columns[0]}` is empty")
    return _Prompt(columns[0], after_history(turns, row, *histories), is_transcript)


def _after(prompt: _Prompt, given: list[_Side], names: tuple[str, ...]) -> list[list[Message]]:
    """Each side as a whole conversation, where the prompt is given apart."""
    sides = [_as_turns(side, name, prompt) for side, name in zip(given, names, strict=True)]
    before = prompt.turns
    if not _asks(before[-1]) and any(shared_turns(before[-1:], side[-1:]) for side in sides):
        before = before[:-1]  # it ends in one side's answer, as UltraFeedback's `messages` does
    whole = []
    for name, side in zip(names, sides, strict=True):
        if shared_turns(before, side) == len(before):
            whole.append(side)
        elif _is_whole(side) and _repeats(side, before):
            lacks_system = before[0]["role"] == "system" != side[0]["role"]
            whole.append([before[0], *side] if lacks_system else side)
        elif _is_whole(side) and before[-1]["role"] != "assistant":
            raise RowError(
                f"`{name}` holds another question than `{prompt.column}`. Make them the same, or remove "
                f"`{prompt.column}`"
            )
        elif before[-1]["role"] == side[0]["role"] == "assistant":
            raise RowError(
                f"`{prompt.column}` ends in an answer. End it with the question that both sides answer"
            )
        else:
            whole.append([*as_context(before), *side])
    return whole


def _as_turns(side: _Side, name: str, prompt: _Prompt) -> list[Message]:
    if not isinstance(side, str):
        return side
    # An answer may itself be a dialogue, so it is a transcript only if it repeats the prompt.
    if _TRANSCRIPT.match(side) and _repeats(turns := _transcript(side, name), prompt.turns):
        return turns
    return [answer(side.removeprefix(" ") if prompt.is_transcript else side)]


def _repeats(side: list[Message], prompt: list[Message]) -> bool:
    """Whether a side holds all that the user says in the prompt, white space apart."""

    def asked(turns: list[Message]) -> list[str]:
        return ["".join(turn["content"].split()) for turn in turns if turn["role"] == "user"]

    within = "".join(asked(side))
    return all(text in within for text in asked(prompt))


def _alone(row: Fields, settings: Data, given: list[_Side], names: _Names) -> list[list[Message]]:
    """Each side as a whole conversation, where the prompt is only in the sides."""
    sides = [
        _transcript(side, name) if isinstance(side, str) and _TRANSCRIPT.match(side) else side
        for side, name in zip(given, names, strict=True)
    ]
    conversations = [side for side in sides if isinstance(side, list) and any(map(_asks, side))]
    if len(conversations) == 2:
        return conversations
    if not conversations:
        questions = (*(settings.columns.prompt or []), *TURNS, *QUESTIONS)
        if empty := [name for name in questions if row.has(name)]:
            raise RowError(f"`{empty[0]}` is empty. Give the question that both sides answer")
    chosen, rejected = sides
    if isinstance(chosen, str) and isinstance(rejected, str):
        if chosen == rejected:
            raise _equal(names)
        if start := _shared_start(chosen, rejected):
            question = {"role": "user", "content": start}
            return [[question, answer(text[len(start) :])] for text in (chosen, rejected)]
    raise IncompleteError(
        f"`{names[0]}` and `{names[1]}` start with no shared prompt of {_FEWEST_WORDS} words or more. "
        "Add a `prompt`"
    )


def _asks(turn: Message) -> bool:
    """Whether a turn is given to the model, and not written by it."""
    return bool(turn["role"] != "assistant")


def _shared_start(chosen: str, rejected: str) -> str:
    """The words that two texts start with, or nothing if they are so few that they may be chance."""
    pairs = zip(_WORD.findall(chosen), _WORD.findall(rejected), strict=False)
    words = [word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    if sum(not word.isspace() for word in words) < _FEWEST_WORDS:
        return ""
    return "".join(words)


def _parting(whole: list[list[Message]], names: _Names) -> int:
    """How many turns the sides share, once sure that they part at an answer."""
    parted = shared_turns(*whole)
    if all(len(turns) == parted for turns in whole):
        raise _equal(names)
    for name, turns in zip(names, whole, strict=True):
        if len(turns) == parted:
            raise RowError(f"`{name}` ends before the sides part. Give it an answer of its own")
    if any(_asks(turns[parted]) for turns in whole):
        raise RowError(
            f"`{names[0]}` and `{names[1]}` have different prompts, from turn {parted + 1}. Make them "
            "the same up to an answer, or give two rows, one with `kto_tag: false`"
        )
    return parted


def _equal(names: _Names) -> RowError:
    return RowError(f"`{names[0]}` and `{names[1]}` are the same. Change one, or remove the row")
