"""Finds the passwords that people choose, such as `tiger42`, by where they stand.

Code and logs are full of numbered names of the same shape. So the search starts at the words and programs that go with
a password, and takes a value only in a place that is meant for one.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from string import ascii_letters, digits
from typing import NamedTuple

from tracemill.release.redaction.buffer import Buffer, Span
from tracemill.release.redaction.candidates import Candidate
from tracemill.release.redaction.cues import HARMLESS, PASSWORD, PROGRAMS, SAME_AS, reach_of, words_of
from tracemill.release.redaction.policy import PLACEHOLDER
from tracemill.release.redaction.secret_columns import in_secret_columns, table_starts
from tracemill.release.redaction.validators import is_example_value

_PROGRAM = PROGRAMS.replace(" ", "|") + "|redis-cli|openssl"
# In small letters. Every rule below needs one of these near the value.
_CUE = "|".join(
    [
        r"_pass|pass(?:[wpc]|in[^g]|out|[^a-z\n])|pw[^a-z]|pwd|psk|secret|cred|auth(?:[^o]|ori)",
        r"log(?:ged|ging)?[ -]?[io]n|stringdata",
        r"sign(?:ed)?[ _-]?in|connect|admin|root|user|identified|community|unlock|wi-?fi|securestring|sudo -s|crypt",
        r"""ssh |[ /]-?[up][ :]| -[a-z]p |sudo |locked|register""",
        r"""@tcp\(|["'](?:sa|postgres)["']|bind|账号|帐号|用户|登录""",
        r"""account|protected|keystore|hash::|jdbc:|smtp|ftp|imap|key[ :=]+[a-z]+[0-9]|["'], ?["'][a-z]{3,}[0-9]{2}""",
        _PROGRAM,
        SAME_AS["password"],
    ]
)
_WORD_WITH_DIGIT = "[a-z][!#$%&*+.@^_-]?[0-9]|[0-9!][a-z]{3}"
# In bytes, how far a value may lie before its cue and after it, and how long it may be.
_VALUE_TO_CUE, _CUE_TO_VALUE, _LONGEST = 100, 260, 60

# The shape of a value.
_CHARACTERS = (ascii_letters + digits + "!#$%&*+?@^_.~-").encode()
_REST = re.compile(b"[%s]*" % re.escape(_CHARACTERS))
_DIGIT_OR_MARK = re.compile(rb"[0-9!](?:(?<=[A-Za-z].)|(?<=[A-Za-z][!#$%&*+.@^_-].)|(?=[A-Za-z]{3}))")
# A flag, a user's name or emphasis before the value, and a parameter or a stop after it.
_JOINED = re.compile(r"(?:-[pP](?!ass)|[a-z_.]{3,}%(?=[A-Za-z])|\*\*)?(.+?)(?:&[a-z_]+|\*\*)?[.?]*")
_NO_PASSWORD = re.compile(
    r"(?i)^[-.$%&*@_~+?^]|^[0-9a-f-]{12,}$|^0x|^\d+[a-z]{1,7}$|\d\.\d|%[sd]|^(?:self|this|args|cls)\.|^[a-z_]+!$"
    r"|^(?:[a-z]+_|new|old)?(?:pass(?:word|wd)?|pwd?|secret|token|key)_?\d$|^\w+\.[a-z_]+\d$|^\d+#|^[a-z]+\+\d$|-\d+-|-[a-z]\d$"
    r"|\.[a-z]{2,5}$"
    # Names that hold a number.
    r"|(?<![a-z])(?:sha|md|utf|base|b|x|oauth|u?int|float|complex|win|crc|amd|arm|ipv|pkcs|aes|rsa|rfc|iso|pep|https?"
    r"|pbkdf|argon|blake|sqlite|python|py|boto|urllib|psycopg|socks|krb|pop|imap|ec|ed|tls|ssl|tlsv|sslv|ntlmv|cp|latin"
    r"|cve|bpo|gh|gpt|llama|qwen|fido|es|hs|rs|v|datetime|timedelta|system|mysql|java|php|ubuntu|debian|centos"
    r"|alpine|postgres|bcrypt|resnet|vgg|cifar|yolo|bfloat|fp|bf|cuda|gpu|cpu|zip|dup|windows|euc|ibm|big|koi)[_-]?\d+"
    r"(?![a-z\d]*!)(?![a-z]{3})|^(?:log4j|neo4j|auth0|i18n|k8s)|^[a-z]{2}-[a-z]+-\d$"
)
# What people number. Such a name is a password only right after the word.
_NUMBERED = re.compile(
    r"(?i)(?:.*[._@-])?(?:user|host|server|srv|node|worker|db|database|web|app|prod|dev|staging|stage|build|box|vm|pod"
    r"|client|device|sensor|switch|router|cluster|replica|shard|instance|machine|tenant|account|customer|group|team"
    r"|project|site|domain|table|field|column|col|row|item|file|line|page|step|task|job|run|case|issue|ticket|port"
    r"|arg|param|value|val|name|var|foo|bar|conn|session|channel|topic|queue|bucket|disk|eth|wlan|backup|release|error"
    r"|version|attempt|label|input|text|form|id|proj|pr|layer|epoch|seed|model|test|sample|data|dir|module|thread)[._-]?\d+|test_.*"
)
# A word or two and a number of two digits or more, or a closing mark.
_TYPICAL = re.compile(r"[A-Za-z]{3,}(?:[._@#-]?[A-Za-z]+)?[._@#-]?\d{2,6}[!#$*?@]*|[A-Za-z\d]*\d[A-Za-z\d]*[!#$*]+")

