"""Sessions of pi and of OpenClaw, which is built on it: JSONL whose entries form a tree.

The context is the path to the last entry, as pi sends it: with summaries, custom messages and the user's shell
commands, and without aborted or failed replies. System messages are folded into one prompt and one list of tools. A
`context_edit` or a change of model starts a branch, and another model's thinking is left out.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import replace

from tracemill.adapters.records import Record, objects_in
from tracemill.adapters.sessions.files import AgentTrace, Authors, Origin, session_adapter, with_losses
from tracemill.adapters.sessions.messages import INJECTED, injected, message_from
from tracemill.adapters.sessions.replay import Position, Replay
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import Opening
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.fields import expect, extra_fields, identifier
from tracemill.model.ids import stable_id
from tracemill.model.incomplete import Gap, Incomplete
from tracemill.model.jsontext import dumps_or_none
from tracemill.model.message import Image, Part, Role
from tracemill.model.outcome import outcome_of
from tracemill.model.times import epoch_seconds
from tracemill.providers.blocks import new_call
from tracemill.providers.tools import tools_text
from tracemill.providers.usage import token_counts, total
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

# What pi puts around a summary when it sends it.
_COMPACTED = (
    "The conversation history before this point was compacted into the following summary:\n\n<summary>\n{}\n</summary>"
)
_BRANCHED = "The following is a summary of a branch that this conversation came back from:\n\n<summary>\n{}</summary>"
# The stop reasons of the replies that later requests leave out.
_NOT_SENT_BACK = ("aborted", "error")
# What pi sends in place of a result's images to a model that takes none.
_IMAGE_OMITTED = "(tool image omitted: model does not support images)"
# OpenClaw logs what it delivered to a channel, or what its gateway said, as a reply by one of these.
_SCRIPTED_MODELS = ("delivery-mirror", "gateway-injected")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TOOL_KEYS = ("name", "description", "parameters")
# The keys of the header that a trace keeps in `extra`, and those of a reply that its call keeps.
_FACTS = ("version", "cwd", "parentSession", "branchedFrom")
_CALL_FACTS = ("provider", "responseId", "errorMessage")

Logged = dict[str, Any]


def origin_of(head: Head) -> Origin | None:
    """Recognises a session, and returns its id and that of the session that it was forked from."""
    first = next(iter(head.first_objects()), {})
    # The Hub's Session Trace Simple Format has a similar header, with `harness`.
    if first.get("type") != "session" or type(first.get("id")) is not str or "cwd" not in first or "harness" in first:
        return None
    parent = _UUID.findall(str(first.get("parentSession") or first.get("branchedFrom")))[-1:]
    return Origin([first["id"], *parent], epoch_seconds(first.get("timestamp")) or 0.0)


def read_file(file: SourceFile, sink: Sink, authors: Authors | None) -> Iterator[AgentTrace]:
    trace = Trace(trace_id=stable_id("pi", file.path), agent="main", path=file.path, line=1)
    replay = Replay(trace, authors, missing_result="No result provided")
    reader = _EntryReader(replay)
    records = objects_in(file, sink, lambda value: "parentId" in value)
    for number, (record, follows_loss) in enumerate(with_losses(records, file, sink)):
        with record:
            reader.read(record, number, follows_loss)
    if replay.finish().messages:
        yield AgentTrace(trace)


class _SystemPrompt(NamedTuple):
    """What the system messages so far add up to. Each names only what it changes."""

    texts: tuple[str | None, ...] = ()
    sections: dict[str, str | None] = {}
    tools: dict[str, Any] = {}

    def changed_by(self, message: Logged) -> "_SystemPrompt":
        base = _SystemPrompt() if message.get("replace") else self
        text = _read_content("system", message.get("content")).content
        sections = base.sections | expect(message.get("sections"), dict, "`sections`")
        removed = {tool["name"] for tool in message.get("toolsRemoved") or ()}
        tools = {name: tool for name, tool in base.tools.items() if name not in removed}
        tools |= {tool["name"]: tool for tool in message.get("toolsAdded") or ()}
        return _SystemPrompt((*base.texts, text), sections, tools)

    def opening(self) -> Opening:
        system = "\n\n".join(filter(None, (*self.texts, *self.sections.values())))
        functions = [{key: tool[key] for key in _TOOL_KEYS if key in tool} for tool in self.tools.values()]
        return Opening(system or None, tools_text([{"type": "function", "function": each} for each in functions]))


class _AfterEntry(NamedTuple):
    """Where the session stood after an entry."""

    # The entry's place in the file, which is also the key of its messages in the context.
    number: int
    position: Position
    prompt: _SystemPrompt


class _EntryReader:
    """Tells a `Replay` the entries of one file."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._prompt = _SystemPrompt()
        # By id. A root's `parentId` is null.
        self._after: dict[str | None, _AfterEntry] = {None: _AfterEntry(0, replay.position, self._prompt)}
        # By the number of a reply's entry: the provider, API and model that wrote it, and its reasoning.
        self._thoughts: dict[object, tuple[list[Any], str | None]] = {}

    def read(self, record: Record, number: int, follows_loss: bool) -> None:
        entry = record.value
        parent = identifier(entry.get("parentId"), "`parentId`")
        # Version 1 has no ids, and each entry follows the one before.
        if "parentId" in entry and parent in self._after:
            self._replay.rewind(self._after[parent].position)
            self._prompt = self._after[parent].prompt
        elif parent or follows_loss:
            self._replay.mark_gap(Gap.LOST_RECORD)
        self._read_by_type(record, number)
        if entry_id := identifier(entry.get("id"), "`id`"):
            self._after[entry_id] = _AfterEntry(number, self._replay.position, self._prompt)

    def _read_by_type(self, record: Record, number: int) -> None:
        entry, replay = record.value, self._replay
        kind, timestamp = entry["type"], epoch_seconds(entry.get("timestamp"))
        if kind == "session" and replay.trace.logged_id is None:
            _read_header(replay.trace, entry)
        elif kind == "message":
            self._read_message(entry["message"], number, timestamp)
        elif kind == "custom_message":
            replay.add(number, _read_messages(entry | {"role": "custom"}), timestamp)
        elif kind == "branch_summary" and entry.get("summary"):
            replay.add(number, [injected(_BRANCHED.format(expect(entry["summary"], str, "`summary`")))], timestamp)
        elif kind == "compaction":
            self._compact(entry, number)
        elif kind == "context_edit":
            self._edit(entry)
        elif type(entry.get("message")) is dict or (kind != "custom" and entry.get("content")):
            raise BadRecord(f"an entry of the unknown type {kind!r:.60} holds a message")
        else:
            record.skip(f"not a message: {kind!s:.60}")

    def _read_message(self, logged: Logged, number: int, timestamp: float | None) -> None:
        if logged["role"] == "system":
            self._use_prompt(self._prompt.changed_by(logged))
        elif logged["role"] != "assistant" or logged.get("model") in _SCRIPTED_MODELS:
            self._replay.add(number, _read_messages(logged), timestamp)
        elif logged.get("stopReason") == "error" and not logged.get("content"):
            self._replay.call_without_reply(_read_call(logged))
        else:
            call = _read_call(logged)
            reply = _read_content("assistant", logged.get("content"))
            reply.timestamp = timestamp
            reply.interruption = call.finish_reason == "aborted"
            # pi puts `{}` in place of arguments that it cannot parse.
            if reply.tool_calls and any(block.get("argumentsError") for block in logged["content"]):
                reply.incomplete = Incomplete.INVALID
            author = [logged.get(key) for key in ("provider", "api", "model")]
            self._show_thoughts_of(author)
            self._thoughts[number] = author, reply.reasoning
            self._replay.reply(number, reply, call, sent_back=call.finish_reason not in _NOT_SENT_BACK)

    def _show_thoughts_of(self, author: list[Any]) -> None:
        """After a change of model, goes on from a context that has only the new model's own reasoning."""
        last = self._replay.context
        while last and last.key not in self._thoughts:
            last = last.before
        if last is None or self._thoughts[last.key][0] == author:
            return
        keyed, has_changed = self._replay.keyed_messages(), False
        for at, (key, message) in enumerate(keyed):
            if key in self._thoughts:
                writer, thought = self._thoughts[key]
                if (shown := thought if writer == author else None) != message.reasoning:
                    keyed[at], has_changed = (key, replace(message, reasoning=shown)), True
        if has_changed:
            self._replay.rewrite(keyed)

    def _use_prompt(self, prompt: _SystemPrompt) -> None:
        self._prompt = prompt
        self._replay.open_with(prompt.opening())

    def _compact(self, entry: Logged, number: int) -> None:
        """Goes on from a summary and the latest messages, which the entry repeats or names the first of."""
        kept_id = identifier(entry.get("firstKeptEntryId"), "`firstKeptEntryId`")
        if "retainedTail" in entry:
            sent = (logged for logged in entry["retainedTail"] if logged.get("stopReason") not in _NOT_SENT_BACK)
            kept = [(number, message) for logged in sent for message in _read_messages(logged)]
        else:
            is_known = kept_id and kept_id in self._after
            first = self._after[kept_id].number if is_known else entry.get("firstKeptEntryIndex", number)
            kept = [(at, message) for at, message in self._replay.keyed_messages() if type(at) is int and at >= first]
        summary = injected(_COMPACTED.format(expect(entry["summary"], str, "`summary`")))
        self._replay.rewrite([(None, summary), *kept])
        if entry.get("systemMessage"):
            self._use_prompt(_SystemPrompt().changed_by(entry["systemMessage"]))

    def _edit(self, entry: Logged) -> None:
        """Goes on from a context that leaves an entry out, or holds other content for it."""
        target = self._after.get(entry["targetId"], self._after[None])
        # A failed reply is edited out before each retry, though it was never sent.
        if not target.position.context or target.position.context.key != target.number:
            return
        replacement = entry["replacement"]
        keyed = self._replay.keyed_messages()
        place = next((at for at, (key, _) in enumerate(keyed) if key == target.number), None)
        if place is not None:
            messages = _edited(keyed[place][1], replacement) if replacement else []
            keyed[place : place + 1] = [(target.number, message) for message in messages]
            self._replay.rewrite(keyed)


