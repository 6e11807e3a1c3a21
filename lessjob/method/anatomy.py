"""The parts of a language model that lessjob runs by themselves: its decoder, its blocks and its head."""

from collections.abc import Sequence, Sized
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel, masking_utils
from transformers.modeling_layers import GradientCheckpointingLayer

_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """What turns tokens into the states that the head reads.

    It is the innermost model that holds the embeddings. `get_decoder` can give a wrapper, head and all.
    """
    embeddings = (outer := model.get_decoder()).get_input_embeddings()
    holders = (m for m in outer.modules() if isinstance(m, PreTrainedModel) and embeddings in m.modules())
    return [*holders][-1]


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    """The language model's blocks, from the bottom up."""
    return [
        module for module in decoder_of(model).modules() if isinstance(module, GradientCheckpointingLayer)
    ]


def half_of(blocks: Sized) -> int:
    return max(1, len(blocks) // 2)


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def positions_up_to(model: PreTrainedModel, most: int) -> int:
    """The length of a made-up row. Some models have no position past a limit."""
    return min(most, getattr(model.config.get_text_config(), "max_position_embeddings", None) or most)


def logits_from(config: Any, products: Tensor) -> Tensor:
    """From the head's output, scaled and capped as the model's own forward pass would."""
    factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", 1)
    if (factor := factor / getattr(config, "logits_scaling", 1)) != 1:
        products = products * factor
    if cap := next(filter(None, (getattr(config, name, None) for name in _CAPS)), None):
        products = torch.tanh(products / cap) * cap
    return products


class Decoder:
    """Runs a batch so that no row depends on the others."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._module = decoder_of(model)
        self.device = device_of(self._module.get_input_embeddings())
        self._by_length = [module for module in self._module.modules() if _goes_by_length(module)]

    def __call__(self, tokens: Tensor, lengths: Sequence[int]) -> Tensor:
        """`lengths` are those of the whole rows, before they were padded."""
        with ExitStack() as hooks:
            # Rows are never packed. transformers would wait for the GPU in order to find that out.
            hooks.enter_context(patch.object(masking_utils, "find_packed_sequence_indices", lambda _: None))
            for rotary in self._by_length:
                hooks.enter_context(rotary.register_forward_hook(partial(_by_row, lengths), with_kwargs=True))
            # Padding is on the right, where no real token can see it, so there is no attention mask. That
            # keeps attention on its fastest kernel, and is exact for linear attention too.
            hidden: Tensor = self._module(input_ids=tokens.to(self.device), use_cache=False).last_hidden_state
        return hidden


def _goes_by_length(module: nn.Module) -> bool:
    """LongRoPE and dynamic RoPE choose their frequencies by the longest row of a batch."""
    kinds = str(getattr(module, "rope_type", ""))  # one, or a mapping with one for each type of layer
    return "longrope" in kinds or "dynamic" in kinds


def _by_row(
    lengths: Sequence[int], rotary: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> tuple[Tensor, ...]:
    """The cosines and sines that each row would get alone."""
    x, width, rest = args[0], output[0].shape[-2], {k: v for k, v in kwargs.items() if k != "position_ids"}

    def at(length: int) -> list[Tensor]:
        tables = rotary.forward(x, torch.arange(length, device=x.device)[None], *args[2:], **rest)
        return [functional.pad(table, (0, 0, 0, width - length)) for table in tables]

    def alone(length: int) -> list[Tensor]:
        at(1)  # dynamic RoPE remembers the longest row that it has seen, until it is shown a short one
        return at(length)

    return tuple(torch.cat(tables) for tables in zip(*map(alone, lengths), strict=True))
