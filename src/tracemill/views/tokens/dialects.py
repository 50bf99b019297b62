"""Learns a chat template's dialect, and fits a conversation to it.

A template is other people's code, so all that is known of it comes from trying it on samples. Those show where a
reply stops, and how a conversation must be shaped for the template to take it.
"""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tracemill.views.tokens.encoder import Encoder, encoder_of
from tracemill.views.tokens.templates import SAMPLE_QUESTION, Dialect, Fault, Reshaping, Template, Turn, one_call_a_turn
from tracemill.views.trainer_json import (
    MessageDict,
    ToolDict,
    object_arguments,
    one_system_message,
    one_user_message,
    text_arguments,
    whole_tools,
)

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# What a server with no parser leaves in a reply's text: the model wrote these tags as tokens.
_INLINE_THOUGHT = re.compile(r"\A(\s*<think>|(?=(?:(?!<think>).)*?</think>))(.*?)(</think>|\Z)", re.DOTALL)
_INLINE_CALL = re.compile(r"^(<tool_call>)((?:(?!<tool_call>).)*?)(</tool_call>)", re.DOTALL | re.MULTILINE)

_TEXT, _THOUGHT = "tracemillreply", "tracemillthought"
_USER = SAMPLE_QUESTION
_SYSTEM = _USER | {"role": "system"}
_REPLY: MessageDict = {"role": "assistant", "content": _TEXT}
_CALLS = [{"id": f"call0000{n}", "type": "function", "function": {"name": "f", "arguments": {"x": n}}} for n in (1, 2)]
_RESULTS = [{"role": "tool", "content": "Done", "tool_call_id": call["id"]} for call in _CALLS]
_CALLING: MessageDict = {"role": "assistant", "content": "", "tool_calls": _CALLS[:1]}


def fitted(tokenizer: Any, messages: list[MessageDict], tools: list[ToolDict]) -> tuple[Template, list[MessageDict]]:
    """Returns the template, and the messages escaped and in a shape that it takes.

    No assistant message is added, lost or moved.
    """
    encoder, dialect = encoder_of(tokenizer), _dialect_of(tokenizer)
    messages, tools = [_escaped_message(encoder, message) for message in messages], encoder.escaped(tools)
    # The definitions must not depend on later calls, since a release renders a row again without them.
    messages, _ = object_arguments(messages, [])
    for reshape in dialect.reshapings:
        messages = reshape(messages)
    return Template(tokenizer, whole_tools(tools) if dialect.needs_whole_tools else tools, dialect), messages


def _escaped_message(encoder: Encoder, message: MessageDict) -> MessageDict:
    """Escapes a message, but for the tags around a thought or a call that the model wrote into its own text."""
    escaped: MessageDict = encoder.escaped(message)
    text = message["content"]
    if message["role"] != "assistant" or type(text) is not str or escaped["content"] == text:
        return escaped
    # Text and tags take turns in this list.
    parts = [text] if "reasoning_content" in message else _INLINE_THOUGHT.split(text)
    if "tool_calls" not in message:
        parts[-1:] = _INLINE_CALL.split(parts[-1])
    parts[::2] = map(encoder.escaped, parts[::2])
    return escaped | {"content": "".join(parts)}


@lru_cache(2)
def _dialect_of(tokenizer: Any) -> Dialect:
    """Tries a template on samples. What it refuses teaches nothing, and a real conversation will show that fault."""
    template = Template(tokenizer, [])
    for learn in (_learn_stops, _learn_prompt, _learn_shapes):
        with suppress(Exception):
            template = template._replace(dialect=learn(template))
    return template.dialect


def _learn_stops(template: Template) -> Dialect:
    """Finds where a reply stops, from what the template writes after one at the end and after one in the middle."""
    end_of_text = template.tokenizer.eos_token or ""
    _, last = template.render([_USER, _REPLY]).split(_TEXT)
    _, following = template.render([_USER, _REPLY, _USER]).split(_TEXT)
    if not last.strip():
        after_text = after_call = _role_token(template, following.removeprefix(last)) or end_of_text
        with suppress(Exception):
            call, answered = template.render([_USER, _CALLING]), template.render([_USER, _CALLING, _RESULTS[0]])
            if answered.startswith(call):
                after_call = _role_token(template, answered[len(call) :]) or after_text
        return template.dialect._replace(missing_stops=(after_text, after_call))

    stop = last
    if end_of_text and end_of_text in last and following.startswith(last):
        stop = last[: last.index(end_of_text) + len(end_of_text)]
    elif not following.startswith(last) and (tag := _TAG.search(last)) and following.startswith(last[: tag.end()]):
        # The rest ends the document and not the turn, as Phi's `<|endoftext|>` does.
        stop = last[: tag.end()]
    return template.dialect._replace(tail=last[len(stop.rstrip()) :])


