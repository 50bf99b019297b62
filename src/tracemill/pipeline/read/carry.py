"""Holds the tasks that turn a built folder's shard into one that later stages can take as if it had been parsed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.adapters.batches import richness
from tracemill.adapters.checker import check, is_notable_stop, may_fail, without_tokens
from tracemill.adapters.signals import add_signals
from tracemill.engine.tasks import Result
from tracemill.errors import TracemillError
from tracemill.folder import shards
from tracemill.folder.media import Media, MediaWriter
from tracemill.folder.parquet import ParquetFile
from tracemill.folder.schema.arrow import Columns, Nesting
from tracemill.folder.schema.columns import TEXT, schema_of
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.folder.shards import ROW_TYPES, Shard
from tracemill.model.incomplete import LogKind, gap_place
from tracemill.model.media import hashes_in, with_references
from tracemill.model.message import ToolCall
from tracemill.pipeline.reconcile.amend import with_columns
from tracemill.storage.blobs import Blob, BlobStore, sha256_of

ID_COLUMNS = ("run_id", "episode_id", "trace_id", "group_id")
_FIRST_ROW_COLUMNS = {"calls": "first_call", "timings": "first_timing"}
NODE_KEY = ("trace_id", "node")
USAGE_KEY = ("input_tokens", "cached_tokens", "output_tokens")
# The columns that the checker reads, besides `token_ids`.
_CHECKED_COLUMNS = (
    *("parent", "role", "content", "parts", "reasoning", "tool_calls", "tool_call_id", "name"),
    *("sampled", "incomplete", "interruption", "tools", "extra"),
)
_CHECKED_CALL_COLUMNS = (*NODE_KEY, *USAGE_KEY, "model", "finish_reason", "extra")
# A trace's kind is not stored, so it goes by its format.
_LOG_KINDS = {
    **dict.fromkeys(("claude-code", "codex", "gemini-cli", "opencode", "openhands", "pi"), LogKind.SESSION),
    **dict.fromkeys(("call-log", "langfuse", "openai-batch", "openhands-completions", "otel"), LogKind.REQUESTS),
}


class Cut(msgspec.Struct):
    """Which rows of a stored shard stay behind. A trace takes its messages, calls and timings along."""

    # For `runs`, `episodes`, `traces` and `rejects`: the numbers of those rows.
    rows: dict[str, list[int]] = {}
    # The runs whose events, ideas and timings of their own stay behind.
    runs: list[str] = []


class Upgrade(msgspec.Struct):
    """What brings the rows that another version wrote up to date."""

    # By run.
    formats: dict[str, str]


def carry_task(
    store: BlobStore, shard: Shard, cut: Cut, upgrade: Upgrade | None, splits: Mapping[str, str], media: Media
) -> Result:
    """Copies the rows that are not cut, and their attachments from the folder's `media`.

    `splits` has the paths whose traces are held out, if they were not before.
    """
    for table, blob in shard.items():
        _check_readable(table, blob)
    carried = {
        name: _write_rows(store, name, _uncut_rows(shard, name, cut)) for name in ("runs", "episodes", "rejects")
    }
    traces = pa.concat_tables(list(_uncut_rows(shard, "traces", cut)) or [shards.read({}, "traces")])
    if splits:
        traces = _fill_nulls(traces, {"held_out": _Lookup(splits).find(traces["path"])})
    trace_ids, cut_runs = traces["trace_id"].combine_chunks(), pa.array(cut.runs, TEXT)

    def is_carried(rows: pa.Table) -> pa.ChunkedArray:
        of_run = pc.invert(pc.is_in(rows["run_id"], cut_runs))
        if "trace_id" not in rows.schema.names:
            return of_run
        return pc.if_else(rows["trace_id"].is_null(), of_run, pc.is_in(rows["trace_id"], trace_ids))

    for name in ("events", "ideas", "calls", "timings"):
        groups = shards.row_groups(shard.get(name))
        carried[name] = _write_rows(store, name, (group.filter(is_carried(group)) for group in groups))
    result = {name: blob for name, blob in carried.items() if blob}
    if traces.num_rows:
        result |= _carry_traces(store, shard, traces, result, upgrade, media.near(shard))
    return Result(dict(sorted(result.items())))


def _check_readable(table: str, blob: Blob) -> None:
    """Checks that the file is whole, and has no column that this version would drop."""
    if sha256_of(blob.location) != blob.sha256:
        raise TracemillError(f"{blob.location} is damaged, so its rows cannot be carried over. Restore it from a copy.")
    with shards.open_parquet(blob) as file:
        if unknown := set(file.schema_arrow.names) - set(schema_of(ROW_TYPES[table]).names):
            raise TracemillError(
                f"{blob.location} has a column of a later tracemill, {min(unknown)}, which would be lost. Upgrade."
            )


def _carry_traces(
    store: BlobStore, shard: Shard, traces: pa.Table, others: Shard, upgrade: Upgrade | None, media: Media
) -> Shard:
    """Writes the traces, their messages and their placements. `others` holds the rest of the new shard."""
    trace_file, message_file = (ParquetFile(store, schema_of(ROW_TYPES[name])) for name in ("traces", "messages"))
    richnesses, attachments = [], MediaWriter(store)
    calls = shards.read(others if upgrade else {}, "calls", _CHECKED_CALL_COLUMNS)
    for own, messages in with_messages(shard, traces):
        messages = _with_attachments_copied(messages, media, attachments)
        if upgrade:
            own = _with_origin(own, upgrade.formats)
            own, messages = add_signals(
                own, _checked_again(own, messages, calls) if messages.num_rows else messages, attachments.read
            )
        richnesses.append(richness(_columns(own), _columns(messages), Nesting(own["nodes"].to_numpy())))
        trace_file.write(own)
        message_file.write(messages)
    files = {
        "traces": trace_file.finish(),
        "messages": message_file.finish(),
        "placements": _write_rows(store, "placements", [_placements(traces, others, np.concatenate(richnesses))]),
    }
    return {name: blob for name, blob in files.items() if blob and blob.rows} | attachments.finish()


def _with_attachments_copied(messages: pa.Table, media: Media, writer: MediaWriter) -> pa.Table:
    """Gives the writer every attachment of these messages. Format version 1 has them in Base64, which goes."""
    if messages["parts"].null_count == messages.num_rows:
        return messages
    column = messages["parts"].to_pylist()
    for digest in (digest for parts in filter(None, column) for digest in hashes_in(parts)):
        if (row := media.row(digest)) and writer.add(*row) != digest:
            raise TracemillError(f"the attachment {digest} is damaged in tables/media. Restore it from a copy.")
    return with_columns(messages, parts=[parts and with_references(parts, writer.add) for parts in column])


def _placements(traces: pa.Table, others: Shard, richnesses: np.ndarray) -> pa.Table:
    """Returns the table that says where each trace's other rows lie. A built folder does not keep it."""
    trace_ids = traces["trace_id"].combine_chunks()
    episode_ids = shards.read(others, "episodes", ["episode_id"])["episode_id"].combine_chunks()
    columns = {
        # Null if the episode's row lies in another shard, as it may once repeats were removed.
        "episode_row": pc.index_in(traces["episode_id"], episode_ids),
        "richness": richnesses,
        "replaceable": np.zeros(traces.num_rows, bool),
    }
    for table, first_row in _FIRST_ROW_COLUMNS.items():
        owners = shards.read(others, table, ["trace_id"])["trace_id"].combine_chunks()
        columns[first_row] = pc.index_in(trace_ids, owners).fill_null(0)
        columns[table] = np.bincount(pc.index_in(owners, trace_ids).drop_null().to_numpy(), minlength=traces.num_rows)
    return pa.table(columns, schema_of(ROW_TYPES["placements"]))


