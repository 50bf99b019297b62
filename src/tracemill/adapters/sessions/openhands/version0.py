"""The events of OpenHands 0.x: actions, which carry the model's response, and observations."""

import re

from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.records import expect, identifier
from tracemill.adapters.sessions.openhands.session import Event, Session, shell_report, whole
from tracemill.adapters.sessions.session_log import injected
from tracemill.folder.schema.columns import ToolCall
from tracemill.folder.schema.tables import Call, Message
from tracemill.model.jsontext import dumps
from tracemill.providers.messages import split_content, tools_text
from tracemill.providers.responses import read_replies, read_usage

_UNSENT = frozenset(
    "null change_agent_state agent_state_changed recall initialize start condensation_request loop_detection "
    "loop_recovery".split()
)
_PARSED = "actions that were logged without the model's responses"
_MADE_UP_ID = re.compile(r"toolu_\d{2,4}")
_INLINE_IMAGE = re.compile(r"^.*!\[image\]\(data:image/png;base64,.*$", re.MULTILINE)


def read_event(session: Session, event: Event) -> str | None:
    kind = event.get("action") or event.get("observation")
    body = expect(event.get("args") or event.get("extras"), dict, "an event's `args` or `extras`")
    if session.delegating and event.get("observation") != "delegate":
        return "an event of a delegate, whose prompts are not logged"
    session.delegating = event.get("action") == "delegate"
    if event.get("observation") == "recall" and (text := _recalled(body)):
        session.log.add(whole(event.get("id")), [injected(text)], epoch_seconds(event.get("timestamp")))
        return None
    if kind is None or kind in _UNSENT or body.get("hidden"):
        if (
            kind == "change_agent_state"
            and event.get("source") == "user"
            and body["agent_state"] in ("paused", "stopped")
        ):
            session.log.interrupt()
        return f"not a message: {kind or event.get('type')!s:.60}"
    key, timestamp = whole(event.get("id")), epoch_seconds(event.get("timestamp"))
    if "action" not in event:
        session.log.add(key, [_observation(session, event, body)], timestamp)
    elif kind == "condensation":
        first, last = (whole(body.get(f"forgotten_events_{end}_id")) for end in ("start", "end"))
        ids = (at for at, _ in session.log.context() if type(at) is int and last and (first or 0) <= at <= last)
        session.condense(set(map(whole, body.get("forgotten_event_ids") or ids)), body.get("summary"))
    elif kind == "system":
        session.declare(tools_text(body.get("tools")))
        session.log.add(key, [Message(role="system", content=body["content"])], timestamp)
    elif event.get("tool_call_metadata"):
        _read_response(session, event, timestamp)
    elif kind == "message":
        images = [
            {"type": "image_url", "image_url": url} for url in body.get("image_urls") or body.get("images_urls") or ()
        ]
        content, parts = split_content([body["content"], *images])
        is_reply = event.get("source") == "agent" or ("source" not in event and body.get("wait_for_response"))
        message = Message(role="assistant" if is_reply else "user", content=content, parts=parts, timestamp=timestamp)
        if is_reply:
            session.add_reply(key, message, Call(), None)
        else:
            session.log.add(key, [message])
    elif event.get("source") in ("user", "environment"):
        if kind != "run" or event["source"] != "user":
            return f"an action that is not the model's: {kind!s:.60}"
        session.log.add(key, [injected(f"User executed the command:\n{body['command']}")], timestamp)
    else:
        arguments = dumps({name: value for name, value in body.items() if name != "thought"})
        call = ToolCall(f"event-{key}", expect(kind, str, "`action`"), arguments)
        session.log.lose(_PARSED)
        session.add_reply(key, Message(role="assistant", content=body.get("thought"), tool_calls=[call]), Call(), key)
    return None


def _recalled(extras: Event) -> str:
    """The instructions that a recall adds to the prompt, in the tags that OpenHands puts around them."""
    texts = [("REPOSITORY_INSTRUCTIONS", extras.get("repo_instructions"))]
    texts += [("CONVERSATION_INSTRUCTIONS", extras.get("conversation_instructions"))]
    texts += [("EXTRA_INFO", each.get("content")) for each in extras.get("microagent_knowledge") or ()]
    return "\n\n".join(f"<{tag}>\n{text}\n</{tag}>" for tag, text in texts if text)


def _read_response(session: Session, event: Event, timestamp: float | None) -> None:
    """Each call of a response repeats all of it. Some servers give every response one id."""
    metadata = event["tool_call_metadata"]
    response = expect(metadata["model_response"], dict, "`model_response`")
    call = read_usage(response)
    first = read_replies(response, call.output_tokens)[0]
    reply, call.finish_reason = first.message, first.finish_reason
    seen = response.get("id"), response.get("created"), reply.tool_calls, call.input_tokens
    if seen != session.response:
        call.model, reply.timestamp = response.get("model"), timestamp
        session.add_reply(whole(event.get("id")), reply, call, seen)
    if event["action"] == "finish":
        # If the user goes on, `finish` is sent back as its text alone.
        session.log.stand_in = Message(role="assistant", content=reply.content or "")
    if _MADE_UP_ID.fullmatch(str(metadata.get("tool_call_id"))):
        session.log.trace.extra = '{"calls_parsed_from_text":true}'


def _observation(session: Session, event: Event, extras: Event) -> Message:
    kind, metadata = event["observation"], event.get("tool_call_metadata")
    text = expect(extras.get("formatted_output_and_error") or event["content"], str, "`content`")
    details = expect(extras.get("metadata"), dict, "`metadata`") or {"exit_code": extras.get("exit_code")}
    cause, code = whole(event.get("cause")), whole(details.get("exit_code"))
    is_parsed = cause is not None and cause == session.response
    if kind == "run":
        text = shell_report(text, details)
        text = text if metadata or is_parsed else f"\nObserved result of command executed by user:\n{text}"
    elif kind == "run_ipython" and "base64," in text:
        text = _INLINE_IMAGE.sub("![image](data:image/png;base64, ...) already displayed to user", text)
    elif kind == "delegate":
        text = (extras.get("outputs") or {}).get("content", text)
    if len(text) > session.longest_result > 0 and kind not in ("read", "browse"):
        half = session.longest_result // 2
        text = f"{text[:half]}\n[... Observation truncated due to length ...]\n{text[-half:]}"
    if kind == "error":
        text += "\n[Error occurred in processing last action]"
    elif kind == "user_rejected":
        text = f"OBSERVATION:\n{text}\n[Last action has been rejected by the user]"
    if not metadata and not is_parsed:
        return injected(text)
    metadata = metadata or {"tool_call_id": f"event-{cause}"}
    result = Message(role="tool", content=text, name=metadata.get("function_name"), outcome="ok")
    result.tool_call_id = identifier(metadata["tool_call_id"], "`tool_call_id`")
    if kind == "user_rejected":
        result.outcome = "refused"
    elif kind == "error" or extras.get("error") or (kind in ("read", "edit") and text.startswith("ERROR:")):
        result.outcome = "failed"
    elif kind == "run" and code != 0:
        # -1 stands for a command that is still running.
        result.outcome = None if code in (None, -1) else "nonzero"
    return result
