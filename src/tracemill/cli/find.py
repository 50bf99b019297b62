"""`tracemill list` and `tracemill grep`. Only the lines that name a trace go to standard output."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from tracemill.cli import console
from tracemill.cli.console import cell, cut, one_line, width_of
from tracemill.cli.flags import argument, flag
from tracemill.cli.folder import AsJson, Folder, open_dataset
from tracemill.errors import UsageError, unknown_name
from tracemill.folder.manifest import from_one_build, one_build
from tracemill.model.numbers import counted

if TYPE_CHECKING:
    import polars as pl

    from tracemill.explore.dataset import Dataset
    from tracemill.explore.search import Search

Where = Annotated[str | None, flag("--where", "SQL", "Take only the traces that meet this SQL condition.")]

_ROLE_HELP = "Search only messages with this role: system, user, assistant or tool. You can repeat this option."
_JSON_COLUMNS = [
    *("trace_id", "content_id", "run_id", "format", "source", "step", "phase"),
    *("reward", "nodes", "replies", "input_tokens", "output_tokens"),
]
_STEP_HEADINGS = {"step": "<", "traces": ">", "matched": ">", "share": ">", "their reward": ">", "the rest": ">"}
# A terminal this wide has room for a whole UUID. `show` also takes a shortened id.
_WIDE_TERMINAL = 120
_LONG_ID, _SHORT_ID = 36, 14


def list_traces(
    out: Folder,
    where: Where = None,
    view: Annotated[str | None, flag("--view", "NAME", "List only the traces that this view kept.")] = None,
    left_out: Annotated[
        bool, flag("--left-out", "", "List the traces that the view left out, each with the reason.")
    ] = False,
    sort: Annotated[
        str | None, flag("--sort", "COLUMN", "Sort by this column. A leading - sorts downward, as in -reward.")
    ] = None,
    sample: Annotated[int | None, flag("--sample", "N", "List a random sample of N of the traces.")] = None,
    seed: Annotated[int, flag("--seed", "N", "Vary the sample, which is otherwise the same each time.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Prints a line for each chosen trace, and then how many there were."""
    dataset = open_dataset(out)
    import polars as pl

    from tracemill.explore.trace_list import Query, listed_traces
    from tracemill.explore.transcript import SIGNALS, signals_in_words

    if sample is not None and sample < 1:
        raise UsageError(f"--sample must be at least 1, not {sample}")
    if left_out and view is None:
        if len(dataset.views) != 1:
            raise UsageError(
                f"--left-out needs --view NAME. The views of {out} are: {', '.join(dataset.views) or 'none'}"
            )
        (view,) = dataset.views
    query = Query(
        where=where or "", view=view or "", left_out=left_out, sort=sort or "", sample=sample, seed=seed % 2**64
    )
    total, warnings = 0, _old_folder_warnings(dataset)

    def frames() -> Iterator[pl.DataFrame]:
        nonlocal total
        listed = listed_traces(dataset, query, [*_JSON_COLUMNS, *SIGNALS, "opening"])
        for traces in from_one_build(dataset.folder, dataset.manifest, listed):
            total += traces.height
            yield traces

    numbers = {"reward": "reward", "turns": "nodes", "calls": "tool_calls"}
    numbers |= {"trained": "trained_tokens"} if view and not left_out else {"tokens": "output_tokens"}
    note = pl.col("reason") if left_out else signals_in_words()
    shown = (traces.select("trace_id", **numbers, note=note, opening="opening") for traces in frames())
    with console.allow_closed_pipe():
        if as_json:
            console.print_json(frames())
            return
        last = f"[{'reason' if left_out else 'signals'}] opening words"
        _print_rows(dataset, shown, {name: len(name) for name in numbers}, last, _format_opening)
    console.say(f"{total:,} of {counted(dataset.manifest['tables']['traces'], 'trace')}")
    console.warn(warnings)


