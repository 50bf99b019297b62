"""Link one agent's lines into turns: whole replies, each with all its tool results and what it follows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tracemill.adapters.message_tree import identity
from tracemill.adapters.sessions.claude_code.entries import Compaction, Entry, Piece
from tracemill.adapters.sessions.claude_code.turn import Turn
from tracemill.folder.schema.tables import Message

# How many replies may lie between the lines of one.
_MOST_BETWEEN = 8


@dataclass(slots=True, eq=False, repr=False)
class Link:
    entry: Entry
    parent: "Link | None"
    # The nearest reply at or above this line, and whether this is that reply's first line.
    turn: Turn | None
    opens_turn: bool = False
    # The entry's rows, less the results that went to its turn.
    rows: list[Message] = field(default_factory=list)
    # On a root, where the conversation stood before it.
    earlier: "Link | None" = None


class Chain:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.links: list[Link] = []
        self.missing_parents = 0
        self._by_uuid: dict[str | None, Link] = {}
        self._compaction: Compaction | None = None
        self._kept: dict[str, Entry] = {}
        # The reply that each call belongs to, where another reply stands between them.
        self._late_calls: dict[str | None, Turn] = {}
        for entry in _parents_first(entries):
            if entry.compaction:
                self._compaction, self._kept = entry.compaction, self._kept_by(entry.compaction)
            elif entry.uuid in self._kept:
                continue
            link = self._add(entry, self._parent_of(entry))
            if self._compaction and entry.uuid == self._compaction.anchor:
                for kept in self._kept.values():
                    link = self._add(kept, link)
                self._by_uuid[entry.uuid] = link

    def live(self) -> set[Link]:
        """The way back from the newest message, across compactions. All else was rewound."""
        link = next((link for link in reversed(self.links) if link.entry.rows or link.entry.piece), None)
        found, answered, takes_over = set(), False, False
        while link:
            found.add(link)
            answered, takes_over = answered or link.turn is not None, takes_over or link.entry.takes_over
            if link.parent:
                link = link.parent
            else:
                link, takes_over = link.earlier if takes_over or not answered else None, False
        return found

    def _parent_of(self, entry: Entry) -> Link | None:
        """Where the parent is lost, the line before stands in for it."""
        if entry.parent is None or entry.compaction:
            return None
        if entry.parent in self._by_uuid:
            return self._by_uuid[entry.parent]
        self.missing_parents += 1
        return self.links[-1] if self.links and not entry.takes_over else None

    def _add(self, entry: Entry, parent: Link | None) -> Link:
        last = self.links[-1] if self.links else None
        link = Link(entry, parent, parent.turn if parent else None)
        piece, begun = entry.piece, None
        if piece and last and last.turn and last.turn.id == piece.reply_id:
            link.parent, link.turn = last, last.turn
        elif piece and not (begun := _begun_turn(piece, link.turn)):
            link.turn, link.opens_turn = Turn(piece.reply_id, link.turn), True
        if piece and begun and begun is not link.turn:
            self._late_calls |= dict.fromkeys(begun.add(piece), begun)
        elif piece and link.turn:
            for call_id in link.turn.add(piece):
                self._late_calls.pop(call_id, None)
        for row in entry.rows:
            turn = self._late_calls.get(row.tool_call_id, link.turn) if row.role == "tool" else None
            if turn and row.tool_call_id in turn.unanswered:
                turn.unanswered.remove(row.tool_call_id)
                turn.results.append(row)
                # Parallel results each hang off their own call, which would cut off the lines between them.
                if last and last.turn is turn:
                    link.parent = last
            elif not (turn and any(identity(row) == identity(known) for known in turn.results)):
                link.rows.append(row)
        if link.parent is None:
            link.earlier = self._by_uuid.get(entry.compaction.last_line, last) if entry.compaction else last
        self._by_uuid[entry.uuid] = link
        self.links.append(link)
        return link

    def _kept_by(self, compaction: Compaction) -> dict[str, Entry]:
        if compaction.kept:
            return {uuid: self._by_uuid[uuid].entry for uuid in compaction.kept if uuid in self._by_uuid}
        segment, link = [], self._by_uuid.get(compaction.tail)
        while link:
            segment.append(link.entry)
            if link.entry.uuid == compaction.head:
                return {entry.uuid: entry for entry in reversed(segment)}
            link = link.parent
        return {}


def _begun_turn(piece: Piece, nearest: Turn | None) -> Turn | None:
    """The reply that a line goes on with. Other replies may have been logged in between."""
    between: list[Turn] = []
    while nearest and nearest.id != piece.reply_id and len(between) < _MOST_BETWEEN:
        between.append(nearest)
        nearest = nearest.previous
    if nearest is None or nearest.id != piece.reply_id:
        return None
    for turn in () if nearest.has(piece) else between:
        turn.interleaved = True
    return nearest


def _parents_first(entries: Sequence[Entry]) -> Iterator[Entry]:
    """File order, except that a line written ahead of its parent waits for it."""
    to_come = {entry.uuid for entry in entries}
    waiting: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.parent in to_come:
            waiting[entry.parent].append(entry)
            continue
        ready = [entry]
        while ready:
            yield (done := ready.pop())
            to_come.discard(done.uuid)
            ready += reversed(waiting.pop(done.uuid, ()))
    # Only parents that go round in a circle leave any.
    yield from (entry for stuck in waiting.values() for entry in stuck)
