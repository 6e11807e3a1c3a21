"""A row's two features: its gradient, reweighted by Adam's moments and sketched, a parameter at a time.

              pool row                                          target row
    infadam   (0.9 m + 0.1 g) / √(0.999 v + 0.001 g² + 1e-8)    g
    whitened  g / (√v̂ + 1e-8), or 0 where v is 0                the same

A pair's g is that of its chosen side's summed loss less its rejected side's, which is DPO's direction, over
the mean of their lengths. Its `infadam` has no 0.9 m, which the two sides share.

A change to these formulas needs a new `FORMULA` in run/settings.py.
"""

from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lessjob.errors import ModelError
from lessjob.job.ranking import Features
from lessjob.method.activations import LowerHalf
from lessjob.method.batching import Row, sides_of
from lessjob.method.checkpoint import EPSILON, Checkpoint
from lessjob.method.compilation import compile_function, mark_rows_dynamic
from lessjob.method.devices import Download, upload_array
from lessjob.method.gradients import RowGradients
from lessjob.method.influence import FORMULAS
from lessjob.method.memory import Batcher
from lessjob.method.network import Network
from lessjob.method.preflight import check_compiled_pass
from lessjob.method.sketch import Sketch

Batch = dict[str, NDArray[np.float32]]  # [rows, dim] for each method


class Formulas:
    """One parameter's formulas, with all that is the same for every row worked out, signs included."""

    def __init__(
        self, name: str, parameter: Tensor, checkpoint: Checkpoint, sketch: Sketch, pool: bool
    ) -> None:
        self.betas = checkpoint.betas
        m, v = (moment.flatten() for moment in checkpoint.moments(name, parameter))
        self.signs, self.shift = sketch.signs(name, parameter), sketch.shift(name)
        root = (v / (1 - self.betas[1] ** checkpoint.step)).sqrt()
        self.whitening = torch.where(v > 0, self.signs / (root + EPSILON), 0)
        self.adam = (self.betas[0] * m * self.signs, self.betas[1] * v + EPSILON) if pool else None

    def infadam(self, g: Tensor, is_single: Tensor | None) -> Tensor:
        """`is_single` is [rows, 1], and 0 for pairs. It is None if there are none."""
        if self.adam is None:
            return g * self.signs
        momentum = self.adam[0] if is_single is None else self.adam[0] * is_single
        return torch.addcmul(momentum, g, self.signs, value=1 - self.betas[0]).mul_(self._inverse_root(g))

    def slope(self, method: str, g: Tensor) -> Tensor:
        """What a pool row's g is multiplied by. `infadam` then adds the momentum."""
        return (
            self.whitening
            if method == "whitened"
            else (1 - self.betas[0]) * self.signs * self._inverse_root(g)
        )

    def _inverse_root(self, g: Tensor) -> Tensor:
        assert self.adam is not None
        return torch.addcmul(self.adam[1], g, g, value=1 - self.betas[1]).rsqrt_()

    def whiten_(self, g: Tensor) -> Tensor:
        return g.mul_(self.whitening)


def mixing(batch: Sequence[Row]) -> Tensor:
    """[rows, sides]: from the gradients of the sides' mean losses to each row's g."""
    weights = []
    for row in batch:
        counts = [int(side.mask.sum()) for side in row.sides]
        signed = [
            sign * count * len(counts) / sum(counts) for sign, count in zip((1, -1), counts, strict=False)
        ]
        weights.append(torch.tensor([signed]))
    matrix: Tensor = torch.block_diag(*weights)
    return matrix


class StateReader(Protocol):
    """Takes what `activations` needs from the gradient pass's own forward pass."""

    half: LowerHalf  # of the same model, and below its adapter

    def read_batch(self, batch: Sequence[Row], hidden: Tensor) -> None:
        """`hidden` is the output of `half` for the batch's sides: [sides, positions, width]."""


class PendingFeatures(NamedTuple):
    """A batch's features, which the device may still be computing."""

    batch: Sequence[Row]
    methods: Sequence[str]
    download: Download  # of each device's share: [methods, rows, dim]

    def wait_for_features(self) -> Batch:
        values = np.sum([share.numpy() for share in self.download.wait_for_tensors()], 0)
        is_usable = (np.isfinite(values).all(-1) & values.any(-1)).all(0)
        if not is_usable.all():
            raise ModelError(
                f"Row {self.batch[is_usable.argmin()].id} has a zero or non-finite feature, so it can't "
                "be scored. Check the model's weights, or take this row out."
            )
        return dict(zip(self.methods, values, strict=True))


