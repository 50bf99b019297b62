"""A log that lies in two places is trained once, in every format."""

import shutil

import pytest
from support import FIXTURES, TABLES_ONLY, build, manifest, table, view, write_jsonl


def chats(*replies):
    return [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": r}]} for r in replies]


@pytest.mark.parametrize("name", ["atif", "call-log", "chat", "claude-code", "codex", "inspect"])
def test_a_copied_folder_adds_no_replies_and_no_calls(tmp_path, name):
    def counts():
        out = build(tmp_path / "logs", tmp_path / "out", workers=1)
        return len(view(out, "sft")), len(table(out, "calls")), len(table(out, "episodes"))

    shutil.copytree(FIXTURES / name, tmp_path / "logs/a" / name)
    once = counts()
    shutil.copytree(FIXTURES / name, tmp_path / "logs/b" / name)
    assert counts() == once and once[0]


@pytest.mark.parametrize("part_mb", [64, 0.001], ids=["whole", "in pieces"])
def test_a_file_is_a_copy_only_while_every_byte_is_the_same(tmp_path, part_mb):
    def built():
        return build(tmp_path / "logs", tmp_path / "out", part_mb=part_mb, workers=1, **TABLES_ONLY)

    for name in "ab":
        write_jsonl(tmp_path / f"logs/{name}.jsonl", chats(*"x" * 30))
    out = built()
    assert [trace["path"] for trace in table(out, "traces")] == ["logs/a.jsonl"] * 30
    assert "a copy of another file" in str(manifest(out))
    write_jsonl(tmp_path / "logs/b.jsonl", chats(*"x" * 29, "y"))
    assert len(table(built(), "traces")) == 60
    write_jsonl(tmp_path / "logs/b.jsonl", chats(*"x" * 30))
    assert len(table(built(), "traces")) == 30
    (tmp_path / "logs/a.jsonl").unlink()
    assert [trace["path"] for trace in table(built(), "traces")] == ["logs/b.jsonl"] * 30
