"""Finds the strings that look like a secret, wherever they stand. `nearby.py` decides whether each is one."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise, product
from string import ascii_letters, digits
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from tracemill.release.redaction.buffer import Buffer

# How a value looks:
# - `random` is seldom anything but a key or an id.
# - `digest` is hex or a UUID, as hashes and ids are too.
# - `chosen` is as people pick passwords, such as `Maple42`. With a mark, as in `Maple42!`, it counts as random.
# - `plain` is any other mix of letters and digits.
Shape = Literal["random", "digest", "chosen", "plain"]

_PART = "[A-Za-z0-9!#$%&*+./?@^_~-]"
# What words and names seldom hold. Polars passes over the runs without it, which spares Python most of a text.
_ODD = "[A-Za-z][!#$%&*+.@^_-]?[0-9]|[0-9][A-Za-z]|[a-z][A-Z][a-z]?[a-z]?[A-Z]|[A-Z][A-Z][a-z]|[b-df-hj-np-tv-xz]{6}"
_TOKEN = f"{_PART}*(?:{_ODD}){_PART}*=*"
_WHOLE = re.compile(f"(?<!{_PART}){_PART}+=*".encode())
_SHORTEST, _LONGEST = 8, 1000
# Names in code: in camel case, or of several parts, as `self.assertIsNone` and `sha256_of` are.
_HUMP = (
    "[A-Z]{1,5}[a-z]{3,12}|[A-Z]{6,7}[a-z]{4,12}|[A-Z][aeiouy][a-z]|[A-Z][hlr]y|[AEIOU][a-z]{2}"
    "|Is|In|If|Id|Of|On|Or|To|By|My|At|As|No|Up|Db|V[0-9]|SHA[0-9]+|AES[0-9]+|MD5"
)
_SHORT_HUMPS = "[A-Za-z][a-z]{2,12}(?:[A-Z][a-z]{2,12}){2,}"
_CAMEL = f"(?:[A-Za-z][a-z]{{1,12}})?(?:{_HUMP})+[A-Z]*|[A-Z][a-z]{{3,12}}[A-Z]+|{_SHORT_HUMPS}"
_NAME_PART = (
    f"(?:[a-z]{{1,14}}(?:[0-9]{{1,4}}[a-z]{{0,8}})?|[A-Z]{{1,14}}v?[0-9]{{0,4}}|[0-9]{{1,4}}|(?:{_CAMEL})[0-9]{{0,3}})"
)
_CONSTANT = "[A-Z][A-Z0-9]*(?:_[A-Z0-9]+){2,}(?:[+-][0-9]+)?"
_NAME = f"^[._*&%@-]*(?:{_CAMEL}|{_CONSTANT}|{_NAME_PART}(?:[._]+{_NAME_PART})+)[._=]*$"
_ESCAPE = re.compile(rb"\\[uUx][0-9a-fA-F]{2}")

# After each letter, those that follow it in 97% of the pairs in English words and names in code.
_FOLLOWERS = (
    "a:bcdfgiklmnprstuvxy b:aceijlorsuy c:acehiklortu d:adeilosu e:acdefgilmnpqrstvwxy f:aefilortu g:aehilnorsu "
    "h:aeiortu i:abcdefglmnoprstvxz j:eos k:aeis l:adefilostuy m:abeilmopsu n:acdefgiklnostuvy "
    "o:abcdefgiklmnoprstuvw p:aehiloprstuy q:u r:acdefgikmnorstuy s:acehikloqpstuy t:acdehiloprstuwy "
    "u:abcdefgilmnprst v:aeio w:aehinor x:ceipt y:eipst z:e"
)
_USUAL_PAIRS = frozenset(
    pair
    for first, _, *followers in map(list, _FOLLOWERS.split())
    for second in followers
    for pair in ((first, second), (first.upper(), second), (first.upper(), second.upper()))
)
# A separator, or one digit after another, says nothing either way.
_ODD_PAIRS = frozenset(product(ascii_letters + digits + "!#$%&*+?@^", repeat=2)) - {
    *product(digits, digits),
    *_USUAL_PAIRS,
}
_RUN = re.compile("[A-Za-z0-9]+")
_PIECE = re.compile("[A-Z][a-z]{2,}|[a-z]{3,}|(?<![A-Za-z0-9])[A-Z]{4,}(?![A-Za-z])")
_GROUPED = re.compile("(?:[A-Za-z0-9]{4,6}-){3,}[A-Za-z0-9]{4,6}")
UUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
HEX_OR_UUID = f"(?:[0-9a-f]{{16,}}|{UUID})"
_DIGEST = re.compile(rf"(?i)(?:^|[\W_]){HEX_OR_UUID}=*$")
# Numbers, variables, formats, tests, public keys, code points, and the ids that model APIs give.
_HARMLESS_START = re.compile(
    r"\W*(?:0[xX][0-9a-fA-F_.]{1,19}(?:[uUlL]+|p.*)?|[\d.]+e[+-]?\d+j?)$|\$[A-Z_0-9]+$|%\w+%$|%[a-z]\W?%"
    r"|Test[A-Z]\w+[a-z]\d$|AAAA[BCE]|GHSA-|\W*U\+[0-9A-F]{4}|"
    r"(?:token|user|username|key|secret)\d+$|(?:call|toolu|srvtoolu|msg|req|resp|rs|fc|run|file|chatcmpl|sha\d+)[_-]"
)
# Alphabets, example values, sums, times, file names, conditions, patterns and drawn paths. In small letters.
_HARMLESS_PART = re.compile(
    r"a-z|(?<![0-9a-f]{3})0-9|abcdefg|0123456789|9876543210|%0[ad]%|xxxxxx|\*{4}|example|your[_-]|change[_-]?me|placeholder|dummy|redacted|/%s|\*\*\w{1,3}$|-\d\dt\d\d"
    r"|\.(?:py|js|ts|json|txt|md|pem|key|crt|log|ya?ml|html|css|png|zip|gz|so|whl|sh)$"
    r"|\.[a-z_]{3,}(?:&&|\?[a-z?.])|&&[a-z]+\.[a-z]{3}|^/\^|^(?=.*\.\d)\d[\d.-]*(?:[achlmqstvz][\d.-]+)+$"
)
_PATH = re.compile(r"^(?:\.\.?|~)/|^//[\w.-]+\.[a-z]|(?:^|/)[a-z_.-]{3,}/(?:.*/)?[a-z_.-]{3,}(?:/|$)|^/[a-z]{3,}/")
# What is joined to a value: a flag, a user's name or emphasis before it, and a host, a parameter or a stop after it.
_JOINED = re.compile(
    r"(?://|-[pP](?=[^-])|[a-z_.]{3,}[/%](?=.{8})|\*\*(?=.+\*\*))?"
    r"(.+?)(?:(?<=.{10})@(?:[a-z][a-z0-9.-]+(?:/.*)?|//.*)|[?&]\w+=|\*\*)?[.?]*"
)
_CHOSEN = re.compile(r"(?=.*[A-Za-z]{2})(?=.*\d)(?:[A-Za-z0-9!#$%&*+?@^]+|(?:[A-Z][a-z]+\d*[._-])+\w*\d[!#$%&*?@]*)")
_WORDS_AND_DIGITS = re.compile(r"(?=[A-Z]|.*\d\d)(?:[A-Z]?[a-z]++\d*+[._-]?)+\d*(?<=\d)|(?:[A-Z][a-z]+\d+)+[A-Z][a-z]+")
# Long enough to leave out most numbered names, such as `issue1234`. `datetime64` ends in a width.
_SMALL_WORDS_AND_DIGITS = re.compile(r"[a-z]{8,}(?!(?:16|32|64|128|256|512)$)\d{2,4}")
_MARKED = re.compile(r"[a-z\d][!#$%&*?@^]+$|^[A-Z][a-z]*\d*[!#$%&*?@^]")
# Names that hold a number, and scores such as `Recall@10`.
_TERM = re.compile(
    r"sha\d|md[245]|utf\d|base(?:32|58|64|85)|b64|x509|oauth\d|int\d|(?:float|win|crc|amd|arm)\d\d|ipv[46]|pkcs|"
    r"(?:aes|rsa|rfc|iso|pep|http|kdf|argon|blake|sqlite|python|boto|urllib|psycopg|log4|socks|krb|pop|ec)\d|25519|"
    r"i18n|k8s|^2fa|^[a-z]+![01]$|system32|&#|auth0|(?<![a-z])v\d|^s3|^\d+[a-z]+$|@(?:\d|[125]0+|16|32|64|128|256)$"
)


class Candidate(NamedTuple):
    """The place and shape of a value that may be a secret."""

    start: int
    end: int
    shape: Shape


def token_places(buffer: Buffer) -> np.ndarray:
    """Returns a row of start and end for each token: a run of characters that may hold a value."""
    found = buffer.texts("plain").str.extract_all(_TOKEN).to_frame("token").with_row_index("text").explode("token")
    token = pl.col("token").str
    found = found.filter(token.len_bytes().is_between(_SHORTEST, _LONGEST)).filter(~token.contains(_NAME))
    text_starts = buffer.starts[found["text"].to_numpy()].tolist()
    places: list[int] = []
    data, end = buffer.plain, 0
    for first, spelled in zip(text_starts, found["token"].cast(pl.Binary).to_list(), strict=True):
        start = _place(data, spelled, max(end, first))
        end = start + len(spelled)
        places += start, end
    return np.array(places, np.int64).reshape(-1, 2)


def candidates(data: bytearray, places: np.ndarray) -> Iterator[Candidate]:
    """Yields the values in some of a buffer's `token_places`. `data` is that buffer's `plain`."""
    for start, end in places.tolist():
        if (found := _values_in(data[start:end].decode())) and not _ESCAPE.match(data, start - 1):
            for first, last, shape in found:
                yield Candidate(start + first, start + last, shape)


def _place(data: bytearray, token: bytes, at: int) -> int:
    """Returns where the token next stands whole, and not inside a longer one that was passed over."""
    while True:
        at = data.index(token, at)
        if (whole := _WHOLE.match(data, at)) and whole[0] == token:
            return at
        at += 1


def oddness(value: str) -> float:
    """Returns the share of neighbouring characters that a word would not have. It is about 0.8 for a key."""
    pairs = list(pairwise(value))
    odd = sum(map(_ODD_PAIRS.__contains__, pairs))
    return odd / max(odd + sum(map(_USUAL_PAIRS.__contains__, pairs)), 7)


def is_made_of_words(value: str) -> bool:
    """Tells whether half of a value reads as words. Names such as `DocXMLRPCServer` also hold abbreviations."""
    pieces = _PIECE.findall(value)
    sizes = [len(p) for p in pieces if sum(map(_ODD_PAIRS.__contains__, pairwise(p))) <= (len(p) - 1) // 4]
    return max(sizes, default=0) >= 4 and 2 * sum(sizes) >= len(value.replace("_", ""))


@lru_cache(1 << 14)
def _values_in(token: str) -> tuple[Candidate, ...]:
    """Returns the values within one token: long parts of a path, or the token less what is joined to it."""
    if "/" in token and _PATH.search(token.partition("@")[0] if token.startswith("//") else token):
        parts = re.finditer(r"(?<=/)[\w-]{20,}(?![^/?&.@])(?!\.\w)", token)
        return tuple(
            Candidate(*part.span(), kind) for part in parts if (kind := shape_of(part[0])) in ("random", "digest")
        )
    if token.isalnum():
        return (Candidate(0, len(token), shape),) if (shape := shape_of(token)) else ()
    value = _JOINED.fullmatch(token)
    return (Candidate(*value.span(1), shape),) if value and (shape := shape_of(value[1])) else ()


def shape_of(value: str) -> Shape | None:
    """Returns the way in which a value looks like a secret, or None if it does not."""
    if len(value) < _SHORTEST or len(set(value)) < 5:
        return None
    shape: Shape | None
    if len(value) >= 16 and _DIGEST.search(value):
        shape = "digest" if re.search("[a-fA-F]", value) and len(set(value)) > 6 else None
    elif _is_random(value):
        shape = "random"
    else:
        shape = _shape_as_password(value)
    if shape is None or _HARMLESS_START.match(value) or _HARMLESS_PART.search(value.lower()):
        return None
    return shape


def _shape_as_password(value: str) -> Shape | None:
    """Returns the shape of a value that is not random, but that a person may have picked as a password."""
    if len(value) > 40 or not _CHOSEN.fullmatch(value) or _TERM.search(value.lower()):
        return None
    if _MARKED.search(value):
        return "random"
    words = _SMALL_WORDS_AND_DIGITS if value.islower() else _WORDS_AND_DIGITS
    if words.fullmatch(value) or re.search("[!#$*@^]", value):
        return "chosen"
    return None if re.search("[a-z][A-Z][a-z]{2}", value) else "plain"


def _is_random(value: str) -> bool:
    """Tells whether a value looks drawn at random.

    Odd pairs are not enough: names in one case, such as `CKM_RSA_X931` and `x86_64-w64`, have many, but in short runs.
    """
    if len(value) < 10 or not (len(value) > 24 or oddness(value) >= 0.35):
        return False
    runs = _RUN.findall(value)
    if len(value) < 12 and len(runs) > 1 and re.search("[./-]", value):
        return False
    longest = max(runs, key=len, default="")
    if len(longest) >= 16 and oddness(longest) >= 0.4 and not is_made_of_words(longest):
        return True
    mixed = any(not (run.islower() or run.isupper() or run.istitle() or run.isdigit()) for run in runs)
    long = len(longest) >= 12 and not re.fullmatch(r"[0-9a-f]+|[a-z]+2[a-z]+", longest)
    varied = mixed or long or _GROUPED.fullmatch(value) or (re.search(r"[!#%+^]", value) and not value.islower())
    return bool(varied) and oddness(value) >= (0.6 if is_made_of_words(value) else 0.35)
