"""`tracemill show`, which lays out for a terminal what `explore` reads from a folder."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracemill.cli import console
from tracemill.cli.flags import argument, flag
from tracemill.cli.folder import Folder, open_dataset
from tracemill.errors import TracemillError, UsageError
from tracemill.explore.readable import Piece, describe_folded, fold
from tracemill.folder.manifest import Manifest, one_build
from tracemill.model.escaping import for_terminal
from tracemill.model.jsontext import loads
from tracemill.model.numbers import counted

if TYPE_CHECKING:
    from tracemill.explore.dataset import Dataset

# The most lines and characters that are printed of a message. What the model did not write is folded sooner.
_FOLD_LIMITS = {"tool": (6, 480), "system": (6, 480)}
_USUAL_FOLD_LIMITS = 18, 1500


class TurnPrinter:
    """Prints turns. Every logged line is indented, so that none can pass for a heading or a mark."""

    def __init__(self, full: bool) -> None:
        self._full, self._width = full, console.terminal_width()

    def line(self, text: str) -> None:
        """Prints a line of facts, unless it is empty."""
        if text:
            print(self._hanging(text))

    def section(self, title: str) -> None:
        print(f"\n=== {title}")

    def tools(self, definitions: list[str]) -> None:
        """Prints the names of the tools, or with `--full` their definitions."""
        if definitions and self._full:
            self.turn("tools", "system", [Piece("text", text) for text in definitions], trained=False)
        elif definitions:
            names = (tool.get("function", tool).get("name") or tool.get("type") for tool in map(loads, definitions))
            self.line(f"tools {', '.join(map(str, names))}")

    def turn(self, heading: str, role: str, said: Iterable[Piece], trained: bool, went_wrong: bool = False) -> None:
        """Prints one turn under its heading, and marks each line with `>` if the turn is trained."""
        colour, margin = ("green", "> ") if trained else (None, "  ")
        typer.secho(self._hanging(heading), bold=True, fg="red" if went_wrong else colour)
        limits = _FOLD_LIMITS.get(role, _USUAL_FOLD_LIMITS)
        for piece in said:
            text = piece.text.replace("\r\n", "\n").rstrip("\n")
            head, folded, tail = (text, "", "") if self._full else fold(text, *limits)
            typer.secho(self._indented(head if piece.kind == "text" else f"({piece.kind}) {head}", margin), fg=colour)
            if folded:
                typer.secho(f"{margin}[{describe_folded(folded)}; see --full]", dim=True)
                typer.secho(self._indented(tail, margin), fg=colour)

    def _hanging(self, text: str) -> str:
        """Wraps a text as one paragraph, and indents all its lines but the first."""
        return "\n    ".join(self._wrapped(console.one_line(text), 4))

    def _indented(self, text: str, margin: str) -> str:
        """Returns logged text with the margin before each of its lines."""
        logged = for_terminal(text).splitlines() or [""]
        return "\n".join(margin + part for line in logged for part in self._wrapped(line, len(margin)))

    def _wrapped(self, line: str, margin: int) -> Iterator[str]:
        """Breaks a line to fit beside the margin. A terminal would break it too, but without the margin."""
        from rich.cells import chop_cells

        if self._width is None:
            yield line
            return
        room, current = max(self._width - margin, 10), ""
        for word in re.findall(r" *[^ ]+", line.expandtabs(4)):
            if current and console.width_of(current + word) > room:
                yield current
                current, word = "", word.lstrip(" ")
            *whole, current = chop_cells(current + word, room)
            yield from whole
        yield current


def show(
    out: Folder,
    trace_id: Annotated[str | None, argument("[TRACE_ID]", "Show the trace whose id is, or starts with, this.")] = None,
    view: Annotated[str | None, flag("--view", "NAME", "Print the rows that this view wrote for the trace.")] = None,
    turns: Annotated[
        str | None,
        flag("--turns", "A:B", "Print only the turns from A up to, but not including, B. Give -4: for the last four."),
    ] = None,
    full: Annotated[bool, flag("--full", "", "Print long messages in full.")] = False,
) -> None:
    """Prints a folder's summary, one trace's conversation, or the rows that a view wrote for the trace."""
    if trace_id is None and (view or turns):
        raise UsageError(f"--view and --turns need a trace's id. `tracemill list {shlex.quote(out)}` gives the ids.")
    wanted, dataset = _parse_turns(turns), open_dataset(out)

    with console.allow_closed_pipe():
        if trace_id is None:
            with one_build(dataset.folder, dataset.manifest):
                steps = list(_next_steps(dataset, out))
            console.show("\n".join([*_summary(dataset.manifest), *steps]))
        elif view is None:
            _show_conversation(dataset, trace_id, wanted, TurnPrinter(full))
        else:
            _show_rows(dataset, trace_id, view, wanted, TurnPrinter(full))


def _parse_turns(turns: str | None) -> slice:
    """Parses the value of `--turns`, which is written as a Python slice or as one number."""
    found = re.fullmatch(r"(-?\d+)?(:)?(-?\d+)?", "".join((turns or ":").split()))
    if not found or (found[3] and not found[2]):
        raise UsageError(
            f"--turns {turns!r} is not a range. Write 4:10 for turns 4 to 9, 4: for all from 4, or just 4."
        )
    start, end = (int(number) if number else None for number in (found[1], found[3]))
    if not found[2]:
        # One turn. The slice of the last one, -1, has no end.
        end = (start or 0) + 1 or None
    return slice(start, end)


def _summary(manifest: Manifest) -> Iterator[str]:
    """Yields the lines that count a folder's records, tables and views."""
    if "records" in (counts := manifest["counts"]):
        yield f"Records: {counts['records']:,} read, {counts['stored']:,} stored, {counts['rejected']:,} rejected"
    yield "Tables:" if any(manifest["tables"].values()) else "Tables: none"
    yield from (f"  {table:<12}{rows:>12,}" for table, rows in manifest["tables"].items() if rows)
    yield "Views:" if manifest["views"] else "Views: none"
    for view, entry in manifest["views"].items():
        splits = ", ".join(f"{split} {rows:,}" for split, rows in entry["rows"].items()) or "empty"
        yield f"  {view:<12}{sum(entry['rows'].values()):>12,}  ({splits})"
        for unit, counts in (("trace", entry["traces_left_out"]), ("row", entry["rows_left_out"])):
            for why, count in counts.items():
                yield f"      {counted(count, unit)} left out: {why}"


