"""LoRA dropout whose masks belong to a row, not to a batch or a generator's state.

A token's mask is a window into one long tape of random bits, at an offset drawn from the seed, step,
row, position and layer. So training gives the same result however a step is split among micro-batches
and GPUs, with or without recomputation, and a resume has no random state to restore. Copying a window
is also much cheaper than drawing its bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lessjob.method.devices import upload_array
from lessjob.method.seeds import random_bytes, random_integer, random_integers

_OFFSETS = 1 << 20


class MaskKey(NamedTuple):
    """What determines a row's masks, besides the layer."""

    row_id: str
    step: int
    adapter_index: int = 0


class _DeviceState:
    def __init__(self, tapes: Tensor) -> None:
        self.tapes = tapes  # [adapters, bits], in the model's dtype
        self.token_offsets = self.token_adapters = torch.empty(0)  # [tokens], of the prepared batch


class LayerDropout:
    """One layer's dropout. It differs from another layer's only in tensors, so they share compiled graphs."""

    def __init__(self, state: _DeviceState, layer_offsets: Tensor, gain: float) -> None:
        self._state, self._layer_offsets = state, layer_offsets
        self.gain = gain  # the caller applies it, to a narrower tensor

    def __call__(self, x: Tensor) -> Tensor:
        """Mask `x`, the prepared batch's input to the layer: [rows × positions, width]."""
        state = self._state
        offsets = (state.token_offsets + self._layer_offsets[state.token_adapters]) % _OFFSETS
        return x * state.tapes.unfold(1, x.shape[1], 1)[state.token_adapters, offsets]


class Dropout:
    def __init__(self, probability: float, seeds: Sequence[int], max_width: int) -> None:
        """`seeds` has one seed for each adapter that is trained."""
        self._gain, self._seeds = 1 / (1 - probability), seeds
        streams = [random_bytes(4 * (_OFFSETS + max_width), seed, "dropout tape") for seed in seeds]
        uniform = np.stack([np.frombuffer(stream, "<u4") for stream in streams]) / 2**32
        self._bits = torch.from_numpy(uniform >= probability)
        self._states: dict[torch.device, _DeviceState] = {}

    def bind_layer(self, layer_name: str, device: torch.device, dtype: torch.dtype) -> LayerDropout:
        if device not in self._states:
            self._states[device] = _DeviceState(self._bits.to(device, dtype))
        offsets = [random_integer(seed, "dropout layer", layer_name) % _OFFSETS for seed in self._seeds]
        return LayerDropout(self._states[device], torch.tensor(offsets, device=device), self._gain)

    def prepare(self, keys: Sequence[MaskKey], position_count: int) -> None:
        """Draw the offsets of the next batch, which has a row for each of `keys`."""
        draws = [
            random_integers(position_count, self._seeds[key.adapter_index], "dropout", key.step, key.row_id)
            for key in keys
        ]
        offsets = np.concatenate(draws) % _OFFSETS
        adapters = np.repeat([key.adapter_index for key in keys], position_count)
        for device, state in self._states.items():
            state.token_offsets = upload_array(offsets, device)
            state.token_adapters = upload_array(adapters, device)