def grep(
    out: Folder,
    pattern: Annotated[str, argument("PATTERN", "Search text, reasoning and tool calls for this regular expression.")],
    roles: Annotated[list[str] | None, flag("--role", "ROLE", _ROLE_HELP)] = None,
    where: Where = None,
    ignore_case: Annotated[bool, flag("--ignore-case -i", "", "Match upper and lower case alike.")] = False,
    literal: Annotated[bool, flag("--fixed-strings -F", "", "Take the pattern as plain text.")] = False,
    as_json: AsJson = False,
) -> None:
    """Prints a line for each message that matches, and then how the rewards of those traces compare with the rest."""
    dataset = open_dataset(out)
    import polars as pl

    from tracemill.explore.search import TRACE_COLUMNS, Search, chosen_traces
    from tracemill.model.message import Role

    for role in roles or ():
        if role not in get_args(Role):
            raise unknown_name("role", role, get_args(Role))
    dataset.require_table("messages")
    search = Search(pattern, roles or [], ignore_case, literal, remedy="To find it as typed, add -F.")
    warnings = _old_folder_warnings(dataset)
    matches = (search.matches(*chosen) for chosen in chosen_traces(dataset, TRACE_COLUMNS, where))
    frames = from_one_build(dataset.folder, dataset.manifest, matches)
    place = pl.col("field").replace_strict({"tool_calls": "call", "reasoning": "reasoning"}, default=pl.col("role"))
    marked = pl.format("{}«{}»{}", "before", "match", "after")
    text = pl.col("before", "match", "after") if console.terminal_width() else marked
    shown = (
        found.select("trace_id", "reward", pl.col("node").alias("turn"), place.alias("in"), text) for found in frames
    )
    with console.allow_closed_pipe():
        if as_json:
            console.print_json(frames)
        else:
            _print_rows(dataset, shown, {"reward": 6, "turn": 4, "in": -9}, "text", _format_match)
    console.say("\n".join(_match_summary(search)))
    console.warn(warnings)


def _old_folder_warnings(dataset: "Dataset") -> list[str]:
    """Warns of a folder from before signals were stored, in which a condition on one holds for no trace."""
    with one_build(dataset.folder, dataset.manifest):
        is_older = dataset.traces.select("format").head(1).collect()["format"].has_nulls()
    return ["this folder was built before signals and steps were recorded. Rebuild it to get them."] if is_older else []


def _print_rows(
    dataset: "Dataset",
    frames: Iterable["pl.DataFrame"],
    least_widths: Mapping[str, int],
    last_heading: str,
    format_last: Callable[..., str],
) -> None:
    """Prints rows as they come: in aligned columns on a terminal, and otherwise with tabs.

    A frame holds `trace_id`, then the columns of `least_widths`, then any others. `format_last` makes the last cell
    from the room that is left on the line and the values of those others.
    """
    from tracemill.explore.search import short_ids

    if (room := console.terminal_width()) is None:
        console.print_with_tabs(frames)
        return
    with one_build(dataset.folder, dataset.manifest):
        ids = short_ids(dataset, _SHORT_ID if room < _WIDE_TERMINAL else _LONG_ID)
    widths: list[int] = []
    for frame in frames:
        frame = frame.with_columns(trace_id=ids)
        if frame.height and not widths:
            widths = _column_widths(frame, least_widths)
            typer.secho(f"{console.aligned(['trace', *least_widths], widths)}  {last_heading}", bold=True, err=True)
        for row in frame.iter_rows():
            cells, others = row[: len(widths)], row[len(widths) :]
            start = console.aligned(list(map(cell, cells)), widths) + "  "
            print(start + format_last(room - width_of(start), *others))


def _column_widths(frame: "pl.DataFrame", least_widths: Mapping[str, int]) -> list[int]:
    """Returns widths that suit this frame: for most of its ids, and for all its numbers. A negative width is fixed."""
    usual_id = frame["trace_id"].str.len_chars().quantile(0.9, "higher")
    widths = [-max(int(usual_id or 0), len("trace"))]
    for name, least in least_widths.items():
        widths.append(least if least < 0 else max(least, *(len(cell(value)) for value in frame[name].unique())))
    return widths


def _format_opening(room: int, note: str | None, opening: str | None) -> str:
    """Fits a trace's note, in brackets, and its opening words into `room` columns."""
    note = cut(f"[{one_line(note)}]", room) if note else ""
    words = cut(one_line(opening), room - width_of(note) - bool(note))
    return " ".join(filter(None, [note and typer.style(note, fg="yellow"), words]))


def _format_match(room: int, *pieces: str) -> str:
    """Fits a match and the text on both sides of it into `room` columns."""
    # The dots keep a space at either end of a piece.
    before, match, after = (one_line(f".{piece}.")[1:-1] for piece in pieces)
    match = cut(match, room)
    room -= width_of(match)
    before = cut(before[::-1], max(room // 3, room - width_of(after)))[::-1]
    return before + typer.style(match, fg="red", bold=True) + cut(after, room - width_of(before))


def _match_summary(search: "Search") -> Iterator[str]:
    """Yields the lines that say how many traces matched and what their reward was, overall and by step."""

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
                _format_steps(row["phase"], row["first"], row["last"]),
                *map(cell, (row["traces"], row["matches"], share(row), row["matched_reward"], row["other_reward"])),
            ]
            for row in steps.iter_rows(named=True)
        ]
        yield ""
        yield from console.table(_STEP_HEADINGS, rows)


def _format_steps(phase: str | None, first: int, last: int) -> str:
    steps = str(first) if first == last else f"{first}-{last}"
    return f"{phase} {steps}" if phase else steps
