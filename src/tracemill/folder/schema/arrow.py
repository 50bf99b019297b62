"""Checks rows and turns them into Arrow tables, with no Python object per token."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, reduce
from io import BytesIO
from itertools import chain, compress, repeat
from operator import iadd, is_
from types import GenericAlias
from typing import Any, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.errors import BadRecord
from tracemill.folder.schema.columns import BOOLS, FLOATS, INTS, JSON_LIST, TEXT, python_types, schema_of
from tracemill.model.columns import Row

# The values of one row, in the order of its columns.
Values = tuple[Any, ...]
# By name, a list of values or an Arrow array.
Columns = dict[str, Any]

# The size of a text column is estimated from every seventh value.
_SAMPLE_STEP, _LARGE_TEXT = 7, 4 << 20
_NUMPY_TYPES = {INTS: np.int32, BOOLS: np.bool_, FLOATS: np.float32}


class Nesting:
    """Which rows belong to which owner, as messages do to traces or items to lists.

    Each owns the next `sizes[owner]`.
    """

    def __init__(self, sizes: Sequence[int] | np.ndarray) -> None:
        self.sizes = np.asarray(sizes, np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(self.sizes)])
        self.starts = self.offsets[:-1]

    @classmethod
    def of(cls, lists: pa.Array) -> "Nesting":
        """Returns the nesting of the items of `lists.flatten()`."""
        return cls(pc.list_value_length(lists).fill_null(0).to_numpy())

    @cached_property
    def owner(self) -> np.ndarray:
        """Returns each row's owner."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def place(self) -> np.ndarray:
        """Returns each row's number within its owner."""
        return np.asarray(np.arange(self.offsets[-1]) - self.starts[self.owner])

    def rows(self, owner: int) -> slice:
        """Returns the rows of one owner."""
        return slice(int(self.offsets[owner]), int(self.offsets[owner + 1]))

    def inherited(self, columns: dict[str, pa.Array], *names: str) -> dict[str, pa.Array]:
        """Repeats these columns of the owners, once for each of their rows."""
        owner = pa.array(self.owner)
        return {name: columns[name].take(owner) for name in names if name in columns}

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sums one whole number per row into one per owner."""
        sums, filled = np.zeros(len(self.sizes), np.int64), self.sizes > 0
        sums[filled] = np.add.reduceat(values, self.starts[filled], dtype=np.int64)
        return sums

    def lists(self, items: pa.Array, nulls: np.ndarray | None = None) -> pa.Array:
        """Groups one item per row into one list per owner. The owners marked in `nulls` get null."""
        mask = None if nulls is None else pa.array(nulls)
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), items, mask=mask)


@cache
def checker(row_type: type[Row]) -> Callable[[Row], Values]:
    """Returns a function that gives a row's values, or raises `BadRecord` naming the column that cannot hold one."""
    types = dict(zip(schema_of(row_type).names, python_types(row_type), strict=True))
    names = [name for name in row_type.__struct_fields__ if name in types]
    # msgspec analyses a Struct's types once, and any other type on every call.
    shape = msgspec.defstruct("Columns", [(name, types[name]) for name in names], array_like=True, gc=False)
    convert, astuple = msgspec.convert, msgspec.structs.astuple

    def check(row: Row) -> Values:
        try:
            return astuple(convert(astuple(row), shape))
        except msgspec.ValidationError as error:
            cause, _, place = str(error).partition(" - at ")
            column = names[int(re.findall(r"\d+", place)[0])]
            raise BadRecord(f"{row_type.__name__.removesuffix('Row').lower()} field `{column}`: {cause}") from None

    return check


