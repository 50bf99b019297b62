"""Reads flat rows of `input_ids`, `loss_mask` and `logprobs`, as a training loop of one's own writes them.

slime and SkyRL save such rows as pickles. Those files are named as skipped, and never loaded.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tracemill.adapters.base import Adapter, Recognised, Skip, Unit
from tracemill.adapters.metadata import grouping_in, opening_task
from tracemill.adapters.records import Record
from tracemill.adapters.rl.rollouts import (
    Place,
    Rollout,
    Tokens,
    id_of,
    looks_rendered,
    number_in,
    rollout_adapter,
    set_rendered,
    set_scores,
    task_json,
)
from tracemill.adapters.transcripts.endings import note_stop_reasons
from tracemill.adapters.transcripts.shapes import is_record as is_conversation
from tracemill.adapters.transcripts.shapes import take_conversations
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message, Trace
from tracemill.model.arrays import BOOL, FLOAT32, INT32, vector
from tracemill.model.columns import TopLogprobs
from tracemill.model.fields import identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none, finite, loads
from tracemill.model.message import chain
from tracemill.model.token_arrays import covers, read_sampling_mask, read_top_logprobs, routing_array
from tracemill.providers.openai import top_logprobs_in
from tracemill.providers.tools import tools_text
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing
from tracemill.reading.token_json import TokenArrayDecoder

_KEYS = frozenset(("input_ids", "loss_mask"))
_STREAMS = ("logprobs", "advantages", "trainer_logprobs", "reference_logprobs", "entropies")
_MASKS = ("loss_mask", "attention_mask")
_ARRAYS = {"input_ids": INT32} | dict.fromkeys(_MASKS, BOOL) | dict.fromkeys(_STREAMS, FLOAT32)
_ROUTING_KEYS = ("routed_experts", "rollout_routed_experts")
_TASK_KEYS = ("answer", "reference_answer", "ground_truth", "solution")
_STEP_FILE = r"(?i)(?:^|step[-_]?)#(?=\.)"
_DECODER = TokenArrayDecoder(_ARRAYS, lambda row: [row])
_PICKLE = "pickle"
_WHY_PICKLE_IS_SKIPPED = (
    "a pickle of rollouts, which is never loaded since that can run code. "
    "Save its samples as JSON lines of input_ids, loss_mask, logprobs and reward"
)


def _place(file: SourceFile) -> Place:
    """Returns a file's run and step. Files that differ only in their step are one run."""
    step = number_in(file.name, _STEP_FILE)
    return Place(file.path if step is None else f"{file.folder}/{re.sub(r'[0-9]+(?=[.])', '*', file.name)}", step)


def _rollouts(row: dict[str, Any], record: Record) -> Iterator[Rollout]:
    rest = {key: value for key, value in row.items() if value is not None}
    tokens = _take_tokens(rest)
    grouping = grouping_in(rest, rest.get("metadata"))
    finish_reason = rest.get("finish_reason")
    trace = Trace(trace_id=id_of(record), step=grouping.step, phase=grouping.phase)
    if is_conversation(rest):
        # Such a row has the id that it would have as a chat file.
        trace.trace_id = stable_id(record.path, record.line, loads(record.raw))
    task = _take_messages(rest, trace, tokens)
    tokens.attach(trace)
    _note_ending(trace, finish_reason, rest.pop("truncated", None))

    named = rest.pop("rewards") if type(rest.get("rewards")) is dict else {}
    scores = {key: rest.pop(key) for key in ("reward", "score") if key in rest} | named
    set_scores(trace, scores)
    trace.logged_id = identifier(rest.pop("id", None), "`id`")
    trace.tools = tools_text(rest.pop("tools", None))
    trace.model = rest.pop("model", None)
    trace.advantage = finite(rest.pop("advantage", None))
    trace.temperature = finite(rest.pop("temperature", None))
    trace.extra = dumps_or_none(rest)
    yield Rollout(trace, task, grouping.group)


def _take_messages(rest: dict[str, Any], trace: Trace, tokens: Tokens) -> tuple[str, str]:
    """Moves the text from `rest` into the trace's messages, and returns `task_key` and `task`."""
    data = {key: rest.pop(key) for key in _TASK_KEYS if key in rest}
    reply_key = next((key for key in ("completion", "response") if type(rest.get(key)) is str), None)
    if reply_key and type(rest.get("prompt")) is str and looks_rendered(rest["prompt"]):
        return set_rendered(trace, rest.pop("prompt"), rest.pop(reply_key), **data)
    if is_conversation(rest):
        trace.messages = chain(take_conversations(rest, last_reply_only=False)[0])
        return opening_task(trace.messages, data)
    trace.messages = [Message(role="assistant", sampled=True)]
    trace.rewritten = True
    prompt_ids = tokens.ids[: tokens.mask.argmax()]
    return stable_id(prompt_ids.tobytes()), task_json(**data)


