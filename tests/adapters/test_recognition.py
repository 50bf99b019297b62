"""A format costs the files of other formats nothing."""

import json

import pytest
from support import FIXTURES, build

from tracemill import TracemillError
from tracemill.adapters.records import recognise_container
from tracemill.adapters.registry import adapters, candidates
from tracemill.reading import json_array
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing


def heads(source):
    return [Head(file, 1 << 20) for file in Listing([str(source)]).files]


def test_only_formats_known_by_name_or_by_binary_content_are_asked_about_every_file():
    always = {"verifiers", "arbor", "inspect", "walltime", "rollouts", "token-rows"}
    assert {adapter.name for adapter in candidates({"unheard_of"})} == always


def test_keys_hide_no_file_from_an_adapter_that_would_claim_it():
    for head in heads(FIXTURES):
        for _ in range(2):
            claims = [name for name, adapter in adapters().items() if adapter.recognise(head)]
            asked = candidates(head.record_keys)
            assert claims == [adapter.name for adapter in asked if adapter.recognise(head)], head.file.path
            head.widen()


def test_a_key_past_a_long_value_counts(tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps({"notes": '"quoted": ' * 10_000, "messages": []}))
    assert heads(tmp_path)[0].keys == {"notes", "messages"}


def test_an_array_is_parsed_once_however_many_formats_ask(tmp_path, monkeypatch):
    (tmp_path / "rows.json").write_text(json.dumps([{"kind": number} for number in range(3)]))
    parses, elements = [], json_array.elements
    monkeypatch.setattr(json_array, "elements", lambda *given: parses.append(given) or elements(*given))
    (head,) = heads(tmp_path)
    found = [recognise_container(head, {"kind"}, lambda row, n=n: row["kind"] == n) for n in range(5)]
    assert (found, len(parses)) == (["array"] * 3 + [None] * 2, 1)


def test_an_empty_file_holds_nothing(tmp_path):
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(TracemillError, match="empty"):
        build(tmp_path / "empty.jsonl", tmp_path / "out")
