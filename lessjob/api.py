"""lessjob for a notebook: `select`, and `load` for all else."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

from lessjob.errors import DataError, JobError, one_line, unknown
from lessjob.job.file import parse
from lessjob.job.selection import Choice
from lessjob.report.explanation import Explanation
from lessjob.run.opening import is_store, open_run, reopened
from lessjob.run.outputs import protect_inputs
from lessjob.run.rows import jsonl
from lessjob.run.run import Run
from lessjob.scoring import METHODS
from lessjob.scoring.scores import AGGREGATIONS
from lessjob.selection.candidates import Candidates
from lessjob.selection.export import Selection
from lessjob.selection.output_rows import Form
from lessjob.store.manifest import sha256
from lessjob.store.outputs import ProtectedInputs

__all__ = ["Explanation", "LoadedRun", "Selection", "load", "select"]

Table = dict[str, list[Any]]  # columns by name, which `pandas.DataFrame` takes


def load(job_or_store: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "LoadedRun":
    """A job's run, or a store's last finished one. `overrides` are as in `--set`."""
    return LoadedRun(os.fspath(job_or_store), overrides)


def select(
    job: str | os.PathLike[str], top: int | str, *, overrides: Sequence[str] = (), **options: Any
) -> Selection:
    """Short for `load(job, overrides).select(top, ...)`."""
    return LoadedRun(os.fspath(job), overrides, options.get("target")).select(top, **options)


class LoadedRun:
    """`target` names a set, and may be left out if the job has only one. A mistake raises a LessjobError."""

    def __init__(self, location: str, overrides: Sequence[str], target: str | None = None) -> None:
        self._location, self._overrides = location, tuple(overrides)
        self._run = open_run(location, self._overrides, target)
        self._job_file = None if is_store(location) else Path(location).absolute()
        self._added: dict[str, Run] = {}  # by the name of the set that `score` was given
        self._opened: dict[str | None, Candidates] = {}

    def __repr__(self) -> str:
        return f"<lessjob run {self._run.job.name!r}: targets {self.targets}, methods {self.methods}>"

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys([*self._run.job.targets, *self._added]))

    @property
    def methods(self) -> list[str]:
        return list(self._run.job.methods)

    def scores(self, target: str | None = None, method: str | None = None) -> Table:
        """A line for each pool row, in the order of scores.jsonl."""
        from lessjob.results.passages import Passages

        candidates = self._candidates(target)
        scores, index = candidates.scores(self._known(method)), candidates.pool.whole_index
        order, favourites = scores.by_aggregate("max").tolist(), scores.influence.argmax(1).tolist()
        columns: dict[str, Any] = {
            "less_id": index.ids,
            **{f"score_{how}": scores.aggregate(how).tolist() for how in AGGREGATIONS},
            **{
                f"per_subtask.{name}": own
                for name, own in zip(scores.subtasks, scores.influence.T.tolist(), strict=True)
            },
            "argmax_subtask": [scores.subtasks[column] for column in favourites],
            "trait_id": index.traits,
            "group_id": index.groups,
            "origin": index.origins,
            "supervised_tokens": index.supervised,
            "in_warmup": candidates.in_warmup.tolist(),
            "duplicate": [row in candidates.duplicates for row in range(len(order))],
            "truncated": index.truncated,
        }
        if passages := Passages(candidates.run).best(scores, enumerate(favourites)):
            columns["passage"] = [*passages.values()]
        return {"rank": [*range(len(order))]} | {
            name: [own[row] for row in order] for name, own in columns.items()
        }

    def score(
        self, rows: Iterable[Mapping[str, Any]], name: str = "notebook", method: str | None = None
    ) -> Table:
        """Score the pool against new targets, in this process, and return `scores(name, method)`.

        The work is committed as any other is, but the store's results/ and its last job stay as they are.
        """
        from lessjob.runners.local import score_in_process

        if name in self._run.job.targets:
            raise JobError(f"The job already has a target set named {name}. Choose another name.")
        try:
            data = jsonl(map(dict, rows))
        except (TypeError, ValueError) as error:
            raise DataError(
                f"Give the targets as a list of dicts, as in a .jsonl file: {one_line(error)}"
            ) from error
        store, key = self._run.store, f"inputs/{sha256(data)[:32]}/rows.jsonl"
        changes: dict[str, Any] = {"targets": {name: store.url(key)}, "evaluate": None}
        if method:
            changes |= {"methods": [self._known(method)], "method": method}
        store.put(key, data)
        run = reopened(self._run, changes)
        score_in_process(run)
        self._added[name] = run
        self._opened.pop(name, None)
        return self.scores(name, method)

    def select(
        self,
        top: int | str,
        *,
        rule: str = "balanced",
        method: str | None = None,
        target: str | None = None,
        bottom: bool = False,
        random: bool = False,
        seed: int | None = None,
        quotas: Mapping[str, int | str] | None = None,
        skip_warmup: bool = False,
        keep_duplicates: bool = False,
        exclude: bool = False,
        form: Form = "given",
    ) -> Selection:
        """Choose `top` rows, or a share such as "5%". The options are the command's; `form` is `--as`."""
        if random and bottom:
            raise JobError("Ask for the bottom rows or for random ones, not both.")
        if seed is not None and not random:
            raise JobError("A seed is for random rows only. Add --random, or leave it out.")
        if form not in get_args(Form):
            raise unknown("form", form, get_args(Form))
        values = {
            "top": top,
            "rule": rule,
            "method": method,
            "bottom": bottom,
            "random": (seed or 0) if random else None,
            "quotas": {str(trait): quota for trait, quota in (quotas or {}).items()},
            "exclude": exclude,
            "skipWarmup": skip_warmup,
            "keepDuplicates": keep_duplicates,
        }
        choice = parse(Choice, values, source="select", folder=Path.cwd())
        candidates = self._candidates(target)
        return Selection(candidates, choice, partial(self._protect_inputs, candidates.run), form)

    def explain(
        self,
        less_id: str | int,
        target: str | None = None,
        method: str | Sequence[str] | None = None,
        subtask: str | None = None,
    ) -> Explanation:
        """One row's score by each method, split by token and by target example. It loads the model."""
        from lessjob.explaining.explain import explain_row

        methods = [method] if isinstance(method, str) else method or ()
        return explain_row(self._candidates(target), str(less_id), methods, subtask)

    def _protect_inputs(self, run: Run) -> ProtectedInputs:
        """Protect the loaded job's inputs, and those of `run`, which may have other targets."""
        return protect_inputs([self._run.job, run.job], self._job_file)

    def _known(self, method: str | None) -> str | None:
        if method and method not in METHODS:
            raise unknown("method", method, self.methods)
        return method

    def _candidates(self, target: str | None) -> Candidates:
        if target not in self._opened:
            run = self._added.get(target or "", self._run)
            if target and target not in run.job.targets:  # a store may have it from an earlier job
                run = open_run(self._location, self._overrides, target)
            self._opened[target] = Candidates(run, target)
        return self._opened[target]
