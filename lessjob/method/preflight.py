"""The check before the work, on the loaded model with its real device and kernels.

A row must give the same result alone as in a batch, and with plain kernels as with fast ones. A fault in
either gives no error, only wrong scores.

In bfloat16, the rounding of a whole pass could hide a fault. So the row is also run with another batch-mate
of the same shape, and each attention kernel by itself, against its formula in float32. Rounding could also
pass for a fault, so a model is refused only after measuring how much it magnifies rounding.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from lessjob.errors import LessjobError, ModelError, one_line
from lessjob.log import log
from lessjob.method import devices
from lessjob.method.activations import LowerHalf
from lessjob.method.anatomy import decoder_of, positions_up_to
from lessjob.method.batching import Row
from lessjob.method.fp8 import Fp8Linear
from lessjob.method.gradients import RowGradients
from lessjob.method.kernels import attention_functions, kernels, plain_kernels
from lessjob.method.model import require_same_logits
from lessjob.method.network import Network

# Of the batch-mate. Triton tunes each kernel once, on the first batch that it sees, so a GPU's is long.
CPU_TOKENS, GPU_TOKENS = 32, 1024
# The relative difference that rounding may explain. docs/gpus.md has what sound models show.
TOLERANCES = {torch.float32: 0.02, torch.bfloat16: 0.5}
ROUTED_TOLERANCE = 0.2  # at least, since rounding can send a token to another expert
KERNEL_TOLERANCE = 0.05
MATE_TOLERANCE = 0.1  # the shapes are the same, and so is nearly all the rounding
NUDGE_MARGIN = 3  # some models magnify rounding, and may differ by so many times what `_nudged` does to them

_FEWEST_TOKENS = 8  # different ones. Among equal tokens, the gradients of queries and keys are all rounding.
_TF32_EPSILON = 2**-10  # a GPU's kernels round float32 as coarsely as this
_KEPT = 4096  # of each tensor's values
_GATES = {"g": -0.05, "beta": 1.0}  # linear attention's ranges. A slow decay carries state between chunks.
# Real text, since random tokens make a trained model's gradients chaotic.
_TEXT = (
    "The ferry left at seven, an hour late, because fog had closed the harbour since before dawn. Most of "
    "the passengers went below for coffee. A surveyor stayed on deck with her notebook, counting the "
    "marker buoys as they passed and comparing each with the chart. The fourth one was forty metres east "
    "of where it should have been. She told the mate, who said that it had dragged its anchor in the "
    "January storm, and that everyone who sailed there knew it. Then why, she asked, had nobody corrected "
    "the chart? He thought about this for a while. Those who know the channel never look at it, he said, "
    "and those who look at it have no way to tell that it is wrong. By noon the sun was out, and the "
    "island lay ahead of them, low and green."
)


class Differences(NamedTuple):
    """Relative ones. The first two are from the row's result alone and with fast kernels."""

    in_a_batch: float
    with_plain_kernels: float
    with_another_mate: float  # from its result in the batch
    of_one_kernel: float  # the largest in any kernel's output or gradients


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def preflight(subject: Network | LowerHalf, tokenizer: Any) -> Differences:
    """Raises unless rounding explains the differences. It leaves a network with a new adapter."""
    model, tokens = subject.model, _tokens(subject.model, tokenizer)
    tolerance = _get_tolerance(model)
    row, mate, other_mate = _create_check_rows(subject, tokens)
    is_network = isinstance(subject, Network)
    result = partial(_gradient, subject) if isinstance(subject, Network) else partial(_states, subject)
    try:
        with _noting_calls(model) as calls:
            batched = result([mate, row])
        alone, remated = result([row]), batched
        if model.dtype != torch.float32:
            remated = result([other_mate, row])
        with plain_kernels(model):
            plain = result([row])
            if max(_difference(batched, alone), _difference(plain, alone)) > tolerance:
                with _nudged(model):
                    tolerance = max(tolerance, NUDGE_MARGIN * _difference(result([row]), plain))
        singly = [
            _kernel_difference(model, call, backward=is_network) for call in calls.values() if call.args[2:]
        ]
        if isinstance(subject, Network):
            _check_logits(subject, row)
    except (LessjobError, OSError, torch.AcceleratorError):  # the last two are the node's, so another may do
        raise
    except Exception as error:
        cause = "ran out of memory" if devices.is_out_of_memory(error) else "failed"
        raise ModelError(
            f"model: {type(model).__name__} {cause} in the check before the work: {one_line(error)}"
        ) from error
    if not all(tensor.isfinite().all() for tensor in plain):
        raise ModelError("model: its results on plain text are not finite. Check the model's weights.")
    pairs = (batched, alone), (plain, alone), (remated, batched)
    found = Differences._make([*(_difference(*pair) for pair in pairs), float(np.max([0, *singly]))])
    of_mates = _get_mate_tolerance(model, tolerance)
    _require_close(model, found, "gradient" if is_network else "activations", tolerance, of_mates)
    return found


