"""Secrets known by their place, people, and numbers."""

import json
import random
import string

import pytest

from tracemill.release.redaction import nearby
from tracemill.release.redaction.buffer import Span, Uncoloured
from tracemill.release.redaction.policy import KINDS, Policy
from tracemill.release.redaction.redactor import Redactor

CHANCE = random.Random(5)
KEY, DIGEST = ("".join(CHANCE.choices(of, k=32)) for of in (string.ascii_letters + string.digits, "0123456789abcdef"))
PASSWORDS = KEY[:14], f"{KEY[14:20]}#{KEY[20:26]}^", "Otter" + "Lamp42"


def outlines(texts, kinds=("secret", "email", "user")):
    """Also checks that a second search finds nothing more."""
    redactor = Redactor(Policy(b"k", frozenset(kinds)))
    changes = redactor.redact(texts)
    assert redactor.redact(change.text for change in changes.values()) == {}
    return [outline(*changes[text]) if text in changes else text for text in texts]


def outline(text, findings):
    for finding in findings:
        text = text.replace(finding.placeholder, finding.kind.upper())
    return text


def assert_replaced(contexts, values):
    texts = [context.replace("§", value) for context in contexts for value in values]
    assert outlines(texts) == [context.replace("§", "SECRET") for context in contexts for _ in values]


def test_a_password_goes_and_its_surroundings_stay():
    contexts = [
        "echo § | sudo -S apt update",
        "smbclient //nas/share -U alice%§",
        "sqlplus scott/§@orcl",
        "cypher-shell -u neo4j -p § --debug",
        "db.internal:5432:app:deploy:§",
        "bob:§",
        'getConnection(url, "app", "§");',
        'variable "db_password" {\n  type    = string\n  default = "§"\n}',
        '{"selector": "#password", "text": "§"}',
        '{"command": ["zip", "-P", "§", "a.zip"]}',
        "url,username,password,note\nhttps://h.org,,§,",
        " id | login | password\n----+-------+---------\n  1 | ann | §\n(1 row)",
        "<tr><th>User</th><th>Password</th></tr>\n<tr><td>ann</td><td>§</td></tr>",
        "     1\tuser,password\n     2\tann,§",
        "Use § as the password.",
        "The new password for the staging database should be **§** from now on",
        "数据库密码是§，请勿外传",
        "把§作为密码",
        "10:  <password>\n11:    §\n12:  </password>",
        "DB_\x1b[01;31m\x1b[KPASS\x1b[m\x1b[KWORD=§",
        "\\u001b[32mpw\\u001b[0m: \\u001b[1m§\\u001b[0m",
    ]
    assert_replaced(contexts, PASSWORDS)


def test_a_key_goes_and_its_surroundings_stay():
    contexts = [
        "vault login §",
        "git clone https://§@gitserver/a/b",
        "https://h.org/cb?appid=§&x=1",
        "API_KEYS = [\n  '§',\n]",
        'WeatherClient("§")',
        '{"secrets": {"db": "§"}}',
        '{"username": "ann", "key": "§"}',
        "ID  TOKEN  EXPIRES\n1  aaa  never\n2  §  never",
        "the token for this build is §",
        "jwt.sign({ id: user.id }, '§')",
        "访问密钥如下：\n\n```\n§\n```",
    ]
    assert_replaced(contexts, (KEY, DIGEST))
    assert_replaced(["auth:token\n§"], ["2d953caf-4d75-" + "4860-9890-96e64f805439"])


def test_weak_passwords_go_where_the_place_leaves_no_doubt():
    assert_replaced(["password §", "http -a bob:§ host", "user,password\nann,§"], ["hunter" + "22"])
    assert_replaced(
        ["Try § as the password", "log in with admin / §", 'expect "assword:"\nsend "§"'], ["sunshine" + "19"]
    )
    assert_replaced(["密码是§。", "The PIN is §."], ["481516"])
    assert_replaced(["login('ann', '§')"], [f"a({KEY[:14]};b"])


