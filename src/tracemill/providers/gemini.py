"""Translates Gemini's `contents` of `{role, parts}` and its tools, in camel or snake case, into common blocks."""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

from tracemill.model.fields import expect, extra_fields, first_of
from tracemill.model.jsontext import loads
from tracemill.model.message import Image
from tracemill.providers.blocks import call_block, image_block, result_block

_SNAKE_JOINT = re.compile("_([a-z])")
# Google's APIs agree on these numbers, and differ on the higher ones.
_FINISH_REASONS = {1: "STOP", 2: "MAX_TOKENS", 3: "SAFETY", 4: "RECITATION"}


def is_record(record: dict[str, Any]) -> bool:
    """Returns whether a record is a request to Gemini, or a row of its tuning data."""
    contents = record.get("contents")
    return type(contents) is list and any(type(turn) is dict and type(turn.get("parts")) is list for turn in contents)


def to_chat(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the record with `messages`, `system` and `tools` in place of Gemini's keys."""
    rest = dict(record)
    # Google's SDK takes these in `config`.
    config = _camel_cased(rest["config"]) if type(rest.get("config")) is dict else {}
    rest |= {key: config[key] for key in ("systemInstruction", "tools", "cachedContent") if key in config}
    turns = [_to_turn(expect(content, dict, "a content")) for content in rest.pop("contents")]
    if system := rest.pop("systemInstruction", None) or rest.pop("system_instruction", None):
        rest["system"] = system if type(system) is str else _blocks_in(system)
    if type(rest.get("tools")) is list:
        rest["tools"] = [declared for tool in rest["tools"] for declared in declarations(tool)]
    return rest | {"messages": turns}


def _to_turn(content: dict[str, Any]) -> dict[str, Any]:
    # Results come under the role `user`, `function` or even `model`, and get rows of their own whichever it is.
    role = "user" if content.get("role") in (None, "", "function", "tool") else content["role"]
    return extra_fields(content, frozenset(("parts",))) | {"role": role, "content": _blocks_in(content)}


def _blocks_in(content: dict[str, Any]) -> list[Any]:
    parts = map(_camel_cased, expect(content.get("parts"), list, "`parts`"))
    # A part that is only a signature says nothing.
    said = [part for part in parts if not part.keys() <= {"thought", "thoughtSignature"}]
    return to_blocks(said, content.get("role"))


def to_block(part: Any) -> Any:
    """Returns the block for one of Gemini's parts, which have no `type`. Any other part stays as it is."""
    if type(part) is not dict or part.get("type"):
        return part
    if call := first_of(part, "functionCall", "function_call"):
        return call_block(call.get("id"), call["name"], first_of(call, "arguments", "input", "args"))
    if answer := first_of(part, "functionResponse", "function_response"):
        return _to_result(answer)
    data = first_of(part, "inlineData", "inline_data", "fileData", "file_data") or {}
    media_type = first_of(data, "mimeType", "mime_type") or ""
    if media_type.startswith("image/"):
        return image_block(first_of(data, "fileUri", "file_uri") or Image.from_base64(media_type, data["data"]).url)
    if part.get("text") is not None:
        return {"type": "thinking" if part.get("thought") else "text", "text": part["text"]}
    return part


def to_blocks(parts: list[Any], role: Any, translate: Callable[[Any], Any] = to_block) -> list[Any]:
    """Returns the blocks for a turn's parts.

    Gemini cuts a reply's text into parts wherever a chunk of its stream ended, so those are joined as they stand.
    """
    if role not in ("model", "assistant"):
        return list(map(translate, parts))
    blocks: list[Any] = []
    for kind, run in groupby(zip(parts, map(translate, parts), strict=True), _streamed_kind):
        found = [block for _, block in run]
        if kind:
            blocks.append({"type": kind, "text": "".join(block["text"] for block in found)})
        else:
            blocks += found
    return blocks


def _streamed_kind(translated: tuple[Any, Any]) -> str | None:
    """Returns `text` or `thinking` for a Gemini part of that kind, and None for any other part."""
    part, block = translated
    is_gemini = type(part) is dict and "type" not in part
    return block["type"] if is_gemini and block.get("type") in ("text", "thinking") else None


def _to_result(answer: dict[str, Any]) -> dict[str, Any]:
    response = answer.get("response")
    fields = response if type(response) is dict else {}
    # A response must be an object, so clients wrap plain text in one.
    wrapped = first_of(fields, "output", "error") if len(fields) == 1 else None
    block = result_block(answer.get("id"), wrapped if type(wrapped) is str else response)
    block["output"] = [block["output"], *map(to_block, answer.get("parts") or ())]
    if fields.get("error"):
        block["is_error"] = True
    return block


def finish_reason_name(reason: Any) -> Any:
    """Returns a stop reason as text where Vertex AI's SDK logged the number of its enum."""
    return _FINISH_REASONS.get(reason, str(reason)) if type(reason) is int else reason


def declarations(tool: Any) -> list[Any]:
    """Returns the functions that an entry of `tools` declares. A tool that the server runs stays as it is."""
    functions = [_camel_cased(function) for function in _camel_cased(tool).get("functionDeclarations", ())]
    for function in functions:
        schema = function.pop("parametersJsonSchema", None) or function.get("parameters")
        if schema:
            function["parameters"] = _json_schema(loads(schema) if type(schema) is str else schema)
    return [{"type": "function", "function": function} for function in functions] or [tool]


def _json_schema(schema: Any) -> Any:
    """Returns a schema with its types in lower case. Gemini spells them in capitals."""
    if type(schema) is list:
        return [_json_schema(item) for item in schema]
    if type(schema) is not dict:
        return schema
    return {
        key: value.lower() if key == "type" and type(value) is str else _json_schema(value)
        for key, value in schema.items()
    }


def _camel_cased(logged: Any) -> dict[str, Any]:
    """Returns an object with its keys in camel case, and without the null that the SDKs write for each unset field."""
    return {
        _SNAKE_JOINT.sub(lambda found: found[1].upper(), key) if "_" in key else key: value
        for key, value in expect(logged, dict, "a part").items()
        if value is not None
    }
