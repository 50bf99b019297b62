"""Each text view as JSONL."""

import msgspec

from tracemill.folder.schema.columns import JSON_LIST, schema_of
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.views.exports.conversations import view_rows
from tracemill.views.exports.target import ExportTarget


def write_view(target: ExportTarget) -> None:
    nested = [field.name for field in schema_of(VIEW_ROWS[target.view]) if field.type == JSON_LIST]
    # slime refuses a prompt whose tools are null.
    absent: list[str] | None = [] if target.view == "prompts" else None
    for row in view_rows(target):
        target.write(
            row | {name: absent if row[name] is None else list(map(msgspec.Raw, row[name])) for name in nested}
        )
