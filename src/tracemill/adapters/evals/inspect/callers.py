"""Who made each model call of a sample: the agent under test, a subagent, a grader or some other helper."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, cast

from tracemill.adapters.records import expect

Event = dict[str, Any]

# In a scorer a model grades, and in a tool or a handoff it works for the agent.
_SCOPES = {"scorer": "scorer", "scorers": "scorer", "tool": "subagent", "handoff": "subagent"}


class Scope(NamedTuple):
    kind: str = "agent"
    name: str | None = None
    id: str | None = None


class Caller(NamedTuple):
    kind: Literal["policy", "subagent", "helper"]
    name: str
    model: str | None
    # Tells apart two uses of one subagent.
    span: str | None = None


POLICY = "agent"


def calls_by_caller(events: list[Event], model: str | None) -> dict[Caller, list[Event]]:
    calls = list(_model_events(events, Scope(), {}))
    # The evaluated model is the policy. A task that uses only other models, or only roles, has the first of them.
    voices = [(event.get("role"), event.get("model")) for event, scope in calls if _kind(event, scope) == "agent"]
    policy = min(voices, key=lambda voice: (voice[0] is not None, voice[1] != model), default=(None, model))
    found = defaultdict(list)
    for event, scope in calls:
        kind, role, called = _kind(event, scope), event.get("role"), event.get("model")
        if kind == "agent" and (role, called) == policy:
            caller = Caller("policy", POLICY, called)
        elif kind == "subagent" and (role, called) == policy:
            caller = Caller("subagent", scope.name or kind, called, scope.id)
        else:
            caller = Caller("helper", role or (kind if kind != "agent" else "helper"), called)
        found[caller].append(event)
    return found


def _kind(event: Event, scope: Scope) -> str:
    """Newer logs give a call's `origin`, which is `agent` for subagents too."""
    origin = event.get("origin")
    if scope.kind != "scorer" and origin not in (None, "agent"):
        return cast(str, expect(origin, str, "`origin`"))
    return "scorer" if event.get("role") == "grader" else scope.kind


def _model_events(events: list[Event], outer: Scope, spans: dict[Any, Scope]) -> Iterator[tuple[Event, Scope]]:
    """Newer logs put events in spans. Older ones mark where a scorer begins and ends, and nest a tool's events."""
    current = outer
    for event in events:
        kind = expect(event, dict, "an event").get("event")
        if kind == "span_begin":
            around = spans.get(event.get("parent_id"), current)
            spans[event["id"]] = _enter(around, event.get("type"), event.get("name"), event["id"])
        elif kind == "step" and event.get("type") == "scorer":
            current = Scope("scorer") if event.get("action") == "begin" else outer
        elif kind == "model":
            yield event, spans.get(event.get("span_id"), current)
        elif kind in ("tool", "subtask") and event.get("events"):
            inner = _enter(current, kind, event.get("function"), event.get("id"))
            yield from _model_events(expect(event["events"], list, "`events`"), inner, spans)


def _enter(around: Scope, kind: Any, name: Any, span: Any) -> Scope:
    return Scope(_SCOPES[kind], name, span) if kind in _SCOPES and around.kind != "scorer" else around
