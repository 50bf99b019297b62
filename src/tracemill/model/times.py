"""Reads the times in logs, whatever their unit or spelling."""

from datetime import datetime
from typing import Any

from tracemill.model.jsontext import finite

# As seconds this is the year 5138, and as milliseconds 1973, so a larger number is in a finer unit.
_LATEST = 1e11
_UNITS_PER_SECOND = (1, 1e3, 1e6, 1e9)


def epoch_seconds(logged: Any) -> float | None:
    """Returns seconds since the Unix epoch, from ISO 8601 or a count of seconds, milli-, micro- or nanoseconds.

    Returns None for anything else, and for an ISO time without a zone.
    """
    if logged is None:
        return None
    moment = _from_iso(logged)
    if moment and moment.tzinfo:
        return moment.timestamp()
    number = finite(logged)
    if number is None:
        return None
    for units in _UNITS_PER_SECOND:
        if number / units <= _LATEST:
            return number / units
    return None


def seconds_between(start: Any, end: Any) -> float | None:
    """Returns the time from `start` to `end`, or None if it is unknown or negative.

    Two ISO times may both lack a zone, since they come from one clock.
    """
    first, last = _from_iso(start), _from_iso(end)
    if first and last and (first.tzinfo is None) == (last.tzinfo is None):
        seconds = (last - first).total_seconds()
    else:
        started, ended = epoch_seconds(start), epoch_seconds(end)
        if started is None or ended is None:
            return None
        seconds = ended - started
    return seconds if seconds >= 0 else None


def _from_iso(logged: Any) -> datetime | None:
    # Python would take some strings of digits for a date without dashes.
    if type(logged) is not str or logged.isdigit():
        return None
    try:
        return datetime.fromisoformat(logged)
    except ValueError:
        return None
