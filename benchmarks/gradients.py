"""Time the gradient pass and the warmup against their baselines, on the same rows, model and LoRA.

On a CPU the model is SmolLM2-135M. On a GPU, the shapes of GPU_SUITE get random weights, which needs no
download. See docs/performance.md.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.contenders import CONTENDERS, measure_contender, release_memory
from benchmarks.shapes import SHAPES
from benchmarks.workload import PROJECTIONS, Workload
from lessjob.data.example import DataFile, Example
from lessjob.data.read import read_examples
from lessjob.errors import one_line
from lessjob.job.ranking import Job, Lora
from lessjob.method import products
from lessjob.method.lora import target_layers
from lessjob.method.model import default_dtype
from lessjob.run.reading import encoder_for
from lessjob.store import models

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER, PEER_VERSION = ROOT / ".venv-peer", "2.5.1"
REFERENCE_CHECKPOINTS = 4

# Short chat rows, as in the pool of docs/fullsize.md: their lengths, and the share that is supervised.
CHAT_LENGTH_MEAN, CHAT_LENGTH_DEVIATION, CHAT_LENGTH_RANGE, CHAT_SUPERVISED = 143, 59, (56, 384), 1 / 3

CPU_CONTENDERS = "lessjob default_job reference reference_no_recomputation bergson"
GPU_CONTENDERS = (
    "lessjob lessjob_eager lessjob_fp8 reference_no_recomputation reference_compiled bergson "
    "default_job bergson_upper_half"
)
WARMUP_CONTENDERS = "lessjob_warmup loop_warmup"
GPU_SUITE = [
    f"--model 27b --count 16 --length 2048 --contenders {GPU_CONTENDERS} {WARMUP_CONTENDERS}",
    f"--model 8b --count 32 --length 2048 --contenders {GPU_CONTENDERS}",
    f"--model 8b --count 1024 --length chat --contenders {GPU_CONTENDERS}",
    "--model 135m --count 112 --length chat --contenders trials_together trials_in_turn",
]


def workload(model, rows_file, count, length, **rest):
    """The first rows of a file, or else random tokens. `length` is their mean count, or "chat"."""
    if model not in SHAPES:
        job = Job.model_validate(
            {"name": "-", "store": "-", "pool": "-", "targets": {"a": "-"}, "model": {"name": model}}
        )
        model = models.fetch(job.model, models.pin(job.model, lambda file: file.version), weights=True)
    if not rows_file:
        # As with real rows, the lengths differ, so a kernel that is compiled for each shape shows.
        generator = np.random.default_rng(0)
        if length == "chat":
            scale = CHAT_LENGTH_DEVIATION**2 / CHAT_LENGTH_MEAN
            lengths = generator.gamma(CHAT_LENGTH_MEAN / scale, scale, count).clip(*CHAT_LENGTH_RANGE)
        else:
            lengths = int(length) + np.arange(count) - count // 2
        prompt_share = 1 - CHAT_SUPERVISED if length == "chat" else 1 / 2
        tokens = [generator.integers(10, 256, round(own)).tolist() for own in lengths]
        masks = [[index >= int(len(row) * prompt_share) for index in range(len(row))] for row in tokens]
        return Workload(str(model), tokens=tokens, masks=masks, **rest)
    read = read_examples(
        [DataFile(rows_file.name, rows_file)], encoder_for(job, job.model, model, None), job.data
    )
    rows = [row for row, _ in zip(read, range(count), strict=False) if isinstance(row, Example)]
    ends = [np.flatnonzero(row.mask)[-1] + 1 for row in rows]
    tokens, masks = (
        [getattr(r, k)[:end].tolist() for r, end in zip(rows, ends, strict=True)] for k in ("tokens", "mask")
    )
    return Workload(str(model), tokens=tokens, masks=masks, **rest)


def needed_flops(work):
    """The matrix products that no implementation can skip. Linear attention's recurrence is left out."""
    model = work.build("meta" if work.model in SHAPES else "cpu")
    config = model.config.get_text_config()
    weights = sum(m.weight.numel() for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear))
    adapter = sum(
        work.r * sum(layer.weight.shape)
        for layer in target_layers(model, Lora(layers=1, targetModules=PROJECTIONS)).values()
    )
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    attention = kinds.count("full_attention") * config.num_attention_heads * config.head_dim
    positions = np.array([len(tokens) - 1 for tokens in work.tokens], float)
    head = config.vocab_size * config.hidden_size * sum(map(sum, work.masks))
    # A weight costs 2 FLOPs a token forwards and 2 backwards; causal attention, 2 and 4 per pair and channel.
    return 4 * (weights + adapter) * positions.sum() + 4 * head + 6 * attention * (positions**2).sum(), config


def matrix_rate(work, config, multiply):
    """FLOP/s at best, on a product shaped like the model's largest."""
    options = {"device": work.device, "dtype": getattr(torch, work.dtype)}
    x = torch.randn(4096, config.hidden_size, **options)
    weight, best = torch.randn(config.intermediate_size, config.hidden_size, **options), float("inf")
    for _ in range(30):
        began = time.perf_counter()
        multiply(x, weight)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * x.numel() * len(weight) / best


