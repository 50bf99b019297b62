"""Turns a branch into a conversation, and applies the edits that a build asks for, in their order."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from tracemill.adapters.malformed import is_malformed
from tracemill.folder import shards
from tracemill.folder.media import Media
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Branch, Tree
from tracemill.model.conversation import Conversation
from tracemill.model.jsontext import loads
from tracemill.model.message import Message
from tracemill.options import Options
from tracemill.views.edits.grounding import Quotes
from tracemill.views.edits.strip import Stripper
from tracemill.views.edits.supply import Supplies, completed_tools, undeclared, with_inferred_tools, with_system
from tracemill.views.edits.toolset.prompts import with_new_prompt
from tracemill.views.edits.toolset.rewrite import Rewriter
from tracemill.views.edits.transform import transformed
from tracemill.views.reasons import Reason
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import as_text, holds_media, text_of


class Edited(NamedTuple):
    """What the edits made of a branch."""

    # None if a transform left it out.
    conversation: Conversation | None
    # The replies that an edit took out of the loss, and why.
    lost: dict[int, str]


class Editor:
    """The edits of a build, for the traces of one shard."""

    def __init__(self, shard: Shard, options: Options, supplies: Supplies, ruler: Ruler, media: Media) -> None:
        self._media = media
        self._shard, self._options, self._supplies, self._ruler = shard, options, supplies, ruler
        self._masked_kinds = options.masked_kinds
        self._rewriter = Rewriter(supplies.toolset) if supplies.toolset else None
        # What the branches of the latest trace share: its stripped messages and its tools.
        self._tree: Tree | None = None
        self._stripper = Stripper(options, ruler)
        self._tools: _TraceTools | None = None

    def edit(self, tree: Tree, branch: Branch, masks: bool = True) -> Edited:
        """Applies every edit to a branch."""
        if tree is not self._tree:
            has_tools_to_add = self._supplies.tools or any(message.tool_calls for message in tree.nodes)
            self._tree, self._stripper = tree, Stripper(self._options, self._ruler)
            self._tools = _TraceTools(tree, self._supplies) if has_tools_to_add and self._options.adds_tools else None
        options = self._options
        logged = conversation = tree.conversation(branch)
        new_nodes = count(tree.size)

        lost: dict[int, str] = dict.fromkeys(self._masked(tree, logged), Reason.MASK) if masks else {}
        if self._rewriter:
            outcomes = tree.column("outcome")
            failed = {node for node in logged.path if outcomes[node] not in (None, "ok")}
            conversation, faults, foreign, old_tools = self._rewriter.rewrite(logged, failed, new_nodes)
            for node in sorted(branch.trained.difference(lost)):
                if masks and not self._masked_kinds.isdisjoint(faults.get(node, ())):
                    lost[node] = Reason.MASK
                elif node in foreign:
                    lost[node] = Reason.NO_COUNTERPART
        if lost:
            conversation = replace(conversation, trained=branch.trained.difference(lost))
        real = conversation = conversation_as_shown(conversation, options)

        if self._rewriter:
            conversation = with_new_prompt(conversation, old_tools, self._supplies.system, next(new_nodes))
        if self._rewriter or options.strip or options.max_tool_output:
            conversation, ungrounded = self._with_less_text(conversation, real)
            if masks and ungrounded:
                lost |= dict.fromkeys(ungrounded, Reason.UNGROUNDED)
                conversation = replace(conversation, trained=conversation.trained.difference(ungrounded))
        if self._supplies.system:
            conversation = with_system(conversation, self._supplies.system, next(new_nodes))
        if self._rewriter and options.adds_tools:
            tools = completed_tools(conversation.tools, self._supplies.tools, conversation.messages)
            conversation = replace(conversation, tools=tools)
        elif self._tools:
            conversation = replace(conversation, tools=self._tools.completed(conversation))
        # Inferred tools count as no edit, since the model must have had those that it called.
        unedited_tools = logged.tools, logged.tools if self._supplies.tools or self._rewriter else conversation.tools

        for hook in options.transform:
            returned = transformed(conversation, hook, self._trace_row(tree), new_nodes, self._media)
            if returned is None:
                return Edited(None, dict.fromkeys(sorted(branch.trained), Reason.TRANSFORM))
            conversation = conversation_as_shown(returned, options)
            lost = {node: lost.get(node, Reason.TRANSFORM) for node in sorted(branch.trained - returned.trained)}

        if conversation is not logged:
            intact = conversation.shared_start(logged) if conversation.tools in unedited_tools else 0
            conversation = replace(conversation, intact=intact)
        return Edited(conversation, lost)

    def _masked(self, tree: Tree, conversation: Conversation) -> Iterator[int]:
        """Yields the replies that have a call of a masked kind."""
        faults = tree.column("faults")
        for node in sorted(node for node in conversation.trained if faults[node]):
            kinds = set(faults[node])
            if "failed" not in kinds and self._fits_supplied_tools(tree.nodes[node], conversation.tools):
                kinds.discard("malformed")
            if kinds & self._masked_kinds:
                yield node

    def _fits_supplied_tools(self, reply: Message, logged: str | None) -> bool:
        """Checks that a reply calls a tool which the logged list lacks, and is sound once `--tools FILE` adds it."""
        if not (self._supplies.tools and logged and undeclared([reply], logged)):
            return False
        tools = completed_tools(logged, self._supplies.tools, [reply])
        return not any(is_malformed(call.name, call.arguments, tools) for call in reply.tool_calls or ())

    def _with_less_text(self, conversation: Conversation, real: Conversation) -> tuple[Conversation, list[int]]:
        """Applies `--strip` and `--max-tool-output`.

        Also returns the replies that quote text which the `real` conversation holds and the result lacks.
        """
        quotes = Quotes(real, self._supplies.toolset)
        stripped = self._stripper.strip(conversation)
        shortened = self._stripper.shorten(stripped, quotes)
        is_all_kept = set(map(id, shortened.messages)).issuperset(map(id, real.messages))
        return shortened, [] if is_all_kept else quotes.lost(shortened, real, stripped)

    def _trace_row(self, tree: Tree) -> Mapping[str, Any]:
        """Returns every column of a trace, as a hook gets it."""
        row: Mapping[str, Any] = self._traces.slice(tree.row, 1).to_pylist()[0]
        return row

    @cached_property
    def _traces(self) -> Any:
        return shards.read(self._shard, "traces")


class _TraceTools:
    """The tools that `--tools` gives the branches of one trace.

    They go by the calls of the whole trace: a model has the same tools after a compaction as before it.
    """

    def __init__(self, tree: Tree, supplies: Supplies) -> None:
        self._tree, self._supplied = tree, supplies.tools
        self._known: dict[tuple[str | None, frozenset[str]], str | None] = {}

    def completed(self, conversation: Conversation) -> str | None:
        """Returns a conversation's tools and those that it lacks."""
        logged = conversation.tools
        key = logged, frozenset(undeclared(conversation.messages, logged))
        if key not in self._known:
            if self._supplied:
                self._known[key] = completed_tools(logged, self._supplied, self._tree.nodes)
            else:
                examples = self._sound_replies.get(logged, [])
                self._known[key] = with_inferred_tools(logged, key[1] | undeclared(examples, logged), examples)
        return self._known[key]

    @cached_property
    def _sound_replies(self) -> dict[str | None, list[Message]]:
        """The messages with calls, by the tools that were logged for their root.

        One with a malformed call is left out. It would teach a schema its own mistake, or give every branch a tool
        that the model made up.
        """
        replies = defaultdict(list)
        logged_tools: list[str | None] = []
        for node, (message, faults) in enumerate(zip(self._tree.nodes, self._tree.column("faults"), strict=True)):
            parent = message.parent
            logged_tools.append(self._tree.tools_for([node]) if parent is None else logged_tools[parent])
            if message.tool_calls and "malformed" not in (faults or ()):
                replies[logged_tools[node]].append(message)
        return replies


