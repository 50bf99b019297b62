"""Every content block and item that OpenAI and Anthropic define, and what becomes of each."""

from typing import Any, Literal, cast

from tracemill.adapters.incomplete import WITHHELD
from tracemill.adapters.outcomes import outcome_of
from tracemill.adapters.records import expect, first_of, identifier
from tracemill.errors import BadRecord
from tracemill.folder.schema.columns import ToolCall
from tracemill.folder.schema.tables import Message
from tracemill.model.jsontext import dumps, is_free_text, loads

Handling = Literal["part", "message", "reasoning", "call", "hosted", "result", "note", "gap"]

# Tools that the API names for the model, and the keys that may hold their arguments.
_BUILT_IN = {
    "shell_call": ("action",),
    "local_shell_call": ("action",),
    "apply_patch_call": ("operation",),
    "computer_call": ("action", "actions"),
    "tool_search_call": ("arguments",),
    "program": ("code",),
    "web_search_call": ("action",),
    "file_search_call": ("queries",),
    "code_interpreter_call": ("code",),
    "image_generation_call": ("revised_prompt",),
}
# These make the context differ from the logged messages.
GAPS = {
    "compaction": "a compaction by the server",
    "item_reference": "an item that only the server holds",
    **dict.fromkeys(("additional_tools", "tool_addition", "tool_removal"), "a change of tools within the messages"),
}
_TYPES: dict[Handling, str] = {
    "part": "text input_text output_text refusal image image_url input_image output_image audio audio_url input_audio "
    "output_audio video video_url input_video file input_file document search_result container_upload",
    "message": "message",
    "reasoning": "thinking reasoning redacted_thinking",
    "call": "tool_use function_call custom_tool_call server_tool_use mcp_tool_use mcp_approval_request shell_call "
    "local_shell_call apply_patch_call computer_call tool_search_call program",
    # A call that the provider ran, with its result in the same item.
    "hosted": "web_search_call file_search_call code_interpreter_call image_generation_call mcp_call",
    "result": "tool_result function_call_output custom_tool_call_output shell_call_output local_shell_call_output "
    "apply_patch_call_output computer_call_output tool_search_output program_output mcp_approval_response "
    "web_search_tool_result web_fetch_tool_result advisor_tool_result code_execution_tool_result mcp_tool_result "
    "bash_code_execution_tool_result text_editor_code_execution_tool_result tool_search_tool_result",
    # Kept in `extra`.
    "note": "mcp_list_tools mcp_tool_listing compaction_trigger fallback",
    "gap": " ".join(GAPS),
}
HANDLING = {kind: handling for handling, kinds in _TYPES.items() for kind in kinds.split()}

_TEXT_TYPES = ("text", "input_text", "output_text")
_RESULT_IDS = ("tool_use_id", "call_id", "approval_request_id", "id")
_RESULT_KEYS = ("output", "content", "result", "results", "outputs", "tools", "error", "reason")
# The results that a client writes. Whatever list they hold is content parts.
_CLIENT_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")


def type_of(block: Any) -> str | None:
    kind = block.get("type") if type(block) is dict else None
    return kind if type(kind) is str else None


def handling_of(block: Any) -> Handling | None:
    """None for a block of an unknown kind."""
    return HANDLING.get(str(block.get("type"))) if type(block) is dict else "part"


def split_content(content: Any) -> tuple[str | None, str | None]:
    """The `content` and `parts` columns. Parts are kept only where there is more than text."""
    if content is None or type(content) is str:
        return content, None
    if content == []:
        return None, None
    if type(content) is not list:
        raise BadRecord("a message's `content` must be text or a list of parts")
    if len(content) == 1 and type_of(only := content[0]) in _TEXT_TYPES and type(only.get("text")) is str:
        return only["text"], None
    parts = [_part(part) for part in content]
    texts = [part["text"] for part in parts if part.get("type") == "text"]
    # Citations cut a text in mid-sentence.
    cited = len(texts) > 1 and any(map(is_cited, content))
    return ("" if cited else "\n").join(texts) if texts else None, dumps(parts) if len(texts) < len(parts) else None


def is_cited(part: Any) -> bool:
    return type(part) is dict and (part.get("citations") is not None or bool(part.get("annotations")))


def to_tool_call(logged: Any) -> ToolCall:
    """A flat or `function`-wrapped call, one written as JSON text, or a built-in tool's item."""
    call = expect(loads(logged) if type(logged) is str else logged, dict, "a tool call")
    call_id, kind = identifier(call.get("call_id") or call.get("id"), "a tool call's id"), type_of(call)
    if kind in _BUILT_IN:
        return ToolCall(call_id, kind.removesuffix("_call"), _built_in_arguments(call, _BUILT_IN[kind]))
    wrapped = call.get("function") or call.get("custom")
    body = wrapped if type(wrapped) is dict else call
    arguments = body["arguments"] if "arguments" in body else body.get("input")
    if type(arguments) is not str:
        arguments = "{}" if arguments is None else dumps(arguments)
    elif kind in ("custom", "custom_tool_call") and "input" in body and not is_free_text(arguments):
        # The views wrap free text, but would take this for JSON.
        arguments = dumps({"input": arguments})
    return ToolCall(call_id, expect(body["name"], str, "a tool call's name"), arguments)


