"""Gives a conversation what its log left out: `--system` and `--tools`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from tracemill.errors import BadRecord
from tracemill.model.conversation import Conversation
from tracemill.model.jsontext import dumps, loads
from tracemill.model.message import Message
from tracemill.model.tool import parse_tools, read_tools, tools_by_name
from tracemill.options.building import Options
from tracemill.reading.side_files import SideFile
from tracemill.views.edits.toolset.vocabulary import Toolset, read_toolset
from tracemill.views.trainer_json import CallDict, ToolDict, call_dict, tool_dicts

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Supplies(NamedTuple):
    """The content of the files that the edits need. The driver reads them, so that a cluster need not have them."""

    system: str | None = None
    tools: str | None = None
    toolset: Toolset | None = None


def read_supplies(options: Options) -> Supplies:
    """Reads the files that `--system`, `--tools` and `--toolset` name."""
    system = tools = None
    if options.system:
        file = SideFile(options.system, "--system")
        system = "".join(file.lines()).strip()
        if not system:
            raise file.bad(None, "it is empty")
    if options.tools_file:
        tools = _read_tools(SideFile(options.tools_file, "--tools"))
    return Supplies(system, tools, read_toolset(options.toolset) if options.toolset else None)


def _read_tools(file: SideFile) -> str:
    """Reads a list of tools, an object with `tools` such as a request, or one tool a line."""
    try:
        found = loads(file.content())
    except BadRecord as error:
        if not file.first_line.rstrip().endswith(b"}"):
            raise file.bad(None, error) from None
        found = [tool for _, tool in file.json_lines()]
    if type(found) is dict:
        found = found.get("tools", [found])
    if type(found) is not list or not found:
        raise file.bad(None, "it holds no list of tools")
    for number, definition in enumerate(found, 1):
        if not any(tool.is_function for tool in read_tools([definition])):
            raise file.bad(None, f"tool {number} is not an object with a `name`")
    return dumps([tool.definition for tool in read_tools(found)])


def with_system(conversation: Conversation, text: str, new_node: int) -> Conversation:
    """Gives a conversation this system prompt, unless it has one that says something."""
    first, *rest = conversation.messages
    if first.role != "system":
        return conversation.with_messages([new_node, *conversation.path], [Message("system", text), first, *rest])
    if first.parts or (first.content or "").strip():
        return conversation
    return conversation.with_messages(conversation.path, [replace(first, content=text), *rest])


def undeclared(messages: Iterable[Message], tools: str | None) -> set[str]:
    """Returns the names that these messages call and that `tools` lacks."""
    return {call.name for message in messages for call in message.tool_calls or ()} - tools_by_name(tools).keys()


def row_tools(conversation: Conversation, end: int | None = None) -> str | None:
    """Returns the tools for a row that holds the first `end` messages, less the context tools that it never calls."""
    if not conversation.context_tools:
        return conversation.tools
    unused = conversation.context_tools - undeclared(conversation.messages[:end], None)
    return dumps([tool.definition for tool in parse_tools(conversation.tools) if tool.name not in unused])


def completed_tools(tools: str | None, supplied: str | None, messages: Sequence[Message]) -> str | None:
    """Returns `tools` and those that the messages call and lack, which are inferred unless some are `supplied`.

    A conversation that has no tools gets all of `supplied`.
    """
    missing = undeclared(messages, tools)
    if supplied is None:
        return with_inferred_tools(tools, missing, messages)
    own = tool_dicts(tools) or []
    added = [tool.definition for tool in parse_tools(supplied) if not own or tool.name in missing]
    return dumps([*own, *added]) if added else tools


def with_inferred_tools(tools: str | None, names: Collection[str], examples: Iterable[Message]) -> str | None:
    """Returns `tools` and one more for each name, whose schema is inferred from the calls in `examples`."""
    calls = (call_dict(call) for message in examples for call in message.tool_calls or () if call.name in names)
    return with_tools_of_calls(tools, names, calls)


def with_tools_of_calls(tools: str | None, names: Collection[str], calls: Iterable[CallDict]) -> str | None:
    """Does as `with_inferred_tools` for calls whose arguments are parsed already."""
    if not names:
        return tools
    arguments = defaultdict(list)
    for call in calls:
        if type(given := call["function"]["arguments"]) is dict:
            arguments[call["function"]["name"]].append(given)
    # They are sorted by name, so that the list does not give away which call comes first.
    inferred = [_inferred_tool(name, arguments[name]) for name in sorted(names)]
    return dumps([*(tool_dicts(tools) or ()), *inferred])


def _inferred_tool(name: str, arguments: list[dict[str, Any]]) -> ToolDict:
    return {"type": "function", "function": {"name": name, "description": "", "parameters": _object_schema(arguments)}}


def _object_schema(objects: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the schema of these objects, in which a key is required if all of them have it."""
    values = defaultdict(list)
    for each in objects:
        for key, value in each.items():
            values[key].append(value)
    return {
        "type": "object",
        "properties": {key: _schema(found) for key, found in values.items()},
        "required": [key for key, found in values.items() if len(found) == len(objects)],
    }


def _schema(values: list[Any]) -> dict[str, Any]:
    """Returns the schema of these values.

    It always has a `type`, which chat templates read. General libraries write `anyOf` for mixed values.
    """
    kinds = {_JSON_TYPES.get(kind, "null") for kind in set(map(type, values))}
    if "number" in kinds:
        kinds.discard("integer")
    if kinds == {"object"}:
        return _object_schema(values)
    if kinds == {"array"} and (items := [item for value in values for item in value]):
        return {"type": "array", "items": _schema(items)}
    return {"type": min(kinds) if len(kinds) == 1 else sorted(kinds)}
