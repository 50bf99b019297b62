"""The tasks of `stored_inputs`. They stand apart so that a worker need not import Polars."""

from collections.abc import Mapping, Sequence

from tracemill.engine.tasks import Result
from tracemill.folder.shards import Shard
from tracemill.pipeline.transforms.carry import Cut, Upgrade, carry, renamed
from tracemill.pipeline.transforms.forks import without_inherited
from tracemill.storage.blobs import Blob, BlobStore


def carry_task(store: BlobStore, shard: Shard, cut: Cut, upgrade: Upgrade | None) -> Result:
    return Result(carry(store, shard, cut, upgrade))


def rename_task(store: BlobStore, shard: Shard, ids: Mapping[str, str], paths: Mapping[str, str]) -> Result:
    return Result(renamed(store, shard, ids, paths))


def forks_task(store: BlobStore, shard: Shard, earlier: Sequence[Blob], trace_ids: Sequence[str]) -> Result:
    return Result(without_inherited(store, shard, earlier, trace_ids))
