"""Times that a log writes in ISO 8601, or as numbers."""

from datetime import datetime
from typing import Any

from tracemill.model.jsontext import finite

# As seconds this is the year 5138, so a larger time is in milliseconds.
_LATEST = 1e11


def epoch_seconds(logged: Any) -> float | None:
    """A time without a zone is unknown."""
    moment = _parse(logged)
    return moment.timestamp() if moment and moment.tzinfo else None


def seconds_of(logged: Any) -> float | None:
    """Since the epoch, from seconds, milliseconds or ISO 8601."""
    if (number := finite(logged)) is not None:
        return number / 1000 if number > _LATEST else number
    return epoch_seconds(logged)


def seconds_between(start: Any, end: Any) -> float | None:
    """Both times may lack a zone, since they come from one clock."""
    first, last = _parse(start), _parse(end)
    if first is None or last is None or (first.tzinfo is None) != (last.tzinfo is None) or last < first:
        return None
    return (last - first).total_seconds()


def _parse(logged: Any) -> datetime | None:
    try:
        return datetime.fromisoformat(logged)
    except (TypeError, ValueError):
        return None
