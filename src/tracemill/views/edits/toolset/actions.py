"""Says what a harness's call does, in terms of the four tools."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable
from itertools import combinations
from typing import Any

from tracemill.views.edits.toolset.harnesses import HARNESS_TOOLS, HarnessTool
from tracemill.views.edits.toolset.patches import BEGIN, patch_actions
from tracemill.views.edits.toolset.vocabulary import Action, Toolset

# The values of a call's arguments, by what they mean.
Meanings = dict[str, Any]

_SHELL = re.compile(r"(?:.*/)?(?:ba|z)?sh")
_OTHER_SHELL = re.compile(r"(?:.*[/\\])?(?:powershell|pwsh|cmd)(?:\.exe)?", re.IGNORECASE)
_PATCH_SCRIPT = re.compile(r"\s*apply_?patch +<< *(['\"]?)(\w+)\1 *\n(.*)\n\2\s*", re.DOTALL)
# An `&` that ends a job. It would take a `cd` before it into the background too.
_BACKGROUND = re.compile(r"(?<![&>|<])&(?![&>])")
# A folder on Windows, where the harnesses that take one run PowerShell.
_WINDOWS_FOLDER = re.compile(r"[A-Za-z]:[\\/]|\\\\")
# What only a harness's own shell understands: OpenHands' keys, and the commands that SWE-agent installs.
_HARNESS_COMMAND = re.compile(
    r"\AC-[a-z]\Z|(?:\A|&& )(?:submit\Z|(?:str_replace_editor|search_dir|search_file|find_file|filemap) )"
)
_WHOLE_NUMBER = re.compile(r"-?\d{1,9}(?:\.0)?")


class Translator:
    """The reader of the calls of every known harness, and of the one that a toolset describes."""

    def __init__(self, toolset: Toolset) -> None:
        self._by_name: dict[str, list[HarnessTool]] = defaultdict(list)
        for tool in HARNESS_TOOLS:
            for name in tool.names:
                self._by_name[name].append(tool)
        for basic_name, (name, _) in toolset.tools.items():
            arguments = {term.name: key for key, term in toolset.arguments[basic_name].items()}
            self._by_name[name].append(HarnessTool((name,), basic_name, arguments))  # type: ignore[arg-type]

    def knows(self, name: str) -> bool:
        """Checks whether some harness has a tool of this name."""
        return name in self._by_name

    def actions(self, name: str, arguments: dict[str, Any], result: str) -> list[Action] | None:
        """Returns the actions that do what a call did, or None if it has no faithful counterpart."""
        for tool in self._by_name.get(name, ()):
            if (meanings := _meanings(tool, arguments)) is None:
                continue
            if tool.unless and re.search(tool.unless, result):
                return None
            actions = _READERS[tool.does](tool, meanings, result)
            return actions if actions and all(map(_is_whole, actions)) and _are_independent(actions) else None
        return None


def whole_number(value: Any) -> int | None:
    """Returns a number that may have been written as text, or None if it is something else."""
    text = str(value).strip()
    return int(float(text)) if _WHOLE_NUMBER.fullmatch(text) else None


def _meanings(tool: HarnessTool, arguments: dict[str, Any]) -> Meanings | None:
    """Returns a call's values by what they mean, or None if it is no plain call of this tool."""
    given = {key: value for key, value in arguments.items() if value is not None}
    if tool.command and given.pop("command", None) != tool.command:
        return None
    meanings: Meanings = {}
    for key, value in given.items():
        if key in tool.arguments:
            if meanings.setdefault(tool.arguments[key], value) != value:
                return None
        elif key not in tool.ignored and value not in tool.plain.get(key, ()):
            return None
    return {**tool.defaults, **meanings}


