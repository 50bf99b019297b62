"""One line of the tree: what it adds to the model's context."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracemill.adapters.context_tree import Opening
from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.records import Record, expect, extra_fields, identifier
from tracemill.adapters.sessions.sessions import INJECTED, checked
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message
from tracemill.model.incomplete import ABORTED
from tracemill.model.jsontext import dumps_or_none
from tracemill.providers.provider_messages import to_messages, to_reply
from tracemill.providers.responses import CLEARED, has_cleared_results, side_calls
from tracemill.providers.usage import usage_of

# What the client logs in place of an empty block.
_NO_CONTENT = "(no content)"
# Of its first line, a trace keeps these.
FACTS = ("version", "cwd", "gitBranch")
_OF_CALL = ("id", "model", "stop_reason", "usage")
_CLIENT_TEXT = ("<command-", "<local-command-", "<bash-", "<task-notification>", "[Request interrupted")


class Piece(NamedTuple):
    """A reply is written one block to a line."""

    reply_id: str
    blocks: list[Any]
    rows: list[Message]
    # None where the client wrote the text.
    call: Call | None
    side_calls: list[Call]
    request: str | None
    # Why the reply is not to be trained, if this line tells.
    incomplete: str | None


class Compaction(NamedTuple):
    last_line: str | None
    # Older lines stay in the context after the anchor. They are listed, or else given by their two ends.
    anchor: str | None
    kept: list[str]
    head: str | None
    tail: str | None


@dataclass(slots=True)
class Snapshot:
    """The system prompt is logged before the call that it opens, and again, with the tools, after it."""

    prompt: list[str] = field(default_factory=list)
    opening: Opening = field(default_factory=Opening)

    def updated(self, logged: dict[str, Any]) -> "Snapshot":
        prompt = expect(logged.get("systemPrompt"), list, "`systemPrompt`")
        tools = [tool.get("schema") or tool for tool in expect(logged.get("tools"), list, "`tools`")]
        opening = Opening("\n\n".join(filter(None, [logged.get("cliPrefix"), *prompt])), dumps_or_none(tools))
        if prompt != self.prompt or (self.opening.tools and "tools" in logged):
            return Snapshot(prompt, opening)
        if not self.opening.tools:
            self.opening = opening
        return self


@dataclass(slots=True, eq=False)
class Entry:
    uuid: str
    parent: str | None
    snapshot: Snapshot
    rows: list[Message] = field(default_factory=list)
    piece: Piece | None = None
    compaction: Compaction | None = None
    # Whether it belongs to a fresh context that takes over from the lines before, and does not withdraw them.
    takes_over: bool = False


class CallReader:
    """Every line of a reply repeats its usage, which is read again only if it has changed."""

    def __init__(self) -> None:
        self._logged: list[Any] | None = None
        self._read: tuple[Call | None, list[Call]] = None, []

    def read(self, message: dict[str, Any]) -> tuple[Call | None, list[Call]]:
        if (logged := list(map(message.get, _OF_CALL))) != self._logged:
            call = None if message.get("model") == "<synthetic>" else to_call(message.get("model"), message)
            self._read, self._logged = (call, side_calls(message)), logged
        return self._read


def fill(entry: Entry, record: Record, calls: CallReader) -> None:
    """A line that is rejected or skipped leaves its entry empty, and so still links the lines around it."""
    line = record.value
    kind, timestamp = line["type"], epoch_seconds(line.get("timestamp"))
    if kind == "assistant" and line.get("isApiErrorMessage"):
        record.skip("an error that the client showed in place of a reply")
    elif kind == "assistant":
        entry.piece = _piece(line, timestamp, calls)
    elif kind == "user":
        entry.rows = user_rows(line, timestamp)
        entry.takes_over = bool(line.get("isCompactSummary"))
        for row in entry.rows:
            entry.takes_over |= (row.content or "").startswith("<command-name>/clear<")
    elif kind == "system" and line.get("subtype") == "compact_boundary":
        entry.compaction, entry.takes_over = _compaction(line), True
    elif rows := injected_rows(line):
        entry.rows = rows
    else:
        record.skip(f"not a message: {kind!s:.60}")


def to_call(model: Any, response: dict[str, Any]) -> Call:
    usage = usage_of(expect(response.get("usage"), dict, "the usage"))
    call = Call(
        model=model,
        input_tokens=usage.input,
        cached_tokens=usage.cache_read,
        output_tokens=usage.output,
        finish_reason=response.get("stop_reason"),
    )
    extra = {"message_id": response.get("id"), "cache_write_tokens": usage.cache_write}
    call.extra = dumps_or_none(extra_fields(extra, frozenset()) if None in extra.values() else extra)
    checker(Call)(call)
    return call


def blocks_of(message: dict[str, Any]) -> list[Any]:
    content = message["content"]
    blocks = [content] if type(content) is str else expect(content, list, "`content`")
    return [] if len(blocks) == 1 and type(blocks[0]) is dict and blocks[0].get("text") == _NO_CONTENT else blocks


def _piece(line: dict[str, Any], timestamp: float | None, calls: CallReader) -> Piece:
    logged = expect(line["message"], dict, "`message`")
    blocks = blocks_of(logged)
    rows = checked(to_reply({"content": blocks}), timestamp)
    reply_id = identifier(logged.get("id"), "the message's `id`") or line["uuid"]
    request = identifier(line.get("requestRef"), "`requestRef`")
    cleared = CLEARED if "context_management" in logged and has_cleared_results(logged) else None
    return Piece(
        reply_id, blocks, rows, *calls.read(logged), request, ABORTED if line.get("isAbortedMidStream") else cleared
    )


def sent_rows(message: Any) -> list[Message]:
    """The client flags every result that went wrong, so the text of any other says nothing of how it went."""
    rows = to_messages(message)
    for row in rows:
        if row.role == "tool" and not row.extra:
            row.outcome = "ok"
    return rows


def _as_user(content: Any) -> list[Message]:
    return sent_rows({"role": "user", "content": content})


def user_rows(line: dict[str, Any], timestamp: float | None) -> list[Message]:
    rows = checked(_as_user(expect(line["message"], dict, "`message`")["content"]), timestamp)
    flagged = line.get("isMeta") or line.get("isCompactSummary")
    for row in rows:
        if row.role == "user" and (flagged or (row.content or "").startswith(_CLIENT_TEXT)):
            row.extra = INJECTED
        elif row.role == "tool" and row.extra and line.get("toolDenialKind"):
            row.outcome = "refused"
    return rows


def injected_rows(line: dict[str, Any]) -> list[Message]:
    """What the client adds to a turn. A message that the user typed meanwhile is still the user's own."""
    contents = _injected_contents(line)
    rows = checked((row for content in contents for row in _as_user(content)), epoch_seconds(line.get("timestamp")))
    attachment = line["attachment"] if line["type"] == "attachment" else {}
    prompt = attachment.get("prompt") if attachment.get("type") == "queued_command" else None
    if not prompt or attachment.get("isMeta") or line.get("isMeta") or str(prompt).startswith(_CLIENT_TEXT):
        for row in rows:
            row.extra = INJECTED
    return rows