def _edited(old: Message, replacement: Logged) -> list[Message]:
    role = "toolResult" if old.role == "tool" else old.role
    messages = _read_messages({"role": role, "toolCallId": old.tool_call_id, "toolName": old.name} | replacement)
    messages[0].outcome, messages[0].extra = old.outcome, old.extra
    return messages


def _read_header(trace: Trace, header: Logged) -> None:
    trace.logged_id = trace.trace_id = expect(header["id"], str, "`id`")
    # OpenClaw lets a caller name the session, so its name need not be unique.
    if not _UUID.fullmatch(header["id"]):
        trace.trace_id = stable_id(header["id"], header.get("timestamp"), header.get("cwd"))
    trace.extra = dumps_or_none({name: header[name] for name in _FACTS if name in header})


def _read_call(reply: Logged) -> Call:
    fresh, read, written, output = token_counts(reply.get("usage"), "input", "cacheRead", "cacheWrite", "output")
    return Call(
        model=reply.get("model"),
        input_tokens=total(fresh, read, written),
        cached_tokens=read,
        output_tokens=output,
        finish_reason=reply.get("stopReason"),
        extra=dumps_or_none({name: reply[name] for name in _CALL_FACTS if reply.get(name)}),
    )


def _read_messages(logged: Logged) -> list[Message]:
    """Returns a logged message as the model is sent it: as one message, or as none."""
    role = logged["role"]
    if role == "bashExecution":
        return [] if logged.get("excludeFromContext") else [injected(_shell_report(logged))]
    if role not in ("user", "assistant", "toolResult", "custom", "hookMessage"):
        raise BadRecord(f"a message has the unknown role {role!r:.40}")
    message = _read_content("assistant" if role == "assistant" else "user", logged.get("content"))
    if role == "toolResult":
        message.role, message.name = "tool", logged.get("toolName")
        if type(details := logged.get("details")) is dict and details.get("imageUnsupportedByModel"):
            message.set_content(_without_images(message.read_parts()))
        message.content = message.content or ""
        message.tool_call_id = identifier(logged["toolCallId"], "`toolCallId`")
        message.outcome = outcome_of(message.content, bool(logged.get("isError")))
    elif role in ("custom", "hookMessage"):
        message.extra = INJECTED
    return [message]


