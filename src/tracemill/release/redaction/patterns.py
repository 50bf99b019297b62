"""Lists what the scanner does not seek: secrets known by their context, e-mail addresses and user names.

Polars finds the matches, in linear time, and `re` reads their groups, so each expression must suit both. None may
look around or use a word boundary; the checks that need the neighbouring text are in `accept`. One with
a `(?i:` group is also tried in lower case, so it may use no `\\S`, `\\W` or `\\D`, nor exclude a capital.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from tracemill.release.redaction import validators
from tracemill.release.redaction.buffer import Form
from tracemill.release.redaction.validators import Hit, is_example_value


class Pattern(NamedTuple):
    """One rule: an expression, and a validator that accepts or rejects each of its matches."""

    name: str
    kind: str
    # The last group that takes part in a match is the value.
    expression: re.Pattern[str]
    accept: Callable[[Hit], bool]
    form: Form = "plain"
    # Quicker expressions. Every text with a match holds one of them.
    cues: tuple[str, ...] = ()


def _pattern(
    name: str, kind: str, expression: str, accept: Callable[[Hit], bool], *cues: str, form: Form = "plain"
) -> Pattern:
    return Pattern(name, kind, re.compile(expression), accept, form, cues)


_KEY_WORDS = (
    r"(?P<key>(?i:password|passwd|passphrase|_pass|pwd|secret|token|credentials?"
    r"|(?:api|access|account|secret|private|auth|license|signing|encryption|master|subscription)[ _-]?keys?)|_KEY)"
)
_VALUE = r"""(?:b?\\*"([^"\n]{4,400})"|b?\\*'([^'\n]{4,400})'|`([^`\n]{4,400})`|(?P<bare>[^\s"'`,;&<>()\[\]{}\\]+))"""
_SIGN = r"""\\*["']?\]?(?:: ?str)?(?P<sign>[ \t]*(?::=|=>|[:=>])[ \t]*| is:? )"""
# A search skips ahead fastest if it starts with few words, and with none as short as two letters beside the others.
_ASSIGNMENT_CUE = "(?i:pass(?:word|wd|phrase)?|pwd|secret|token|credentials?|keys?)" + _SIGN
# The options between a command and its password.
_OPTIONS = r"(?: [!-%'-:<-{]+){0,8}?"
# What stands before the password. Here it need not look like one, as it must for the rule in `nearby.py`.
_PASSWORD_FLAGS = {
    "mysql|mysqldump|mysqladmin|mariadb|7z|7za|rar": "-p",
    "sshpass|login|mongo|mongosh|mongodump|mongorestore": "-p ",
    "zip|sqlcmd|ipmitool|mosquitto_pub|mosquitto_sub": "-P ",
    "ldapsearch|ldapadd|ldapmodify": "-w ",
    "redis-cli": "-a ",
    "wandb": "login ",
}
_COMMAND = "|".join(f"(?:{programs}){_OPTIONS} {flag}" for programs, flag in _PASSWORD_FLAGS.items())
_GIT_NAME = r"(?:user\.name|GIT_(?:AUTHOR|COMMITTER)_NAME)"
_NAME = r"\w[\w.,'’\u0300-\u036f-]*\w(?: [\w.'’\u0300-\u036f-]*[\w.]){0,4}"
_USER = r"\w(?:[\w.-]*\w)?"

