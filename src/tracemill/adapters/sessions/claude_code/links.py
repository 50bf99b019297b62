"""Links one agent's lines into a tree in which each reply is whole and has all its tool results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tracemill.adapters.sessions.claude_code.lines import Compaction, Line, Reply
from tracemill.adapters.tree import identity

# How many replies may lie between the lines of one.
_MOST_BETWEEN = 8


class LinkedLines:
    """An agent's lines, parents first, each with its `parent`, `reply` and `inputs` filled in.

    A line that a compaction keeps is there twice: in its old place, and as a copy below the summary.
    """

    def __init__(self, lines: Sequence[Line]) -> None:
        self.lines: list[Line] = []
        self.missing_parents = 0
        self._by_uuid: dict[str | None, Line] = {}
        # The reply that each tool call belongs to, where another reply stands between them.
        self._late_calls: dict[str | None, Reply] = {}
        compaction: Compaction | None = None
        kept: dict[str, Line] = {}
        for line in _parents_first(lines):
            if line.compaction:
                compaction, kept = line.compaction, self._kept_by(line.compaction)
            elif line.uuid in kept:
                continue
            self._link(line, self._find_parent(line))
            if compaction and line.uuid == compaction.anchor:
                for old in kept.values():
                    self._link(replace(old, before_root=None, opens_reply=False, inputs=[]), self.lines[-1])
                # The lines that name the anchor as their parent follow the kept ones.
                self._by_uuid[line.uuid] = self.lines[-1]

    def live(self) -> set[Line]:
        """Returns the lines on the way back from the newest message, across compactions. All others were rewound."""
        line = next((line for line in reversed(self.lines) if line.messages), None)
        found = set()
        has_reply = takes_over = False
        while line:
            found.add(line)
            has_reply = has_reply or line.reply is not None
            takes_over = takes_over or line.takes_over
            if line.parent:
                line = line.parent
            elif takes_over or not has_reply:
                line, takes_over = line.before_root, False
            else:
                break
        return found

    def loose_ends(self) -> list[Line]:
        """Returns the last line that adds a message on each branch."""
        covered: set[Line] = set()
        ends = []
        for line in reversed(self.lines):
            if line not in covered and (line.inputs or line.opens_reply):
                ends.append(line)
                covered.add(line)
            if line in covered and line.parent:
                covered.add(line.parent)
        return ends[::-1]

    def release(self) -> None:
        """Breaks the cycles between lines and replies. Workers seldom collect garbage, so sessions would pile up."""
        for line in self.lines:
            line.reply = None

    def _find_parent(self, line: Line) -> Line | None:
        """Returns the line's parent. Where that is lost, the line before stands in for it."""
        if line.parent_uuid is None or line.compaction:
            return None
        if line.parent_uuid in self._by_uuid:
            return self._by_uuid[line.parent_uuid]
        self.missing_parents += 1
        return self.lines[-1] if self.lines and not line.takes_over else None

    def _link(self, line: Line, parent: Line | None) -> None:
        last = self.lines[-1] if self.lines else None
        line.parent = parent
        line.reply = parent.reply if parent else None
        if line.reply_id:
            self._add_to_reply(line, line.reply_id, last)
        else:
            self._sort_messages(line, last)
        if line.parent is None:
            line.before_root = self._by_uuid.get(line.compaction.last_line, last) if line.compaction else last
        self._by_uuid[line.uuid] = line
        self.lines.append(line)

    def _add_to_reply(self, line: Line, reply_id: str, last: Line | None) -> None:
        """Adds a line to the reply that it continues, or opens a reply with it."""
        if last and last.reply and last.reply.id == reply_id:
            line.parent = last
            reply = line.reply = last.reply
        elif begun := _find_begun_reply(line):
            reply = begun
        else:
            reply = line.reply = Reply(reply_id, previous=line.reply)
            line.opens_reply = True
            line.is_unplaced = line.is_unplaced or _passes_over_results(line, last)
        for call_id in reply.add(line):
            if reply is line.reply:
                self._late_calls.pop(call_id, None)
            else:
                self._late_calls[call_id] = reply

    def _sort_messages(self, line: Line, last: Line | None) -> None:
        """Gives each tool result to the reply that called for it, and keeps the other messages as inputs."""
        for message in line.messages:
            reply = self._late_calls.get(message.tool_call_id, line.reply) if message.role == "tool" else None
            if reply is None:
                line.inputs.append(message)
            elif message.tool_call_id in reply.unanswered:
                reply.unanswered.remove(message.tool_call_id)
                reply.results.append(message)
                # Parallel results each hang off their own call, which would cut off the lines between them.
                if last and last.reply is reply:
                    line.parent = last
            elif identity(message) not in map(identity, reply.results):
                line.inputs.append(message)

    def _kept_by(self, compaction: Compaction) -> dict[str, Line]:
        """Returns the older lines that stay in the context after a compaction, by uuid."""
        if compaction.kept:
            return {uuid: self._by_uuid[uuid] for uuid in compaction.kept if uuid in self._by_uuid}
        segment = []
        line = self._by_uuid.get(compaction.tail)
        while line:
            segment.append(line)
            if line.uuid == compaction.head:
                return {each.uuid: each for each in reversed(segment)}
            line = line.parent
        return {}


def _passes_over_results(line: Line, last: Line | None) -> bool:
    """Checks whether a reply comes straight after the results of another, yet names that reply's parent as its own.

    It is no rewind, since that begins with a prompt.
    """
    if not (last and last.reply and last.reply.results) or last.inputs:
        return False
    return line.parent is last.reply.lines[0].parent


def _find_begun_reply(line: Line) -> Reply | None:
    """Returns the reply above a line that the line continues, and marks the replies between them as interleaved."""
    between: list[Reply] = []
    reply = line.reply
    while reply and reply.id != line.reply_id and len(between) < _MOST_BETWEEN:
        between.append(reply)
        reply = reply.previous
    if reply is None or reply.id != line.reply_id:
        return None
    if not reply.has_blocks_of(line):
        for other in between:
            other.interleaved = True
    return reply


def _parents_first(lines: Sequence[Line]) -> Iterator[Line]:
    """Yields the lines in file order, except that one written ahead of its parent waits for it."""
    to_come = {line.uuid for line in lines}
    waiting: dict[str | None, list[Line]] = defaultdict(list)
    for line in lines:
        if line.parent_uuid in to_come:
            waiting[line.parent_uuid].append(line)
            continue
        ready = [line]
        while ready:
            done = ready.pop()
            yield done
            to_come.discard(done.uuid)
            ready += reversed(waiting.pop(done.uuid, ()))
    # Only parents that go round in a circle leave any.
    for stuck in waiting.values():
        yield from stuck
