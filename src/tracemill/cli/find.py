"""`tracemill list` and `tracemill grep`. Only the lines that name a trace go to standard output."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer
from typer import Argument

from tracemill.cli import console
from tracemill.cli import console as lines
from tracemill.cli.console import cell, cut, one_line, width_of
from tracemill.cli.flags import value
from tracemill.cli.folder import AsJson, Folder, open_dataset
from tracemill.errors import UsageError, unknown_name
from tracemill.folder.manifest import from_one_build, one_build
from tracemill.model.numbers import counted

if TYPE_CHECKING:
    import polars as pl

    from tracemill.explore.dataset import Dataset
    from tracemill.explore.search import Search

Where = Annotated[str | None, value("--where", "SQL", "Only traces for which this condition on their columns holds.")]

_LISTED = "trace_id content_id run_id format source step phase reward nodes replies input_tokens output_tokens".split()
# A terminal this wide has room for a whole UUID. `show` also takes a shortened id.
_WIDE, _LONG_ID, _SHORT_ID = 120, 36, 14


def list_traces(
    out: Folder,
    where: Where = None,
    view: Annotated[str | None, value("--view", "NAME", "Only the traces that this view kept.")] = None,
    left_out: Annotated[
        bool, value("--left-out", "", "The traces that the view left out instead, with the reason.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List traces, with their reward, length, signals and opening words."""
    dataset = open_dataset(out)
    import polars as pl

    from tracemill.explore.search import chosen_traces
    from tracemill.explore.transcript import SIGNALS, signals_in_words

    if left_out and view is None:
        if len(dataset.views) != 1:
            raise UsageError(
                f"--left-out needs --view NAME. The views of {out} are: {', '.join(dataset.views) or 'none'}"
            )
        (view,) = dataset.views
    total, warnings = 0, _older_warnings(dataset)

    def frames() -> Iterator[pl.DataFrame]:
        nonlocal total
        chosen = chosen_traces(dataset, [*_LISTED, *SIGNALS, "opening"], where, view, not left_out)
        for _, traces in from_one_build(dataset.folder, dataset.manifest, chosen):
            total += traces.height
            yield traces.drop("row")

    numbers = {"reward": "reward", "turns": "nodes", "calls": "tool_calls"}
    numbers |= {"trained": "trained_tokens"} if view and not left_out else {"tokens": "output_tokens"}
    note = pl.col("reason") if left_out else signals_in_words()
    shown = (traces.select("trace_id", **numbers, note=note, opening="opening") for traces in frames())
    with lines.until_closed():
        if as_json:
            lines.print_json(frames())
            return
        last = f"[{'reason' if left_out else 'signals'}] opening words"
        _print(dataset, shown, {name: len(name) for name in numbers}, last, _opening)
    console.say(f"{total:,} of {counted(dataset.manifest['tables']['traces'], 'trace')}")
    console.warn(warnings)


def grep(
    out: Folder,
    pattern: Annotated[str, Argument(metavar="PATTERN", help="A regular expression.", show_default=False)],
    roles: Annotated[
        list[str] | None, value("--role", "ROLE", "Repeatable. Only system, user, assistant or tool messages.")
    ] = None,
    where: Where = None,
    ignore_case: Annotated[bool, value("--ignore-case -i", "", "Match upper and lower case alike.")] = False,
    literal: Annotated[bool, value("--fixed-strings -F", "", "Take the pattern as plain text.")] = False,
    as_json: AsJson = False,
) -> None:
    """Search text, reasoning and tool calls, and compare the rewards of the traces that match with the rest."""
    dataset = open_dataset(out)
    import polars as pl

    from tracemill.explore.search import TRACE_COLUMNS, Search, chosen_traces
    from tracemill.folder.schema.tables import Role

    for role in roles or ():
        if role not in get_args(Role):
            raise unknown_name("role", role, get_args(Role))
    dataset.table("messages")
    search = Search(pattern, roles or [], ignore_case, literal)
    warnings = _older_warnings(dataset)
    matches = (search.matches(*chosen) for chosen in chosen_traces(dataset, TRACE_COLUMNS, where))
    frames = from_one_build(dataset.folder, dataset.manifest, matches)
    place = pl.col("field").replace_strict({"tool_calls": "call", "reasoning": "reasoning"}, default=pl.col("role"))
    marked = pl.format("{}«{}»{}", "before", "match", "after")
    text = pl.col("before", "match", "after") if lines.terminal_width() else marked
    shown = (
        found.select("trace_id", "reward", pl.col("node").alias("turn"), place.alias("in"), text) for found in frames
    )
    with lines.until_closed():
        if as_json:
            lines.print_json(frames)
        else:
            _print(dataset, shown, {"reward": 6, "turn": 4, "in": -9}, "text", _around_match)
    console.say("\n".join(_shares(search)))
    console.warn(warnings)


