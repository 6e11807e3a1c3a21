"""The `data` section: how rows are read."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from lessjob.job.base import ONE_OR_MORE, Section

DEFAULT_TRAIT_FIELD = "metadata.trait_id"

Column = Annotated[str, Field(min_length=1)]
ColumnList = Annotated[list[Column], Field(min_length=1), ONE_OR_MORE]


class Columns(Section):
    """Each value is a column's name or a dotted path. Rows that have none of them are read by their shape."""

    prompt: ColumnList | None = None
    """The user's message. The texts of several columns are joined by a blank line."""
    completion: Column | None = None
    """The answer to `prompt`, or to the question that `messages` ends in."""
    reasoning: Column | None = None
    """The reasoning that leads to `completion`, or to `chosen`."""
    messages: Column | None = None
    """A list of turns, in place of `prompt` and `completion`."""
    history: Column | None = None
    """The turns before `prompt` or `messages`, as a list of turns or of [question, answer] pairs."""
    text: Column | None = None
    """A document to learn whole, with no chat template, in place of `prompt` and `completion`."""
    chosen: Column | None = None
    """The better answer of a pair, as text, turns or a whole conversation."""
    rejected: Column | None = None
    """The worse answer of a pair."""
    label: Column | None = None
    """False or 0 for an unwanted answer. If this is set, a column named `label` is not read as one."""
    system: Column | None = None
    """The system message."""
    tools: Column | None = None
    """The tools that the assistant may call."""
    id: Column | None = None
    """The row's id."""
    subtask: Column | None = None
    """The subtask of a target row."""
    group: Column | None = None
    """The group that a row belongs to, such as a contrastive pair."""

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if bool(self.chosen) != bool(self.rejected) or (self.chosen and self.chosen == self.rejected):
            raise ValueError("chosen and rejected go together, and name two different columns")
        unanswered = self.prompt and not (self.completion or self.chosen)
        unasked = self.completion and not (self.prompt or self.messages)
        if unanswered or unasked or (self.reasoning and not (self.completion or self.chosen)):
            raise ValueError(
                "prompt (or messages) and completion go together, and reasoning needs both. For pairs, give "
                "chosen and rejected in place of completion"
            )
        if sum(map(bool, (self.prompt, self.messages, self.text))) > 1:
            raise ValueError("give only one of messages, text, and prompt with completion")
        return self


class Data(Section):
    trait_field: Column = DEFAULT_TRAIT_FIELD
    """The dotted path of the field that diagnostics group rows by."""
    columns: Columns = Field(default_factory=Columns)
    """Where rows of no known shape hold their conversation and labels."""
    ignore: ColumnList | None = None
    """Fields to read every row without. A dotted path may lead into the turns, as `messages.context` does."""

    def label_paths(self) -> list[str]:
        """The columns or dotted paths that this section names as a row's labels."""
        columns = self.columns
        return [*filter(None, (self.trait_field, columns.id, columns.subtask, columns.group, columns.label))]

    def paths(self) -> list[str]:
        """Every column or dotted path that this section gives a use."""
        single = (path for path in vars(self.columns).values() if isinstance(path, str))
        return [self.trait_field, *(self.columns.prompt or []), *single]
