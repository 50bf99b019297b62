"""Reads the arrays of one stored message as NumPy arrays."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pyarrow as pa

from tracemill.folder.trees import MessageBatch
from tracemill.model.arrays import to_numpy
from tracemill.model.columns import NamedArray, RawArray

_FLAT = ("token_ids", "mask", "logprobs", "advantages")
_OTHERS = ("token_bytes", "routed_experts", "sampling_mask", "top_logprobs", "arrays")


def node_arrays(batch: MessageBatch, row: int) -> dict[str, np.ndarray]:
    """Returns a message's arrays by name, with no entry for a column that is null.

    The arrays are copies, so they can be changed and keep no row group in memory.
    """
    table = batch.table([*_FLAT, *_OTHERS])
    cells = {name: cell for name in table.column_names if (cell := table[name][row]).is_valid}
    found = {name: _flat(cells[name]) for name in _FLAT if name in cells}
    if "token_bytes" in cells:
        found["token_bytes"] = _objects(cells["token_bytes"].as_py())
    if "routed_experts" in cells:
        found["routed_experts"] = to_numpy(RawArray(**cells["routed_experts"].as_py())).copy()
    if "sampling_mask" in cells:
        found["sampling_mask"] = _per_token(cells["sampling_mask"], "ids")
    if "top_logprobs" in cells:
        found |= {f"top_logprobs/{field}": _per_token(cells["top_logprobs"], field) for field in ("ids", "logprobs")}
    if "arrays" in cells:
        found |= {entry["name"]: to_numpy(NamedArray(**entry)).copy() for entry in cells["arrays"].as_py()}
    return found


def _flat(cell: pa.ListScalar) -> np.ndarray:
    return cast(np.ndarray, cell.values.to_numpy(zero_copy_only=False, writable=True))


def _per_token(cell: pa.StructScalar, field: str) -> np.ndarray:
    """Returns a row for each token: a matrix if all rows are as long, and otherwise an array of unpadded arrays."""
    values, counts = _flat(cell[field]), _flat(cell["counts"])
    if len(np.unique(counts)) <= 1:
        return values.reshape(len(counts), counts.max(initial=0))
    return _objects(np.split(values, counts.cumsum()[:-1]))


def _objects(items: Sequence[object]) -> np.ndarray:
    return np.fromiter(items, object, len(items))
