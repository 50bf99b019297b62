"""The message that providers parse, adapters store and views read, and the model call that produced it."""

from collections.abc import Iterable, Sequence
from typing import Annotated as Column
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from tracemill.model.columns import Extra, OtherArrays, RawArray, Row, SamplingMask, Stored, Tally, TopLogprobs
from tracemill.model.jsontext import dumps, loads

Role = Literal["system", "user", "assistant", "tool"]
Outcome = Literal["ok", "failed", "refused", "nonzero"]


class ToolCall(NamedTuple):
    """A call in a reply. `arguments` is the text that the model wrote, which need not be valid JSON."""

    id: str | None
    name: str
    arguments: str


class Image(NamedTuple):
    """An image among a message's parts, as a web address, a path or a `data:` URL."""

    url: str

    @classmethod
    def from_base64(cls, media_type: str, data: str) -> "Image":
        return cls(f"data:{media_type};base64,{data}")


# Text, an image, or a part of any other kind (audio, a file, an image with settings) as it was logged.
Part = str | Image | dict[str, Any]


class Message(Row):
    """What a message says, and its place in the conversation.

    `parts` is held as JSON text, because messages are hashed and compared far more often than their media are read.
    Use `read_parts` and `set_content` to work with typed parts.
    """

    role: Column[Role, Stored.TEXT, "`system`, `user`, `assistant` or `tool`."]
    content: Column[str | None, Stored.TEXT, "The text."] = None
    parts: Column[str | None, Stored.TEXT, "JSON list: the content in order, where it is more than one text."] = None
    reasoning: Column[str | None, Stored.TEXT, "The reasoning text, or its summary where only that was given."] = None
    tool_calls: Column[list[ToolCall] | None, Stored.TOOL_CALLS, "The calls made; `arguments` is text."] = None
    tool_call_id: Column[str | None, Stored.TEXT, "The call that a tool message answers."] = None
    name: Column[str | None, Stored.TEXT, "The tool or participant that wrote the message."] = None
    parent: Column[int | None, Stored.INT32, "The earlier node that this one follows. Null on a root."] = None
    sampled: Column[bool, Stored.BOOL, "True only where the node holds what the model really produced."] = False
    withdrawn: Column[bool, Stored.BOOL, "Never trained: rewound, a rejected compaction, or lacking its prompt."] = (
        False
    )
    tools: Column[str | None, Stored.TEXT, "JSON list, on a root: its branches' tools, where they have their own."] = (
        None
    )
    incomplete: Column[str | None, Stored.TEXT, "On a reply: why its text or context is known not to be whole."] = None
    summarised: Column[bool | None, Stored.BOOL, "True where the log labels `reasoning` as a summary."] = None

    def read_parts(self) -> list[Part]:
        """Returns the content in order. A message that is only text has one part, and an empty one has none."""
        if self.parts:
            return [_decode_part(part) for part in loads(self.parts)]
        return [self.content] if self.content else []

    def set_content(self, parts: Sequence[Part]) -> None:
        """Sets `content` and `parts` from typed parts."""
        self.content, self.parts = content_columns(parts)


