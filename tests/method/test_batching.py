import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lessjob.method.batching import Row, batch_at, padded_size, shard, shard_size

lengths = st.lists(st.integers(2, 3000), min_size=1, max_size=150)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)


@seeded
@given(lengths, st.integers(1, 4096))
def test_padded_batches_keep_to_the_budget_and_to_the_order(lengths, budget):
    rows = [
        Row(str(n), np.empty(length, np.int32), np.empty(length, bool)) for n, length in enumerate(lengths)
    ]
    taken = []
    while len(taken) < len(rows):
        batch = batch_at(rows, len(taken), budget)
        assert len(batch) == 1 or padded_size(batch) <= budget
        taken += [row.id for row in batch]
    assert taken == [row.id for row in rows]


@seeded
@given(lengths, st.integers(1, 9))
def test_shards_hold_each_row_once_and_about_the_same_tokens(lengths, count):
    shards = [shard(lengths, index, count) for index in range(count)]
    assert sorted(np.concatenate(shards)) == list(range(len(lengths)))
    assert list(map(len, shards)) == [shard_size(len(lengths), index, count) for index in range(count)]
    tokens = [sum(lengths[position] for position in positions) for positions in shards]
    assert max(tokens) - min(tokens) <= max(lengths)
