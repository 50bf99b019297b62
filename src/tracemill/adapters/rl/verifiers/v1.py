"""Reads verifiers v1 rows one at a time: episodes from 0.3 on, and the bare traces before them.

`v1_batch.py` reads the same rows in bulk, and calls the public functions here for each field that needs a rule.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tracemill.adapters.base import Unit
from tracemill.adapters.metadata import grouping_in, phase_of, weighted_rewards
from tracemill.adapters.records import Record
from tracemill.adapters.rl.packed import move_arrays_out
from tracemill.adapters.rl.verifiers.nodes import mark_rejected_compactions, read_nodes
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Call, Episode, Phase, Run, Timing, Trace
from tracemill.model.columns import NamedArray
from tracemill.model.fields import expect, extra_fields, identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none, finite
from tracemill.providers.usage import token_count, token_counts
from tracemill.reading.held_out import logged_split

EPISODE_KEYS = frozenset(("id", "task", "ok", "errors", "traces"))
TRACE_KEYS = frozenset("id task tools nodes calls rewards metrics ok dropped stop_condition".split())
_CALL_KEYS = frozenset(("node", "model", "finish_reason", "usage", "time"))
_COUNTS = ("prompt_tokens", "completion_tokens", "cached_input_tokens")
_USAGE_KEYS = frozenset(_COUNTS)
# Older versions call the agent's phase `generation`, which in `timings` means a generation of a population.
_SCOPES = {"generation": "agent"}


def store(row: dict[str, Any], record: Record, unit: Unit, sink: Sink) -> None:
    """Stores one row as an episode, and stores its run."""
    binary = unit.file.kind == "msgpack"
    if "traces" not in row:
        row = wrapped(row)
    logged = [expect(trace, dict, "a trace") for trace in expect(row["traces"], list, "`traces`")]
    first = logged[0] if logged else {}
    arrays: list[NamedArray] = []
    if binary:
        row = move_arrays_out(row | {"traces": None}, "", arrays)
    task = row.get("task")
    if not task:
        task = move_arrays_out(first.get("task"), "task/", []) if binary else first.get("task")
    run_id, run_name, step, phase = place_of(row, first, unit)
    episode_id = identifier(row.get("id"), "`id`") or stable_id(record.path, record.line)
    episode = Episode(
        run_id=run_id,
        episode_id=episode_id,
        group_id=identifier(group_of(row), "`group.id`"),
        task_key=task_key(task),
        task=dumps_or_none(task),
        step=step,
        ok=is_ok(row),
        errors=dumps_or_none(row.get("errors")),
        path=record.path,
        line=record.line,
        arrays=arrays or None,
        extra=dumps_or_none(extra_fields(row, EPISODE_KEYS)),
        traces=[_trace(trace, (episode_id, at), step, binary) for at, trace in enumerate(logged)],
        replaceable=unit.context["stream"],
    )
    held_out = held_out_of(row, first, task)
    for trace in episode.traces:
        trace.phase, trace.family, trace.held_out = phase, episode.task_key, held_out
    run = run_row(run_id, run_name, episode.traces[0].model if logged else None, env_of(row.get("env")), unit)
    sink.episode(episode)
    sink.run(run)


def _trace(logged: dict[str, Any], place: tuple[str, int], step: int | None, binary: bool) -> Trace:
    """Reads one trace. `place` is its episode's id and its position there, which name it if it has no id."""
    nodes = expect(logged.get("nodes"), list, "`nodes`")
    messages = read_nodes(nodes, binary)
    mark_rejected_compactions(nodes, messages)
    arrays: list[NamedArray] = []
    if binary:
        logged = move_arrays_out(logged | {"nodes": None}, "", arrays)
    calls = [read_call(expect(call, dict, "a call")) for call in logged_calls(logged, nodes)]
    agent = expect(logged.get("agent"), dict, "`agent`")
    model = expect(agent.get("config"), dict, "`agent.config`").get("model") or agent.get("model")
    reward, rewards = weighted_rewards(logged.get("rewards"))
    stop = logged.get("stop_condition")
    answered = [call for call in calls if call.node is not None]
    return Trace(
        trace_id=identifier(logged.get("id"), "a trace's `id`") or stable_id(*place),
        agent=agent.get("name"),
        model=model or next((call.model for call in calls if call.model), None),
        reward=reward,
        rewards=rewards,
        advantage=advantage_of(logged),
        metrics=dumps_or_none(logged.get("metrics")),
        ok=is_ok(logged),
        trainable=agent.get("trainable", True),
        dropped=logged.get("dropped"),
        truncated=hit_a_limit(stop) or bool(answered and answered[-1].finish_reason == "length"),
        stop_condition=stop,
        temperature=temperature(logged.get("calls") or ()),
        submitted=submitted(stop),
        task=dumps_or_none(logged.get("task")),
        tools=dumps_or_none(expect(logged.get("tools"), list, "`tools`")),
        arrays=arrays or None,
        extra=dumps_or_none(extra_fields(logged, TRACE_KEYS)),
        messages=messages,
        calls=calls,
        timings=phases(logged.get("timing"), agent.get("name"), step),
    )


