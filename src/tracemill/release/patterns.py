"""What the scanner does not look for: secrets known by their context, e-mail addresses and user names.

Polars finds the matches, in linear time, and `re` reads their groups, so each expression must suit both. None may
look around or use a word boundary; the checks that need the neighbouring text are in `accept`.
"""

import re
from collections.abc import Callable
from typing import NamedTuple


class Hit(NamedTuple):
    match: re.Match[str]
    value: str
    # The text on either side of the whole match.
    before: bytes
    after: bytes


class Pattern(NamedTuple):
    name: str
    kind: str
    # The last group that takes part in a match is the value.
    expression: re.Pattern[str]
    accept: Callable[[Hit], bool]


# What examples write in the place of a password.
NO_VALUE = ("pass", "password", "passwd", "pwd", "secret")
_STAND_IN = re.compile(
    r"^(?:[<{\[*]|\$[{(]|\$[A-Z_a-z]+$|\$[A-Z_0-9]+$|%[(s]|%\w+%$)|\{\w*\}|\.\.\.|[xX*]{6}|^(.)\1+$"
    r"|example|(?i:your[_-]|change[_-]?me|placeholder|dummy|redacted)"
)
_WORDS = re.compile(r"[_./~-]*(?:(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,}+|[A-Za-z](?![A-Za-z0-9]))\d{0,4}+[_./:-]*+)+")
_VARIABLE = re.compile(r"[A-Za-z_]+\d?(?:[._][A-Za-z_]+\d*)+|(?i:pass(?:word|wd)?|pwd?)\d")
_NOT_A_PASSWORD = re.compile(r"(?i)[a-z_.-]*(?:pass|pwd|secret)[a-z_.-]*|none|null|true|false|string|required|[~.]?/.*")
_PATH = re.compile(r"[~.]*/[a-z.]+/.*|.*\.(?:json|pem|key|txt|ya?ml)")
_CHARACTER_RUN = re.compile(r"[a-z]+|[A-Z]+|\d+")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{16,}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TOO_LONG_FOR_A_WORD = re.compile(r"[a-z]{20}|[A-Z]{20}")
_FILE_TYPES = frozenset("png jpg jpeg gif svg webp js ts css json txt html service socket patch yaml yml".split())
_SHARED_ACCOUNTS = frozenset(
    "user users username name you me root admin ubuntu debian ec2-user runner node app jovyan vscode linuxbrew "
    "shared public default guest all agent sandbox test data dev work project projects workspace model models code "
    "src coder developer appuser azureuser docker git www pi vagrant postgres codex claude".split()
)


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


def _is_key(hit: Hit) -> bool:
    return looks_random(hit.value) and not is_stand_in(hit.value)


def _is_vendor_key(hit: Hit) -> bool:
    return not (hit.value.startswith("sk") and hit.before[-1:].isalpha()) and _is_key(hit)


def _is_assigned_secret(hit: Hit) -> bool:
    key, value, quoted = hit.match["key"], hit.value, hit.match["bare"] is None
    if is_stand_in(value) or "://" in value or (" " in value and key.lower() != "passphrase"):
        return False
    if not quoted and hit.after[:1] in (b"(", b"[") and re.fullmatch(r"[\w.]+", value):
        return False
    if not quoted and _VARIABLE.fullmatch(value) and not key.isupper():
        return len(value) >= 20 and "." not in value and looks_random(value)
    # Without quotes a plain word is most often a variable or prose, except in an environment file.
    literal = quoted or (key.isupper() and hit.match["sign"] == "=")
    if key.lower() in ("token", "_key"):
        return len(value) >= 16 and looks_random(value) and not _PATH.fullmatch(value)
    if "pass" not in key.lower() and key.lower() != "pwd":
        unusual = looks_random(value) or (literal and mixes_letters_and_digits(value))
        return len(value) >= 8 and unusual and not _PATH.fullmatch(value)
    if len(value) < 6 or _NOT_A_PASSWORD.fullmatch(value):
        return False
    return literal or mixes_letters_and_digits(value) or (len(value) >= 12 and looks_random(value))


