"""Shares out the records of the large files that cannot simply be cut at byte offsets.

A Parquet file is shared out by rows. In a log whose lines continue each other, as calls do, a first pass notes the keys
by which lines may be linked, and the lines that are joined by such keys go to one task, however far apart they lie.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from msgspec.structs import replace

from tracemill import storage
from tracemill.adapters.registry import adapters
from tracemill.engine.tasks import Result, Task
from tracemill.folder.parquet import write_table
from tracemill.model.ids import stable_id
from tracemill.pipeline.plan import scanning
from tracemill.reading import framing, parquet_rows
from tracemill.reading.files import BLOCK, PickedLines, SourceFile
from tracemill.reading.framing import Frame
from tracemill.storage.blobs import Blob, BlobStore

# A share of a group of rows has to decode the rows ahead of it, so a group has no more cuts than this.
_MOST_CUTS_IN_GROUP = 8
# A byte of calls takes several times as long to read as one of other logs, so their tasks are smaller.
_SHARES_OF_PIECE = 2
# A row for each line that is not blank. Its number and its start are counted from those of its piece.
_LINES = pa.schema(
    [
        *((name, pa.int64()) for name in ("number", "start", "size")),
        ("digest", pa.uint64()),
        *((name, pa.list_(pa.uint64())) for name in ("offers", "seeks")),
    ]
)


class Share(NamedTuple):
    """The records of a file that one task reads."""

    file: SourceFile
    # About how many bytes of logs they are.
    weight: int


def row_task(file: SourceFile, part_bytes: int) -> Task:
    """Returns the task whose result `row_shares` takes."""
    key = stable_id("rows", file.digest, part_bytes)
    return Task(cut_rows, (file, part_bytes), file.location, 0, key, light=True)


def cut_rows(store: BlobStore, file: SourceFile, part_bytes: int) -> Result:
    """Returns the first row, the end and the weight of each share of a Parquet file. A damaged file has none."""
    groups = parquet_rows.group_sizes(file)
    total = sum(size for _, size in groups)
    points = scanning.cut_points(total, part_bytes)
    # The row at each cut, and the bytes ahead of it.
    cuts, row, at = {0: 0}, 0, 0
    for count, size in groups:
        within = points[bisect_left(points, at) : bisect_left(points, at + size)]
        step = len(within) // _MOST_CUTS_IN_GROUP + 1
        cuts |= {row + (point - at) * count // size: point for point in within[::step]}
        row, at = row + count, at + size
    shares = [(first, end, cuts.get(end, total) - cuts[first]) for first, end in pairwise(sorted({*cuts, row}))]
    _check_digest(file)
    return Result(metadata=shares)


def row_shares(file: SourceFile, result: Result) -> list[Share]:
    """Returns the shares of a Parquet file, or none if it is best read whole."""
    cuts = result.metadata if len(result.metadata) > 1 else []
    return [Share(replace(file, rows=range(first, end), first_line=first + 1), weight) for first, end, weight in cuts]


def link_task(format_name: str, piece: SourceFile, limit: int) -> Task:
    """Returns the task that notes the keys of the lines in a piece of a log."""
    key = stable_id("links", format_name, piece.digest, piece.start == 0, limit)
    return Task(note_links, (format_name, piece, limit), piece.location, piece.size, key)


def note_links(store: BlobStore, format_name: str, piece: SourceFile, limit: int) -> Result:
    """Writes the table of a piece's lines."""
    links_of = adapters()[format_name].links
    assert links_of is not None
    numbers, digests, offers, seeks = [], [], [], []
    for frame, links in links_of(framing.lines(piece, limit)):
        numbers.append(frame.line - piece.first_line)
        digests.append(_line_digest(frame))
        offers.append(list(map(xxhash.xxh3_64_intdigest, links.offers)))
        seeks.append(list(map(xxhash.xxh3_64_intdigest, links.seeks)))
    _check_digest(piece)
    at, bounds = np.array(numbers, np.int64), _line_bounds(piece)
    columns = [at, bounds[at], bounds[at + 1] - bounds[at], digests, offers, seeks]
    return Result({"lines": write_table(store, pa.table(columns, _LINES))})


