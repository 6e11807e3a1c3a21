"""Run a model's blocks through `torch.compile`, which fuses the kernels between their matrix products.

Blocks of one class share their graphs, and the row count and length are symbolic, so a model compiles a few
graphs for batches of one row, and a few for all others. The compiled functions are the ones that run eagerly,
except for linear attention's block.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from lessjob.errors import LessjobError, one_line
from lessjob.log import log
from lessjob.method import linear_attention
from lessjob.method.anatomy import device_of
from lessjob.method.devices import is_out_of_memory

BACKEND = "inductor"
DEVICE_TYPES = ("cuda",)  # on a CPU, matrix products dominate, so fusion gains 3%

# A pass of this many FLOPs takes an H200 over three minutes eagerly. A smaller one can't repay a compilation.
MIN_FLOPS = 6e16

_MAX_GRAPHS = 32  # for each function. Past this, the pass runs eagerly.

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Compilable:
    """A model whose passes can run compiled blocks, and whether they do."""

    def __init__(
        self, forward_blocks: Sequence[nn.Module], backward_blocks: Sequence[nn.Module] = ()
    ) -> None:
        self.is_compiled = self._has_warned = False
        self.checked_passes: set[Hashable] = set()  # see `preflight.check_compiled_pass`
        blocks = [*forward_blocks, *backward_blocks]
        self._flops_per_token = 2 * sum(weight.numel() for block in blocks for weight in block.parameters())
        devices = set(map(device_of, blocks))  # accelerate's hooks move a spread model's inputs
        self._obstacle: str | None = None  # why it can't compile
        self._is_device_supported = all(device.type in DEVICE_TYPES for device in devices)
        if len(devices) > 1:
            self._obstacle = "its blocks are on several GPUs"
        elif any(map(linear_attention.has_untraceable_kernel, blocks)):
            self._obstacle = "its linear attention can't be traced"

    def configure_compilation(self, token_count: int) -> None:
        """Compile the next passes if they have enough tokens, in all, to repay the time that it takes."""
        self.is_compiled = self._is_device_supported and self._flops_per_token * token_count >= MIN_FLOPS
        if self.is_compiled and self._obstacle:
            self.disable_compilation(self._obstacle)

    def disable_compilation(self, reason: str) -> None:
        if not self._has_warned:
            log.warning("this model runs eagerly, without torch.compile", reason=reason)
        self._has_warned = True
        self.is_compiled, self._obstacle = False, reason

    def recover_from_compile_error(self, error: Exception) -> bool:
        """If compiled code may have caused `error`, disable it and return True: the work can run eagerly."""
        is_other_cause = isinstance(error, LessjobError | torch.AcceleratorError) or is_out_of_memory(error)
        if is_recoverable := self.is_compiled and not is_other_cause:
            self.disable_compilation(one_line(error))
        return is_recoverable


@functools.cache
def compile_function(
    function: Callable[Parameters, Result], *, dynamic: bool = True
) -> Callable[Parameters, Result]:
    """Compile `function` as one graph. With `dynamic`, all sizes but those of parameters are symbolic."""
    import torch._dynamo
    from torch.fx.experimental import _config as shape_config

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=BACKEND)

    def call_compiled(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with (
            torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS, specialize_float=True),
            # Otherwise sizes that happen to be equal in the first batch would have to be equal in all.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return compiled(*args, **kwargs)

    return call_compiled


def mark_rows_dynamic(*tensors: torch.Tensor | None) -> None:
    """Make the first size of each tensor symbolic, for a function that is compiled without `dynamic`."""
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)


def run_compiled_block(block: nn.Module, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return what `block.forward` does, from compiled code."""
    if not linear_attention.is_delta_rule_block(block):
        return compile_function(_run_block)(block, hidden, *args, **kwargs)
    *kernel_inputs, gate = compile_function(linear_attention.compute_kernel_inputs)(block, hidden)
    attended = linear_attention.run_kernel(block, *kernel_inputs)
    return compile_function(linear_attention.finish_block)(block, hidden, attended, gate)


def _run_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)
