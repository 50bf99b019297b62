"""Reads ATIF trajectories, alone or in the trials of a Harbor job.

layout.py decides which files belong together. trajectory.py checks one document and reads its steps, and traces.py
turns documents into traces. trial.py adds a trial's task, rewards and times. Trajectories outside any trial are
stored by this file.

A run has the job's id, an episode the trial's, and a task `<name>@<checksum>`. Outside a trial, ids derive from the
content. Harbor's conversion leaves out Codex's system prompt, so that is taken from the rollout.
"""

import re
from itertools import takewhile
from typing import Any

from tracemill.adapters.base import Adapter, Recognised, Unit
from tracemill.adapters.evals.harbor.layout import group, recognise_trajectory
from tracemill.adapters.evals.harbor.traces import to_traces
from tracemill.adapters.evals.harbor.trajectory import DECODER, Trajectory, read_documents, to_trajectory
from tracemill.adapters.evals.harbor.trial import read_trial
from tracemill.adapters.metadata import grouping_in, opening_task
from tracemill.adapters.records import records_in
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Episode, Run
from tracemill.model.ids import stable_id
from tracemill.reading.head import Head, top_level_keys

_RESULT_KEYS = frozenset(("task_name", "trial_name", "task_checksum"))
_VERSION = re.compile(rb'"schema_version"\s*:\s*"ATIF-v')


def recognise(head: Head) -> str | Recognised | None:
    """Tells whether a file is JSONL or an array of trajectories, one trajectory, or the result of a trial."""
    if not head.file.name.endswith(".json") and any(map(_is_trajectory, head.records)):
        return "lines"
    is_array = head.container == "array" and head.data.lstrip().startswith(b"[")
    if is_array and any(map(_is_trajectory, head.first_objects(_is_trajectory))):
        return "array"
    if _VERSION.search(head.data):
        keys = top_level_keys(head.data)
        if "schema_version" in keys and ("agent" in keys or "steps" in keys):
            return recognise_trajectory(head.file)
    if b'"task_checksum"' in head.data and _RESULT_KEYS.issubset(top_level_keys(head.data)):
        return "trial"
    return None


def _is_trajectory(record: dict[str, Any]) -> bool:
    return str(record.get("schema_version")).startswith("ATIF-v") and "steps" in record


def read(unit: Unit, sink: Sink) -> None:
    """Stores a trial, a file of trajectories, or one trajectory with the files that it names."""
    if "trial" in unit.context:
        read_trial(unit, sink)
    elif unit.file.kind in ("lines", "array"):
        for record in records_in(unit.file, sink, _is_trajectory, DECODER.decode):
            with record:
                _store_loose([to_trajectory(record, unit.file, sink)], sink)
    elif documents := read_documents(unit.files, sink):
        _store_loose(documents, sink)


def _store_loose(documents: list[Trajectory], sink: Sink) -> None:
    """Stores a trajectory that lies outside any trial. It has no reward, and its task is its opening prompt."""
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


ADAPTER = Adapter(
    name="atif",
    recognise=recognise,
    keys={"schema_version", "task_checksum"},
    group=group,
    read=read,
    default_kind="trajectory",
)
