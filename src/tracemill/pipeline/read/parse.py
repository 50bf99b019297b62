"""Parses each part of the input into one or more shards."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from tracemill.adapters.records import FileCounts, adapter_bug, cause_of, is_bad_data
from tracemill.adapters.registry import adapters
from tracemill.adapters.sink import ShardWriter, Sink
from tracemill.engine.runner import Runner
from tracemill.engine.state import options_key
from tracemill.engine.tasks import Result, Task
from tracemill.errors import TracemillError
from tracemill.folder.shards import Shard
from tracemill.model.ids import stable_id
from tracemill.options import Options
from tracemill.pipeline.plan import scanning, shares
from tracemill.pipeline.plan.stage import InputPlan, Job, unpack_again
from tracemill.pipeline.read.images import NamedImages
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.image_files import ImageFiles, Sighting
from tracemill.storage.blobs import BlobStore


class _Found(msgspec.Struct):
    """What a task found beside its rows."""

    counts: dict[str, FileCounts]
    sightings: list[Sighting]


def parse(
    plan: InputPlan, images: NamedImages, options: Options, runner: Runner
) -> tuple[dict[int, Shard], dict[str, FileCounts], list[Sighting]]:
    """Returns the shards by number, the counts of each file's records by its path, and the image files named."""
    settings = options_key(options, "read")
    tasks = [
        Task(
            read_part,
            (part, options, images.files),
            _label(part),
            sum(job.weight for job in part),
            _key(part, settings),
        )
        for part in plan.parts
    ]
    for task in tasks:
        runner.forget(task, lambda known: not images.are_unchanged(msgspec.convert(known.metadata, _Found).sightings))
    needed = [part[0] for part, task in zip(plan.parts, tasks, strict=True) if not runner.knows(task)]
    unpack_again(plan, needed, options.part_bytes, runner)
    shards: dict[int, Shard] = {}
    counts: dict[str, FileCounts] = defaultdict(FileCounts)
    sightings: list[Sighting] = []
    for result in runner.run("read", tasks):
        first = len(shards)
        for name, blob in result.files.items():
            number, _, table = name.partition("/")
            shards.setdefault(first + int(number), {})[table] = blob
        found = msgspec.convert(result.metadata, _Found)
        for path, own in found.counts.items():
            counts[path].add(own)
        sightings += found.sightings
    return shards, counts, sightings


def read_part(store: BlobStore, part: Sequence[Job], options: Options, image_files: ImageFiles) -> Result:
    """Reads each unit with its adapter. The result's files are named `SHARD/TABLE`."""
    writer = ShardWriter(store)
    sink = Sink(writer, options.record_bytes, image_files)
    sink.field_map = options.map
    for name, unit, _ in part:
        sink.begin_unit(name, unit.files)
        try:
            adapters()[name].read(unit, sink)
        except FileNotFoundError:
            for file in unit.files:
                _check_unchanged(file, options)
            raise
        except (TracemillError, OSError, MemoryError):
            raise
        except Exception as error:
            if not is_bad_data(error):
                raise adapter_bug(name, unit.file.location, error) from error
            raw = framing.document(unit.file, sink.record_limit).raw
            sink.record(unit.file, unit.file.first_line, raw).reject(f"reading stopped early: {cause_of(error)}")
        sink.end_unit()
        for file in unit.files:
            _check_unchanged(file, options)
    writer.cut()
    files = {f"{number}/{table}": blob for number, shard in enumerate(writer.shards) for table, blob in shard.items()}
    return Result(files, _Found(dict(sink.counts), list(sink.attachments.sightings.values())))


def _check_unchanged(file: SourceFile, options: Options) -> None:
    """Checks that the file still begins with the bytes that were hashed for the task's key."""
    if not shares.is_unchanged(file, options.record_bytes):
        raise scanning.changed(file, "was rewritten")


def _key(part: Sequence[Job], settings: object) -> str:
    """Returns a hash of all that the rows of a part may depend on."""
    content = []
    for name, unit, _ in part:
        files = [(f.path, f.source, f.held_out, f.kind, f.details, f.start, f.first_line, f.digest) for f in unit.files]
        first = unit.file
        share = first.picked.numbers.tobytes() if first.picked else first.rows and first.rows.stop
        content.append((name, unit.context, files, share))
    return stable_id("read", settings, content)


def _label(part: Sequence[Job]) -> str:
    first = part[0].unit.file
    if len(part) > 1:
        return f"{first.location} to {part[-1].unit.file.location}"
    return first.location + (f", from line {first.first_line}" if first.first_line > 1 else "")