def changes_plain_text(options: Options) -> bool:
    """Checks whether the edits can change or mask anything beyond what they do by default."""
    return options.rewrites or options.no_reasoning


def as_shown(message: Message, options: Options) -> Message:
    """Applies `--no-reasoning` to a message."""
    return without_reasoning(message) if options.no_reasoning else message


def conversation_as_shown(conversation: Conversation, options: Options) -> Conversation:
    """Applies `--no-reasoning` to a conversation."""
    if not options.no_reasoning:
        return conversation
    return conversation.with_messages(conversation.path, list(map(without_reasoning, conversation.messages)))


def without_reasoning(message: Message) -> Message:
    """Returns a message without its reasoning, or the very same one if it has none."""
    text = text_of(message, reasoning=False)
    if not message.reasoning and text == (message.content or ""):
        return message
    return replace(message, content=text, reasoning=None)


def before_forged_turn(conversation: Conversation, turn_tokens: re.Pattern[str]) -> Conversation:
    """Returns the start that spells no turn token. A trainer that is given text would take it for the real one."""
    for at, message in enumerate(conversation.messages):
        others = [message.reasoning or "", *(call.arguments for call in message.tool_calls or ())]
        if _forges_turn(message.role, message.content or "", others, turn_tokens):
            return conversation.start(at)
    return conversation


def holds_forged_turn(messages: Iterable[str], turn_tokens: re.Pattern[str]) -> bool:
    """Checks messages that are JSON text already, as `before_forged_turn` does a conversation."""
    for message in map(loads, filter(turn_tokens.search, messages)):
        content = as_text(message.pop("content"))
        if _forges_turn(message["role"], content, [as_text(message)], turn_tokens):
            return True
    return False


def _forges_turn(role: str, content: str, other_texts: list[str], turn_tokens: re.Pattern[str]) -> bool:
    found = turn_tokens.search(content)
    # Some logs keep the token on which a reply stopped.
    is_in_content = found and not (role == "assistant" and not content[found.end() :].strip())
    return bool(is_in_content) or any(map(turn_tokens.search, other_texts))


def before_media(conversation: Conversation) -> Conversation:
    """Returns the start that is all text. Chat templates for text render a message with parts as nothing."""
    for at, message in enumerate(conversation.messages):
        if message.parts and holds_media(message.parts):
            return conversation.start(at)
    return conversation