def wrapped(trace: dict[str, Any]) -> dict[str, Any]:
    """Returns the episode that a bare trace stands for."""
    info = trace["info"] if type(trace.get("info")) is dict else {}
    return {
        "id": trace.get("episode_id") or trace.get("id"),
        "env": trace.get("env_name") or info.get("env_name"),
        "group": trace.get("group_id") or info.get("group_id"),
        "ok": is_ok(trace),
        "traces": [trace],
    }


def place_of(row: dict[str, Any], first: dict[str, Any], unit: Unit) -> tuple[str, str, int | None, Phase | None]:
    """Returns the id and name of the run, the step and the phase. `first` is the episode's first trace."""
    folder = unit.context["folder"]
    run = expect(row.get("run") or first.get("run"), dict, "`run`")
    work = expect(run.get("work"), dict, "`run.work`")
    logged_place = grouping_in(row, first)
    steps = (work.get("step"), run.get("step"), unit.context["step"], logged_place.step)
    step = token_count(next((step for step in steps if step is not None), None), "step")
    phase = phase_of(work.get("type") or first.get("kind") or unit.context["phase"]) or logged_place.phase
    # A plain evaluation also calls itself `eval`, but is no part of a training run.
    if not phase and (step is not None or run.get("type") == "train"):
        phase = phase_of(run.get("type"))
    name = expect(run.get("name") or folder.rpartition("/")[2], str, "`run.name`")
    return identifier(run.get("id"), "`run.id`") or folder_run_id(folder), name, step, phase


@lru_cache(64)
def folder_run_id(folder: str) -> str:
    """Returns the id of a run that only its folder names."""
    return stable_id("verifiers", folder)


def run_row(run_id: str, name: str, model: str | None, env: str | None, unit: Unit) -> Run:
    return Run(run_id=run_id, format="verifiers", name=name, path=unit.context["folder"], model=model, task=env)


def env_of(env: Any) -> str | None:
    """Returns the environment's name."""
    if type(env) is dict:
        env = env.get("name") or env.get("id")
    return identifier(env, "`env`")


def group_of(row: dict[str, Any]) -> Any:
    """Returns the id of an episode's group as it was logged."""
    group = row.get("group") or row.get("group_id")
    return group.get("id") if type(group) is dict else group


def task_key(task: Any) -> str | None:
    """Returns the task's own key, or else a hash of it."""
    if not task:
        return None
    logged = expect(task, dict, "`task`").get("key") or task.get("hash")
    return identifier(logged, "`task.key`") or stable_id(task)


def held_out_of(row: dict[str, Any], first: dict[str, Any], task: Any) -> str | None:
    """Returns the held-out split that the episode, its first trace or its task's data names."""
    return logged_split(row, first, task.get("data") if type(task) is dict else None)


