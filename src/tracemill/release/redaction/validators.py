"""Tell a real secret from code and prose that only match its pattern."""

import re
from typing import NamedTuple

from tracemill.release.redaction.policy import PLACEHOLDER


class Hit(NamedTuple):
    match: re.Match[str]
    value: str
    # The text on either side of the whole match.
    before: bytes
    after: bytes


# What examples write in the place of a password.
NO_VALUE = ("pass", "password", "passwd", "pwd", "secret", "token")
_STAND_IN = re.compile(
    r"^(?:[<{\[*]|\$[{(]|\$[A-Z_a-z]+$|\$[A-Z_0-9]+$|%[(s]|%\w+%$)|\{\w*\}|\.\.\.|[xX*]{6}|^(.)\1+$"
    r"|example|(?i:your[_-]|change[_-]?me|placeholder|dummy|redacted)"
)
_WORDS = re.compile(r"[_./~-]*(?:(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,}+|[A-Za-z](?![A-Za-z0-9]))\d{0,4}+[_./:-]*+)+")
_VARIABLE = re.compile(r"[A-Za-z_]+\d?(?:[._][A-Za-z_]+\d*)+|(?i:pass(?:word|wd)?|pwd?)\d")
_WITH_FALLBACK = re.compile(r"[A-Za-z_]+(?:\??\.[A-Za-z_]+)+(?:\?\?|\|\|).*")
# The code from the end of a label, as in `ask("Password:"),show("...")`, to the next string.
_BETWEEN_STRINGS = re.compile(r"[),].*\w\(")
_NOT_A_PASSWORD = re.compile(r"(?i)[a-z_.-]*(?:pass|pwd|secret)[a-z_.-]*|none|null|true|false|string|required|[~.]?/.*")
# A header or a class, as in `X-Access-Token` and `GcpTokenProvider`.
_NAMES_ITSELF = re.compile(r"(?=.*(?:Token|Secret|Key|Credential))(?:X-|_)?(?:[A-Z]+[a-z]{2,}\d*-?)+(?<!\d)(?:Id)?")
_TYPE = re.compile(r"(?=.*[a-z]{4})[a-z]?(?:[A-Z][a-z]+){2,}")
_QUALIFIED_TYPE = re.compile(r"[\w.]+P(?:rivate|ublic)Key[A-Za-z]*|_\w+\.[A-Z][A-Za-z]+")
_DOTTED_NAME = re.compile(r"[a-z]+(?:\.[A-Za-z]{0,12}+[a-z]*+\d?)+(?:[/-][a-z]+(?:Id|\d)?)*")
_PATH = re.compile(r"[~.]*/[a-z.]+/.*|.*\.(?:json|pem|key|txt|ya?ml)")
_CHARACTER_RUN = re.compile(r"[a-z]+|[A-Z]+|\d+")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{16,}")
_TOO_LONG_FOR_A_WORD = re.compile(r"[a-z]{20}|[A-Z]{20}")


def looks_random(value: str) -> bool:
    """Keys switch between capitals, small letters and digits far more often than words and names do."""
    runs = len(_CHARACTER_RUN.findall(value))
    if any(map(mixes_letters_and_digits, _UNBROKEN.findall(value))) or _TOO_LONG_FOR_A_WORD.search(value):
        return True
    if _WORDS.fullmatch(value):
        return len(value) >= 10 and runs > (0.35 if len(value) >= 16 else 0.5) * len(value)
    return runs >= 4 and any(map(str.isalpha, value))


def mixes_letters_and_digits(value: str) -> bool:
    return any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def is_stand_in(value: str) -> bool:
    """As in `$TOKEN`, `<your key>` or `xxxxxxxx`."""
    return bool(_STAND_IN.search(value)) or value.lower() in NO_VALUE


def is_key(hit: Hit) -> bool:
    return looks_random(hit.value) and not is_stand_in(hit.value)


def is_vendor_key(hit: Hit) -> bool:
    return not (hit.value.startswith(("sk", "xai")) and hit.before[-1:].isalpha()) and is_key(hit)


def is_assigned_secret(hit: Hit) -> bool:
    key, value, quoted = hit.match["key"], hit.value, hit.match["bare"] is None
    if is_stand_in(value) or "://" in value or (" " in value and key.lower() != "passphrase"):
        return False
    if _NAMES_ITSELF.fullmatch(value) or (not quoted and _QUALIFIED_TYPE.fullmatch(value)):
        return False
    if not quoted and not key.isupper() and _TYPE.fullmatch(value):
        return False
    if not quoted and hit.after[:1] in (b"(", b"[") and re.fullmatch(r"=*[\w.]+(?:(?:::|[?=])[\w.]+)*", value):
        return False
    if (_BETWEEN_STRINGS if quoted else _WITH_FALLBACK).fullmatch(value):
        return False
    if not quoted and _VARIABLE.fullmatch(value) and not key.isupper():
        return len(value) >= 20 and "." not in value and looks_random(value)
    # Without quotes a plain word is most often a variable or prose, except in an environment file.
    literal = quoted or (key.isupper() and hit.match["sign"] == "=")
    if "pass" not in key.lower() and _DOTTED_NAME.fullmatch(value):
        return False
    if key.lower() in ("token", "_key"):
        return len(value) >= 16 and looks_random(value) and not _PATH.fullmatch(value)
    if "pass" not in key.lower() and key.lower() != "pwd":
        unusual = looks_random(value) or (literal and mixes_letters_and_digits(value))
        return len(value) >= 8 and unusual and not _PATH.fullmatch(value)
    if len(value) < 6 or _NOT_A_PASSWORD.fullmatch(value):
        return False
    return literal or mixes_letters_and_digits(value) or (len(value) >= 12 and looks_random(value))


def is_pgpass(hit: Hit) -> bool:
    return (
        not is_stand_in(hit.value) and not (hit.value.isalpha() and hit.value.islower()) and hit.value.count(":") <= 1
    )


def is_given_password(hit: Hit) -> bool:
    value = hit.value
    return len(value) >= 6 and (mixes_letters_and_digits(value) or looks_random(value)) and not is_stand_in(value)


def is_cookie(hit: Hit) -> bool:
    parts = re.findall(r"=([^\s;]+)", re.sub(PLACEHOLDER, "", hit.value))
    return any(len(part) >= 16 and looks_random(part) for part in parts)
