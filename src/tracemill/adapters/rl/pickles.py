"""Rollouts that slime and SkyRL saved as pickles. They are named as skipped, and never loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing

_KIND = "pickle"
_REASON = (
    "a pickle of rollouts, which is never loaded since that can run code. "
    "Save its samples as JSON lines of input_ids, loss_mask, logprobs and reward"
)


def skipping_pickles(adapter: Adapter) -> Adapter:
    """The adapter is then asked about every file, since a pickle has no JSON keys."""

    def recognise(head: Head) -> str | bool | None:
        return _KIND if _holds_rollouts(head) else adapter.recognise(head)

    def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
        yield from (Skip(file, _REASON) for file in files if file.kind == _KIND)
        yield from adapter.group([file for file in files if file.kind != _KIND], listing)

    return replace(adapter, recognise=recognise, group=group, keys=frozenset())


def _holds_rollouts(head: Head) -> bool:
    # `torch.save` writes a zip file that opens with its pickle, uncompressed.
    if head.data.startswith(b"PK") and b"data.pkl" in head.data[:512]:
        return b"rollout_id" in head.data and b"samples" in head.data
    return head.data.startswith(b"\x80") and head.file.folder.endswith("dumped_data")
