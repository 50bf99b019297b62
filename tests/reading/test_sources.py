"""Files, folders and globs become paths that hold nothing absolute."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from support import SCRIPTS, build, episode, manifest, needs_program, table, write_jsonl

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


@pytest.mark.parametrize(
    ("pattern", "ignored"),
    [
        ("step_2", ["logs/step_2"]),
        ("step_2/", ["logs/step_2"]),
        ("step_*/*.jsonl", ["logs/step_10/t.jsonl", "logs/step_2/t.jsonl"]),
        ("logs/**/.hidden", ["logs/.hidden"]),
        ("./a/logs/step_10", ["logs/step_10"]),
        ("{root}/a/logs/step_2/t.jsonl", ["logs/step_2/t.jsonl"]),
    ],
)
def test_ignored_files_are_passed_over_and_listed(root, monkeypatch, pattern, ignored):
    monkeypatch.chdir(root)
    left = [path for path in paths(root / "a/logs") if not path.startswith(tuple(ignored))]
    for source in ("a/logs", "a/logs/*/t.jsonl"):
        listing = Listing([source], [pattern.format(root=root)])
        assert ([file.path for file in listing.files], listing.ignored, listing.idle_patterns) == (left, ignored, [])


def test_ignore_in_a_build(root):
    logs = root / "a/logs"
    found = manifest(build(logs, root / "out", ignore=["step_*", root.name]))
    assert [file["path"] for file in found["inputs"]] == ["logs/.hidden/t.jsonl"]
    assert [file["path"] for file in found["skipped_files"]] == ["logs/step_10", "logs/step_2"]
    assert f"--ignore {root.name!r} matches no source file" in found["warnings"]
    with pytest.raises(TracemillError, match="--ignore matches every file"):
        build(logs, root / "out", ignore="*.jsonl")


def test_an_ignored_companion_is_not_found(root):
    (root / "b/logs/metadata.json").write_text("{}")
    source = [str(root / "b/logs/t.jsonl")]
    assert Listing(source).find("logs", "metadata.json")
    assert Listing(source, ["meta*"]).find("logs", "metadata.json") is None


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir])
def test_what_cannot_be_read_names_the_way_out(root, make):
    make(root / "b/logs/my [keys]", mode=0)
    # Root reads everything unless it gives up that right.
    user = [needs_program("setpriv"), "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    command = [*user, SCRIPTS / "build-dataset", root / "b/logs", "-o", root / "out"]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1 and "cannot be read: Permission denied" in failed.stderr
    subprocess.run([*command, *shlex.split(failed.stderr[failed.stderr.index("--ignore") :])], check=True)
    assert len(table(root / "out", "traces")) == 1


def test_an_unfinished_download_is_passed_over(root):
    write_jsonl(root / "b/logs/.cache/huggingface/download/t.jsonl.1a2b.incomplete", [episode("half")])
    assert paths(root / "b/logs") == ["logs/t.jsonl"]
