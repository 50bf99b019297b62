"""Measure a row by its own text: as the chat template renders it, or by an estimate that errs on the long side."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tracemill.model.jsontext import dumps, loads
from tracemill.views.tokens import estimate
from tracemill.views.tokens.templates import Template, Turn, fitted

# The tokens that a template adds of its own: a default system prompt, and instructions on how to call tools. The keys
# of a message's JSON stand in for what it puts around each turn.
_AROUND_ROW, _AROUND_TOOLS = 24, 88
_CACHED_CHARACTERS = 1 << 24
# What a template puts around a thought, at most.
_AROUND_REASONING = 20
_MARK = re.compile(r"tracemillthought(\d+)x")


class Ruler:
    """Messages and tools are JSON text, as in a row. Images and other media count as nothing."""

    def __init__(self, tokenizer: Any | None, counts_hidden: bool = True) -> None:
        self.tokenizer, self._counts_hidden = tokenizer, counts_hidden
        self.is_exact = tokenizer is not None
        self._costs: dict[str, int] = {}
        self._cached_characters = 0

    def estimate(self, messages: Sequence[str], tools: Sequence[str] | None) -> int:
        return int(row_tokens(sum(map(self.cost, messages)), sum(map(self.cost, tools or ()))))

    def cost(self, text: str) -> int:
        """Returns the cost of a message or tool. A search for what fits asks for the same ones many times."""
        if (known := self._costs.get(text)) is None:
            if self._cached_characters > _CACHED_CHARACTERS:
                self._costs, self._cached_characters = {}, 0
            known = self._costs[text] = estimate.cost(text_only(text))
            self._cached_characters += len(text) + 100
        return known

    def length(self, messages: Sequence[str], tools: Sequence[str] | None) -> int:
        if self.tokenizer is None:
            return self.estimate(messages, tools)
        texts = list(map(text_only, messages))
        said, declared = list(map(loads, texts)), list(map(loads, tools or ()))
        # If there is no template, or it refuses the row, the JSON stands in.
        with suppress(Exception):
            template, shaped = fitted(self.tokenizer, said, declared)
            text = template.render(shaped, add_generation_prompt=said[-1]["role"] != "assistant")
            return self.count(text) + (self._hidden(template, shaped, text) if self._counts_hidden else 0)
        return self.count("".join([*texts, *(tools or ())]))

    def labelled(self, reply: str) -> int:
        """The tokens that `sft-tokens` would train of a reply, which include the template's own."""
        if not (self.tokenizer and self.tokenizer.chat_template):
            return self.count(text_only(reply))
        template, messages = fitted(self.tokenizer, [{"role": "user", "content": "?"}, loads(text_only(reply))], [])
        turn = template.turn(messages)
        return self.count(turn.full[len(turn.prompt) :] if isinstance(turn, Turn) else text_only(reply))

    def _hidden(self, template: Template, messages: list[dict[str, Any]], text: str) -> int:
        """The thoughts, even empty ones, that a template shows only in the last turn.

        Without them a start of a row could be longer than the row, and TRL swaps in a template that shows them all.
        """
        thoughts = {at: _reasoning(message) for at, message in enumerate(messages) if message["role"] == "assistant"}
        marked = [_marked(message, at) if thoughts.get(at) else message for at, message in enumerate(messages)]
        shown = set(map(int, _MARK.findall(template.render(marked)))) if any(thoughts.values()) else set()
        hidden = [self.count(thought) + 1 for at, thought in thoughts.items() if thought and at not in shown]
        if "</think>" not in text:
            return sum(hidden) + _AROUND_REASONING * len(hidden)
        return sum(hidden) + max(0, len(thoughts) - text.count("</think>")) * self.count("<think>\n\n</think>\n\n")

    def count(self, text: str) -> int:
        if self.tokenizer is None:
            return -(-estimate.cost(text) // estimate.TOKEN)
        return len(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def token_starts(self, text: str) -> Sequence[int] | np.ndarray:
        if self.tokenizer is None:
            return estimate.token_starts(text)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [start for start, _ in encoded["offset_mapping"]]


def row_tokens(messages: Any, tools: Any) -> Any:
    """Returns the estimated length of a row from the cost of its messages and of its tools, as numbers or arrays."""
    return -(-(messages + tools) // estimate.TOKEN) + _AROUND_ROW + _AROUND_TOOLS * (tools > 0)


def text_only(message: str) -> str:
    if '"content":[' not in message[:32]:
        return message
    decoded = loads(message)
    texts = (str(part.get("text", "")) for part in decoded["content"] if type(part) is dict)
    return dumps(decoded | {"content": "".join(texts)})


def _reasoning(message: dict[str, Any]) -> str:
    inline = message["content"].rpartition("</think>")[0]
    return str(message.get("reasoning_content") or inline.rpartition("<think>")[2]).strip()


def _marked(message: dict[str, Any], number: int) -> dict[str, Any]:
    """Looking for the thought itself would not do: its words may also stand elsewhere."""
    mark = f"tracemillthought{number}x"
    if message.get("reasoning_content"):
        return message | {"reasoning_content": mark}
    return message | {"content": message["content"].replace("</think>", f"{mark}</think>")}
