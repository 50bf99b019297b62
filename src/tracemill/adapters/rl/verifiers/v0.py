"""Reads verifiers v0 rows, each of which is one rollout with `prompt`, `completion` and `reward`."""

from contextlib import suppress
from typing import Any

from tracemill.adapters.base import Unit
from tracemill.adapters.metadata import GROUPING_KEYS, grouping_in, task_column, weighted_rewards
from tracemill.adapters.records import Record
from tracemill.adapters.rl.packed import move_arrays_out
from tracemill.adapters.rl.verifiers.v1 import folder_run_id, phases
from tracemill.adapters.sink import Sink
from tracemill.adapters.transcripts.endings import note_stop_reasons
from tracemill.adapters.transcripts.turns import masked_turns
from tracemill.adapters.tree import Tree
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Episode, Message, Run, Trace
from tracemill.model.arrays import BOOL, FLOAT32, INT32, vector
from tracemill.model.columns import NamedArray
from tracemill.model.fields import expect, extra_fields, identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none, finite, loads
from tracemill.model.message import Role, chain
from tracemill.model.token_arrays import routing_array
from tracemill.providers.messages import to_conversation
from tracemill.reading import framing

STREAM_TYPES = {
    "prompt_ids": INT32,
    "prompt_mask": BOOL,
    "completion_ids": INT32,
    "completion_mask": BOOL,
    "completion_logprobs": FLOAT32,
}
_TASK_KEYS = ("example_id", "prompt", "answer", "info", "task")
_KNOWN_KEYS = frozenset(
    (*_TASK_KEYS, *"completion reward error is_truncated stop_condition tool_defs metrics trajectory".split())
)
# Before `timing`, a row had these.
_TIME_KEYS = ("generation_ms", "scoring_ms", "total_ms")
# The numbers of a row that no reward function gave.
_NOT_SCORES = _KNOWN_KEYS | GROUPING_KEYS | {*_TIME_KEYS, "id", "advantage", "num_turns", "total_tool_calls"}


def read_metadata(unit: Unit, limit: int) -> dict[str, Any]:
    """Returns the model and the environment from `metadata.json`. The rows are whole without it."""
    if unit.file.kind == "v0" and len(unit.files) > 1:
        with suppress(BadRecord):
            metadata = expect(loads(framing.document(unit.files[1], limit).raw), dict, "metadata")
            return {key: metadata[key] for key in ("model", "env_id") if type(metadata.get(key)) is str}
    return {}


def store(row: dict[str, Any], record: Record, unit: Unit, metadata: dict[str, Any], sink: Sink) -> None:
    """Stores one row as an episode, and stores its run."""
    folder, model = unit.context["folder"], metadata.get("model")
    run_id, rollout_id = folder_run_id(folder), stable_id(record.path, record.line)
    messages, calls = _from_trajectory(row["trajectory"]) if row.get("trajectory") else _from_completion(row)
    for call in calls:
        call.model = model
    arrays: list[NamedArray] = []
    if unit.file.kind == "msgpack":
        row = move_arrays_out(row | {"trajectory": None}, "", arrays)
    metrics = expect(row.get("metrics"), dict, "`metrics`")
    reward, rewards = weighted_rewards({"reward": row["reward"]} | _reward_functions(row, metrics))
    trace = Trace(
        trace_id=rollout_id,
        model=model,
        reward=reward,
        rewards=rewards,
        advantage=finite(row.get("advantage")),
        metrics=dumps_or_none(metrics),
        ok=not row.get("error"),
        stop_condition=row.get("stop_condition"),
        tools=_tools(row),
        arrays=arrays or None,
        extra=dumps_or_none(extra_fields(row, _KNOWN_KEYS.union(metrics))),
        messages=messages,
        calls=calls,
        timings=phases(row.get("timing") or {key: row.get(key) for key in _TIME_KEYS}, None, unit.context["step"]),
    )
    _note_ending(trace, row.get("is_truncated"))

    # The older `id` counts rows as if the rollouts of a prompt were adjacent, and they are not.
    example = identifier(row.get("example_id"), "`example_id`")
    logged = grouping_in(row)
    step = unit.context["step"] if logged.step is None else logged.step
    trace.phase = logged.phase or unit.context["phase"]
    task_key = stable_id(row["prompt"], row.get("answer"))
    # A game opens all its tasks with the same words, so the answer counts too. The system prompt may hold a date.
    trace.family = stable_id(_without_system(row["prompt"]), row.get("answer"))
    evaluation = ["eval"] if trace.phase == "eval" else []
    episode = Episode(
        run_id=run_id,
        episode_id=rollout_id,
        group_id=stable_id(run_id, step, example, task_key, *evaluation),
        task_key=task_key,
        task=task_column({key: row[key] for key in _TASK_KEYS if key in row}),
        step=step,
        ok=trace.ok,
        errors=None if trace.ok else dumps([row["error"]]),
        path=record.path,
        line=record.line,
        traces=[trace],
    )
    logged.apply(episode)
    sink.episode(episode)
    name = folder.rpartition("/")[2]
    sink.run(Run(run_id=run_id, format="verifiers", name=name, path=folder, model=model, task=metadata.get("env_id")))


