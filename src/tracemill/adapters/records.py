"""Account for every record: each is stored, rejected with its place and cause, or skipped for a reason."""

import os
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from tracemill.errors import BadRecord, TracemillError
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Message, Reject
from tracemill.model.jsontext import TOO_DEEP
from tracemill.reading import json_array, parquet_rows
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.head import HEAD_BYTES, Head, container_of
from tracemill.reading.json_array import IsRecord
from tracemill.reading.token_json import Decoded

if TYPE_CHECKING:
    from tracemill.adapters.sink import Sink

_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    str: "text",
    bool: "true or false",
    bytes: "bytes",
    type(None): "null",
}


class FileCounts(msgspec.Struct):
    records: int = 0
    rejected: int = 0
    skipped: dict[str, int] = {}
    lone_surrogates: int = 0
    # How many stored messages hold each block, stop reason or key that was not understood.
    unknown: dict[str, int] = {}
    # The fields of `--map` that some record had.
    mapped: set[str] = set()

    def note_unknown(self, what: str, count: int = 1) -> None:
        self.unknown[what] = self.unknown.get(what, 0) + count

    def skip(self, reason: str, count: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + count

    def add(self, other: "FileCounts") -> None:
        self.records += other.records
        self.mapped |= other.mapped
        self.rejected += other.rejected
        self.lone_surrogates += other.lone_surrogates
        for reason, count in other.skipped.items():
            self.skip(reason, count)
        for what, count in other.unknown.items():
            self.note_unknown(what, count)

    @property
    def stored(self) -> int:
        return self.records - self.rejected - sum(self.skipped.values())


class Record:
    """One decoded record. Inside `with record:`, an error caused by its content rejects it, and reading goes on."""

    __slots__ = ("_counts", "_store_reject", "line", "path", "raw", "settled", "value")

    def __init__(
        self, path: str, line: int, raw: bytes, value: Any, counts: FileCounts, store_reject: Callable[[Reject], None]
    ) -> None:
        self.path, self.line, self.raw, self.value = path, line, raw, value
        self._counts, self._store_reject = counts, store_reject
        # Whether it was rejected or skipped. Only the first verdict counts.
        self.settled = False
        counts.records += 1

    def skip(self, reason: str) -> None:
        if not self.settled:
            self.settled = True
            self._counts.skip(reason)

    def reject(self, reason: str) -> None:
        if not self.settled:
            self.settled = True
            self._counts.rejected += 1
            reason = reason[:500].encode(errors="replace").decode()
            self._store_reject(Reject(path=self.path, line=self.line, reason=reason, raw=self.raw.removesuffix(b"\n")))

    def __enter__(self) -> Any:
        return self.value

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None or not is_bad_data(error):
            return False
        self.reject(cause_of(error))
        return True


def cause_of(error: BaseException) -> str:
    if isinstance(error, BadRecord):
        return str(error)
    if isinstance(error, KeyError):
        return f"lacks the field `{error.args[0]}`"
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return f"a field has the wrong type or value ({error})"


def expect(value: Any, kind: type, name: str) -> Any:
    """`value` if it is of that JSON type. Null stands for an empty object or list."""
    if type(value) is kind:
        return value
    if value is None and kind in (dict, list):
        return kind()
    raise BadRecord(f"{name} must be {_TYPE_NAMES[kind]}, not {type_name(value)}")


def checked(messages: Iterable[Message], timestamp: float | None = None) -> list[Message]:
    """Checks the types in messages, and gives them the timestamp if there is one.

    Where many records make one trace, this catches a bad value while its own record can still be rejected.
    """
    rows = list(messages)
    for row in rows:
        if timestamp is not None:
            row.timestamp = timestamp
        checker(Message)(row)
    return rows


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "a number")


def identifier(value: Any, name: str) -> str | None:
    """An id, which some producers write as a number."""
    if value is None or value == "":
        return None
    return str(value) if type(value) is int else expect(value, str, name)


def extra_fields(values: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """What is left for `extra` once the known keys and the nulls are taken out."""
    return {key: value for key, value in values.items() if key not in known and value is not None}


def first_of(holder: dict[str, Any], *keys: str) -> Any:
    """The value of the first of these keys that is there and not null."""
    for key in keys:
        if holder.get(key) is not None:
            return holder[key]
    return None


# What plain Python code raises when a record lacks a key or holds the wrong type of value.
_SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_JSON_TYPES = (dict, list, str, int, float, bytes)
_WRONG_CALL = re.compile(
    r"(?i)\bnot callable|\b(keyword|positional|required|keyword-only) argument|values for argument"
)


def is_bad_data(error: BaseException) -> bool:
    """A misspelt key cannot be told from a missing one, so TRACEMILL_DEBUG=1 shows where each such error arose."""
    if isinstance(error, AttributeError):
        # Data can put one JSON type in the place of another, but cannot invent a method.
        is_json = isinstance(error.obj, _JSON_TYPES) or hasattr(error.obj, "dtype")
        exists = any(hasattr(kind, error.name or "") for kind in _JSON_TYPES)
        found = (error.obj is None and error.name is not None) or (is_json and exists)
    else:
        found = isinstance(error, _SHAPE_ERRORS) and not (type(error) is TypeError and _WRONG_CALL.search(str(error)))
    if found and os.environ.get("TRACEMILL_DEBUG") and not isinstance(error, BadRecord):
        traceback.print_exception(error)
    return found


def adapter_bug(adapter: str, location: str, error: Exception) -> TracemillError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return TracemillError(
        f"{location}: the {adapter} adapter failed at {frame.filename}, line {frame.lineno}: {type(error).__name__}: "
        f"{error}. This is a bug in the adapter and not in the log; TRACEMILL_DEBUG=1 shows the traceback."
    )


# The kind of a file that `--format` named and whose first records say nothing.
UNSEEN = "unseen"


def recognise_container(head: Head, keys: Set[str], is_record: IsRecord) -> str | None:
    """The file's container, if a fair share of its first objects are records. Each record has one of `keys`."""
    sample = [] if keys.isdisjoint(head.keys) else head.first_objects(is_record)
    found = sum(1 for value in sample if is_record(value))
    return head.container if found and 4 * found >= len(sample) else None


def records_in(
    file: SourceFile,
    sink: "Sink",
    is_record: IsRecord,
    decode_lines: Callable[[Iterable[Frame]], Iterable[Decoded]] | None = None,
) -> Iterator[Record]:
    container = _look(file) if file.kind == UNSEEN else file.kind
    if container == "parquet":
        return sink.decoded(file, parquet_rows.rows(file, sink.record_limit))
    if container == "array":
        return sink.decoded(file, json_array.elements(file, sink.record_limit, is_record))
    return sink.records(file, decode_lines)


def objects_in(file: SourceFile, sink: "Sink", is_record: IsRecord) -> Iterator[Record]:
    """`records_in` for an adapter whose kinds are not containers."""
    return records_in(replace(file, kind=UNSEEN), sink, is_record)


def _look(file: SourceFile) -> str:
    with suppress(BadRecord), file.open() as stream:
        return container_of(stream.read(HEAD_BYTES))
    return "lines"
