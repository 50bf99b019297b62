"""Brings attachments to where the redactor sees them, and makes the images of the view `vision` bare.

A release has no `tables/media`. Its messages get their Base64 back before anything is searched, so one set of rules
decides about every attachment, however it was stored, and no hash of an unpublished file gets out.
"""

from collections.abc import Mapping
from functools import cache

import pyarrow as pa

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards
from tracemill.folder.media import Media, referenced_hashes
from tracemill.folder.parquet import interim_file
from tracemill.folder.paths import table_path
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import Message
from tracemill.folder.schema.views import Picture
from tracemill.pipeline.reconcile.amend import with_columns
from tracemill.release.redaction.attachments import pixels_only
from tracemill.release.rewrite.columns import with_column
from tracemill.release.survey import check_whole
from tracemill.storage.blobs import Blob, BlobStore

_ROW_GROUP_BYTES = 16 << 20


def with_inline_media(files: Mapping[str, Blob], runner: Runner) -> dict[str, Blob]:
    """Returns a build's files without `tables/media`, and with its attachments within the messages."""
    all_shards = shards.shards_in(files)
    if holding := [shard["media"] for shard in all_shards.values() if "media" in shard]:
        for blob in (*holding, *(shard["messages"] for shard in all_shards.values() if "messages" in shard)):
            check_whole(blob)
    tasks, media = {}, Media(holding)
    for number, shard in all_shards.items():
        if holding and referenced_hashes(shard):
            arguments = shard["messages"], media.near(shard)
            task = Task(_inline_messages, arguments, f"shard {number}", shards.weight_of(shard))
            tasks[table_path("messages", number)] = task
    results = runner.run("attachments", list(tasks.values())) if tasks else []
    inlined = {path: result.files["messages"] for path, result in zip(tasks, results, strict=True)}
    return {path: blob for path, blob in files.items() if not path.startswith("tables/media/")} | inlined


def _inline_messages(store: BlobStore, messages: Blob, media: Media) -> Result:
    """Writes a shard's messages with their attachments in Base64, a few megabytes at a time."""
    file = interim_file(store, schema_of(Message))
    for group in shards.row_groups(messages):
        held: list[str | None] = []
        size = 0
        for end, parts in enumerate(group["parts"].to_pylist(), 1):
            held.append(parts and media.inlined_json(parts))
            size += len(held[-1] or "")
            if size >= _ROW_GROUP_BYTES or end == group.num_rows:
                file.write(with_columns(group.slice(end - len(held), len(held)), parts=held))
                held, size = [], 0
    return Result({"messages": file.finish()})


def with_bare_images(batch: pa.RecordBatch, keeps_images: bool) -> tuple[pa.RecordBatch, list[bool]]:
    """Returns rows of `vision` with nothing but the pixels of their images, and which rows lost an image."""
    kept: list[list[Picture]] = []
    lost = []
    # Each row holds most images of the one before.
    stripped = cache(pixels_only)
    for images in batch["images"]:
        bare = [stripped(image["bytes"].as_py()) if keeps_images else None for image in images]
        kept.append([Picture(data) for _, data in filter(None, bare)])
        lost.append(None in bare)
    return with_column(batch, "images", pa.array(kept, batch["images"].type)), lost
