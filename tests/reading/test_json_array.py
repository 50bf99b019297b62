"""Streaming a JSON array: any layout, any block size, and one reject for one bad element."""

import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracemill.reading import json_array
from tracemill.reading.files import SourceFile

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('"\\[]{},: \né\u2028😀'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"}', max_size=2), inner, max_size=3),
    max_leaves=8,
)


def record(n):
    return {"id": n, "turns": [{"id": "a", "text": 'say "}, {"'}, {"id": "b", "text": "x"}]}


def elements(folder, data, limit=1 << 20):
    (path := folder / "array.json").write_bytes(data)
    file = SourceFile(path.name, str(path), len(data), "")
    return json_array.elements(file, limit, lambda value: "turns" in value)


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(st.lists(VALUES, max_size=6), st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 40))
def test_elements_come_back_whatever_the_block_size(tmp_path_factory, values, indent, escaped, block):
    data = json.dumps(values, indent=indent, ensure_ascii=escaped).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_array, "BLOCK", block)
        patch.setattr(json_array, "_LONGEST_OPENING", 4)
        found = list(elements(tmp_path_factory.getbasetemp(), data))
    assert [(frame.line, frame.fault, value) for frame, value, _ in found] == [
        (number, None, value) for number, value in enumerate(values, 1)
    ]


def test_whole_objects_are_not_parsed_twice(tmp_path, monkeypatch):
    """The end of one is read from the wording of a msgspec error, and another wording would only make builds slow."""
    monkeypatch.setattr(json_array, "_parse", None)
    records = [record(n) for n in range(3)]
    assert [value for _, value, _ in elements(tmp_path, json.dumps(records).encode())] == records


@pytest.mark.parametrize("indent", [None, 1])
def test_losing_any_byte_of_an_element_spares_the_others(tmp_path, indent):
    before, middle, after = (json.dumps(record(n), indent=indent) for n in range(3))
    for at in range(len(middle)):
        text = f"[{before},\n{middle[:at]}{middle[at + 1 :]},\n{after}]"
        values = [value for _, value, _ in elements(tmp_path, text.encode())]
        assert (len(values), values[0], values[-1]) == (3, record(0), record(2)), text


def test_each_bad_element_has_its_own_cause(tmp_path):
    good = json.dumps(record(0)).encode()
    bad = [
        b'{"id": oops}',
        b'{"id": 1,}',
        b'{"turns": "\xff"}',
        b'{"id": "%s"}' % (b"x" * 50_000),
        b'{"id": ' + b"[" * 5000,
    ]
    found = list(elements(tmp_path, b"[%s]" % b",\n".join([good, *bad, good]), limit=10_000))
    causes = [None, "not valid JSON", "not valid JSON", "not valid UTF-8", "larger than", "nested more", None]
    for (frame, _, _), cause in zip(found, causes, strict=True):
        assert f"from line {frame.line} of the file: {cause}" in frame.fault if cause else not frame.fault
    assert found[1][0].raw == bad[0]


def test_a_cut_is_reported_even_between_elements(tmp_path):
    text = json.dumps([record(n) for n in range(2000)]).encode()
    *whole, (last, _, _) = elements(tmp_path, text[:-1])
    assert (len(whole), "cut off" in last.fault) == (2000, True)
    *whole, (last, _, _) = elements(tmp_path, gzip.compress(text)[:-200])
    assert len(whole) > 1000
    assert "the compressed data is cut off" in last.fault


def test_memory_does_not_grow_with_the_file(tmp_path):
    found = elements(tmp_path, json.dumps([{"turns": "x" * 10_000}] * 3000).encode())
    tracemalloc.start()
    count = sum(1 for _ in found)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 10 << 20) == (3000, True)
