"""The commands that the report recommends. Each runs as printed, from any directory.

They name the store, not the job file: the store has the job with its `--set` overrides, wherever it ran.
"""

import json
import shlex
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import NamedTuple

from lessjob.job.evaluation import MAX_SEEDS, Arm, Evaluate
from lessjob.report.evaluation import Evidence
from lessjob.report.facts import EvaluationConfig, Facts, MethodFacts
from lessjob.report.verdict import Verdict
from lessjob.report.wording import counted

_DEFAULT_SEEDS = Evaluate.model_fields["seeds"].default
_EVALUATE_FLAGS = {"epochs": "--epochs", "batchSize": "--batch-size", "lr": "--lr"}


class Recommendation(NamedTuple):
    description: str
    command: str | None  # None if the user must act first


def recommend_steps(facts: Facts, ranking: MethodFacts, verdict: Verdict) -> list[Recommendation]:
    """List what to do next with a ranking, the recommended step first.

    Args:
        facts: The report's data.
        ranking: The method that the steps are for.
        verdict: That method's verdict. If it has evaluations, the steps keep to their arms and sizes.

    Returns:
        At least one step.
    """
    if len(ranking.diagnostics["unmatched_subtasks"]) == len(facts.subtasks):
        return [Recommendation("Use another method, or add targets that share words with the pool.", None)]
    top_id = facts.rows[int(ranking.top[0])].id
    explain = Recommendation(
        "Inspect the top row's score, by token and by target.",
        shlex.join([*build_explain_prefix(facts, ranking), *build_id_arguments(top_id)]),
    )
    tested = [
        (evidence, config)
        for evidence in verdict.evidence
        if (config := facts.evaluation_configs[facts.comparisons.index(evidence.comparison)])
    ]
    steps = _recommend_tested(facts, ranking, tested) if tested else _recommend_untested(facts, ranking)
    inspection = [explain] if ranking.is_explainable else []
    return inspection + steps if verdict.status == "bad" else steps + inspection


def build_explain_prefix(facts: Facts, ranking: MethodFacts) -> list[str]:
    """Return the words of `lessjob explain` for a method, up to the subtask and the row's id."""
    return _build_command(facts, "explain", f"--method={ranking.method}")


def build_id_arguments(row_id: str) -> list[str]:
    """Return `row_id` as final arguments, so that it is not parsed as an option."""
    return ["--", row_id] if row_id.startswith("-") else [row_id]


def _recommend_untested(facts: Facts, ranking: MethodFacts) -> list[Recommendation]:
    """Recommend the top K or, if another method was evaluated, that evaluation's size and recipe."""
    section = next((config.section for config in facts.evaluation_configs if config), None)
    top = section.top[0] if section and section.top else ranking.diagnostics["k"]
    rows = counted(top, "row") if isinstance(top, int) else f"{top} of the rows"
    arms = [Arm(method=ranking.method, without=without) for without in ranking.possible_directions]
    steps = [
        Recommendation(
            f"Untested: write the pool without the top {rows}."
            if arm.without
            else f"Untested: write the top {rows}, to train on.",
            _build_select(facts, arm, top),
        )
        for arm in arms
    ]
    if not facts.has_heldout:
        description = (
            "Read the top rows. To evaluate them, set heldout in the job to more examples of the behaviour, "
            "and run the job again."
        )
        return [Recommendation(description, None), *steps]
    if not arms:
        return [Recommendation("No selection is possible from this pool. Add rows to it.", None)]
    description = f"Evaluate the top {rows} against random rows. Delete an --arm that you do not need."
    command = _build_command(facts, "evaluate", f"--top={top}", *_build_arm_arguments(arms))
    command += _build_recipe_arguments(section) if section else []
    return [Recommendation(description, shlex.join(command)), *steps]


