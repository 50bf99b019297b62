"""Reads the nodes of a verifiers trace as messages, with their token streams."""

from typing import Any

import numpy as np

from tracemill.adapters.rl.packed import move_arrays_out
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message
from tracemill.model.arrays import BOOL, FLOAT32, INT32, is_encoded, named, raw_array, to_numpy, vector
from tracemill.model.columns import NamedArray, RawArray, SamplingMask, TopLogprobs
from tracemill.model.fields import expect, extra_fields
from tracemill.model.jsontext import dumps, dumps_or_none, finite
from tracemill.providers.blocks import split_content, to_tool_call
from tracemill.providers.messages import note_other_parts
from tracemill.providers.roles import role_of

# Streams with no column of their own. They go into `arrays`.
NAMED_STREAMS = {
    "is_content": BOOL,
    "reference_logprobs": FLOAT32,
    "trainer_logprobs": FLOAT32,
    "entropies": FLOAT32,
    "renderer_token_ids": INT32,
}
STREAM_TYPES = {"token_ids": INT32, "mask": BOOL, "logprobs": FLOAT32, "advantages": FLOAT32} | NAMED_STREAMS

USUAL_KEYS = frozenset(("parent", "message", "sampled", "timestamp", *STREAM_TYPES))
MESSAGE_KEYS = frozenset(("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"))
_CALL_KEYS = frozenset(("id", "name", "arguments", "function"))


def read_nodes(nodes: list[Any], binary: bool) -> list[Message]:
    """Returns a message for each node. `binary` says that they came from msgpack."""
    messages = []
    for number, node in enumerate(nodes):
        try:
            messages.append(read_node(expect(node, dict, "a node"), binary))
        except BadRecord as error:
            raise BadRecord(f"node {number}: {error}") from None
    return messages


def mark_rejected_compactions(nodes: list[Any], messages: list[Message]) -> None:
    """Withdraws each compaction attempt that nothing resumed from, and the nodes that lead only to such attempts."""
    links = [(number, link) for number, node in enumerate(nodes) for link in node.get("semantic_parents") or ()]
    rejected = {number for number, link in links if link["type"] == "compaction_attempt"}
    rejected -= {link["node"] for _, link in links if link["type"] == "compaction"}
    if rejected:
        # For each node with children, whether any of them is live.
        leads_on: dict[int | None, bool] = {}
        for number in reversed(range(len(messages))):
            live = leads_on.get(number, number not in rejected)
            messages[number].withdrawn = not live
            parent = messages[number].parent
            leads_on[parent] = live or leads_on.get(parent, False)


def read_node(node: dict[str, Any], binary: bool) -> Message:
    """Returns the message of one node. Whatever has no column goes into `arrays` or `extra`."""
    said, get = expect(node["message"], dict, "`message`"), node.get
    message = Message(
        parent=get("parent"),
        role=role_of(said["role"]),
        content=said.get("content"),
        reasoning=said.get("reasoning_content"),
        tool_call_id=said.get("tool_call_id"),
        name=said.get("name"),
        sampled=get("sampled", False),
        timestamp=finite(get("timestamp")),
        token_ids=vector(get("token_ids"), INT32, "token_ids"),
        mask=vector(get("mask"), BOOL, "mask"),
        logprobs=vector(get("logprobs"), FLOAT32, "logprobs"),
        advantages=vector(get("advantages"), FLOAT32, "advantages"),
    )
    arrays = []
    for name in NAMED_STREAMS:
        if name in node and (stream := vector(node[name], NAMED_STREAMS[name], name)) is not None and len(stream):
            arrays.append(named(name, stream))
    extra = {} if USUAL_KEYS.issuperset(node) else _take_rarer_fields(extra_fields(node, USUAL_KEYS), message, arrays)
    if not MESSAGE_KEYS.issuperset(said) and (rest := extra_fields(said, MESSAGE_KEYS)):
        extra["message"] = rest
    if type(said.get("content")) is list:
        parts = move_arrays_out(said["content"], "message/content/", arrays)
        message.content, message.parts = split_content(parts)[0], dumps(parts)
        note_other_parts(message, parts)
    if calls := said.get("tool_calls"):
        message.tool_calls = [to_tool_call(call) for call in expect(calls, list, "`tool_calls`")]
        rests = [extra_fields(call, _CALL_KEYS) for call in calls if type(call) is dict]
        if any(rest and rest != {"type": "function"} for rest in rests):
            extra["tool_calls"] = rests
    if extra:
        message.extra = dumps(move_arrays_out(extra, "", arrays) if binary or _holds_array(extra) else extra)
    message.arrays = arrays or None
    return message


def _holds_array(extra: dict[str, Any]) -> bool:
    return any(
        is_encoded(value) or (type(value) is dict and any(map(is_encoded, value.values()))) for value in extra.values()
    )


def _take_rarer_fields(extra: dict[str, Any], message: Message, arrays: list[NamedArray]) -> dict[str, Any]:
    """Moves what has a column out of `extra`, and returns the rest."""
    if not extra.get("semantic_parents"):
        extra.pop("semantic_parents", None)
    message.tools = dumps_or_none(expect(extra.pop("tools", None), list, "`tools`"))
    if "routed_experts" in extra:
        message.routed_experts = routing(extra.pop("routed_experts"))
    for name in ("kept_tokens", "sampling_mask"):
        if name in extra:
            message.sampling_mask = SamplingMask(*_ragged(extra.pop(name), name, ids=INT32))
    if "top_logprobs" in extra:
        message.top_logprobs = TopLogprobs(
            *_ragged(extra.pop("top_logprobs"), "top_logprobs", ids=INT32, logprobs=FLOAT32)
        )
    for name, weights in expect(extra.pop("loss_weights", None), dict, "`loss_weights`").items():
        if weights is not None:
            arrays.append(named(f"loss_weights/{name}", vector(weights, FLOAT32, f"loss_weights.{name}")))
    for name in [name for name, value in extra.items() if type(value) is np.ndarray]:
        arrays.append(named(name, extra.pop(name)))
    return extra


def routing(logged: Any) -> RawArray | None:
    """Checks and returns the experts to which each token was routed."""
    if type(logged) is list and not logged:
        return None
    raw = raw_array(logged, "routed_experts")
    if len(raw.shape) != 3 or to_numpy(raw).dtype.kind not in "iu":
        raise BadRecord(f"`routed_experts` must be integers of shape tokens x layers x k, not {raw.dtype} {raw.shape}")
    return raw


def _ragged(logged: Any, name: str, **fields: np.dtype) -> list[np.ndarray]:
    """Returns the flat fields of a ragged array, and then the counts that divide them into rows."""
    logged = expect(logged, dict, f"`{name}`")
    parts = [vector(logged[key], dtype, f"{name}.{key}") for key, dtype in (fields | {"counts": INT32}).items()]
    *flat, counts = parts
    if any(part is None for part in parts):
        raise BadRecord(f"`{name}` has a null field")
    total = int(counts.sum())
    if any(len(part) != total for part in flat) or (len(counts) and counts.min() < 0):
        raise BadRecord(f"`{name}.counts` adds up to {total}, which is not the length of its other fields")
    return parts