def _is_labelled_secret(hit: Hit) -> bool:
    """The context is weaker than an assignment, so the value itself must look the part."""
    key, sign, value = hit.match["key"].lower(), hit.match["sign"], hit.value
    if len(value) < 8 or is_stand_in(value) or _PATH.fullmatch(value) or hit.after in (b"(", b"[", b":"):
        return False
    if key in ("pass", "pw", "auth") and not re.search("[:=]", sign):
        return False
    if key.startswith(("pass", "pw", "identified", "requirepass")):
        quoted = sign[-1] in "\"'`" and not re.search("[,_]", value + sign)
        return (quoted or looks_random(value)) and not ("_" in value and _VARIABLE.fullmatch(value))
    return any(map(mixes_letters_and_digits, _UNBROKEN.findall(value))) or bool(_UUID.fullmatch(value))


def _is_given_password(hit: Hit) -> bool:
    value = hit.value
    return len(value) >= 6 and (mixes_letters_and_digits(value) or looks_random(value)) and not is_stand_in(value)


def _is_cookie(hit: Hit) -> bool:
    return any(len(part) >= 16 and looks_random(part) for part in re.findall(r"=([^\s;]+)", hit.value))


def _is_email(hit: Hit) -> bool:
    local, _, domain = hit.value.lower().partition("@")
    is_code = hit.after[:1] in (b"(", b"_") or domain.startswith(("self.", "np.", "torch."))
    is_url_password = re.search(rb"://[^\s/@]*:[^\s/@]*\Z", hit.before)
    return not (is_code or is_url_password or local == "git" or domain.rpartition(".")[2] in _FILE_TYPES)


def _is_user(hit: Hit) -> bool:
    # In `example.com/home/news`, the second word is a page.
    in_url = re.search(rb"https?://[^\s\"']*\Z", hit.before) and hit.match[0].startswith("/")
    return not in_url and hit.value.lower() not in _SHARED_ACCOUNTS


def _pattern(name: str, kind: str, expression: str, accept: Callable[[Hit], bool]) -> Pattern:
    return Pattern(name, kind, re.compile(expression), accept)


_KEY_WORDS = (
    r"(?P<key>(?i:password|passwd|passphrase|_pass|pwd|secret|token|credentials?"
    r"|(?:api|access|account|secret|private|auth|license|signing|encryption|master|subscription)[ _-]?keys?)|_KEY)"
)
_VALUE = r"""(?:b?\\*"([^"\n]{4,400})"|b?\\*'([^'\n]{4,400})'|`([^`\n]{4,400})`|(?P<bare>[^\s"'`,;&<>()\[\]{}\\]+))"""
_SIGN = r"""\\*["']?\]?(?:: ?str)?(?P<sign>[ \t]*(?::=|=>|[:=>])[ \t]*| is:? )"""
# A label, as in API_KEY_2, and what commands, SQL, calls, Markdown, XML and YAML put between it and its value.
_LABEL = (
    r"(?P<key>(?i:pass(?:word|wd)?|pw|secret|token|auth|identified by|requirepass|(?:api|access)[_-]?key)"
    r"|-key-data|login\(key)"
    r"(?:_[A-Z0-9_]+)?"
)
_LINK = r"""(?P<sign>(?:[ "'`*\\:=|,(]|<-|%3D|string =|value[:=]|\n +)+)"""
_MIXED_VALUE = r"([A-Za-z0-9_+/!@#$%^.~-]*(?:[A-Za-z!@#$][0-9]|[0-9][A-Za-z])[A-Za-z0-9_+/!@#$%^*.~-]*=*)"
# The options between a command and its password.
_OPTIONS = r"(?: [!-%'-:<-{]+){0,8}?"
_USER = r"\w(?:[\w.-]*\w)?"

