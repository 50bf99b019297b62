"""Whether a call could have been run as it was written."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any

import msgspec

from tracemill.errors import BadRecord
from tracemill.model.jsontext import is_free_text, loads

_keys_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
# Codex logs no tool definitions.
_FREE_TEXT_TOOLS = ("apply_patch", "exec", "js_repl")
# These stand for tools that the request does not list.
_SERVERS = frozenset(("mcp", "mcp_toolset", "tool_search"))
# A call to `computer_use_preview` is named `computer`.
_RELEASE = re.compile(r"(_use)?(_preview)?(_\d[\d_]*)?$")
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
# The required arguments of a tool. None for one that takes free text or is the provider's own.
Required = frozenset[str] | None


def is_malformed(name: str, arguments: str, tools: str | None) -> bool:
    declared = declared_tools(tools)
    if declared and name not in declared and _SERVERS.isdisjoint(declared):
        return True
    if not declared and name in _FREE_TEXT_TOOLS and is_free_text(arguments):
        return False
    required = declared.get(name, frozenset())
    if required is None:
        return False
    given = _argument_names(arguments)
    return given is None or not required.issubset(given)


@lru_cache(64)
def declared_tools(tools: str | None) -> dict[str, Required]:
    logged = loads(tools) if tools else []
    return dict(_declarations(logged if type(logged) is list else [], ""))


def _declarations(tools: Iterable[Any], namespace: str) -> Iterator[tuple[str, Required]]:
    for tool in (tool for tool in tools if type(tool) is dict):
        flat = next((tool[key] for key in ("function", "custom") if type(tool.get(key)) is dict), tool)
        name = str(flat.get("name") or _RELEASE.sub("", str(tool.get("type"))))
        if type(flat.get("tools")) is list:
            yield from _declarations(flat["tools"], name)
            continue
        schema = flat.get("parameters") or flat.get("input_schema")
        listed = schema.get("required") if type(schema) is dict else None
        required = frozenset(map(str, listed if type(listed) is list else ()))
        for prefix in ("", f"{namespace}.", f"{namespace}__", namespace) if namespace else ("",):
            yield prefix + name, required if tool.get("type") in (None, "function") or schema else None


def _argument_names(arguments: str) -> Collection[str] | None:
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
