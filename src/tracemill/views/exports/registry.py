"""Lists the code of each export that options/outputs.py declares."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tracemill.options.outputs import TEXT_VIEWS
from tracemill.storage.blobs import Blob
from tracemill.views.exports import arbor, tokens, trainers, verifiers, verl
from tracemill.views.exports.target import ExportTarget, write_view


class Exporter(NamedTuple):
    """The functions that make one export."""

    write: Callable[[ExportTarget], None]
    # Takes the files that the export will read, and returns what to warn of before it is written.
    forecast: Callable[[Mapping[str, Blob]], list[str]] | None = None
    # Takes the names of the export's files, each with whether it has images. Returns the files to add beside them.
    side_files: Callable[[Mapping[str, bool]], dict[str, bytes]] | None = None


def _write_walltime(target: ExportTarget) -> None:
    # This one needs Polars, which a worker that writes any other export should not have to import.
    from tracemill.views.walltime import write_summary

    write_summary(target)


EXPORTERS: dict[str, Exporter] = {
    "trajectory": Exporter(arbor.write_trajectory),
    "walltime": Exporter(_write_walltime),
    "tokens": Exporter(arbor.write_tokens, forecast=arbor.tokens_forecast),
    "traces": Exporter(verifiers.write_traces),
    "openai": Exporter(trainers.write_openai),
    "sharegpt": Exporter(trainers.write_sharegpt, side_files=trainers.registration),
    "llamafactory": Exporter(tokens.write_llamafactory, side_files=tokens.saved_dataset),
    "swift": Exporter(trainers.write_swift),
    "verl": Exporter(verl.write_prompts),
    "verl-sft": Exporter(verl.write_sft),
    "verl-tokens": Exporter(tokens.write_verl, side_files=tokens.verl_dataset),
    **dict.fromkeys(TEXT_VIEWS, Exporter(write_view)),
}

# The views that add files to `exports/`. Each function takes one Parquet file, and yields paths with their content.
VIEW_SIDE_FILES: dict[str, Callable[[Blob], Iterator[tuple[str, bytes]]]] = {"skills": arbor.lesson_files}
