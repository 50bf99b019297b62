"""Turns actions that a model wrote as text into calls, and the turns that answer them into results.

There are four forms: `<function=...>` blocks, JSON in `<tool_call>` tags, and the fenced commands of SWE-agent and of
mini-swe-agent. A fence is an action only where the prompt or the answers show one of these harnesses, since any other
chat may hold one too.
"""

import re
import shlex
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tracemill.adapters.malformed import REPORTED
from tracemill.model.conversation import Conversation
from tracemill.model.jsontext import dumps
from tracemill.model.message import Message, ToolCall
from tracemill.model.outcome import outcome_of
from tracemill.views.edits.toolset.file_viewer import EDIT_REJECTED, VIEWER_COMMANDS
from tracemill.views.edits.toolset.harnesses import FINISH

# A closing tag may be missing, since it is also the stop sequence.
_FUNCTION = re.compile(
    r"(?:<tool_call>\s*)?<function=([\w.-]+)>(.*?)(?:</function>(?:\s*</tool_call>)?|(?:</)?\Z)", re.DOTALL
)
_PARAMETER = re.compile(r"<parameter=([\w.-]+)>(.*?)(</parameter>|\Z)", re.DOTALL)
_JSON_CALL = re.compile(r"^<tool_call>\s*(\{.*?)(?:</tool_call>|\Z)", re.DOTALL | re.MULTILINE)
_FENCE = re.compile(r"^```(\S*)[ \t\r]*$", re.MULTILINE)
_MINI_COMMAND = re.compile(r"```(?:bash|mswea_bash_command)[ \t\r]*\n(.*?)(\n```|\Z)", re.DOTALL)
# What these harnesses make a model put before its words, and what they put before a result.
_REPLY_LABEL = re.compile(r"\A\s*(?:THOUGHT:|DISCUSSION:?\n)")
_RESULT_LABEL = re.compile(r"\A(?:EXECUTION RESULT of \[[^\]\n]*\]:|OBSERVATION:|Observation:)[ ]?\n?")
_RESULT_TAGS = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)
_LATER_RESULT = re.compile(
    r"(?<!\n)\n+(?=EXECUTION RESULT of \[[^\]\n]*\]:)|(?<=</tool_response>)\s*(?=<tool_response>)"
)

# A model that is not stopped after its action may go on to write the result itself.
_MADE_UP_RESULT = re.compile(r"^(?:EXECUTION RESULT of \[|OBSERVATION:|<tool_response>|<returncode>)", re.MULTILINE)

_MINI_PROMPT = re.compile(r"mswea_bash_command|(?:SUBMIT|MINI_SWE_AGENT)_FINAL_OUTPUT|(?i:exactly one bash code block)")
_MINI_ANSWER = re.compile(r"(?:Observation: )?<returncode>")
_SWE_AGENT_STATE = re.compile(r"\(Open file: [^\n]*\)\s+(?:\(Current directory: |<cwd>)|\nbash-\$\s*\Z")
_SWE_AGENT_COMMANDS = "|".join(
    [*VIEWER_COMMANDS, *"str_replace_editor search_dir search_file find_file filemap submit exit_forfeit".split()]
)
_SWE_AGENT_COMMAND = re.compile(rf"(?:^|[;&|])[ \t]*({_SWE_AGENT_COMMANDS})(?:\s|\Z)", re.MULTILINE)
_LINE_EDIT = re.compile(r"edit (\d{1,9}):(\d{1,9})[ \t]*\n(?:(.*)\n)?end_of_edit", re.DOTALL)
# The names that SWE-agent gives its commands' arguments when they are called as functions.
_SWE_AGENT_ARGUMENTS = {
    "open": ("path", "line_number"),
    "goto": ("line_number",),
    "create": ("filename",),
    "edit": ("search", "replace", "replace-all"),
    "insert": ("text", "line"),
    "search_dir": ("search_term", "dir"),
    "search_file": ("search_term", "file"),
    "find_file": ("file_name", "dir"),
    "str_replace_editor": ("command", "path"),
}

_FORMAT_ERROR = re.compile(
    rf"{REPORTED}|Your output was not formatted correctly|Your action could not be parsed|Your last output "
    r"|(?:Format error:\s*(?:<error>\s*)?)?(?:Please always provide EXACTLY ONE|Expected exactly 1 action)"
    r"|Missing required (?:parameters|argument)|Parameter '\S+' is (?:not allowed|expected)|Function '\S+' not found"
)
_REFUSED = "Command not executed. The user rejected"
_FAILED = ("ERROR:", EDIT_REJECTED)


class _Parsed(NamedTuple):
    """A reply without its actions, and the name and the arguments of each."""

    text: str
    calls: list[tuple[str, dict[str, Any]]]
    # Whether the harness ran something else than the model meant, or the model wrote the result too.
    is_garbled: bool = False


class _JsonCall(msgspec.Struct):
    name: str
    arguments: dict[str, Any]