# What stands before a value.
_OPENING = r"""[\s\\"'`*“「(\[]*\Z"""
_LINK = re.compile(
    r"(?:[:=：>→/,—]|:-| -|[^\x00-\x7f]|(?<![\w-])(?i:is|was|to|be|now|still|it's|by|use|try|with|using|and|ist|lautet"
    r"|es|est|uses|type|enter|--value|--body))" + _OPENING
)
_PREPOSITION = re.compile(r"(?i)(?<![\w-])(?:for|on|of|in|at|from|as|the|an?|into|under|via|import)\s[\\\"'`]*\Z")
_OTHER_FLAG = re.compile(r"(?<![\w-])-[huUdDHSnifot]" + _OPENING)
_OTHER_LABELS = HARMLESS | frozenset(
    "user username uid name host hostname server db database dbname schema table port domain realm role group ssid "
    "method algorithm scheme encoding format namespace tenant region profile email label field for".split()
)
_FLAG = re.compile(r"(?:(?<![\w-])-(?:[pPwakNAX]|[a-z]p)|/r?p:?|<<<)" + _OPENING)
_PASSWORD_FLAG = re.compile(r"(?:(?<![\w-])-(?:[pPw]|[xrua]p)|\s/r?p:?)" + _OPENING)
# To these, `-p` means a folder, a package, a project or a port.
_OTHER_P = re.compile(
    r"\b(?:mkdir|cargo|pytest|compose|docker run|tmux|install|cp|scp|ps|nix-shell|conda|tsc|tox|git)\b"
)
_HAS_USER = re.compile(r"(?<![\w-])(?:-[uU]|--user(?:name)?|/u:)|\blogin\b|unlock")
_HAS_PROGRAM = re.compile(rf"(?<![\w.])(?:{_PROGRAM})(?:[_-]\w+)? ")
# These commands take the password as an argument without a flag.
_SETS_ACCOUNT = re.compile(
    r"(?:passw(?:or)?d|passphrase|(?:add|create|authenticate)[_-]?(?:super)?(?:user|admin)\S*|net user?|alias set"
    r"|config host add|ACL SETUSER|\bAUTH|wifi connect"
    r"|setairportnetwork|\b(?i:login|user|account|register)|isql|--encrypt|secret set|server key)"
    r" (?:[^\s|;&]+ +){0,7}[\"'>]?\Z"
)
# The first argument of these is the account's name.
_NAMES_THE_ACCOUNT = re.compile(r"""(?i)(?:\b(?:passwd|login|account|register|to)|user|[_-]admin) (?:-\w+ )*["']?\Z""")
_ACCOUNT = r"(?:\w*admin\w*|root|sa|postgres|(?:\w*_|\$)?user(?:_?name)?|[\w.+-]+@[\w.-]+)"
_AFTER_NAME = re.compile(r"""(?<![\w/.@-])(?P<name>[A-Za-z][\w.@-]*)[`"'*]*(?P<sign>[:/%,]| / )[`"'*]*\Z""")
_AFTER_ACCOUNT = re.compile(rf"""(?i)(?<![\w/.]){_ACCOUNT}(?:[`"'*]* / |:|\\?["'],\s*b?\\?["'])[`*]*\Z""")
_AFTER_USER_ARGUMENT = re.compile(r"""(?i)user(?:_?name)?,\s*\\?["']\Z""")
_SIGNS_IN = re.compile(
    r"(?i)auth(?!or\b)|log(?:ged|ging)?[ _-]?[io]n|sign(?:ed)?[ _-]?in|cred|account|passw|smtp|jdbc"
    r"|\bssh\b|wi-?fi|账号|帐号|登录"
    r"|(?<![\w-])(?:-[ua]|--(?:proxy-)?user)\b|user(?:name)?\b"
)
# The innermost call that is still open, and its arguments so far.
_CALL = re.compile(r"(?<![\w.:>$-])([\w.:>$-]+(?: ?= ?)?)[(\[](?:[^()\[\]]|\([^()]*\))*+\Z")
_CONSTRUCTOR = re.compile(r"(?:.*[.:])?(?:[A-Z]\w*|new)")
_AFTER_A_NAME = re.compile(r"""["'][a-z][\w.@-]{1,30}["'], ?["']\Z""")
_TAKES_A_PASSWORD = re.compile(
    r"(?i)auth|log_?[io]n|sign_?in|cred|connect|(?:create|add|new|register)\w*user|account|store|mysql|pdo|sequelize"
    r"|wifi|bind|ftp|smtp|imap|ssh|ldap|unlock"
)
_SIGN_IN_WORDS = frozenset(
    "login logon signin wifi unlock authenticate account admin connect protected encrypted keystore secret locked "
    "sudo ssh".split()
)
_HOLDS_THE_VALUE = re.compile(
    r"""[\W\d]*(?:(?i:value|default|send(?:line)?|string|text|data|td|code|it's|it is|try|use)\W+)?|\s+[\w.-]+: ["']?"""
)

