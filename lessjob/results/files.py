"""A target set's result files. They are made from commits alone, so any copy of the store gives them."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from pydantic_core import to_json

from lessjob.errors import NotReadyError
from lessjob.results.passages import Passages
from lessjob.run.inputs import CONTROL
from lessjob.run.rows import StoredRows, json_line, jsonl
from lessjob.run.run import Run
from lessjob.scoring.coverage import find_partially_read_rows
from lessjob.scoring.diagnostics import RowFacts, Tops, diagnostics, top_size
from lessjob.scoring.scorer import read_scores
from lessjob.scoring.scores import AGGREGATIONS, RULES, Order, Scores
from lessjob.scoring.subjects import Subjects
from lessjob.selection.candidates import Candidates
from lessjob.selection.rules import SUBTASK_PREFIX, subtask_of
from lessjob.store.manifest import sha256

_BY_COHESION = ("activations", "whitened", "infadam")  # it is of the targets, by the first that has tested it
_MAX_NAMED_ROWS = 10


class Ranked:
    """The pool by one method's scores against one set, as `select` would take from it."""

    def __init__(self, candidates: Candidates, scores: Scores) -> None:
        self._candidates, self.scores = candidates, scores

    @functools.cached_property
    def balanced(self) -> Order:
        return self._candidates.balanced(self.scores)

    @functools.cached_property
    def from_below(self) -> "Ranked":
        """The ranking whose last rows are the bottom."""
        return self if self.scores.lowest is None else Ranked(self._candidates, self.scores.from_below)

    def order(self, rule: str) -> Order:
        if rule == "balanced":
            return self.balanced
        return self.scores.by_subtask(name) if (name := subtask_of(rule)) else self.scores.by_aggregate(rule)

    @functools.cached_property
    def tops(self) -> Tops:
        size, subtasks = top_size(len(self.scores.ids)), self.scores.subtasks
        picks, rows = self._candidates.top(self.scores, "balanced", size), self._candidates.top_rows
        by_rule = {rule: rows(self.scores, rule, size) for rule in AGGREGATIONS}
        by_rule["balanced"] = np.array([pick.position for pick in picks], np.intp)
        by_subtask = {name: rows(self.scores, SUBTASK_PREFIX + name, size) for name in subtasks}
        return Tops(by_rule, by_subtask, [pick.subtask for pick in picks])


