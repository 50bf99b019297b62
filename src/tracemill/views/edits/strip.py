"""`--strip` and `--max-tool-output`: take text out of the messages that the model did not write."""

import re
from collections.abc import Callable, Container
from typing import Any

from msgspec.structs import replace

from tracemill.folder.trees import Node
from tracemill.model.jsontext import dumps, loads
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import holds_media

_ANSI = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~]?)")
# What Claude Code and Codex put around their own notes. Summaries and slash commands are no such notes.
_TAGS = (
    "system-reminder|total_tokens|local-command-caveat|ide_opened_file|ide_selection|ide_diagnostics|"
    "environment_context|user_instructions|permissions instructions|skills_instructions|turn_aborted"
)
_REMINDER = re.compile(
    rf"^<({_TAGS})>(?:(?!<\1>).)*?</\1>\n*|\A# AGENTS\.md instructions[^\n]*\s*<INSTRUCTIONS>.*?</INSTRUCTIONS>\n*",
    re.DOTALL | re.MULTILINE,
)
_NO_ATTACHMENT = "[attachment removed]"
_WORD = re.compile(r"[\w+/=.~@:-]{0,512}", re.ASCII)
_KEY_BEGINS, _KEY_ENDS = "-----BEGIN ", "-----END "


def stripped(node: Node, kinds: Container[str], result_limit: int | None, ruler: Ruler) -> Node:
    """The very node if nothing changes."""
    if node.role == "assistant":
        return node
    if "ansi" in kinds:
        node = _with_text(node, lambda text: _ANSI.sub("", text))
    if "attachments" in kinds and holds_media(node.parts):
        text = "\n".join(part.get("text") or "" for part in filter(_is_text, loads(node.parts or "[]")))
        node = replace(node, content=text if text.strip() else _NO_ATTACHMENT, parts=None)
    if "reminders" in kinds:
        node = _with_text(node, reminders_removed)
    if result_limit and node.role == "tool":
        node = _with_text(node, lambda text: _shortened(text, result_limit, ruler))
    return node


def without_emptied(nodes: dict[int, Node], logged: dict[int, Node], whole: Callable[[Node], Node]) -> dict[int, Node]:
    """A message that held only reminders goes, unless a reply would be left with nothing to answer.

    It then stays as `whole` makes it of the logged one.
    """
    kept: dict[int, Node] = {}
    unanswered = False
    for node, following in zip(nodes, [*list(nodes)[1:], None], strict=True):
        message, before = nodes[node], logged[node]
        if message is not before and message.role != "tool" and not message.content and not message.parts:
            if unanswered or following is None or nodes[following].role != "assistant":
                continue
            message = whole(before)
        kept[node], unanswered = message, message.role in ("user", "tool")
    return kept


def reminders_removed(text: str) -> str:
    left, found = _REMINDER.subn("", text)
    return left.rstrip() if found else text


def _shortened(text: str, limit: int, ruler: Ruler) -> str:
    """It cuts through no word and no PEM block, since a release could not recognise half a secret."""
    if len(text.encode()) <= limit or len(starts := ruler.token_starts(text)) <= limit:
        return text
    half = max(0, limit - len(ruler.token_starts(_mark(len(text)))) - 1) // 2
    end, start = starts[half], starts[-half] if half else len(text)
    end -= _word_length(text[max(0, end - 512) : end][::-1])
    start += _word_length(text[start : start + 512])
    head, tail = text[:end], text[start:]
    if head.rfind(_KEY_BEGINS) > head.rfind(_KEY_ENDS):
        head = head[: head.rfind(_KEY_BEGINS)]
    if (closing := tail.find(_KEY_ENDS)) >= 0 and _KEY_BEGINS not in tail[:closing]:
        tail = tail[closing:]
    return min(text, head + _mark(len(text) - len(head) - len(tail)) + tail, key=len)


def _word_length(text: str) -> int:
    """0 for a run that goes on further than any secret."""
    length = _WORD.match(text).end()  # type: ignore[union-attr]
    return length if length < len(text) else 0


def _mark(characters: int) -> str:
    return f"\n[... {characters} characters cut ...]\n"


def _is_text(part: Any) -> bool:
    return type(part) is dict and part.get("type") == "text"


def _with_text(node: Node, edit: Callable[[str], str]) -> Node:
    parts = loads(node.parts) if node.parts else []
    if all(map(_is_text, parts)):
        text = edit(node.content or "")
        return node if text == (node.content or "") else replace(node, content=text, parts=None)
    edited = [part | {"text": edit(part["text"])} if _is_text(part) and part.get("text") else part for part in parts]
    return node if edited == parts else replace(node, content=edit(node.content or ""), parts=dumps(edited))
