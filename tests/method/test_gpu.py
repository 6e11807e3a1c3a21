"""What only a GPU can show. `make test-gpu` runs these on one, and downloads no model.

Any other run hides the GPUs. `make test-sweep` then runs the same lines on the CPU, at a tiny size.
"""

import re
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from accelerate import dispatch_model

from benchmarks.shapes import qwen_27b
from lessjob.data.tokens import load_tokenizer
from lessjob.job.ranking import Features, Lora
from lessjob.method import compilation, devices, memory, model
from lessjob.method.batching import Row, padded_size
from lessjob.method.features import features
from lessjob.method.footprint import CONTEXT_BYTES, BatchShape, Footprint
from lessjob.method.kernels import kernels
from lessjob.method.network import Network
from lessjob.method.preflight import preflight
from tests import tiny
from tests.families import FAMILIES

pytestmark = [pytest.mark.gpu, pytest.mark.sweep]

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", "bfloat16") if ON_GPU else ("cpu", "float32")
cuda = (
    torch.cuda
    if ON_GPU
    else Mock(memory_allocated=int, max_memory_allocated=int, mem_get_info=lambda: (1, 1))
)


def whitened(network, checkpoint, rows):
    batches = features(network, checkpoint, Features(), rows, pool=True)
    return torch.from_numpy(np.concatenate([batch["whitened"] for batch in batches]))


def random_rows(count, length):
    tokens = np.random.default_rng(0).integers(0, 300, (count, length), np.int32)
    return [Row(str(number), own, np.arange(length) > 0) for number, own in enumerate(tokens)]


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["Qwen 3.5 MoE"])
@pytest.mark.parametrize(("dtype", "least"), [("float32", 0.999), ("bfloat16", 0.9)])
def test_features_agree_with_the_cpus(family, dtype, least, make_network, checkpoint_of, rows, monkeypatch):
    ours = make_network(family, dtype=dtype)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "gpu_count", lambda: 0)
        on_cpu = make_network(family)
    assert (ours.device.type, on_cpu.device.type) == (DEVICE, "cpu")
    both = [whitened(network, checkpoint_of(on_cpu), rows) for network in (ours, on_cpu)]
    assert torch.cosine_similarity(*both).median() > least