def test_hashes_ids_and_names_near_a_cue_stay():
    texts = [
        f"commit {DIGEST}\n\n    Fix the auth token\n\ncommit {DIGEST[::-1]}",
        f"{DIGEST} Fix password reset\n{DIGEST[::-1]} Add a token cache",
        f"cache key: {DIGEST}",
        f"auth failed, request_id={KEY}",
        f'{{"id": "toolu_{KEY}", "name": "get_token"}}',
        f"| id | password |\n|--|--|\n| {DIGEST} | set |",
        "auth-service-7d9f8b6c5d-x2k4p   1/1   Running",
        "password = Argon2Hasher().hash(raw); client: AzureOpenAI; key = Ed448PrivateKey",
        "Saved the key to /tmp/tmpx8k2m_9q/key.pem",
        "The token limit of Llama3-70B is 8192",
        "mkdir -p Build2024",
        "Cookie: theme=dark; who=[EMAIL_5d41402abc4b]",
        "SEARCH_KEY: _win32typing.PyIID",
        'ask("Password:"),log2.show("x"); my $pwd = Win32::GetCwd();',
        "{client_secret:e.client_secret??null}; if(e.key&&!(ONt&&e.altKey))",
        '{key:"a"},{d:"M4 16c-1.1 0-2-.9-2-2V4c0-1.1.9-2 2"}',
        "get useLongestToken(){return!1}",
        "{credentials: kEnumerableProperty, mode: x}",
        "#define SECRET_MASK 0x7fc00000U /* auth, see %NL80211_CMD_CONNECT and U+E000-U+F8FF */",
        "typedef struct key {\n\tint key;\n} XkbKeyRec, *XkbSymMapPtr;",
        "FunctionPass *createX86LowerAMXTypePass(); use Auth::Myconst2perl;",
        'the key has the type "datetime64", and the password field timedelta64',
        "is_password: FilterOrBool, flags to pass to the fortran77 compiler",
        "The key result is Recall@10, and pass@128",
        json.dumps({"task": {"key": DIGEST}}),
    ]
    assert outlines(texts) == texts


def test_a_long_row_of_keys_settles():
    keys = ["".join(CHANCE.choices(string.ascii_letters + string.digits, k=180)) for _ in range(40)]
    assert outlines(["tokens, secrets: " + " ".join(keys)])[0].count("SECRET") == 16


@pytest.mark.parametrize("seed", range(5))
def test_a_place_without_colours_maps_back(seed):
    chance = random.Random(seed)
    text = b"".join(chance.choices([b"a", b"b", b"\x1b[0m", b"\x1b[K", b"\\033[1;32m"], k=30))
    copy = Uncoloured(text)
    for start in range(len(copy.text)):
        for end in range(start + 1, len(copy.text) + 1):
            first, last, *_ = copy.in_original(Span(start, end, "", ""))
            assert Uncoloured(text[first:last]).text == copy.text[start:end]
            assert text[first] in b"ab" and text[last - 1] in b"ab"


def test_people_in_git_output_folders_and_urls():
    cases = {
        "Author: Zoë O'Neil-Roth <z@corp.de>": "Author: USER <EMAIL>",
        "\x1b[33mAuthor:\x1b[m     王小明 <w@corp.cn>": "\x1b[33mAuthor:\x1b[m     USER <EMAIL>",
        "Signed-off-by: Ann B. Lee <a@corp.de>": "Signed-off-by: USER <EMAIL>",
        "committer Ann Lee <a@corp.de> 1700000000 +0100": "committer USER <EMAIL> 1700000000 +0100",
        'git commit --author="Ann Lee <a@corp.de>"': 'git commit --author="USER <EMAIL>"',
        'git config user.name "Ann Lee" && ls': 'git config user.name "USER" && ls',
        "user.name=Ann Lee\nuser = user.name=self.name": "user.name=USER\nuser = user.name=self.name",
        "GIT_AUTHOR_NAME=Ann git commit": "GIT_AUTHOR_NAME=USER git commit",
        "^3f78685 (Ann Lee 2024-01-02 03:04:05 +0100  1) x": "^3f78685 (USER 2024-01-02 03:04:05 +0100  1) x",
        "Co-Authored-By: Claude <claude@corp.de>": "Co-Authored-By: Claude <EMAIL>",
        "-Users-ann-code": "-Users-USER-code",
        "`-home-ann`, projects\\C--Users-ann-app": "`-home-USER`, projects\\C--Users-USER-app",
        "work-from-home-policy --home-dir": "work-from-home-policy --home-dir",
        "?to=ann.lee%2Bx%40corp.de&next=%2Fu%3Dbob%40corp.de": "?to=EMAIL&next=%2Fu%3DEMAIL",
        "icon%402x.png npm/%40types.x": "icon%402x.png npm/%40types.x",
    }
    assert outlines(list(cases)) == list(cases.values())


