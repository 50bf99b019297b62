"""Undo what instrumentations do to a prompt as they log it, so that it repeats the replies that it holds."""

import re
from collections.abc import Callable
from contextlib import suppress

from tracemill.adapters.calls.call_log.exchange import Exchange
from tracemill.adapters.incomplete import REDACTED
from tracemill.adapters.outcomes import outcome_of
from tracemill.adapters.transcripts.media import note_missing_media
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message
from tracemill.model.jsontext import dumps, loads

_UNLOGGED_TURNS = "turns that were not logged"
# What Langfuse, Logfire and OpenInference log in place of a value, and Python in place of a stream.
_STAND_IN = re.compile(
    r'"?(<truncated due to size exceeding limit>|<fully masked due to failed mask function>|__REDACTED__'
    r"|\[Scrubbed due to '[^']*'\]|<[\w. <>]+ object( [\w.<>]+)? at 0x[0-9a-f]+>)"
    r'"?'
)


def mended(exchange: Exchange, has_failed: Callable[[str | None], bool | None]) -> Exchange:
    """`has_failed` is what the span of a tool says of a call."""
    messages: list[Message] = []
    for message in exchange.messages:
        last = messages[-1] if messages else None
        # One reply may come back as a message for each of its calls.
        if last and last.role == message.role == "assistant" and (message.tool_calls or not last.content):
            last.content = "\n".join(filter(None, (last.content, message.content))) or None
            last.tool_calls = [*(last.tool_calls or ()), *(message.tool_calls or ())] or None
            last.summarised = last.summarised if last.reasoning else message.summarised
            last.reasoning, last.gap = last.reasoning or message.reasoning, last.gap or message.gap
        else:
            messages.append(message)
    for at, message in enumerate(messages):
        if message.tool_calls:
            _take_ids(message, messages[at + 1 : at + 1 + len(message.tool_calls)])
        if message.role == "tool" and (failed := has_failed(message.tool_call_id)) is not None:
            message.outcome = outcome_of(message.content, failed or message.outcome == "failed")
    note_missing_media(messages, {})
    for message in (*exchange.instructions, *messages, *(row for reply in exchange.replies for row in reply.rows)):
        if _holds_stand_in(message):
            message.gap = message.gap or REDACTED
        if message.tool_calls:
            message.tool_calls = [call._replace(arguments=_respelled(call.arguments)) for call in message.tool_calls]
    return exchange._replace(messages=messages)


def new_turns(exchange: Exchange, response_that_made: Callable[[str | None], str | None]) -> Exchange:
    """Some frameworks log only what follows the last reply. Its tool calls then show which reply that is."""
    turns = [message for message in exchange.messages if message.role != "system"]
    if exchange.follows or not turns or not (turns[0].role == "tool" or turns[0].tool_calls):
        return exchange
    first = turns[0]
    earlier = response_that_made(first.tool_calls[0].id if first.tool_calls else first.tool_call_id)
    if earlier:
        return exchange._replace(follows=earlier, messages=turns[bool(first.tool_calls) :])
    first.gap = _UNLOGGED_TURNS
    return exchange


def _holds_stand_in(message: Message) -> bool:
    """A tool may well return an object's `repr`."""
    text = message.content or ""
    if _STAND_IN.fullmatch(text):
        return message.role != "tool" or " at 0x" not in text
    return any("[Scrubbed due to '" in each for each in (text, *(call.arguments for call in message.tool_calls or ())))


def _take_ids(reply: Message, results: list[Message]) -> None:
    """A call may come back under the id of its Responses item, while its result has the call's own."""
    calls = reply.tool_calls or []
    are_items = all((call.id or "fc_").startswith("fc_") for call in calls)
    ids = [result.tool_call_id for result in results if result.role == "tool" and result.tool_call_id]
    if are_items and len(ids) == len(calls) and set(ids).isdisjoint(call.id for call in calls):
        reply.tool_calls = [call._replace(id=call_id) for call, call_id in zip(calls, ids, strict=True)]


def _respelled(arguments: str) -> str:
    """A reply's arguments are logged as text in one span and as an object in the next."""
    with suppress(BadRecord):
        if type(value := loads(arguments)) is dict:
            return dumps(value)
    return arguments