def _with_origin(traces: pa.Table, formats: Mapping[str, str]) -> pa.Table:
    """Fills in `format` and `source`, which the first version did not record."""
    known = {
        "format": pa.array([formats.get(run) for run in traces["run_id"].to_pylist()], TEXT),
        "source": pc.list_element(pc.split_pattern(traces["path"], "/", max_splits=1), 0),
    }
    return _fill_nulls(traces, known)


def _checked_again(traces: pa.Table, messages: pa.Table, calls: pa.Table) -> pa.Table:
    """Returns the messages with the replies marked that an earlier version took for whole and the checker does not."""
    of_messages, columns = Nesting(traces["nodes"].to_numpy()), _columns(messages)
    calls_of: dict[str, list[Call]] = defaultdict(list)
    for call in calls.filter(pc.is_in(calls["trace_id"], traces["trace_id"].chunk(0))).to_pylist():
        calls_of[call["trace_id"]].append(Call(**call))
    is_suspect = of_messages.total(may_fail(columns))
    stored = messages["incomplete"].to_pylist()
    for at, row in enumerate(traces.select(["trace_id", "format", "tools"]).to_pylist()):
        kind = _LOG_KINDS.get(row["format"], LogKind.TRANSCRIPT)
        trace = Trace(**row, calls=calls_of[row["trace_id"]], log_kind=kind)
        has_notable_stop = any(is_notable_stop(call.finish_reason) for call in trace.calls)
        if not (is_suspect[at] or has_notable_stop or kind is not LogKind.TRANSCRIPT):
            continue
        rows = of_messages.rows(at)
        own = {name: columns[name][rows].to_pylist() for name in _CHECKED_COLUMNS}
        own["token_ids"] = without_tokens(columns["token_ids"][rows])
        own["tool_calls"] = [listed and [ToolCall(**call) for call in listed] for listed in own["tool_calls"]]
        trace.messages = [Message(**dict(zip(own, values, strict=True))) for values in zip(*own.values(), strict=True)]
        check(trace)
        # The adapter knew of gaps that the rows no longer show.
        reasons = zip(stored[rows], trace.messages, strict=True)
        stored[rows] = [old if gap_place(old) else message.incomplete for old, message in reasons]
    return with_columns(messages, incomplete=stored).combine_chunks()


