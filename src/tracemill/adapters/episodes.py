"""Completes an episode before the sink stores it, in the same way for every format.

It fills in what follows from the nesting, and checks that each trace's messages form a tree. Then it works out what
the adapter left null: how each tool call went, whether the user broke in, whether the agent handed in its work, and
which replies are incomplete. `model/incomplete.py` says how an adapter reports a doubt of its own.
"""

import re
from typing import NamedTuple

from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Episode, Message, Trace
from tracemill.model.arrays import BOOL, FLOAT32, INT32, vector
from tracemill.model.ids import stable_id
from tracemill.model.incomplete import Gap, Incomplete, follows, holds
from tracemill.model.outcome import outcome_of
from tracemill.providers.stop_reasons import note_stop_reason

_INTERRUPTION = "[Request interrupted by user"
_SUBMITTING_TOOLS = frozenset(("submit", "finish", "mark_task_complete", "final_answer", "attempt_completion"))
_SUBMITTING_COMMANDS = ("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "echo MINI_SWE_AGENT_FINAL_OUTPUT")
_SUBMITTING_TEXT = (*_SUBMITTING_COMMANDS, '"task_complete": true', "<task_complete>true<")

_REDACTED_BY_LITELLM = re.compile(
    r"\Aredacted[- ]by[- ]litellm\Z|\.\.\. \(litellm_truncated (skipped )?\d+ chars|\.\.\. ?truncated by litellm"
)
_MEDIA_MARKS = re.compile(r"<image>|<audio>|<video>|\[image\]|\[audio\]")
# A mark at the start or end of a line. In the middle of a sentence, it is more likely the name of an HTML tag.
_PLACED_MARK = re.compile(
    rf"\A({_MEDIA_MARKS.pattern})(?! (tag|element))|^({_MEDIA_MARKS.pattern})(?! [a-z])"
    rf"|(?<![a-z] )({_MEDIA_MARKS.pattern})$|^\[image\](?![(:])|\[image\]$",
    re.M,
)
_CLOSING_TAG = re.compile("</(image|audio|video)>")
# What Claude Code and Codex write for a pasted image. In backticks it is only being talked about.
_PASTED_IMAGE = re.compile(r"(?<!`)\[Image #\d+\]")

# Outside tool calls and results, `fill_outcomes` and `mark_incomplete` act only on a text that is blank or matches.
NOTABLE_TEXT = "|".join(
    ["litellm", r"\[Image #", _MEDIA_MARKS.pattern, *map(re.escape, (_INTERRUPTION, *_SUBMITTING_TEXT))]
)


class TraceSize(NamedTuple):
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
        mark_incomplete(trace)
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
        elif message.sampled:
            if not message.withdrawn:
                last_reply = message
        elif message.interruption is None and is_interruption(message):
            message.interruption = True
    if trace.submitted is None and last_reply is not None and submits(last_reply):
        trace.submitted = True


def is_interruption(message: Message) -> bool:
    """Returns whether a message has Claude Code's note that the user broke in. Call logs can hold the note too."""
    text = message.content
    if message.role != "user" or type(text) is not str:
        return False
    return text.startswith(_INTERRUPTION) or f"\n{_INTERRUPTION}" in text


def submits(reply: Message) -> bool:
    """Returns whether a reply hands in the work. Harnesses with no tool calling take the command from its text."""
    if not reply.tool_calls:
        return type(reply.content) is str and any(command in reply.content for command in _SUBMITTING_TEXT)
    return any(
        call.name in _SUBMITTING_TOOLS or any(command in call.arguments for command in _SUBMITTING_COMMANDS)
        for call in reply.tool_calls
    )


def mark_incomplete(trace: Trace) -> None:
    """Settles `incomplete` on every message of a trace whose parents and calls have been checked."""
    messages = trace.messages
    with_stop_reason = set()
    for call in trace.calls:
        if call.node is not None and call.finish_reason:
            note_stop_reason(messages[call.node], call.finish_reason)
            with_stop_reason.add(call.node)

    # For each node, the first gap on its path, and whether the path holds a prompt.
    paths: list[tuple[str | None, bool]] = []
    pasted_images: set[str] = set()
    for message in messages:
        parent = message.parent
        earlier_gap, has_prompt = (None, False) if parent is None else paths[parent]
        text = message.content if type(message.content) is str else ""
        speaks = bool((text and not text.isspace()) or message.tool_calls or _has_media(message))
        if message.sampled and not has_prompt and parent is not None:
            earlier_gap = earlier_gap or Gap.EMPTY_PROMPT
        own_gap = None if earlier_gap else message.gap or _placeholder_in(message, text)
        if message.role == "user" and "[Image #" in text and _lacks_pasted_image(message, text, pasted_images):
            own_gap = own_gap or Gap.NO_MEDIA

        if not message.sampled:
            message.incomplete = None
        elif earlier_gap:
            message.incomplete = follows(earlier_gap)
        elif own_gap:
            message.incomplete = holds(own_gap)
        elif not speaks and message.incomplete in (None, Incomplete.AT_LIMIT):
            message.incomplete = Incomplete.ONLY_REASONING if message.reasoning else Incomplete.EMPTY

        # A system prompt does not make up for a question that is blank.
        is_first_question = parent == 0 and messages[0].role == "system" and message.role == "user"
        paths.append((earlier_gap or own_gap, speaks or (has_prompt and not is_first_question)))
        if message.interruption and parent is not None and parent not in with_stop_reason and is_interruption(message):
            _mark_aborted(messages[parent])


def has_media_mark(message: Message) -> bool:
    """Returns whether a message that is only text has a mark such as `<image>`."""
    return message.parts is None and bool(_MEDIA_MARKS.search(message.content or ""))


def _mark_aborted(interrupted: Message) -> None:
    # A turn goes on only after a call, so a reply without one was still being written.
    if interrupted.sampled and not interrupted.tool_calls:
        interrupted.incomplete = interrupted.incomplete or Incomplete.ABORTED


def _has_media(message: Message) -> bool:
    """Returns whether some part is not text. verifiers keeps `parts` even where all of them are."""
    return type(message.parts) is str and message.parts.count('"type":') > message.parts.count('"type":"text"')


def _lacks_pasted_image(message: Message, text: str, pasted: set[str]) -> bool:
    """Returns whether a message points to an image that no message so far holds. Adds its own images to `pasted`."""
    marks = _PASTED_IMAGE.findall(text)
    if _has_media(message):
        pasted.update(marks)
    return not pasted.issuperset(marks)


def _placeholder_in(message: Message, text: str) -> Gap | None:
    """Returns the gap for text that stands in place of something that the model saw, if the message has any."""
    if "litellm" in text and _REDACTED_BY_LITELLM.search(text):
        return Gap.REDACTED
    for call in message.tool_calls or ():
        if "litellm" in call.arguments and _REDACTED_BY_LITELLM.search(call.arguments):
            return Gap.REDACTED
    reasoning = message.reasoning
    if type(reasoning) is str and "litellm" in reasoning and _REDACTED_BY_LITELLM.search(reasoning):
        return Gap.REDACTED
    if message.role == "user" and ("<" in text or "[" in text) and _MEDIA_MARKS.search(text):
        if _PLACED_MARK.search(text) and not _has_media(message) and not _CLOSING_TAG.search(text):
            return Gap.NO_MEDIA
    elif message.role == "tool" and (text == "[image]" or text.endswith("\n[image]")):
        return Gap.NO_MEDIA
    return None
