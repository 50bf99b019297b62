"""Find what must not be published in plain texts. Many are searched at once, joined into one buffer."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import polars as pl

from tracemill.release.patterns import HOME_PATH, MEDIA, NO_VALUE, PATTERNS, Hit, Pattern

# Where findings overlap, the first of these names the whole.
KINDS = ("secret", "email", "user", "listed")
PLACEHOLDER = r"\[(?:SECRET|EMAIL|USER|LISTED)_[0-9a-f]{12}\\?\]"

_SEPARATOR = b"\n\x01\n"
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
# What stands around an account's name in a shell prompt, `ls -l`, `id`, `env` and `whoami`.
_BEFORE_ACCOUNT = re.compile(rb"(?:(?i:user(?:name)?|logname|owner)\W{1,4}|~|\d\(|[-rwx]{9}\S? +\d+ (?:\S+ +)?)\Z")


class Policy(msgspec.Struct, frozen=True):
    """What to look for. It holds the key and the secrets seen so far, so it is never written down."""

    key: bytes
    kinds: frozenset[str]
    listed: tuple[str, ...] = ()
    allowed: frozenset[str] = frozenset()
    # Found by their context somewhere, and now looked for everywhere.
    secrets: tuple[str, ...] = ()
    users: tuple[str, ...] = ()


class Span(NamedTuple):
    """Offsets count UTF-8 bytes."""

    start: int
    end: int
    kind: str
    rule: str


@cache
def scanner() -> Any:
    """Only `Scanner` is ever used: Kingfisher's validator would send findings to their vendors."""
    from kingfisher_sdk import Scanner

    return Scanner()


def is_distinctive(user: str) -> bool:
    """A name of letters alone may be an ordinary word, as `mark` is."""
    return len(user) >= 5 and not user.isalpha() and any(map(str.isalpha, user))


class Detector:
    def __init__(self, policy: Policy) -> None:
        self._allowed = {text.encode() for text in policy.allowed}
        self._with_scanner = "secret" in policy.kinds
        self._patterns = [pattern for pattern in (*PATTERNS, HOME_PATH) if pattern.kind in policy.kinds]
        self._seen = dict.fromkeys(policy.users, "user") | dict.fromkeys(policy.secrets, "secret")
        # The search itself ignores case in ASCII only.
        forms = (str, str.lower, str.upper, str.title, str.capitalize)
        self._listed = sorted({form(text) for text in policy.listed for form in forms})

    def find(self, texts: Sequence[bytes]) -> dict[int, list[Span]]:
        """The findings of each text that has any, by its position. They may overlap."""
        raw = _SEPARATOR.join([b"", *texts, b""])
        starts = list(accumulate((len(text) + len(_SEPARATOR) for text in texts), initial=len(_SEPARATOR)))
        plain = _without_escapes(raw)
        as_logged, as_plain = _Buffer(raw), _Buffer(plain)
        spans = [span for p in self._patterns for span in (as_logged if p is HOME_PATH else as_plain).spans_of(p)]
        spans += self._known_values(as_logged, plain)
        if self._with_scanner:
            spans += _scanned(plain, starts)
        untouchable = list(as_logged.places(f"{PLACEHOLDER}|{MEDIA}")) if spans else []
        found = defaultdict(list)
        for span in spans:
            at = bisect_right(starts, span.start) - 1
            end = min(span.end, starts[at + 1] - len(_SEPARATOR))
            if span.start < end and raw[span.start : end] not in self._allowed and not _is_within(span, untouchable):
                found[at].append(Span(span.start - starts[at], end - starts[at], span.kind, span.rule))
        return found

    def _known_values(self, buffer: "_Buffer", plain: bytes) -> Iterator[Span]:
        for start, end, _ in buffer.occurrences(self._listed, any_case=True):
            yield Span(start, end, "listed", "listed")
        for start, end, value in buffer.occurrences(list(self._seen), any_case=False):
            kind, before, after = self._seen[value], plain[max(0, start - 48) : start], plain[end : end + 1]
            if len(value) < 16 and (before[-1:].isalnum() or after.isalnum()):
                continue
            as_account = after == b"@" or before[-1:] + after == b"\n\n" or _BEFORE_ACCOUNT.search(before)
            if kind == "secret" or is_distinctive(value) or as_account:
                yield Span(start, end, kind, "seen-elsewhere")


