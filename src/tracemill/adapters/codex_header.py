"""Recognise a rollout, and find the ids that tie it to other files. They are cached as the file's `kind`."""

import re
from typing import Any

import msgspec

from tracemill.model.ids import stable_id
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

NAME = "codex"

_ENVELOPE_TYPES = ("response_item", "event_msg", "turn_context", "compacted")
_LEGACY_KEYS = frozenset(("id", "timestamp", "instructions", "git"))
_ID_IN_NAME = re.compile(r"rollout-.*([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})\.jsonl")


class Header(msgspec.Struct, omit_defaults=True):
    thread: str
    subagent: bool = False
    # For a subagent: the thread that started it, and the one at the top.
    spawned_by: str | None = None
    session: str | None = None
    forked_from: str | None = None
    # For a fork that copies nothing: the thread that holds its history, and the ordinal before which that ends.
    base: tuple[str, int] | None = None
    # For a subagent: the ordinal at which copied lines end.
    own_from: int | None = None

    @property
    def parent(self) -> str | None:
        return self.base[0] if self.base else self.forked_from or self.spawned_by or self.session

    @property
    def replays(self) -> bool:
        """Older forks repeat their parent's lines, with no mark where their own begin."""
        return self.forked_from is not None and self.base is None and self.own_from is None

    @property
    def ids(self) -> list[str]:
        return [name for name in (self.thread, self.parent, self.forked_from, self.spawned_by, self.session) if name]


def recognise(head: Head) -> str | None:
    header = _header(head)
    return msgspec.json.encode(header).decode() if header else None


def header_of(file: SourceFile) -> Header:
    if file.format == NAME and file.kind and file.kind.startswith("{"):
        return msgspec.json.decode(file.kind, type=Header)
    return _headless(file)


def is_legacy_header(line: dict[str, Any]) -> bool:
    return {"id", "timestamp"} <= line.keys() <= _LEGACY_KEYS


def _header(head: Head) -> Header | None:
    if not head.records:
        return None
    first = head.records[0]
    if first.get("type") == "session_meta" and _field(first, str, "payload", "id"):
        return _from_meta(first["payload"])
    if is_legacy_header(first) and any(map(_is_legacy_line, head.records)) and _field(first, str, "id"):
        return Header(first["id"])
    if any(line == {"record_type": "state"} for line in head.records) and any(map(_is_user_item, head.records)):
        return _headless(head.file)
    enveloped = (line for line in head.records if "timestamp" in line and type(line.get("payload")) is dict)
    return _headless(head.file) if any(line.get("type") in _ENVELOPE_TYPES for line in enveloped) else None


def _is_user_item(line: dict[str, Any]) -> bool:
    return line.get("type") == "message" and line.get("role") == "user" and type(line.get("content")) is list


def _is_legacy_line(line: dict[str, Any]) -> bool:
    return line.get("record_type") == "state" or _is_user_item(line)


def _headless(file: SourceFile) -> Header:
    named = _ID_IN_NAME.fullmatch(file.name)
    return Header(named[1] if named else stable_id(NAME, file.path))


def _from_meta(meta: dict[str, Any]) -> Header:
    header = Header(meta["id"], forked_from=_field(meta, str, "forked_from_id"))
    source = _field(meta, dict, "source") or {}
    if "subagent" in source or meta.get("thread_source") == "subagent":
        header.subagent, header.own_from = True, _field(meta, int, "subagent_history_start_ordinal")
        header.spawned_by = _field(meta, str, "parent_thread_id") or _field(
            source, str, "subagent", "thread_spawn", "parent_thread_id"
        )
        if meta.get("session_id") != header.thread:
            header.session = _field(meta, str, "session_id")
    thread = _field(meta, str, "history_base", "thread_id")
    end = _field(meta, int, "history_base", "end_ordinal_exclusive")
    if thread and end:
        header.base = thread, end
    return header


def _field(value: Any, kind: type, *keys: str) -> Any:
    """The value at the end of the keys, or None if there is none of that type."""
    for key in keys:
        value = value.get(key) if type(value) is dict else None
    return value if type(value) is kind else None