# What stands after a value.
_NAMED_AFTER = re.compile(
    r"""[\\"'`”*);,. ]*(?:[|>#(←]|//|<-|--? |(?:is|as|was|for|when|at|that's|that is|which is|should)\b|[是就为作当])"""
)
_USED_AS_A_NAME = re.compile(r"[(\[/=]| [=!]?= |::|:\d|: \w")
_ENDS = re.compile(r"""[\\"'`*”)\]};,.!。 \r]*(?:$|#|//|</)""")

# In small letters. The last group that takes part in a match is the value.
_PLAIN_WORDS = (
    r"(?m)\n[ -]*[a-z_.]*pass(?:word|wd|phrase): ([a-z-]{8,})$|\n[a-z_.]*pass(?:word|wd|phrase)=([a-z-]{8,})$"
    r"""|(?:identified by|(?:with|encrypted) password|pass(?:word|phrase) is:?) ["'`]([a-z -]{6,})["'`]"""
    r"""|(?:sshpass -p |requirepass |--password=|mysql(?: [!-~]+){0,8}? -p)["']?([a-z-]{6,})(?:["' ]|$)"""
    r"|pass(?:word|phrase)(?: is|:)? ([a-z]{3,}(?:-[a-z]{3,}){2,})"
)
_PLAIN_WORDS_CUE = "pass(?:word|wd|phrase)(?:[:=]| is| ['a-z]+['-])|identified by|sshpass|requirepass|mysql"
# A type, a variable or a remark where the value would stand.
_DESCRIBES_A_PASSWORD = re.compile(
    r"(?i:pass|secret|option|requir|string|hash|crypt|invalid|incorrect|missing|empty|hidden|unknown|default|callable)"
    r"|^(?:[A-Za-z][a-z]+)(?:[A-Z][a-z]+)+$"
)


class _Place(NamedTuple):
    """A value and the text around it."""

    value: str
    # The lines above, the start of its own line, and the rest of that line.
    above: str
    line: str
    after: str

    @property
    def is_quoted(self) -> bool:
        return self.line.endswith(("'", '"', "`")) and self.after.lstrip("\\ ")[:1] == self.line[-1]


