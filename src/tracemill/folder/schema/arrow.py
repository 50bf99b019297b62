"""Check rows and turn them into Arrow tables, without touching single tokens."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from io import BytesIO
from itertools import chain, compress, repeat
from operator import attrgetter, is_
from types import GenericAlias
from typing import Any, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.errors import BadRecord
from tracemill.folder.schema.columns import BOOLS, FLOATS, INTS, JSON_LIST, TEXT, Row, python_types, schema_of


class Nesting:
    """Each owner has the next `sizes[owner]` rows."""

    def __init__(self, sizes: Sequence[int] | np.ndarray) -> None:
        self.sizes = np.asarray(sizes, np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(self.sizes)])
        self.starts = self.offsets[:-1]

    @classmethod
    def of(cls, lists: pa.Array) -> "Nesting":
        """For the items of `lists.flatten()`."""
        return cls(pc.list_value_length(lists).fill_null(0).to_numpy())

    @cached_property
    def owner(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def place(self) -> np.ndarray:
        """Each row's number within its owner."""
        return np.asarray(np.arange(self.offsets[-1]) - self.starts[self.owner])

    def rows(self, owner: int) -> slice:
        return slice(int(self.offsets[owner]), int(self.offsets[owner + 1]))

    def inherited(self, columns: dict[str, pa.Array], *names: str) -> dict[str, pa.Array]:
        owner = pa.array(self.owner)
        return {name: columns[name].take(owner) for name in names if name in columns}

    def total(self, values: np.ndarray) -> np.ndarray:
        sums, filled = np.zeros(len(self.sizes), np.int64), self.sizes > 0
        sums[filled] = np.add.reduceat(values, self.starts[filled], dtype=np.int64)
        return sums

    def lists(self, items: pa.Array, nulls: np.ndarray | None = None) -> pa.Array:
        mask = None if nulls is None else pa.array(nulls)
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), items, mask=mask)


Values = tuple[Any, ...]
# By name, a list of values or an Arrow array.
Columns = dict[str, Any]

# The size of a column is judged from every so many of its texts.
_STEP, _LARGE_TEXT = 7, 4 << 20
_NUMPY = {INTS: np.int32, BOOLS: np.bool_, FLOATS: np.float32}


@cache
def checker(row_type: type[Row]) -> Callable[[Row], Values]:
    """A function that gives a row's column values, or raises `BadRecord` naming the column that cannot hold one."""
    names, types = schema_of(row_type).names, python_types(row_type)
    # msgspec analyses a Struct's types once, and any other type on every call.
    shape = msgspec.defstruct("Columns", list(zip(names, types, strict=True)), array_like=True, gc=False)
    convert, astuple = msgspec.convert, msgspec.structs.astuple
    in_order = tuple(names) == row_type.__struct_fields__[: len(names)]
    values_of = astuple if in_order else attrgetter(*names)

    def check(row: Row) -> Values:
        try:
            return astuple(convert(values_of(row), shape))
        except msgspec.ValidationError as error:
            cause, _, place = str(error).partition(" - at ")
            column = names[int(re.findall(r"\d+", place)[0])]
            raise BadRecord(f"{row_type.__name__.removesuffix('Row').lower()} field `{column}`: {cause}") from None

    return check


def to_table(row_type: type[Row], rows: Sequence[Values]) -> pa.Table:
    schema = schema_of(row_type)
    # Slices of one flat list are quicker than `zip(*rows)`.
    cells, width = list(chain.from_iterable(rows)), len(schema)
    if len(cells) != width * len(rows):
        raise ValueError(f"a row of {row_type.__name__} does not have {width} values")
    columns = [to_column(cells[at::width], kind) for at, kind in enumerate(schema.types)]
    return pa.Table.from_arrays(columns, schema=schema)


def checked_columns(row_type: type[Row], columns: Columns) -> Columns:
    """As `checker`, for whole columns, which it gives as Arrow arrays. What is one already is taken on trust."""
    arrays = {}
    for name, (shape, kind) in _column_types(row_type).items():
        if isinstance(values := columns.get(name), pa.Array):
            arrays[name] = values
        elif values is not None:
            try:
                arrays[name] = to_column(msgspec.convert([values], shape).values, kind)
            except msgspec.ValidationError as error:
                raise BadRecord(f"{row_type.__name__.removesuffix('Row').lower()} field `{name}`: {error}") from None
    return arrays


