"""Finds the values that are known before a text is searched.

They are the secrets and strings that the user named, and the secrets and names that a rule found elsewhere in the
build.
"""

import re
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import cast

import numpy as np
import polars as pl

from tracemill.release.redaction.buffer import Buffer, Form, Span
from tracemill.release.redaction.folding import INVISIBLE, UNIT, folded, folded_unit
from tracemill.release.redaction.policy import SEEN_ELSEWHERE, Policy

_GIVEN_RULE = "secrets-from"
# A secret of this many bytes goes even from the middle of a word.
_LONG_SECRET, _LONG_GIVEN = 16, 8
# A user name of this many also goes from a compound, as in `nameTools`, `name99` and `Names-MacBook`.
_LONG_NAME = 6
_SAME_RUN = re.compile(rb"[a-z]{2}|[A-Z]{2}|[0-9]{2}")
# How a shell prompt, `whoami`, `id`, `env`, a setting, `ls -l`, a link and a host name show an account.
_AS_ACCOUNT = (
    *("{0}@", "\n{0}\n", "~{0}", "({0})", "={0}", ": {0}", '"{0}"', " {0} {0} ", " {0} staff", " {0}  staff"),
    *("/{0}", ":{0}/", "{0}s-", "{0}.github.io"),
)
# One of these must stand beside an ordinary word for it to name an account.
_BEFORE_ACCOUNT = re.compile(
    rb"(?:(?i:user(?:name)?|logname|owner)\W{1,4}|~|\d\(|[-rwx]{9}\S? +\d+ (?:\S+ +)?|/home/|/Users/"
    rb"|(?:(?:github|gitlab|githubusercontent)\.com|bitbucket\.org|ghcr\.io|huggingface\.co(?:/datasets)?)[/:])\Z"
)
_AFTER_ACCOUNT = re.compile(rb"@|\.github\.io|(?i:s-i?mac)")

# Wherever seven bytes lie, they cover an aligned word of four. So only those words need a look.
SHORTEST = 7
_WORD = 4
# This many numbers at a time stay in the processor's cache.
_CACHE_BLOCK = 1 << 16
_ENDING_MASK = np.uint64((1 << 8 * SHORTEST) - 1)


class KnownValues:
    """A search for the secrets, user names and people's names in a policy."""

    def __init__(self, policy: Policy) -> None:
        ordinary = [user for user in policy.users if user in policy.ordinary_users]
        # A name of several words, such as `Mark Brown`, is telling enough in its own case.
        phrases = [user for user in ordinary if len(user) > 3 and re.search("[A-Za-z][ ._-]+[A-Za-z]|[a-z][A-Z]", user)]
        self._exact = {name.encode(): ("name", "model") for name in policy.names}
        self._exact |= {user.encode(): ("user", SEEN_ELSEWHERE) for user in phrases}
        self._exact |= {value.encode(): ("secret", SEEN_ELSEWHERE) for value in policy.secrets}
        self._exact |= {value.encode(): ("secret", _GIVEN_RULE) for value in policy.given}
        self._values = _ExactSearch(self._exact, "raw")
        distinctive = (user for user in policy.users if user not in policy.ordinary_users)
        self._users = _ExactSearch((spelled for user in distinctive for spelled in _spellings(user)), "caseless")
        self._words = sorted({user.lower() for user in ordinary})
        self._accounts = {form.format(word): word.encode() for word in self._words for form in _AS_ACCOUNT}

    def find(self, buffer: Buffer) -> Iterator[Span]:
        """Yields each known value where it stands as that value, and not as a part of another word."""
        for start, value in self._values.find(buffer):
            span = Span(start, start + len(value), *self._exact[value])
            long = len(value) >= (_LONG_GIVEN if span.rule == _GIVEN_RULE else _LONG_SECRET)
            if (span.kind == "secret" and long) or _is_whole_word(buffer.plain, span.start, span.end):
                yield span
        for start, value in self._users.find(buffer):
            if _stands_as_name(buffer.plain, start, start + len(value)):
                yield Span(start, start + len(value), "user", SEEN_ELSEWHERE)
        # A search for a few names is many times quicker than one for all their forms.
        named = buffer.may_hold(self._words, followed_by="s?[^a-z0-9]", form="caseless")
        for start, end, text in buffer.occurrences(list(self._accounts), among=named, form="caseless"):
            user = self._accounts[text]
            for at in {buffer.caseless.find(user, start, end), buffer.caseless.rfind(user, start, end)}:
                if _names_an_account(buffer.plain, at, at + len(user)):
                    yield Span(at, at + len(user), "user", SEEN_ELSEWHERE)


