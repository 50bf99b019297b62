"""Print rows as they come: in aligned columns on a terminal, and with tabs or as JSON for other programs."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

from tracemill.model.escaping import for_terminal, json_for_terminal

if TYPE_CHECKING:
    import polars as pl


@contextmanager
def until_closed() -> Iterator[None]:
    """A reader such as `head` may leave early, which is no failure."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit from None


def terminal_width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def print_json(frames: Iterable["pl.DataFrame"]) -> None:
    for frame in frames:
        sys.stdout.buffer.write(json_for_terminal(frame.write_ndjson()).encode())


def print_with_tabs(frames: Iterable["pl.DataFrame"]) -> None:
    import polars as pl

    cells = pl.all().cast(pl.String).str.replace_all(r"[^\S ]\s*", " ").fill_null("")
    for frame in frames:
        line = frame.select(cells).select(pl.concat_str(pl.all(), separator="\t") + "\n").to_series()
        sys.stdout.write(for_terminal(line.str.join().item()))


def one_line(text: str | None) -> str:
    return for_terminal(" ".join((text or "").split()))


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 10 else f"{value:.4g}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else one_line(value)


def width_of(text: str) -> int:
    from rich.cells import cell_len

    return len(text) if text.isascii() else cell_len(text)


def cut(text: str, width: int) -> str:
    from rich.cells import set_cell_size

    return text if width_of(text) <= width else set_cell_size(text, width - 1) + "…" if width > 0 else ""


def aligned(cells: Sequence[str], widths: Iterable[int]) -> str:
    """A negative width aligns to the left."""
    gaps = ((text, width, " " * (abs(width) - width_of(text))) for text, width in zip(cells, widths, strict=True))
    return "  ".join(text + gap if width < 0 else gap + text for text, width, gap in gaps)


def table(headings: Mapping[str, str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Each heading has `<` or `>`, for the side that its column aligns to."""
    columns = zip(headings.values(), zip(headings, *rows, strict=True), strict=True)
    widths = [max(map(width_of, cells)) * (-1 if side == "<" else 1) for side, cells in columns]
    return [aligned(cells, widths).rstrip() for cells in (list(headings), *rows)]
