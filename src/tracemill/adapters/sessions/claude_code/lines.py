"""Reads one line of a Claude Code log as a `Line`, and joins the lines of one reply into a `Reply`."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from tracemill.adapters.records import Record, checked
from tracemill.adapters.sessions.messages import INJECTED
from tracemill.adapters.tree import Opening
from tracemill.folder.schema.arrow import checker
from tracemill.folder.schema.tables import Call, Message
from tracemill.model.fields import expect, identifier, type_of
from tracemill.model.incomplete import Gap, Incomplete, follows
from tracemill.model.jsontext import dumps_or_none
from tracemill.model.message import last_reply
from tracemill.model.times import epoch_seconds
from tracemill.providers.anthropic import has_cleared_results, side_calls
from tracemill.providers.blocks import handling_of
from tracemill.providers.messages import to_messages, to_reply
from tracemill.providers.usage import usage_of

# What the client logs in place of an empty block.
_NO_CONTENT = "(no content)"
# How the user messages that the client wrote begin.
_CLIENT_TEXT = ("<command-", "<local-command-", "<bash-", "<task-notification>", "[Request interrupted")
# iFlow writes the same lines, but they are overlapping snapshots of a stream, with no true parents and no true ids.
_IFLOW_SESSION = re.compile(r"session-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_IFLOW_REPLY = re.compile(r"response-\d{13}")
_CALL_KEYS = ("id", "model", "stop_reason", "usage")


class Compaction(NamedTuple):
    """A `compact_boundary` line: where the old context ended, and which of its lines stay."""

    last_line: str | None
    # Older lines stay in the context after the anchor. They are listed, or else given by their two ends.
    anchor: str | None
    kept: list[str]
    head: str | None
    tail: str | None


@dataclass(slots=True)
class Snapshot:
    """The system prompt and tools in force.

    The client logs the prompt before the call that it opens, and again, with the tools, after it.
    """

    prompt: list[str] = field(default_factory=list)
    opening: Opening = field(default_factory=Opening)

    def updated(self, logged: dict[str, Any]) -> "Snapshot":
        """Returns the snapshot for later lines. A repeat of this one adds its tools here, for earlier lines too."""
        prompt = expect(logged.get("systemPrompt"), list, "`systemPrompt`")
        tools = [tool.get("schema") or tool for tool in expect(logged.get("tools"), list, "`tools`")]
        system = "\n\n".join(filter(None, [logged.get("cliPrefix"), *prompt]))
        opening = Opening(system, dumps_or_none(tools))
        if prompt != self.prompt or (self.opening.tools and "tools" in logged):
            return Snapshot(prompt, opening)
        if not self.opening.tools:
            self.opening = opening
        return self


class Line(msgspec.Struct, eq=False):
    """One line of the log's tree. One that is rejected or skipped stays empty, and still links those around it."""

    uuid: str
    parent_uuid: str | None
    snapshot: Snapshot
    messages: list[Message] = []
    compaction: Compaction | None = None
    # Whether it belongs to a fresh context that takes over from the lines before, and does not withdraw them.
    takes_over: bool = False

    # A reply is logged one block to a line. Only such lines have these.
    reply_id: str | None = None
    blocks: list[Any] = []
    # None where the client wrote the text.
    call: Call | None = None
    side_calls: list[Call] = []
    request_id: str | None = None
    incomplete: str | None = None
    # Set where the parent is not to be believed, as in the logs of agents that only borrow this format.
    is_unplaced: bool = False

    # `links.LinkedLines` fills in the rest.
    parent: "Line | None" = None
    # On a root, the line at which the conversation stood before it.
    before_root: "Line | None" = None
    # The nearest reply at or above this line, and whether this is that reply's first line.
    reply: "Reply | None" = None
    opens_reply: bool = False
    # Those of `messages` that are neither part of a reply nor one of its tool results.
    inputs: list[Message] = []

    def __repr__(self) -> str:
        """Leaves out the links, which would print the whole session."""
        return f"Line({self.uuid})"