def _spellings(user: str) -> set[bytes]:
    """Returns the name as `Buffer.caseless` may hold it. Claude Code puts dashes for the dots in a folder's name."""
    forms = (user, re.sub("[ ._]", "-", user))
    return {case(form).encode().lower() for form in forms for case in (str, str.lower, str.title, str.upper)}


def _is_whole_word(data: bytearray, start: int, end: int) -> bool:
    return not (data[start - 1 : start].isalnum() or data[end : end + 1].isalnum())


def _stands_as_name(data: bytearray, start: int, end: int) -> bool:
    """Tells whether a user name is a whole word here or, if it is long, a whole part of a compound."""
    after_escape = data[start - 3] == ord("%")
    if end - start < _LONG_NAME:
        return (after_escape or not data[start - 1 : start].isalnum()) and not data[end : end + 1].isalnum()
    is_possessive = data[end] in b"sS" and not data[end + 1 : end + 2].isalnum()
    begins = after_escape or not _SAME_RUN.match(data, start - 1)
    return begins and (is_possessive or not _SAME_RUN.match(data, end - 1))


def _names_an_account(data: bytearray, start: int, end: int) -> bool:
    """Tells whether an ordinary word is the name of an account here, as in `mark@host` or `USER=mark`."""
    if _AFTER_ACCOUNT.match(data, end):
        return not data[start - 1 : start].isalnum()
    is_line = data[start - 1] == data[end] == ord("\n")
    return _is_whole_word(data, start, end) and (
        is_line or bool(_BEFORE_ACCOUNT.search(data[max(0, start - 48) : start]))
    )


