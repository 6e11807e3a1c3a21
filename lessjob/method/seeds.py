"""Random numbers that are the same on every device and library version, with one stream per purpose."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

Label = str | int


def random_bytes(count: int, seed: int, *purpose: Label) -> bytes:
    """A longer draw from a stream starts with every shorter one."""
    return hashlib.shake_256(json.dumps([seed, *purpose]).encode()).digest(count)


def random_integers(count: int, seed: int, *purpose: Label) -> NDArray[np.int64]:
    """Uniform on [0, 2⁶²), so that the sum of two doesn't overflow."""
    return np.asarray(np.frombuffer(random_bytes(8 * count, seed, *purpose), "<u8") >> 2, np.int64)


def random_integer(seed: int, *purpose: Label) -> int:
    return int(random_integers(1, seed, *purpose)[0])


def permutation(count: int, seed: int, *purpose: Label) -> NDArray[np.intp]:
    return np.argsort(random_integers(count, seed, *purpose), kind="stable")
