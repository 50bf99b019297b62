"""From a listing to parts: the batches of input that are parsed, and reused, as one."""

import os
import shutil
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import msgspec
import xxhash

from tracemill.adapters.base import Skip, Unit
from tracemill.adapters.registry import adapters
from tracemill.engine.runner import Runner
from tracemill.engine.state import Piece, Survey
from tracemill.engine.tasks import Result, Task
from tracemill.errors import BadRecord, unknown_name
from tracemill.model.jsontext import LFS_POINTER
from tracemill.options import Options
from tracemill.pipeline.plan import scanning
from tracemill.reading.files import BLOCK, COMPRESSED_COPY, SourceFile, compressed_copies
from tracemill.reading.held_out import held_out_files
from tracemill.reading.listing import Listing, natural_order
from tracemill.storage.blobs import BlobStore

# What a file costs beyond its bytes.
FILE_WEIGHT = 16 << 10
_FILES_PER_PROBE = 64
_COMPRESSION = 5
# So no more than three files are ever unpacked. More than that keep the cores busy as they are.
_UNPACKED_SHARE = 0.25


class Job(NamedTuple):
    format: str
    unit: Unit
    # The split that its file is held out in.
    held_out: str | None = None

    @property
    def weight(self) -> int:
        return sum(FILE_WEIGHT + file.size * (1 if file.plain else _COMPRESSION) for file in self.unit.files)


@dataclass
class Inputs:
    parts: list[list[Job]] = field(default_factory=list)
    # Each file that is read, and the format that reads it.
    read: list[tuple[SourceFile, str]] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    unrecognised: list[SourceFile] = field(default_factory=list)
    surveys: dict[str, Survey] = field(default_factory=dict)


def fingerprint(file: SourceFile, options: Options) -> str:
    """Empty if the file was written too lately for its times to vouch for its content."""
    known = file.location, file.size, file.stamp, options.format, options.part_mb, options.recorded("read")
    return file.stamp and xxhash.xxh3_128_hexdigest(repr(known).encode(errors="replace"))


def survey(
    listing: Listing, options: Options, runner: Runner, earlier: dict[str, Survey], kept_paths: Sequence[str] = ()
) -> Inputs:
    """`kept_paths` are logs whose rows stay even if they are gone. A `test` beside such a `train` stays held out."""
    if options.format and options.format not in adapters():
        raise unknown_name("format", options.format, adapters())
    inputs = Inputs()
    for file in listing.files:
        if (known := earlier.get(file.path)) and known.fingerprint and known.fingerprint == fingerprint(file, options):
            inputs.surveys[file.path] = known
    _probe(listing.files, inputs.surveys, options, runner)
    jobs = _group(listing, inputs, options)
    held_out = held_out_files([*(job.unit.file.path for job in jobs), *kept_paths])
    jobs = [job._replace(held_out=held_out.get(job.unit.file.path)) for job in jobs]
    if unlisted := [file for file, _ in inputs.read if file.path not in inputs.surveys]:
        _probe(unlisted, inputs.surveys, options, runner)
    _unpack_largest(jobs, inputs.surveys, options.part_bytes, runner)
    _scan(jobs, inputs.surveys, earlier, options, runner)
    jobs = _without_copies(jobs, inputs)
    inputs.parts = list(_pack(jobs, inputs.surveys, options.part_bytes))
    return inputs


def _probe(files: Sequence[SourceFile], surveys: dict[str, Survey], options: Options, runner: Runner) -> None:
    new = [file for file in files if file.path not in surveys]
    batches = [new[at : at + _FILES_PER_PROBE] for at in range(0, len(new), _FILES_PER_PROBE)]
    settings = options.format, options.map, options.record_bytes, options.part_bytes
    tasks = [Task(scanning.probe, (batch, *settings), batch[0].location, _probe_weight(batch)) for batch in batches]
    for batch, result in zip(batches, runner.run("recognise", tasks), strict=True):
        for file, found in zip(batch, result.metadata, strict=True):
            surveys[file.path] = msgspec.structs.replace(found, fingerprint=fingerprint(file, options))
    for file in files:
        known = surveys[file.path]
        file.format, file.kind, file.details, file.plain = known.format, known.kind, known.details, known.plain