def _fold_gradients(
    g: Tensor, formulas: Formulas, methods: Sequence[str], sketch: Sketch, is_single: Tensor | None
) -> list[Tensor]:
    """Apply each method's formula to one parameter's gradients, [rows, size], and fold the result."""
    g = g.float()
    return [
        sketch.fold_values(formulas.whiten_(g) if method == "whitened" else formulas.infadam(g, is_single))
        for method in methods
    ]


class Featurer:
    """Makes features at one checkpoint, whose adapter it gives the network."""

    def __init__(
        self,
        network: Network,
        checkpoint: Checkpoint,
        spec: Features,
        *,
        pool: bool,
        methods: Sequence[str] = FORMULAS,
    ) -> None:
        self.methods = sorted(methods)  # `whitened` is last, as it overwrites the gradient
        network.adapter.load(checkpoint.adapter)
        parameters = network.adapter.parameters
        self.sketch = Sketch(spec.dim, spec.seed, max(parameter.numel() for parameter in parameters.values()))
        self.formulas = {
            name: Formulas(name, p, checkpoint, self.sketch, pool and "infadam" in methods)
            for name, p in parameters.items()
        }
        self._devices = sorted({parameter.device for parameter in parameters.values()}, key=str)

    def launch_batch(self, gradients: RowGradients, batch: Sequence[Row]) -> PendingFeatures:
        """Queue the kernels that compute the features of `batch`, without waiting for them."""
        sketch, is_compiled = self.sketch, gradients.network.is_compiled
        fold_gradients = compile_function(_fold_gradients, dynamic=False) if is_compiled else _fold_gradients
        totals = {
            device: sketch.zeros(len(self.methods), len(batch), device=device) for device in self._devices
        }
        weights, is_single = {}, {}
        if any(row.rejected for row in batch):
            weights = {device: upload_array(mixing(batch).numpy(), device) for device in self._devices}
            is_single = {device: (matrix >= 0).all(1, keepdim=True) for device, matrix in weights.items()}

        def receive(name: str, g: Tensor) -> None:
            formulas, row_flags = self.formulas[name], is_single.get(g.device)
            if weights:
                g = weights[g.device] @ g.float()
            if is_compiled:
                mark_rows_dynamic(g, row_flags)
            folded = fold_gradients(g, formulas, self.methods, sketch, row_flags)
            for total, values in zip(totals[g.device], folded, strict=True):
                sketch.add_folded(total, formulas.shift, values)

        gradients(sides_of(batch), receive)
        return PendingFeatures(batch, self.methods, Download([*map(sketch.finish, totals.values())]))


def features(
    network: Network,
    checkpoint: Checkpoint,
    spec: Features,
    rows: Sequence[Row],
    *,
    pool: bool,
    methods: Sequence[str] = FORMULAS,
    state_reader: StateReader | None = None,
) -> Generator[Batch, None, None]:
    """The features of `rows`, in order, a batch at a time. Rows sorted by length pad the least.

    `state_reader` is given each batch's states before its features are yielded.
    """
    featurer = Featurer(network, checkpoint, spec, pool=pool, methods=methods)
    del checkpoint  # 3.8 GB at 27B parameters

    def launch_batch_at(start: int) -> tuple[PendingFeatures, list[Tensor]]:
        with ExitStack() as stack:
            outputs = stack.enter_context(state_reader.half.capture_outputs()) if state_reader else []
            return featurer.launch_batch(gradients, batcher.batch_at(rows, start)), outputs

    def finish_batch(launched: PendingFeatures, outputs: list[Tensor]) -> Batch:
        values = launched.wait_for_features()
        if state_reader:
            state_reader.read_batch(launched.batch, outputs[0])
        return values

    def compute_last_features(batch: Sequence[Row]) -> list[Tensor]:
        download = featurer.launch_batch(gradients, batch).download
        return [feature for share in download.wait_for_tensors() for feature in share[:, -1]]

    # A GPU works on the next batch while the caller stores this one.
    max_pending = 1 if network.device.type == "cuda" else 0
    pending: deque[tuple[PendingFeatures, list[Tensor]]] = deque()
    with RowGradients(network) as gradients:
        check_compiled_pass(network, (pool, *methods), compute_last_features, rows[0], is_per_row=True)
        batcher, start = Batcher(network), 0
        while start < len(rows):
            pending.append(batcher.retrying(partial(launch_batch_at, start)))
            start += len(pending[-1][0].batch)
            while len(pending) > (max_pending if start < len(rows) else 0):
                yield finish_batch(*pending.popleft())
