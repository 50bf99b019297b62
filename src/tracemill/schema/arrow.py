"""Check rows and turn them into Arrow tables, without touching single tokens."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import repeat
from operator import is_
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tracemill.errors import BadRecord
from tracemill.schema.columns import BOOLS, FLOATS, INTS, JSON_LIST, Row, python_types, schema_of

Values = tuple[Any, ...]

_NUMPY = {INTS: np.int32, BOOLS: np.bool_, FLOATS: np.float32}


@cache
def checker(row_type: type[Row]) -> Callable[[Row], Values]:
    """A function that gives a row's column values, or raises `BadRecord` naming the column that cannot hold one."""
    names, types = schema_of(row_type).names, python_types(row_type)
    # msgspec analyses a Struct's types once, and any other type on every call.
    shape = msgspec.defstruct("Columns", list(zip(names, types, strict=True)), array_like=True, gc=False)
    convert, astuple = msgspec.convert, msgspec.structs.astuple

    def check(row: Row) -> Values:
        try:
            return astuple(convert(astuple(row), shape))
        except msgspec.ValidationError as error:
            cause, _, place = str(error).partition(" - at ")
            column = names[int(re.findall(r"\d+", place)[0])]
            raise BadRecord(f"{row_type.__name__.lower()} field `{column}`: {cause}") from None

    return check


def to_table(row_type: type[Row], rows: Sequence[Values]) -> pa.Table:
    schema = schema_of(row_type)
    columns = zip(*rows, strict=True) if rows else [()] * len(schema)
    return pa.Table.from_arrays(
        [to_column(v, field.type) for v, field in zip(columns, schema, strict=True)], schema=schema
    )


def to_column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if values and values[0] is None and kind != JSON_LIST and all(map(is_, values, repeat(None))):
        return pa.nulls(len(values), kind)
    if kind == JSON_LIST:
        return pa.array(values, pa.list_(pa.string())).cast(JSON_LIST)
    if kind in _NUMPY:
        return _number_lists(values, kind)
    if pa.types.is_struct(kind):
        children = [to_column([v and v[at] for v in values], field.type) for at, field in enumerate(kind)]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=_missing(values))
    if pa.types.is_list(kind) and pa.types.is_struct(kind.value_type) and FLOATS in [f.type for f in kind.value_type]:
        items = to_column([item for value in values for item in value or ()], kind.value_type)
        return _lists(values, items, kind)
    return pa.array(values, kind)


def _missing(values: Sequence[Any]) -> pa.Array:
    return pa.array(np.fromiter(map(is_, values, repeat(None)), np.bool_, len(values)))


def _number_lists(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    filled = [value for value in values if value is not None and len(value)]
    flat = np.concatenate(filled) if filled else np.empty(0, _NUMPY[kind])
    if kind == BOOLS:
        bits = pa.py_buffer(np.packbits(flat, bitorder="little"))
        items = pa.Array.from_buffers(pa.bool_(), len(flat), [None, bits])
    else:
        items = pa.array(flat, kind.value_type)
    return _lists(values, items, kind)


def _lists(values: Sequence[Any], items: pa.Array, kind: pa.DataType) -> pa.Array:
    offsets = np.cumsum([0] + [0 if value is None else len(value) for value in values])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, type=kind, mask=_missing(values))
