"""From scores to the rows of a selection: ranking rules, quotas, and the rows that are selected together."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lessjob.method.seeds import permutation
from lessjob.scoring.scores import AGGREGATIONS, RULES, Order, Scores

SUBTASK_PREFIX = "subtask:"

Bounds = Mapping[str, tuple[int, int]]  # the minimum and maximum row count of each trait that has a quota
RowMask = NDArray[np.bool_]
# Why a row is selected: for its own rank, as a copy of such a row, or as a member of either's group.
Reason = Literal["rank", "copy", "group"]


class Queue(NamedTuple):
    subtask: str | None  # set if the order is one subtask's
    positions: Order
    match_count: int  # of the first `positions`, which match the targets


class Pick(NamedTuple):
    position: int  # in the pool
    subtask: str | None  # of the queue that the row came from
    reason: Reason = "rank"


class Partition:
    """Sets of rows that have equal keys. A row whose key is None is in a set of its own."""

    def __init__(self, keys: Iterable[Hashable | None]) -> None:
        by_key = defaultdict(list)
        for position, key in enumerate(keys):
            if key is not None:
                by_key[key].append(position)
        self._sets = [members for members in by_key.values() if len(members) > 1]
        self._members = {position: members for members in self._sets for position in members}

    def get_members(self, position: int) -> list[int]:
        """Return the positions in the set of `position`, itself included, in ascending order."""
        return self._members.get(position) or [position]

    def expand_mask(self, mask: RowMask) -> RowMask:
        """Return a copy of `mask` that covers every set of which it covers one row."""
        expanded = mask.copy()
        for members in self._sets:
            expanded[members] = mask[members].any()
        return expanded


class RowLinks(NamedTuple):
    """The rows that are selected together with a row: its copies, and the groups of all of those.

    Copies of the other members of a group are not followed. One boilerplate row that many groups contain
    would otherwise join them all.
    """

    groups: Partition
    copies: Partition

    def list_linked(self, position: int) -> dict[int, Reason]:
        """Return the reason for each row that `position` brings into a selection, itself first."""
        linked: dict[int, Reason] = {position: "rank"}
        for copy in self.copies.get_members(position):
            linked.setdefault(copy, "copy")
        for copy in list(linked):
            for member in self.groups.get_members(copy):
                linked.setdefault(member, "group")
        return linked

    def find_linking(self, mask: RowMask) -> RowMask:
        """Return the mask of the rows that would bring a row of `mask` into a selection."""
        return self.copies.expand_mask(self.groups.expand_mask(mask))


def subtask_of(rule: str) -> str | None:
    """The one subtask that a rule ranks by, if it names one."""
    return None if rule in RULES else rule.removeprefix(SUBTASK_PREFIX)


def build_queues(scores: Scores, rule: str) -> list[Queue]:
    """Return the orders that `rule` takes rows from: one for each subtask if it is `balanced`."""
    if rule in AGGREGATIONS:
        return [Queue(None, scores.by_aggregate(rule), scores.count_matches(scores.aggregate(rule)))]
    subtask = subtask_of(rule)
    names = [subtask] if subtask is not None else scores.subtasks
    names = [name for name in names if scores.match_counts[name]] or names
    return [Queue(name, scores.by_subtask(name), scores.match_counts[name]) for name in names]


def drop_unmatched_rows(queues: Sequence[Queue]) -> list[Queue]:
    """Return the queues with only their matching rows."""
    return [queue._replace(positions=queue.positions[: queue.match_count]) for queue in queues]


def merge_queues(queues: Sequence[Queue], ineligible: RowMask) -> Order:
    """Return every row in the order that `take_rows` reaches them. An ineligible row uses no turn."""
    if len(queues) == 1:
        return queues[0].positions
    is_eligible = (~ineligible).tolist()
    offers = _interleave_queues(queues, is_eligible.__getitem__)
    return np.array([pick.position for pick, _ in offers], np.intp)


def reverse_queues(queues: Sequence[Queue], ineligible: RowMask) -> Queue:
    """Return the merged order, reversed: one subtask's last row may be another's first."""
    positions = merge_queues(queues, ineligible)[::-1]
    return Queue(queues[0].subtask if len(queues) == 1 else None, positions, len(positions))


class Quotas:
    """Counts the rows of each trait in a growing selection, against their `bounds`."""

    def __init__(self, traits: Sequence[str | None], bounds: Bounds) -> None:
        self._traits, self._bounds = traits, bounds
        self._counts: Counter[str | None] = Counter()

    def find_shortfalls(self) -> dict[str, int]:
        """Return how many rows each trait lacks of its minimum, if any."""
        return self._find_shortfalls(self._counts)

    def try_add(self, positions: Iterable[int], remaining_slots: int | None = None) -> bool:
        """Count the rows, unless they exceed a maximum or the minimums need more than `remaining_slots`."""
        if not self._bounds:
            return True
        added = Counter(self._traits[position] for position in positions)
        counts = self._counts + added
        if any(counts[trait] > maximum for trait, (_, maximum) in self._bounds.items()):
            return False
        if remaining_slots is not None and sum(self._find_shortfalls(counts).values()) > remaining_slots:
            return False
        self._counts = counts
        return True

    def _find_shortfalls(self, counts: Counter[str | None]) -> dict[str, int]:
        shortfalls = {trait: minimum - counts[trait] for trait, (minimum, _) in self._bounds.items()}
        return {trait: count for trait, count in shortfalls.items() if count > 0}


def take_top(queues: Sequence[Queue], size: int, ineligible: RowMask) -> list[Pick]:
    """Return the first `size` eligible rows of the ranking, without the rows that are linked to them."""
    offers = _interleave_queues(queues, lambda position: not ineligible[position])
    return list(itertools.islice((pick for pick, is_accepted in offers if is_accepted), size))


def take_rows(
    queues: Sequence[Queue], size: int, links: RowLinks, ineligible: RowMask, quotas: Quotas
) -> list[Pick]:
    """Return the first `size` eligible rows that fit the quotas, each followed by its linked rows.

    A linked row counts towards the quotas, and towards `size` only if the ranking reaches it too.
    """
    picks: dict[int, Pick] = {}
    remaining_slots = size

    def try_accept(position: int) -> bool:
        if ineligible[position]:
            return False
        return quotas.try_add((p for p in links.list_linked(position) if p not in picks), remaining_slots - 1)

    for pick, is_accepted in _interleave_queues(queues, try_accept):
        if is_accepted:
            _add_with_links(picks, pick, links)
            remaining_slots -= 1
            if not remaining_slots:
                break
    return list(picks.values())


def filter_rows(top: Sequence[Pick], links: RowLinks, ineligible: RowMask, quotas: Quotas) -> list[Pick]:
    """Return those of `top` that are eligible and fit the quotas, each followed by its linked rows.

    Unlike in `take_rows`, no lower row replaces one that is rejected.
    """
    picks: dict[int, Pick] = {}
    for pick in top:
        added = (p for p in links.list_linked(pick.position) if p not in picks)
        if not ineligible[pick.position] and quotas.try_add(added):
            _add_with_links(picks, pick, links)
    return list(picks.values())


def shuffle_groups(groups: Partition, row_count: int, seed: int, draw: int) -> Order:
    """Return the first row of every group in a random order.

    The order covers the whole pool, so that an ineligible row changes only the draws that would contain it.
    """
    first_rows = np.array([row for row in range(row_count) if groups.get_members(row)[0] == row], np.intp)
    return np.asarray(first_rows[permutation(len(first_rows), seed, "random rows", draw)])


def take_matching_rows(
    order: Order,
    required_labels: Sequence[bool],
    labels: Sequence[bool],
    links: RowLinks,
    ineligible: RowMask,
    quotas: Quotas,
) -> list[Pick]:
    """Return rows of `order`, with their linked rows, up to the count of each of `required_labels`."""
    remaining = Counter(required_labels)
    picks: dict[int, Pick] = {}
    for position in order[~ineligible[order]].tolist():
        added = [p for p in links.list_linked(position) if p not in picks]
        counts = Counter(labels[p] for p in added)
        if added and counts <= remaining and quotas.try_add(added, remaining.total() - len(added)):
            _add_with_links(picks, Pick(position, None), links)
            remaining -= counts
            if not remaining:
                break
    return list(picks.values())


def _add_with_links(picks: dict[int, Pick], pick: Pick, links: RowLinks) -> None:
    picks[pick.position] = pick
    for position, reason in links.list_linked(pick.position).items():
        picks.setdefault(position, Pick(position, pick.subtask, reason))


def _interleave_queues(
    queues: Sequence[Queue], try_accept: Callable[[int], bool]
) -> Iterator[tuple[Pick, bool]]:
    """Yield each row as it is offered, and whether it was accepted.

    The queue with the fewest accepted rows offers its next rows until one is accepted. Rows that do not match
    come after the matching rows of every queue.
    """
    offered: set[int] = set()
    matching = [iter(queue.positions[: queue.match_count].data) for queue in queues]
    others = [iter(queue.positions[queue.match_count :].data) for queue in queues]
    for iterators in (matching, others):
        turns = [(0, queue_index) for queue_index in range(len(queues))]
        while turns:
            accepted_count, queue_index = heapq.heappop(turns)
            for position in itertools.filterfalse(offered.__contains__, iterators[queue_index]):
                offered.add(position)
                is_accepted = try_accept(position)
                yield Pick(position, queues[queue_index].subtask), is_accepted
                if is_accepted:
                    heapq.heappush(turns, (accepted_count + 1, queue_index))
                    break
