"""Turns rows of `rl` or `rl-tree` into a batch of tensors. No other module imports torch."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from tracemill.errors import UsageError

# These are in a batch if all of its rows have them.
_RECORDED = ("logprobs", "reference_logprobs", "trainer_logprobs", "entropies")

Row = Mapping[str, Any]


def collate(
    rows: Iterable[Row] | pl.DataFrame | pl.LazyFrame, *, pad_id: int = 0, mask_dtype: Any = "float32"
) -> dict[str, Any]:
    """Returns rows of `rl` or `rl-tree` as tensors, padded on the right, that a transformers model takes.

    The model reads `input_ids`, `position_ids` and `attention_mask`. The logit that predicts a token is at its
    `logit_index`. For the loss there are `loss_mask`, `advantages`, and `logprobs` where they were recorded.
    Each of the `loss_weights` is under `loss_weights/NAME`, with 0 in the rows that lack it.

    Tree rows get a dense, additive mask of `mask_dtype`, which should be the model's. With None they get no mask, and
    `subtree_end` serves to make a sparse one.
    """
    try:
        import torch
    except ImportError:
        raise UsageError("tracemill.collate needs torch. Install it with `pip install torch`.") from None

    listed = _rows_of(rows.lazy().collect()) if isinstance(rows, pl.DataFrame | pl.LazyFrame) else list(rows)
    if not listed or not all(isinstance(row, Mapping) and {"input_ids", "loss_mask"} <= row.keys() for row in listed):
        raise UsageError("collate takes one or more rows of the view rl or rl-tree, as dicts or a Polars DataFrame.")
    batch = {name: torch.from_numpy(values) for name, values in _padded(listed, pad_id).items()}

    places = torch.arange(batch["input_ids"].shape[1])
    if all(row.get("parents") is None for row in listed):
        lengths = torch.tensor([len(row["input_ids"]) for row in listed])
        batch["attention_mask"] = (places < lengths[:, None]).long()
    elif mask_dtype is not None:
        # A boolean mask would be smaller, but eager attention adds it to the scores as if it were numbers.
        dtype = getattr(torch, mask_dtype) if isinstance(mask_dtype, str) else mask_dtype
        query = places[:, None]
        hidden = (query < places) | (query >= batch["subtree_end"][:, None, None, :])
        batch["attention_mask"] = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
    return batch


def _rows_of(frame: pl.DataFrame) -> list[Row]:
    """Returns a frame's rows, with each list of numbers as an array."""
    columns = {
        column.name: [None if cell is None else cell.to_numpy() for cell in column]
        for column in frame
        if isinstance(column.dtype, pl.List) and not column.dtype.inner.is_nested()
    }
    columns |= {name: frame[name].to_list() for name in ("advantage", "loss_weights") if name in frame.columns}
    return [{name: cells[at] for name, cells in columns.items()} for at in range(frame.height)]


def _padded(rows: list[Row], pad_id: int) -> dict[str, np.ndarray]:
    """Returns each per-token column as a matrix, with a row for each of these."""
    columns = [_per_token(row) for row in rows]
    shape = len(rows), max(len(row["input_ids"]) for row in rows)
    batch = {}
    for name, first in columns[0].items():
        if not all(name in row for row in columns):
            continue
        batch[name] = matrix = np.full(shape, pad_id if name == "input_ids" else 0, first.dtype)
        if name == "subtree_end":
            # A pad sees itself, since attention to nothing gives NaN.
            matrix[:] = np.arange(1, shape[1] + 1)
        for line, arrays in zip(matrix, columns, strict=True):
            line[: len(arrays[name])] = arrays[name]
    for at, row in enumerate(rows):
        for weights in () if row.get("loss_weights") is None else row["loss_weights"]:
            matrix = batch.setdefault(f"loss_weights/{weights['name']}", np.zeros(shape, np.float32))
            matrix[at, : len(weights["values"])] = weights["values"]
    return batch


def _per_token(row: Row) -> dict[str, np.ndarray]:
    """Returns a row's arrays. A row of `rl` is a tree with no fork."""
    length = len(row["input_ids"])
    is_tree = row.get("parents") is not None
    parents = np.asarray(row["parents"], np.int64) if is_tree else np.arange(-1, length - 1)
    loss_mask = np.asarray(row["loss_mask"], bool)
    arrays = {
        "input_ids": np.asarray(row["input_ids"], np.int64),
        "position_ids": np.asarray(row["position_ids"], np.int64) if is_tree else np.arange(length),
        "subtree_end": np.asarray(row["subtree_end"], np.int64) if is_tree else np.full(length, length),
        # Nothing predicts a first token, and none is in the loss.
        "logit_index": parents.clip(min=0),
        "loss_mask": loss_mask,
    }
    advantages = row.get("advantage")
    # pandas, and `datasets` with a format, give NaN for a null.
    if advantages is None or math.isnan(advantages):
        advantages = row.get("advantages")
    if advantages is not None:
        arrays["advantages"] = np.where(loss_mask, np.asarray(advantages, np.float32), np.float32(0))
    return arrays | {name: np.asarray(row[name], np.float32) for name in _RECORDED if row.get(name) is not None}
