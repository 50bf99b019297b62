"""People's details: which are found, what takes their place, and what is left alone."""

import ipaddress
import json
import random
import re
import string
import warnings

import phonenumbers
import polars as pl
import pytest
from conversations import built, chat
from stdnum import iban, luhn
from support import build, episode, manifest, view, write_jsonl

from tracemill.release import release
from tracemill.release.redaction.policy import KINDS, Policy
from tracemill.release.redaction.redactor import Redactor
from tracemill.release.redaction.stand_ins import avoid_clashes
from tracemill.release.redaction.validators import is_ordinary

DETAILS = {
    "emails": "ann.lee@corp.de",
    "users": "/home/quillon7",
    "phones": "+1 212 736 5000",
    "ips": "93.184.216.34",
    "financial": "4539 5787 6362 1486",
}


def redactor(key=b"k", **known):
    return Redactor(Policy(key, frozenset(KINDS), **known))


def released(folder, texts, **options):
    """The published texts, in their order, and the warnings."""
    logs = write_jsonl(folder / "logs/traces.jsonl", [episode(f"{n:04}", text, "ok") for n, text in enumerate(texts)])
    out = build(logs, folder / "out", views=["sft"], part_mb=0.002, workers=1)
    with warnings.catch_warnings(action="ignore"):
        outcome = release(out, folder / "public", license="mit", **{"workers": 1, **options})
    rows = sorted(view(folder / "public", "sft"), key=lambda row: row["trace_id"])
    return [row["prompt"][0]["content"] for row in rows], outcome.warnings


@pytest.mark.parametrize("kept", [None, *DETAILS])
def test_every_kind_goes_unless_it_is_switched_off(tmp_path, kept):
    [text], _ = released(tmp_path, [" and ".join(DETAILS.values())], no_redact=[kept] if kept else [])
    assert [kind for kind, detail in DETAILS.items() if detail in text] == ([kept] if kept else [])
    assert "[" not in text
    assert len(manifest(tmp_path / "public")["redaction"]["kinds"]) == (5 if kept else 6)


@pytest.mark.parametrize(
    ("value", "shape"),
    [
        ("Ann.Lee@corp.de", r"[a-z]+\.[a-z]+@example\.(com|org|net)"),
        ("?to=bob77%40corp.de", r"\?to=[a-z]+\d\d%40example\.(com|org|net)"),
        ("/home/mkeller77/a", r"/home/[a-z]+\d\d/a"),
        (r"C:\Users\Tom Lee\a", r"C:\\Users\\[A-Z][a-z]+ [A-Z][a-z]+\\a"),
        ("/home/qui\x1b[0mll_x/a", r"/home/[a-z]+_[a-z]+/a"),
        ("(212) 736-5000", r"\(\d9\d\) 555-01\d\d"),
        ("+44 7400 123456", r"\+44 7700 900\d{3}"),
        ("手机13812345678", r"手机\d{11}"),
        ("93.184.216.34:80", r"(192\.0\.2|198\.51\.100|203\.0\.113)\.\d+:80"),
        ("2606:2800:220:1::1946", r"2001:db8:\w+:\w+::\w+"),
        ("4539-5787-6362-1486", r"9999(-\d{4}){3}"),
        ("GB82 WEST 1234 5698 7654 32", r"GB00 [A-Z]{4}( \d{4}){3} \d\d"),
        ("routing 021000021", r"routing 99\d{7}"),
        ('{"card": 4539578763621486}', r'\{"card": 9999\d{12}\}'),
    ],
)
def test_a_stand_in_has_the_shape_of_its_value_and_depends_on_the_key(value, shape):
    first, again, other = (redactor(key).redact_one(value) for key in (b"k", b"k", b"other"))
    assert re.fullmatch(shape, first) and re.fullmatch(shape, other)
    assert value != first == again != other


def test_the_spellings_of_a_value_share_a_stand_in():
    for spellings in (["+1 212 736 5000", "(212) 736-5000"], ["4539578763621486", "4539 5787 6362 1486"]):
        assert len({re.sub(r"\D", "", redactor().redact_one(text))[-10:] for text in spellings}) == 1
    home, author = redactor().redact_one("/home/ann.lee\nAuthor: Ann Lee <ann@example.com>").splitlines()
    assert author == f"Author: {home[6:].replace('.', ' ').title()} <ann@example.com>"


