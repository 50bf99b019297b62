"""What each view did with each trace."""

from typing import Annotated as Column
from typing import NamedTuple

import pyarrow as pa

from tracemill.folder.schema.columns import INT32, INT64, TEXT, Row


class Loss(NamedTuple):
    reason: str
    tokens: int


class Decision(Row, kw_only=True):
    """One row per trace and view. A release has none."""

    trace_id: Column[str, TEXT, "The trace, as in `traces`."]
    content_id: Column[str | None, TEXT, "The hash of its conversation, as in `traces`."]
    source: Column[str | None, TEXT, "Its source, as in `traces`."]
    view: Column[str, TEXT, "The view."]
    reason: Column[str | None, TEXT, "Why the trace is left out: a flag or a sentence. Null if it is kept."]
    split: Column[str, TEXT, "The split that it is in, or would be in."]
    rows: Column[int, INT32, "Its rows in the view. A pair's row counts for the chosen side."] = 0
    trained_tokens: Column[int, INT64, "Tokens of those rows in the loss. Text is measured as for `--max-tokens`."] = 0
    tokens_lost: Column[
        list[Loss] | None,
        pa.list_(pa.struct([("reason", TEXT), ("tokens", INT64)])),
        "Tokens of the replies that no row trains, by reason. Only in `sft`, `chat`, `sft-tokens`, `kto` and `rl`.",
    ] = None
    rows_left_out: Column[list[str] | None, pa.list_(TEXT), "For a kept trace, a reason for each row it lost."] = None
    copy_of: Column[str | None, TEXT, "Where the reason is `--dedup`, the trace that stayed."] = None
    paired_with: Column[str | None, TEXT, "In `preference`, the other side of its pair."] = None
    rows_hash: Column[int | None, pa.uint64(), "A hash of its rows without their ids, for comparing builds."] = None
