import re

import pytest

from benchmarks import gradients
from benchmarks.profiling import compute_time_shares

TINY_SIZE = "--layers 4 --narrower 16 --r 4 --count 2"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("workload", "contenders"),
    [
        ("--model 27b --length 40", "lessjob default_job reference lessjob_warmup loop_warmup"),
        ("--model 8b --length chat", "lessjob_fp8 trials_together"),
    ],
)
def test_the_gpus_benchmark_runs_at_a_tiny_size(workload, contenders, capsys):
    gradients.main(f"{workload} {TINY_SIZE} --contenders {contenders}".split())
    printed = capsys.readouterr().out
    assert all(re.search(rf"(?m)^{name} +\d", printed) for name in contenders.split()), printed
    if "loop_warmup" in contenders:
        assert float(re.search(r"updates differ by (\S+)", printed)[1]) < 1e-2


def test_a_fused_kernel_is_not_counted_under_the_operators_in_its_name():
    kernel_seconds = {
        "nvjet_tst_256x128": 5,
        "flash_bwd_kernel": 2,
        "triton_poi_fused_flash_attention_mul": 2,
    }
    shares = compute_time_shares(kernel_seconds, idle_seconds=1)
    assert shares == {"products": 0.5, "attention": 0.2, "other kernels": 0.2, "idle": 0.1}
