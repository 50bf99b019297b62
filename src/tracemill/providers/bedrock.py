"""Bedrock's Converse API, whose blocks have no `type`: each is an object with one key that names its kind."""

from typing import Any

from tracemill.adapters.records import expect
from tracemill.model.jsontext import dumps


def typed_block(block: dict[str, Any]) -> Any:
    """In Anthropic's shape, or None if it says nothing to the model. A block of another kind is left as it is."""
    given = [(kind, body) for kind, body in block.items() if body is not None]
    kind, body = given[0] if len(given) == 1 else (None, {})
    if kind == "text":
        return body
    if kind == "json":
        return dumps(body)
    if kind == "cachePoint":
        return None
    if kind == "toolUse":
        return {"type": "tool_use", "id": body.get("toolUseId"), "name": body["name"], "input": body.get("input")}
    if kind == "toolResult":
        flag = {"is_error": body["status"] == "error"} if body.get("status") else {}
        content = [typed_block(part) for part in expect(body.get("content"), list, "a `toolResult`'s content")]
        return {"type": "tool_result", "tool_use_id": body.get("toolUseId"), "content": content, **flag}
    if kind == "reasoningContent":
        thought = body.get("reasoningText")
        return {"type": "thinking", **thought} if thought else {"type": "redacted_thinking", **body}
    if kind == "guardContent" and body.get("text"):
        return body["text"]["text"]
    if kind in ("image", "video", "document") and type(body) is dict and type(body.get("source")) is dict:
        source = body["source"]
        if kind != "image":
            return {"type": kind, **body}
        url = f"data:image/{body['format']};base64,{source['bytes']}" if source.get("bytes") else None
        return {"type": "image_url", "image_url": url or source["s3Location"]["uri"]}
    return block


def declared_tools(config: Any) -> list[Any]:
    """From `toolConfig`."""
    specs = [tool["toolSpec"] for tool in expect(config.get("tools"), list, "`tools`") if tool.get("toolSpec")]
    return [
        {
            "type": "function",
            "function": {key: spec[key] for key in ("name", "description") if spec.get(key)}
            | {"parameters": spec["inputSchema"]["json"]},
        }
        for spec in specs
    ]
