"""Translates the content parts that tracing tools log, OpenTelemetry GenAI's and the Vercel AI SDK's, into blocks."""

from typing import Any

from tracemill.model.fields import first_of
from tracemill.model.message import Image
from tracemill.providers import gemini
from tracemill.providers.blocks import call_block, image_block, result_block


def to_blocks(parts: list[Any], role: Any) -> list[Any]:
    """Returns the blocks for a turn's parts. Tracing tools also pass Gemini's parts on unchanged."""
    return gemini.to_blocks(parts, role, to_block)


def to_block(part: Any) -> Any:
    """Returns the block for one part. A part of any other kind stays as it is."""
    if type(part) is not dict:
        return part
    kind, text = part.get("type"), part.get("content", part.get("text"))
    if kind in ("text", "reasoning", "thinking") and type(text) is str:
        return {"type": kind, "text": text}
    if kind in ("tool_call_response", "tool-result"):
        return _to_result(part)
    if kind in ("tool_call", "tool-call") or "toolCallId" in part:
        arguments = first_of(part, "arguments", "input", "args")
        return call_block(first_of(part, "toolCallId", "id"), first_of(part, "toolName", "name"), arguments)
    if kind in ("blob", "uri", "binary", "image-url"):
        return _to_media(part)
    return gemini.to_block(part)


def _to_result(part: dict[str, Any]) -> dict[str, Any]:
    call_id, result = first_of(part, "toolCallId", "id"), first_of(part, "response", "result", "output")
    # The Vercel AI SDK wraps a result in `{type, value}`, whose type says whether it is an error.
    if part["type"] != "tool-result" or type(result) is not dict or result.keys() != {"type", "value"}:
        return result_block(call_id, result)
    block = result_block(call_id, result["value"])
    if result["type"].startswith("error"):
        block["is_error"] = True
    return block


def _to_media(part: dict[str, Any]) -> dict[str, Any]:
    media_type = first_of(part, "mime_type", "media_type", "modality") or part["type"]
    url = first_of(part, "uri", "url")
    if not url and part.get("content"):
        url = Image.from_base64(media_type, part["content"]).url
    return image_block(url) if url and media_type.startswith("image") else part
