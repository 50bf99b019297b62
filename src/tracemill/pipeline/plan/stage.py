"""Turns a listing of files into parts: the batches of input that are parsed, and reused, as one."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import NamedTuple

import msgspec
import xxhash

from tracemill.adapters.base import Skip, Unit
from tracemill.adapters.registry import adapters
from tracemill.engine.runner import Runner
from tracemill.engine.state import Piece, Survey
from tracemill.engine.tasks import Task
from tracemill.errors import unknown_name
from tracemill.model.jsontext import LFS_POINTER
from tracemill.options import Options
from tracemill.pipeline.plan import scanning, shares
from tracemill.reading.files import COMPRESSED_COPY, SourceFile, compressed_copies
from tracemill.reading.held_out import held_out_files
from tracemill.reading.image_files import IMAGE_SUFFIXES
from tracemill.reading.listing import Listing, natural_order
from tracemill.storage.local import is_finder_file

# What a file costs beyond its bytes.
_FILE_WEIGHT = 16 << 10
_FILES_PER_PROBE = 64
_COMPRESSION_RATIO = 5
# A compressed file cannot be cut, so one that is more than this share of the input is unpacked into the work folder.
# That is three files at most. More than that keep the cores busy as they are.
_UNPACKED_SHARE = 0.25
# Why a file is skipped.
COPY_OF_ANOTHER = "a copy of another file"


class Job(NamedTuple):
    """A unit of files, and the format that reads it."""

    format: str
    unit: Unit
    # Set if only a share of its first file is read: about how many bytes of logs that is.
    share_weight: int | None = None

    @property
    def weight(self) -> int:
        if self.share_weight is not None:
            return _FILE_WEIGHT + self.share_weight
        return sum(_FILE_WEIGHT + file.size * (1 if file.plain else _COMPRESSION_RATIO) for file in self.unit.files)


@dataclass
class InputPlan:
    """What a build does with each file of its sources."""

    parts: list[list[Job]] = field(default_factory=list)
    # Each file that is read, and the format that reads it.
    read: list[tuple[SourceFile, str]] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    unrecognised: list[SourceFile] = field(default_factory=list)
    surveys: dict[str, Survey] = field(default_factory=dict)
    # The split of each log that is held out by its name, whether it is a file or lies in a built folder.
    held_out: dict[str, str] = field(default_factory=dict)


def plan_inputs(
    listing: Listing, options: Options, runner: Runner, earlier: dict[str, Survey], stored_paths: Sequence[str]
) -> InputPlan:
    """Recognises, groups, hashes and cuts the files. `earlier` holds the surveys of the last build.

    `stored_paths` are the logs whose rows may come from built folders. They count in telling a `test` by its `train`.
    """
    if options.format and options.format not in adapters():
        raise unknown_name("format", options.format, adapters())
    plan, fingerprint_of = InputPlan(), _fingerprinter(options)
    for file in listing.files:
        known = earlier.get(file.path)
        if known and known.fingerprint and known.fingerprint == fingerprint_of(file):
            plan.surveys[file.path] = known
    _probe(listing.files, plan.surveys, options, runner)
    jobs = _group(listing, plan, options)
    plan.held_out = held_out_files([*(file.path for file, _ in plan.read), *stored_paths])
    for file, _ in plan.read:
        file.held_out = plan.held_out.get(file.path)
    # An adapter may have taken files from outside the listing.
    if unlisted := [file for file, _ in plan.read if file.path not in plan.surveys]:
        _probe(unlisted, plan.surveys, options, runner)
    _unpack_largest(jobs, plan.surveys, options.part_bytes, runner)
    _scan(jobs, plan.surveys, earlier, options, runner)
    jobs = _without_copies(jobs, plan)
    cut = [job for job in jobs if _is_cut(job, options.part_bytes)]
    pieces = {job.unit.file.path: list(_pieces(job, plan.surveys[job.unit.file.path])) for job in cut}
    pieces |= _linked_shares([job for job in cut if adapters()[job.format].links], pieces, plan, options, runner)
    pieces |= _row_shares(jobs, options.part_bytes, runner)
    plan.parts = list(_pack(jobs, pieces, options.part_bytes))
    return plan


def _probe(files: Sequence[SourceFile], surveys: dict[str, Survey], options: Options, runner: Runner) -> None:
    """Surveys the files that have no survey yet, and tells each file what it was recognised as."""
    new = [file for file in files if file.path not in surveys]
    batches = [new[at : at + _FILES_PER_PROBE] for at in range(0, len(new), _FILES_PER_PROBE)]
    settings = options.format, options.map, options.record_bytes, options.part_bytes
    tasks = [Task(scanning.probe, (batch, *settings), batch[0].location, _probe_weight(batch)) for batch in batches]
    fingerprint_of = _fingerprinter(options)
    for batch, result in zip(batches, runner.run("recognise", tasks), strict=True):
        for file, found in zip(batch, result.metadata, strict=True):
            surveys[file.path] = msgspec.structs.replace(found, fingerprint=fingerprint_of(file))
    for file in files:
        known = surveys[file.path]
        file.format, file.kind, file.details, file.plain = known.format, known.kind, known.details, known.plain


def _probe_weight(files: Sequence[SourceFile]) -> int:
    """Returns the weight of a task that probes these files. It also hashes the small ones."""
    return sum(2 * _FILE_WEIGHT + min(file.size, 1 << 20) // 8 for file in files)


def _group(listing: Listing, plan: InputPlan, options: Options) -> list[Job]:
    """Lets each adapter group its files into units, and notes which files are read, skipped or unrecognised."""
    by_format = defaultdict(list)
    for file in listing.files:
        by_format[file.format].append(file)
    plan.skipped += [Skip(file, LFS_POINTER) for file in listing.files if file.kind == LFS_POINTER]
    plan.skipped += [Skip(file, COMPRESSED_COPY) for file in compressed_copies(listing.files)]
    jobs, taken = [], {skip.file.path for skip in plan.skipped}
    taken.update(filter(is_finder_file, (file.path for file in listing.files)))

    def take(name: str, files: list[SourceFile]) -> None:
        for found in adapters()[name].group([file for file in files if file.path not in taken], listing):
            if isinstance(found, Skip) and found.file.path not in taken:
                plan.skipped.append(found)
                taken.add(found.file.path)
            elif isinstance(found, Unit):
                jobs.append(Job(name, found))
                plan.read += [(file, name) for file in found.files if file.path not in taken]
                taken.update(file.path for file in found.files)

    for name in adapters():
        if name in by_format:
            take(name, by_format[name])
    if options.format:
        rest = [
            file for file in listing.files if not (file.path in taken or file.name.lower().endswith(IMAGE_SUFFIXES))
        ]
        for file in rest:
            file.format, file.kind, file.details = options.format, adapters()[options.format].default_kind, ""
        take(options.format, rest)
    plan.unrecognised = [file for file in listing.files if file.path not in taken]
    plan.read.sort(key=lambda entry: natural_order(entry[0]))
    return sorted(jobs, key=lambda job: natural_order(job.unit.file))


def _unpack_largest(jobs: Sequence[Job], surveys: dict[str, Survey], part_bytes: int, runner: Runner) -> None:
    """Unpacks and cuts each compressed file that would keep one core busy while the others idle."""
    least_weight = _UNPACKED_SHARE * sum(job.weight for job in jobs)
    new = []
    for job in jobs:
        file, survey = job.unit.file, surveys[job.unit.file.path]
        if file.plain:
            continue
        if not (job.unit.split == "lines" and file.size > part_bytes and job.weight > least_weight):
            survey.pieces = []
        elif survey.pieces:
            # Its pieces are known, so it is unpacked only if one of them must be parsed again.
            file.unpacked = ""
        else:
            new.append(file)
    for file, pieces in zip(new, _unpack(new, part_bytes, runner), strict=True):
        surveys[file.path].pieces, surveys[file.path].digest = pieces, ""


def _is_cut(job: Job, part_bytes: int) -> bool:
    """Returns whether the job's first file is cut into pieces at byte offsets."""
    file = job.unit.file
    has_offsets = job.unit.split in ("lines", "msgpack") and file.plain
    return file.unpacked is not None or (has_offsets and file.size > part_bytes)


