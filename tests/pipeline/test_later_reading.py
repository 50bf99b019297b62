"""What is read from a built folder later is of that build, whatever became of its side files or of the folder."""

import json
import subprocess

import pytest
from builds import rebuild
from support import SCRIPTS, TABLES_ONLY, build, episode, jsonl, manifest, write_jsonl

import tracemill
from tracemill.cli import app
from tracemill.errors import TracemillError


@pytest.fixture
def shaped(tmp_path):
    """The logs, and options that name a file of each kind."""
    logs = write_jsonl(tmp_path / "logs/a.jsonl", [episode(name, name, "a") for name in "abc"])
    texts = {"exclude": "trace-a\n", "system": "Be brief.", "tools": json.dumps([{"name": "look"}])}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    return logs, {name: tmp_path / f"{name}.txt" for name in texts}


@pytest.mark.parametrize("fate", ["edited", "deleted"])
def test_a_later_export_has_the_rows_of_the_build(shaped, tmp_path, fate):
    logs, options = shaped
    expected = jsonl(build(logs, tmp_path / "whole", exports=["chat"], **options) / "exports/chat.jsonl")
    out = build(logs, tmp_path / "out", **options)
    for file in options.values():
        file.write_text("trace-b\n") if fate == "edited" else file.unlink()
    tracemill.open(out).export("chat", tmp_path / "later.jsonl")
    assert jsonl(tmp_path / "later.jsonl") == expected
    assert [row["messages"][0]["content"] for row in expected] == ["Be brief."] * 2


def test_a_build_without_copies_does_not_guess(shaped, tmp_path):
    out = build(shaped[0], tmp_path / "out", **shaped[1])
    older = manifest(out)
    older["files"] = {path: entry for path, entry in older["files"].items() if not path.startswith("side-files/")}
    (out / "manifest.json").write_text(json.dumps(older))
    assert tracemill.open(out).export("sft", tmp_path / "sft.jsonl") == 2
    with pytest.raises(TracemillError, match=r"no copy of .*--export chat"):
        tracemill.open(out).export("chat", tmp_path / "later.jsonl")


def write_build(tmp_path, word, count, **options):
    records = [episode(f"{word}{n}", f"{word} " * 30, word) for n in range(count)]
    rebuild(write_jsonl(tmp_path / "logs/a.jsonl", records), tmp_path / "out", part_mb=0.2, **options)
    return tmp_path / "out"


def test_a_listing_that_a_rebuild_overtakes_stops(tmp_path):
    out = write_build(tmp_path, "before", 2000, **TABLES_ONLY)
    command = [SCRIPTS / "tracemill", "list", out, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as reader:
        # The rest does not fit into the pipe, so the reader waits.
        first = reader.stdout.readline()
        write_build(tmp_path, "latter", 2000, **TABLES_ONLY)
        rest, errors = reader.stdout.read(), reader.stderr.read()
    assert "before" in first and "latter" not in rest
    assert reader.returncode == 1 and "was rebuilt while it was being read" in errors


COMMANDS = [
    "list OUT",
    "grep OUT e",
    "show OUT",
    "show OUT trace",
    "show OUT trace --view sft",
    "diff OUT OUT",
    "diff OUT OUT --json",
    "export OUT sft -o -",
    "export OUT chat -o FILE",
    "verify OUT",
    "report OUT -o FILE",
    "release OUT -o FILE --license mit --key-file KEY",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_passes_on_the_rows_of_the_next_build(tmp_path, monkeypatch, capfd, command):
    out, read, waiting = write_build(tmp_path, "before", 1), json.loads, [True]

    def overtaken(text):
        """The rebuild lands just after the command has read the manifest."""
        if waiting and waiting.pop():
            write_build(tmp_path, "latter", 1)
        return read(text)

    monkeypatch.setattr("tracemill.folder.manifest.json", type("json", (), {"loads": overtaken, "dumps": json.dumps}))
    places = {"OUT": str(out), "FILE": str(tmp_path / "file"), "KEY": str(tmp_path / "key")}
    with pytest.raises(TracemillError, match="was rebuilt while it was being read"):
        app([places.get(word, word) for word in command.split()], standalone_mode=False)
    assert "latter" not in capfd.readouterr().out and not (tmp_path / "file").exists()
