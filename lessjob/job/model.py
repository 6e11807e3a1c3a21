"""A job's base model, and the one that `evaluate` may train in its place."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from lessjob.job.base import Count, Section, is_remote, resolve

MAX_GPUS = 16  # one copy of the model lives on one machine


class Model(Section):
    name: str
    """A Hugging Face Hub id, a folder or an s3:// prefix."""
    revision: str | None = None
    """A branch, tag or commit of a hub model. `prepare` pins the commit that it names."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The base weights' type. `auto` is float32 on CPU and bfloat16 on CUDA; the warmup pins it."""
    precision: Literal["fp8"] | None = None
    """`fp8` multiplies the blocks' frozen weights in 8 bits, which is faster on a GPU and less exact."""
    compile: bool | None = None
    """Run large passes on a GPU through `torch.compile`. It is off by default."""
    gpus: Annotated[Count, Field(le=MAX_GPUS)] | None = None
    """GPUs for one copy of the model. By default, a local run takes as few as fit, and a pod asks for one."""
    chat_template: str | None = None
    """A Jinja template, or a file that holds one, to use in place of the model's own."""
    template_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template, such as `preserve_thinking`."""

    @field_validator("name")
    @classmethod
    def _folder_or_hub_id(cls, name: str, info: ValidationInfo) -> str:
        if name.startswith("hf://"):
            raise ValueError("give a hub model by its id, without hf://")
        location = resolve(name, info)
        is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not Path(location).is_dir()
        return name if is_hub_id else location.rstrip("/")

    @field_validator("dtype", mode="before", json_schema_input_type=str)
    @classmethod
    def _short_dtype(cls, dtype: Any) -> Any:
        return {"fp32": "float32", "bf16": "bfloat16"}.get(str(dtype), dtype)

    @field_validator("chat_template")
    @classmethod
    def _template_or_file(cls, template: str | None, info: ValidationInfo) -> str | None:
        return template if template is None or _is_jinja(template) else resolve(template, info)

    @model_validator(mode="after")
    def _revision_needs_hub(self) -> Self:
        if self.revision and not self.on_hub:
            raise ValueError("revision is for hub models; a folder or prefix is identified by its content")
        return self

    @property
    def on_hub(self) -> bool:
        return not is_remote(self.name) and not Path(self.name).is_absolute()

    @property
    def template_file(self) -> str | None:
        return self.chat_template if self.chat_template and not _is_jinja(self.chat_template) else None


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
