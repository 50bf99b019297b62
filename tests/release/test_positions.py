"""Passwords that people choose, and keys that are known by their position alone."""

import json
import random
import re
import string
import uuid

import pytest
from support import ROOT, build, episode, node, view, write_jsonl

from tracemill.release import release
from tracemill.release.redaction.policy import Policy
from tracemill.release.redaction.redactor import Redactor

CHANCE = random.Random(11)
KEY, HEX = "".join(CHANCE.choices(string.ascii_lowercase + string.digits, k=32)), CHANCE.randbytes(16).hex()
PASSWORDS = "tiger42", "otter_lamp77", "r1v3rdrag0n!"


def redactor():
    return Redactor(Policy(b"k", frozenset({"secret"})))


@pytest.mark.parametrize(
    ("rule", "context", "values"),
    [
        ("password-after-word", "requirepass §", PASSWORDS),
        ("password-after-word", 'password = "${DB_PASSWORD:-§}"', PASSWORDS),
        ("password-after-word", "é, my password for the staging box is § if you need it.", PASSWORDS),
        ("password-before-word", "echo '§' | sudo -S reboot", PASSWORDS),
        ("password-below-word", "- name: DB_PASSWORD\n  value: §", PASSWORDS),
        ("password-after-name", 'dsn := "app:§@tcp(db:3306)/shop"', PASSWORDS),
        ("password-after-name", "Grafana takes admin / §.", PASSWORDS),
        ("password-in-command", "rabbitmqctl add_user worker §", PASSWORDS),
        ("password-in-command", "twine upload -u ci \\\n  -p § dist/*", PASSWORDS),
        ("password-in-call", 'getConnection(\n  url,\n  "app",\n  "§"\n)', PASSWORDS),
        ("password-of-words", "CREATE USER app IDENTIFIED BY '§';", ["otterlamp", "otter-lamp-river"]),
        ("in-column", "user,password,role\nann,§,admin", PASSWORDS),
        ("in-url", "wss://eth.nodes.io/v2/§", [KEY, HEX]),
        ("in-url", "POST /hooks/§ HTTP/1.1", [KEY, HEX]),
        ("as-argument", 'mixpanel.init("§")', [KEY, HEX]),
        ("as-setting", "openweather: §", [KEY, HEX]),
        ("in-command", "./import.sh data.csv §", [KEY, HEX]),
        ("unlabelled", "ok, try this one § and tell me", [KEY]),
        ("printed", "$ apg -n 1\n§", [KEY]),
        ("generated", "$ openssl rand -hex 16\n§\n$ ls", [KEY, HEX]),
    ],
)
def test_a_rule_takes_the_value_and_nothing_else(rule, context, values):
    texts = [context.replace("§", value) for value in values]
    changes = redactor().redact(texts)
    assert [[finding.value for finding in changes[text].findings] for text in texts] == [[value] for value in values]
    assert changes[texts[0]].findings[0].rule == rule


def test_hashes_ids_and_numbered_names_stay():
    made = {"C": CHANCE.randbytes(20).hex(), "M": HEX, "S": CHANCE.randbytes(32).hex(), "I": KEY[:24]}
    made["U"] = str(uuid.UUID(bytes=CHANCE.randbytes(16)))
    lines = (ROOT / "benchmarks/harmless_contexts.txt").read_text().splitlines()
    texts = [re.sub("<([CMSUI])>", lambda mark: made[mark[1]], line).replace("\\n", "\n") for line in lines]
    assert [change.text for change in redactor().redact(texts).values()] == []


def test_a_bare_answer_is_judged_with_the_command_or_question_before_it(tmp_path):
    commit, container = CHANCE.randbytes(20).hex(), CHANCE.randbytes(32).hex()
    printed = {
        "openssl rand -hex 16": HEX,
        "echo $DB_PASSWORD": json.dumps({"output": "otter77\n"}),
        "git commit -qm 'Fix the password' && git log -1 --format=%H": commit,
        "docker run -d -e POSTGRES_PASSWORD postgres": container,
    }
    calls = [
        {"id": f"c{at}", "name": "bash", "arguments": json.dumps({"command": command})}
        for at, command in enumerate(printed)
    ]
    nodes = [node("user", "Set it up."), node("assistant", "", 0, message={"tool_calls": calls})]
    for call, output in zip(calls, printed.values(), strict=True):
        nodes.append(node("tool", output, len(nodes) - 1, message={"tool_call_id": call["id"]}))
    for role, text in [("assistant", "What is the password?"), ("user", "tiger42"), ("assistant", "Done.")]:
        nodes.append(node(role, text, len(nodes) - 1))
    logs = write_jsonl(tmp_path / "logs/traces.jsonl", [episode("a", nodes=nodes)])
    release(build(logs, tmp_path / "out", views=["sft"]), tmp_path / "public", license="mit")
    before, after = (repr(view(tmp_path / name, "sft")) for name in ("out", "public"))
    values = [HEX, "otter77", "tiger42", commit, container]
    assert all(value in before for value in values)
    assert [value for value in values if value in after] == [commit, container]
