"""The per-token streams of an episode, which verifiers dumps as lists unless told otherwise."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_STREAM_TYPES = {
    "token_ids": np.int32,
    "mask": np.bool_,
    "is_content": np.bool_,
    **dict.fromkeys(("logprobs", "advantages", "reference_logprobs", "trainer_logprobs", "entropies"), np.float32),
}


def is_episode(value: Any) -> bool:
    """Before version 0.3, verifiers logged bare traces."""
    if not isinstance(value, Mapping):
        return False
    if "traces" in value:
        return isinstance(value["traces"], list | tuple) and bool(value.keys() & {"id", "task", "env"})
    return "nodes" in value and bool(value.keys() & {"task", "rewards"})


def with_stream_arrays(episode: Mapping[str, Any]) -> dict[str, Any]:
    """A copy whose nodes hold arrays in place of lists of numbers."""
    if "traces" in episode:
        return _with_each(episode, "traces", lambda trace: _with_each(trace, "nodes", _node))
    return _with_each(episode, "nodes", _node)


def _with_each(holder: Mapping[str, Any], key: str, convert: Callable[[Any], Any]) -> dict[str, Any]:
    if not isinstance(holder.get(key), list | tuple):
        return dict(holder)
    return {**holder, key: [convert(item) if isinstance(item, Mapping) else item for item in holder[key]]}


def _node(node: Mapping[str, Any]) -> dict[str, Any]:
    converted = {name: _array(node[name], dtype) for name, dtype in _STREAM_TYPES.items() if name in node}
    if isinstance(weights := node.get("loss_weights"), Mapping):
        converted["loss_weights"] = {name: _array(stream, np.float32) for name, stream in weights.items()}
    return {**node, **converted}


def _array(stream: Any, dtype: Any) -> Any:
    """In verifiers' own type if that changes no value, and otherwise in 64 bits."""
    if type(stream) is not list:
        return stream
    try:
        # verifiers writes NaN as null.
        wide = np.array(stream, np.float64) if dtype is np.float32 and None in stream else np.array(stream)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return stream
    if wide.dtype.kind not in "biuf":
        return stream
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
    return narrow if np.array_equal(narrow, wide, equal_nan=True) else wide
