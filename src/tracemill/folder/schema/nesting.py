"""Which rows of one table belong to which of another, or which items to which list."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class Nesting:
    """Each owner has the next `sizes[owner]` rows."""

    def __init__(self, sizes: Sequence[int] | np.ndarray) -> None:
        self.sizes = np.asarray(sizes, np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(self.sizes)])
        self.starts = self.offsets[:-1]

    @classmethod
    def of(cls, lists: pa.Array) -> "Nesting":
        """For the items of `lists.flatten()`."""
        return cls(pc.list_value_length(lists).fill_null(0).to_numpy())

    @cached_property
    def owner(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def place(self) -> np.ndarray:
        """Each row's number within its owner."""
        return np.asarray(np.arange(self.offsets[-1]) - self.starts[self.owner])

    def rows(self, owner: int) -> slice:
        return slice(int(self.offsets[owner]), int(self.offsets[owner + 1]))

    def inherited(self, columns: dict[str, pa.Array], *names: str) -> dict[str, pa.Array]:
        owner = pa.array(self.owner)
        return {name: columns[name].take(owner) for name in names if name in columns}

    def total(self, values: np.ndarray) -> np.ndarray:
        sums, filled = np.zeros(len(self.sizes), np.int64), self.sizes > 0
        sums[filled] = np.add.reduceat(values, self.starts[filled], dtype=np.int64)
        return sums

    def lists(self, items: pa.Array, nulls: np.ndarray | None = None) -> pa.Array:
        mask = None if nulls is None else pa.array(nulls)
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), items, mask=mask)