def to_result(block: dict[str, Any]) -> Message:
    """The tool message for a result, or for the result inside a hosted call."""
    kind, extra = block["type"], dict[str, Any]()
    result = first_of(block, *_RESULT_KEYS)
    flagged = block.get("is_error") or block.get("error") or block.get("status") == "failed"
    # Anthropic's results are flagged if they failed. OpenAI's have no flag.
    is_error = True if flagged else False if kind.endswith("tool_result") or kind not in _CLIENT_RESULTS else None
    status = None
    if kind not in _CLIENT_RESULTS:
        is_error, status = _verdict(result, is_error)
        result = _readable(block, result, extra)
    content, parts = split_content(dumps(result) if type(result) is dict else result)
    message = Message(
        role="tool",
        content=content or "",
        parts=parts,
        tool_call_id=identifier(first_of(block, *_RESULT_IDS), "a tool result's id"),
        outcome="refused" if block.get("approve") is False else outcome_of(content, is_error, status),
        extra=dumps({"is_error": True} | extra if is_error else extra) if is_error or extra else None,
    )
    if not is_error and _withholds_results(block, extra):
        message.gap = WITHHELD
    note_held_media(message)
    return message


def _withholds_results(block: dict[str, Any], encrypted: dict[str, Any]) -> bool:
    """Whether the model read more of a search than is logged. Titles and addresses do not stand for the pages."""
    if block["type"] in ("web_search_call", "file_search_call"):
        return block.get("results") is None
    return block["type"] == "web_search_tool_result" and bool(encrypted)


def _part(part: Any) -> dict[str, Any]:
    """Text and images in the OpenAI Chat shape; anything else as it is."""
    if type(part) is str or type_of(part) in _TEXT_TYPES:
        return {"type": "text", "text": part if type(part) is str else expect(part["text"], str, "a part's `text`")}
    source = expect(part, dict, "a content part").get("source")
    if part.get("type") == "refusal":
        return _part(part["refusal"])
    if part.get("type") == "image" and type_of(source) in ("base64", "url"):
        url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
        return {"type": "image_url", "image_url": {"url": url}}
    if type(part.get("image_url")) is str:
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    return cast(dict[str, Any], part)


def _built_in_arguments(call: dict[str, Any], keys: tuple[str, ...]) -> str:
    key = next((key for key in keys if call.get(key) is not None), None)
    value = call[key] if key else {}
    if type(value) is dict:
        # A web search's action also lists what it found. SDKs write a null for each field that the model left out.
        return dumps({name: item for name, item in value.items() if name != "sources" and item is not None})
    return value if key == "arguments" and type(value) is str else dumps({key: value})


def _verdict(result: Any, is_error: bool | None) -> tuple[bool | None, int | None]:
    """The error flag and the exit status in a built-in tool's result."""
    if type(result) is dict:
        return is_error or (type_of(result) or "").endswith("_error"), result.get("return_code")
    commands = result if type(result) is list else []
    endings = [each["outcome"] for each in commands if type(each) is dict and type(each.get("outcome")) is dict]
    timed_out = any(ending.get("type") == "timeout" for ending in endings)
    return is_error or timed_out, next((ending["exit_code"] for ending in endings if ending.get("exit_code")), None)


def _readable(block: dict[str, Any], result: Any, extra: dict[str, Any]) -> Any:
    """A built-in tool's result as text or content parts. Ciphertext goes into `extra`."""
    if block["type"] == "image_generation_call" and type(result) is str:
        return [{"type": "image_url", "image_url": f"data:image/{block.get('output_format') or 'png'};base64,{result}"}]
    if type_of(result) == "computer_screenshot":
        return [result]
    if type_of(result) == "advisor_result":
        return result["text"]
    if result is None and type(block.get("action")) is dict:
        result = block["action"].get("sources")
    if result is None or type(result) is str:
        return block.get("status") if result is None else result
    if type(result) is list and result and all(handling_of(each) == "part" for each in result):
        return result
    items = [dict(each) if type(each) is dict else each for each in (result if type(result) is list else [result])]
    for item in items:
        for key in [key for key in item if key.startswith("encrypted_")] if type(item) is dict else ():
            extra.setdefault(key, []).append(item.pop(key))
    return dumps(items if type(result) is list else items[0])


def note_held_media(message: Message) -> None:
    if message.parts and any(mark in message.parts for mark in _HELD_MEDIA):
        message.gap = message.gap or "a placeholder for missing media"


_HELD_MEDIA = ('"file_id":"', "[base64_data truncated", "(litellm_truncated", "@@@langfuseMedia:")
