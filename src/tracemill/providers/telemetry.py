"""Translates the content parts that tracing tools log, OpenTelemetry GenAI's and the Vercel AI SDK's, into blocks."""

from contextlib import suppress
from typing import Any

from tracemill.errors import BadRecord
from tracemill.model.fields import first_of, type_of
from tracemill.model.jsontext import loads
from tracemill.model.message import Image
from tracemill.providers import bedrock, gemini
from tracemill.providers.blocks import call_block, image_block, result_block

_BEDROCK_KEYS = frozenset(("toolUse", "toolResult", "reasoningContent"))


def to_blocks(parts: list[Any], role: Any) -> list[Any]:
    """Returns the blocks for a turn's parts. Tracing tools also pass Gemini's and Bedrock's parts on unchanged."""
    blocks = gemini.to_blocks(parts, role, to_block)
    if role not in ("model", "assistant", "ai"):
        return blocks
    call_ids = [block["id"] for block in blocks if type_of(block) == "tool_use" and block.get("id")]
    # pydantic-ai logs the tools that a server ran under names, arguments and results of its own making.
    is_rewritten = any(type_of(part) == "tool_call" and part.get("builtin") is True for part in parts)
    joined: list[Any] = [{"type": "rewritten_call"}] if is_rewritten else []
    for block in blocks:
        if type_of(block) != "text" or type(block.get("text")) is not str:
            joined.append(block)
        elif call_ids and _repeats_call(block["text"], call_ids):
            continue
        elif joined and type_of(joined[-1]) == "text":
            # Citations cut a reply in mid-sentence, and spans keep the cuts without the citations.
            joined[-1] = {"type": "text", "text": joined[-1]["text"] + block["text"]}
        else:
            joined.append(block)
    return joined


def to_block(part: Any) -> Any:
    """Returns the block for one part. A part of any other kind stays as it is."""
    if type(part) is not dict:
        return part
    kind, text = part.get("type"), part.get("content", part.get("text"))
    if kind == "reasoning" and (summary := _summary_in(text)):
        return {"type": "reasoning", "summary": summary}
    if kind == "anthropic_redacted_thinking":
        return {"type": "redacted_thinking"}
    if kind in ("text", "reasoning", "thinking") and type(text) is str:
        return {"type": kind, "text": text}
    if kind in ("tool_call_response", "tool-result"):
        return _to_result(part)
    if kind in ("tool_call", "tool-call") or "toolCallId" in part:
        arguments = first_of(part, "arguments", "input", "args")
        return call_block(first_of(part, "toolCallId", "id"), first_of(part, "toolName", "name"), arguments)
    if kind in ("blob", "uri", "binary", "image-url"):
        return _to_media(part)
    if kind in ("file", "image", "media", "image-data") and not part.keys().isdisjoint(("mediaType", "mimeType")):
        return _to_file(part)
    if kind is None and not _BEDROCK_KEYS.isdisjoint(part):
        return bedrock.typed_block(part)
    return gemini.to_block(part)


def _json_in(text: Any) -> Any:
    """Returns the list or object that a text spells, or None."""
    if type(text) is str and text.startswith(("[", "{")):
        with suppress(BadRecord):
            return loads(text)
    return None


def _summary_in(text: Any) -> list[Any] | None:
    """Returns the pieces of a Responses summary that OpenLLMetry logged as its JSON, or None for any other text."""
    value = _json_in(text)
    pieces = value if type(value) is list else [value]
    return pieces if all(type_of(piece) == "summary_text" for piece in pieces) else None


def _repeats_call(text: str, call_ids: list[Any]) -> bool:
    """Checks whether a text is the JSON of one of the reply's own calls, as LangChain's instrumentor adds it."""
    block = _json_in(text)
    return type_of(block) in ("tool_use", "function_call") and first_of(block, "call_id", "id") in call_ids


def _to_result(part: dict[str, Any]) -> dict[str, Any]:
    call_id, result = first_of(part, "toolCallId", "id"), first_of(part, "response", "result", "output")
    if part["type"] != "tool-result":
        return _to_response(call_id, result) if type(part.get("response")) is list else result_block(call_id, result)
    # The Vercel AI SDK wraps a result in `{type, value}`, whose type says whether it is an error.
    kind = type_of(result) if type(result) is dict and result.keys() == {"type", "value"} else None
    block = result_block(call_id, result["value"] if kind else result)
    if kind == "content":
        block["output"] = list(map(to_block, result["value"]))
    if part.get("isError") or (kind or "").startswith("error"):
        block["is_error"] = True
    return block


def _to_response(call_id: Any, entries: list[Any]) -> dict[str, Any]:
    """Returns the block for a result that is a list. In the spans of Anthropic's SDK, that is its content blocks."""
    kinds = set(map(type_of, entries))
    if kinds == {"web_search_result"}:
        return {"type": "web_search_tool_result", "tool_use_id": call_id, "content": entries}
    block = result_block(call_id, entries)
    if kinds and kinds <= {"text", "image", "document", "search_result"}:
        block["output"] = list(map(to_block, entries))
    return block


def _to_media(part: dict[str, Any]) -> dict[str, Any]:
    media_type = first_of(part, "mime_type", "media_type", "modality") or part["type"]
    url = first_of(part, "uri", "url")
    if not url and part.get("content"):
        url = Image.from_base64(media_type, part["content"]).url
    return image_block(url) if url and media_type.startswith("image") else part


def _to_file(part: dict[str, Any]) -> dict[str, Any]:
    """Returns the block for a file of the Vercel AI SDK, whose data is an address or base64."""
    media_type, data = str(first_of(part, "mediaType", "mimeType")), first_of(part, "data", "image")
    if type(data) is not str or not media_type.startswith("image/"):
        return part
    return image_block(data if ":" in data[:8] else Image.from_base64(media_type, data).url)
