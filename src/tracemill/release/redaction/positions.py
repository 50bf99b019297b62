"""Finds the keys that no word announces: in a URL, as an argument or a setting, or printed by a key generator."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tracemill.release.redaction.buffer import Buffer, Span
from tracemill.release.redaction.candidates import UUID, Shape, is_made_of_words, shape_of
from tracemill.release.redaction.cues import COMMAND, HARMLESS, SETS_UP, is_harmless, words_of

# With an id's prefix, or in the form of a ULID, a content address or a wallet's address.
_ID = re.compile(
    r"(?:cus|ch|pi|pm|in|sub|evt|acct|prod|price|txn|cs|re|org|proj|user|usr|asst|thread|batch|ftjob|dpl|prj|ses|prt"
    r"|id|job|task|order|ord|doc|item|wf)[_-].*|0[0-7][0-9A-HJKMNP-TV-Z]{24}|Qm\w{44}|baf[a-z2-7]{50,}"
    r"|[+-]?0[xXob][0-9a-fA-F]+|c[a-z0-9]{24}"
)
_KEY = re.compile(r"[A-Za-z0-9+/_.-]+=*")
_HEX_KEY = re.compile(rf"[0-9a-fA-F]{{32,64}}|{UUID}(?::\w+)?")
# Words for what is looked up, compared or decoded. Its value is an id or data.
_ABOUT_DATA = HARMLESS | frozenset(
    "get find fetch show describe inspect logs delete remove rm kill stop cancel resume checkout lookup open "
    "read assert equal equals expect expected actual decode encode fromhex unhexlify hex hexdigest sum crc "
    "object oid print log write append push add match startswith endswith contains replace compile test check "
    "verify address grep rg git docker kubectl cat ls cd echo gdown document doc sheet spreadsheet folder "
    "channel video playlist cursor after before next state uid user customer order job run task ref tag name "
    "blob record item content body payload input output result alphabet chars characters letters pattern "
    "bytes int buffer transaction tx block owner author creator member account session thread message event "
    "entry node edge source target child prev from slug link url uri href ids boundary fmt format drive "
    "upload asset etag tmp temp cid sig marker offset b base class decodebytes loads parse seq sequence expr "
    "regex text data pod volume network podman npm pip opaque".split()
)

# Also the path in a request line.
_URL = r"""(?:://|(?:GET|POST|PUT) )[^\s"'`<>\\]*[/=:][A-Za-z0-9_-]{20}[^\s"'`<>\\]*"""
_URL_PART = re.compile(
    r"(?:(?<=[/=:])(?!private-)|(?<=/private-))[A-Za-z0-9_-]{20,}+(?:%3[Dd]|=){0,2}"
    r"(?![\w%+@=]|\.(?:\w{1,3}|html|json|webp|jpeg|woff2?|chunk|bundle)\b)"
)
_TAKES_A_KEY = re.compile(
    r"(?:web)?hooks?|hookb\d*|keys?|tokens?|ping|push|trigger|secrets?|code|k|access|private-?|invite|reset|magic"
)
_HOOK = re.compile(r"[/.](?:web)?hooks?[/.]")
_SERVICE = re.compile(r"api|rpc|ping|hook|ingest|node|mainnet|notify|gateway|^live|stream")
# After one of these, or after a plural, a path names a thing.
_NAMES_A_THING = re.compile(r"[a-z]|.*[^s]s|raw|gist|track|album|artist|share|chat|status|archive|download|static")

_CALL = re.compile(
    r"""(?<![\w.:$])(?P<callee>[\w.:$]+)(?:\(["'][\w@/-]+["']\))?\((?:[^()]*,)?\s*"""
    r"""(?:(?P<keyword>\w+) ?[:=] ?)?[bu@]?\\?["'`]\Z"""
)
_MAKES_A_CLIENT = re.compile(
    r"(?:.*[.:])?(?:[A-Z]\w*|new|init\w*|setup|config\w*|start\w*|create|require|register|activate)"
    r"|(?i:.*(?:client|api|sdk|search|analytics).*)"
)
_SETTING = re.compile(
    r"""(?<![\w.$-])(?P<name>[A-Za-z_$][\w.$-]*)(?P<quote>\\?["'])?\]? ?(?::=|=>|[:=]) ?[b@]?\\?["']?\Z"""
)
_STARTS_A_WORD = re.compile(r"""(?:\s|[^\x00-\x7f])[*(]*["'`]?\Z""")
# The value is a part of a path, of a file's name or of a longer string.
_GOES_ON = re.compile(r"[/\\]\w|\.\w|:\d|\(")
_FILE_NAME = re.compile(r"(?<!\S)[\w./-]+\.[a-z]{2,4}(?= )")
_PROMPT = re.compile(r"^\S*(?:[$%>]|\S#) \S")
# Among the arguments of a call, a value that is no whole string is a name or a part of a message.
_IN_CODE = re.compile(r"\w\([^()]*\Z")
_COMMAND = re.compile(COMMAND)
_SETS_UP = re.compile(rf"\b(?:{SETS_UP})(?:\S+ ){{0,3}}\Z")

# In small letters. Programs and calls that print a new key.
_GENERATOR = (
    r"openssl rand|get-random|token_(?:hex|urlsafe|bytes)|randombytes|random_bytes|securerandom|/dev/u?random|urandom\("
    r"|pwgen|mkpasswd|gen(?:key|psk|pass)|keygen"
    r"|gen(?:erat(?:e|ed|ing))?[ _.:-]?(?:[a-z]+[ _-]){0,3}(?:key|secret|token|password)"
    r"|key:generate|random_secret|(?:rails|rake) secret|gen-random|getrandomvalues|secrets\.choice"
)
_PRINTED = re.compile(rb"""(?m)^[ \t]*(?:=> |Out\[\d+\]: |[Oo]utput: |# )?b?["']?([^\s"'`]{12,200})["']?[ \r]*$""")
_PRINTED_BYTES = 2000


def position_of(value: str, shape: Shape, above: str, line: str, after: str) -> str | None:
    """Returns the rule that takes a value for a key by its place alone. `line` ends where the value starts.

    Few things but keys and ids are long and random, so such a value goes unless the words before it call it data.
    Hexadecimal is more often a commit, a checksum or an id, and goes only where a client or a program is set up.
    """
    is_hex = shape == "digest" and _HEX_KEY.fullmatch(value)
    if (not is_hex and not _is_key(value, shape)) or _GOES_ON.match(after):
        return None
    # The arguments of a call may each have a line.
    if after[:1] in ("'", '"', "`", "\\") and (call := _CALL.search(f"{above[-100:]}\n{line}"[-160:])):
        words = (*words_of(call["callee"])[-2:], *words_of(call["keyword"] or ""))
        is_taken = not is_hex or bool(_MAKES_A_CLIENT.fullmatch(call["callee"]))
        return "as-argument" if is_taken and not _is_about_data(words) else None
    words = words_of(_FILE_NAME.sub("other", line))
    if setting := _SETTING.search(line[-80:]):
        is_taken = not is_hex or (len(value) == 32 and not setting["quote"])
        # `words_of` passes over words such as `data` and `text`.
        words = (*words_of(setting["name"]), setting["name"].lower())
        return "as-setting" if is_taken and not _is_about_data(words) else None
    if not words and not is_hex and not after.strip("\"'` \r"):
        return "printed" if _leads_to_a_key(above) else None
    if not words or not _STARTS_A_WORD.search(line) or _is_about_data(words[-3:]):
        return None
    if is_hex:
        is_set_up = _SETS_UP.search(line) or (len(value) == 32 and _COMMAND.search(line))
        return "in-command" if is_set_up and not _is_about_data(words[:1]) else None
    if _COMMAND.search(line):
        return "in-command"
    return None if _IN_CODE.search(line[-80:]) or after.startswith("):") else "unlabelled"


def _leads_to_a_key(above: str) -> bool:
    """Tells whether the last line above is a command, or a sentence with a colon, that asks for no id or data."""
    line = above.rstrip("`\r\n ").rpartition("\n")[2]
    words = set(words_of(line)) - {"cat", "echo", "print", "get", "show", "run"}
    return bool(_PROMPT.search(line) or line.endswith((":", "："))) and not _is_about_data(list(words))


def _is_key(value: str, shape: Shape | None) -> bool:
    """Tells whether a value is as long and as random as a key, and not a known kind of id."""
    if shape != "random" or not 18 <= len(value) <= 100 or _ID.fullmatch(value) or not _KEY.fullmatch(value):
        return False
    longest = max(re.split(r"[^A-Za-z0-9]", value), key=len)
    if len(longest) < 10 or len(re.findall("[A-Za-z]", longest)) < 5 or is_made_of_words(longest):
        return False
    is_alphabet = sum(a < b for a, b in pairwise(longest)) > 0.85 * len(longest)
    return not is_alphabet and (any(map(str.isdigit, value)) or not (value.islower() or value.isupper()))


def _is_about_data(words: Sequence[str]) -> bool:
    return not _ABOUT_DATA.isdisjoint(words)


def keys_in_urls(buffer: Buffer) -> Iterator[Span]:
    """Yields the parts of URLs' paths and queries that are keys."""
    for start, end in buffer.places(_URL, "plain", buffer.matching(_URL, "plain")):
        # One character for each byte, so that offsets hold.
        url = buffer.plain[start:end].decode("latin-1")
        for part in _URL_PART.finditer(url):
            if _is_key_in_url(part[0], url[max(0, part.start() - 200) : part.start()]):
                yield Span(start + part.start(), start + part.end(), "secret", "in-url")


def _is_key_in_url(value: str, before: str) -> bool:
    """Tells a key from the id of a page by the part of the path, or the parameter, that comes before it."""
    host, _, path = before.removeprefix("://").lower().partition("/")
    parts = [part for part in re.split("[/?&=:#]", path) if part]
    last = parts[-1] if parts else ""
    if not (shape := shape_of(value)) or is_harmless(words := words_of(last)):
        return False
    is_hex = _HEX_KEY.fullmatch(value)
    if not is_hex and not _is_key(value, shape):
        return False
    if _TAKES_A_KEY.fullmatch(last) or (_HOOK.search(before) and not before.endswith("=")):
        return True
    if _NAMES_A_THING.fullmatch(last) or _is_about_data(words):
        return False
    is_service = _SERVICE.search(host) or re.fullmatch(r"v\d|api", last)
    return not is_hex or bool(is_service and len(parts) <= 2)


def generated_keys(buffer: Buffer) -> Iterator[Span]:
    """Yields the keys that stand alone on the lines after a command that makes one."""
    data, done = buffer.plain, 0
    for start, end in buffer.places(_GENERATOR, "lower", buffer.matching(_GENERATOR, "lower")):
        last = buffer.bounds(buffer.text_at(start))[1]
        at = max(end, done)
        for printed in _PRINTED.finditer(data, at, min(last, end + _PRINTED_BYTES)):
            # The rest of the command, a fence or a sentence may come between.
            if data.count(b"\n", at, printed.start()) > 4:
                break
            if _is_printed_key(printed[1].decode("latin-1")):
                yield Span(*printed.span(1), "secret", "generated")
                at = done = printed.end()


def _is_printed_key(value: str) -> bool:
    """Tells whether a line of a generator's output is its key, which may hold any mark."""
    if value.startswith(("SHA256:", "[")) or "\\" in value or not value.isascii():
        return False
    if re.fullmatch(r"[0-9a-f]+|[0-9A-F]+", value):
        return len(set(value)) > 6
    letters = re.sub("[^A-Za-z0-9]", "", value)
    return shape_of(letters) in ("random", "digest") and not is_made_of_words(value)
