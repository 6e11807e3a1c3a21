import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny


@pytest.fixture(scope="session")
def perturbed_model(tmp_path_factory):
    """A tiny model whose norm weights differ from their initial values, so that it passes for trained."""
    directory = tiny.save_model(tmp_path_factory.mktemp("perturbed"))
    weights = load_file(directory / "model.safetensors")
    perturbed = {name: weight + 0.01 * torch.randn_like(weight) for name, weight in weights.items()}
    save_file(perturbed, directory / "model.safetensors")
    return directory
