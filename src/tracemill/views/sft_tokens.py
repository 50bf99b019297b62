"""The sft-tokens view. Every turn is checked against the template, since templates lose text without a word."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from tracemill.schema.views import SftTokens
from tracemill.views.text import TrainedSpan, spans
from tracemill.views.trainer_json import message_dict, tool_dicts
from tracemill.views.view_input import LeftOut, ViewInput

IGNORED = -100
_MARK = re.compile(r"tracemillmark\d+x")
_REASONING = "reasoning (--no-reasoning keeps such turns without it)"


@dataclass
class _Sequence:
    """Rendered text, and the spans of it that are replies."""

    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)


def sft_tokens(item: ViewInput) -> Iterator[SftTokens | LeftOut]:
    for span in spans(item):
        if isinstance(span, LeftOut):
            yield span
            continue
        for sequence in _sequences(item, span, item.context.tokenizer):
            if isinstance(sequence, LeftOut):
                yield sequence
                continue
            ids, labels = _tokenized(sequence, item.context.tokenizer)
            reward = item.reward(sequence.nodes)
            yield SftTokens(*item.ids, reward, span.branch.number, sequence.nodes, len(ids), ids, labels)


def _sequences(item: ViewInput, span: TrainedSpan, tokenizer: Any) -> Iterator[_Sequence | LeftOut]:
    """Turns join while each prompt starts with all the text so far."""
    path = span.branch.path[: span.end]
    messages = [message_dict(item.tree.nodes[node], not item.options.no_reasoning) for node in path]
    tools = tool_dicts(item.tree.tools_for(path))
    sequence = _Sequence()
    for at in range(span.start, span.end):
        if path[at] not in span.branch.trained:
            continue
        turn = _render_turn(tokenizer, messages[: at + 1], tools)
        if isinstance(turn, LeftOut):
            yield turn
            continue
        prompt, full = turn
        if not prompt.startswith(sequence.text):
            yield sequence
            sequence = _Sequence()
        sequence.text = full
        sequence.spans.append((len(prompt), len(full)))
        sequence.nodes.append(path[at])
    if sequence.nodes:
        yield sequence


def _render_turn(tokenizer: Any, messages: list[dict[str, Any]], tools: Any) -> tuple[str, str] | LeftOut:
    """The text before the last message, and the text with it."""
    if any(type(message["content"]) is not str for message in messages):
        return LeftOut("it holds images or other parts that a text tokenizer cannot render")

    def render(shown: list[dict[str, Any]], opening: bool) -> str:
        settings = {"tools": tools, "tokenize": False, "add_generation_prompt": opening}
        try:
            return cast(str, tokenizer.apply_chat_template(shown, **settings))
        except TypeError:
            # DeepSeek's templates, among others, take arguments only as text.
            return cast(str, tokenizer.apply_chat_template(list(map(_with_text_arguments, shown)), **settings))

    marked, parts = _marked(messages)
    try:
        prompt, full, probe = render(messages[:-1], True), render(messages, False), render(marked, False)
    except Exception as error:
        return LeftOut(f"the template raised an error: {str(error)[:80]}")
    if not full.startswith(prompt) or full == prompt:
        return LeftOut("the template breaks the prefix rule: a reply does not start with its own prompt")
    shown = set(_MARK.findall(probe))
    lost = next((part for mark, part in parts.items() if mark not in shown), None)
    return LeftOut(f"the template drops {lost}") if lost else (prompt, full)


def _with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function["arguments"]
        return function | {
            "arguments": arguments if type(arguments) is str else json.dumps(arguments, ensure_ascii=False)
        }

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _marked(messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """A copy with a unique mark on each part that must show, and what each mark stands for.

    Looking for the part itself would not do: a tool's name is also in its definition, and "ok" can be anywhere.
    """
    parts: dict[str, str] = {}

    def mark(part: str) -> str:
        parts[unique := f"tracemillmark{len(parts)}x"] = part
        return unique

    copies = [dict(message) for message in messages]
    for message in copies:
        if message["role"] != "assistant":
            message["content"] += mark("tool results" if message["role"] == "tool" else f"{message['role']} messages")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                call | {"function": call["function"] | {"name": call["function"]["name"] + mark("tool calls")}}
                for call in calls
            ]
    # Templates drop earlier reasoning on purpose, as the model does not see it at inference either.
    reply = copies[-1]
    if "reasoning_content" in reply:
        reply["reasoning_content"] += mark(_REASONING)
    thought, closing, text = reply["content"].rpartition("</think>")
    if thought.removeprefix("<think>").strip():
        thought += mark(_REASONING)
    reply["content"] = thought + closing + text + (mark("the reply's text") if text.strip() else "")
    return copies, parts


def _tokenized(sequence: _Sequence, tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    encoded = tokenizer(sequence.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids = np.array(encoded["input_ids"], np.int32)
    starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
    in_a_span = np.searchsorted(np.array(sequence.spans).ravel(), starts, side="right") % 2 == 1
    for start, _ in sequence.spans:
        # A prompt that ends in a space loses it to the reply's first word, which must be trained all the same.
        before = np.searchsorted(starts, start) - 1
        in_a_span[before] |= bool(sequence.text[start : ends[before]].strip())
    return ids, np.where(in_a_span, ids, np.int32(IGNORED))
