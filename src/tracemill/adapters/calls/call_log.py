"""Reads call logs: one request and its response in each record, as proxies and client hooks write them."""

from collections.abc import Iterable, Iterator, Sequence

from tracemill.adapters.base import Adapter, Links, Unit
from tracemill.adapters.calls.exchange import ENVELOPE_KEYS, id_holders, is_record, open_envelope, read_exchange
from tracemill.adapters.calls.linking import OpenConversations, links_of
from tracemill.adapters.records import UNSEEN, is_bad_data, recognise_container, records_in
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Run
from tracemill.model.ids import stable_id
from tracemill.providers.openai import ID_ARRAYS
from tracemill.reading.files import SourceFile
from tracemill.reading.framing import Frame
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing
from tracemill.reading.token_json import TokenArrayDecoder

# Decodes token ids straight into arrays.
_DECODER = TokenArrayDecoder(ID_ARRAYS, id_holders)


def recognise(head: Head) -> str | None:
    return recognise_container(head, ENVELOPE_KEYS, is_record)


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    return (Unit([file], split="lines" if file.kind == "lines" else None) for file in files)


def links(frames: Iterable[Frame]) -> Iterator[tuple[Frame, Links]]:
    """Yields each line with the keys of its call. A line that `read` will reject needs none."""
    for frame, value, _ in _DECODER.decode(frames):
        try:
            found = links_of(open_envelope(value)) if type(value) is dict else Links()
        except Exception as error:
            if not is_bad_data(error):
                raise
            found = Links()
        yield frame, found


def read(unit: Unit, sink: Sink) -> None:
    """Links the calls of one file, which is a run, into conversations and stores them."""
    file = unit.file
    run = Run(run_id=stable_id("call-log", file.path), format="call-log", name=file.name, path=file.path)
    conversations = OpenConversations(run, sink.episode)
    for record in records_in(file, sink, is_record, _DECODER.decode):
        with record as logged:
            conversations.add_record(read_exchange(open_envelope(logged)), record, sink)
        conversations.close_idle()
    conversations.close_all()


ADAPTER = Adapter(
    name="call-log",
    recognise=recognise,
    keys=ENVELOPE_KEYS,
    group=group,
    links=links,
    read=read,
    default_kind=UNSEEN,
    skips_copies=True,
)
