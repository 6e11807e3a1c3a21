"""What a method of scoring is, and how its scores are committed and read."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lessjob.errors import NotReadyError
from lessjob.job.ranking import Job
from lessjob.method.influence import FORMULAS
from lessjob.run.rows import StoredRows
from lessjob.run.run import Run
from lessjob.scoring import METHODS
from lessjob.scoring.scores import Scores
from lessjob.store import layout
from lessjob.store.chain import Chain, read_file
from lessjob.store.manifest import Manifest


class Scored(NamedTuple):
    method: str
    key: str  # of the set
    scores: Scores
    sources: Sequence[Manifest] = ()  # the commits that they were made from, besides the rows
    notes: Mapping[str, Any] = {}  # for the commit's `meta`, such as the set's `cohesion`
    files: Mapping[str, bytes] = {}  # to be committed with them


@dataclass(frozen=True, kw_only=True)
class Scorer:
    name: str
    version: int  # raise it with any change to the scores, and every set of a store is scored again
    answers: str  # the question that it answers, for the report
    needs: tuple[str, ...] = ()  # the stages, besides `prepare`, whose work it reads
    uses: tuple[str, ...] = ()  # the methods whose scores it reads
    requires_match: bool = False  # only a row with a positive score matches, and may be among the top rows
    # Scores the pool against some sets, given by key. Scorers that share this function are asked in one
    # call, which names them, so that they can share a pass over the pool.
    score: Callable[[Run, Sequence[str], Mapping[str, StoredRows]], Iterable[Scored]]

    def lacks(self, run: Run, key: str) -> bool:
        """Whether the pool has yet to be scored against a set by this version."""
        commit = run.scores_commit(key, self.name)
        return not commit or commit.meta.get("version", 1) < self.version


def scorer_of(method: str) -> Scorer:
    scorers: Sequence[Scorer] = importlib.import_module(f"lessjob.scoring.{METHODS[method]}").SCORERS
    return next(scorer for scorer in scorers if scorer.name == method)


def scorers_of(methods: Iterable[str]) -> list[Scorer]:
    """With those that they use, in the table's order."""
    needed = set(methods)
    for method in reversed(METHODS):
        if method in needed:
            needed.update(scorer_of(method).uses)
    return [scorer_of(method) for method in METHODS if method in needed]


def formulas_of(job: Job) -> list[str]:
    """The methods whose gradient features a job needs."""
    return [scorer.name for scorer in scorers_of(job.methods) if scorer.name in FORMULAS]


def commit_scores(run: Run) -> dict[str, NotReadyError]:
    """Score the pool against the job's sets by every method that can. Returns why each other can't."""
    scorers, waiting = scorers_of(run.job.methods), dict[str, NotReadyError]()
    for function in dict.fromkeys(scorer.score for scorer in scorers):
        sharing = {scorer.name: scorer for scorer in scorers if scorer.score is function}
        wanted = [
            (name, key) for name in sharing for key in run.scored_keys() if sharing[name].lacks(run, key)
        ]
        try:
            if unscored := [used for name, _ in wanted for used in sharing[name].uses if used in waiting]:
                raise waiting[unscored[0]]
            sets = {key: run.rows(key) for _, key in wanted}
            for found in function(run, list(dict(wanted)), sets) if wanted else ():
                if (found.method, found.key) in wanted:
                    _commit(run, found, sets[found.key], sharing[found.method].version)
        except NotReadyError as error:
            waiting |= dict.fromkeys(dict(wanted), error)
    return waiting


def _commit(run: Run, found: Scored, rows: StoredRows, version: int) -> None:
    name = f"{layout.scores(run.pool.key, found.key, found.method)}{version}"
    chain = Chain(run.store, name, inputs=[run.pool.manifest, rows.manifest, *found.sources])
    if not chain.finished:
        for file, data in {f"{found.method}.safetensors": found.scores.encode(), **found.files}.items():
            chain.add(file, data)
        chain.commit(meta={**found.notes, "version": version})
    run.heads[name] = chain.commits[-1]


def read_scores(run: Run, key: str, method: str) -> Scores:
    if not (commit := run.scores_commit(key, method)):
        run.heads.require_intact(layout.scores(run.pool.key, key, method))
        raise NotReadyError(f"The pool isn't scored by {method} for this job yet. Use `lessjob run` first.")
    scores = Scores.decode(read_file(run.store, commit, f"{method}.safetensors"))
    # All methods share one list of ids.
    return replace(scores, ids=run.pool.index.ids, requires_match=scorer_of(method).requires_match)
