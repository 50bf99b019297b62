"""`tracemill show`."""

import shlex
import textwrap
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from tracemill import storage
from tracemill.cli import console
from tracemill.cli.flags import value
from tracemill.cli.folder import Folder
from tracemill.engine.executors.worker import keep_pandas_out
from tracemill.folder.manifest import Manifest, files_of, read_manifest
from tracemill.text.escaping import for_terminal

if TYPE_CHECKING:
    from tracemill.views.transcript import Transcript, Turn

_SHOWN = 2000


def show(
    out: Folder,
    trace_id: Annotated[str | None, Argument(metavar="[TRACE_ID]", help="A trace's id, or the start of one.")] = None,
    full: Annotated[bool, value("--full", "", "Do not shorten long messages.")] = False,
) -> None:
    """Show a dataset's summary, or one conversation with its trained turns marked."""
    keep_pandas_out()
    from tracemill.folder import shards
    from tracemill.views.transcript import find_trace, transcript

    folder = storage.absolute(out)
    manifest = read_manifest(folder)
    files = files_of(folder, manifest)
    if trace_id is not None:
        _print_transcript(transcript(manifest, files, *find_trace(files, trace_id)), full)
        return
    console.show("\n".join(_summary(manifest)))
    traces = (t for shard in shards.shards_in(files).values() for t in shards.rows(shard, "traces", ["trace_id"]))
    if examples := [f"  tracemill show {shlex.join([out, trace['trace_id']])}" for trace in islice(traces, 3)]:
        console.show("\n".join(["", "To see a conversation:", *examples]))


def _summary(manifest: Manifest) -> Iterator[str]:
    if "records" in (counts := manifest["counts"]):
        yield f"Records: {counts['records']:,} read, {counts['stored']:,} stored, {counts['rejected']:,} rejected"
    yield "Tables:"
    yield from (f"  {table:<12}{rows:>12,}" for table, rows in manifest["tables"].items())
    yield "Views:"
    for view, entry in manifest["views"].items():
        splits = ", ".join(f"{split} {rows:,}" for split, rows in entry["rows"].items()) or "empty"
        yield f"  {view:<12}{sum(entry['rows'].values()):>12,}  ({splits})"
        for unit, counts in (("trace", entry["traces_left_out"]), ("row", entry["rows_left_out"])):
            for why, count in counts.items():
                yield f"      {count:,} {unit}{'s' * (count != 1)} left out: {why}"


def _print_transcript(found: "Transcript", full: bool) -> None:
    facts = ("agent", "model", "reward", "dropped", "path", "line")
    console.show(f"trace {found.trace['trace_id']}")
    console.show(", ".join(f"{name} {found.trace[name]}" for name in facts if found.trace[name] is not None))
    console.show(f"Lines marked > are {f'in the loss of {found.view}' if found.view else 'trainable'}.")
    seen: set[int] = set()
    for number, turns in enumerate(found.branches):
        shared = [turn.number for turn in turns if turn.number in seen and not turn.trained]
        console.show(f"\n=== branch {number}" + (f", sharing nodes {', '.join(map(str, shared))}" if shared else ""))
        for turn in turns:
            if turn.number not in shared:
                status = "trained" if turn.trained else turn.note
                heading = f"[{turn.number}] {turn.node.role}" + (f" ({status})" if status else "")
                # Every logged line is indented, so that none can pass for a heading or a mark.
                body = textwrap.indent(for_terminal(_body(turn, full)), "> " if turn.trained else "  ", lambda _: True)
                typer.secho(heading, bold=True, fg="green" if turn.trained else None)
                typer.secho(body, fg="green" if turn.trained else None)
            seen.add(turn.number)


def _body(turn: "Turn", full: bool) -> str:
    node = turn.node
    pieces = [f"(reasoning) {node.reasoning}"] if node.reasoning else []
    pieces += [node.content] if node.content else []
    pieces += ["(has parts other than text)"] if node.parts and '"image' in node.parts else []
    pieces += [f"(call) {call['name']} {call['arguments']}" for call in node.tool_calls or ()]
    return "\n".join(
        piece if full or len(piece) <= _SHOWN else f"{piece[:_SHOWN]} [{len(piece) - _SHOWN:,} more; see --full]"
        for piece in pieces
    )