def _note_ending(trace: Trace, finish_reason: Any, truncated: Any) -> None:
    """Marks the replies that were cut, and sets `truncated`."""
    # Where a result follows the last reply, the limit was one of turns, and the reply is whole.
    if truncated is True and not finish_reason and trace.messages and trace.messages[-1].sampled:
        finish_reason = "length"
    note_stop_reasons(trace, finish_reason)
    if truncated is not None:
        trace.truncated = truncated


def _take_tokens(rest: dict[str, Any]) -> Tokens:
    """Removes the arrays from `rest`, and returns them without their padding."""
    arrays = {name: _array(rest.pop(name), name) for name in _ARRAYS if name in rest}
    is_not_padding = arrays.pop("attention_mask", None)
    tokens = Tokens(arrays.pop("input_ids"), arrays.pop("loss_mask"), arrays)
    _take_wide_arrays(rest, tokens)
    if is_not_padding is None or is_not_padding.all():
        return tokens
    if len(is_not_padding) != len(tokens.ids) or (tokens.mask & ~is_not_padding).any():
        raise BadRecord("`attention_mask` must have a value for each token id, and cover all of `loss_mask`")
    unpadded = Tokens(tokens.ids[is_not_padding], tokens.mask[is_not_padding], tokens.streams)
    unpadded.ragged, unpadded.routing = tokens.ragged, tokens.routing
    routing = tokens.routing
    if routing is not None and len(routing) > len(unpadded.ids) and covers(routing, len(tokens.ids)):
        unpadded.routing = routing[is_not_padding[: len(routing)]]
    return unpadded


def _take_wide_arrays(rest: dict[str, Any], tokens: Tokens) -> None:
    """Moves the arrays that have a row for each token from `rest` to `tokens`."""
    for key in _ROUTING_KEYS:
        if rest.get(key):
            tokens.routing = routing_array(rest.pop(key))
    if rest.get("sampling_mask"):
        tokens.add_ragged("sampling_mask", read_sampling_mask(rest.pop("sampling_mask")))
    # A number is the request's setting. Tokens that are named by their text have no column, and stay in `extra`.
    if type(logged := rest.get("top_logprobs")) in (list, dict) and (top := _top_logprobs(logged)):
        tokens.add_ragged("top_logprobs", top)
        del rest["top_logprobs"]


def _top_logprobs(logged: Any) -> TopLogprobs | None:
    """Reads ids and logprobs that are logged apart, or for each token as a server's entries or as `{id: logprob}`."""
    first = next(filter(None, logged), None)
    if first is None:
        return None
    if type(logged) is list and type(first) is dict:
        logged = [[_entry(token, value) for token, value in (row or {}).items()] for row in logged]
    elif type(logged) is dict or type(first) is not list or type(first[0]) is not dict:
        return read_top_logprobs(logged)
    return top_logprobs_in([{"top_logprobs": row} for row in logged])


def _entry(token: str, logprob: Any) -> dict[str, Any]:
    """Returns one item of `{token: logprob}` as an entry. JSON writes an id that is a key as its digits."""
    return {"id": int(token), "logprob": logprob} if token.isdecimal() else {"token": token, "logprob": logprob}


def _array(logged: Any, name: str) -> Any:
    """Checks one array. A mask that was a tensor of floats holds 0.0 and 1.0."""
    if name in _MASKS and type(logged) is list and logged and type(logged[0]) is float:
        logged = vector(logged, FLOAT32, name)
        if ((logged != 0) & (logged != 1)).any():
            raise BadRecord(f"`{name}` must hold only 0 and 1")
        return logged.astype(BOOL)
    return vector(logged, _ARRAYS[name], name)


def _skipping_pickles(adapter: Adapter) -> Adapter:
    """Returns the adapter, extended to skip pickles. It is then asked about every file, since they have no keys."""

    def recognise(head: Head) -> str | bool | Recognised | None:
        return _PICKLE if _is_pickle_of_rollouts(head) else adapter.recognise(head)

    def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
        yield from (Skip(file, _WHY_PICKLE_IS_SKIPPED) for file in files if file.kind == _PICKLE)
        yield from adapter.group([file for file in files if file.kind != _PICKLE], listing)

    return replace(adapter, recognise=recognise, group=group, keys=frozenset())


def _is_pickle_of_rollouts(head: Head) -> bool:
    # `torch.save` writes a zip file that opens with its pickle, uncompressed.
    if head.data.startswith(b"PK") and b"data.pkl" in head.data[:512]:
        return b"rollout_id" in head.data and b"samples" in head.data
    return head.data.startswith(b"\x80") and head.file.folder.endswith("dumped_data")


ADAPTER = _skipping_pickles(rollout_adapter("token-rows", _KEYS, _place, _rollouts, decode_lines=_DECODER.decode))