PATTERNS = (
    _pattern("assignment", "secret", _KEY_WORDS + _SIGN + _VALUE, validators.is_assigned_secret, _ASSIGNMENT_CUE),
    _pattern(
        "flag",
        "secret",
        r"--(?P<key>password|token|api-key|secret)(?P<sign> +)" + _VALUE,
        validators.is_assigned_secret,
    ),
    _pattern("command", "secret", rf"""(?:{_COMMAND})\\*["']?([^\s"'`\\;]+)""", validators.is_given_password),
    _pattern(
        "pgpass",
        "secret",
        r"""[\w*]:(?:[0-9]{4,5}|\*):[A-Za-z_*][\w*-]*:[A-Za-z_*][\w.@*-]*:([^\s"'`]{4,})""",
        validators.is_pgpass,
        r":(?:[0-9]+|\*):[A-Za-z_*]",
    ),
    _pattern(
        "number",
        "secret",
        r"(?:[Pp]ass(?:word|code)|PIN|密码|口令)(?: is|是|为)?[ :：=“]+([0-9]{4,})|(?:密码|口令)[是为]?([0-9]{4,})",
        lambda hit: not hit.after.isalnum() and not hit.before[-1:].isupper(),
    ),
    _pattern("cookie", "secret", r"""[Cc]ookie\\*["']?: *\\*["']?([A-Za-z0-9_.-]+=[^\n"'\\]+)""", validators.is_cookie),
    _pattern(
        "authorization",
        "secret",
        r"""(?i:bearer +|authorization\\*["']?: *f?\\*["']?(?:(?:bearer|basic|token|bot|apikey) +)?)"""
        r"([A-Za-z0-9._~+/-]{12,}=*)",
        validators.is_key,
    ),
    _pattern(
        "url-password",
        "secret",
        r"""://[^\s/:@"']*:([^\s/"'<>]{3,200})@""",
        lambda hit: not is_example_value(hit.value),
    ),
    _pattern("url-key", "secret", r"[?&](?:key|sig|(?:X-Amz-)?Signature)=([A-Za-z0-9%_+/=-]{20,})", validators.is_key),
    _pattern(
        "vendor-key",
        "secret",
        r"((?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|hf_|gsk_|xai-|npm_|pypi-|xox[abeprs]-|AIza"
        r"|whsec_|ya29\.|GOCSPX-|tvly-|/api/webhooks/[0-9]+/|/bot[0-9]+:)[A-Za-z0-9_-]{20,}"
        r"|eyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*)",
        validators.is_vendor_key,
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
        "email",
        "email",
        r"([A-Za-z0-9À-ɏ][A-Za-z0-9À-ɏ._%+-]*@(?:[A-Za-z0-9À-ɏ-]+\.)+[A-Za-z]{2,24})",
        validators.is_email,
    ),
    _pattern(
        "email-in-url",
        "email",
        r"(?:%[0-9A-F]{2})?([A-Za-z0-9](?:[A-Za-z0-9._+-]|%2[Bb])*%(?:25)?40(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,24})",
        validators.is_email,
        "%(?:25)?40",
    ),
    _pattern(
        "git-author",
        "user",
        rf"""(?:(?:Author|Commit|Committer|Tagger|From|-[Bb]y): +|(?:author|committer|tagger)[ =])"""
        rf"""["']?({_NAME})"? +<[^\s<>]+[@\]]"""
        rf"""|{_GIT_NAME}(?: +|=)\\?["']({_NAME})"""
        rf"|{_GIT_NAME}=({_USER}(?: [A-ZÀ-Þ][a-zß-ɏ.'][\w-]*)*)",
        validators.is_author,
        "<[^ <>]+[@\\]]",
        r"user\.name|GIT_",
    ),
    _pattern(
        "git-blame",
        "user",
        rf"[0-9a-f]{{7}} (?:[^\s()]+ +)?\(({_NAME}) +[0-9-]{{10}} [0-9:]{{8}} [+-][0-9]{{4}} +[0-9]+\)",
        validators.is_author,
        " [+-][0-9]{4} +[0-9]+\\)",
    ),
    _pattern(
        "home-path",
        "user",
        rf"(?:/home[0-9]?|/Users|/c/users)\\?/({_USER})|%2F(?:home|Users)%2F({_USER})"
        rf"|:\\+[Uu]sers\\+(\w+ \w+)\\|:\\+[Uu]sers\\+({_USER})"
        # As Claude Code names a project's folder.
        r"""|[/\\](?:-mnt-c|[A-Za-z]-)?-(?:home|Users)-(\w+)|(?:[\s"'`=:(\[]|[0-9]m|[A-Z]-)-(?:home|Users)-(\w+)""",
        validators.is_user,
        "home|[Uu]sers",
        form="raw",  # The \n in C:\Users\nancy is no escape.
    ),
)

# Images, sound and video, as a data URL or by the first bytes of PNG, JPEG, GIF and WebP. No rule may
# change them, since whatever it finds in their Base64 is chance.
MEDIA = r"(?:data:[\w.+-]+/[\w.+-]+;base64,|iVBORw0KGgo|/9j/[0-9]|R0lGOD[dl]h|UklGR)[A-Za-z0-9+/]{16,}=*"
