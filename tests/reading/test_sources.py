"""Files, folders and globs become paths that hold nothing absolute."""

import pytest
from support import build, episode, manifest, table, write_jsonl

from tracemill import TracemillError
from tracemill.reading.listing import Listing


@pytest.fixture
def root(tmp_path):
    for name in ("a/logs/step_10/t.jsonl", "a/logs/step_2/t.jsonl", "a/logs/.hidden/t.jsonl", "b/logs/t.jsonl"):
        write_jsonl(tmp_path / name, [episode(name)])
    return tmp_path


def paths(*sources):
    return [file.path for file in Listing([str(source) for source in sources]).files]


def test_a_folder_is_searched_in_natural_order(root):
    assert paths(root / "a/logs") == ["logs/.hidden/t.jsonl", "logs/step_2/t.jsonl", "logs/step_10/t.jsonl"]


def test_globs(root):
    assert paths(root / "a/logs/step_*/t.jsonl") == ["logs/step_2/t.jsonl", "logs/step_10/t.jsonl"]
    assert paths(root / "a/**/step_?") == ["a/logs/step_2/t.jsonl"]
    with pytest.raises(TracemillError, match="matches no file"):
        paths(root / "a/*.csv")


def test_folders_of_one_name_are_told_apart(root):
    assert paths(root / "b/logs", root / "a/logs")[-2:] == ["a/logs/step_10/t.jsonl", "b/logs/t.jsonl"]


def test_a_file_named_twice_is_listed_once(root):
    (root / "a/logs/loop").symlink_to(root / "a/logs")
    logs = root / "a/logs"
    assert paths(logs, logs / "step_2", logs / "step_2/t.jsonl", logs) == paths(logs)
    assert len(paths(logs)) == 3


def test_a_path_from_a_log_stays_inside_its_source(root):
    (root / "a/logs/link.jsonl").symlink_to(root / "b/logs/t.jsonl")
    listing = Listing([str(root / "a/logs")])
    assert listing.find_named_in_log("logs/step_2", "../step_10/t.jsonl").path == "logs/step_10/t.jsonl"
    for outside in ("../../b/logs/t.jsonl", str(root / "b/logs/t.jsonl"), "link.jsonl"):
        assert listing.find_named_in_log("logs", outside) is None


def test_a_built_folder_inside_a_source_is_passed_over(root):
    logs = root / "b/logs"
    for _ in range(2):
        out = build(logs, logs / "out", exports=["traces"])
    assert [file["path"] for file in manifest(out)["inputs"]] == ["logs/t.jsonl"]
    assert manifest(out)["unrecognised"] == []


def test_a_name_that_is_not_utf8_is_spelled_out(tmp_path):
    write_jsonl(tmp_path / "logs/caf\udce9 [1].jsonl", [episode("x")])
    assert table(build(tmp_path / "logs", tmp_path / "out"), "traces")[0]["path"] == "logs/caf\\xe9 [1].jsonl"
