"""`--decontaminate` and `--dedup`: scan each shard, mark the traces to leave out, and list them."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

import msgspec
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
from tracemill.pipeline.select import filters, scan
from tracemill.pipeline.select.copies import find_originals
from tracemill.pipeline.select.overlap import Benchmarks
from tracemill.storage.blobs import Blob, BlobStore

CONTAMINATED_FILE = "screening/contaminated.jsonl"
DUPLICATES_FILE = "screening/duplicates.jsonl"
_CONTAMINATED = "--decontaminate"
_IN_MANIFEST = 100


class Screen:
    """Each method takes the frame of all traces and gives it back marked. What was found gathers here."""

    def __init__(self, all_shards: Mapping[int, Shard], options: Options, runner: Runner) -> None:
        self._shards = {number: shard for number, shard in all_shards.items() if "traces" in shard}
        self._options, self._runner = options, runner
        self.files: dict[str, Blob] = {}
        self.metadata: dict[str, Any] = {}
        self.warnings: list[str] = []

    def decontaminate(self, traces: pl.DataFrame, benchmarks: Benchmarks) -> pl.DataFrame:
        ngrams = write_table(self._runner.store, benchmarks.ngrams)
        files = self._scan("decontaminate", _match_task, (ngrams,), ngrams.sha256)
        found = [
            pl.DataFrame(group).with_columns(shard=pl.lit(number, pl.UInt32))
            for number, file in zip(self._shards, files, strict=True)
            for group in shards.row_groups(file)
        ]
        nothing = pl.DataFrame(scan.MATCHES.empty_table()).with_columns(shard=pl.lit(0, pl.UInt32))
        matched = traces.select("shard", "row").join(
            pl.concat([nothing, *found]), on=["shard", "row"], how="left", validate="1:1", maintain_order="left"
        )
        listed = matched.with_columns(trace_id=self._trace_ids()).drop_nulls("item").select("trace_id", "place", "item")
        first = self._write(
            CONTAMINATED_FILE,
            ({"trace_id": t, "place": p, **benchmarks.labels[item]._asdict()} for t, p, item in listed.iter_rows()),
        )
        self.metadata["contamination"] = {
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
        return filters.exclude(traces, matched["item"].is_not_null(), _CONTAMINATED)

    def decontaminate_as_listed(self, traces: pl.DataFrame, listing: Blob) -> pl.DataFrame:
        with storage.open_read(listing.location) as file:
            listed = pl.Series([msgspec.json.decode(line)["trace_id"] for line in file], dtype=pl.String)
        return filters.exclude(traces, self._trace_ids().is_in(listed.implode()), _CONTAMINATED)

    def deduplicate(self, traces: pl.DataFrame) -> pl.DataFrame:
        threshold = self._options.dedup_threshold if self._options.dedup == "near" else None
        settings = threshold, not self._options.no_reasoning
        files = self._scan("dedup", _fingerprint_task, settings, settings)
        originals = find_originals(files, filters.best_first(traces), threshold)
        traces = filters.add_copies(traces, pl.Series(originals))
        ids = self._trace_ids()
        traces = traces.with_columns(copy_of=pl.when(col("duplicate").is_not_null()).then(ids.gather(originals)))
        listed = traces.select(ids, "copy_of").drop_nulls("copy_of")
        first = self._write(DUPLICATES_FILE, listed.iter_rows(named=True))
        self.metadata["duplicates"] = {"traces": listed.height, "file": DUPLICATES_FILE, "first": first}
        return traces

    def _scan(self, stage: str, function: Any, arguments: tuple[Any, ...], settings: object) -> list[Blob]:
        tasks = [
            Task(
                function,
                (shard, *arguments),
                f"shard {n}",
                weight_of(shard),
                stable_id(stage, settings, content_of(shard)),
            )
            for n, shard in self._shards.items()
        ]
        return [result.files["found"] for result in self._runner.run(stage, tasks)]

    def _trace_ids(self) -> pl.Series:
        return gather(self._shards, "traces", ["trace_id"])["trace_id"]

    def _write(self, name: str, records: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
        """Writes them all, and gives the first few."""
        first, rows = list(islice(records, _IN_MANIFEST)), 0
        with open(path := self._runner.store.scratch_path(), "wb") as file:
            for record in chain(first, records):
                file.write(msgspec.json.encode(record) + b"\n")
                rows += 1
        self.files[name] = self._runner.store.put(path, rows)
        return first


def _match_task(store: BlobStore, shard: Shard, ngrams: Blob) -> Result:
    return Result({"found": write_table(store, scan.matches(shard, ngrams))})


def _fingerprint_task(store: BlobStore, shard: Shard, threshold: float | None, reasoning: bool) -> Result:
    return Result({"found": scan.fingerprints(store, shard, threshold, reasoning)})
