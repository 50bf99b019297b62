"""What the logs of coding agents share: sessions that span files, and files that repeat one another."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from tracemill.adapters.sink import Sink
from tracemill.ids import stable_id
from tracemill.reading.files import SourceFile
from tracemill.reading.jsontext import dumps, loads
from tracemill.schema.arrow import checker
from tracemill.schema.tables import Episode, Message, Run, Trace

# The `extra` of a user message that the client wrote.
INJECTED = '{"injected":true}'


def related(files: Sequence[SourceFile], ids_of: Callable[[SourceFile], Sequence[str]]) -> list[list[SourceFile]]:
    """The sets of files that shared ids connect. Every file has at least one id."""
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while (above := leaders.setdefault(name, name)) != name:
            leaders[name] = leaders[above]
            name = above
        return name

    named = [(file, ids_of(file)) for file in files]
    for _, (first, *rest) in named:
        for name in rest:
            leaders[leader(name)] = leader(first)
    found = defaultdict(list)
    for file, ids in named:
        found[leader(ids[0])].append(file)
    return list(found.values())


def seconds(timestamp: Any) -> float | None:
    """An ISO 8601 time as seconds since the Unix epoch. These agents log in UTC."""
    try:
        moment = datetime.fromisoformat(timestamp)
    except (TypeError, ValueError):
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def checked(messages: Iterable[Message], timestamp: float | None = None) -> list[Message]:
    """The whole session is one trace, so a bad value must be caught while its own line can still be rejected."""
    rows = list(messages)
    for row in rows:
        row.timestamp = timestamp
        checker(Message)(row)
    return rows


def task_of(prompt: str | None) -> str | None:
    return dumps({"type": "Task", "data": {"prompt": prompt}}) if prompt else None


def store_session(sink: Sink, format_name: str, session: str, traces: list[Trace]) -> None:
    """A session is a run with one episode. Its first trace speaks for it."""
    first = traces[0]
    prompt = loads(first.task)["data"]["prompt"] if first.task else None
    model = next((trace.model for trace in traces if trace.model), None)
    sink.run(Run(run_id=session, format=format_name, name=session, path=first.path, model=model, task=prompt))
    sink.episode(
        Episode(
            run_id=session,
            episode_id=session,
            task_key=stable_id(prompt) if prompt else None,
            task=first.task,
            path=first.path,
            line=first.line,
            traces=traces,
        )
    )