class WrittenActions(NamedTuple):
    """A conversation whose actions have become calls."""

    conversation: Conversation
    # By node, the kinds of `--mask` that a reply's actions are of.
    faults: dict[int, set[str]]
    # The replies that are garbled, and those whose actions stay text because it is unknown which of them were run.
    unclear: set[int]
    # Whether the conversation writes its actions as text at all.
    found: bool


def with_calls(conversation: Conversation, is_tool: Callable[[str], bool], new_nodes: Iterator[int]) -> WrittenActions:
    """Turns a conversation's written actions into calls. `is_tool` knows the names of the harnesses' tools."""
    logged = conversation.messages
    parse = _parser(logged, is_tool)
    if parse is None:
        return WrittenActions(conversation, {}, set(), found=False)
    path, messages = list[int](), list[Message]()
    faults, unclear = dict[int, set[str]](), set[int]()
    previous = set[tuple[str, str, str | None]]()
    at = 0
    while at < len(logged):
        node, message = conversation.path[at], logged[at]
        path.append(node)
        messages.append(message)
        at += 1
        if message.role != "assistant":
            continue
        parsed = _parse_reply(message, parse)
        if parsed is None:
            previous = set()
            if at < len(logged) and "malformed" in _faults(_as_result(logged[at], None)):
                faults[node] = {"malformed"}
            continue
        calls = [
            # Some templates take only ids of nine letters and digits.
            ToolCall(f"c{node:06}{number:02}", name, dumps(arguments))
            for number, (name, arguments) in enumerate(parsed.calls)
        ]
        answers, turns = _answers(logged, at, calls)
        if answers and len(answers) != len(calls):
            unclear.add(node)
            continue
        if parsed.is_garbled:
            unclear.add(node)
        results = list(map(_as_result, answers, calls))
        messages[-1] = replace(message, content=parsed.text, parts=None, tool_calls=calls)
        messages += results
        path += [
            conversation.path[at + number] if number < turns else next(new_nodes) for number in range(len(results))
        ]
        at += turns

        steps = {(call.name, call.arguments, result.content) for call, result in zip(calls, results, strict=False)}
        faults[node] = {kind for result in results for kind in _faults(result)}
        if steps & previous:
            faults[node].add("repeated")
        previous = steps
    return WrittenActions(conversation.with_messages(path, messages), faults, unclear, found=True)


def _parser(messages: list[Message], is_tool: Callable[[str], bool]) -> Callable[[str], _Parsed | None] | None:
    """Returns the parser for the form in which a conversation writes its actions, or None if it writes none."""
    if any(message.tool_calls for message in messages):
        return None
    prompt = "\n".join(each.content or "" for each in takewhile(lambda each: each.role != "assistant", messages))
    given = [message.content or "" for message in messages if message.role != "assistant"]
    has_results = any(_RESULT_LABEL.match(text) or text.startswith("<tool_response>") for text in given)
    has_results |= any(message.role == "tool" for message in messages)
    for parse, tag in ((_functions, "<function="), (_json_calls, "<tool_call>")):
        for message in messages:
            parsed = _parse_reply(message, parse) if message.role == "assistant" else None
            if parsed and (has_results or tag in prompt or is_tool(parsed.calls[0][0])):
                return parse
    if _MINI_PROMPT.search(prompt) or any(map(_MINI_ANSWER.match, given)):
        return _mini_command
    is_swe_agent = any(map(_SWE_AGENT_STATE.search, given)) or ("\nDISCUSSION\n" in prompt and "```" in prompt)
    return _swe_agent_command if is_swe_agent else None


def _parse_reply(reply: Message, parse: Callable[[str], _Parsed | None]) -> _Parsed | None:
    """Parses a reply's text. What it drafted inside `<think>` tags was not run."""
    thought, tag, text = (reply.content or "").rpartition("</think>")
    if not thought.lstrip().startswith("<think>"):
        thought, tag, text = "", "", reply.content or ""
    parsed = parse(text)
    if parsed is None:
        return None
    words = _REPLY_LABEL.sub("", parsed.text).strip()
    is_garbled = parsed.is_garbled or bool(_MADE_UP_RESULT.search(words))
    return _Parsed(f"{thought}{tag}\n\n{words}".strip(), parsed.calls, is_garbled)


def _functions(text: str) -> _Parsed | None:
    """Parses `<function=...>` blocks. One inside a code fence is only an example."""
    first = _FUNCTION.search(text)
    if first is None or text.count("```", 0, first.start()) % 2 or text[: first.start()].endswith("`"):
        return None
    calls = []
    for name, body in _FUNCTION.findall(text):
        # A body that cannot be read stays whole, under a name that no tool takes.
        parameters = _PARAMETER.findall(body)
        if _PARAMETER.sub("", body).strip() or not all(closing for _, _, closing in parameters):
            calls.append((name, {"text": body.strip()}))
        else:
            calls.append((name, {key: _unwrapped(value) for key, value, _ in parameters}))
    return _Parsed(_FUNCTION.sub("", text), calls)


