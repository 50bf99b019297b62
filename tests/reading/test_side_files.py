"""Files that options name, as people save them."""

import pytest
from conversations import built, chat
from support import view

from tracemill.errors import TracemillError
from tracemill.reading.files import decode

TEXT = "Ты помощник, и это твой вопрос."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_utf_8_and_marked_utf_16_are_read(tmp_path, encoding):
    (system := tmp_path / "system.txt").write_text(TEXT, encoding)
    assert view(built(tmp_path, [chat("q", "a")], system=system), "sft")[0]["prompt"][0]["content"] == TEXT
    assert decode(system.read_bytes()) == TEXT


@pytest.mark.parametrize("encoding", ["cp1251", "gbk"])
@pytest.mark.parametrize(
    ("option", "name", "content"),
    [
        ("system", "f.txt", "one\n@"),
        ("exclude", "f.txt", "one\n@"),
        ("tools", "f.json", '[\n{"name": "a", "description": "@"}]'),
        ("rewards", "f.csv", "id,reward\n@,1"),
        ("rewards", "f.jsonl", '{"id": "a", "reward": 1}\n{"id": "@", "reward": 1}'),
        ("decontaminate", "f.txt", "one\n@"),
        ("decontaminate", "f.csv", "question\n@"),
        ("decontaminate", "f.json", '[\n"@"]'),
    ],
)
def test_a_legacy_encoding_is_refused(tmp_path, option, name, content, encoding):
    (tmp_path / name).write_text(content.replace("@", TEXT), encoding)
    with pytest.raises(TracemillError, match=f"{name}, line 2: not UTF-8. Save the file as UTF-8.*--{option}"):
        built(tmp_path, [chat("q", "a")], **{option: tmp_path / name})


def test_utf_16_with_no_mark_does_not_pass_for_utf_8(tmp_path):
    (system := tmp_path / "system.txt").write_text(TEXT, "utf-16-le")
    with pytest.raises(TracemillError, match="not UTF-8"):
        built(tmp_path, [chat("q", "a")], system=system)


def test_an_empty_name_or_list_is_refused(tmp_path):
    with pytest.raises(TracemillError, match="--rewards is empty"):
        built(tmp_path, [chat("q", "a")], rewards="")
    (listed := tmp_path / "list.txt").write_text("\ufeff\r\n")
    with pytest.raises(TracemillError, match=r"list\.txt lists nothing"):
        built(tmp_path, [chat("q", "a")], release=tmp_path / "public", license="mit", redact_file=listed)