def chosen_passwords(buffer: Buffer) -> Iterator[Span]:
    """Yields the passwords near a cue, and those in a table's column of passwords."""
    yield from _plain_words(buffer)
    data, undecided = buffer.plain, set()
    for first, last in _near_cues(buffer):
        text = buffer.text_at(first)
        top, bottom = buffer.bounds(text)
        for start, end, _ in _values(data, first, last):
            before = data[max(top, start - _CUE_TO_VALUE) : start].decode(errors="ignore")
            after = data[end : min(bottom, end + _VALUE_TO_CUE)].partition(b"\n")[0].decode(errors="ignore")
            # A placeholder spells a word for a secret, but says nothing of its neighbours.
            above, _, line = re.sub(PLACEHOLDER, "other", before).rpartition("\n")
            place = _Place(data[start:end].decode(), above, line, re.sub(PLACEHOLDER, "other", after))
            if rule := _rule(place):
                yield Span(start, end, "secret", rule)
            if "=" not in line and "\n" in before:
                undecided.add(text)
    for text, first in table_starts(buffer, sorted(undecided)).items():
        last = buffer.bounds(text)[1]
        values = [value for value in _values(data, first, last) if not _is_numbered(data[value.start : value.end])]
        yield from in_secret_columns(data[first:last], first, values, is_named=_names_a_password)


def _plain_words(buffer: Buffer) -> Iterator[Span]:
    """Yields the passwords of letters alone, which are known only in places that can hold nothing else."""
    for start, end in buffer.places(_PLAIN_WORDS, "lower", buffer.matching(_PLAIN_WORDS_CUE, "lower")):
        if not (match := re.match(_PLAIN_WORDS.encode(), buffer.lower[start:end])):
            continue
        first, last = (start + at for at in match.span(match.lastindex or 0))
        value = buffer.plain[first:last].decode()
        if not is_example_value(value) and not _DESCRIBES_A_PASSWORD.search(value):
            yield Span(first, last, "secret", "password-of-words")


def _near_cues(buffer: Buffer) -> Iterator[tuple[int, int]]:
    """Yields the stretches of text around the cues, joined where they overlap."""
    first = last = 0
    for start, end in buffer.places(_CUE, "lower", buffer.matching(_WORD_WITH_DIGIT, "lower")):
        top, bottom = buffer.bounds(buffer.text_at(start))
        if (start := max(top, start - _VALUE_TO_CUE)) > last:
            if last:
                yield first, last
            first = start
        last = min(bottom, end + _CUE_TO_VALUE)
    if last:
        yield first, last


def _values(data: bytearray, at: int, last: int) -> Iterator[Candidate]:
    """Yields the strings between two offsets that could be a password."""
    while found := _DIGIT_OR_MARK.search(data, at, last):
        head = data[max(0, found.start() - _LONGEST) : found.start()]
        start = found.start() - (len(head) - len(head.rstrip(_CHARACTERS)))
        rest = _REST.match(data, found.start())
        at = rest.end() if rest else found.end()
        if 6 <= at - start <= _LONGEST and (place := _value_in(data[start:at].decode(), data[start - 1])):
            yield Candidate(start + place[0], start + place[1], "plain")


@lru_cache(1 << 14)
def _value_in(run: str, previous: int) -> tuple[int, int] | None:
    """Returns where the password would lie in a run of characters that follows the byte `previous`."""
    # As in `${PASSWORD:-tiger42}`.
    joined = _JOINED.fullmatch(run, 1 if previous == ord(":") and run.startswith("-") else 0)
    if not joined or previous == ord("\\"):
        return None
    start, end = joined.span(1)
    # As in `scott/tiger42@orcl`.
    if previous in b":/" and (at_host := re.fullmatch(r"((?=[^@]*[\d!])[^@]{6,})@(?:[a-z][a-z.\d-]*)?", joined[1])):
        end = start + at_host.end(1)
    value = run[start:end]
    is_possible = len(value) >= 6 and len(re.findall("[A-Za-z]", value)) >= 3 and re.search(r"[\d!]", value)
    return (start, end) if is_possible and not _NO_PASSWORD.search(value) and not is_example_value(value) else None


def _is_numbered(value: bytearray) -> bool:
    """Tells whether a value is a numbered name, such as `node12`."""
    return bool(_NUMBERED.fullmatch(value.decode()))


def _is_word_for_password(word: str) -> bool:
    return reach_of(word) is PASSWORD or word == "pass"


def _names_a_password(label: str) -> bool:
    """Tells whether the head of a column ends in a word for a password."""
    return any(map(_is_word_for_password, words_of(label)[-1:]))


