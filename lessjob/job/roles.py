"""The models of a curation file: who serves each role, where, and with which key."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from lessjob.job.base import Count, Section
from lessjob.job.secrets import check_variable_name

Provider = Literal["openai", "anthropic", "openrouter", "compatible"]
Effort = Literal["default", "none", "minimal", "low", "medium", "high", "xhigh", "max"]
Thinking = Literal["adaptive", "manual"]

# Each hosted service's address, and the variable that holds its key.
SERVICES = {
    "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    "openrouter": ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
}
THINKING: dict[str, Thinking] = {
    "claude-sonnet-5": "adaptive",
    "claude-haiku-4-5": "manual",
    "claude-haiku-4-5-20251001": "manual",
}
THINKING_BUDGETS = {"none": 0, "low": 1024, "medium": 2048, "high": 4096}
# OpenAI's models that answer any effort with an error.
_NO_REASONING = re.compile(r"\b(gpt-[34]|chatgpt-|gpt-[\d.]+-chat|o1-(mini|preview))")
_DEFAULTS = {
    "planner": {"name": "gpt-5.6-sol", "effort": "medium"},
    "drafter": {"name": "gpt-5.6-terra", "effort": "low"},
    "verifier": {"name": "gpt-5.6-terra", "effort": "medium"},
    "eval_drafter": {"name": "gpt-5.6-sol", "effort": "medium"},
    "eval_verifier": {"name": "gpt-5.6-sol", "effort": "medium"},
}


def model_key(name: str) -> str:
    """Equal for one model's names on every route: claude-haiku-4-5, anthropic/claude-4.5-haiku-20251001."""
    parts = re.split(r"[-.]", undated(name.casefold().rpartition("/")[2]))
    return "-".join(sorted(parts, key=str.isdigit) if parts[0] == "claude" else parts)


def undated(name: str) -> str:
    return re.sub(r"-\d{4}-?\d\d-?\d\d$", "", name)


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if (
        parts.scheme not in ("http", "https")
        or not parts.hostname
        or parts.port == 0
        or " " in url
        or not url.isprintable()
    ):
        raise ValueError("must be an http:// or https:// address, such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("is stored with each call, so it can't hold a password or a query; use keyEnv")
    return url.rstrip("/")


class Role(Section):
    name: str = ""
    """The model, as its service names it. By default, the role's own."""
    effort: Effort | None = None
    """How hard the model reasons. `none` turns reasoning off. `default` sends no effort, and so does null,
    which here is not a key left out. If it is left out, the role's own is sent, but not to a compatible
    server or to OpenAI's models without reasoning."""
    provider: Provider | None = None
    """The protocol. By default `compatible` if there is a `baseUrl`; else it follows from the name."""
    base_url: Annotated[str, AfterValidator(_base_url)] | None = None
    """Where the server is, if it is not the provider's own."""
    key_env: Annotated[str, AfterValidator(check_variable_name)] | None = None
    """The name of the environment variable that holds the key, such as `MY_SERVER_KEY`. Without it,
    a `baseUrl` is sent no key."""
    thinking: Thinking | None = None
    """Anthropic only: `adaptive`, or `manual` budgets. Needed for models but Sonnet 5 and Haiku 4.5."""
    max_output_tokens: Count | None = None
    """The cap on a reply, reasoning included. By default 16,384 for a plan's draft and 8,192 otherwise."""

    @model_validator(mode="after")
    def _is_servable(self) -> Self:
        if not self.name.strip():
            raise ValueError("name is required")
        if not self.name.isprintable():
            raise ValueError("name holds a control character; remove it")
        if not (self.provider or self.base_url or re.match(r"gpt-|o\d|claude-", self.name)):
            raise ValueError(f"can't tell who serves {self.name}; give its baseUrl or provider")
        if self.protocol == "compatible" and not self.base_url:
            raise ValueError("a compatible server needs its baseUrl")
        if self.protocol == "anthropic":
            self._check_thinking()
        elif self.thinking:
            raise ValueError("thinking is for the anthropic provider; use effort")
        return self

    def _check_thinking(self) -> None:
        if self.thinking_mode is None:
            raise ValueError(f"set thinking to adaptive or manual, whichever {self.name} supports")
        manual = self.thinking_mode == "manual"
        if self.effort == "minimal" or (manual and self.effort in ("xhigh", "max")):
            raise ValueError(f"{self.name} has no effort {self.effort}; use none, low, medium or high")
        budget = THINKING_BUDGETS[self.sent_effort or "none"] if manual else 0
        if self.max_output_tokens and self.max_output_tokens <= budget:
            raise ValueError(f"maxOutputTokens must be above the thinking budget of {budget}")

    @property
    def protocol(self) -> Provider:
        if self.provider or self.base_url:
            return self.provider or "compatible"
        return "anthropic" if self.name.startswith("claude-") else "openai"

    @property
    def endpoint(self) -> str:
        return self.base_url or SERVICES[self.protocol][0]

    @property
    def at_own_service(self) -> bool:
        return self.protocol in SERVICES and self.endpoint == SERVICES[self.protocol][0]

    @property
    def key_variable(self) -> str | None:
        return self.key_env or (SERVICES[self.protocol][1] if self.at_own_service else None)

    @property
    def sent_effort(self) -> Effort | None:
        unwanted = self.effort == "none" and self.protocol == "openai" and _NO_REASONING.search(self.name)
        return None if self.effort == "default" or unwanted else self.effort

    @property
    def thinking_mode(self) -> Thinking | None:
        return self.thinking or THINKING.get(self.name) if self.protocol == "anthropic" else None

    @property
    def identity(self) -> dict[str, Any]:
        """All that can change a reply."""
        return {
            "provider": self.protocol,
            "endpoint": self.endpoint,
            "model": self.name,
            "effort": self.effort,
            "thinking": self.thinking_mode,
            "max_output_tokens": self.max_output_tokens,
        }


def with_defaults(value: Any, defaults: Mapping[str, str]) -> Any:
    """A role as it was typed, filled in. A compatible server gets no default: they are the vendors'."""
    value = {"name": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        return value
    compatible = value.get("provider", "compatible" if "baseUrl" in value else None) == "compatible"
    if compatible or _NO_REASONING.search(str(value.get("name"))):
        return value
    filled = {**defaults, **value}
    # A null is spelled out, so that it holds in a copy of the file that has no nulls.
    return filled | {"effort": "default"} if filled["effort"] is None else filled


def _default(role: str) -> Any:
    return Field(default_factory=lambda: Role.model_validate(_DEFAULTS[role]))


class Models(Section):
    planner: Role = _default("planner")
    """Writes sources, and drafts and audits rule plans. By default `gpt-5.6-sol` at medium effort."""
    drafter: Role = _default("drafter")
    """Writes a training release's text. By default `gpt-5.6-terra` at low effort."""
    verifier: Role = _default("verifier")
    """Judges a training release's text. By default `gpt-5.6-terra` at medium effort."""
    eval_drafter: Role = _default("eval_drafter")
    """Writes an evaluation release's text. By default `gpt-5.6-sol` at medium effort."""
    eval_verifier: Role = _default("eval_verifier")
    """Judges an evaluation release's text. By default `gpt-5.6-sol` at medium effort."""

    @field_validator("*", mode="before", json_schema_input_type=str | Role)
    @classmethod
    def _name_or_role(cls, value: Any, info: ValidationInfo) -> Any:
        return with_defaults(value, _DEFAULTS[str(info.field_name)])
