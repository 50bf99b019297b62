"""Reads the events of OpenHands 0.x: actions, which carry the model's response, and observations."""

import re

from tracemill.adapters.sessions.messages import injected
from tracemill.adapters.sessions.openhands.session import Event, Session, integer, shell_report
from tracemill.folder.schema.tables import Call, Message
from tracemill.model.fields import expect, identifier
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import dumps
from tracemill.model.message import Image, Outcome, ToolCall, new_message
from tracemill.model.times import epoch_seconds
from tracemill.providers.responses import read_replies
from tracemill.providers.tools import tools_text
from tracemill.providers.usage import read_usage

_NOT_SENT = frozenset(
    "null change_agent_state agent_state_changed recall initialize start condensation_request loop_detection "
    "loop_recovery".split()
)
# The ids that OpenHands gives to calls which it parsed from the model's text.
_MADE_UP_ID = re.compile(r"toolu_\d{2,4}")
_INLINE_IMAGE = re.compile(r"^.*!\[image\]\(data:image/png;base64,.*$", re.MULTILINE)


def read_event(session: Session, event: Event) -> str | None:
    """Adds an event to the session, or returns why it is no part of the conversation."""
    replay = session.replay
    kind = event.get("action") or event.get("observation")
    body = expect(event.get("args") or event.get("extras"), dict, "an event's `args` or `extras`")
    key, timestamp = integer(event.get("id")), epoch_seconds(event.get("timestamp"))
    if session.is_delegating and event.get("observation") != "delegate":
        return "an event of a delegate, whose prompts are not logged"
    session.is_delegating = event.get("action") == "delegate"
    if event.get("observation") == "recall" and (text := _recalled_text(body)):
        replay.add(key, [injected(text)], timestamp)
    elif kind is None or kind in _NOT_SENT or body.get("hidden"):
        is_users_change = kind == "change_agent_state" and event.get("source") == "user"
        if is_users_change and body["agent_state"] in ("paused", "stopped"):
            replay.interrupt()
        return f"not a message: {kind or event.get('type')!s:.60}"
    elif "action" not in event:
        replay.add(key, [_read_observation(session, event, body)], timestamp)
    elif kind == "condensation":
        session.condense(_forgotten_ids(session, body), body.get("summary"))
    elif kind == "system":
        session.declare_tools(tools_text(body.get("tools")))
        replay.add(key, [Message(role="system", content=body["content"])], timestamp)
    elif event.get("tool_call_metadata"):
        _read_response(session, event, key, timestamp)
    elif kind == "message":
        _read_message(session, event, body, key, timestamp)
    elif kind == "run" and event.get("source") == "user":
        replay.add(key, [injected(f"User executed the command:\n{body['command']}")], timestamp)
    elif event.get("source") in ("user", "environment"):
        return f"an action that is not the model's: {kind!s:.60}"
    else:
        _read_parsed_action(session, expect(kind, str, "`action`"), body, key)
    return None


def _recalled_text(extras: Event) -> str:
    """Returns the instructions that a recall adds to the prompt, in the tags that OpenHands puts around them."""
    texts = [
        ("REPOSITORY_INSTRUCTIONS", extras.get("repo_instructions")),
        ("CONVERSATION_INSTRUCTIONS", extras.get("conversation_instructions")),
        *(("EXTRA_INFO", each.get("content")) for each in extras.get("microagent_knowledge") or ()),
    ]
    return "\n\n".join(f"<{tag}>\n{text}\n</{tag}>" for tag, text in texts if text)


def _forgotten_ids(session: Session, args: Event) -> set[int | None]:
    """Returns the ids of the events that a condensation drops. They are listed, or given by their two ends."""
    if listed := args.get("forgotten_event_ids"):
        return set(map(integer, listed))
    first = integer(args.get("forgotten_events_start_id")) or 0
    last = integer(args.get("forgotten_events_end_id"))
    return {key for key, _ in session.replay.keyed_messages() if type(key) is int and last and first <= key <= last}


