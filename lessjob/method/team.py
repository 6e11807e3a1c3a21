"""Data parallelism, for processes that the local runner or `accelerate launch` started together.

The leader alone has the optimiser and the store. For each step it sends out its adapter and the rows,
and gets back the sum of everyone's gradients. Followers keep no state, so they can't fall out of step
with a leader that resumes.
"""

import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast, broadcast_object_list, reduce
from torch import Tensor

_PATIENCE = timedelta(hours=6)  # followers wait in a collective while the leader uploads or resumes


class Team:
    def __init__(self) -> None:
        self.size, self.rank = 1, 0
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            state = PartialState(cpu=not torch.cuda.is_available(), timeout=_PATIENCE)
            self.size, self.rank = state.num_processes, state.process_index

    def tell(self, order: Any) -> None:
        """Send the followers an order. None dismisses them."""
        if self.size > 1:
            broadcast_object_list([order])

    def orders(self) -> Iterator[Any]:
        while (order := broadcast_object_list([None])[0]) is not None:
            yield order

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                broadcast(tensor.detach())

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                tensor.copy_(reduce(tensor, "sum"))
