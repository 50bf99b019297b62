"""Reads traces back from a shard as message trees, a row group at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from tracemill.folder import shards
from tracemill.folder.media import Media
from tracemill.folder.schema.arrow import Nesting, flags
from tracemill.folder.shards import Shard
from tracemill.model.arrays import to_numpy
from tracemill.model.columns import NamedArray, RawArray
from tracemill.model.conversation import Conversation
from tracemill.model.message import Message, ToolCall

_LIST_ARRAYS = ("token_ids", "mask", "logprobs", "advantages")
_OTHER_ARRAYS = ("token_bytes", "routed_experts", "sampling_mask", "top_logprobs", "arrays")


class Branch(NamedTuple):
    """The nodes on one path from a root of a trace to a leaf."""

    number: int
    path: list[int]
    # The replies that this branch is the first to train.
    trained: frozenset[int]


class NumberLists:
    """A list column as one flat NumPy array, sliced on demand."""

    def __init__(self, column: pa.Array) -> None:
        self.offsets: list[int] = column.offsets.to_numpy().tolist()
        self._column = column

    @cached_property
    def flat(self) -> np.ndarray:
        values = self._column.values
        return flags(values) if values.type == pa.bool_() else cast(np.ndarray, values.to_numpy(zero_copy_only=False))

    def at(self, row: int) -> np.ndarray:
        """Returns one row's list."""
        return self.flat[self.offsets[row] : self.offsets[row + 1]]

    def length(self, row: int) -> int:
        return self.offsets[row + 1] - self.offsets[row]


