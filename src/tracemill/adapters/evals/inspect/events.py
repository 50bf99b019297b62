"""Turns a sample's model events into traces. Each event holds the very messages that the model was sent.

The events are first sorted by who called the model: the agent under test, a subagent, a grader or another helper.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, Literal, NamedTuple, cast

from tracemill.adapters.evals.inspect.messages import Transcript
from tracemill.adapters.tree import Context, Opening, Tree, hoist_tools, identity
from tracemill.folder.schema.tables import Call, Trace
from tracemill.model.fields import expect, extra_fields
from tracemill.model.jsontext import dumps_or_none, finite
from tracemill.model.message import last_reply
from tracemill.model.times import epoch_seconds, seconds_between
from tracemill.providers.openai import keep_logprobs
from tracemill.providers.usage import token_counts

Event = dict[str, Any]

# In a scorer a model grades, and in a tool or a handoff it works for the agent.
_SCOPES = {"scorer": "scorer", "scorers": "scorer", "tool": "subagent", "handoff": "subagent"}

# The name of the agent under test.
POLICY = "agent"

_EVENT_KEYS = frozenset("event model input input_refs tools output call timestamp traceback_ansi".split())
_COUNTS = ("input_tokens", "input_tokens_cache_read", "input_tokens_cache_write", "output_tokens")
_USAGE_KEYS = frozenset(("input_tokens", "input_tokens_cache_read", "output_tokens", "total_tokens"))

# Even an empty row takes memory, and a few ranges can name millions.
_ROW_BYTES = 16


class Scope(NamedTuple):
    """The part of a sample in which an event lies: the `agent`, a `subagent` or a `scorer`."""

    kind: str = "agent"
    name: str | None = None
    id: str | None = None


class Caller(NamedTuple):
    """Who made a model call. Each caller gets a trace of its own."""

    kind: Literal["policy", "subagent", "helper"]
    name: str
    model: str | None
    # Tells apart two uses of one subagent.
    span: str | None = None


def calls_by_caller(events: list[Event], model: str | None) -> dict[Caller, list[Event]]:
    """Sorts the model events of a sample by caller. `model` is the one that the log evaluates."""
    calls = list(_model_events(events, Scope(), {}))
    # The evaluated model is the policy. A task that uses only other models, or only roles, has the first of them.
    voices = [
        (event.get("role"), event.get("model")) for event, scope in calls if _kind_of_caller(event, scope) == "agent"
    ]
    policy = min(voices, key=lambda voice: (voice[0] is not None, voice[1] != model), default=(None, model))
    found = defaultdict(list)
    for event, scope in calls:
        kind, role, called = _kind_of_caller(event, scope), event.get("role"), event.get("model")
        if kind == "agent" and (role, called) == policy:
            caller = Caller("policy", POLICY, called)
        elif kind == "subagent" and (role, called) == policy:
            caller = Caller("subagent", scope.name or kind, called, scope.id)
        else:
            caller = Caller("helper", role or (kind if kind != "agent" else "helper"), called)
        found[caller].append(event)
    return found


def _kind_of_caller(event: Event, scope: Scope) -> str:
    """Returns the kind of scope that made a call. Newer logs give an `origin`, `agent` for subagents too."""
    origin = event.get("origin")
    if scope.kind != "scorer" and origin not in (None, "agent"):
        return cast(str, expect(origin, str, "`origin`"))
    return "scorer" if event.get("role") == "grader" else scope.kind


def _model_events(events: list[Event], outer: Scope, spans: dict[Any, Scope]) -> Iterator[tuple[Event, Scope]]:
    """Yields each model event with its scope.

    Newer logs put events in spans. Older ones mark where a scorer begins and ends, and nest a tool's events.
    """
    current = outer
    for event in events:
        kind = expect(event, dict, "an event").get("event")
        if kind == "span_begin":
            around = spans.get(event.get("parent_id"), current)
            spans[event["id"]] = _inner_scope(around, event.get("type"), event.get("name"), event["id"])
        elif kind == "step" and event.get("type") == "scorer":
            current = Scope("scorer") if event.get("action") == "begin" else outer
        elif kind == "model":
            yield event, spans.get(event.get("span_id"), current)
        elif kind in ("tool", "subtask") and event.get("events"):
            inner = _inner_scope(current, kind, event.get("function"), event.get("id"))
            yield from _model_events(expect(event["events"], list, "`events`"), inner, spans)


def _inner_scope(around: Scope, kind: Any, name: Any, span: Any) -> Scope:
    """Returns the scope within a span or a tool. Everything within a scorer is the scorer's."""
    return Scope(_SCOPES[kind], name, span) if kind in _SCOPES and around.kind != "scorer" else around