class Results:
    """What a job has found for one target set, by those of its methods that have scored it."""

    def __init__(self, run: Run, set_name: str) -> None:
        self.run, self.set_name, self.candidates = run, set_name, Candidates(run, set_name)
        if not (methods := run.scored_methods(set_name)):
            raise NotReadyError(f"The pool isn't scored against {set_name} yet. Use `lessjob run` first.")
        self.ranked = {method: Ranked(self.candidates, self.candidates.scores(method)) for method in methods}
        self.controls: dict[str, Ranked] = {}
        self._sets: dict[str, StoredRows] = {"pool": run.pool, "targets": run.rows(self.candidates.key)}
        if run.job.control:
            key = run.keys[CONTROL]
            self._sets[CONTROL] = run.rows(key)
            self.controls = {m: Ranked(self.candidates, read_scores(run, key, m)) for m in methods}

    @functools.cached_property
    def diagnostics(self) -> dict[str, dict[str, Any]]:
        """Each method's diagnostics.json."""
        run, found = self.run, {}
        facts = RowFacts(run.pool.index.traits, run.pool.index.supervised, self.candidates.in_warmup)
        subjects = Subjects(run.pool, self._sets["targets"])
        commits = (run.scores_commit(self.candidates.key, method) for method in _BY_COHESION)
        committed = [commit.meta for commit in commits if commit]
        for method, ranked in self.ranked.items():
            others = {
                name: (other.scores, other.tops) for name, other in self.ranked.items() if name != method
            }
            control = (unrelated.scores, unrelated.tops) if (unrelated := self.controls.get(method)) else None
            found[method] = diagnostics(ranked.scores, ranked.tops, others, control, facts) | {
                "ranking_files": ranking_files(ranked.scores.subtasks),
                "data": {role: rows.counts for role, rows in self._sets.items()},
                "cohesion": next((notes["cohesion"] for notes in committed if "cohesion" in notes), None),
                "untrained": run.looks_untrained,
                "subject": subjects.closeness(ranked.tops.by_subtask),
                "partially_read": self._describe_partially_read(method),
                "duplicates": len(self.candidates.duplicates),
                "warmup_of_another_pool": run.has_earlier_warmup,
            }
        return found

    def _describe_partially_read(self, method: str) -> dict[str, Any]:
        positions = np.flatnonzero(find_partially_read_rows(self.run, method))
        ids = [self.run.pool.index.ids[position] for position in positions[:_MAX_NAMED_ROWS]]
        return {"rows": len(positions), "ids": ids}

    @functools.cached_property
    def passages(self) -> Passages:
        return Passages(self.run)

    def files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        """Each file's name and, in pieces, its content. The report and evaluation.json are not among them."""
        index, duplicates = self.run.pool.whole_index, list(self.candidates.duplicates)
        marks = {
            "duplicate": np.isin(np.arange(len(index.ids)), duplicates),
            "truncated": np.array(index.truncated),
        }

        id_lines = np.array([f"{name}\n".encode() for name in index.ids], object)

        def ids(rows: Order | list[int]) -> list[bytes]:
            return [b"".join(id_lines[rows].tolist())]

        for method, ranked in self.ranked.items():  # first, since each is copied whole as it is encoded
            yield f"{method}/scores/influence.safetensors", [ranked.scores.encode(**marks)]
        for method, ranked in self.ranked.items():
            scores = ranked.scores
            yield diagnostics_file(method), [json.dumps(self.diagnostics[method], indent=2).encode()]
            yield f"{method}/scores/scores.jsonl", map(_line, self._lines(scores))
            for rule in RULES:
                yield f"{method}/rankings/by_{rule}.txt", ids(ranked.order(rule))
                if self.controls:
                    yield f"{method}/control/by_{rule}.txt", ids(self.controls[method].order(rule))
            for subtask, file in ranking_files(scores.subtasks).items():
                is_unmatched = subtask in self.diagnostics[method]["unmatched_subtasks"]
                yield f"{method}/rankings/{file}", ids([] if is_unmatched else scores.by_subtask(subtask))
            if duplicates:
                yield f"{method}/rankings/duplicates.txt", ids(duplicates)
        if spelled := next((r.scores for r in self.ranked.values() if r.scores.passages is not None), None):
            yield "passages.jsonl", map(_line, self.passages.lines(spelled))
        skipped = ({"set": role, **row} for role, rows in self._sets.items() for row in rows.skipped())
        yield "skipped.jsonl", map(json_line, skipped)
        yield "duplicates.jsonl", map(json_line, self.candidates.listed_duplicates())

    def _lines(self, scores: Scores) -> Iterator[dict[str, Any]]:
        """Those of scores.jsonl."""
        highest, mean, lowest = (scores.aggregate(how).tolist() for how in AGGREGATIONS)
        favourites, parts = scores.influence.argmax(1).tolist(), scores.checkpoints
        traits, passages = self.run.pool.index.traits, self.passages.best(scores, enumerate(favourites))

        def by_subtask(values: list[float]) -> dict[str, float]:
            return dict(zip(scores.subtasks, values, strict=True))

        for rank, row in enumerate(scores.by_aggregate("max").tolist()):
            line = {
                "rank": rank,
                "less_id": scores.ids[row],
                "score_max": highest[row],
                "score_mean": mean[row],
                "score_min": lowest[row],
                "per_subtask": by_subtask(scores.influence[row].tolist()),
            }
            if parts:
                each = map(by_subtask, parts.cosines[:, row].tolist())
                line["per_checkpoint"] = dict(zip(parts.names, each, strict=True))
            line |= {"argmax_subtask": scores.subtasks[favourites[row]], "trait_id": traits[row]}
            if passages:
                line["passage"] = passages[row, favourites[row]]
            yield line | self.candidates.flags(row)


def _line(value: dict[str, Any]) -> bytes:
    """Five times as fast as `json_line` on numbers, of which the results may have a hundred million."""
    return to_json(value) + b"\n"


def diagnostics_file(method: str) -> str:
    return f"{method}/scores/diagnostics.json"


def ranking_files(subtasks: list[str]) -> dict[str, str]:
    """Each subtask's file name. A name that is unsafe, long, or could clash is tidied and given a digest."""
    spellings = [name.casefold() for name in (*RULES, *subtasks)]
    files = {}
    for name in subtasks:
        tidy = re.sub(r"[^\w .+-]", "_", name).encode()[:100].decode(errors="ignore")
        plain = tidy == name and spellings.count(name.casefold()) == 1
        files[name] = f"by_{name}.txt" if plain else f"by_{tidy}~{sha256(jsonl([name]))[:8]}.txt"
    return files
