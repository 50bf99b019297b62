"""Takes the rows that adapters read, checks them, and writes them to shards.

`Sink` is the one object that an adapter reads records from and gives rows to. `ShardWriter` lies behind it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from tracemill.adapters.attachments import Attachments, any_attachment, mark_replies_behind
from tracemill.adapters.batches import Batch, complete_batch
from tracemill.adapters.episodes import complete
from tracemill.adapters.records import FileCounts, Record
from tracemill.adapters.signals import add_signals
from tracemill.errors import BadRecord
from tracemill.folder.media import Media, MediaWriter
from tracemill.folder.parquet import LARGE_BYTES, SHARD_BYTES, ParquetFile, release_freed
from tracemill.folder.schema.arrow import Values, checker, to_table
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import Call, Episode, Event, Idea, Message, Reject, Run, Timing, Trace
from tracemill.folder.schema.working import Annotation, Attempt
from tracemill.folder.shards import ROW_TYPES, Shard
from tracemill.model.fields import type_name
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.image_files import ImageFiles
from tracemill.reading.token_json import Decoded, decode_frame
from tracemill.storage.blobs import BlobStore

_MODEL_COLUMN = schema_of(Run).get_field_index("model")
# Even a small piece of a file fills this buffer, so larger pieces take no more memory.
_BUFFER_BYTES = 10 << 20
# Roughly what a row's Python objects take beyond their payload.
_ROW_BYTES = 400
_check_episode, _check_trace, _check_message, _check_call, _check_timing = map(
    checker, (Episode, Trace, Message, Call, Timing)
)


class Sink:
    """An adapter's source of records and store for rows.

    A method that takes rows stores all of them, or raises `BadRecord` and stores none.
    """

    def __init__(self, writer: "ShardWriter", record_limit: int, image_files: ImageFiles | None = None) -> None:
        self.record_limit = record_limit
        self.attachments = Attachments(writer.add_media, image_files or ImageFiles({}, (), {}, Media()))
        self.counts: dict[str, FileCounts] = defaultdict(FileCounts)
        # The path that `--map` gives for each field.
        self.field_map: Mapping[str, str] = {}
        self._writer = writer
        # The format of the unit being read, and its files by path.
        self._format = ""
        self._files: dict[str, SourceFile] = {}
        # Events, ideas and a run's own timings must lie in the same shard as their run's other rows.
        self._unit_needs_one_shard = False

    def records(
        self, file: SourceFile, decode: Callable[[Iterable[Frame]], Iterable[Decoded]] | None = None
    ) -> Iterator[Record]:
        """Yields the JSON objects on the lines of a file, and rejects any other line."""
        frames = framing.lines(file, self.record_limit)
        return self.decoded(file, decode(frames) if decode else map(decode_frame, frames))

    def document(self, file: SourceFile) -> Iterator[Record]:
        """Yields the JSON object that is the whole file, or rejects the file and yields nothing."""
        return self.decoded(file, [decode_frame(framing.document(file, self.record_limit))])

    def decoded(self, file: SourceFile, decoded: Iterable[Decoded]) -> Iterator[Record]:
        """Yields records from frames that the adapter cut and decoded itself."""
        path, counts, reject = file.path, self.counts[file.path], self._reject
        for (line, raw, fault), value, surrogates in decoded:
            record = Record(path, line, raw, value, counts, reject)
            if surrogates:
                counts.lone_surrogates += surrogates
            if fault:
                record.reject(fault)
            elif type(value) is dict:
                yield record
            else:
                record.reject(f"a record must be an object, not {type_name(value)}")

    def record(self, file: SourceFile, line: int, raw: bytes, value: Any = None) -> Record:
        """Counts and returns one record of a file that is not JSON."""
        return Record(file.path, line, raw, value, self.counts[file.path], self._reject)

    def run(self, run: Run) -> None:
        """Stores a run. It may be called for every record: the first row that names a model stays."""
        known = self._writer.runs.get(run.run_id)
        if known is None or (known[_MODEL_COLUMN] is None and run.model is not None):
            self._writer.runs[run.run_id] = checker(Run)(run)

    def episode(self, episode: Episode) -> None:
        """Stores an episode with its traces and their messages, calls and timings."""
        self._write_if_full()
        losses = self.attachments.collect(episode)
        sizes = complete(episode)
        for trace, lost in losses:
            mark_replies_behind(trace, lost)
        traces = episode.traces
        for trace in traces:
            file = self._file_at(trace.path)
            trace.format, trace.source = self._format, file.source
            trace.held_out = trace.held_out or file.held_out
        # Every row is checked before any is stored.
        episode_row, trace_rows = _check_episode(episode), list(map(_check_trace, traces))
        messages: list[Values] = []
        calls: list[Values] = []
        timings: list[Values] = []
        for trace in traces:
            messages += map(_check_message, trace.messages)
            calls += map(_check_call, trace.calls)
            timings += map(_check_timing, trace.timings)
        writer, payload = self._writer, 0
        row, first_call, first_timing = writer.count("episodes"), writer.count("calls"), writer.count("timings")
        placements = []
        for trace, size in zip(traces, sizes, strict=True):
            own_calls, own_timings = len(trace.calls), len(trace.timings)
            placements.append(
                (row, first_call, own_calls, first_timing, own_timings, size.richness, episode.replaceable)
            )
            first_call += own_calls
            first_timing += own_timings
            payload += size.payload
            for message in trace.messages:
                if message.unknown:
                    for what in set(message.unknown):
                        self.counts[trace.path].note_unknown(what)
        writer.add("episodes", [episode_row], len(episode.task or "") + len(episode.extra or ""))
        writer.add("placements", placements)
        writer.add("traces", trace_rows)
        writer.add("messages", messages, payload)
        writer.add("calls", calls)
        writer.add("timings", timings)
        # A large episode is written once the adapter has let go of it, so that its text is not held twice over.
        if payload < LARGE_BYTES:
            self._write_if_full()

    def batch(self, batch: Batch) -> None:
        """Stores many episodes. A call takes milliseconds, so it pays from about 100 episodes on.

        `BadRecord` does not say which is at fault: the adapter then reads the same records one by one.
        """
        if any_attachment(batch.messages.get("parts", ())):
            raise BadRecord("attachments are stored one episode at a time")
        count, writer, file = len(batch.traces["trace_id"]), self._writer, self._file_at()
        origin = {"format": pa.repeat(self._format, count), "source": pa.repeat(file.source, count)}
        if file.held_out:
            logged = batch.traces.get("held_out", [None] * count)
            origin["held_out"] = pa.array(logged, pa.string()).fill_null(file.held_out)
        stored = {table: writer.count(table) for table in ("episodes", "calls", "timings")}
        tables, unknown = complete_batch(batch._replace(traces=batch.traces | origin), stored)
        for (path, what), messages in unknown.items():
            self.counts[path].note_unknown(what, messages)
        writer.add_tables(tables)
        self._write_if_full()

    def event(self, event: Event) -> None:
        """Stores one event of a run."""
        self._unit_needs_one_shard = True
        self._writer.add("events", [checker(Event)(event)], len(event.data or ""))
        self._write_if_full()

    def ideas(self, ideas: Sequence[Idea], attempts: Sequence[Attempt]) -> None:
        """Stores all the ideas of a run at once, after `run`. Their effort, reward and gain are joined in."""
        self._unit_needs_one_shard = True
        idea_rows = list(map(checker(Idea), ideas))
        attempt_rows = list(map(checker(Attempt), attempts))
        self._writer.add("ideas", idea_rows)
        self._writer.add("attempts", attempt_rows)

    def timing(self, timing: Timing) -> None:
        """Stores a span that belongs to a run and to none of its traces."""
        self._unit_needs_one_shard = True
        self._writer.add("timings", [checker(Timing)(timing)])
        self._write_if_full()

    def annotation(self, annotation: Annotation) -> None:
        """Stores what was learned about a trace after it was logged. A later stage joins it to the trace."""
        payload = sum(len(stream.data) for stream in annotation.streams)
        self._writer.add("annotations", [checker(Annotation)(annotation)], payload)
        self._write_if_full()

    def begin_unit(self, format_name: str, files: Sequence[SourceFile]) -> None:
        """Notes what is read next. A trace has the source of its own file, and its split unless it names one."""
        self._format, self._files = format_name, {file.path: file for file in files}

    def end_unit(self) -> None:
        """Notes that a unit has been read, so that the shard may end here."""
        self._unit_needs_one_shard = False
        self._writer.flush_if_full()
        self._writer.cut_if_full()

    def _file_at(self, path: str = "") -> SourceFile:
        """Returns the unit's file with this path, or else its first."""
        return self._files.get(path) or next(iter(self._files.values()))

    def _reject(self, reject: Reject) -> None:
        self._writer.add("rejects", [checker(Reject)(reject)], len(reject.raw))
        self._writer.flush_if_full()

    def _write_if_full(self) -> None:
        if self._writer.flush_if_full() and not self._unit_needs_one_shard:
            self._writer.cut_if_full()


