"""Fill in what follows from an episode's nesting, and check that its trees are trees."""

from typing import NamedTuple

from tracemill.adapters.incomplete import mark_incomplete
from tracemill.adapters.outcomes import fill_outcomes
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Episode, Trace
from tracemill.model.arrays import BOOL, FLOAT32, INT32, vector
from tracemill.model.ids import stable_id


class TraceSize(NamedTuple):
    payload: int
    # Orders the copies of one trace: by nodes, then by arrays recorded.
    richness: int


def complete(episode: Episode) -> list[TraceSize]:
    if episode.step is None and episode.traces:
        episode.step = episode.traces[0].step
    if episode.group_id is None:
        phase = episode.traces[0].phase if episode.traces else None
        episode.group_id = derived_group(episode.run_id, episode.task_key, episode.episode_id, episode.step, phase)
    if len(episode.traces) > 1 and len({trace.trace_id for trace in episode.traces}) < len(episode.traces):
        raise BadRecord("two traces of the episode have the same id")
    for trace in episode.traces:
        trace.run_id, trace.episode_id, trace.episode_ok = episode.run_id, episode.episode_id, episode.ok
        trace.group_id, trace.task_key, trace.task = episode.group_id, episode.task_key, trace.task or episode.task
        trace.step = episode.step if trace.step is None else trace.step
        if not trace.path:
            trace.path, trace.line = episode.path, episode.line
        _complete_calls(trace)
        for timing in trace.timings:
            timing.run_id, timing.trace_id = trace.run_id, trace.trace_id
    sizes = [_complete_messages(trace) for trace in episode.traces]
    for trace in episode.traces:
        fill_outcomes(trace)
        mark_incomplete(trace)
    return sizes


def derived_group(run_id: str, task_key: str | None, episode_id: str, step: int | None, phase: str | None) -> str:
    """Rollouts of one task are compared only if one policy made them for one purpose."""
    steps = () if step is None else (step,)
    return stable_id(run_id, task_key or [episode_id], *steps, *(("eval",) if phase == "eval" else ()))


def _complete_calls(trace: Trace) -> None:
    for call in trace.calls:
        call.run_id, call.trace_id = trace.run_id, trace.trace_id
        if call.node is not None and not (type(call.node) is int and 0 <= call.node < len(trace.messages)):
            raise BadRecord(f"a call names node {call.node!r:.40}, but the trace has {len(trace.messages)} nodes")
        if type(call.input_tokens) is int:
            trace.input_tokens = (trace.input_tokens or 0) + call.input_tokens
        if type(call.output_tokens) is int:
            trace.output_tokens = (trace.output_tokens or 0) + call.output_tokens


def _complete_messages(trace: Trace) -> TraceSize:
    payload = len(trace.task or "") + len(trace.tools or "") + len(trace.extra or "")
    payload += sum(len(array.data) for array in trace.arrays or ())
    arrays = int(trace.advantage is not None) + int(trace.reward is not None)
    trace.nodes, trace.replies = len(trace.messages), 0
    for node, message in enumerate(trace.messages):
        message.trace_id, message.node, parent = trace.trace_id, node, message.parent
        if parent is not None and not (type(parent) is int and 0 <= parent < node):
            raise BadRecord(f"node {node} has parent {parent!r:.40}, which is not an earlier node")
        if message.sampled:
            if message.role != "assistant":
                raise BadRecord(f"node {node} is marked as sampled, but its role is {message.role!r:.40}")
            trace.replies += 1
        for text in (message.content, message.parts, message.reasoning, message.tools, message.extra):
            if type(text) is str:
                payload += len(text)
        for call in message.tool_calls or ():
            payload += len(call.arguments)
        if message.token_ids is not None:
            message.token_ids = ids = vector(message.token_ids, INT32, "token_ids")
            message.mask = vector(message.mask, BOOL, "mask")
            payload += 5 * len(ids)
            arrays += len(ids) > 0
        if message.logprobs is not None:
            message.logprobs = logprobs = vector(message.logprobs, FLOAT32, "logprobs")
            payload += (48 if message.token_bytes else 4) * len(logprobs)
            arrays += len(logprobs) > 0
        if message.advantages is not None:
            message.advantages = advantages = vector(message.advantages, FLOAT32, "advantages")
            payload += advantages.nbytes
            arrays += 1
        for named in message.arrays or ():
            payload += len(named.data)
            arrays += 1
        if message.routed_experts is not None:
            payload += len(message.routed_experts.data)
            arrays += 1
        if message.sampling_mask or message.top_logprobs:
            for ragged in filter(None, (message.sampling_mask, message.top_logprobs)):
                payload += sum(part.nbytes for part in ragged)
                arrays += 1
    return TraceSize(payload, (trace.nodes << 32) + arrays)
