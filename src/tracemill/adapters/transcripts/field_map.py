"""`--map`: the values at the paths that a user names."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from tracemill.adapters.transcripts.masks import flag
from tracemill.adapters.transcripts.shapes import SHAPE_KEYS, holds_turns
from tracemill.errors import BadRecord
from tracemill.model.jsontext import finite, loads
from tracemill.providers import gemini
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

FieldMap = Mapping[str, str]

CONVERSATION_FIELDS = ("messages", "prompt", "completion")


def value_at(holder: Any, path: str) -> Any:
    """A step is a key, which may have dots in it, or a place in a list. JSON text on the way is opened."""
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


def take_mapped(rest: dict[str, Any], field_map: FieldMap) -> dict[str, Any]:
    """The value of each field, None where the record lacks it. The conversation is removed from `rest`."""
    found = {field: value_at(rest, path) for field, path in field_map.items()}
    for path in conversation_paths(field_map):
        _remove(rest, path)
    for field in ("reward", "step"):
        if (logged := found.get(field)) is not None:
            found[field] = _number(logged, field, field_map[field])
    return found


def stand_in(rest: dict[str, Any], mapped: dict[str, Any], field_map: FieldMap) -> dict[str, Any]:
    """Put a mapped conversation under a chat file's keys. Gives what had to make way, which belongs in `extra`."""
    fields = [field for field in CONVERSATION_FIELDS if field in mapped]
    aside = {key: rest.pop(key) for key in list(rest) if key in SHAPE_KEYS or key in fields} if fields else {}
    if mapped.get("system"):
        rest["system"] = mapped["system"]
    for field in fields:
        if (value := mapped[field]) is None:
            raise BadRecord(f"has nothing at `{field_map[field]}`, which --map names as its {field}")
        is_gemini = field == "messages" and gemini.is_record({"contents": value})
        rest["contents" if is_gemini else field] = str(value) if type(value) in (int, float) else value
    return aside


def conversation_paths(field_map: FieldMap) -> list[str]:
    return [field_map[field] for field in CONVERSATION_FIELDS if field in field_map]


def fits(record: dict[str, Any], field_map: FieldMap) -> bool:
    return all(value_at(record, path) is not None for path in conversation_paths(field_map))


def _number(logged: Any, field: str, path: str) -> float | None:
    """NaN, empty text and `n/a` stand for no value."""
    number = finite(logged)
    if number is None and field == "reward" and (verdict := flag(logged)) is not None:
        return float(verdict)
    is_blank = isinstance(logged, float) or str(logged).strip().lower() in ("", "nan", "null", "n/a")
    if not is_blank if number is None else field == "step" and not number.is_integer():
        raise BadRecord(f"`{path}` holds {logged!r:.40}, which is not a {field}")
    return number


def _first_key(holder: dict[str, Any], path: str) -> str | None:
    return next((path[:at] for at, mark in enumerate(path) if mark == "." and path[:at] in holder), None)


def _remove(holder: dict[str, Any], path: str) -> None:
    """Inner objects are copied, since they are still the record's."""
    if path in holder:
        del holder[path]
    elif (key := _first_key(holder, path)) is not None and type(holder[key]) is dict:
        holder[key] = dict(holder[key])
        _remove(holder[key], path[len(key) + 1 :])
        if not holder[key]:
            del holder[key]


_FILES_SEARCHED = 10
_KEYS_SHOWN = 20
_DEPTH = 4
_PATHS_SEARCHED = 2000
# For each field, the usual last words of its key, likeliest first.
_NAMES = {
    "prompt": "prompt question instruction query problem input request user task q",
    "completion": "completion response reply output generation assistant solution answer a",
    "system": "system system_prompt",
    "tools": "tools functions",
    "reward": "reward score points resolved success correct passed rating grade",
    "task": "task_id problem_id instance_id question_id",
}


def suggestions(files: Sequence[SourceFile], limit: int) -> list[str]:
    """The keys of one file, and a `--map` that might fit. Small files are more likely settings than data."""
    largest = sorted(files, key=lambda file: -file.size)[:_FILES_SEARCHED]
    return list(islice(filter(None, (_describe(Head(file, limit)) for file in largest)), 1))


def _describe(head: Head) -> str | None:
    head.widen()
    record = next(filter(None, head.first_objects()), None)
    if record is None:
        return None
    shown = ", ".join(key if key.isidentifier() else repr(key[:40]) for key in islice(record, _KEYS_SHOWN))
    keys = f"{head.file.path} has the keys {shown}{', ...' if len(record) > _KEYS_SHOWN else ''}."
    if guess := _guess(record):
        return f"{keys} To read it, try --map {shlex.quote(','.join(map('='.join, guess.items())))}"
    return f"{keys} If it holds conversations, say where: --map messages=PATH or --map prompt=PATH,completion=PATH"


def _guess(record: dict[str, Any]) -> dict[str, str]:
    values = dict(islice(_paths(record), _PATHS_SEARCHED))

    def named(field: str, *kinds: type, test: Callable[[Any], bool] = lambda _: False) -> dict[str, str]:
        fitting = [path for path, value in values.items() if type(value) in kinds or test(value)]
        for name in _NAMES[field].split():
            for path in fitting:
                if f".{path}".lower().removesuffix(".text").endswith((f".{name}", f"_{name}")):
                    del values[path]
                    return {field: path}
        return {}

    whole = next((path for path, value in values.items() if holds_turns(value) and _has_reply(value)), None)
    if whole:
        guess = {"messages": whole}
    else:
        guess = named("completion", str, test=holds_turns)
        asked = next((path for path, value in values.items() if holds_turns(value)), None)
        guess = ({"prompt": asked} if asked else named("prompt", str)) | guess
        if len(guess) < 2:
            return {}
    return (
        guess
        | named("system", str)
        | named("tools", list)
        | named("reward", int, float, bool)
        | named("task", str, int)
    )


def _has_reply(turns: Any) -> bool:
    """A list that ends on the question is a prompt, and its completion lies elsewhere."""
    return type(turns) is not list or any(
        type(turn) is not dict or turn.get("role", turn.get("from")) not in ("system", "user", "human")
        for turn in turns
    )


def _paths(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Outermost first. Of a list that is no conversation, the first item stands for all."""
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
    if type(value) is dict:
        return list(value.items())
    return [("0", value[0])] if type(value) is list and value and not holds_turns(value) else []
