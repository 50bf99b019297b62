"""`--map`: the values at the paths that a user names."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tracemill.adapters.chats import gemini
from tracemill.adapters.chats.masks import flag
from tracemill.adapters.chats.shapes import SHAPE_KEYS
from tracemill.errors import BadRecord
from tracemill.model.jsontext import finite, loads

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