def check_compiled_pass(
    subject: Network | LowerHalf,
    pass_key: Hashable,
    compute: Callable[[Sequence[Row]], list[Tensor]],
    sample: Row,
    *,
    is_per_row: bool,
) -> None:
    """Compile a pass, and switch to eager code unless both give the same results.

    Args:
        subject: Nothing is done unless it is set to compile.
        pass_key: It identifies the pass's graphs, which are checked once.
        compute: Runs the pass on a batch.
        sample: A row of the job, whose tokens fill the batches.
        is_per_row: Whether `compute` returns the last row's results, which other rows must not affect.
    """
    if not subject.is_compiled or pass_key in subject.checked_passes:
        return
    log.info("compiling the model's blocks")
    row, mate, other_mate = _create_check_rows(subject, sample.tokens)
    if isinstance(subject, Network):
        subject.recomputed = range(len(subject.blocks))
    batches = [[mate, row], [row]]
    with patch.object(subject, "is_compiled", False):
        expected = [compute(batch) for batch in batches]
        with _nudged(subject.model):
            rounding = _difference(compute([row]), expected[-1])
    try:
        # The batch of one row is last, which leaves the layers set up as `Batcher` expects.
        with_other_mate = compute([other_mate, row]) if is_per_row else None
        actual = [compute(batch) for batch in batches]
    except Exception as error:
        if subject.recover_from_compile_error(error):
            return
        raise
    from_eager = float(np.max([*map(_difference, actual, expected)]))
    from_mate = _difference(with_other_mate, actual[0]) if with_other_mate else 0.0
    tolerance = max(_get_tolerance(subject.model), NUDGE_MARGIN * rounding)
    if from_eager <= tolerance and from_mate <= _get_mate_tolerance(subject.model, tolerance):
        subject.checked_passes.add(pass_key)
        differences = {"from_eager": from_eager, "between_batches": from_mate, "from_rounding": rounding}
        log.info("compiled blocks checked", **{name: f"{value:.1e}" for name, value in differences.items()})
    else:
        subject.disable_compilation(
            f"compiled results differ by {from_eager:.0%} from eager ones, and by {from_mate:.0%} between "
            "two batches"
        )


def check_compiled_states(half: LowerHalf, sample: Row) -> None:
    """Apply `check_compiled_pass` to the pass of `activations`."""
    check_compiled_pass(half, "states", partial(_states, half), sample, is_per_row=True)


def _get_mate_tolerance(model: PreTrainedModel, tolerance: float) -> float:
    return tolerance if _is_routed(model) else MATE_TOLERANCE


def _is_routed(model: PreTrainedModel) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def _get_tolerance(model: PreTrainedModel) -> float:
    is_fp8 = any(isinstance(module, Fp8Linear) for module in model.modules())
    return max(
        TOLERANCES[torch.bfloat16 if is_fp8 else model.dtype], ROUTED_TOLERANCE if _is_routed(model) else 0
    )


