"""Tokenize a rendered text, and label the tokens of its replies."""

import re
from bisect import bisect_left
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np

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
