"""One trace's rows in one view: edited, within the limit, and with an account of the replies that no row trains."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from tracemill.model.columns import Row
from tracemill.options.outputs import View, load
from tracemill.views.edits.conversation import Conversation
from tracemill.views.edits.overflow import Fitting
from tracemill.views.edits.stored import EditsWriter, row_key
from tracemill.views.edits.supply import undeclared
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import message_json
from tracemill.views.view_input import BEHIND_MEDIA, TOO_LONG, EditedInput, LeftOut, ShardContext, ViewInput

Rows = Iterable[Row | LeftOut]
# What a build may warn of: traces that call tools which they do not declare, and the characters of rows and of the
# conversations that they were made from.
UNDECLARED, WRITTEN, DISTINCT = "undeclared", "written", "distinct"


class RowMaker:
    """For one view of one shard."""

    def __init__(self, view: View, context: ShardContext, edits: EditsWriter | None) -> None:
        self._view, self._options, self._ruler = view, context.options, context.ruler
        self._maker: Callable[[ViewInput], Rows] = load(view.maker)
        self._has_tokens = view.on_release == "retokenize"
        self._edits = edits if self._has_tokens else None
        # Only what a user asked for is warned of: the defaults leave nothing to do about it.
        self._notes_text = view.name == "sft" and self._options.rewrites
        self.remarks = Counter[str]()
        # Of the last trace: for each reply that no row trains, why.
        self.lost: dict[int, str] = {}
        self._is_undeclared = False

    def rows(self, item: ViewInput) -> Rows:
        self.lost, self._is_undeclared = {}, False
        if not self._view.by_branch:
            return map(self._within_limit, self._maker(item)) if self._options.max_tokens else self._maker(item)
        if self._options.max_tokens or item.needs_edits:
            return self._edited(item)
        return self._noting(item, self._maker(item))

    def _edited(self, item: ViewInput) -> Iterator[Row | LeftOut]:
        for conversation, lost in item.edited:
            self.lost |= lost
            if conversation is None or not conversation.trained:
                yield LeftOut(next(iter(lost.values())))
                continue
            if not self._view.keeps_media:
                whole, conversation = conversation, conversation.before_media()
                behind = whole.trained - conversation.trained
                self.lost |= dict.fromkeys(behind, BEHIND_MEDIA)
                yield from [LeftOut(BEHIND_MEDIA)] * len(behind)
                if not conversation.trained:
                    continue
            texts = Counter[str]()
            for piece in self._fitted(EditedInput(item, conversation)):
                for row in [piece] if isinstance(piece, LeftOut) else self._noting(piece, self._marked(piece)):
                    if self._notes_text and not isinstance(row, LeftOut):
                        self._note_text(row, texts)
                    yield row
            self.remarks[DISTINCT] += sum(map(len, texts.elements()))
        yield from self._noting(item, item.incomplete_replies(), made_rows=False)

    def _fitted(self, whole: EditedInput) -> Iterator[EditedInput | LeftOut]:
        options, conversation, path = self._options, whole.conversation, whole.conversation.path
        if options.max_tokens is None:
            yield whole
            return
        if options.overflow == "drop" and self._has_tokens:
            yield self._hopeful(whole, options.max_tokens)
            return
        fitting = Fitting(conversation, whole.messages(path), self._ruler, options.max_tokens)
        if options.overflow == "drop":
            whole.room = fitting.room
            yield whole
            return
        windows = fitting.windows()
        if options.overflow == "cut":
            kept = [at for at in fitting.replies if at < fitting.room]
            if kept and len(kept) / len(fitting.replies) < options.min_kept:
                self.lost |= dict.fromkeys(conversation.trained, "--min-kept")
                yield LeftOut("--min-kept")
                return
            windows = iter([(range(fitting.room), kept)] if kept else [])
        waiting = set(conversation.trained)
        for places, replies in windows:
            nodes = {path[at]: conversation.nodes[path[at]] for at in places}
            trained = frozenset(path[at] for at in replies)
            waiting -= trained
            yield whole.part(replace(conversation.holding(nodes), trained=trained))
        self.lost |= dict.fromkeys(waiting, TOO_LONG)
        if options.overflow == "window":
            yield from [LeftOut(TOO_LONG)] * len(waiting)
        elif waiting == conversation.trained:
            yield LeftOut(TOO_LONG)

    def _hopeful(self, whole: EditedInput, limit: int) -> EditedInput:
        """Only the template knows how rows of tokens split. Replies that cannot fit even without reasoning go now.

        The first of them stays, since it may make the row before it too long.
        """
        conversation, path = whole.conversation, whole.conversation.path
        bare = [message_json(conversation.nodes[node], reasoning=False) for node in path]
        fitting = Fitting(conversation, bare, Ruler(self._ruler.tokenizer, counts_hidden=False), limit)
        end = next((at + 1 for at in fitting.replies if at >= fitting.room), len(path))
        self.lost |= dict.fromkeys(conversation.trained.intersection(path[end:]), TOO_LONG)
        return whole.part(conversation.holding({node: conversation.nodes[node] for node in path[:end]}))

    def _marked(self, piece: EditedInput) -> Iterator[Row | LeftOut]:
        keys, conversation = [], piece.conversation
        for row in self._maker(piece):
            row = self._within_limit(row) if self._has_tokens and self._options.max_tokens else row
            if not isinstance(row, LeftOut):
                keys += self._mark(row, piece, conversation)
            yield row
        if keys and self._edits:
            self._edits.add(keys, conversation)

    def _mark(self, row: Any, piece: EditedInput, conversation: Conversation) -> list[int]:
        path = conversation.path
        end = len(path) if hasattr(row, "messages") else path.index(_replies(row, piece)[-1]) + 1
        row.edited = end > piece.unedited
        if not self._edits:
            return []
        # A release cannot render any of these again from the tables alone.
        differs = row.edited or conversation.tools_inferred or any(n.summarised for n in conversation.nodes.values())
        return [row_key(row.input_ids, row.nodes)] if differs else []

    def _noting(self, item: ViewInput, rows: Rows, made_rows: bool = True) -> Iterator[Row | LeftOut]:
        trained, reason = set[int](), None
        for row in rows:
            if isinstance(row, LeftOut):
                reason = reason or row.reason
            else:
                trained.update(_replies(row, item))
            yield row
        if reason:
            for branch in item.token_branches:
                missing = branch.trained - trained if made_rows else branch.trained & item.incomplete.keys()
                self.lost |= {node: item.incomplete.get(node, reason) for node in missing}
        if trained and self._options.tools_file and item.trace["tool_calls"] and not self._is_undeclared:
            nodes, tools = item.tree.nodes, item.tree.tools_for
            self._is_undeclared = any(undeclared((nodes[n] for n in b.path), tools(b.path)) for b in item.branches)
            self.remarks[UNDECLARED] += self._is_undeclared

    def _note_text(self, row: Any, seen: Counter[str]) -> None:
        """A text that one row holds twice was said twice, and is no repetition."""
        texts = [*row.prompt, *row.completion, *(row.tools or ())]
        self.remarks[WRITTEN] += sum(map(len, texts))
        for text, count in Counter(texts).items():
            seen[text] = max(seen[text], count)

    def _within_limit(self, row: Any) -> Row | LeftOut:
        """The two sides of a pair are separate sequences, so only the longer one counts."""
        if hasattr(row, "input_ids"):
            length = len(row.input_ids)
        elif hasattr(row, "prompt"):
            sides = (row.chosen, row.rejected) if hasattr(row, "chosen") else (getattr(row, "completion", []),)
            length = max(self._ruler.length(row.prompt + side, getattr(row, "tools", None)) for side in sides)
        else:
            length = 0
        return LeftOut(TOO_LONG) if length > (self._options.max_tokens or length) else row


def _replies(row: Any, item: ViewInput) -> Any:
    """The nodes that a row trains."""
    if hasattr(row, "messages"):
        return next(branch.trained for branch in item.branches if branch.number == row.branch)
    return row.nodes if hasattr(row, "nodes") else [row.node]
