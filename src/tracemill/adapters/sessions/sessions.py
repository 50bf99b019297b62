"""What the logs of coding agents share: sessions that span files, and files that repeat one another."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tracemill.adapters.records import expect
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Episode, Message, Run, Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, loads
from tracemill.providers.usage import token_count
from tracemill.reading.files import SourceFile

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


def token_counts(usage: Any, *names: str) -> list[int | None]:
    """The named counts of a usage. A log that went through another tool may spell 7 as 7.0 or "7"."""
    usage = expect(usage, dict, "the usage")
    return [token_count(usage.get(name), name) for name in names]


def checked(messages: Iterable[Message], timestamp: float | None = None) -> list[Message]:
    """The whole session is one trace, so a bad value must be caught while its own line can still be rejected."""
    rows = list(messages)
    for row in rows:
        row.timestamp = row.timestamp if timestamp is None else timestamp
        checker(Message)(row)
    return rows


def task_of(prompt: str | None) -> str | None:
    return dumps({"type": "Task", "data": {"prompt": prompt}}) if prompt else None


def prompt_key(task: str | None) -> str | None:
    """Names a task of `task_of`. As a `family`, it keeps all sessions that open with one prompt in one split."""
    return stable_id(loads(task)["data"]["prompt"]) if task else None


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
            task_key=prompt_key(first.task),
            task=first.task,
            path=first.path,
            line=first.line,
            traces=traces,
        )
    )