def _role_token(template: Template, text: str) -> str:
    """Returns the control token that opens a text, with the space before it, or else nothing."""
    tag = _TAG.match(text, len(text) - len(text.lstrip()))
    if tag and (tag[0] in encoder_of(template.tokenizer).control_tokens or tag[0].startswith("<|")):
        return text[: tag.end()]
    return ""


def _learn_prompt(template: Template) -> Dialect:
    """Finds the generation prompt, and whether it ends in a thought that a reply without reasoning lacks."""
    question, prompt = template.render([_USER]), template.render([_USER], add_generation_prompt=True)
    dialect = template.dialect._replace(
        generation_prompt=prompt[len(question) :] if prompt.startswith(question) else ""
    )
    header, _ = template.render([_USER, _REPLY]).split(_TEXT)
    if isinstance(template.turn([_USER, _REPLY]), Turn) or not prompt.startswith(header):
        return dialect
    prefill = prompt[len(header) :]
    if len(_TAG.findall(prefill)) == 2:
        # The prompt opens a thought and closes it too.
        return dialect._replace(prefill=prefill)
    thinking, _ = template.render([_USER, _REPLY | {"reasoning_content": _THOUGHT}]).split(_TEXT)
    if thinking.startswith(prompt) and _THOUGHT in thinking:
        return dialect._replace(prefill=prefill, prefill_closing=thinking[len(prompt) :].replace(_THOUGHT, ""))
    return dialect


def _learn_shapes(template: Template) -> Dialect:
    """Finds the changes without which a template fails on a sample, and with which it does not."""
    dialect = template.dialect

    def rendered(messages: list[MessageDict], **changes: Any) -> Turn | None:
        trial = dialect._replace(**changes)
        for reshape in trial.reshapings:
            messages = reshape(messages)
        turn = template._replace(dialect=trial).checked_turn(messages)
        return turn if isinstance(turn, Turn) else None

    def adopt(field: str, change: Reshaping, sample: list[MessageDict]) -> Dialect:
        changes: dict[str, Any] = {field: (*getattr(dialect, field), change)}
        return dialect._replace(**changes) if not rendered(sample) and rendered(sample, **changes) else dialect

    dialect = adopt("reshapings", one_system_message, [_SYSTEM, _SYSTEM, _USER, _REPLY])
    dialect = adopt("reshapings", one_user_message, [_USER, _USER, _REPLY])
    dialect = adopt("reshapings", text_arguments, [_USER, _CALLING])
    dialect = adopt("partings", one_call_a_turn, [_USER, _CALLING | {"tool_calls": _CALLS}, *_RESULTS, _REPLY])

    # A reply's text may move only to where the template would put it anyway, or to just before its calls.
    talking = _CALLING | {"content": _TEXT}
    as_text = rendered([_USER, talking])
    if as_text and as_text == rendered(_text_as_reasoning([_USER, talking])):
        dialect = adopt("reshapings", _text_as_reasoning, [_USER, talking | {"reasoning_content": _THOUGHT}])
    parted, silent = rendered([_USER, talking], partings=(_text_before_calls,)), rendered([_USER, _CALLING])
    if parted and silent and parted.reply == _TEXT + silent.reply:
        dialect = adopt("partings", _text_before_calls, [_USER, talking, _RESULTS[0], _REPLY])

    bare_tool = Template(template.tokenizer, [{"type": "function", "function": {"name": "f"}}], dialect)
    return dialect._replace(needs_whole_tools=isinstance(bare_tool.checked_turn([_USER, _REPLY]), Fault))


def _text_as_reasoning(messages: list[MessageDict]) -> list[MessageDict]:
    """Adds the text beside a call to the reasoning. gpt-oss's template writes either one as analysis, but not both."""

    def joined(message: MessageDict) -> MessageDict:
        thought = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
        return message | {"content": "", "reasoning_content": thought}

    return [joined(message) if "tool_calls" in message and message["content"] else message for message in messages]


def _text_before_calls(messages: list[MessageDict]) -> list[MessageDict]:
    """Makes the text beside a call a message of its own. Gemma would put it after the results, and end the turn."""
    parted = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            parted.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        parted.append(message)
    return parted
