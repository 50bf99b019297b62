"""The quick searches find exactly what a plain, slow one does."""

import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tracemill.release.redaction.buffer import SEPARATOR, Buffer
from tracemill.release.redaction.detector import suspects
from tracemill.release.redaction.known_values import SHORTEST, ValueTable
from tracemill.release.redaction.patterns import PATTERNS
from tracemill.release.redaction.policy import Policy
from tracemill.release.redaction.redactor import Redactor

# The excluded ones fold to ASCII letters only by Unicode's rules, which the quick look does not follow.
LETTERS = st.characters(max_codepoint=0x24F, exclude_characters="ſİı")


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.name)
@settings(derandomize=True, max_examples=15, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_the_quick_look_misses_no_match(pattern, data):
    samples = data.draw(st.lists(st.from_regex(pattern.expression, fullmatch=True, alphabet=LETTERS), min_size=3))
    buffer = Buffer([sample.encode() for sample in samples])
    assert set(buffer.matching(pattern.expression.pattern, pattern.form)) <= set(suspects(buffer, pattern))


def occurrences(data, values):
    return sorted((at, value) for value in values for at in range(len(data)) if data.startswith(value, at))


@pytest.mark.parametrize("seed", range(20))
def test_the_table_finds_every_occurrence_at_any_alignment(seed):
    chance = random.Random(seed)
    values = {bytes(chance.choices(b"ab\xff", k=chance.randint(SHORTEST, 20))) for _ in range(30)}
    parts = [*sorted(values), b"a", b"ab", b"\xff"]
    data = b"".join(chance.choices(parts, k=seed * 3)) + b"\n"
    assert sorted(ValueTable(values).find(data)) == occurrences(data, values)


@pytest.mark.parametrize("padding", [0, 400], ids=["few values", "many values"])
def test_overlapping_occurrences_are_placed_in_their_own_text(padding):
    chance = random.Random(1)
    buffer = Buffer(["".join(chance.choices("aAbé ", k=chance.randrange(30))).encode() for _ in range(200)])
    values = ["aa", "aab", "bé", "é a", *(f"absent{number}" for number in range(padding))]
    found = sorted((start, buffer.raw[start:end]) for start, end, _ in buffer.occurrences(values))
    assert found == occurrences(buffer.raw, [value.encode() for value in values[:4]])


@pytest.mark.parametrize("size", [1, 10, 100, 10_000])
def test_stretches_hold_every_text_once_and_whole(size):
    texts = [b"%d" % number * (number % 17) for number in range(100)]
    buffer = Buffer(texts)
    stretches = [buffer.raw[start:end] for start, end in buffer.stretches(size)]
    assert [text for stretch in stretches for text in stretch.split(SEPARATOR)[1:-1]] == texts


def test_handing_over_the_survey_changes_no_result():
    chance = random.Random(2)
    parts = ["password=", "k3" * 5, "tr0ub4dor", "ann@corp.de", "/home/ann7x", "ann7x", "Acme", " ", "\n"]
    texts = ["".join(chance.choices(parts, k=5)) for _ in range(400)]
    kinds = frozenset({"secret", "email", "user"})
    surveyor = Redactor(Policy(b"k", kinds, ("acme",)))
    assert {kind for kind, _ in surveyor.values_in(texts[::2])} == {*kinds, "listed"}
    policy = Policy(b"k", kinds, ("acme",), secrets=("tr0ub4dor",), users=("ann7x",))
    assert Redactor(policy, surveyor.searched).redact(texts) == Redactor(policy).redact(texts)