def _rule(place: _Place) -> str | None:
    """Returns the name of the first rule that takes the value."""
    if not place.is_quoted and _is_code(place):
        return None
    # This command takes the account's name.
    if re.search(r"(?:^|[$#] |sudo )passwd \Z", place.line):
        return None
    words = words_of(place.line)
    if _is_labelled(place, words):
        return "password-after-word"
    if _NUMBERED.fullmatch(place.value):
        return None
    if _is_in_command(place):
        return "password-in-command"
    if _follows_a_name(place):
        return "password-after-name"
    if place.is_quoted and _is_in_call(place):
        return "password-in-call"
    if _has_another_label(place, words):
        return None
    if _is_spoken_of(place, words):
        return "password-after-word"
    is_aside = place.after.startswith(", ") and _TYPICAL.fullmatch(place.value)
    if (is_aside or _NAMED_AFTER.match(place.after)) and _is_named_after(place):
        return "password-before-word"
    return "password-below-word" if _is_named_above(place) else None


def _is_code(place: _Place) -> bool:
    """Tells whether a value without quotes is a variable, a function or a part of a path."""
    if _USED_AS_A_NAME.match(place.after):
        return True
    if re.search(r"(?:/[\w.-]*|\s)/\Z|(?:->|::|\{)\Z", place.line):
        return True
    is_argument = re.search(r"\w[(\[][^()\"']*\Z", place.line)
    is_assigned = place.line.endswith((" = ", " == ", " != ", "return ")) and not _TYPICAL.fullmatch(place.value)
    return bool(is_argument or is_assigned)


def _is_labelled(place: _Place, words: tuple[str, ...]) -> bool:
    """Tells whether the word right before the value is one for a password."""
    if not words or _PREPOSITION.search(place.line) or re.search(r"[.;)]\s+\Z", place.line):
        return False
    if reach_of(words[-1]) is PASSWORD:
        is_set = place.is_quoted or _LINK.search(place.line)
        return bool(is_set or not _NUMBERED.fullmatch(place.value))
    # These are also everyday words.
    if words[-1] in ("pass", "secret", "auth", "community", "pin") and not _NUMBERED.fullmatch(place.value):
        is_setting = re.search(r"""(?:[:=]|[_-]pass|PASS|AUTH|is)[\s"']*\Z""", place.line)
        is_object = words[-1] == "pass" and re.match(r" (?:to|as|in|into|through|down) ", place.after)
        return bool(is_setting or (_TYPICAL.fullmatch(place.value) and not is_object) or _ENDS.match(place.after))
    return False


def _has_another_label(place: _Place, words: tuple[str, ...]) -> bool:
    """Tells whether the value is called something else, as in `host=` or `the password for`."""
    if _PREPOSITION.search(place.line) or _OTHER_FLAG.search(place.line):
        return "echo -" not in place.line
    # In "the password for the database is", the label is the whole phrase.
    is_owner = any(word in ("for", "of", "on") for word in words[-5:-1]) and _LINK.search(place.line)
    return bool(words) and words[-1] in _OTHER_LABELS and not is_owner and not re.search("[()]", place.line[-3:])


def _is_in_command(place: _Place) -> bool:
    """Tells whether a command takes the value as its password, after a flag or as an argument."""
    # A command may go on from the line above.
    line = f"{place.above.rpartition(chr(10))[2]} {place.line}" if place.above.endswith("\\") else place.line
    command = re.split(r"&&|[;|] ", line)[-1]
    if _FLAG.search(command):
        is_likely = _TYPICAL.fullmatch(place.value) or _HAS_USER.search(command + place.after)
        is_given = _PASSWORD_FLAG.search(command) and is_likely and not _OTHER_P.search(command)
        # With a space after it, MySQL's flag asks for the password, and the next word is a database.
        return bool(is_given or _HAS_PROGRAM.search(command)) and not re.search(r"(?:mysql|mariadb).* -p \Z", command)
    if _has_another_label(place, words_of(command)) and "--value" not in command[-12:]:
        return False
    is_last = _ENDS.match(place.after) or re.match(r"""["']? +(?:[-/|>&~"]|\d>)""", place.after)
    is_set = _SETS_ACCOUNT.search(command) and is_last and not _NAMES_THE_ACCOUNT.search(command)
    return bool(is_set or re.search(r"(?i)SecureString(?: -String)?" + _OPENING, command))


