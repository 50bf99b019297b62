"""Accounts for every record of a log: each is stored, rejected with its place and cause, or skipped for a reason.

It also tells a record of the wrong shape, which is rejected, from a bug in the adapter, which ends the build, and
reads the records of formats that may come as JSON lines, as a JSON array or as the rows of a Parquet file.
"""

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
from tracemill.reading import framing, json_array, parquet_rows
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.head import HEAD_BYTES, Head, container_of
from tracemill.reading.json_array import IsRecord
from tracemill.reading.token_json import Decoded, decode_frame

if TYPE_CHECKING:
    from tracemill.adapters.sink import Sink

# The kind of a file that `--format` named and that was not recognised, so that its container is not yet known.
UNSEEN = "unseen"

_LONGEST_REASON = 500
# What plain Python code raises when a record lacks a key or holds the wrong type of value.
_SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_JSON_TYPES = (dict, list, str, int, float, bytes)
# Python has no separate exception for calling a function wrongly, so its message is all that tells.
_WRONG_CALL = re.compile(
    r"(?i)\bnot callable|\b(keyword|positional|required|keyword-only) argument|values for argument"
)


class FileCounts(msgspec.Struct):
    """What became of the records of one file."""

    records: int = 0
    rejected: int = 0
    # How many records were skipped for each reason.
    skipped: dict[str, int] = {}
    lone_surrogates: int = 0
    # How many stored messages hold each block, stop reason or key that was not understood.
    unknown: dict[str, int] = {}
    # The fields of `--map` that some record had.
    mapped: set[str] = set()

    @property
    def stored(self) -> int:
        return self.records - self.rejected - sum(self.skipped.values())

    def note_unknown(self, what: str, count: int = 1) -> None:
        self.unknown[what] = self.unknown.get(what, 0) + count

    def skip(self, reason: str, count: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + count

    def add(self, other: "FileCounts") -> None:
        """Adds the counts of another piece of the same file."""
        self.records += other.records
        self.mapped |= other.mapped
        self.rejected += other.rejected
        self.lone_surrogates += other.lone_surrogates
        for reason, count in other.skipped.items():
            self.skip(reason, count)
        for what, count in other.unknown.items():
            self.note_unknown(what, count)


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
        """Counts the record as holding nothing to store."""
        if not self.settled:
            self.settled = True
            self._counts.skip(reason)

    def reject(self, reason: str) -> None:
        """Stores the record's bytes in `rejects`, with the reason."""
        if not self.settled:
            self.settled = True
            self._counts.rejected += 1
            # The reason may quote the record, and so hold a lone surrogate.
            reason = reason[:_LONGEST_REASON].encode(errors="replace").decode()
            self._store_reject(Reject(path=self.path, line=self.line, reason=reason, raw=self.raw.removesuffix(b"\n")))

    def __enter__(self) -> Any:
        return self.value

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None or not is_bad_data(error):
            return False
        self.reject(cause_of(error))
        return True


def checked(messages: Iterable[Message], timestamp: float | None = None) -> list[Message]:
    """Checks the types in messages, and gives them the timestamp if there is one.

    Where many records make one trace, this catches a bad value while its own record can still be rejected.
    """
    rows, check = list(messages), checker(Message)
    for row in rows:
        if timestamp is not None:
            row.timestamp = timestamp
        check(row)
    return rows


def is_bad_data(error: BaseException) -> bool:
    """Returns whether a record's content could have caused the error, rather than a bug in the adapter.

    A misspelt key cannot be told from a missing one, so TRACEMILL_DEBUG=1 prints where each such error arose.
    """
    if isinstance(error, AttributeError):
        from_data = _is_wrong_json_type(error)
    elif type(error) is TypeError:
        from_data = not _WRONG_CALL.search(str(error))
    else:
        from_data = isinstance(error, _SHAPE_ERRORS)
    if from_data and os.environ.get("TRACEMILL_DEBUG") and not isinstance(error, BadRecord):
        traceback.print_exception(error)
    return from_data


def _is_wrong_json_type(error: AttributeError) -> bool:
    """Checks that one JSON type stood in the place of another. Data can do that, but cannot invent a method."""
    if error.obj is None:
        return error.name is not None
    is_json = isinstance(error.obj, _JSON_TYPES) or hasattr(error.obj, "dtype")
    return is_json and any(hasattr(kind, error.name or "") for kind in _JSON_TYPES)


def cause_of(error: BaseException) -> str:
    """Returns the words with which a record is rejected for this error."""
    if isinstance(error, BadRecord):
        return str(error)
    if isinstance(error, KeyError):
        return f"lacks the field `{error.args[0]}`"
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return f"a field has the wrong type or value ({error})"


def adapter_bug(adapter: str, location: str, error: Exception) -> TracemillError:
    """Returns the error that ends the build where an adapter failed by its own fault."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return TracemillError(
        f"{location}: the {adapter} adapter failed at {frame.filename}, line {frame.lineno}: {type(error).__name__}: "
        f"{error}. This is a bug in the adapter and not in the log; TRACEMILL_DEBUG=1 shows the traceback."
    )


def recognise_container(head: Head, keys: Set[str], is_record: IsRecord) -> str | None:
    """Returns the file's container if a quarter or more of its first objects are records. Each has one of `keys`."""
    if keys.isdisjoint(head.record_keys):
        return None
    sample = head.first_objects(is_record)
    found = sum(1 for value in sample if is_record(value))
    return head.container if found and 4 * found >= len(sample) else None


def records_in(
    file: SourceFile,
    sink: "Sink",
    is_record: IsRecord,
    decode_lines: Callable[[Iterable[Frame]], Iterable[Decoded]] | None = None,
) -> Iterator[Record]:
    """Yields the records of a file whose kind is what `recognise_container` returned, or `UNSEEN`."""
    container = _find_container(file) if file.kind == UNSEEN else file.kind
    if container == "parquet":
        return sink.decoded(file, parquet_rows.rows(file, sink.record_limit))
    if container == "array":
        return sink.decoded(file, json_array.elements(file, sink.record_limit, is_record))
    return sink.records(file, decode_lines)


def objects_in(file: SourceFile, sink: "Sink", is_record: IsRecord) -> Iterator[Record]:
    """Yields the records of a file in any container, for an adapter whose kinds do not name the container."""
    return records_in(replace(file, kind=UNSEEN), sink, is_record)


def values_in(
    file: SourceFile, limit: int, is_record: IsRecord, on_array: json_array.OnArray = lambda: None
) -> Iterable[Decoded]:
    """Decodes the records of a file in any container, without counting or rejecting them."""
    container = _find_container(file)
    if container == "parquet":
        return parquet_rows.rows(file, limit)
    if container == "array":
        return json_array.elements(file, limit, is_record, on_array)
    return map(decode_frame, framing.lines(file, limit))


def _find_container(file: SourceFile) -> str:
    with suppress(BadRecord), file.open() as stream:
        return container_of(stream.read(HEAD_BYTES))
    return "lines"
