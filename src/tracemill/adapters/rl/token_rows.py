"""Flat rows of `input_ids`, `loss_mask` and `logprobs`, as a training loop of one's own writes them."""

import re
from collections.abc import Iterator
from typing import Any

from tracemill.adapters.metadata import grouping_in, main_name, opening_task
from tracemill.adapters.records import Record
from tracemill.adapters.rl.pickles import skipping_pickles
from tracemill.adapters.rl.rendered import looks_rendered, set_rendered
from tracemill.adapters.rl.rollouts import Place, Rollout, id_of, number_in, rollout_adapter, set_scores, task_json
from tracemill.adapters.rl.sequences import Tokens
from tracemill.adapters.transcripts.shapes import is_record as is_conversation
from tracemill.adapters.transcripts.shapes import take_conversations
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message, Trace
from tracemill.model.arrays import BOOL, FLOAT32, INT32, vector
from tracemill.model.fields import identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps_or_none, finite, loads
from tracemill.model.message import chain
from tracemill.providers.tools import tools_text
from tracemill.reading.files import SourceFile
from tracemill.reading.token_json import TokenArrayDecoder

_KEYS = frozenset(("input_ids", "loss_mask"))
_STREAMS = ("logprobs", "advantages", "trainer_logprobs", "reference_logprobs", "entropies")
_MASKS = ("loss_mask", "attention_mask")
_ARRAYS = {"input_ids": INT32} | dict.fromkeys(_MASKS, BOOL) | dict.fromkeys(_STREAMS, FLOAT32)
_TASK_KEYS = ("answer", "reference_answer", "ground_truth", "solution")
_STEP_FILE = r"(?i)(?:^|step[-_]?)#(?=\.)"


def _place(file: SourceFile) -> Place:
    """Files that differ only in their step are one run."""
    step = number_in(file.name, _STEP_FILE)
    return Place(file.path if step is None else f"{file.folder}/{re.sub(r'[0-9]+(?=[.])', '*', file.name)}", step)


def _rollouts(row: dict[str, Any], record: Record) -> Iterator[Rollout]:
    rest = {key: value for key, value in row.items() if value is not None}
    tokens, grouping = _take_tokens(rest), grouping_in(rest, rest.get("metadata"))
    trace = Trace(trace_id=id_of(record), step=grouping.step, phase=grouping.phase)
    data = {key: rest.pop(key) for key in _TASK_KEYS if key in rest}
    has_text = is_conversation(rest)
    if has_text:
        # Such a row has the id that it would have as a chat file.
        trace.trace_id = stable_id(record.path, record.line, loads(record.raw))
    reply_key = next((key for key in ("completion", "response") if type(rest.get(key)) is str), None)
    if reply_key and type(rest.get("prompt")) is str and looks_rendered(rest["prompt"]):
        task = set_rendered(trace, rest.pop("prompt"), rest.pop(reply_key), **data)
    elif has_text:
        trace.messages = chain(take_conversations(rest, last_reply_only=False)[0])
        task = opening_task(trace.messages, data)
    else:
        trace.messages, trace.rewritten = [Message(role="assistant", sampled=True)], True
        task = stable_id(tokens.ids[: tokens.mask.argmax()].tobytes()), task_json(**data)
    tokens.attach(trace)
    named = rest.pop("rewards") if type(rest.get("rewards")) is dict else {}
    scores = {key: rest.pop(key) for key in ("reward", "score") if key in rest} | named
    set_scores(trace, scores, main_name(scores))
    trace.logged_id = identifier(rest.pop("id", None), "`id`")
    trace.tools = tools_text(rest.pop("tools", None))
    trace.model, trace.truncated = rest.pop("model", None), rest.pop("truncated", None)
    trace.advantage, trace.temperature = (finite(rest.pop(key, None)) for key in ("advantage", "temperature"))
    trace.extra = dumps_or_none(rest)
    yield Rollout(trace, task, grouping.group)


def _take_tokens(rest: dict[str, Any]) -> Tokens:
    arrays = {name: _array(rest.pop(name), name) for name in _ARRAYS if name in rest}
    real = arrays.pop("attention_mask", None)
    tokens = Tokens(arrays.pop("input_ids"), arrays.pop("loss_mask"), arrays)
    if real is None or real.all():
        return tokens
    if len(real) != len(tokens.ids) or (tokens.mask & ~real).any():
        raise BadRecord("`attention_mask` must have a value for each token id, and cover all of `loss_mask`")
    return Tokens(tokens.ids[real], tokens.mask[real], tokens.streams)


def _array(logged: Any, name: str) -> Any:
    """A mask that was a tensor of floats holds 0.0 and 1.0."""
    if name in _MASKS and type(logged) is list and logged and type(logged[0]) is float:
        logged = vector(logged, FLOAT32, name)
        if ((logged != 0) & (logged != 1)).any():
            raise BadRecord(f"`{name}` must hold only 0 and 1")
        return logged.astype(BOOL)
    return vector(logged, _ARRAYS[name], name)


_DECODER = TokenArrayDecoder(_ARRAYS, lambda row: [row])
ADAPTER = skipping_pickles(rollout_adapter("token-rows", _KEYS, _place, _rollouts, decode_lines=_DECODER.decode))
