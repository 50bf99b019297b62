"""A tool that a model may call, and the one parser of tool definitions.

The `tools` column keeps definitions as they were logged, in OpenAI's, Anthropic's or MCP's spelling. Whatever needs
to know what they mean calls `parse_tools`.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import msgspec

from tracemill.model.jsontext import loads

# These let a provider into an MCP server, so they are never stored. A URL may hold a key too.
CONNECTION_KEYS = frozenset(("authorization", "authorization_token", "headers", "server_url"))

_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")
_FREE_TEXT_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# Entries that stand for tools which the request does not list.
_SERVERS = frozenset(("mcp", "mcp_toolset", "tool_search"))
# A call to `computer_use_preview` is named `computer`.
_VERSION_SUFFIX = re.compile(r"(_use)?(_preview)?(_\d[\d_]*)?$")


class Tool(msgspec.Struct, frozen=True):
    """One tool definition."""

    # What a call names. A provider's own tool that has no name is named after its type.
    name: str
    # The definition as chat templates take it: `{"type": "function", "function": ...}`, or as logged if it is unnamed.
    definition: dict[str, Any]
    # The arguments that a call must give. None for a tool that takes free text or is the provider's own.
    required: frozenset[str] | None
    namespace: str = ""

    @property
    def is_function(self) -> bool:
        """Whether the definition has a name, as a provider's own tool may not."""
        return "function" in self.definition

    @property
    def is_server(self) -> bool:
        """Whether it stands for further tools that the request does not list."""
        return self.name in _SERVERS

    def call_names(self) -> list[str]:
        """Returns every name by which a call may refer to the tool."""
        if not self.namespace:
            return [self.name]
        return [self.name, *(f"{self.namespace}{joint}{self.name}" for joint in (".", "__", ""))]


@lru_cache(64)
def parse_tools(column: str | None) -> tuple[Tool, ...]:
    """Returns the tools in the JSON text of a `tools` column. The result is shared, so do not change it."""
    logged = loads(column) if column else None
    return tuple(read_tools(logged)) if type(logged) is list else ()


@lru_cache(64)
def tools_by_name(column: str | None) -> dict[str, Tool]:
    """Returns the tools of a `tools` column under every name by which they can be called."""
    return {name: tool for tool in parse_tools(column) for name in tool.call_names()}


def read_tools(definitions: Iterable[Any], namespace: str = "") -> Iterator[Tool]:
    """Yields the tools in decoded definitions. It opens namespaces, and passes over entries that are not objects."""
    for logged in definitions:
        if type(logged) is not dict:
            continue
        if logged.get("type") in ("namespace", None) and type(logged.get("tools")) is list:
            yield from read_tools(logged["tools"], str(logged.get("name") or ""))
        else:
            yield _read_tool(logged, namespace)


def without_connection(definition: Any) -> Any:
    """Returns a logged definition without the address and credentials of its MCP server."""
    if type(definition) is not dict or CONNECTION_KEYS.isdisjoint(definition):
        return definition
    return {key: value for key, value in definition.items() if key not in CONNECTION_KEYS and value is not None}


def _read_tool(logged: dict[str, Any], namespace: str) -> Tool:
    kind = logged.get("type")
    body = logged.get("function")
    if type(body) is not dict:
        body = logged["custom"] if type(logged.get("custom")) is dict else logged
    function = {key: body[key] for key in ("name", "description", "parameters", "strict") if body.get(key) is not None}
    for key in _SCHEMA_KEYS:
        if body.get(key) is not None and not function.get("parameters"):
            function["parameters"] = body[key]

    schema = function.get("parameters")
    required = _required_arguments(schema) if schema or kind in (None, "function") else None
    if kind == "custom":
        function.setdefault("parameters", _FREE_TEXT_SCHEMA)
    definition = {"type": "function", "function": function} if "name" in body else without_connection(logged)
    name = str(body.get("name") or _VERSION_SUFFIX.sub("", str(kind)))
    return Tool(name, definition, required, namespace)


def _required_arguments(schema: Any) -> frozenset[str]:
    listed = schema.get("required") if type(schema) is dict else None
    return frozenset(map(str, listed)) if type(listed) is list else frozenset()
