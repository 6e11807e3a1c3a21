"""Conversations to tokens and masks. Every stage uses the ones made here."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lessjob.data.example import FullSequence, RowError
from lessjob.data.markup import RENDERED
from lessjob.data.spans import Format, Rendered
from lessjob.data.template import PLAIN, Template, own_templates
from lessjob.data.tokens import Tokenized, Tokens, load_tokenizer
from lessjob.data.turns import Conversation, Message
from lessjob.data.windows import get_window_indices
from lessjob.errors import ModelError

MAX_ROW_TOKENS = 1 << 18  # read of one row, unless `max_len` is larger; it bounds the tokenizer's memory
_SPARE_TOKENS = 1024  # a cut in the text may change the last few tokens before it


class Encoded(NamedTuple):
    tokens: NDArray[np.int32]
    mask: NDArray[np.bool_]
    cut_tokens: int  # of a very long row, only those that were made
    unrendered: int
    messages: list[Message]  # without markup that the template adds anyway
    full: FullSequence | None
    exceeds_token_limit: bool


class Encoder:
    """A model's tokenizer and chat template. `folder` needs no weights, and torch need not be installed."""

    def __init__(
        self,
        folder: Path,
        *,
        template: str | None,
        template_args: Mapping[str, Any],
        max_len: int,
        embeddings: int | None = None,
    ) -> None:
        """`embeddings` is how many tokens the model knows, which may be fewer than its tokenizer does."""
        self._embeddings = embeddings
        self.max_len, self._token_limit = max_len, max(max_len, MAX_ROW_TOKENS)
        self._enough_characters = 2 * (self._token_limit + _SPARE_TOKENS)
        tokenizer = load_tokenizer(folder)
        sources = {"default": template} if template else own_templates(tokenizer, folder)
        self.template_origin = "model.chatTemplate" if template else "the model's own"
        if not sources:
            sources, self.template_origin = {"default": PLAIN}, "the plain format, as the model has none"
        if "default" not in sources:
            raise ModelError(f"The model has templates {', '.join(sources)}. Give one as model.chatTemplate.")
        self.tokens = Tokens(tokenizer, folder, sources.values())
        variables = {
            **tokenizer.special_tokens_map,
            "document_start": self.tokens.document_start,
            **template_args,
        }
        try:
            self._chat = Format(Template(sources["default"], variables), self.tokens)
        except RowError as error:
            raise ModelError(
                f"The chat template ({self.template_origin}) fails on a simple conversation: {error}. "
                "Give one as model.chatTemplate that prints each message's content, after a header that "
                "add_generation_prompt also prints."
            ) from error
        self._with_tools: Format | RowError = self._chat
        if "tool_use" in sources:
            self._with_tools = self._tool_format(sources["tool_use"], variables)

    def encode(self, conversations: Sequence[Conversation]) -> list[Encoded | RowError]:
        """One result for each, in order. Batches are much faster than single rows."""
        rendered = [self._render(conversation) for conversation in conversations]
        ordinary = [row.parts[0] for row in rendered if isinstance(row, Rendered) and self._is_ordinary(row)]
        batch = iter(self.tokens.encode(ordinary))
        results: list[Encoded | RowError] = []
        for row in rendered:
            try:
                if isinstance(row, RowError):
                    raise row
                results.append(self._mask(next(batch) if self._is_ordinary(row) else self._alone(row), row))
            except RowError as error:
                results.append(error)
        return results

    def _is_ordinary(self, row: Rendered) -> bool:
        return len(row.parts) == 1 and len(row.parts[0]) <= self._enough_characters

    def _alone(self, row: Rendered) -> Tokenized:
        """A tokenizer takes hundreds of bytes a character, so it gets little more than will be kept."""
        size, starts = self._enough_characters, [0, *accumulate(map(len, row.parts))]
        while True:
            parts = [
                part[: size - start] for part, start in zip(row.parts, starts, strict=False) if start < size
            ]
            found = self.tokens.encode_keeping_text(parts) if row.parts[1:] else self.tokens.encode(parts)[0]
            if size >= starts[-1] or len(found.ids) > self._token_limit + _SPARE_TOKENS:
                return found
            size *= 2

    def _tool_format(self, source: str, variables: Mapping[str, Any]) -> Format | RowError:
        try:
            return Format(Template(source, variables), self.tokens)
        except RowError as error:  # rows without tools don't need it
            return error

    def _render(self, conversation: Conversation) -> Rendered | RowError:
        try:
            if conversation.is_document:
                return self._document(conversation.messages[0]["content"])
            form = self._with_tools if conversation.tools else self._chat
            return form if isinstance(form, RowError) else form.render(conversation)
        except RowError as error:
            return error

    def _document(self, text: str) -> Rendered:
        start, end = self.tokens.document_start, self.tokens.eos
        if self.tokens.control.match(text.lstrip()):
            raise RowError(RENDERED)
        if not (text := self._chat.markup.document(text)).strip():
            raise RowError("its text is empty, but for an end token")
        parts = [start, text, end] if self.tokens.control.search(text) else [start + text + end]
        return Rendered(
            parts, [(len(start), len(start + text + end))], [], 0, [{"role": "assistant", "content": text}]
        )

    def _mask(self, tokenized: Tokenized, row: Rendered) -> Encoded:
        ids, place = tokenized
        mask = np.zeros(len(ids), np.bool_)
        for start, end in row.spans:
            # A token that is partly the model's is the model's, like the " Yes" of "Assistant: Yes"...
            first = (tokens := tokenized.touching(start, end)).start
            # ...unless it is a header that swallows the whitespace after it.
            if first < len(ids) and place(first)[0] < start and self.tokens.is_control(ids[first]):
                first += 1
            mask[first : tokens.stop] = True
        for hole in row.holes:  # as in axolotl, a token that is partly masked is masked
            mask[tokenized.touching(*hole)] = False
        mask[:1] = False  # nothing predicts the first token
        if not mask.any() and (not row.spans or len(ids) <= self._token_limit):  # or else they are past it
            if row.unrendered:
                raise RowError(
                    "its answers are only tool calls or reasoning, which this chat template can't show. "
                    "Use a model.chatTemplate that can"
                )
            raise RowError("it is a single token, so nothing in it can be predicted")
        token_ids, mask = np.array(ids[: self._token_limit], np.int32), mask[: self._token_limit]
        # Some tokenizers have a spare token past the end, as Gemma 3's has. It does no harm until it is used.
        if self._embeddings and (last := int(token_ids.max())) >= self._embeddings:
            raise ModelError(
                f"The tokenizer gives the token {self.tokens.decode([last])!r} the id {last}, and the "
                f"model's embedding has only {self._embeddings} rows. Use the tokenizer that the model was "
                "trained with, or resize its embedding and save it."
            )
        # Training and gradients use one window: the prefix, or else the one that holds the first answer.
        supervised = np.flatnonzero(mask)
        position = int(supervised[0]) if len(supervised) and supervised[0] >= self.max_len else 0
        indices = get_window_indices(position, len(token_ids), self.max_len)
        end = int(supervised.max(initial=0)) + 1
        return Encoded(
            tokens=token_ids[indices],
            mask=mask[indices],
            cut_tokens=len(ids) - len(indices),
            unrendered=row.unrendered,
            messages=row.messages,
            full=FullSequence(token_ids[:end], mask[:end]) if end > self.max_len else None,
            exceeds_token_limit=len(ids) > self._token_limit,
        )
