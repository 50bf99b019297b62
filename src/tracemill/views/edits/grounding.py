"""Finds the text that replies quote from their context, so that no row teaches a model to guess it.

A *quote* is a piece of a trained reply that may have been copied: a line that an edit replaces, or any other line,
word or span in quotation marks that is too long to match by chance. It counts only if an earlier message holds it.
All of a conversation's quotes are searched for at once, so the work is linear in its length.
"""

import json
import re
from collections.abc import Container, Iterator
from functools import cached_property
from typing import Any

from ahocorasick_rs import AhoCorasick, Implementation

from tracemill.model.conversation import Conversation
from tracemill.model.message import Message
from tracemill.views.edits.toolset.harnesses import HARNESS_TOOLS
from tracemill.views.edits.toolset.patches import BEGIN
from tracemill.views.edits.toolset.vocabulary import Toolset
from tracemill.views.trainer_json import call_arguments

# The fewest characters in a quote: where an edit must match it, and anywhere else.
_SHORTEST_REPLACED, _SHORTEST = 4, 30
# Of a quote that no edit must match, only this many characters are looked for.
_LONGEST = 120
# The arguments in which an edit gives the text that it replaces.
_OLD_TEXT_KEYS = frozenset(
    [key for tool in HARNESS_TOOLS for key, meaning in tool.arguments.items() if meaning == "old"] + ["old", "old_text"]
)
_IN_QUOTATION_MARKS = re.compile(r"`([^`]*)`|\"([^\"]*)\"|(?<!\w)'([^']*)'")
_LONG_WORD = re.compile(rf"(?<![\w/.:@~+-])[\w/.:@~+-]{{{_SHORTEST},}}", re.ASCII)
# A row of dashes or brackets is no quote, unless an edit must match it.
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