class ShardWriter:
    """A buffer that gathers checked rows into row groups, and row groups into shards."""

    def __init__(self, store: BlobStore) -> None:
        self.shards: list[Shard] = []
        self._store = store
        self._files: dict[str, ParquetFile] = {}
        self._media = MediaWriter(store)
        self._rows: dict[str, list[Values]] = defaultdict(list)
        # The rows that came before `_rows`, already in Arrow.
        self._tables: dict[str, list[pa.Table]] = defaultdict(list)
        self._counts: dict[str, int] = defaultdict(int)
        # About how many bytes wait to be written.
        self._held = 0
        # The runs of this shard. They are written last, since a later record may name the model.
        self.runs: dict[str, Values] = {}

    def count(self, table: str) -> int:
        """Returns how many rows of a table the current shard has so far."""
        return self._counts[table] + len(self._rows[table])

    def add(self, table: str, rows: list[Values], payload: int = 0) -> None:
        """Adds checked rows. `payload` is about how many bytes their text and arrays take."""
        self._rows[table] += rows
        self._held += payload + _ROW_BYTES * len(rows)

    def add_media(self, media_type: str, data: bytes) -> str:
        """Stores an attachment, and returns its hash."""
        # It is not in the buffer, but whoever reads a row group may need all its attachments at once.
        self._held += len(data)
        return self._media.add(media_type, data)

    def add_tables(self, tables: dict[str, pa.Table]) -> None:
        """Adds rows that are already in Arrow, after those added so far."""
        with _as_fatal_error():
            for name, table in tables.items():
                self._convert_rows(name)
                self._hold(name, table)
                self._held += table.get_total_buffer_size()

    def flush_if_full(self) -> bool:
        """Writes the buffer as row groups if it is full, and returns whether it was."""
        if full := self._held >= _BUFFER_BYTES:
            with _as_fatal_error():
                self._flush()
        return full

    def cut_if_full(self) -> None:
        """Ends the shard if it is large enough."""
        if self._media.size + sum(file.size for file in self._files.values()) >= SHARD_BYTES // 2:
            self.cut()

    def cut(self) -> None:
        """Writes all that is held and ends the shard."""
        self._rows["runs"] = list(self.runs.values())
        self._flush()
        media = self._media.finish()
        if self._files:
            self.shards.append({table: file.finish() for table, file in sorted(self._files.items())} | media)
        self._files, self.runs, self._media = {}, {}, MediaWriter(self._store)
        self._counts.clear()

    def _flush(self) -> None:
        held, self._held = self._held, 0
        release_freed(held)
        attempts = self._rows.pop("attempts", [])
        if self._rows.get("traces") or self._tables.get("traces"):
            traces, messages = self._take("traces"), self._take("messages")
            release_freed(held)
            traces, messages = add_signals(traces, messages, self._media.read)
            self._write("traces", traces)
            self._write("messages", messages)
            del traces, messages
        for name in [name for name in ROW_TYPES if self._rows.get(name) or self._tables.get(name)]:
            table = self._take(name)
            if ROW_TYPES[name] is Idea:
                # This imports Polars, which workers load only for logs that have ideas.
                from tracemill.adapters.join_ideas import join_ideas

                table = join_ideas(table, to_table(Attempt, attempts), to_table(Run, list(self.runs.values())))
            self._write(name, table)

    def _take(self, name: str) -> pa.Table:
        """Removes and returns all that is held of a table, with each column in one chunk."""
        self._convert_rows(name)
        tables = self._tables.pop(name, None) or [to_table(ROW_TYPES[name], [])]
        return tables[0] if len(tables) == 1 else pa.concat_tables(tables).combine_chunks()

    def _convert_rows(self, name: str) -> None:
        if rows := self._rows.pop(name, None):
            self._hold(name, to_table(ROW_TYPES[name], rows))

    def _hold(self, name: str, table: pa.Table) -> None:
        if table.num_rows:
            self._tables[name].append(table)
            self._counts[name] += table.num_rows

    def _write(self, name: str, table: pa.Table) -> None:
        if table.num_rows:
            if name not in self._files:
                self._files[name] = ParquetFile(self._store, schema_of(ROW_TYPES[name]))
            self._files[name].write(table)


@contextmanager
def _as_fatal_error() -> Iterator[None]:
    """Keeps an error in writing from rejecting just the record being read, since earlier rows are lost too."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise RuntimeError(f"rows could not be written: {error}") from error
