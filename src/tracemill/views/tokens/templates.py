"""Renders one reply with a chat template, and checks the result, since templates lose text without a word.

A template is other people's code, so all that is known of it comes from trying it on samples. `Dialect` holds what
those show: where a reply stops, and how a conversation must be shaped for the template to take it.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, cast

import msgspec
from xxhash import xxh3_128_digest

from tracemill.views.reasons import Reason
from tracemill.views.tokens.encoder import Encoder, encoder_of
from tracemill.views.trainer_json import (
    MessageDict,
    ToolDict,
    object_arguments,
    one_system_message,
    one_user_message,
    text_arguments,
    whole_tools,
)

Reshaping = Callable[[list[MessageDict]], list[MessageDict]]

_MARK = re.compile(r"tracemillmark\d+x")
_RENDERS_KEPT, _LONGEST_KEPT = 32, 1 << 18
_REASONING = "reasoning (--no-reasoning keeps such turns without it)"
_REPLY_TEXT = "the reply's text"
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# What a server with no parser leaves in a reply's text: the model wrote these tags as tokens.
_INLINE_THOUGHT = re.compile(r"\A(\s*<think>|(?=(?:(?!<think>).)*?</think>))(.*?)(</think>|\Z)", re.DOTALL)
_INLINE_CALL = re.compile(r"^(<tool_call>)((?:(?!<tool_call>).)*?)(</tool_call>)", re.DOTALL | re.MULTILINE)

_TEXT, _THOUGHT = "tracemillreply", "tracemillthought"
_SYSTEM, _USER = ({"role": role, "content": "Hello"} for role in ("system", "user"))
_REPLY: MessageDict = {"role": "assistant", "content": _TEXT}
_CALLS = [{"id": f"call0000{n}", "type": "function", "function": {"name": "f", "arguments": {"x": n}}} for n in (1, 2)]
_RESULTS = [{"role": "tool", "content": "Done", "tool_call_id": call["id"]} for call in _CALLS]
_CALLING: MessageDict = {"role": "assistant", "content": "", "tool_calls": _CALLS[:1]}


class Turn(NamedTuple):
    """A conversation as rendered, cut before its last reply and after that reply's stop token."""

    prompt: str
    reply: str
    # What the template writes after the model has stopped, such as a line break.
    tail: str

    def after(self, text: str) -> "Turn | None":
        """Returns what this turn adds to `text`, or None if its prompt does not start with that text."""
        return self._replace(prompt=self.prompt[len(text) :]) if self.prompt.startswith(text) else None


class Fault(NamedTuple):
    """Why a template cannot render a reply."""

    reason: str
    # True if the fault lies in the reply itself, and so costs no later reply.
    of_the_reply: bool = False


class Dialect(NamedTuple):
    """What samples have shown about a template."""

    # What it writes after a reply's stop token.
    tail: str = ""
    # The stop tokens that it does not write, for a reply without calls and with them. GLM stops at the next role.
    missing_stops: tuple[str, str] = ("", "")
    # What `add_generation_prompt` adds after a user's turn.
    generation_prompt: str = ""
    # The end of a prompt that opens or holds a thought which a rendered reply lacks, and the text that closes it.
    prefill: str = ""
    prefill_closing: str = ""
    # The changes that it needs. A reshaping keeps the assistant's messages in step, and a parting adds to them.
    reshapings: tuple[Reshaping, ...] = ()
    partings: tuple[Reshaping, ...] = ()
    needs_whole_tools: bool = False