def _probe_weight(files: Sequence[SourceFile]) -> int:
    """A small file is also hashed."""
    return sum(2 * FILE_WEIGHT + min(file.size, 1 << 20) // 8 for file in files)


def _group(listing: Listing, inputs: Inputs, options: Options) -> list[Job]:
    by_format = defaultdict(list)
    for file in listing.files:
        by_format[file.format].append(file)
    inputs.skipped += [Skip(file, LFS_POINTER) for file in listing.files if file.kind == LFS_POINTER]
    inputs.skipped += [Skip(file, COMPRESSED_COPY) for file in compressed_copies(listing.files)]
    jobs, taken = [], {skip.file.path for skip in inputs.skipped}

    def take(name: str, files: list[SourceFile]) -> None:
        for found in adapters()[name].group([file for file in files if file.path not in taken], listing):
            if isinstance(found, Skip) and found.file.path not in taken:
                inputs.skipped.append(found)
                taken.add(found.file.path)
            elif isinstance(found, Unit):
                jobs.append(Job(name, found))
                inputs.read += [(file, name) for file in found.files if file.path not in taken]
                taken.update(file.path for file in found.files)

    for name in adapters():
        if name in by_format:
            take(name, by_format[name])
    if options.format:
        rest = [file for file in listing.files if file.path not in taken]
        for file in rest:
            file.format, file.kind, file.details = options.format, adapters()[options.format].default_kind, ""
        take(options.format, rest)
    inputs.unrecognised = [file for file in listing.files if file.path not in taken]
    inputs.read.sort(key=lambda entry: natural_order(entry[0]))
    return sorted(jobs, key=lambda job: natural_order(job.unit.file))


def _unpack_largest(jobs: Sequence[Job], surveys: dict[str, Survey], part_bytes: int, runner: Runner) -> None:
    least, new = _UNPACKED_SHARE * sum(job.weight for job in jobs), []
    for job in (job for job in jobs if not job.unit.file.plain):
        file, known = job.unit.file, surveys[job.unit.file.path]
        if not (job.unit.split == "lines" and file.size > part_bytes and job.weight > least):
            known.pieces = []
        elif known.pieces:
            file.unpacked = ""
        else:
            new.append(file)
    for file, pieces in zip(new, unpack(new, part_bytes, runner), strict=True):
        surveys[file.path].pieces, surveys[file.path].digest = pieces, ""


def _is_cut(job: Job, part_bytes: int) -> bool:
    file = job.unit.file
    return file.unpacked is not None or (job.unit.split is not None and file.plain and file.size > part_bytes)


def _scan(
    jobs: Sequence[Job], surveys: dict[str, Survey], earlier: dict[str, Survey], options: Options, runner: Runner
) -> None:
    """Cut the large files that can be, and hash every other file that has no digest yet."""
    cut = {job.unit.file.path: job for job in jobs if _is_cut(job, options.part_bytes)}
    whole = {file.path: file for job in jobs for file in job.unit.files[_is_cut(job, options.part_bytes) :]}
    unhashed = [file for path, file in whole.items() if not surveys[path].digest]
    tasks = [Task(scanning.hash_files, ([file],), file.location, file.size, light=True) for file in unhashed]
    owners = []
    for path, job in cut.items():
        if surveys[path].pieces:
            continue
        file = job.unit.file
        points = scanning.cut_points(file.size, options.part_bytes)
        if job.unit.split == "msgpack":
            new = [Task(scanning.scan_packed, (file, points, options.record_bytes), file.location, file.size)]
        else:
            before = earlier[path].pieces if path in earlier and earlier[path].kind == file.kind else []
            by_point = {points[bisect_right(points, piece.start) - 1]: piece for piece in before}
            new = [
                Task(scanning.scan_lines, (file, start, end, by_point.get(start)), file.location, end - start)
                for start, end in pairwise(points)
            ]
        tasks += [task._replace(light=True) for task in new]
        owners += [path] * len(new)
    results = runner.run("scan", tasks)
    for file, result in zip(unhashed, results, strict=False):
        surveys[file.path].digest = result.metadata[0]
    for path, result in zip(owners, results[len(unhashed) :], strict=True):
        surveys[path].pieces += result.metadata
    for path, file in whole.items():
        file.digest = surveys[path].digest


def _without_copies(jobs: Sequence[Job], inputs: Inputs) -> list[Job]:
    """Where ids derive from the path, nothing later could tell that a copy holds the same traces."""
    kept, seen, copies = [], set[tuple[str, ...]](), set[str]()
    for job in jobs:
        if adapters()[job.format].skips_copies:
            known = inputs.surveys[job.unit.file.path]
            content = (known.digest, *(piece.digest for piece in known.pieces))
            if content in seen:
                inputs.skipped.append(Skip(job.unit.file, "a copy of another file"))
                copies.add(job.unit.file.path)
                continue
            seen.add(content)
        kept.append(job)
    inputs.read = [entry for entry in inputs.read if entry[0].path not in copies]
    return kept


def _pack(jobs: Sequence[Job], surveys: dict[str, Survey], part_bytes: int) -> Iterator[list[Job]]:
    """A part ends where a path's hash says so, so that a new or removed file disturbs only its neighbours."""
    part: list[Job] = []
    weight = 0
    for job in jobs:
        if part and (job.weight >= part_bytes or weight >= 2 * part_bytes):
            yield part
            part, weight = [], 0
        if _is_cut(job, part_bytes):
            yield from ([piece] for piece in _pieces(job, surveys[job.unit.file.path]))
            continue
        part.append(job)
        weight += job.weight
        if xxhash.xxh3_64_intdigest(job.unit.file.path.encode()) % part_bytes < job.weight:
            yield part
            part, weight = [], 0
    if part:
        yield part


def unpack_again(inputs: Inputs, needed: Sequence[Job], part_bytes: int, runner: Runner) -> None:
    """An unpacked copy is not kept between builds, so it is made again if one of its pieces must be parsed."""
    paths = {job.unit.file.path for job in needed if job.unit.file.unpacked == ""}
    files = {file.path: file for file, _ in inputs.read if file.path in paths}
    for file, pieces in zip(files.values(), unpack(list(files.values()), part_bytes, runner), strict=True):
        if pieces != inputs.surveys[file.path].pieces:
            raise scanning.changed(file, "was rewritten")
    for piece in (job.unit.file for job in needed if job.unit.file.path in paths):
        piece.unpacked = files[piece.path].unpacked


def _pieces(job: Job, known: Survey) -> Iterator[Job]:
    line = 1
    for piece in known.pieces:
        file = msgspec.structs.replace(
            job.unit.file, start=piece.start, size=piece.size, first_line=line, digest=piece.digest, plain=True
        )
        yield job._replace(unit=replace(job.unit, files=[file, *job.unit.files[1:]]))
        line += piece.records


def unpack(files: Sequence[SourceFile], part_bytes: int, runner: Runner) -> list[list[Piece]]:
    """Sets each file's `unpacked`, and gives its pieces. A damaged file has none, and is left to be read whole."""
    tasks = [Task(_unpack, (file, part_bytes), file.location, file.size, light=True) for file in files]
    results = runner.run("unpack", tasks) if tasks else []
    for file, result in zip(files, results, strict=True):
        file.unpacked = result.files["plain"].location if result.files else None
    return [result.metadata for result in results]


def _unpack(store: BlobStore, file: SourceFile, part_bytes: int) -> Result:
    try:
        with open(path := store.scratch_path(), "wb") as plain, file.open() as stream:
            shutil.copyfileobj(stream, plain, BLOCK)
    except BadRecord:
        os.remove(path)
        return Result(metadata=[])
    copy = SourceFile(file.path, path, os.path.getsize(path), "")
    stretches = pairwise(scanning.cut_points(copy.size, part_bytes))
    pieces = [
        piece for start, end in stretches for piece in scanning.scan_lines(store, copy, start, end, None).metadata
    ]
    return Result({"plain": store.put(path)} if pieces else {}, pieces)
