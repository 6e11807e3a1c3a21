"""Chat templates: finding a model's own, and rendering as transformers does, but the same on every day."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from lessjob.data.example import RowError
from lessjob.data.tokens import model_setting
from lessjob.errors import ModelError, one_line

# For templates that print the date. It decides stored tokens, so it must never change.
TODAY = datetime(2026, 1, 1)

# For models that have no template. Like the date, it is part of the stored format.
PLAIN = r"""
{{- document_start }}
{%- if tools %}{{ 'Tools: ' ~ tools | tojson ~ '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize ~ ':' }}
    {%- if message.thinking %}{{ ' <think>' ~ message.thinking | trim ~ '</think>' }}{% endif %}
    {%- if message.content %}{{ ' ' ~ message.content | trim }}{% endif %}
    {%- for call in message.tool_calls %}{{ ' ' ~ call.function | tojson }}{% endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""

_OURS = ("messages", "tools", "add_generation_prompt")


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        # A template is code from the internet, so it runs in transformers' own sandbox. The public
        # `apply_chat_template` passes on plain data only, which leaves no way to fix the date.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        if taken := [name for name in _OURS if name in variables]:
            raise ModelError(f"model.templateArgs can't set {taken[0]}: it comes from each row.")
        try:
            self._compiled: jinja2.Template = _compile_jinja_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: {one_line(error)} "
                "Give a corrected one as model.chatTemplate."
            ) from error
        self.source = source
        self._variables = {"documents": None, "tools": None, "strftime_now": TODAY.strftime, **variables}

    def render(self, messages: list[dict[str, Any]], extra: Mapping[str, Any], prompt: bool = False) -> str:
        """`extra` is the row's tools and variables. With `prompt`, the text ends where a model takes over."""
        try:
            return self._compiled.render(
                {**self._variables, **extra}, messages=messages, add_generation_prompt=prompt
            )
        except Exception as error:  # a template can raise whatever Python can
            raise RowError(f"the chat template refuses this row: {one_line(error).rstrip('.')}") from error


def own_templates(tokenizer: Any, folder: Path) -> dict[str, str]:
    """The model's templates by name: `default` and, for a few models, `tool_use`. Empty for a base model."""
    # Multimodal models keep theirs in a file that only the processor reads.
    found = tokenizer.chat_template or model_setting(folder / "chat_template.json", "chat_template")
    return {"default": found} if isinstance(found, str) else dict(found or {})
