"""Completes an episode before the sink stores it, in the same way for every format.

It fills in what follows from the nesting, and checks that each trace's messages form a tree. Then it works out what
the adapter left null: how each tool call went, whether the user broke in and whether the agent handed in its work.
Last, `checker.py` says which replies are incomplete.
"""

import msgspec

from tracemill.adapters.checker import INTERRUPTION, check, is_interruption
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Episode, Message, Trace
from tracemill.model.arrays import BOOL, FLOAT32, INT32, vector
from tracemill.model.ids import stable_id
from tracemill.model.outcome import has_run, outcome_of

_SUBMITTING_TOOLS = frozenset(("submit", "finish", "mark_task_complete", "final_answer", "attempt_completion"))
_SUBMITTING_COMMANDS = ("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "echo MINI_SWE_AGENT_FINAL_OUTPUT")
_SUBMITTING_TEXT = (*_SUBMITTING_COMMANDS, '"task_complete": true', "<task_complete>true<")

# Outside tool calls and results, `fill_outcomes` acts only on a text that holds one of these.
NOTABLE_WORDS = (INTERRUPTION, *_SUBMITTING_TEXT)


class TraceSize(msgspec.Struct):
    """How much a trace holds."""

    # About how many bytes its text and arrays take.
    payload: int
    # Ranks the copies of one trace: by nodes, then by the arrays and scores recorded.
    richness: int


def complete(episode: Episode) -> list[TraceSize]:
    """Fills in and checks an episode in place, and returns the size of each of its traces."""
    traces = episode.traces
    if episode.step is None and traces:
        episode.step = traces[0].step
    if episode.group_id is None:
        phase = traces[0].phase if traces else None
        episode.group_id = derived_group(episode.run_id, episode.task_key, episode.episode_id, episode.step, phase)
    if len(traces) > 1 and len({trace.trace_id for trace in traces}) < len(traces):
        raise BadRecord("two traces of the episode have the same id")
    for trace in traces:
        _inherit(trace, episode)
        _complete_calls(trace)
    sizes = [_complete_messages(trace) for trace in traces]
    for trace in traces:
        fill_outcomes(trace)
        check(trace)
    return sizes


def derived_group(run_id: str, task_key: str | None, episode_id: str, step: int | None, phase: str | None) -> str:
    """Returns the group of an episode whose log names none: the rollouts of its task in the same step and phase."""
    parts: list[object] = [run_id, task_key or [episode_id]]
    if step is not None:
        parts.append(step)
    if phase == "eval":
        parts.append("eval")
    return stable_id(*parts)


def _inherit(trace: Trace, episode: Episode) -> None:
    trace.run_id, trace.episode_id, trace.group_id = episode.run_id, episode.episode_id, episode.group_id
    trace.episode_ok = episode.ok
    trace.task_key = episode.task_key
    trace.task = trace.task or episode.task
    if trace.step is None:
        trace.step = episode.step
    if not trace.path:
        trace.path, trace.line = episode.path, episode.line
    for timing in trace.timings:
        timing.run_id, timing.trace_id = trace.run_id, trace.trace_id


def _complete_calls(trace: Trace) -> None:
    """Checks the node of each call, and adds its tokens to the trace's totals."""
    for call in trace.calls:
        call.run_id, call.trace_id = trace.run_id, trace.trace_id
        if call.node is not None and not (type(call.node) is int and 0 <= call.node < len(trace.messages)):
            raise BadRecord(f"a call names node {call.node!r:.40}, but the trace has {len(trace.messages)} nodes")
        if call.node is not None and call.input_tokens == 0 and call.output_tokens == 0:
            # No reply comes of no tokens. Writers put 0 where the provider gave no usage.
            call.input_tokens = call.output_tokens = call.cached_tokens = None
        if type(call.input_tokens) is int:
            trace.input_tokens = (trace.input_tokens or 0) + call.input_tokens
        if type(call.output_tokens) is int:
            trace.output_tokens = (trace.output_tokens or 0) + call.output_tokens


def _complete_messages(trace: Trace) -> TraceSize:
    """Numbers, checks and measures the messages. It is one loop because it runs for every message of every log."""
    payload = len(trace.task or "") + len(trace.tools or "") + len(trace.extra or "")
    payload += sum(len(array.data) for array in trace.arrays or ())
    recorded = int(trace.advantage is not None) + int(trace.reward is not None)
    trace.nodes, trace.replies = len(trace.messages), 0
    for node, message in enumerate(trace.messages):
        message.trace_id, message.node = trace.trace_id, node
        parent = message.parent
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
            recorded += len(ids) > 0
        if message.logprobs is not None:
            message.logprobs = logprobs = vector(message.logprobs, FLOAT32, "logprobs")
            payload += (48 if message.token_bytes else 4) * len(logprobs)
            recorded += len(logprobs) > 0
        if message.advantages is not None:
            message.advantages = advantages = vector(message.advantages, FLOAT32, "advantages")
            payload += advantages.nbytes
            recorded += 1
        for named in message.arrays or ():
            payload += len(named.data)
            recorded += 1
        if message.routed_experts is not None:
            payload += len(message.routed_experts.data)
            recorded += 1
        if message.sampling_mask or message.top_logprobs:
            for ragged in filter(None, (message.sampling_mask, message.top_logprobs)):
                payload += sum(part.nbytes for part in ragged)
                recorded += 1
    return TraceSize(payload, (trace.nodes << 32) + recorded)


def fill_outcomes(trace: Trace) -> None:
    """Fills in `outcome`, `interruption` and `submitted` where they are null, from the wording of common harnesses."""
    last_reply = None
    for message in trace.messages:
        if message.role == "tool":
            if message.outcome is None and type(message.content) is str:
                message.outcome = outcome_of(message.content)
            elif message.outcome == "failed" and has_run(_tool_of(message, trace.messages), message.content):
                message.outcome = "nonzero"
        elif message.sampled:
            if not message.withdrawn:
                last_reply = message
        elif message.interruption is None and is_interruption(message):
            message.interruption = True
    if trace.submitted is None and last_reply is not None and submits(last_reply):
        trace.submitted = True


def _tool_of(result: Message, messages: list[Message]) -> str | None:
    """Returns the name of the tool that gave a result."""
    reply = result
    while reply.role == "tool" and reply.parent is not None:
        reply = messages[reply.parent]
    named = (call.name for call in reply.tool_calls or () if call.id and call.id == result.tool_call_id)
    return next(named, result.name)


def submits(reply: Message) -> bool:
    """Returns whether a reply hands in the work. Harnesses with no tool calling take the command from its text."""
    if not reply.tool_calls:
        return type(reply.content) is str and any(map(reply.content.__contains__, _SUBMITTING_TEXT))
    return any(
        call.name in _SUBMITTING_TOOLS or any(command in call.arguments for command in _SUBMITTING_COMMANDS)
        for call in reply.tool_calls
    )
