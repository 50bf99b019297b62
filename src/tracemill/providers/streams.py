"""Joins a streamed response, logged as a list of chunks or as server-sent events, into the body it stands for."""

import re
from typing import Any, cast

from tracemill.model.fields import expect
from tracemill.model.jsontext import is_cut_off, loads

_DATA = re.compile(r"^data: ?(\{.*)$", re.MULTILINE)
_CUT_OFF = {"error": "the stream ended before the reply did"}
# The fields that arrive in pieces. Any other is repeated or sent once.
_GROWING = frozenset(
    "content text thinking reasoning reasoning_content refusal arguments partial_json signature citations "
    "token_ids response_token_ids tokens token_logprobs top_logprobs sampling_mask".split()
)


def is_stream(logged: Any) -> bool:
    """Returns whether a logged response is a list of chunks or the text of server-sent events."""
    return type(logged) is list or (type(logged) is str and bool(_DATA.search(logged)))


def joined(logged: list[Any] | str) -> dict[str, Any]:
    """Returns the body that the stream adds up to. One that failed or was cut off gets an `error`."""
    chunks = [loads(data) for data in _DATA.findall(logged)] if isinstance(logged, str) else logged
    chunks = [expect(chunk, dict, "a chunk of the response") for chunk in chunks]
    for chunk in reversed(chunks):
        if chunk.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            return cast(dict[str, Any], expect(chunk["response"], dict, "`response`"))
        if chunk.get("error"):
            return {"error": chunk["error"]}
    if chunks and chunks[0].get("type") == "message_start":
        return _join_anthropic(chunks)
    return _join_chat(chunks)


def _join_chat(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    for chunk in chunks:
        _merge(body, chunk)
    choices = body.get("choices")
    if not choices or not all(choice.get("finish_reason") for choice in choices):
        return body | {"choices": []} | _CUT_OFF
    for choice in choices:
        choice["message"] = choice.pop("delta", None)
    return body


def _join_anthropic(events: list[dict[str, Any]]) -> dict[str, Any]:
    body: dict[str, Any] = expect(events[0]["message"], dict, "`message`").copy()
    blocks: dict[int, dict[str, Any]] = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = {key: value for key, value in event["content_block"].items() if value is not None}
        elif event["type"] == "content_block_delta":
            delta = event["delta"]
            piece = {"citations": [delta["citation"]]} if "citation" in delta else delta | {"type": None}
            _merge(blocks[event["index"]], piece)
        elif event["type"] == "content_block_stop" and event.get("incomplete"):
            body["incomplete_content"] = [blocks[event["index"]]]
        elif event["type"] == "message_delta":
            _merge(body, event["delta"] | {"usage": event.get("usage")})
    for block in blocks.values():
        if arguments := block.pop("partial_json", None):
            block["arguments"] = arguments
    if not body.get("stop_reason"):
        return body | _CUT_OFF
    return body | {"content": list(blocks.values())}


def _merge(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    """Adds one chunk, or an object inside it, to what has arrived so far."""
    for key, value in piece.items():
        if value is None or (value == "" and key in whole):
            continue
        if key in ("choices", "tool_calls"):
            entries = whole.setdefault(key, [])
            for entry in value:
                _merge(_entry_for(entries, entry), entry)
        elif type(value) is dict:
            whole[key] = whole.get(key) or {}
            _merge(whole[key], value)
        elif key in _GROWING and type(value) in (str, list):
            whole.setdefault(key, type(value)())
            whole[key] += value
        elif key == "name" and not whole.get("arguments") and not str(value).startswith(whole.get(key, "")):
            # Most servers send a name once, or repeat it. Some send it in pieces.
            whole[key] += value
        else:
            whole[key] = value


def _entry_for(entries: list[dict[str, Any]], piece: dict[str, Any]) -> dict[str, Any]:
    """Returns the choice or call that a piece continues, or appends a new one.

    Some servers give every call the index 0, and some of those no id either. Others vary the id within a call.
    """
    alike = [known for known in entries if known.get("index") == piece.get("index")]
    candidates = [known for known in alike if piece.get("id") and known.get("id") == piece["id"]] or alike
    if not candidates or _starts_call(piece, candidates[-1]):
        entries.append({})
        return entries[-1]
    return candidates[-1]


def _starts_call(piece: dict[str, Any], last: dict[str, Any]) -> bool:
    """Returns whether a piece begins a new call, though it has the index of the last one."""
    new = piece.get("function") or piece.get("custom") or {}
    old = last.get("function") or last.get("custom") or {}
    if not new.get("name"):
        return False
    arguments = str(new.get("arguments") or "").strip()
    so_far = str(old.get("arguments") or "").strip()
    opens = arguments.startswith("{")
    is_renamed = new["name"] != old.get("name")
    if piece.get("id") and last.get("id") and piece["id"] != last["id"]:
        return is_renamed or not arguments or (opens and not is_cut_off(so_far)) or not so_far.startswith("{")
    return (opens or is_renamed) and so_far.endswith("}") and not is_cut_off(so_far)