def is_ok(logged: dict[str, Any]) -> bool:
    """Returns an episode's or trace's `ok`. Where that is not logged, it is ok unless it has errors."""
    return not logged.get("errors") if logged.get("ok") is None else logged["ok"]


def advantage_of(trace: dict[str, Any]) -> float | None:
    """Returns the advantage that the trainer gave a trace."""
    info = trace.get("info")
    return finite(info["advantage"] if type(info) is dict and "advantage" in info else trace.get("advantage"))


def submitted(stop: Any) -> bool | None:
    """Returns True if a stop condition says that the agent handed in its work, and otherwise None."""
    return True if type(stop) is str and (stop == "agent_completed" or stop.endswith("submitted")) else None


def hit_a_limit(stop: Any) -> bool:
    """Returns whether a stop condition names a limit of turns or tokens."""
    return type(stop) is str and (
        stop in ("max_turns", "compaction_failed") or (stop.startswith("max_") and stop.endswith("_tokens"))
    )


def logged_calls(trace: dict[str, Any], nodes: list[Any]) -> Any:
    """Returns a trace's calls. Older versions keep them on the sampled nodes."""
    if "calls" in trace:
        return expect(trace["calls"], list, "`calls`")
    return [
        {"node": number, "usage": node.get("usage"), "finish_reason": node.get("finish_reason")}
        for number, node in enumerate(nodes)
        if node.get("sampled")
    ]


def read_call(logged: dict[str, Any]) -> Call:
    """Reads one call. Its `prompt_tokens` leaves out the cached ones."""
    call = Call(node=logged.get("node"), model=logged.get("model"), finish_reason=logged.get("finish_reason"))
    extra = extra_fields(logged, _CALL_KEYS)
    if "time" in logged:
        call.started_at, call.wall_seconds = span(logged["time"])
    if usage := expect(logged.get("usage"), dict, "`usage`"):
        fresh, call.output_tokens, call.cached_tokens = token_counts(usage, *_COUNTS)
        call.input_tokens = None if fresh is None else fresh + (call.cached_tokens or 0)
        if rest := extra_fields(usage, _USAGE_KEYS):
            extra["usage"] = rest
    call.extra = dumps_or_none(extra)
    return call


def temperature(calls: Any) -> float | None:
    """Returns the temperature, if all the calls had the same."""
    settings = (call.get("sampling") for call in calls)
    found = {finite(each.get("temperature")) if type(each) is dict else None for each in settings}
    return found.pop() if len(found) == 1 else None


def phases(timing: Any, agent: str | None, step: int | None) -> list[Timing]:
    """Returns the outermost spans of a rollout, so that they add up. The others stay in `calls` and `extra`."""
    if type(timing) is not dict:
        return []
    spans = {}
    for name, logged in timing.items():
        start, seconds = span(logged)
        if start is not None and seconds is not None:
            spans[name] = start, start + seconds
    lengths = {name: end - start for name, (start, end) in spans.items() if not _is_nested(start, end, spans.values())}
    for name in ("generation", "scoring"):
        if name not in spans and (milliseconds := finite(timing.get(f"{name}_ms"))) is not None:
            lengths[name] = milliseconds / 1000
    return [
        Timing(
            scope=_SCOPES.get(name, name),
            side=agent,
            generation=step,
            started_at=spans[name][0] if name in spans else None,
            wall_seconds=seconds,
        )
        for name, seconds in lengths.items()
    ]


def _is_nested(start: float, end: float, spans: Iterable[tuple[float, float]]) -> bool:
    """Returns whether a span lies inside a longer one."""
    return any(first <= start < last and end <= last and last - first > end - start for first, last in spans)


def span(logged: Any) -> tuple[float | None, float | None]:
    """Returns when a span began and how long it took. verifiers writes 0 for a time that never came."""
    if type(logged) is not dict:
        return None, None
    start = finite(logged.get("start")) or None
    end = finite(logged.get("end"))
    seconds = end - start if start and end and end >= start else None
    return start, seconds
