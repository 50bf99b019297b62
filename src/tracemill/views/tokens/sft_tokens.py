"""Makes the sft-tokens view: renders each conversation, tokenizes it, and labels the tokens of its replies."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tracemill.folder import shards
from tracemill.folder.schema.views import SftTokens
from tracemill.model.conversation import Conversation
from tracemill.storage.blobs import Blob
from tracemill.views.reasons import LeftOut, Reason
from tracemill.views.tokens.dialects import fitted
from tracemill.views.tokens.encoder import IGNORED, encoder_of
from tracemill.views.tokens.sequences import Sequences
from tracemill.views.tokens.templates import Fault
from tracemill.views.trainer_json import message_dict, references_as_text, tool_dicts
from tracemill.views.view_input import ViewInput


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
            yield Tokenized(
                [trained[at] for at in text.replies], *encoder_of(tokenizer).labelled(text.text, text.spans)
            )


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
