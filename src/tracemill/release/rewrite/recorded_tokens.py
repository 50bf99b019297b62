"""Decides which recorded token ids may be published. They can spell more than the text that was logged with them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tracemill.folder.paths import table_path
from tracemill.folder.shards import Shard, read, row_groups
from tracemill.folder.trees import Tree, leaves, trace_batches, trees
from tracemill.model.message import Message
from tracemill.release.left_out import Omission
from tracemill.release.redaction.redactor import Redactor
from tracemill.release.review import Ledger
from tracemill.release.rewrite.tables import ID_COLUMNS, has_values
from tracemill.release.rewrite.tokens import EVERY_BRANCH, Taint

# White space, the pieces of a character that was cut, and a template's marks, such as <|im_end|> and <think>.
_MARKUP = re.compile(r"<[^<>\s]{1,40}>|[\s\ufffd]")
# A shorter text may turn up by chance in what a wrong tokenizer makes of the ids.
_TELLING_LENGTH = 12


class Withheld:
    """The nodes of one shard whose tokens stay private, and why."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.reasons: dict[str, dict[int, Omission]] = defaultdict(dict)

    def add(self, trace_id: str, nodes: Collection[int], reason: Omission) -> None:
        """Withholds the tokens of these nodes. A node keeps the first reason that it was given."""
        for node in sorted(nodes):
            self.reasons[trace_id].setdefault(node, reason)

    def reasons_for_rows(self, batch: pa.RecordBatch) -> list[Omission | None]:
        """Returns why each row of `rl` or `rl-tree` is withheld, or None."""
        ids = batch["trace_id"].to_pylist()
        if "branch" not in batch.schema.names:
            # A tree holds every branch of its trace.
            return [next(iter(self.reasons.get(trace, {}).values()), None) for trace in ids]
        affected = self.reasons.keys() & ids
        by_branch = self._reasons_by_branch({trace for trace in affected if EVERY_BRANCH not in self.reasons[trace]})
        found: list[Omission | None] = []
        for trace, branch in zip(ids, batch["branch"].to_pylist(), strict=True):
            if trace not in affected:
                found.append(None)
            elif EVERY_BRANCH in self.reasons[trace]:
                found.append(self.reasons[trace][EVERY_BRANCH])
            else:
                # A branch that the tree does not know cannot be shown to be clean.
                found.append(by_branch.get((trace, branch), Omission.SPELLS_A_FINDING))
        return found

    def _reasons_by_branch(self, among: Collection[str]) -> dict[tuple[str, int], Omission | None]:
        """Returns, by trace and branch number, the reason of the first withheld node on the branch."""
        if not among:
            return {}
        ids = read(self._shard, "traces", ["trace_id"])["trace_id"].to_pylist()
        found = {}
        for tree in trees(self._shard, ["trace_id"], [row for row, trace in enumerate(ids) if trace in among]):
            trace = tree.trace["trace_id"]
            withheld = self.reasons[trace]
            for branch in tree.branches():
                found[trace, branch.number] = next((withheld[node] for node in branch.path if node in withheld), None)
        return found


def traces_with_ids(shard: Shard) -> set[str]:
    """Returns the traces of a shard that have recorded token ids."""
    groups = row_groups(shard.get("messages"), ["trace_id", *ID_COLUMNS])
    batches = (batch for group in groups for batch in group.to_batches())
    return {trace for batch in batches for trace in batch["trace_id"].filter(has_values(batch, ID_COLUMNS)).to_pylist()}


def judge_by_logged_text(withheld: Withheld, taint: Taint, decoded: Collection[str]) -> None:
    """Withholds the tokens of text that needs redaction. `decoded` are the traces whose ids are searched as well."""
    for trace_id in taint.unchecked.difference(decoded):
        withheld.add(trace_id, [EVERY_BRANCH], Omission.NOT_LOGGED)
    for trace_id, nodes in taint.attachments.items():
        withheld.add(trace_id, nodes, Omission.BEHIND_AN_ATTACHMENT)
    for trace_id, nodes in taint.nodes.items():
        withheld.add(trace_id, nodes, Omission.SPELLS_A_FINDING)


