"""The real warmup and gradient passes on the meta device, with every GPU's memory counted by itself."""

import gc
import weakref
from collections import Counter
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from lessjob.job.ranking import Features
from lessjob.method import devices
from lessjob.method.anatomy import blocks_of
from lessjob.method.batching import Row
from lessjob.method.checkpoint import Checkpoint
from lessjob.method.features import features
from lessjob.method.model import skeleton
from lessjob.method.network import Network
from lessjob.method.simulation import Meter, gpu_kernels
from lessjob.method.team import Team
from lessjob.method.training import Backward, StepRows

CONTEXT = 0.7e9


class Gpus(Meter):
    """A new tensor is on the GPU of the block that is running or, between passes, on that of its inputs."""

    def __init__(self):
        super().__init__()
        self.used, self.peaks, self.running = Counter(), Counter(), None
        self._homes, self._home = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.is_meta]
        if func is torch.ops.aten._to_copy.default and inputs and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape)
        self._home = self.running
        if self.running is None:
            self._home = max((self._homes.get(x.untyped_storage(), 0) for x in inputs), default=0)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def count(self, storage, gpu=None):
        gpu = self._homes[storage] = self._home if gpu is None else gpu
        self.used[gpu] += storage.nbytes()
        self.peaks[gpu] = max(self.peaks[gpu], self.used[gpu])
        weakref.finalize(storage, self.used.subtract, {gpu: storage.nbytes()})


class Machine:
    def __init__(self, folder, lora, spread):
        model = skeleton(folder, "bfloat16")
        self.network, self.gpus = Network(model, lora), Gpus()
        homes = dict(zip(blocks_of(model), np.repeat(range(len(spread)), spread).tolist(), strict=True))
        self.network.places = [torch.device("cuda", homes[block]) for block in self.network.blocks]
        owners = {parameter: gpu for block, gpu in homes.items() for parameter in block.parameters()}
        for parameter in model.parameters():
            self.gpus.count(parameter.untyped_storage(), owners.get(parameter, 0))
        for block, gpu in homes.items():
            self._follow(block, gpu)

    def _follow(self, block, gpu):
        def enter(*_):
            self.gpus.running = gpu

        def leave(_block, _inputs, output):
            self.gpus.running = 0
            if (output := tree_leaves(output)[0]).requires_grad:
                output.register_hook(enter)

        block.register_forward_pre_hook(enter)
        block.register_forward_hook(leave)

    def peaks(self, work, length, *, rows=1, capacity=0):
        """Each GPU's bytes. With no `capacity`, every block is recomputed."""
        gc.collect()
        gpus, batch = self.gpus, [Row("row", np.ones(length, np.int32), np.arange(length) > 0)] * rows
        gpus.peaks, gpus.running = Counter(gpus.used), None
        with (
            patch.object(devices, "free_memory", lambda at: capacity - CONTEXT - gpus.used[at.index]),
            gpu_kernels(self.network.model),
            gpus,
        ):
            work(self.network, batch)
        return np.array([gpus.peaks[gpu] for gpu in sorted(gpus.peaks)]) + CONTEXT


def gradients(network, rows):
    """One batch of them."""
    adapter = {name: parameter.detach() for name, parameter in network.adapter.parameters.items()}
    adam = {
        f"{name}.{moment}": value for name, value in adapter.items() for moment in ("exp_avg", "exp_avg_sq")
    }
    batches = features(network, Checkpoint(adapter, adam, 10), Features(), rows, pool=True)
    next(batches)
    batches.close()


def training(network, rows):
    """The fused optimiser has no meta kernel. It works in place, so only its moments count."""
    with Backward(network, [0], Team()) as backward:
        _moments = [torch.zeros_like(parameter) for parameter in 2 * [*backward.adapters[0].values()]]
        backward([StepRows(rows, 0)])
