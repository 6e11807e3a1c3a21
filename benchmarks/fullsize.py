"""Rank a pool on Kubernetes while its pods are being removed, and then add a target set or rows, if asked.

The job's store must be new. What happened is kept in the record, and the figures are worked out from that
and the store: with a record that exists, nothing is run.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from benchmarks.disruption import VICTIMS, Disruption, Pod
from lessjob.job.file import load
from lessjob.job.ranking import Job
from lessjob.results.publishing import Publication
from lessjob.run.opening import open_run
from lessjob.stages.gradients import epoch_and_shard
from lessjob.store import layout
from lessjob.store.chain import read_chain


def timed_run(job_file, disruption, *options):
    began = time.time()
    command = [sys.executable, "-m", "lessjob", "run", job_file, "--on", "kubernetes", *options]
    with subprocess.Popen(command, stdout=sys.stderr) as controller:
        while controller.poll() is None:
            disruption.look()
            time.sleep(2)
    if controller.returncode:
        sys.exit(controller.returncode)
    disruption.look()
    return [began, time.time()]


def measure(job_file, added, grown):
    disruption = Disruption(load(Job, job_file))
    runs = {"whole": timed_run(job_file, disruption)}
    if added:
        runs["added"] = timed_run(job_file, disruption, f"--set=targets.added={added.absolute()}")
    if grown:
        runs["grown"] = timed_run(job_file, disruption, f"--set=pool={grown.absolute()}")
    return runs | {"pods": list(map(asdict, disruption.pods.values()))}


def chains_of(run, pod):
    if pod.stage == "gradients":
        return [layout.gradients(run.pool.chain, *epoch_and_shard(run, pod.index))]
    if pod.stage == "activations":
        return [
            run.whitening_chain,
            *(layout.activations(run.pool.chain, pod.index, key) for key in run.scored_keys()),
        ]
    if pod.stage == "targets":
        return [run.get_targets_chain(key, run.scored_epochs[pod.index]) for key in run.scored_keys()]
    return [run.warmup_chain]


def seconds_lost(run, pod):
    """From a removed pod's last commit, or from its start if it made none, until it was gone."""
    commits = [commit.time for chain in chains_of(run, pod) for commit in read_chain(run.store, chain)]
    return pod.ended - max([pod.started, *(moment for moment in commits if moment <= pod.ended)])


def print_losses(run, record):
    pods = [Pod(**pod) for pod in record["pods"] if pod["started"] < record["whole"][1]]
    print("| Stage | Pods removed | Pod time, s | Lost, s | Most by one pod, s | Share redone |")
    print("|---|--:|--:|--:|--:|--:|")
    for stage in (*(stage for stage in VICTIMS if any(pod.stage == stage for pod in pods)), "all"):
        own = [pod for pod in pods if stage in (pod.stage, "all")]
        lost = [seconds_lost(run, pod) for pod in own if pod.removed]
        spent = sum(pod.ended - pod.started for pod in own)
        cells = f"{spent:,.0f} | {sum(lost):,.0f} | {max(lost, default=0):.0f} | {sum(lost) / spent:.1%}"
        print(f"| {stage} | {len(lost)} | {cells} |")
    print(f"\nRemoved: {dict(Counter(pod.removed for pod in pods if pod.removed))}")


def print_times(record):
    for label in filter(record.get, ("whole", "added", "grown")):
        began, ended = record[label]
        spent = sum(p["ended"] - p["started"] for p in record["pods"] if began <= p["started"] < ended)
        print(f"The {label} run: {ended - began:,.0f} s, and {spent:,.0f} s of pod time")


def print_quality(run, set_name, kinds):
    print(f"\n| {set_name} | {' | '.join(kinds)} | Control's overlap: balanced, max, chance | Spearman |")
    print(f"|---|{'--:|' * (len(kinds) + 2)}")
    for method in run.job.methods:
        checks = Publication(run, set_name).diagnostics(method)
        found = [checks["top_by_subtask"][subtask]["traits"][kind] for subtask, kind in kinds.items()]
        cells = [f"{trait['share']:.2f} ({trait['enrichment']:.1f}×)" for trait in found]
        control = checks["control"]
        overlaps = (control["overlap"]["balanced"], control["overlap"]["max"], control["chance"])
        cells += [", ".join(f"{overlap:.4f}" for overlap in overlaps), f"{control['spearman']:+.2f}"]
        print(f"| {method}, top {checks['k']} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("--add", type=Path, help="a target set to add afterwards")
    parser.add_argument("--grow", type=Path, help="the pool with more rows, to run last")
    parser.add_argument("--record", type=Path, required=True, help="a JSON file")
    parser.add_argument(
        "--kinds", nargs="+", required=True, metavar="SUBTASK=TRAIT", help="what should be found"
    )
    args = parser.parse_args()
    if not args.record.exists():
        args.record.write_text(json.dumps(measure(args.job, args.add, args.grow), indent=1))
    record = json.loads(args.record.read_text())
    run = open_run(load(Job, args.job).store, [], "added")
    print_losses(run, record)
    print_times(record)
    for set_name in run.job.targets:
        print_quality(run, set_name, dict(pair.split("=") for pair in args.kinds))


if __name__ == "__main__":
    main()
