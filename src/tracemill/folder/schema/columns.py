"""Names the Arrow types of columns, and derives a schema from a row class."""

from functools import cache
from inspect import cleandoc
from typing import Annotated, get_args, get_type_hints

import pyarrow as pa

from tracemill.model.columns import Row, Stored

TEXT = pa.string()
BOOL = pa.bool_()
INT32 = pa.int32()
INT64 = pa.int64()
FLOAT = pa.float64()
INTS = pa.list_(INT32)
BOOLS = pa.list_(BOOL)
FLOATS = pa.list_(pa.float32())
JSON_LIST = pa.list_(pa.json_())
TOOL_CALLS = pa.list_(pa.struct([("id", TEXT), ("name", TEXT), ("arguments", TEXT)]))
RAW_ARRAY = pa.struct([("dtype", TEXT), ("shape", pa.list_(INT64)), ("data", pa.binary())])
NAMED_ARRAYS = pa.list_(pa.struct([("name", TEXT), *RAW_ARRAY]))
SAMPLING_MASK = pa.struct([("ids", INTS), ("counts", INTS)])
TOP_LOGPROBS = pa.struct([("ids", INTS), ("logprobs", FLOATS), ("counts", INTS)])
_ARROW_TYPES = {
    Stored.TEXT: TEXT,
    Stored.BOOL: BOOL,
    Stored.INT32: INT32,
    Stored.INT64: INT64,
    Stored.FLOAT: FLOAT,
    Stored.INTS: INTS,
    Stored.BOOLS: BOOLS,
    Stored.FLOATS: FLOATS,
    Stored.TOOL_CALLS: TOOL_CALLS,
    Stored.RAW_ARRAY: RAW_ARRAY,
    Stored.NAMED_ARRAYS: NAMED_ARRAYS,
    Stored.SAMPLING_MASK: SAMPLING_MASK,
    Stored.TOP_LOGPROBS: TOP_LOGPROBS,
    Stored.TEXTS: pa.list_(TEXT),
    Stored.BYTE_STRINGS: pa.list_(pa.binary()),
}


@cache
def schema_of(row_type: type[Row]) -> pa.Schema:
    """Returns the Arrow schema of a row class. A field is a column if it is annotated with a type and a description."""
    hints = get_type_hints(row_type, include_extras=True)
    fields = []
    for name in getattr(row_type, "column_order", row_type.__struct_fields__):
        marks = getattr(hints[name], "__metadata__", ())
        if marks and isinstance(marks[-1], str):
            kind = _ARROW_TYPES[marks[-2]] if isinstance(marks[-2], Stored) else marks[-2]
            fields.append(pa.field(name, kind, metadata={"description": marks[-1]}))
    return pa.schema(fields, getattr(row_type, "schema_metadata", None))


@cache
def python_types(row_type: type[Row]) -> tuple[object, ...]:
    """Returns what each column's values must be, in a form that msgspec can check."""
    hints = get_type_hints(row_type, include_extras=True)
    parts = (get_args(hints[name])[:-2] for name in schema_of(row_type).names)
    return tuple(Annotated[part] if len(part) > 1 else part[0] for part in parts)


def description_of(row_type: type[Row]) -> str:
    """Returns a row class's docstring as one line, for the card and the docs."""
    return " ".join(cleandoc(row_type.__doc__ or "").split())
