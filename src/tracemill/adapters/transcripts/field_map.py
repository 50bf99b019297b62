"""Implements `--map`, which names the paths at which a record keeps its fields, and suggests one for unknown files."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from tracemill.adapters.transcripts.masks import flag
from tracemill.adapters.transcripts.shapes import SHAPE_KEYS, holds_turns, take_conversations
from tracemill.adapters.transcripts.turns import is_turn, role_in
from tracemill.errors import BadRecord
from tracemill.model.jsontext import dumps, finite, loads
from tracemill.providers import gemini
from tracemill.providers.tools import tools_text
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

FieldMap = Mapping[str, str]

CONVERSATION_FIELDS = ("messages", "prompt", "completion")

_FILES_SEARCHED = 10
_KEYS_SHOWN = 20
_GUESSES = 10
_DEPTH = 4
_PATHS_SEARCHED = 2000
# How people save JSON so that it is none, each with the remedy.
_MISSAVED = (
    (re.compile(rb'\s*```\w*\s*\n[\s\[]*\{\s*"'), "is JSON inside a Markdown fence. Remove the lines with ```."),
    (
        re.compile(rb'(?:\s*+(?:#|//)[^\n]*\n)++[\s\[]*\{\s*"'),
        "opens with a comment, which JSON cannot have. Remove it.",
    ),
    (
        re.compile(rb"\{[^\n]*\}\r\{"),
        r"ends its lines with CR alone. Convert them, and build from that: tr '\r' '\n' < FILE > lines.jsonl",
    ),
)
_ARRAY_OF_ARRAYS = re.compile(rb"\s*\[\s*\[\s*\{")
_EACH_AS_A_LINE = "Write each as a line, and build from those: jq -c '.[] | {messages: .}' FILE > rows.jsonl"
# The fields that are guessed besides the conversation, with the types that their values may have.
_OTHER_FIELDS: dict[str, tuple[type, ...]] = {
    "system": (str,),
    "tools": (list,),
    "reward": (int, float, bool),
    "task": (str, int),
}
# For each field, the usual last words of its key, likeliest first.
_USUAL_NAMES = {
    "prompt": "prompt question instruction query problem input request user task q",
    "completion": "completion response reply output generation assistant solution answer a",
    "system": "system system_prompt",
    "tools": "tools functions",
    "reward": "reward score points resolved success correct passed rating grade",
    "task": "task_id problem_id instance_id question_id",
}


def take_mapped(rest: dict[str, Any], field_map: FieldMap) -> dict[str, Any]:
    """Returns the value of each mapped field, None where it is absent. Removes the conversation from `rest`."""
    found = {field: value_at(rest, path) for field, path in field_map.items()}
    for path in conversation_paths(field_map):
        _remove(rest, path)
    for field in ("reward", "step"):
        if (logged := found.get(field)) is not None:
            found[field] = _number(logged, field, field_map[field])
    return found


def stand_in(rest: dict[str, Any], mapped: dict[str, Any], field_map: FieldMap) -> dict[str, Any]:
    """Puts a mapped conversation into `rest` under a chat file's keys.

    Returns the entries that had to make way for it, which belong in `extra`.
    """
    fields = [field for field in CONVERSATION_FIELDS if field in mapped]
    aside = {}
    if fields:
        aside = {key: rest.pop(key) for key in list(rest) if key in SHAPE_KEYS or key in fields}
    if mapped.get("system"):
        rest["system"] = mapped["system"]
    for field in fields:
        if (value := mapped[field]) is None:
            raise BadRecord(f"has nothing at `{field_map[field]}`, which --map names as its {field}")
        is_gemini = field == "messages" and gemini.is_record({"contents": value})
        rest["contents" if is_gemini else field] = str(value) if type(value) in (int, float) else value
    return aside


def conversation_paths(field_map: FieldMap) -> list[str]:
    """Returns the paths that `--map` gives for the conversation itself."""
    return [field_map[field] for field in CONVERSATION_FIELDS if field in field_map]


def fits(record: dict[str, Any], field_map: FieldMap) -> bool:
    """Checks whether a record has a value at each path of the conversation."""
    return all(value_at(record, path) is not None for path in conversation_paths(field_map))


def value_at(holder: Any, path: str) -> Any:
    """Returns the value at a dotted path, or None.

    A step is a key, which may have dots in it, or an index into a list. JSON text on the way is decoded.
    """
    if type(holder) is str:
        with suppress(BadRecord):
            holder = loads(holder)
    if type(holder) is list:
        step, _, rest = path.partition(".")
        if not step.removeprefix("-").isdecimal() or not -len(holder) <= int(step) < len(holder):
            return None
        return value_at(holder[int(step)], rest) if rest else holder[int(step)]
    if type(holder) is not dict:
        return None
    if path in holder:
        return holder[path]
    key = _first_key(holder, path)
    return None if key is None else value_at(holder[key], path[len(key) + 1 :])


def _number(logged: Any, field: str, path: str) -> float | None:
    """Reads a mapped reward or step. NaN, empty text and `n/a` stand for no value."""
    number = finite(logged)
    if number is not None:
        if field != "step" or number.is_integer():
            return number
    elif field == "reward" and (verdict := flag(logged)) is not None:
        return float(verdict)
    elif isinstance(logged, float) or str(logged).strip().lower() in ("", "nan", "null", "n/a"):
        return None
    raise BadRecord(f"`{path}` holds {logged!r:.40}, which is not a {field}")


def _first_key(holder: dict[str, Any], path: str) -> str | None:
    """Returns the shortest key of the holder with which the path begins."""
    return next((path[:at] for at, mark in enumerate(path) if mark == "." and path[:at] in holder), None)


def _remove(holder: dict[str, Any], path: str) -> None:
    """Removes the value at a path. Inner objects are copied first, since the record still shares them."""
    if path in holder:
        del holder[path]
    elif (key := _first_key(holder, path)) is not None and type(holder[key]) is dict:
        holder[key] = dict(holder[key])
        _remove(holder[key], path[len(key) + 1 :])
        if not holder[key]:
            del holder[key]


def suggestions(files: Sequence[SourceFile], limit: int) -> list[str]:
    """Returns advice on at most one of these unrecognised files: its keys, and a `--map` that might fit."""
    # Small files are more likely settings than data.
    for file in sorted(files, key=lambda file: -file.size)[:_FILES_SEARCHED]:
        if advice := _advice_for(Head(file, limit)):
            return [advice]
    return []


def _advice_for(head: Head) -> str | None:
    """Returns a file's keys and how `--map` might read it, or what keeps it from being read. None if it is no JSON."""
    for pattern, remedy in _MISSAVED:
        if pattern.match(head.data):
            return f"{head.file.path} {remedy}"
    if _ARRAY_OF_ARRAYS.match(head.data) and not head.keys.isdisjoint(("role", "from")):
        return f"{head.file.path} is an array of conversations. {_EACH_AS_A_LINE}"
    head.widen()
    record = next(filter(None, head.first_objects()), None)
    if record is None:
        return None
    shown = ", ".join(key if key.isidentifier() else repr(key[:40]) for key in islice(record, _KEYS_SHOWN))
    keys = f"{head.file.path} has the keys {shown}{', ...' if len(record) > _KEYS_SHOWN else ''}."
    is_whole_file = head.data.lstrip().startswith(b"{") and len(head.first_objects()) == 1
    if is_whole_file and len(record) > 1 and all(_reads(record, {"messages": key}) for key in islice(record, _GUESSES)):
        return f"{keys} Each holds a conversation. {_EACH_AS_A_LINE}"
    for guess in _guesses(record):
        if not _reads(record, guess):
            continue
        if listing := _list_of_records(record, guess):
            steps = "".join(f"[{step if step.isdecimal() else dumps(step)}]" for step in listing.split("."))
            command = _jq_command(head, f".{steps}[]", "rows.jsonl")
            return f"{keys} `{listing}` lists conversations. Write each as a line, and build from those: {command}"
        argument = ",".join(f"{field}={path}" for field, path in guess.items())
        return f"{keys} To read it, try --map {shlex.quote(argument)}"
    if head.container != "parquet" and (selection := _selection_of_turns(head.first_objects())):
        command = _jq_command(head, selection, "messages.jsonl")
        return f"{keys} If its messages are one conversation, write them alone, and build from those: {command}"
    return f"{keys} If it holds conversations, say where: --map messages=PATH or --map prompt=PATH,completion=PATH"