def _without_images(parts: list[Part]) -> list[Part]:
    """Returns a result's parts with pi's note in place of each run of images."""
    runs = groupby(parts, lambda part: isinstance(part, Image))
    return [part for are_images, run in runs for part in ([_IMAGE_OMITTED] if are_images else run)]


def _read_content(role: Role, content: Any) -> Message:
    """Reads text, or a list of pi's blocks."""
    if content is None or type(content) is str:
        return Message(role=role, content=content)
    parts: list[Part] = []
    calls, thinking = [], []
    for block in expect(content, list, "a message's `content`"):
        if block["type"] == "text":
            text = expect(block["text"], str, "a part's `text`")
            # pi drops a reply's blank blocks before it sends the reply back.
            if role != "assistant" or text.strip():
                parts.append(text)
        elif block["type"] == "image":
            parts.append(Image.from_base64(block["mimeType"], block["data"]))
        elif block["type"] == "toolCall":
            calls.append(new_call(block["id"], block["name"], block.get("arguments")))
        elif block["type"] == "thinking":
            thinking.append(block)
        else:
            parts.append(block)
    readable = [block for block in thinking if not block.get("redacted")]
    states = list(filter(None, map(_reasoning_state, thinking)))
    extra = {"reasoning_state": states} if states else None
    message = message_from(role, parts, thoughts=[each.get("thinking") for each in readable], calls=calls, extra=extra)
    # With OpenAI's models, the signature is the provider's own reasoning item.
    if any('"summary_text"' in str(block.get("thinkingSignature")) for block in readable):
        message.summarised = True
    return message


def _reasoning_state(block: Logged) -> Logged | None:
    """Returns the signature or ciphertext of a thinking block, for the message's `extra`."""
    if block.get("redacted"):
        ciphertext = block.get("thinkingSignature")
        return None if ciphertext is None else {"type": "redacted_thinking", "data": ciphertext}
    state = extra_fields(block, frozenset(("type", "thinking")))
    return {"type": "thinking", **state} if state else None


def _shell_report(run: Logged) -> str:
    """Returns what the model is told of a command that the user ran."""
    output = f"```\n{run['output']}\n```" if run.get("output") else "(no output)"
    paragraphs = [f"Ran `{run['command']}`\n{output}"]
    if run.get("cancelled"):
        paragraphs.append("(command cancelled)")
    elif run.get("exitCode"):
        paragraphs.append(f"Command exited with code {run['exitCode']}")
    if run.get("truncated") and run.get("fullOutputPath"):
        paragraphs.append(f"[Output truncated. Full output: {run['fullOutputPath']}]")
    return "\n\n".join(paragraphs)


ADAPTER = session_adapter("pi", {"cwd"}, origin_of, read_file)