def _unwrapped(value: str) -> str:
    """Returns a parameter's value without the line breaks that put its two tags on lines of their own."""
    return value[1:].removesuffix("\n") if value.startswith("\n") else value


def _json_calls(text: str) -> _Parsed | None:
    """Parses `<tool_call>` blocks that hold a name and arguments. One inside a code fence is only an example."""
    first = _JSON_CALL.search(text)
    if first is None or text.count("```", 0, first.start()) % 2:
        return None
    calls = []
    for body in _JSON_CALL.findall(text):
        try:
            call = msgspec.json.decode(body, type=_JsonCall)
        except (msgspec.DecodeError, RecursionError):
            call = _JsonCall("tool_call", {"text": body.strip()})  # It stays whole, under a name that no tool has.
        calls.append((call.name, call.arguments))
    return _Parsed(_JSON_CALL.sub("", text), calls)


def _mini_command(text: str) -> _Parsed | None:
    """Parses mini-swe-agent's action, which must be the reply's only block of its kind."""
    blocks = list(_MINI_COMMAND.finditer(text))
    blocks = [block for block in blocks if block[0].startswith("```mswea")] or blocks
    if len(blocks) != 1 or not blocks[0][2]:
        return None
    (block,) = blocks
    command, rest = block[1].strip(), text[block.end() :]
    # The harness ends a command at the first fence, even at one in a file that the command writes.
    is_cut = "```" in rest and ("<<" in command or rest[:1].isalpha())
    return _Parsed(text[: block.start()] + rest, [("bash", {"command": command})], is_cut)


def _swe_agent_command(text: str) -> _Parsed | None:
    """Parses SWE-agent's action, which is the reply's last fenced block that lies in no other."""
    unclosed, block = list[re.Match[str]](), None
    for fence in _FENCE.finditer(text):
        if fence[1] or not unclosed:
            unclosed.append(fence)
        elif (opening := unclosed.pop()) and not unclosed:
            block = opening, fence
    if block is None:
        return None
    opening, closing = block
    command = text[opening.end() : closing.start()].strip()
    return _Parsed(text[: opening.start()] + text[closing.end() :], [_swe_agent_call(command)])


def _swe_agent_call(command: str) -> tuple[str, dict[str, Any]]:
    """Returns a command as SWE-agent's own function calling would spell it."""
    special = _SWE_AGENT_COMMAND.search(command)
    if special is None:
        return "bash", {"command": command}
    if edit := _LINE_EDIT.fullmatch(command):
        return "edit", {"start_line": int(edit[1]), "end_line": int(edit[2]), "replacement_text": edit[3] or ""}
    name = special[1]
    arguments = None if special.start() else _swe_agent_arguments(name, command)
    return name, {"script": command} if arguments is None else arguments


def _swe_agent_arguments(name: str, command: str) -> dict[str, Any] | None:
    """Returns a command's arguments by name, or None if it is more than one simple command."""
    try:
        _, *words = shlex.split(command)
    except ValueError:
        return None
    keys = _SWE_AGENT_ARGUMENTS.get(name, ())
    arguments: dict[str, Any] = dict(zip(keys, words, strict=False))
    flags = iter(words[len(keys) :])
    for flag in flags:
        if not flag.startswith("--"):
            return None
        arguments[flag[2:]] = [next(flags, ""), next(flags, "")] if flag == "--view_range" else next(flags, "")
    return arguments


def _answers(messages: list[Message], start: int, calls: list[ToolCall]) -> tuple[list[Message], int]:
    """Returns the answers to a reply's calls, which begin at `start`, and the number of turns that they take."""
    turns = list(takewhile(lambda turn: turn.role in ("user", "tool"), messages[start : start + len(calls)]))
    if not turns:
        return [], 0
    text = turns[0].content or ""
    # Nothing answers the call that ends a task, so what follows it is the user's next request.
    if calls[0].name == FINISH and turns[0].role == "user" and not _RESULT_LABEL.match(text):
        return [], 0
    if len(turns) == 1 < len(calls) and not turns[0].parts:
        return [replace(turns[0], content=piece) for piece in _LATER_RESULT.split(text)], 1
    return turns, len(turns)


def _as_result(answer: Message, call: ToolCall | None) -> Message:
    text = _RESULT_LABEL.sub("", answer.content or "")
    if tagged := _RESULT_TAGS.fullmatch(text):
        text = tagged[1]
    return replace(answer, role="tool", content=text, tool_call_id=call and call.id, name=None)


def _faults(result: Message) -> set[str]:
    """Returns the kinds of `--mask` that a result shows its call to be of."""
    text = result.content or ""
    if text.startswith(_REFUSED):
        return {"refused"}
    outcome = outcome_of(text, is_error=True if text.startswith(_FAILED) else None)
    kinds: set[str] = set() if outcome in (None, "ok") else {str(outcome)}
    if outcome in (None, "failed") and _FORMAT_ERROR.match(text):
        kinds.add("malformed")
    return kinds
