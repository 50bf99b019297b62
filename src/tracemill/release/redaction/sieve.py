"""Spare Python the hashes of lock files, commit lists and logs: pick, all at once, the tokens that `nearby` must judge.

Each expression here matches at least wherever the rule that it stands for can. A new rule needs its place here too.
"""

from typing import cast

import numpy as np
import polars as pl

from tracemill.release.redaction.buffer import Buffer, cut
from tracemill.release.redaction.cues import COMMAND, SETS_UP, any_cue

# Where a text has fewer tokens to the kilobyte, as code has, judging them all is quicker.
_DENSE = 5
# Setting up the search for cues takes as long as judging this many.
_MANY = 2500
_DIGEST = r"(?i)^(?:[0-9a-f]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\.?$"
# The end of the text before a token: the name of a hash, which keeps it, or a setting, an argument or an account.
_CHECKSUM = r"""[^A-Za-z](?:sha[0-9]+|md5|h1|integrity|checksum)"? ?[:=] ?"?$"""
_SETTING_OR_ACCOUNT = r"""(?:[:=] ?[bu@]?["'`]?|[({,]\s*[bu@]?\\?["'`]|(?:^|\n[^A-Za-z\n]*[A-Za-z0-9_.@-]+):|" ")$"""
# The start of the text after a token.
_ENDS_ITS_LINE = r"^[^A-Za-z0-9]*(?:\n|</|#|//)"
# Anywhere in its line.
_FLAG_OR_URL_USER = r"[^A-Za-z0-9-]-(?:[pPwWaAkKxXstuU]|-(?:proxy-)?user)|://.*@"


def worth_judging(buffer: Buffer, places: np.ndarray, lines_before: int) -> np.ndarray:
    """One truth value for each row of `places`."""
    texts = buffer.texts_at(places[:, 0])
    worth: np.ndarray = 1000 * np.bincount(texts)[texts] < _DENSE * np.diff(buffer.starts)[texts]
    if (asked := np.flatnonzero(~worth)).size:
        numbers, among = np.unique(texts[asked], return_inverse=True)
        dense = Buffer([bytes(buffer.plain[slice(*buffer.bounds(text))]) for text in numbers])
        moved = places[asked] + (dense.starts[among] - buffer.starts[texts[asked]])[:, None]
        before = cut(dense.raw, np.append(0, moved))[::2]
        worth[asked] = left = ~_holds(before, _CHECKSUM)
        if left.sum() >= _MANY:
            is_led = _holds(before.filter(left), _SETTING_OR_ACCOUNT)
            worth[asked[left]] = is_led | _is_near_a_cue(dense, moved[left], lines_before)
    return worth


def _is_near_a_cue(buffer: Buffer, places: np.ndarray, lines_before: int) -> np.ndarray:
    """Picks the digests that have a cue, and all other values, which may need none."""
    data, (starts, ends) = buffer.raw, places.T
    is_digest = _holds(cut(data, places.ravel())[::2], _DIGEST)
    breaks = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    line = np.searchsorted(breaks, places[:, 0]) - 1
    top = np.maximum(line - lines_before, breaks.searchsorted(buffer.starts[buffer.texts_at(starts)] - 1))
    # A digest belongs to the lines above it only if it ends its own.
    top = np.where(_holds(cut(data, np.append(ends, len(data))), _ENDS_ITS_LINE), top, line)
    is_near = ~is_digest
    if is_digest.any():
        is_near[is_digest] = _has_cue(data, breaks, top[is_digest], line[is_digest])
    return is_near


def _has_cue(data: bytes, breaks: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """For each range of lines, whether one of them may hold a cue. No other lines are read."""
    edges = np.bincount(first, minlength=len(breaks)) - np.bincount(last + 1, minlength=len(breaks))
    needed = np.flatnonzero(edges.cumsum())
    lines = cut(data, breaks).gather(needed)
    cued = needed[_holds(lines, f"{any_cue('digest')}|{_FLAG_OR_URL_USER}|(?m:{COMMAND})|{SETS_UP}")]
    return cast(np.ndarray, cued.searchsorted(last, "right") > cued.searchsorted(first))


def _holds(texts: pl.Series, expression: str) -> np.ndarray:
    return texts.str.contains(expression).to_numpy()
