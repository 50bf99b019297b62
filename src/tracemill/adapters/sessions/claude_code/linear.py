"""The quick way to read a file in which each line follows the one before: no rewind, compaction or logged request.

It declines any other file, and never rejects a line. What it gives must be what `Thread` would.
"""

from dataclasses import dataclass, field
from io import BytesIO
from typing import Any, TypedDict

import msgspec
import pyarrow as pa

from tracemill.adapters.faults import is_bad_data
from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.records import FileCounts
from tracemill.adapters.sessions.claude_code import requests
from tracemill.adapters.sessions.claude_code.entries import FACTS, CallReader, blocks_of, injected_rows, user_rows
from tracemill.adapters.sessions.claude_code.turn import joined_blocks
from tracemill.adapters.sessions.sessions import checked
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message
from tracemill.providers.provider_messages import chain, to_reply
from tracemill.providers.responses import has_cleared_results
from tracemill.reading import framing
from tracemill.reading.files import SourceFile

_LARGEST_FILE = 32 << 20
_DECLINING_KEYS = frozenset(("isApiErrorMessage", "isAbortedMidStream", "requestRef"))
_KEYS = "type uuid parentUuid isSidechain timestamp message subtype content attachment rendered operation".split()
_KEYS += ["isMeta", "isCompactSummary", "toolDenialKind", *FACTS, *_DECLINING_KEYS]
# It passes over the other keys, which hold half of the bytes: the client's own copy of each result.
_decode = msgspec.json.Decoder(TypedDict("_Line", dict.fromkeys(_KEYS, Any), total=False)).decode  # type: ignore[operator]


@dataclass(slots=True)
class _Reply:
    id: str
    pieces: list[list[Any]] = field(default_factory=list)
    # The uuids of its lines.
    lines: list[str] = field(default_factory=list)
    asked: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    call: Call | None = None
    timestamp: Any = None


class Linear:
    """`read` fills in the rest."""

    def __init__(self, is_subagent: bool) -> None:
        self.counts = FileCounts()
        self.messages: list[Message] = []
        self.calls: list[Call] = []
        self.reply_ids: set[str] = set()
        self.first: tuple[int, dict[str, Any]] | None = None
        self._is_subagent, self._call_reader = is_subagent, CallReader()
        self._uuids: set[str] = set()
        self._last: str | None = None
        self._reply: _Reply | None = None
        # What came after the first line of `_reply`, other than its results.
        self._waiting: list[Message] = []

    def read(self, file: SourceFile, limit: int) -> bool:
        """False if the file is declined."""
        if file.size > _LARGEST_FILE:
            return False
        _, data, fault = framing.document(file, min(limit, _LARGEST_FILE))
        try:
            _require(not fault)
            # The decoder does not check what it passes over.
            pa.array([data], pa.binary()).cast(pa.string())
            for number, raw in enumerate(BytesIO(data), 1):
                self._add(_decode(raw), number)
                self.counts.records = number
            self._end_reply()
        except Exception as error:
            if isinstance(error, ValueError | msgspec.DecodeError) or is_bad_data(error):
                return False
            raise
        chain(self.messages)
        return True

    def _add(self, line: dict[str, Any], number: int) -> None:
        kind, uuid, parent = line["type"], line.get("uuid"), line.get("parentUuid")
        if kind not in ("user", "assistant"):
            _require(kind not in requests.RECORD_TYPES and line.get("subtype") != "compact_boundary")
            if kind == "queue-operation" or (uuid is None and kind != "attachment"):
                _require(line.get("operation") != "remove" and "parentUuid" not in line)
                return self.counts.skip(f"not a message: {kind!s:.60}")
            _require("parentUuid" in line and (kind != "attachment" or line["attachment"]["type"] != "prompt_snapshot"))
        if (
            type(uuid) is not str
            or not uuid
            or uuid in self._uuids
            or (line.get("isSidechain") and not self._is_subagent)
        ):
            raise BadRecord("not linear")
        self.first = self.first or (number, line)
        if kind == "assistant" and parent == self._last:
            self._add_piece(line)
        elif kind == "user":
            self._add_rows(user_rows(line, epoch_seconds(line.get("timestamp"))), parent)
        elif parent != self._last:
            raise BadRecord("not linear")
        elif rows := injected_rows(line):
            self._add_rows(rows, parent)
        else:
            self.counts.skip(f"not a message: {kind!s:.60}")
        self._uuids.add(uuid)
        self._last = uuid

    def _add_piece(self, line: dict[str, Any]) -> None:
        logged, reply = line["message"], self._reply
        if reply is None or reply.id != logged["id"]:
            self._end_reply()
            reply = self._reply = _Reply(logged["id"])
            _require(type(reply.id) is str and reply.id and reply.id not in self.reply_ids)
            self.reply_ids.add(reply.id)
        call, side_calls = self._call_reader.read(logged)
        if self._waiting or call is None or side_calls or call.output_tokens is None:
            raise BadRecord("not linear")
        if "context_management" in logged or not _DECLINING_KEYS.isdisjoint(line):
            _require(not (has_cleared_results(logged) or any(map(line.get, _DECLINING_KEYS))))
        reply.pieces.append(blocks := blocks_of(logged))
        reply.lines.append(line["uuid"])
        for block in blocks:
            if block["type"] == "tool_use":
                reply.asked.append(block["id"])
        reply.call, reply.timestamp = call, line.get("timestamp")

    def _add_rows(self, rows: list[Message], parent: Any) -> None:
        reply = self._reply
        # Parallel results each hang off their own call.
        if parent != self._last:
            _require(reply and parent in reply.lines and rows and rows[0].role == "tool")
        for row in rows:
            if row.role != "tool":
                self._waiting.append(row)
            elif reply:
                reply.asked.remove(row.tool_call_id)
                reply.results.append(row)
            else:
                raise BadRecord("not linear")

    def _end_reply(self) -> None:
        if (reply := self._reply) and reply.call:
            blocks = reply.pieces[0] if len(reply.pieces) == 1 else joined_blocks(reply.pieces)
            (row,) = checked(to_reply({"content": blocks}), epoch_seconds(reply.timestamp))
            calls = {call.id for call in row.tool_calls or ()}
            _require(len(blocks) == sum(map(len, reply.pieces)) and len(calls) == len(reply.asked) + len(reply.results))
            row.sampled, reply.call.node = True, len(self.messages)
            self.messages += row, *reply.results
            self.calls.append(reply.call)
        self.messages += self._waiting
        self._waiting.clear()


def _require(condition: object) -> None:
    if not condition:
        raise BadRecord("not linear")
