"""Tell phone numbers, public IP addresses, and card and bank numbers from other digits.

Each function is given a run of text that might hold some, and the text on either side. It gives their places.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import ip_address

from tracemill.redaction.buffer import SEPARATOR, Buffer, Span

Places = Iterator[tuple[int, int]]

_PHONE_WORD = re.compile(r"(?i)(?:phone|\btel|mobile|\bcell|\bfax|\bcall|whatsapp|电话|手机|联系)\D{0,20}\Z")
# Without a country code or a word for a telephone, only these shapes are telling enough.
_NATIONAL = {
    "US": r"(?:1[ .-])?(?:\(\d{3}\) ?\d{3}[ .-]|\d{3}([.-])\d{3}\1)\d{4}",
    "CN": r"1[3-9]\d([ -]?)\d{4}\1\d{4}",
}
_REGIONS = ("US", "CN", "GB", "DE", "FR", "IN", "JP", "BR")
_VERSION = re.compile(r"(?i)(?:version\W{0,5}|[=~<>]=|[a-z]-|\bv|(?:section|chrome|edg|oid)[ /])\Z")
# Visa, Mastercard, American Express, Diners, JCB, Discover and UnionPay, whole or grouped as on the card.
_CARD = re.compile(
    r"(?<!\d)(?=4|5[1-5]|2[2-7]|3[04-8]|6[0245])"
    r"(?:\d{15,19}|\d{4}(\D)\d{4}\1\d{4}\1\d{4}(?:\1\d{3})?|\d{4}(\D)\d{6}\2\d{4,5})(?!\d)"
)
_ROUTING_WORD = re.compile(r"(?i)(?:routing|\baba\b)\D{0,20}\Z")


def _phones(run: str, before: str, after: str) -> Places:
    from phonenumbers import PhoneNumberMatcher

    if _is_joined(before, after):
        return
    shaped = [region for region, shape in _NATIONAL.items() if re.search(rf"(?<![\d.]){shape}(?!\.?\d)", run)]
    for region in _REGIONS if _PHONE_WORD.search(before) else [*shaped, *(["ZZ"] if "+" in run else [])]:
        yield from ((match.start, match.end) for match in PhoneNumberMatcher(run, region))


def _addresses(run: str, before: str, after: str) -> Places:
    if _is_joined(before, after) or ("." in run and _VERSION.search(before)):
        return
    with suppress(ValueError):
        if (address := ip_address(run)).is_global and not address.is_multicast:
            yield 0, len(run)


def _cards(run: str, before: str, after: str) -> Places:
    from stdnum import luhn
    from stdnum.us import rtn

    if _is_joined(before, after):
        return
    if _ROUTING_WORD.search(before) and rtn.is_valid(run[:9]):
        yield 0, 9
    for card in _CARD.finditer(run):
        digits = re.sub(r"\D", "", card[0])
        if luhn.is_valid(digits):
            yield card.span()
        elif card[1] and luhn.is_valid(digits[:16]):  # The security code follows.
            yield card.start(), card.end() - 4


def _ibans(run: str, before: str, after: str) -> Places:
    from stdnum import iban

    # The words that follow may look like further groups.
    ends = (word.end() for word in re.finditer(r"\S+", run[:45]) if word.end() >= 15)
    if end := next((end for end in ends if iban.is_valid(run[:end], check_country=False)), None):
        yield 0, end


def _is_joined(before: str, after: str) -> bool:
    """As digits are in a hash, a name or a decimal number."""
    return bool(re.search(r"(?a)(?:\w|\d\.)\Z", before) or re.match(r"(?a)\w|\.\d", after))


_RULES: tuple[tuple[str, str, str, Callable[[str, str, str], Places]], ...] = (
    ("phone", "phone", r"[+(]{0,2}[0-9](?:[ \u00a0().-]{0,2}[0-9]){7,}", _phones),
    ("ip", "ipv4", r"[0-9]+(?:\.[0-9]+){3,}", _addresses),
    ("ip", "ipv6", r"[23][0-9a-fA-F]{3}(?::{1,2}[0-9a-fA-F]{1,4}){2,7}", _addresses),
    ("financial", "card-or-routing-number", r"[0-9](?:[ \u00a0-]?[0-9]){8,}", _cards),
    ("financial", "iban", r"[A-Z]{2}[0-9]{2}(?: ?[A-Z0-9]){11,30}", _ibans),
)


def find_numbers(buffer: Buffer, kinds: frozenset[str]) -> Iterator[Span]:
    data = buffer.plain
    for kind, rule, expression, places in (rule for rule in _RULES if rule[0] in kinds):
        for start, end in buffer.places(expression, "plain", buffer.matching(expression, "plain")):
            run, before = data[start:end].decode(), data[max(0, start - 60) : start].rpartition(SEPARATOR)[2]
            for first, last in places(run, before.decode(errors="ignore"), data[end : end + 2].decode(errors="ignore")):
                yield Span(start + len(run[:first].encode()), start + len(run[:last].encode()), kind, rule)
