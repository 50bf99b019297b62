"""Says which text of a trace is compared with other traces, and which with benchmarks."""

import re
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import xxhash

from tracemill.errors import BadRecord
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Tree, trees
from tracemill.model.jsontext import dumps, loads
from tracemill.model.message import Message
from tracemill.options import Options
from tracemill.views.run_ideas import RunIdeas, load_run_ideas
from tracemill.views.trainer_json import text_of

# Replies of this length are not alike by chance.
_LONG_REPLY_CHARACTERS = 250
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?|Oct(?:ober)?"
    r"|Nov(?:ember)?|Dec(?:ember)?)"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = re.compile(
    r"\b(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|Mon|Tue|Wed|Thu|Fri|Sat|Sun"
    rf"|{_DAY} (?:of )?{_MONTH}\b(?:,? \d{{4}})?|{_MONTH}\.?(?: +{_DAY}\b)?(?:,? \d{{4}})?"
    r"|(?:\d{4}[-/]\d\d?[-/]\d\d?T)?\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[APap][Mm]|Z)?"
    r"|\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})\b"
)
# Small enough for the arrays made from a batch to stay in the processor's cache.
_BATCH_CHARACTERS = 1 << 18
# What a trace adds to a batch beyond its text.
_TRACE_CHARACTERS = 500
_sorted_json = msgspec.json.Encoder(order="sorted", enc_hook=str).encode


class Layer(IntEnum):
    """A part of a trace's text. The sketch of a layer covers the layers before it too."""

    REPLIES = 0
    DIALOGUE = 1
    # The system prompt, and the turns up to the last example before the first reply.
    PREAMBLE = 2


Fact = TypeVar("Fact")
Tag = TypeVar("Tag")


class TextBatch(NamedTuple, Generic[Fact, Tag]):
    """The texts of some whole traces."""

    # One for each trace.
    facts: list[Fact]
    # One of each for each text. An owner is a position in `facts`.
    owners: list[int]
    tags: list[Tag]
    texts: list[str]


def text_batches(
    shard: Shard, column: str, read: Callable[[Tree, RunIdeas | None], tuple[Fact, Iterable[tuple[Tag, str]]]]
) -> Iterator[TextBatch[Fact, Tag]]:
    """Yields a shard's texts in batches. `read` gives a fact about a trace and its tagged texts, using `column`."""
    runs = load_run_ideas(shard, Options(views=("ideation",))) if "ideas" in shard else {}
    batch: TextBatch[Fact, Tag] = TextBatch([], [], [], [])
    size = 0
    for tree in trees(shard, ["run_id", column]):
        fact, tagged = read(tree, runs.get(tree.trace["run_id"]))
        for tag, text in tagged:
            batch.owners.append(len(batch.facts))
            batch.tags.append(tag)
            batch.texts.append(text)
            size += len(text)
        batch.facts.append(fact)
        size += _TRACE_CHARACTERS
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = TextBatch([], [], [], []), 0
    if batch.facts:
        yield batch


def identity(tree: Tree, run: RunIdeas | None, reasoning: bool) -> bytes:
    """Returns a hash that exact duplicates share. Call ids and the spelling of arguments do not count."""
    messages = [
        (
            node.parent,
            node.role,
            node.name,
            text_of(node, reasoning),
            node.parts and _media(node),
            (reasoning and node.reasoning) or "",
            [(call.name, _decoded(call.arguments)) for call in node.tool_calls or ()],
            node.sampled,
            node.withdrawn,
            node.tools,
        )
        for node in tree.nodes
    ]
    ideas = run and [*_run_texts(run), *(idea["reward"] for idea in run.ideas.values())]
    return xxhash.xxh3_128_digest(_sorted_json((messages, tree.trace["tools"], ideas)))


def media_hash(tree: Tree) -> int:
    """Returns a hash of a trace's images and other attachments, which near copies must share."""
    media = [part for node in tree.nodes if node.parts for part in _media(node) or ()]
    return xxhash.xxh3_64_intdigest(_sorted_json(media))