def _bash(tool: HarnessTool, meanings: Meanings, result: str) -> list[Action] | None:
    command, folder = meanings.get("command"), meanings.get("folder", "")
    if type(command) is list:
        command = _script(command)
    if type(command) is not str or type(folder) is not str or not command.strip():
        return None
    # Codex takes a patch through its shell too, but no other shell has that command.
    if BEGIN in command and re.search(r"apply_?patch", command):
        script = _PATCH_SCRIPT.fullmatch(command)
        return patch_actions(script[3], folder) if script else None
    if _WINDOWS_FOLDER.match(folder) or _HARNESS_COMMAND.search(command.strip()):
        return None
    if folder not in ("", "."):
        grouped = f"{{\n{command}\n}}" if _BACKGROUND.search(command) else command
        command = f"cd {shlex.quote(folder)} && {grouped}"
    return [Action("bash", {"command": command})]


def _script(words: list[Any]) -> str | None:
    """Returns the shell script that runs a program with these arguments."""
    if not words or not all(type(word) is str for word in words) or _OTHER_SHELL.fullmatch(words[0]):
        return None
    if len(words) == 3 and _SHELL.fullmatch(words[0]) and words[1] in ("-c", "-lc"):
        return str(words[2])
    if len(words) == 2 and words[0] in ("apply_patch", "applypatch"):
        return f"apply_patch <<'EOF'\n{words[1]}\nEOF"
    return shlex.join(words)


def _read(tool: HarnessTool, meanings: Meanings, result: str) -> list[Action] | None:
    if span := meanings.get("range"):
        ends = span.strip("[] \n").split(",") if type(span) is str else span
        if type(ends) is not list or len(ends) != 2:
            return None
        meanings = meanings | {"offset": ends[0]} | ({} if whole_number(ends[1]) == -1 else {"last": ends[1]})
    numbers = {}
    for key in meanings.keys() & {"offset", "skip", "limit", "last"}:
        if (number := whole_number(meanings[key])) is None or number < 0:
            return None
        numbers[key] = number

    lines = {}
    if numbers.keys() & {"offset", "skip"}:
        shown = re.search(tool.first_line, result) if tool.first_line else None
        lines["offset"] = int(shown[1]) if shown else max(numbers.get("offset", 0), numbers.get("skip", 0) + 1)
    if "last" in numbers:
        lines["limit"] = numbers["last"] - lines.get("offset", 1) + 1
    elif "limit" in numbers:
        lines["limit"] = numbers["limit"]
    return [Action("read", {"path": meanings.get("path"), **lines})] if lines.get("limit", 1) > 0 else None


def _write(tool: HarnessTool, meanings: Meanings, result: str) -> list[Action] | None:
    return [Action("write", {key: meanings.get(key) for key in ("path", "content")})]


def _edit(tool: HarnessTool, meanings: Meanings, result: str) -> list[Action] | None:
    changes: list[Meanings | None] = [meanings]
    if "edits" in meanings:
        if type(meanings["edits"]) is not list or "old" in meanings:
            return None
        changes = [_meanings(tool, each) if type(each) is dict else None for each in meanings["edits"]]
    actions = []
    for change in changes:
        # With no old text, some harnesses create the file and others fail.
        if not change or not change.get("old"):
            return None
        actions.append(Action("edit", {"path": meanings.get("path"), "old": change["old"], "new": change.get("new")}))
    return actions


def _patch(tool: HarnessTool, meanings: Meanings, result: str) -> list[Action] | None:
    patch = meanings.get("patch")
    return patch_actions(patch) if type(patch) is str else None


_READERS: dict[str, Callable[[HarnessTool, Meanings, str], list[Action] | None]] = {
    "bash": _bash,
    "read": _read,
    "write": _write,
    "edit": _edit,
    "patch": _patch,
}


def _is_whole(action: Action) -> bool:
    """Checks that an action has all of its texts."""
    return all(type(value) is str for key, value in action.arguments.items() if key not in ("offset", "limit"))


def _are_independent(actions: list[Action]) -> bool:
    """Checks that no edit's old text also stands in another's way, where it would no longer be the only match."""
    edits = [action.arguments for action in actions if action.tool == "edit"]
    return not any(
        later["old"] in earlier["new"] or earlier["old"] in later["old"]
        for earlier, later in combinations(edits, 2)
        if earlier["path"] == later["path"]
    )
