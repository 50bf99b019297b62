"""Tells phone numbers, public IP addresses, and card and bank numbers from other digits.

Each rule is given a run of text that might hold some, and the text on either side. It yields their places in the run.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import ip_address

from tracemill.release.redaction.buffer import SEPARATOR, Buffer, Span

Places = Iterator[tuple[int, int]]

_PHONE_WORD = re.compile(
    r"(?i)(?:(?<!head)(?<!ear)(?<!micro)(?<!smart)(?<!\bi)phone"
    r"|\btel(?![a-z])|mobile|\bcell\b|\bfax|\bcall(?:ed|ing)?\b|whatsapp|电话|手机|联系)\D{0,20}\Z"
)
# Without a country code or a word for a telephone, only these shapes are telling enough.
_NATIONAL = {
    "US": r"(?:1[ .-])?(?:\(\d{3}\) ?\d{3}[ .-]|\d{3}([.-])\d{3}\1)\d{4}",
    "CN": r"1[3-9]\d([ -]?)\d{4}\1\d{4}",
}
_REGIONS = ("US", "CN", "GB", "DE", "FR", "IN", "JP", "BR")
# After one of these, eleven digits are a quantity or an id, and no Chinese mobile.
_QUANTITY_WORD = re.compile(r"(?i)(?:bytes|size|length|count|total|memory|offset|seed|time|(?<![a-z])id)\W{1,4}\Z")
# A date, a decimal number or an IP address.
_NO_PHONE = re.compile(r"(?:19|20)\d\d-[01]\d-[0-3]\d(?!\d).*|\(?\d+\.\d+|\(?\d{1,3}(?:\.\d{1,3}){3}")
# A stand-in that begins with 000. Its last groups alone could pass for a number.
_ZEROED = re.compile(r"(?:\(?\+\d{1,3}\W+|\W*[01]?\W*)(?:0\W{0,2}){3}(?:\d\W{0,2}){,9}")
# The digits of the other stand-ins. Without their country code, they could pass for those of another country.
_FICTIONAL = re.compile(r"1?[2-9]9\d55501\d\d|0?7700900\d{3}")
# What stands before a version or a section's number: a word or a sign, a package that has four numbers, what pip says
# of an installed package, or the lines above it in a list of packages.
_VERSION = re.compile(
    r"(?i)(?:version\W{0,5}|[=~<>]=|[a-z]\d*-|\bv|(?:sections?|chapter|clause|chrome|edg|oid)[ /]|(?:##|§) ?"
    r"|\b(?:nvidia|opencv|types)[_-][\w-]+[ =:\"'(]+|(?:-packages|\(from [^()]*\)) \("
    r"|(?:^|\n)[\w.-]+  +\d+\.\d+(?:\.\d+)?\n[\w.-]+  +)\Z"
)
_CARD_WORD = re.compile(r"(?i)(?:card|visa|\bpan\b|卡)\D{0,20}\Z")
# Visa, Mastercard, American Express, Diners, JCB, Discover and UnionPay, whole or grouped as on the card.
_CARD = re.compile(
    r"(?<!\d)(?=4|5[1-5]|2[2-7]|3[04-8]|6[0245])"
    r"(?:\d{15,19}|\d{4}(\D)\d{4}\1\d{4}\1\d{4}(?:\1\d{3})?|\d{4}(\D)\d{6}\2\d{4,5})(?!\d)"
)
_ROUTING_WORD = re.compile(r"(?i)(?:routing|\baba\b)\D{0,20}\Z")


def find_numbers(buffer: Buffer, kinds: frozenset[str]) -> Iterator[Span]:
    """Yields the numbers of these kinds."""
    data = buffer.plain
    for kind, rule, expression, find_in_run in _RULES:
        if kind not in kinds:
            continue
        for start, end in buffer.places(expression, "plain", buffer.matching(expression, "plain")):
            run = data[start:end].decode()
            before = data[max(0, start - 160) : start].rpartition(SEPARATOR)[2].decode(errors="ignore")
            after = data[end : end + 2].decode(errors="ignore")
            for first, last in find_in_run(run, before, after):
                yield Span(start + len(run[:first].encode()), start + len(run[:last].encode()), kind, rule)


def read_phone(text: str) -> tuple[int, str] | None:
    """Returns the country code and the national number, if the text is a valid number in a country that we try."""
    from phonenumbers import NumberParseException, is_valid_number, national_significant_number, parse

    if re.search(r"[^\d\s+().-]", text):
        return None
    shaped = [region for region, shape in _NATIONAL.items() if re.fullmatch(shape, text)]
    for region in ["ZZ"] if "+" in text else [*shaped, *_REGIONS]:
        with suppress(NumberParseException):
            if is_valid_number(number := parse(text, region)):
                return number.country_code or 0, national_significant_number(number)
    return None


def _phones(run: str, before: str, after: str) -> Places:
    """Yields the valid phone numbers, less the stand-ins."""
    from phonenumbers import PhoneNumberMatcher

    if _is_joined(before, after) or _NO_PHONE.fullmatch(run) or _ZEROED.fullmatch(run):
        return
    if run.isdigit() and _QUANTITY_WORD.search(before):
        return
    shaped = [region for region, shape in _NATIONAL.items() if re.search(rf"(?<![\d.]){shape}(?!\.?\d)", run)]
    # ZZ is no region, and takes only numbers that have a country code.
    regions = _REGIONS if _PHONE_WORD.search(before) else [*shaped, *(["ZZ"] if "+" in run else [])]
    for region in regions:
        for match in PhoneNumberMatcher(run, region):
            if not _FICTIONAL.fullmatch(re.sub(r"\D", "", match.raw_string)):
                yield match.start, match.end


def _public_addresses(run: str, before: str, after: str) -> Places:
    """Yields the whole run if it is a public IP address and does not stand as a version does."""
    # One that ends in two zeros is a version or a whole network.
    if _is_joined(before, after) or run.endswith(".0.0"):
        return
    with suppress(ValueError):
        address = ip_address(run)
        is_public = address.is_global and not address.is_multicast
        if is_public and not (address.version == 4 and _VERSION.search(before)):
            yield 0, len(run)


def _cards_and_routing_numbers(run: str, before: str, after: str) -> Places:
    """Yields the card numbers, and a labelled routing number, that pass their checksums."""
    from stdnum import luhn
    from stdnum.us import rtn

    if _is_joined(before, after):
        return
    if _ROUTING_WORD.search(before) and rtn.is_valid(run[:9]) and not run.startswith("99"):
        yield 0, 9
    for card in _CARD.finditer(run):
        digits = re.sub(r"\D", "", card[0])
        # Few cards but UnionPay's have over 16 digits, and many ids and seeds do.
        if card[0] == digits and len(digits) > 16 and not digits.startswith("62") and not _CARD_WORD.search(before):
            continue
        if luhn.is_valid(digits):
            yield card.span()
        elif card[1] and luhn.is_valid(digits[:16]):  # The security code follows.
            yield card.start(), card.end() - 4


def _ibans(run: str, before: str, after: str) -> Places:
    """Yields the start of the run, if that is an IBAN with a valid checksum."""
    from stdnum import iban

    # Only a stand-in has these check digits, though they may pass the check.
    if run[2:4] == "00":
        return
    # The words that follow may look like further groups.
    ends = (word.end() for word in re.finditer(r"\S+", run[:45]) if word.end() >= 15)
    if end := next((end for end in ends if iban.is_valid(run[:end], check_country=False)), None):
        yield 0, end


def _is_joined(before: str, after: str) -> bool:
    """Tells whether the digits are a part of a hash, a name or a decimal number."""
    return bool(re.search(r"(?a)(?:\w|\d\.)\Z", before) or re.match(r"(?a)\w|\.\d", after))


# The kind, the rule's name, an expression for the runs that it is given, and the rule.
_RULES: tuple[tuple[str, str, str, Callable[[str, str, str], Places]], ...] = (
    ("phone", "phone", r"[+(]{0,2}[0-9](?:[ \u00a0().-]{0,2}[0-9]){7,}", _phones),
    ("ip", "ipv4", r"[0-9]+(?:\.[0-9]+){3,}", _public_addresses),
    ("ip", "ipv6", r"[23][0-9a-fA-F]{3}(?::{1,2}[0-9a-fA-F]{1,4}){2,7}", _public_addresses),
    ("financial", "card-or-routing-number", r"[0-9](?:[ \u00a0-]?[0-9]){8,}", _cards_and_routing_numbers),
    ("financial", "iban", r"[A-Z]{2}[0-9]{2}(?: ?[A-Z0-9]){11,30}", _ibans),
)