def _recommend_tested(
    facts: Facts, ranking: MethodFacts, tested: Sequence[tuple[Evidence, EvaluationConfig]]
) -> list[Recommendation]:
    steps = []
    for evidence, config in sorted(tested, key=lambda pair: pair[0].status != "good"):
        arm = config.arms[evidence.arm["arm"]].model_copy(update={"method": ranking.method})
        rows = f"the top {counted(evidence.arm['chosen'], 'row')}"
        output = f"the pool without {rows}" if arm.without else rows
        top = evidence.arm["top"] or config.section.top[0]  # format 1 recorded no `top` and had one size
        select = _build_select(facts, arm, top, skip_warmup=config.section.skip_warmup)
        if evidence.status == "good":
            steps.append(Recommendation(f"Write {output}, as evaluated.", select))
        elif evidence.status == "bad":
            description = f"Do not use {output}: random rows did better. Try another method or more targets."
            steps.append(Recommendation(description, None))
        else:
            steps.append(_recommend_more_seeds(facts, evidence, config, arm))
            steps.append(Recommendation(f"Write {output}, although the evaluation was inconclusive.", select))
    return steps


def _recommend_more_seeds(
    facts: Facts, evidence: Evidence, config: EvaluationConfig, arm: Arm
) -> Recommendation:
    """Repeat the arm with the same recipe and twice the seeds. Finished trials are not trained again."""
    seed_count = min(MAX_SEEDS, max(_DEFAULT_SEEDS, 2 * evidence.seed_count))
    if seed_count == evidence.seed_count or sum(evidence.comparison["heldout_rows"].values()) < 2:
        return Recommendation(
            "Add rows to heldout, and evaluate again. More seeds would not settle it.", None
        )
    arguments = [f"--top={', '.join(map(str, config.section.top))}", *_build_arm_arguments([arm])]
    arguments.append(f"--seeds={seed_count}")
    arguments += _build_recipe_arguments(config.section)
    if not facts.has_heldout:
        arguments.append(_format_override("heldout", config.heldout))
    description = (
        f"Evaluate {evidence.arm['family']} again with {seed_count} seeds. Finished trials are reused."
    )
    return Recommendation(description, shlex.join(_build_command(facts, "evaluate", *arguments)))


def _build_recipe_arguments(section: Evaluate) -> list[str]:
    """Return the options for the keys of `section` that define the training and the metrics."""
    settings = section.model_dump(
        mode="json", exclude={"top", "target", "arms", "seeds"}, exclude_defaults=True
    )
    return [
        f"{_EVALUATE_FLAGS[key]}={value}"
        if key in _EVALUATE_FLAGS
        else _format_override(f"evaluate.{key}", value)
        for key, value in settings.items()
    ]


def _build_select(facts: Facts, arm: Arm, top: int | str, *, skip_warmup: bool = False) -> str:
    arguments = [f"--method={arm.method}", f"--top={top}"]
    if arm.rule != Arm().rule:
        arguments.append(f"--rule={arm.rule}")
    arguments += [f"--quota={trait}={quota}" for trait, quota in arm.quotas.items()]
    arguments += ["--skip-warmup"] * skip_warmup + ["--exclude"] * arm.without
    rows = f"top{top}".replace("%", "pct")
    name = f"{facts.target}-{arm.method}-" + (
        f"without-{rows}{facts.pool_suffix}" if arm.without else f"{rows}.jsonl"
    )
    # In the directory of an input's glob, `select` would refuse a name that the glob matches.
    outputs = (name, f"{name}.provenance.json")
    if any(fnmatch(output, pattern) for output in outputs for pattern in facts.input_patterns):
        name = f"selections/{name}" if "://" in facts.store else f"{facts.store}/selections/{name}"
    return shlex.join(_build_command(facts, "select", *arguments, f"--out={name}"))


def _build_arm_arguments(arms: Sequence[Arm]) -> list[str]:
    """Spell `arms` with `--arm`, unless one has quotas or a rule whose spaces `--arm` would strip."""
    if any(arm.quotas or any(part != part.strip() for part in arm.rule.split(":")) for arm in arms):
        return [_format_override("evaluate.arms", [arm.model_dump(exclude_defaults=True) for arm in arms])]
    return [f"--arm={'without:' * arm.without}{arm.method}:{arm.rule}" for arm in arms]


def _format_override(key: str, value: object) -> str:
    return f"--set={key}={json.dumps(value, ensure_ascii=False)}"


def _build_command(facts: Facts, name: str, *arguments: str) -> list[str]:
    return ["lessjob", name, facts.store, f"--target={facts.target}", *arguments]