class Template(NamedTuple):
    """A tokenizer's chat template, with the tools of one conversation."""

    tokenizer: Any
    tools: list[ToolDict]
    dialect: Dialect = Dialect()

    def render(self, messages: list[MessageDict], **settings: Any) -> str:
        """Returns the template's text for these messages."""
        for part in self.dialect.partings:
            messages = part(messages)
        # A row is rendered to see that it fits, and soon again to make it.
        latest = _renders_of(self.tokenizer)
        key = xxh3_128_digest(msgspec.json.encode((messages, self.tools, settings)))
        if key not in latest:
            text = self.tokenizer.apply_chat_template(messages, tools=self.tools or None, tokenize=False, **settings)
            if len(text) > _LONGEST_KEPT:
                return cast(str, text)
            if len(latest) >= _RENDERS_KEPT:
                del latest[next(iter(latest))]
            latest[key] = text
        return latest[key]

    def missing_stop(self, reply: MessageDict) -> str:
        """Returns the token at which the model ends this reply, if the template does not write it."""
        return self.dialect.missing_stops["tool_calls" in reply]

    def turn(self, messages: list[MessageDict]) -> Turn | Fault:
        """Renders the last message, which is a reply, behind the prompt that a server would give the model."""
        history, reply = messages[:-1], messages[-1]
        if _one_call_a_turn in self.dialect.partings and len(reply.get("tool_calls", ())) > 1:
            return Fault(Reason.TEMPLATE_DROPS.about("parallel calls"), of_the_reply=True)
        try:
            prompt, written = self._prompt_and_reply(history, reply)
        except Exception as error:
            return _fault_of(error)
        if not written.strip():
            return Fault(Reason.PREFIX_RULE, of_the_reply=True)
        if stop := self.missing_stop(reply):
            return Turn(prompt, written + stop, "")
        sampled = written.removesuffix(self.dialect.tail).rstrip()
        return Turn(prompt, sampled, written[len(sampled) :])

    def checked_turn(self, messages: list[MessageDict]) -> Turn | Fault:
        """Renders as `turn` does, and also checks that the template shows every part of every message."""
        turn = self.turn(messages)
        if isinstance(turn, Fault):
            return turn
        marked, parts = _with_marks(messages)
        try:
            shown = set(_MARK.findall(self.render(marked)))
        except Exception as error:
            return _fault_of(error)
        for mark, part in parts.items():
            if mark not in shown:
                return Fault(Reason.TEMPLATE_DROPS.about(part), of_the_reply=part in (_REASONING, _REPLY_TEXT))
        return turn

    def _prompt_and_reply(self, history: list[MessageDict], reply: MessageDict) -> tuple[str, str]:
        """Returns a reply's prompt and all that the template writes after it. That is empty if the two do not meet."""
        dialect, messages = self.dialect, [*history, reply]
        prompt, full = self.render(history, add_generation_prompt=True), self.render(messages)
        if full.startswith(prompt):
            return prompt, full[len(prompt) :]

        # The default prompt may open a thought that the reply lacks, or close one that it has.
        thinks = "reasoning_content" in reply or "</think>" in reply["content"]
        before_prefill = prompt.removesuffix(dialect.prefill)
        if not thinks and full.startswith(before_prefill):
            return prompt, dialect.prefill_closing + full[len(before_prefill) :]
        other_prompt = self.render(history, add_generation_prompt=True, enable_thinking=thinks)
        if other_prompt != prompt:
            # Gemma notes the setting at the very start, so the whole needs it too.
            if not full.startswith(other_prompt):
                full = self.render(messages, enable_thinking=thinks)
            if full.startswith(other_prompt):
                return other_prompt, full[len(other_prompt) :]

        # In gpt-oss's template an answer hides the thoughts before it, which the model saw as it wrote that answer.
        if history != [_USER] and dialect.generation_prompt and prompt.endswith(dialect.generation_prompt):
            short_prompt, written = self._prompt_and_reply([_USER], reply)
            if short_prompt.endswith(dialect.generation_prompt) and full.endswith(dialect.generation_prompt + written):
                return prompt, written
        return prompt, ""


@lru_cache(2)
def _renders_of(tokenizer: Any) -> dict[bytes, str]:
    """Returns a tokenizer's latest renders, oldest first, by a hash of what was rendered."""
    return {}


def fitted(tokenizer: Any, messages: list[MessageDict], tools: list[ToolDict]) -> tuple[Template, list[MessageDict]]:
    """Returns the template, and the messages escaped and in a shape that it takes.

    No assistant message is added, lost or moved.
    """
    encoder = encoder_of(tokenizer)
    return shaped(tokenizer, [escaped_message(encoder, message) for message in messages], encoder.escaped(tools))


def shaped(tokenizer: Any, messages: list[MessageDict], tools: list[ToolDict]) -> tuple[Template, list[MessageDict]]:
    """Does what `fitted` does, for messages and tools that are escaped already."""
    dialect = _dialect_of(tokenizer)
    # The definitions must not depend on later calls, since a release renders a row again without them.
    messages, _ = object_arguments(messages, [])
    for reshape in dialect.reshapings:
        messages = reshape(messages)
    return Template(tokenizer, whole_tools(tools) if dialect.needs_whole_tools else tools, dialect), messages


def escaped_message(encoder: Encoder, message: MessageDict) -> MessageDict:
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


def _fault_of(error: Exception) -> Fault:
    return Fault(Reason.TEMPLATE_RAISED.about(str(error)[:80]))


def _with_marks(messages: list[MessageDict]) -> tuple[list[MessageDict], dict[str, str]]:
    """Returns a copy with a unique mark on each part that must show, and what each mark stands for.

    Looking for the part itself would not do: a tool's name is also in its definition, and "ok" can be anywhere.
    """
    parts: dict[str, str] = {}

    def mark(part: str) -> str:
        unique = f"tracemillmark{len(parts)}x"
        parts[unique] = part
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
    if text.strip():
        text += mark(_REPLY_TEXT)
    reply["content"] = thought + closing + text
    return copies, parts


# Learning a template's dialect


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
    dialect = adopt("partings", _one_call_a_turn, [_USER, _CALLING | {"tool_calls": _CALLS}, *_RESULTS, _REPLY])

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


def _one_call_a_turn(messages: list[MessageDict]) -> list[MessageDict]:
    """Writes parallel calls as one call a turn, each followed by its result."""
    parted: list[MessageDict] = []
    # The calls of the latest reply that are not yet written, and the message that will hold the next of them.
    waiting: list[dict[str, Any]] = []
    holder: MessageDict = {}

    def write(call: dict[str, Any]) -> None:
        nonlocal holder
        waiting.remove(call)
        parted.append(holder | {"tool_calls": [call]})
        holder = {"role": "assistant", "content": ""}

    def write_unanswered() -> None:
        while waiting:
            write(waiting[0])

    for message in messages:
        if message["role"] != "tool":
            write_unanswered()
        elif waiting:
            answered = (call for call in waiting if call.get("id") == message.get("tool_call_id"))
            write(next(answered, waiting[0]))
        if len(message.get("tool_calls", ())) > 1:
            waiting, holder = list(message["tool_calls"]), message
        else:
            parted.append(message)
    write_unanswered()
    return parted
