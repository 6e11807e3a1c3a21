"""Every row's own gradient, from one backward pass over a batch.

Rows don't interact, so in the backward pass of the sum of their losses, the slice of a layer's output
gradient that belongs to a row is that row's alone. With the layer's input x and output gradient d,

    ∂A = (d B)ᵀ x        ∂B = dᵀ (x Aᵀ)

where the products run over that row's positions. Autograd returns them as the gradient of a *sink*, a
[rows, size] input that the layer ignores, so a block has no side effects and compiles as one graph. A hook on
each sink passes its gradient on as soon as it is made, and then frees it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lessjob.errors import ModelError
from lessjob.method.batching import Row
from lessjob.method.lora import LoraLayer
from lessjob.method.memory import Batcher
from lessjob.method.network import Network
from lessjob.method.products import linear

# Adding the adapter into a copy of the weights saves two of a layer's eight products. It is done for
# small fp32 models only: the copy takes memory, and in bf16 the sum would round the adapter away.
MERGE_UP_TO_BYTES = 2 << 30

# Takes a parameter's name and its gradient for each row, [rows, size] in the model's dtype, which it may
# overwrite.
Receiver = Callable[[str, Tensor], None]
# Takes its name and the gradient's two factors, each [rows, positions, ·]. Only an eager pass calls it.
Watcher = Callable[[str, Tensor, Tensor], None]


class RowGradients:
    """While this is open, the network gives per-row gradients, at the adapter that it had on opening."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.watch: Watcher | None = None
        self._receive: Receiver = lambda *_: None
        self._layers: list[_PerRowLayer] = []
        self._row_count = self._position_count = 0  # of the batch in flight
        self._pending_layers: set[str] = set()

    def __enter__(self) -> "RowGradients":
        layers = self.network.adapter.layers
        size = sum(layer.weight.nbytes for layer in layers)
        merge = all(layer.weight.dtype == torch.float32 for layer in layers) and size <= MERGE_UP_TO_BYTES
        self._layers = [_PerRowLayer(layer, merge, partial(self._inspect_factors, layer)) for layer in layers]
        self._row_count = 0
        for layer, per_row_layer in zip(layers, self._layers, strict=True):
            layer.override = per_row_layer
        self._create_sinks(1)
        return self

    def __exit__(self, *_: object) -> None:
        self._layers, self._receive = [], lambda *_: None
        for layer in self.network.adapter.layers:
            layer.override = None

    def __call__(self, batch: Sequence[Row], receive: Receiver) -> None:
        self._receive, self._position_count = receive, max(map(len, batch))
        self._pending_layers = {layer.name for layer in self.network.adapter.layers}
        self._create_sinks(len(batch))
        self.network.losses(batch, backward=True)

    def _create_sinks(self, row_count: int) -> None:
        def create_sink(name: str, weight: Tensor) -> Tensor:
            sink = weight.new_empty(()).expand(row_count, weight.numel()).detach().requires_grad_()
            sink.register_post_accumulate_grad_hook(partial(self._drain_sink, name))
            return sink

        if row_count != self._row_count:
            self._row_count = row_count
            for per_row in self._layers:
                per_row.a_sink = create_sink(per_row.layer.a_name, per_row.a)
                per_row.b_sink = create_sink(per_row.layer.b_name, per_row.b)

    def _drain_sink(self, name: str, sink: Tensor) -> None:
        gradient, sink.grad = sink.grad, None
        assert gradient is not None
        self._receive(name, gradient)

    def _inspect_factors(self, layer: LoraLayer, factors: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Check that the layer saw every token once, and pass its gradients' factors to `watch`."""
        shape = (self._row_count, self._position_count, -1)
        if len(factors[0][0]) != shape[0] * shape[1] or layer.name not in self._pending_layers:
            raise ModelError(
                f"{layer.name} doesn't see every token exactly once, so its gradient can't be split by row. "
                "Leave it out of lora.targetModules."
            )
        self._pending_layers.remove(layer.name)
        if self.watch:
            for name, (left, right) in zip((layer.a_name, layer.b_name), factors, strict=True):
                self.watch(name, left.reshape(shape), right.reshape(shape))


def mean_squares(network: Network, rows: Sequence[Row]) -> dict[str, Tensor]:
    """For each parameter, the mean over `rows` of the square of a row's gradient."""
    parameters = network.adapter.parameters

    def add_up() -> dict[str, Tensor]:
        sums = {name: torch.zeros_like(parameter).flatten() for name, parameter in parameters.items()}

        def receive(name: str, g: Tensor) -> None:
            sums[name] += g.float().square_().sum(0)

        for batch in batcher.batches(rows):
            gradients(batch, receive)
        return {name: (total / len(rows)).view_as(parameters[name]).cpu() for name, total in sums.items()}

    with RowGradients(network) as gradients:
        batcher = Batcher(network)
        return batcher.retrying(add_up)


class _PerRowLayer:
    """Replaces a `LoraLayer`'s forward pass."""

    @torch.no_grad()
    def __init__(self, layer: LoraLayer, merge: bool, inspect_factors: Callable[..., None]) -> None:
        self.layer, self.inspect_factors = layer, inspect_factors
        # As parameters, their sizes are constants of a compiled graph.
        self.a, self.b = (nn.Parameter(p.to(layer.dtype), requires_grad=False) for p in (layer.a, layer.b))
        self.merged_weight = None
        if merge:
            merged_weight = torch.addmm(layer.weight, self.b, self.a, alpha=layer.scale)
            self.merged_weight = nn.Parameter(merged_weight, requires_grad=False)
        self.a_sink = self.b_sink = torch.empty(0)

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = _PerRowFunction.apply(x, self.a_sink, self.b_sink, self)  # type: ignore[no-untyped-call]
        return y + self.layer.base(x) if self.layer.is_quantised else y

    def compute_output(self, x: Tensor, low_rank: Tensor) -> Tensor:
        """A quantised base layer is left out, here and in `compute_input_gradient`."""
        if self.merged_weight is not None:
            return linear(x, self.merged_weight, self.layer.bias)
        if self.layer.is_quantised:
            return linear(low_rank, self.b)
        return linear(x, self.layer.weight, self.layer.bias).addmm_(low_rank, self.b.T)

    def compute_input_gradient(self, d: Tensor, d_low_rank: Tensor) -> Tensor:
        if self.merged_weight is not None:
            return linear(d, self.merged_weight.T)
        if self.layer.is_quantised:
            return linear(d_low_rank, self.a.T)
        return linear(d, self.layer.weight.T).addmm_(d_low_rank, self.a)


class _PerRowFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a_sink: Tensor, _b_sink: Tensor, per_row: _PerRowLayer) -> Tensor:
        low_rank = linear(x, per_row.a) * per_row.layer.scale  # [tokens, r]
        ctx.per_row, ctx.row_count = per_row, a_sink.shape[0]
        ctx.save_for_backward(x, low_rank)
        return per_row.compute_output(x, low_rank)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        (d,), (x, low_rank), per_row = output_gradients, ctx.saved_tensors, ctx.per_row
        d_low_rank = linear(d, per_row.b.T) * per_row.layer.scale
        factors = [(d_low_rank, x), (d, low_rank)]
        if not torch.compiler.is_compiling():
            per_row.inspect_factors(factors)
        shape = (ctx.row_count, x.shape[0] // ctx.row_count)
        a_gradient, b_gradient = (
            torch.bmm(left.unflatten(0, shape).mT, right.unflatten(0, shape)).flatten(1)
            for left, right in factors
        )
        d_x = per_row.compute_input_gradient(d, d_low_rank) if ctx.needs_input_grad[0] else None
        return d_x, a_gradient, b_gradient, None
