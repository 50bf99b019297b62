"""Gathers what a view is given: one trace, what selection decided about it, and the rest of its shard."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple, cast

import msgspec
from msgspec.structs import replace

from tracemill.folder import shards
from tracemill.folder.media import Media
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Branch, Tree, without_replies
from tracemill.model.conversation import Conversation
from tracemill.model.media import excused_reasons
from tracemill.model.message import Message
from tracemill.options import Options
from tracemill.reading.tokenizer import stored_tokenizer
from tracemill.storage.blobs import Blob
from tracemill.views.edits.editor import Edited, Editor, as_shown
from tracemill.views.edits.supply import Supplies
from tracemill.views.images import Images
from tracemill.views.reasons import Reason
from tracemill.views.run_ideas import RunIdeas, load_run_ideas
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import message_json

# The columns of `traces` that views read.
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
    "phase",
    "model",
    "format",
    "source",
    "replies",
    "tool_calls",
)


class TraceSelection(NamedTuple):
    """What was decided about one trace by looking at all traces."""

    advantage: float | None = None
    # Its label in `kto`.
    desirable: bool | None = None
    # Where the worse side of its preference pair lies.
    rejected_shard: int | None = None
    rejected_row: int | None = None
    # The mean reward of its task, and how many rollouts the task has.
    task_reward: float | None = None
    task_rollouts: int | None = None
    # The trace that `--dedup` kept in its place.
    copy_of: str | None = None
    # The replies that `--verdicts` judges.
    good_replies: list[int] | None = None
    bad_replies: list[int] | None = None


class Plan(msgspec.Struct):
    """What selection decided about the traces of one shard. Each list has one value for each trace."""

    splits: list[str]
    # By view, why the trace is left out of it, or None.
    reasons: dict[str, list[str | None]]
    # The fields of `TraceSelection` that are set for any trace.
    fields: dict[str, list[Any]]

    def column(self, name: str) -> list[Any]:
        """Returns one field of `TraceSelection` for every trace."""
        return self.fields.get(name) or [None] * len(self.splits)

    def selection(self, row: int) -> TraceSelection:
        """Returns what was decided about the trace in this row."""
        return TraceSelection(**{name: values[row] for name, values in self.fields.items()})


decode_plan = msgspec.msgpack.Decoder(Plan).decode


class RejectedSide(NamedTuple):
    """The worse side of a preference pair."""

    # Its `TRACE_COLUMNS`.
    columns: dict[str, Any]
    conversations: list[Conversation]
    # Why some of its replies are not to be trained.
    reasons: list[str]


class ShardContext:
    """What the traces of a shard share. Each small table is read only if some view asks for it."""

    def __init__(
        self, shard: Shard, options: Options, supplies: Supplies, media: Media, tokenizer: Blob | None
    ) -> None:
        self.shard, self.options, self.supplies, self.media = shard, options, supplies, media.near(shard)
        self._stored_tokenizer = tokenizer
        # The worse sides of this shard's preference pairs, by the row of the better one.
        self.rejected: dict[int, RejectedSide] = {}

    @cached_property
    def ideas(self) -> dict[str, RunIdeas]:
        return load_run_ideas(self.shard, self.options)

    @cached_property
    def tokenizer(self) -> Any:
        return stored_tokenizer(self._stored_tokenizer) if self._stored_tokenizer else None

    @cached_property
    def ruler(self) -> Ruler:
        return Ruler(self.tokenizer)

    @cached_property
    def images(self) -> Images:
        return Images(self.media, self.options.tokenizer)

    @cached_property
    def editor(self) -> Editor:
        return Editor(self.shard, self.options, self.supplies, self.ruler, self.media)

    @cached_property
    def tasks(self) -> Any:
        """The column `traces.task`."""
        return shards.read(self.shard, "traces", ["task"])["task"]

    @cached_property
    def places(self) -> list[dict[str, Any]]:
        """The `path` and `line` of each trace."""
        return list(shards.rows(self.shard, "traces", ["path", "line"]))

    @cached_property
    def call_lengths(self) -> dict[tuple[str, int], int]:
        """The tokens that each call read and wrote, by trace id and node."""
        calls = shards.read(self.shard, "calls", ["trace_id", "node", "input_tokens", "output_tokens"]).drop_null()
        rows = zip(*calls.to_pydict().values(), strict=True)
        return {(trace_id, node): read + written for trace_id, node, read, written in rows}


def incomplete_in(tree: Tree, options: Options) -> dict[int, str]:
    """Returns the replies that these options keep out of the text views for being incomplete, and why."""
    if options.train_incomplete or not (found := tree.incomplete()):
        return {}
    excused = excused_reasons("attachments" in options.strip)
    return {node: reason for node, reason in found.items() if reason not in excused}


class ViewInput:
    """One trace. All views of a build share it, and so share its edits and the JSON of its messages."""

    def __init__(self, tree: Tree, selection: TraceSelection, context: ShardContext) -> None:
        self.tree, self.selection, self.context = tree, selection, context
        self.options = context.options
        # Its `TRACE_COLUMNS`.
        self.columns = tree.trace
        # The first two fields of every row.
        self.ids: tuple[str, str] = self.columns["trace_id"], self.columns["run_id"]
        # A run's rollouts did not propose its ideas. A folder of 0.2.0 has no `format`, nor a run with both.
        has_ideas = "ideas" in context.shard and self.columns["format"] in ("arbor", None)
        self.ideas = context.ideas.get(self.columns["run_id"]) if has_ideas else None
        self.bad_replies = frozenset(selection.bad_replies or ())
        # For each reply that has a verdict, whether it is good.
        self.verdicts = dict.fromkeys(selection.good_replies or (), True) | dict.fromkeys(self.bad_replies, False)
        # For each node, the form in which it was last written, and its JSON. Branches and views mostly edit it alike.
        self._json: dict[int, tuple[Message, str]] = {}

    @cached_property
    def _whole_branches(self) -> list[Branch]:
        """The branches with every reply that selection picked."""
        return self.tree.branches(self.ideas.picked_replies if self.ideas and self.columns["reward"] is None else None)

    @cached_property
    def token_branches(self) -> list[Branch]:
        """The branches with their incomplete replies. Recorded tokens are whole even where the logged text is not."""
        return without_replies(self._whole_branches, self.bad_replies)

    @cached_property
    def incomplete(self) -> dict[int, str]:
        """The replies that stay out of the text views, and why."""
        return incomplete_in(self.tree, self.options)

    @cached_property
    def branches(self) -> list[Branch]:
        """The branches that have a complete reply to train."""
        return without_replies(self._whole_branches, self.incomplete)

    @cached_property
    def edited(self) -> list[Edited]:
        """Each of `branches` after the edits. Verdicts come last, so that no hook can train a bad reply."""
        edited = [self.context.editor.edit(self.tree, branch) for branch in self.branches]
        return list(map(self._without_bad_replies, edited)) if self.bad_replies else edited

    @property
    def to_label(self) -> list[Edited]:
        """`edited` for a view that labels replies. It takes those with a verdict even if they are masked or bad."""
        return list(map(self._with_judged_replies, self.edited)) if self.verdicts else self.edited

    def _without_bad_replies(self, edited: Edited) -> Edited:
        conversation, lost = edited
        if conversation is None:
            return edited
        bad = conversation.trained & self.bad_replies
        lost = lost | dict.fromkeys(sorted(bad), Reason.BAD_REPLY)
        return Edited(replace(conversation, trained=conversation.trained - bad), lost)

    def _with_judged_replies(self, edited: Edited) -> Edited:
        conversation, lost = edited
        if conversation is None:
            return edited
        masked = {node for node, reason in lost.items() if reason in (Reason.MASK, Reason.BAD_REPLY)}
        judged = masked.intersection(self.verdicts, conversation.path)
        lost = {node: reason for node, reason in lost.items() if node not in judged}
        return Edited(replace(conversation, trained=conversation.trained | judged), lost)

    def incomplete_replies(self) -> list[int]:
        """Returns the replies that would be trained if they were complete."""
        if not self.incomplete:
            return []
        return [node for branch in self._whole_branches for node in sorted(branch.trained & self.incomplete.keys())]

    def json(self, conversation: Conversation, start: int = 0, end: int | None = None) -> list[str]:
        """Returns the JSON of a conversation's messages between two places."""
        return list(map(self._message_json, conversation.path[start:end], conversation.messages[start:end]))

    def logged_json(self, nodes: Iterable[int]) -> list[str]:
        """Returns the JSON of these messages, with no edit but `--no-reasoning`."""
        return [self._message_json(node, as_shown(self.tree.nodes[node], self.options)) for node in nodes]

    def reward(self, replies: Iterable[int]) -> float | None:
        """Returns the trace's reward or, if it has none, the best among the ideas that these replies proposed."""
        if self.columns["reward"] is not None or self.ideas is None:
            return cast(float | None, self.columns["reward"])
        rewards = self.ideas.reply_rewards
        return max((rewards[node] for node in replies if node in rewards), default=None)

    def recorded_length(self, conversation: Conversation, end: int) -> int | None:
        """Returns the length of the first `end` messages as the run recorded it, unless they were edited.

        It comes from their token ids, or else from the usage of the call that ends them.
        """
        if conversation.is_edited(end):
            return None
        masks, first, last = self.tree.batch.numbers("mask"), self.tree.first, conversation.path[end - 1]
        if masks.length(first + last):
            rows = [first + node for node in conversation.path[:end]]
            opening = next(row for row in rows if masks.length(row))
            # If the first token was sampled, the prompt's ids were not recorded.
            if not masks.at(opening)[0]:
                return sum(map(masks.length, rows))
        return self.context.call_lengths.get((self.columns["trace_id"], last))

    def _message_json(self, node: int, message: Message) -> str:
        known = self._json.get(node)
        if known is None or known[0] != message:
            known = self._json[node] = message, message_json(message)
        return known[1]
