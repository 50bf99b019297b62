"""Read the same key of many JSON objects at once, for the columns of a `Batch`."""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

from tracemill.adapters.records import expect, extra_fields
from tracemill.errors import BadRecord
from tracemill.folder.schema.arrow import Columns
from tracemill.folder.schema.columns import Row
from tracemill.model.jsontext import dumps_each


class Objects:
    """A key that none of them has costs next to nothing."""

    def __init__(self, objects: list[Any]) -> None:
        if not set(map(type, objects)) <= {dict}:
            objects = [expect(each, dict, "a field") for each in objects]
        self.all: list[dict[str, Any]] = objects
        self.keys: set[str] = set().union(*objects)

    def __getitem__(self, key: str) -> list[Any]:
        return self.get(key, None)

    def get(self, key: str, default: Any) -> list[Any]:
        if key not in self.keys:
            return [default] * len(self.all)
        return list(map(dict.get, self.all, repeat(key), repeat(default)))

    def mapped(self, function: Callable[[Any], Any], key: str) -> list[Any]:
        return list(map(function, self[key])) if key in self.keys else [function(None)] * len(self.all)

    def lists(self, key: str) -> list[list[Any]]:
        """Null stands for an empty list."""
        values = self[key]
        if not (kinds := set(map(type, values))) <= {list, type(None)}:
            raise BadRecord(f"`{key}` must be a list")
        return values if kinds == {list} else [value or [] for value in values]

    def json(self, key: str) -> list[str | None]:
        return dumps_each(self[key]) if key in self.keys else self[key]

    def extra(self, known: frozenset[str]) -> list[str | None]:
        if self.keys <= known:
            return [None] * len(self.all)
        return dumps_each(list(map(extra_fields, self.all, repeat(known))))


def columns_of(row_type: type[Row], rows: Sequence[Row]) -> Columns:
    return {name: list(map(attrgetter(name), rows)) for name in row_type.__struct_fields__}