def _scan(
    jobs: Sequence[Job], surveys: dict[str, Survey], earlier: dict[str, Survey], options: Options, runner: Runner
) -> None:
    """Cuts the large files that can be cut, and hashes every other file that has no digest yet."""
    cut: dict[str, Job] = {}
    whole: dict[str, SourceFile] = {}
    for job in jobs:
        files = job.unit.files
        if _is_cut(job, options.part_bytes):
            cut[job.unit.file.path], files = job, files[1:]
        whole.update((file.path, file) for file in files)
    unhashed = [file for path, file in whole.items() if not surveys[path].digest]
    hashing = [Task(scanning.hash_file, (file,), file.location, file.size, light=True) for file in unhashed]
    cutting = [
        (path, task)
        for path, job in cut.items()
        if not surveys[path].pieces
        for task in _cutting_tasks(job, earlier.get(path), options)
    ]

    results = runner.run("scan", [*hashing, *(task for _, task in cutting)])
    for file, result in zip(unhashed, results, strict=False):
        surveys[file.path].digest = result.metadata
    for (path, _), result in zip(cutting, results[len(hashing) :], strict=True):
        surveys[path].pieces += result.metadata
    for path, file in whole.items():
        file.digest = surveys[path].digest


def _cutting_tasks(job: Job, earlier: Survey | None, options: Options) -> list[Task]:
    """Returns the tasks that find the pieces of the job's first file, in order."""
    file = job.unit.file
    points = scanning.cut_points(file.size, options.part_bytes)
    if job.unit.split == "msgpack":
        return [Task(scanning.scan_packed, (file, points, options.record_bytes), file.location, file.size, light=True)]
    known_pieces = earlier.pieces if earlier and earlier.kind == file.kind else []
    by_point = {points[bisect_right(points, piece.start) - 1]: piece for piece in known_pieces}
    return [
        Task(scanning.scan_lines, (file, start, end, by_point.get(start)), file.location, end - start, light=True)
        for start, end in pairwise(points)
    ]


