"""Run the commands that read a folder: in this process, or on a terminal of some width."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios
from contextlib import suppress

from support import SCRIPTS, build, write_jsonl
from typer.testing import CliRunner

from tracemill.cli import app


def ask(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def objects(*arguments):
    return [json.loads(line) for line in ask(*arguments, "--json").stdout.split("\n") if line]


def on_terminal(width, *arguments):
    """The lines shown, without their colours."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, width, 0, 0))
    env = {name: value for name, value in os.environ.items() if name != "COLUMNS"} | {"PYTHONUTF8": "1"}
    shown = b""
    with subprocess.Popen(
        [SCRIPTS / "tracemill", *map(str, arguments)], stdout=theirs, stderr=theirs, env=env
    ) as child:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    assert child.returncode == 0, shown
    return re.sub("\x1b\\[\\d+m", "", shown.decode()).split("\r\n")


def chat(question, *replies, **fields):
    """A record of a chat file. A reply is text or a whole message."""
    later = [{"role": "assistant", "content": reply} if type(reply) is str else reply for reply in replies]
    return {"messages": [{"role": "user", "content": question}, *later], **fields}


def call(arguments, name="run"):
    function = {"name": name, "arguments": arguments if type(arguments) is str else json.dumps(arguments)}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": "c", "type": "function", "function": function}]}


def result(text):
    return {"role": "tool", "tool_call_id": "c", "content": text}


def build_chats(tmp_path, name, chats, **options):
    return build(write_jsonl(tmp_path / f"{name}-logs/chats.jsonl", chats), tmp_path / name, workers=1, **options)
