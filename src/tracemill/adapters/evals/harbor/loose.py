"""Trajectories outside any trial. They have no reward, and their task is the prompt that opens them."""

from collections.abc import Sequence
from itertools import takewhile

from tracemill.adapters.evals.harbor.conversation import to_traces
from tracemill.adapters.evals.harbor.trajectory import LIFTER, Trajectory, read_documents, to_trajectory
from tracemill.adapters.metadata import grouping_in, opening_task
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Episode, Run
from tracemill.model.ids import stable_id
from tracemill.reading.files import SourceFile


def read_linked_files(files: Sequence[SourceFile], sink: Sink) -> None:
    if documents := read_documents(files, sink):
        _store(documents, sink)


def read_lines(file: SourceFile, sink: Sink) -> None:
    for record in sink.records(file, LIFTER.decode):
        with record:
            _store([to_trajectory(record, file, sink)], sink)


def _store(documents: list[Trajectory], sink: Sink) -> None:
    main = documents[0]
    path, episode_id = main.file.path, main.fingerprint
    run_id = stable_id("atif", path)
    traces = to_traces(documents, episode_id)
    episode = Episode(run_id=run_id, episode_id=episode_id, path=path, line=main.line, traces=traces)
    opening = list(takewhile(lambda message: message.role != "assistant", traces[0].messages))
    if any(message.role == "user" for message in opening):
        episode.task_key, episode.task = opening_task(opening, {})
    else:
        traces[0].family = episode_id
    grouping_in(main.extra, main.extra.get("extra")).apply(episode)
    sink.episode(episode)
    sink.run(Run(run_id=run_id, format="atif", name=main.file.name, path=path, model=traces[0].model))
