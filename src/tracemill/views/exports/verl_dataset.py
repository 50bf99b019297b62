"""Gives verl's SFT trainer the rows of tracemill's verl-tokens.parquet. verl imports this file, and tracemill does not.

Name it with `data.custom_cls.path=THIS_FILE data.custom_cls.name=TokenRows`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import Dataset


class TokenRows(Dataset[dict[str, torch.Tensor]]):  # type: ignore[misc]  # mypy skips torch
    """Rows of token ids with their loss masks. None is cut or padded."""

    def __init__(
        self,
        parquet_files: str | Sequence[str],
        tokenizer: Any,
        config: Mapping[str, Any],
        processor: Any = None,
        max_samples: int = -1,
    ) -> None:
        if config.get("pad_mode") != "no_padding":
            raise ValueError("TokenRows needs data.pad_mode=no_padding")
        files = [parquet_files] if isinstance(parquet_files, str) else parquet_files
        rows = pa.concat_tables(map(pq.read_table, files))
        self._rows = rows.slice(0, max_samples) if max_samples > 0 else rows
        # Qwen's vision models take four rows of positions, which for text are all the same.
        self._has_four_axes = "Qwen2VLImageProcessor" in type(getattr(processor, "image_processor", None)).__name__

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, at: int) -> dict[str, torch.Tensor]:
        ids, mask = (np.array(self._rows[name][at].values, np.int64) for name in ("input_ids", "loss_mask"))
        positions = torch.arange(len(ids))
        return {
            "input_ids": torch.from_numpy(ids),
            "position_ids": positions.repeat(4, 1) if self._has_four_axes else positions,
            "loss_mask": torch.from_numpy(mask),
        }
