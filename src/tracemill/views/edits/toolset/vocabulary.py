"""Declares the four tools, and reads the file in which a user renames them."""

import re
import tomllib
from typing import Any, NamedTuple

import msgspec

from tracemill.options.building import BASIC_TOOLSET
from tracemill.reading.side_files import SideFile
from tracemill.views.trainer_json import ToolDict

# Each tool's description, and those of its arguments. They name no tool or argument, since a user may rename those.
_BASIC = {
    "bash": ("Runs a shell command and returns its output.", {"command": "The command, in Bash syntax."}),
    "read": (
        "Returns the content of a file, or some of its lines.",
        {
            "path": "The file to read.",
            "offset": "The first line to return, counted from 1. By default, the start of the file.",
            "limit": "The most lines to return.",
        },
    ),
    "write": (
        "Creates a file, or replaces all of its content.",
        {"path": "The file to write.", "content": "The whole text of the file."},
    ),
    "edit": (
        "Replaces one passage of a file.",
        {
            "path": "The file to change.",
            "old": "The exact text to replace, which must occur only once in the file.",
            "new": "The text to put in its place.",
        },
    ),
}
# The only arguments that are optional, and the only ones that are not text.
_LINE_NUMBERS = ("offset", "limit")
_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


class Action(NamedTuple):
    """A call of one of the four tools, under their basic names."""

    tool: str
    arguments: dict[str, Any]


class Term(NamedTuple):
    """What the trained model is told of a tool or an argument."""

    name: str
    description: str


class Toolset(NamedTuple):
    """The four tools as the trained model sees them. The keys are the basic names."""

    tools: dict[str, Term]
    arguments: dict[str, dict[str, Term]]

    def spell(self, action: Action) -> tuple[str, dict[str, Any]]:
        """Returns the name and the arguments of the call that performs an action."""
        terms = self.arguments[action.tool].items()
        given = {term.name: action.arguments[key] for key, term in terms if key in action.arguments}
        return self.tools[action.tool].name, given

    def definitions(self) -> list[ToolDict]:
        """Returns the tools as a row declares them."""
        definitions = []
        for tool, (name, description) in self.tools.items():
            terms = self.arguments[tool].items()
            properties = {
                term.name: {"type": "integer" if key in _LINE_NUMBERS else "string", "description": term.description}
                for key, term in terms
            }
            required = [term.name for key, term in terms if key not in _LINE_NUMBERS]
            parameters = {"type": "object", "properties": properties, "required": required}
            function = {"name": name, "description": description, "parameters": parameters}
            definitions.append({"type": "function", "function": function})
        return definitions


class _GivenArgument(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    description: str | None = None


class _GivenTool(_GivenArgument):
    arguments: dict[str, str | _GivenArgument] = {}


def read_toolset(given: str) -> Toolset:
    """Returns the toolset that `--toolset` names: the basic one, or that with the changes in a TOML file."""
    if given == BASIC_TOOLSET:
        return _renamed({})
    file = SideFile(given, "--toolset")
    try:
        tables = tomllib.loads("".join(file.lines()))
    except tomllib.TOMLDecodeError as error:
        raise file.bad(None, f"it is not TOML with a table for each tool, such as [bash]: {error}") from None
    if not tables:
        raise file.bad(None, "it is empty")
    try:
        return _renamed(tables)
    except ValueError as error:
        raise file.bad(None, error) from None


def _renamed(tables: dict[str, Any]) -> Toolset:
    """Returns the basic toolset with a file's changes. Raises `ValueError` if they make no sense."""
    _check_known(tables, _BASIC, "the tools")
    toolset = Toolset({}, {})
    for tool, (description, arguments) in _BASIC.items():
        try:
            table = msgspec.convert(tables.get(tool, {}), _GivenTool)
        except msgspec.ValidationError as error:
            raise ValueError(f"[{tool}] takes `name`, `description` and `arguments`: {error}") from None
        _check_known(table.arguments, arguments, f"the arguments of [{tool}]")
        toolset.tools[tool] = _term(table, tool, description)
        toolset.arguments[tool] = {
            key: _term(table.arguments.get(key, key), key, text) for key, text in arguments.items()
        }
        _check_distinct(toolset.arguments[tool], f"arguments of [{tool}]")
    _check_distinct(toolset.tools, "tools")
    return toolset


def _term(given: str | _GivenArgument, basic_name: str, basic_description: str) -> Term:
    if isinstance(given, str):
        given = _GivenArgument(given)
    name = basic_name if given.name is None else given.name
    if not _NAME.fullmatch(name):
        raise ValueError(f"the name {name!r:.80} for `{basic_name}` is not 1 to 64 letters, digits, `_`, `.` or `-`")
    return Term(name, (given.description or "").strip() or basic_description)


def _check_known(given: dict[str, Any], known: dict[str, Any], what: str) -> None:
    for key in given:
        if key not in known:
            raise ValueError(f"{key!r:.80} is not among {what}: {', '.join(known)}")


def _check_distinct(terms: dict[str, Term], what: str) -> None:
    names = [term.name for term in terms.values()]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two {what} are named {name!r}")
