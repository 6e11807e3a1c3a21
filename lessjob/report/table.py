"""The table of top and bottom rows, as the data that report.js shows and searches."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lessjob.report import advice
from lessjob.report.facts import Ends, Facts, ListedRow, MethodFacts, Order
from lessjob.report.figures import score_unit

TOP_ROWS, BOTTOM_ROWS = 200, 50  # for each method and rule
TEXT_CHARACTERS = 3_000_000  # in all, shared evenly by the rows
MAX_TURNS = 40


def ends(rule: str, order: Order, from_below: Order, subtasks: int) -> Ends:
    """Subtasks share the room of two rules."""
    share = min(1, 2 / subtasks) if rule.startswith("subtask:") else 1
    top, bottom = (max(5, int(rows * share)) for rows in (TOP_ROWS, BOTTOM_ROWS))
    return {"top": order[:top].tolist(), "bottom": from_below[::-1][:bottom].tolist()}


def collect_positions(ends_by_method: Iterable[Mapping[str, Ends]]) -> list[int]:
    """Return the sorted pool positions of all rows that the table lists."""
    lists = (rows for by_rule in ends_by_method for both in by_rule.values() for rows in both.values())
    return sorted({position for rows in lists for position in rows})


def data(facts: Facts) -> dict[str, Any]:
    positions = list(facts.rows)
    return {
        "size": len(facts.supervised),
        "subtasks": facts.subtasks,
        "subtaskArguments": [shlex.quote(f"--subtask={name}") for name in facts.subtasks],
        "rows": [
            {
                "id": row.id,
                "idArguments": shlex.join(advice.build_id_arguments(row.id)),
                "position": position,
                "linked": row.linked_count,
                "trait": row.trait,
                "tokens": int(facts.supervised[position]),
                "warmup": row.in_warmup,
                "duplicate": row.duplicate_of,
                "unwanted": not row.wanted,
                "turns": _clipped(
                    [*_turns(row.messages), *_rejected(row)], TEXT_CHARACTERS // len(positions)
                ),
            }
            for position, row in facts.rows.items()
        ],
        "methods": {ranking.method: _encode_ranking(facts, ranking) for ranking in facts.rankings},
    }


def _encode_ranking(facts: Facts, ranking: MethodFacts) -> dict[str, Any]:
    unit, unit_name = score_unit(ranking.influence)
    row_indexes = {position: index for index, position in enumerate(facts.rows)}
    return {
        "unit": unit_name,
        "views": {
            end: {
                "scores": (view.scores.astype(float) / unit).round(3).tolist(),
                "deciding": view.deciding_subtasks,
                "passages": view.passages,
            }
            for end, view in ranking.views.items()
        },
        "ends": {
            rule: {end: [row_indexes[position] for position in rows] for end, rows in both.items()}
            for rule, both in ranking.ends.items()
        },
        "ranks": ranking.ranks,
        "partiallyRead": ranking.partially_read,
        "matchCounts": ranking.match_counts,
        "unmatched": ranking.diagnostics["unmatched_subtasks"],
        "explainCommand": ranking.is_explainable and shlex.join(advice.build_explain_prefix(facts, ranking)),
    }


def _turns(messages: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            yield "reasoning", reasoning
        if message["content"]:
            yield message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            yield "tool call", json.dumps(call["function"], ensure_ascii=False)


def _rejected(row: ListedRow) -> list[tuple[str, str]]:
    """The turns of a pair's rejected side, from where it parts from the chosen one."""
    shared = next(
        (n for n, pair in enumerate(zip(row.messages, row.rejected, strict=False)) if pair[0] != pair[1]), 0
    )
    return [(f"rejected {role}", text) for role, text in _turns(row.rejected[shared:])]


def _clipped(turns: list[tuple[str, str]], room: int) -> list[tuple[str, str]]:
    """Long turns lose their middles, so that a long prompt leaves room for its answer."""
    if len(turns) > MAX_TURNS:
        half = MAX_TURNS // 2
        turns = [*turns[:half], ("…", f"{len(turns) - MAX_TURNS:,} turns left out"), *turns[-half:]]
    limit = room
    for place, length in enumerate(sorted(len(text) for _, text in turns)):
        limit = room // (len(turns) - place)
        if length > limit:
            break
        room -= length
    return [(role, _shortened(text, limit)) for role, text in turns]


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[len(text) - half :]}"
