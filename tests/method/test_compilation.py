"""The compiled pass, on the CPU. `aot_eager` traces the graphs that Inductor gets, and generates no code."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from lessjob.compute import loading
from lessjob.job.ranking import Features
from lessjob.method import compilation, linear_attention, preflight
from lessjob.method.batching import Row
from lessjob.method.features import features
from lessjob.scoring.scorer import read_scores
from tests import tiny
from tests.families import EAGER_FAMILIES, FAMILIES
from tests.method.test_features import assert_close, compute
from tests.method.test_training import assert_close as assert_checkpoints_close
from tests.method.test_training import train, train_together

MODELS_PAGE = Path(__file__).parents[2] / "docs/models.md"


@pytest.fixture(autouse=True)
def allow_compilation(monkeypatch):
    monkeypatch.setattr(compilation, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(compilation, "BACKEND", "aot_eager")
    counters.clear()
    yield
    compilation.compile_function.cache_clear()
    torch.compiler.reset()


def enable_compilation(network):
    network.configure_compilation(10**20)
    assert network.is_compiled


def count_graphs():
    return counters["stats"]["unique_graphs"]


def create_rows(count, length, seed=0):
    tokens = np.random.default_rng(seed).integers(0, 300, (count, length), np.int32)
    return [Row(str(index), own, np.arange(length) > 0) for index, own in enumerate(tokens)]


def test_only_a_large_pass_is_compiled(make_network):
    network = make_network()
    network.configure_compilation(10**6)
    assert not network.is_compiled
    enable_compilation(network)


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_compiles_without_graph_breaks_or_is_listed_as_eager(
    family, make_network, checkpoint_of, rows, monkeypatch
):
    """test_families.py compares the eager features with autograd's."""
    monkeypatch.setattr(compilation, "BACKEND", "eager")  # graph breaks are found before any backend runs
    network = make_network(family)
    checkpoint, rows = checkpoint_of(network), rows[1:]
    expected = compute(network, checkpoint, rows)
    network.configure_compilation(10**20)
    assert_close(compute(network, checkpoint, rows), expected)
    assert network.is_compiled == (family not in EAGER_FAMILIES)
    if not network.is_compiled:
        assert family in MODELS_PAGE.read_text().partition("## Compilation")[2]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_inductor_matches_eager_code_and_new_shapes_compile_nothing(
    kind, make_network, checkpoint_of, rows, monkeypatch
):
    monkeypatch.setattr(compilation, "BACKEND", "inductor")
    network = make_network(kind)
    checkpoint = checkpoint_of(network)
    expected = compute(network, checkpoint, rows[:-1])
    enable_compilation(network)
    assert_close(compute(network, checkpoint, rows[:-1]), expected)
    graph_count = count_graphs()
    for index in range(50):
        compute(network, checkpoint, create_rows(1 + index % 9, 3 + 2 * index))
    assert network.is_compiled
    assert count_graphs() == graph_count


@pytest.mark.parametrize("kind", ["llama", pytest.param("hybrid", marks=pytest.mark.sweep)])
def test_compiled_features_of_pairs_equal_eager_ones(kind, make_network, checkpoint_of, rows, monkeypatch):
    network = make_network(kind, layers=0.5)
    pair = Row("pair", rows[1].tokens, rows[1].mask, rejected=rows[2])
    checkpoint, rows = checkpoint_of(network), [pair, *rows[3:5]]
    expected = compute(network, checkpoint, rows)
    enable_compilation(network)
    monkeypatch.setattr("lessjob.method.devices.free_memory", lambda _: 0)
    assert_close(compute(network, checkpoint, rows), expected)
    assert network.is_compiled and network.recomputed and count_graphs()


@pytest.mark.sweep
def test_compiled_training_equals_eager_training(make_network, rows):
    network = make_network("hybrid", dropout=0.1)
    expected, _ = train(network, rows)
    enable_compilation(network)
    assert_checkpoints_close(train(network, rows)[0], expected)
    assert_checkpoints_close(train_together(network, [rows[:3], rows], seeds=[1, 0])[1], expected)
    assert network.is_compiled


@pytest.mark.sweep
def test_wrong_compiled_code_is_replaced_by_eager_code(make_network, checkpoint_of, rows, monkeypatch):
    network = make_network("hybrid")
    checkpoint = checkpoint_of(network)
    expected = compute(network, checkpoint, rows)
    monkeypatch.setattr(linear_attention, "_convolve_causally", lambda x, weight: x * weight[:, 0])
    enable_compilation(network)
    assert np.array_equal(compute(network, checkpoint, rows), expected)
    assert not network.is_compiled


def test_a_batch_that_does_not_compile_is_repeated_eagerly(make_network, checkpoint_of, rows, monkeypatch):
    def run_block(block, hidden, *args, **kwargs):
        if len(hidden) > 2:  # the check before the pass has at most two rows
            raise RuntimeError("a generated kernel failed")
        return type(block).forward(block, hidden, *args, **kwargs)

    network = make_network()
    checkpoint, rows = checkpoint_of(network), create_rows(4, 20)
    expected = next(features(network, checkpoint, Features(), rows, pool=True))
    monkeypatch.setattr(compilation, "run_compiled_block", run_block)
    monkeypatch.setattr("lessjob.method.features.compile_function", lambda function, **_: function)
    enable_compilation(network)
    actual = next(features(network, checkpoint, Features(), rows, pool=True))
    assert network.checked_passes and not network.is_compiled
    assert np.array_equal(actual["whitened"], expected["whitened"])


@pytest.mark.sweep
def test_a_compiled_job_scores_as_an_eager_one(tmp_path, tiny_model, monkeypatch):
    job_file = tiny.write_job(tmp_path, tiny_model())
    monkeypatch.setattr(compilation, "MIN_FLOPS", 1)
    monkeypatch.setattr(loading, "_loaded", {})
    eager = tiny.run_job(job_file, "store=eager", "model.compile=false")
    assert not count_graphs()
    compiled_passes, check = set(), preflight.check_compiled_pass

    def record_check(subject, pass_key, *args, **kwargs):
        check(subject, pass_key, *args, **kwargs)
        assert subject.is_compiled
        compiled_passes.add(pass_key)

    for module in ("preflight", "features", "training"):
        monkeypatch.setattr(f"lessjob.method.{module}.check_compiled_pass", record_check)
    compiled = tiny.run_job(job_file, "model.compile=true")
    assert len(compiled_passes) == 4  # the warmup, the targets, the pool's gradients and its activations
    for method in ("whitened", "infadam", "activations"):
        expected, actual = (
            read_scores(run, run.keys["targets.skills"], method).influence for run in (eager, compiled)
        )
        assert actual == pytest.approx(expected, abs=1e-3 * float(abs(expected).max()))