def peer_python():
    if not (PEER / ".installed").exists():
        lines = (ROOT / "constraints.txt").read_text().splitlines()
        same = [line for line in lines if line.partition("==")[0] in ("torch", "transformers", "peft")]
        install = [PEER / "bin/python", "-m", "pip", "install", "--quiet"]
        subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
        subprocess.run(
            [*install, *same, "--requirement", ROOT / "benchmarks/peer-requirements.txt"], check=True
        )
        subprocess.run([*install, "--no-deps", f"bergson=={PEER_VERSION}"], check=True)
        (PEER / ".installed").touch()
    return PEER / "bin/python"


def run_contender(name, work, directory):
    """On a CPU it gets a process of its own, for its peak memory. bergson may need its own environment."""
    needs_peer_environment = name.startswith("bergson") and not importlib.util.find_spec("bergson")
    if work.device.type == "cuda" and not needs_peer_environment:
        return measure_contender(name, work, directory)
    (directory / "workload.json").write_text(json.dumps(asdict(work)))
    python = peer_python() if needs_peer_environment else sys.executable
    command = [python, "-m", "benchmarks.contenders", name, directory]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr.strip().splitlines()[-1:] or process.returncode)
    return json.loads((directory / f"{name}.json").read_text())


def run_contest(work, names, directory):
    """Print each contender's figures, with its time relative to the first one's, and return the times."""
    times = {}
    for name in names:
        try:
            result = run_contender(name, work, directory)
        except Exception as error:  # a peer that runs out of memory must not end the benchmark
            print(f"{name:<28}failed: {one_line(error)}", flush=True)
        else:
            times[name] = result["seconds"]
            shares = "".join(f"  {key} {share:.1%}" for key, share in result.get("shares", {}).items())
            details = f"{result['peak'] / 1e9:8.1f}{result['warm_up_seconds']:10.1f}{shares}"
            print_row(name, work, times[name], next(iter(times.values())), details)
        release_memory()
    return times


def print_row(name, work, seconds, first_seconds, details):
    row_count = len(work.tokens)
    figures = f"{seconds / row_count:8.4f}{row_count / seconds:8.2f}{seconds / first_seconds:8.2f}"
    print(f"{name:<28}{figures}{details}", flush=True)


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a hub id, a directory or one of {', '.join(SHAPES)}")
    parser.add_argument("--layers", type=int, help="of the random model")
    parser.add_argument("--narrower", type=int, default=1, help="divides the random model's widths")
    parser.add_argument("--rows", type=Path, help="a data file; by default, random tokens")
    parser.add_argument("--count", type=int, default=48, help="rows to time")
    parser.add_argument("--length", default="160", help="of the random rows: a token count, or `chat`")
    parser.add_argument("--r", type=int, default=64)
    parser.add_argument("--dtype", default=default_dtype())
    default_contenders = f"{CPU_CONTENDERS} {WARMUP_CONTENDERS}".split()
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=default_contenders)
    args = parser.parse_args(arguments)
    if args.rows and args.model in SHAPES:
        parser.error("a random model has no tokenizer for --rows")
    return args


def run_benchmark(args):
    model, on_gpu = args.model or SMOL, torch.cuda.is_available()
    options = {"layers": args.layers, "narrower": args.narrower, "r": args.r, "dtype": args.dtype}
    work = workload(model, args.rows, args.count, args.length, **options)
    flops, config = needed_flops(work)
    ways = {"floor": products.linear, "floor, by torch's default": torch.nn.functional.linear}
    rates = {name: matrix_rate(work, config, way) for name, way in list(ways.items())[: 1 if on_gpu else 2]}
    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    length = np.mean(list(map(len, work.tokens)))
    print(f"{model}, r = {work.r}, {work.dtype}; {len(work.tokens)} rows of {length:.0f} tokens; {machine}")
    print(f"{'':<28}{'s/row':>8}{'rows/s':>8}{'time':>8}{'peak GB':>8}{'warm-up':>10}")
    with tempfile.TemporaryDirectory() as directory:
        times = run_contest(work, args.contenders, Path(directory))
        if "lessjob" in times:
            for label, rate in rates.items():
                print_row(label, work, flops / rate, times["lessjob"], f"   at {rate / 1e9:,.0f} GFLOP/s")
            print(f"lessjob runs at {flops / times['lessjob'] / 1e9:,.0f} GFLOP/s.")
        if {"reference", "default_job"} <= times.keys():
            gain = REFERENCE_CHECKPOINTS * times["reference"] / times["default_job"]
            print(f"The reference loop at four checkpoints takes {gain:.1f} times as long as a default job.")
        if set(WARMUP_CONTENDERS.split()) <= times.keys():
            ours, plain = (np.load(Path(directory, f"{side}_warmup.npy")) for side in ("lessjob", "loop"))
            difference = np.linalg.norm(ours - plain) / np.linalg.norm(plain)
            print(f"The two warmups' updates differ by {difference:.1e} of their size.")


def main(arguments):
    """On a GPU, without `--model`, run GPU_SUITE. Other arguments override those of each of its entries."""
    is_suite = torch.cuda.is_available() and not parse_arguments(arguments).model
    for suite_arguments in GPU_SUITE if is_suite else [""]:
        run_benchmark(parse_arguments([*suite_arguments.split(), *arguments]))


if __name__ == "__main__":
    main(sys.argv[1:])
