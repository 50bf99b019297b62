"""Gives an export its input and its output, and writes the plainest export: a text view as JSONL."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO

import msgspec

from tracemill.errors import BadRecord
from tracemill.folder import shards
from tracemill.folder.media import Media
from tracemill.folder.schema.columns import JSON_LIST, schema_of
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.folder.shards import Shard, shards_in
from tracemill.model.jsontext import dumps
from tracemill.options.outputs import Export
from tracemill.storage.blobs import Blob


@dataclass
class ExportTarget:
    """One file of an export: the dataset that it is made from, the stream to write to, and its counts."""

    export: Export
    files: Mapping[str, Blob]
    stream: BinaryIO
    # In an export of traces, None stands for all that are not held out.
    split: str | None = None
    # Writes a file, given its path from the export's folder. None if the export is a stream with no folder.
    save_image: Callable[[str, bytes], None] | None = None
    images: set[str] = field(default_factory=set)
    rows: int = 0
    # Rows that were not written, by cause.
    left_out: Counter[str] = field(default_factory=Counter)
    # Rows that were written without some of their text, by cause.
    shortened: Counter[str] = field(default_factory=Counter)

    @property
    def view(self) -> str:
        assert self.export.view
        return self.export.view

    @property
    def shards(self) -> dict[int, Shard]:
        return shards_in(self.files)

    @cached_property
    def media(self) -> Media:
        return Media.of_folder(self.files)

    @property
    def warnings(self) -> list[str]:
        losses = (("left out", self.left_out), ("shortened", self.shortened))
        return [f"{count} rows were {how}: {why}" for how, counts in losses for why, count in counts.items()]

    def write_line(self, text: str) -> None:
        """Writes a line of JSON. U+2028 and its kin are escaped, since many readers break lines on them."""
        if not text.isascii():
            text = text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")
        self.stream.write(text.encode() + b"\n")
        self.rows += 1

    def write(self, record: Any) -> None:
        """Writes a value as a line of JSON, or counts it as left out."""
        try:
            text = dumps(record)
        except BadRecord as error:
            # A value that was just within the nesting limit as logged lies deeper in a line of an export.
            self.left_out[str(error)] += 1
        else:
            self.write_line(text)


def view_rows(target: ExportTarget, view: str | None = None) -> Iterator[dict[str, Any]]:
    """Yields the rows of a view in the target's split. By default that is the export's own view."""
    for blob in shards.view_files(target.files, view or target.view, target.split).values():
        for group in shards.row_groups(blob):
            for part in group.to_batches(256):
                yield from part.to_pylist()


def write_view(target: ExportTarget) -> None:
    """Writes each row of a text view as a line, with its messages and tools as JSON objects."""
    nested = [field.name for field in schema_of(VIEW_ROWS[target.view]) if field.type == JSON_LIST]
    # slime refuses a prompt whose tools are null.
    absent: list[str] | None = [] if target.view == "prompts" else None
    for row in view_rows(target):
        for name in nested:
            row[name] = absent if row[name] is None else list(map(msgspec.Raw, row[name]))
        target.write(row)
