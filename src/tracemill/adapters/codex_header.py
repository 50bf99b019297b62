"""The first line of a Codex rollout, which names its thread and ties it to other files.

Two families need it: `sessions.codex` reads rollouts, and Harbor finds them in its trials.
"""

import re
from typing import Any

import msgspec

from tracemill.adapters.base import Recognised
from tracemill.model.fields import identifier
from tracemill.model.ids import stable_id
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

NAME = "codex"

_ENVELOPE_TYPES = ("response_item", "event_msg", "turn_context", "compacted")
_LEGACY_KEYS = frozenset(("id", "timestamp", "instructions", "git"))
_ID_IN_NAME = re.compile(r"rollout-.*([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})\.jsonl")


class Header(msgspec.Struct, omit_defaults=True):
    """A thread's id and those of its relatives. It is cached as the file's `details`."""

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
        """Returns the nearest thread that this one descends from."""
        if self.base:
            return self.base[0]
        return self.forked_from or self.spawned_by or self.session

    @property
    def replays(self) -> bool:
        """Checks whether this is an older fork, which repeats its parent's lines with no mark where its own begin."""
        return self.forked_from is not None and self.base is None and self.own_from is None

    @property
    def ids(self) -> list[str]:
        """Returns the ids of this thread and of every relative that it names."""
        return [name for name in (self.thread, self.parent, self.forked_from, self.spawned_by, self.session) if name]


def recognise(head: Head) -> Recognised | None:
    """Recognises a rollout by its first lines, and reads its header."""
    header = _read_header(head)
    return Recognised("rollout", msgspec.json.encode(header).decode()) if header else None


def header_of(file: SourceFile) -> Header:
    """Returns the header that `recognise` cached, or makes one for a file that `--format` named."""
    if file.format == NAME and file.details:
        return msgspec.json.decode(file.details, type=Header)
    return _header_from_name(file)


def is_legacy_header(line: dict[str, Any]) -> bool:
    """Checks for the first line of the oldest rollouts, which has no `type`."""
    return {"id", "timestamp"} <= line.keys() <= _LEGACY_KEYS


def system_prompt(meta: dict[str, Any]) -> str | None:
    """Returns the system prompt in a `session_meta` payload or a legacy header."""
    base = meta.get("base_instructions")
    text = base.get("text") if type(base) is dict else base
    return identifier(text or meta.get("instructions"), "the instructions")


def _read_header(head: Head) -> Header | None:
    lines = head.records
    if not lines:
        return None
    first = lines[0]
    if first.get("type") == "session_meta" and _field(first, str, "payload", "id"):
        return _header_from_meta(first["payload"])
    if is_legacy_header(first) and any(map(_is_legacy_line, lines)) and _field(first, str, "id"):
        return Header(first["id"])
    # The first line may be missing or damaged.
    is_legacy = {"record_type": "state"} in lines and any(map(_is_user_item, lines))
    if is_legacy or any(map(_is_enveloped, lines)):
        return _header_from_name(head.file)
    return None


def _is_enveloped(line: dict[str, Any]) -> bool:
    return "timestamp" in line and type(line.get("payload")) is dict and line.get("type") in _ENVELOPE_TYPES


def _is_user_item(line: dict[str, Any]) -> bool:
    return line.get("type") == "message" and line.get("role") == "user" and type(line.get("content")) is list


def _is_legacy_line(line: dict[str, Any]) -> bool:
    return line.get("record_type") == "state" or _is_user_item(line)


def _header_from_name(file: SourceFile) -> Header:
    named = _ID_IN_NAME.fullmatch(file.name)
    return Header(named[1] if named else stable_id(NAME, file.path))


def _header_from_meta(meta: dict[str, Any]) -> Header:
    header = Header(meta["id"], forked_from=_field(meta, str, "forked_from_id"))
    source = _field(meta, dict, "source") or {}
    if "subagent" in source or meta.get("thread_source") == "subagent":
        header.subagent = True
        header.own_from = _field(meta, int, "subagent_history_start_ordinal")
        named_in_source = _field(source, str, "subagent", "thread_spawn", "parent_thread_id")
        header.spawned_by = _field(meta, str, "parent_thread_id") or named_in_source
        if meta.get("session_id") != header.thread:
            header.session = _field(meta, str, "session_id")
    thread = _field(meta, str, "history_base", "thread_id")
    end = _field(meta, int, "history_base", "end_ordinal_exclusive")
    if thread and end:
        header.base = thread, end
    return header


def _field(value: Any, kind: type, *keys: str) -> Any:
    """Returns the value at the end of the keys, or None if there is none of that type."""
    for key in keys:
        value = value.get(key) if type(value) is dict else None
    return value if type(value) is kind else None
