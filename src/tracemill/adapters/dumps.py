"""Recognises a turn whose text a logger made by printing an object, and which no model saw or wrote.

People paste such things and models write them when asked, so a dump must be the whole text, and have the marks of an
SDK's own objects.
"""

import re
from typing import Any

from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message, Trace
from tracemill.model.incomplete import LogKind
from tracemill.model.jsontext import loads

_NOTHING = frozenset(("None", "null", "undefined", "nan"))
_CALL_IDS = ("call_id", "tool_call_id", "toolCallId", "toolUseId")
_FIRST_KEYS = "|".join(
    (
        *_CALL_IDS,
        "role|type|id|function|content|choices|messages|index|tool_calls|arguments|name|text|parts",
        "object|model|candidates|functionCall|toolUse",
    )
)
_CLASS = r"(?:[A-Z]\w*)?(?:Call|Message|Block|Completion|Response|Choice|Content|Part|Result|Output|Generation)\w*"
# LangChain passes a batch of prompts as a list of lists, and prints one prompt as `messages=[...]`.
_CONSTRUCTOR_START = rf"(?:messages=)?\[{{0,2}}{_CLASS}\(\w+="
# What Codex and Hermes write in the assistant's name for the calls and results of a session that they imported.
_IMPORTED = r"\[(?:external_agent_tool_(?:call|result)|ran tool)[:\]]"

# How every dump begins, in a syntax that Arrow shares with Python.
_OPENINGS = (
    f"(?:{'|'.join(sorted(_NOTHING))})$",
    r'\[object [A-Z]|"?<[\w. <>]+ at 0x|data: \{"',
    _CONSTRUCTOR_START,
    r"\[?Function\(arguments='|parts=\[Part\(",
    r"\[?\"?(?:role|content)='",
    rf"\[?\s*\{{\s*[\"'](?:{_FIRST_KEYS})[\"']\s*:",
    "(?i:system|developer|user): |assistant: |Human: ",
    _IMPORTED,
)
_OPENING = re.compile("|".join(_OPENINGS))
# No dump opens with a plain word, and most turns do.
_PLAIN_WORD = re.compile(r"[A-Za-z']++[ ,.!]")
# A call that was printed below the text of its reply.
_CALL_CLASSES = ("ToolCall", "ToolUseBlock")
_LAST_LINE = re.compile(rf"\[?(?:[A-Z]\w{{0,40}})?(?:{'|'.join(_CALL_CLASSES)})(?:Part)?\(\w+='")
# Unless a turn has calls, `is_dump` finds nothing in a text that neither opens so nor holds one of these words.
SUSPECT_OPENING, SUSPECT_WORDS = _OPENING.pattern, _CALL_CLASSES

_OBJECT = re.compile(r'(\[object [A-Z]\w*\],?)+|"?<[\w. <>]+ object( [\w.<>]+)? at 0x[0-9a-f]+>"?')
# Python prints strings in single quotes, and prints the fields that a person would leave out.
_CONSTRUCTOR = re.compile(_CONSTRUCTOR_START)
_STREAM = re.compile(r'data: \{"[^\n]*"(?:choices|candidates|delta)":')
_SDK_FIELD = re.compile(r"\b(?:(?:id|(?:tool_)?call_id|type|role)='|additional_kwargs=\{)")
_FIELDS = re.compile(
    r"\[?\"?(?:role='\w+' content=|content='.*' additional_kwargs=\{|Function\(arguments='|parts=\[Part\()", re.S
)
_PYTHON_DICT = re.compile(
    r"'role': '(?:system|user|assistant)'|'type': '(?:text|output_text|tool_use|function|function_call|tool_call)'"
)
_CALL_TYPES = ("function", "function_call", "tool_call", "tool_use", "tool-call")
_ROLES = ("system", "developer", "user", "assistant", "model", "tool")
_ARGUMENTS = ("arguments", "args", "tool_args", "input")
_ROLE_LINE = re.compile(r"^(system|developer|user|human|assistant|ai|tool): ", re.M | re.I)
# A prompt for a base model ends by calling on the next speaker.
_CUE = re.compile(r"\n\w+:\s*\Z")


