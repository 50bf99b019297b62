"""The first words of each trace's request. They are stored so that listing traces reads no messages."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.schema.arrow import flags
from tracemill.signals.forest import Forest

_CHARACTERS = 120
# What a client puts before the user's own words, such as <system-reminder> or <environment_context>.
_INJECTED = r"(?s)\A(?:\s*<\w+[-_][\w-]+>.*?\n</\w+[-_][\w-]+>)+\s*"


def openings(forest: Forest) -> pa.Array:
    """From the last user turn with words of its own before the first reply to a user."""
    asks, starts = forest.equals("role", "user"), forest.starts[forest.trace_of]
    answers = flags(forest["sampled"]) & _follows(asks, starts)
    rows = np.flatnonzero(asks & ~_follows(answers, starts))
    texts = forest["content"].take(rows)
    if pc.starts_with(texts, "<").true_count:
        texts = pc.replace_substring_regex(texts, _INJECTED, "")
    with_words = np.flatnonzero(flags(pc.not_equal(texts, "")))
    last = np.full(len(forest.sizes), -1)
    np.maximum.at(last, forest.trace_of[rows[with_words]], with_words)
    return pc.utf8_slice_codeunits(texts, 0, _CHARACTERS).take(pa.array(last, mask=last < 0))


def _follows(marked: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each row, whether an earlier row of its trace is marked."""
    before = np.cumsum(marked) - marked
    return np.asarray(before > before[starts])
