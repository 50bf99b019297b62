"""Translates the blocks of Bedrock's Converse API, each an object with no `type` and one key that names its kind."""

from typing import Any

from tracemill.model.fields import expect
from tracemill.model.jsontext import dumps
from tracemill.model.message import Image
from tracemill.providers.blocks import call_block, image_block


def typed_block(block: dict[str, Any]) -> Any:
    """Returns the common block, or None if it says nothing to the model. A block of another kind stays as it is."""
    given = [(kind, body) for kind, body in block.items() if body is not None]
    if len(given) != 1:
        return block
    kind, body = given[0]
    if kind == "text":
        return body
    if kind == "json":
        return dumps(body)
    if kind == "cachePoint":
        return None
    if kind == "toolUse":
        return call_block(body.get("toolUseId"), body["name"], body.get("input"))
    if kind == "toolResult":
        return _to_result(body)
    if kind == "reasoningContent":
        thought = body.get("reasoningText")
        return {"type": "thinking", **thought} if thought else {"type": "redacted_thinking", **body}
    if kind == "guardContent" and body.get("text"):
        return body["text"]["text"]
    if kind in ("image", "video", "document") and type(body) is dict and type(body.get("source")) is dict:
        return _to_image(body) if kind == "image" else {"type": kind, **body}
    return block


def _to_result(body: dict[str, Any]) -> dict[str, Any]:
    content = [typed_block(part) for part in expect(body.get("content"), list, "a `toolResult`'s content")]
    block = {"type": "tool_result", "tool_use_id": body.get("toolUseId"), "content": content}
    if body.get("status"):
        block["is_error"] = body["status"] == "error"
    return block


def _to_image(body: dict[str, Any]) -> dict[str, Any]:
    source = body["source"]
    if source.get("bytes"):
        return image_block(Image.from_base64(f"image/{body['format']}", source["bytes"]).url)
    return image_block(source["s3Location"]["uri"])


def declared_tools(config: Any) -> list[Any]:
    """Returns the functions that a request's `toolConfig` declares."""
    declared = []
    for tool in expect(config.get("tools"), list, "`tools`"):
        if spec := tool.get("toolSpec"):
            function = {key: spec[key] for key in ("name", "description") if spec.get(key)}
            function["parameters"] = spec["inputSchema"]["json"]
            declared.append({"type": "function", "function": function})
    return declared
