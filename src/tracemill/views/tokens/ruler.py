"""Measures a row by its own text: as the chat template renders it, or by an estimate that errs on the long side."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from tracemill.model.jsontext import loads
from tracemill.views.tokens import estimate
from tracemill.views.tokens.dialects import fitted
from tracemill.views.tokens.encoder import encoder_of
from tracemill.views.tokens.templates import Template, Turn
from tracemill.views.trainer_json import MessageDict, text_only

# The tokens that a template adds of its own: a default system prompt, and instructions on how to call tools. The keys
# of a message's JSON stand in for what it puts around each turn.
_AROUND_ROW, _AROUND_TOOLS = 24, 88
# The most that a template puts around a thought.
_AROUND_REASONING = 20
_CACHED_CHARACTERS = 1 << 24
_MARK = re.compile(r"tracemillthought(\d+)x")


class Ruler:
    """A counter of tokens, exact if it has a tokenizer.

    Messages and tools are JSON text, as in a row. Images and other media count as nothing.
    """

    def __init__(self, tokenizer: Any | None, counts_hidden: bool = True) -> None:
        self.tokenizer = tokenizer
        self.is_exact = tokenizer is not None
        self._counts_hidden = counts_hidden
        self._costs: dict[str, int] = {}
        self._cached_characters = 0

    @cached_property
    def turn_tokens(self) -> re.Pattern[str] | None:
        """A pattern for the tokens that open or end a turn, if the tokenizer is known."""
        tokens = encoder_of(self.tokenizer).turn_tokens if self.is_exact else ()
        return re.compile("|".join(map(re.escape, tokens))) if tokens else None

    def length(self, messages: Sequence[str], tools: Sequence[str] | None) -> int:
        """Returns the length of a row."""
        if self.tokenizer is None:
            return self.estimate(messages, tools)
        texts = list(map(text_only, messages))
        decoded = list(map(loads, texts))
        declared = list(map(loads, tools or ()))
        with suppress(Exception):
            template, shaped = fitted(self.tokenizer, decoded, declared)
            if shaped[-1]["role"] == "assistant":
                # A row also holds what the template puts only into a prompt, and the stop token that it leaves out.
                prefill = template.dialect.prefill + template.dialect.prefill_closing
                text = template.render(shaped) + template.missing_stop(shaped[-1]) + prefill
            else:
                text = template.render(shaped, add_generation_prompt=True)
            hidden = self._hidden_tokens(template, shaped, text) if self._counts_hidden else 0
            return self._count_rendered(text) + hidden
        # There is no template, or it refuses the row, so the JSON stands in.
        return self.count("".join([*texts, *(tools or ())]))

    def estimate(self, messages: Sequence[str], tools: Sequence[str] | None) -> int:
        """Returns the estimated length of a row, even if there is a tokenizer."""
        return int(row_tokens(sum(map(self.cost, messages)), sum(map(self.cost, tools or ()))))

    def cost(self, text: str) -> int:
        """Returns the cost of a message or tool. A search for what fits asks for the same ones many times."""
        if (known := self._costs.get(text)) is None:
            if self._cached_characters > _CACHED_CHARACTERS:
                self._costs, self._cached_characters = {}, 0
            known = self._costs[text] = estimate.cost(text_only(text))
            self._cached_characters += len(text) + 100
        return known

    def labelled(self, reply: str) -> int:
        """Counts the tokens that `sft-tokens` would train of a reply, which include the template's own."""
        reply = text_only(reply)
        if not (self.tokenizer and self.tokenizer.chat_template):
            return self.count(reply)
        template, messages = fitted(self.tokenizer, [{"role": "user", "content": "?"}, loads(reply)], [])
        turn = template.turn(messages)
        return self._count_rendered(turn.reply) if isinstance(turn, Turn) else self.count(reply)

    def count(self, text: str) -> int:
        """Counts the tokens of a plain text."""
        if self.tokenizer is None:
            return int(divide_up(estimate.cost(text), estimate.TOKEN))
        return self._count_rendered(encoder_of(self.tokenizer).escaped(text))

    def token_starts(self, text: str) -> np.ndarray:
        """Returns the character at which each token of a plain text begins."""
        if self.tokenizer is None:
            return estimate.token_starts(text)
        return encoder_of(self.tokenizer).token_starts(text)

    def _count_rendered(self, text: str) -> int:
        """Counts the tokens of a text that is escaped, and in which any control token is therefore meant as one."""
        return encoder_of(self.tokenizer).count(text)

    def _hidden_tokens(self, template: Template, messages: list[MessageDict], text: str) -> int:
        """Counts the tokens of the thoughts, even empty ones, that a template shows only in the last turn.

        Without them a start of a row could be longer than the row, and TRL swaps in a template that shows them all.
        """
        thoughts = {at: _thought(message) for at, message in enumerate(messages) if message["role"] == "assistant"}
        shown: set[int] = set()
        if any(thoughts.values()):
            marked = [_with_mark(message, at) if thoughts.get(at) else message for at, message in enumerate(messages)]
            shown = set(map(int, _MARK.findall(template.render(marked))))
        hidden = [self._count_rendered(thought) + 1 for at, thought in thoughts.items() if thought and at not in shown]
        if "</think>" not in text:
            return sum(hidden) + _AROUND_REASONING * len(hidden)
        missing_tags = max(0, len(thoughts) - text.count("</think>"))
        return sum(hidden) + missing_tags * self._count_rendered("<think>\n\n</think>\n\n")


def row_tokens(messages: Any, tools: Any) -> Any:
    """Returns the estimated length of a row from the cost of its messages and of its tools, as numbers or arrays."""
    return divide_up(messages + tools, estimate.TOKEN) + _AROUND_ROW + _AROUND_TOOLS * (tools > 0)


def divide_up(amount: Any, unit: int) -> Any:
    """Divides a whole number, or an array of them, and rounds up."""
    return -(-amount // unit)


def _thought(message: MessageDict) -> str:
    """Returns a reply's reasoning, from its own field or from the tags in its text."""
    inline = message["content"].rpartition("</think>")[0]
    return str(message.get("reasoning_content") or inline.rpartition("<think>")[2]).strip()


def _with_mark(message: MessageDict, number: int) -> MessageDict:
    """Puts a unique mark in a reply's thought. Its own words would not do, as they may also stand elsewhere."""
    mark = f"tracemillthought{number}x"
    if message.get("reasoning_content"):
        return message | {"reasoning_content": mark}
    return message | {"content": message["content"].replace("</think>", f"{mark}</think>")}
