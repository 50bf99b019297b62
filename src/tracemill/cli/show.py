"""`tracemill show`."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.cells import chop_cells
from typer import Argument

from tracemill.cli import console
from tracemill.cli import console as lines
from tracemill.cli.flags import value
from tracemill.cli.folder import Folder, open_dataset
from tracemill.errors import TracemillError, UsageError
from tracemill.folder.manifest import Manifest, files_of, one_build
from tracemill.model.escaping import for_terminal
from tracemill.model.jsontext import loads
from tracemill.model.numbers import counted
from tracemill.views.readable import Piece, amount, fold

if TYPE_CHECKING:
    from tracemill.explore.dataset import Dataset


def show(
    out: Folder,
    trace_id: Annotated[str | None, Argument(metavar="[TRACE_ID]", help="A trace's id, or the start of one.")] = None,
    view: Annotated[str | None, value("--view", "NAME", "Print the rows that this view wrote for the trace.")] = None,
    turns: Annotated[
        str | None, value("--turns", "A:B", "Only the turns numbered from A to before B. -4: is the last four.")
    ] = None,
    full: Annotated[bool, value("--full", "", "Do not fold long messages.")] = False,
) -> None:
    """Show a dataset's summary, or one conversation with its trained turns and what each view did with it."""
    if trace_id is None and (view or turns):
        raise UsageError(f"--view and --turns need a trace's id. `tracemill list {shlex.quote(out)}` gives the ids.")
    wanted, dataset = _range(turns), open_dataset(out)

    with lines.until_closed():
        if trace_id is None:
            with one_build(dataset.folder, dataset.manifest):
                steps = list(_next_steps(dataset, out))
            console.show("\n".join([*_summary(dataset.manifest), *steps]))
        elif view is None:
            _show_conversation(dataset, trace_id, wanted, TurnPrinter(full))
        else:
            _show_rows(dataset, trace_id, view, wanted, TurnPrinter(full))


def _range(turns: str | None) -> slice:
    if not (found := re.fullmatch(r"(-?\d+)?(:)?(-?\d+)?", "".join((turns or ":").split()))) or (
        found[3] and not found[2]
    ):
        raise UsageError(
            f"--turns {turns!r} is not a range. Write 4:10 for turns 4 to 9, 4: for all from 4, or just 4."
        )
    start, end = (int(number) if number else None for number in (found[1], found[3]))
    return slice(start, end) if found[2] else slice(start, (start or 0) + 1 or None)


def _summary(manifest: Manifest) -> Iterator[str]:
    if "records" in (counts := manifest["counts"]):
        yield f"Records: {counts['records']:,} read, {counts['stored']:,} stored, {counts['rejected']:,} rejected"
    yield "Tables:"
    yield from (f"  {table:<12}{rows:>12,}" for table, rows in manifest["tables"].items() if rows)
    yield "Views:" if manifest["views"] else "Views: none"
    for view, entry in manifest["views"].items():
        splits = ", ".join(f"{split} {rows:,}" for split, rows in entry["rows"].items()) or "empty"
        yield f"  {view:<12}{sum(entry['rows'].values()):>12,}  ({splits})"
        for unit, counts in (("trace", entry["traces_left_out"]), ("row", entry["rows_left_out"])):
            for why, count in counts.items():
                yield f"      {count:,} {unit}{'s' * (count != 1)} left out: {why}"


def _next_steps(dataset: "Dataset", out: str) -> Iterator[str]:
    from tracemill.folder import shards

    all_shards = shards.shards_in(files_of(dataset.folder, dataset.manifest)).values()
    for trace in islice((t for shard in all_shards for t in shards.rows(shard, "traces", ["trace_id"])), 1):
        yield "\nTo look further:"
        yield f"  tracemill list {shlex.quote(out)}"
        yield f"  tracemill show {shlex.join([out, trace['trace_id']])}"


def _show_conversation(dataset: "Dataset", trace_id: str, wanted: slice, printer: "TurnPrinter") -> None:
    import polars as pl

    from tracemill.explore.transcript import SIGNALS, find_trace, signals_in_words, transcript
    from tracemill.views.readable import pieces
    from tracemill.views.trainer_json import message_dict

    if "traces" not in dataset.tables:
        raise TracemillError(f"{dataset.folder} is a release without the table traces. Add --view NAME for its rows.")
    files = files_of(dataset.folder, dataset.manifest)
    with one_build(dataset.folder, dataset.manifest):
        found = transcript(dataset.manifest, files, *find_trace(files, trace_id))
        of_signals = dataset.traces.select(SIGNALS).collect_schema()
    trace = found.trace
    if not (numbers := range(trace["nodes"])[wanted]) and trace["nodes"]:
        raise UsageError(f"--turns picks none of this trace's turns, which are 0 to {trace['nodes'] - 1}.")
    signals = pl.DataFrame([{name: trace[name] for name in SIGNALS}], of_signals)
    printer.line(f"trace {trace['trace_id']}")
    for names in (("path", "line"), ("agent", "model", "reward", "step", "dropped")):
        printer.line(_facts({name: trace[name] for name in names}))
    size = [counted(trace["nodes"], "turn"), trace["tool_calls"] and counted(trace["tool_calls"], "call")]
    printer.line(", ".join(filter(None, [*size, signals.select(signals_in_words()).item()])))
    for verdict in found.verdicts or _without_decisions(dataset):
        printer.line(verdict)
    printer.line(f"Lines marked > are {f'in the loss of {found.view}' if found.view else 'trainable'}.")
    seen: set[int] = set()
    for number, turns in enumerate(found.branches):
        shared = {turn.number for turn in turns if turn.number in seen and not turn.trained}
        seen.update(turn.number for turn in turns)
        if own := [turn for turn in turns if turn.number in numbers and turn.number not in shared]:
            printer.section(f"branch {number}" + (f", sharing nodes {_runs(sorted(shared))}" if shared else ""))
        for turn in own:
            said = pieces(message_dict(turn.node))
            printer.turn(turn.heading, turn.node.role, said, turn.trained, bool(turn.went_wrong))


