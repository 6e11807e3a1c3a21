import numpy as np
import pytest
import torch

from lessjob.job.ranking import Lora
from lessjob.method import fp8, model
from lessjob.method.network import Network
from tests import tiny
from tests.method.test_features import compute, cosines


@pytest.fixture(autouse=True)
def convert_tiny_layers(monkeypatch):
    monkeypatch.setattr(fp8, "MIN_WIDTH", 16)


def test_products_are_close_to_exact_ones_whatever_the_other_tokens_hold():
    torch.manual_seed(0)
    exact_layer = torch.nn.Linear(64, 32).requires_grad_(False)
    layer, x, d = fp8.Fp8Linear(exact_layer), torch.randn(5, 64), torch.randn(5, 32)

    def compute_products(layer, x, d):
        y = layer(x := x.clone().requires_grad_())
        return torch.cat([y.detach(), torch.autograd.grad(y, x, d)[0]], 1)

    actual, expected = compute_products(layer, x, d), compute_products(exact_layer, x, d)
    assert 0.005 < (actual - expected).norm() / expected.norm() < 0.06
    scales = torch.tensor([[1], [1e4], [0], [1e-4], [1]])
    assert torch.equal(compute_products(layer, x * scales, d * scales)[[0, 4]], actual[[0, 4]])


def test_features_are_close_to_exact_ones(make_network, tiny_model, checkpoint_of, rows):
    exact = make_network()
    fp8.quantise_blocks(base := model.load(tiny_model(), "float32"))
    quantised, checkpoint = Network(base, Lora(r=4, alpha=8, layers=1)), checkpoint_of(exact)
    assert all(layer.is_quantised for layer in quantised.adapter.layers)
    similarities = cosines(compute(exact, checkpoint, rows[3:6]), compute(quantised, checkpoint, rows[3:6]))
    assert 0.9 < np.min(similarities) < 0.99999


def test_a_store_keeps_its_precision(cli, tmp_path, tiny_model):
    changes = {"pool_rows": 4, "warmup": {"epochs": 1}, "features": {"shards": 1}}
    job_file = tiny.write_job(tmp_path, tiny_model(), **changes)
    exact, quantised = tiny.run_job(job_file), tiny.run_job(job_file, "store=fp8", "model.precision=fp8")
    for method in ("whitened", "activations"):
        assert tiny.score_bytes(exact, method) != tiny.score_bytes(quantised, method)
    assert tiny.open_run(job_file, "store=fp8").job.model.precision == "fp8"
    refused = cli("run", job_file, "--set", "model.precision=fp8")
    assert refused.exit_code and "model.precision" in refused.output