def _create_check_rows(subject: Network | LowerHalf, tokens: NDArray[np.int32]) -> tuple[Row, Row, Row]:
    """Return a row of `tokens`, repeated, and two different rows that are a little longer."""
    longer = positions_up_to(subject.model, CPU_TOKENS if subject.device.type == "cpu" else GPU_TOKENS)
    shorter = longer - max(1, min(8, longer // 4))
    mate = Row("check 1", np.resize(np.roll(tokens, len(tokens) // 2), longer), np.arange(longer) > 0)
    row = Row("check 2", np.resize(tokens, shorter), np.arange(shorter) > 0)
    return row, mate, replace(mate, tokens=np.full_like(mate.tokens, tokens[-2]))


def _tokens(model: PreTrainedModel, tokenizer: Any) -> NDArray[np.int32]:
    """Those of the text, or random ones for a vocabulary that can't spell it."""
    size = model.config.get_text_config().vocab_size
    tokens: list[int] = []
    with suppress(Exception):  # the bare one that a tokenizer raises for a word that it has no token for
        tokens = tokenizer(_TEXT, verbose=False)["input_ids"]
    if len(set(tokens[: CPU_TOKENS // 2])) < _FEWEST_TOKENS or max(tokens) >= size:
        return np.random.default_rng(0).integers(size, size=GPU_TOKENS, dtype=np.int32)
    return np.array(tokens, np.int32)


@contextmanager
def _nudged(model: PreTrainedModel) -> Iterator[None]:
    """Moves the embeddings by about their last bit, to show what rounding alone does to this model."""

    def nudge(_module: object, _inputs: object, x: Tensor) -> Tensor:
        epsilon = max(torch.finfo(x.dtype).eps, _TF32_EPSILON if x.is_cuda else 0)
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        return x + x * (epsilon * noise).to(x)

    with decoder_of(model).get_input_embeddings().register_forward_hook(nudge):
        yield


def _require_close(
    model: PreTrainedModel, found: Differences, what: str, tolerance: float, of_mates: float
) -> None:
    used = ", ".join(f"{part}: {kernel}" for part, kernel in kernels(model).items())
    if not (found.with_plain_kernels <= tolerance and found.of_one_kernel <= KERNEL_TOLERANCE):
        raise ModelError(
            f"model: its fast kernels ({used}) and plain ones differ by {found.with_plain_kernels:.0%} in a "
            f"row's {what}, and by {found.of_one_kernel:.0%} in one kernel, so the scores would be wrong. "
            "Install the versions of torch, triton and flash-linear-attention that lessjob's images have, or "
            "use another kind of GPU."
        )
    if not (found.in_a_batch <= tolerance and found.with_another_mate <= of_mates):
        change = max(found.in_a_batch, found.with_another_mate)
        raise ModelError(
            f"model: a row's {what} changes by {change:.0%} when another row shares its batch, so "
            f"the scores would be wrong. The model or a kernel ({used}) mixes rows, or looks ahead."
        )


def _states(half: LowerHalf, batch: Sequence[Row]) -> list[Tensor]:
    """The last row's, by token."""
    return list(half.forward(batch)[-1].cpu())


def _gradient(network: Network, batch: Sequence[Row]) -> list[Tensor]:
    """The last row's, by parameter."""
    found: dict[str, Tensor] = {}

    def receive(name: str, g: Tensor) -> None:
        found[name] = g[-1, :: max(1, g.shape[1] // _KEPT) | 1].to(torch.float32, copy=True)

    network.adapter.initialise(0)
    network.recomputed = range(0 if network.device.type == "cpu" else len(network.blocks))
    with RowGradients(network) as gradients:
        gradients(batch, receive)
    return [found[name].cpu() for name in sorted(found)]


@contextmanager
def _noting_calls(model: PreTrainedModel) -> Iterator[dict[Hashable, _Call]]:
    """The first call of an attention function with each set of shapes."""
    calls: dict[Hashable, _Call] = {}

    def noted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        shapes = (x.shape for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        calls.setdefault(
            (function, *shapes), _Call(function, *tree_map_only(Tensor, Tensor.detach, (args, kwargs)))
        )
        return function(*args, **kwargs)

    with ExitStack() as stack:
        for name, module in attention_functions(model).items():
            stack.enter_context(patch.object(module, name, partial(noted, getattr(module, name))))
        yield calls


def _kernel_difference(model: PreTrainedModel, call: _Call, *, backward: bool) -> float:
    """Its inputs are drawn anew, since a trained model's can make a right gradient all rounding."""
    draw = torch.Generator().manual_seed(0)
    inputs = [torch.randn(x.shape, generator=draw).to(x) / 2 for x in call.args[:3]]
    rest, kwargs = call.args[3:], call.kwargs
    gates = {name: scale for name, scale in _GATES.items() if name in kwargs}
    inputs += [
        torch.rand(kwargs[n].shape, generator=draw).to(kwargs[n]) * scale for n, scale in gates.items()
    ]

    def results(cast: Callable[[Tensor], Tensor]) -> list[Tensor]:
        given = [cast(x).detach().requires_grad_(backward) for x in inputs]
        args, options = tree_map_only(
            Tensor, lambda x: cast(x) if x.is_floating_point() else x, (rest, kwargs)
        )
        options |= dict(zip(gates, given[3:], strict=True))
        output = tree_leaves(call.function(*given[:3], *args, **options))[0]
        aim = torch.randn(output.shape, generator=draw.manual_seed(1)).to(output)
        return [
            x.float()
            for x in (output.detach(), *(torch.autograd.grad(output, given, aim) if backward else ()))
        ]

    with torch.set_grad_enabled(backward):
        fast = results(lambda x: x)
        with plain_kernels(model):
            plain = results(Tensor.float)
    return float(np.max([_difference([ours], [exact]) for ours, exact in zip(fast, plain, strict=True)]))


def _difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """The mean over the tensors, so that the large ones don't hide the others."""
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.any() or b.any()]
    return float(np.mean([float((a - b).norm() / torch.maximum(a.norm(), b.norm())) for a, b in pairs] or 0))


@torch.no_grad()
def _check_logits(network: Network, row: Row) -> None:
    tokens = torch.from_numpy(row.tokens[None, :4]).long()
    theirs = network.model(input_ids=tokens.to(network.device), use_cache=False).logits
    ours = network.logits(network.decoder(tokens, [4]))
    require_same_logits(network.model, ours.float().cpu(), theirs.float().cpu())
