"""The adapter: which layers get one, its tensors under PEFT's names, and its forward pass."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import cast

import numpy as np
import torch
from peft import LoraConfig
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lessjob.errors import CorruptError, JobError
from lessjob.job.ranking import Lora
from lessjob.method import products
from lessjob.method.anatomy import blocks_of, decoder_of
from lessjob.method.devices import upload_array
from lessjob.method.dropout import Dropout, LayerDropout, MaskKey
from lessjob.method.fp8 import Fp8Linear
from lessjob.method.seeds import random_integer

# The names that most models give their attention's and their MLP's layers, and all that format 1 adapted.
USUAL_TARGETS = tuple(f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down", "qkv", "gate_up"))
# Other names are known by the class of the module that they are in.
_ADAPTED_PART = re.compile(r"(?!.*(Linear|Lightning|Delta|Cross)).*(Attention|MLA|MLP|Mlp|FeedForward|FFN)$")


def _ends_with(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")


def weight_of(layer: nn.Linear | Conv1D) -> Tensor:
    """As [outputs, inputs]."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """Those that can be adapted: the language model's, but not its head, routers or routed experts."""
    language_model = set(decoder_of(model).modules())
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and _is_plain(module)
        and module in language_model
        and module is not model.get_output_embeddings()
        and ".experts." not in name
    }


def _is_plain(layer: nn.Module) -> bool:
    """A subclass with a forward pass of its own is a router, or works in groups. Falcon's is as Linear's."""
    plain_forwards = (nn.Linear.forward, Conv1D.forward, Fp8Linear.forward)
    return type(layer).forward in plain_forwards or type(layer).__name__ == "FalconLinear"


def _is_default(model: PreTrainedModel, name: str) -> bool:
    """Whether a linear layer belongs to softmax attention or to a dense MLP."""
    parent, _, own = name.rpartition(".")
    part = type(model.get_submodule(parent)).__name__
    return own in (*USUAL_TARGETS, "fc1", "fc2") or bool(_ADAPTED_PART.match(part))


def with_usual_targets(model: PreTrainedModel, spec: Lora) -> Lora:
    """What a job without `targetModules` meant in a store of format 1."""
    present = {name.rpartition(".")[2] for name in linear_layers(model)}.intersection(USUAL_TARGETS)
    return (
        spec if spec.target_modules else spec.model_copy(update={"target_modules": sorted(present) or None})
    )


def coverage(model: PreTrainedModel, spec: Lora) -> tuple[list[str], list[str]]:
    """The adapted layers' own names, and the parts of a block with matrices that get no adapter."""
    adapted, blocks = target_layers(model, spec.model_copy(update={"layers": 1})), blocks_of(model)
    covered, left_out = set(adapted.values()), []
    for block in blocks:
        touched = {name for name, part in block.named_modules() if not covered.isdisjoint(part.modules())}
        for name, module in block.named_modules():
            if module not in covered and any(p.ndim > 1 for p in module.parameters(recurse=False)):
                paths = [".".join(name.split(".")[: depth + 1]) for depth in range(name.count(".") + 1)]
                left_out.append(next((path for path in paths if path not in touched), name))
    return [*dict.fromkeys(name.rpartition(".")[2] for name in adapted)], [*dict.fromkeys(left_out)]


def target_layers(model: PreTrainedModel, spec: Lora) -> dict[str, nn.Linear | Conv1D]:
    """The linear layers to adapt."""
    endings, linear = spec.target_modules, linear_layers(model)
    chosen = {
        name: module
        for name, module in linear.items()
        if (any(_ends_with(name, ending) for ending in endings) if endings else _is_default(model, name))
    }
    unmatched = [ending for ending in endings or () if not any(_ends_with(name, ending) for name in linear)]
    if unmatched or not chosen:
        lacks = f"linear layer named {', '.join(unmatched)}" if unmatched else "attention and no dense MLP"
        raise JobError(
            f"lora.targetModules: this model has no {lacks}. "
            f"Choose from {', '.join(sorted({name.rpartition('.')[2] for name in linear}))}."
        )
    blocks = blocks_of(model)
    lower = {
        module
        for block in blocks[: int((1 - Fraction(str(spec.layers))) * len(blocks))]
        for module in block.modules()
    }
    upper = {name: module for name, module in chosen.items() if module not in lower}
    if lost := [
        e
        for e in endings or ([] if upper else ["layer to adapt"])
        if not any(_ends_with(name, e) for name in upper)
    ]:
        raise JobError(
            f"lora.layers: no {lost[0]} is in the top {spec.layers:.0%} of the blocks. Raise it to 1.0."
        )
    return upper


