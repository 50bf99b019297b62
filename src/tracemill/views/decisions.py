"""Measure the rows that a trace gave, and keep one decision for each trace and view of a shard."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import xxhash

from tracemill.folder.parquet import ParquetFile
from tracemill.schema.arrow import to_table
from tracemill.schema.columns import Row, schema_of
from tracemill.schema.decisions import Decision
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.text.jsontext import loads
from tracemill.views.sft_tokens import IGNORED
from tracemill.views.view_input import ShardContext

CHARACTERS_PER_TOKEN = 4
_REPLY = '{"role":"assistant","content":'
# These may follow from where a log lies, so they change when it moves.
_IDS = frozenset({"trace_id", "run_id", "group_id", "task_key", "rejected_trace_id"})
_encode = msgspec.msgpack.Encoder(enc_hook=lambda array: xxhash.xxh3_64_intdigest(np.ascontiguousarray(array))).encode


def trained_tokens(row: Any, context: ShardContext) -> int:
    """Exact for a row of tokens. For text, the template's own tokens are not known."""
    if hasattr(row, "input_ids"):
        return int(np.count_nonzero(row.labels != IGNORED if hasattr(row, "labels") else row.loss_mask))
    replies = [message for message in _trained_messages(row) if message.startswith(_REPLY)]
    if context.options.tokenizer and replies:
        text = "\n".join(piece for reply in replies for piece in _written(loads(reply)))
        return len(context.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    return -((len(_REPLY) * len(replies) - sum(map(len, replies))) // CHARACTERS_PER_TOKEN)


def _trained_messages(row: Any) -> Iterable[str]:
    if hasattr(row, "trained"):
        return compress(row.messages, row.trained)
    return row.chosen + row.rejected if hasattr(row, "chosen") else getattr(row, "completion", ())


def _written(reply: dict[str, Any]) -> Iterator[str]:
    calls = (call["function"] for call in reply.get("tool_calls", ()))
    for piece in filter(None, (reply.get("reasoning_content"), reply["content"], *calls)):
        yield piece if type(piece) is str else msgspec.json.encode(piece).decode()


def hash_after(earlier: int | None, row: Row) -> int:
    """The hash of a trace's rows so far."""
    return xxhash.xxh3_64_intdigest(_encode(_content(type(row))(row)), earlier or 0)


@cache
def _content(row_type: type[Row]) -> Callable[[Row], Any]:
    return attrgetter(*(name for name in schema_of(row_type).names if name not in _IDS))


def write_decisions(store: BlobStore, by_view: Iterable[Sequence[Decision]]) -> Blob:
    """Each view is a row group of its own, so that a reader of one skips the others."""
    file = ParquetFile(
        store, schema_of(Decision), use_dictionary=["view", "reason", "split"], write_statistics=["view"]
    )
    for decisions in by_view:
        file.write(to_table(Decision, list(map(msgspec.structs.astuple, decisions))))
    return file.finish()
