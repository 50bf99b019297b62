"""Finds how much of a turn repeats the turn before, so that only the rest is checked, copied and stored.

A program passes the whole conversation in each turn. The part that it repeats costs one pass in C, with no copy.
"""

from contextlib import suppress
from typing import Any

import numpy as np

_BLOCK = 16


def shared_items(known: list[Any], given: list[Any]) -> int:
    """Returns how many first items two lists share. Lists mostly part near their end, so it looks there first."""
    overlap = min(len(known), len(given))
    # An array among the items has no single truth value.
    with suppress(ValueError, RuntimeError):
        start, step = overlap, _BLOCK
        while start and known[max(0, start - _BLOCK) : start] != given[max(0, start - _BLOCK) : start]:
            start, step = max(0, start - step), 2 * step
        if not _begin_alike(known, given, start):
            start = 0
        return next((at for at in range(start, overlap) if known[at] != given[at]), overlap)
    return 0


def _begin_alike(known: list[Any], given: list[Any], length: int) -> bool:
    """Compares the first `length` items. Slices would copy them all, so `known` borrows the other's tail instead."""
    tail = known[length:]
    known[length:] = given[length:]
    try:
        return known == given
    finally:
        known[length:] = tail


def shared_rows(known: np.ndarray, given: np.ndarray) -> int:
    """Returns how many first rows two arrays share."""
    overlap = min(len(known), len(given))
    if not overlap or known.shape[1:] != given.shape[1:]:
        return 0
    differs = (known[:overlap] != given[:overlap]).reshape(overlap, -1)
    if not differs.any():
        return overlap
    return int(differs.argmax() // differs.shape[1])


def snapshot(value: Any) -> Any:
    """Returns a copy that equals the value until that is edited. It shares the strings, which then compare at once."""
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    if value is None or isinstance(value, str | int | float):
        return value
    # A value of any other kind cannot be watched, so its copy equals nothing.
    return value.model_copy(deep=True) if hasattr(value, "model_copy") else object()
