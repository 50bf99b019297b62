"""Matplotlib plots as images to embed in the page, all in one style."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import matplotlib.style
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from rich.cells import cell_len, set_cell_size

from tracemill.model.escaping import for_terminal

BLUE, GREEN, ORANGE, GREY, INK = "#3565c9", "#17845a", "#d9772b", "#b4bcc8", "#4a5464"
# Past this many marks, a plot holds them as pixels, so that its size stops growing.
MOST_VECTOR_MARKS = 300

_STYLE = {
    "font.size": 8.5,
    "font.sans-serif": ["Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans"],
    "text.color": INK,
    "text.parse_math": False,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    # The browser draws the text, with its own fonts for every script.
    "svg.fonttype": "none",
    "svg.hashsalt": "tracemill",
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_NOT_IN_XML = re.compile("[\ufffe\uffff]")


class Chart(NamedTuple):
    title: str
    caption: str
    # A `data:` URL.
    image: str
    wide: bool


class RunCharts(NamedTuple):
    name: str
    # A release gives none.
    path: str | None
    facts: str
    charts: list[Chart]


def chart(title: str, caption: str, draw: Callable[[Axes], object], *, wide: bool = False) -> Chart:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # Matplotlib only measures the text, so a glyph that its fonts lack does no harm.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure(figsize=(6 if wide else 2.9, 2.1), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(svg := io.BytesIO(), format="svg", dpi=160, metadata=_NO_METADATA)
    return Chart(title, caption, f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}", wide)


def label(text: str, width: int = 16) -> str:
    """Logged text as one short line. A Chinese character is two wide."""
    line = _NOT_IN_XML.sub("\ufffd", for_terminal(" ".join(text[:200].split())))
    return line if cell_len(line) <= width else f"{set_cell_size(line, width - 1).rstrip()}…"


def drawable(column: str) -> pl.Expr:
    """Null where a number is NaN, or so large that scaling an axis to it would overflow."""
    return pl.when(pl.col(column).abs() < 1e100).then(pl.col(column))


def short_counts() -> EngFormatter:
    """Ticks such as 20k and 1.5M."""
    return EngFormatter(sep="")


def bars(axes: Axes, names: Sequence[str], values: Sequence[float], texts: Sequence[str], colours: list[str]) -> None:
    """From the top down, each with its value written beside it."""
    drawn = axes.barh(range(len(names)), values, height=0.68, color=colours)
    for bar, value, text in zip(drawn, values, texts, strict=True):
        place = (max(value, 0), bar.get_center()[1])
        axes.annotate(text, place, xytext=(3, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(names)), names)
    axes.set(xticks=[], ylim=(max(len(names), 4) - 0.4, -0.6))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
