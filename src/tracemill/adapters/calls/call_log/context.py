"""What a request put before the model, and what it left to the server."""

import re
from base64 import b64decode
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tracemill.adapters.incomplete import CACHED
from tracemill.adapters.records import expect
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message
from tracemill.model import incomplete
from tracemill.model.arrays import INT32, vector
from tracemill.providers.messages import to_conversation

_STORED_PROMPT = "a stored prompt that the log lacks"
_UNSEEN = {"suffix": "a suffix to fill in before", "cached_content": CACHED, "cachedContent": CACHED}
_WRAPPED_ID = re.compile(rb"litellm:.*;response_id:(.+)")


class Sent(NamedTuple):
    # These hold for one call, and are not passed on to a call that follows it on the server.
    instructions: list[Message]
    messages: list[Message]
    # Set if the prompt was sent as token ids.
    prompt_ids: np.ndarray | None = None


def read_request(request: dict[str, Any]) -> Sent:
    key = next((key for key in ("messages", "input", "prompt") if request.get(key)), None)
    if key is None:
        raise BadRecord("the request has no `messages`, `input` or `prompt`")
    logged, instructions = request[key], _instructions(request.get("system") or request.get("instructions"))
    if key == "prompt" and type(logged) is list and len(logged) == 1 and type(logged[0]) in (str, list):
        logged = logged[0]
    if key == "prompt" and type(logged) is dict:
        return Sent(instructions, [])
    if key == "prompt" and type(logged) is list and logged and type(logged[0]) is int:
        return Sent(instructions, [Message(role="user")], vector(logged, INT32, "prompt"))
    if key != "messages" and type(logged) is str:
        logged = [{"role": "user", "content": logged}]
    entries = [expect(entry, dict, "a message") for entry in expect(logged, list, f"`{key}`")]
    return Sent(instructions, _items(entries) if key == "input" else to_conversation(entries))


def stored_instructions(request: dict[str, Any], response: dict[str, Any]) -> list[Message] | None:
    """Where a request names a stored prompt, only the response has its text. None if the request says it all."""
    echoed = response.get("instructions")
    if echoed and (type(echoed) is list or not request.get("instructions")):
        is_parts = type(echoed) is list and all(type(each) is dict and "role" in each for each in echoed)
        return _items(echoed) if is_parts else _instructions(echoed)
    if type(request.get("prompt")) is dict and not request.get("instructions"):
        return [Message(role="system", gap=_STORED_PROMPT)]
    return None


def doubt_about(request: dict[str, Any]) -> str | None:
    """A value for `messages.incomplete`, where a setting makes the reply or its context other than it looks."""
    settings = request | request["extra_body"] if type(request.get("extra_body")) is dict else request
    if settings.get("echo") is True:
        return incomplete.HOLDS + "an echo of its prompt"
    unseen = next((what for key, what in _UNSEEN.items() if settings.get(key)), None)
    return unseen and incomplete.FOLLOWS + unseen


def followed_id(request: dict[str, Any]) -> str | None:
    """Where the server holds the earlier turns: the id of the response or conversation that this call follows."""
    thread = request["thread"] if type(request.get("thread")) is dict else {}
    follows = request.get("previous_response_id") or thread.get("previous_message_id") or request.get("conversation")
    return provider_id(str(follows)) if follows else None


def provider_id(logged: str) -> str:
    """LiteLLM wraps a response's id in one of its own, and logs either."""
    if logged.startswith("resp_bGl0ZWxsbT"):
        with suppress(ValueError):
            if found := _WRAPPED_ID.fullmatch(b64decode(logged[5:] + "==", altchars=b"-_")):
                return found[1].decode()
    return logged


def is_prefilled(request: dict[str, Any], response: dict[str, Any], messages: list[Message]) -> bool:
    """Anthropic's models go on from a last assistant turn. Others do so only when asked."""
    if not messages or messages[-1].role != "assistant" or messages[-1].tool_calls or not request.get("messages"):
        return False
    last, extra_body = request["messages"][-1], request.get("extra_body")
    return bool(
        ("content" in response and "choices" not in response)
        or "claude" in str(request.get("model")).lower()
        or last.get("prefix")
        or last.get("partial")
        or request.get("continue_final_message")
        or (type(extra_body) is dict and extra_body.get("continue_final_message"))
    )


def _instructions(logged: Any) -> list[Message]:
    return to_conversation([{"role": "system", "content": logged}]) if logged else []


def _items(entries: list[dict[str, Any]]) -> list[Message]:
    """`type` is optional here, and is what joins a reply's text to its calls."""
    defaults = (("message" if "role" in entry else "item_reference", entry) for entry in entries)
    return to_conversation([entry if entry.get("type") else entry | {"type": kind} for kind, entry in defaults])
