"""Tell whether two traces were given the same input.

Similarity cannot: under a long template, two different inputs are as alike as two copies. So near copies must have
the same input, word for word. Only long replies, which would not be alike by chance, excuse a word or two.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np
import xxhash

from tracemill.folder.trees import Tree
from tracemill.pipeline.select.words import MULTIPLIER, mixed, words_of
from tracemill.views.trainer_json import text_of

_BINS = 128
# `wording` is a hash of the words in order, and `counts` holds how many fall into each bin, modulo 256.
FINGERPRINT = np.dtype([("wording", "<u8"), ("has_long_reply", "?"), ("counts", "i1", _BINS)])

_LONG_REPLY_CHARACTERS = 250
# A word that was replaced counts twice.
_MOST_CHANGED_WORDS = 2
_NUMBER = re.compile("[0-9][0-9]*")
_DATE_WORD = re.compile(
    r"\d+(?:st|nd|rd|th)?|\b(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|Mon|Tue|Wed|Thu|Fri|Sat|Sun|[AP]M"
    r"|Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:tember)?|Oct(?:ober)?"
    r"|Nov(?:ember)?|Dec(?:ember)?)\b"
)


class Input(NamedTuple):
    text: str
    # A hash of the numbers in the user's turns. Another number makes another question, whatever the reply.
    numbers: int
    has_long_reply: bool


def input_of(tree: Tree, reasoning: bool) -> Input:
    """Returns the user's turns, the system prompt less its dates and, if the replies are short, the tool results."""
    length = 0
    for node in tree.nodes:
        if node.sampled:
            length += len(node.content or "") + len((reasoning and node.reasoning) or "")
            length += sum(len(call["arguments"]) for call in node.tool_calls or ())
    has_long_reply = length >= _LONG_REPLY_CHARACTERS
    texts, numbers = [], []
    for node in tree.nodes:
        if not node.content or node.role == "assistant" or (node.role == "tool" and has_long_reply):
            continue
        text = text_of(node, reasoning)
        texts.append(_without_dates(text) if node.role == "system" else text)
        if node.role == "user":
            numbers += _NUMBER.findall(text)
    return Input("\n".join(texts), xxhash.xxh3_64_intdigest(" ".join(numbers).encode()), has_long_reply)


@lru_cache(64)
def _without_dates(system_prompt: str) -> str:
    """Most traces share a few system prompts, and this search is slow."""
    return _DATE_WORD.sub("0", system_prompt)


def fingerprints_of(inputs: Sequence[Input]) -> np.ndarray:
    """Returns a `FINGERPRINT` for each input. Case and spacing do not count."""
    words = words_of([each.text for each in inputs], punctuation=True)
    owners = np.repeat(np.arange(len(inputs)), words.counts)
    places = np.arange(len(owners)) - (np.cumsum(words.counts) - words.counts)[owners]
    wordings = np.zeros(len(inputs), np.uint64)
    np.add.at(wordings, owners, mixed(words.hashes + places.astype(np.uint64) * MULTIPLIER))
    bins = owners * _BINS + (words.hashes % _BINS).view(np.int64)

    found = np.zeros(len(inputs), FINGERPRINT)
    found["wording"] = wordings
    found["has_long_reply"] = [each.has_long_reply for each in inputs]
    found["counts"] = np.bincount(bins, minlength=len(inputs) * _BINS).reshape(-1, _BINS).astype(np.int8)
    return found


def salts_of(inputs: Sequence[Input], fingerprints: np.ndarray) -> np.ndarray:
    """Returns what copies must share exactly. It keeps the many inputs of one template out of each other's buckets."""
    numbers = np.array([each.numbers for each in inputs], np.uint64)
    return np.where(fingerprints["has_long_reply"], numbers, fingerprints["wording"])


def is_same_input(own: np.ndarray, others: np.ndarray, exactly: bool) -> np.ndarray:
    """Says for each of the other fingerprints whether a copy may have it."""
    same = others["wording"] == own["wording"]
    if exactly or not own["has_long_reply"] or same.all():
        return cast(np.ndarray, same)
    changed = np.abs((others["counts"] - own["counts"]).astype(np.int16)).sum(axis=-1)
    return cast(np.ndarray, same | (others["has_long_reply"] & (changed <= _MOST_CHANGED_WORDS)))
