"""The events of the OpenHands SDK, which say what they are in `kind`."""

from typing import Any

from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.records import expect, identifier
from tracemill.adapters.sessions.openhands.session import Event, Session, shell_report, whole
from tracemill.adapters.sessions.sessions import INJECTED, checked, token_counts
from tracemill.errors import BadRecord
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message
from tracemill.providers.messages import split_content, to_messages, to_tool_call, tools_text

_ERROR_HEADER = "[An error occurred during execution.]\n"
_RESULTS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")


def read_event(session: Session, event: Event) -> str | None:
    log, key = session.log, identifier(event.get("id"), "`id`")
    if (parent := identifier(event.get("parent_id"), "`parent_id`")) in session.positions:
        log.rewind(session.positions[parent])
    reason = _read(session, event, key)
    session.positions[key or ""] = log.position
    return reason


def _read(session: Session, event: Event, key: str | None) -> str | None:
    log, kind, timestamp = session.log, event["kind"], epoch_seconds(event.get("timestamp"))
    if kind == "SystemPromptEvent":
        tools = expect(event.get("tools"), list, "`tools`")
        # Newer versions log a tool's class in place of its schema.
        session.declare(tools_text(tools) if all("function" in tool for tool in tools) else None)
        text = split_content(_blocks([event["system_prompt"], event.get("dynamic_context")]))[0]
        log.add(key, [Message(role="system", content=text)], timestamp)
    elif kind == "MessageEvent":
        logged = event["llm_message"]
        content = _blocks([*logged["content"], *(event.get("extended_content") or ())])
        said = {"role": logged["role"], "content": content, "tool_calls": logged.get("tool_calls")}
        (message,) = checked(to_messages(said), timestamp)
        if message.role == "assistant" and event["source"] == "agent":
            _add_reply(session, event, key, message, logged)
        else:
            message.extra = INJECTED if message.role == "user" and event["source"] != "user" else None
            log.add(key, [message])
    elif kind == "ActionEvent":
        call, tip = to_tool_call(event["tool_call"]), log.position.tip
        is_open = tip and tip is session.open_at and (tip.message is session.reply or not event.get("thought"))
        if is_open and event["llm_response_id"] == session.response:
            session.reply.tool_calls = [*(session.reply.tool_calls or ()), call]
            log.trace.submitted = log.trace.submitted or call.name == "finish"
        else:
            text, parts = split_content(_blocks(event.get("thought") or []))
            reply = Message(role="assistant", content=text, parts=parts, tool_calls=[call], timestamp=timestamp)
            _add_reply(session, event, key, reply, event)
    elif kind in _RESULTS:
        # A call that is not valid gets its error at once, ahead of the reply's other calls.
        stays_open = kind == "AgentErrorEvent" and log.position.tip is session.open_at
        log.add(key, [_result(event)], timestamp)
        session.open_at = log.position.tip if stays_open else None
    elif kind == "Condensation":
        session.condense(set(event.get("forgotten_event_ids") or ()), event.get("summary"))
    elif kind == "ConversationStateUpdateEvent" and event.get("key") == "stats" and not session.usages:
        _read_totals(session, event["value"]["usage_to_metrics"])
    elif event.keys() & {"llm_message", "tool_call", "tool_call_id", "observation"}:
        raise BadRecord(f"an event of the unknown kind {kind!r:.60} holds a message")
    else:
        if kind in ("PauseEvent", "InterruptEvent"):
            log.interrupt()
        return f"not a message: {kind!s:.60}"
    return None


def _add_reply(session: Session, event: Event, key: str | None, reply: Message, holder: Event) -> None:
    thoughts = (block.get("thinking") for block in holder.get("thinking_blocks") or ())
    summary = (holder.get("responses_reasoning_item") or {}).get("summary") or ()
    reasoning = holder.get("reasoning_content") or "\n".join(filter(None, [*thoughts, *summary]))
    # Some servers give the reasoning and also leave it in the text.
    reply.reasoning = reasoning if reasoning and f"<think>{reasoning}" not in (reply.content or "") else None
    if reply.reasoning and any(text and text in reply.reasoning for text in summary):
        reply.summarised = True
    response = identifier(event.get("llm_response_id"), "`llm_response_id`")
    call = session.usages.pop(response, None) or session.unclaimed or Call()
    session.add_reply(key, reply, call, response)
    session.unclaimed = None


def _read_totals(session: Session, by_model: Event) -> None:
    """The totals move just before the reply that moved them."""
    for name, metrics in by_model.items():
        usage = metrics.get("accumulated_token_usage")
        counts = [
            count or 0 for count in token_counts(usage, "prompt_tokens", "cache_read_tokens", "completion_tokens")
        ]
        prompt, cached, output = (
            now - then for now, then in zip(counts, session.totals.get(name, [0] * 3), strict=True)
        )
        session.totals[name] = counts
        if min(prompt, cached, output) < 0 or not (prompt or output):
            continue
        call = Call(model=metrics.get("model_name"), input_tokens=prompt, cached_tokens=cached, output_tokens=output)
        checker(Call)(call)
        if "condenser" in name:
            session.log.call_without_reply(call)
        else:
            if session.unclaimed:
                session.log.call_without_reply(session.unclaimed)
            session.unclaimed = call


def _result(event: Event) -> Message:
    result = Message(role="tool", name=event.get("tool_name"))
    result.tool_call_id = identifier(event["tool_call_id"], "`tool_call_id`")
    if event["kind"] == "AgentErrorEvent":
        result.content, result.outcome = event["error"], "failed"
    elif event["kind"] == "UserRejectObservation":
        result.content, result.outcome = f"Action rejected: {event['rejection_reason']}", "refused"
    else:
        seen = event["observation"]
        content = seen["content"] if "content" in seen else seen["output"]
        blocks = _blocks(content if type(content) is list else [content])
        details = seen.get("metadata") if "command" in seen and "exit_code" in seen else None
        if details:
            blocks = [shell_report(split_content(blocks)[0] or "", details)]
        failed = seen.get("is_error") or seen.get("error")
        text, result.parts = split_content([*blocks, *_blocks(event.get("extended_content") or [])])
        result.content = (_ERROR_HEADER if seen.get("is_error") else "") + (text or "")
        result.outcome = "failed" if failed else "ok" if whole(seen.get("exit_code")) in (None, 0, -1) else "nonzero"
    return result


def _blocks(content: list[Any]) -> list[Any]:
    blocks: list[Any] = []
    for block in filter(None, content):
        if type(block) is dict and "image_urls" in block:
            blocks += [{"type": "image_url", "image_url": url} for url in block["image_urls"]]
        else:
            blocks.append(block["text"] if type(block) is dict and "text" in block else block)
    return blocks
