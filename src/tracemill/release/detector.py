"""Find what must not be published in plain texts: with the scanner, with patterns, and by known values."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from tracemill.release.buffer import SEPARATOR, Buffer, Span
from tracemill.release.judge import NO_VALUE, Hit
from tracemill.release.known_values import KnownValues
from tracemill.release.patterns import HOME_PATH, MEDIA, PATTERNS, Pattern
from tracemill.release.policy import Policy

_PLACEHOLDER = r"\[(?:SECRET|EMAIL|USER|LISTED)_[0-9a-f]{12}\\?\]"


@cache
def scanner() -> Any:
    """Only `Scanner` is ever used: Kingfisher's validator would send findings to their vendors."""
    from kingfisher_sdk import Scanner

    return Scanner()


class Detector:
    def __init__(self, policy: Policy) -> None:
        self._allowed = {text.encode() for text in policy.allowed}
        self._with_scanner = "secret" in policy.kinds
        self._patterns = [pattern for pattern in (*PATTERNS, HOME_PATH) if pattern.kind in policy.kinds]
        self._quick_looks = list(_quick_looks(self._patterns))
        self._known = KnownValues(policy)

    def find(self, texts: Sequence[bytes], only_known: bool = False) -> dict[int, list[Span]]:
        """The findings of each text that has any, by its position. They may overlap.

        A quick look at all texts picks the few that get a close one.
        """
        buffer = Buffer(texts)
        scanned = set() if only_known else self._flagged_by_scanner(buffer)
        suspects = self._known.suspects(buffer) | scanned
        patterns = self._patterns if only_known else []
        for look in () if only_known else self._quick_looks:
            if hits := buffer.matching(*look.expressions, as_logged=HOME_PATH in look.patterns):
                suspects.update(hits)
                patterns += look.patterns
        if not (chosen := sorted(suspects)):
            return {}
        to_scan = [number for number, at in enumerate(chosen) if at in scanned]
        found = self._closely(Buffer([texts[at] for at in chosen]), patterns, to_scan)
        return {chosen[number]: spans for number, spans in found.items()}

    def _flagged_by_scanner(self, buffer: Buffer) -> set[int]:
        spans = _scanned(buffer.plain, 0) if self._with_scanner else []
        return {at for span in spans for at in range(buffer.text_at(span.start), buffer.text_at(span.end) + 1)}

    def _closely(self, buffer: Buffer, patterns: Sequence[Pattern], to_scan: Sequence[int]) -> dict[int, list[Span]]:
        spans = [span for pattern in patterns for span in _matches(buffer, pattern)]
        spans += self._known.find(buffer)
        # Each alone, so that the result does not depend on a text's neighbours.
        for start, end in map(buffer.bounds, to_scan):
            alone = _scanned(buffer.plain[start - 1 : end + 1], start - 1)
            spans += [span._replace(start=max(span.start, start)) for span in alone]
        untouchable = list(buffer.places(f"{_PLACEHOLDER}|{MEDIA}", as_logged=True))
        found = defaultdict(list)
        for span in spans:
            first, last = buffer.bounds(at := buffer.text_at(span.start))
            value = buffer.raw[span.start : min(span.end, last)]
            if value and value not in self._allowed and not _is_within(span, untouchable):
                found[at].append(span._replace(start=span.start - first, end=span.start - first + len(value)))
        return found


class _Look(NamedTuple):
    """Unless a text matches all the expressions, none of the patterns is in it."""

    expressions: list[str]
    patterns: list[Pattern]


def _quick_looks(patterns: Sequence[Pattern]) -> Iterator[_Look]:
    """Alone, a pattern skips ahead to its few fixed words. Those that start with many must read it all, so together."""
    wordy = [pattern for pattern in patterns if pattern.expression.pattern.startswith("(?P<key>")]
    if wordy:
        yield _Look(["|".join(map(_loosened, wordy))], wordy)
    for pattern in patterns:
        if pattern is HOME_PATH:
            yield _Look(["home|[Uu]sers", pattern.expression.pattern], [pattern])
        elif pattern not in wordy:
            yield _Look([_loosened(pattern)], [pattern])


def _loosened(pattern: Pattern) -> str:
    """Matches wherever the pattern does. Counted repeats would make it too large to run quickly."""
    unnamed = re.sub(r"\?P<\w+>", "", pattern.expression.pattern)
    # So would Unicode's cases and spaces.
    unnamed = unnamed.replace("(?i:", "(?i-u:").replace(r"[^\s", r"[^ \t\r\n")
    return re.sub(r"\{(\d+),?\d*\}", lambda repeat: "*" if repeat[1] == "0" else "+", unnamed)


def _matches(buffer: Buffer, pattern: Pattern) -> Iterator[Span]:
    data = buffer.raw if pattern is HOME_PATH else buffer.plain
    for start, end in buffer.places(pattern.expression.pattern, as_logged=pattern is HOME_PATH):
        if not (match := pattern.expression.match(data[start:end].decode())):
            continue
        group = match.lastindex or 0
        # The backslash of an escaped quote, or the stop after a sentence, is no part of the value.
        value = match[group].rstrip("\\." if match.lastgroup == "bare" else "\\")
        before = data[max(0, start - 200) : start].rpartition(SEPARATOR)[2]
        if pattern.accept(Hit(match, value, before, data[end : end + 1])):
            first = start + len(match.string[: match.start(group)].encode())
            yield Span(first, first + len(value.encode()), pattern.kind, pattern.name)


def _scanned(data: bytes, offset: int) -> list[Span]:
    """Hidden findings count too: an AWS secret key is one."""
    return sorted(
        Span(offset + found.location["start_offset"], offset + found.location["end_offset"], "secret", found.rule_id)
        for found in scanner().scan(data)
        if found.secret.lower() not in NO_VALUE
    )


def _is_within(span: Span, places: Sequence[tuple[int, int]]) -> bool:
    """Whether next to nothing of the span lies outside these ascending places."""
    covered, at = 0, bisect_right(places, (span.end, 0)) - 1
    while at >= 0 and places[at][1] > span.start:
        covered += min(span.end, places[at][1]) - max(span.start, places[at][0])
        at -= 1
    return covered > 0 and span.end - span.start - covered < 8
