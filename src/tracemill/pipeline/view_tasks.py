"""The tasks of `make_views`. They stand apart so that a worker need not import Polars."""

from tracemill.engine.tasks import Result
from tracemill.storage.blobs import BlobStore
from tracemill.views.shard_views import ShardJob, measure_shard, shard_views


def views_task(store: BlobStore, job: ShardJob) -> Result:
    return Result(*shard_views(store, job))


def measure_task(store: BlobStore, job: ShardJob) -> Result:
    return Result({"tokens": measure_shard(store, job)})
