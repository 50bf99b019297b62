"""Follows SWE-agent's editor, whose commands act on an open file and name lines by their numbers.

What such a command did can be told only from the windows of the file that the results show.
"""

import re
from typing import Any, NamedTuple

from tracemill.views.edits.toolset.actions import whole_number
from tracemill.views.edits.toolset.vocabulary import Action

_MOVES = ("open", "goto", "scroll_up", "scroll_down")
VIEWER_COMMANDS = (*_MOVES, "create", "edit", "insert")
# The editor undid the edit, and the windows that follow show no real state of the file.
EDIT_REJECTED = "Your proposed edit has introduced new syntax error"

_HEADER = re.compile(r"^\[File: (.+) \((\d{1,9}) lines total\)\]\r?$", re.MULTILINE)
_NUMBERED_LINE = re.compile(r"^(\d{1,9}):(.*?)\r?$", re.MULTILINE)
_OPEN_FILE = re.compile(r"^\(Open file: (/.+)\)\r?$", re.MULTILINE)
# The most unchanged lines that an edit takes in on each side, to make its old text unique.
_MOST_MARGIN = 3


class _Window(NamedTuple):
    """Lines of a file, by their numbers."""

    path: str
    total: int
    lines: dict[int, str]

    @property
    def is_empty_file(self) -> bool:
        return self.total <= 1 and not any(self.lines.values())


class FileViewer:
    """What one conversation has seen of its open file since that last changed."""

    def __init__(self) -> None:
        self._seen: _Window | None = None

    def actions(self, name: str, arguments: dict[str, Any], result: str) -> list[Action] | None:
        """Returns the action that does what a command did, or None. It must be given every command, in order."""
        shown = _window(result) if name in VIEWER_COMMANDS else None
        if shown is None:
            return None
        before = self._seen if self._seen and self._seen.path == shown.path else None
        self._seen = shown
        if name in _MOVES:
            if before and before.total == shown.total:
                before.lines.update(shown.lines)
                self._seen = before
            return [_read(str(arguments.get("path") or shown.path), shown)]
        if name == "create":
            # It only opens a file that exists.
            is_new = shown.is_empty_file and "already exists" not in result
            path = str(arguments.get("filename") or shown.path)
            return [Action("write", {"path": path, "content": ""})] if is_new else None
        action = _change(arguments, before, shown) if before else None
        return [action] if action else None


def _window(result: str) -> _Window | None:
    header = _HEADER.search(result)
    if header is None or EDIT_REJECTED in result[: header.start()]:
        return None
    lines = {int(number): text for number, text in _NUMBERED_LINE.findall(result, header.end())}
    whole_path = _OPEN_FILE.search(result, header.end())
    return _Window(whole_path[1] if whole_path else header[1], int(header[2]), lines)


def _read(path: str, shown: _Window) -> Action:
    if not shown.lines or len(shown.lines) >= shown.total:
        return Action("read", {"path": path})
    return Action("read", {"path": path, "offset": min(shown.lines), "limit": len(shown.lines)})


def _change(arguments: dict[str, Any], before: _Window, after: _Window) -> Action | None:
    """Returns the action of an `edit` or an `insert`, which turned one window into the other."""
    text = arguments.get("replacement_text", arguments.get("text"))
    if type(text) is str and before.is_empty_file:
        return Action("write", {"path": before.path, "content": text.removesuffix("\n") + "\n"})
    first, last = whole_number(arguments.get("start_line")), whole_number(arguments.get("end_line"))
    if type(text) is str and first and last:
        return _lines_replaced(first, last, text.removesuffix("\n").split("\n"), before, after)
    old, new = arguments.get("search"), arguments.get("replace")
    replaces_all = str(arguments.get("replace-all")).lower() == "true"
    if type(old) is str and type(new) is str and not replaces_all and _occurs_once(old, before):
        return Action("edit", {"path": before.path, "old": old, "new": new})
    return None


def _lines_replaced(first: int, last: int, new: list[str], before: _Window, after: _Window) -> Action | None:
    """Returns the edit that replaces a range of lines, if they were seen and the result bears it out."""
    if first > last or not all(number in before.lines for number in range(first, last + 1)):
        return None
    expected = {number: text for number, text in before.lines.items() if number < first} | dict(enumerate(new, first))
    if any(expected.get(number, text).rstrip() != text.rstrip() for number, text in after.lines.items()):
        return None
    old = [before.lines[number] for number in range(first, last + 1)]
    for margin in range(1, _MOST_MARGIN + 2):
        if _occurs_once("\n".join(old), before):
            return Action("edit", {"path": before.path, "old": "\n".join(old), "new": "\n".join(new)})
        if (above := before.lines.get(first - margin)) is not None:
            old, new = [above, *old], [above, *new]
        if (below := before.lines.get(last + margin)) is not None:
            old, new = [*old, below], [*new, below]
    return None


def _occurs_once(text: str, seen: _Window) -> bool:
    return bool(text.strip()) and "\n".join(line for _, line in sorted(seen.lines.items())).count(text) == 1