# Matched after escapes such as a spelled-out \n have been blanked.
PATTERNS = (
    _pattern("assignment", "secret", _KEY_WORDS + _SIGN + _VALUE, _is_assigned_secret),
    _pattern("flag", "secret", r"--(?P<key>password|token|api-key|secret)(?P<sign> +)" + _VALUE, _is_assigned_secret),
    _pattern("label", "secret", _LABEL + _LINK + _MIXED_VALUE, _is_labelled_secret),
    _pattern(
        "command",
        "secret",
        rf"(?:mysql(?:dump|admin)?{_OPTIONS} -p|(?:sshpass|login|mongosh){_OPTIONS} -p |redis-cli{_OPTIONS} -a "
        r"""|wandb login )\\*["']?([^\s"'`\\;]+)""",
        _is_given_password,
    ),
    _pattern(
        "login",
        "secret",
        r"""(?:[Aa]uth|login)(?: ?= ?)?\(\\*["'][^\s,]+, ?\\*["']([^\s"'\\]+)""",
        _is_given_password,
    ),
    _pattern("cookie", "secret", r"""[Cc]ookie\\*["']?: *\\*["']?([A-Za-z0-9_.-]+=[^\n"'\\]+)""", _is_cookie),
    _pattern(
        "authorization",
        "secret",
        r"""(?i:bearer +|authorization\\*["']?: *f?\\*["']?(?:(?:bearer|basic|token|bot|apikey) +)?)"""
        r"([A-Za-z0-9._~+/-]{12,}=*)",
        _is_key,
    ),
    _pattern(
        "url-password", "secret", r"""://[^\s/:@"']*:([^\s/"'<>]{3,200})@""", lambda hit: not is_stand_in(hit.value)
    ),
    _pattern("url-key", "secret", r"[?&](?:key|sig|(?:X-Amz-)?Signature)=([A-Za-z0-9%_+/=-]{20,})", _is_key),
    _pattern(
        "vendor-key",
        "secret",
        r"((?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|hf_|gsk_|xai-|npm_|pypi-|xox[abeprs]-|AIza"
        r"|whsec_|ya29\.|GOCSPX-|tvly-|/api/webhooks/[0-9]+/|/bot[0-9]+:)[A-Za-z0-9_-]{20,}"
        r"|eyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*)",
        _is_vendor_key,
    ),
    _pattern("aws-key-id", "secret", r"(A[KS]IA[A-Z0-9]{16})", lambda hit: True),
    # Also one that was cut off before its last line.
    _pattern(
        "private-key",
        "secret",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:\s+[A-Z][A-Za-z-]+: [^\n]+)*"
        # Each line may start with its number, or with the mark of a diff, a quotation or a comment.
        r"(?:\s[\s>#-]*(?:[0-9]+[\t→:|] *)?[A-Za-z0-9+/=]{16,})+"
        r"(?:[\sA-Za-z0-9+/=]{0,20}-----END [A-Z ]*-----)?)",
        lambda hit: True,
    ),
    _pattern(
        "email", "email", r"([A-Za-z0-9À-ɏ][A-Za-z0-9À-ɏ._%+-]*@(?:[A-Za-z0-9À-ɏ-]+\.)+[A-Za-z]{2,24})", _is_email
    ),
)

# Matched in the text as it is, since the \n in C:\Users\nancy is no escape.
HOME_PATH = _pattern(
    "home-path",
    "user",
    rf"(?:/home[0-9]?|/Users|/c/users)\\?/({_USER})|%2F(?:home|Users)%2F({_USER})"
    rf"|:\\+[Uu]sers\\+(\w+ \w+)\\|:\\+[Uu]sers\\+({_USER})"
    # As Claude Code names a project's folder.
    r"""|/-(?:home|Users)-(\w+)|(?:[\s"']|[A-Z]-)-(?:home|Users)-(\w+)-""",
    _is_user,
)

# Images, sound and video, as a data URL or by the first bytes of PNG, JPEG, GIF and WebP.
MEDIA = r"(?:data:(?:image|audio|video)/[\w.+-]+;base64,|iVBORw0KGgo|/9j/[0-9]|R0lGOD[dl]h|UklGR)[A-Za-z0-9+/]{16,}=*"
