"""Turns rendered text into ids and labels. Only the template's own control tokens become control tokens.

Logged text is escaped before it is rendered: a mark goes into each control token that it spells, and the encoder
tokenizes such a token as plain text. Texts are cut into pieces at the real control tokens, and a piece that was seen
lately is not tokenized again.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from tracemill.folder.parquet import release_freed
from tracemill.views.tokens.fast_ids import FastIds, is_byte_level

# The label of a token that is not trained.
IGNORED = -100
# It is made of letters, so that it comes through `tojson` and a template's other filters unchanged.
_MARK = "qtracemillescapez"
_CACHED_CHARACTERS = 1 << 22
# Up to this much text, the real tokenizer is done sooner than its fast twin is made.
_SLOW_CHARACTERS = 1 << 18
# A start of a piece that is no longer than this, such as a role's header, is likely to be in the cache.
_SHORT_START = 64


class _Tokens(NamedTuple):
    """The ids of a text, and the start and end of each in characters."""

    ids: np.ndarray
    offsets: np.ndarray

    def part(self, first: int, end: int) -> "_Tokens":
        """Returns the tokens from one place up to another."""
        return _Tokens(self.ids[first:end], self.offsets[first:end])


class Encoder:
    """A tokenizer for escaped text."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added = self._backend.get_added_tokens_decoder()
        template = str(tokenizer.chat_template)
        self.control_tokens = {
            token.content: number for number, token in self._added.items() if _is_control(token, template)
        }
        # The tokens that open or end a turn. Tags such as `<think>` are not among them, since logs rightly hold those.
        self.turn_tokens = tuple(
            token.content
            for token in self._added.values()
            if token.content == tokenizer.eos_token
            or (token.content in template and (token.special or token.content.startswith(("<|", "<｜"))))
        )
        self._spelled = _first_characters(self.control_tokens) if self.control_tokens else None
        self._cut_before = self._cutting_pattern()
        self._cache: dict[str, np.ndarray] = {}
        self._cached_characters = self._tokenized_characters = 0

    def escaped(self, value: Any) -> Any:
        """Returns a JSON value whose texts and keys spell no control token."""
        if type(value) is str:
            # The mark is escaped too, so that a log which spells it loses nothing.
            text = value.replace(_MARK, _MARK[0] + _MARK + _MARK[1:])
            return self._spelled.sub(_with_mark, text) if self._spelled else text
        if type(value) is dict:
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return list(map(self.escaped, value)) if type(value) is list else value

    def count(self, text: str) -> int:
        """Counts the tokens of an escaped text."""
        return sum(map(len, self._ids(self._pieces(text))))

    def token_starts(self, plain: str) -> np.ndarray:
        """Returns the character at which each token begins, in a text that is not escaped and has no markup."""
        if self._token_bytes is not None:
            data = np.frombuffer(plain.encode(), np.uint8)
            sizes = self._token_bytes[self._ids([self.escaped(plain)])[0]]
            # They differ if the tokenizer changes the text, or drops some of it.
            if sizes.sum() == len(data):
                characters = np.cumsum(data >> 6 != 0b10) - 1
                return np.asarray(characters[np.cumsum(sizes) - sizes])
        return self._as_plain_text(plain, follows_token=False).offsets[:, 0]

    def labelled(self, text: str, spans: Iterable[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids of an escaped text, and labels that train these spans of characters."""
        pieces = self._pieces(text)
        piece_ids = self._ids(pieces)
        starts, firsts = [0, *accumulate(map(len, pieces))], [0, *accumulate(map(len, piece_ids))]
        offsets_of = lru_cache(1)(lambda number: self._with_offsets(pieces[number]).offsets)

        def locate(character: int) -> tuple[int, int]:
            """Returns how many tokens start before a character, and where the last of them ends."""
            number = bisect_left(starts, character)
            if starts[number] == character:
                return firsts[number], character
            number -= 1
            inside = character - starts[number]
            if inside <= _SHORT_START:
                (before,) = self._ids([pieces[number][:inside]])
                if np.array_equal(before, piece_ids[number][: len(before)]):
                    return firsts[number] + len(before), character
            offsets = offsets_of(number)
            count = int(np.searchsorted(offsets[:, 0], inside))
            return firsts[number] + count, starts[number] + (int(offsets[count - 1, 1]) if count else 0)

        ids = np.concatenate(piece_ids)
        labels = np.full_like(ids, IGNORED)
        for start, end in spans:
            first, reach = locate(start)
            last, _ = locate(end)
            # A prompt that ends in a space loses it to the reply's first word, which must be trained all the same.
            if text[start:reach].strip():
                first -= 1
            labels[first:last] = ids[first:last]
        return ids, labels

    def _pieces(self, text: str) -> list[str]:
        """Cuts a text into pieces whose ids, end to end, are those of the whole."""
        cuts = [found.start() for found in self._cut_before.finditer(text, 1)] if self._cut_before else []
        return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]

    def _ids(self, pieces: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each piece. Those that are not in the cache are tokenized as one batch."""
        if self._cached_characters > _CACHED_CHARACTERS:
            self._cache, self._cached_characters = {}, 0
        cache = self._cache
        if new := [piece for piece in dict.fromkeys(pieces) if piece not in cache]:
            unmarked = [piece for piece in new if _MARK not in piece]
            self._tokenized_characters += sum(map(len, unmarked))
            if self._tokenized_characters > _SLOW_CHARACTERS and (fast := self._fast):
                taken = list(filter(fast.takes, unmarked))
                cache.update(zip(taken, fast.ids(taken) or (), strict=False))
            if left := [piece for piece in unmarked if piece not in cache]:
                encodings = self._backend.encode_batch_fast(left, add_special_tokens=False)
                cache.update(zip(left, (np.array(each.ids, np.int32) for each in encodings), strict=True))
            cache.update({piece: self._with_offsets(piece).ids for piece in new if piece not in cache})
            self._cached_characters += sum(map(len, new)) + 100 * len(new)
        return [cache[piece] for piece in pieces]

    def _with_offsets(self, piece: str) -> _Tokens:
        """Tokenizes a piece. Between two control tokens, a stretch that has a mark is tokenized as plain text."""
        whole = _tokens_of(self._backend.encode(piece, add_special_tokens=False))
        if _MARK not in piece:
            return whole
        controls = np.flatnonzero(np.isin(whole.ids, list(self.control_tokens.values()))).tolist()
        parts = []
        for before, after in pairwise([-1, *controls, len(whole.ids)]):
            start = int(whole.offsets[before, 1]) if before >= 0 else 0
            end = int(whole.offsets[after, 0]) if after < len(whole.ids) else len(piece)
            has_mark = _MARK in piece[start:end]
            parts.append(self._without_marks(piece[start:end], start) if has_mark else whole.part(before + 1, after))
            parts.append(whole.part(after, after + 1))
        return _Tokens(*map(np.concatenate, zip(*parts, strict=True)))

    def _without_marks(self, stretch: str, start: int) -> _Tokens:
        """Tokenizes as plain text a stretch that begins at `start` of its piece. The offsets are into the piece."""
        between = stretch.split(_MARK)
        ids, offsets = self._as_plain_text("".join(between), follows_token=start > 0)
        marks_before = np.searchsorted(list(accumulate(map(len, between[:-1]))), offsets)
        return _Tokens(ids, start + offsets + len(_MARK) * marks_before)

    def _as_plain_text(self, text: str, follows_token: bool) -> _Tokens:
        """Tokenizes a text as if the tokenizer had no control tokens."""
        tokenizer, stand_in, real_ids = self._plain_tokenizer
        # Some tokenizers put a space before a text, but not before what follows a control token.
        opening = stand_in if follows_token else ""
        tokens = _tokens_of(tokenizer.encode(opening + text, add_special_tokens=False))
        ids, offsets = tokens.part(int(follows_token), len(tokens.ids))
        return _Tokens(real_ids[ids], offsets - len(opening))

    @cached_property
    def _fast(self) -> FastIds | None:
        fast = FastIds.of(self._backend)
        # Making it takes twice the memory that it keeps.
        release_freed()
        return fast

    @cached_property
    def _token_bytes(self) -> np.ndarray | None:
        """The bytes that each id stands for, if the tokenizer is one whose vocabulary tells."""
        if not is_byte_level(self._backend):
            return None
        vocabulary = self._backend.get_vocab()
        sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
        sizes[list(vocabulary.values())] = list(map(len, vocabulary))
        sizes[list(self._added)] = [len(token.content.encode()) for token in self._added.values()]
        return sizes

    @cached_property
    def _plain_tokenizer(self) -> tuple[Any, str, np.ndarray]:
        """The tokenizer without its control tokens, a token that stands in for one, and the real id for each id."""
        plain = type(self._backend)(self._backend.model)
        plain.normalizer, plain.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        kept = {number: token for number, token in self._added.items() if token.content not in self.control_tokens}
        plain.add_tokens(list(kept.values()))
        # No log can spell it, and it reaches no output.
        stand_in = f"<{uuid4().hex}>"
        plain.add_special_tokens([stand_in])
        real_ids = np.arange(max(plain.get_vocab().values()) + 1, dtype=np.int32)
        real_ids[[plain.token_to_id(token.content) for token in kept.values()]] = list(kept)
        return plain, stand_in, real_ids

    def _cutting_pattern(self) -> re.Pattern[str] | None:
        """Returns a pattern for the control tokens at which the tokenizer cuts a text, whatever stands before them."""
        tails = "\0".join(token.content[1:] for token in self._added.values())
        controls = (self._added[number] for number in self.control_tokens.values())
        safe = [
            token.content
            for token in controls
            if not (token.normalized or token.lstrip or token.single_word or token.content in tails)
        ]
        return _first_characters(safe) if safe and not self._backend.encode_special_tokens else None


@lru_cache(2)
def encoder_of(tokenizer: Any) -> Encoder:
    """Returns the one encoder of a tokenizer, so that all its users share its cache."""
    return Encoder(tokenizer)


def _is_control(token: Any, template: str) -> bool:
    """Checks whether an added token is markup. Many are not declared special, such as DeepSeek's role tokens."""
    text: str = token.content
    is_tag = text.startswith(("<|", "<｜")) or (text.startswith(("<", "[")) and text in template)
    return len(text) > 1 and (token.special or is_tag)


def _first_characters(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for the first character of each of these tokens, which finds those that overlap too."""
    groups = groupby(sorted(tokens), lambda token: token[0])
    rests = {first: "|".join(re.escape(token[1:]) for token in group) for first, group in groups}
    return re.compile("|".join(f"{re.escape(first)}(?={rest})" for first, rest in rests.items()))


def _with_mark(found: re.Match[str]) -> str:
    return found[0] + _MARK


def _tokens_of(encoding: Any) -> _Tokens:
    return _Tokens(np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int64).reshape(-1, 2))
