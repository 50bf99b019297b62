"""One reply, put together from the lines that share its message id."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tracemill.adapters.sessions.claude_code.entries import Piece
from tracemill.folder.schema.tables import Message
from tracemill.model import incomplete
from tracemill.providers.blocks import handling_of, type_of
from tracemill.providers.provider_messages import last_reply, to_reply


@dataclass(eq=False, repr=False)
class Turn:
    id: str
    previous: "Turn | None"
    pieces: list[Piece] = field(default_factory=list)
    unanswered: set[str | None] = field(default_factory=set)
    results: list[Message] = field(default_factory=list)
    # Set if it was logged between the lines of an earlier reply, so that what it saw of that one is not known.
    interleaved: bool = False

    @property
    def timestamp(self) -> float | None:
        return self.pieces[-1].rows[0].timestamp

    @cached_property
    def rows(self) -> list[Message]:
        pieces = [piece.blocks for piece in self.pieces]
        rows = self.pieces[0].rows if len(pieces) == 1 else to_reply({"content": joined_blocks(pieces)})
        for row in rows:
            row.timestamp = self.timestamp
        for piece in self.pieces:
            if self.interleaved or piece.incomplete:
                last_reply(rows).incomplete = incomplete.INTERLEAVED if self.interleaved else piece.incomplete
        return rows

    def add(self, piece: Piece) -> set[str | None]:
        """Give the ids of the calls that are new."""
        self.pieces.append(piece)
        asked = {call.id for row in piece.rows for call in row.tool_calls or ()}
        if asked:
            asked -= {result.tool_call_id for result in self.results}
        self.unanswered |= asked
        return asked

    def has(self, piece: Piece) -> bool:
        return any(known.blocks == piece.blocks for known in self.pieces)


def joined_blocks(pieces: list[list[Any]]) -> list[Any]:
    """A line may repeat a block of an earlier line, or hold it as it had grown by then."""
    blocks = [block for piece in pieces for block in piece]
    if len({type_of(block) for block in blocks}) == len(blocks):
        return blocks
    # Around citations and a server's results, a model does write the same short text twice.
    may_recur = any(handling_of(each) == "result" or (type(each) is dict and each.get("citations")) for each in blocks)
    blocks = []
    for piece in pieces:
        earlier = len(blocks)
        for block in piece:
            at = next((at for at in range(earlier) if _repeats(block, blocks[at], may_recur)), len(blocks))
            blocks[at : at + 1] = [block]
    return blocks


def _repeats(block: Any, known: Any, may_recur: bool) -> bool:
    kind = type_of(block)
    if kind != type_of(known):
        return False
    if kind in ("text", "thinking"):
        return not may_recur and bool(known.get(kind)) and str(block.get(kind)).startswith(known[kind])
    return bool(block["id"] == known.get("id") if kind and block.get("id") else block == known)