def _jq_command(head: Head, of_record: str, output: str) -> str:
    """Returns the command that applies a jq filter to each record of a file."""
    each = ".[] | " if head.data.lstrip().startswith(b"[") else ""
    return f"jq -c {shlex.quote(each + of_record)} FILE > {output}"


def _selection_of_turns(records: list[dict[str, Any]]) -> str | None:
    """Returns a jq filter for the turns that lie among other records or inside them, one to a record."""
    for key in (None, *islice(dict.fromkeys(key for record in records for key in record), _KEYS_SHOWN)):
        values: list[Any] = records if key is None else [record.get(key) for record in records]
        turns = [turn for turn in values if is_turn(turn) and "role" in turn]
        if {"user", "assistant"} <= set(map(role_in, turns)) and (key or len(turns) < len(records)):
            inner = "" if key is None else f".[{dumps(key)}] | objects | "
            return f"{inner}select(.role and (.content or .tool_calls))"
    return None


def _guesses(record: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Yields ways to map a record, likeliest first, each with the tools that it seems to have and then without."""
    values = dict(islice(_paths(record), _PATHS_SEARCHED))
    wholes = [path for path, value in values.items() if holds_turns(value) and _has_reply(value)]
    conversations = [{"messages": path} for path in wholes[:_GUESSES]]
    completion = _take_path(values, "completion", lambda value: type(value) is str or holds_turns(value))
    prompt = next((path for path, value in values.items() if holds_turns(value)), None)
    prompt = prompt or _take_path(values, "prompt", _is_one_of(str))
    if prompt and completion:
        conversations.append({"prompt": prompt, "completion": completion})
    paths = {field: _take_path(values, field, _is_one_of(*kinds)) for field, kinds in _OTHER_FIELDS.items()}
    others = {field: path for field, path in paths.items() if path}
    for conversation in conversations:
        yield conversation | others
        yield conversation | {field: path for field, path in others.items() if field != "tools"}


def _reads(record: dict[str, Any], guess: FieldMap) -> bool:
    """Checks that a map gives a conversation with a prompt and a reply, by reading the record with it."""
    rest = dict(record)
    try:
        mapped = take_mapped(rest, guess)
        stand_in(rest, mapped, guess)
        messages = take_conversations(rest, last_reply_only=False)[0]
        tools_text(mapped.get("tools") or rest.get("tools") or rest.get("functions"))
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    return any(message.role == "user" for message in messages) and any(message.sampled for message in messages)


def _list_of_records(record: dict[str, Any], guess: FieldMap) -> str | None:
    """Returns the path of a list of several conversations, if a map would read only the first of them."""
    path = conversation_paths(guess)[0]
    listing, found, below = f"{path}.".partition(".0.")
    return listing if found and value_at(record, f"{listing}.1.{below}".rstrip(".")) is not None else None


def _take_path(values: dict[str, Any], field: str, suits: Callable[[Any], bool]) -> str | None:
    """Removes and returns the path that has the likeliest name for a field, among those whose value suits it."""
    paths = [path for path, value in values.items() if suits(value)]
    for name in _USUAL_NAMES[field].split():
        for path in paths:
            if f".{path}".lower().removesuffix(".text").endswith((f".{name}", f"_{name}")):
                del values[path]
                return path
    return None


def _is_one_of(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


def _has_reply(turns: Any) -> bool:
    """Checks whether turns go beyond a prompt. If they do not, the completion lies elsewhere in the record."""
    return type(turns) is not list or any(
        type(turn) is not dict or turn.get("role", turn.get("from")) not in ("system", "user", "human")
        for turn in turns
    )


def _paths(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each path in a record with its value, outermost first."""
    level: list[tuple[str, Any]] = [("", record)]
    for _ in range(_DEPTH):
        level = [
            (f"{path}.{key}" if path else key, item)
            for path, value in level
            for key, item in _items(value)
            if key and key.isprintable() and "," not in key
        ]
        yield from level


def _items(value: Any) -> list[tuple[str, Any]]:
    """Returns the entries of an object. Of a list that is no conversation, one item stands for all."""
    if type(value) is dict:
        return list(value.items())
    if type(value) is not list or not value or holds_turns(value):
        return []
    return [("-1", value[-1])] if len(value) > 1 and _has_grown(value[0], value[-1]) else [("0", value[0])]


def _has_grown(first: Any, last: Any) -> bool:
    """Checks whether two items are, or hold, one conversation after an earlier and a later step."""
    if type(first) is dict and type(last) is dict:
        return any(_has_grown(value, last.get(key)) for key, value in first.items() if type(value) is list)
    are_turns = type(first) is list and type(last) is list and holds_turns(first)
    return are_turns and len(first) < len(last) and last[: len(first)] == first
