"""Reads all inputs, and checks that they give something to build from."""

from collections.abc import Iterable, Sequence
from itertools import islice

from tracemill.adapters.records import FileCounts
from tracemill.adapters.transcripts.field_map import conversation_paths, suggestions
from tracemill.engine.runner import Runner
from tracemill.errors import TracemillError
from tracemill.folder import shards
from tracemill.folder.shards import Shard
from tracemill.model.jsontext import LFS_POINTER
from tracemill.options import Options
from tracemill.pipeline.plan.stage import InputPlan
from tracemill.pipeline.read.images import NamedImages
from tracemill.pipeline.read.parse import parse
from tracemill.pipeline.read.stored import IGNORED, ReadInputs, StoredInput, add_stored
from tracemill.reading.listing import Listing

_UNKNOWN_SHOWN = 10
_REJECTS_SHOWN = 5


class BadInput(TracemillError):
    """The sources cannot give a dataset, so nothing of this build is worth keeping."""


def read_inputs(
    sources: Sequence[str],
    listing: Listing,
    plan: InputPlan,
    stored: Sequence[StoredInput],
    images: NamedImages,
    options: Options,
    runner: Runner,
) -> ReadInputs:
    """Parses the logs and adds the rows of built folders. `sources` are as the user gave them, for messages."""
    given = ", ".join(sources)
    if not plan.parts and not stored:
        raise BadInput(f"{given}: nothing to read: {_why_nothing_to_read(listing, plan, options)}")
    parsed, counts, sightings = parse(plan, images, options, runner)
    read = ReadInputs.of_parsed(parsed, counts, plan)
    read.warnings += images.note(sightings)
    read.skipped += [(path, IGNORED) for path in listing.ignored]
    if stored:
        add_stored(read, stored, plan, listing, runner)

    total = read.total()
    read.warnings += _check_records(given, read, total, options)
    if total.lone_surrogates:
        read.warnings.append(f"{total.lone_surrogates} lone surrogates became U+FFFD")
    read.warnings += _unknown_content_warnings(read, total)
    read.warnings += [
        f"--map {field}={path}: no record of a conversation has a value there. Check the path."
        for field, path in options.map.items()
        if field not in total.mapped
    ]
    read.warnings += [f"--ignore {pattern!r} matches no source file" for pattern in listing.idle_patterns]
    if pointers := [skip.file.path for skip in plan.skipped if skip.reason == LFS_POINTER]:
        others = f". So are {len(pointers) - 1} more files" if len(pointers) > 1 else ""
        read.warnings.append(f"{pointers[0]} is {LFS_POINTER}{others}")
    for absent in listing.absent:
        runner.warn(absent)
    return read


def first_rejects(all_shards: Iterable[Shard], count: int) -> list[tuple[str, int, str]]:
    """Returns the path, line and reason of the first rejected records."""
    rows = (row for shard in all_shards for row in shards.rows(shard, "rejects", ["path", "line", "reason"]))
    return [(row["path"], row["line"], row["reason"]) for row in islice(rows, count)]


def _why_nothing_to_read(listing: Listing, plan: InputPlan, options: Options) -> str:
    """Returns the cause and the remedy for sources of which no file can be read."""
    if plan.skipped:
        cause = f"{plan.skipped[0].file.path} is {plan.skipped[0].reason}"
        if plan.skipped[0].reason == LFS_POINTER:
            return f"{cause}."
    elif listing.files:
        cause = f"no file is in a known format ({len(listing.files)} looked at, such as {listing.files[0].path})"
    elif listing.ignored:
        cause = "--ignore matches every file"
    elif listing.built_folders:
        cause = "it holds only what tracemill built, which is read only if it is named itself"
    else:
        cause = "it holds no files"
    lines = [f"{cause}. Name logs in a format that docs/formats.md lists."]
    if paths := conversation_paths(options.map):
        lines.append(f"--map finds no conversation at {' and '.join(paths)}.")
    lines += suggestions(plan.unrecognised, options.record_bytes)
    return "\n".join(lines)


def _check_records(given: str, read: ReadInputs, total: FileCounts, options: Options) -> list[str]:
    """Returns a warning about rejected records. Ends the build if none was stored, or under `--strict`."""
    if not total.rejected:
        if not read.shards:
            cause = f"all records were skipped ({'; '.join(total.skipped)})" if total.skipped else "it has no records"
            raise BadInput(f"{given}: nothing to store: {cause}. Check the source.")
        return []
    first = first_rejects(read.shards.values(), _REJECTS_SHOWN)
    places = "".join(f"\n  {path}, line {line}: {reason}" for path, line, reason in first)
    if total.rejected > _REJECTS_SHOWN:
        places += f"\n  and {total.rejected - _REJECTS_SHOWN} more"
    if not total.stored:
        raise BadInput(f"{given}: every record was rejected. Mend them, or check --format:{places}")
    rejected = f"{total.rejected} of {total.records} records"
    if options.strict:
        remedy = "Mend them, --ignore their files, or build without --strict"
        raise BadInput(f"{rejected} cannot be read. {remedy}:{places}")
    return [f"{rejected} were rejected; tables/rejects has them:{places}"]


def _unknown_content_warnings(read: ReadInputs, total: FileCounts) -> list[str]:
    """Returns a warning that lists the commonest kinds of content that no adapter understands."""
    found = sorted(total.unknown.items(), key=lambda item: (-item[1], item[0]))
    if not found:
        return []
    lines = ["these are not understood. They are stored, but the replies that they touch count as incomplete:"]
    for what, count in found[:_UNKNOWN_SHOWN]:
        first = next(path for path, counts in read.counts.items() if what in counts.unknown)
        lines.append(f"  {what} in {count} {'message' if count == 1 else 'messages'}, first in {first}")
    if len(found) > _UNKNOWN_SHOWN:
        lines.append(f"  and {len(found) - _UNKNOWN_SHOWN} more; manifest.json lists them")
    return ["\n".join(lines)]
