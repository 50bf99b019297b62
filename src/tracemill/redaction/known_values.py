"""Find values that are known beforehand: the secrets that the user gave, and what was seen in context elsewhere."""

import re
from collections.abc import Iterator

from tracemill.redaction.buffer import Buffer, Span
from tracemill.redaction.policy import Policy
from tracemill.redaction.value_table import SHORTEST, ValueTable

# A secret of this many bytes goes even from the middle of a word.
_LONG_SECRET, _LONG_GIVEN = 16, 8
# How a shell prompt, `whoami`, `id`, `env`, a setting and `ls -l` show an account, and what must stand before it.
_AS_ACCOUNT = ("{0}@", "\n{0}\n", "~{0}", "({0})", "={0}", ": {0}", '"{0}"', " {0} {0} ", " {0} staff", " {0}  staff")
_BEFORE_ACCOUNT = re.compile(rb"(?:(?i:user(?:name)?|logname|owner)\W{1,4}|~|\d\(|[-rwx]{9}\S? +\d+ (?:\S+ +)?)\Z")


def is_distinctive(user: str) -> bool:
    """A name of letters alone may be an ordinary word, as `mark` is."""
    return len(user) >= 5 and not user.isalpha() and any(map(str.isalpha, user))


class KnownValues:
    def __init__(self, policy: Policy) -> None:
        distinctive = dict.fromkeys(filter(is_distinctive, policy.users), "user")
        kinds = (
            dict.fromkeys(policy.names, "name") | distinctive | dict.fromkeys(policy.secrets + policy.given, "secret")
        )
        self._rules = {name.encode(): "model" for name in policy.names if kinds[name] == "name"}
        self._rules |= {value.encode(): "secrets-from" for value in policy.given}
        self._kinds = {value.encode(): kind for value, kind in kinds.items()}
        self._table = ValueTable(value for value in self._kinds if len(value) >= SHORTEST)
        short = [value.decode() for value in self._kinds if len(value) < SHORTEST]
        plain_users = [user for user in policy.users if user not in kinds]
        self._accounts = {form.format(user): user.encode() for user in plain_users for form in _AS_ACCOUNT}
        self._names, self._name_forms = short + plain_users, [*short, *self._accounts]

    def find(self, buffer: Buffer) -> Iterator[Span]:
        for span in self._seen_elsewhere(buffer):
            long = span.end - span.start >= (_LONG_GIVEN if span.rule == "secrets-from" else _LONG_SECRET)
            if (span.kind == "secret" and long) or _is_whole_word(buffer.plain, span):
                yield span

    def _span(self, start: int, value: bytes) -> Span:
        return Span(start, start + len(value), self._kinds[value], self._rules.get(value, "seen-elsewhere"))

    def _seen_elsewhere(self, buffer: Buffer) -> Iterator[Span]:
        for start, value in self._table.find(buffer.raw):
            yield self._span(start, value)
        # A search for a few names is many times quicker than one for all their forms.
        named = buffer.may_hold(self._names, followed_by="[^A-Za-z0-9]")
        for start, end, text in buffer.occurrences(self._name_forms, among=named):
            if text.encode() in self._kinds:
                yield self._span(start, text.encode())
            else:
                yield from _as_account(buffer.plain, start, end, self._accounts[text])


def _as_account(data: bytearray, start: int, end: int, user: bytes) -> Iterator[Span]:
    for at in {data.find(user, start, end), data.rfind(user, start, end)} - {-1}:
        before, after = data[max(0, at - 48) : at], data[at + len(user) : at + len(user) + 1]
        if after == b"@" or before[-1:] + after == b"\n\n" or _BEFORE_ACCOUNT.search(before):
            yield Span(at, at + len(user), "user", "seen-elsewhere")


def _is_whole_word(data: bytearray, span: Span) -> bool:
    return not (data[span.start - 1 : span.start].isalnum() or data[span.end : span.end + 1].isalnum())
