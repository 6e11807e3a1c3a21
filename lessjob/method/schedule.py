"""Which rows each training step sees, and at what learning rate."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from lessjob.job.ranking import Warmup
from lessjob.method.seeds import permutation


def share(fraction: float, count: int) -> int:
    """⌊fraction × count⌋ for the fraction as it was typed: 0.29 of 100 is 29, though the floats give 28."""
    return math.floor(Fraction(str(fraction)) * count)


def warmup_size(pool_size: int, recipe: Warmup) -> int:
    return min(pool_size, max(recipe.batch_size, share(recipe.fraction, pool_size)))


def count_warmup_tokens(pool_token_count: int, recipe: Warmup) -> int:
    """Estimate the tokens of all its epochs."""
    return share(recipe.fraction, pool_token_count) * recipe.epochs


def warmup_sample(pool_size: int, recipe: Warmup, seed: int) -> NDArray[np.intp]:
    """The positions in the pool of the rows that the warmup trains on."""
    return np.sort(permutation(pool_size, seed, "warmup sample")[: warmup_size(pool_size, recipe)])


@dataclass(frozen=True)
class Schedule:
    """Steps count from 0, and epochs from 1."""

    rows: int
    recipe: Warmup

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.recipe.batch_size)

    @property
    def steps(self) -> int:
        return self.steps_per_epoch * self.recipe.epochs

    def lr(self, step: int) -> float:
        rise = max(1, share(self.recipe.warmup_ratio, self.steps))
        if step < rise:
            return self.recipe.lr * (step + 1) / rise
        return self.recipe.lr * (1 + math.cos(math.pi * (step - rise) / (self.steps - rise))) / 2

    def mean_lr(self, epoch: int) -> float:
        """η: the weight of this epoch's checkpoint in every score."""
        steps = range((epoch - 1) * self.steps_per_epoch, epoch * self.steps_per_epoch)
        return math.fsum(map(self.lr, steps)) / len(steps)

    def batch(self, step: int, seed: int) -> NDArray[np.intp]:
        """The positions of a step's rows."""
        epochs_done, within = divmod(step, self.steps_per_epoch)
        order = permutation(self.rows, seed, "training order", epochs_done)
        return order[within * self.recipe.batch_size :][: self.recipe.batch_size]
