"""One caller's model events as a trace. Each event holds the very messages that the model was sent."""

from collections.abc import Hashable
from typing import Any

from tracemill.adapters.evals.inspect.callers import Event
from tracemill.adapters.evals.inspect.contexts import Contexts
from tracemill.adapters.evals.inspect.messages import Transcript
from tracemill.adapters.iso_times import epoch_seconds, seconds_between
from tracemill.adapters.records import expect, extra_fields
from tracemill.adapters.tree import hoist_tools, identity
from tracemill.folder.schema.tables import Call, Trace
from tracemill.model.jsontext import dumps_or_none, finite
from tracemill.providers.messages import last_reply
from tracemill.providers.openai import keep_logprobs
from tracemill.providers.usage import token_counts

_EVENT_KEYS = frozenset("event model input input_refs tools output call timestamp traceback_ansi".split())
_COUNTS = ("input_tokens", "input_tokens_cache_read", "input_tokens_cache_write", "output_tokens")
_USAGE_KEYS = frozenset(("input_tokens", "input_tokens_cache_read", "output_tokens", "total_tokens"))


def add_events(trace: Trace, events: list[Event], final: tuple[Any, Any], transcript: Transcript) -> None:
    """`final` is the messages or ranges as the sample ended, which may hold results that no later call saw."""
    contexts = Contexts(transcript)
    tree = contexts.tree
    # The model sees the tools first, so other tools make another branch from the root.
    logged_tools, tools = None, None
    # The tools that each opening message was last sent with.
    offered: dict[Hashable, str | None] = {}
    for event in events:
        if event.get("tools") != logged_tools:
            logged_tools = event.get("tools")
            tools = dumps_or_none(transcript.resolved(logged_tools))
        given = event.get("input"), event.get("input_refs")
        offered[_opening(given, transcript)] = tools
        context = contexts.add(*given, tools)
        output = expect(event.get("output"), dict, "a call's `output`")
        call = _call(event, output)
        choices = [] if event.get("pending") or event.get("error") else expect(output.get("choices"), list, "`choices`")
        # Only the first choice is carried on and scored. It goes in last, so that later calls follow it.
        for number, choice in reversed(list(enumerate(choices))):
            rows = transcript.rows(choice["message"])
            for row in rows:
                row.timestamp, row.withdrawn = epoch_seconds(event.get("completed")), number > 0
            keep_logprobs(last_reply(rows), expect(choice.get("logprobs"), dict, "`logprobs`").get("content"))
            call.node, call.finish_reason = None, choice.get("stop_reason")
            tree.rewind(context)
            if _is_models_own(choice, output):
                call.node = tree.reply(rows)
            else:
                tree.add(rows)
                tree.store()
            contexts.count_new_rows()
        trace.calls.append(call)
    contexts.add(*final, offered.get(_opening(final, transcript), tools))
    trace.messages = tree.messages
    hoist_tools(trace, next((message.tools for message in tree.messages if message.tools), None))


def _opening(given: tuple[Any, Any], transcript: Transcript) -> Hashable:
    return next(map(identity, transcript.conversation(*given)), None)


def events_from_messages(sample: dict[str, Any], model: str | None) -> list[Event]:
    """For a sample logged without its model events. They refer to its `messages` as their pool.

    Only the last call's usage is known.
    """
    messages = expect(sample.get("messages"), list, "`messages`")
    events: list[Event] = [
        {"model": model, "input_refs": [[0, at]], "output": {"choices": [{"message": message}]}}
        for at, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("source") == "generate"
    ]
    output = expect(sample.get("output"), dict, "`output`")
    if events and output.get("choices") and output["choices"][0]["message"] == messages[events[-1]["input_refs"][0][1]]:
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
    fresh, cached, written, generated = token_counts(usage, *_COUNTS)
    seconds = seconds_between(event.get("timestamp"), event.get("completed"))
    return Call(
        model=event.get("model"),
        input_tokens=None if fresh is None else fresh + (cached or 0) + (written or 0),
        cached_tokens=cached,
        output_tokens=generated,
        started_at=epoch_seconds(event.get("timestamp")),
        wall_seconds=finite(output.get("time")) if seconds is None else seconds,
        extra=dumps_or_none(extra_fields(event, _EVENT_KEYS) | extra_fields(usage, _USAGE_KEYS)),
    )
