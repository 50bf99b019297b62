"""Makes up what takes the place of a person's details: a value of the same shape that belongs to no one.

The key and the real value decide the stand-in. No rule flags one, since it comes from a range that is reserved or
invalid, so a redacted text passes a second search.
"""

import hmac
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from itertools import count
from string import ascii_uppercase, digits
from typing import NamedTuple
from urllib.parse import unquote

from tracemill.release.redaction.buffer import COLOUR
from tracemill.release.redaction.numbers import read_phone

# A made-up name is a start, one or more middles and an end. They were picked so as to spell no name in use.
_STARTS = (
    "bel bren cal cor dal dor dren fal fen gal gor hal hol jal jor kel kor lan lor mel "
    "mor nal nev orl pel pren quel ral ren sel sor tal tev tor ul val ven wel yor zel"
).split()
_MIDDLES = "ba bo da di du fa fi ga go ka ko mi mu pa po su ta va vo zi".split()
_ENDS = (
    "beth dor dric fen geth lek lith lorn meth mir nek neth nor quin reth rix thel thor vek ven vix wen wick wyn"
).split()
_WORD = f"(?:{'|'.join(_STARTS)})(?:{'|'.join(_MIDDLES)})+(?:{'|'.join(_ENDS)})"
_MADE_UP_NAME = re.compile(f"(?i){_WORD}(?:[ ._-]{_WORD})*[0-9]{{0,4}}".encode())
_GAP = re.compile(r"[ ._-]+")
_MOST_WORDS = 3

# RFC 5737 keeps these for documentation.
_EXAMPLE_NETWORKS = ("192.0.2", "198.51.100", "203.0.113")
# The best ranges are small. After this many stand-ins that others have, a value gets one from a wider range.
_NARROW_ATTEMPTS = 8
# Only a range that is all but used up takes this many. The value then shares a stand-in.
_MOST_ATTEMPTS = 64


class _Dice:
    """A source of numbers that depend only on the key, the value and the attempt."""

    def __init__(self, key: bytes, identity: str, attempt: int) -> None:
        # Zero for the best range, and more for each wider one.
        self.widening = attempt // _NARROW_ATTEMPTS
        self._seed = hmac.digest(key, f"{attempt} {identity}".encode(), "sha256")
        self._throws = count()

    def below(self, limit: int) -> int:
        return int.from_bytes(hmac.digest(self._seed, b"%d" % next(self._throws), "sha256")) % limit

    def choice(self, among: Sequence[str]) -> str:
        return among[self.below(len(among))]

    def digits(self, length: int) -> str:
        return "".join(self.choice(digits) for _ in range(length))


class _PersonalValue(NamedTuple):
    """A name, address or number that has been parsed, with the way to make its stand-in."""

    # The same for all spellings of the value.
    identity: str
    # Draws a stand-in for that identity.
    draw: Callable[[str, _Dice], str]
    # Spells a drawn stand-in as the value was spelled.
    spell: Callable[[str], str]


class StandIns:
    """The stand-ins of one release. `attempts` is what `avoid_clashes` returned."""

    def __init__(self, key: bytes, attempts: Mapping[str, int]) -> None:
        self._key, self._attempts = key, attempts

    def of(self, kind: str, value: str) -> str | None:
        """Returns a value's stand-in.

        Returns None if the kind has no stand-ins, or if findings overlapped and the value lacks the kind's shape.
        """
        if kind not in PERSONAL or (parsed := _read(kind, value)) is None:
            return None
        attempt = self._attempts.get(parsed.identity, 0)
        return parsed.spell(_drawn(self._key, parsed.draw, parsed.identity, attempt))


