"""Find values that are known beforehand: the strings that the user listed, and what was seen in context elsewhere."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tracemill.release.buffer import Buffer, Span
from tracemill.release.policy import Policy

# Up to this many values, a regular expression finds them several times sooner than `extract_many`.
_FEW = 300
_WORD = 8
_TABLE_BITS = 20
# How a shell prompt, `whoami`, `id`, `env`, a setting and `ls -l` show an account, and what must stand before it.
_AS_ACCOUNT = ("{0}@", "\n{0}\n", "~{0}", "({0})", "={0}", ": {0}", '"{0}"', " {0} {0} ", " {0} staff", " {0}  staff")
_BEFORE_ACCOUNT = re.compile(rb"(?:(?i:user(?:name)?|logname|owner)\W{1,4}|~|\d\(|[-rwx]{9}\S? +\d+ (?:\S+ +)?)\Z")


def is_distinctive(user: str) -> bool:
    """A name of letters alone may be an ordinary word, as `mark` is."""
    return len(user) >= 5 and not user.isalpha() and any(map(str.isalpha, user))


class KnownValues:
    def __init__(self, policy: Policy) -> None:
        # The search itself ignores case in ASCII only.
        forms = (str, str.lower, str.upper, str.title, str.capitalize)
        self._listed = sorted({form(text).encode().lower().decode() for text in policy.listed for form in forms})
        self._long = _LongValues([secret.encode() for secret in policy.secrets if len(secret) >= 2 * _WORD])
        self._words = {user: "user" for user in policy.users if is_distinctive(user)}
        self._words |= {secret: "secret" for secret in policy.secrets if len(secret) < 2 * _WORD}
        plain_users = (user for user in policy.users if user not in self._words)
        self._accounts = {form.format(user): user.encode() for user in plain_users for form in _AS_ACCOUNT}

    def suspects(self, buffer: Buffer) -> set[int]:
        """The texts in which `find` may find something."""
        words = [*self._words, *self._accounts]
        if len(words) + len(self._listed) > _FEW:
            return {buffer.text_at(span.start) for span in self.find(buffer)}
        found = {buffer.text_at(start) for start, _ in self._long.find(buffer.raw)}
        # A search for a few plain words is many times quicker than one for all their forms.
        names = [*self._words, *sorted({user.decode() for user in self._accounts.values()})]
        listed = [f"(?i:{pl.escape_regex(text)})" for text in self._listed]
        if words or listed:
            rough, exact = ("|".join([*map(pl.escape_regex, choices), *listed]) for choices in (names, words))
            found.update(buffer.matching(rough, exact, as_logged=True))
        return found

    def find(self, buffer: Buffer) -> Iterator[Span]:
        for start, end, _ in buffer.occurrences(self._listed, any_case=True):
            yield Span(start, end, "listed", "listed")
        for start, end in self._long.find(buffer.raw):
            yield Span(start, end, "secret", "seen-elsewhere")
        for start, end, text in buffer.occurrences([*self._words, *self._accounts], any_case=False):
            if text in self._words:
                spans = [Span(start, end, self._words[text], "seen-elsewhere")]
            else:
                spans = list(_as_account(buffer.plain, start, end, self._accounts[text]))
            yield from (span for span in spans if _is_whole_word(buffer.plain, span))


def _as_account(data: bytes, start: int, end: int, user: bytes) -> Iterator[Span]:
    for at in {data.find(user, start, end), data.rfind(user, start, end)} - {-1}:
        before, after = data[max(0, at - 48) : at], data[at + len(user) : at + len(user) + 1]
        if after == b"@" or before[-1:] + after == b"\n\n" or _BEFORE_ACCOUNT.search(before):
            yield Span(at, at + len(user), "user", "seen-elsewhere")


def _is_whole_word(data: bytes, span: Span) -> bool:
    return not (data[span.start - 1 : span.start].isalnum() or data[span.end : span.end + 1].isalnum())


class _LongValues:
    """As quick for thousands of values as for one. Wherever a value lies, it covers one aligned 8-byte word."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._owners: dict[bytes, list[tuple[bytes, int]]] = defaultdict(list)
        for value in values:
            # From the end, since keys of one vendor start alike.
            for offset in range(len(value) - 2 * _WORD + 1, len(value) - _WORD + 1):
                self._owners[value[offset : offset + _WORD]].append((value, offset))
        self._table = np.zeros(1 << _TABLE_BITS, np.bool_)
        self._table[_slots(b"".join(self._owners))] = True

    def find(self, data: bytes) -> Iterator[tuple[int, int]]:
        for at in (np.flatnonzero(self._table[_slots(data)]) * _WORD).tolist() if self._owners else ():
            for value, offset in self._owners.get(data[at : at + _WORD], ()):
                if at >= offset and data.startswith(value, at - offset):
                    yield at - offset, at - offset + len(value)


def _slots(data: bytes) -> np.ndarray:
    words = np.frombuffer(data, np.uint64, len(data) // _WORD)
    return ((words * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - _TABLE_BITS)).view(np.int64)