@dataclass(eq=False, repr=False)
class Reply:
    """The lines that share a message id, and the results of the tools that they call."""

    id: str
    previous: "Reply | None"
    lines: list[Line] = field(default_factory=list)
    unanswered: set[str | None] = field(default_factory=set)
    results: list[Message] = field(default_factory=list)
    # Set if it was logged between the lines of an earlier reply, so that what it saw of that one is not known.
    interleaved: bool = False

    @property
    def timestamp(self) -> float | None:
        return self.lines[-1].messages[0].timestamp

    @cached_property
    def messages(self) -> list[Message]:
        """Returns the whole reply. That is one message, unless a server-side tool ran."""
        messages = self.lines[0].messages
        if len(self.lines) > 1:
            messages = to_reply({"content": _join_blocks(self.lines)})
        for message in messages:
            message.timestamp = self.timestamp
        if self.lines[0].is_unplaced:
            messages[0].gap = Gap.UNPLACED
        for line in self.lines:
            if self.interleaved or line.incomplete:
                last_reply(messages).incomplete = Incomplete.INTERLEAVED if self.interleaved else line.incomplete
        return messages

    def add(self, line: Line) -> set[str | None]:
        """Adds a line, and returns the ids of its tool calls that have no result yet."""
        self.lines.append(line)
        asked = {call.id for message in line.messages for call in message.tool_calls or ()}
        if asked:
            asked -= {result.tool_call_id for result in self.results}
        self.unanswered |= asked
        return asked

    def has_blocks_of(self, line: Line) -> bool:
        return any(known.blocks == line.blocks for known in self.lines)


class LineReader:
    """Fills in the `Line`s of one agent from their records."""

    def __init__(self) -> None:
        # Every line of a reply repeats its usage, which is read again only if it has changed.
        self._logged_call: list[Any] | None = None
        self._calls: tuple[Call | None, list[Call]] = None, []

    def fill(self, line: Line, record: Record) -> None:
        """Gives the line what the record adds to the model's context, or skips the record."""
        logged = record.value
        kind = logged["type"]
        if kind == "assistant" and logged.get("isApiErrorMessage"):
            record.skip("an error that the client showed in place of a reply")
        elif kind == "assistant":
            self._fill_reply(line, logged)
        elif kind == "user":
            line.messages = _user_messages(logged)
            clears = any((each.content or "").startswith("<command-name>/clear<") for each in line.messages)
            line.takes_over = clears or bool(logged.get("isCompactSummary"))
        elif kind == "system" and logged.get("subtype") == "compact_boundary":
            line.compaction = _read_compaction(logged)
            line.takes_over = True
        elif messages := injected_messages(logged):
            line.messages = messages
        else:
            record.skip(f"not a message: {kind!s:.60}")

    def _fill_reply(self, line: Line, logged: dict[str, Any]) -> None:
        response = expect(logged["message"], dict, "`message`")
        blocks = _blocks_of(response)
        messages = checked(to_reply({"content": blocks}), epoch_seconds(logged.get("timestamp")))
        reply_id = identifier(response.get("id"), "the message's `id`") or line.uuid
        request_id = identifier(logged.get("requestRef"), "`requestRef`")
        is_cleared = "context_management" in response and has_cleared_results(response)
        # Nothing is set before the last step that can fail, so that a rejected line stays empty.
        line.call, line.side_calls = self._read_calls(response)
        line.reply_id, line.request_id = reply_id, request_id
        line.blocks, line.messages = blocks, messages
        if logged.get("isAbortedMidStream"):
            line.incomplete = Incomplete.ABORTED
        elif is_cleared:
            line.incomplete = follows(Gap.CLEARED)
        line.is_unplaced = bool(_IFLOW_REPLY.fullmatch(reply_id) or _IFLOW_SESSION.match(str(logged.get("sessionId"))))

    def _read_calls(self, response: dict[str, Any]) -> tuple[Call | None, list[Call]]:
        """Returns the call that made a reply, and the calls that the server made within it."""
        logged = list(map(response.get, _CALL_KEYS))
        if logged != self._logged_call:
            model = response.get("model")
            call = None if model == "<synthetic>" else read_call(model, response)
            self._calls = call, side_calls(response)
            self._logged_call = logged
        return self._calls


def read_call(model: Any, response: dict[str, Any]) -> Call:
    """Returns the usage and stop reason of a response as a call."""
    usage = usage_of(expect(response.get("usage"), dict, "the usage"))
    extra = {"message_id": response.get("id"), "cache_write_tokens": usage.cache_write}
    call = Call(
        model=model,
        input_tokens=usage.input,
        cached_tokens=usage.cache_read,
        output_tokens=usage.output,
        finish_reason=response.get("stop_reason"),
        extra=dumps_or_none({name: value for name, value in extra.items() if value is not None}),
    )
    checker(Call)(call)
    return call


def sent_messages(logged: Any) -> list[Message]:
    """Reads a message of a request. The client flags every tool result that went wrong, so any other is `ok`."""
    messages = to_messages(logged)
    for message in messages:
        if message.role == "tool" and not message.extra:
            message.outcome = "ok"
    return messages