def events_from_messages(sample: dict[str, Any], model: str | None) -> list[Event]:
    """Returns model events for a sample that was logged without them. They refer to its `messages` as their pool."""
    events: list[Event] = []
    last = None
    for at, message in enumerate(expect(sample.get("messages"), list, "`messages`")):
        if message["role"] == "assistant" and message.get("source") == "generate":
            events.append({"model": model, "input_refs": [[0, at]], "output": {"choices": [{"message": message}]}})
            last = message
    # Only the last call's usage is known.
    output = expect(sample.get("output"), dict, "`output`")
    if events and output.get("choices") and output["choices"][0]["message"] == last:
        events[-1]["output"] = output
    return events


def add_events(trace: Trace, events: list[Event], final: tuple[Any, Any], transcript: Transcript) -> None:
    """Gives a trace the messages and calls of one caller's events.

    `final` is the sample's messages and ranges as it ended, which may hold results that no later call saw.
    """
    tree = Tree()
    contexts = _Contexts(tree, transcript)
    logged_tools, tools = None, None
    # The tools that each opening message was last sent with.
    offered: dict[Hashable, str | None] = {}
    for event in events:
        if event.get("tools") != logged_tools:
            logged_tools = event.get("tools")
            tools = dumps_or_none(transcript.resolved(logged_tools))
        given = event.get("input"), event.get("input_refs")
        offered[_first_message(given, transcript)] = tools
        context = contexts.add(*given, tools)
        output = expect(event.get("output"), dict, "a call's `output`")
        call = _read_call(event, output)
        has_reply = not event.get("pending") and not event.get("error")
        choices = expect(output.get("choices"), list, "`choices`") if has_reply else []
        # Only the first choice is carried on and scored. It goes in last, so that later calls follow it.
        for number, choice in reversed(list(enumerate(choices))):
            rows = transcript.rows(choice["message"])
            for row in rows:
                row.timestamp = epoch_seconds(event.get("completed"))
                row.withdrawn = number > 0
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
    contexts.add(*final, offered.get(_first_message(final, transcript), tools))
    trace.messages = tree.finish()
    hoist_tools(trace, next((message.tools for message in trace.messages if message.tools), None))


def _first_message(given: tuple[Any, Any], transcript: Transcript) -> Hashable:
    """Returns the identity of the first message of a conversation, or None if it is empty."""
    return next(map(identity, transcript.conversation(*given)), None)


def _is_models_own(choice: dict[str, Any], output: dict[str, Any]) -> bool:
    """Checks that a reply is as the model wrote it.

    Inspect turns a refused request into a reply that holds the error, and empties arguments that do not parse.
    """
    was_refused = choice.get("stop_reason") in ("model_length", "content_filter") and not output.get("usage")
    lost_arguments = any(call.get("parse_error") for call in choice["message"].get("tool_calls") or ())
    return not (output.get("error") or was_refused or lost_arguments)


def _read_call(event: Event, output: dict[str, Any]) -> Call:
    """Returns an event's row of `calls`. Inspect's `input_tokens` leaves out cache reads and writes."""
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


class _Contexts:
    """Looks up each call's context in the pool of messages, at the cost of what differs from the call before."""

    def __init__(self, tree: Tree, transcript: Transcript) -> None:
        self._tree, self._transcript = tree, transcript
        # How many of the tree's rows have been counted against the record limit.
        self._counted = 0
        # Of the last call: its spans of the pool, its tools, and the context that ends at each of its rows.
        self._spans: list[range] = []
        self._tools: str | None = None
        self._contexts: list[Context | None] = []

    def add(self, logged: Any, ranges: Any, tools: str | None) -> Context | None:
        """Stores a call's context, and returns it."""
        tree, spans = self._tree, self._transcript.spans(ranges)
        # The model sees the tools first, so other tools make another branch from the root.
        shared = _shared_rows(spans, self._spans) if tools == self._tools else 0
        del self._contexts[shared:]
        self._spans, self._tools = spans, tools
        tree.rewind(self._contexts[-1] if self._contexts else None, Opening(tools=tools))
        for row in self._transcript.conversation(logged, ranges, skip=len(self._contexts)):
            tree.add([row])
            tree.store()
            self._contexts.append(tree.context)
            self.count_new_rows()
        return tree.context

    def count_new_rows(self) -> None:
        """Counts the tree's new rows against the record limit. Each is stored whole, however short its reference."""
        for row in self._tree.messages[self._counted :]:
            texts = [row.content, row.parts, row.reasoning, row.tools, row.extra]
            texts += [call.arguments for call in row.tool_calls or ()]
            self._transcript.count(_ROW_BYTES + sum(len(text) for text in texts if type(text) is str))
        self._counted = len(self._tree.messages)


def _shared_rows(spans: list[range], others: list[range]) -> int:
    """Returns with how many rows two lists of spans are known to begin alike."""
    count = 0
    for span, other in zip(spans, others, strict=False):
        count += min(len(span), len(other)) if span.start == other.start else 0
        if span != other:
            break
    return count
