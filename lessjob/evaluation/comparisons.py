"""Put finished trials side by side. Each comparison is a commit, so it outlives the job that asked for it."""

import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from lessjob.evaluation import arms
from lessjob.evaluation.arms import RANDOM, Experiment, Trial
from lessjob.evaluation.intervals import Table, estimate
from lessjob.report.evaluation import TOWARDS, Evidence
from lessjob.report.facts import EvaluationConfig
from lessjob.run.inputs import HELDOUT, POOL, target_label
from lessjob.run.requests import history
from lessjob.run.run import Run
from lessjob.selection.candidates import target_of
from lessjob.store import layout
from lessjob.store.chain import Chain, read_chain, read_file
from lessjob.store.manifest import Manifest

MEASURES, COMPARISON = "losses.jsonl", "comparison.json"

Json = dict[str, Any]
Tables = dict[str, dict[str, Table]]  # an arm's values, by metric and subtask


def commit_comparison(run: Run, experiment: Experiment) -> None:
    inputs = [
        run.heads[chain] for trial in experiment.trials for chain in experiment.measures(trial).values()
    ]
    chain = Chain(run.store, experiment.comparison_chain, inputs=inputs)
    if not chain.finished:
        adapters = {_adapter_folder(trial): trial.chain for trial in experiment.trials}
        meta = {"pool": run.pool.chain, "heldout": experiment.heldout_key, "adapters": adapters}
        chain.add(
            COMPARISON, json.dumps(_measured(run, _described(run, experiment), meta), indent=2).encode()
        )
        chain.commit(meta=meta)
    run.heads[chain.name] = chain.commits[-1]


def read_comparison(run: Run, commit: Manifest) -> Json:
    """An entry of evaluation.json."""
    comparison: Json = json.loads(read_file(run.store, commit, COMPARISON))
    if commit.format > 1:
        return comparison
    for arm in comparison["arms"]:  # each was a selection, and the last was random
        is_random = arm is comparison["arms"][-1]
        arm |= {"family": arm["arm"], "top": None, "chosen": arm["rows"][0], "without": False}
        arm |= {
            "control": None if is_random else RANDOM,
            "expects": -1 if arm["arm"].startswith("bottom:") else 1,
        }
    return _measured(run, comparison | {"model": None, "metrics": ["loss"]}, commit.meta)


def comparisons(run: Run, key: str) -> list[Manifest]:
    """A target set's with this pool and these held-out rows, newest first, less any within a larger one.

    One that holds the job's own evaluation comes before all.
    """
    found = [
        head
        for head in run.heads.under(layout.comparisons(key))
        if head.meta.get("pool", layout.POOL) == run.chain_of(POOL)
        and (not run.job.heldout or head.meta["heldout"] == run.keys[HELDOUT])
    ]
    parts = {head.chain: {*head.meta["adapters"], *head.inputs} for head in found}
    widest = [head for head in found if not any(parts[head.chain] < other for other in parts.values())]
    own = arms.designed(run) if run.job.evaluate and widest[1:] else None
    ours = parts.get(own.comparison_chain, set()) if own else set()
    return sorted(widest, key=lambda head: (ours <= parts[head.chain], head.time, head.chain), reverse=True)


def read_evaluation(run: Run, commit: Manifest) -> tuple[Json, EvaluationConfig | None]:
    """Read a comparison with the job keys that it was requested with.

    Args:
        run: Any run of the store with the comparison's pool.
        commit: The comparison's commit.

    Returns:
        An entry of evaluation.json, and its configuration unless the job log lacks it. An arm has `outdated`
        if the same options now select other rows, as they may after the pool is scored again.
    """
    comparison = read_comparison(run, commit)
    requested = _find_requesting_run(run, commit, comparison)
    if not requested or not requested.job.evaluate:
        return comparison, None
    if experiment := arms.designed(requested):
        trained = set(commit.meta["adapters"].values())
        outdated = {t.variant.label for t in experiment.trials if t.chain not in trained}
        for arm in comparison["arms"]:
            if arm["control"] and arm["arm"] in outdated:
                arm["outdated"] = True
    arms_by_label = {variant.label: variant.arm for variant in arms.variants(requested)}
    return comparison, EvaluationConfig(requested.job.evaluate, arms_by_label, requested.job.heldout)


def _find_requesting_run(run: Run, commit: Manifest, comparison: Json) -> Run | None:
    """Return the run of the last request before `commit` that has its inputs and its arms."""
    if layout.JOB in run.heads.damaged:
        return None
    own_arms = (
        arm for arm in comparison["arms"] if not arm["arm"].removeprefix("without:").startswith(RANDOM)
    )
    expected_tops, match = {arm["arm"]: arm["top"] for arm in own_arms}, None
    for request in history(run.heads):
        has_same_inputs = (request.keys[POOL], request.keys.get(HELDOUT)) == (
            run.keys[POOL],
            commit.meta["heldout"],
        )
        if not has_same_inputs or not request.job.get("evaluate"):
            continue
        requested = request.to_run(run.heads)
        target = target_of(requested.job, request.job["evaluate"].get("target"))
        if not commit.chain.startswith(layout.comparisons(request.keys[target_label(target)])):
            continue
        # Format 1 did not record an arm's `top`.
        tops = {
            v.label: v.top if commit.format > 1 else None for v in arms.variants(requested) if not v.is_random
        }
        if tops == expected_tops:
            match = requested
            if request.time <= commit.time:
                break
    return match


