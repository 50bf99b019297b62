"""`tracemill diff`."""

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from tracemill.cli import console
from tracemill.cli.console import cell
from tracemill.cli.flags import argument
from tracemill.cli.folder import AsJson, open_dataset
from tracemill.folder.manifest import from_one_build, one_build
from tracemill.model.numbers import counted

if TYPE_CHECKING:
    from tracemill.explore.dataset import Dataset

T = TypeVar("T")

_HEADINGS = {"change": "<", "traces": ">", "rows": ">", "trained tokens": ">", "reason": "<"}


def diff(
    old: Annotated[str, argument("OLD", "Start from this built folder.")],
    new: Annotated[str, argument("NEW", "Show what is different in this one.")],
    as_json: AsJson = False,
) -> None:
    """Prints the options that differ between two builds, and what became of the traces of each view."""
    before, after = open_dataset(old), open_dataset(new)
    from tracemill.explore.comparison import changes

    # A folder without decisions is refused before anything is printed.
    with one_build(before.folder, before.manifest), one_build(after.folder, after.manifest):
        _ = before.decisions, after.decisions

    def unless_rebuilt(items: Iterable[T]) -> Iterator[T]:
        return from_one_build(before.folder, before.manifest, from_one_build(after.folder, after.manifest, items))

    views = list(dict.fromkeys([*after.views, *before.views]))
    options = _options_text(before, after)
    with console.allow_closed_pipe():
        if as_json:
            console.say(options)
            console.print_json(unless_rebuilt(found for view in views for found in changes(before, after, view)))
            return
        console.show(options)
        for table in unless_rebuilt("\n".join(["", *_view_table(before, after, view)]) for view in views):
            console.show(table)


def _options_text(old: "Dataset", new: "Dataset") -> str:
    """Lists the options in which two builds differ, and their versions of tracemill if those do."""
    from tracemill.explore.comparison import changed_options

    lines = [f"  {name}: {_format_option(a)} -> {_format_option(b)}" for name, a, b in changed_options(old, new)]
    if old.manifest["version"] != new.manifest["version"]:
        lines.append(f"  tracemill: {old.manifest['version']} -> {new.manifest['version']}")
    return "\n".join(["Options that differ:", *lines]) if lines else "The options are the same."


def _format_option(value: Any) -> str:
    """Returns an option's value roughly as it would be typed."""
    if isinstance(value, dict):
        return ",".join(f"{name}={each}" for name, each in value.items()) or "not set"
    if isinstance(value, list):
        return ", ".join(map(_format_option, value)) or "not set"
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value)


def _view_table(old: "Dataset", new: "Dataset", view: str) -> Iterator[str]:
    """Yields the lines for one view: its size in both builds, and its changes counted by reason."""
    import polars as pl

    from tracemill.explore.comparison import CHANGES, changes

    def size(dataset: "Dataset") -> str:
        if view in dataset.manifest.get("empty_views", ()):
            return counted(0, "trace")
        entry = dataset.manifest["views"].get(view)
        return counted(entry["traces_kept"], "trace") if entry else "not built"

    def totals(found: pl.DataFrame) -> pl.DataFrame:
        return found.group_by("change", "reason").agg(pl.sum("traces", "rows", "trained_tokens"))

    parts = [totals(part.with_columns(traces=1)) for part in changes(old, new, view) if part.height]
    if parts or size(old) != size(new):
        yield f"{view}: {size(old)} -> {size(new)}"
    else:
        yield f"{view}: no change in {size(new)}"
    if not parts:
        return
    ordered = totals(pl.concat(parts)).sort(pl.col("change").cast(pl.Enum(CHANGES)), -pl.col("traces"), "reason")
    rows = [
        [change, cell(traces), *(f"{n:+,}" if n else "0" for n in differences), cell(_with_side(change, reason))]
        for change, reason, traces, *differences in ordered.iter_rows()
    ]
    yield from (f"  {line}" for line in console.table(_HEADINGS, rows))


def _with_side(change: str, reason: str) -> str:
    """Says in which of the two builds a reason for leaving a trace out held."""
    return {"added": "before: ", "removed": "now: "}.get(change, "") + reason
