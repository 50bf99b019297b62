"""Reads the content blocks and items that OpenAI and Anthropic define: parts, tool calls and tool results."""

import re
from typing import Any, Literal, cast

from tracemill.errors import BadRecord
from tracemill.model.fields import expect, first_of, identifier, type_of
from tracemill.model.incomplete import Gap, note_unknown
from tracemill.model.jsontext import dumps, is_free_text, loads
from tracemill.model.message import Image, MessageRow, Part, ToolCall, content_columns
from tracemill.model.outcome import outcome_of

# What becomes of a block.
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
    "compaction": Gap.SERVER_COMPACTION,
    "item_reference": Gap.SERVER_ITEM,
    "additional_tools": Gap.TOOL_CHANGE,
    "tool_addition": Gap.TOOL_CHANGE,
    "tool_removal": Gap.TOOL_CHANGE,
    # No provider's. It is put before such a call in telemetry.py.
    "rewritten_call": Gap.REWRITTEN_CALL,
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
_RESULT_IDS = ("tool_use_id", "call_id", "approval_request_id", "toolUseID", "id")
_RESULT_KEYS = ("output", "content", "result", "results", "outputs", "tools", "error", "reason")
# A key under which some other client keeps a result, as Amp does under `run`.
_LOOKS_LIKE_RESULT = re.compile(r"(?i)result|output|response|observation|return|^(run|data|value|text|body|stdout)$")
# The results that a client writes. Whatever list they hold is content parts.
_CLIENT_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")
# What stands in `parts` for media that a provider, a proxy or a tracing tool kept to itself.
_HELD_MEDIA = (
    '"file_id":"',
    "[base64_data truncated",
    "(litellm_truncated",
    "@@@langfuseMedia:",
    "mlflow-attachment://",
)


def handling_of(block: Any) -> Handling | None:
    """Returns what becomes of a block, or None if its kind is unknown. Bare text counts as a part."""
    if type(block) is not dict:
        return "part"
    kind = block.get("type")
    return HANDLING.get(kind) if type(kind) is str else None


def split_content(content: Any) -> tuple[str | None, str | None]:
    """Returns the `content` and `parts` columns for logged text or a list of parts."""
    if content is None or type(content) is str:
        return content, None
    if type(content) is not list:
        raise BadRecord("a message's `content` must be text or a list of parts")
    if len(content) == 1 and type_of(only := content[0]) in _TEXT_TYPES and type(only.get("text")) is str:
        return only["text"], None
    # Citations cut a text in mid-sentence.
    separator = "" if any(map(is_cited, content)) else "\n"
    return content_columns([to_part(part) for part in content], separator)


def to_part(logged: Any) -> Part:
    """Returns a logged part as text or an image, or as it is if it is neither."""
    if type(logged) is str:
        return logged
    part: dict[str, Any] = expect(logged, dict, "a content part")
    kind, source = type_of(part), part.get("source")
    if kind in _TEXT_TYPES:
        return cast(str, expect(part["text"], str, "a part's `text`"))
    if kind == "refusal":
        return to_part(part["refusal"])
    if kind == "image" and type_of(source) == "url":
        return Image(part["source"]["url"])
    if kind == "image" and type_of(source) == "base64":
        return Image.from_base64(part["source"]["media_type"], part["source"]["data"])
    if type(part.get("image_url")) is str:
        return Image(part["image_url"])
    return part


