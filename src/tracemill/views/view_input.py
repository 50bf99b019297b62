"""What a view is given for one trace."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import msgspec

from tracemill.folder import shards
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Branch, Node, Tree, without_replies
from tracemill.options import Options
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.views.edits.conversation import Conversation
from tracemill.views.edits.editor import Editor
from tracemill.views.edits.supply import Supplies
from tracemill.views.run_ideas import RunIdeas, load_run_ideas
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import message_json, tools_json

# In place of a reason: the trace is the worse side of a pair, and is counted with the better one.
COUNTED_WITH_CHOSEN = "counted with the chosen side"
DUPLICATE = "--dedup"


class TraceSelection(NamedTuple):
    advantage: float | None = None
    desirable: bool | None = None
    rejected_shard: int | None = None
    rejected_row: int | None = None
    task_reward: float | None = None
    task_rollouts: int | None = None
    copy_of: str | None = None


class Plan(msgspec.Struct):
    """For one shard. Each list has one value for each trace."""

    splits: list[str]
    # By view, why the trace is left out of it, or None.
    reasons: dict[str, list[str | None]]
    # The fields of `TraceSelection` that are set for any trace.
    fields: dict[str, list[Any]]

    def column(self, name: str) -> list[Any]:
        return self.fields.get(name) or [None] * len(self.splits)

    def selection(self, row: int) -> TraceSelection:
        return TraceSelection(**{name: values[row] for name, values in self.fields.items()})


decode_plan = msgspec.msgpack.Decoder(Plan).decode


TRACE_COLUMNS = (
    "trace_id",
    "content_id",
    "run_id",
    "group_id",
    "task_key",
    "reward",
    "tools",
    "step",
    "truncated",
    "temperature",
    "source",
    "replies",
    "tool_calls",
)
TOO_LONG = "--max-tokens"
BEHIND_MEDIA = "a reply follows an image or another attachment"


class LeftOut(NamedTuple):
    """Given by a view in place of a row that it could not make."""

    reason: str


class ShardContext:
    """The small tables of a shard, each read only if some view asks for it."""

    def __init__(self, shard: Shard, options: Options, supplies: Supplies | None = None) -> None:
        self.shard, self.options, self.supplies = shard, options, supplies or Supplies()
        # The worse sides of this shard's preference pairs, by the row of the better one.
        self.rejected: dict[int, Any] = {}

    @cached_property
    def ideas(self) -> dict[str, RunIdeas]:
        return load_run_ideas(self.shard, self.options)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.options)

    @cached_property
    def ruler(self) -> Ruler:
        return Ruler(self.tokenizer if self.options.tokenizer else None)

    @cached_property
    def editor(self) -> Editor:
        return Editor(self.shard, self.options, self.supplies, self.ruler)

    @cached_property
    def tasks(self) -> Any:
        return shards.read(self.shard, "traces", ["task"])["task"]

    @cached_property
    def call_lengths(self) -> dict[tuple[str, int], int]:
        calls = shards.read(self.shard, "calls", ["trace_id", "node", "input_tokens", "output_tokens"]).drop_null()
        return {(trace, node): a + b for trace, node, a, b in zip(*calls.to_pydict().values(), strict=True)}


class ViewInput:
    # How many of a branch's first messages fit within `--max-tokens`.
    room: float = math.inf

    def __init__(self, tree: Tree, selection: TraceSelection, context: ShardContext) -> None:
        self.tree, self.selection, self.context, self.options = tree, selection, context, context.options
        self.trace = tree.trace
        self.ids: tuple[str, str] = self.trace["trace_id"], self.trace["run_id"]
        self.ideas = context.ideas.get(self.trace["run_id"]) if "ideas" in context.shard else None
        self._json: dict[int, str] = {}
        # The last edited form of each message, with its JSON. Branches and views mostly edit it alike.
        self.edited_json: dict[int, tuple[Node, str]] = {}

    @cached_property
    def token_branches(self) -> list[Branch]:
        """For recorded tokens, which are what the model saw and wrote even where the logged text is not."""
        return self.tree.branches(self.ideas.picked_replies if self.ideas and self.trace["reward"] is None else None)

    @cached_property
    def incomplete(self) -> dict[int, str]:
        """The replies that stay out of the text views, and why."""
        return {} if self.options.train_incomplete else self.tree.incomplete()

    @cached_property
    def branches(self) -> list[Branch]:
        return without_replies(self.token_branches, self.incomplete)

    @cached_property
    def needs_edits(self) -> bool:
        """Whether its rows may differ from its logged messages. By default that holds for none that is plain text."""
        if self.options.rewrites or self.options.no_reasoning:
            return True
        return any(node.tool_calls or node.parts or node.summarised for node in self.tree.nodes)

    @cached_property
    def edited(self) -> list[tuple[Conversation | None, dict[int, str]]]:
        """What `Editor.edit` gives for each branch. All views share it."""
        return [self.context.editor.edit(self.tree, branch) for branch in self.branches]

    def incomplete_replies(self) -> list[LeftOut]:
        waiting = (branch.trained for branch in self.token_branches)
        return [LeftOut(self.incomplete[node]) for nodes in waiting for node in sorted(nodes & self.incomplete.keys())]

    def messages(self, nodes: Iterable[int]) -> list[str]:
        known, reasoning = self._json, not self.options.no_reasoning
        return [
            known[node] if node in known else known.setdefault(node, message_json(self.tree.nodes[node], reasoning))
            for node in nodes
        ]

    def tools(self, path: Sequence[int]) -> list[str] | None:
        return tools_json(self.tree.tools_for(path))

    def reward(self, replies: Iterable[int]) -> float | None:
        if self.trace["reward"] is not None or self.ideas is None:
            return cast(float | None, self.trace["reward"])
        rewards = self.ideas.reply_rewards
        return max((rewards[node] for node in replies if node in rewards), default=None)

    def recorded_length(self, path: Sequence[int]) -> int | None:
        """From the path's token ids, or else from the usage of the call that ends it."""
        masks, first = self.tree.batch.numbers("mask"), self.tree.first
        if masks.length(first + path[-1]):
            opening = next(first + node for node in path if masks.length(first + node))
            if not masks.at(opening)[0]:
                return sum([masks.length(first + node) for node in path])
        return self.context.call_lengths.get((self.trace["trace_id"], path[-1]))


