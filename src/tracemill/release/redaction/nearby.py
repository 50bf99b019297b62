"""Takes a value that looks like a secret for one if a word, a flag or the head of its column says so."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import cast

import numpy as np
import polars as pl

from tracemill.release.redaction.buffer import Buffer, Span, split_at
from tracemill.release.redaction.candidates import (
    HEX_OR_UUID,
    Candidate,
    Shape,
    candidates,
    is_made_of_words,
    token_places,
)
from tracemill.release.redaction.cues import COMMAND, SETS_UP, any_cue, is_harmless, reach_of, words_of
from tracemill.release.redaction.passwords import chosen_passwords
from tracemill.release.redaction.positions import generated_keys, keys_in_urls, position_of
from tracemill.release.redaction.secret_columns import in_secret_columns, table_starts

_BYTES_BEFORE, _BYTES_AFTER, _LINES_BEFORE = 400, 120, 4
_QUOTES = r"""[\\"'`:, ]*\Z"""
# The short flags that take a password in some program, and `-u NAME:`.
_USER = r"(?:-[uUa]|--(?:proxy-)?user)[ =]?\S+[:%]"
_FLAGS = {
    shape: re.compile(rf"(?<![\w-])(?:{flags}){_QUOTES}")
    for shape, flags in {
        "random": f"-[pPwWaAkKxXst]|{_USER}",
        "digest": f"-[kKu]|{_USER}",
        "chosen": f"(?<!mkdir )-[pPwk]|{_USER}",
        "plain": _USER,
    }.items()
}
# Places where little but a secret is so random: the user of a URL, a variable of the environment, a call's argument.
_URL_USER = re.compile(r":?@")
_KEY = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[A-Za-z0-9]{14,64}|[0-9a-f]{32,64}")
_HANDED_OVER = re.compile(r"""(?:(?<![\w.])[A-Z][A-Z0-9_]+=["']?|[A-Za-z]\((?:[^()]*, ?)?["'])\Z""")
# A line of a password file: the name, and nothing after the value.
_ACCOUNT = re.compile(r"""[\W\d]*(?<!")(?:[a-z][\w.@-]*:|"[a-z][\w.@-]*" ")""")
# What ties a value to the words after it.
_LINK = re.compile(r"""[\\"'`”*);,. ]*(?:[|>#(←]|//|<-|--? |(?:is|as|was|for|when|at|into|in|to)\b|[是就为作当登解])""")
_LINE_END = re.compile(r"\W*(?:</.*|#.*|//.*)?")
# What makes the value a name in code.
_USED = re.compile(rb"""[(\[]|(?<==)["']?\w|(?<!=) ?= """)
_IN_A_NAMESPACE = re.compile(rb"[a-z]::")
# Two words and a number could be a name in code, but hardly in quotes.
_QUOTED = re.compile(rb"""["'](?=[a-z\d]*[A-Z])[A-Za-z\d]+\d\d["']""")
# A string literal that goes on in the next line. Once its first line is redacted, the next is judged.
_WRAPPED = re.compile(r"""[A-Za-z0-9+/%]{8} ?["']\s*\Z""")
_CUT_START, _CUT_END = re.compile(r"\A[A-Z]+_[0-9a-f]{12}\]"), re.compile(r"\[[A-Z]+_?[0-9a-f]*\Z")
# The word before a call's first argument, or at the end of an object, is no label of the value.
_UNLABELLED = re.compile(r"""(?:\(|\}, ?)["']\Z""")
_BARE_KEY = re.compile(r'(?:^|")key\\*": ?\\*"\Z')
# As in `/users/ID` and `secretName: NAME`.
_NAMES_A_RECORD = re.compile(r"""(?:/(?:users|accounts|sessions)/|\.doc\(["']|[Ss]ecret_?[Nn]ame"?: "?)\Z""")
# What leads on to the next line.
_OPEN_END = re.compile(r"""[:：=>|(\[{"'`]\s*\Z""")

# The rest is for `_worth_judging`.
# Where a text has fewer tokens to the kilobyte, as code has, judging them all is quicker.
_DENSE_TOKENS = 5
# Setting up the search for cues takes as long as judging this many.
_MANY_TOKENS = 2500
_DIGEST = rf"(?i)^{HEX_OR_UUID}\.?$"
# The end of the text before a token: the name of a hash, which keeps it, or a setting, an argument or an account.
_CHECKSUM = r"""[^A-Za-z](?:sha[0-9]+|md5|h1|integrity|checksum)"? ?[:=] ?"?$"""
_SETTING_OR_ACCOUNT = r"""(?:[:=] ?[bu@]?["'`]?|[({,]\s*[bu@]?\\?["'`]|(?:^|\n[^A-Za-z\n]*[A-Za-z0-9_.@-]+):|" ")$"""
# The start of the text after a token.
_ENDS_ITS_LINE = r"^[^A-Za-z0-9]*(?:\n|</|#|//)"
# Anywhere in its line.
_FLAG_OR_URL_USER = r"[^A-Za-z0-9-]-(?:[pPwWaAkKxXstuU]|-(?:proxy-)?user)|://.*@"


def nearby_secrets(buffer: Buffer) -> Iterator[Span]:
    """Yields every secret that is known by its place."""
    return chain(_cued_secrets(buffer), chosen_passwords(buffer), keys_in_urls(buffer), generated_keys(buffer))


def _cued_secrets(buffer: Buffer) -> Iterator[Span]:
    """Yields the candidates that `_rule` takes, and those in a table's column of secrets."""
    data, places = buffer.plain, token_places(buffer)
    is_near = _worth_judging(buffer, places, 2 * _LINES_BEFORE)
    taken = set()
    # The texts with a value that no rule took, which may yet stand in a table.
    undecided = set(buffer.texts_at(places[~is_near, 0]).tolist())
    for start, end, shape in _values_outside_code(data, places[is_near]):
        text = buffer.text_at(start)
        first, last = buffer.bounds(text)
        if shape == "chosen" and _QUOTED.fullmatch(data, start - 1, end + 1):
            shape = "random"
        before = data[max(first, start - (60 if shape == "plain" else _BYTES_BEFORE)) : start].decode(errors="ignore")
        after = data[end : min(last, end + _BYTES_AFTER)].partition(b"\n")[0].decode(errors="ignore")
        # What is left of a placeholder that the window cuts would read as a cue.
        lines, after = _CUT_START.sub("", before).split("\n"), _CUT_END.sub("", after)
        if rule := _rule(data[start:end].decode(), shape, lines, after):
            taken.add(start)
            yield Span(*_with_rest_of_quote(data, start, end), "secret", rule)
        elif " = " not in f"{lines[-1]}_{after}":  # Such a line is no row of a table.
            undecided.add(text)
    for text, first in table_starts(buffer, sorted(undecided)).items():
        last = buffer.bounds(text)[1]
        below = _values_outside_code(data, places[slice(*np.searchsorted(places[:, 0], [first, last]))])
        yield from in_secret_columns(data[first:last], first, [value for value in below if value.start not in taken])


def _values_outside_code(data: bytearray, places: np.ndarray) -> Iterator[Candidate]:
    """Yields the candidates in these tokens, less those that are used as names in code."""
    for value in candidates(data, places):
        start, end, shape = value
        is_name = end - start < 24 and (_USED.match(data, end) or _IN_A_NAMESPACE.match(data, start - 3))
        if shape == "digest" or not (is_name or data.startswith(b"()", end)):
            yield value


def _rule(value: str, shape: Shape, lines: list[str], after: str) -> str | None:
    """Returns the name of the first rule that takes the value. `lines` end where it starts."""
    *lines, line = lines
    own = words_of(line)
    if is_harmless(own) and not _UNLABELLED.search(line[-8:]):
        return None
    # In JSON, a digest that is only called `key` identifies its record, unless that is an account.
    if shape == "digest" and _BARE_KEY.search(line) and "user" not in "".join([*lines[-2:], line]):
        return None
    if "-" in line and _FLAGS[shape].search(line[-80:]):
        return "after-flag"
    if shape != "plain" and line.endswith("://") and _URL_USER.match(after):
        return "in-url"
    if shape == "plain" and (line.endswith((" the ", " a ", " an ", "!= ", "== ")) or own[-1:] == ("pass",)):
        return None
    if _NAMES_A_RECORD.search(line[-20:]):
        return None
    if _is_cued(shape, own[::-1]):
        return "after-word"
    if shape == "plain":
        return None
    is_key = _KEY.fullmatch(value) and _HANDED_OVER.search(line[-80:])
    if is_key and (not is_made_of_words(value) if shape == "random" else _is_cued("random", own[:-3:-1])):
        return "as-setting"
    is_wrapped = lines and line.strip() in ("'", '"') and _WRAPPED.search(lines[-1][-30:])
    if not is_wrapped and (position := position_of(value, shape, "\n".join(lines[-3:]), line, after)):
        return position
    if (shape == "random" or _LINK.match(after)) and _is_cued(shape, words_of(after)[:8], strong=True):
        return "before-word"
    alone = _LINE_END.fullmatch(after)
    if alone and shape in ("random", "chosen") and _ACCOUNT.fullmatch(line):
        return "after-account"
    most_words = {"random": 3, "digest": 1}.get(shape, 0)
    is_bare = (shape == "random" or alone) and len(own) <= most_words and "(" not in line
    if is_bare and not is_wrapped and _is_cued_above(shape, lines, own):
        return "below-word"
    return None


def _is_cued_above(shape: Shape, lines: Sequence[str], own: tuple[str, ...]) -> bool:
    """Tells whether a cue in the lines above reaches a value. `own` are the words before it in its own line."""
    above = [words for words in map(words_of, lines[-2 * _LINES_BEFORE :]) if words][-_LINES_BEFORE:]
    words = tuple(chain(*above))
    if own:
        # Under a label of its own, a value is less likely to belong to the line above.
        distance = len(own) + (5 if shape == "random" else 7)
        return _is_cued(shape, [""] * distance + list(words[::-1]), strong=True)
    leads_on = _OPEN_END.search("".join(lines[-2:]))
    return not is_harmless(words) and _is_cued(shape, words[::-1], strong=not leads_on)


def _is_cued(shape: Shape, words: Sequence[str], strong: bool = False) -> bool:
    """Tells whether one of the words, nearest first, is a cue that reaches a value of this shape.

    A strong cue is one that leaves no doubt, as `password` does and `key` does not.
    """
    reaches = map(reach_of, words[:16])
    return any(at < getattr(reach, shape) and (reach.random > 10 or not strong) for at, reach in enumerate(reaches))


def _with_rest_of_quote(data: bytearray, start: int, end: int) -> tuple[int, int]:
    """Widens a value to the quotes around it, since a quoted password may go on past a bracket or a comma."""
    head = re.search(rb"""["'][^\s"':=/\\]{0,30}\Z""", data[max(0, start - 31) : start])
    tail = re.match(rb"""[^\s"'\\]{0,30}["']""", data[end : end + 31])
    is_opening = head and not data[start - len(head[0]) - 1 : start - len(head[0])].isalnum()
    if head and tail and is_opening and head[0][0] == tail[0][-1] and b"[" not in head[0] + tail[0]:
        return start - len(head[0]) + 1, end + len(tail[0]) - 1
    return start, end


def _worth_judging(buffer: Buffer, places: np.ndarray, lines_before: int) -> np.ndarray:
    """Returns, for each row of `places`, whether `_rule` might take the token.

    This spares Python the hashes of lock files, commit lists and logs. Each expression that it uses matches at least
    wherever the rule that it stands for can, so a new rule needs its place here too.
    """
    texts = buffer.texts_at(places[:, 0])
    worth: np.ndarray = 1000 * np.bincount(texts)[texts] < _DENSE_TOKENS * np.diff(buffer.starts)[texts]
    if (asked := np.flatnonzero(~worth)).size:
        numbers, among = np.unique(texts[asked], return_inverse=True)
        dense = Buffer([bytes(buffer.plain[slice(*buffer.bounds(text))]) for text in numbers])
        moved = places[asked] + (dense.starts[among] - buffer.starts[texts[asked]])[:, None]
        before = split_at(dense.raw, np.append(0, moved))[::2]
        left = ~_contains(before, _CHECKSUM)
        worth[asked] = left
        if left.sum() >= _MANY_TOKENS:
            is_led = _contains(before.filter(left), _SETTING_OR_ACCOUNT)
            worth[asked[left]] = is_led | _is_near_a_cue(dense, moved[left], lines_before)
    return worth


def _is_near_a_cue(buffer: Buffer, places: np.ndarray, lines_before: int) -> np.ndarray:
    """Returns true for the digests that have a cue, and for all other values, which may need none."""
    data, (starts, ends) = buffer.raw, places.T
    is_digest = _contains(split_at(data, places.ravel())[::2], _DIGEST)
    breaks = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    line = np.searchsorted(breaks, places[:, 0]) - 1
    top = np.maximum(line - lines_before, breaks.searchsorted(buffer.starts[buffer.texts_at(starts)] - 1))
    # A digest belongs to the lines above it only if it ends its own.
    top = np.where(_contains(split_at(data, np.append(ends, len(data))), _ENDS_ITS_LINE), top, line)
    is_near = ~is_digest
    if is_digest.any():
        is_near[is_digest] = _has_cue(data, breaks, top[is_digest], line[is_digest])
    return is_near


def _has_cue(data: bytes, breaks: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Returns, for each range of lines, whether one of them may hold a cue. No other lines are read."""
    edges = np.bincount(first, minlength=len(breaks)) - np.bincount(last + 1, minlength=len(breaks))
    needed = np.flatnonzero(edges.cumsum())
    lines = split_at(data, breaks).gather(needed)
    cued = needed[_contains(lines, f"{any_cue('digest')}|{_FLAG_OR_URL_USER}|(?m:{COMMAND})|{SETS_UP}")]
    return cast(np.ndarray, cued.searchsorted(last, "right") > cued.searchsorted(first))


def _contains(texts: pl.Series, expression: str) -> np.ndarray:
    return texts.str.contains(expression).to_numpy()