def injected_messages(logged: dict[str, Any]) -> list[Message]:
    """Returns what a `system` or `attachment` line adds to the user's turn."""
    messages = [message for content in _injected_contents(logged) for message in _as_user(content)]
    if messages and not _is_typed_by_user(logged):
        for message in messages:
            message.extra = INJECTED
    return checked(messages, epoch_seconds(logged.get("timestamp")))


def _injected_contents(logged: dict[str, Any]) -> list[Any]:
    if logged["type"] == "system":
        return [logged["content"]] if logged.get("subtype") == "local_command" else []
    if logged["type"] != "attachment":
        return []
    attachment = expect(logged["attachment"], dict, "`attachment`")
    if logged.get("rendered") is None and attachment.get("type") == "queued_command":
        return [attachment["prompt"]]
    # Reminders reach the model inside the user's turn, whatever `renderedRole` says.
    return [part["content"] for part in expect(logged.get("rendered"), list, "`rendered`")]


def _is_typed_by_user(logged: dict[str, Any]) -> bool:
    """Checks for an attachment that holds what the user typed while the agent worked."""
    attachment = logged["attachment"] if logged["type"] == "attachment" else {}
    if attachment.get("type") != "queued_command" or attachment.get("isMeta") or logged.get("isMeta"):
        return False
    prompt = attachment.get("prompt")
    return bool(prompt) and not str(prompt).startswith(_CLIENT_TEXT)


def _user_messages(logged: dict[str, Any]) -> list[Message]:
    content = expect(logged["message"], dict, "`message`")["content"]
    messages = checked(_as_user(content), epoch_seconds(logged.get("timestamp")))
    is_flagged = logged.get("isMeta") or logged.get("isCompactSummary")
    for message in messages:
        if message.role == "user" and (is_flagged or (message.content or "").startswith(_CLIENT_TEXT)):
            message.extra = INJECTED
        elif message.role == "tool" and message.extra and logged.get("toolDenialKind"):
            message.outcome = "refused"
    return messages


def _as_user(content: Any) -> list[Message]:
    return sent_messages({"role": "user", "content": content})


def _read_compaction(logged: dict[str, Any]) -> Compaction:
    metadata = expect(logged.get("compactMetadata"), dict, "`compactMetadata`")
    listed = expect(metadata.get("preservedMessages"), dict, "`preservedMessages`")
    segment = expect(metadata.get("preservedSegment"), dict, "`preservedSegment`")
    return Compaction(
        last_line=identifier(logged.get("logicalParentUuid"), "`logicalParentUuid`"),
        anchor=identifier(listed.get("anchorUuid") or segment.get("anchorUuid"), "`anchorUuid`"),
        kept=[expect(uuid, str, "a preserved uuid") for uuid in expect(listed.get("uuids"), list, "`uuids`")],
        head=identifier(segment.get("headUuid"), "`headUuid`"),
        tail=identifier(segment.get("tailUuid"), "`tailUuid`"),
    )


def _blocks_of(response: dict[str, Any]) -> list[Any]:
    content = response["content"]
    blocks = [content] if type(content) is str else expect(content, list, "`content`")
    is_empty = len(blocks) == 1 and type(blocks[0]) is dict and blocks[0].get("text") == _NO_CONTENT
    return [] if is_empty else blocks


def _join_blocks(lines: list[Line]) -> list[Any]:
    """Returns each block of a reply once. A line may repeat an earlier block, or hold it as it had grown by then."""
    blocks = [block for line in lines for block in line.blocks]
    if len({type_of(block) for block in blocks}) == len(blocks):
        return blocks
    # Around citations and a server's results, a model does write the same short text twice.
    may_recur = any(handling_of(each) == "result" or (type(each) is dict and each.get("citations")) for each in blocks)
    joined: list[Any] = []
    for line in lines:
        earlier = range(len(joined))
        for block in line.blocks:
            place = next((at for at in earlier if _repeats(block, joined[at], may_recur)), None)
            if place is None:
                joined.append(block)
            else:
                joined[place] = block
    return joined


def _repeats(block: Any, known: Any, may_recur: bool) -> bool:
    """Checks whether a block is the same as an earlier one, or a longer version of it."""
    kind = type_of(block)
    if kind != type_of(known):
        return False
    if kind in ("text", "thinking"):
        return not may_recur and bool(known.get(kind)) and str(block.get(kind)).startswith(known[kind])
    if kind and block.get("id"):
        return bool(block["id"] == known.get("id"))
    return bool(block == known)
