"""Stores the edited conversations behind rows of tokens. A release renders them again, and so repeats no edit."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from tracemill.folder import shards
from tracemill.folder.parquet import ParquetFile
from tracemill.model.conversation import Conversation
from tracemill.model.message import Message, ToolCall
from tracemill.storage.blobs import Blob, BlobStore

_SCHEMA = pa.schema([("rows", pa.list_(pa.uint64())), ("conversation", pa.binary())])
_BUFFER_BYTES = 10 << 20


class _Record(msgspec.Struct):
    """A conversation as built folders hold it, in MessagePack. Folders of earlier releases must keep decoding."""

    branch: int
    path: list[int]
    # The fields of each message by name, with each call as an object.
    nodes: dict[int, dict[str, Any]]
    trained: list[int]
    tools: str | None


def row_key(input_ids: np.ndarray, nodes: Sequence[int]) -> int:
    """Returns the key under which a row's conversation is stored."""
    return xxhash.xxh3_64_intdigest(np.concatenate([input_ids, nodes]).astype(np.int32).tobytes())


class EditsWriter:
    """The writer of one shard's edited conversations."""

    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self._rows: list[dict[str, object]] = []
        self._held_bytes = 0
        self._file: ParquetFile | None = None

    def add(self, keys: list[int], conversation: Conversation) -> None:
        """Stores a conversation under the keys of the rows that were made from it."""
        encoded = _encode(conversation)
        self._rows.append({"rows": keys, "conversation": encoded})
        self._held_bytes += len(encoded)
        if self._held_bytes >= _BUFFER_BYTES:
            self._flush()

    def finish(self) -> Blob | None:
        """Returns the file, or None if nothing was stored."""
        self._flush()
        return self._file.finish() if self._file else None

    def _flush(self) -> None:
        if self._rows:
            self._file = self._file or ParquetFile(self._store, _SCHEMA)
            self._file.write(pa.Table.from_pylist(self._rows, _SCHEMA))
        self._rows, self._held_bytes = [], 0


class StoredEdits:
    """The reader of such a file. It holds one row group at a time, since rows are asked for in their order."""

    def __init__(self, blob: Blob | None) -> None:
        self._blob = blob
        self._held: tuple[int, pa.ChunkedArray] | None = None

    def get(self, key: int) -> Conversation | None:
        """Returns the conversation of a row, or None if the tables hold it as it was rendered."""
        if self._blob is None or key not in self._places:
            return None
        group, at = self._places[key]
        if self._held is None or self._held[0] != group:
            with shards.open_parquet(self._blob) as file:
                self._held = group, file.read_row_group(group, ["conversation"])["conversation"]
        return _decode(self._held[1][at].as_py())

    @cached_property
    def _places(self) -> dict[int, tuple[int, int]]:
        """The row group of each key, and its place in that group."""
        places = {}
        for number, group in enumerate(shards.row_groups(self._blob, ["rows"])):
            for at, keys in enumerate(group["rows"].to_pylist()):
                places.update(dict.fromkeys(keys, (number, at)))
        return places


def _encode(conversation: Conversation) -> bytes:
    nodes = {}
    for node, message in zip(conversation.path, conversation.messages, strict=True):
        calls = [call._asdict() for call in message.tool_calls or ()]
        nodes[node] = msgspec.structs.asdict(message) | {"tool_calls": calls or None}
    trained = sorted(conversation.trained)
    return msgspec.msgpack.encode(_Record(conversation.branch, conversation.path, nodes, trained, conversation.tools))


def _decode(encoded: bytes) -> Conversation:
    record = msgspec.msgpack.decode(encoded, type=_Record)
    messages = []
    for node in record.path:
        fields = record.nodes[node]
        fields["tool_calls"] = [ToolCall(**call) for call in fields["tool_calls"] or ()] or None
        messages.append(Message(**fields))
    return Conversation(record.branch, record.path, messages, frozenset(record.trained), record.tools, intact=0)
