"""Leaves each attachment in only one shard, and drops those that no message refers to any more."""

from collections.abc import Mapping

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards
from tracemill.folder.media import MediaWriter, referenced_hashes, stored_hashes
from tracemill.folder.shards import Shard
from tracemill.model.ids import stable_id
from tracemill.storage.blobs import Blob, BlobStore


def distinct_media(all_shards: Mapping[int, Shard], runner: Runner) -> dict[int, Shard]:
    """Returns the shards with only the first copy of each attachment that is in use."""
    if not any("media" in shard for shard in all_shards.values()):
        return dict(all_shards)
    waiting = set[str]().union(*map(referenced_hashes, all_shards.values()))
    settled, tasks = {}, {}
    for number, shard in all_shards.items():
        hashes = stored_hashes(shard)
        surplus = [digest for digest in hashes if digest not in waiting]
        waiting.difference_update(hashes)
        settled[number] = {table: blob for table, blob in shard.items() if table != "media" or not surplus}
        if 0 < len(surplus) < len(hashes):
            key = stable_id("media", shard["media"].sha256, surplus)
            tasks[number] = Task(_without, (shard["media"], set(surplus)), f"shard {number}", shard["media"].size, key)
    if tasks:
        for number, result in zip(tasks, runner.run("media", list(tasks.values())), strict=True):
            settled[number] |= result.files
    return {number: shard for number, shard in settled.items() if shard}


def _without(store: BlobStore, media: Blob, surplus: set[str]) -> Result:
    """Writes a shard's attachments again, less those with these hashes."""
    writer = MediaWriter(store)
    for row in shards.rows({"media": media}, "media"):
        if row["sha256"] not in surplus:
            writer.add(row["media_type"], row["data"])
    return Result(writer.finish())
