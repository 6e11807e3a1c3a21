"""What a run would take: the adapter's size, storage, the work that is left, and GPU time."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from lessjob.checks.fitting import ranking_lora
from lessjob.checks.plan import Plan
from lessjob.method.lora import target_layers
from lessjob.run.run import Run
from lessjob.stages.stage import Cost
from lessjob.stages.table import stages_of

# Per weight and token: 2 forward and 2 backward, as frozen weights need no gradient; 2 more to recompute.
FLOPS_KEPT, FLOPS_RECOMPUTED = 4, 6


@dataclass(frozen=True)
class Left:
    """What is left of one stage."""

    stage: str
    units: int
    of_units: int
    amount: int
    noun: str  # what `amount` counts
    weight_uses: float = 0  # weights × the tokens that pass through them


@dataclass(frozen=True)
class Costs:
    parameters: int
    lora_parameters: int
    lora_tensors: int
    storage: dict[str, int]  # bytes
    left: list[Left]

    def gpu_hours(self, flops: int, tflops: float) -> float:
        return flops * sum(left.weight_uses for left in self.left) / (tflops * 1e12) / 3600


def estimate(run: Run, plan: Plan, model: PreTrainedModel | None) -> Costs:
    """`model` is the skeleton of the job's, if any stage loads it."""
    job, stages = run.job, stages_of(run.job)
    spec = (adapted := ranking_lora(run, model) if model else None) or job.lora
    layers = list(target_layers(model, spec).values()) if model and adapted else []
    lora = sum(spec.r * sum(layer.weight.shape) for layer in layers)
    sizes, (body, head) = plan.sizes(run, lora), _weights_per_token(model) if model else (0, 0)

    storage, left = dict[str, int](), []
    for stage in stages:
        units = list(stage.units(run))
        by_units = Cost(sum(unit.total - unit.done for unit in units if unit.total))
        cost = stage.cost(run, sizes) if stage.cost else by_units
        uses = sum(n * (body * of.tokens + head * sum(of.supervised)) / len(of.ids) for n, of in cost.passes)
        uses *= (1 + spec.layers) / 2 if stage.adapted else 1  # the blocks below have no backward pass
        left.append(
            Left(
                stage.name,
                sum(not unit.finished for unit in units),
                len(units),
                cost.left,
                stage.counts,
                uses,
            )
        )
        storage |= cost.storage
    storage["rows"] = sum(survey.size for survey in plan.sets.values())
    return Costs(model.num_parameters() if model else 0, lora, 2 * len(layers), storage, left)


def _weights_per_token(model: PreTrainedModel) -> tuple[float, int]:
    """Those that every token is multiplied by, and the head's, which only supervised tokens reach."""
    config, embedding = model.config.get_text_config(), model.get_input_embeddings().weight
    active = getattr(config, "num_experts_per_tok", None)
    body = 0.0
    for name, parameter in model.get_decoder().named_parameters():
        is_experts = active and ".experts." in name and parameter.ndim == 3  # [experts, …]
        if parameter is not embedding and parameter is not model.get_output_embeddings().weight:
            body += parameter[0].numel() * active if is_experts else parameter.numel()
    return body, model.get_output_embeddings().weight.numel()
