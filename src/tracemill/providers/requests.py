"""Reads a request body of OpenAI or Anthropic: what it put before the model, and what it left to the server."""

import re
from base64 import b64decode
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from tracemill.errors import BadRecord
from tracemill.model.arrays import INT32, vector
from tracemill.model.fields import expect, extra_fields
from tracemill.model.incomplete import Gap, follows, holds
from tracemill.model.message import MessageRow
from tracemill.model.tool import without_connection
from tracemill.providers.messages import to_conversation

# These hold credentials, and are never stored.
SECRET_KEYS = frozenset(("headers", "request_headers", "response_headers", "extra_headers", "api_key"))
# Keys whose names suggest text that the model was given.
LOOKS_LIKE_PROMPT = re.compile(
    r"(?i)((system|sys|developer)_?(prompt|message|msg|instruction)s?|prompt|instructions?|preamble|(chat_?)?history"
    r"|cached_?content)"
)

_NOT_SETTINGS = SECRET_KEYS | {"messages", "input", "prompt", "system", "instructions", "tools", "functions", "model"}
_LIMIT_KEYS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# Settings that give the model text which is not among the messages.
_UNSEEN_TEXT = {"suffix": Gap.SUFFIX, "cached_content": Gap.CACHED, "cachedContent": Gap.CACHED}
# "resp_", then "litellm:" in base64.
_WRAPPED_ID_START = "resp_bGl0ZWxsbT"
_WRAPPED_ID = re.compile(rb"litellm:.*;response_id:(.+)")


class Prompt(msgspec.Struct):
    """What a request put before the model."""

    # These hold for one call, and are not passed on to a call that follows it on the server.
    instructions: list[MessageRow]
    messages: list[MessageRow]
    # Set if the prompt was sent as token ids.
    token_ids: np.ndarray | None = None


def read_prompt(request: dict[str, Any]) -> Prompt:
    """Reads the `messages` of a chat, the `input` of the Responses API, or the `prompt` of a text completion."""
    key = next(filter(request.get, ("messages", "input", "prompt")), None)
    if key is None:
        raise BadRecord("the request has no `messages`, `input` or `prompt`")
    logged = request[key]
    instructions = _instructions(request.get("system") or request.get("instructions"))
    if key == "prompt":
        if type(logged) is list and len(logged) == 1 and type(logged[0]) in (str, list):
            logged = logged[0]  # a batch of one
        if type(logged) is dict:
            return Prompt(instructions, [])  # a prompt that the server stores
        if type(logged) is list and logged and type(logged[0]) is int:
            return Prompt(instructions, [MessageRow(role="user")], vector(logged, INT32, "prompt"))
    if key != "messages" and type(logged) is str:
        return Prompt(instructions, [MessageRow(role="user", content=logged)])
    listed = expect(logged, list, f"`{key}`")
    entries = [entry if type(entry) is dict else expect(entry, dict, "a message") for entry in listed]
    return Prompt(instructions, _read_items(entries) if key == "input" else to_conversation(entries))


def stored_instructions(request: dict[str, Any], response: dict[str, Any]) -> list[MessageRow] | None:
    """Returns the instructions of a prompt that the server stores, or None if the request has them all.

    Only the response has their text. If it lacks it too, the result is a message with a gap.
    """
    echoed = response.get("instructions")
    if echoed and (type(echoed) is list or not request.get("instructions")):
        is_items = type(echoed) is list and all(type(each) is dict and "role" in each for each in echoed)
        return _read_items(echoed) if is_items else _instructions(echoed)
    if type(request.get("prompt")) is dict and not request.get("instructions"):
        return [MessageRow(role="system", gap=Gap.STORED_PROMPT)]
    return None


def settings_of(request: dict[str, Any]) -> dict[str, Any]:
    """Returns the rest of a request: what is neither its prompt, its tools, its model nor a credential."""
    settings = extra_fields(request, _NOT_SETTINGS)
    if type(request.get("prompt")) is dict:
        settings["stored_prompt"] = request["prompt"]
    if "mcp_servers" in settings:
        servers = expect(settings["mcp_servers"], list, "`mcp_servers`")
        settings["mcp_servers"] = [without_connection(server) for server in servers]
    return settings


def token_limit(request: dict[str, Any]) -> Any:
    """Returns the request's limit on the tokens of a reply as it was logged, or None."""
    return next(filter(None, map(request.get, _LIMIT_KEYS)), None)


def why_incomplete(request: dict[str, Any]) -> str | None:
    """Returns a reason for `messages.incomplete` if a setting makes the reply or its context other than it looks."""
    settings = request | request["extra_body"] if type(request.get("extra_body")) is dict else request
    if settings.get("echo") is True:
        return holds(Gap.ECHO)
    key = next(filter(settings.get, _UNSEEN_TEXT), None)
    return follows(_UNSEEN_TEXT[key]) if key else None


def is_prefilled(request: dict[str, Any], response: dict[str, Any], messages: list[MessageRow]) -> bool:
    """Checks whether the model went on from a last assistant turn. Anthropic's models do, and others when asked."""
    if not messages or messages[-1].role != "assistant" or messages[-1].tool_calls or not request.get("messages"):
        return False
    if ("content" in response and "choices" not in response) or "claude" in str(request.get("model")).lower():
        return True
    last, extra_body = request["messages"][-1], request.get("extra_body")
    return bool(
        last.get("prefix")
        or last.get("partial")
        or request.get("continue_final_message")
        or (type(extra_body) is dict and extra_body.get("continue_final_message"))
    )


def followed_id(request: dict[str, Any]) -> str | None:
    """Returns the id of the response or conversation that a call follows, if the server holds the earlier turns."""
    thread = request["thread"] if type(request.get("thread")) is dict else {}
    logged = request.get("previous_response_id") or thread.get("previous_message_id") or request.get("conversation")
    return provider_id(str(logged)) if logged else None


def provider_id(logged: str) -> str:
    """Returns the provider's own id of a response. LiteLLM wraps it in one of its own, and logs either."""
    if logged.startswith(_WRAPPED_ID_START):
        with suppress(ValueError):
            decoded = b64decode(logged.removeprefix("resp_") + "==", altchars=b"-_")
            if found := _WRAPPED_ID.fullmatch(decoded):
                return found[1].decode()
    return logged


def _instructions(logged: Any) -> list[MessageRow]:
    return to_conversation([{"role": "system", "content": logged}]) if logged else []


def _read_items(entries: list[dict[str, Any]]) -> list[MessageRow]:
    """Reads items of the Responses API. A request may omit their `type`, which joins a reply's text to its calls."""
    items = []
    for entry in entries:
        default = "message" if "role" in entry else "item_reference"
        items.append(entry if entry.get("type") else entry | {"type": default})
    return to_conversation(items)
