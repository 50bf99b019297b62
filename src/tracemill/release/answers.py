"""Find the secrets that one message asks for and the next one gives.

The output of `openssl rand -hex 32`, or a reply to "What is the password?", is a bare string. Only the message before
it tells what it is, so the two are searched together.
"""

import re
from collections.abc import Iterable, Iterator

import polars as pl
import pyarrow as pa

from tracemill.release.redaction.json_strings import strings_in
from tracemill.release.redaction.redactor import Redactor

COLUMNS = ("trace_id", "role", "content", "tool_calls", "tool_call_id")

# A longer message gives its own context.
_LONGEST_ANSWER, _QUESTION_CHARACTERS = 1000, 300
# A line, or a string of JSON, that is one word with a digit or a capital inside it.
_BARE_WORD = r"""(?:^|\n|\\n|": ?")[ \t]*[^\s"]{3,}[0-9A-Z][^\s"]*[ \r]*(?:$|\n|")"""
_BARE_LINE = re.compile(r"(?m)^[ \t]*(\S{6,200})[ \r]*$")
# The arguments that say what a call does. A description may mention a password without asking for one.
_ACTIONS = frozenset("command cmd code script input keystrokes path file_path".split())
# These print a commit, a container's id or a checksum, whatever else the command mentions.
_PRINTS_AN_ID = re.compile(r"\bgit |\b(?:docker|podman) (?:run|create|build)|(?:md5|sha\d*)sum|\bls |\bfind ")
# How far back a call is looked for, in messages, when its result is in the next batch.
_CARRIED = 64


def secrets_in_answers(messages: Iterable[pa.RecordBatch], redactor: Redactor) -> Iterator[str]:
    """Yields the secrets in short messages. `messages` are the batches of a `messages` table, with `COLUMNS`."""
    earlier = None
    for batch in messages:
        rows = pl.DataFrame(batch).with_columns(is_new=True)
        rows = rows if earlier is None else pl.concat([earlier, rows])
        earlier = rows.tail(_CARRIED).with_columns(is_new=False)
        exchanges = list(_exchanges(rows))
        texts = ["\n".join([question, *lines]) for question, lines in exchanges]
        yield from (value for kind, value in redactor.values_in(texts) if kind == "secret")


def _exchanges(rows: pl.DataFrame) -> Iterator[tuple[str, list[str]]]:
    """Yields the end of each question or command with the bare lines of its answer."""
    content, trace = pl.col("content"), pl.col("trace_id")
    answers = (
        rows.with_columns(previous=pl.when(trace == trace.shift()).then(content.shift()))
        .filter("is_new", pl.col("role").is_in(["user", "tool"]), content.str.len_bytes() <= _LONGEST_ANSWER)
        .filter(content.str.contains(_BARE_WORD))
    )
    if answers.is_empty():
        return
    call = pl.col("tool_calls").struct
    calls = (
        rows.select("trace_id", "tool_calls")
        .explode("tool_calls")
        .select("trace_id", tool_call_id=call["id"], arguments=call["arguments"])
        .unique(["trace_id", "tool_call_id"], keep="last")
    )
    answers = answers.join(calls, on=["trace_id", "tool_call_id"], how="left", validate="m:1")
    for answer, arguments, previous in answers.select("content", "arguments", "previous").iter_rows():
        question = _action(arguments) if arguments else (previous or "")
        question = " ".join(question[-_QUESTION_CHARACTERS:].split()).rstrip("` ")
        inner = strings_in(answer)
        printed = answer if inner is None else "\n".join(text for key, text in inner if key in ("output", "stdout"))
        if question and not _PRINTS_AN_ID.search(question) and (lines := _BARE_LINE.findall(printed)):
            yield f"$ {question}", lines


def _action(arguments: str) -> str:
    inner = strings_in(arguments)
    return arguments if inner is None else " ".join(text for key, text in inner if key in _ACTIONS)
