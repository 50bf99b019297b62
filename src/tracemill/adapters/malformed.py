"""Tells whether a tool call could have been run as it was written."""

from collections.abc import Collection

import msgspec

from tracemill.errors import BadRecord
from tracemill.model.jsontext import is_free_text, loads
from tracemill.model.tool import tools_by_name

_keys_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
# Codex's tools that take free text. It logs no definitions that would say so.
_FREE_TEXT_TOOLS = ("apply_patch", "exec", "js_repl")
# How a result starts where the harness could not run the call: it names no tool, or its arguments do not fit.
REPORTED = (
    r"^\s*(<tool_use_error>)?(Error: )?("
    # Claude Code, Codex and MCP servers
    r"InputValidationError|No such tool available|failed to parse function arguments|unsupported (custom tool )?call"
    r"|MCP error -32602|Input validation error"
    # Gemini CLI, pi and OpenCode
    r"|params(/\S+)? must (have|be|NOT) |Invalid parameters provided|Tool \S+ (not found|does not exist)"
    r"|Validation failed for tool |The \S+ tool was called with invalid arguments"
    r"|The arguments provided to the tool are invalid|Model tried to call unavailable tool"
    # OpenHands, Inspect, LangGraph, Pydantic AI and OpenAI's Agents SDK
    r"|Error validating (args|tool)|Found \d+ validation errors? parsing tool|Error parsing the following tool call"
    r"|\S+ is not a valid tool, try|Unknown tool( name)?[: ]"
    r"|An error occurred while running the tool[^\n]*Invalid JSON input)"
)


def is_malformed(name: str, arguments: str, tools: str | None) -> bool:
    """Returns whether a call names no declared tool, or its arguments are no JSON object or lack a required one."""
    declared = tools_by_name(tools)
    tool = declared.get(name)
    if tool is None and declared and not any(each.is_server for each in declared.values()):
        return True
    if not declared and name in _FREE_TEXT_TOOLS and is_free_text(arguments):
        return False
    required = tool.required if tool else frozenset()
    if required is None:
        return False
    given = _argument_names(arguments)
    return given is None or not required.issubset(given)


def _argument_names(arguments: str) -> Collection[str] | None:
    """Returns the keys of a call's arguments, or None if they are not a JSON object."""
    try:
        return _keys_of(arguments)
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        value = loads(arguments) if arguments.strip() else {}
        # Some logs encode the arguments twice.
        value = loads(value) if type(value) is str else value
    except BadRecord:
        return None
    return value if type(value) is dict else None