def _older_warnings(dataset: "Dataset") -> list[str]:
    """Else a condition on a signal would seem to hold for no trace."""
    with one_build(dataset.folder, dataset.manifest):
        is_older = dataset.traces.select("format").head(1).collect()["format"].has_nulls()
    return ["this folder was built before signals and steps were recorded. Rebuild it to get them."] if is_older else []


def _print(
    dataset: "Dataset", frames: Iterable["pl.DataFrame"], widths: Mapping[str, int], last: str, rest: Callable[..., str]
) -> None:
    """`rest` is given the room left on a terminal's line, then the columns that follow those of `widths`."""
    from tracemill.explore.search import short_ids

    if (room := lines.terminal_width()) is None:
        lines.print_with_tabs(frames)
        return
    with one_build(dataset.folder, dataset.manifest):
        ids, all_widths = short_ids(dataset, _SHORT_ID if room < _WIDE else _LONG_ID), list[int]()
    for frame in frames:
        frame = frame.with_columns(trace_id=ids)
        if frame.height and not all_widths:
            usual = frame["trace_id"].str.len_chars().quantile(0.9, "higher")
            all_widths = [-max(int(usual or 0), len("trace"))]
            for name, width in widths.items():
                all_widths.append(width if width < 0 else max(width, *(len(cell(n)) for n in frame[name].unique())))
            typer.secho(f"{lines.aligned(['trace', *widths], all_widths)}  {last}", bold=True, err=True)
        for row in frame.iter_rows():
            start = lines.aligned(list(map(cell, row[: len(all_widths)])), all_widths) + "  "
            print(start + rest(room - width_of(start), *row[len(all_widths) :]))


def _opening(room: int, note: str | None, opening: str | None) -> str:
    note = cut(f"[{one_line(note)}]", room) if note else ""
    words = cut(one_line(opening), room - width_of(note) - bool(note))
    return " ".join(filter(None, [note and typer.style(note, fg="yellow"), words]))


def _around_match(room: int, *pieces: str) -> str:
    # The dots keep a space at either end of a piece.
    before, match, after = (one_line(f".{piece}.")[1:-1] for piece in pieces)
    match = cut(match, room)
    room -= width_of(match)
    before = cut(before[::-1], max(room // 3, room - width_of(after)))[::-1]
    return before + typer.style(match, fg="red", bold=True) + cut(after, room - width_of(before))


def _shares(search: "Search") -> Iterator[str]:
    def share(row: dict[str, Any]) -> str:
        part = row["matches"] / row["traces"]
        return "<0.1%" if 0 < part < 0.001 else f"{part:.1%}"

    if (overall := search.shares(by_step=False)).is_empty():
        yield "There was no trace to search."
        return
    total = overall.row(0, named=True)
    yield f"{total['matches']:,} of {counted(total['traces'], 'trace')} matched ({share(total)})."
    if total["matched_reward"] is not None:
        rest = "" if total["other_reward"] is None else f", against {cell(total['other_reward'])} for the rest"
        yield f"Their mean reward is {cell(total['matched_reward'])}{rest}."
    if (steps := search.shares(by_step=True))["matches"].sum():
        rows = [
            [
                " ".join(filter(None, [row["phase"], "-".join(map(str, sorted({row["first"], row["last"]})))])),
                *map(cell, (row["traces"], row["matches"], share(row), row["matched_reward"], row["other_reward"])),
            ]
            for row in steps.iter_rows(named=True)
        ]
        yield ""
        yield from lines.table(
            {"step": "<"} | dict.fromkeys(["traces", "matched", "share", "their reward", "the rest"], ">"), rows
        )
