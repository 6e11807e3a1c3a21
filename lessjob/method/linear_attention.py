"""Qwen 3.5's linear attention block, split around its delta rule kernel, which can't be traced.

transformers' own forward pass convolves with the channels first, so a compiled graph would transpose the
widest tensor of the block twice in each direction. `preflight.check_compiled_pass` compares the two.
"""

import sys
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

DELTA_RULE = "torch_chunk_gated_delta_rule"  # transformers dispatches it to flash-linear-attention

_MIXER_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


def is_delta_rule_block(block: nn.Module) -> bool:
    mixer: Any = getattr(block, "linear_attn", None)
    return type(mixer).__name__ in _MIXER_CLASSES and mixer.activation == "silu"


def has_untraceable_kernel(block: nn.Module) -> bool:
    """Return whether it has another kind of linear attention, which this module can't split."""
    return hasattr(block, "linear_attn") and not is_delta_rule_block(block)


def compute_kernel_inputs(block: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """Return the kernel's query, key, value, log decay and beta, and then the output gate."""
    mixer, x = block.linear_attn, block.input_layernorm(hidden)
    sizes = [mixer.key_dim, mixer.key_dim, mixer.value_dim]
    head_counts = [mixer.num_k_heads, mixer.num_k_heads, mixer.num_v_heads]
    mixed = _convolve_causally(mixer.in_proj_qkv(x), mixer.conv1d.weight.squeeze(1))
    query, key, value = (
        functional.silu(part).to(x.dtype).unflatten(-1, (head_count, -1))
        for part, head_count in zip(mixed.split(sizes, -1), head_counts, strict=True)
    )
    log_decay = -mixer.A_log.float().exp() * functional.softplus(mixer.in_proj_a(x).float() + mixer.dt_bias)
    return query, key, value, log_decay, mixer.in_proj_b(x).sigmoid(), mixer.in_proj_z(x)


def _convolve_causally(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve [rows, positions, channels] depthwise with [channels, taps], as a sum of shifted products."""
    tap_count, length = weight.shape[1], x.shape[1]
    padded = functional.pad(x, (0, 0, tap_count - 1, 0))
    products = [padded[:, tap : tap + length].float() * weight[:, tap] for tap in range(tap_count)]
    return sum(products[1:], products[0])


def run_kernel(
    block: nn.Module, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    kernel = getattr(sys.modules[type(block).__module__], DELTA_RULE)
    attended: Tensor = kernel(query, key, value, g=log_decay, beta=beta, use_qk_l2norm_in_kernel=True)[0]
    return attended.contiguous()


def finish_block(block: Any, hidden: Tensor, attended: Tensor, gate: Tensor) -> Tensor:
    """Apply the gated norm, the output projection and the MLP."""
    mixer = block.linear_attn
    gated = mixer.norm(attended.reshape(-1, mixer.head_v_dim), gate.reshape(-1, mixer.head_v_dim))
    hidden = hidden + mixer.out_proj(gated.reshape(*hidden.shape[:2], mixer.value_dim))
    output: Tensor = hidden + block.mlp(block.post_attention_layernorm(hidden))
    return output