def _reward_functions(row: dict[str, Any], metrics: dict[str, Any]) -> dict[str, Any]:
    """Returns what each reward function gave, as entries of `rewards`. Older rows have no `metrics` to list them.

    Their weights are not logged, and `reward` already holds their sum, so each has the weight 0.
    """
    scores = {name: value for name, value in (metrics or row).items() if type(value) in (int, float)}
    # An environment with tools counts the calls of each, beside their total.
    counts = {name for name in scores if name.endswith("_calls")} if "total_tool_calls" in scores else ()
    return {
        name: {"score": float(score), "weight": 0.0}
        for name, score in scores.items()
        if name not in _NOT_SCORES and name not in counts and finite(score) is not None
    }


def _tools(row: dict[str, Any]) -> str | None:
    """Returns the `tools` column. Versions differ in the key, and some write the list as JSON text."""
    info = row["info"] if type(row.get("info")) is dict else {}
    tools = row.get("tool_defs") or row.get("oai_tools") or info.get("oai_tools")
    return dumps_or_none(expect(loads(tools) if type(tools) is str else tools, list, "`tool_defs`"))


def _note_ending(trace: Trace, is_truncated: Any) -> None:
    """Marks the replies that were cut, and sets `truncated`."""
    note_stop_reasons(trace, None)
    if is_truncated and trace.truncated is None:
        # Only a token limit sets this flag. With no reason on any reply, it speaks of the last.
        note_stop_reasons(trace, "length")
    if is_truncated is not None:
        trace.truncated = is_truncated


def _without_system(prompt: Any) -> Any:
    if type(prompt) is not list:
        return prompt
    return [turn for turn in prompt if type(turn) is not dict or turn.get("role") != "system"]


def _turns(logged: Any) -> list[dict[str, Any]]:
    return [expect(turn, dict, "a message") for turn in expect(logged, list, "the messages") if turn is not None]


def _messages(logged: Any, role: Role) -> list[Message]:
    """Returns the messages of a prompt or completion. Plain text is one message of this role."""
    if type(logged) is str:
        return [Message(role=role, content=logged)] if logged else []
    return to_conversation(_turns(logged))


def _from_completion(row: dict[str, Any]) -> tuple[list[Message], list[Call]]:
    """Returns the messages and calls of a row that logs only its prompt and completion."""
    logged = row["completion"]
    if logged and type(logged) is str:
        completion = [Message(role="assistant", content=logged, sampled=True)]
    else:
        completion = masked_turns(_turns(logged or None))
    messages = chain(_messages(row["prompt"], "user") + completion)
    return messages, [Call(node=node) for node, message in enumerate(messages) if message.sampled]


def _from_trajectory(turns: Any) -> tuple[list[Message], list[Call]]:
    """Returns the messages and calls of a trajectory, whose turns hold the model's real context and maybe tokens."""
    tree, calls = Tree(), []
    for turn in expect(turns, list, "`trajectory`"):
        said = _messages(turn["prompt"], "user") + _messages(turn["completion"], "assistant")
        if not said or said[-1].role != "assistant":
            tree.rewrite(said)
            continue
        tokens = expect(turn.get("tokens"), dict, "`tokens`")
        streams = {name: vector(tokens.get(name), dtype, name) for name, dtype in STREAM_TYPES.items()}
        reply, completion = said.pop(), streams["completion_ids"]
        reply.logprobs = streams["completion_logprobs"]
        tree.rewrite(said)
        node = tree.reply([reply], streams["prompt_ids"], completion)
        call, reply = Call(node=node), tree.messages[node]
        if completion is not None:
            call.input_tokens = None if streams["prompt_ids"] is None else len(streams["prompt_ids"])
            call.output_tokens = len(completion)
            _keep_recorded_mask(reply, streams["completion_mask"], len(completion))
            if routed := tokens.get("routed_experts"):
                tree.keep_routing(routing_array(routed), start=0)
        calls.append(call)
    return tree.finish(), calls


def _keep_recorded_mask(reply: Message, mask: Any, length: int) -> None:
    """Applies a logged mask that leaves out some of the completion's `length` tokens."""
    if mask is not None and not mask.all() and reply.mask is not None:
        if len(mask) != length:
            raise BadRecord(f"`completion_mask` has {len(mask)} entries for {length} tokens")
        reply.mask[-length:] = mask
        if reply.logprobs is not None and len(reply.logprobs) == length:
            reply.logprobs = reply.logprobs[mask]