class MessageRow(Message, kw_only=True):
    """One row per node of a trace's message tree. Arrays hold only what the node adds."""

    trace_id: Column[str, Stored.TEXT, "The trace, as in `traces`."] = ""
    node: Column[int, Stored.INT32, "Position within the trace, from 0."] = 0
    outcome: Column[Outcome | None, Stored.TEXT, "On a result: `ok`, `failed`, `refused` or `nonzero`, if logged."] = (
        None
    )
    interruption: Column[bool | None, Stored.BOOL, "Whether the user broke in here. Null if the log cannot tell."] = (
        None
    )
    faults: Column[list[str] | None, Stored.TEXTS, "On a reply: the kinds of `--mask` that its calls are of."] = None
    timestamp: Column[float | None, Stored.FLOAT, "Seconds since the Unix epoch."] = None
    token_ids: Column[np.ndarray | None, Stored.INTS, "The node's tokens."] = None
    mask: Column[np.ndarray | None, Stored.BOOLS, "For each token, whether it was sampled."] = None
    logprobs: Column[np.ndarray | None, Stored.FLOATS, "One per sampled token."] = None
    advantages: Column[np.ndarray | None, Stored.FLOATS, "One per sampled token, as the trainer recorded them."] = None
    token_bytes: Column[list[bytes] | None, Stored.BYTE_STRINGS, "The text of each token in `logprobs`."] = None
    routed_experts: Column[RawArray | None, Stored.RAW_ARRAY, "Expert ids: tokens x layers x k, in C order."] = None
    sampling_mask: Column[SamplingMask | None, Stored.SAMPLING_MASK, "The ids that each sampled token could take."] = (
        None
    )
    top_logprobs: Column[TopLogprobs | None, Stored.TOP_LOGPROBS, "The likeliest ids at each sampled token."] = None
    arrays: OtherArrays = None
    extra: Extra = None

    # What the message holds in place of what the model saw: a `Gap`, or a plug-in's own words. It is not stored.
    gap: str | None = None
    # What its adapter did not understand, for the build's warning. It is not stored.
    unknown: tuple[str, ...] = ()

    column_order: ClassVar[list[str]] = (
        "trace_id node parent role content parts reasoning summarised tool_calls tool_call_id name sampled "
        "withdrawn incomplete outcome interruption faults timestamp tools token_ids mask logprobs advantages "
        "token_bytes routed_experts sampling_mask top_logprobs arrays extra"
    ).split()


class Call(Row, kw_only=True):
    """One row per model call."""

    run_id: Column[str, Stored.TEXT, "The run, as in `runs`."] = ""
    trace_id: Column[str, Stored.TEXT, "The trace, as in `traces`."] = ""
    node: Column[int | None, Stored.INT32, "The reply in `messages`. Null if there is none."] = None
    model: Column[str | None, Stored.TEXT, "The model called."] = None
    input_tokens: Column[Tally | None, Stored.INT64, "Prompt tokens, cached ones included."] = None
    cached_tokens: Column[Tally | None, Stored.INT64, "Prompt tokens read from a cache."] = None
    output_tokens: Column[Tally | None, Stored.INT64, "Tokens generated."] = None
    finish_reason: Column[str | None, Stored.TEXT, "Why generation ended, in the provider's words."] = None
    started_at: Column[float | None, Stored.FLOAT, "Seconds since the Unix epoch."] = None
    wall_seconds: Column[float | None, Stored.FLOAT, "How long the call took."] = None
    idea_ids: Column[list[str] | None, Stored.TEXTS, "The ideas that the reply proposed."] = None
    extra: Extra = None


def new_message(
    role: Role,
    parts: Sequence[Part] = (),
    *,
    thoughts: Iterable[str | None] = (),
    calls: Iterable[ToolCall] = (),
    **columns: Any,
) -> MessageRow:
    """Builds a row from typed pieces. `thoughts` become its reasoning, and `columns` sets any other field."""
    content, encoded_parts = content_columns(parts)
    reasoning = "\n".join(filter(None, thoughts)) or None
    return MessageRow(role, content, encoded_parts, reasoning, list(calls) or None, **columns)


def content_columns(parts: Sequence[Part], separator: str = "\n") -> tuple[str | None, str | None]:
    """Returns the `content` and `parts` columns. `parts` is null unless there is more than text."""
    texts = [part for part in parts if isinstance(part, str)]
    content = separator.join(texts) if texts else None
    if len(texts) == len(parts):
        return content, None
    return content, dumps([encode_part(part) for part in parts])


def encode_part(part: Part) -> dict[str, Any]:
    """Returns a part as the `parts` column holds it, which is the shape that chat templates take."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    return part


def _decode_part(stored: Any) -> Part:
    if type(stored) is not dict:
        return str(stored)
    if stored.get("type") == "text" and type(stored.get("text")) is str:
        return str(stored["text"])
    image = stored.get("image_url")
    if stored.get("type") == "image_url" and type(image) is dict and image.keys() == {"url"}:
        return Image(image["url"])
    return stored


def chain(messages: list[MessageRow]) -> list[MessageRow]:
    """Makes each message the child of the one before it, and returns the same list."""
    for node, message in enumerate(messages):
        message.parent = node - 1 if node else None
    return messages


def last_reply(rows: Sequence[MessageRow]) -> MessageRow:
    """Returns the last row that is the assistant's. There must be one."""
    at = -1
    while rows[at].role != "assistant":
        at -= 1
    return rows[at]