def test_numbers_go_only_if_sought_and_only_if_they_check_out():
    cases = {
        "+1 415 555 0132, (415) 555-0132 or +44 20 7946 0958.": "PHONE, PHONE or PHONE.",
        "手机13812345678，Tel: 030 123456": "手机PHONE，Tel: PHONE",
        "http://93.184.216.34:80/ and [2606:2800:220:1::1946]:443": "http://IP:80/ and [IP]:443",
        "4111-1111-1111-1111, 3782 822463 10005, 4111 1111 1111 1111 123": "FINANCIAL, FINANCIAL, FINANCIAL 123",
        "DE89 3704 0044 0532 0130 00 EUR; routing number 021000021": "FINANCIAL EUR; routing number FINANCIAL",
        json.dumps({"card": 4111111111111111}): '{"card": FINANCIAL}',
    }
    harmless = [
        "10.0.0.1 192.168.1.1 127.0.0.1 ::1 lib==12.4.5.8 version 4.8.1.2 1.3.6.1.4.1 23:59:59",
        "0.4111111111111111 4111111111111112 DE89370400440532013001 1700000000123 4155550132 2026-01-02 03:04:05",
    ]
    assert outlines([*cases, *harmless], KINDS) == [*cases.values(), *harmless]
    assert outlines(list(cases)) == list(cases)


def test_the_sieve_changes_no_finding(monkeypatch):
    """Among thousands of hashes, a value is judged only if the quick look picks it."""
    chance = random.Random(7)
    places = [
        "vault login §",
        "§ is the password",
        "访问密钥如下：\n\n```\n§\n```",
        "Your token:\n\n§",
        "please sign in with §",
        "myApiKey: §",
        "tool -k §",
        "tool -p§",
        "https://§@gitserver/a",
        'Client("§")',
        "REGION=§",
        "bob:§",
        "id,token\n" + "1,none\n" * 20 + "2,§",
        "no word: §",
    ]
    texts = [
        "".join(f"{chance.randbytes(20).hex()} Fix it\n" for _ in range(40)) + place.replace("§", value)
        for place in places
        for value in (KEY, DIGEST, *PASSWORDS)
    ]
    judged = []
    monkeypatch.setattr(nearby, "_rule", lambda *given, rule=nearby._rule: judged.append(1) or rule(*given))
    monkeypatch.setattr(nearby, "_MANY_TOKENS", 1)
    sifted = outlines(texts)
    assert len(judged) < 5 * len(texts)
    monkeypatch.setattr(nearby, "_MANY_TOKENS", 10**9)
    assert sifted == outlines(texts)
    assert sum("SECRET" in text for text in sifted) > 0.7 * len(texts)


def test_a_list_of_checksums_stays():
    text = "".join(f"auth/key_in_use_{at}.py,sha256=-p{KEY},{at}\n" for at in range(20))
    assert outlines([text]) == [text]


def test_a_redacted_line_heads_no_column():
    text = f"[SECRET_0123456789ab] Add Token, copy\n{DIGEST} \n{DIGEST[::-1]}, Fix it\n"
    assert DIGEST[::-1] in outlines([text])[0]