def test_the_27b_shapes_kernels_pass_the_check_and_its_longest_row_fits_the_plan(
    tiny_model, tmp_path, checkpoint_of, monkeypatch
):
    """Four of its blocks, with random weights: three of linear attention, and one of the usual kind."""
    config, length = (qwen_27b(4), 8192) if ON_GPU else (tiny.build_model("vision").config, 200)
    config.architectures = ["Qwen3_5ForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    torch.backends.cuda.enable_cudnn_sdp(False)
    before, lora = cuda.memory_allocated(), Lora(layers=1)
    with torch.device(DEVICE):
        built = type(model.skeleton(tmp_path))._from_config(config, dtype=getattr(torch, DTYPE))
    network = Network(model.frozen(built), lora)
    assert kernels(built)["linear_attention"] == ("fla" if ON_GPU else "torch")
    print(preflight(network, load_tokenizer(tiny_model())))

    monkeypatch.setattr(devices, "free_memory", lambda _: 0)  # so that every block is recomputed
    cuda.reset_peak_memory_stats()
    whitened(network, checkpoint_of(network), random_rows(1, length))
    peak = CONTEXT_BYTES + cuda.max_memory_allocated() - before
    (planned,) = Footprint(tmp_path, DTYPE, lora, [BatchShape(1, length)]).peaks(1)
    print(f"planned {planned:,} bytes, and took {peak:,}")
    assert peak <= planned


@pytest.mark.parametrize("kind", ["llama", "hybrid"] if ON_GPU else ["llama"])
def test_compiled_features_agree_with_eager_ones(kind, make_network, checkpoint_of, rows, monkeypatch):
    monkeypatch.setattr(compilation, "DEVICE_TYPES", (DEVICE,))
    network = make_network(kind, dtype=DTYPE)
    expected = whitened(network, checkpoint_of(network), rows)
    network.configure_compilation(10**20)
    actual = whitened(network, checkpoint_of(network), rows)
    assert network.is_compiled
    assert torch.cosine_similarity(actual, expected).median() > 0.99


def test_no_batch_after_the_first_waits_for_the_device(make_network, checkpoint_of):
    """Waiting for an earlier batch's event is not a synchronisation in torch's sense."""
    network, rows = make_network(dtype=DTYPE), random_rows(200, 40)
    batches = features(network, checkpoint_of(network), Features(dim=512), rows, pool=True)
    row_count = len(next(batches)["whitened"])
    cuda.set_sync_debug_mode("error")
    try:
        row_count += sum(len(batch["whitened"]) for batch in batches)
    finally:
        cuda.set_sync_debug_mode("default")
    assert row_count == len(rows)


def test_a_real_lack_of_memory_is_survived(make_network, checkpoint_of, monkeypatch):
    network, rows = make_network(), random_rows(64 if ON_GPU else 4, 256)
    cuda.reset_peak_memory_stats()
    expected = whitened(network, checkpoint_of(network), rows)
    idle, peak = cuda.memory_allocated(), cuda.max_memory_allocated()
    cut_back, calls, losses = memory.Batcher._cut_back, [], network.losses

    def squeezing(batch, backward):
        torch.empty(0 if ON_GPU or padded_size(batch) < 1024 else 1 << 60)  # no CPU's allocator has that much
        return losses(batch, backward=backward)

    network.losses = squeezing
    monkeypatch.setattr(memory.Batcher, "_cut_back", lambda self: (calls.append(1), cut_back(self)))
    cuda.empty_cache()
    cuda.set_per_process_memory_fraction((idle + peak) / 2 / cuda.mem_get_info()[1])
    try:
        squeezed = whitened(network, checkpoint_of(network), rows)
    finally:
        cuda.set_per_process_memory_fraction(1.0)
    assert calls
    assert torch.cosine_similarity(squeezed, expected).min() > 0.9999


@pytest.mark.parametrize("kind", ["llama", "vision"])
def test_a_spread_model_gives_the_same_features(
    kind, make_network, tiny_model, checkpoint_of, rows, monkeypatch
):
    """With fewer than two GPUs, all the blocks are on one device, under the same hooks that move inputs."""
    whole, device_map = make_network(kind), model.device_map
    names = [0, 1] if torch.cuda.device_count() > 1 else [torch.empty(0, device=DEVICE).device] * 2
    monkeypatch.setattr(devices, "gpu_count", lambda: 2)
    monkeypatch.setattr(
        model, "device_map", lambda *a: {key: names[gpu] for key, gpu in device_map(*a).items()}
    )
    loaded = model.load(tiny_model(kind), "float32", spread=[1, len(whole.blocks) - 1])
    if names[0] == names[1]:
        dispatch_model(loaded, model.device_map(loaded, [1, len(whole.blocks) - 1]), force_hooks=True)
    spread = Network(loaded, whole.adapter.spec)
    assert len(set(spread.places)) == len(set(names)) and hasattr(spread.blocks[-1], "_hf_hook")
    monkeypatch.setattr(devices, "free_memory", lambda _: 0)
    both = [whitened(network, checkpoint_of(whole), rows) for network in (whole, spread)]
    assert torch.cosine_similarity(*both).min() > 0.9999


def test_a_job_is_measured_and_then_runs(tmp_path, tiny_model, cli):
    job_file = tiny.write_job(tmp_path, tiny_model("vision"))
    measured = cli("plan", job_file, "--measure")
    assert re.search(rf"Measured on .*, in {DTYPE}.*check +passed", measured.output, re.DOTALL), (
        measured.output
    )
    assert cli("run", job_file).exit_code == 0
    run = tiny.open_run(job_file)
    assert run.heads["warmup"].settings["model.dtype"] == DTYPE
    assert len(tiny.score_lines(run)) == 12
