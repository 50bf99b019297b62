"""What the user lists or asks for, and what a release tells them."""

import random
import re
import unicodedata
import warnings

import pytest
from support import build, episode, manifest, needs_module, run_here, view, write_jsonl

import tracemill
from tracemill.release import release
from tracemill.release.preflight import licence_warnings
from tracemill.release.redaction.policy import Policy
from tracemill.release.redaction.redactor import Redactor


def outline(text):
    return re.sub(r"\[([A-Z]+)_[0-9a-f]{12}\]", r"\1", text)


def built(tmp_path, text):
    logs = write_jsonl(tmp_path / "logs/traces.jsonl", [episode("a", text, "ok")])
    return build(logs, tmp_path / "out", views=["sft"])


def released(tmp_path, text, **options):
    with warnings.catch_warnings(action="ignore"):
        outcome = release(built(tmp_path, text), tmp_path / "public", license="mit", **options)
    return outline(view(tmp_path / "public", "sft")[0]["prompt"][0]["content"]), outcome.warnings


@pytest.mark.parametrize("entry", ["Café Zürich", "O'Neil-Roth Straße", "Nguyễn Thị", "한국 상사", "ΟΔΟΣ がっこう"])
def test_any_spelling_of_an_entry_matches_any_other(entry):
    chance = random.Random(entry)

    def spelled():
        text = unicodedata.normalize(chance.choice(["NFC", "NFD"]), chance.choice([str, str.upper, str.lower])(entry))
        text = text.replace(" ", chance.choice([" ", "\u00a0", "\u3000", "\n  ", "\u200b "]))
        return text.replace("'", chance.choice("'’")).replace("-", chance.choice("-–‑"))

    for _ in range(8):
        redactor = Redactor(Policy(b"k", frozenset(), (spelled(),)))
        assert outline(redactor.redact_one(f"é  ß x{spelled()}. {spelled()}")) == "é  ß xLISTED. LISTED"


def test_an_entry_does_not_match_a_part_of_a_letter():
    assert Redactor(Policy(b"k", frozenset(), ("cafe", "하"))).redact(["café", "cafe\u0301", "한"]) == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_may_be_quoted_and_its_idle_lines_are_named(tmp_path, encoding):
    lines = ['"Acme, Inc.",', "Nowhere", "", "“Falcon”", "Acme", "'Never'"]
    (path := tmp_path / "list.txt").write_text("\r\n".join(lines), encoding)
    text, said = released(tmp_path, "Acme, Inc. runs Falcon", redact_file=[path], redact=["Absent"])
    assert text == "LISTED runs LISTED"
    assert [warning.split(" matched")[0] for warning in said] == ["--redact 'Absent'", f"{path}, lines 2, 6:"]
    assert "Absent" not in repr(manifest(tmp_path / "public"))


def test_a_list_in_an_unknown_encoding_is_refused(tmp_path):
    (path := tmp_path / "list.txt").write_text("Acme\n北京公司", "gbk")
    with pytest.raises(tracemill.TracemillError, match="line 2: not UTF-8"):
        released(tmp_path, "x", redact_file=[path])


def test_the_values_of_an_env_file_go_but_not_its_settings(tmp_path):
    (path := tmp_path / ".env").write_text(
        "# ours\nexport TEAM='violet harbour' # note\nDOOR_PIN=481516\nDB_PASS=otter\nURL=pg://app:wal%21rus@db/x\n"
        "DEBUG=true\nPORT=8080\nMODE=production\nMAX_TOKENS=100000\n\nAPI_KEY=abc\nEMPTY=\nTAG=tracemill\n"
    )
    harmless = " true 8080 production 100000 abc otters"
    text = "xviolet harbourx violet%20harbour 481516 otter wal!rus" + harmless
    text, said = released(tmp_path, text, secrets_from=[path])
    assert text == "xSECRETx SECRET SECRET SECRET SECRET" + harmless
    assert said == [f"{path}, line 11: the value of API_KEY is too short or common to redact everywhere"]


def test_an_author_goes_wherever_the_name_stands(tmp_path):
    text, _ = released(tmp_path, "Author: Ann Lee <a@corp.de>\nAsk Ann Lee.")
    assert re.fullmatch(r"Author: (\w+ \w+) <\w+@example\.\w+>\nAsk \1\.", text) and "Ann Lee" not in text


def test_the_model_finds_names_and_the_card_says_what_was_sought(tmp_path):
    needs_module("torch")
    text = "Priya Raman asked Tobias Brandt to fix the Python build in Berlin.\nowner=Priya Raman"
    text, _ = released(tmp_path, text, also_redact=["names"], no_redact=["phones"], workers=1)
    assert re.fullmatch(r"(\w+ \w+) asked \w+ \w+ to fix the Python build in Berlin.\nowner=\1", text)
    assert "Priya" not in text and "Brandt" not in text
    card = (tmp_path / "public/README.md").read_text()
    assert "| Other names of people | 2 |" in card and "| Phone numbers | not sought |" in card


def test_a_dry_run_sums_up_and_ranks_what_is_left(tmp_path):
    chance = random.Random(1)
    secret, left, allowed = ("".join(chance.choices("abcdXYZQ0123456789kqwz", k=24)) for _ in range(3))
    digest = chance.randbytes(20).hex()
    out = built(tmp_path, f"commit {digest}\nrequest id {left}\nrequest id {allowed}\n\nann@corp.de password={secret}")
    shown = run_here(
        "tracemill", "release", out, "--dry-run", "--allow", allowed, "--review", tmp_path / "review"
    ).stdout
    assert re.search(rf"secret +\S+ +1 +1 +{secret[:4]}\*\*\* \(24 characters\)\nemail +email +1 +1 ", shown)
    assert secret not in shown and "ann@" not in shown
    assert re.findall(r"(?m)^\w{24,}", shown) == [left, digest]


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("mit-licence", "mit"),
        ("apache2", "apache-2.0"),
        ("cc-by", "cc-by-4.0"),
        ("gpl-3", "gpl-3.0"),
        ("cc0", "cc0-1.0"),
    ],
)
def test_an_unlisted_licence_gets_the_nearest(typed, nearest):
    assert f"The nearest is {nearest};" in licence_warnings(typed)[0] and licence_warnings(nearest) == []
