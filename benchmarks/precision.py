"""How closely bfloat16 and FP8 features agree with float32 ones, at the last checkpoint of a run."""

import argparse

import numpy as np
from scipy.stats import spearmanr

from lessjob.compute.loading import load_checkpoint
from lessjob.method import fp8, model
from lessjob.method.features import features
from lessjob.method.network import Network
from lessjob.run.opening import open_run
from lessjob.store import models

PRECISIONS = ("bfloat16", "fp8")


def compute_unit_features(run, rows, precision):
    """With `fp8`, all but the frozen products is in the device's default dtype."""
    dtype = model.default_dtype() if precision == "fp8" else precision
    base = model.load(models.fetch(run.job.model, run.pin, weights=True), dtype)
    if precision == "fp8":
        fp8.quantise_blocks(base)
    network = Network(base, run.lora)
    checkpoint = load_checkpoint(run.store, run.checkpoint(run.scored_epochs[-1]))
    batches = list(features(network, checkpoint, run.job.features, rows, pool=True))
    joined = {method: np.concatenate([batch[method] for batch in batches]) for method in batches[0]}
    return {
        method: values / np.linalg.norm(values, axis=1, keepdims=True) for method, values in joined.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--count", type=int, default=12, help="pool rows to compare")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    args = parser.parse_args()
    run = open_run(args.store, [])
    rows = sorted(run.pool.rows(range(args.count)), key=len, reverse=True)
    exact = compute_unit_features(run, rows, "float32")
    for precision in args.precisions:
        print_agreement(precision, exact, compute_unit_features(run, rows, precision))


def print_agreement(precision, exact, rounded):
    pairs = np.triu_indices(len(exact["whitened"]), 1)
    for method in ("whitened", "infadam"):
        same_row = (exact[method] * rounded[method]).sum(1)
        first, second = ((side[method] @ side[method].T)[pairs] for side in (exact, rounded))
        print(
            f"{precision}, {method}: a row's two features have cosine {same_row.mean():.4f} "
            f"(least {same_row.min():.4f}); "
            f"cosines between rows differ by {np.sqrt(np.mean((first - second) ** 2)):.4f} RMS, "
            f"with Spearman {spearmanr(first, second).statistic:.4f}"
        )


if __name__ == "__main__":
    main()
