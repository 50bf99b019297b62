"""Holds a log of requests against the provider's own token counts, which show what a logger left out in silence.

No tokenizer is known here, so the counts are compared with the most tokens that the logged text could take. That is
about twice what English really takes, and so only a large loss shows. docs/formats/replies.md gives the rule, and
`scripts/measure_witness.py` its figures.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from math import inf
from string import ascii_lowercase
from typing import Any, NamedTuple

from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.incomplete import Gap
from tracemill.model.jsontext import loads
from tracemill.model.tool import parse_tools
from tracemill.providers.usage import unseen_output_tokens

# What a provider or a chat template may add unseen: a preamble, the marks around a turn, instructions on how to call
# tools, and the definition of one of its own tools.
_PREAMBLE = 750
_PER_TURN = 16
_TOOL_INSTRUCTIONS = 600
_BUILT_IN_TOOL = 5000
# What a reply may take beyond its text.
_REPLY_MARKUP = 250
# Two counts of one prompt that differ by less than a call and its result are taken for the same.
_LEAST_ROUND = 16

_HALF_TOKENS = (ascii_lowercase + " ").encode()
# The models that cannot reason in secret. Of any other, the usage must say how much it did.
_NEVER_REASONS = re.compile(r"(?i)gpt-(3\.5|35|4)(?!.*(audio|realtime|search))|claude-3-(5-)?[hso]|gemini-1\.5")
# Proxies write 0 for the reasoning of these, which their providers and servers do not always count apart.
_UNCOUNTED_REASONING = re.compile(
    "(?i)claude|opus|sonnet|haiku|gemini|grok|qwen3|qwq|deepseek|glm|kimi|minimax|gpt-oss|magistral|nemotron|think"
)


class Reading(NamedTuple):
    """One count of the provider's, and the most that the log can account for."""

    node: int
    gap: Gap
    counted: int
    most: float


def gaps_by_token_counts(trace: Trace) -> dict[int, Gap]:
    """Returns the replies whose prompt or text the counts show to be much longer than what was logged."""
    found: dict[int, Gap] = {}
    for reading in () if _is_far_within(trace) else readings(trace):
        if reading.counted > reading.most:
            found.setdefault(reading.node, reading.gap)
    return found


def _is_far_within(trace: Trace) -> bool:
    """Returns whether every count fits even at half a token a character, which spares reading any text."""
    messages = trace.messages
    own: list[int] = []
    with_path: list[int] = []
    shared_tools = "" if any(message.tools for message in messages) else trace.tools or ""
    for message in messages:
        characters = len(message.content) if type(message.content) is str else 0
        for made in message.tool_calls or ():
            characters += len(made.arguments)
        own.append(characters)
        before = len(message.tools or shared_tools) if message.parent is None else with_path[message.parent]
        with_path.append(before + characters)
    answered = set()
    for call in trace.calls:
        if call.node is None:
            continue
        parent = messages[call.node].parent
        # Two calls on one prompt are also held against each other.
        if parent is None or parent in answered or (call.input_tokens or 0) > _PREAMBLE + with_path[parent] // 2:
            return False
        if (call.output_tokens or 0) > _REPLY_MARKUP + own[call.node] // 2:
            return False
        answered.add(parent)
    return True


