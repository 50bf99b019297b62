"""Each trace's request: its first words and its hashes. With these stored, lists and splits read no messages."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.schema.arrow import flags
from tracemill.schema.ids import stable_id
from tracemill.signals.forest import Forest
from tracemill.text.jsontext import loads

_CHARACTERS = 120
# What a client puts before the user's own words, such as <system-reminder> or <environment_context>.
_INJECTED = r"(?s)\A(?:\s*<\w+[-_][\w-]+>.*?\n</\w+[-_][\w-]+>)+\s*"


def opening_columns(forest: Forest) -> dict[str, pa.Array]:
    """Returns `opening`, `opening_id` and `question_id`.

    The request is what the first sampled reply answers. The first question is another turn only where examples or
    history come before that.
    """
    is_sampled, is_assistant = flags(forest["sampled"]), forest.equals("role", "assistant")
    requests = _last_asked(forest, is_sampled)
    opening_ids = question_ids = _ids(*requests)
    if (is_assistant & ~is_sampled).any():
        question_ids = _ids(*_last_asked(forest, is_assistant))
    opening = pc.utf8_slice_codeunits(requests[0], 0, _CHARACTERS)
    return {"opening": opening, "opening_id": opening_ids, "question_id": question_ids}


def _last_asked(forest: Forest, is_reply: np.ndarray) -> tuple[pa.Array, pa.Array]:
    """Returns the text and parts of the last user turn with words of its own before the first reply to a user."""
    asks, starts = forest.equals("role", "user"), forest.starts[forest.trace_of]
    rows = np.flatnonzero(asks & ~_follows(is_reply & _follows(asks, starts), starts))
    texts = forest["content"].take(rows)
    if pc.starts_with(texts, "<").true_count:
        texts = pc.replace_substring_regex(texts, _INJECTED, "")
    with_words = np.flatnonzero(flags(pc.not_equal(texts, "")))
    last = np.full(len(forest.sizes), -1)
    np.maximum.at(last, forest.trace_of[rows[with_words]], with_words)
    chosen = pa.array(last, mask=last < 0)
    return texts.take(chosen), forest["parts"].take(pa.array(rows).take(chosen))


def _ids(texts: pa.Array, parts: pa.Array) -> pa.Array:
    """Hashes each question. The same words about another picture are another question."""
    ids = []
    for text, own_parts in zip(texts.to_pylist(), parts.to_pylist(), strict=True):
        media = [p for p in loads(own_parts) if type(p) is dict and p.get("type") != "text"] if own_parts else []
        ids.append(None if text is None else stable_id(text.strip(), *media))
    return pa.array(ids, pa.string())


def _follows(marked: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each row, whether an earlier row of its trace is marked."""
    before = np.cumsum(marked) - marked
    return np.asarray(before > before[starts])
