"""Reads the events of the OpenHands SDK, which say what they are in `kind`."""

from typing import Any

from tracemill.adapters.records import checked
from tracemill.adapters.sessions.messages import INJECTED, message_from
from tracemill.adapters.sessions.openhands.session import TOKEN_COUNTS, Event, Session, integer, shell_report
from tracemill.errors import BadRecord
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message
from tracemill.model.fields import expect, identifier
from tracemill.model.incomplete import Incomplete
from tracemill.model.message import Image, Part, content_columns, new_message
from tracemill.model.times import epoch_seconds
from tracemill.providers.blocks import to_tool_call
from tracemill.providers.roles import role_of
from tracemill.providers.tools import tools_text
from tracemill.providers.usage import token_counts

_ERROR_HEADER = "[An error occurred during execution.]"
_RESULTS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")
# The SDK puts this among arguments of its own, in place of those that are not JSON.
_MALFORMED = '"_openhands_malformed_tool_call"'
# How the reply begins that the SDK itself gives to an image for a model that takes none.
_NO_VISION = "I received your image, but the currently selected model"


def read_event(session: Session, event: Event) -> str | None:
    """Adds an event to the session, or returns why it is no part of the conversation."""
    key = identifier(event.get("id"), "`id`")
    parent = identifier(event.get("parent_id"), "`parent_id`")
    if parent in session.positions_after:
        session.replay.rewind(session.positions_after[parent])
    skip_reason = _read_by_kind(session, event, key)
    session.positions_after[key or ""] = session.replay.position
    return skip_reason


def _read_by_kind(session: Session, event: Event, key: str | None) -> str | None:
    replay, kind = session.replay, event["kind"]
    timestamp = epoch_seconds(event.get("timestamp"))
    if kind == "SystemPromptEvent":
        tools = expect(event.get("tools"), list, "`tools`")
        # Newer versions log a tool's class in place of its schema.
        session.declare_tools(tools_text(tools) if all("function" in tool for tool in tools) else None)
        text, _ = content_columns(_read_parts([event["system_prompt"], event.get("dynamic_context")]))
        replay.add(key, [Message(role="system", content=text)], timestamp)
    elif kind == "MessageEvent":
        _read_message(session, event, key, timestamp)
    elif kind == "ActionEvent":
        _read_action(session, event, key, timestamp)
    elif kind in _RESULTS:
        # A call that is not valid gets its error at once, ahead of the reply's other calls.
        stays_open = kind == "AgentErrorEvent" and replay.context is session.reply_open_at
        replay.add(key, [_read_result(event)], timestamp)
        session.reply_open_at = replay.context if stays_open else None
    elif kind == "Condensation":
        session.condense(set(event.get("forgotten_event_ids") or ()), event.get("summary"))
    elif kind == "ConversationStateUpdateEvent" and event.get("key") == "stats" and not session.calls_by_response:
        _read_totals(session, event["value"]["usage_to_metrics"])
    elif event.keys() & {"llm_message", "tool_call", "tool_call_id", "observation"}:
        raise BadRecord(f"an event of the unknown kind {kind!r:.60} holds a message")
    else:
        if kind in ("PauseEvent", "InterruptEvent"):
            replay.interrupt()
        return f"not a message: {kind!s:.60}"
    return None


def _read_message(session: Session, event: Event, key: str | None, timestamp: float | None) -> None:
    logged = event["llm_message"]
    parts = _read_parts([*logged["content"], *(event.get("extended_content") or ())])
    calls = map(to_tool_call, expect(logged.get("tool_calls"), list, "`tool_calls`"))
    (message,) = checked([message_from(role_of(logged["role"]), parts, calls=calls)], timestamp)
    is_by_sdk = not event.get("llm_response_id") and (message.content or "").startswith(_NO_VISION)
    if message.role == "assistant" and event["source"] == "agent" and not is_by_sdk:
        _add_reasoning(message, logged)
        _add_reply(session, event, key, message)
    else:
        if message.role == "user" and event["source"] != "user":
            message.extra = INJECTED
        session.replay.add(key, [message])


