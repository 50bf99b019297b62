"""Holds a folder open for the viewer, and moves on to its next build when there is one."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import msgspec
import polars as pl
from xxhash import xxh3_64_hexdigest

from tracemill import storage
from tracemill.explore.dataset import Dataset
from tracemill.explore.trace_list import Query, TraceList, traces_at
from tracemill.explore.transcript import Place, Transcript, find_trace, read_transcript
from tracemill.folder.frames import gather
from tracemill.folder.manifest import NAME, Rebuilt, one_build
from tracemill.folder.media import Media
from tracemill.folder.shards import shards_in

# A list of a million traces takes 8 MB, or more with a search.
_LISTS_KEPT = 6
_PLACES_KEPT = 50_000
_ATTEMPTS = 4

T = TypeVar("T")


class Build:
    """One build of the folder, with what has been worked out about it. Several threads can use it."""

    def __init__(self, dataset: Dataset) -> None:
        dataset.require_table("traces")
        self.dataset = dataset
        self.stamp = xxh3_64_hexdigest(msgspec.json.encode(dataset.manifest))
        # What the overview draws, as far as it has been drawn.
        self.plots: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()
        self._media, self._reading_media = Media.of_folder(dataset.files), threading.Lock()
        self._lists: dict[Query, tuple[TraceList, threading.Lock]] = {}
        # The traces that pages have linked to, so that following a link needs no search.
        self._places: dict[str, Place] = {}

    def listed(self, query: Query, least: float, seconds: float = 0) -> TraceList:
        """Returns the list of a query, read on as `TraceList.read` does."""
        with self._lock:
            entry = self._lists.pop(query, None) or (TraceList(self.dataset, query), threading.Lock())
            self._lists = dict([*self._lists.items(), (query, entry)][-_LISTS_KEPT:])
        found, reading = entry
        with reading:
            try:
                if found.places.height < least:
                    found.read(least, seconds)
            except Exception:
                # A list that failed midway would seem complete.
                self._lists = {}
                raise
        return found

    def traces_at(self, places: pl.DataFrame, columns: Sequence[str], view: str | None = None) -> pl.DataFrame:
        """Returns these columns of the traces at some places, and remembers where each lies."""
        traces = traces_at(self.dataset, places, list(dict.fromkeys(["trace_id", *columns])), view)
        if len(self._places) > _PLACES_KEPT:
            self._places = {}
        self._places |= {name: (shard, row) for name, shard, row in traces["trace_id", "shard", "row"].iter_rows()}
        return traces

    def place_of(self, trace_id: str) -> Place:
        """Returns the shard and row of a trace."""
        place = self._places[trace_id] = self._places.get(trace_id) or find_trace(self.dataset.files, trace_id)
        return place

    def copies(self, content_id: str | None) -> list[Place]:
        """Returns the places of the traces with this content, if there are several."""
        return self._repeated.filter(content_id=content_id or "").select("shard", "row").rows()

    @cached_property
    def _repeated(self) -> pl.DataFrame:
        traces = gather(shards_in(self.dataset.files), "traces", ["content_id"])
        return traces.filter(pl.col("content_id").is_duplicated())

    def transcript(self, trace_id: str) -> Transcript:
        dataset = self.dataset
        return read_transcript(dataset.manifest, dataset.files, trace_id, self.place_of(trace_id), inline=False)

    def attachment(self, digest: str) -> bytes | None:
        """Returns the bytes in `tables/media` that have this hash."""
        with self._reading_media:
            return self._media.read(digest)


class Folder:
    """A built or released folder, which may be built again at any time."""

    def __init__(self, dataset: Dataset) -> None:
        self.location = dataset.folder
        self._build = Build(dataset)
        self._seen: object = None
        self._lock = threading.Lock()

    def latest(self) -> Build:
        """Returns the build that the folder holds now."""
        with self._lock:
            stat = storage.stat(f"{self.location}/{NAME}")
            # A file that was only just written has no stamp to go by.
            if not (stat and stat.stamp and stat == self._seen):
                dataset = Dataset(self.location)
                if dataset.manifest != self._build.dataset.manifest:
                    self._build = Build(dataset)
                self._seen = stat
            return self._build

    def read(self, reader: Callable[[Build], T], *, exact: bool = True) -> T:
        """Returns what `reader` makes of the latest build. It starts again if another build comes in between.

        Without `exact`, it does so only if the reader failed.
        """
        for _ in range(_ATTEMPTS):
            build, results = self.latest(), []
            try:
                with one_build(self.location, build.dataset.manifest):
                    results.append(reader(build))
            except Rebuilt:
                if exact or not results:
                    continue
            return results[0]
        raise Rebuilt(f"{self.location} is being rebuilt faster than this page can be read. It will be tried again.")
