"""What is found in a text, and what must stay as it is."""

import base64
import json
import random
import runpy
import sys

import msgspec
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from tracemill.folder.schema.columns import JSON_LIST
from tracemill.release.redaction.json_strings import strings_in, with_strings
from tracemill.release.redaction.policy import Policy
from tracemill.release.redaction.redactor import Redactor
from tracemill.release.rewrite.columns import redact_batch

SHAPES = runpy.run_path(str(ROOT / "benchmarks/secret_shapes.py"))["secret_shapes"](random.Random(7))
TOKEN, PASSWORD = SHAPES["github"][0], SHAPES["password in json"][0]


def redact(text, key=b"k", **known):
    return Redactor(Policy(key, frozenset({"secret", "email", "user"}), **known)).redact_one(text)


def outline(text, **known):
    """The redacted text, with the kind of each finding in its place."""
    result, findings = Redactor(Policy(b"k", frozenset({"secret", "email", "user"}), **known)).redact([text])[text]
    for finding in findings:
        result = result.replace(finding.placeholder, finding.kind.upper())
    return result


@pytest.mark.parametrize("shape", SHAPES)
def test_a_secret_goes_at_every_depth_of_json_and_its_placeholder_stays(shape):
    secret, text = SHAPES[shape]
    for _ in range(3):
        result = redact(text)
        assert secret[-12:] not in result and "[SECRET_" in result
        assert redact(result) == result
        text = json.dumps({"é": [text]})
        assert json.loads(redact(text)) == {"é": [result]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mail ann.lee+x@mail.corp.de.", "Mail EMAIL."),
        ("'to:\\nann@corp.de'", "'to:\\nEMAIL'"),
        ("/home/ann/a and /Users/ann.lee/b", "/home/USER/a and /Users/USER/b"),
        (r"C:\Users\nancy\a and c:\\Users\\Tom Lee\\b", r"C:\Users\USER\a and c:\\Users\\USER\\b"),
        ("projects/-Users-ann-code", "projects/-Users-USER-code"),
        (f"redis://:{PASSWORD}@cache.internal", "redis://:SECRET@cache.internal"),
        (f"The password is {PASSWORD}7.", "The password is SECRET."),
        (f'cut off: {{\\"api_key\\": \\"{PASSWORD}\\", ', 'cut off: {\\"api_key\\": \\"SECRET\\", '),
        (f"éé\0 {TOKEN} ü", "éé\0 SECRET ü"),
        (f'{{"{TOKEN}": 0.700000 , "a":"\\u00e9"}}', '{"SECRET": 0.700000 , "a":"\\u00e9"}'),
        (f'{{"a": "{TOKEN}", "a": 1}}', '{"a": "SECRET", "a": 1}'),
        (f'{{"role":"user","a":"{TOKEN}","a":1}}', '{"role":"user","a":"SECRET","a":1}'),
        (f'{{"value": "{PASSWORD}", "name": "DB_PASSWORD"}}', '{"value": "SECRET", "name": "DB_PASSWORD"}'),
        (f'{{"api_keys": ["{PASSWORD}"], "n": NaN}}', '{"api_keys": ["SECRET"], "n": NaN}'),
        ('{"password": 48151623, "tokens": 48151623}', '{"password": "SECRET", "tokens": 48151623}'),
        ("b64 " + base64.b64encode(f"key = {TOKEN}".encode() + b"\n\n").decode() + " end", "b64 SECRET end"),
    ],
)
def test_only_the_value_is_replaced(text, expected):
    assert outline(text) == expected


@pytest.mark.parametrize(
    "context",
    [
        "mysql -u root -p@@ db",
        "docker login -u bob -p @@ registry",
        "redis-cli -h cache -a @@ ping",
        "wandb login @@",
        "machine host login bob password @@",
        "ALTER USER bob IDENTIFIED BY '@@';",
        'get(url, auth=("bob", "@@"))',
        "**Password:** `@@`",
        "- name: DB_PASSWORD\n  value: @@",
        '<add key="Password" value="@@"/>',
        'os.getenv("API_KEY", "@@")',
        "SECRET_KEY_BASE=@@",
        "--access-token @@",
        '{"auths": {"registry": {"auth": "@@"}}}',
        "Cookie: theme=dark; sid=@@",
        "https://discord.com/api/webhooks/1234/@@",
        "-----BEGIN PGP PRIVATE KEY BLOCK-----\nVersion: 2\n\n@@",
        "     1\t-----BEGIN EC PRIVATE KEY-----\n     2\t@@",
        "ls projects\n-home-@@-code",
        "?folder=%2FUsers%2F@@%2Fcode",
    ],
)
def test_a_value_is_known_by_a_command_a_call_or_a_label(context):
    value = PASSWORD + "4k" + PASSWORD[::-1]
    result = redact(context.replace("@@", value))
    assert value[-8:] not in result and redact(result) == result


