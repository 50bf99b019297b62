"""Measure a row by its own text: as the chat template renders it, or at four characters a token."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tracemill.text.jsontext import dumps, loads
from tracemill.views.chat_template import Template, Turn, fitted

CHARACTERS_PER_TOKEN = 4
# What a template puts around a thought, at most.
_AROUND_REASONING = 20
_MARK = re.compile(r"tracemillthought(\d+)x")


class Ruler:
    """Messages and tools are JSON text, as in a row. Images and other media count as nothing."""

    def __init__(self, tokenizer: Any | None, counts_hidden: bool = True) -> None:
        self.tokenizer, self._counts_hidden = tokenizer, counts_hidden
        self.is_exact = tokenizer is not None

    def estimate(self, messages: Sequence[str], tools: Sequence[str] | None) -> int:
        return -(-(sum(map(len, map(text_only, messages))) + sum(map(len, tools or ()))) // CHARACTERS_PER_TOKEN)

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
            return -(-len(text) // CHARACTERS_PER_TOKEN)
        return len(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def token_starts(self, text: str) -> Sequence[int]:
        if self.tokenizer is None:
            return range(0, len(text), CHARACTERS_PER_TOKEN)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [start for start, _ in encoded["offset_mapping"]]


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
