"""What of a trace is compared: with other traces, and with benchmarks."""

from collections.abc import Iterator
from typing import Any

import msgspec
import xxhash

from tracemill.errors import BadRecord
from tracemill.folder.trees import Node, Tree
from tracemill.model.jsontext import dumps, loads
from tracemill.pipeline.select.sketches import Layer
from tracemill.views.run_ideas import RunIdeas
from tracemill.views.trainer_json import text_of

_sorted_json = msgspec.json.Encoder(order="sorted", enc_hook=str).encode


def identity(tree: Tree, run: RunIdeas | None, reasoning: bool) -> bytes:
    """Equal for exact duplicates. Call ids are random and the spelling of arguments is lost in training."""
    messages = [
        (
            node.parent,
            node.role,
            node.name,
            text_of(node, reasoning),
            node.parts and _media(node),
            (reasoning and node.reasoning) or "",
            [(call["name"], _decoded(call["arguments"])) for call in node.tool_calls or ()],
            node.sampled,
            node.withdrawn,
            node.tools,
        )
        for node in tree.nodes
    ]
    ideas = run and [*_run_texts(run), *(idea["reward"] for idea in run.ideas.values())]
    return xxhash.xxh3_128_digest(_sorted_json((messages, tree.trace["tools"], ideas)))


def media_hash(tree: Tree) -> int:
    """Words say nothing of images, so traces are near only if these are the same."""
    return xxhash.xxh3_64_intdigest(
        _sorted_json([part for node in tree.nodes if node.parts for part in _media(node) or ()])
    )


def layered_texts(tree: Tree, run: RunIdeas | None, reasoning: bool) -> Iterator[tuple[Layer, str]]:
    """The preamble is the system prompt, and the turns up to the last example before the first reply."""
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
            yield layer, " ".join([call["name"], *_values(_decoded(call["arguments"]))])
    for place, text in _run_texts(run) if run else ():
        yield Layer.DIALOGUE if place == "task" else Layer.REPLIES, text


def placed_texts(tree: Tree, run: RunIdeas | None) -> Iterator[tuple[str, str]]:
    """All text that a view can show, each with the name of its place."""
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
            yield place, " ".join(_values(_decoded(call["arguments"])))
    if tree.trace["task"]:
        yield "task", " ".join(_values(_decoded(tree.trace["task"])))
    if run:
        yield from _run_texts(run)


def _run_texts(run: RunIdeas) -> Iterator[tuple[str, str]]:
    if run.run["task"]:
        yield "task", run.run["task"]
    for node_id, idea in run.ideas.items():
        texts = dict.fromkeys([run.wording(node_id), idea["hypothesis"], idea["insight"], idea["result"]])
        yield from ((f"idea {node_id}", text) for text in texts if text)
    if run.run["findings"]:
        yield "findings", " ".join(_values(_decoded(run.run["findings"])))


def _media(node: Node) -> list[Any] | None:
    return [part for part in loads(node.parts or "[]") if type(part) is dict and part.get("type") != "text"] or None


def _decoded(text: str) -> Any:
    """JSON text as its value, even if it was encoded twice. Other text stays as it is."""
    try:
        value = loads(text)
        dumps(value)  # Refuses what is nested too deeply to walk.
    except BadRecord:
        return text
    return _decoded(value) if type(value) is str else value


def _values(value: Any) -> Iterator[str]:
    if type(value) is dict:
        value = [value[key] for key in sorted(value)]
    if type(value) is list:
        for item in value:
            yield from _values(item)
    elif value is not None:
        yield str(value)
