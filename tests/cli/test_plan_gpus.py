"""What `plan` says of GPUs, and what a stage then does with them."""

import json
import re
import shutil

import pytest

from lessjob.checks import fitting
from lessjob.compute import loading
from lessjob.errors import EXIT_FATAL, ModelError
from lessjob.method import devices, model
from lessjob.run.sizing import pod_needs
from lessjob.store import models
from tests import tiny

H100 = 85_017_493_504


@pytest.fixture
def large_job(tmp_path, tiny_model):
    """Eight blocks with 103 GB of weights, by its config. Its files are a tiny model's."""
    config = shutil.copytree(tiny_model(), tmp_path / "model") / "config.json"
    sizes = {"num_hidden_layers": 8, "hidden_size": 16_384, "intermediate_size": 131_072}
    config.write_text(json.dumps(json.loads(config.read_text()) | sizes))
    return tiny.write_job(tmp_path, config.parent, pool_rows=600, warmup={"epochs": 20})


@pytest.fixture
def given(monkeypatch):
    """`given(n)` H100s, as far as planning can tell."""
    monkeypatch.setattr(devices, "gpu_memory", lambda: H100)
    return lambda count: monkeypatch.setattr(devices, "gpu_count", lambda: count)


def hours(output):
    return float(re.search(r"GPU-hours left: ([\d.]+)", output)[1])


def test_plan_picks_the_gpus_and_pays_for_each(large_job, cli):
    spread, whole = (cli("plan", large_job, "--gpu-memory", size).output for size in (80, 141))
    assert re.search(r"2 GPUs for 96\.\d GiB of weights; .* a peak of [\d.]+ and [\d.]+ GiB", spread)
    assert "set model.gpus: 2" in spread and "1 GPU for" in whole and "model.gpus" not in whole
    assert hours(spread) == pytest.approx(2 * hours(whole), abs=0.02) and hours(whole) > 0.05
    assert re.search(r"Start-up of \d+ pods on Kubernetes: [\d.]+ GPU-hours, \d+% of the whole", spread)
    refused = cli("plan", large_job, "--set", "model.gpus=1")
    assert refused.exit_code == EXIT_FATAL and "Set model.gpus: 2" in " ".join(refused.output.split())


def test_a_stage_with_too_few_gpus_says_so_before_any_download(large_job, given, monkeypatch):
    run, fetch = tiny.run_job(large_job, until="prepare"), models.fetch
    given(1)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=r"Set model\.gpus: 2"):
        patch.setattr(
            models, "fetch", lambda *a, weights: pytest.fail() if weights else fetch(*a, weights=False)
        )
        loading.load_network(run)

    def load(_folder, dtype, *, halved, spread):
        raise SystemExit((dtype, halved, spread))

    monkeypatch.setattr(model, "load", load)
    with pytest.raises(SystemExit, match=r"bfloat16', True, \[4\]"):  # half of it does fit
        loading.load_lower_half(run)
    given(2)
    with pytest.raises(SystemExit, match=r"bfloat16', False, \[4, 4\]"):
        loading.load_network(run)
    given(5)
    assert fitting.gpu_groups(run) == [[0, 1], [2, 3]]


def test_pods_request_what_plan_printed(job_file, cli):
    assert pod_needs(tiny.open_run(job_file)) is None
    needs = pod_needs(tiny.run_job(job_file, until="prepare"))
    said = "Each pod requests {memory} of memory and {ephemeral-storage} of ephemeral-storage."
    assert needs.gpus == 1 and said.format_map(needs.requests) in cli("plan", job_file).output
    assert pod_needs(tiny.open_run(job_file, "kubernetes.modelCache=models")).disk < needs.disk


@pytest.mark.parametrize(
    ("stored", "methods", "passes"),
    [(False, "combined,whitened,activations", 3), (True, "activations", 1), (False, "bm25", 0)],
)
def test_measuring_times_the_jobs_passes_and_writes_nothing(stored, methods, passes, job_file, cli):
    pair = {"prompt": "Which?", "chosen": "This one.", "rejected": "otter " * 60}
    tiny.write_jsonl(job_file.parent / "targets.jsonl", [pair])
    if stored:
        tiny.run_job(job_file, until="prepare")
    before = sorted(job_file.parent.rglob("*"))
    result = cli("plan", job_file, "--measure", "--set", f"methods=[{methods}]")
    assert result.exit_code == 0, result.output
    rates = [float(rate.replace(",", "")) for rate in re.findall(r"([\d,.]+) rows per second", result.output)]
    assert len(rates) == passes and all(rates)
    assert sorted(job_file.parent.rglob("*")) == before
    if passes:
        assert "Measured on the CPU, in float32" in result.output
        assert int(re.search(r"longest row +(\d+) tokens", result.output)[1]) > 60
        assert re.search(r"check +passed.*peak memory +\d.*work left +\d", result.output, re.DOTALL)


def test_a_keyword_search_is_planned_with_a_model_that_no_stage_could_load(job_file, tiny_model, cli):
    config = shutil.copytree(tiny_model(), job_file.parent / "model") / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "awq"}})
    )
    assert "quantised with 'awq'" in cli("plan", job_file, "--set=model.name=model").output
    assert "Work left" in cli("plan", job_file, "--set=model.name=model", "--set=methods=bm25").output
