"""Searching a column of texts in its own buffer."""

import random

import pyarrow as pa

from tracemill.folder.schema.texts import containing


def test_a_word_counts_only_within_one_text():
    rng, words = random.Random(0), ("aba", "bé", "aab")
    found = 0
    for _ in range(500):
        texts = [rng.choice([None, "".join(rng.choices("aabé", k=rng.randint(0, 4)))]) for _ in range(12)]
        start = rng.randint(0, 12)
        expected = [any(word in (text or "") for word in words) for text in texts[start:]]
        assert containing(pa.array(texts, pa.string())[start:], *words).tolist() == expected, texts[start:]
        found += sum(expected)
    assert found > 100


def test_a_null_holds_nothing_whatever_lies_in_its_place():
    _, offsets, data = pa.array(["word", "word"]).buffers()
    texts = pa.Array.from_buffers(pa.string(), 2, [pa.py_buffer(b"\x02"), offsets, data])
    assert containing(texts, "word").tolist() == [False, True]
