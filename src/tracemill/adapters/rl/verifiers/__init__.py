"""Reads the logs of verifiers and prime-rl: episodes as JSONL or msgpack, v0 results, and annotations.

This file recognises them and sends each row to its reader. Start with `v1.py` and `nodes.py`, which read today's
episodes. `v1_batch.py` gives the same rows faster for many at once.

A whole episode on the same line as a torn one is recovered. In msgpack, a torn record also costs the records that its
declared length covers. Old v0 rows are numbered wrongly, and so are grouped by prompt and answer.
"""

import re
from collections.abc import Iterable, Iterator, Sequence, Set
from enum import StrEnum
from typing import Any

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.batches import Batch, joined
from tracemill.adapters.records import FileCounts, Record, is_bad_data
from tracemill.adapters.rl.packed import decode_packed
from tracemill.adapters.rl.verifiers import annotations, v0, v1
from tracemill.adapters.rl.verifiers.nodes import STREAM_TYPES
from tracemill.adapters.rl.verifiers.v1_batch import to_batch
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Run
from tracemill.reading import framing, json_array
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing
from tracemill.reading.token_json import Decoded, TokenArrayDecoder, decode_frame, split_glued


class Kind(StrEnum):
    """What a file or one of its rows holds."""

    # Rows of v1, and the files that hold them as JSON lines, as a JSON array or as msgpack.
    EPISODE = "episode"
    TRACE = "trace"
    EPISODES = "episodes"
    ARRAY = "array"
    MSGPACK = "msgpack"
    V0 = "v0"
    ANNOTATION = "annotation"
    # These are skipped.
    DELTAS = "deltas"
    INDEX = "index"
    BATCHES = "batches"
    PARTIAL = "partial"


_SKIPPED: dict[str | None, str] = {
    Kind.DELTAS: "a delta stream of unfinished traces; finished ones are logged whole",
    Kind.INDEX: "an index into a trace stream",
    Kind.BATCHES: "packed micro-batches, which have no trace ids, text or rewards",
    Kind.PARTIAL: "a chunk that was still being compressed",
}
_SIDE_FILES = ("metrics.jsonl", "metadata.json", "config.toml", "eval.log", "configs/resolved/eval.json")
_DELTA_KEYS = {"open", "nodes", "calls", "errors", "set", "links", "routing_repairs", "pending", "discard"}
_TRAINING_LAYOUT = re.compile(r"(/rollouts)?/step_\d+(/(train|eval)/(all|effective))?$|/monitors/file[^/]*(/.*)?$")
_STEP = re.compile(r"(?<![^/])step_(\d{1,18})(?=/)")
_PHASE = re.compile(r"/step_\d+/(train|eval)[/_]")
_EPISODE_OPENING = re.compile(rb'\{"id": ?"[^"]{1,200}", ?"(env|task)":')
_NOT_ONE_PER_LINE = re.compile(rb"\s*(\[|\{\r?\n)")
_V1 = (Kind.EPISODE, Kind.TRACE)
_BATCH_BYTES = 4 << 20
_FEWEST_IN_BATCH = 32
_MOST_IN_BATCH = 2048
# Rows are decoded this many at a time, so that they stay in the processor's cache. That halves the time.
_AT_ONCE = 128
# In lines below this many bytes, parsing the token arrays as lists is quicker than cutting them out.
_SHORT_LINE = 4096


def shape_of(keys: Set[Any]) -> Kind | None:
    """Returns the kind of a row with these keys. File names and `version` cannot tell, since both have been reused."""
    if "head" in keys or ("trace" in keys and keys & _DELTA_KEYS):
        return Kind.DELTAS if keys & {"traces", "trace"} else None
    if "traces" in keys and keys & {"id", "task", "env"}:
        return Kind.EPISODE
    if "nodes" in keys and keys & {"task", "rewards"} and "root_id" not in keys:
        return Kind.TRACE
    if keys >= {"prompt", "completion", "reward"}:
        return Kind.V0
    if "offset" in keys and keys & {"trace_ids", "trace_id"}:
        return Kind.INDEX
    if keys >= {"version", "trace_id"} and keys & {"info", "branches"}:
        return Kind.ANNOTATION
    return None


def recognise(head: Head) -> Kind | None:
    if re.fullmatch(r"rank_\d+\.bin|train_rollouts\.bin", head.file.name):
        return Kind.BATCHES
    if head.file.name.endswith(".jsonl.zst.tmp"):
        return Kind.PARTIAL
    if shape := shape_of(head.packed_keys):
        return shape if shape in _SKIPPED else Kind.MSGPACK
    if shape := next(filter(None, (shape_of(record.keys()) for record in head.records)), None):
        return shape if shape in (*_SKIPPED, Kind.ANNOTATION, Kind.V0) else Kind.EPISODES
    if re.fullmatch(r"episodes-\d+\.msgpack", head.file.name):
        return Kind.MSGPACK
    if head.file.name.endswith(".msgpack") and b"\xa6traces" in head.data and b"\xa7sampled" in head.data:
        return Kind.MSGPACK
    if _NOT_ONE_PER_LINE.match(head.data) and head.opens_with_keys("task", "nodes", "message", "sampled"):
        return Kind.ARRAY
    # A first record that is cut off, or past the size limit, still shows how it began.
    begun = head.data.lstrip().startswith(b'{"') and not head.records
    return Kind.EPISODES if begun and head.opens_with_keys("id", "task", "traces") else None


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    paths = {file.path for file in files}
    run_folders = set()
    for file in files:
        run_folder = _TRAINING_LAYOUT.sub("", file.folder)
        in_stream = "/monitors/file" in file.location
        if file.kind in _SKIPPED:
            yield Skip(file, _SKIPPED[file.kind])
        elif in_stream and file.path.endswith(".zst") and file.path.removesuffix(".zst") in paths:
            yield Skip(file, "a compressed copy of the chunk beside it")
        else:
            yield _unit(file, listing, run_folder, in_stream)
            run_folders.add(run_folder)
    for folder in sorted(run_folders):
        for name in _SIDE_FILES:
            if (side_file := listing.find(folder, name)) and side_file.format is None:
                yield Skip(side_file, "settings or metrics of a verifiers run")