def _without_copies(jobs: Sequence[Job], plan: InputPlan) -> list[Job]:
    """Skips each file with the bytes of an earlier one, in the formats whose ids derive from the path.

    No later stage could tell that such a copy holds the same traces. A held-out file is no copy of one that is not.
    """
    kept = []
    seen: set[tuple[str | None, ...]] = set()
    copies = set()
    for job in jobs:
        if adapters()[job.format].skips_copies:
            survey = plan.surveys[job.unit.file.path]
            content = (job.unit.file.held_out, survey.digest, *(piece.digest for piece in survey.pieces))
            if content in seen:
                plan.skipped.append(Skip(job.unit.file, COPY_OF_ANOTHER))
                copies.add(job.unit.file.path)
                continue
            seen.add(content)
        kept.append(job)
    plan.read = [(file, name) for file, name in plan.read if file.path not in copies]
    return kept


def _linked_shares(
    jobs: Sequence[Job], pieces: dict[str, list[Job]], plan: InputPlan, options: Options, runner: Runner
) -> dict[str, list[Job]]:
    """Returns, by path, the jobs that read the logs whose lines may continue each other."""
    if not jobs:
        return {}
    every = [piece for job in jobs for piece in pieces[job.unit.file.path]]
    tasks = [shares.link_task(piece.format, piece.unit.file, options.record_bytes) for piece in every]
    needed = [piece for piece, task in zip(every, tasks, strict=True) if not runner.knows(task)]
    unpack_again(plan, needed, options.part_bytes, runner)
    tables = (result.files["lines"] for result in runner.run("link", tasks))
    found = {}
    for job in jobs:
        file = job.unit.file
        own = [piece.unit.file for piece in pieces[file.path]]
        shared = shares.linked_shares(file, own, list(islice(tables, len(own))), options.part_bytes)
        found[file.path] = [_with_file(job, *share) for share in shared]
    return found