def rename_task(store: BlobStore, shard: Shard, ids: Mapping[str, str], paths: Mapping[str, str]) -> Result:
    """Gives the shard's rows other ids and paths."""
    changes = dict.fromkeys(ID_COLUMNS, _Lookup(ids)) | {"path": _Lookup(paths)}

    def renamed(rows: pa.Table) -> pa.Table:
        columns = [
            pc.coalesce(changes[name].find(rows[name]), rows[name]) if name in changes else rows[name]
            for name in rows.schema.names
        ]
        return pa.Table.from_arrays(columns, schema=rows.schema)

    files = {}
    for table, blob in shard.items():
        files[table] = _write_rows(store, table, map(renamed, shards.row_groups(blob))) or blob
    return Result(files)


def with_messages(shard: Shard, traces: pa.Table) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Yields some of the traces at a time with all their messages, each column in one chunk."""
    trace_ids, ends = traces["trace_id"].combine_chunks(), np.cumsum(traces["nodes"].to_numpy())
    first = seen = 0
    for part in shards.whole_trees(shard):
        if (messages := part.filter(pc.is_in(part["trace_id"], trace_ids))).num_rows:
            seen += messages.num_rows
            end = int(np.searchsorted(ends, seen, side="right"))
            yield traces.slice(first, end - first).combine_chunks(), messages.combine_chunks()
            first = end
    if first < traces.num_rows:
        yield traces.slice(first).combine_chunks(), shards.read({}, "messages")


class _Lookup:
    """A mapping of strings that is applied to a whole column."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self._keys, self._values = pa.array(list(mapping), TEXT), pa.array(list(mapping.values()), TEXT)

    def find(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Returns the value for each key in the column, or null."""
        return pc.take(self._values, pc.index_in(column, self._keys))


def _fill_nulls(table: pa.Table, columns: Columns) -> pa.Table:
    """Puts these values where the table has nulls."""
    for name, values in columns.items():
        at = table.schema.get_field_index(name)
        table = table.set_column(at, table.schema.field(at), pc.coalesce(table[name], values))
    return table.combine_chunks()


def _uncut_rows(shard: Shard, table: str, cut: Cut) -> Iterator[pa.Table]:
    """Yields the rows of a table that the cut leaves, a row group at a time."""
    keep = np.ones((shard[table].rows or 0) if table in shard else 0, bool)
    keep[cut.rows.get(table, [])] = False
    for group in shards.row_groups(shard.get(table)):
        yield group.filter(keep[: group.num_rows])
        keep = keep[group.num_rows :]


def _columns(table: pa.Table) -> Columns:
    return {name: table[name].chunk(0) for name in table.schema.names}


def _write_rows(store: BlobStore, table: str, parts: Iterable[pa.Table]) -> Blob | None:
    """Writes the parts as one file of this table. Returns None if they have no rows."""
    file = None
    for part in parts:
        if part.num_rows:
            file = file or ParquetFile(store, schema_of(ROW_TYPES[table]))
            file.write(part)
    return file.finish() if file else None
