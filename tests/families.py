"""A tiny model of each tested family. `python -m tests.families` prints the table of docs/models.md."""

from copy import deepcopy

import transformers

from lessjob.job.ranking import Lora
from lessjob.method.lora import coverage
from tests import tiny

_HEADS = tiny.TEXT | {"intermediate_size": 64}  # quantised weights come in blocks of 32
_BASE = {key: value for key, value in _HEADS.items() if key != "head_dim"}
# The tests' rows have 15 to 50 tokens, so they reach past every window, chunk and original context here.
_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16}
_GROUPED = _ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
_LLAMA_4 = _HEADS | {"num_local_experts": 2, "intermediate_size_mlp": 64, "attention_chunk_size": 8}
_GEMMA_4 = _HEADS | {
    "num_hidden_layers": 4,
    "sliding_window": 8,
    "layer_types": 2 * _SLIDING["layer_types"],
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


def _text(model_type, *parts, **more):
    def build():
        settings = {key: value for part in (*parts, more) for key, value in part.items()}
        config = transformers.AutoConfig.for_model(model_type, **deepcopy(settings))
        return transformers.AutoModelForCausalLM.from_config(config)

    return build


def _with_vision(name, text, vision, **more):
    def build():
        config = getattr(transformers, f"{name}Config")(
            text_config=deepcopy(text), vision_config=dict(vision), **more
        )
        return getattr(transformers, f"{name}ForConditionalGeneration")(config)

    return build


FAMILIES = {
    "Llama 3": _text(
        "llama",
        _HEADS,
        _rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=16,
        ),
    ),
    "Llama 4, text only": _text("llama4_text", _LLAMA_4),
    "Llama 4": _with_vision(
        "Llama4",
        _LLAMA_4,
        _TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "Qwen 2.5": _text("qwen2", _BASE, tie_word_embeddings=True),
    "Qwen 3": _text("qwen3", _HEADS),
    "Qwen 3 MoE": _text("qwen3_moe", _HEADS, _ROUTED, num_experts=4),
    "Qwen 3 Next": _text("qwen3_next", _HEADS, tiny.LINEAR, _SHARED),
    "Qwen 3 VL": _with_vision(
        "Qwen3VL",
        _HEADS | _rope("default", mrope_section=[2, 1, 1]),
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "Qwen 3.5 and 3.6": _with_vision("Qwen3_5", _HEADS | tiny.LINEAR, _QWEN_TOWER),
    "Qwen 3.5 MoE": _with_vision("Qwen3_5Moe", _HEADS | tiny.LINEAR | _SHARED, _QWEN_TOWER),
    "Gemma 2": _text("gemma2", _HEADS, _SLIDING, final_logit_softcapping=3.0),
    "Gemma 3, text only": _text("gemma3_text", _HEADS, _SLIDING),
    "Gemma 3": _with_vision("Gemma3", _HEADS | _SLIDING, _TOWER, mm_tokens_per_image=1),
    "Gemma 4, text only": _text("gemma4_text", _GEMMA_4),
    "Mistral": _text("mistral", _HEADS, sliding_window=8),
    "Mistral Small 3": _with_vision(
        "Mistral3", _HEADS | {"model_type": "mistral"}, _TOWER | {"model_type": "pixtral", "head_dim": 8}
    ),
    "Mixtral": _text("mixtral", _HEADS, num_local_experts=4),
    "Phi 2": _text("phi", _BASE),
    "Phi 3 and 4": _text(
        "phi3",
        _BASE,
        _rope("longrope", short_factor=[1.0] * 4, long_factor=[1.0, 2.0, 4.0, 8.0]),
        max_position_embeddings=128,
        original_max_position_embeddings=28,
    ),
    "gpt-oss": _text("gpt_oss", _HEADS, _SLIDING, num_local_experts=4, num_experts_per_tok=2),
    "DeepSeek V3": _text("deepseek_v3", _BASE, _GROUPED, _LATENT, num_key_value_heads=4),
    "GLM 4.5": _text("glm4_moe", _HEADS, _GROUPED),
    "OLMo 2": _text("olmo2", _BASE),
    "OLMo 3": _text("olmo3", _BASE, _SLIDING),
    "Granite 3": _text(
        "granite", _BASE, logits_scaling=8.0, embedding_multiplier=12.0, residual_multiplier=0.22
    ),
    "Granite 4": _text(
        "granitemoehybrid",
        _BASE,
        {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
        num_hidden_layers=3,
        layer_types=["mamba", "attention", "mamba"],
        num_local_experts=4,
        shared_intermediate_size=32,
        logits_scaling=4.0,
    ),
    "LFM2": _text("lfm2", _BASE, num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"]),
    "Command A": _text("cohere2", _BASE, _SLIDING),
    "SmolLM3": _text("smollm3", _BASE, no_rope_layer_interval=2),
    "Pythia": _text("gpt_neox", _BASE),
    "GPT-2": _text("gpt2", _BASE),
}

EAGER_FAMILIES = ["Qwen 3 Next"]  # their blocks do not compile as one graph

HEADING = "| Family | `model_type` | The default adapter is on | It leaves out |\n|---|---|---|---|"


def table_row(family, model):
    adapted, left_out = (", ".join(f"`{name}`" for name in names) for names in coverage(model, Lora()))
    return f"| {family} | `{model.config.model_type}` | {adapted} | {left_out or 'nothing'} |"


if __name__ == "__main__":
    print(HEADING, *(table_row(family, build()) for family, build in FAMILIES.items()), sep="\n")
