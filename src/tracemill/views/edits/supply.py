"""`--system` and `--tools`: give a conversation what its log left out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from tracemill.adapters.malformed import declared_tools
from tracemill.errors import BadRecord
from tracemill.folder.trees import Node
from tracemill.model.jsontext import dumps, loads
from tracemill.options.building import Options
from tracemill.reading.side_files import SideFile
from tracemill.views.edits.conversation import Conversation, new_message
from tracemill.views.trainer_json import message_dict, tool_dicts

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Supplies(NamedTuple):
    """The content of the two files. The driver reads them, so that a cluster need not have them."""

    system: str | None = None
    tools: str | None = None


def read_supplies(options: Options) -> Supplies:
    system = tools = None
    if options.system:
        file = SideFile(options.system, "--system")
        if not (system := "".join(file.lines()).strip()):
            raise file.bad(None, "it is empty")
    if options.tools_file:
        tools = _read_tools(SideFile(options.tools_file, "--tools"))
    return Supplies(system, tools)


def _read_tools(file: SideFile) -> str:
    """A list, an object with `tools` such as a request, or one tool a line."""
    try:
        found = loads(file.content())
    except BadRecord as error:
        if not file.first_line.rstrip().endswith(b"}"):
            raise file.bad(None, error) from None
        found = [tool for _, tool in file.json_lines()]
    found = found.get("tools", [found]) if type(found) is dict else found
    if type(found) is not list or not found:
        raise file.bad(None, "it holds no list of tools")
    for number, tool in enumerate(found, 1):
        # MCP's spelling.
        if type(tool) is dict and "inputSchema" in tool:
            tool["parameters"] = tool.pop("inputSchema")
        if not any("function" in each for each in tool_dicts(dumps([tool])) or ()):
            raise file.bad(None, f"tool {number} is not an object with a `name`")
    return dumps(tool_dicts(dumps(found)))


def with_system(conversation: Conversation, text: str, number: int) -> Conversation:
    nodes = conversation.nodes
    if (first := nodes[conversation.path[0]]).role != "system":
        return conversation.holding({number: new_message("system", text)} | nodes)
    if first.parts or (first.content or "").strip():
        return conversation
    return conversation.holding(nodes | {conversation.path[0]: replace(first, content=text)})


def completed_tools(
    tools: str | None, supplied: str | None, calling: Sequence[Node], examples: Sequence[Node] | None = None
) -> str | None:
    """Returns `tools` and those that the messages call and lack. Where there are none, it gives all of `supplied`.

    With none supplied, their schemas are inferred from the calls in `examples`, which are by default all the calls.
    """
    missing = undeclared(calling, tools)
    if supplied is None and not missing:
        return tools
    own = tool_dicts(tools) or []
    if supplied is None:
        added = _inferred(calling if examples is None else examples, missing)
    else:
        added = [tool for tool in loads(supplied) if not own or tool["function"]["name"] in missing]
    return dumps([*own, *added]) if added else tools


def with_tools(conversation: Conversation, tools: str | None, inferred: bool) -> Conversation:
    if tools == conversation.tools:
        return conversation
    return replace(conversation, tools=tools, tools_inferred=inferred)


def undeclared(nodes: Iterable[Node], tools: str | None) -> set[str]:
    return {call["name"] for node in nodes for call in node.tool_calls or ()} - declared_tools(tools).keys()


def _inferred(nodes: Sequence[Node], names: set[str]) -> list[dict[str, Any]]:
    """In the order of their names, so that the list does not give away which call comes first."""
    calls = defaultdict(list)
    for call in (call["function"] for node in nodes if node.tool_calls for call in message_dict(node)["tool_calls"]):
        if call["name"] in names and type(call["arguments"]) is dict:
            calls[call["name"]].append(call["arguments"])
    return [
        {"type": "function", "function": {"name": name, "description": "", "parameters": _object_schema(calls[name])}}
        for name in sorted(names)
    ]


def _object_schema(objects: list[dict[str, Any]]) -> dict[str, Any]:
    values = defaultdict(list)
    for key, value in (item for each in objects for item in each.items()):
        values[key].append(value)
    required = [key for key, found in values.items() if len(found) == len(objects)]
    return {
        "type": "object",
        "properties": {key: _schema(found) for key, found in values.items()},
        "required": required,
    }


def _schema(values: list[Any]) -> dict[str, Any]:
    kinds = {_TYPES.get(type(value), "null") for value in values}
    kinds -= {"integer"} if "number" in kinds else set()
    if kinds == {"object"}:
        return _object_schema(values)
    if kinds == {"array"} and (items := [item for value in values for item in value]):
        return {"type": "array", "items": _schema(items)}
    return {"type": min(kinds) if len(kinds) == 1 else sorted(kinds)}
