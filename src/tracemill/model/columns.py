"""Declares rows and the values of their columns without importing Arrow.

A field annotated `Annotated[Python type, storage type, description]` is a column. `folder/schema/columns.py` turns
such a class into an Arrow schema.
"""

from enum import Enum, auto
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Tally = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Row(msgspec.Struct, kw_only=True, gc=False):
    """A row of a table."""


class Stored(Enum):
    """The Arrow type of a column, by name."""

    TEXT = auto()
    BOOL = auto()
    INT32 = auto()
    INT64 = auto()
    FLOAT = auto()
    TEXTS = auto()
    BYTE_STRINGS = auto()
    INTS = auto()
    BOOLS = auto()
    FLOATS = auto()
    TOOL_CALLS = auto()
    RAW_ARRAY = auto()
    NAMED_ARRAYS = auto()
    SAMPLING_MASK = auto()
    TOP_LOGPROBS = auto()


class RawArray(NamedTuple):
    """An array of any type and shape, as the bytes that were logged."""

    dtype: str
    shape: list[int]
    data: bytes


class NamedArray(NamedTuple):
    """A `RawArray` that is named by its place in the record."""

    name: str
    dtype: str
    shape: list[int]
    data: bytes


class SamplingMask(NamedTuple):
    """The ids that each sampled token could take, end to end, and how many belong to each token."""

    ids: np.ndarray
    counts: np.ndarray


class TopLogprobs(NamedTuple):
    """The likeliest ids at each sampled token, end to end, and how many belong to each token."""

    ids: np.ndarray
    logprobs: np.ndarray
    counts: np.ndarray


Extra = Annotated[str | None, Stored.TEXT, "JSON: whatever was logged and has no column."]
OtherArrays = Annotated[
    list[NamedArray] | None, Stored.NAMED_ARRAYS, "Every other array or byte string, named by its place in the record."
]
