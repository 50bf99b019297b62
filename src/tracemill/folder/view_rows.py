"""The row class of each view."""

import pyarrow as pa

from tracemill.folder.schema.columns import JSON_LIST, Row, schema_of
from tracemill.options.outputs import VIEWS, View, load

# Of lists, only these cannot hold token ids.
_PLAIN_LISTS = (JSON_LIST, pa.list_(pa.bool_()), pa.list_(pa.string()))


def row_type(view: View) -> type[Row]:
    row: type[Row] = load(view.row)
    for field in schema_of(row) if view.on_release == "redact text" else ():
        may_hold_tokens = pa.types.is_nested(field.type) or pa.types.is_binary(field.type)
        if may_hold_tokens and field.type not in _PLAIN_LISTS and field.name != "nodes":
            raise TypeError(f"{view.name}.{field.name} may hold tokens, which redacting text would leave as they are")
    return row


VIEW_ROWS = {name: row_type(view) for name, view in VIEWS.items()}
