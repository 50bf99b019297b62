"""ATIF trajectories, alone or in the trials of a Harbor job."""

import re

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.evals.harbor.layout import group
from tracemill.adapters.evals.harbor.links import kind_with_links
from tracemill.adapters.evals.harbor.loose import read_lines, read_linked_files
from tracemill.adapters.evals.harbor.trial import read_trial
from tracemill.adapters.sink import Sink
from tracemill.reading.head import Head, top_level_keys

_VERSION = re.compile(rb'"schema_version"\s*:\s*"ATIF-v')


def recognise(head: Head) -> str | None:
    if not head.file.name.endswith(".json") and any(
        str(record.get("schema_version")).startswith("ATIF-v") and "steps" in record for record in head.records
    ):
        return "lines"
    if _VERSION.search(head.data):
        keys = top_level_keys(head.data)
        if "schema_version" in keys and ("agent" in keys or "steps" in keys):
            return kind_with_links(head.file)
    if b'"task_checksum"' in head.data and {"task_name", "trial_name", "task_checksum"}.issubset(
        top_level_keys(head.data)
    ):
        return "trial"
    return None


def read(unit: Unit, sink: Sink) -> None:
    if "trial" in unit.context:
        read_trial(unit, sink)
    elif unit.split:
        read_lines(unit.file, sink)
    else:
        read_linked_files(unit.files, sink)


ADAPTER = Adapter(
    name="atif",
    recognise=recognise,
    keys={"schema_version", "task_checksum"},
    group=group,
    read=read,
    default_kind="trajectory",
)
