"""A provider's `usage`, in one meaning. The recorder reads it too, so this imports neither Arrow nor Polars."""

from typing import Any, NamedTuple

from tracemill.errors import BadRecord
from tracemill.text.jsontext import finite


class Usage(NamedTuple):
    """A count that was not given is None."""

    # The whole prompt, with what was read from a cache or written to it.
    input: int | None
    cache_read: int | None
    cache_write: int | None
    output: int | None


def token_count(logged: Any, name: str) -> int | None:
    """A log that went through another tool may spell 7 as 7.0 or "7"."""
    if logged is None or (type(logged) is int and logged >= 0):
        return logged
    number = finite(logged)
    if number is None or number < 0 or not number.is_integer():
        raise BadRecord(f"`{name}` is {logged!r:.40}, which is not a count of tokens")
    return int(number)


def usage_of(logged: dict[str, Any]) -> Usage:
    """OpenAI's input count includes cached tokens. Anthropic's leaves out cache reads and writes."""

    def first(*names: str) -> int | None:
        return next((token_count(logged[name], name) for name in names if logged.get(name) is not None), None)

    total, read, written = (
        first("prompt_tokens"),
        first("cache_read_input_tokens"),
        first("cache_creation_input_tokens"),
    )
    if total is None and (fresh := first("input_tokens")) is not None:
        total = fresh + (read or 0) + (written or 0)
    details = logged.get("prompt_tokens_details") or logged.get("input_tokens_details") or {}
    cached = token_count(details.get("cached_tokens", logged.get("prompt_cache_hit_tokens", read)), "cached_tokens")
    return Usage(total, cached, written, first("completion_tokens", "output_tokens"))
