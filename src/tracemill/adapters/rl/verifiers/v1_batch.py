"""Many v1 rows of JSON at once, as columns. The tables are those that `v1.store` gives one row at a time."""

from itertools import chain, repeat
from typing import Any

from tracemill.adapters.base import Unit
from tracemill.adapters.batches import Batch, Objects, columns_of
from tracemill.adapters.metadata import GROUPING_KEYS, weighted_entries
from tracemill.adapters.rl.verifiers import v1
from tracemill.adapters.rl.verifiers.node_columns import node_columns
from tracemill.adapters.rl.verifiers.timing import phases
from tracemill.folder.schema.arrow import Columns
from tracemill.folder.schema.tables import Call, Run, Timing
from tracemill.model.fields import identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_each

_PLACING_KEYS = GROUPING_KEYS | {"run", "kind"}
_BARE_CALL = ("node", "model", "finish_reason")


def to_batch(logged: list[dict[str, Any]], lines: list[int], unit: Unit) -> tuple[Batch, list[Run]]:
    rows = Objects([row if "traces" in row else v1.wrapped(row) for row in logged])
    by_episode, path = rows.lists("traces"), unit.file.path
    traces = Objects(list(chain.from_iterable(by_episode)))
    firsts = [own[0] or {} if own else {} for own in by_episode]
    if _PLACING_KEYS.isdisjoint(rows.keys | traces.keys):
        places = [v1.place_of({}, {}, unit)] * len(lines)
    else:
        places = list(map(v1.place_of, rows.all, firsts, repeat(unit)))
    run_ids, run_names, steps, phase = map(list, zip(*places, strict=True))
    tasks = [task or first.get("task") for task, first in zip(rows["task"], firsts, strict=True)]
    ids = [given or stable_id(path, line) for given, line in zip(_ids(rows["id"]), lines, strict=True)]
    episodes = {
        "run_id": run_ids,
        "episode_id": ids,
        "group_id": _ids(list(map(v1.group_of, rows.all))),
        "task_key": list(map(v1.task_key, tasks)),
        "task": dumps_each(tasks),
        "step": steps,
        "ok": _oks(rows),
        "errors": rows.json("errors"),
        "path": [path] * len(lines),
        "line": lines,
        "extra": rows.extra(v1.EPISODE_KEYS),
    }
    sizes = list(map(len, by_episode))
    owners = [(episode, at) for episode, size in enumerate(sizes) for at in range(size)]
    nodes, calls, call_columns = _nodes_and_calls(traces)
    columns = _trace_columns(traces, calls)
    held_out = list(map(v1.held_out_of, rows.all, firsts, tasks))
    columns |= {
        "trace_id": [given or stable_id(ids[e], at) for given, (e, at) in zip(_ids(traces["id"]), owners, strict=True)],
        "phase": [phase[episode] for episode, _ in owners],
        "family": [episodes["task_key"][episode] for episode, _ in owners],
        "held_out": [held_out[episode] for episode, _ in owners],
        "nodes": list(map(len, nodes)),
    }
    batch = Batch(episodes, columns, node_columns(nodes), call_columns, {}, sizes, list(map(len, calls)))
    if "timing" in traces.keys:
        spans = list(map(phases, traces["timing"], columns["agent"], [steps[episode] for episode, _ in owners]))
        timings = columns_of(Timing, list(chain.from_iterable(spans)))
        batch = batch._replace(timings=timings, timings_per_trace=list(map(len, spans)))
    models = {episode: model for (episode, at), model in zip(owners, columns["model"], strict=True) if not at}
    runs = zip(run_ids, run_names, map(models.get, range(len(lines))), rows.mapped(v1.env_of, "env"), strict=True)
    return batch._replace(replaceable=unit.context["stream"]), [v1.run_row(*run, unit) for run in dict.fromkeys(runs)]


def _ids(logged: list[Any]) -> list[str | None]:
    return [each if type(each) is str and each else identifier(each, "an id") for each in logged]


def _oks(holders: Objects) -> list[Any]:
    return list(map(v1.is_ok, holders.all)) if None in (logged := holders["ok"]) else logged


def _nodes_and_calls(traces: Objects) -> tuple[list[list[Any]], list[list[Any]], Columns]:
    nodes, calls = traces.lists("nodes"), traces.lists("calls")
    if not all(calls):
        calls = list(map(v1.logged_calls, traces.all, nodes))
    every = Objects(list(chain.from_iterable(calls)))
    if every.keys.issubset(_BARE_CALL):
        return nodes, calls, {name: every[name] for name in _BARE_CALL}
    return nodes, calls, columns_of(Call, list(map(v1.read_call, every.all)))


def _trace_columns(traces: Objects, calls: list[list[Any]]) -> Columns:
    agents, every = Objects(traces["agent"]), Objects(list(chain.from_iterable(calls)))
    models = zip(Objects(agents["config"])["model"], agents["model"], calls, strict=True)
    scored = traces.mapped(weighted_entries, "rewards")
    truncated = traces.mapped(v1.hit_a_limit, "stop_condition")
    if "length" in every["finish_reason"]:
        truncated = [hit or _last_reason(own) == "length" for hit, own in zip(truncated, calls, strict=True)]
    columns = {
        "agent": agents["name"],
        "model": [
            configured or named or next(filter(None, (call.get("model") for call in own)), None)
            for configured, named, own in models
        ],
        "reward": [reward for reward, _ in scored],
        "rewards": dumps_each([entries for _, entries in scored]),
        "metrics": traces.json("metrics"),
        "ok": _oks(traces),
        "trainable": agents.get("trainable", True),
        "dropped": traces["dropped"],
        "truncated": truncated,
        "stop_condition": traces["stop_condition"],
        "submitted": traces.mapped(v1.submitted, "stop_condition"),
        "task": traces.json("task"),
        "extra": traces.extra(v1.TRACE_KEYS),
    }
    if traces.keys & {"info", "advantage"}:
        columns["advantage"] = list(map(v1.advantage_of, traces.all))
    if "sampling" in every.keys:
        columns["temperature"] = list(map(v1.temperature, calls))
    if "tools" in traces.keys:
        columns["tools"] = dumps_each(traces.lists("tools"))
    return columns


def _last_reason(calls: list[Any]) -> Any:
    return next((call.get("finish_reason") for call in reversed(calls) if call.get("node") is not None), None)
