import hashlib

import pytest
import torch

from lessjob.method.sketch import Sketch


def sketched(sketch, tensors):
    totals = sketch.zeros(len(next(iter(tensors.values()))), device=torch.device("cpu"))
    for name, values in tensors.items():
        sketch.add_folded(
            totals, sketch.shift(name), sketch.fold_values(values * sketch.signs(name, values[0]))
        )
    return sketch.finish(totals)


def layout(name, size, dim=32768, seed=0, largest=None):
    """Each coordinate's bucket and sign."""
    sketch = Sketch(dim, seed, largest or size)
    result = sketched(sketch, {name: torch.eye(size)})
    assert (result.abs().sum(1) == 1).all()
    return result.abs().argmax(1).tolist(), result.sum(1).int().tolist()


def test_buckets_and_signs_are_those_of_the_stored_format():
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    assert layout(name, 12, dim=8) == (
        [7, 0, 1, 2, 3, 4, 5, 7, 0, 1, 2, 3],
        [1, 1, -1, 1, -1, 1, 1, -1, 1, 1, 1, 1],
    )
    values = (torch.arange(100_000.0) % 251)[None]  # whole numbers, so that the sums are exact
    digest = hashlib.sha256(sketched(Sketch(32768, 3, 100_000), {name: values}).int().numpy().tobytes())
    assert digest.hexdigest()[:16] == "5e0ea6339714bcdd"


def test_the_layout_depends_on_the_name_and_seed_and_on_no_other_parameter():
    assert layout("a", 64) == layout("a", 64, largest=10**6)
    for other in (layout("b", 64), layout("a", 64, seed=1)):
        assert all(ours != theirs for ours, theirs in zip(layout("a", 64), other, strict=True))


@pytest.mark.parametrize("outliers", [False, True])
def test_cosines_are_unbiased_with_the_error_of_a_plain_count_sketch(outliers):
    """With `outliers`, a few input features carry most of the weight, at a width that divides `dim`."""
    dim, generator = 1024, torch.Generator().manual_seed(0)
    columns = torch.where(torch.arange(256) < 4, 30.0, 1.0) if outliers else torch.ones(256)
    tensors = {
        f"layer{n}": ((torch.randn(24, 32, 256, generator=generator) + 0.3) * columns).flatten(1)
        for n in range(6)
    }

    def cosines(rows):
        unit = torch.nn.functional.normalize(rows)
        return (unit @ unit.T)[tuple(torch.triu_indices(24, 24, 1))]

    exact = cosines(torch.cat(list(tensors.values()), 1))
    errors = torch.stack(
        [cosines(sketched(Sketch(dim, seed, 32 * 256), tensors)) - exact for seed in range(12)]
    )
    assert errors.square().mean().sqrt() < 1.2 / dim**0.5
    assert errors.mean().abs() < 0.2 / dim**0.5
