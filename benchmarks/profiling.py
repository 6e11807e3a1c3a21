"""Split a GPU's time among matrix products, attention, other kernels and idling."""

import re
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

# The first pattern that matches a kernel's name gives its category.
CATEGORY_PATTERNS = {
    "other kernels": re.compile(r"^triton_"),  # Inductor names its kernels after all the operators near them
    "attention": re.compile(
        r"flash|fmha|sdpa|cudnn|chunk_|delta_rule|wy_repr|recompute_w_u|solve_tril|l2norm"
    ),
    "products": re.compile(r"nvjet|gemm|cutlass|cublas", re.IGNORECASE),
}


def profile_kernels(run):
    """Call `run`, and return the seconds of each kernel by name, and the seconds between kernels."""
    on_gpu = torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        run()
        if on_gpu:
            torch.cuda.synchronize()
    if not on_gpu:
        return {event.key: event.self_cpu_time_total / 1e6 for event in profiler.key_averages()}, 0
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    seconds = Counter()
    for kernel in kernels:
        seconds[kernel.name] += kernel.time_range.elapsed_us() / 1e6
    span = max(k.time_range.end for k in kernels) - min(k.time_range.start for k in kernels)
    return dict(seconds), max(0, span / 1e6 - seconds.total())


def get_category(kernel_name):
    matches = (name for name, pattern in CATEGORY_PATTERNS.items() if pattern.search(kernel_name))
    return next(matches, "other kernels")


def compute_time_shares(kernel_seconds, idle_seconds):
    totals = Counter({"products": 0, "attention": 0, "other kernels": 0, "idle": idle_seconds})
    for name, seconds in kernel_seconds.items():
        totals[get_category(name)] += seconds
    return {category: seconds / totals.total() for category, seconds in totals.items()}
