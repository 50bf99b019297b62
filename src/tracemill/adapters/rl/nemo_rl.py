"""Reads NeMo-RL's `train_data_stepN.jsonl` and `val_data_stepN.jsonl`, in which each row is a batch of one."""

import re
from collections.abc import Iterable, Iterator
from itertools import tee
from typing import Any

import numpy as np

from tracemill.adapters.records import Record
from tracemill.adapters.rl.rollouts import (
    Place,
    Rollout,
    Tokens,
    id_of,
    number_in,
    rollout_adapter,
    set_rendered,
    set_scores,
)
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Phase, Trace
from tracemill.model.arrays import BOOL, FLOAT32, INT32, vector
from tracemill.model.fields import expect, extra_fields
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none, finite
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.token_json import Decoded, TokenArrayDecoder

_KEYS = frozenset(("content", "rewards", "idx"))
_STREAMS = {"generation_logprobs": "logprobs", "prev_logprobs": "trainer_logprobs", "advantages": "advantages"}
# The mask is a tensor of integers or of floats.
_ARRAYS = {"token_ids": INT32, "token_loss_mask": FLOAT32} | dict.fromkeys(_STREAMS, FLOAT32)
_READ = _KEYS | {*_ARRAYS, "filtered_rewards", "input_lengths", "sample_loss_mask"}
_WRAPPED_ARRAY = re.compile(rb'("(?:%s)": ?)\[(\[[^\[\]]*+\])\]' % "|".join(_ARRAYS).encode())
_DECODER = TokenArrayDecoder(_ARRAYS, lambda row: [row])
_PHASES: dict[str, Phase] = {"train": "train", "val": "eval"}


def _decode(frames: Iterable[Frame]) -> Iterator[Decoded]:
    """Decodes lines after taking each array out of its batch of one, so that it is read without a Python list."""
    logged, copies = tee(frames)
    unwrapped = (frame._replace(raw=_WRAPPED_ARRAY.sub(rb"\1\2", frame.raw)) for frame in copies)
    for frame, (decoded, value, surrogates) in zip(logged, _DECODER.decode(unwrapped), strict=True):
        yield frame._replace(fault=decoded.fault), value, surrogates


def _place(file: SourceFile) -> Place:
    return Place(file.folder, number_in(file.name, "step#"), _PHASES.get(file.name.partition("_")[0]))


def _unbatched(value: Any, item_type: type | tuple[type, ...] = object) -> Any:
    """Returns the item of a batch of one, and any other value as it is."""
    return value[0] if type(value) is list and len(value) == 1 and isinstance(value[0], item_type) else value


def _rollouts(row: dict[str, Any], record: Record) -> Iterator[Rollout]:
    trace = Trace(trace_id=id_of(record), extra=dumps_or_none(extra_fields(row, _READ - {"idx"})))
    # With dynamic sampling, `rewards` belongs to the batch before it was filtered.
    set_scores(trace, {"reward": _unbatched(row.get("filtered_rewards", row["rewards"]))}, "reward")
    if finite(_unbatched(row.get("sample_loss_mask"))) == 0:
        trace.dropped = "sample_loss_mask is 0"
    tokens = _tokens(row)
    texts, is_one_reply = _texts(expect(_unbatched(row["content"], list), list, "`content`"), tokens)
    task = set_rendered(trace, texts[0], texts[1] if is_one_reply else "".join(texts[1:]))
    if is_one_reply and texts[2:]:
        trace.messages[-1].extra = dumps_or_none({"followed_by": texts[2:]})
    if tokens:
        if not texts[0] and tokens.replies:
            # Rows that come from NeMo Gym have no text, so only the prompt's ids tell their tasks apart.
            task = stable_id(tokens.ids[: tokens.replies[0][0]].tobytes()), task[1]
        tokens.attach(trace)
        advantages = tokens.streams.get("advantages", np.empty(0))
        if len(advantages) and (advantages == advantages[0]).all():
            trace.advantage = finite(float(advantages[0]))
    yield Rollout(trace, task)


def _texts(content: list[Any], tokens: Tokens | None) -> tuple[list[str], bool]:
    """Returns the rendered prompt and the texts after it, and whether the first of those is the only reply."""
    texts = [expect(part["content"] if type(part) is dict else part, str, "a message") for part in content]
    replies = [at for at, part in enumerate(content) if type(part) is dict and part.get("role") == "assistant"]
    if replies:
        return ["".join(texts[: replies[0]]), *texts[replies[0] :]], len(replies) == 1
    if len(texts) < 2:
        raise BadRecord("`content` holds no reply")
    # Training rows have no roles. The prompt ends with the first text that opens a reply, if any does.
    end = next((at for at, text in enumerate(texts[:-1], 1) if text.endswith("<|im_start|>assistant\n")), 1)
    is_one_reply = len(tokens.replies) == 1 if tokens else len(texts) == end + 1
    return ["".join(texts[:end]), *texts[end:]], is_one_reply


def _tokens(row: dict[str, Any]) -> Tokens | None:
    """Returns the row's tokens without their padding, if it has any."""
    if row.get("token_ids") is None:
        return None
    length = _unbatched(row["input_lengths"])
    arrays = {name: vector(_unbatched(row[name], list), dtype, name) for name, dtype in _ARRAYS.items() if name in row}
    if type(length) is not int or not 0 <= length <= len(arrays["token_ids"]):
        raise BadRecord(f"`input_lengths` is {length!r:.40}, but there are {len(arrays['token_ids'])} token ids")
    streams = {name: arrays[key][:length] for key, name in _STREAMS.items() if key in arrays}
    return Tokens(arrays["token_ids"][:length], arrays["token_loss_mask"][:length].astype(BOOL), streams)


ADAPTER = rollout_adapter(
    "nemo-rl",
    {"rewards"},
    _place,
    _rollouts,
    is_record=lambda row: row.keys() >= _KEYS and type(row["content"]) is list,
    decode_lines=_decode,
)
