"""Names the Parquet files of a folder, and reads those names back."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.model.columns import Row

# Apart from tables/ and data/, so that a release, which takes those, never sees them.
DECISIONS, EDITS = "decisions", "edits"
# The folder in `exports/` for the image files that exports name.
IMAGES = "images"
_PATH = re.compile(r"(?:\A|/)(tables|data)/([^/]+)/(?:(\w+)-(\d+)(?:-\d+)?|[^/]+)\.parquet\Z")


class ShardPath(NamedTuple):
    """What the path of a table's or view's file says about it."""

    is_table: bool
    # The table or view.
    name: str
    # For a table, `part`. Both are None in the name of a file that tracemill did not write.
    split: str | None
    number: int | None

    @property
    def row_type(self) -> type[Row] | None:
        """Returns the row class of its table or view, or None if there is no such table or view."""
        return (TABLES if self.is_table else VIEW_ROWS).get(self.name)


def table_path(table: str, number: int) -> str:
    return f"tables/{table}/part-{number:06d}.parquet"


def view_path(view: str, split: str, number: int, piece: int) -> str:
    return f"data/{view}/{split}-{number:06d}-{piece:03d}.parquet"


def edits_path(number: int) -> str:
    return f"{EDITS}/part-{number:06d}.parquet"


def decisions_path(number: int) -> str:
    return f"{DECISIONS}/part-{number:06d}.parquet"


def is_exported_image(path: str) -> bool:
    """Tells whether a file of a folder is an image that goes with an export."""
    return path.startswith(f"exports/{IMAGES}/")


def parse_path(path: str) -> ShardPath | None:
    """Returns the parts of a path, or None if no reader would take the file for part of a table or view."""
    found = _PATH.search(path)
    if not found:
        return None
    top, name, split, number = found.groups()
    return ShardPath(top == "tables", name, split, int(number) if number else None)


def shard_paths(paths: Iterable[str]) -> dict[str, ShardPath]:
    """Parses those of the paths that belong to a table or view."""
    return {path: found for path in paths if (found := parse_path(path))}


def schema_for(path: str) -> pa.Schema:
    """Returns the schema of the table or view that a path belongs to."""
    row_type = shard_paths([path])[path].row_type
    assert row_type
    return schema_of(row_type)
