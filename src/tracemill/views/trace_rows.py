"""Makes one trace's rows in one view, and accounts for the replies that no row trains.

A branch view is given each conversation of the trace: edited, cut before any media that the view cannot hold, and
fitted to `--max-tokens`. Any other view is given the trace alone.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any

from msgspec.structs import replace

from tracemill.folder.schema.views import Chat, Kto, Preference, Rl
from tracemill.model.columns import Row
from tracemill.model.conversation import Conversation
from tracemill.options.outputs import View
from tracemill.views.edits.editor import before_forged_turn, before_media, holds_forged_turn, without_reasoning
from tracemill.views.edits.grounding import Quotes
from tracemill.views.edits.overflow import Fitter
from tracemill.views.edits.stored import EditsWriter, row_key
from tracemill.views.edits.supply import row_tools, undeclared
from tracemill.views.images import ImageRuler, with_latest_images
from tracemill.views.reasons import LeftOut, Reason
from tracemill.views.registry import BRANCH_MAKERS, TRACE_MAKERS, Rows
from tracemill.views.rl import repeated_tokens
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import message_json
from tracemill.views.view_input import ShardContext, ViewInput

# The keys of `remarks`, which a build may warn of. The first counts traces that call tools which they do not declare.
# The others count characters: those of the rows, and those of the conversations that the rows were made from.
UNDECLARED, WRITTEN, DISTINCT = "undeclared", "written", "distinct"
# This one counts the tokens of `rl` that a tree would hold only once.
REPEATED = "repeated"


class RowMaker:
    """The maker of one view's rows for the traces of one shard."""

    def __init__(self, view: View, context: ShardContext, edits: EditsWriter | None) -> None:
        self._view, self._options, self._ruler = view, context.options, context.ruler
        if view.keeps_media:
            self._ruler = ImageRuler(context.ruler.tokenizer, context.images)
        self._toolset = context.supplies.toolset
        self._has_tokens = view.on_release == "retokenize"
        self._edits = edits if self._has_tokens else None
        # Only what a user asked for is warned of: the defaults leave nothing to do about it.
        self._counts_text = view.name == "sft" and self._options.rewrites
        self.remarks = Counter[str]()
        # The replies of the latest trace that no row trains, and why.
        self.lost: dict[int, str] = {}
        self._calls_undeclared = False

    def rows(self, trace: ViewInput) -> Rows:
        """Yields a trace's rows. Once they are all taken, `lost` is complete."""
        self.lost, self._calls_undeclared = {}, False
        if self._view.name in BRANCH_MAKERS:
            return self._branch_rows(trace)
        rows = [self._within_limit(self._unless_forged(row)) for row in TRACE_MAKERS[self._view.name](trace)]
        if self._view.name == "rl":
            self.remarks[REPEATED] += repeated_tokens([row for row in rows if isinstance(row, Rl)])
        return rows

    def _branch_rows(self, trace: ViewInput) -> Iterator[Row | LeftOut]:
        for conversation, lost in trace.to_label if self._view.name == "kto" else trace.edited:
            self.lost |= lost
            if conversation is None or not conversation.trained:
                yield LeftOut(next(iter(lost.values())))
                continue
            if not self._view.keeps_media:
                whole, conversation = conversation, before_media(conversation)
                yield from self._lose_each(whole.trained - conversation.trained, Reason.BEHIND_MEDIA)
            if self._view.keeps_media and self._options.max_images:
                for start in with_latest_images(conversation, self._options.max_images):
                    yield from self._conversation_rows(trace, start)
            elif conversation.trained:
                yield from self._conversation_rows(trace, conversation)
        for node in trace.incomplete_replies():
            yield from self._lose_each([node], trace.incomplete[node])
        if self._calls_undeclared:
            self.remarks[UNDECLARED] += 1
        if self._view.keeps_media:
            self.remarks.update(trace.context.images.take_remarks())

    def _conversation_rows(self, trace: ViewInput, conversation: Conversation) -> Iterator[Row | LeftOut]:
        texts = Counter[str]() if self._counts_text else None
        for piece in self._fitted(trace, conversation):
            if isinstance(piece, LeftOut):
                yield piece
                continue
            if not self._has_tokens and self._ruler.turn_tokens:
                whole, piece = piece, before_forged_turn(piece, self._ruler.turn_tokens)
                yield from self._lose_each(whole.trained - piece.trained, Reason.FORGED_TURN)
                if not piece.trained:
                    continue
            if piece.context_tools:
                piece = replace(piece, tools=row_tools(piece))
            for row in self._piece_rows(trace, piece):
                if texts is not None and not isinstance(row, LeftOut):
                    self._count_text(row, texts)
                yield row
        if texts:
            self.remarks[DISTINCT] += sum(map(len, texts.elements()))

    def _piece_rows(self, trace: ViewInput, piece: Conversation) -> Iterator[Row | LeftOut]:
        """Runs the view on a fitted conversation. The replies that it does not train are lost for its first reason."""
        trained: set[int] = set()
        reasons, keys = list[str](), list[int]()
        for made in BRANCH_MAKERS[self._view.name](trace, piece):
            row: Any = self._within_limit(made) if self._has_tokens else made
            if isinstance(row, LeftOut):
                reasons.append(row.reason)
            else:
                trained.update(_replies_of(row, piece))
                if self._edits and (row.edited or _differs_from_tables(trace, piece)):
                    keys.append(row_key(row.input_ids, row.nodes))
            yield row
        if keys and self._edits:
            self._edits.add(keys, piece)
        if reasons:
            self._lose(piece.trained - trained, reasons[0])
        if trained and self._options.tools_file and trace.columns["tool_calls"]:
            self._calls_undeclared |= bool(undeclared(piece.messages, piece.tools))

    def _fitted(self, trace: ViewInput, conversation: Conversation) -> Iterable[Conversation | LeftOut]:
        """Returns the pieces of a conversation that `--overflow` leaves."""
        limit, overflow = self._options.max_tokens, self._options.overflow
        if limit is None:
            return [conversation]
        if overflow == "drop" and self._has_tokens:
            return [self._start_worth_tokenizing(conversation, limit)]
        fitter = Fitter(conversation, trace.json(conversation), self._ruler, limit)
        if overflow == "drop":
            return [replace(conversation, room=fitter.room)]
        return [self._cut(conversation, fitter)] if overflow == "cut" else self._windows(conversation, fitter)

    def _cut(self, conversation: Conversation, fitter: Fitter) -> Conversation | LeftOut:
        """Returns the longest start that fits, unless it keeps too few of the replies."""
        start = conversation.start(fitter.room)
        if start.trained and len(start.trained) / len(conversation.trained) < self._options.min_kept:
            self._lose(conversation.trained, Reason.MIN_KEPT)
            return LeftOut(Reason.MIN_KEPT)
        self._lose(conversation.trained - start.trained, Reason.TOO_LONG)
        return start if start.trained else LeftOut(Reason.TOO_LONG)

    def _windows(self, conversation: Conversation, fitter: Fitter) -> Iterator[Conversation | LeftOut]:
        """Yields each window, and then a `LeftOut` for each reply that fits in none."""
        waiting = set(fitter.replies)
        for places, replies in fitter.windows(Quotes(conversation, self._toolset)):
            waiting.difference_update(replies)
            yield replace(conversation.select(places), trained=frozenset(conversation.path[at] for at in replies))
        for at in sorted(waiting):
            yield from self._lose_each([conversation.path[at]], fitter.why_in_no_window(at))

    def _start_worth_tokenizing(self, conversation: Conversation, limit: int) -> Conversation:
        """Cuts off the replies that cannot fit even without reasoning.

        Only the template knows how rows of tokens split, so the others are measured once they are made. The first
        reply that cannot fit stays too, since it may make the row before it too long.
        """
        bare = [message_json(without_reasoning(message)) for message in conversation.messages]
        fitter = Fitter(conversation, bare, Ruler(self._ruler.tokenizer, counts_hidden=False), limit)
        end = next((at + 1 for at in fitter.replies if at >= fitter.room), len(bare))
        start = conversation.start(end)
        self._lose(conversation.trained - start.trained, Reason.TOO_LONG)
        return start

    def _unless_forged(self, row: Row | LeftOut) -> Row | LeftOut:
        """Returns a row that cannot be cut short, or a `LeftOut` if one of its messages spells a turn token."""
        if hasattr(row, "prompt") and (turn_tokens := self._ruler.turn_tokens):
            columns = (getattr(row, name, ()) for name in ("prompt", "completion", "chosen", "rejected"))
            if holds_forged_turn(chain.from_iterable(columns), turn_tokens):
                return LeftOut(Reason.FORGED_TURN)
        return row

    def _within_limit(self, row: Row | LeftOut) -> Row | LeftOut:
        """Returns a finished row, or a `LeftOut` if it is longer than `--max-tokens`."""
        limit = self._options.max_tokens
        return LeftOut(Reason.TOO_LONG) if limit and self._length(row) > limit else row

    def _length(self, row: Any) -> int:
        if hasattr(row, "input_ids"):
            return len(row.input_ids)
        if not hasattr(row, "prompt"):
            return 0
        # The two sides of a pair are separate sequences, so only the longer one counts.
        sides = (row.chosen, row.rejected) if isinstance(row, Preference) else (getattr(row, "completion", []),)
        return max(self._ruler.length(row.prompt + side, getattr(row, "tools", None)) for side in sides)

    def _lose(self, replies: Iterable[int], reason: str) -> None:
        self.lost |= dict.fromkeys(replies, reason)

    def _lose_each(self, replies: Collection[int], reason: str) -> list[LeftOut]:
        """Notes these replies as lost, and returns a `LeftOut` for each."""
        self._lose(replies, reason)
        return [LeftOut(reason)] * len(replies)

    def _count_text(self, row: Any, distinct: Counter[str]) -> None:
        """Counts a row's characters, and adds its texts to those of its conversation."""
        texts = [*row.prompt, *row.completion, *(row.tools or ())]
        self.remarks[WRITTEN] += sum(map(len, texts))
        # A text that one row holds twice was said twice, and is no repetition.
        for text, count in Counter(texts).items():
            distinct[text] = max(distinct[text], count)


def _replies_of(row: Any, conversation: Conversation) -> Iterable[int]:
    """Returns the nodes that a row trains."""
    if isinstance(row, Chat):
        return conversation.trained
    return [row.node] if isinstance(row, Kto) else list(row.nodes)


def _differs_from_tables(trace: ViewInput, conversation: Conversation) -> bool:
    """Checks whether a conversation has inferred tools or hidden summaries, which count as no edit.

    A release could not render it again from the tables alone. Its first message must be as logged.
    """
    has_logged_tools = conversation.tools == trace.tree.tools_for(conversation.path)
    return not has_logged_tools or any(message.summarised for message in conversation.messages)