def readings(trace: Trace) -> Iterator[Reading]:
    """Yields each count of a trace that can be held against its messages."""
    messages = trace.messages
    calls = {call.node: call for call in trace.calls if call.node is not None}
    if not any(call.input_tokens or call.output_tokens for call in calls.values()) or _ran_on_server(messages, calls):
        return
    has_root_tools = any(message.tools for message in messages)
    uses_tools = any(message.tool_calls or message.role == "tool" for message in messages)
    # For each path: the most tokens of its text, and of all that it holds. Media and unlogged tools make that infinite.
    sizes: list[tuple[float, float]] = []
    # By the last node of a prompt, the latest sound call that answered it with tool calls.
    callers: dict[int | None, Call] = {}
    logged: float
    for node, message in enumerate(messages):
        if message.parent is None:
            tools = message.tools if has_root_tools else trace.tools
            logged = most_tokens(tools)
            most = logged + _unseen_tool_tokens(tools, uses_tools)
        else:
            logged, most = sizes[message.parent]
        own: float = _PER_TURN + _most_in(message)
        # Token ids are the prompt and the reply themselves.
        if (call := calls.get(node)) and message.token_ids is None:
            if counted := call.input_tokens:
                # The settings may hold a schema for the reply, which the model is shown.
                yield Reading(node, Gap.UNCOUNTED_PROMPT, counted, most + _PREAMBLE + most_tokens(call.extra))
                earlier = callers.get(message.parent)
                if earlier and has_grown(earlier, call):
                    yield Reading(node, Gap.UNCOUNTED_PROMPT, counted, earlier.input_tokens or 0)
                elif message.tool_calls:
                    callers[message.parent] = call
                # From here on, the count says what the media and the tools take.
                most = max(counted, logged)
            if call.output_tokens and (unseen := _unseen_output(call, message)) is not None:
                yield Reading(node, Gap.UNCOUNTED_REPLY, call.output_tokens, own + unseen + _REPLY_MARKUP)
            # A server may put hidden reasoning back into the next prompt.
            own = max(own, call.output_tokens or 0)
        # Reasoning that is sent back encrypted lies in `extra`, and is longer than its tokens.
        own += most_tokens(message.extra)
        sizes.append((logged + own, inf if message.parts else most + own))


def has_grown(earlier: Call, later: Call) -> bool:
    """Returns whether a call took in more than an earlier one whose logged prompt is the same."""
    # Some logs leave cached tokens out of the count.
    if earlier.model != later.model or (earlier.cached_tokens or 0) > (later.cached_tokens or 0):
        return False
    return bool(earlier.input_tokens and (later.input_tokens or 0) >= earlier.input_tokens + _LEAST_ROUND)


def most_tokens(text: str | None) -> int:
    """Returns the most tokens that a text is taken to have: one a byte, but half for a small letter or a space."""
    if type(text) is not str:
        return 0
    data = text.encode(errors="replace")
    return (len(data) + len(data.translate(None, _HALF_TOKENS)) + 1) // 2


def _most_in(message: Message) -> int:
    calls = sum(_PER_TURN + most_tokens(f"{call.id}{call.name}{call.arguments}") for call in message.tool_calls or ())
    return most_tokens(message.content) + most_tokens(message.reasoning) + calls


def _ran_on_server(messages: list[Message], calls: dict[int, Call]) -> bool:
    """Returns whether a reply is several rows around a server's tool. Its counts then add up several prompts."""
    return any(
        message.sampled and node not in calls and (message.tool_calls or messages[message.parent or 0].role == "tool")
        for node, message in enumerate(messages)
    )


@lru_cache(64)
def _unseen_tool_tokens(tools: str | None, uses_tools: bool) -> float:
    """Returns the most tokens that tools can take beyond their logged definitions."""
    parsed = parse_tools(tools)
    if not parsed:
        # Many tracing tools log no definitions.
        return inf if uses_tools else 0
    if any(tool.is_server for tool in parsed):
        return inf
    return _TOOL_INSTRUCTIONS + _BUILT_IN_TOOL * sum(tool.required is None for tool in parsed)


def _unseen_output(call: Call, reply: Message) -> int | None:
    """Returns how many of a call's output tokens are not in the reply's text, or None if the log cannot tell."""
    details: Any = loads(call.extra) if call.extra else {}
    if type(details) is not dict or reply.parts or reply.reasoning or "thinking" in (reply.extra or ""):
        return None
    request = details.get("request")
    has_several = type(request) is dict and any(request.get(key) not in (None, 1) for key in ("n", "best_of"))
    if has_several or details.get("finish_reasons"):
        return None
    unseen, model = unseen_output_tokens(details.get("usage")), call.model or ""
    if unseen or (unseen == 0 and not _UNCOUNTED_REASONING.search(model)):
        return unseen
    return 0 if _NEVER_REASONS.search(model) else None
