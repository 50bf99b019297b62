"""Finds what must not be published in plain texts: with the scanner, with our own rules, and by known values."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from tracemill.release.redaction.buffer import SEPARATOR, Buffer, Form, Span, Uncoloured
from tracemill.release.redaction.known_values import KnownValues, Listed
from tracemill.release.redaction.nearby import nearby_secrets
from tracemill.release.redaction.numbers import find_numbers
from tracemill.release.redaction.patterns import MEDIA, PATTERNS, Pattern
from tracemill.release.redaction.policy import PLACEHOLDER, Policy
from tracemill.release.redaction.stand_ins import is_made_up_name
from tracemill.release.redaction.validators import NO_VALUE, Hit

# As in `Bearer your_api_key_here` and `Bearer SERVICE_KEY`.
_ASKS_FOR_A_KEY = re.compile(r"(?i:your(?:[_-][a-z]+)+)|(?:[A-Z]+_)+(?:KEY|TOKEN)")
# This rule takes any word after the setting, and the name of an account opens nothing.
_IGNORED_RULES = ("betterleaks.azure-storage-account-name",)
# A finding costs the scanner time in proportion to all that it was given.
_SCAN_BYTES = 32 << 10


@cache
def scanner() -> Any:
    """Returns Kingfisher's scanner. Its validator is never used, since that would send findings to their vendors."""
    from kingfisher_sdk import Scanner

    return Scanner()


class Detector:
    """Runs every rule that a policy asks for."""

    def __init__(self, policy: Policy) -> None:
        self._allowed = {text.encode() for text in policy.allowed}
        self._kinds = policy.kinds
        self._patterns = [pattern for pattern in PATTERNS if pattern.kind in policy.kinds]
        self._known, self._listed = KnownValues(policy), Listed(policy.listed)

    def find(self, texts: Sequence[bytes], only_known: bool = False) -> dict[int, list[Span]]:
        """Returns the findings of each text that has any, by the text's position. They may overlap.

        With `only_known`, it seeks only the values that the policy knows.
        """
        buffer = Buffer(texts)
        found = self._find(buffer, only_known)
        # A code may hide a word, or be all that parts two. So a coloured text is searched both ways.
        if coloured := buffer.coloured:
            copies = [Uncoloured(texts[at]) for at in coloured]
            for at, spans in self._find(Buffer([copy.text for copy in copies]), only_known).items():
                found.setdefault(coloured[at], []).extend(map(copies[at].in_original, spans))
        return found

    def _find(self, buffer: Buffer, only_known: bool) -> dict[int, list[Span]]:
        spans = list(self._known.find(buffer))
        if not only_known:
            spans += [span for pattern in self._patterns for span in _matches(buffer, pattern)]
            spans += [*self._listed.find(buffer), *find_numbers(buffer, self._kinds)]
            if "secret" in self._kinds:
                spans += [*_scanner_findings(buffer), *nearby_secrets(buffer)]
        return self._by_text(buffer, spans)

    def _by_text(self, buffer: Buffer, spans: Sequence[Span]) -> dict[int, list[Span]]:
        """Groups the spans by text, with offsets within each.

        Drops allowed values, stand-ins, placeholders and media.
        """
        flagged = sorted({buffer.text_at(span.start) for span in spans})
        untouchable = list(buffer.places(f"{PLACEHOLDER}|{MEDIA}", "raw", flagged))
        found = defaultdict(list)
        for span in spans:
            at = buffer.text_at(span.start)
            first, last = buffer.bounds(at)
            value = buffer.raw[span.start : min(span.end, last)]
            stays = value in self._allowed or (span.kind != "listed" and is_made_up_name(value))
            if value and not stays and not _is_within(span, untouchable):
                found[at].append(span._replace(start=span.start - first, end=span.start - first + len(value)))
        return found


def suspects(buffer: Buffer, pattern: Pattern) -> list[int]:
    """Returns at least the texts that match a pattern, by a quick search of all of them."""
    cued = None
    if pattern.cues:
        cued = sorted({at for cue in pattern.cues for at in _roughly_matching(buffer, cue, pattern.form)})
    return _roughly_matching(buffer, pattern.expression.pattern, pattern.form, cued)


def _roughly_matching(buffer: Buffer, expression: str, form: Form, among: list[int] | None = None) -> list[int]:
    """Returns the texts that match a loosened form of the expression."""
    if "(?i:" in (loose := _loosened(expression)):
        return buffer.matching(loose.replace("(?i:", "(?:").lower(), "lower", among)
    return buffer.matching(loose, form, among)


@cache
def _loosened(expression: str) -> str:
    """Returns an expression that matches wherever this one does. Counted repeats and Unicode's spaces make it slow."""
    unnamed = re.sub(r"\?P<\w+>", "", expression).replace(r"[^\s", r"[^ \t\r\n")
    return re.sub(r"\{(\d+),?\d*\}", lambda repeat: "*" if repeat[1] == "0" else "+", unnamed)


def _matches(buffer: Buffer, pattern: Pattern) -> Iterator[Span]:
    """Yields the value of each match of a pattern that its validator accepts."""
    data = getattr(buffer, pattern.form)
    for start, end in buffer.places(pattern.expression.pattern, pattern.form, suspects(buffer, pattern)):
        if not (match := pattern.expression.match(data[start:end].decode())):
            continue
        group = match.lastindex or 0
        # The backslash of an escaped quote, or the stop after a sentence, is no part of the value.
        value = match[group].rstrip("\\." if match.lastgroup == "bare" else "\\")
        before = data[max(0, start - 200) : start].rpartition(SEPARATOR)[2]
        if pattern.accept(Hit(match, value, before, data[end : end + 1])):
            first = start + len(match.string[: match.start(group)].encode())
            yield Span(first, first + len(value.encode()), pattern.kind, pattern.name)


def _scanner_findings(buffer: Buffer) -> Iterator[Span]:
    """Yields what the scanner finds. It first scans many texts at a time, to learn which to scan alone."""
    data = buffer.plain
    rough = (span for start, end in buffer.stretches(_SCAN_BYTES) for span in _scanned(data[start:end], start))
    flagged = {at for span in rough for at in range(buffer.text_at(span.start), buffer.text_at(span.end) + 1)}
    # Each alone, so that the result does not depend on a text's neighbours.
    for start, end in map(buffer.bounds, sorted(flagged)):
        for span in _scanned(data[start - 1 : end + 1], start - 1):
            yield span._replace(start=max(span.start, start))


def _scanned(data: bytearray, offset: int) -> list[Span]:
    """Scans data that lies at `offset` in a buffer.

    Findings that the scanner hides count too, as an AWS secret key does.
    """
    return sorted(
        Span(offset + found.location["start_offset"], offset + found.location["end_offset"], "secret", found.rule_id)
        for found in scanner().scan(bytes(data))
        if found.rule_id not in _IGNORED_RULES
        and found.secret.lower() not in NO_VALUE
        and not _ASKS_FOR_A_KEY.fullmatch(found.secret)
    )


def _is_within(span: Span, places: Sequence[tuple[int, int]]) -> bool:
    """Tells whether next to nothing of the span lies outside these ascending places."""
    covered, at = 0, bisect_right(places, (span.end, 0)) - 1
    while at >= 0 and places[at][1] > span.start:
        covered += min(span.end, places[at][1]) - max(span.start, places[at][0])
        at -= 1
    return covered > 0 and span.end - span.start - covered < 8
