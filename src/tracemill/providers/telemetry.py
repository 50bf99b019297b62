"""The content parts of OpenTelemetry GenAI, the Vercel AI SDK and Gemini, as the blocks that `to_messages` reads."""

from itertools import groupby
from typing import Any

from tracemill.adapters.records import first_of
from tracemill.model.jsontext import dumps


def to_block(part: Any) -> Any:
    """Any other part stays as it is."""
    if type(part) is not dict:
        return part
    kind = part.get("type")
    if kind in ("text", "reasoning", "thinking") and type(text := part.get("content", part.get("text"))) is str:
        return {"type": kind, "text": text}
    if kind in ("tool_call_response", "tool-result"):
        result = first_of(part, "response", "result", "output")
        is_wrapped = kind == "tool-result" and type(result) is dict and result.keys() == {"type", "value"}
        block = _result(first_of(part, "toolCallId", "id"), result["value"] if is_wrapped else result)
        return block | {"is_error": True} if is_wrapped and result["type"].startswith("error") else block
    if kind in ("tool_call", "tool-call") or "toolCallId" in part:
        return _call(first_of(part, "toolCallId", "id"), first_of(part, "toolName", "name"), part)
    if kind in ("blob", "uri", "binary", "image-url"):
        media = first_of(part, "mime_type", "media_type", "modality") or kind
        url = first_of(part, "uri", "url") or (part.get("content") and f"data:{media};base64,{part['content']}")
        return {"type": "image_url", "image_url": url} if url and media.startswith("image") else part
    return part if kind else _gemini(part)


def to_blocks(parts: list[Any], role: Any) -> list[Any]:
    """Gemini cuts a reply's text into parts wherever a chunk of its stream ended, so those are joined as they stand."""
    blocks: list[Any] = []
    pairs = zip(parts, map(to_block, parts), strict=True)
    for kind, run in groupby(pairs, lambda pair: role in ("model", "assistant") and _cut_text(*pair)):
        found = [block for _, block in run]
        blocks += [{"type": kind, "text": "".join(block["text"] for block in found)}] if kind else found
    return blocks


def _cut_text(part: Any, block: Any) -> str | None:
    is_gemini = type(part) is dict and "type" not in part
    return block["type"] if is_gemini and block.get("type") in ("text", "thinking") else None


def _gemini(part: dict[str, Any]) -> dict[str, Any]:
    if call := first_of(part, "functionCall", "function_call"):
        return _call(call.get("id"), call["name"], call)
    if answer := first_of(part, "functionResponse", "function_response"):
        response = answer.get("response")
        only_text = type(response) is dict and len(response) == 1 and first_of(response, "output", "error")
        block = _result(answer.get("id"), only_text if type(only_text) is str else response)
        block |= {"is_error": True} if type(response) is dict and response.get("error") else {}
        return block | {"output": [block["output"], *map(to_block, answer.get("parts") or ())]}
    data = first_of(part, "inlineData", "inline_data", "fileData", "file_data") or {}
    if (media := first_of(data, "mimeType", "mime_type") or "").startswith("image/"):
        url = first_of(data, "fileUri", "file_uri") or f"data:{media};base64,{data['data']}"
        return {"type": "image_url", "image_url": url}
    if part.get("text") is not None:
        return {"type": "thinking" if part.get("thought") else "text", "text": part["text"]}
    return part


def _call(call_id: Any, name: Any, holder: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": call_id, "name": name, "input": first_of(holder, "arguments", "input", "args")}


def _result(call_id: Any, result: Any) -> dict[str, Any]:
    text = "" if result is None else result if type(result) is str else dumps(result)
    return {"type": "function_call_output", "call_id": call_id, "output": text}
