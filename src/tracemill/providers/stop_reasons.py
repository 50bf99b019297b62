"""Tells what each provider's word for the end of a reply means."""

import re
from functools import lru_cache

from tracemill.model.incomplete import Gap, Incomplete, holds, note_unknown
from tracemill.model.message import MessageRow

# The marks with which chat templates set off a call that is still in the reply's text.
CALL_IN_TEXT = re.compile(r"<[|｜]?(\w+:)?(tool[_▁]?(call|use)|function(_?call|=)|invoke |python_tag)|\[TOOL_CALLS\]")

_FOR_A_CALL = "tool_use tool_call tool_calls function_call"
_SPELLINGS = {
    None: "stop end_turn stop_sequence stop_token stopped eos eos_token end done complete completed finished success "
    f"{_FOR_A_CALL} unknown unspecified none null",
    # A limit that the caller chose.
    Incomplete.AT_LIMIT: "length max_tokens max_output_tokens max_new_tokens max_length token_limit",
    Incomplete.OUT_OF_CONTEXT: "model_length model_context_window_exceeded context_length_exceeded context_length",
    Incomplete.ABORTED: "abort aborted cancelled canceled interrupted error failed incomplete in_progress queued "
    "timeout server_timeout network_error insufficient_system_resource repetition",
    Incomplete.FILTERED: "content_filter content_filtered refusal safety recitation blocklist prohibited_content spii "
    "image_safety guardrail_intervened sensitive error_toxic",
    Incomplete.PAUSED: "pause_turn compaction",
    Incomplete.INVALID: "schema_enforcement_failed malformed_function_call malformed_tool_use malformed_model_output",
}


@lru_cache(256)
def _normalised(reason: str) -> str:
    """Returns one spelling for `toolUse`, `tool-use`, `TOOL_USE` and `FinishReason.TOOL_USE`."""
    return re.sub("[-_ ]", "", reason.lower()).removeprefix("finishreason").removeprefix(".")


_MEANINGS = {_normalised(word): meaning for meaning, words in _SPELLINGS.items() for word in words.split()}
_ANNOUNCING = frozenset(map(_normalised, _FOR_A_CALL.split()))
_LIMITS = (Incomplete.AT_LIMIT, Incomplete.OUT_OF_CONTEXT)


def why_unfinished(reason: object) -> Incomplete | None:
    """Returns what a stop reason says is wrong with a reply, or None if it ended by itself or none was logged."""
    return _MEANINGS.get(_normalised(str(reason)), Incomplete.UNKNOWN_STOP) if reason else None


def hit_limit(reason: object) -> bool | None:
    """Returns whether a token limit or the context's size ended a reply, or None if no reason was logged."""
    return why_unfinished(reason) in _LIMITS if reason else None


def announces_call(reason: object) -> bool:
    """Returns whether a stop reason says that the reply ended in a tool call."""
    return bool(reason) and _normalised(str(reason)) in _ANNOUNCING


def note_stop_reason(reply: MessageRow, reason: object) -> None:
    """Marks a reply as incomplete if its stop reason says so. The checker does this for each call's `finish_reason`."""
    why: str | None = why_unfinished(reason)
    if why == Incomplete.UNKNOWN_STOP and reply.incomplete != why:
        note_unknown(reply, "stop reason", reason)
        reply.incomplete = why
    elif why == Incomplete.AT_LIMIT and reply.tool_calls:
        # Clients and servers close the arguments of a call that the limit ended, so it only looks whole.
        why = Incomplete.CUT_CALL
    elif not reply.tool_calls and announces_call(reason) and not CALL_IN_TEXT.search(str(reply.content)):
        why = holds(Gap.LOST_CALL)
    if reply.incomplete in (None, Incomplete.AT_LIMIT):
        reply.incomplete = why or reply.incomplete
