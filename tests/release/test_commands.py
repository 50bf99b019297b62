"""The ways to ask for a release, and the requests that are refused."""

import sys

import pytest
import yaml
from support import build, episode, jsonl, manifest, run, run_here, view, write_jsonl

import tracemill
from tracemill.release import release

TEXT = "Acme: ann@corp.de, bob@corp.de, /home/ann77/x"


@pytest.fixture
def logs(tmp_path):
    return write_jsonl(tmp_path / "logs/traces.jsonl", [episode("a", TEXT, "ok")])


@pytest.fixture
def out(logs, tmp_path):
    return build(logs, tmp_path / "out", views=["sft"])


def prompt(public):
    return view(public, "sft")[0]["prompt"][0]["content"]


def test_one_call_builds_and_releases_from_a_recipe(logs, tmp_path):
    (tmp_path / "names.txt").write_text("\ufeffacme\r\n\r\n")
    (tmp_path / "recipe.toml").write_text(
        'sources = "logs"\nout = "out"\nrelease = "public"\nredact-file = "names.txt"\ntable = ["traces"]\n'
    )
    flags = "--license", "MIT", "--no-redact", "users", "--allow", "bob@corp.de"
    done = run("build-dataset", "--config", tmp_path / "recipe.toml", *flags)
    listed, email, *rest = prompt(public := tmp_path / "public").split()
    assert (listed[:8], email[-13:-4], rest) == ("[LISTED_", "@example.", ["bob@corp.de,", "/home/ann77/x"])
    assert manifest(public)["tables"] == {"traces": 1} and "\nlicense: mit\n" in (public / "README.md").read_text()
    assert "the view rl lost 1 of its 1 rows" in done.stderr


def test_a_dry_run_writes_only_the_review_file(out, tmp_path):
    run_here("tracemill", "release", out, "-o", tmp_path / "public", "--dry-run")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs", "out", "public.review.jsonl"]
    assert [finding["kind"] for finding in jsonl(tmp_path / "public.review.jsonl")] == ["email", "email", "user"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"license": None}, "needs --license"),
        ({"license": "all rights"}, "no licence id"),
        ({"tables": ["events"]}, "never published"),
        ({"no_redact": "email"}, "Did you mean 'emails'"),
        ({"also_redact": "phone"}, "Did you mean 'phones'"),
        ({"secrets_from": "missing.env"}, "missing.env: cannot read"),
        ({"secrets_from": "public/.env"}, "is private"),
        ({"secrets_from": "logs/traces.jsonl"}, "traces.jsonl, line 1: not NAME=VALUE"),
        ({"redact": "a"}, "at least 3 characters"),
        ({"redact_file": "missing.txt"}, "missing.txt: cannot read"),
        ({"release": None}, "Add --release"),
        ({"release": "out/public"}, "overlap"),
        ({"release": "."}, "overlap"),
        ({"release": "logs"}, "is not a release"),
        ({"review": "public/review.jsonl"}, "is private"),
        ({"key_file": "public/key"}, "is private"),
    ],
)
def test_a_wrong_request_fails_before_the_build(logs, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tracemill.TracemillError, match=message):
        tracemill.build(logs, "out", **{"release": "public", "license": "mit", **options})
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]


def test_a_missing_scanner_names_the_extra(logs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kingfisher_sdk", None)
    with pytest.raises(tracemill.TracemillError, match=r"tracemill\[release\]"):
        tracemill.build(logs, tmp_path / "out", release=tmp_path / "public", license="mit")
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]


def test_builds_and_releases_never_replace_each_other(logs, out, tmp_path):
    release(out, public := tmp_path / "public", license="mit")
    with pytest.raises(tracemill.TracemillError, match="is a release"):
        build(logs, public)
    with pytest.raises(tracemill.TracemillError, match="is a build"):
        release(out, build(logs, tmp_path / "other"), license="mit")
    with pytest.raises(tracemill.TracemillError, match="already a release"):
        release(public, tmp_path / "again", license="mit")
    assert "ann77" not in prompt(public)


def test_a_second_release_keeps_the_users_files_and_drops_its_own_old_ones(out, tmp_path):
    release(out, public := tmp_path / "public", license="mit", tables=["traces"])
    write_jsonl(public / ".git/config", [TEXT])
    write_jsonl(public / "notes/todo.jsonl", ["mine"])
    release(out, public, license="mit")
    assert jsonl(public / ".git/config") == [TEXT] and jsonl(public / "notes/todo.jsonl") == ["mine"]
    assert not (public / "tables").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes/a.txt", b"To do\nask ann@corp.de\n", "with findings: notes/a.txt"),
        ("a.txt", "To do\r\nask ann@corp.de".encode("utf-16"), "with findings: a.txt"),
        ("README.md", b"# Mine\nask ann@corp.de", "with findings: README.md"),
        ("ann@corp.de", b"", "with findings: ann@corp.de"),
        ("logs.zip", b"PK\x03\x04\x00\x00", "cannot be searched: logs.zip"),
    ],
)
def test_a_file_left_in_the_public_folder_is_searched(out, tmp_path, name, content, message):
    release(out, public := tmp_path / "public", license="mit", workers=1)
    (public / name).parent.mkdir(exist_ok=True)
    (public / name).write_bytes(content)
    with pytest.raises(tracemill.TracemillError, match=message):
        release(out, public, license="cc0-1.0", workers=1)
    assert manifest(public)["license"] == "mit" and (public / name).read_bytes() == content
    if content.isascii() and b"ask" in content:
        assert [(each["file"], each["line"]) for each in jsonl(tmp_path / "public.review.jsonl")] == [(name, 2)]
    with pytest.warns(UserWarning, match=message):
        release(out, public, dry_run=True, workers=1)


@pytest.mark.parametrize("damaged", ["data/sft/*", "tables/messages/*", "decisions/*"])
def test_a_damaged_build_is_not_released(logs, tmp_path, damaged):
    out = build(logs, tmp_path / "out", exports=["trajectory"])
    with open(next(out.glob(damaged)), "ab") as file:
        file.write(b"\n")
    with pytest.raises(tracemill.TracemillError, match="differs from the manifest"):
        release(out, tmp_path / "public", license="mit")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs", "out"]


def test_libyaml_reads_any_title(out, tmp_path):
    release(out, public := tmp_path / "public", license="mit", name=(title := 'Runs 🚀 "é" 数据 \\ud83d \x85'))
    assert yaml.load((public / "README.md").read_text().split("---")[1], yaml.CSafeLoader)["pretty_name"] == title
