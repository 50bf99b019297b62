"""The phases of a verifiers rollout as rows of `timings`."""

from typing import Any

from tracemill.folder.schema.tables import Timing
from tracemill.model.jsontext import finite

# Older versions call the agent's phase `generation`, which in `timings` means a generation of a population.
_SCOPES = {"generation": "agent"}


def span(logged: Any) -> tuple[float | None, float | None]:
    """When a span began and how long it took. verifiers writes 0 for a time that never came."""
    if type(logged) is not dict:
        return None, None
    start, end = finite(logged.get("start")) or None, finite(logged.get("end"))
    return start, end - start if start and end and end >= start else None


def phases(timing: Any, agent: str | None, step: int | None) -> list[Timing]:
    """Only the outermost spans, so that they add up. Time inside a phase stays in `calls` and `extra`."""
    if type(timing) is not dict:
        return []
    spans = {}
    for name, logged in timing.items():
        start, seconds = span(logged)
        if start is not None and seconds is not None:
            spans[name] = start, start + seconds
    lengths = {
        name: end - start
        for name, (start, end) in spans.items()
        if not any(
            first <= start < last and end <= last and last - first > end - start for first, last in spans.values()
        )
    }
    for name in ("generation", "scoring"):
        if name not in spans and (milliseconds := finite(timing.get(f"{name}_ms"))) is not None:
            lengths[name] = milliseconds / 1000
    return [
        Timing(
            scope=_SCOPES.get(name, name),
            side=agent,
            generation=step,
            started_at=spans[name][0] if name in spans else None,
            wall_seconds=seconds,
        )
        for name, seconds in lengths.items()
    ]
