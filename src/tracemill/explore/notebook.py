"""A conversation that a notebook displays as HTML."""

import html
from collections.abc import Callable, Iterator
from typing import Any

from tracemill.explore.transcript import Transcript, Turn
from tracemill.model.escaping import for_terminal
from tracemill.views.readable import Piece, amount, fold, pieces
from tracemill.views.trainer_json import message_dict

# See-through colours suit light and dark themes.
_BOX = "margin:4px 0;padding:4px 10px;text-align:left;border-left:4px solid rgb({0});background:rgba({0},.1)"
_GREEN, _RED, _GREY = "34,160,90", "210,60,60", "140,140,140"
_TEXT = "margin:4px 0;padding:0;background:none;white-space:pre-wrap;overflow-wrap:anywhere"
_LINES, _CHARACTERS = 24, 2400


class Conversation(list[dict[str, Any]]):
    """Messages as chat templates take them. What is trained is looked up only when they are displayed."""

    def __init__(self, messages: list[dict[str, Any]], look_up: Callable[[], Transcript], branch: int) -> None:
        super().__init__(messages)
        self._look_up, self._branch, self._as_read = look_up, branch, hash(repr(messages))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _repr_html_(self) -> str | None:
        """None once it has been edited, since the marks would no longer fit."""
        if hash(repr(self)) != self._as_read:
            return None
        found = self._look_up()
        branch = range(len(found.branches))[self._branch]
        facts = [found.trace["trace_id"], f"branch {branch} of {len(found.branches)}" * (len(found.branches) > 1)]
        facts += ["" if found.trace["reward"] is None else f"reward {found.trace['reward']:g}"]
        marks = f"Green turns are {f'in the loss of {found.view}' if found.view else 'trainable'}."
        heading = _text("\n".join([", ".join(filter(None, facts)), *found.verdicts, marks]))
        turns = "".join(map(_turn, found.branches[branch]))
        return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{turns}</div>'


def _turn(turn: Turn) -> str:
    colour = _GREEN if turn.trained else _RED if turn.went_wrong else _GREY
    body = "".join(part for piece in pieces(message_dict(turn.node)) for part in _piece(piece))
    return f'<div style="{_BOX.format(colour)}"><b>{_escaped(turn.heading)}</b>{body}</div>'


def _piece(piece: Piece) -> Iterator[str]:
    head, folded, tail = fold(piece.text, _LINES, _CHARACTERS)
    yield _text(head if piece.kind == "text" else f"({piece.kind}) {head}")
    if folded:
        yield f"<details><summary>{amount(folded)}</summary>{_text(folded)}</details>{_text(tail)}"


def _text(text: str) -> str:
    return f'<pre style="{_TEXT}">{_escaped(text)}</pre>'


def _escaped(text: str) -> str:
    return html.escape(for_terminal(text.replace("\r\n", "\n")))