def call_block(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    """Returns the block into which another provider's tool call is translated."""
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result_block(call_id: Any, result: Any) -> dict[str, Any]:
    """Returns the block into which another provider's result is translated. It may be any JSON value."""
    if type(result) is not str:
        result = "" if result is None else dumps(result)
    return {"type": "function_call_output", "call_id": call_id, "output": result}


def image_block(url: Any) -> dict[str, Any]:
    """Returns the block into which another provider's image is translated."""
    return {"type": "image_url", "image_url": url}


def is_cited(part: Any) -> bool:
    """Returns whether a text part carries citations."""
    return type(part) is dict and (part.get("citations") is not None or bool(part.get("annotations")))


def note_held_media(message: MessageRow) -> None:
    """Marks a gap if the message's parts only point to media that the log does not hold."""
    if message.parts and any(mark in message.parts for mark in _HELD_MEDIA):
        message.gap = message.gap or Gap.NO_MEDIA


def to_tool_call(logged: Any) -> ToolCall:
    """Reads a flat or `function`-wrapped call, one written as JSON text, or a built-in tool's item."""
    call = expect(loads(logged) if type(logged) is str else logged, dict, "a tool call")
    call_id = identifier(call.get("call_id") or call.get("id"), "a tool call's id")
    kind = type_of(call)
    if kind in _BUILT_IN:
        return ToolCall(call_id, kind.removesuffix("_call"), _built_in_arguments(call, _BUILT_IN[kind]))
    wrapped = call.get("function") or call.get("custom")
    body = wrapped if type(wrapped) is dict else call
    arguments = body["arguments"] if "arguments" in body else first_of(body, "input", "args", "parameters")
    is_custom = kind in ("custom", "custom_tool_call") and "input" in body
    if is_custom and type(arguments) is str and not is_free_text(arguments):
        # The views wrap free text, but would take this for JSON.
        arguments = {"input": arguments}
    return new_call(call_id, body["name"], arguments)


def new_call(call_id: Any, name: Any, arguments: Any) -> ToolCall:
    """Builds a call from its three logged values. Arguments that are not yet text become JSON text."""
    if type(arguments) is not str:
        arguments = "{}" if arguments is None else dumps(arguments)
    return ToolCall(identifier(call_id, "a tool call's id"), expect(name, str, "a tool call's name"), arguments)


def _built_in_arguments(call: dict[str, Any], keys: tuple[str, ...]) -> str:
    key = next((key for key in keys if call.get(key) is not None), None)
    value = call[key] if key else {}
    if type(value) is dict:
        # A web search's action also lists what it found. SDKs write a null for each field that the model left out.
        return dumps({name: item for name, item in value.items() if name != "sources" and item is not None})
    return value if key == "arguments" and type(value) is str else dumps({key: value})


def to_result(block: dict[str, Any]) -> MessageRow:
    """Returns the tool message for a result, or for the result inside a hosted call."""
    result = first_of(block, *_RESULT_KEYS)
    is_error, exit_status = _error_flag(block), None
    encrypted: dict[str, Any] = {}
    if block["type"] not in _CLIENT_RESULTS:
        is_error, exit_status = _built_in_status(result, is_error)
        result = _built_in_content(block, result, encrypted)
    content, parts = split_content(dumps(result) if type(result) is dict else result)
    unread = unread_results(block) if result is None else {}
    extra = ({"is_error": True} if is_error else {}) | encrypted | unread
    message = MessageRow(
        role="tool",
        content=content or "",
        parts=parts,
        tool_call_id=identifier(first_of(block, *_RESULT_IDS), "a tool result's id"),
        outcome="refused" if block.get("approve") is False else outcome_of(content, is_error, exit_status),
        extra=dumps(extra) if extra else None,
    )
    if not is_error and _withholds_results(block, encrypted):
        message.gap = Gap.WITHHELD
    elif encrypted:
        message.gap = Gap.ENCRYPTED
    elif block["type"] == "code_interpreter_call" and block.get("outputs") is None:
        # The API leaves the outputs out unless the request asks for them.
        message.gap = Gap.LOST_RESULT
    for key in unread:
        message.outcome = None
        note_unknown(message, "key", key, Gap.UNREAD_KEY)
    note_held_media(message)
    return message


def unread_results(logged: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries that probably hold the payload of a result which has none where providers put it."""
    return {
        key: value
        for key, value in logged.items()
        if value and _LOOKS_LIKE_RESULT.search(key) and not key.lower().endswith("id")
    }


def _error_flag(block: dict[str, Any]) -> bool | None:
    """Returns whether a result is flagged as failed, or None for OpenAI's function results, which have no flag."""
    if block.get("is_error") or block.get("error") or block.get("status") == "failed":
        return True
    return None if block["type"] in ("function_call_output", "custom_tool_call_output") else False


def _built_in_status(result: Any, is_error: bool | None) -> tuple[bool | None, int | None]:
    """Returns the error flag and the exit status in a built-in tool's result."""
    if type(result) is dict:
        return is_error or (type_of(result) or "").endswith("_error"), result.get("return_code")
    commands = result if type(result) is list else []
    endings = [each["outcome"] for each in commands if type(each) is dict and type(each.get("outcome")) is dict]
    timed_out = any(ending.get("type") == "timeout" for ending in endings)
    exit_status = next((ending["exit_code"] for ending in endings if ending.get("exit_code")), None)
    return is_error or timed_out, exit_status


def _built_in_content(block: dict[str, Any], result: Any, encrypted: dict[str, Any]) -> Any:
    """Returns a built-in tool's result as text or content parts, and moves its ciphertext into `encrypted`."""
    if block["type"] == "image_generation_call" and type(result) is str:
        image = Image.from_base64(f"image/{block.get('output_format') or 'png'}", result)
        return [image_block(image.url)]
    if type_of(result) == "computer_screenshot":
        return [result]
    if type_of(result) == "advisor_result":
        return result["text"]
    if result is None and type(block.get("action")) is dict:
        result = block["action"].get("sources")
    if result is None:
        return block.get("status")
    if type(result) is str:
        return result
    if type(result) is not list:
        return dumps(_without_ciphertext(result, encrypted))
    if result and all(handling_of(each) == "part" for each in result):
        return result
    return dumps([_without_ciphertext(each, encrypted) for each in result])


def _without_ciphertext(item: Any, encrypted: dict[str, Any]) -> Any:
    if type(item) is not dict:
        return item
    readable = {}
    for key, value in item.items():
        if key.startswith("encrypted_"):
            encrypted.setdefault(key, []).append(value)
        else:
            readable[key] = value
    return readable


def _withholds_results(block: dict[str, Any], encrypted: dict[str, Any]) -> bool:
    """Returns whether the model read more of a search than is logged. Titles and addresses are not the pages."""
    if block["type"] in ("web_search_call", "file_search_call"):
        return block.get("results") is None
    if block["type"] != "web_search_tool_result":
        return False
    # Spans drop the ciphertext of the pages too.
    found = block.get("content")
    return bool(encrypted) or (type(found) is list and "web_search_result" in map(type_of, found))
