"""The one way in which records that hold a conversation are read. A `Dialect` says what is particular to a format."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.chats import field_map
from tracemill.adapters.chats.episodes import episode_of
from tracemill.adapters.chats.plain import store_plain
from tracemill.adapters.containers import UNSEEN, recognise_container, records_in
from tracemill.adapters.records import Record
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Run, Trace
from tracemill.model.ids import stable_id
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.json_array import IsRecord
from tracemill.reading.listing import Listing
from tracemill.reading.token_json import decode_frame

# The kind of a file that is one rollout.
DOCUMENT = "document"
# Goes before the container in the kind of a file in which `--map` finds the conversation.
_MAPPED = "mapped "


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    keys: Set[str]
    is_record: IsRecord
    # A record's traces. It removes the keys that it has read, and leaves those that `episode_of` reads in any format.
    take: Callable[[dict[str, Any], SourceFile], list[Trace]]
    # For files that are not JSONL, an array or Parquet: `DOCUMENT`, or a kind in `readers`.
    find: Callable[[Head], str | None] = lambda _: None
    readers: Mapping[str, Callable[[SourceFile, Sink], Iterator[Record]]] = field(default_factory=dict)
    # Whether `take` makes of a plain record what plain.py does.
    has_plain_records: bool = False


def adapter_for(dialect: Dialect) -> Adapter:
    return Adapter(
        name=dialect.name,
        keys=dialect.keys,
        recognise=lambda head: dialect.find(head) or recognise_container(head, dialect.keys, dialect.is_record),
        group=_group,
        read=partial(_read, dialect),
        default_kind=UNSEEN,
        skips_copies=True,
    )


def recognise_mapped(head: Head, paths: field_map.FieldMap) -> str | None:
    """The kind of a file whose records have the conversation where `--map` says."""
    wanted = field_map.conversation_paths(paths)
    keys = {key for key in head.keys if f"{wanted[0]}.".startswith(f"{key}.")} if wanted else set()
    container = recognise_container(head, keys, partial(field_map.fits, field_map=paths))
    return container and _MAPPED + container


def _group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    return (Unit([file], split="lines" if file.kind in ("lines", f"{_MAPPED}lines") else None) for file in files)


def _read(dialect: Dialect, unit: Unit, sink: Sink) -> None:
    file, paths, is_record = unit.file, sink.field_map, dialect.is_record
    kind = str(file.kind)
    if kind.startswith(_MAPPED) or (kind == UNSEEN and field_map.conversation_paths(paths)):
        file = msgspec.structs.replace(file, kind=kind.removeprefix(_MAPPED))
        is_record = partial(field_map.fits, field_map=paths)
    else:
        paths = {name: path for name, path in paths.items() if name not in field_map.CONVERSATION_FIELDS}
    reader = _document if kind == DOCUMENT else dialect.readers.get(kind)
    run = _run(dialect.name, file)
    records = reader(file, sink) if reader else records_in(file, sink, is_record)
    for record in store_plain(records, run, sink) if dialect.has_plain_records and not paths else records:
        with record as logged:
            rest = {key: value for key, value in logged.items() if value is not None}
            mapped, aside = {}, {}
            if paths:
                mapped = field_map.take_mapped(rest, paths)
                sink.counts[file.path].mapped |= {name for name, value in mapped.items() if value is not None}
                aside = field_map.stand_in(rest, mapped, paths)
            traces = dialect.take(rest, file)
            rest |= aside
            sink.episode(episode_of(record, run, rest, mapped, traces))
            run.model = traces[0].model
            sink.run(run)


def _run(name: str, file: SourceFile) -> Run:
    """A file is a run, unless it is one rollout. Then its folder is, less one that is named for that rollout."""
    path = file.path
    if file.kind == DOCUMENT:
        parent, _, last = file.folder.rpartition("/")
        path = parent if parent and file.name.startswith(f"{last}.") else file.folder
    run_id = stable_id(name if file.kind == DOCUMENT else "chat", path)
    return Run(run_id=run_id, format=name, name=file.name if path == file.path else path.rpartition("/")[2], path=path)


def _document(file: SourceFile, sink: Sink) -> Iterator[Record]:
    frame, value, surrogates = decode_frame(framing.document(file, sink.record_limit))
    return sink.decoded(file, [(frame, {"messages": value} if type(value) is list else value, surrogates)])