def _next_steps(dataset: "Dataset", out: str) -> Iterator[str]:
    """Yields commands to try next, if the folder holds a trace."""
    if "traces" not in dataset.tables:
        return
    for trace_id in dataset.traces.select("trace_id").head(1).collect().to_series():
        yield "\nTo look further:"
        yield f"  tracemill list {shlex.quote(out)}"
        yield f"  tracemill show {shlex.join([out, trace_id])}"


def _show_conversation(dataset: "Dataset", trace_id: str, wanted: slice, printer: TurnPrinter) -> None:
    """Prints a trace's facts, what each view did with it, and the wanted turns of each of its branches."""
    from tracemill.explore.transcript import read_transcript

    if "traces" not in dataset.tables:
        raise TracemillError(f"{dataset.folder} is a release without the table traces. Add --view NAME for its rows.")
    with one_build(dataset.folder, dataset.manifest):
        transcript = read_transcript(dataset.manifest, dataset.files, trace_id)
    trace = transcript.trace
    numbers = range(trace["nodes"])[wanted]
    if trace["nodes"] and not numbers:
        raise UsageError(f"--turns picks none of this trace's turns, which are 0 to {trace['nodes'] - 1}.")

    printer.line(f"trace {trace['trace_id']}")
    for names in (("path", "line"), ("agent", "model", "reward", "step", "dropped")):
        printer.line(_format_facts({name: trace[name] for name in names}))
    calls = counted(trace["tool_calls"], "call") if trace["tool_calls"] else ""
    printer.line(", ".join(filter(None, [counted(trace["nodes"], "turn"), calls, transcript.signals])))
    for verdict in transcript.verdicts or _rebuild_hint(dataset):
        printer.line(verdict)
    printer.line(f"Lines marked > are {transcript.meaning_of_marks}.")

    for number, (shared, turns) in enumerate(transcript.without_repeats()):
        turns = [turn for turn in turns if turn.number in numbers]
        if turns:
            printer.section(f"branch {number}" + (f", sharing nodes {_format_ranges(shared)}" if shared else ""))
        for turn in turns:
            printer.turn(turn.heading, turn.node.role, turn.pieces, turn.trained, bool(turn.went_wrong))


def _rebuild_hint(dataset: "Dataset") -> list[str]:
    """Returns the line that stands in for the verdicts in a folder built before decisions were stored."""
    is_older = dataset.views and dataset.manifest["kind"] == "build"
    return ["Rebuild this folder to see what each view did with the trace."] if is_older else []


def _show_rows(dataset: "Dataset", trace_id: str, view: str, wanted: slice, printer: TurnPrinter) -> None:
    """Prints the rows that a view wrote for a trace."""
    from tracemill.explore.transcript import decisions_on, describe_decision
    from tracemill.explore.written_rows import whole_trace_id, written_rows

    with one_build(dataset.folder, dataset.manifest):
        trace_id = whole_trace_id(dataset, view, trace_id)
        rows = written_rows(dataset, view, trace_id)
        decision = decisions_on(dataset.files, trace_id).get(view)
    printer.line(f"trace {trace_id}")
    if decision:
        printer.line(describe_decision(decision, dataset.manifest["options"]))
    else:
        printer.line(f"{view}: {counted(len(rows), 'row')}")
    for number, row in enumerate(rows, 1):
        printer.section(f"row {number} of {len(rows)}")
        printer.line(_format_facts(row.facts))
        printer.tools(row.tools)
        for at, passage in list(enumerate(row.passages))[wanted]:
            printer.turn(f"[{at}] {passage.role} ({passage.remark})", passage.role, passage.pieces, passage.trained)


def _format_facts(facts: Mapping[str, Any]) -> str:
    """Lists the facts that are known, as in `reward 0.5, step 3`."""
    known = {
        name: f"{fact:.6g}" if isinstance(fact, float) else fact for name, fact in facts.items() if fact is not None
    }
    return ", ".join(f"{name} {fact}" for name, fact in known.items())


def _format_ranges(numbers: list[int]) -> str:
    """Writes ascending numbers as ranges, as in `0-4, 7`."""
    members = set(numbers)
    firsts, lasts = ([n for n in numbers if n + step not in members] for step in (-1, 1))
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
