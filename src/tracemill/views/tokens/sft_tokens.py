"""Makes the sft-tokens view: renders each conversation, tokenizes it, and labels the tokens of its replies."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from tracemill.folder import shards
from tracemill.folder.schema.views import SftTokens
from tracemill.model.conversation import Conversation
from tracemill.storage.blobs import Blob
from tracemill.views.reasons import LeftOut, Reason
from tracemill.views.tokens.templates import Fault, Sequences, fitted
from tracemill.views.trainer_json import message_dict, references_as_text, tool_dicts
from tracemill.views.view_input import ViewInput

# The label of a token that is not trained.
IGNORED = -100
# A text is tokenized in pieces of about this many characters, which is quicker and uses every core.
PIECE = 2000


class Tokenized(NamedTuple):
    """One sequence of tokens, and the replies that it trains."""

    nodes: list[int]
    input_ids: np.ndarray
    labels: np.ndarray

    def row(
        self, trace_id: str, run_id: str, reward: float | None, branch: int, repeated_tokens: int, edited: bool
    ) -> SftTokens:
        """Returns the row of these tokens, given the columns that do not follow from them."""
        return SftTokens(
            trace_id=trace_id,
            run_id=run_id,
            reward=reward,
            branch=branch,
            nodes=self.nodes,
            num_tokens=len(self.input_ids),
            input_ids=self.input_ids,
            labels=self.labels,
            attention_mask=np.ones_like(self.input_ids),
            repeated_tokens=repeated_tokens,
            edited=edited,
        )


def sft_tokens(trace: ViewInput, conversation: Conversation) -> Iterator[SftTokens | LeftOut]:
    """Yields a row for each sequence that the template makes of a conversation."""
    places = {node: at for at, node in enumerate(conversation.path)}
    length_before = 0
    for tokens in tokenized(conversation, trace.context.tokenizer):
        if isinstance(tokens, LeftOut):
            yield tokens
            continue
        first_trained = int(np.argmax(tokens.labels != IGNORED))
        yield tokens.row(
            *trace.ids,
            reward=trace.reward(tokens.nodes),
            branch=conversation.branch,
            repeated_tokens=min(length_before, first_trained),
            edited=conversation.is_edited(places[tokens.nodes[-1]] + 1),
        )
        length_before = len(tokens.input_ids)


def tokenized(conversation: Conversation, tokenizer: Any) -> Iterator[Tokenized | LeftOut]:
    """Yields a conversation's sequences, and a `LeftOut` for each reply that is in none."""
    if not tokenizer.chat_template:
        # As a default view it must not fail a build that wants the tokenizer only for counting.
        yield LeftOut(Reason.NO_TEMPLATE)
        return
    written = [references_as_text(message_dict(message)) for message in conversation.messages]
    template, messages = fitted(tokenizer, written, tool_dicts(conversation.tools) or [])
    # Fitting may join other messages, but it keeps the assistant's as they are.
    places = (at for at, message in enumerate(messages) if message["role"] == "assistant")
    nodes = (node for node, message in zip(conversation.path, written, strict=True) if message["role"] == "assistant")
    trained = {at: node for at, node in zip(places, nodes, strict=True) if node in conversation.trained}
    if 0 in trained:
        del trained[0]
        yield LeftOut(Reason.NO_PROMPT)
    for text in Sequences(template, messages, list(trained)):
        if isinstance(text, Fault):
            yield LeftOut(text.reason)
        else:
            yield Tokenized([trained[at] for at in text.replies], *labelled(tokenizer, text.text, text.spans))


def labelled(tokenizer: Any, text: str, spans: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids of a text, and labels that train these spans of characters."""
    cuts, cut_before = [0], _cutting_tokens(tokenizer)
    while cut_before and (found := cut_before.search(text, cuts[-1] + PIECE)):
        cuts.append(found.start())
    pieces = [text[start:end] for start, end in pairwise([*cuts, len(text)])]
    encodings = tokenizer.backend_tokenizer.encode_batch(pieces, add_special_tokens=False)
    firsts = np.cumsum([0, *map(len, encodings)]).tolist()
    ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32, firsts[-1])

    def locate(character: int) -> tuple[int, int]:
        """Returns how many tokens start before a character, and where the last of them ends."""
        piece = max(0, bisect_left(cuts, character) - 1)
        offsets = encodings[piece].token_to_chars
        count = bisect_left(range(len(encodings[piece])), (character - cuts[piece],), key=offsets)
        return firsts[piece] + count, cuts[piece] + (offsets(count - 1)[1] if count else 0)

    labels = np.full_like(ids, IGNORED)
    for start, end in spans:
        first, reach = locate(start)
        last, _ = locate(end)
        # A prompt that ends in a space loses it to the reply's first word, which must be trained all the same.
        if text[start:reach].strip():
            first -= 1
        labels[first:last] = ids[first:last]
    return ids, labels


@lru_cache(2)
def _cutting_tokens(tokenizer: Any) -> re.Pattern[str] | None:
    """Returns a pattern for the control tokens at which the tokenizer cuts a text, whatever stands before them."""
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
    tails = "\0".join(token.content[1:] for token in added)
    safe = [
        re.escape(token.content)
        for token in added
        if token.special and not (token.normalized or token.lstrip or token.single_word or token.content in tails)
    ]
    return re.compile("|".join(safe)) if safe and not tokenizer.backend_tokenizer.encode_special_tokens else None


def repetition_warnings(files: Iterable[Blob]) -> list[str]:
    """Returns a warning if the template has at least doubled the tokens in the view's files."""
    total = repeated = 0
    for blob in files:
        for group in shards.row_groups(blob, ["num_tokens", "repeated_tokens"]):
            total += int(group["num_tokens"].to_numpy().sum())
            repeated += int(group["repeated_tokens"].to_numpy().sum())
    if not repeated or 2 * repeated < total:
        return []
    return [
        f"the view sft-tokens has {total:,} tokens, {total / (total - repeated):.1f} times those of its conversations: "
        "the template rewrites earlier turns, so rows repeat their history. Give --chat-template one that does not, "
        "such as TRL's training version (for Qwen3, trl/chat_templates/qwen3_training.jinja)."
    ]
