"""Renders what a message says as HTML. The viewer, the report and the notebook display each put a frame around it.

All logged text is escaped here. templates/said.css has the styles.
"""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tracemill.explore.readable import Piece, as_diff, describe_folded, fold
from tracemill.model.escaping import for_terminal
from tracemill.model.jsontext import dumps
from tracemill.model.media import hash_in

# The most lines and characters that are shown unfolded. What the model did not say aloud is folded sooner.
_LONG, _SHORT = (30, 3000), (9, 900)
# An argument of one line and up to this length stands beside the tool's name.
_SHORT_ARGUMENT = 160
# Only pixels that the log itself holds are shown. An address is never fetched, and SVG can hold script.
_PICTURE = re.compile(r"data:(image/(png|jpe?g|gif|webp))?;base64,[A-Za-z0-9+/=\s]*")
_DIFF_CLASSES = {"+": "added", "-": "removed", "@": "place", "*": "place"}


def said_html(
    said: Iterable[Piece], role: str, most_folded: int | None = None, whole_url: str | None = None, images_at: str = ""
) -> str:
    """Returns the HTML of a message's pieces.

    The middle of a long text is folded. If it has more than `most_folded` characters it is left out instead, with a
    link to `whole_url` if there is one. With a `most_folded` of 0, images are only named too. So is an image in
    `tables/media`, unless `images_at` is an address that serves it once its hash is appended.
    """
    renderer = _Renderer(_SHORT if role in ("tool", "system") else _LONG, most_folded, whole_url, images_at)
    kind = " result" if role == "tool" else ""
    return f'<div class="said{kind}">{"".join(map(renderer.piece, said))}</div>'


def escaped(text: str) -> str:
    """Returns logged text as HTML, with its control characters spelled out."""
    return html.escape(for_terminal(text.replace("\r\n", "\n")))


@dataclass(frozen=True)
class _Renderer:
    limits: tuple[int, int]
    most_folded: int | None
    whole_url: str | None
    images_at: str

    def piece(self, piece: Piece) -> str:
        if piece.kind == "reasoning":
            return f'<div class="reasoning"><b>Reasoning</b>{self._text(piece.text, _SHORT)}</div>'
        if piece.kind == "attachment":
            return self._attachment(piece)
        if piece.call:
            return f'<div class="call">{"".join(self._call(piece.call["name"], piece.call["arguments"]))}</div>'
        return self._text(piece.text, self.limits)

    def _attachment(self, piece: Piece) -> str:
        source = piece.url if piece.url and _PICTURE.fullmatch(piece.url) else None
        if self.images_at and (digest := hash_in(piece.url or "")):
            source = self.images_at + digest
        if source and self.most_folded != 0:
            return f'<img class="picture" loading="lazy" src="{source}" alt="{escaped(piece.text)}">'
        return f'<div class="attachment">Attachment: {escaped(piece.text)}</div>'

    def _call(self, name: str, arguments: dict[str, Any] | str) -> Iterator[str]:
        """Yields a call's name with its short arguments, then its longer ones, and then its edit as a diff."""
        diff, others = as_diff(arguments) if isinstance(arguments, dict) else ("", {"arguments": arguments})
        texts = {key: value if isinstance(value, str) else dumps(value) for key, value in others.items()}
        short = {key: text for key, text in texts.items() if len(text) <= _SHORT_ARGUMENT and "\n" not in text}
        beside = "".join(f" <span><i>{escaped(key)}</i> {escaped(text)}</span>" for key, text in short.items())
        yield f'<div class="name"><b>{escaped(name)}</b>{beside}</div>'
        for key, text in texts.items():
            if key not in short:
                yield f'<div class="argument"><i>{escaped(key)}</i>{self._text(text, _SHORT)}</div>'
        if diff:
            yield f'<div class="diff">{self._text(diff, _LONG, is_diff=True)}</div>'

    def _text(self, text: str, limits: tuple[int, int], is_diff: bool = False) -> str:
        """Returns a text with its middle folded away if it is long."""
        block = _diff_block if is_diff else _text_block
        head, middle, tail = fold(text.strip("\n"), *limits)
        if not middle:
            return block(head)
        label = describe_folded(middle)
        if self.most_folded is None or len(middle) <= self.most_folded:
            inner = middle.removeprefix("\n").removesuffix("\n")
            folded = f"<details><summary>{label}</summary>{block(inner)}</details>"
        elif self.whole_url:
            folded = f'<a class="omitted" href="{html.escape(self.whole_url)}">{label}: open the whole text</a>'
        else:
            folded = f'<div class="omitted">{label}</div>'
        return block(head) + folded + block(tail)


def _text_block(text: str) -> str:
    return f'<div class="text">{escaped(text)}</div>'


def _diff_block(text: str) -> str:
    lines = text.split("\n")
    return "".join(
        f'<div class="text {_DIFF_CLASSES.get(line[:1], "same")}">{escaped(line) or " "}</div>' for line in lines
    )
