"""Writes and reads `tables/media`.

A folder holds each attachment once, in the first shard that was given it. So this is the one table whose rows may lie
in another shard than the messages that refer to them.
"""

import os
from collections.abc import Iterable, Mapping
from hashlib import sha256
from itertools import groupby

import pyarrow.compute as pc
from msgspec.structs import replace

from tracemill.folder import shards
from tracemill.folder.parquet import ParquetFile
from tracemill.folder.schema.arrow import to_table
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import Attachment
from tracemill.folder.shards import Shard
from tracemill.model.media import hashes_in, with_base64
from tracemill.model.message import Message
from tracemill.storage.blobs import Blob, BlobStore

# A reader decompresses a whole row group for one image, so they are small.
_ROW_GROUP_BYTES = 2 << 20
_GROUPS_HELD = 8


class MediaWriter:
    """The writer of one shard's attachments. They wait in a scratch file, so they can be read until it finishes."""

    def __init__(self, store: BlobStore) -> None:
        # The bytes of all that it holds.
        self.size = 0
        self._store, self._path = store, store.scratch_path()
        # By hash: the media type, and the offset and length in the scratch file.
        self._places: dict[str, tuple[str, int, int]] = {}

    def add(self, media_type: str, data: bytes) -> str:
        """Stores an attachment unless the shard has it already, and returns its hash."""
        digest = sha256(data).hexdigest()
        if digest not in self._places:
            with open(self._path, "ab") as file:
                file.write(data)
            self._places[digest] = media_type, self.size, len(data)
            self.size += len(data)
        return digest

    def read(self, digest: str) -> bytes | None:
        """Returns the bytes of the attachment with this hash, if it was added."""
        if digest not in self._places:
            return None
        _, offset, length = self._places[digest]
        with open(self._path, "rb") as file:
            file.seek(offset)
            return file.read(length)

    def finish(self) -> Shard:
        """Returns the file under its table's name, or nothing if there are no attachments."""
        if not self._places:
            return {}
        file = ParquetFile(self._store, schema_of(Attachment))
        for _, group in groupby(self._places.items(), lambda item: sum(item[1][1:]) // _ROW_GROUP_BYTES):
            file.write(to_table(Attachment, [(digest, place[0], self.read(digest)) for digest, place in group]))
        os.remove(self._path)
        return {"media": file.finish()}


class Media:
    """The attachments in some files of `tables/media`. A file is opened only if those before it lack what is sought."""

    def __init__(self, files: Iterable[Blob] = ()) -> None:
        self._files = list(files)
        self._files_indexed = 0
        # The file, the row group and the row within it of each hash.
        self._places: dict[str, tuple[int, int, int]] = {}
        # The rows of the row groups that were used last, the latest at the end.
        self._held: dict[tuple[int, int], list[tuple[str, bytes]]] = {}

    def __reduce__(self) -> tuple[type["Media"], tuple[list[Blob]]]:
        """Leaves behind what was read, when it is sent to a worker."""
        return Media, (self._files,)

    @classmethod
    def of_folder(cls, files: Mapping[str, Blob]) -> "Media":
        """Returns all the attachments among a folder's files."""
        return cls(blob for path, blob in files.items() if path.startswith("tables/media/") and blob.rows)

    @classmethod
    def of_shards(cls, all_shards: Iterable[Shard]) -> "Media":
        """Returns all the attachments in these shards."""
        return cls(shard["media"] for shard in all_shards if "media" in shard)

    def near(self, shard: Shard) -> "Media":
        """Returns the same attachments for the reader of one shard, which most likely finds them in its own file."""
        own = shard.get("media")
        return Media(sorted(self._files, key=lambda blob: blob != own))

    def row(self, digest: str) -> tuple[str, bytes] | None:
        """Returns the media type and the bytes of the attachment with this hash, if there is one."""
        while digest not in self._places:
            if self._files_indexed == len(self._files):
                return None
            self._index_next_file()
        number, group, at = self._places[digest]
        rows = self._held.pop((number, group), None)
        if rows is None:
            with shards.open_parquet(self._files[number]) as file:
                table = file.read_row_group(group, ["media_type", "data"], use_threads=False)
            rows = list(zip(table["media_type"].to_pylist(), table["data"].to_pylist(), strict=True))
        self._held[number, group] = rows
        if len(self._held) > _GROUPS_HELD:
            del self._held[next(iter(self._held))]
        return rows[at]

    def read(self, digest: str) -> bytes | None:
        """Returns the bytes of the attachment with this hash, if there is one."""
        row = self.row(digest)
        return row[1] if row else None

    def inlined_json(self, text: str) -> str:
        """Returns the JSON of some parts, or of a message that has parts, with each attachment in Base64."""
        return with_base64(text, self.read)

    def inlined(self, message: Message) -> Message:
        """Returns a message with its attachments in Base64, or the very same one if it refers to none."""
        parts = message.parts and self.inlined_json(message.parts)
        return message if parts == message.parts else replace(message, parts=parts)

    def _index_next_file(self) -> None:
        number = self._files_indexed
        for group, rows in enumerate(shards.row_groups(self._files[number], ["sha256"])):
            self._places.update((digest, (number, group, at)) for at, digest in enumerate(rows["sha256"].to_pylist()))
        self._files_indexed += 1


def stored_hashes(shard: Shard) -> list[str]:
    """Returns the hashes of the attachments that lie in a shard, in order."""
    hashes: list[str] = shards.read(shard, "media", ["sha256"])["sha256"].to_pylist()
    return hashes


def referenced_hashes(shard: Shard) -> set[str]:
    """Returns the hashes of the attachments that a shard's messages refer to."""
    found = set[str]()
    for group in shards.row_groups(shard.get("messages"), ["parts"]):
        for parts in group["parts"].filter(pc.match_substring(group["parts"], ";sha256,")).to_pylist():
            found.update(hashes_in(parts))
    return found
