"""Reads a patch in the format of Codex's `apply_patch` as writes and edits."""

import posixpath
import re
import shlex

from tracemill.views.edits.toolset.vocabulary import Action

BEGIN, _END = "*** Begin Patch", "*** End Patch"
_FILE = re.compile(r"^\*\*\* (Add|Update|Delete) File: (.+)\n", re.MULTILINE)


def patch_actions(patch: str, folder: str = "") -> list[Action] | None:
    """Returns the actions that do what a patch does, or None if some part of it has no counterpart."""
    patch = patch.strip()
    if not (patch.startswith(f"{BEGIN}\n") and patch.endswith(f"\n{_END}")):
        return None
    before, *sections = _FILE.split(patch[len(BEGIN) : -len(_END)])
    if before.strip():
        return None
    actions = []
    for verb, name, body in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        found = _file_actions(verb, posixpath.join(folder, name.strip()), body.split("\n")[:-1])
        if not found:
            return None
        actions += found
    return actions or None


def _file_actions(verb: str, path: str, lines: list[str]) -> list[Action] | None:
    while lines and not lines[-1]:
        lines.pop()
    if verb == "Delete":
        return None if lines else [Action("bash", {"command": f"rm -- {shlex.quote(path)}"})]
    if verb == "Update":
        return _edits(path, lines)
    if not all(line.startswith("+") for line in lines):
        return None
    return [Action("write", {"path": path, "content": "".join(f"{line[1:]}\n" for line in lines)})]


def _edits(path: str, lines: list[str]) -> list[Action] | None:
    """Returns an edit for each hunk.

    An edit finds its place by its old text alone. So there is none for a hunk that has no such text, that names the
    function it is in or the end of the file, or whose file is also moved.
    """
    hunks: list[list[str]] = [[]]
    for line in lines:
        if line.rstrip() == "@@":
            hunks.append([])
        elif line[:1] in ("", " ", "-", "+"):
            hunks[-1].append(line)
        else:
            return None
    actions = []
    for hunk in filter(None, hunks):
        old = [line[1:] for line in hunk if not line.startswith("+")]
        new = [line[1:] for line in hunk if not line.startswith("-")]
        if old == new or not any(map(str.strip, old)):
            return None
        # Where no line is left, the last line break goes too.
        old_text = "\n".join(old) if new else "\n".join(old) + "\n"
        actions.append(Action("edit", {"path": path, "old": old_text, "new": "\n".join(new)}))
    return actions
