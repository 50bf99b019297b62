"""Lists the shell, read, write and edit tools of each harness.

A call is known by its name and its arguments alone, so it does not matter in which format it was logged. A call with
an argument that its entry does not list has no counterpart, since that argument might change what it does.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class HarnessTool(NamedTuple):
    """One tool of a harness, or one command of a tool that has several."""

    names: tuple[str, ...]
    does: Literal["bash", "read", "write", "edit", "patch"]
    # What each argument means: one of the basic toolset, or else
    #   folder   where a command runs              skip    the number of lines before the first to read
    #   last     the last line to read             range   the first and the last line, where -1 is the file's end
    #   edits    a list of objects, each of which has the other arguments of one edit
    #   patch    the text of a patch in Codex's format
    arguments: Mapping[str, str]
    # The arguments that do not change what is done, such as a note for the user or a time limit.
    ignored: tuple[str, ...] = ()
    # The arguments that do, each with the values under which it does not.
    plain: Mapping[str, tuple[Any, ...]] = {}
    # The value of the argument `command`, for a tool that has several.
    command: str | None = None
    # What a meaning stands for if no argument gives it.
    defaults: Mapping[str, Any] = {}
    # A pattern in the result which shows that the call did something that the four tools do not.
    unless: str | None = None
    # A pattern in the result whose group is the first line that was read, where versions count in different ways.
    first_line: str | None = None


_OFF = (False, "false", "False")

_CLAUDE_CODE_EDIT = {"file_path": "path", "old_string": "old", "new_string": "new"}
_CLAUDE_CODE = (
    HarnessTool(
        ("Bash",),
        "bash",
        {"command": "command"},
        ignored=("description", "timeout"),
        plain={"run_in_background": _OFF, "dangerouslyDisableSandbox": _OFF},
        unless=r"\ACommand running in background",
    ),
    HarnessTool(("Read",), "read", {"file_path": "path", "offset": "offset", "limit": "limit"}),
    HarnessTool(("Write",), "write", {"file_path": "path", "content": "content"}),
    HarnessTool(("Edit",), "edit", _CLAUDE_CODE_EDIT, plain={"replace_all": _OFF}),
    HarnessTool(("MultiEdit",), "edit", _CLAUDE_CODE_EDIT | {"edits": "edits"}, plain={"replace_all": _OFF}),
)

_CODEX = (
    HarnessTool(
        ("shell", "shell_command", "exec_command", "local_shell", "container.exec"),
        "bash",
        {"command": "command", "cmd": "command", "workdir": "folder", "working_directory": "folder"},
        ignored=tuple("timeout timeout_ms yield_time_ms max_output_tokens login tty justification prefix_rule".split()),
        # Without its request for more rights, a retry would only repeat the command that failed.
        plain={
            "with_escalated_permissions": _OFF,
            "sandbox_permissions": ("use_default",),
            "shell": ("bash", "/bin/bash", "/usr/bin/bash", "sh", "/bin/sh", "zsh", "/bin/zsh"),
            "type": ("exec",),
            "env": ({},),
        },
        unless=r"\A(?:.*\n){0,3}Process running with session ID",
    ),
    HarnessTool(("apply_patch",), "patch", {"input": "patch", "patch": "patch"}),
)

_PI = (
    HarnessTool(("bash",), "bash", {"command": "command"}, ignored=("timeout",)),
    HarnessTool(("read",), "read", {"path": "path", "offset": "offset", "limit": "limit"}),
    HarnessTool(("write",), "write", {"path": "path", "content": "content"}),
    HarnessTool(("edit",), "edit", {"path": "path", "oldText": "old", "newText": "new", "edits": "edits"}),
)

_OPENCODE = (
    HarnessTool(("bash",), "bash", {"command": "command", "workdir": "folder"}, ignored=("description", "timeout")),
    HarnessTool(
        ("read",),
        "read",
        {"filePath": "path", "offset": "offset", "limit": "limit"},
        unless=r"\A.*\n<type>directory</type>",
        first_line=r"\A(?:<.*\n){1,3}(?:<content>)?(\d{1,9})[|:] ",
    ),
    HarnessTool(("write",), "write", {"filePath": "path", "content": "content"}),
    HarnessTool(
        ("edit",), "edit", {"filePath": "path", "oldString": "old", "newString": "new"}, plain={"replaceAll": _OFF}
    ),
    HarnessTool(("apply_patch", "patch"), "patch", {"patchText": "patch"}),
)

_GEMINI_CLI = (
    HarnessTool(
        ("run_shell_command",),
        "bash",
        {"command": "command", "dir_path": "folder", "directory": "folder"},
        ignored=("description", "timeout"),
        plain={"is_background": _OFF},
    ),
    HarnessTool(
        ("read_file",),
        "read",
        {"file_path": "path", "absolute_path": "path"}
        | {"offset": "skip", "limit": "limit", "start_line": "offset", "end_line": "last"},
        # Codex has a tool with this name and these arguments, which counts from 1 and labels each line.
        first_line=r"\AL(\d{1,9}): ",
    ),
    HarnessTool(("write_file",), "write", {"file_path": "path", "content": "content"}),
    HarnessTool(
        ("replace",),
        "edit",
        {"file_path": "path", "old_string": "old", "new_string": "new"},
        ignored=("instruction",),
        plain={"expected_replacements": (1, "1"), "allow_multiple": _OFF},
    ),
)

# SWE-agent has the same editor. It passes over the arguments of its other commands, which some models fill in.
_EDITOR = ("str_replace_editor", "file_editor", "str_replace_based_edit_tool")
_NOTES = ("security_risk", "summary")
_NOT_READ = (*_NOTES, "file_text", "old_str", "new_str", "insert_line", "view_range")
_OPENHANDS = (
    HarnessTool(
        ("execute_bash", "terminal"),
        "bash",
        {"command": "command"},
        ignored=(*_NOTES, "timeout"),
        plain={"is_input": _OFF, "reset": _OFF},
        unless=r"(?m)^\[(?:The command has no new output after|Below is the output of the previous command)",
    ),
    HarnessTool(
        _EDITOR,
        "read",
        {"path": "path", "view_range": "range"},
        ignored=_NOT_READ,
        command="view",
        unless=r"\AHere's the files and directories",
    ),
    HarnessTool(
        _EDITOR,
        "write",
        {"path": "path", "file_text": "content"},
        ignored=_NOT_READ,
        command="create",
        unless="Cannot overwrite files using command",
    ),
    HarnessTool(
        _EDITOR,
        "edit",
        {"path": "path", "old_str": "old", "new_str": "new"},
        ignored=_NOT_READ,
        command="str_replace",
        defaults={"new": ""},
    ),
)

# The shell of SWE-agent and mini-swe-agent is spelled as pi's is. SWE-agent's commands that act on an open file need
# more than their arguments to be understood, and are in `file_viewer.py`.
HARNESS_TOOLS = (*_CLAUDE_CODE, *_CODEX, *_PI, *_OPENCODE, *_GEMINI_CLI, *_OPENHANDS)

# The tools with which OpenHands and SWE-agent end a turn. The other harnesses end one with a reply that has no call.
FINISH, SUBMIT = "finish", "submit"
