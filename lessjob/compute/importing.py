"""Turn the checkpoints that `warmup.from` names into the store's own, in place of a warmup."""

import io
import json
import pickle
import re
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from lessjob.compute.loading import checkpoint_files, dtype_of, load_network, model_chain, skeleton_of
from lessjob.errors import one_line
from lessjob.job.ranking import Lora
from lessjob.log import progress
from lessjob.method.batching import shard
from lessjob.method.checkpoint import BETAS, Checkpoint
from lessjob.method.gradients import mean_squares
from lessjob.method.lora import linear_layers, weight_of
from lessjob.method.seeds import permutation
from lessjob.run import settings
from lessjob.run.drift import get_fit_pool_chain
from lessjob.run.inputs import IMPORTED
from lessjob.run.origin import OPTIMIZER, WITHOUT_IT, Origin, Saved
from lessjob.run.pool import Pool
from lessjob.run.run import Run
from lessjob.store import layout
from lessjob.store.chain import Chain

FIT_ROWS = 128  # whose gradients stand in for the moments that an adapter came without

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_MOMENTS = ("exp_avg", "exp_avg_sq")


def import_checkpoints(run: Run) -> None:
    if (earlier := run.any_warmup) and earlier.final:  # a refit, for which `warmup.from` may be gone
        content, facts = earlier.settings[IMPORTED], earlier.meta["origin"]
        origin = Origin([run.job.store], run.inputs)
    else:
        origin, content, facts = run.origin, run.origin.content, run.origin.facts
    pool, model = run.warmup_pool, skeleton_of(run)
    lora = checked_lora(origin, model)  # all of them, before a commit holds the store to any
    pinned = settings.of_warmup(run.job) | {IMPORTED: content}
    pinned["model.dtype"] = dtype_of(run, run.warmup_chain)
    if facts["has_moments"]:
        chain = Chain(run.store, run.warmup_chain, inputs=[pool.manifest], settings=pinned)
    else:
        chain = model_chain(run, run.warmup_chain, pool.manifest, settings=pinned)
        load_network(run, lora)
    sample, rates = json.dumps(_trained_on(origin, pool)).encode(), origin.mean_lrs()
    for saved, rate in list(zip(origin.checkpoints, rates, strict=True))[chain.done :]:
        progress(chain.done, len(rates))
        checkpoint = _converted(saved, model)[1]
        if not saved.has_moments:
            checkpoint = _fitted(run, lora, checkpoint)
        meta = {"epoch": chain.done + 1, "step": checkpoint.step, "lr_mean": rate, "betas": checkpoint.betas}
        meta["fitted"] = not saved.has_moments
        files = checkpoint_files(checkpoint) | {layout.META: json.dumps(meta, indent=2).encode()}
        files |= {layout.ADAPTER_CONFIG: saved.read(layout.ADAPTER_CONFIG), layout.SAMPLE: sample}
        for name, data in files.items():
            chain.add(name, data)
        meta |= {"origin": facts, "lora": lora.model_dump(mode="json")}
        chain.commit(meta=meta, done=chain.done + 1, total=len(rates))


def checked_lora(origin: Origin, model: PreTrainedModel) -> Lora:
    """The adapter that all the checkpoints are of, once sure that each can be read and fits the model."""
    first, *others = [_converted(saved, model)[0] for saved in origin.checkpoints]
    for saved, lora in zip(origin.checkpoints[1:], others, strict=True):
        if lora != first:
            raise saved.refused(
                f"differs in its rank, scale or layers from {origin.checkpoints[0].location}. Give the "
                "checkpoints of one training run."
            )
    return first


