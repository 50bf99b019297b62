"""The sft-tokens view: each branch as ids and labels."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np

from tracemill.folder import shards
from tracemill.folder.schema.views import SftTokens
from tracemill.folder.trees import Branch
from tracemill.storage.blobs import Blob
from tracemill.views.text import NO_PROMPT
from tracemill.views.tokens.templates import Fault, Sequences, fitted
from tracemill.views.trainer_json import message_dict, references_as_text, tool_dicts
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


IGNORED = -100
# A text is tokenized in pieces of about this many characters, which is quicker and uses every core.
PIECE = 2000


def labelled(tokenizer: Any, text: str, spans: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and the labels for these spans of characters."""
    cuts, cut_before = [0], _cutting_tokens(tokenizer)
    while cut_before and (found := cut_before.search(text, cuts[-1] + PIECE)):
        cuts.append(found.start())
    pieces = [text[start:end] for start, end in pairwise([*cuts, len(text)])]
    encodings = tokenizer.backend_tokenizer.encode_batch(pieces, add_special_tokens=False)
    firsts = np.cumsum([0, *map(len, encodings)]).tolist()
    ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32, firsts[-1])

    def locate(character: int) -> tuple[int, int]:
        """How many tokens start before a character, and where the last of them ends."""
        piece = max(0, bisect_left(cuts, character) - 1)
        offsets = encodings[piece].token_to_chars
        count = bisect_left(range(len(encodings[piece])), (character - cuts[piece],), key=offsets)
        return firsts[piece] + count, cuts[piece] + (offsets(count - 1)[1] if count else 0)

    labels = np.full_like(ids, IGNORED)
    for start, end in spans:
        (first, reach), (last, _) = locate(start), locate(end)
        # A prompt that ends in a space loses it to the reply's first word, which must be trained all the same.
        first -= bool(text[start:reach].strip())
        labels[first:last] = ids[first:last]
    return ids, labels


@lru_cache(2)
def _cutting_tokens(tokenizer: Any) -> re.Pattern[str] | None:
    """Control tokens at which the tokenizer itself cuts a text, whatever stands before them."""
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
    tails = "\0".join(token.content[1:] for token in added)
    safe = [
        re.escape(token.content)
        for token in added
        if token.special and not (token.normalized or token.lstrip or token.single_word or token.content in tails)
    ]
    return re.compile("|".join(safe)) if safe and not tokenizer.backend_tokenizer.encode_special_tokens else None