def _injected_contents(line: dict[str, Any]) -> list[Any]:
    """Reminders reach the model inside the user's turn, whatever `renderedRole` says."""
    if line["type"] == "system":
        return [line["content"]] if line.get("subtype") == "local_command" else []
    if line["type"] != "attachment":
        return []
    attachment = expect(line["attachment"], dict, "`attachment`")
    if line.get("rendered") is None and attachment.get("type") == "queued_command":
        return [attachment["prompt"]]
    return [part["content"] for part in expect(line.get("rendered"), list, "`rendered`")]


def _compaction(line: dict[str, Any]) -> Compaction:
    metadata = expect(line.get("compactMetadata"), dict, "`compactMetadata`")
    listed = expect(metadata.get("preservedMessages"), dict, "`preservedMessages`")
    segment = expect(metadata.get("preservedSegment"), dict, "`preservedSegment`")
    return Compaction(
        last_line=identifier(line.get("logicalParentUuid"), "`logicalParentUuid`"),
        anchor=identifier(listed.get("anchorUuid") or segment.get("anchorUuid"), "`anchorUuid`"),
        kept=[expect(uuid, str, "a preserved uuid") for uuid in expect(listed.get("uuids"), list, "`uuids`")],
        head=identifier(segment.get("headUuid"), "`headUuid`"),
        tail=identifier(segment.get("tailUuid"), "`tailUuid`"),
    )
