"""verifiers and prime-rl: episodes as JSONL or msgpack, v0 results, and annotations."""

import re
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.batches import Batch, joined
from tracemill.adapters.records import FileCounts, Record, is_bad_data
from tracemill.adapters.rl.verifiers import annotations, v0, v1
from tracemill.adapters.rl.verifiers.binary import decode_packed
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

_SKIPPED = {
    "deltas": "a delta stream of unfinished traces; finished ones are logged whole",
    "index": "an index into a trace stream",
    "batches": "packed micro-batches, which have no trace ids, text or rewards",
    "partial": "a chunk that was still being compressed",
}
_SIDE_FILES = ("metrics.jsonl", "metadata.json", "config.toml", "eval.log", "configs/resolved/eval.json")
_DELTA_KEYS = {"open", "nodes", "calls", "errors", "set", "links", "routing_repairs", "pending", "discard"}
_TRAINING_LAYOUT = re.compile(r"(/rollouts)?/step_\d+(/(train|eval)/(all|effective))?$|/monitors/file[^/]*(/.*)?$")
_STEP = re.compile(r"(?<![^/])step_(\d{1,18})(?=/)")
_PHASE = re.compile(r"/step_\d+/(train|eval)[/_]")
_EPISODE_OPENING = re.compile(rb'\{"id": ?"[^"]{1,200}", ?"(env|task)":')
_NOT_ONE_PER_LINE = re.compile(rb"\s*(\[|\{\r?\n)")
_V1 = ("episode", "trace")
_BATCH_BYTES, _FEWEST_IN_BATCH, _MOST_IN_BATCH = 4 << 20, 32, 2048
# So few decoded rows stay in the processor's cache, which makes them twice as quick to take apart.
_AT_ONCE = 128
# Below this, a batch gets its token arrays sooner from the plain parser's lists than by cutting them out.
_SHORT_LINE = 4096


def shape_of(keys: Set[Any]) -> str | None:
    """Row shapes are told apart by their keys, since file names and `version` have both been reused."""
    if "head" in keys or ("trace" in keys and keys & _DELTA_KEYS):
        return "deltas" if keys & {"traces", "trace"} else None
    if "traces" in keys and keys & {"id", "task", "env"}:
        return "episode"
    if "nodes" in keys and keys & {"task", "rewards"} and "root_id" not in keys:
        return "trace"
    if keys >= {"prompt", "completion", "reward"}:
        return "v0"
    if "offset" in keys and keys & {"trace_ids", "trace_id"}:
        return "index"
    if keys >= {"version", "trace_id"} and keys & {"info", "branches"}:
        return "annotation"
    return None


def recognise(head: Head) -> str | None:
    if re.fullmatch(r"rank_\d+\.bin|train_rollouts\.bin", head.file.name):
        return "batches"
    if head.file.name.endswith(".jsonl.zst.tmp"):
        return "partial"
    if shape := shape_of(head.packed_keys):
        return shape if shape in _SKIPPED else "msgpack"
    if shape := next(filter(None, (shape_of(record.keys()) for record in head.records)), None):
        return shape if shape in (*_SKIPPED, "annotation", "v0") else "episodes"
    if re.fullmatch(r"episodes-\d+\.msgpack", head.file.name):
        return "msgpack"
    if head.file.name.endswith(".msgpack") and b"\xa6traces" in head.data and b"\xa7sampled" in head.data:
        return "msgpack"
    if _NOT_ONE_PER_LINE.match(head.data) and head.opens_with_keys("task", "nodes", "message", "sampled"):
        return "array"
    # A first record that is cut off, or past the size limit, still shows how it began.
    begun = head.data.lstrip().startswith(b'{"') and not head.records
    return "episodes" if begun and head.opens_with_keys("id", "task", "traces") else None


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
            steps = _STEP.findall(file.path)
            context = {"folder": run_folder, "step": int(steps[-1]) if steps else None, "stream": in_stream}
            context["phase"] = next(reversed(_PHASE.findall(f"/{file.path}")), None)
            split: Any = {"msgpack": "msgpack", "array": None}.get(str(file.kind), "lines")
            yield Unit([file, *_companions(file, listing)], context, split)
            run_folders.add(run_folder)
    for folder in sorted(run_folders):
        for name in _SIDE_FILES:
            if (side_file := listing.find(folder, name)) and side_file.format is None:
                yield Skip(side_file, "settings or metrics of a verifiers run")


