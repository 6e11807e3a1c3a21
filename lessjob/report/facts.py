"""What the page is drawn from. Arrays have an entry for every pool row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lessjob.job.evaluation import Arm, Evaluate
from lessjob.job.ranking import TargetSet
from lessjob.report.evaluation import Comparison

Order = NDArray[np.intp]  # positions in the pool, best first
Ends = Mapping[str, list[int]]  # the `top` rows, best first, and the `bottom` ones, worst first


@dataclass(frozen=True)
class ScoreView:
    """The scores that one end of a ranking is sorted by, for the listed rows in the order of `Facts.rows`."""

    scores: NDArray[np.float32]  # [listed rows, subtasks]
    # For `balanced` and `max`, the index of the subtask that determines each row's position.
    deciding_subtasks: Mapping[str, Sequence[int]]
    passages: Mapping[int, Mapping[int, str]] = field(default_factory=dict)  # by row index and subtask index


@dataclass(frozen=True)
class MethodFacts:
    method: str
    answers: str  # the question that the method answers
    diagnostics: Mapping[str, Any]  # diagnostics.json
    influence: NDArray[np.float32]  # [rows, subtasks]
    orders: Mapping[str, Order]  # by `balanced` and by `max`
    top: Order  # the top K by `balanced`, as `select` would take them
    control: Order | None  # the control's own, by `balanced`
    ends: Mapping[str, Ends]  # the rows that the table lists, by rule; a subtask's is `subtask:NAME`
    ranks: Mapping[str, Sequence[int]]  # of the listed rows, by the same rules
    views: Mapping[str, ScoreView]  # `top`, and `bottom` if the method sorts that by other scores
    partially_read: Sequence[int] = ()  # indexes of the listed rows that the method read up to maxSeqLen
    match_counts: Sequence[int] | None = None  # for `bm25`, how many rows match each subtask
    possible_directions: Sequence[bool] = (False, True)  # the values of `--exclude` that `select` accepts
    is_explainable: bool = True


class EvaluationConfig(NamedTuple):
    """The job keys that a comparison was requested with."""

    section: Evaluate
    arms: Mapping[str, Arm]  # by label
    heldout: TargetSet | None


@dataclass(frozen=True)
class ListedRow:
    id: str
    trait: str | None
    messages: Sequence[Mapping[str, Any]]
    in_warmup: bool
    duplicate_of: Mapping[str, str] | None  # the `set` and `id` of the row that it repeats
    rejected: Sequence[Mapping[str, Any]] = ()  # a pair's other side, whole
    wanted: bool = True
    linked_count: int = 0  # its copies and group members, which `select` takes with it


@dataclass(frozen=True)
class Facts:
    run: str
    target: str
    model: str | None
    subtasks: Sequence[str]
    rankings: Sequence[MethodFacts]  # the page opens on the first
    supervised: NDArray[np.int64]  # tokens
    rows: Mapping[int, ListedRow]  # those that the table lists, by position
    warmup_losses: Sequence[float]  # of each step; none without a warmup
    epochs: int
    comparisons: Sequence[Comparison]  # newest first
    explanations: Sequence[Mapping[str, Any]] = ()  # of top rows, each with its `method` and its `row`
    has_heldout: bool = False
    evaluation_configs: Sequence[EvaluationConfig | None] = ()  # for each of `comparisons`
    store: str = ""  # its location
    input_patterns: Sequence[str] = ()  # the last path component of each input, which may be a glob
    pool_suffix: str = ".jsonl"  # for a cleaned pool in the pool's own format
