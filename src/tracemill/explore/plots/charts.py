"""Draws Matplotlib plots in one style, as SVG images that a page can embed."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import matplotlib.style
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

# How far a click may miss a point, in hundredths of the plot's height.
_REACH = 3.5


class Mark(NamedTuple):
    """A bar or point, and what lies behind it. A point has no extent, and a bar with no `y` fills the height."""

    x: tuple[float, float]
    y: tuple[float, float] | None
    label: str
    # The fields of a `Query`, or else the id of one `trace`, `group` or `idea`.
    behind: Mapping[str, str | int]


class Area(NamedTuple):
    """Where a mark lies in the image, in hundredths of its width and height from the top left."""

    x: float
    y: float
    width: float
    height: float
    mark: Mark


def point(x: float, y: float, label: str, **behind: str | int) -> Mark:
    return Mark((x, x), (y, y), label, behind)


class Chart(NamedTuple):
    """A finished plot, with the words that go around it."""

    title: str
    caption: str
    # A `data:` URL.
    image: str
    wide: bool
    # What the viewer makes into links.
    areas: list[Area]


class RunCharts(NamedTuple):
    """The plots of one run, with a line of facts about it."""

    name: str
    # None in a release, which holds no paths.
    path: str | None
    facts: str
    charts: list[Chart]
    run_id: str


def chart(
    title: str, caption: str, draw: Callable[[Axes], object], marks: Iterable[Mark] = (), *, wide: bool = False
) -> Chart:
    """Calls `draw` on new axes, and returns the result as a chart."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # Matplotlib only measures the text, so a glyph that its fonts lack does no harm.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure(figsize=(6 if wide else 2.9, 2.1), layout="constrained")
        draw(axes := figure.add_subplot())
        figure.savefig(svg := io.BytesIO(), format="svg", dpi=160, metadata=_NO_METADATA, transparent=True)
    image = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return Chart(title, caption, image, wide, [_area(axes, mark) for mark in marks])


def _area(axes: Axes, mark: Mark) -> Area:
    """Returns the place of a mark in a figure that has been laid out."""
    corners = axes.transData.transform(list(zip(mark.x, mark.y or axes.get_ylim(), strict=True)))
    width, height = axes.figure.bbox.size
    (left, bottom), (right, top) = (
        100 * corners.min(axis=0) / (width, height),
        100 * corners.max(axis=0) / (width, height),
    )
    across = _REACH * height / width if left == right else 0
    down = _REACH if bottom == top else 0
    box = left - across, 100 - top - down, right - left + 2 * across, top - bottom + 2 * down
    x, y, box_width, box_height = (round(float(number), 2) for number in box)
    return Area(x, y, box_width, box_height, mark)


def label(text: str, width: int = 16) -> str:
    """Returns logged text as one line of at most `width` columns. A Chinese character takes two."""
    line = _NOT_IN_XML.sub("\ufffd", for_terminal(" ".join(text[:200].split())))
    return line if cell_len(line) <= width else f"{set_cell_size(line, width - 1).rstrip()}…"


def short_counts() -> EngFormatter:
    """Returns a formatter for ticks such as 20k and 1.5M."""
    return EngFormatter(sep="")


def bars(axes: Axes, names: Sequence[str], values: Sequence[float], texts: Sequence[str], colours: list[str]) -> None:
    """Draws horizontal bars from the top down, each with its text beside it."""
    drawn = axes.barh(range(len(names)), values, height=0.68, color=colours)
    for bar, value, text in zip(drawn, values, texts, strict=True):
        place = (max(value, 0), bar.get_center()[1])
        axes.annotate(text, place, xytext=(3, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(names)), names)
    axes.set(xticks=[], ylim=(max(len(names), 4) - 0.4, -0.6))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