def judge_by_decoding(
    withheld: Withheld,
    number: int,
    shard: Shard,
    among: Collection[str],
    tokenizer: Any,
    redactor: Redactor,
    ledger: Ledger,
) -> None:
    """Withholds the ids of these traces unless they decode to the logged replies, and to text with no finding."""
    vocabulary, first_row = len(tokenizer), 0
    for batch in trace_batches(shard, ["trace_id"]):
        ids, paths = batch.traces["trace_id"].to_pylist(), []
        for tree in batch.trees(np.flatnonzero([trace in among for trace in ids])):
            texts = _decoded_nodes(tree, tokenizer.backend_tokenizer, vocabulary)
            if texts is None:
                withheld.add(tree.trace["trace_id"], [EVERY_BRANCH], Omission.OTHER_TEXT)
            else:
                row = first_row + tree.first - int(batch.starts[0])
                paths += [(tree, path[-1], row, "".join(texts[node] for node in path)) for path in _paths(tree)]
        changes = redactor.redact(text for *_, text in paths)
        for tree, end, row, text in paths:
            if text in changes:
                withheld.add(trace := tree.trace["trace_id"], [end], Omission.SPELLS_A_FINDING)
                place = {"file": table_path("messages", number), "row": row + end, "column": "token_ids"}
                ledger.note(changes[text].findings, published=False, **place, trace_id=trace)
        first_row += int(batch.starts[-1] - batch.starts[0])


def _paths(tree: Tree) -> Iterator[list[int]]:
    """Yields the paths to search.

    A branch that ends in withdrawn turns is published without them, so it comes twice.
    """
    ends = {*leaves(tree.column("parent")), *(branch.path[-1] for branch in tree.branches())}
    return map(tree.path_to, sorted(ends))


def _decoded_nodes(tree: Tree, decoder: Any, vocabulary: int) -> list[str] | None:
    """Returns the text of each node's ids, or None unless the replies show that these are this tokenizer's ids."""
    token_ids, masks = tree.batch.numbers("token_ids"), tree.batch.numbers("mask")
    texts, is_proven = [], False
    for row, node in enumerate(tree.nodes, tree.first):
        ids, mask = token_ids.at(row), masks.at(row)
        # The decoder would pass over an id that it does not know.
        if len(ids) and (ids.min() < 0 or ids.max() >= vocabulary):
            return None
        texts.append(decoder.decode(ids.tolist(), skip_special_tokens=False))
        sampled = ids[mask] if len(mask) == len(ids) else ids
        if node.sampled and len(sampled):
            is_whole = len(sampled) == len(ids)
            spelled = texts[-1] if is_whole else decoder.decode(sampled.tolist(), skip_special_tokens=False)
            if (proof := _spells_reply(node, spelled)) is None:
                return None
            is_proven |= proof
    return texts if is_proven else None


def _spells_reply(reply: Message, spelled: str) -> bool | None:
    """Returns True if the decoded text surely is the reply, False if it is too short to tell, and None if it is not.

    A template puts its own words around reasoning and calls, and a log may hold only a summary of the reasoning.
    """
    bare = _MARKUP.sub("", spelled)
    lines = [_MARKUP.sub("", line) for line in (reply.content or "").splitlines()]
    names = [call.name for call in reply.tool_calls or ()]
    at = 0
    for line in lines:
        if (at := bare.find(line, at)) < 0:
            return None
    if not all(re.search(rf"(?<![A-Za-z]){re.escape(name)}(?![A-Za-z])", spelled) for name in names):
        return None
    reasoning = _MARKUP.sub("", reply.reasoning or "")
    matched = sum(map(len, lines)) + (len(reasoning) if reasoning in bare else 0)
    return bool(names) or matched >= _TELLING_LENGTH or 0 < matched == len(bare)