class Listed:
    """A search for the user's listed strings, in any case, Unicode form and kind of space, quote or dash."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = sorted(set(map(folded, entries)))
        self._cues = sorted({max(re.split("[ '-]", entry), key=len) for entry in self._entries})

    def find(self, buffer: Buffer) -> Iterator[Span]:
        """Yields each occurrence of an entry, also inside words."""
        if not self._entries:
            return
        # Folding is slow, so only the texts that hold the longest word of an entry are folded.
        roughly = pl.first().str.replace_all(f"[{INVISIBLE}]", "").str.normalize("NFKD").str.to_uppercase()
        cued = buffer.texts("raw").to_frame().select(roughly.str.contains_any(self._cues).arg_true()).to_series()
        bounds = list(map(buffer.bounds, cued))
        texts = [_Folded(buffer.raw[start:end].decode()) for start, end in bounds]
        # One search serves all texts and entries. One for each would take time in proportion to their product.
        together = Buffer([text.spelled for text in texts])
        for start, end, _ in together.occurrences(self._entries):
            at = together.text_at(start)
            offset, _ = together.bounds(at)
            first, last = texts[at].origin(start - offset), texts[at].origin(end - offset)
            if first is not None and last is not None:
                yield Span(bounds[at][0] + first, bounds[at][0] + last, "listed", "listed")


class _Folded:
    """A folded text, and the way back to the original. Offsets count bytes."""

    def __init__(self, text: str) -> None:
        units = list(UNIT.finditer(text))
        parts = [folded_unit(unit[0]).encode() for unit in units]
        self.spelled = b"".join(parts)
        self._starts = array("q", accumulate(map(len, parts), initial=0))
        self._origins = array("q", accumulate((len(unit[0].encode()) for unit in units), initial=0))
        self._is_ascii = bytes(bool(unit[1]) for unit in units)

    def origin(self, offset: int) -> int | None:
        """Returns the offset in the original text, or None inside a letter. Any place in a run of ASCII has one."""
        at = bisect_right(self._starts, offset) - 1
        into = offset - self._starts[at]
        return self._origins[at] + into if not into or self._is_ascii[at] else None


class _ExactSearch:
    """A search for exact values in one spelling of a buffer, by the quickest way for their length."""

    def __init__(self, values: Iterable[bytes], form: Form) -> None:
        distinct = sorted(set(values))
        self._form = form
        self._table = ValueTable(value for value in distinct if len(value) >= SHORTEST)
        self._short = [value.decode() for value in distinct if len(value) < SHORTEST]
        self._is_empty = not distinct

    def find(self, buffer: Buffer) -> Iterator[tuple[int, bytes]]:
        """Yields the start and value of each occurrence."""
        if not self._is_empty:
            yield from self._table.find(getattr(buffer, self._form))
            yield from ((start, text.encode()) for start, _, text in buffer.occurrences(self._short, form=self._form))


class ValueTable:
    """A search for exact values of `SHORTEST` bytes or more, about as quick for thousands as for one.

    It knows each value by its ending, since the keys of one vendor start alike.
    """

    def __init__(self, values: Iterable[bytes]) -> None:
        self._by_ending: dict[bytes, list[bytes]] = defaultdict(list)
        for value in values:
            self._by_ending[value[-SHORTEST:]].append(value)
        endings = np.frombuffer(b"".join(ending + b"\0" for ending in self._by_ending), "<u8")
        self._endings = _HashFilter(endings)
        words = np.concatenate([endings >> np.uint64(8 * at) for at in range(_WORD)])
        self._words = _HashFilter(words.astype(np.uint32))

    def find(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yields the start and value of each occurrence. The last byte of `data` must be no part of a value."""
        if not self._by_ending or len(data) <= SHORTEST:
            return
        words = self._words.passing(np.frombuffer(data, "<u4", len(data) // _WORD))
        starts = (_WORD * words[:, None] - np.arange(_WORD)).ravel()
        at_every_byte = np.ndarray(len(data) - SHORTEST, "<u8", data, strides=(1,))
        starts = starts[(starts >= 0) & (starts < len(at_every_byte))]
        starts = starts[self._endings.passing(at_every_byte[starts] & _ENDING_MASK)]
        for end in (starts + SHORTEST).tolist():
            for value in self._by_ending.get(data[end - SHORTEST : end], ()):
                if data.endswith(value, 0, end):
                    yield end - len(value), value


class _HashFilter:
    """A filter that passes the numbers that it was made of, and about one in a hundred others."""

    def __init__(self, numbers: np.ndarray) -> None:
        bits = min(26, max(16, (64 * len(numbers)).bit_length()))
        width = 8 * numbers.itemsize
        self._factor = numbers.dtype.type(0x9E3779B97F4A7C15 >> (64 - width) | 1)
        self._shift = numbers.dtype.type(width - bits)
        self._table = np.zeros(1 << bits, np.bool_)
        self._table[self._slots(numbers)] = True

    def passing(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the positions of the numbers that pass."""
        passes = np.empty(len(numbers), np.bool_)
        for at in range(0, len(numbers), _CACHE_BLOCK):
            self._table.take(
                self._slots(numbers[at : at + _CACHE_BLOCK]), out=passes[at : at + _CACHE_BLOCK], mode="clip"
            )
        return np.flatnonzero(passes)

    def _slots(self, numbers: np.ndarray) -> np.ndarray:
        slots = numbers * self._factor
        slots >>= self._shift
        return cast(np.ndarray, slots.astype(np.intp))
