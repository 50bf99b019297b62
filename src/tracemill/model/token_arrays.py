"""Reads the arrays that hold several values for each token: routed experts, top logprobs and sampling masks."""

import base64
import io
from typing import Any

import numpy as np

from tracemill.errors import BadRecord
from tracemill.model.arrays import FLOAT32, INT32, named, raw_array, to_numpy, vector
from tracemill.model.columns import RawArray, SamplingMask, TopLogprobs
from tracemill.model.message import MessageRow

# The entry of `arrays` for routing that cannot be matched with the tokens.
UNALIGNED_ROUTING = "logged_routed_experts"
NO_ROUTING = np.empty((0, 0, 0), np.uint8)
# How a .npy file begins, in base64.
_NPY_OPENING = "k05VTVBZ"


def routing_array(logged: Any) -> np.ndarray:
    """Returns expert ids from nested lists, an object of `dtype`, `shape` and `data`, or base64.

    vLLM's base64 holds a .npy file. SGLang's holds bare int32 values, so the result is flat.
    """
    if type(logged) is str:
        array = _from_base64(logged)
    elif isinstance(logged, np.ndarray):
        array = logged
    else:
        encoded = logged | {"__nd__": True} if type(logged) is dict else logged
        array = to_numpy(raw_array(encoded, "routed_experts"))
    if array.dtype.kind not in "iu":
        raise BadRecord(f"`routed_experts` must hold integers, not {array.dtype}")
    if type(logged) is list and array.size and array.min() >= 0:
        # Lists name no type, so they get the smallest, as vLLM chooses it.
        return array.astype(np.min_scalar_type(array.max()))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _from_base64(text: str) -> np.ndarray:
    try:
        data = base64.b64decode(text, validate=True)
        if not text.startswith(_NPY_OPENING):
            return np.frombuffer(data, INT32)
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise BadRecord(f"`routed_experts` is no array in base64: {error}") from None


def routing_text(routing: np.ndarray) -> str:
    """Returns an array as vLLM sends it: a .npy file in base64."""
    file = io.BytesIO()
    np.lib.format.write_array(file, routing, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def routing_start(routing: np.ndarray, tokens: int) -> int:
    """Returns the token of the first row in a server's routing of a call with this many tokens.

    A server may be asked to leave out the first rows. It has none for the last token, which no forward pass reads.
    """
    return max(0, tokens - 1 - len(routing))


def covers(routing: np.ndarray, tokens: int) -> bool:
    """Returns whether routing has a row for each of these tokens, or for all but the last."""
    return routing.ndim == 3 and len(routing) > 0 and len(routing) in (tokens, tokens - 1)


def with_last_row(routing: np.ndarray, tokens: int) -> np.ndarray:
    """Returns a row for each token. A missing last row becomes a copy of the one before, as it does in verifiers."""
    return routing if len(routing) == tokens else np.concatenate([routing, routing[-1:]])


def continued_routing(earlier: np.ndarray, start: int, rows: np.ndarray | None) -> np.ndarray:
    """Returns the first `start` rows of earlier routing followed by these, or no rows if that would leave a hole."""
    if rows is None or start > len(earlier) or (start and earlier.shape[1:] != rows.shape[1:]):
        return NO_ROUTING
    return np.concatenate([earlier[:start], rows]) if start else rows.copy()


def as_stored(routing: np.ndarray) -> RawArray:
    """Returns routing as the column `routed_experts` holds it."""
    return RawArray(routing.dtype.name, list(routing.shape), routing.tobytes())


def keep_unaligned(reply: MessageRow, routing: np.ndarray) -> None:
    """Keeps routing that fits no tokens among a reply's `arrays`."""
    reply.arrays = [*(reply.arrays or ()), named(UNALIGNED_ROUTING, routing)]


def read_top_logprobs(logged: Any) -> TopLogprobs:
    """Reads `ids` and `logprobs`, given as a pair or an object. Each has a row for each token, or `counts` cut them."""
    if isinstance(logged, list | tuple) and len(logged) == 2:
        logged = {"ids": logged[0], "logprobs": logged[1]}
    if type(logged) is not dict or not logged.keys() >= {"ids", "logprobs"}:
        raise BadRecord("`top_logprobs` must be a pair of ids and logprobs, each with a row for each token")
    ids, counts = _ragged(logged["ids"], logged.get("counts"), INT32, "top_logprobs.ids")
    logprobs, lengths = _ragged(logged["logprobs"], logged.get("counts"), FLOAT32, "top_logprobs.logprobs")
    if not np.array_equal(counts, lengths):
        raise BadRecord("`top_logprobs` must have as many logprobs as ids for each token")
    return TopLogprobs(ids, logprobs, counts)


def read_sampling_mask(logged: Any) -> SamplingMask:
    """Reads a row of ids for each token, or an object of flat `ids` and their `counts`."""
    ids, counts = (logged.get("ids"), logged.get("counts")) if type(logged) is dict else (logged, None)
    return SamplingMask(*_ragged(ids, counts, INT32, "sampling_mask"))


def _ragged(values: Any, counts: Any, dtype: np.dtype, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns values end to end, and how many belong to each token. Without `counts`, `values` holds rows."""
    if counts is None:
        values, counts = _joined_rows(values, name)
    flat, counts = vector(values, dtype, name), vector(counts, INT32, f"{name}.counts")
    if flat is None or len(flat) != counts.sum() or (counts < 0).any():
        raise BadRecord(f"`{name}` does not have the {counts.sum()} values that its `counts` add up to")
    return flat, counts


def _joined_rows(rows: Any, name: str) -> tuple[Any, Any]:
    """Returns the values of a matrix or of a list of rows end to end, and the length of each row."""
    if isinstance(rows, np.ndarray) and rows.ndim == 2 and rows.dtype != object:
        return rows.flatten(), np.full(len(rows), rows.shape[1], INT32)
    try:
        rows = [() if row is None else row for row in rows]
        counts = list(map(len, rows))
        if any(isinstance(row, np.ndarray) for row in rows) and any(counts):
            return np.concatenate([row for row in rows if len(row)]), counts
        return [value for row in rows for value in row], counts
    except (TypeError, ValueError):
        raise BadRecord(f"`{name}` must have a row of values for each token") from None
