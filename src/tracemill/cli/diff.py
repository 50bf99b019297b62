"""`tracemill diff`."""

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument

from tracemill.cli import console
from tracemill.cli import console as lines
from tracemill.cli.console import cell
from tracemill.cli.folder import AsJson, open_dataset
from tracemill.folder.manifest import from_one_build, one_build
from tracemill.model.numbers import counted

if TYPE_CHECKING:
    from tracemill.explore.dataset import Dataset

T = TypeVar("T")

_HEADINGS = {"change": "<", "traces": ">", "rows": ">", "trained tokens": ">", "reason": "<"}


def diff(
    old: Annotated[str, Argument(metavar="OLD", help="A built folder.", show_default=False)],
    new: Annotated[str, Argument(metavar="NEW", help="Another.", show_default=False)],
    as_json: AsJson = False,
) -> None:
    """Compare two builds: the traces that each view added, removed, changed or moved to another split."""
    before, after = open_dataset(old), open_dataset(new)
    from tracemill.explore.comparison import changed_options, changes

    # A folder without decisions is refused before anything is printed.
    with one_build(before.folder, before.manifest), one_build(after.folder, after.manifest):
        _ = before.decisions, after.decisions

    def checked(items: Iterable[T]) -> Iterator[T]:
        return from_one_build(before.folder, before.manifest, from_one_build(after.folder, after.manifest, items))

    views = list(dict.fromkeys([*after.views, *before.views]))
    settings = [f"  {flag}: {_spelled(a)} -> {_spelled(b)}" for flag, a, b in changed_options(before, after)]
    if before.manifest["version"] != after.manifest["version"]:
        settings.append(f"  tracemill: {before.manifest['version']} -> {after.manifest['version']}")
    options = "\n".join(["Options that differ:", *settings]) if settings else "The options are the same."
    with lines.until_closed():
        if as_json:
            console.say(options)
            lines.print_json(checked(found for view in views for found in changes(before, after, view)))
            return
        console.show(options)
        for table in checked("\n".join(["", *_view_table(before, after, view)]) for view in views):
            console.show(table)


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{name}={each}" for name, each in value.items()) or "not set"
    if isinstance(value, list):
        return ", ".join(map(_spelled, value)) or "not set"
    return "not set" if value is None else value if isinstance(value, str) else json.dumps(value)


def _view_table(old: "Dataset", new: "Dataset", view: str) -> Iterator[str]:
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
    yield (
        f"{view}: {size(old)} -> {size(new)}"
        if parts or size(old) != size(new)
        else f"{view}: no change in {size(new)}"
    )
    if not parts:
        return
    ordered = totals(pl.concat(parts)).sort(pl.col("change").cast(pl.Enum(CHANGES)), -pl.col("traces"), "reason")
    rows = [
        [change, cell(traces), *(f"{n:+,}" if n else "0" for n in differences), cell(_in_time(change, reason))]
        for change, reason, traces, *differences in ordered.iter_rows()
    ]
    yield from (f"  {line}" for line in lines.table(_HEADINGS, rows))


def _in_time(change: str, reason: str) -> str:
    return {"added": "before: ", "removed": "now: "}.get(change, "") + reason
