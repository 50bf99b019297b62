"""Print the turns of a conversation. Every logged line is indented, so that none can pass for a heading or a mark."""

import re
from collections.abc import Iterable, Iterator

import typer
from rich.cells import chop_cells

from tracemill.cli import lines
from tracemill.model.escaping import for_terminal
from tracemill.model.jsontext import loads
from tracemill.views.readable import Piece, amount, fold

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