def _companions(file: SourceFile, listing: Listing) -> list[SourceFile]:
    if file.kind == "annotation":
        return [other for other in listing.below(file.folder) if other.path.endswith(annotations.CHUNK_SUFFIXES)]
    metadata = listing.find(file.folder, "metadata.json") if file.kind == "v0" else None
    return [metadata] if metadata else []


def _array_holders(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    def objects(holder: dict[str, Any], key: str) -> list[dict[str, Any]]:
        items = holder.get(key)
        return [item for item in items if type(item) is dict] if type(items) is list else []

    shape = shape_of(row.keys())
    if shape == "v0":
        yield from (turn["tokens"] for turn in objects(row, "trajectory") if type(turn.get("tokens")) is dict)
    elif shape == "annotation":
        yield from objects(row, "branches")
    else:
        for trace in objects(row, "traces") if shape == "episode" else [row]:
            yield from objects(trace, "nodes")


_LIFTER = TokenArrayDecoder(STREAM_TYPES | v0.STREAM_TYPES, _array_holders)


def read(unit: Unit, sink: Sink) -> None:
    if unit.file.kind == "msgpack":
        records = sink.decoded(unit.file, map(decode_packed, framing.packed(unit.file, sink.record_limit)))
    elif unit.file.kind == "array":
        elements = json_array.elements(unit.file, sink.record_limit, lambda row: shape_of(row.keys()) == "episode")
        records = sink.decoded(unit.file, elements)
    else:
        records = sink.records(unit.file, lambda frames: _not_stored_in_batches(frames, unit, sink))
    with annotations.Chunks(unit) as chunks:
        _store_all(records, unit, chunks, sink)


def _not_stored_in_batches(frames: Iterable[Frame], unit: Unit, sink: Sink) -> Iterator[Decoded]:
    """Store stretches of v1 rows many at a time, and give the other lines."""
    for some in framing.batched(frames, _BATCH_BYTES, _MOST_IN_BATCH):
        if len(some) < _FEWEST_IN_BATCH or not _store_batch(some, unit, sink):
            yield from split_glued(_LIFTER.decode(some), _EPISODE_OPENING)


def _store_batch(frames: list[Frame], unit: Unit, sink: Sink) -> bool:
    """False if some row is bad or of another shape. Reading them one by one then finds it, and the cause."""
    counts, runs = FileCounts(records=len(frames)), list[Run]()

    def read(some: list[Frame]) -> Batch:
        are_short = sum(len(frame.raw) for frame in some) < _SHORT_LINE * len(some)
        _, rows, surrogates = zip(*(map(decode_frame, some) if are_short else _LIFTER.decode(some)), strict=True)
        if not all(type(row) is dict and shape_of(row.keys()) in _V1 for row in rows):
            raise BadRecord("not a v1 row")
        batch, own_runs = to_batch(list(rows), [frame.line for frame in some], unit)
        counts.lone_surrogates += sum(surrogates)
        runs.extend(own_runs)
        return batch

    try:
        sink.batch(joined([read(frames[at : at + _AT_ONCE]) for at in range(0, len(frames), _AT_ONCE)]))
    except Exception as error:
        if is_bad_data(error):
            return False
        raise
    sink.counts[unit.file.path].add(counts)
    for run in runs:
        sink.run(run)
    return True


def _store_all(records: Iterator[Record], unit: Unit, chunks: annotations.Chunks, sink: Sink) -> None:
    metadata = v0.read_metadata(unit, sink.record_limit)
    for record in records:
        with record as row:
            shape = shape_of(row.keys())
            if shape in _V1:
                v1.store(row, record, unit, sink)
            elif shape == "v0":
                v0.store(row, record, unit, metadata, sink)
            elif shape == "annotation":
                annotations.store(row, unit, chunks, sink)
            elif shape:
                record.skip(_SKIPPED[shape])
            else:
                raise BadRecord("not a verifiers row: it has neither `traces`, `nodes` nor `completion`")


ADAPTER = Adapter(name="verifiers", recognise=recognise, group=group, read=read, default_kind="episodes")
