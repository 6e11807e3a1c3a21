"""Ask each method's module for its parts, and put them as users get them."""

import importlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lessjob.data.turns import is_supervised
from lessjob.errors import JobError, unknown
from lessjob.explaining.parts import Parts, Query, Subject
from lessjob.report.explanation import Explanation, merged
from lessjob.run.inputs import HELDOUT, target_label
from lessjob.run.run import Run
from lessjob.scoring.scorer import scorer_of
from lessjob.selection.candidates import Candidates
from lessjob.store import layout
from lessjob.store.chain import read_file
from lessjob.store.manifest import Manifest, fingerprint

# The gradients come first, since the others can use the model that they load.
MODULES = {
    "whitened": "gradients",
    "infadam": "gradients",
    "activations": "activations",
    "combined": "activations",
    "bm25": "keywords",
}
WITHOUT_MODEL = {"bm25"}
FILE = "explanations.json"
TOP_ROWS = (10, 24)  # that the report explains for a method: three for each subtask, within these bounds
MAX_SUBTASKS_PER_ROW = 5  # that the report explains each of those rows for
MAX_TOKENS_PER_ROW = 2048  # over those subtasks, so that long rows do not multiply the page's size
_TARGETS_QUOTED, _QUOTED_CHARACTERS = 3, 300

Json = dict[str, Any]


def explain_row(
    candidates: Candidates, name: str, methods: Sequence[str], subtask: str | None
) -> Explanation:
    """For a subtask: by default, the one that ranks the row highest by the first method."""
    run, subject, ids = candidates.run, Subject(candidates), candidates.pool.index.ids
    if name not in ids:
        if left_out := next((row for row in candidates.pool.skipped() if row["id"] == name), None):
            raise JobError(f"{name} was left out, so it has no score: {left_out['reason']}.")
        raise unknown("pool row", name, ids)
    if subtask is not None and subtask not in subject.targets.subtasks:
        raise unknown("subtask", subtask, subject.targets.subtasks)
    if lacking := [method for method in methods if method not in MODULES or method not in run.job.methods]:
        raise unknown("method", lacking[0], [method for method in run.job.methods if method in MODULES])
    scored = sorted(MODULES.keys() & run.scored_methods(candidates.target), key=run.job.methods.index)
    methods, row = list(dict.fromkeys(methods or [run.method, *scored])), ids.index(name)
    scores = candidates.scores(methods[0])
    column = scores.subtasks.index(subtask) if subtask else int(scores.best_ranked([row])[0])
    answers = _answers(subject, [Query(method, row, column) for method in methods])
    return Explanation(name, candidates.target, {q.method: answer for q, answer in answers.items()})


def explain_top(candidates: Candidates, methods: Sequence[str]) -> list[Json]:
    """Explain each method's top rows for the report, with runs of negligible tokens merged.

    A row is explained for the subtask that selected it, and then for those that rank it highest.
    """
    subject, questions = Subject(candidates), []
    subtasks = subject.targets.subtasks
    for method in (method for method in methods if method in MODULES):
        scores = candidates.scores(method)
        unmatched = scores.unmatched_subtasks
        for pick in candidates.top(scores, "balanced", int(np.clip(3 * len(subtasks), *TOP_ROWS))):
            higher_counts = (scores.influence > scores.influence[pick.position]).sum(0)
            columns = [subtasks.index(pick.subtask or ""), *np.argsort(higher_counts, kind="stable").tolist()]
            columns = [column for column in dict.fromkeys(columns) if subtasks[column] not in unmatched]
            token_count = subject.pool.index.lengths[pick.position]
            count = np.clip(MAX_TOKENS_PER_ROW // token_count, 1, MAX_SUBTASKS_PER_ROW)
            questions += [Query(method, pick.position, column) for column in columns[:count]]
    return [
        answer
        | {
            "method": q.method,
            "row": q.row,
            "tokens": merged(answer["tokens"]),
            "targets": answer["targets"][:_TARGETS_QUOTED],
        }
        for q, answer in _answers(subject, questions).items()
    ]


def with_model(methods: Sequence[str]) -> list[str]:
    return [method for method in methods if method in MODULES and method not in WITHOUT_MODEL]


def sources_of(run: Run, set_name: str) -> tuple[str, list[Manifest]]:
    """The chain of a set's explanations that need the model, and the scores that they are of."""
    key, methods = run.keys[target_label(set_name)], with_model(run.scored_methods(set_name))
    commits = [commit for method in methods if (commit := run.scores_commit(key, method))]
    digest = fingerprint([[commit.digest for commit in commits], methods, run.keys.get(HELDOUT)])
    return layout.explanations(digest[:16]), commits


def for_report(candidates: Candidates) -> list[Json]:
    """The committed ones, if the stage has run, and those that need no model."""
    run = candidates.run
    commit = run.heads.get(sources_of(run, candidates.target)[0])
    stored = json.loads(read_file(run.store, commit, FILE)) if commit else []
    return [
        *stored,
        *explain_top(candidates, [m for m in run.scored_methods(candidates.target) if m in WITHOUT_MODEL]),
    ]


def _answers(subject: Subject, questions: Sequence[Query]) -> dict[Query, Json]:
    by_module, parts = defaultdict(list), dict[Query, Parts]()
    for question in sorted(questions, key=lambda question: [*MODULES].index(question.method)):
        subject.score(question)  # a method that has no scores is refused before a model is loaded
        by_module[MODULES[question.method]].append(question)
    for module, own in by_module.items():
        parts |= importlib.import_module(f"lessjob.explaining.{module}").explain(subject, own)
    nearest = {
        q: [
            row
            for row in np.argsort(-parts[q].by_target, kind="stable").tolist()
            if subject.targets.columns[row] == q.column
        ]
        for q in questions
    }
    quoted = sorted({row for rows in nearest.values() for row in rows[:_TARGETS_QUOTED]})
    texts = {
        row: next(filter(is_supervised, reversed(turns)))["content"][:_QUOTED_CHARACTERS]
        for row, turns in zip(quoted, subject.targets.messages(quoted), strict=True)
    }
    return {q: _answer(subject, q, parts[q], nearest[q], texts) for q in questions}


def _answer(subject: Subject, q: Query, parts: Parts, nearest: list[int], texts: Mapping[int, str]) -> Json:
    """The stored score is from another batch, and from fewer bits. The difference is a part of its own."""
    score, scores = subject.score(q), subject.scores(q.method).influence[:, q.column]
    subtask = subject.targets.subtasks[q.column]

    def beside(total: float, others: Mapping[str, float]) -> dict[str, float]:
        return {
            name: float(part)
            for name, part in {**others, "rounding": score - total - sum(others.values())}.items()
        }

    return {
        "question": scorer_of(q.method).answers,
        "subtask": subtask,
        "score": score,
        "rank": int((scores > score).sum()),
        "rows": len(scores),
        "has_matches": subtask not in subject.scores(q.method).unmatched_subtasks,
        "tokens": [piece._asdict() | {"part": float(piece.part)} for piece in parts.pieces],
        "beside_tokens": beside(
            sum(piece.part for piece in parts.pieces), parts.beside_pieces | parts.beside_both
        ),
        "targets": [
            {"id": subject.targets.index.ids[row], "part": float(parts.by_target[row])}
            | {"label": subject.targets.index.wanted[row]}
            | ({"answer": texts[row]} if place < _TARGETS_QUOTED else {})
            for place, row in enumerate(nearest)
        ],
        "beside_targets": beside(parts.by_target.sum(), parts.beside_both),
    }
