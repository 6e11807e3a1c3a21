"""The count sketch. Its buckets and signs are part of the stored format.

Coordinate i of the parameter called `name` is added

    with the sign   tape[start(name) + i]
    to the bucket   (shift(name) + i mod p) mod dim

where the tape is one stream of random signs that all parameters share, and p is the largest prime up
to `dim`. So sketching is a multiplication by a slice of the tape and a sum over blocks of p, with no
table of indices and no scatter. The prime matters: layer widths often divide `dim`, and folding by
`dim` itself would pile a weight column's entries, which are large together, into the same few buckets.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lessjob.method.seeds import random_bytes, random_integer

_STARTS = 1 << 20


class Sketch:
    def __init__(self, dim: int, seed: int, largest: int) -> None:
        """`largest` is the size of the largest parameter. It has no effect on any bucket or sign."""
        self.dim, self._seed = dim, seed
        self._period = next(p for p in range(dim, 1, -1) if all(p % f for f in range(2, math.isqrt(p) + 1)))
        stream = np.frombuffer(random_bytes((_STARTS + largest) // 8 + 1, seed, "sketch signs"), np.uint8)
        self._tapes = {torch.device("cpu"): 1 - 2 * torch.from_numpy(np.unpackbits(stream)).float()}

    def signs(self, name: str, parameter: Tensor) -> Tensor:
        """One per coordinate, as a view of the tape."""
        if parameter.device not in self._tapes:
            self._tapes[parameter.device] = self._tapes[torch.device("cpu")].to(parameter.device)
        start = random_integer(self._seed, "sketch start", name) % _STARTS
        return self._tapes[parameter.device][start : start + parameter.numel()]

    def shift(self, name: str) -> int:
        return random_integer(self._seed, "sketch shift", name) % self.dim

    def zeros(self, *shape: int, device: torch.device) -> Tensor:
        """Totals for `add_folded`. They are twice the sketch's width, so a shifted block needn't wrap."""
        return torch.zeros(*shape, 2 * self.dim, device=device)

    def fold_values(self, signed: Tensor) -> Tensor:
        """Sum one parameter's values, [..., size] and already multiplied by their signs, in blocks of p.

        It may overwrite `signed`.
        """
        block_count, remainder = divmod(signed.shape[-1], self._period)
        if not block_count:
            return signed
        if torch.compiler.is_compiling():  # the padding is then only a mask on the kernel's loads
            padded = functional.pad(signed, (0, self._period - remainder))
            return torch.unflatten(padded, -1, (block_count + 1, self._period)).sum(-2)
        blocks, tail = signed.split([block_count * self._period, remainder], -1)
        folded: Tensor = blocks.unflatten(-1, (block_count, -1)).sum(-2) if block_count > 1 else blocks
        folded[..., :remainder].add_(tail)
        return folded

    def add_folded(self, totals: Tensor, shift: int, folded: Tensor) -> None:
        totals.narrow(-1, shift, folded.shape[-1]).add_(folded)

    def spread(self, vector: Tensor, shift: int, size: int) -> Tensor:
        """The sketch's transpose: for each of a parameter's coordinates, its bucket's value in `vector`."""
        return vector.roll(-shift)[: self._period].repeat(-(-size // self._period))[:size]

    def finish(self, totals: Tensor) -> Tensor:
        return totals[..., : self.dim] + totals[..., self.dim :]
