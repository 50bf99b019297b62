"""Reads the token counts of a call, which each provider names and adds up in its own way."""

from typing import Any

import msgspec

from tracemill.errors import BadRecord
from tracemill.model.fields import expect
from tracemill.model.jsontext import finite
from tracemill.model.message import Call

_COUNTS = (
    *("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
    *("completion_tokens", "output_tokens"),
)


class Usage(msgspec.Struct):
    """The token counts of one call. A count that was not given is None."""

    # The whole prompt, with what was read from a cache or written to it.
    input: int | None
    cache_read: int | None
    cache_write: int | None
    output: int | None


def read_usage(response: dict[str, Any]) -> Call:
    """Returns a row of `calls` that holds the counts in a response's `usage`."""
    usage = read_usage_counts(response)
    return Call(input_tokens=usage.input, cached_tokens=usage.cache_read, output_tokens=usage.output)


def read_usage_counts(response: dict[str, Any]) -> Usage:
    """Returns the counts in a response's `usage`."""
    return usage_of(expect(response.get("usage"), dict, "`usage`"))


def usage_of(logged: dict[str, Any]) -> Usage:
    """Reads OpenAI's usage, whose input count includes cached tokens, or Anthropic's, which leaves them out."""
    prompt, fresh, read, written, completion, output = token_counts(logged, *_COUNTS)
    if prompt is None and fresh is not None:
        prompt = fresh + (read or 0) + (written or 0)
    get = logged.get
    details = get("prompt_tokens_details") or get("input_tokens_details") or {}
    cached = token_count(details.get("cached_tokens", get("prompt_cache_hit_tokens", read)), "cached_tokens")
    return Usage(prompt, cached, written, output if completion is None else completion)


def unseen_output_tokens(logged: Any) -> int | None:
    """Returns how many output tokens a usage counts as something other than text, or None if it omits reasoning."""
    details = type(logged) is dict and (logged.get("completion_tokens_details") or logged.get("output_tokens_details"))
    if type(details) is not dict or type(details.get("reasoning_tokens")) is not int:
        return None
    return sum(count for name, count in details.items() if type(count) is int and name != "text_tokens")


def token_count(logged: Any, name: str) -> int | None:
    """Checks one count. A log that went through another tool may spell 7 as 7.0 or "7"."""
    if logged is None or (type(logged) is int and logged >= 0):
        return logged
    number = finite(logged)
    if number is None or number < 0 or not number.is_integer():
        raise BadRecord(f"`{name}` is {logged!r:.40}, which is not a count of tokens")
    return int(number)


def token_counts(usage: Any, *names: str) -> list[int | None]:
    """Returns the named counts of a usage object that has a log's own keys."""
    counts = list(map(expect(usage, dict, "the usage").get, names))
    for count in counts:
        if count is not None and (type(count) is not int or count < 0):
            return list(map(token_count, counts, names))
    return counts


def total(*counts: int | None) -> int | None:
    """Returns the sum of the counts that are known, or None if none is."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
