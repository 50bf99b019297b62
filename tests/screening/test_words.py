import random
import re
import unicodedata

import numpy as np
import pytest

from tracemill.pipeline.select.duplicates import least_hashes, similarity, sketches_of
from tracemill.pipeline.select.words import words_of

PIECES = [*"aB3 \n\t\0.-é’—\xa0\u2028Жß中あＡ😀𠀀", "longer_than_eight_bytes", "eightchr", "x" * 40]


def plainly_split(text, punctuation):
    def spelled(character):
        if unicodedata.category(character)[0] not in ("LNMPS" if punctuation else "LNM"):
            return " "
        return f" {character} " if re.match("[中あ𠀀]", character) else character

    return "".join(map(spelled, unicodedata.normalize("NFKC", text).casefold())).split()


@pytest.mark.parametrize("punctuation", [False, True])
def test_words_have_equal_hashes_just_when_they_are_equal(punctuation):
    chance, pairs = random.Random(0), set()
    for _ in range(300):
        texts = ["".join(chance.choices(PIECES, k=chance.randrange(12))) for _ in range(chance.randrange(5))]
        wanted = [plainly_split(text, punctuation) for text in texts]
        words = words_of(texts, punctuation=punctuation)
        assert words.counts.tolist() == list(map(len, wanted))
        pairs.update(zip((word for text in wanted for word in text), words.hashes.tolist(), strict=True))
    assert len(pairs) == len(dict(pairs)) == len({hashed for _, hashed in pairs})


@pytest.mark.parametrize("length", [30, 300, 3000])
def test_sketches_estimate_the_jaccard_similarity(length):
    chance, errors = random.Random(length), []
    for _ in range(30):
        first = [f"w{chance.randrange(10**6)}" for _ in range(length)]
        second = ["other" if chance.random() < 0.03 else word for word in first]
        a, b = ({tuple(words[at : at + 5]) for at in range(length)} for words in (first, second))
        made = sketches_of(least_hashes([" ".join(first), " ".join(second)], [0, 1], [0, 0], 2))
        errors.append(similarity(made[0], made[1:])[0] - len(a & b) / len(a | b))
    assert abs(np.mean(errors)) < 0.015 and np.std(errors) < 0.035