def layered_texts(tree: Tree, run: RunIdeas | None, reasoning: bool) -> Iterator[tuple[Layer, str]]:
    """Yields the texts that near copies are compared by, each with its layer."""
    last_example = -1
    for at, node in enumerate(tree.nodes):
        if node.sampled:
            break
        if node.role == "assistant":
            last_example = at
    for at, node in enumerate(tree.nodes):
        if node.sampled and not node.withdrawn:
            layer = Layer.REPLIES
        else:
            layer = Layer.PREAMBLE if at <= last_example or node.role == "system" else Layer.DIALOGUE
        if node.content:
            yield layer, text_of(node, reasoning)
        if reasoning and node.reasoning:
            yield layer, node.reasoning
        for call in node.tool_calls or ():
            yield layer, " ".join([call.name, *_values(_decoded(call.arguments))])
    for place, text in _run_texts(run) if run else ():
        yield Layer.DIALOGUE if place == "task" else Layer.REPLIES, text


def input_text(tree: Tree, reasoning: bool) -> str:
    """Returns what near copies must share word for word: the user's turns, and the system prompt less its dates.

    Short replies may be alike by chance, so ahead of those the tool results count too.
    """
    reply_length = 0
    for node in tree.nodes:
        if node.sampled:
            reply_length += len(node.content or "") + len((reasoning and node.reasoning) or "")
            reply_length += sum(len(call.arguments) for call in node.tool_calls or ())
    has_long_reply = reply_length >= _LONG_REPLY_CHARACTERS
    texts = []
    for node in tree.nodes:
        if not node.content or node.role == "assistant" or (node.role == "tool" and has_long_reply):
            continue
        text = text_of(node, reasoning)
        texts.append(_without_dates(text) if node.role == "system" else text)
    return "\n".join(texts)


def placed_texts(tree: Tree, run: RunIdeas | None) -> Iterator[tuple[str, str]]:
    """Yields all text that a view can show, each with the name of its place."""
    for at, node in enumerate(tree.nodes):
        place = f"message {at}"
        if node.content:
            yield place, node.content
            # A tool's result is often JSON, in which an escape hides the start of the next word.
            if node.content[0] in '{["' and "\\" in node.content:
                yield place, " ".join(_values(_decoded(node.content)))
        if node.reasoning:
            yield place, node.reasoning
        for call in node.tool_calls or ():
            yield place, " ".join(_values(_decoded(call.arguments)))
    if tree.trace["task"]:
        yield "task", " ".join(_values(_decoded(tree.trace["task"])))
    if run:
        yield from _run_texts(run)


@lru_cache(64)
def _without_dates(system_prompt: str) -> str:
    """Replaces dates and times by one word. The search is slow, and most traces share a few system prompts."""
    return _DATE.sub("0", system_prompt)


def _run_texts(run: RunIdeas) -> Iterator[tuple[str, str]]:
    """Yields the task, ideas and findings of a run, each with the name of its place."""
    if run.run["task"]:
        yield "task", run.run["task"]
    for node_id, idea in run.ideas.items():
        texts = dict.fromkeys([run.wording(node_id), idea["hypothesis"], idea["insight"], idea["result"]])
        yield from ((f"idea {node_id}", text) for text in texts if text)
    if run.run["findings"]:
        yield "findings", " ".join(_values(_decoded(run.run["findings"])))


def _media(node: Message) -> list[Any] | None:
    """Returns the parts of a message that are not text, if it has any."""
    return [part for part in loads(node.parts or "[]") if type(part) is dict and part.get("type") != "text"] or None


def _decoded(text: str) -> Any:
    """Returns the value of JSON text, even if it was encoded twice. Other text is returned as it is."""
    try:
        value = loads(text)
        dumps(value)  # Refuses what is nested too deeply to walk.
    except BadRecord:
        return text
    return _decoded(value) if type(value) is str else value


def _values(value: Any) -> Iterator[str]:
    """Yields the strings and numbers inside a JSON value."""
    if type(value) is dict:
        value = [value[key] for key in sorted(value)]
    if type(value) is list:
        for item in value:
            yield from _values(item)
    elif value is not None:
        yield str(value)
