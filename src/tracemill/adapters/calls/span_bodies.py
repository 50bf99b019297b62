"""Holds what a span logs of a model call, and undoes what instrumentations do to a call as they log it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from tracemill.adapters.calls.exchange import Exchange
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message
from tracemill.model.incomplete import Gap, Incomplete
from tracemill.model.jsontext import dumps, loads
from tracemill.model.message import ToolCall
from tracemill.model.outcome import outcome_of
from tracemill.model.tool import tools_by_name
from tracemill.providers.blocks import split_content
from tracemill.providers.frameworks import calls_without_arguments, replies_in, system_text
from tracemill.providers.stop_reasons import note_stop_reason, why_unfinished

_SCRUBBED = "[Scrubbed due to '"


@dataclass(slots=True)
class Bodies:
    """The request and the response that a span holds, and what it says of them elsewhere."""

    request: dict[str, Any]
    response: dict[str, Any]
    # Instructions that were logged apart from the messages, as text or parts.
    instructions: Any = None
    # Stop reasons that were logged apart from the response, as a list for each place that gives them.
    stop_reasons: list[list[Any]] = field(default_factory=list)
    # Set if the reply was streamed, so that it broke off unless it has a stop reason.
    needs_stop_reason: bool = False
    # Set if the reply was streamed by a client that asks for token counts, which come last, and may make up a reason.
    ends_in_counts: bool = False
    # Set if the tracing tool says that it left something out.
    gap: Gap | None = None


def note_endings(exchange: Exchange, bodies: Bodies, has_failed: bool) -> None:
    """Marks the replies that did not end by themselves, by every stop reason that the span gives."""
    for reasons in bodies.stop_reasons:
        for reply, reason in zip(exchange.replies, reasons, strict=False):
            # Beside a known reason, another word is more likely the instrumentation's spelling of it.
            if why_unfinished(reason) != Incomplete.UNKNOWN_STOP:
                note_stop_reason(reply.message, reason)
    for reply in exchange.replies:
        if has_failed or (bodies.needs_stop_reason and reply.finish_reason in (None, "", "unknown")):
            reply.message.incomplete = reply.message.incomplete or Incomplete.ABORTED


def note_omissions(exchange: Exchange, bodies: Bodies) -> None:
    """Marks a gap where the span says that it cut content, and at each call that it logs only by name."""
    rows = [*exchange.instructions, *exchange.messages, *(row for reply in exchange.replies for row in reply.rows)]
    if bodies.gap and rows:
        rows[0].gap = rows[0].gap or bodies.gap
    bare = calls_without_arguments([*bodies.request["messages"], *replies_in(bodies.response)])
    if not bare:
        return
    bare -= {name for name, tool in tools_by_name(exchange.tools).items() if not tool.required}
    for row in rows:
        if any(call.name in bare and call.arguments == "{}" for call in row.tool_calls or ()):
            row.gap = row.gap or Gap.NO_ARGUMENTS


def system_messages(exchange: Exchange) -> list[Message]:
    """Returns the system messages that a call's prompt opens with."""
    return [*exchange.instructions, *takewhile(lambda message: message.role == "system", exchange.messages)]


def with_instructions(exchange: Exchange, logged: Any) -> Exchange:
    """Adds instructions that were logged apart, unless the prompt holds them.

    They follow any other system message, except in the Responses API, which puts them first.
    """
    content, parts = split_content(system_text(logged) or None)
    if not content and not parts:
        return exchange
    instructions = Message(role="system", content=content, parts=parts)
    opening = system_messages(exchange)
    if not opening:
        return replace(exchange, instructions=[instructions])
    shown = "".join(word for message in opening for word in (message.content or "").split())
    if "".join((content or "").split()) in shown:
        return exchange
    if (exchange.response_id or "").startswith("resp_"):
        return replace(exchange, instructions=[instructions, *exchange.instructions])
    at = len(opening) - len(exchange.instructions)
    return replace(exchange, messages=[*exchange.messages[:at], instructions, *exchange.messages[at:]])


def restored_prompt(exchange: Exchange, has_failed: Callable[[str | None], bool | None]) -> Exchange:
    """Undoes what instrumentations do to a prompt as they log it, so that it repeats the replies that it holds.

    `has_failed` tells, by a tool call's id, whether the tool's own span failed.
    """
    messages = _with_replies_joined(exchange.messages)
    for at, message in enumerate(messages):
        if message.tool_calls:
            _adopt_result_ids(message, messages[at + 1 : at + 1 + len(message.tool_calls)])
        if message.role == "tool" and (failed := has_failed(message.tool_call_id)) is not None:
            message.outcome = outcome_of(message.content, failed or message.outcome == "failed")
    for message in (*exchange.instructions, *messages, *(row for reply in exchange.replies for row in reply.rows)):
        if _is_scrubbed(message):
            message.gap = message.gap or Gap.REDACTED
        if message.tool_calls:
            message.tool_calls = [
                ToolCall(call.id, call.name, _respelled(call.arguments)) for call in message.tool_calls
            ]
    return replace(exchange, messages=messages)


def _with_replies_joined(logged: list[Message]) -> list[Message]:
    """Returns the messages with each reply as one. It may have been logged as a message for each of its calls."""
    messages: list[Message] = []
    for message in logged:
        last = messages[-1] if messages else None
        if last and last.role == message.role == "assistant" and (message.tool_calls or not last.content):
            last.content = "\n".join(filter(None, (last.content, message.content))) or None
            last.tool_calls = [*(last.tool_calls or ()), *(message.tool_calls or ())] or None
            if not last.reasoning:
                last.reasoning, last.summarised = message.reasoning, message.summarised
            last.gap = last.gap or message.gap
        else:
            messages.append(message)
    return messages


def _adopt_result_ids(reply: Message, results: list[Message]) -> None:
    """Gives a reply's calls the ids of their results, where they came back under the ids of Responses items."""
    calls = reply.tool_calls or []
    are_items = all((call.id or "fc_").startswith("fc_") for call in calls)
    ids = [result.tool_call_id for result in results if result.role == "tool" and result.tool_call_id]
    if are_items and len(ids) == len(calls) and set(ids).isdisjoint(call.id for call in calls):
        reply.tool_calls = [call._replace(id=call_id) for call, call_id in zip(calls, ids, strict=True)]


def _is_scrubbed(message: Message) -> bool:
    """Checks whether Logfire put its placeholder into a message's text or arguments."""
    for call in message.tool_calls or ():
        if _SCRUBBED in call.arguments:
            return True
    return _SCRUBBED in (message.content or "")


def _respelled(arguments: str) -> str:
    """Returns arguments in one spelling, since they are logged as text in one span and as an object in the next."""
    with suppress(BadRecord):
        if type(value := loads(arguments)) is dict:
            return dumps(value)
    return arguments


def linked_by_tool_call(exchange: Exchange, response_that_made: Callable[[str | None], str | None]) -> Exchange:
    """Returns a call whose prompt was logged only from the last reply on as one that follows that reply.

    The ids of the tool calls show which reply it is. If none is known, the prompt gets a gap.
    """
    turns = [message for message in exchange.messages if message.role != "system"]
    if exchange.follows or not turns or not (turns[0].role == "tool" or turns[0].tool_calls):
        return exchange
    first = turns[0]
    earlier = response_that_made(first.tool_calls[0].id if first.tool_calls else first.tool_call_id)
    if earlier:
        return replace(exchange, follows=earlier, messages=turns[1:] if first.tool_calls else turns)
    first.gap = Gap.UNLOGGED_TURNS
    return exchange
