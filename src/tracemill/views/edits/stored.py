"""The edited conversations behind rows of tokens. A release renders them again, and so need not repeat any edit."""

from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from tracemill.folder import shards
from tracemill.folder.parquet import ParquetFile
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.edits.conversation import Conversation

_SCHEMA = pa.schema([("rows", pa.list_(pa.uint64())), ("conversation", pa.binary())])
_BUFFER_BYTES = 10 << 20


def row_key(input_ids: np.ndarray, nodes: Sequence[int]) -> int:
    return xxhash.xxh3_64_intdigest(np.concatenate([input_ids, nodes]).astype(np.int32).tobytes())


class EditsWriter:
    def __init__(self, store: BlobStore) -> None:
        self._store, self._held = store, 0
        self._rows: list[dict[str, object]] = []
        self._file: ParquetFile | None = None

    def add(self, keys: list[int], conversation: Conversation) -> None:
        trained = sorted(conversation.trained)
        encoded = msgspec.msgpack.encode({**msgspec.structs.asdict(conversation), "trained": trained})
        self._rows.append({"rows": keys, "conversation": encoded})
        self._held += len(encoded)
        if self._held >= _BUFFER_BYTES:
            self._flush()

    def finish(self) -> Blob | None:
        self._flush()
        return self._file.finish() if self._file else None

    def _flush(self) -> None:
        if self._rows:
            self._file = self._file or ParquetFile(self._store, _SCHEMA)
            self._file.write(pa.Table.from_pylist(self._rows, _SCHEMA))
        self._rows, self._held = [], 0


class StoredEdits:
    """Holds one row group at a time, since rows are asked for in their order."""

    def __init__(self, blob: Blob | None) -> None:
        self._blob = blob
        self._held: tuple[int, pa.ChunkedArray] | None = None

    @cached_property
    def _places(self) -> dict[int, tuple[int, int]]:
        groups = (group["rows"].to_pylist() for group in shards.row_groups(self._blob, ["rows"]))
        return {key: (group, at) for group, rows in enumerate(groups) for at, keys in enumerate(rows) for key in keys}

    def get(self, key: int) -> Conversation | None:
        if self._blob is None or key not in self._places:
            return None
        group, at = self._places[key]
        if self._held is None or self._held[0] != group:
            with shards.open_parquet(self._blob) as file:
                self._held = group, file.read_row_group(group, ["conversation"])["conversation"]
        return msgspec.msgpack.decode(self._held[1][at].as_py(), type=Conversation)