def _row_shares(jobs: Sequence[Job], part_bytes: int, runner: Runner) -> dict[str, list[Job]]:
    """Returns, by path, the jobs that read the Parquet files which are too large for one."""
    parquet = [job for job in jobs if job.unit.split == "parquet" and job.unit.file.plain]
    large = [job for job in parquet if job.unit.file.size * _COMPRESSION_RATIO > part_bytes]
    results = runner.run("cut", [shares.row_task(job.unit.file, part_bytes) for job in large]) if large else []
    return {
        job.unit.file.path: [_with_file(job, *share) for share in shared]
        for job, result in zip(large, results, strict=True)
        if (shared := shares.row_shares(job.unit.file, result))
    }


def _with_file(job: Job, file: SourceFile, weight: int | None = None) -> Job:
    """Returns the job that reads a piece or a share in place of the whole first file."""
    return job._replace(unit=replace(job.unit, files=[file, *job.unit.files[1:]]), share_weight=weight)


def _pack(jobs: Sequence[Job], pieces: dict[str, list[Job]], part_bytes: int) -> Iterator[list[Job]]:
    """Yields the parts. One ends where a path's hash says so, so a new or removed file disturbs only its neighbours."""
    part: list[Job] = []
    weight = 0
    for job in jobs:
        if part and (job.weight >= part_bytes or job.unit.file.path in pieces or weight >= 2 * part_bytes):
            yield part
            part, weight = [], 0
        if job.unit.file.path in pieces:
            yield from ([piece] for piece in pieces[job.unit.file.path])
            continue
        part.append(job)
        weight += job.weight
        if xxhash.xxh3_64_intdigest(job.unit.file.path.encode()) % part_bytes < job.weight:
            yield part
            part, weight = [], 0
    if part:
        yield part


def _pieces(job: Job, known: Survey) -> Iterator[Job]:
    """Yields a job for each piece of the job's first file."""
    line = 1
    for piece in known.pieces:
        file = msgspec.structs.replace(
            job.unit.file, start=piece.start, size=piece.size, first_line=line, digest=piece.digest, plain=True
        )
        yield _with_file(job, file)
        line += piece.records


def _fingerprinter(options: Options) -> Callable[[SourceFile], str]:
    """Returns a function that hashes what a file's survey depends on, or gives "" if its times are too new to tell."""
    settings = repr((options.format, options.part_mb, options.recorded("read")))

    def fingerprint_of(file: SourceFile) -> str:
        known = file.location, file.size, file.stamp, settings
        return file.stamp and xxhash.xxh3_128_hexdigest(repr(known).encode(errors="replace"))

    return fingerprint_of


def _unpack(files: Sequence[SourceFile], part_bytes: int, runner: Runner) -> list[list[Piece]]:
    """Sets each file's `unpacked`, and returns its pieces. A damaged file has none, and is left to be read whole."""
    tasks = [Task(scanning.unpack_file, (file, part_bytes), file.location, file.size, light=True) for file in files]
    results = runner.run("unpack", tasks) if tasks else []
    for file, result in zip(files, results, strict=True):
        file.unpacked = result.files["plain"].location if result.files else None
    return [result.metadata for result in results]


def unpack_again(plan: InputPlan, needed: Sequence[Job], part_bytes: int, runner: Runner) -> None:
    """Unpacks the files that these jobs need. An unpacked copy is not kept between builds."""
    paths = {job.unit.file.path for job in needed if job.unit.file.unpacked == ""}
    files = {file.path: file for file, _ in plan.read if file.path in paths}
    for file, pieces in zip(files.values(), _unpack(list(files.values()), part_bytes, runner), strict=True):
        if pieces != plan.surveys[file.path].pieces:
            raise scanning.changed(file, "was rewritten")
    for piece in (job.unit.file for job in needed if job.unit.file.path in paths):
        piece.unpacked = files[piece.path].unpacked
