"""A request to Gemini, or a row of its tuning data: `contents` of `{role, parts}`, in camel or snake case."""

import re
from typing import Any

from tracemill.adapters.records import expect, extra_fields
from tracemill.model.jsontext import loads
from tracemill.providers.telemetry import to_blocks


def is_record(record: dict[str, Any]) -> bool:
    contents = record.get("contents")
    return type(contents) is list and any(type(turn) is dict and type(turn.get("parts")) is list for turn in contents)


def to_chat(record: dict[str, Any]) -> dict[str, Any]:
    rest = dict(record)
    # Google's SDK takes these in `config`.
    config = _camel(rest["config"]) if type(rest.get("config")) is dict else {}
    rest |= {key: config[key] for key in ("systemInstruction", "tools", "cachedContent") if key in config}
    turns = [_turn(expect(content, dict, "a content")) for content in rest.pop("contents")]
    if system := rest.pop("systemInstruction", None) or rest.pop("system_instruction", None):
        rest["system"] = system if type(system) is str else _blocks(system)
    if type(rest.get("tools")) is list:
        rest["tools"] = [declared for tool in rest["tools"] for declared in declarations(tool)]
    return rest | {"messages": turns}


def _turn(content: dict[str, Any]) -> dict[str, Any]:
    """Results come under the role `user`, `function` or even `model`."""
    blocks = _blocks(content)
    role = content.get("role") if content.get("role") not in (None, "", "function", "tool") else "user"
    return extra_fields(content, frozenset(("parts",))) | {"role": role, "content": blocks}


def _blocks(content: dict[str, Any]) -> list[Any]:
    """A part that is only a signature says nothing."""
    parts = map(_camel, expect(content.get("parts"), list, "`parts`"))
    return to_blocks(
        [part for part in parts if not part.keys() <= {"thought", "thoughtSignature"}], content.get("role")
    )


def declarations(tool: Any) -> list[Any]:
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