@cache
def _column_types(row_type: type[Row]) -> dict[str, tuple[Any, pa.DataType]]:
    return {
        field.name: (
            msgspec.defstruct("Column", [("values", GenericAlias(list, (item,)))], array_like=True),
            field.type,
        )
        for field, item in zip(schema_of(row_type), python_types(row_type), strict=True)
    }


def table_of(row_type: type[Row], arrays: Columns) -> pa.Table:
    """A column that is not among `arrays` holds its field's default."""
    schema, size, defaults = schema_of(row_type), len(next(iter(arrays.values()), ())), defaults_of(row_type)

    def column(field: pa.Field) -> pa.Array:
        if field.name in arrays:
            return arrays[field.name]
        if (default := defaults.get(field.name)) is not None:
            return pa.repeat(pa.scalar(default, field.type), size)
        return to_column([None] * size, JSON_LIST) if field.type == JSON_LIST else pa.nulls(size, field.type)

    return pa.Table.from_arrays(list(map(column, schema)), schema=schema)


@cache
def defaults_of(row_type: type[Row]) -> dict[str, Any]:
    return {field.name: field.default for field in msgspec.structs.fields(row_type) if not field.required}


def to_column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if kind == JSON_LIST:
        sizes = _sizes(values)
        return (
            Nesting(sizes.clip(0)).lists(_texts(list(chain.from_iterable(filter(None, values)))), sizes < 0).cast(kind)
        )
    if values and values[0] is None and _all_none(values, kind):
        return pa.nulls(len(values), kind)
    if kind == TEXT and sum(map(len, filter(None, values[::_STEP]))) * _STEP > _LARGE_TEXT:
        return _texts(values)
    if kind in _NUMPY:
        return _number_lists(values, kind)
    if pa.types.is_struct(kind):
        children = [to_column([v and v[at] for v in values], field.type) for at, field in enumerate(kind)]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=_missing(values))
    if pa.types.is_list(kind) and pa.types.is_struct(kind.value_type) and FLOATS in [f.type for f in kind.value_type]:
        items = to_column([item for value in values for item in value or ()], kind.value_type)
        sizes = _sizes(values)
        return Nesting(sizes.clip(0)).lists(items, sizes < 0)
    return pa.array(values, kind)


def _texts(values: Sequence[str | None]) -> pa.Array:
    """`pa.array` copies its buffer whenever it grows, and leaves a UTF-8 copy in each string that is not ASCII."""
    data, sizes, present = BytesIO(), np.zeros(len(values), np.int64), flags(_missing(values)) == 0
    sizes[present] = list(map(data.write, map(str.encode, cast(Iterable[str], compress(values, present.tolist())))))
    offsets = pa.array(Nesting(sizes).offsets, pa.int32())
    buffers = [bits(present).buffers()[1], offsets.buffers()[1], pa.py_buffer(data.getbuffer())]
    return pa.Array.from_buffers(TEXT, len(values), buffers)


def _all_none(values: Sequence[Any], kind: pa.DataType) -> bool:
    """`count` is far quicker, but would compare a NumPy array item by item."""
    return all(map(is_, values, repeat(None))) if pa.types.is_nested(kind) else values.count(None) == len(values)


def _missing(values: Sequence[Any]) -> pa.Array:
    return pa.array(np.fromiter(map(is_, values, repeat(None)), np.bool_, len(values)))


def _number_lists(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    filled = [value for value in values if value is not None and len(value)]
    return number_lists(np.concatenate(filled) if filled else np.empty(0, _NUMPY[kind]), _sizes(values), kind)


def number_lists(flat: np.ndarray, sizes: np.ndarray, kind: pa.DataType) -> pa.Array:
    """`flat` cut into lists of these sizes. A size of -1 gives null."""
    items = bits(flat) if kind == BOOLS else pa.array(flat, kind.value_type)
    return Nesting(sizes.clip(0)).lists(items, sizes < 0)


def bits(values: np.ndarray) -> pa.Array:
    """NumPy packs and unpacks bits many times as fast as Arrow."""
    return pa.Array.from_buffers(pa.bool_(), len(values), [None, pa.py_buffer(np.packbits(values, bitorder="little"))])


def flags(values: pa.Array) -> np.ndarray:
    """Null counts as false."""
    values = values.fill_null(False) if values.null_count else values
    packed = np.frombuffer(values.buffers()[1] or b"", np.uint8)[values.offset // 8 :]
    return np.unpackbits(packed, count=values.offset % 8 + len(values), bitorder="little")[values.offset % 8 :].view(
        bool
    )


def _sizes(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter([-1 if value is None else len(value) for value in values], np.int64, len(values))