def made_up_details(chance):
    def digits(length):
        return "".join(chance.choices(string.digits, k=length))

    name = "".join(chance.choices("bcdfgaeiou", k=9)) + chance.choice(["", digits(2), ".lee"])
    yield "user", name, chance.choice(["/home/{}/a", "password for /Users/{}", "Author: {} <a@example.com>"])
    yield "email", f"{name}@corp.de", "mail {}"
    if ipaddress.ip_address(address := ".".join(str(chance.randint(1, 223)) for _ in range(4))).is_global:
        yield "ip", address, chance.choice(["ssh {}", "call {}"])
    card = f"4{digits(14)}"
    yield "financial", card + luhn.calc_check_digit(card), "card {}"
    account = digits(18)
    yield "financial", iban.format(f"DE{iban.calc_check_digits('DE00' + account)}{account}"), "to {}"
    region = chance.choice(["US", "US", "GB", "DE", "FR", "CN", "IN", "JP", "BR", "AU", "SG", "NO"])
    number = phonenumbers.example_number_for_type(region, phonenumbers.PhoneNumberType.MOBILE)
    number.national_number = int(str(number.national_number)[:-4] + digits(4))
    national = region in ("US", "GB", "CN") and chance.random() < 0.5
    style = phonenumbers.PhoneNumberFormat.NATIONAL if national else phonenumbers.PhoneNumberFormat.INTERNATIONAL
    if phonenumbers.is_valid_number(number):
        yield "phone", phonenumbers.format_number(number, style), "Tel: {}"


def test_many_people_stay_apart_and_no_stand_in_is_found_again():
    chance = random.Random(0)
    # More addresses than the ranges for documentation hold.
    details = {value: (kind, context) for _ in range(850) for kind, value, context in made_up_details(chance)}
    attempts = avoid_clashes(b"k", [(kind, value) for value, (kind, _) in details.items()])
    texts = {context.format(value): value for value, (_, context) in details.items()}
    changes = redactor(attempts=attempts).redact(texts)
    assert [[finding.value for finding in changes[text].findings] for text in texts] == [[v] for v in texts.values()]
    stand_ins = [change.findings[0].placeholder for change in changes.values()]
    assert len(set(stand_ins)) == len(stand_ins) and not any("[" in stand_in for stand_in in stand_ins)
    addresses = [change.findings[0].placeholder for change in changes.values() if change.findings[0].kind == "ip"]
    assert len(addresses) > 3 * 254 and not any(ipaddress.ip_address(address).is_global for address in addresses)


def test_hosts_stay_apart_across_shards_for_any_number_of_workers(tmp_path):
    texts = [" ".join(f"93.184.{row}.{host}" for host in range(1, 16)) for row in range(1, 13)]
    one, two = (released(tmp_path / str(workers), texts, workers=workers)[0] for workers in (1, 2))
    assert len(list(tmp_path.glob("1/out/data/sft/*"))) > 1
    assert one == two and len(set(" ".join(one).split())) == 15 * 12


def test_a_user_name_goes_everywhere_in_any_case(tmp_path):
    template = "github.com/{0}/shop, {1}s-MacBook, {2}_HOME, {0}Tools, u%2F{0}, CORP\\{0}, {0}99"
    name = "nightquill"
    texts = [f"/Users/{name}/shop", template.format(name, name.title(), name.upper()), "nightquilling", "/home/sven"]
    (home, elsewhere, longer, short, *rest), said = released(tmp_path, [*texts, "Sven, svenska"])
    made_up = home.split("/")[2]
    assert made_up != name and elsewhere == template.format(made_up, made_up.title(), made_up.upper())
    assert (longer, rest, said) == ("nightquilling", [f"{short[6:].title()}, svenska"], [])


def test_a_dotted_name_goes_whole_from_the_name_of_a_project(tmp_path):
    (home, project), _ = released(tmp_path, ["/Users/zed.quillon/shop", "projects/-Users-zed-quillon-shop"])
    assert project == f"projects/-Users-{home.split('/')[2].replace('.', '-')}-shop"