def _follows_a_name(place: _Place) -> bool:
    """Tells whether the value is the second half of a pair such as `ann:VALUE` or `admin / VALUE`."""
    line = place.line[-80:]
    if re.search(r"ch(?:own|grp) |image|model", line):
        return False
    if _AFTER_ACCOUNT.search(line) and not re.search(r"""(?i)user(?:_?name)?(?::|\W*,\s*\W+)\Z""", line):
        return True
    if not (pair := _AFTER_NAME.search(line)) or pair["name"].lower() in _OTHER_LABELS - {"user"}:
        return False
    if place.after.startswith("@"):
        return True
    if pair["sign"] == ",":
        return bool(_HAS_PROGRAM.search(place.line))
    start = place.line[: -len(pair[0])]
    around = f"{'' if words_of(start) else place.above[-80:]} {start} {place.after}"
    is_cued = _SIGNS_IN.search(around) or _HAS_PROGRAM.search(around)
    return bool(is_cued) and not re.match(r"""["']:""", line[pair.end("name") :]) and not line.endswith(':"')


def _is_in_call(place: _Place) -> bool:
    """Tells whether a string is an argument, after the first, of a call that signs in."""
    before = f"{place.above}\n{place.line}"
    if _AFTER_USER_ARGUMENT.search(before[-40:]) and not re.search(r"""["']user""", before[-20:]):
        return True
    if not re.search(r""",\s*b?\\?["'`]\Z""", before[-40:]):
        return bool(re.search(r"""(?i)(?:crypt|hashpw|hash::make|\bauth|unlock)[\w.]*\(b?["']\Z""", before[-40:]))
    if not (call := _CALL.search(before)) or re.match(r"""["'], ?\$?(?i:pass|pw)""", place.after):
        return False
    is_account = _TYPICAL.fullmatch(place.value) and _AFTER_A_NAME.search(before[-40:])
    return bool(_TAKES_A_PASSWORD.search(call[1]) or (is_account and _CONSTRUCTOR.fullmatch(call[1])))


def _is_spoken_of(place: _Place, words: tuple[str, ...]) -> bool:
    """Tells whether an earlier word of the line announces a password, and the value is what it leads up to."""
    is_typical = _TYPICAL.fullmatch(place.value)
    is_linked = _LINK.search(place.line)
    if any(reach_of(word) is PASSWORD for word in words[-12:]) or "pass" in words[-3:-1]:
        is_near = any(map(_is_word_for_password, words[-5:]))
        if place.is_quoted:
            return bool(is_typical or is_near) and not place.after.lstrip("\\\"'").startswith(":")
        return bool((is_linked and is_near) or (is_typical and (is_linked or is_near or _ENDS.match(place.after))))
    # Right after `login:` stands the account's name.
    if words[-1:] in (("login",), ("account",), ("admin",), ("root",)) or _SIGN_IN_WORDS.isdisjoint(words[-8:]):
        return False
    is_means = re.search(r"(?:\b(?:with|using|and|is|uses?|try)|[/:：])" + _OPENING, place.line)
    is_last = _ENDS.match(place.after) and not place.line.rstrip("\"' ").endswith(":")
    return bool(is_means and (is_typical or is_last))


def _is_named_after(place: _Place) -> bool:
    """Tells whether the words after the value call it a password."""
    # In `ann85, password` and `ann85 with password`, the value is the account.
    if re.match(r"""(?i)["'`]?[,:/ ]+(?:with |and |using )?(?:the |my )?[-$]*(?:pass|pw)""", place.after):
        return False
    words = words_of(place.after)[:7]
    return any(reach_of(word) is PASSWORD for word in words) or bool(re.search(r">.*[._]pass\b", place.after))


def _is_named_above(place: _Place) -> bool:
    """Tells whether the value has its line to itself, below one that asks for a password or names one."""
    if not _ENDS.match(place.after) or not _HOLDS_THE_VALUE.fullmatch(place.line):
        return False
    lines = [words for words in map(words_of, place.above.split("\n")[-5:]) if words]
    if re.fullmatch(r"""\s+(?!value|default)[\w.-]+: ["']?""", place.line):
        # Under a label of its own, it must be an entry in a map of secrets.
        is_in_map = re.search(r"(?i)(?:passwords|secrets|credentials|auth_users|stringData):\s*\Z", place.above)
        return bool(is_in_map)
    reach = 2 if _TYPICAL.fullmatch(place.value) else 1
    if re.search("(?i)value|default", place.line):
        reach = 3
    return any(
        reach_of(word) is PASSWORD or word == "secret" or (word == "pass" and len(words) > 1)
        for words in lines[-reach:]
        for word in words
    )