def _unit(file: SourceFile, listing: Listing, run_folder: str, in_stream: bool) -> Unit:
    """Returns a file's unit, with the step and the phase that its path names."""
    steps, phases = _STEP.findall(file.path), _PHASE.findall(f"/{file.path}")
    context = {
        "folder": run_folder,
        "step": int(steps[-1]) if steps else None,
        "stream": in_stream,
        "phase": phases[-1] if phases else None,
    }
    files = [file, *_companions(file, listing)]
    if file.kind == Kind.ARRAY:
        return Unit(files, context)
    return Unit(files, context, "msgpack" if file.kind == Kind.MSGPACK else "lines")


def _companions(file: SourceFile, listing: Listing) -> list[SourceFile]:
    """Returns the files that are read with this one: the arrays of annotations, or the metadata of v0."""
    if file.kind == Kind.ANNOTATION:
        return [other for other in listing.below(file.folder) if other.path.endswith(annotations.CHUNK_SUFFIXES)]
    metadata = listing.find(file.folder, "metadata.json") if file.kind == Kind.V0 else None
    return [metadata] if metadata else []


def _array_holders(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the objects of a row that hold token arrays."""

    def objects(holder: dict[str, Any], key: str) -> list[dict[str, Any]]:
        items = holder.get(key)
        return [item for item in items if type(item) is dict] if type(items) is list else []

    shape = shape_of(row.keys())
    if shape == Kind.V0:
        yield from (turn["tokens"] for turn in objects(row, "trajectory") if type(turn.get("tokens")) is dict)
    elif shape == Kind.ANNOTATION:
        yield from objects(row, "branches")
    else:
        for trace in objects(row, "traces") if shape == Kind.EPISODE else [row]:
            yield from objects(trace, "nodes")


_DECODER = TokenArrayDecoder(STREAM_TYPES | v0.STREAM_TYPES, _array_holders)


def read(unit: Unit, sink: Sink) -> None:
    if unit.file.kind == Kind.MSGPACK:
        records = sink.decoded(unit.file, map(decode_packed, framing.packed(unit.file, sink.record_limit)))
    elif unit.file.kind == Kind.ARRAY:
        elements = json_array.elements(unit.file, sink.record_limit, lambda row: shape_of(row.keys()) == Kind.EPISODE)
        records = sink.decoded(unit.file, elements)
    else:
        records = sink.records(unit.file, lambda frames: _store_batches_and_decode_rest(frames, unit, sink))
    with annotations.Chunks(unit) as chunks:
        _store_all(records, unit, chunks, sink)


def _store_batches_and_decode_rest(frames: Iterable[Frame], unit: Unit, sink: Sink) -> Iterator[Decoded]:
    """Stores stretches of v1 rows many at a time, and yields the other lines decoded."""
    for some in framing.batched(frames, _BATCH_BYTES, _MOST_IN_BATCH):
        if len(some) < _FEWEST_IN_BATCH or not _store_batch(some, unit, sink):
            yield from split_glued(_DECODER.decode(some), _EPISODE_OPENING)


def _store_batch(frames: list[Frame], unit: Unit, sink: Sink) -> bool:
    """Stores v1 rows as one batch, or returns False if some row is bad or of another shape.

    Reading them one by one then finds that row, and the cause.
    """
    counts = FileCounts(records=len(frames))
    runs: list[Run] = []

    def batch_of(some: list[Frame]) -> Batch:
        are_short = sum(len(frame.raw) for frame in some) < _SHORT_LINE * len(some)
        decoded = map(decode_frame, some) if are_short else _DECODER.decode(some)
        _, rows, surrogates = zip(*decoded, strict=True)
        if not all(type(row) is dict and shape_of(row.keys()) in _V1 for row in rows):
            raise BadRecord("not a v1 row")
        batch, own_runs = to_batch(list(rows), [frame.line for frame in some], unit)
        counts.lone_surrogates += sum(surrogates)
        runs.extend(own_runs)
        return batch

    try:
        sink.batch(joined([batch_of(frames[at : at + _AT_ONCE]) for at in range(0, len(frames), _AT_ONCE)]))
    except Exception as error:
        if is_bad_data(error):
            return False
        raise
    sink.counts[unit.file.path].add(counts)
    for run in runs:
        sink.run(run)
    return True


def _store_all(records: Iterator[Record], unit: Unit, chunks: annotations.Chunks, sink: Sink) -> None:
    """Stores records one at a time."""
    metadata = v0.read_metadata(unit, sink.record_limit)
    for record in records:
        with record as row:
            shape = shape_of(row.keys())
            if shape in _V1:
                v1.store(row, record, unit, sink)
            elif shape == Kind.V0:
                v0.store(row, record, unit, metadata, sink)
            elif shape == Kind.ANNOTATION:
                annotations.store(row, unit, chunks, sink)
            elif shape:
                record.skip(_SKIPPED[shape])
            else:
                raise BadRecord("not a verifiers row: it has neither `traces`, `nodes` nor `completion`")


ADAPTER = Adapter(name="verifiers", recognise=recognise, group=group, read=read, default_kind=Kind.EPISODES)
