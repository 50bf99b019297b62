"""Displays a conversation as HTML in a notebook."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

from tracemill.explore.transcript import Transcript, Turn
from tracemill.explore.turn_html import escaped, said_html

# See-through colours suit light and dark themes.
_BOX = "margin:4px 0;padding:4px 10px;text-align:left;border-left:4px solid rgb({0});background:rgba({0},.1)"
_GREEN, _RED, _GREY = "34,160,90", "210,60,60", "140,140,140"


class DisplayedMessages(list[dict[str, Any]]):
    """A list of chat-template messages that a notebook displays with the trained turns marked."""

    def __init__(self, messages: list[dict[str, Any]], read_transcript: Callable[[], Transcript], branch: int) -> None:
        super().__init__(messages)
        self._read_transcript, self._branch, self._original_hash = read_transcript, branch, hash(repr(messages))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles it as a plain list."""
        return list, (list(self),)

    def _repr_html_(self) -> str | None:
        """Returns the HTML, or None once the list has been edited, as the marks would no longer fit."""
        if hash(repr(self)) != self._original_hash:
            return None
        transcript = self._read_transcript()
        branch = range(len(transcript.branches))[self._branch]
        facts = [transcript.trace["trace_id"]]
        if len(transcript.branches) > 1:
            facts.append(f"branch {branch} of {len(transcript.branches)}")
        if transcript.trace["reward"] is not None:
            facts.append(f"reward {transcript.trace['reward']:g}")
        lines = [", ".join(facts), *transcript.verdicts, f"Green turns are {transcript.meaning_of_marks}."]
        heading = escaped("\n".join(lines))
        style = files("tracemill.explore").joinpath("templates/said.css").read_text(encoding="utf-8")
        turns = "".join(map(_turn_html, transcript.branches[branch]))
        # These classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore"><pre>{heading}</pre>{turns}<style>{style}</style></div>'


def _turn_html(turn: Turn) -> str:
    colour = _GREEN if turn.trained else _RED if turn.went_wrong else _GREY
    body = said_html(turn.pieces, turn.node.role)
    return f'<div style="{_BOX.format(colour)}"><b>{escaped(turn.heading)}</b>{body}</div>'