def _read_action(session: Session, event: Event, key: str | None, timestamp: float | None) -> None:
    """Reads one tool call. The first of a response opens a reply, and the others join it."""
    call = to_tool_call(event["tool_call"])
    incomplete = Incomplete.INVALID if _MALFORMED in call.arguments else None
    context, reply = session.replay.context, session.last_reply
    is_open = context and context is session.reply_open_at and (context is reply or not event.get("thought"))
    if reply and is_open and event["llm_response_id"] == session.last_response:
        session.replay.add_tool_calls(reply, [call], incomplete)
        session.trace.submitted = session.trace.submitted or call.name == "finish"
    else:
        message = new_message("assistant", _read_parts(event.get("thought") or []), calls=[call], timestamp=timestamp)
        message.incomplete = incomplete
        _add_reasoning(message, event)
        _add_reply(session, event, key, message)


def _add_reasoning(reply: Message, logged: Event) -> None:
    thoughts = [block.get("thinking") for block in logged.get("thinking_blocks") or ()]
    summary = (logged.get("responses_reasoning_item") or {}).get("summary") or ()
    reasoning = logged.get("reasoning_content") or "\n".join(filter(None, [*thoughts, *summary]))
    # Some servers give the reasoning and also leave it in the text.
    if reasoning and f"<think>{reasoning}" not in (reply.content or ""):
        reply.reasoning = reasoning
        if any(text and text in reasoning for text in summary):
            reply.summarised = True


def _add_reply(session: Session, event: Event, key: str | None, reply: Message) -> None:
    response_id = identifier(event.get("llm_response_id"), "`llm_response_id`")
    call = session.calls_by_response.pop(response_id, None) or session.unclaimed_call or Call()
    session.add_reply(key, reply, call, response_id)
    session.unclaimed_call = None


def _read_totals(session: Session, metrics_by_use: Event) -> None:
    """Makes a call of each step in the running totals. They move just before the reply that moved them."""
    for use, metrics in metrics_by_use.items():
        totals = [count or 0 for count in token_counts(metrics.get("accumulated_token_usage"), *TOKEN_COUNTS)]
        earlier = session.token_totals.get(use, [0, 0, 0])
        session.token_totals[use] = totals
        prompt, cached, output = (now - then for now, then in zip(totals, earlier, strict=True))
        if min(prompt, cached, output) < 0 or not (prompt or output):
            continue
        call = Call(model=metrics.get("model_name"), input_tokens=prompt, cached_tokens=cached, output_tokens=output)
        checker(Call)(call)
        if "condenser" in use:
            session.replay.call_without_reply(call)
            continue
        if session.unclaimed_call:
            session.replay.call_without_reply(session.unclaimed_call)
        session.unclaimed_call = call


def _read_result(event: Event) -> Message:
    call_id = identifier(event["tool_call_id"], "`tool_call_id`")
    result = Message(role="tool", tool_call_id=call_id, name=event.get("tool_name"))
    if event["kind"] == "AgentErrorEvent":
        result.content, result.outcome = event["error"], "failed"
    elif event["kind"] == "UserRejectObservation":
        result.content, result.outcome = f"Action rejected: {event['rejection_reason']}", "refused"
    else:
        _fill_from_observation(result, event["observation"], event.get("extended_content") or [])
    return result


def _fill_from_observation(result: Message, observation: Event, extended_content: list[Any]) -> None:
    content = observation["content"] if "content" in observation else observation["output"]
    parts = _read_parts(content if type(content) is list else [content])
    if "command" in observation and "exit_code" in observation and observation.get("metadata"):
        output, _ = content_columns(parts)
        parts = [shell_report(output or "", observation["metadata"])]
    if observation.get("is_error"):
        parts.insert(0, _ERROR_HEADER)
    if screenshot := observation.get("screenshot_data"):
        media_type = "image/jpeg" if expect(screenshot, str, "`screenshot_data`").startswith("/9j/") else "image/png"
        parts.append(Image.from_base64(media_type, screenshot))
    result.set_content([*parts, *_read_parts(extended_content)])
    result.content = result.content or ""
    # -1 stands for a command that is still running, or never ran.
    if integer(observation.get("exit_code")) not in (None, 0, -1):
        result.outcome = "nonzero"
    else:
        result.outcome = "failed" if observation.get("is_error") or observation.get("error") else "ok"


def _read_parts(content: list[Any]) -> list[Part]:
    """Reads the SDK's text and image blocks. Any other block stays as it is."""
    parts: list[Part] = []
    for block in filter(None, content):
        if type(block) is str:
            parts.append(block)
        elif "image_urls" in expect(block, dict, "a content part"):
            parts += map(Image, block["image_urls"])
        else:
            parts.append(expect(block["text"], str, "a part's `text`") if "text" in block else block)
    return parts
