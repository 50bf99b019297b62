"""Tokenizes with `fastokens`, which is many times as fast as `tokenizers`, but only where the two agree.

They have their own Unicode tables and their own code for each setting of a tokenizer. So each tokenizer is first tried
on odd text, and each character in several contexts. All else is left to the real tokenizer.
"""

import random
import string
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

# A pattern that splits text into words would cut this differently for a letter, a capital, a digit, a space or a sign.
_CONTEXTS = "a{0}b {0}{0}'s.{0}the 1{0}2345{0}The  {0}\n\n{0}.\n'{0}e"
_ODD_PARTS = [*string.printable, *" " * 20, *"\n" * 5, "\r\n", "    ", "'s", "'LL", "the", "Word", "1234", "===="]
_COMMON = bytes([*b"\t\n\r", *range(ord(" "), ord("~") + 1)])


class FastIds:
    """A fast twin of one tokenizer."""

    def __init__(self, backend: Any, twin: Any) -> None:
        self._backend, self._twin = backend, twin
        self._normalizes = backend.normalizer is not None
        # The characters that were tried, and those of them on which the two differ.
        self._tried, self._differing = set[str](), set[str]()

    @classmethod
    def of(cls, backend: Any) -> "FastIds | None":
        """Returns the twin of a byte-level tokenizer, or None if it cannot be made or gives other ids."""
        from fastokens import Tokenizer

        if not is_byte_level(backend) or backend.encode_special_tokens:
            return None
        try:
            made = cls(backend, Tokenizer.from_json_str(backend.to_str()))
        except ValueError:
            return None
        return made if all(made._agrees(_odd_texts(backend))) else None

    def takes(self, text: str) -> bool:
        """Checks that a text has no character on which the two differ, and nothing for a normalizer to join."""
        rare = set(text.encode().translate(None, _COMMON).decode())
        if new := sorted(rare - self._tried):
            verdicts = self._agrees(list(map(_CONTEXTS.format, new)))
            self._differing.update(character for character, agrees in zip(new, verdicts, strict=True) if not agrees)
            self._tried.update(new)
        return rare.isdisjoint(self._differing) and (not self._normalizes or unicodedata.is_normalized("NFC", text))

    def ids(self, texts: Sequence[str]) -> list[np.ndarray] | None:
        """Returns the ids of each text, or None if the twin gives up on one, as its regular expressions may."""
        try:
            ids, offsets = self._twin.encode_batch_flat(texts)
        except ValueError:
            return None
        flat = np.frombuffer(ids, np.int32)
        return [flat[start:end] for start, end in pairwise(np.frombuffer(offsets, np.uint64).tolist())]

    def _agrees(self, texts: list[str]) -> list[bool]:
        """Tells for each text whether both give it the same ids."""
        real = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        twins = (self.ids([text]) for text in texts)
        return [found is not None and found[0].tolist() == each.ids for found, each in zip(twins, real, strict=True)]


def is_byte_level(backend: Any) -> bool:
    """Checks that a tokenizer merges bytes, so that each character of a token's name stands for one byte."""
    return type(backend.model).__name__ == "BPE" and "ByteLevel" in str(backend.pre_tokenizer)


def _odd_texts(backend: Any) -> list[str]:
    """Returns texts that mix the common characters, some of the vocabulary, and every added token."""
    rng = random.Random(0)
    words = backend.decode_batch([[rng.randrange(backend.get_vocab_size())] for _ in range(300)])
    parts = _ODD_PARTS + [word for word in words if word.isascii() and word.isprintable()]
    added = (token.content for token in backend.get_added_tokens_decoder().values())
    return [*("".join(rng.choices(parts, k=20)) for _ in range(300)), *(f"a {each} b{each}c\n" for each in added)]
