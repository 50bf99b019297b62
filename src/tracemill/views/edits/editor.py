"""Apply the edits that a build asks for, in their order."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import count
from typing import Any

from msgspec.structs import replace

from tracemill.adapters.malformed import is_malformed
from tracemill.folder import shards
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Branch, Node, Tree
from tracemill.options import Options
from tracemill.views.edits import strip
from tracemill.views.edits.conversation import Conversation
from tracemill.views.edits.supply import Supplies, completed_tools, undeclared, with_system, with_tools
from tracemill.views.edits.transform import transformed
from tracemill.views.tokens.ruler import Ruler

MASK, TRANSFORM = "--mask", "--transform"


class Editor:
    """For the traces of one shard."""

    def __init__(self, shard: Shard, options: Options, supplies: Supplies, ruler: Ruler) -> None:
        self._shard, self._options, self.supplies, self._ruler = shard, options, supplies, ruler
        # What the branches of the last trace share: its stripped messages, and its tools before and after `--tools`.
        self._tree: Tree | None = None
        self._stripped: dict[int, Node] = {}
        self._tools: dict[tuple[str | None, frozenset[str]], str | None] = {}

    def edit(self, tree: Tree, branch: Branch, masks: bool = True) -> tuple[Conversation | None, dict[int, str]]:
        """The conversation, unless a transform leaves it out, and for each reply that left the loss, why."""
        options, conversation, lost = self._options, Conversation.of(tree, branch), {}
        if masks and options.masked_kinds:
            lost = dict.fromkeys(self._masked(tree, conversation), MASK)
            conversation = replace(conversation, trained=branch.trained.difference(lost))
        if tree is not self._tree:
            self._tree, self._stripped, self._tools = tree, {}, {}
        if options.strip or options.max_tool_output:
            conversation = self._strip(conversation)
        numbers = count(tree.size)
        if self.supplies.system:
            conversation = with_system(conversation, self.supplies.system, next(numbers))
        if options.adds_tools:
            conversation = with_tools(conversation, self._completed(tree, conversation), not self.supplies.tools)
        for hook in options.transform:
            after = transformed(conversation, hook, self._row(tree), not options.no_reasoning, numbers)
            gone = branch.trained - (after.trained if after else frozenset())
            if after is None:
                return None, dict.fromkeys(sorted(gone), TRANSFORM)
            after = replace(after, tools_inferred=conversation.tools_inferred and after.tools == conversation.tools)
            conversation, lost = after, {node: lost.get(node, TRANSFORM) for node in sorted(gone)}
        return conversation, lost

    def _masked(self, tree: Tree, conversation: Conversation) -> Iterator[int]:
        """Yields the replies that have a call of a masked kind."""
        faults, masked = tree.column("faults"), self._options.masked_kinds
        for node in sorted(node for node in conversation.trained if faults[node]):
            kinds = set(faults[node])
            if "failed" not in kinds and self._fits_supplied_tools(conversation.nodes[node], conversation.tools):
                kinds.discard("malformed")
            if kinds & masked:
                yield node

    def _fits_supplied_tools(self, reply: Node, logged: str | None) -> bool:
        """Whether a reply calls a tool that the logged list lacks, and is sound once `--tools FILE` has added it."""
        if not (self.supplies.tools and logged and undeclared([reply], logged)):
            return False
        tools = completed_tools(logged, self.supplies.tools, [reply])
        return not any(is_malformed(call["name"], call["arguments"], tools) for call in reply.tool_calls or ())

    def _completed(self, tree: Tree, conversation: Conversation) -> str | None:
        """Returns its tools and those that it lacks. A schema is inferred from the calls of the whole trace."""
        calling = [node for node in conversation.nodes.values() if node.tool_calls]
        key = conversation.tools, frozenset(undeclared(calling, conversation.tools))
        if key not in self._tools:
            # A malformed call would teach the schema its own mistake.
            faults = zip(tree.nodes, tree.column("faults"), strict=True)
            sound = [node for node, kinds in faults if node.tool_calls and "malformed" not in (kinds or ())]
            supplied = self.supplies.tools
            self._tools[key] = completed_tools(conversation.tools, supplied, tree.nodes if supplied else calling, sound)
        return self._tools[key]

    def _strip(self, conversation: Conversation) -> Conversation:
        kinds, logged = set[str](self._options.strip), conversation.nodes
        edit = partial(strip.stripped, result_limit=self._options.max_tool_output, ruler=self._ruler)
        self._stripped.update({number: edit(logged[number], kinds) for number in logged.keys() - self._stripped.keys()})
        nodes = {number: self._stripped[number] for number in logged}
        if "reminders" in kinds:
            nodes = strip.without_emptied(nodes, logged, lambda node: edit(node, kinds - {"reminders"}))
        return conversation.holding(nodes)

    def _row(self, tree: Tree) -> Mapping[str, Any]:
        row: Mapping[str, Any] = self._traces.slice(tree.row, 1).to_pylist()[0]
        return row

    @cached_property
    def _traces(self) -> Any:
        return shards.read(self._shard, "traces")