def _described(run: Run, experiment: Experiment) -> Json:
    """A comparison, as far as it doesn't depend on what was measured."""
    by_label = defaultdict(list)
    for trial in experiment.trials:
        by_label[trial.variant.label].append(trial)

    def arm(trials: list[Trial]) -> Json:
        variant, count = trials[0].variant, trials[0].chosen
        # Groups may leave random rows a little short. A file that outgrows the pool has no match in it.
        is_matched = variant.control and math.isclose(
            by_label[variant.control][0].chosen, count, rel_tol=0.1, abs_tol=2
        )
        return {
            "arm": variant.label,
            "family": variant.family,
            "top": variant.top,
            "chosen": count,
            "without": variant.arm.without,
            "control": variant.control if is_matched else None,
            # Whether it should bring the model towards the held-out answers, or keep it from them.
            "expects": -1 if variant.arm.without != (variant.arm.bottom and not variant.is_random) else 1,
            **{key: [run.heads[t.chain].meta[key] for t in trials] for key in ("rows", "supervised_tokens")},
            "adapters": [_adapter_folder(trial) for trial in trials],
        }

    heldout, model = run.rows(experiment.heldout_key).index, run.job.trained_model
    return {
        "training": arms.training_settings(experiment.recipe),
        "model": model and (model.name if model.on_hub else PurePosixPath(model.name).name),
        "metrics": experiment.metrics,
        "heldout_rows": dict(sorted(Counter(compress(heldout.subtasks, heldout.wanted)).items())),
        "arms": [arm(trials) for trials in by_label.values()],
    }


def _measured(run: Run, comparison: Json, meta: Mapping[str, Any]) -> Json:
    """With each arm's results, and its differences from the arms that it is to be compared with."""
    tables: dict[str, Tables] = {}
    for arm in comparison["arms"]:
        digests = [meta["adapters"][folder].rpartition("/")[2] for folder in arm["adapters"]]
        tables[arm["arm"]] = {
            metric: _by_subtask(run, metric, [layout.measured(metric, d, meta["heldout"]) for d in digests])
            for metric in comparison["metrics"]
        }
        arm["metrics"] = {metric: _summary(own) for metric, own in tables[arm["arm"]].items()}
    by_label = {arm["arm"]: arm for arm in comparison["arms"]}
    for label, arm in by_label.items():
        others = [arm["control"], "all"] if arm["control"] else ["none"] * (label == "all")
        arm["differences"] = [
            {"against": other, "metric": metric, **_difference(tables[label][metric], tables[other][metric])}
            for other in others
            if other in tables
            for metric in comparison["metrics"]
        ]
        if loss := arm["metrics"].get("loss"):
            chance = by_label[arm["control"] or label]["metrics"]["loss"]["mean"]
            arm["against_random"] = loss["mean"] / chance - 1 if chance else 0.0
            arm["loss"], arm["per_subtask"] = (
                {k: v for k, v in loss.items() if k != "per_subtask"},
                loss["per_subtask"],
            )
    return comparison | {"enough": dict(_enough(comparison, tables))}


def _by_subtask(run: Run, metric: str, chains: Sequence[str]) -> dict[str, Table]:
    """From each seed's chain. They all list the rows in one order."""
    seeds = []
    for chain in chains:
        values = defaultdict(list)
        for commit in read_chain(run.store, chain):
            for row in map(json.loads, read_file(run.store, commit, MEASURES).splitlines()):
                values[row["subtask"]].append(row[metric])
        seeds.append(values)
    return {subtask: np.array([seed[subtask] for seed in seeds]) for subtask in sorted(seeds[0])}


def _summary(tables: Mapping[str, Table]) -> Json:
    def over_seeds(values: list[float]) -> Json:
        spread = statistics.stdev(values) if len(values) > 1 else None
        return {"mean": statistics.fmean(values), "spread": spread, "seeds": values}

    means = {subtask: list(map(statistics.fmean, table)) for subtask, table in tables.items()}
    overall = over_seeds(list(map(statistics.fmean, zip(*means.values(), strict=True))))
    return overall | {"per_subtask": {subtask: over_seeds(seeds) for subtask, seeds in means.items()}}


def _difference(ours: Mapping[str, Table], theirs: Mapping[str, Table]) -> Json:
    paired = {subtask: table - theirs[subtask] for subtask, table in ours.items()}
    return estimate([*paired.values()]) | {"per_subtask": {name: estimate([t]) for name, t in paired.items()}}


def _enough(comparison: Json, tables: Mapping[str, Tables]) -> Iterator[tuple[str, str]]:
    """For each arm with several sizes, the smallest that is not clearly worse than its best.

    If some sizes beat their random controls, only those are considered.
    """
    metric, families = comparison["metrics"][0], defaultdict(list)
    for arm in sorted(comparison["arms"], key=lambda arm: arm["chosen"]):
        if arm["control"]:
            families[arm["family"]].append(arm)
    for family, sizes in families.items():
        has_several = len(sizes) > 1
        sizes = [arm for arm in sizes if Evidence(comparison, arm).status == "good"] or sizes
        best = max(sizes, key=lambda arm: arm["expects"] * TOWARDS[metric] * arm["metrics"][metric]["mean"])
        gaps = {
            arm["arm"]: _difference(tables[arm["arm"]][metric], tables[best["arm"]][metric]) for arm in sizes
        }
        if has_several and gaps[best["arm"]]["interval"]:
            yield family, next(label for label, gap in gaps.items() if not gap["real"])


def _adapter_folder(trial: Trial) -> str:
    """Where `pull` puts a trial's adapter."""
    arm = re.sub(r"[^A-Za-z0-9]+", "-", trial.variant.label)[:60].strip("-")
    return f"evaluate/{arm}-seed{trial.number}-{trial.digest[:8]}"