def is_dump(trace: Trace, message: Message, text: str, is_first: bool, has_stop_reason: bool) -> bool:
    """Returns whether a turn is a printed object. `is_first` says that no assistant turn comes before it."""
    if message.tool_calls and '"tool_use"' in text:
        # The blocks of the reply were printed into its text, beside the calls that they stand for.
        return any(call.id and f'"{call.id}"' in text for call in message.tool_calls)
    # Token ids show what the model wrote. A tool may return anything.
    if message.token_ids is not None or message.role == "tool":
        return False
    if not text or _PLAIN_WORD.match(text) or not _OPENING.match(text):
        may_end_in_call = message.role == "assistant" and text.endswith((")", ")]")) and "\n" in text
        return may_end_in_call and bool(_LAST_LINE.match(text, text.rindex("\n") + 1))
    if message.role == "assistant":
        if text in _NOTHING:
            # It is also a fair answer, which a stop reason or the question vouches for.
            return bool(message.tool_calls) or not (has_stop_reason or _is_offered(text, trace, message))
        if text.startswith("assistant: "):
            return True
        # A model that goes on from such a session did see that text.
        return _is_printed(text) or _is_wire_json(text) or bool(message.sampled and re.match(_IMPORTED, text))
    # In a session, the client logs what the user typed.
    if trace.log_kind is LogKind.SESSION:
        return False
    if text in _NOTHING:
        return is_first and message.role == "user"
    # Behind a system prompt, a printed conversation may be what the model is asked to judge or summarise.
    if message.parent is not None:
        return bool(_OBJECT.fullmatch(text) or _FIELDS.match(text))
    return _is_printed(text) or _is_wire_json(text, is_prompt=True) or _is_flattened(text, trace.log_kind)


def _is_offered(word: str, trace: Trace, reply: Message) -> bool:
    """Returns whether the question or the first turn names a word, as the prompt of a classifier names its labels."""
    prompts = () if reply.parent is None else (trace.messages[0].content, trace.messages[reply.parent].content)
    return any(type(text) is str and re.search(rf"(?i)\b{word}\b", text) for text in prompts)


def _is_printed(text: str) -> bool:
    """Returns whether a text is the `repr` or `str` of an SDK's objects."""
    if _CONSTRUCTOR.match(text):
        return text.endswith((")", ")]", ")]]")) and bool(_SDK_FIELD.search(text))
    if text.startswith(("{'", "[{'")):
        return text.endswith(("}", "}]")) and bool(_PYTHON_DICT.search(text))
    return bool(_OBJECT.fullmatch(text) or _FIELDS.match(text))


def _is_wire_json(text: str, is_prompt: bool = False) -> bool:
    """Returns whether a text is the JSON of a provider's calls, messages, stream or whole body."""
    if _STREAM.match(text):
        return True
    if not text.lstrip().startswith(("{", "[")):
        return False
    try:
        value = loads(text)
    except BadRecord:
        return False
    # A model may well be asked to write a chat record, so that counts only as a prompt.
    if is_prompt and type(value) is dict and value.get("messages"):
        value = value["messages"]
    return all(map(_is_wire_object, value if type(value) is list else [value]))


def _is_wire_object(value: Any) -> bool:
    if type(value) is not dict:
        return False
    # A model that writes its call as JSON gives a name and arguments. The id is the server's.
    if value.get("type") in _CALL_TYPES:
        return not value.keys().isdisjoint(("id", *_CALL_IDS))
    if "id" in value and type(value.get("function")) is dict:
        return "arguments" in value["function"]
    if not value.keys().isdisjoint(_CALL_IDS) and not value.keys().isdisjoint(_ARGUMENTS):
        return True
    if type(calls := value.get("tool_calls")) is list and any(type(call) is dict and "id" in call for call in calls):
        return True
    if value.get("type") in ("text", "output_text", "thinking"):
        return value.keys() <= {"type", "text", "annotations", "citations", "logprobs", "thinking", "signature"}
    # The calls of Gemini and Bedrock.
    if type(call := value.get("functionCall") or value.get("toolUse")) is dict:
        return "name" in call
    # The bodies of OpenAI, Gemini and Ollama, by the message in them.
    choices = value.get("choices") or value.get("candidates")
    first = choices[0] if choices and type(choices) is list and type(choices[0]) is dict else {}
    held = value.get("message") if "done" in value else first.get("message") or first.get("content")
    return _is_wire_message(value) or _is_wire_message(held) or value.get("object") in ("chat.completion", "response")


def _is_wire_message(value: Any) -> bool:
    has_role = type(value) is dict and value.get("role") in _ROLES
    return has_role and not value.keys().isdisjoint(("content", "parts", "tool_calls"))


def _is_flattened(text: str, kind: LogKind) -> bool:
    """Returns whether a prompt is a list of messages joined into `role: text` lines."""
    roles = _ROLE_LINE.findall(text)
    if not text.startswith(tuple(roles)) or _CUE.search(text[-40:]):
        return False
    if roles[0] == "Human":
        # LangChain's spelling. A dialogue that is quoted for a model ends on a question about it, not on a turn.
        return roles[-1] in ("Human", "Tool") and (kind is LogKind.REQUESTS or "AI" in roles)
    if roles[0].lower() != "user":
        return any(role.lower() in ("user", "human") for role in roles)
    # A dialogue that is quoted for a model mostly has capitals, and a single line may be anything.
    return roles[0] == "user" and (kind is LogKind.REQUESTS or "assistant" in roles)
