import numpy as np
import pytest

from lessjob.job.ranking import Warmup
from lessjob.method.schedule import Schedule, warmup_sample, warmup_size
from lessjob.method.seeds import permutation


def test_the_default_recipe_gives_the_reference_runs_learning_rates():
    schedule = Schedule(warmup_size(2203, Warmup()), Warmup())
    assert (schedule.rows, schedule.steps) == (220, 56)
    etas = [f"{schedule.mean_lr(epoch):.3e}" for epoch in (1, 2, 3, 4)]
    assert etas == ["9.344e-05", "7.308e-05", "3.470e-05", "5.921e-06"]


@pytest.mark.parametrize(
    ("pool", "fraction", "size"), [(180, 0.1, 18), (50, 0.1, 16), (5, 0.1, 5), (100, 0.29, 29)]
)
def test_the_sample_is_the_fraction_but_at_least_a_batch(pool, fraction, size):
    assert len(set(warmup_sample(pool, Warmup(fraction=fraction), 0))) == size


def test_a_single_step_runs_at_the_full_rate():
    assert Schedule(3, Warmup(epochs=1)).mean_lr(1) == 1e-4


def test_each_epoch_sees_every_row_once_in_a_new_order():
    schedule = Schedule(40, Warmup())
    first, second = (
        np.concatenate([schedule.batch(s, 0) for s in steps]) for steps in (range(3), range(3, 6))
    )
    assert sorted(first) == sorted(second) == list(range(40))
    assert list(first) != list(second)


def test_draws_with_one_seed_and_different_purposes_are_unrelated():
    sample, other = warmup_sample(2203, Warmup(), 0), permutation(2203, 0, "another purpose")[:220]
    assert len(np.intersect1d(sample, other)) < 45  # 22 by chance
