"""One caller's model events as a trace. Each event holds the very messages that the model was sent."""

from typing import Any

from tracemill.adapters.inspect.callers import Event
from tracemill.adapters.inspect.messages import Transcript
from tracemill.adapters.kit.iso_times import epoch_seconds, seconds_between
from tracemill.adapters.kit.message_tree import MessageTree, hoist_tools
from tracemill.adapters.kit.records import expect, extra_fields
from tracemill.adapters.kit.token_logprobs import keep_logprobs
from tracemill.schema.tables import Call, Message, Trace
from tracemill.text.jsontext import dumps_or_none, finite

_EVENT_KEYS = frozenset("event model input input_refs tools output call timestamp traceback_ansi".split())
_USAGE_KEYS = frozenset(("input_tokens", "input_tokens_cache_read", "output_tokens", "total_tokens"))


def add_events(trace: Trace, events: list[Event], final: list[Message], transcript: Transcript) -> None:
    """`final` is the conversation as the sample ended, which may hold results that no later call saw."""
    tree = MessageTree()
    tools_by_root: dict[int, Any] = {}
    for event in events:
        context = transcript.conversation(event.get("input"), event.get("input_refs"))
        output = expect(event.get("output"), dict, "a call's `output`")
        call = _call(event, output)
        choices = [] if event.get("pending") or event.get("error") else expect(output.get("choices"), list, "`choices`")
        if not choices:
            tree.add_context(context)
        # Only the first choice is carried on and scored. It goes in last, so that later calls follow it.
        for number, choice in reversed(list(enumerate(choices))):
            reply = transcript.message(choice["message"])
            reply.timestamp, reply.withdrawn = epoch_seconds(event.get("completed")), number > 0
            keep_logprobs(reply, expect(choice.get("logprobs"), dict, "`logprobs`").get("content"))
            call.node, call.finish_reason = None, choice.get("stop_reason")
            if _is_models_own(choice, output):
                call.node = tree.add_call(context, reply)
            else:
                tree.add_context([*context, reply])
        if call.node is not None:
            root = _root(tree.messages, call.node)
            tools_by_root[root] = event.get("tools") or tools_by_root.get(root)
        trace.calls.append(call)
    tree.add_context(final)
    trace.messages = tree.messages
    tools = {root: dumps_or_none(transcript.resolved(logged)) for root, logged in tools_by_root.items()}
    for root, own in tools.items():
        trace.messages[root].tools = own
    hoist_tools(trace, next(filter(None, tools.values()), None), [trace.messages[root] for root in tools])


def events_from_messages(sample: dict[str, Any], model: str | None) -> list[Event]:
    """For a sample logged without its model events. Only the last call's usage is known."""
    messages = expect(sample.get("messages"), list, "`messages`")
    events: list[Event] = [
        {"model": model, "input": messages[:at], "output": {"choices": [{"message": message}]}}
        for at, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("source") == "generate"
    ]
    output = expect(sample.get("output"), dict, "`output`")
    if events and output.get("choices") and output["choices"][0]["message"] == messages[len(events[-1]["input"])]:
        events[-1]["output"] = output
    return events


def _is_models_own(choice: dict[str, Any], output: dict[str, Any]) -> bool:
    """Inspect turns a refused request into a reply that holds the error, and empties arguments that do not parse."""
    was_refused = choice.get("stop_reason") in ("model_length", "content_filter") and not output.get("usage")
    lost_arguments = any(call.get("parse_error") for call in choice["message"].get("tool_calls") or ())
    return not (output.get("error") or was_refused or lost_arguments)


def _call(event: Event, output: dict[str, Any]) -> Call:
    """Inspect's `input_tokens` leaves out what was read from or written to a cache."""
    usage = expect(output.get("usage"), dict, "`usage`")
    fresh, cached = usage.get("input_tokens"), usage.get("input_tokens_cache_read")
    seconds = seconds_between(event.get("timestamp"), event.get("completed"))
    return Call(
        model=event.get("model"),
        input_tokens=None if fresh is None else fresh + (cached or 0) + (usage.get("input_tokens_cache_write") or 0),
        cached_tokens=cached,
        output_tokens=usage.get("output_tokens"),
        started_at=epoch_seconds(event.get("timestamp")),
        wall_seconds=finite(output.get("time")) if seconds is None else seconds,
        extra=dumps_or_none(extra_fields(event, _EVENT_KEYS) | extra_fields(usage, _USAGE_KEYS)),
    )


def _root(messages: list[Message], node: int) -> int:
    while (parent := messages[node].parent) is not None:
        node = parent
    return node
