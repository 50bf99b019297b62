"""A provider's `usage`, in one meaning. The recorder reads it too, so this imports neither Arrow nor Polars."""

from typing import Any, NamedTuple

from tracemill.errors import BadRecord
from tracemill.model.jsontext import finite

_NAMES = (
    "prompt_tokens",
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "completion_tokens",
    "output_tokens",
)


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
    get = logged.get
    details = get("prompt_tokens_details") or get("input_tokens_details") or {}
    counts = [*map(get, _NAMES), details.get("cached_tokens", get("prompt_cache_hit_tokens", get(_NAMES[2])))]
    for at, count in enumerate(counts):
        if count is not None and (type(count) is not int or count < 0):
            counts[at] = token_count(count, (*_NAMES, "cached_tokens")[at])
    total, fresh, read, written, completion, output, cached = counts
    if total is None and fresh is not None:
        total = fresh + (read or 0) + (written or 0)
    return Usage(total, cached, written, output if completion is None else completion)