class EditedInput(ViewInput):
    """Shows a view one conversation as if it were the whole trace, so that no view need know of edits."""

    def __init__(self, item: ViewInput, conversation: Conversation) -> None:
        super().__init__(_EditedTree(item.tree, conversation), item.selection, item.context)
        self._item, self.conversation = item, conversation
        self.token_branches = [Branch(conversation.branch, conversation.path, conversation.trained)]
        self.incomplete = {}

    def part(self, conversation: Conversation) -> "EditedInput":
        """For some of the same messages."""
        return EditedInput(self._item, conversation)

    def messages(self, nodes: Iterable[int]) -> list[str]:
        known, shown, texts = self._item.edited_json, self.conversation.nodes, []
        for node in nodes:
            if (last := known.get(node)) is None or last[0] != shown[node]:
                last = known[node] = shown[node], message_json(shown[node], not self.options.no_reasoning)
            texts.append(last[1])
        return texts

    @cached_property
    def _intact(self) -> int:
        return self.conversation.intact(self._item.tree)

    @cached_property
    def unedited(self) -> int:
        """How many of the first messages a row shows as the model saw them."""
        return min(self._intact, self.conversation.first_reasoning()) if self.options.no_reasoning else self._intact

    def recorded_length(self, path: Sequence[int]) -> int | None:
        return super().recorded_length(path) if len(path) <= self._intact else None


class _EditedTree(Tree):
    def __init__(self, tree: Tree, conversation: Conversation) -> None:
        super().__init__(tree.row, tree.trace, tree.batch, tree.first)
        # Views only look nodes up by number.
        self.nodes, self._tools = cast(list[Node], conversation.nodes), conversation.tools

    def tools_for(self, path: Sequence[int]) -> str | None:
        return self._tools