class Quotes:
    """The quotes of a conversation's trained replies. It answers for that conversation and for any edit of it."""

    def __init__(self, conversation: Conversation, toolset: Toolset | None) -> None:
        self._conversation = conversation
        self._old_keys = _OLD_TEXT_KEYS | {toolset.arguments["edit"]["old"].name} if toolset else _OLD_TEXT_KEYS
        self._found: dict[str, dict[str, str]] = {}

    def lost(self, edited: Conversation, *originals: Conversation) -> list[int]:
        """Returns the replies that quote text which came before them in an original, and no longer does."""
        unseen = self._unseen(edited)
        if not unseen:
            return []
        unseen_before = [self._unseen(original) for original in originals]
        return [node for node in unseen if any(unseen[node] - each.get(node, set()) for each in unseen_before)]

    def sources(self, conversation: Conversation, given: Container[int] = ()) -> dict[int, list[int]]:
        """Returns, by the place of each reply, the places of a few late messages that hold all that it quotes.

        What the messages at the `given` places hold needs no other source.
        """
        sources: dict[int, list[int]] = {}
        if not self._of_reply:
            return sources
        # The latest place of each quote: in any message, and in one that the model did not write.
        latest, latest_shown, at_hand = dict[str, int](), dict[str, int](), set[str]()
        for at, (node, message) in enumerate(zip(conversation.path, conversation.messages, strict=True)):
            quotes = self._of_reply.get(node, {})
            wanted = {quote for quote in quotes if quote in latest and quote not in at_hand}
            # A long line tells its source best, and that mostly holds the short ones around it too.
            for quote in sorted(wanted, key=lambda quote: (-len(quote), quote)):
                if quote in wanted:
                    # An edit rests on the file as it was shown, more than on the model's own mention of it.
                    source = latest_shown.get(quote, latest[quote]) if quotes[quote] else latest[quote]
                    sources.setdefault(at, []).append(source)
                    held = self._held(conversation.messages[source])
                    wanted = {other for other in wanted if other not in held}
            held = self._held(message)
            latest.update(dict.fromkeys(held, at))
            if message.role != "assistant":
                latest_shown.update(dict.fromkeys(held, at))
            if at in given:
                at_hand.update(held)
        return sources

    def quoted_from(self, conversation: Conversation) -> dict[int, list[tuple[str, ...]]]:
        """Returns, by the place of each source, what each reply quotes from it, as the source spells it."""
        quoted: dict[int, list[tuple[str, ...]]] = {}
        for reply, sources in self.sources(conversation).items():
            quotes = self._of_reply[conversation.path[reply]]
            for source in sources:
                held = self._held(conversation.messages[source])
                quoted.setdefault(source, []).append(tuple(held[quote] for quote in quotes if quote in held))
        return quoted

    def _unseen(self, conversation: Conversation) -> dict[int, set[str]]:
        """Returns, by node, the quotes of each reply that no earlier message holds."""
        unseen, seen = dict[int, set[str]](), set[str]()
        if self._of_reply:
            for node, message in zip(conversation.path, conversation.messages, strict=True):
                if missing := {quote for quote in self._of_reply.get(node, ()) if quote not in seen}:
                    unseen[node] = missing
                seen.update(self._held(message))
        return unseen

    def _held(self, message: Message) -> dict[str, str]:
        """Returns the quotes in a message, each with its spelling there. Templates hide reasoning, so it holds none."""
        text = message.content or ""
        if message.tool_calls:
            text = "\n".join([text, *(call.arguments for call in message.tool_calls)])
        if text not in self._found:
            spellings = self._searcher.find_matches_as_strings(text, overlapping=True)
            self._found[text] = {quote: each for each in dict.fromkeys(spellings) for quote in self._spellings[each]}
        return self._found[text]

    @cached_property
    def _of_reply(self) -> dict[int, dict[str, bool]]:
        """By node, the quotes of each reply that has any, and whether an edit replaces each."""
        conversation = self._conversation
        replies = ((conversation.path[at], conversation.messages[at]) for at in conversation.trained_places())
        return {node: quotes for node, reply in replies if (quotes := self._quotes_of(reply))}

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        """The texts to search for, each with the quotes that it spells. Arguments, and some results, are JSON."""
        spellings: dict[str, list[str]] = {}
        for quote in dict.fromkeys(quote for quotes in self._of_reply.values() for quote in quotes):
            escaped = (json.dumps(quote, ensure_ascii=only_ascii)[1:-1] for only_ascii in (False, True))
            for spelling in dict.fromkeys([quote, *escaped]):
                spellings.setdefault(spelling, []).append(quote)
        return spellings

    @cached_property
    def _searcher(self) -> AhoCorasick:
        return AhoCorasick(list(self._spellings), store_patterns=True, implementation=Implementation.NoncontiguousNFA)

    def _quotes_of(self, reply: Message) -> dict[str, bool]:
        texts = [(reply.content or "", False), (reply.reasoning or "", False)]
        for call in reply.tool_calls or ():
            texts += self._texts_in(call_arguments(call), is_replaced=False)
        quotes: dict[str, bool] = {}
        for text, is_replaced in texts:
            for line in map(str.strip, text.split("\n")):
                if is_replaced and len(line) >= _SHORTEST_REPLACED:
                    quotes[line] = True
                elif len(line) >= _SHORTEST and _LETTER_OR_DIGIT.search(line):
                    for piece in _long_pieces(line):
                        quotes.setdefault(piece, False)
        return quotes

    def _texts_in(self, value: Any, is_replaced: bool) -> Iterator[tuple[str, bool]]:
        """Yields the texts in a call's arguments, and whether an edit replaces each."""
        if type(value) is dict:
            for key, item in value.items():
                yield from self._texts_in(item, key in self._old_keys)
        elif type(value) is list:
            for item in value:
                yield from self._texts_in(item, is_replaced)
        elif type(value) is str and BEGIN in value:
            for line in value.split("\n"):
                yield line.removeprefix("@@")[1:], line.startswith((" ", "-", "@@"))
        elif type(value) is str:
            yield value, is_replaced


def _long_pieces(line: str) -> Iterator[str]:
    """Yields a line, and its long words and spans in quotation marks."""
    words = (word.rstrip(".:") for word in _LONG_WORD.findall(line))
    spans = ("".join(groups).strip() for groups in _IN_QUOTATION_MARKS.findall(line))
    return (piece[:_LONGEST] for piece in (line, *words, *spans) if len(piece) >= _SHORTEST)
