"""`--toolset`: the calls of many harnesses, also those written as text, as four tools."""

import os
import subprocess

import pytest
from conversations import built, call, chat, say, source_entry, trained
from support import build, view, write_jsonl

from tracemill.errors import TracemillError
from tracemill.views.edits.toolset.prompts import SYSTEM_PROMPT
from tracemill.views.reasons import Reason

FOUR = ["bash", "read", "write", "edit"]
EDIT = ("edit", {"path": "a.py", "old": "x = 1", "new": "x = 2"})
WRITE = ("write", {"path": "a.py", "content": "x\n"})
LINES = ("read", {"path": "a.py", "offset": 11, "limit": 5})
STATE = "(Open file: /r/a.py)\n(Current directory: /r)\nbash-$"
WINDOW = "[File: /r/a.py (3 lines total)]\n1:import os\n2:{}\n3:print(x)\n" + STATE


def patch(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


def bash(command):
    return "bash", {"command": command}


def exchange(name, arguments, result="ok", text="", id="c"):
    made = call(id, name)
    made["function"]["arguments"] = arguments
    return [say("assistant", text, tool_calls=[made]), say("tool", result, tool_call_id=id)]


def calls_of(message):
    return [(each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls", ())]


def rewritten(tmp_path, *turns, toolset="basic", **options):
    (row,) = view(built(tmp_path, [chat(*turns)], toolset=toolset, views=["chat"], **options), "chat")
    return row


def trained_calls(row):
    return [
        each
        for message, is_on in zip(row["messages"], row["trained"], strict=True)
        if is_on
        for each in calls_of(message)
    ]


# A logged call, the calls that it becomes or None if it is context, and its result where that matters.
CALLS = [
    # Claude Code
    ("Bash", {"command": "ls", "description": "List", "timeout": 5}, [bash("ls")]),
    ("Bash", {"command": "serve", "run_in_background": True}, None),
    ("Read", {"file_path": "a.py", "offset": 11, "limit": 5}, [LINES]),
    ("Read", {"file_path": "a.pdf", "pages": "1-2"}, None),
    ("Write", {"file_path": "a.py", "content": "x\n"}, [WRITE]),
    ("Edit", {"file_path": "a.py", "old_string": "x = 1", "new_string": "x = 2", "replace_all": False}, [EDIT]),
    ("Edit", {"file_path": "a.py", "old_string": "x = 1", "new_string": "x = 2", "replace_all": True}, None),
    ("Grep", {"pattern": "x"}, None),
    # Codex
    ("shell", {"command": ["bash", "-lc", "ls | wc"], "workdir": "/my repo"}, [bash("cd '/my repo' && ls | wc")]),
    ("shell", {"command": ["grep", "a b", "*"]}, [bash("grep 'a b' '*'")]),
    ("shell", {"command": ["powershell.exe", "-Command", "dir"]}, None),
    ("shell_command", {"command": "Get-ChildItem", "workdir": "C:\\repo"}, None),
    ("execute_bash", {"command": "C-c"}, None),
    ("Bash", {"command": "cd /r && str_replace_editor view a.py"}, None),
    ("exec_command", {"cmd": "ls", "yield_time_ms": 9}, [bash("ls")]),
    ("exec_command", {"cmd": "make"}, None, "Chunk ID: 1\nWall time: 1\nProcess running with session ID 7\n"),
    ("apply_patch", {"input": patch("*** Add File: a.py", "+x")}, [WRITE]),
    ("shell", {"command": ["apply_patch", patch("*** Update File: a.py", "@@", "-x = 1", "+x = 2")]}, [EDIT]),
    ("apply_patch", {"input": patch("*** Update File: a.py", "*** Move to: b.py", "@@", "-x", "+y")}, None),
    ("apply_patch", {"input": patch("*** Add File: a", "+x", "*** Add File: b", "+y")}, None, "patch failed: no room"),
    # pi and OpenCode
    ("edit", {"path": "a.py", "edits": [{"oldText": "x = 1", "newText": "x = 2"}]}, [EDIT]),
    ("bash", {"command": "ls", "workdir": "src", "description": "List"}, [bash("cd src && ls")]),
    ("read", {"filePath": "a.py", "offset": 10, "limit": 5}, [LINES], "<file>\n00011| x\n"),
    ("edit", {"filePath": "a.py", "oldString": "x = 1", "newString": "x = 2"}, [EDIT]),
    # Gemini CLI
    ("run_shell_command", {"command": "ls", "dir_path": "src"}, [bash("cd src && ls")]),
    ("read_file", {"file_path": "a.py", "offset": 10, "limit": 5}, [LINES]),
    ("read_file", {"file_path": "a.py", "start_line": 11, "end_line": 15}, [LINES]),
    ("replace", {"file_path": "a.py", "old_string": "x", "new_string": "y", "expected_replacements": 3}, None),
    # OpenHands and SWE-agent
    ("execute_bash", {"command": "ls", "is_input": "false", "security_risk": "LOW"}, [bash("ls")]),
    ("execute_bash", {"command": "C-c", "is_input": "true"}, None),
    ("str_replace_editor", {"command": "view", "path": "a.py", "view_range": [11, 15]}, [LINES]),
    (
        "str_replace_editor",
        {"command": "view", "path": "a", "view_range": [3, -1]},
        [("read", {"path": "a", "offset": 3})],
    ),
    ("str_replace_editor", {"command": "view", "path": "."}, None, "Here's the files and directories up to 2 levels"),
    ("str_replace_editor", {"command": "create", "path": "a.py", "file_text": "x\n"}, [WRITE]),
    ("file_editor", {"command": "str_replace", "path": "a.py", "old_str": "x = 1", "new_str": "x = 2"}, [EDIT]),
    ("str_replace_editor", {"command": "insert", "path": "a.py", "insert_line": 1, "new_str": "x"}, None),
    # Values of the wrong type
    ("Bash", {"command": 7}, None),
    ("Read", {"file_path": "a.py", "offset": "near the end"}, None),
    ("MultiEdit", {"file_path": "a.py", "edits": ["x"]}, None),
]


def test_a_call_keeps_its_meaning_or_is_context(tmp_path):
    logs = [
        chat(f"task {number}", *exchange(name, arguments, *result), say("assistant", "end"))
        for number, (name, arguments, _, *result) in enumerate(CALLS)
    ]
    out = built(tmp_path, logs, toolset="basic", views=["chat", "sft"])
    rows = {row["messages"][1]["content"]: row for row in view(out, "chat")}
    for number, (name, arguments, expected, *_) in enumerate(CALLS):
        row = rows[f"task {number}"]
        declared = [tool["function"]["name"] for tool in row["tools"]]
        assert trained_calls(row) == (expected or []), (name, arguments)
        assert calls_of(row["messages"][2]) == (expected or [(name, arguments)])
        assert declared == FOUR + ([] if expected else [name]) and row["edited"]
    assert list(source_entry(out)["tokens_lost"]) == [Reason.NO_COUNTERPART]


def test_the_calls_of_a_patch_do_what_it_does_and_each_has_a_result(tmp_path):
    lines = [
        "*** Update File: a.py",
        "@@",
        " one",
        "-two",
        "+2",
        "@@",
        "-four",
        "*** Delete File: -b",
        "*** Add File: c",
        "+new",
    ]
    row = rewritten(tmp_path, "go", *exchange("apply_patch", {"input": patch(*lines)}, "Success."))
    (folder := tmp_path / "work").mkdir()
    (folder / "a.py").write_text("one\ntwo\nthree\nfour\nfive\n")
    (folder / "-b").touch()
    for name, given in trained_calls(row):
        if name == "bash":
            subprocess.run(["bash", "-c", given["command"]], cwd=folder, check=True)
        else:
            file = folder / given["path"]
            file.write_text(
                given["content"] if name == "write" else file.read_text().replace(given["old"], given["new"])
            )
    assert {name: (folder / name).read_text() for name in os.listdir(folder)} == {
        "a.py": "one\n2\nthree\nfive\n",
        "c": "new\n",
    }
    _, _, reply, *results = row["messages"]
    assert [each["tool_call_id"] for each in results] == [each["id"] for each in reply["tool_calls"]]
    assert len({each["tool_call_id"] for each in results}) == 4 and results[-1]["content"] == "Success."


def test_a_row_declares_a_context_tool_only_if_it_holds_a_call_of_it(tmp_path):
    turns = [
        *exchange("Bash", {"command": "ls"}, id="a"),
        *exchange("read", {"url": "x"}, id="b"),
        say("assistant", "end"),
    ]
    before, after = view(built(tmp_path, [chat("go", *turns)], toolset="basic"), "sft")
    assert [tool["function"]["name"] for tool in before["tools"]] == FOUR
    assert [tool["function"]["name"] for tool in after["tools"]] == [*FOUR, "read_original"]
    assert calls_of(after["prompt"][-2]) == [("read_original", {"url": "x"})]


def test_function_blocks_become_calls_before_the_masks(tmp_path):
    def block(name, **parameters):
        return f"<function={name}>\n" + "".join(f"<parameter={k}>{v}</parameter>\n" for k, v in parameters.items())

    row = rewritten(
        tmp_path,
        say("system", "Call like this: <function=name>"),
        say("user", "Fix it."),
        say(
            "assistant", "I look.\n\n" + block("str_replace_editor", command="view", path="a.py", view_range="[11, 15]")
        ),
        say("user", "EXECUTION RESULT of [str_replace_editor]:\n11 x = 1"),
        say("assistant", block("execute_bash", command="rm -r /") + "</function>"),
        say("user", "EXECUTION RESULT of [execute_bash]:\nCommand not executed. The user rejected it."),
        say("assistant", block("finish", message="I could not.") + "</function>"),
    )
    said = [(message["role"], message["content"]) for message in row["messages"]]
    assert said[:4] == [("system", SYSTEM_PROMPT), ("user", "Fix it."), ("assistant", "I look."), ("tool", "11 x = 1")]
    assert trained_calls(row) == [LINES] and calls_of(row["messages"][4]) == [bash("rm -r /")]
    assert row["messages"][-1] == say("assistant", "I could not.") and row["trained"][-1]


def test_json_in_tool_call_tags_becomes_calls(tmp_path):
    def tagged(tag, *bodies):
        return "\n".join(f"<{tag}>\n{body}\n</{tag}>" for body in bodies)

    calls = [f'{{"name": "Bash", "arguments": {{"command": "{command}"}}}}' for command in ("ls", "pwd")]
    turns = [tagged("tool_call", *calls), tagged("tool_response", "a.py", "/r"), tagged("tool_call", '{"name": "Bash"')]
    row = rewritten(tmp_path, "go", *turns, tagged("tool_response", "Bad JSON."), "end")
    assert trained_calls(row) == [bash("ls"), bash("pwd")] and sum(row["trained"]) == 2
    assert [each["content"] for each in row["messages"] if each["role"] == "tool"] == ["a.py", "/r", "Bad JSON."]


@pytest.mark.parametrize(("mask", "expected"), [([], ["ls", "false"]), (["nonzero"], ["ls"])])
def test_the_fences_of_mini_swe_agent_become_calls(tmp_path, mask, expected):
    example = "Example:\n<example_response>\n```bash\nx\n```\n</example_response>"
    rules = f"<instructions>\nChange no test.\nGive exactly ONE bash code block.\n{example}\n</instructions>"
    row = rewritten(
        tmp_path,
        say("system", "Answer with a command."),
        say("user", f"A code block is shown wrongly.\n{rules}"),
        say("assistant", "THOUGHT: Look.\n\n```bash\nls\n```"),
        say("user", "<returncode>0</returncode>\n<output>\na.py\n</output>"),
        say("assistant", "```bash\nls\n```\n```bash\npwd\n```"),
        say("user", "Please always provide EXACTLY ONE action in triple backticks, found 2 actions."),
        say("assistant", "```bash\nfalse\n```"),
        say("user", "<returncode>1</returncode>\n<output>\n</output>"),
        mask=mask,
    )
    assert trained_calls(row) == list(map(bash, expected)) and sum(row["trained"]) == len(expected)
    assert [message["content"] for message in row["messages"][:3]] == [
        SYSTEM_PROMPT,
        "A code block is shown wrongly.\n<instructions>\nChange no test.\n</instructions>",
        "Look.",
    ]


def test_swe_agent_edits_by_line_number_become_edits_of_the_lines_that_were_shown(tmp_path):
    start = "INSTRUCTIONS:\nNow, you're going to solve this issue on your own.\n"
    row = rewritten(
        tmp_path,
        f"The open file is lost.\n{start}End with the submit command.\n{STATE}",
        "Look.\n```\nopen a.py\n```",
        WINDOW.format("x = 1"),
        "Mend.\n```\nedit 2:2\nx = 2\nend_of_edit\n```",
        WINDOW.format("x = 2"),
        "Guess.\n```\nedit 40:41\ny = 1\nend_of_edit\n```",
        WINDOW.format("x = 2"),
        "Run.\n```\npython a.py\n```",
        f"2\n{STATE}",
        "Done.\n```\nsubmit\n```",
    )
    assert trained_calls(row) == [
        ("read", {"path": "a.py"}),
        ("edit", EDIT[1] | {"path": "/r/a.py"}),
        bash("python a.py"),
    ]
    assert row["messages"][1]["content"] == f"The open file is lost.\n{start}(Current directory: /r)"
    assert row["messages"][-1] == say("assistant", "Done.") and row["trained"][-1]


def test_a_call_that_ends_the_turn_becomes_a_plain_reply(tmp_path):
    row = rewritten(
        tmp_path,
        "go",
        *exchange("finish", {"message": "Mended."}, "Mended.", id="a"),
        say("user", "Now the tests."),
        *exchange("submit", {"answer": "4"}, text="Here.", id="b"),
        say("user", "Again."),
        *exchange("submit", {}, "Review your changes first.", text="Ready.", id="c"),
        *exchange("submit", {}, "diff --git", text="All pass.", id="d"),
    )
    trained_turns = [message for message, is_on in zip(row["messages"], row["trained"], strict=True) if is_on]
    assert trained_turns == [say("assistant", "Mended."), say("assistant", "All pass.")]
    assert [each["tool_call_id"] for each in row["messages"] if each["role"] == "tool"] == ["b", "c"]


@pytest.mark.parametrize(
    "reply", ["```bash\ncat > a.md <<E\n```py\nx\n```\nE\n```", "```bash\npwd\n```\n<returncode>0</returncode>"]
)
def test_a_command_that_was_cut_or_has_a_made_up_result_is_context(tmp_path, reply):
    answer = "<returncode>0</returncode>"
    assert trained_calls(rewritten(tmp_path, "go", reply, answer, "```bash\nls\n```", answer)) == [bash("ls")]


def test_code_in_an_ordinary_chat_is_no_call(tmp_path):
    turns = ["How?", "Run:\n```bash\nls\n```", "And in XML?", "Write `<function=f>`.", "Thanks.", "Welcome."]
    row = rewritten(
        tmp_path, say("system", "Be kind."), *(say(("user", "assistant")[n % 2], t) for n, t in enumerate(turns))
    )
    assert [message["content"] for message in row["messages"]] == ["Be kind.", *turns] and sum(row["trained"]) == 3


@pytest.mark.parametrize(
    ("logged", "tool", "given", "expected"),
    [
        ("Use the Bash tool.", "Bash", None, SYSTEM_PROMPT),
        ("Use the Bash tool.", "Bash", "Mine.", "Mine."),
        ("Be brief.", "Bash", None, "Be brief."),
        ("Be brief.", "Bash", "Mine.", "Mine."),
        ("Never push with your tools.", "bash", None, "Never push with your tools."),
    ],
)
def test_a_prompt_for_the_old_tools_is_replaced(tmp_path, logged, tool, given, expected):
    (file := tmp_path / "system.txt").write_text(given or "")
    turns = [say("system", logged), say("user", "go"), *exchange(tool, {"command": "ls"})]
    row = rewritten(tmp_path, *turns, system=file if given else None)
    assert [message["content"] for message in row["messages"] if message["role"] == "system"] == [expected]


OWN = """
[bash]
name = "run"
description = "Runs it."
arguments.command = "script"

[edit.arguments]
old = { name = "before", description = "What is there." }
"""


def test_a_file_renames_the_tools_and_a_change_of_it_is_built(tmp_path):
    (file := tmp_path / "tools.toml").write_text(OWN)
    edit = {"file_path": "a.py", "old_string": "x = 1", "new_string": "x = 2"}
    turns = [
        *exchange("Bash", {"command": "ls"}, id="a"),
        *exchange("Edit", edit, id="b"),
        *exchange("run", {"script": "pwd"}),
    ]
    row = rewritten(tmp_path, "go", *turns, toolset=file)
    renamed = ("edit", {"path": "a.py", "before": "x = 1", "new": "x = 2"})
    assert trained_calls(row) == [("run", {"script": "ls"}), renamed, ("run", {"script": "pwd"})]
    run, _, _, edit = (tool["function"] for tool in row["tools"])
    assert (run["name"], run["description"], run["parameters"]["required"]) == ("run", "Runs it.", ["script"])
    assert edit["parameters"]["properties"]["before"] == {"type": "string", "description": "What is there."}

    file.write_text(OWN.replace('"run"', '"sh"'))
    assert trained_calls(rewritten(tmp_path, "go", *turns, toolset=file))[0] == ("sh", {"script": "ls"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ('[bash]\nname = "run', "not TOML"),
        ("[grep]", "'grep' is not among the tools"),
        ('[bash]\nnmae = "run"', "nmae"),
        ('[read.arguments]\nfile = "f"', "'file' is not among the arguments of \\[read\\]"),
        ('[bash]\nname = "read"', "two tools are named 'read'"),
        ('[bash]\nname = "my shell"', "'my shell'"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (file := tmp_path / "tools.toml").write_text(text)
    with pytest.raises(TracemillError, match=rf"tools\.toml.*{cause}"):
        build(write_jsonl(tmp_path / "log.jsonl", [chat("a", "b")]), tmp_path / "out", toolset=file)


def test_a_reply_that_copies_from_the_replaced_prompt_is_context(tmp_path):
    path = "/home/someone/projects/garden/README.md"
    turns = [*exchange("Read", {"file_path": path}, text="copied"), say("assistant", "end")]
    out = built(
        tmp_path, [chat(say("system", f"Use the Read tool on {path}"), say("user", "go"), *turns)], toolset="basic"
    )
    assert trained(out) == ["end"] and list(source_entry(out)["tokens_lost"]) == [Reason.UNGROUNDED]


@pytest.mark.parametrize(
    "told",
    [
        say("system", "Use the Bash tool.\n<env>\nWorking directory: /home/someone/projects/my garden\n</env>"),
        say("user", "<environment_context>\n  <cwd>/home/someone/projects/my garden</cwd>\n</environment_context>"),
    ],
)
def test_the_short_prompt_keeps_the_working_folder(tmp_path, told):
    turns = exchange("shell", {"command": "ls", "workdir": "/home/someone/projects/my garden"})
    row = rewritten(tmp_path, told, say("user", "go"), *turns, strip=["reminders"])
    assert row["messages"][0]["content"] == f"{SYSTEM_PROMPT}\nThe working folder is /home/someone/projects/my garden"
    assert trained_calls(row) == [bash("cd '/home/someone/projects/my garden' && ls")]
