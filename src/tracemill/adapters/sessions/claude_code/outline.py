"""Recognises a Claude Code log, and finds the ids that tie it to other files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BufferedReader, BytesIO
from itertools import islice
from typing import Any, cast

import msgspec

from tracemill.adapters.base import Recognised
from tracemill.errors import BadRecord
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import loads
from tracemill.model.times import epoch_seconds
from tracemill.reading.files import BLOCK, SourceFile
from tracemill.reading.head import Head

NAME = "claude-code"

_LINE_LIMIT = 64 << 20
_BOUNDARY = b"compact_boundary"
_LAST_LINES_TRIED = 8
# A file may open with hundreds of these, or hold nothing else.
_BOOKKEEPING = {
    "file-history-snapshot": {"messageId", "snapshot"},
    "api-request-route": {"provider", "sessionId"},
    "mode": {"mode", "sessionId"},
    "permission-mode": {"permissionMode", "sessionId"},
    "queue-operation": {"operation", "sessionId"},
    "summary": {"summary", "leafUuid"},
}


class Outline(msgspec.Struct, omit_defaults=True):
    """What is known of a log before it is read. It is cached as the file's `details`."""

    session: str
    # Set if the whole file is one subagent's.
    agent: str | None = None
    # The first line and each compaction. A fork names no parent, but begins with a copy of one of these.
    roots: list[str] = []
    # The session that the first line says it was copied from.
    source: str | None = None
    began: float = 0.0
    ended: float = 0.0

    @property
    def ids(self) -> list[str]:
        """Returns the ids that the log shares with its relatives."""
        if self.agent:
            return [self.session]
        return [self.session, *self.roots, *filter(None, [self.source])]

    @property
    def seniority(self) -> tuple[Any, ...]:
        """Returns a key that sorts a session before its forks, as far as the files tell, and subagents last."""
        return self.agent is not None, self.source is not None, self.began, self.ended, self.session


def recognise(head: Head) -> Recognised | None:
    """Recognises a log by its first lines, and outlines it."""
    if not any(map(_is_claude_code_line, head.records)):
        return None
    return Recognised("log", msgspec.json.encode(_scan(head.file)).decode())


def outline_of(file: SourceFile) -> Outline:
    """Returns the outline that `recognise` cached, or scans a file that `--format` named."""
    if file.format == NAME and file.details:
        return msgspec.json.decode(file.details, type=Outline)
    return _scan(file)


def _is_claude_code_line(record: dict[str, Any]) -> bool:
    kind, message = str(record.get("type")), record.get("message")
    if kind in _BOOKKEEPING:
        return record.keys() >= _BOOKKEEPING[kind]
    if not record.keys() >= {"uuid", "parentUuid", "sessionId"}:
        return False
    if kind == "attachment":
        return "attachment" in record
    # Qwen Code has the same envelope around messages of `parts`.
    return kind in ("user", "assistant") and type(message) is dict and "content" in message


def _scan(file: SourceFile) -> Outline:
    """Outlines a log. It passes over the whole file, but decodes only its two ends and its compactions."""
    outline = Outline(session=stable_id(NAME, file.path))
    first: dict[str, Any] = {}
    roots: list[dict[str, Any]] = []
    last: dict[str, Any] = {}
    for block in _blocks(file):
        last_lines = _objects(islice(_lines_backwards(block, b'"parentUuid"'), _LAST_LINES_TRIED))
        last = next((line for line in last_lines if _text(line, "sessionId")), last)
        stream = BytesIO(block)
        if not first:
            for line in _objects(stream):
                outline.began = outline.began or epoch_seconds(line.get("timestamp")) or 0.0
                if _text(line, "uuid"):
                    first = line
                    roots.append(line)
                    break
        # Most blocks have no compaction, and a search forwards is several times as fast.
        marked = list(_lines_backwards(block, _BOUNDARY, stream.tell())) if _BOUNDARY in block else []
        for line in _objects(reversed(marked)):
            if _text(line, "uuid") and line.get("subtype") == "compact_boundary":
                roots.append(line)
    outline.roots = [_text(line.get("forkedFrom"), "messageUuid") or line["uuid"] for line in roots]
    last = last or first
    # Some versions leave the parent's id on the lines that a fork copied.
    outline.session = _text(last, "sessionId") or outline.session
    source = _text(first.get("forkedFrom"), "sessionId") or _text(first, "sessionId")
    outline.source = source if source != outline.session else None
    outline.ended = epoch_seconds(last.get("timestamp")) or 0.0
    if first.get("isSidechain") or file.name.startswith("agent-"):
        outline.agent = _text(last, "agentId")
    return outline


def _blocks(file: SourceFile) -> Iterator[bytes]:
    """Yields the file in blocks that end where a line ends."""
    with suppress(BadRecord), file.open() as stream:
        while block := cast(BufferedReader, stream).read1(BLOCK):
            yield block if block.endswith(b"\n") else block + stream.readline(_LINE_LIMIT)


def _lines_backwards(block: bytes, mark: bytes, start: int = 0) -> Iterator[bytes]:
    """Yields the lines of a block that hold the mark, from the last to the first."""
    end = len(block)
    while (at := block.rfind(mark, start, end)) >= 0:
        end = block.rfind(b"\n", 0, at) + 1
        yield block[end : block.find(b"\n", at) + 1 or None]


def _objects(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yields the lines that are JSON objects, decoded."""
    for raw in lines:
        with suppress(BadRecord):
            if type(line := loads(raw)) is dict:
                yield line


def _text(line: Any, key: str) -> str | None:
    """Returns the value of a key if it is text and not empty."""
    value = line.get(key) if type(line) is dict else None
    return value if type(value) is str and value else None