def avoid_clashes(key: bytes, values: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Finds a stand-in of its own for each kind and value.

    Returns, for each value whose first draw was taken, the attempt that gave it a free one.
    """
    waiting = {parsed.identity: parsed.draw for kind, value in values if (parsed := _read(kind, value))}
    taken: set[str] = set()
    attempts = {}
    for attempt in range(_MOST_ATTEMPTS):
        for identity in sorted(waiting):
            if (drawn := _drawn(key, waiting[identity], identity, attempt)) not in taken:
                taken.add(drawn)
                del waiting[identity]
                if attempt:
                    attempts[identity] = attempt
    return attempts


def is_made_up_name(value: bytes) -> bool:
    """Tells whether a value is the stand-in for a name."""
    return bool(_MADE_UP_NAME.fullmatch(value))


@lru_cache(1 << 14)
def _drawn(key: bytes, draw: Callable[[str, _Dice], str], identity: str, attempt: int) -> str:
    return draw(identity, _Dice(key, identity, attempt))


@lru_cache(1 << 14)
def _read(kind: str, value: str) -> _PersonalValue | None:
    return _READERS[kind](unicodedata.normalize("NFC", re.sub(COLOUR, "", value)))


def _read_name(value: str) -> _PersonalValue:
    """Parses a name. `ann.lee` and `Ann Lee` are one person, whose stand-in keeps the case and separators of each."""
    name = value.strip(" ._-")

    def spell(drawn: str) -> str:
        gaps = iter(_GAP.findall(name))
        spelled = re.sub(" ", lambda _: next(gaps)[-1], drawn)
        if name.islower():
            return spelled
        return spelled.upper() if name.isupper() else spelled.title()

    return _PersonalValue(_GAP.sub(" ", name.lower()), _draw_name, spell)


def _draw_name(name: str, dice: _Dice) -> str:
    """Draws a name with as many words, and as many digits at its end, as the real one has, up to a limit."""
    syllables = [_STARTS, *[_MIDDLES] * (1 + dice.widening), _ENDS]
    words = ["".join(map(dice.choice, syllables)) for _ in name.split(" ")[:_MOST_WORDS]]
    final_digits = len(name) - len(name.rstrip(digits))
    return " ".join(words) + dice.digits(min(4, final_digits))


def _read_email(value: str) -> _PersonalValue | None:
    if not (sign := re.fullmatch(r"[^\s@]+(@|%(?:25)?40)[^\s@]+", value)):
        return None
    address = value if sign[1] == "@" else unquote(unquote(value))
    return _PersonalValue(address.lower(), _draw_email, lambda drawn: drawn.replace("@", sign[1]))


def _draw_email(address: str, dice: _Dice) -> str:
    name = _draw_name(_GAP.sub(" ", address.partition("@")[0]), dice)
    return f"{name.replace(' ', '.')}@example.{dice.choice(('com', 'org', 'net'))}"


def _read_phone(value: str) -> _PersonalValue | None:
    if (phone := read_phone(value)) is None:
        return None
    return _PersonalValue(f"+{phone[0]} {phone[1]}", _draw_phone, lambda drawn: _written_over(value, drawn.split()[1]))


def _draw_phone(phone: str, dice: _Dice) -> str:
    country, number = phone.split()
    # The numbers for fiction. An area code with a 9 in the middle is reserved too.
    if country == "+1" and not dice.widening:
        return f"+1 {2 + dice.below(8)}9{dice.digits(1)}55501{dice.digits(2)}"
    if country == "+44" and len(number) == 10 and not dice.widening:
        return f"+44 7700900{dice.digits(3)}"
    # No country's numbers begin so.
    return f"{country} 000{dice.digits(len(number) - 3)}"


def _read_address(value: str) -> _PersonalValue | None:
    try:
        address = ip_address(value)
    except ValueError:
        return None
    return _PersonalValue(address.exploded, _draw_ipv4 if address.version == 4 else _draw_ipv6, str)


def _draw_ipv4(_: str, dice: _Dice) -> str:
    if not dice.widening:
        return f"{dice.choice(_EXAMPLE_NETWORKS)}.{1 + dice.below(254)}"
    # 240.0.0.0/5 is reserved for future use.
    return str(IPv4Address((240 << 24) + dice.below(1 << 27)))


def _draw_ipv6(address: str, dice: _Dice) -> str:
    """Draws from 2001:db8::/32, which is for documentation. Groups of zeros stay, so a short address stays short."""
    *middle, _ = address.split(":")[2:]
    filled = [group != "0000" or dice.widening > 0 for group in middle] + [True]
    groups = (f"{1 + dice.below(0xFFFF):x}" if is_filled else "0" for is_filled in filled)
    return str(IPv6Address(":".join(["2001", "db8", *groups])))


def _read_account(value: str) -> _PersonalValue | None:
    number = re.sub(r"[\s-]", "", value)
    if not re.fullmatch(r"[0-9]{9,19}|[A-Z]{2}[0-9]{2}[A-Z0-9]+", number):
        return None
    return _PersonalValue(number, _draw_account, lambda drawn: _written_over(value, drawn))


def _draw_account(number: str, dice: _Dice) -> str:
    """Draws a number that no account has: an IBAN with check digits 00, or a routing number or card that begins with
    99.
    """
    from stdnum import luhn

    if not number.isdigit():
        return f"{number[:2]}00" + "".join(dice.choice(digits if c.isdigit() else ascii_uppercase) for c in number[4:])
    if len(number) == 9:
        return f"99{dice.digits(7)}"
    card = f"9999{dice.digits(len(number) - 5)}"
    return card + str(luhn.calc_check_digit(card))


def _written_over(value: str, characters: str) -> str:
    """Writes the characters over the last letters and digits of the value. Its prefix and separators stay."""
    left = list(characters)
    return "".join(reversed([left.pop() if old.isalnum() and left else old for old in reversed(value)]))


_READERS: dict[str, Callable[[str], _PersonalValue | None]] = {
    "user": _read_name,
    "name": _read_name,
    "email": _read_email,
    "phone": _read_phone,
    "ip": _read_address,
    "financial": _read_account,
}
# The kinds of finding that get stand-ins.
PERSONAL = frozenset(_READERS)