@pytest.mark.parametrize(
    "text",
    [
        "commit 3f786850e387550fdab836ed7e6dc881de23001b, id 550e8400-e29b-41d4-a716-446655440000",
        'api_key = os.environ["OPENAI_API_KEY"]; token = tokenizer.eos_token; password = args.password',
        'OPENAI_API_KEY=$OPENAI_API_KEY api_key="<your key>" password: ${DB_PASSWORD} PWD=/srv/app',
        '{"password": {"type": "string", "description": "The password of the account"}, "max_tokens": 4096}',
        "git@github.com:a/b.git icon@2x.png left-pad@1.3.0 scores = q@k.transpose(1, 2)\n+@pytest.fixture",
        "https://news.site/home/politics /home/runner/work task-specific-learning-rate-schedules",
        "tests pass 3f786850e387; docker login && mkdir -p build2x; mysql -p shop2024",
        "token utf8_decode; password sha256",
        "postgres://user:password@localhost/db Authorization: Bearer YOUR_ACCESS_TOKEN",
        f"data:image/png;base64,AAAA/{SHAPES['aws key id'][0]}/home/ann/AAAA==",
    ],
)
def test_harmless_text_is_untouched(text):
    assert redact(text) == text


def test_known_values_go_where_no_context_shows_them():
    long = SHAPES["bearer"][0]
    known = {"secrets": (long, "tr0ub4dor"), "users": ("mark", "mkeller77"), "listed": ("Müller AG",)}
    known["ordinary_users"] = frozenset({"mark"})
    for padding in range(9):
        assert outline(f"{'é' * padding}x{long}y", **known) == f"{'é' * padding}xSECRETy"
    text = "é tr0ub4dor xtr0ub4dor mkeller77 MÜLLER AG; mark it\nmark@box\n-rw-r--r-- 1 mark mark 5 a"
    expected = "é SECRET xtr0ub4dor USER LISTED; mark it\nUSER@box\n-rw-r--r-- 1 USER USER 5 a"
    assert outline(text, **known) == expected
    assert outline("mark", **known) == "USER"
    assert outline(text, **known | {"users": (*known["users"], *(f"user{n}x" for n in range(400)))}) == expected


def test_a_listed_string_breaks_neither_a_message_nor_a_placeholder():
    message = json.dumps({"role": "user", "content": f"a user's secret: {TOKEN}"})
    assert outline(message, listed=("user", "secret")) == '{"role": "user", "content": "a LISTED\'s LISTED: SECRET"}'


def test_a_stand_in_depends_on_the_value_and_the_key():
    first, same, other = redact("ann@corp.de Ann@Corp.de bob@corp.de").split()
    assert first == same != other
    assert redact("ann@corp.de", key=b"another") != first
    assert redact("ann@corp.de", allowed=frozenset({"ann@corp.de"})) == "ann@corp.de"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(VALUES, VALUES, st.booleans(), st.sampled_from([None, 1]))
def test_replacing_one_string_of_json_keeps_every_other_byte(before, after, escaped, indent):
    def spelled(middle):
        return json.dumps([before, middle, after], ensure_ascii=escaped, indent=indent)

    old = strings_in(spelled("the old text"))
    new = ["the new text" if text == "the old text" else text for _, text in old]
    assert with_strings(spelled("the old text"), old, new) == spelled("the new text")


def test_mixed_fragments_settle_whatever_their_neighbours():
    chance = random.Random(3)
    parts = [TOKEN, PASSWORD, "ann@corp.de", "/home/ann7x", "password=", "Bearer ", "://a:", "Acme", *"\"'\n\\@ é:n"]
    texts = ["".join(chance.choices(parts, k=6)) for _ in range(1500)]
    policy = Policy(b"k", frozenset({"secret", "email", "user"}), ("acme",), secrets=(TOKEN,), users=("ann7x", "ann"))
    changes = Redactor(policy).redact(texts)
    results = [changes[text].text if text in changes else text for text in reversed(texts)]
    assert Redactor(policy).redact(results) == {}
    assert not any(TOKEN in text or "Acme" in text for text in results)


@pytest.mark.parametrize("letters", ["abcdefghij", "абвгдежзик"])
def test_a_long_list_of_long_strings_is_redacted(letters):
    chance = random.Random(0)
    listed = tuple("".join(chance.choices(letters, k=400)) for _ in range(60))
    assert outline(f"a {listed[7].upper()} b", listed=listed) == "a LISTED b"


def test_texts_that_differ_only_in_a_lone_surrogate_are_both_redacted():
    texts = ["ann@corp.de ?", "ann@corp.de \ud800"]
    assert list(Redactor(Policy(b"k", frozenset({"email"}))).redact(texts)) == texts


def test_no_depth_of_nesting_hides_a_finding():
    depths = [*range(195, 205), *range(sys.getrecursionlimit() - 150, sys.getrecursionlimit() + 10)]
    texts = ["[" * depth + '"ann@corp.de"' + "]" * depth for depth in depths]
    changes = Redactor(Policy(b"k", frozenset({"email"}))).redact(msgspec.Raw(text) for text in texts)
    assert list(changes) == texts and not any("corp.de" in change.text for change in changes.values())


def test_a_cell_is_searched_under_keys_that_redaction_made_the_same():
    cell = '{"role":"user","content":{"[EMAIL_0123456789ab]":"bob@corp.de","[EMAIL_0123456789ab]":"x"}}'
    batch = pa.record_batch({"prompt": pa.array([[cell]], pa.list_(pa.string())).cast(JSON_LIST)})
    _, cells = redact_batch(batch, Redactor(Policy(b"k", frozenset({"email"}))))
    assert [finding.value for finding in cells[0, "prompt"]] == ["bob@corp.de"]
