"""Keeps the file of verdicts for the viewer, and spells the build command that applies it.

The file is only ever appended to, a whole line at once, so tabs and viewers can share it and a kill loses nothing.
"""

import os
import shlex
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
import polars as pl

from tracemill import storage
from tracemill.engine.state import load_state
from tracemill.errors import TracemillError, UsageError
from tracemill.explore.dataset import Dataset
from tracemill.explore.trace_list import PLACE
from tracemill.explore.transcript import Transcript
from tracemill.folder import shards
from tracemill.options import Options
from tracemill.options.parsing import declared, parse_options
from tracemill.pipeline.select.verdicts import Placed, Target, Verdict, place_verdicts, read_verdicts
from tracemill.viewer.folder import Build


class Change(msgspec.Struct, forbid_unknown_fields=True):
    """What a page asks to be saved. A field that it leaves out keeps its value."""

    # What `subject` gave when the page was made, so that the verdict is on the text that was seen.
    subject: Verdict
    verdict: Literal["good", "bad"] | msgspec.UnsetType | None = msgspec.UNSET
    note: str | msgspec.UnsetType | None = msgspec.UNSET


def subject(transcript: Transcript, node: int | None = None) -> Verdict:
    """Returns an empty verdict on a trace, or on one of its replies."""
    trace, anchors = transcript.trace, transcript.anchors
    anchor = anchors.of_trace if node is None else anchors.replies[node]
    return Verdict(trace["trace_id"], None, node, None, trace["content_id"], trace["question_id"], anchor)


class Review:
    """The verdicts on one folder. By default their file is the one that its build read, or else lies beside it."""

    def __init__(self, dataset: Dataset, file: str | None) -> None:
        if not file and (applied := dataset.manifest["options"].get("verdicts")):
            built_in = load_state(dataset.folder).working_folder
            file = os.path.join(built_in, applied) if os.path.isfile(os.path.join(built_in, applied)) else None
        beside = os.path.basename(dataset.folder) if storage.is_remote(dataset.folder) else dataset.folder
        if file and storage.is_remote(file):
            raise UsageError(f"--verdicts {file}: the viewer can only append to a local file.")
        self.file = os.path.abspath(os.path.expanduser(file or f"{beside}.verdicts.jsonl"))
        if os.path.realpath(self.file).startswith(os.path.realpath(dataset.folder) + os.sep):
            raise UsageError(f"--verdicts {file} lies in the built folder, which a build replaces. Put it elsewhere.")
        if not os.path.isdir(os.path.dirname(self.file)):
            raise UsageError(f"--verdicts {file}: there is no folder {os.path.dirname(self.file)}.")
        self._lock = threading.RLock()
        self._placed, self._placed_for = Placed({}, [], []), ("", "")
        self._lines()

    @property
    def stamp(self) -> str:
        """Returns a text that changes whenever the file does."""
        with suppress(FileNotFoundError):
            stat = os.stat(self.file)
            return f"{stat.st_size}-{stat.st_mtime_ns}"
        return "0"

    def placed(self, build: Build) -> Placed:
        """Returns the verdicts as they land in a build."""
        with self._lock:
            if (now := (build.stamp, self.stamp)) != self._placed_for:
                self._placed = place_verdicts(self._lines(), shards.shards_in(build.dataset.files))
                self._placed_for = now
            return self._placed

    def save(self, build: Build, change: Change) -> tuple[Verdict, Verdict]:
        """Appends a verdict and has it on disk when it returns. Returns the one that stood before, and the new one."""
        with self._lock:
            placed, size = self.placed(build), os.path.getsize(self.file) if os.path.exists(self.file) else 0
            targets, is_unchanged = _targets(build, change.subject)
            before = next((placed.verdicts[each] for each in targets if each in placed.verdicts), change.subject)
            verdict = msgspec.structs.replace(
                change.subject,
                verdict=before.verdict if change.verdict is msgspec.UNSET else change.verdict,
                note=before.note if change.note is msgspec.UNSET else change.note or None,
            )
            size += self._append(msgspec.json.encode(verdict) + b"\n")
            # Placing all lines again reads every shard. That is needless if this one is the only news.
            if is_unchanged and (stamp := self.stamp).startswith(f"{size}-"):
                standing = {target: each for target, each in placed.verdicts.items() if target not in targets}
                standing |= dict.fromkeys(targets if verdict.verdict or verdict.note else (), verdict)
                self._placed, self._placed_for = placed._replace(verdicts=standing), (build.stamp, stamp)
            return before, verdict

    def command(self, dataset: Dataset) -> str:
        """Returns the command that builds the folder again as it was built, with these verdicts."""
        state = load_state(dataset.folder)
        home = state.working_folder or os.getcwd()

        def short(path: str) -> str:
            return path.removeprefix(home + os.sep) if not path.startswith(f"{home}{os.sep}-") else path

        flags = _flags(dataset.manifest["options"] | {"verdicts": short(self.file)})
        words = shlex.join(["build-dataset", *(state.sources or ["SOURCES"]), "-o", short(dataset.folder), *flags])
        return words if home == os.getcwd() else f"cd {shlex.quote(home)} && {words}"

    def _lines(self) -> dict[int, Verdict]:
        return read_verdicts(self.file) if os.path.exists(self.file) else {}

    def _append(self, line: bytes) -> int:
        """Adds a line to the file, or else nothing, and returns the number of bytes that it added."""
        with open(self.file, "a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            opening = os.pread(file.fileno(), 64, 0).removeprefix(b"\xef\xbb\xbf").lstrip()
            if b"\0" in opening or opening[:1] not in b"{":
                raise TracemillError(f"{self.file} is not plain UTF-8, so no line can be added. Save it as that.")
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                line = b"\n" + line
            if (written := file.write(line)) < len(line):
                file.truncate(file.tell() - written)
                raise TracemillError(f"{self.file}: the disk is full.")
            os.fsync(file.fileno())
        return len(line)


def _targets(build: Build, judged: Verdict) -> tuple[list[Target], bool]:
    """Returns where a subject lies in this build, and whether its trace is still just as the page showed it."""
    with suppress(TracemillError):
        place = build.place_of(judged.trace_id)
        trace = build.traces_at(pl.DataFrame([place], dict.fromkeys(PLACE, pl.UInt32), orient="row"), ["content_id"])
        if trace["trace_id", "content_id"].row(0) == (judged.trace_id, judged.content_id):
            copies = build.copies(judged.content_id) if judged.anchor else []
            return [Target(*each, judged.node) for each in dict.fromkeys([place, *copies])], True
    probe = msgspec.structs.replace(judged, verdict="good")
    return list(place_verdicts({1: probe}, shards.shards_in(build.dataset.files)).verdicts), False


def _flags(options: dict[str, Any]) -> Iterator[str]:
    """Yields the words that give a build these options, which are those of a manifest."""
    defaults = parse_options(Options, {}).recorded()
    for name, option in declared(Options).items():
        if name not in options or options[name] == defaults.get(name):
            continue
        value = options[name]
        for item in value if isinstance(value, list) else [value]:
            text = ",".join(f"{key}={part}" for key, part in item.items()) if isinstance(item, dict) else str(item)
            if item is True:
                yield option.spelling
            elif item is not None:
                yield from [f"{option.spelling}={text}"] if text.startswith("-") else [option.spelling, text]
