"""Joins the redacted shards into files as the Hub likes them: few, with a page index and content-defined chunks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards
from tracemill.folder.parquet import ParquetFile
from tracemill.folder.paths import ShardPath, schema_for, shard_paths, table_path, view_path
from tracemill.storage.blobs import Blob, BlobStore

# Both sizes are before compression.
FILE_BYTES = 500 << 20
_ROW_GROUP_BYTES = 32 << 20


def plan_files(paths: Sequence[str], sizes: Mapping[str, int], tables: Sequence[str]) -> dict[str, list[str]]:
    """Returns, for each file to publish, the files that it is made of.

    The same shards are joined in every table and view, so that a trace's rows still share a number.
    """
    joined: dict[str, list[str]] = defaultdict(list)
    places = shard_paths(sorted(paths))
    for number, group in enumerate(_shard_groups(places, sizes)):
        for path in group:
            is_table, name, split, _ = places[path]
            joined[table_path(name, number) if is_table else view_path(name, split or "", number, 0)].append(path)
    for table in tables:
        if not any(path.startswith(f"tables/{table}/") for path in joined):
            joined[table_path(table, 0)] = []
    return joined


def pack(plan: Mapping[str, Sequence[str]], files: Mapping[str, Blob], runner: Runner) -> dict[str, Blob]:
    """Writes the files of the plan."""
    joined = {path: [files[part] for part in parts] for path, parts in plan.items()}
    tasks = [Task(_join, (path, parts), path, sum(4 * part.size for part in parts)) for path, parts in joined.items()]
    return {path: result.files[path] for path, result in zip(joined, runner.run("pack", tasks), strict=True)}


def _shard_groups(places: Mapping[str, ShardPath], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Yields the paths of consecutive shards, as many at a time as keep every joined file within `FILE_BYTES`."""
    by_number = defaultdict(list)
    for path, place in places.items():
        by_number[place.number or 0].append(path)
    group: list[str] = []
    # The bytes of the group in each table, and in each split of a view.
    filled = Counter[object]()
    for _, own in sorted(by_number.items()):
        added = Counter[object]()
        for path in own:
            added[places[path]._replace(number=None)] += sizes[path]
        if group and max((filled + added).values(), default=0) > FILE_BYTES:
            yield group
            group, filled = [], Counter()
        group += own
        filled += added
    yield group


def public_file(store: BlobStore, schema: pa.Schema) -> ParquetFile:
    """Opens a Parquet file to publish.

    It lacks a build's own encoding of numbers, which Spark 3.5 and DuckDB before 1.3 cannot read.
    """
    return ParquetFile(store, schema, column_encoding=None, write_page_index=True, use_content_defined_chunking=True)


def _join(store: BlobStore, path: str, parts: Sequence[Blob]) -> Result:
    """Writes the parts as one file, with row groups of an even size."""
    file = public_file(store, schema_for(path))
    held: list[pa.Table] = []
    size = 0
    for group in (group for part in parts for group in shards.row_groups(part)):
        held.append(group)
        if (size := size + group.nbytes) >= _ROW_GROUP_BYTES:
            file.write(pa.concat_tables(held))
            held, size = [], 0
    if held:
        file.write(pa.concat_tables(held))
    return Result({path: file.finish()})
