"""The message trees of many whole traces, as arrays over their rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder.schema.arrow import flags

NO_ROW = -1


class Forest:
    def __init__(self, traces: pa.Table, messages: pa.Table) -> None:
        self.traces, self._messages = traces, messages
        self.sizes = traces["nodes"].to_numpy()
        # Each trace's first row, then the number of rows.
        self.starts = np.concatenate([[0], np.cumsum(self.sizes)])
        self.rows = np.arange(messages.num_rows)
        self.trace_of = np.repeat(np.arange(traces.num_rows), self.sizes)
        parents = self["parent"].fill_null(NO_ROW).to_numpy()
        self.parents = np.where(parents == NO_ROW, NO_ROW, parents + self.starts[self.trace_of])

    def __getitem__(self, column: str) -> pa.Array:
        return self._messages[column].chunk(0)

    def equals(self, column: str, value: object) -> np.ndarray:
        return flags(pc.equal(self[column], value))

    def nearest(self, wanted: np.ndarray) -> np.ndarray:
        """For each row, itself or its nearest ancestor that is wanted; failing that, its root."""
        found = np.where(wanted | (self.parents == NO_ROW), self.rows, self.parents)
        while not np.array_equal(further := found[found], found):
            found = further
        return found

    def count(self, rows: np.ndarray) -> np.ndarray:
        """How many of these rows each trace has. They are given by number or by a mask."""
        return np.bincount(self.trace_of[rows], minlength=len(self.sizes))


def joined(*texts: pa.Array) -> pa.Array:
    """Row by row, each followed by a separator. Null is as empty text."""
    parts = [text.cast(pa.large_string()) for text in texts]
    empty, separator = (pa.scalar(text, pa.large_string()) for text in ("", "\x1f"))
    return pc.binary_join_element_wise(*parts, empty, separator, null_handling="replace")
