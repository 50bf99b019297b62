"""A request to Gemini, or a row of its tuning data: `contents` of `{role, parts}`, in camel or snake case."""

import re
from typing import Any

from tracemill.adapters.kit.records import expect
from tracemill.text.jsontext import dumps, loads


def is_record(record: dict[str, Any]) -> bool:
    contents = record.get("contents")
    return type(contents) is list and any(type(turn) is dict and type(turn.get("parts")) is list for turn in contents)


def to_chat(record: dict[str, Any]) -> dict[str, Any]:
    rest = dict(record)
    turns = [turn for content in rest.pop("contents") for turn in _turns(expect(content, dict, "a content"))]
    if system := rest.pop("systemInstruction", None) or rest.pop("system_instruction", None):
        rest["system"] = system if type(system) is str else [_block(part) for part in system["parts"]]
    if type(rest.get("tools")) is list:
        rest["tools"] = [declared for tool in rest["tools"] for declared in _declarations(tool)]
    return rest | {"messages": turns}


def _turns(content: dict[str, Any]) -> list[dict[str, Any]]:
    """Results come under the role `user`, `function` or even `model`, and each is a turn of its own here."""
    parts = [_camel(part) for part in expect(content.get("parts"), list, "`parts`")]
    turns = [_result(part["functionResponse"]) for part in parts if "functionResponse" in part]
    if (blocks := [_block(part) for part in parts if "functionResponse" not in part]) or not turns:
        others = {key: value for key, value in content.items() if key != "parts"}
        turns.append(others | {"role": content.get("role") or "user", "content": blocks})
    return turns


def _result(logged: dict[str, Any]) -> dict[str, Any]:
    response = logged.get("response")
    failed = {"is_error": True} if type(response) is dict and response.get("error") else {}
    text = response if type(response) is str else dumps(response)
    media = [_block(part) for part in logged.get("parts") or ()]
    content = [{"type": "text", "text": text}, *media] if media else text
    return {"role": "tool", "name": logged.get("name"), "tool_call_id": logged.get("id"), "content": content, **failed}


def _block(logged: Any) -> Any:
    part = _camel(logged)
    if call := part.get("functionCall"):
        return {"type": "tool_use", "id": call.get("id"), "name": call["name"], "input": call.get("args")}
    if "text" in part:
        return {"type": "thinking", "thinking": part["text"]} if part.get("thought") else part["text"]
    if media := _camel(part.get("inlineData") or part.get("fileData")):
        kind = media.get("mimeType", "")
        url = media.get("fileUri") or f"data:{kind};base64,{media['data']}"
        if kind.startswith("image/"):
            return {"type": "image_url", "image_url": url}
        return {"type": "file", "file": {"url": url, "media_type": kind}}
    if part.keys() <= {"thought", "thoughtSignature"}:
        return {"type": "thinking", "signature": part.get("thoughtSignature")}
    return {"type": next(iter(part)), **part}


def _declarations(tool: Any) -> list[Any]:
    """A tool that the server runs, such as search, stays as it is."""
    functions = [_camel(function) for function in _camel(tool).get("functionDeclarations", ())]
    for function in functions:
        schema = function.pop("parametersJsonSchema", None) or function.get("parameters")
        if schema:
            function["parameters"] = _json_schema(loads(schema) if type(schema) is str else schema)
    return [{"type": "function", "function": function} for function in functions] or [tool]


def _json_schema(schema: Any) -> Any:
    """Gemini spells types in capitals."""
    if type(schema) is not dict:
        return [_json_schema(item) for item in schema] if type(schema) is list else schema
    return {
        key: value.lower() if key == "type" and type(value) is str else _json_schema(value)
        for key, value in schema.items()
    }


def _camel(logged: Any) -> dict[str, Any]:
    """The SDKs write every field, most of them null."""
    return {
        re.sub("_([a-z])", lambda found: found[1].upper(), key) if "_" in key else key: value
        for key, value in expect(logged, dict, "a part").items()
        if value is not None
    }