class MessageBatch:
    """The messages of some whole traces. A column is read when it is first used."""

    def __init__(self, file: Any, groups: Sequence[int]) -> None:
        self._file, self._groups = file, groups
        self._values: dict[str, list[Any]] = {}
        self._columns: dict[str, pa.Array] = {}
        self._numbers: dict[str, NumberLists] = {}

    @property
    def size(self) -> int:
        """Returns the size in bytes, before compression."""
        return sum(self._file.metadata.row_group(group).total_byte_size for group in self._groups)

    def table(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Reads these columns, without keeping them."""
        return self._file.read_row_groups(self._groups, columns, use_threads=False)

    def column(self, name: str) -> pa.Array:
        """Returns a column as one Arrow array, which is kept."""
        if name not in self._columns:
            chunked = self.table([name]).column(0)
            self._columns[name] = chunked.chunk(0) if chunked.num_chunks == 1 else chunked.combine_chunks()
        return self._columns[name]

    def values(self, name: str) -> list[Any]:
        """Returns the Python values of a column that does not hold one entry per token."""
        if name not in self._values:
            self._values[name] = self.table([name]).column(0).to_pylist()
        return self._values[name]

    def numbers(self, name: str) -> NumberLists:
        """Returns a list column, or a list inside a struct column, such as `top_logprobs.ids`."""
        if name not in self._numbers:
            column = self.column(name)
            self._numbers[name] = NumberLists(column.flatten()[0] if "." in name else column)
        return self._numbers[name]

    def named_arrays(self, wanted: str = "") -> list[dict[str, NamedArray]]:
        """Returns, for each row, the entries of `arrays` whose names match a regular expression."""
        if (key := f"arrays:{wanted}") not in self._values:
            names = self.column("arrays.list.element.name")
            hits = pc.match_substring_regex(names.values.field("name"), wanted)
            found: list[dict[str, NamedArray]] = [{} for _ in range(len(names))]
            if hits.true_count:
                column = self.column("arrays")
                owners = pc.list_parent_indices(column).filter(hits).to_pylist()
                for row, entry in zip(owners, column.values.filter(hits).to_pylist(), strict=True):
                    found[row][entry["name"]] = NamedArray(**entry)
            self._values[key] = found
        return self._values[key]

    def at(self, rows: np.ndarray) -> list[Message]:
        """Returns the messages in these ascending rows. No column is kept for them, so that the text is held once."""

        def column(name: str) -> pa.Array | pa.ChunkedArray:
            values = self._columns[name] if name in self._columns else self.table([name])[0]
            return values if len(rows) == len(values) else values.take(rows)

        return messages_from(column)


def messages_from(column: Callable[[str], pa.Array | pa.ChunkedArray]) -> list[Message]:
    """Builds messages from the columns of `messages`, which it asks for by name."""
    columns = (
        tool_calls_of(column(name)) if name == "tool_calls" else _values(column(name))
        for name in Message.__struct_fields__
    )
    return list(map(Message, *columns))


def tool_calls_of(column: pa.Array | pa.ChunkedArray) -> list[list[ToolCall] | None]:
    """Returns the values of the column `tool_calls`."""
    calls = list(map(ToolCall, *(field.to_pylist() for field in pc.list_flatten(column).flatten())))
    sizes = pc.list_value_length(column).to_pylist()
    ends = accumulate(size or 0 for size in sizes)
    return [None if size is None else calls[end - size : end] for size, end in zip(sizes, ends, strict=True)]


def _values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    return [None] * len(column) if column.null_count == len(column) else cast(list[Any], column.to_pylist())


class Tree:
    """One trace. Node `n` is row `first + n` of `batch`. `read_nodes` is called only if its messages are needed."""

    def __init__(
        self, row: int, trace: dict[str, Any], batch: MessageBatch, first: int, read_nodes: Callable[[], list[Message]]
    ) -> None:
        self.row, self.trace, self.batch, self.first = row, trace, batch, first
        self._read_nodes = read_nodes
        self.size: int = trace["nodes"]

    @cached_property
    def nodes(self) -> list[Message]:
        return self._read_nodes() if self.size else []

    def column(self, name: str) -> list[Any]:
        """Returns the Python values of a column of `messages`, one for each node."""
        return self.batch.values(name)[self.first : self.first + self.size] if self.size else []

    def path_to(self, node: int | None) -> list[int]:
        return path_to(self.column("parent"), node)

    def branches(self, picked: Container[int] | None = None) -> list[Branch]:
        """Returns the branches that have a reply to train. With `picked`, only those nodes count as replies."""
        return branches(self.column("parent"), self.column("sampled"), self.column("withdrawn"), picked)

    def conversation(self, branch: Branch) -> Conversation:
        """Returns a branch as it was logged."""
        number, path, trained = branch
        messages = list(map(self.nodes.__getitem__, path))
        return Conversation(number, path, messages, trained, self.tools_for(path), intact=len(path))

    def incomplete(self) -> dict[int, str]:
        """Returns the replies that are not known to be whole, and why."""
        reasons = self.column("incomplete")
        return {node: why for node, why in enumerate(reasons) if why} if any(reasons) else {}

    def hide_summaries(self) -> None:
        """Takes the reasoning that is only a summary out of `nodes`. The model never wrote or saw that text."""
        if any(self.column("summarised")):
            self.nodes = [replace(node, reasoning=None) if node.summarised else node for node in self.nodes]

    def inline_media(self, media: Media) -> "Tree":
        """Spells out the attachments of `nodes` in Base64, as logs have them. Returns the same tree."""
        self.nodes = list(map(media.inlined, self.nodes))
        return self

    def tools_for(self, path: Sequence[int]) -> str | None:
        """Returns the logged tools of a path. Where some roots have their own tools, a root without has none."""
        if self._has_root_tools:
            return cast(str | None, self.batch.values("tools")[self.first + path[0]])
        return cast(str | None, self.trace["tools"])

    @cached_property
    def _has_root_tools(self) -> bool:
        return any(self.column("tools"))


def path_to(parents: Sequence[int | None], node: int | None) -> list[int]:
    """Returns the nodes from a root down to this one."""
    path = []
    while node is not None:
        path.append(node)
        node = parents[node]
    return path[::-1]


def leaves(parents: Sequence[int | None]) -> list[int]:
    """Returns the nodes that have no child."""
    return sorted(set(range(len(parents))).difference(parents))


def branches(
    parents: Sequence[int | None],
    sampled: Sequence[bool],
    withdrawn: Sequence[bool],
    picked: Container[int] | None = None,
) -> list[Branch]:
    """Returns the root-to-leaf paths that have a reply left to train, each reply in the first that holds it.

    A path that ends in withdrawn turns comes last and loses them. It is left out if another goes on from there.
    """
    waiting = {n for n in range(len(parents)) if sampled[n] and not withdrawn[n] and (picked is None or n in picked)}
    ends = list(enumerate(leaves(parents)))
    if any(withdrawn):
        # For each node, the last on its path that was not withdrawn.
        last: dict[int | None, int | None] = {None: None}
        for node, parent in enumerate(parents):
            last[node] = last[parent] if withdrawn[node] else node
        passed = {last[parent] for node, parent in enumerate(parents) if not withdrawn[node]}
        ends.sort(key=lambda numbered: withdrawn[numbered[1]])
        ends = [(number, end) for number, leaf in ends if (end := last[leaf]) is not None and end not in passed]
    found = []
    for number, end in ends:
        path = path_to(parents, end)
        if trained := frozenset(waiting.intersection(path)):
            waiting -= trained
            found.append(Branch(number, path, trained))
    return found


def without_replies(found: Sequence[Branch], left_out: Collection[int]) -> list[Branch]:
    """Returns the branches with these replies as context only. Such a reply is cut off if no trained one follows."""
    if not left_out:
        return list(found)
    kept = []
    for number, path, trained in found:
        if trained := trained.difference(left_out):
            last = path.index(max(trained))
            end = next((at for at in range(last, len(path)) if path[at] in left_out), len(path))
            kept.append(Branch(number, path[:end], trained))
    return kept


class TraceBatch(NamedTuple):
    """Consecutive traces of a shard, and the row groups that hold their messages."""

    span: slice
    traces: pa.Table
    messages: MessageBatch
    # Each trace's first row in `messages`, then the end of the last.
    starts: np.ndarray

    def column(self, name: str) -> pa.Array:
        """Returns a column of these traces' messages."""
        return self.messages.column(name)[self.starts[0] : self.starts[-1]]

    def trees(self, places: np.ndarray) -> Iterator[Tree]:
        """Yields the traces at these places in the batch."""
        traces = (trace for part in self.traces.take(places).to_batches(1024) for trace in part.to_pylist())
        firsts = self.starts[places]
        of_trace = Nesting(self.starts[places + 1] - firsts)
        # The messages of these traces are all made when the first of them is asked for.
        every = cache(lambda: self.messages.at(firsts[of_trace.owner] + of_trace.place))

        def nodes_of(number: int) -> list[Message]:
            return every()[of_trace.rows(number)]

        for number, (at, first, trace) in enumerate(zip(places.tolist(), firsts.tolist(), traces, strict=True)):
            yield Tree(self.span.start + at, trace, self.messages, first, partial(nodes_of, number))


def trace_batches(shard: Shard, columns: Sequence[str] | None = None) -> Iterator[TraceBatch]:
    """Yields a shard's traces in batches, with these columns. Messages can be read until the iteration ends."""
    table = shards.read(shard, "traces", columns and list(dict.fromkeys(["nodes", *columns])))
    starts = Nesting(table["nodes"].to_numpy()).offsets
    if "messages" not in shard:
        yield TraceBatch(slice(0, len(table)), table, MessageBatch(None, []), starts)
        return
    with shards.open_parquet(shard["messages"]) as file:
        bounds = [0, *accumulate(file.metadata.row_group(g).num_rows for g in range(file.num_row_groups))]
        row = 0
        while row < len(table):
            # Traces without messages join the next one that has any.
            reach = starts[min(np.searchsorted(starts, starts[row], "right"), len(table))]
            first, after = bisect_right(bounds, starts[row]) - 1, bisect_left(bounds, reach)
            end = int(np.searchsorted(starts, bounds[after], "right")) - 1
            messages = MessageBatch(file, range(first, after))
            yield TraceBatch(slice(row, end), table[row:end], messages, starts[row : end + 1] - bounds[first])
            row = end


def trees(shard: Shard, columns: Sequence[str] | None = None, rows: Sequence[int] | None = None) -> Iterator[Tree]:
    """Yields the shard's traces, or those at the given ascending rows."""
    for batch in trace_batches(shard, columns):
        start, stop = batch.span.start, batch.span.stop
        wanted = range(start, stop) if rows is None else rows[bisect_left(rows, start) : bisect_left(rows, stop)]
        if len(wanted):
            yield from batch.trees(np.array(wanted) - start)


def node_arrays(batch: MessageBatch, row: int) -> dict[str, np.ndarray]:
    """Returns a message's arrays by name, with no entry for a column that is null.

    The arrays are copies, so they can be changed and keep no row group in memory.
    """
    table = batch.table([*_LIST_ARRAYS, *_OTHER_ARRAYS])
    cells = {name: cell for name in table.column_names if (cell := table[name][row]).is_valid}
    found = {name: _flat(cells[name]) for name in _LIST_ARRAYS if name in cells}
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
