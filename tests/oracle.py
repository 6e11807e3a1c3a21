"""The method the plain way, on PEFT and autograd, one row at a time. It shares no maths with lessjob."""

import json

import torch
from peft import PeftModel
from safetensors.torch import load_file

from lessjob.method import model as models

GRADIENT_TOLERANCE = 1e-4


def peft_model(model_folder, checkpoint_folder):
    base = type(models.skeleton(model_folder)).from_pretrained(model_folder, dtype=torch.float32)
    return PeftModel.from_pretrained(base, checkpoint_folder, is_trainable=True).eval()


def trainable(model):
    return {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}


def loss(model, row):
    tokens = torch.tensor(row.tokens, dtype=torch.int64)[None]
    return model(input_ids=tokens, labels=tokens.masked_fill(~torch.tensor(row.mask), -100)).loss


def gradient(model, row):
    parameters = trainable(model)
    return dict(
        zip(parameters, torch.autograd.grad(loss(model, row), list(parameters.values())), strict=True)
    )


def joined(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()


def features(model_folder, checkpoint_folder, rows, *, pool):
    """Unsketched: [rows, parameters] for each method."""
    model = peft_model(model_folder, checkpoint_folder)
    adam = load_file(checkpoint_folder / "adam.safetensors")
    step = json.loads((checkpoint_folder / "meta.json").read_text())["step"]
    m, v = (
        joined({name: adam[f"{name}.{part}"] for name in trainable(model)})
        for part in ("exp_avg", "exp_avg_sq")
    )
    g = torch.stack([joined(gradient(model, row)) for row in rows])
    return {
        "infadam": (0.9 * m + 0.1 * g) / (0.999 * v + 0.001 * g**2 + 1e-8).sqrt() if pool else g,
        "whitened": g / ((v / (1 - 0.999**step)).sqrt() + 1e-8) * (v > 0),
    }


def relative_error(ours, exact):
    return float((ours.double().flatten() - exact.double().flatten()).norm() / exact.double().norm())