class _Buffer:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._text = pl.Series([data]).cast(pl.String).str

    def places(self, expression: str) -> Iterator[tuple[int, int]]:
        """Polars gives no offsets, but a match that needs no context lies where its text next occurs."""
        end = 0
        for text in self._text.extract_all(expression)[0].cast(pl.Binary).to_list():
            start = self._data.index(text, end)
            yield start, (end := start + len(text))

    def spans_of(self, pattern: Pattern) -> Iterator[Span]:
        data = self._data
        for start, end in self.places(pattern.expression.pattern):
            if not (match := pattern.expression.match(data[start:end].decode())):
                continue
            group = match.lastindex or 0
            # The backslash of an escaped quote, or the stop after a sentence, is no part of the value.
            value = match[group].rstrip("\\." if match.lastgroup == "bare" else "\\")
            before = data[max(0, start - 200) : start].rpartition(_SEPARATOR)[2]
            if pattern.accept(Hit(match, value, before, data[end : end + 1])):
                first = start + len(match.string[: match.start(group)].encode())
                yield Span(first, first + len(value.encode()), pattern.kind, pattern.name)

    def occurrences(self, values: list[str], any_case: bool) -> Iterator[tuple[int, int, str]]:
        """Matches come in the order of their ends, so the search for each resumes near the end of the last."""
        found = self._text.extract_many(values, ascii_case_insensitive=any_case, overlapping=True)[0] if values else ()
        end, earliest = 0, dict[str, int]()
        for text in found:
            spelled = text.encode()
            start = self._data.index(spelled, max(earliest.get(text, 0), end - len(spelled)))
            end, earliest[text] = start + len(spelled), start + 1
            yield start, end, text


def _without_escapes(data: bytes) -> bytes:
    """The same length, with blanks for what hides the start of a word. NULs would pass for UTF-16."""
    data = data.replace(b"\\n", b"\n\n").replace(b"\\t", b"  ").replace(b"\\r", b"  ").replace(b"\0", b" ")
    return _COLOUR.sub(lambda found: b" " * len(found[0]), data) if b"\x1b" in data else data


def _scanned(buffer: bytes, starts: Sequence[int]) -> Iterator[Span]:
    """A text with a finding is scanned again alone, so that the result does not depend on its neighbours."""
    suspects: set[int] = set()
    for start, end, _ in _findings(buffer):
        suspects.update(range(max(0, bisect_right(starts, start) - 1), min(bisect_right(starts, end), len(starts) - 1)))
    for at in sorted(suspects):
        offset = starts[at] - 1
        for start, end, rule in _findings(buffer[offset : starts[at + 1] - len(_SEPARATOR) + 1]):
            yield Span(max(offset + start, starts[at]), offset + end, "secret", rule)


def _findings(data: bytes) -> Iterable[tuple[int, int, str]]:
    """Hidden findings count too: an AWS secret key is one."""
    found = (finding for finding in scanner().scan(data) if finding.secret.lower() not in NO_VALUE)
    return sorted((each.location["start_offset"], each.location["end_offset"], each.rule_id) for each in found)


def _is_within(span: Span, places: Sequence[tuple[int, int]]) -> bool:
    """Whether next to nothing of the span lies outside these ascending places."""
    covered, at = 0, bisect_right(places, (span.end, 0)) - 1
    while at >= 0 and places[at][1] > span.start:
        covered += min(span.end, places[at][1]) - max(span.start, places[at][0])
        at -= 1
    return covered > 0 and span.end - span.start - covered < 8
