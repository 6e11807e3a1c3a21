"""Model shapes that need no download. `narrower` divides their widths, for a test on a CPU."""

from transformers import LlamaConfig, Qwen3_5Config, Qwen3Config


def qwen_27b(layers=None, narrower=1):
    """Qwen3.6-27B's language model, beside a vision tower."""
    widths = {
        "vocab_size": 248_320,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    text = divide_widths(widths, narrower) | {
        "num_hidden_layers": layers or 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
    }
    return Qwen3_5Config(
        text_config=text,
        vision_config={"out_hidden_size": text["hidden_size"], **({"depth": 1} if narrower > 1 else {})},
        architectures=["Qwen3_5ForConditionalGeneration"],
    )


def qwen_8b(layers=None, narrower=1):
    """Qwen3-8B."""
    widths = {"vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288, "head_dim": 128}
    return Qwen3Config(
        **divide_widths(widths, narrower),
        num_hidden_layers=layers or 36,
        num_attention_heads=32,
        num_key_value_heads=8,
        architectures=["Qwen3ForCausalLM"],
    )


def smol_135m(layers=None, narrower=1):
    """SmolLM2-135M."""
    widths = {"vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
    return LlamaConfig(
        **divide_widths(widths, narrower),
        num_hidden_layers=layers or 30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        architectures=["LlamaForCausalLM"],
    )


def divide_widths(widths, narrower):
    return {name: width // narrower for name, width in widths.items()}


SHAPES = {"27b": qwen_27b, "8b": qwen_8b, "135m": smol_135m}
