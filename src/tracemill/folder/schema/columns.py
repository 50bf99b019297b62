"""The value types of columns, and how a row class becomes an Arrow schema."""

from functools import cache
from inspect import cleandoc
from typing import Annotated, NamedTuple, get_args, get_type_hints

import msgspec
import numpy as np
import pyarrow as pa

Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Tally = Annotated[int, msgspec.Meta(ge=0, le=2**53)]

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
# What lets a provider into an MCP server, and so is no part of `tools`. A URL may hold a key too.
CONNECTION_KEYS = frozenset(("authorization", "authorization_token", "headers", "server_url"))


class ToolCall(NamedTuple):
    id: str | None
    name: str
    arguments: str


class RawArray(NamedTuple):
    dtype: str
    shape: list[int]
    data: bytes


class NamedArray(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    data: bytes


class SamplingMask(NamedTuple):
    ids: np.ndarray
    counts: np.ndarray


class TopLogprobs(NamedTuple):
    ids: np.ndarray
    logprobs: np.ndarray
    counts: np.ndarray


class Row(msgspec.Struct, kw_only=True, gc=False):
    """Fields annotated `Annotated[python type, Arrow type, description]` are columns, and come first."""


@cache
def schema_of(row_type: type[Row]) -> pa.Schema:
    hints = get_type_hints(row_type, include_extras=True)
    fields = []
    for name in row_type.__struct_fields__:
        marks = getattr(hints[name], "__metadata__", ())
        if marks and isinstance(marks[-1], str):
            fields.append(pa.field(name, marks[-2], metadata={"description": marks[-1]}))
    return pa.schema(fields)


@cache
def python_types(row_type: type[Row]) -> tuple[object, ...]:
    """What each column's values must be, in a form that msgspec can check."""
    hints = get_type_hints(row_type, include_extras=True)
    parts = (get_args(hints[name])[:-2] for name in schema_of(row_type).names)
    return tuple(Annotated[part] if len(part) > 1 else part[0] for part in parts)


def description_of(row_type: type[Row]) -> str:
    return " ".join(cleandoc(row_type.__doc__ or "").split())