def _read_message(session: Session, event: Event, args: Event, key: int | None, timestamp: float | None) -> None:
    images = map(Image, args.get("image_urls") or args.get("images_urls") or ())
    parts = [expect(args["content"], str, "`content`"), *images]
    # The oldest logs name no source.
    if event.get("source") == "agent" or ("source" not in event and args.get("wait_for_response")):
        session.add_reply(key, new_message("assistant", parts, timestamp=timestamp), Call(), None)
    else:
        session.replay.add(key, [new_message("user", parts)], timestamp)


def _read_response(session: Session, event: Event, key: int | None, timestamp: float | None) -> None:
    """Reads the model's response from an action, unless the last action held the same one."""
    metadata = event["tool_call_metadata"]
    response = expect(metadata["model_response"], dict, "`model_response`")
    call = read_usage(response)
    first = read_replies(response, call.output_tokens)[0]
    reply = first.message
    # Some servers give every response one id.
    fingerprint = response.get("id"), response.get("created"), reply.tool_calls, call.input_tokens
    if fingerprint != session.last_response:
        call.model, call.finish_reason = response.get("model"), first.finish_reason
        reply.timestamp = timestamp
        session.add_reply(key, reply, call, fingerprint)
    if event["action"] == "finish":
        # If the user goes on, `finish` is sent back as its text alone.
        session.replay.stand_in = Message(role="assistant", content=reply.content or "")
    if _MADE_UP_ID.fullmatch(str(metadata.get("tool_call_id"))):
        session.trace.extra = '{"calls_parsed_from_text":true}'


def _read_parsed_action(session: Session, name: str, args: Event, key: int | None) -> None:
    """Stores an action that is logged without the text that it was parsed from, as a reply that is not trained."""
    arguments = dumps({argument: value for argument, value in args.items() if argument != "thought"})
    call = ToolCall(f"event-{key}", name, arguments)
    session.replay.mark_gap(Gap.PARSED_ACTIONS)
    session.add_reply(key, Message(role="assistant", content=args.get("thought"), tool_calls=[call]), Call(), key)


def _read_observation(session: Session, event: Event, extras: Event) -> Message:
    """Returns an observation as a tool result, or as a user message if it answers no call."""
    kind, metadata = event["observation"], event.get("tool_call_metadata")
    cause = integer(event.get("cause"))
    if not metadata and cause is not None and cause == session.last_response:
        metadata = {"tool_call_id": f"event-{cause}"}
    details = expect(extras.get("metadata"), dict, "`metadata`") or {"exit_code": extras.get("exit_code")}
    text = expect(extras.get("formatted_output_and_error") or event["content"], str, "`content`")
    if kind == "run":
        text = shell_report(text, details)
        if not metadata:
            text = f"\nObserved result of command executed by user:\n{text}"
    text = _as_sent(kind, text, extras, session.longest_result)
    if not metadata:
        return injected(text)
    return Message(
        role="tool",
        content=text,
        tool_call_id=identifier(metadata["tool_call_id"], "`tool_call_id`"),
        name=metadata.get("function_name"),
        outcome=_outcome(kind, text, extras, integer(details.get("exit_code"))),
    )


def _as_sent(kind: str, text: str, extras: Event, longest: int) -> str:
    """Returns an observation's text as OpenHands shortens and labels it for the model."""
    if kind == "run_ipython" and "base64," in text:
        text = _INLINE_IMAGE.sub("![image](data:image/png;base64, ...) already displayed to user", text)
    elif kind == "delegate":
        text = (extras.get("outputs") or {}).get("content", text)
    if len(text) > longest > 0 and kind not in ("read", "browse"):
        half = longest // 2
        text = f"{text[:half]}\n[... Observation truncated due to length ...]\n{text[-half:]}"
    if kind == "error":
        return text + "\n[Error occurred in processing last action]"
    if kind == "user_rejected":
        return f"OBSERVATION:\n{text}\n[Last action has been rejected by the user]"
    return text


def _outcome(kind: str, text: str, extras: Event, exit_code: int | None) -> Outcome | None:
    if kind == "user_rejected":
        return "refused"
    if kind == "error" or extras.get("error") or (kind in ("read", "edit") and text.startswith("ERROR:")):
        return "failed"
    if kind != "run" or exit_code == 0:
        return "ok"
    # -1 stands for a command that is still running.
    return None if exit_code in (None, -1) else "nonzero"
