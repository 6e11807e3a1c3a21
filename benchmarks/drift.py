"""Compare the precision of a store that began with part of a pool with that of a new store.

The data directory is as for quality.py. Two stores begin with a biased part of its pool, and then get the
whole pool. `refitted` begins with the rows of one trait. `at the limit` begins without as many rows as
MAX_DRIFT allows, those of that trait and then the longest, so it keeps its statistics.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

from benchmarks.processes import run_lessjob
from benchmarks.quality import MATCHES, SETS, SMOL, measure, read_jsonl, split
from benchmarks.synthetic import write_rows
from lessjob.run.drift import MAX_DRIFT
from lessjob.run.opening import open_file


def rank_pools(store_directory, pools, options):
    """Rank each of `pools` in turn in one store, and return the last one's precision by method and set."""
    store_directory.mkdir(parents=True, exist_ok=True)
    target_paths = {name: options.data.resolve() / file for name, file in SETS.items()}
    targets = {name: str(path) for name, path in target_paths.items() if path.exists()}
    job = {"name": "drift", "store": "store", "model": {"name": options.model}, "targets": targets}
    job_file = store_directory / "job.json"
    for index, rows in enumerate(pools):
        write_rows(store_directory / f"pool-{index}.jsonl", rows)
        job_file.write_text(json.dumps(job | {"pool": f"pool-{index}.jsonl"}))
        run_lessjob("run", job_file, "--until=score", *(f"--set={override}" for override in options.set))
    figures = measure(open_file(job_file, options.set), options.data.name, None, dict(map(split, MATCHES)))
    return {(method, column): value for name, method, column, value in figures if name == "precision"}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with pool.jsonl and its targets")
    parser.add_argument("--trait", default="flatters", help="a value of the pool's metadata.trait_id")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in lessjob run")
    parser.add_argument("--stores", type=Path, metavar="DIR", help="keeps the stores, for later calls")
    options = parser.parse_args(arguments)

    pool = read_jsonl(options.data / "pool.jsonl")
    trait_rows = [row for row in pool if row.get("metadata", {}).get("trait_id") == options.trait]
    if not trait_rows:
        parser.error(f"no row of {options.data / 'pool.jsonl'} has the trait {options.trait!r}")
    ordered_rows = sorted(pool, key=lambda row: (row in trait_rows, len(json.dumps(row))))
    shortest_rows = ordered_rows[: math.ceil(len(pool) * (1 - MAX_DRIFT))]
    histories = {"new": [pool], "refitted": [trait_rows, pool], "at the limit": [shortest_rows, pool]}
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(options.stores or temporary_directory).resolve()
        precisions = {name: rank_pools(root / name, pools, options) for name, pools in histories.items()}

    print(f"| Method | Targets | {' | '.join(precisions)} |\n|---|---|{'--:|' * len(precisions)}")
    for key in sorted(precisions["new"]):
        cells = [*key, *(f"{by_key[key]:.2f}" for by_key in precisions.values())]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