def test_a_name_that_is_a_word_goes_only_where_it_names_an_account(tmp_path):
    accounts = "{0}@box, git@github.com:{0}/a, https://github.com/{0}, {1}s-MacBook-Pro"
    prose = "Mark the page, mark it, remark@box, ~markdown, docs/mark/a, @pytest.mark.slow"
    (home, *rest), said = released(tmp_path, ["/home/mark", accounts.format("mark", "Mark"), prose])
    assert home != "/home/mark" and rest == [accounts.format(home[6:], home[6:].title()), prose]
    assert "1 user name could also be a word" in said[0]


def test_words_are_told_from_names():
    words = ["mark", "Hunter", "widgets", "utils", "std", "build-agent", "HomePage", "12345"]
    names = ["alice", "michael", "jsmith", "quillfeather", "mark77", "ann.zhou", "王小明"]
    assert [name for name in words + names if is_ordinary(name)] == words


def test_examples_programs_and_versions_are_left_alone():
    texts = [
        "ann@example.com, bob@mail.example.org, eve@shop.test, noreply@corp.de, example.com/home/news",
        "src/pages/home/index.tsx app/home/hero/a.ts /srv/shop/src/home/navbar components/Users/UserList.tsx",
        "import a from './home/HeroBanner'; import b from '@/home/xyzzy'; go('/home/settings'); /api/v1/Users/42",
        "/home/index.html /home/user1/shop/home/widgets/a.vue /Users/test_user /home/yourname",
        "numpy          1.26.4\nlibfoo         4.8.1.78\nnvidia-cudnn-cu12 8.9.2.26 nvidia_cublas_cu12-12.1.3.1-py3",
        "Requirement already satisfied: a in /usr/lib/site-packages (from torch) (12.1.3.1)\n## 3.2.1.4 Limits",
        'call on 2026-01-02 03:04; the call took 21.27365000; tell me 2127365000; "Headphones": "6992792935"',
        "seed 4539578763621486008, read_bytes=18612345678, route 128.0.0.0/1",
    ]
    assert luhn.is_valid("4539578763621486008") and redactor().redact(texts) == {}


@pytest.mark.parametrize(
    "context",
    [
        "/mnt/c/Users/§",
        "/gpfs/fs1/home/§/a",
        "-I/home/§",
        "a\\n/home/§",
        "\x1b[0m/home/§",
        "file:///home/§",
        "a/home/§",
    ],
)
def test_a_home_folder_is_found_behind_a_mount_or_a_flag(context):
    assert "mark" not in redactor().redact_one(context.replace("§", "mark"))


def test_a_name_that_is_no_word_is_found_in_a_relative_home_folder():
    assert "quillon" not in redactor().redact_one("./home/quillon/.bashrc backup/home/quillon7")


def test_secrets_and_listed_strings_keep_their_placeholders():
    text = json.dumps({"password": "Otter" + "Lamp42", "for": "Acme"})
    assert re.findall(r"\[([A-Z]+)_", redactor(listed=("acme",)).redact_one(text)) == ["SECRET", "LISTED"]


def test_a_long_list_is_searched_once_for_all_texts(monkeypatch):
    names = tuple(f"Zoë Client{number:04}" for number in range(2000))
    texts = [f"é {name.upper()}." for name in names] + [", ".join(names)]
    searches, namespace = [], type(pl.Series([""]).str)
    search = namespace.extract_many
    monkeypatch.setattr(namespace, "extract_many", lambda *given, **more: searches.append(1) or search(*given, **more))
    changes = Redactor(Policy(b"k", frozenset(), names)).redact(texts)
    assert [len(changes[text].findings) for text in texts] == [1] * 2000 + [2000]
    assert len(searches) == 1


@pytest.mark.parametrize("name", ["cpython", "distutils", "asyncio", "gradio"])
def test_software_with_a_home_folder_keeps_its_name_in_code(tmp_path, name):
    out = built(tmp_path, [chat(f"ls /home/{name}/src", f"import {name}")], views="chat")
    with pytest.warns(UserWarning, match="could also be a word"):
        release(out, tmp_path / "public", license="mit", workers=1)
    question, reply = view(tmp_path / "public", "chat")[0]["messages"]
    assert name not in question["content"] and reply["content"] == f"import {name}"
