"""Each trace's request: its first words and its hashes. With these stored, lists and splits read no messages."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.adapters.signals.forest import Forest
from tracemill.folder.schema.arrow import flags
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import loads

_CHARACTERS = 120
# What a client puts before the user's own words, such as <system-reminder> or <environment_context>.
_INJECTED = r"(?s)\A(?:\s*<\w+[-_][\w-]+>.*?\n</\w+[-_][\w-]+>)+\s*"


def opening_columns(forest: Forest) -> dict[str, pa.Array]:
    """Returns `opening`, `opening_id` and `question_id`, from the user's turns before the first sampled reply.

    The last of those is the request. The first question is the last before any assistant turn, so it is another turn
    only where examples or history come first.
    """
    asks, starts = forest.equals("role", "user"), forest.starts[forest.trace_of]
    is_after_user = _follows(asks, starts)
    rows = np.flatnonzero(asks & ~_follows(flags(forest["sampled"]) & is_after_user, starts))
    texts = forest["content"].take(rows)
    if pc.starts_with(texts, "<").true_count:
        texts = pc.replace_substring_regex(texts, _INJECTED, "")
    with_words = flags(pc.not_equal(texts, ""))
    rows, texts = rows[with_words], texts.filter(with_words)

    def last_of(places: np.ndarray) -> pa.Array:
        last = np.full(len(forest.sizes), -1)
        np.maximum.at(last, forest.trace_of[rows[places]], places)
        return pa.array(last, mask=last < 0)

    is_later = _follows(forest.equals("role", "assistant") & is_after_user, starts)[rows]
    questions, requests = last_of(np.flatnonzero(~is_later)), last_of(np.arange(len(rows)))
    ids = list(map(_id_of, texts.to_pylist(), forest["parts"].take(rows).to_pylist()))
    counts = forest.count(rows)
    opening_ids = [
        None if not count else ids[end - 1] if count == 1 else stable_id(ids[end - count : end])
        for count, end in zip(counts.tolist(), np.cumsum(counts).tolist(), strict=True)
    ]
    return {
        "opening": pc.utf8_slice_codeunits(texts, 0, _CHARACTERS).take(requests),
        "opening_id": pa.array(opening_ids, pa.string()),
        "question_id": pa.array(ids, pa.string()).take(questions),
    }


def _id_of(text: str, parts: str | None) -> str:
    """Hashes a turn. The same words about another picture are another question."""
    media = [part for part in loads(parts) if type(part) is dict and part.get("type") != "text"] if parts else []
    return stable_id(text.strip(), *media)


def _follows(marked: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each row, whether an earlier row of its trace is marked."""
    before = np.cumsum(marked) - marked
    return np.asarray(before > before[starts])
