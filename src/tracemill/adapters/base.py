"""Defines what an adapter is. docs/adapters.md shows how to write one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing

if TYPE_CHECKING:
    from tracemill.adapters.sink import Sink
    from tracemill.folder.schema.tables import Trace

Split = Literal["lines", "msgpack", "parquet"]


@dataclass(frozen=True)
class Unit:
    """Files that are read together. The rows may depend only on their paths and content, and on `context`."""

    files: Sequence[SourceFile]
    # JSON values worked out when the files were grouped.
    context: Mapping[str, Any] = field(default_factory=dict)
    # Set if a large first file can be read in pieces: each record stands alone, or the adapter has `links`.
    split: Split | None = None

    @property
    def file(self) -> SourceFile:
        """The first file, which is often the only one."""
        return self.files[0]


@dataclass(frozen=True)
class Skip:
    """A file that is known and holds nothing to store. No adapter reads it."""

    file: SourceFile
    reason: str


@dataclass(frozen=True)
class Recognised:
    """An answer of `recognise` that also passes on what it read, so that `group` need not open the file again."""

    kind: str
    # Becomes `file.details`. Only the adapter that wrote it reads it.
    details: str


class Links(msgspec.Struct):
    """The keys of a line. Where one line offers a key and another seeks it, one task reads all the lines with it."""

    offers: Sequence[bytes] = ()
    seeks: Sequence[bytes] = ()


def split_of(container: str | None) -> Split | None:
    """Returns how a file with this container can be read in pieces, if its records stand alone."""
    return "lines" if container == "lines" else "parquet" if container == "parquet" else None


def one_unit_per_file(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    """Groups files so that each is read alone."""
    return (Unit([file]) for file in files)


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """The reader of one log format. A build calls `recognise`, then `group`, then `read`."""

    name: str
    # A word for the kind of file if it is this adapter's, and otherwise None. `True` will do for a single kind.
    recognise: Callable[[Head], str | bool | Recognised | None]
    # If given, `recognise` is asked only about files that have one of these among `head.keys`.
    keys: Set[str] = frozenset()
    read: Callable[[Unit, "Sink"], None]
    # Given the recognised files that no earlier adapter took. It may take other files of the listing too.
    group: Callable[[Sequence[SourceFile], Listing], Iterable[Unit | Skip]] = one_unit_per_file
    # The kind assumed for a file that `--format` gives to this adapter and that it does not recognise.
    default_kind: str = "log"
    # Set if a unit is one file and its ids derive from its path. Of files with the same bytes, only the first is read.
    skips_copies: bool = False
    # Set if lines may continue each other, in a unit that is split by lines. It yields each line with its keys.
    links: Callable[[Iterable[Frame]], Iterable[tuple[Frame, Links]]] | None = None
    # Set if another format keeps these logs among its files, as Harbor does. It returns their traces and stores none.
    read_traces: Callable[[Sequence[SourceFile], "Sink"], Iterable["Trace"]] | None = None