class LoraLayer(nn.Module):
    """y = base(x) + scale · dropout(x) Aᵀ Bᵀ. A and B are fp32, and are multiplied in the base's type."""

    def __init__(self, name: str, base: nn.Linear | Conv1D, spec: Lora) -> None:
        super().__init__()
        self.name, self.base, self.scale = name, base, spec.alpha / spec.r
        self.a_name, self.b_name = (f"base_model.model.{name}.lora_{part}.weight" for part in "AB")
        outputs, inputs = self.weight.shape
        self.a = nn.Parameter(self.weight.new_zeros(spec.r, inputs, dtype=torch.float32))
        self.b = nn.Parameter(self.weight.new_zeros(outputs, spec.r, dtype=torch.float32))
        self.is_quantised = isinstance(base, Fp8Linear)
        self.dtype = base.dtype if isinstance(base, Fp8Linear) else base.weight.dtype
        self.dropout: LayerDropout | None = None
        self.row_adapters: Tensor | None = None  # if A and B are stacks, each row's index into them
        self.override: Callable[[Tensor], Tensor] | None = None  # the per-row gradient pass goes here

    @property
    def weight(self) -> Tensor:
        return weight_of(self.base)

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        y = self.override(flat) if self.override else self._plain(flat)
        return y.view(*x.shape[:-1], -1)

    def _plain(self, x: Tensor) -> Tensor:
        dropped, gain = (self.dropout(x), self.dropout.gain) if self.dropout else (x, 1.0)
        y = self.base(x) if self.is_quantised else products.linear(x, self.weight, self.bias)
        if self.row_adapters is None:
            low_rank = functional.linear(dropped, self.a.to(x.dtype)) * (self.scale * gain)
            return y.addmm_(low_rank, self.b.to(x.dtype).T)
        a, b = (stack.index_select(0, self.row_adapters).to(x.dtype) for stack in (self.a, self.b))
        shape = (a.shape[0], x.shape[0] // a.shape[0])  # rows, positions
        low_rank = torch.bmm(dropped.unflatten(0, shape), a.mT) * (self.scale * gain)
        return torch.baddbmm(y.unflatten(0, shape), low_rank, b.mT).flatten(0, 1)


class Adapter:
    """Puts a LoRA into `model`, in place."""

    def __init__(self, model: PreTrainedModel, spec: Lora) -> None:
        targets = target_layers(model, spec)
        endings = {name.rpartition(".")[2] for name in targets}
        # PEFT would also take a vision tower's layers of those names, and routed experts' tensors.
        named = (*model.named_modules(), *model.named_parameters())
        namesakes = [name for name, _ in named if name.rpartition(".")[2] in endings]
        self._peft_targets = sorted(endings if len(namesakes) == len(targets) else targets)
        self.spec = spec
        self.layers = [LoraLayer(name, base, spec) for name, base in targets.items()]
        self.parameters: dict[str, Tensor] = {}
        self._dropout: Dropout | None = None
        self.stack_size = 1  # how many adapters the layers hold
        for layer in self.layers:
            model.set_submodule(layer.name, layer)
            self.parameters |= {layer.a_name: layer.a, layer.b_name: layer.b}

    def create_initial_tensors(self, seed: int) -> dict[str, Tensor]:
        """PEFT's default: A uniform on ±1/√inputs, and B zero."""
        tensors = {}
        for layer in self.layers:
            generator = torch.Generator().manual_seed(random_integer(seed, "adapter", layer.name))
            output_count, input_count = layer.weight.shape
            bound, a = input_count**-0.5, torch.empty(self.spec.r, input_count)
            tensors[layer.a_name] = a.uniform_(-bound, bound, generator=generator)
            tensors[layer.b_name] = torch.zeros(output_count, self.spec.r)
        return tensors

    def initialise(self, seed: int) -> None:
        self.load(self.create_initial_tensors(seed))

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        copy_tensors(self.parameters, tensors)

    @contextmanager
    def open_training(self, seeds: Sequence[int]) -> Iterator[list[dict[str, Tensor]]]:
        """Turn dropout on, and yield the parameters of an adapter for each seed, each with a zero `.grad`.

        One adapter is this one. Several are slices of stacks, which replace each layer's A and B.
        """
        adapters: list[dict[str, Tensor]] = [{} for _ in seeds]

        def create_trained(name: str) -> nn.Parameter:
            trained = self.parameters[name]
            if len(seeds) > 1:
                trained = nn.Parameter(trained.new_zeros(len(seeds), *trained.shape))
            trained.grad = torch.zeros_like(trained)
            for index, adapter in enumerate(adapters):
                adapter[name] = trained.detach()[index] if len(seeds) > 1 else trained
                adapter[name].grad = trained.grad[index] if len(seeds) > 1 else trained.grad
            return cast(nn.Parameter, trained)

        self.stack_size = len(seeds)
        if self.spec.dropout:
            max_width = max(layer.weight.shape[1] for layer in self.layers)
            self._dropout = Dropout(self.spec.dropout, seeds, max_width)
        try:
            for layer in self.layers:
                layer.a, layer.b = create_trained(layer.a_name), create_trained(layer.b_name)
                if self._dropout:
                    layer.dropout = self._dropout.bind_layer(layer.name, layer.a.device, layer.dtype)
            yield adapters
        finally:
            self._dropout, self.stack_size = None, 1
            for layer in self.layers:
                layer.a, layer.b = (
                    cast(nn.Parameter, self.parameters[name]) for name in (layer.a_name, layer.b_name)
                )
                layer.dropout = layer.row_adapters = layer.a.grad = layer.b.grad = None

    def prepare_batch(self, keys: Sequence[MaskKey], position_count: int) -> None:
        """In training, assign each row of the next batch its adapter and its dropout masks."""
        if self._dropout:
            self._dropout.prepare(keys, position_count)
        if self.stack_size > 1:
            indexes = np.array([key.adapter_index for key in keys])
            uploaded = {device: upload_array(indexes, device) for device in {x.a.device for x in self.layers}}
            for layer in self.layers:
                layer.row_adapters = uploaded[layer.a.device]

    def peft_config(self, base_model: str, revision: str | None) -> bytes:
        """adapter_config.json."""
        config = LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base_model,
            revision=revision,
            inference_mode=True,
            r=self.spec.r,
            lora_alpha=cast(int, int(self.spec.alpha) if self.spec.alpha % 1 == 0 else self.spec.alpha),
            lora_dropout=self.spec.dropout,
            target_modules=self._peft_targets,
            fan_in_fan_out=isinstance(self.layers[0].base, Conv1D),
        )
        return json.dumps(config.to_dict(), indent=2, sort_keys=True, default=sorted).encode()


@torch.no_grad()
def copy_tensors(parameters: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.copy_(tensor_like(parameter, tensors, name))


def tensor_like(parameter: Tensor, tensors: Mapping[str, Tensor], name: str) -> Tensor:
    """A checkpoint's tensor, on the device of the parameter that it belongs to."""
    if name not in tensors or tensors[name].shape != parameter.shape:
        raise CorruptError(f"The checkpoint has no tensor {name} of shape {list(parameter.shape)}.")
    return tensors[name].to(parameter.device)
