"""Measure the rows that a trace gave, and keep one decision for each trace and view of a shard."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import xxhash

from tracemill.folder.parquet import ParquetFile
from tracemill.options import VIEWS
from tracemill.schema.arrow import to_table
from tracemill.schema.columns import Row, schema_of
from tracemill.schema.decisions import Decision, Loss
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.text.jsontext import loads
from tracemill.views.labels import IGNORED
from tracemill.views.ruler import CHARACTERS_PER_TOKEN
from tracemill.views.view_input import ShardContext, ViewInput

_REPLY = '{"role":"assistant","content":'
# These may follow from where a log lies, so they change when it moves.
_IDS = frozenset({"trace_id", "run_id", "group_id", "task_key", "rejected_trace_id"})
_encode = msgspec.msgpack.Encoder(
    enc_hook=lambda array: xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).data)
).encode


def trained_tokens(row: Any, context: ShardContext) -> int:
    """Exact for a row of tokens. For text, the template's own tokens are not known."""
    if hasattr(row, "input_ids"):
        return int(np.count_nonzero(row.labels != IGNORED if hasattr(row, "labels") else row.loss_mask))
    return _reply_tokens([message for message in _trained_messages(row) if message.startswith(_REPLY)], context)


def tokens_lost(decision: Decision, item: ViewInput, lost: Mapping[int, str] | None) -> list[Loss] | None:
    """Of the replies as logged. `lost` says why each was, or is None if the view did not take the trace."""
    tree, why = item.tree, decision.reason or (decision.rows_left_out or [""])[0]
    if not item.trace["replies"]:
        return None
    if decision.view == "rl":
        masks = tree.batch.numbers("mask")
        first, end = masks.offsets[tree.first], masks.offsets[tree.first + tree.size]
        missing = int(np.count_nonzero(masks.flat[first:end])) - decision.trained_tokens if end > first else 0
        return [Loss(why, missing)] if missing > 0 else None
    if not VIEWS[decision.view].by_branch:
        return None
    if lost is None:
        lost = {at: why for at, node in enumerate(tree.nodes) if node.sampled and not node.withdrawn}
    replies = defaultdict(list)
    for node in sorted(node for node in lost if node < tree.size):
        replies[lost[node]].append(node)
    return [Loss(why, _reply_tokens(item.messages(nodes), item.context)) for why, nodes in replies.items()] or None


def _reply_tokens(replies: list[str], context: ShardContext) -> int:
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
        store, schema_of(Decision), use_dictionary=["source", "view", "reason", "split"], write_statistics=["view"]
    )
    for decisions in by_view:
        file.write(to_table(Decision, list(map(msgspec.structs.astuple, decisions))))
    return file.finish()
