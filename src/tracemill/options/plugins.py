"""Finds the adapters that other installed packages offer."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points


@cache
def adapter_entry_points() -> list[EntryPoint]:
    """Returns the entry points of those adapters, sorted by name, without loading them."""
    return sorted(entry_points(group="tracemill.adapters"), key=lambda entry: entry.name)
