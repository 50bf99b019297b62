"""What each provider's word for the end of a reply means."""

import re
from functools import lru_cache

from tracemill.model import incomplete

# A limit that the caller chose.
_TOKEN_LIMITS = "length max_tokens max_output_tokens max_new_tokens max_length token_limit"
_CONTEXT_LIMITS = "model_length model_context_window_exceeded context_length_exceeded context_length"
_SPELLINGS = {
    None: "stop end_turn stop_sequence stop_token stopped eos eos_token end done complete completed finished success "
    "tool_use tool_call tool_calls function_call unknown unspecified none null",
    incomplete.AT_LIMIT: _TOKEN_LIMITS,
    incomplete.OUT_OF_CONTEXT: _CONTEXT_LIMITS,
    incomplete.ABORTED: "abort aborted cancelled canceled interrupted error failed incomplete in_progress queued "
    "timeout server_timeout network_error insufficient_system_resource repetition",
    incomplete.FILTERED: "content_filter content_filtered refusal safety recitation blocklist prohibited_content spii "
    "image_safety guardrail_intervened sensitive error_toxic",
    incomplete.PAUSED: "pause_turn compaction",
    incomplete.INVALID: "schema_enforcement_failed malformed_function_call malformed_tool_use malformed_model_output",
}


@lru_cache(256)
def _plain(reason: str) -> str:
    """`toolUse`, `tool-use` and `TOOL_USE` are one word."""
    return re.sub("[-_ ]", "", reason.lower()).removeprefix("finishreason").removeprefix(".")


_MEANINGS = {_plain(word): meaning for meaning, words in _SPELLINGS.items() for word in words.split()}
_LIMITS = frozenset(map(_plain, f"{_TOKEN_LIMITS} {_CONTEXT_LIMITS}".split()))


def why_unfinished(reason: object) -> str | None:
    """A value for `messages.incomplete`, or None if the reply ended by itself or no reason was logged."""
    return _MEANINGS.get(_plain(str(reason)), incomplete.UNKNOWN_STOP) if reason else None


def hit_limit(reason: object) -> bool | None:
    """For `traces.truncated`."""
    return _plain(str(reason)) in _LIMITS if reason else None
