"""Checks a built or released folder against its manifest and against the rules of its tables."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import polars as pl
import pyarrow as pa
from polars import col

from tracemill import storage
from tracemill.errors import TracemillError
from tracemill.folder import shards
from tracemill.folder.frames import gather, shard_frame
from tracemill.folder.manifest import Manifest, files_of, one_build, pending_of, read_manifest
from tracemill.folder.media import referenced_hashes, stored_hashes
from tracemill.folder.paths import parse_path, table_path
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.shards import Shard, is_same_or_older
from tracemill.storage.blobs import Blob, sha256_of
from tracemill.version import __version__

_KEYS = {
    "media": ["sha256"],
    "runs": ["run_id"],
    "episodes": ["episode_id"],
    "traces": ["trace_id"],
    "ideas": ["run_id", "node_id"],
}
# A table, its column, and the table in which each value of that column must be.
_REFERENCES = [("episodes", "run_id", "runs"), ("ideas", "run_id", "runs"), ("traces", "episode_id", "episodes")]


def verify(folder: str) -> list[str]:
    """Returns every fault found, each naming its file or table."""
    folder = storage.absolute(folder)
    manifest = read_manifest(folder)
    with one_build(folder, manifest):
        return _faults(folder, manifest)


def _faults(folder: str, manifest: Manifest) -> list[str]:
    """Checks the files, and then, if they are whole, their rows."""
    files = files_of(folder, manifest)
    check = partial(_file_fault, other_version=manifest.get("version") != __version__)
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(check, files, files.values())
        faults = [f"{path}: {fault}" for path, fault in zip(files, found, strict=True) if fault]
    for path in _stray_files(folder, {*files, *pending_of(manifest).remove}):
        faults.append(f"{path}: not in the manifest, yet readers would take it for a shard")
    if faults:
        # Rows cannot be checked in files that are not whole.
        return faults
    all_shards, tables = shards.shards_in(files), set(manifest["tables"])
    faults = [*_count_faults(manifest, files), *_key_faults(all_shards, tables)]
    if {"traces", "messages"} <= tables:
        faults += [fault for number, shard in all_shards.items() for fault in _tree_faults(number, shard)]
    if "media" in tables:
        faults += _media_faults(all_shards)
    return faults


def _stray_files(folder: str, known: set[str]) -> Iterator[str]:
    """Yields the files that look like part of a table or view, but are not among the known ones."""
    backend = storage.backend(folder)
    for top in ("tables", "data"):
        if backend.is_folder(f"{folder}/{top}"):
            paths = (f"{top}/{name}" for name, _ in backend.walk(f"{folder}/{top}", lambda *_: False))
            yield from sorted(path for path in paths if parse_path(path) and path not in known)


def _file_fault(path: str, blob: Blob, other_version: bool) -> str | None:
    """Checks one file's size, checksum, columns and row count, and returns the first fault."""
    if (stat := storage.stat(blob.location)) is None:
        return "missing"
    if stat.size != blob.size or sha256_of(blob.location) != blob.sha256:
        return "its checksum differs from the manifest's"
    if not (shard := parse_path(path)):
        return None
    row_type = shard.row_type
    try:
        with shards.open_parquet(blob) as file:
            rows, schema = file.metadata.num_rows, file.schema_arrow
    except (TracemillError, pa.ArrowException):
        return "not a Parquet file"
    fits = is_same_or_older if other_version else pa.Schema.equals
    if row_type is None or not fits(schema, schema_of(row_type)):
        return f"its columns are not those of {shard.name}"
    return None if rows == blob.rows else f"it has {rows} rows, and the manifest says {blob.rows}"


def _count_faults(manifest: Manifest, files: Mapping[str, Blob]) -> Iterator[str]:
    """Yields a fault for each table or split whose files do not hold the rows that the manifest states."""
    stated = {f"tables/{table}/": rows for table, rows in manifest["tables"].items()}
    stated |= {f"data/{v}/{split}-": n for v, entry in manifest["views"].items() for split, n in entry["rows"].items()}
    for prefix, rows in stated.items():
        if (found := sum(blob.rows or 0 for path, blob in files.items() if path.startswith(prefix))) != rows:
            yield f"{prefix}*: {found} rows, and the manifest says {rows}"


def _key_faults(all_shards: Mapping[int, Shard], tables: set[str]) -> Iterator[str]:
    """Yields the keys that are not unique, and the references that lead nowhere. A release may lack some tables."""
    for table, key in _KEYS.items():
        if gather(all_shards, table, key).select(key).is_duplicated().any():
            yield f"tables/{table}: {' and '.join(key)} is not unique"
    for table, key_column, parent in _REFERENCES:
        children, parents = (gather(all_shards, name, [key_column]) for name in (table, parent))
        if parent in tables and children.join(parents, on=key_column, how="anti").height:
            yield f"tables/{table}: a {key_column} is not in {parent}"


def _media_faults(all_shards: Mapping[int, Shard]) -> Iterator[str]:
    """Yields a fault for each file of messages that refers to an attachment which the folder lacks."""
    stored = {digest for shard in all_shards.values() for digest in stored_hashes(shard)}
    for number, shard in all_shards.items():
        if lacking := referenced_hashes(shard) - stored:
            yield f"{table_path('messages', number)}: the attachment {min(lacking)} is not in media"


def _tree_faults(number: int, shard: Shard) -> Iterator[str]:
    """Checks that a shard's messages form the trees of its traces, and that its calls point into those."""
    traces = shard_frame(number, shard, "traces", ["trace_id", "nodes"])
    messages = shard_frame(number, shard, "messages", ["trace_id", "node", "parent"])
    expected = traces.filter(col("nodes") > 0).select("trace_id", node=pl.int_ranges("nodes", dtype=pl.Int32))
    if not expected.explode("node").equals(messages.select("trace_id", "node")):
        yield f"{table_path('messages', number)}: its nodes are not those of its traces, in order"
    if messages.filter(col("parent") >= col("node")).height:
        yield f"{table_path('messages', number)}: a parent is not an earlier node"
    calls = shard_frame(number, shard, "calls", ["trace_id", "node"]).join(traces, on="trace_id", how="left")
    if calls.filter(col("nodes").is_null() | (col("node") >= col("nodes"))).height:
        yield f"{table_path('calls', number)}: a call names a trace or node that does not exist"
