"""Applies `--decontaminate` and `--dedup`: has each shard scanned, marks the traces to leave out, and lists them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np
import polars as pl
from polars import col

from tracemill import storage
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards
from tracemill.folder.frames import gather
from tracemill.folder.parquet import write_table
from tracemill.folder.shards import Shard, content_of, weight_of
from tracemill.model.ids import stable_id
from tracemill.options import Options
from tracemill.pipeline.select.duplicates import BINS, FINGERPRINTS, fingerprint_task, similarity
from tracemill.pipeline.select.filters import because, exclude
from tracemill.pipeline.select.overlap import MATCHES, Benchmarks, match_task
from tracemill.pipeline.select.texts import Layer
from tracemill.storage.blobs import Blob
from tracemill.views.reasons import Reason

CONTAMINATED_FILE = "screening/contaminated.jsonl"
DUPLICATES_FILE = "screening/duplicates.jsonl"
_LISTED_IN_MANIFEST = 100
# How many traces a band's bucket remembers, which bounds the comparisons for each trace.
_BUCKET_SIZE = 8


class Screen:
    """The screening of one build. Each method takes the frame of all traces and returns it marked."""

    def __init__(self, all_shards: Mapping[int, Shard], options: Options, runner: Runner) -> None:
        self._shards = {number: shard for number, shard in all_shards.items() if "traces" in shard}
        self._options, self._runner = options, runner
        # The lists of what was found, by their paths in the folder.
        self.files: dict[str, Blob] = {}
        # For the manifest's `counts`.
        self.counts: dict[str, Any] = {}
        self.warnings: list[str] = []

    def decontaminate(self, traces: pl.DataFrame, benchmarks: Benchmarks) -> pl.DataFrame:
        """Leaves out the traces that overlap an item of a benchmark."""
        ngrams = write_table(self._runner.store, benchmarks.ngrams)
        files = self._scan("decontaminate", match_task, (ngrams,), ngrams.sha256)
        found = [pl.DataFrame(MATCHES.empty_table()).with_columns(shard=pl.lit(0, pl.UInt32))]
        for number, file in zip(self._shards, files, strict=True):
            shard = pl.lit(number, pl.UInt32)
            found += [pl.DataFrame(group).with_columns(shard=shard) for group in shards.row_groups(file)]
        matched = traces.select("shard", "row").join(
            pl.concat(found), on=["shard", "row"], how="left", validate="1:1", maintain_order="left"
        )
        listed = matched.with_columns(trace_id=self._trace_ids()).drop_nulls("item")
        records = (
            {"trace_id": trace_id, "place": place, **benchmarks.labels[item]._asdict()}
            for trace_id, place, item in listed.select("trace_id", "place", "item").iter_rows()
        )
        first = self._write_list(CONTAMINATED_FILE, records)
        self.counts["contamination"] = {
            "traces": listed.height,
            "benchmarks": benchmarks.files,
            "file": CONTAMINATED_FILE,
            # The manifest may be published, and a benchmark's wording must not be.
            "first": [{key: value for key, value in match.items() if key != "text"} for match in first],
        }
        self.warnings += [
            f"{file['benchmark']}: {file['too_short']} of {file['items']} items are too short to look for"
            for file in benchmarks.files
            if file["too_short"]
        ]
        if 2 * listed.height > traces.height:
            self.warnings.append(
                f"--decontaminate matched {listed.height} of {traces.height} traces; {CONTAMINATED_FILE} says why"
            )
        return exclude(traces, matched["item"].is_not_null(), Reason.DECONTAMINATE)

    def decontaminate_as_listed(self, traces: pl.DataFrame, listing: Blob) -> pl.DataFrame:
        """Leaves out the traces that an earlier build listed as overlapping a benchmark."""
        with storage.open_read(listing.location) as file:
            listed = pl.Series([msgspec.json.decode(line)["trace_id"] for line in file], dtype=pl.String)
        return exclude(traces, self._trace_ids().is_in(listed.implode()), Reason.DECONTAMINATE)

    def deduplicate(self, traces: pl.DataFrame) -> pl.DataFrame:
        """Fills in `duplicate`, and adds `original` and `copy_of`: the position and the id of the trace that stays."""
        threshold = self._options.dedup_threshold if self._options.dedup == "near" else None
        settings = threshold, not self._options.no_reasoning
        files = self._scan("dedup", fingerprint_task, settings, settings)
        originals = find_originals(files, _best_first(traces), threshold)
        ids = self._trace_ids()
        is_copy = col("original") != pl.int_range(pl.len())
        traces = traces.with_columns(original=pl.Series(originals)).with_columns(
            duplicate=because(is_copy, Reason.DUPLICATE), copy_of=pl.when(is_copy).then(ids.gather(originals))
        )
        listed = traces.select(ids, "copy_of").drop_nulls("copy_of")
        first = self._write_list(DUPLICATES_FILE, listed.iter_rows(named=True))
        self.counts["duplicates"] = {"traces": listed.height, "file": DUPLICATES_FILE, "first": first}
        return traces

    def _scan(
        self, stage: str, function: Callable[..., Result], arguments: tuple[Any, ...], settings: object
    ) -> list[Blob]:
        """Runs the function on each shard, and returns its files. `settings` stands for the arguments in the key."""
        tasks = []
        for number, shard in self._shards.items():
            key = stable_id(stage, settings, content_of(shard))
            tasks.append(Task(function, (shard, *arguments), f"shard {number}", weight_of(shard), key))
        return [result.files["found"] for result in self._runner.run(stage, tasks)]

    def _trace_ids(self) -> pl.Series:
        return gather(self._shards, "traces", ["trace_id"])["trace_id"]

    def _write_list(self, name: str, records: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
        """Writes the records as JSON lines, and returns the first of them for the manifest."""
        first = list(islice(records, _LISTED_IN_MANIFEST))
        path, rows = self._runner.store.scratch_path(), 0
        with open(path, "wb") as file:
            for record in chain(first, records):
                file.write(msgspec.json.encode(record) + b"\n")
                rows += 1
        self.files[name] = self._runner.store.put(path, rows)
        return first


def _best_first(traces: pl.DataFrame) -> np.ndarray:
    """Returns the positions of the traces that some view may show, in the order in which copies deserve to stay."""
    may_be_shown = col("excluded").is_null() & (col("unusable").is_null() | col("has_ideas"))
    flaws = [
        col("unusable").is_not_null() | col("rewritten"),
        col("reward_exclusion").is_not_null(),
        ~col("preferred").fill_null(True),
        col("held_out").is_null(),
    ]
    ranked = traces.with_row_index("at").filter(may_be_shown).sort(*flaws, -col("reward"), "at", nulls_last=True)
    return ranked["at"].to_numpy()


def find_originals(files: Sequence[Blob], ranked: np.ndarray, threshold: float | None) -> np.ndarray:
    """Returns for each row of the fingerprint files the row that stays for it. Only the `ranked` rows take part.

    Traces are taken best first, and each is compared only with traces that stay. So whatever is left out is like the
    very trace that stays for it, and a chain of small changes never joins unlike texts.
    """
    originals = np.arange(sum(file.rows or 0 for file in files), dtype=np.uint32)
    identities = pl.DataFrame(_read_rows(files, "identity", ranked).view(np.uint64), ["high", "low"], orient="row")
    firsts = identities.with_columns(row=ranked).select(col("row").first().over("high", "low"))
    originals[ranked] = firsts.to_series().to_numpy()
    if threshold is None:
        return originals

    distinct = ranked[originals[ranked] == ranked]
    buckets = _shared_buckets(_read_rows(files, "bands", distinct).view(np.uint32))
    shares_a_bucket = buckets.any(axis=1)
    candidates, buckets = distinct[shares_a_bucket], buckets[shares_a_bucket]
    sketches = _read_rows(files, "sketch", candidates).reshape(-1, len(Layer), BINS)
    inputs = _read_rows(files, "input", candidates).view(np.uint64).ravel()
    originals[candidates] = candidates[_near_originals(buckets, sketches, inputs, threshold)]
    # An exact copy follows its original, which may just have become a near copy.
    return originals[originals]


def _read_rows(files: Sequence[Blob], column: str, rows: np.ndarray) -> np.ndarray:
    """Returns the bytes of one fingerprint for these rows, in this order. It reads a row group at a time."""
    width = FINGERPRINTS.field(column).type.byte_width
    found = np.empty((len(rows), width), np.uint8)
    order = np.argsort(rows)
    ascending, start = rows[order], 0
    groups = (group for file in files for group in shards.row_groups(file, [column]))
    for chunk in (chunk for group in groups for chunk in group[column].chunks):
        values = np.frombuffer(chunk.buffers()[1], np.uint8, len(chunk) * width, chunk.offset * width)
        first, last = np.searchsorted(ascending, np.array([start, start + len(chunk)], rows.dtype))
        found[order[first:last]] = values.reshape(-1, width)[ascending[first:last] - start]
        start += len(chunk)
    return found


def _shared_buckets(keys: np.ndarray) -> np.ndarray:
    """Replaces each key by the number of its bucket, from 1, or by 0 if no other trace has it."""
    buckets = 0
    for band in keys.T:
        _, which, sizes = np.unique(band, return_inverse=True, return_counts=True)
        shared = sizes > 1
        band[:] = ((buckets + np.cumsum(shared)) * shared)[which]
        buckets += int(shared.sum())
    return keys


def _near_originals(buckets: np.ndarray, sketches: np.ndarray, inputs: np.ndarray, threshold: float) -> np.ndarray:
    """Returns for each trace the position of the best one that it is like, which may be its own."""
    originals = np.arange(len(buckets))
    members = np.full((int(buckets.max(initial=0)) + 1, _BUCKET_SIZE), -1, np.int32)
    sizes = np.zeros(len(members), np.uint8)
    # Bucket 0 stands for none, so it takes no members.
    sizes[0] = _BUCKET_SIZE
    for at, own in enumerate(buckets):
        met = members[own]
        if rivals := sorted(set(met[met >= 0].tolist())):
            alike = (inputs[rivals] == inputs[at]) & (similarity(sketches[at], sketches[rivals]) >= threshold)
            if alike.any():
                originals[at] = rivals[alike.argmax()]
                continue
        with_room = own[sizes[own] < _BUCKET_SIZE]
        members[with_room, sizes[with_room]] = at
        sizes[with_room] += 1
    return originals
