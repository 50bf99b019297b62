"""Claude Code sessions: a tree of lines in each file, with subagents and forks in files of their own."""

from collections.abc import Iterator, Sequence

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.sessions.claude_code.outline import NAME, outline_of, recognise
from tracemill.adapters.sessions.claude_code.session import META_SUFFIX, meta_name, read_sessions
from tracemill.adapters.sessions.sessions import related, store_session
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Trace
from tracemill.reading.files import SourceFile
from tracemill.reading.listing import Listing


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    """A unit is a session with its subagents and forks, so that a reply that several files hold is sampled once."""
    logs = []
    for file in files:
        if file.name.endswith(META_SUFFIX) or file.folder.endswith("/tool-results"):
            yield Skip(file, "a side file of a Claude Code session")
        else:
            logs.append(file)
    for relatives in related(logs, lambda file: outline_of(file).ids):
        subagents = [file for file in relatives if file.name.startswith("agent-")]
        yield Unit([*relatives, *filter(None, (listing.find(file.folder, meta_name(file)) for file in subagents))])
        for file in relatives:
            for output in listing.below(f"{file.folder}/{file.name.removesuffix('.jsonl')}/tool-results"):
                yield Skip(output, "a tool's whole output, of which the session holds what the model saw")


def read(unit: Unit, sink: Sink) -> None:
    for session, traces in read_sessions(unit.files, sink):
        store_session(sink, NAME, session, traces)


def read_traces(files: Sequence[SourceFile], sink: Sink) -> Iterator[Trace]:
    """For formats that contain these logs: each session's main trace, then its subagents'.

    The files are logs and subagents' `.meta.json`. Their records are accounted for, but no run or episode is stored.
    """
    for _, traces in read_sessions(files, sink):
        yield from traces


ADAPTER = Adapter(
    name=NAME,
    recognise=recognise,
    keys={"sessionId", "messageId", "leafUuid"},
    group=group,
    read=read,
    read_traces=read_traces,
)