def _without_decisions(dataset: "Dataset") -> list[str]:
    is_older = dataset.views and dataset.manifest["kind"] == "build"
    return ["Rebuild this folder to see what each view did with the trace."] if is_older else []


def _show_rows(dataset: "Dataset", trace_id: str, view: str, wanted: slice, printer: "TurnPrinter") -> None:
    from tracemill.explore.transcript import decisions_on, find_trace, verdict
    from tracemill.explore.written_rows import id_in_view, written_rows
    from tracemill.folder import shards

    files = files_of(dataset.folder, dataset.manifest)
    with one_build(dataset.folder, dataset.manifest):
        if "traces" in dataset.tables:
            shard, at = find_trace(files, trace_id)
            trace_id = shards.read(shards.shards_in(files)[shard], "traces", ["trace_id"])["trace_id"][at].as_py()
        else:
            trace_id = id_in_view(dataset, view, trace_id)
        rows, decision = written_rows(dataset, view, trace_id), decisions_on(files, trace_id).get(view)
    printer.line(f"trace {trace_id}")
    printer.line(verdict(decision, dataset.manifest["options"]) if decision else f"{view}: {counted(len(rows), 'row')}")
    for number, row in enumerate(rows, 1):
        printer.section(f"row {number} of {len(rows)}")
        printer.line(_facts(row.facts))
        printer.tools(row.tools)
        for at, passage in list(enumerate(row.passages))[wanted]:
            printer.turn(f"[{at}] {passage.role} ({passage.remark})", passage.role, passage.pieces, passage.trained)


def _facts(facts: Mapping[str, Any]) -> str:
    known = {
        name: f"{fact:.6g}" if isinstance(fact, float) else fact for name, fact in facts.items() if fact is not None
    }
    return ", ".join(f"{name} {fact}" for name, fact in known.items())


def _runs(numbers: list[int]) -> str:
    """As in `0-4, 7`."""
    members = set(numbers)
    firsts, lasts = ([n for n in numbers if n + step not in members] for step in (-1, 1))
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


# Lines and characters. What the model did not write is folded sooner.
_LIMITS = {"tool": (6, 480), "system": (6, 480)}
_USUAL_LIMITS = 18, 1500


class TurnPrinter:
    def __init__(self, full: bool) -> None:
        self._full, self._width = full, lines.terminal_width()

    def line(self, text: str) -> None:
        if text:
            print("\n    ".join(self._wrapped(lines.one_line(text), 4)))

    def section(self, title: str) -> None:
        print(f"\n=== {title}")

    def tools(self, definitions: list[str]) -> None:
        if definitions and self._full:
            self.turn("tools", "system", [Piece("text", text) for text in definitions], trained=False)
        elif definitions:
            names = (tool.get("function", tool).get("name") or tool.get("type") for tool in map(loads, definitions))
            self.line(f"tools {', '.join(map(str, names))}")

    def turn(self, heading: str, role: str, said: Iterable[Piece], trained: bool, went_wrong: bool = False) -> None:
        colour, margin = ("green", "> ") if trained else (None, "  ")
        typer.secho(
            "\n    ".join(self._wrapped(lines.one_line(heading), 4)), bold=True, fg="red" if went_wrong else colour
        )
        for piece in said:
            text = piece.text.replace("\r\n", "\n").rstrip("\n")
            head, folded, tail = (text, "", "") if self._full else fold(text, *_LIMITS.get(role, _USUAL_LIMITS))
            typer.secho(self._indented(head if piece.kind == "text" else f"({piece.kind}) {head}", margin), fg=colour)
            if folded:
                typer.secho(f"{margin}[{amount(folded)}; see --full]", dim=True)
                typer.secho(self._indented(tail, margin), fg=colour)

    def _indented(self, text: str, margin: str) -> str:
        logged = for_terminal(text).splitlines() or [""]
        return "\n".join(margin + part for line in logged for part in self._wrapped(line, len(margin)))

    def _wrapped(self, line: str, margin: int) -> Iterator[str]:
        """A terminal would wrap it too, but without the margin."""
        if self._width is None:
            yield line
            return
        room, current = max(self._width - margin, 10), ""
        for word in re.findall(r" *[^ ]+", line.expandtabs(4)):
            if current and lines.width_of(current + word) > room:
                yield current
                current, word = "", word.lstrip(" ")
            *whole, current = chop_cells(current + word, room)
            yield from whole
        yield current