def to_table(row_type: type[Row], rows: Sequence[Values]) -> pa.Table:
    """Makes a table of rows that `checker` has given."""
    schema = schema_of(row_type)
    # Slices of one flat list are quicker than `zip(*rows)`.
    cells: list[Any] = reduce(iadd, rows, [])
    width = len(schema)
    if len(cells) != width * len(rows):
        raise ValueError(f"a row of {row_type.__name__} does not have {width} values")
    # A row's values are in the order of its class's fields, which may differ from that of the columns.
    place_of = row_type.__struct_fields__.index
    columns = [to_column(cells[place_of(field.name) :: width], field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def checked_columns(row_type: type[Row], columns: Columns) -> Columns:
    """Checks whole columns as `checker` does rows, and returns Arrow arrays. One that is Arrow already is trusted."""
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
    """Returns, for each column, a struct by which msgspec checks a list of its values, and its Arrow type."""
    return {
        field.name: (
            msgspec.defstruct("Column", [("values", GenericAlias(list, (item,)))], array_like=True),
            field.type,
        )
        for field, item in zip(schema_of(row_type), python_types(row_type), strict=True)
    }


def table_of(row_type: type[Row], arrays: Columns) -> pa.Table:
    """Makes a table of Arrow arrays. A column that is not among them holds its field's default."""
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
    """Returns the default of each field that has one."""
    return {field.name: field.default for field in msgspec.structs.fields(row_type) if not field.required}


def to_column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Turns Python values into an Arrow array of this type, by the quickest way for the type."""
    if kind == JSON_LIST:
        sizes = _list_sizes(values)
        texts = _text_column(list(chain.from_iterable(filter(None, values))))
        return Nesting(sizes.clip(0)).lists(texts, sizes < 0).cast(kind)
    if values and values[0] is None and _all_none(values, kind):
        return pa.nulls(len(values), kind)
    if kind == TEXT and sum(map(len, filter(None, values[::_SAMPLE_STEP]))) * _SAMPLE_STEP > _LARGE_TEXT:
        return _text_column(values)
    if kind in _NUMPY_TYPES:
        return _number_lists(values, kind)
    if pa.types.is_struct(kind):
        children = [to_column([v and v[at] for v in values], field.type) for at, field in enumerate(kind)]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=_null_mask(values))
    if pa.types.is_list(kind) and pa.types.is_struct(kind.value_type) and FLOATS in [f.type for f in kind.value_type]:
        items = to_column([item for value in values for item in value or ()], kind.value_type)
        sizes = _list_sizes(values)
        return Nesting(sizes.clip(0)).lists(items, sizes < 0)
    return pa.array(values, kind)


def _text_column(values: Sequence[str | None]) -> pa.Array:
    """Makes a string array in one buffer.

    `pa.array` copies its buffer whenever it grows, and leaves a UTF-8 copy in each string that is not ASCII.
    """
    present = flags(_null_mask(values)) == 0
    texts = cast(Iterable[str], compress(values, present.tolist()))
    data, sizes = BytesIO(), np.zeros(len(values), np.int64)
    sizes[present] = list(map(data.write, map(str.encode, texts)))
    offsets = pa.array(Nesting(sizes).offsets, pa.int32())
    buffers = [bits(present).buffers()[1], offsets.buffers()[1], pa.py_buffer(data.getbuffer())]
    return pa.Array.from_buffers(TEXT, len(values), buffers)


def _all_none(values: Sequence[Any], kind: pa.DataType) -> bool:
    """Tells whether every value is None. `count` is far quicker, but would compare a NumPy array item by item."""
    return all(map(is_, values, repeat(None))) if pa.types.is_nested(kind) else values.count(None) == len(values)


def _null_mask(values: Sequence[Any]) -> pa.Array:
    return pa.array(np.fromiter(map(is_, values, repeat(None)), np.bool_, len(values)))


def _number_lists(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    filled = [value for value in values if value is not None and len(value)]
    return number_lists(
        np.concatenate(filled) if filled else np.empty(0, _NUMPY_TYPES[kind]), _list_sizes(values), kind
    )


def number_lists(flat: np.ndarray, sizes: np.ndarray, kind: pa.DataType) -> pa.Array:
    """Cuts `flat` into lists of these sizes. A size of -1 gives null."""
    items = bits(flat) if kind == BOOLS else pa.array(flat, kind.value_type)
    return Nesting(sizes.clip(0)).lists(items, sizes < 0)


def bits(values: np.ndarray) -> pa.Array:
    """Turns NumPy booleans into Arrow's. NumPy packs and unpacks bits many times as fast as Arrow does."""
    return pa.Array.from_buffers(pa.bool_(), len(values), [None, pa.py_buffer(np.packbits(values, bitorder="little"))])


def flags(values: pa.Array) -> np.ndarray:
    """Turns Arrow booleans into NumPy's. Null counts as false."""
    values = values.fill_null(False) if values.null_count else values
    first_byte, first_bit = divmod(values.offset, 8)
    packed = np.frombuffer(values.buffers()[1] or b"", np.uint8)[first_byte:]
    return np.unpackbits(packed, count=first_bit + len(values), bitorder="little")[first_bit:].view(bool)


def _list_sizes(values: Sequence[Any]) -> np.ndarray:
    """Returns the length of each value, or -1 for None."""
    return np.fromiter([-1 if value is None else len(value) for value in values], np.int64, len(values))
