"""What to tell a user whose JSON or Parquet file is in no known format."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from tracemill.adapters.chats.shapes import holds_turns
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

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
