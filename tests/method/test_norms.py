import pytest
import torch
from transformers import PreTrainedModel

from lessjob.method import model, norms
from lessjob.method.kernels import plain_kernels
from tests import tiny
from tests.families import FAMILIES

USUAL = ["Llama 3", "Gemma 2", "Qwen 3.5 and 3.6"]
UNUSUAL = [pytest.param(family, marks=pytest.mark.sweep) for family in FAMILIES if family not in USUAL]


@pytest.mark.parametrize("family", USUAL + UNUSUAL)
def test_a_model_gives_the_same_logits_on_fused_norms(family, monkeypatch):
    monkeypatch.setattr(norms, "DEVICES", ("cpu",))
    built, tokens = tiny.build_model(family), torch.arange(2, 20)[None]
    for gain in (p for name, p in built.named_parameters() if "norm" in name):
        gain.data += torch.randn_like(gain) / 4
    fused, normed = set(), norms._normed
    monkeypatch.setattr(norms, "_normed", lambda norm, *rest: fused.add(norm) or normed(norm, *rest))
    model.frozen(built)
    fused.clear()
    with plain_kernels(built):
        expected = built(input_ids=tokens, use_cache=False).logits
    assert not fused
    torch.testing.assert_close(
        built(input_ids=tokens, use_cache=False).logits, expected, atol=1e-4, rtol=1e-4
    )
    if family in USUAL:
        assert len(fused) == sum("RMSNorm" in type(module).__name__ for module in built.modules()) - 1


def test_a_norm_with_a_formula_of_its_own_keeps_it():
    class ShiftedRMSNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return super().forward(x) + 0.01

    built = tiny.build_model("llama")
    built.model.layers[0].input_layernorm = odd = ShiftedRMSNorm(32, eps=1e-6)
    norms.use_in(built)
    assert type(odd) is ShiftedRMSNorm
    assert type(built.model.layers[1].input_layernorm) is not type(built.model.norm)


def test_no_kernel_is_taken_from_the_hub(tiny_model, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, wanted, *rest: asked.append(wanted))
    model.load(tiny_model(), "float32")
    assert asked == [False]