def _converted(saved: Saved, model: PreTrainedModel) -> tuple[Lora, Checkpoint]:
    """Its tensors in fp32, under this model's names and in its order, which is also PEFT's."""
    tensors, layers, rank = _tensors(saved, layout.ADAPTER), linear_layers(model), int(saved.config["r"])
    # A vision-language model's text half may have been loaded by itself, or the reverse.
    spelled = {name.replace("language_model.", ""): name for name in layers}
    theirs: dict[tuple[str, str], str] = {}
    for name in tensors:
        match = _TENSOR.fullmatch(name)
        if not match or not (layer := spelled.get(match[1].replace("language_model.", ""))):
            raise saved.refused(
                f"has the tensor {name}, which is not a LoRA on one of this model's language layers. "
                "Check model.name. An adapter on the embeddings, the head or a vision tower can't be used."
            )
        theirs[layer, match[2]] = name
    adapted, names = [name for name in layers if (name, "A") in theirs or (name, "B") in theirs], {}
    if not adapted:
        raise saved.refused(f"has no tensors in its {layout.ADAPTER}.")
    for layer in adapted:
        outputs, inputs = weight_of(layers[layer]).shape
        for part, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            if (layer, part) not in theirs or tensors[theirs[layer, part]].shape != shape:
                raise saved.refused(
                    f"has no lora_{part} of shape {list(shape)} for {layer}, so it was trained on another "
                    "base model. Check model.name."
                )
            names[f"base_model.model.{layer}.lora_{part}.weight"] = theirs[layer, part]
    adapter = {ours: tensors[name].float() for ours, name in names.items()}
    if not all(tensor.isfinite().all() for tensor in adapter.values()):
        raise saved.refused("has weights that are not finite. Give an earlier checkpoint.")
    lora = {"r": rank, "alpha": saved.alpha, "dropout": 0, "targetModules": adapted, "layers": 1}
    checkpoint = Checkpoint(adapter, {}, max(1, saved.step))
    if OPTIMIZER in saved.names:
        checkpoint = _with_optimizer(saved, checkpoint)
    elif saved.has_moments:
        stored, betas = _tensors(saved, layout.ADAM), tuple(saved.notes.get("betas", BETAS))
        checkpoint = replace(checkpoint, adam=stored, betas=betas)
    for name, parameter in adapter.items() if saved.has_moments else ():
        moments = [checkpoint.adam.get(f"{name}.{moment}") for moment in _MOMENTS]
        if any(moment is None or moment.shape != parameter.shape for moment in moments):
            raise saved.refused(f"has an optimiser whose state doesn't fit {name}. {WITHOUT_IT}")
    return Lora.model_validate(lora), checkpoint


def _tensors(saved: Saved, name: str) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(saved.read(name))
    except SafetensorError as error:
        raise saved.refused(f"has no readable {name}: {one_line(error)}") from error


def _with_optimizer(saved: Saved, checkpoint: Checkpoint) -> Checkpoint:
    """optimizer.pt knows its parameters only by their places among those that were trained."""
    try:
        stored: Any = torch.load(io.BytesIO(saved.read(OPTIMIZER)), map_location="cpu", weights_only=True)
        groups = [group for group in stored["param_groups"] if group["params"]]
        states = [stored["state"][number] for group in groups for number in group["params"]]
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, TypeError) as error:
        raise saved.refused(f"has an {OPTIMIZER} that is not plain tensors of AdamW. {WITHOUT_IT}") from error
    for state in states:
        if state.keys() != {"step", *_MOMENTS} or not state["exp_avg_sq"].is_floating_point():
            kind = "an 8-bit or paged optimiser" if "state1" in state else "an optimiser other than AdamW"
            raise saved.refused(f"was trained with {kind} ({', '.join(map(str, state))}). {WITHOUT_IT}")
    if len(groups) != 1 or len(states) != len(checkpoint.adapter):
        raise saved.refused(
            f"has an optimiser of {len(states)} tensors in {len(groups)} groups, which can't be matched with "
            f"its adapter's {len(checkpoint.adapter)}. {WITHOUT_IT}"
        )
    adam = {
        f"{name}.{moment}": state[moment].float().contiguous()
        for name, state in zip(checkpoint.adapter, states, strict=True)
        for moment in _MOMENTS
    }
    return Checkpoint(checkpoint.adapter, adam, int(states[0]["step"]), tuple(groups[0]["betas"]))


def _fitted(run: Run, lora: Lora, checkpoint: Checkpoint) -> Checkpoint:
    """Adam's v̂ estimates the mean square of a row's gradient. Here that is measured on some pool rows."""
    pool, network = run.warmup_pool, load_network(run, lora)
    sample = permutation(len(pool), 0, "moments sample")[:FIT_ROWS]
    network.adapter.load(checkpoint.adapter)
    squares = mean_squares(network, pool.rows(sample[shard(pool.index.widths[sample], 0, 1)]))
    adam = {f"{name}.exp_avg": torch.zeros_like(square) for name, square in squares.items()}
    adam |= {f"{name}.exp_avg_sq": v * (1 - BETAS[1] ** checkpoint.step) for name, v in squares.items()}
    return replace(checkpoint, adam=adam)


def _trained_on(origin: Origin, pool: Pool) -> list[int]:
    """The rows of this pool that another store's warmup trained on. Of a folder's, nothing is known."""
    if not origin.heads:
        return []
    theirs = Pool(origin.heads, get_fit_pool_chain(origin.warmup))
    trained = {theirs.digests[row] for row in json.loads(origin.checkpoints[-1].read(layout.SAMPLE))}
    rows: list[int] = np.flatnonzero([digest in trained for digest in pool.digests]).tolist()
    return rows
