"""What every contender is timed on. The peer's environment reads this too, so it doesn't import lessjob."""

import zlib
from dataclasses import dataclass

import torch
import transformers

from benchmarks.shapes import SHAPES

PROJECTIONS = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]
DIM = 32768
STEP = 14  # of the made-up checkpoint
BATCH_SIZE, LR = 16, 1e-4


@dataclass
class Workload:
    model: str  # a directory, or a key of SHAPES for random weights
    layers: int | None  # of the random model, if not all
    r: int
    dtype: str
    tokens: list[list[int]]
    masks: list[list[bool]]
    narrower: int = 1  # the random model's widths are divided by this

    @property
    def device(self):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def build(self, device=None):
        dtype = getattr(torch, self.dtype)
        torch.manual_seed(0)
        with torch.device(device or self.device):
            if self.model in SHAPES:
                config = SHAPES[self.model](self.layers, self.narrower)
                model = getattr(transformers, config.architectures[0])._from_config(config, dtype=dtype)
            else:
                model = transformers.AutoModelForCausalLM.from_pretrained(
                    self.model, dtype=dtype, use_kernels=False
                )
        return model.requires_grad_(False).eval()

    def labels(self):
        """As transformers takes them."""
        rows = zip(self.tokens, self.masks, strict=True)
        return [[token if kept else -100 for token, kept in zip(*row, strict=True)] for row in rows]


def made_up_state(name, parameter):
    """An adapter tensor with its m and v, of about the sizes that a warmup leaves."""
    generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
    value, m, root = torch.randn(3, *parameter.shape, generator=generator, device=parameter.device)
    return value * (0.02 if "lora_A" in name else 1e-3), m * 1e-5, (root * 1e-5) ** 2 + 1e-12