def linked_shares(
    file: SourceFile, pieces: Sequence[SourceFile], tables: Sequence[Blob], part_bytes: int
) -> Iterator[Share]:
    """Yields the shares of a log, given the table of each piece's lines.

    Lines that are linked go with the piece in which the first of them lies, so a log that grows keeps most shares.
    """
    read = [_read_lines(blob) for blob in tables]
    lines = pa.concat_tables(read)
    piece_of = np.repeat(np.arange(len(pieces)), [table.num_rows for table in read])
    numbers = lines["number"].to_numpy() + np.array([piece.first_line for piece in pieces])[piece_of]
    starts = lines["start"].to_numpy() + np.array([piece.start for piece in pieces])[piece_of]
    sizes, digests = lines["size"].to_numpy(), lines["digest"].to_numpy()

    leader = _first_linked(lines)
    led_bytes = np.bincount(leader, sizes, lines.num_rows).astype(np.int64)
    share_of, shares = np.empty(lines.num_rows, np.int64), 0
    # Rollouts of one prompt are linked too, so the first piece may lead many times its size.
    for piece, own in zip(pieces, _runs(piece_of, len(pieces)), strict=True):
        total = int(led_bytes[own].sum())
        count = max(1, round(_SHARES_OF_PIECE * total / max(piece.size, part_bytes)))
        share_of[own] = shares + (np.cumsum(led_bytes[own]) - led_bytes[own]) * count // (total + 1)
        shares += count
    share_of = share_of[leader]
    order = np.argsort(share_of, kind="stable")
    for run in _runs(share_of[order], shares):
        if len(at := order[run]):
            picked = PickedLines(numbers[at], starts[at], sizes[at])
            digest = _digest_of_lines(digests[at])
            share = replace(file, picked=picked, first_line=int(numbers[at[0]]), digest=digest, plain=True)
            yield Share(share, int(sizes[at].sum()))


def is_unchanged(file: SourceFile, limit: int) -> bool:
    """Checks that a file, a piece or a share still has the bytes that were hashed for a task's key."""
    now = storage.stat(file.location)
    if file.unpacked or (now is not None and file.stamp and now.stamp == file.stamp):
        return True
    if file.picked and now is not None:
        return file.digest == _digest_of_lines(np.fromiter(map(_line_digest, framing.lines(file, limit)), np.uint64))
    return file.digest == scanning.digest_of(file, file.start)


def _check_digest(file: SourceFile) -> None:
    if not is_unchanged(file, 0):
        raise scanning.changed(file, "was rewritten")


def _line_digest(frame: Frame) -> int:
    return xxhash.xxh3_64_intdigest(frame.raw)


def _digest_of_lines(digests: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(digests.tobytes())


def _line_bounds(piece: SourceFile) -> np.ndarray:
    """Returns the offset in a piece at which each of its lines begins, and then its size."""
    bounds = [np.zeros(1, np.int64)]
    with storage.open_read(piece.unpacked or piece.location) as raw:
        raw.seek(piece.start)
        for at in range(0, piece.size, BLOCK):
            block = np.frombuffer(raw.read(min(BLOCK, piece.size - at)), np.uint8)
            bounds.append(np.flatnonzero(block == ord("\n")) + at + 1)
    return np.append(np.concatenate(bounds), piece.size)


def _read_lines(blob: Blob) -> pa.Table:
    with storage.open_read(blob.location) as file:
        return pq.ParquetFile(file, pre_buffer=False).read(use_threads=False)


def _runs(values: np.ndarray, count: int) -> list[slice]:
    """Returns where each of the numbers below `count` lies among sorted values."""
    bounds = np.searchsorted(values, np.arange(count + 1))
    return list(map(slice, bounds[:-1], bounds[1:]))


def _first_linked(lines: pa.Table) -> np.ndarray:
    """Returns for each line the first line that it is linked to, directly or through others.

    A key that one line offers and another seeks links all the lines that have it.
    """
    sides = lines["offers"], lines["seeks"]
    offered, sought = (pc.list_flatten(side).to_numpy() for side in sides)
    keys = np.concatenate([offered, sought])
    holders = np.concatenate([pc.list_parent_indices(side).to_numpy() for side in sides])
    is_met = np.isin(keys, np.intersect1d(offered, sought))
    keys, holders = keys[is_met], holders[is_met]
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    others = holders[first][which]

    leader = np.arange(lines.num_rows)
    while not np.array_equal(ours := leader[holders], theirs := leader[others]):
        np.minimum.at(leader, np.maximum(ours, theirs), np.minimum(ours, theirs))
        while not np.array_equal(higher := leader[leader], leader):
            leader = higher
    return leader
