"""The sft-tokens view: each branch as ids and labels."""

from collections.abc import Iterable, Iterator

import numpy as np

from tracemill.folder import shards
from tracemill.folder.schema.views import SftTokens
from tracemill.folder.trees import Branch
from tracemill.storage.blobs import Blob
from tracemill.views.chat_template import Fault, fitted
from tracemill.views.fitting import references_as_text
from tracemill.views.labels import IGNORED, labelled
from tracemill.views.sequences import Sequences
from tracemill.views.text import NO_PROMPT
from tracemill.views.trainer_json import message_dict, tool_dicts
from tracemill.views.view_input import LeftOut, ViewInput

_NO_TEMPLATE = "the template is missing: the tokenizer has none, and --chat-template gives none"


def sft_tokens(item: ViewInput) -> Iterator[SftTokens | LeftOut]:
    if not item.context.tokenizer.chat_template:
        # As a default view it must not fail a build that wants the tokenizer only for counting.
        yield LeftOut(_NO_TEMPLATE)
        return
    for branch in item.branches:
        yield from _branch_rows(item, branch)
    yield from item.incomplete_replies()


def _branch_rows(item: ViewInput, branch: Branch) -> Iterator[SftTokens | LeftOut]:
    nodes, tokenizer = item.tree.nodes, item.context.tokenizer
    logged = [references_as_text(message_dict(nodes[node], not item.options.no_reasoning)) for node in branch.path]
    template, messages = fitted(tokenizer, logged, tool_dicts(item.tree.tools_for(branch.path)) or [])
    places = (at for at, message in enumerate(messages) if message["role"] == "assistant")
    node_at = dict(zip(places, (node for node in branch.path if nodes[node].role == "assistant"), strict=False))
    if node_at.get(0) in branch.trained:
        yield LeftOut(NO_PROMPT)
    before = 0
    for text in Sequences(template, messages, [at for at, node in node_at.items() if at and node in branch.trained]):
        if isinstance(text, Fault):
            yield LeftOut(text.reason)
            continue
        ids, labels = labelled(tokenizer, text.text, text.spans)
        replies = [node_at[at] for at in text.replies]
        yield SftTokens(
            *item.ids,
            reward=item.reward(replies),
            branch=branch.number,
            nodes=replies,
            num_tokens=len(ids),
            input_ids=ids,
            labels=labels,
            attention_mask=np.ones_like(ids),
            repeated_tokens=min(before, int(np.argmax(labels != IGNORED))),
        )
        before = len(ids)


def repetition_warnings(files: Iterable[Blob]) -> list[str]:
    """For the view's files, if the template has at least doubled their tokens."""
    total = repeated = 0
    for group in (group for blob in files for group in shards.row_groups(blob, ["num_tokens", "repeated_tokens"])):
        total += int(group["num_tokens"].to_numpy().sum())
        repeated += int(group["repeated_tokens"].to_numpy().sum())
    if not repeated or 2 * repeated < total:
        return []
    return [
        f"the view sft-tokens has {total:,} tokens, {total / (total - repeated):.1f} times those of its conversations: "
        "the template rewrites earlier turns, so rows repeat their history. Give --chat-template one that does not, "
        "such as TRL's training version (for Qwen3, trl/chat_templates/qwen3_training.jinja)."
    ]
