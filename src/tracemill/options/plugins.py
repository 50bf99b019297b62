"""Adapters that other packages offer."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points


@cache
def adapter_entry_points() -> list[EntryPoint]:
    return sorted(entry_points(group="tracemill.adapters"), key=lambda entry: entry.name)
