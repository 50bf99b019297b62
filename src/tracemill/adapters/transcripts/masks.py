"""Reads the masks with which trainers mark a reply as context: on a turn, on its parts, or beside the turns."""

import re
from functools import lru_cache
from typing import Any

from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Message
from tracemill.model.incomplete import Incomplete, note_unknown
from tracemill.model.jsontext import finite, loads

# Each is false or 0 on a turn that is not trained.
_TRAIN_KEYS = frozenset(
    "weight loss_weight loss loss_scale loss_mask step_loss_mask train trained training trainable".split()
)
# Each is true on such a turn. `turn_mask` is SWE-Lego's.
_SKIP_KEYS = ("masked", "is_demo", "turn_mask")
# Beside a conversation, each says the same of all of it. There, `train` may name a split and `loss` a measurement.
_RECORD_KEYS = ("trainable", "weight", "loss_weight", "loss_scale")
_TOKEN_IDS = frozenset(("input_ids", "prompt_ids", "completion_ids", "token_ids"))
_SPAN_KEYS = ("train_detail", "training_detail")
_LOOKS_LIKE_MASK = re.compile(
    r"(?i)(?<!attention_)mask(s|ed)?$|(^|_)loss$|^loss(_(?!value)|weight|scale)|^train_?on|^(learn|ignore)$"
    r"|(^|_)(is|no|do|should|skip)_?train"
)
# A mask may also lie one level down, under any of these.
HOLDERS = frozenset(("metadata", "meta", "extra", "extra_info", "info", "additional_kwargs"))
_FLAGS = dict.fromkeys(("0", "0.0", "false"), False) | dict.fromkeys(("1", "1.0", "true"), True)


def mask_of(turn: dict[str, Any]) -> bool | str:
    """Returns whether a turn is trained, or else the key of a mask that is not understood or covers only part of it."""
    content = turn.get("content")
    if type(content) is not list and (len(turn) == 2 or not _may_hold_mask(tuple(turn))):
        return True
    by_key = {key: _trained_pieces(key, value, content) for key, value in turn.items() if value is not None}
    for holder in turn:
        if holder in HOLDERS:
            for key, value in masks_under(turn[holder]).items():
                by_key[f"{holder}.{key}"] = _trained_pieces(key, value, content)
    if {False} in by_key.values():
        return False
    return next((key for key, pieces in by_key.items() if pieces - {True}), True)


def take_record_masks(rest: dict[str, Any], messages: list[Message]) -> None:
    """Applies the masks that lie beside a conversation. Beside token ids, a mask is the tokens' and is left alone."""
    if not _TOKEN_IDS.isdisjoint(rest):
        return
    _take_masks(rest, messages)
    for key, value in rest.items():
        if key in HOLDERS:
            _take_masks(masks_under(value), messages)


def note_mask(replies: list[Message], key: str) -> None:
    """Marks the sampled replies as incomplete, because the mask under `key` is not understood."""
    for reply in replies:
        if reply.sampled:
            note_unknown(reply, "mask", key)
            reply.incomplete = Incomplete.UNREAD_MASK


def masks_under(holder: Any) -> dict[str, Any]:
    """Returns the entries of a `metadata` or the like that may be masks. A Parquet file keeps it as JSON text."""
    if type(holder) is str and holder.startswith("{"):
        try:
            holder = loads(holder)
        except BadRecord:
            return {}
    if type(holder) is not dict or not _TOKEN_IDS.isdisjoint(holder):
        return {}
    return {
        key: value
        for key, value in holder.items()
        # A fraction under a name such as `eval_loss` is a measurement.
        if value is not None and (key in _TRAIN_KEYS or (_may_be_mask(key) and (finite(value) or 0) in (0, 1)))
    }


def is_mask_key(key: str) -> bool:
    """Checks whether a key is a known mask, or is named like one."""
    return key in _TRAIN_KEYS or bool(_LOOKS_LIKE_MASK.search(key))


def flag(logged: Any) -> bool | None:
    """Reads a boolean that is written as such, as 1 or 0, or as text. Returns None for anything else."""
    return _FLAGS.get(str(logged).lower())


@lru_cache(1024)
def _may_be_mask(key: str) -> bool:
    return key in _SKIP_KEYS or key in _SPAN_KEYS or is_mask_key(key)


@lru_cache(1024)
def _may_hold_mask(keys: tuple[str, ...]) -> bool:
    """Checks whether a turn with these keys can be masked, other than by the parts of its content."""
    return any(key == "label" or key in HOLDERS or _may_be_mask(key) for key in keys)


def _take_masks(rest: dict[str, Any], messages: list[Message]) -> None:
    """Applies and removes the masks among these keys. A list has an entry for each message or for each reply."""
    replies = [message for message in messages if message.role == "assistant"]
    for key, value in list(rest.items()):
        if key in _RECORD_KEYS and flag(value) is False:
            value = [False] * len(messages)
        elif key == "loss_scale" and type(value) is str and value != "default" and finite(value) is None:
            # ms-swift's name for a rule, such as `last_round`.
            note_mask(replies, key)
        if type(value) is not list or not value or not is_mask_key(key):
            continue
        marked = messages if len(value) == len(messages) else replies
        if key in _TRAIN_KEYS and len(value) == len(marked) and all(isinstance(each, int | float) for each in value):
            for message, trained in zip(marked, value, strict=True):
                message.sampled = message.sampled and bool(trained)
            del rest[key]
        else:
            note_mask(replies, key)


def _trained_pieces(key: str, value: Any, content: Any) -> set[bool | None]:
    """Returns what one key of a turn says about its pieces: True for trained, False for not, None for unclear.

    The set is empty for a key that is no mask.
    """
    if key in _TRAIN_KEYS:
        weights = value if type(value) is list else [value]
        return {True if (finite(weight) or 0) > 0 else flag(weight) for weight in weights}
    if key in _SKIP_KEYS:
        return {None if flag(value) is None else not flag(value)}
    if key == "label" and type(value) is bool:
        return {value}
    if key in _SPAN_KEYS and type(value) is list and all(type(span) is dict for span in value):
        pieces: set[bool | None] = {flag(span.get("train")) is True for span in value}
        # Axolotl's offsets include the end, and what no span covers is not trained.
        covered = sum(span.get("end_offset", 0) - span.get("begin_offset", 0) + 1 for span in value)
        return pieces | {False} if pieces and covered < len(str(content)) else pieces
    if key == "content" and type(value) is list:
        return set(map(_is_trained_part, value))
    return {None} if key in _SPAN_KEYS or _LOOKS_LIKE_MASK.search(key) else set()


def _is_trained_part(part: Any) -> bool:
    return type(part) is not dict or all(flag(part[key]) is not False for key in _TRAIN_KEYS & part.keys())
