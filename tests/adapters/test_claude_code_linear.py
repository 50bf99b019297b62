"""A session whose lines follow one another is read a quicker way. That must give what the full reader gives."""

import ast
import itertools
import json
import random

import pytest
from coding_logs import ClaudeLog, text, tool_use
from random_episodes import damage
from support import ROOT, build, manifest, table

from tracemill.adapters.sessions.claude_code.session import _Session
from tracemill.folder.schema.tables import TABLES

# Every word in the reader's source, so that a key or a type which it learns is tried here too.
WORDS = sorted(
    {
        node.value
        for file in (ROOT / "src/tracemill/adapters/claude_code").glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and type(node.value) is str and " " not in node.value
    }
)
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "s"}
RARE_BLOCKS = [text("(no content)"), text(""), {"type": "novel"}, {"type": "server_tool_use", "id": "s", "name": "n"}]
RARE_BLOCKS += [{"type": "web_search_tool_result", "tool_use_id": "s", "content": []}, tool_use("a0"), "bare"]
RARE_TEXTS = ["[Request interrupted by user]", "<command-name>/clear</command-name>", "", [text("a"), text("b")]]


def session(rng, name, **envelope):
    log = ClaudeLog(name, cwd="/w", **envelope)
    log.user("q")
    for turn in range(rng.randrange(4)):
        calls, places = [f"{kind}{turn}" for kind in "ab"[: rng.randrange(3)]], []
        for block in [THOUGHT] * rng.randrange(2) + [text("so")] * (not calls or rng.randrange(2)):
            log.reply(block, id=f"{name}{envelope}{turn}", output=1)
            if rng.random() < 0.03:
                log.user("typed meanwhile")
        for call in calls:
            places.append(log.reply(tool_use(call), id=f"{name}{envelope}{turn}"))
        for call, place in zip(calls, places, strict=True):
            block = {"type": "tool_result", "tool_use_id": call, "content": "é", "is_error": rng.random() < 0.3}
            log.user([block, text("also")][: rng.choice([1, 1, 2])], parent=rng.choice([..., place]), toolUseResult="é")
        rng.choice(
            [
                lambda: log.user(rng.choice(["more", *RARE_TEXTS])),
                lambda: log.add("attachment", attachment={"type": "todo"}, rendered=[{"content": "note"}]),
                lambda: log.add("attachment", attachment={"type": "queued_command", "prompt": "typed"}),
                lambda: log.add("system", subtype=rng.choice(["local_command", "turn_duration"]), content="out"),
                lambda: log.note(type="queue-operation", operation=rng.choice(["enqueue", "dequeue"]), content="x"),
                lambda: log.note(type="file-history-snapshot", messageId="m", snapshot={}),
            ]
        )()
    return log


def disturb(rng, lines):
    at = rng.randrange(1, len(lines))
    line, other = lines[at], rng.choice(lines)
    message = line.get("message", {})
    rng.choice(
        [
            lambda: line.update({rng.choice(WORDS): rng.choice([True, "x", rng.choice(WORDS)]) for _ in range(9)}),
            lambda: line.update({rng.choice(["type", "subtype", "operation"]): rng.choice(WORDS)}),
            lambda: line.update({rng.choice(["parentUuid", "uuid"]): rng.choice([None, other.get("uuid")])}),
            lambda: line.pop(rng.choice(list(line))),
            lambda: lines.insert(at, dict(other)),
            lambda: lines.pop(at),
            lambda: lines.__setitem__(at, damage(rng, dict(line))),
            lambda: message.update(content=[rng.choice(RARE_BLOCKS)]),
            lambda: message.update({key: other.get("message", {}).get(key) for key in [rng.choice(["id", "content"])]}),
            lambda: message.update({rng.choice(["model", "stop_reason"]): rng.choice(["<synthetic>", "max_tokens"])}),
            lambda: message.update(context_management={"applied_edits": [{"cleared_tool_uses": rng.randrange(2)}]}),
            lambda: line.update(toolUseResult=rng.choice(["\ud800", "NOT UTF-8", float("nan")])),
        ]
    )()


def read_both_ways(source, monkeypatch):
    """Compares the two builds, and returns how many files took the quick way."""
    taken, take = [], _Session.take_linear
    monkeypatch.setattr(_Session, "take_linear", lambda *given: (taken.append(take(*given)), taken[-1])[1])
    quick = build(source, source.parent / "quick", views=["none"], workers=1)
    monkeypatch.setattr(_Session, "take_linear", lambda *_: False)
    full = build(source, source.parent / "full", views=["none"], workers=1)
    for name in TABLES:
        for ours, theirs in zip(table(quick, name), table(full, name), strict=True):
            assert ours == theirs
    for key in ("inputs", "warnings"):
        assert manifest(quick)[key] == manifest(full)[key]
    return sum(taken)


@pytest.mark.parametrize("seed", range(2))
def test_the_quick_way_agrees_with_the_full_reader(tmp_path, monkeypatch, seed):
    rng, source, count = random.Random(seed), tmp_path / "logs", 900
    source.mkdir()
    for number in range(count):
        logs = {f"s{number}": session(rng, f"s{number}")}
        if number % 10 == 0:
            logs[f"agent-{number}"] = session(rng, f"s{number}", agentId=f"a{number}", isSidechain=True)
        if number % 25 == 0:
            logs[f"f{number}"] = logs[f"s{number}"].fork(f"f{number}")
        for name, log in logs.items():
            lines = json.loads(json.dumps(log.lines))
            if len(lines) > 1 and rng.random() < 0.8:
                disturb(rng, lines)
            content = "".join(json.dumps(line) + "\n" for line in lines).encode()
            (source / f"{name}.jsonl").write_bytes(content.replace(b"NOT UTF-8", b"\xff"))
    assert count / 2 < read_both_ways(source, monkeypatch) < count * 0.9


def test_the_quick_way_passes_over_no_key_that_the_full_reader_heeds(tmp_path, monkeypatch):
    source = tmp_path / "logs"
    source.mkdir()
    for number, (word, at) in enumerate(itertools.product(WORDS, range(4))):
        log = ClaudeLog(f"s{number}", cwd="/w")
        log.user("q")
        log.reply(tool_use("a"), id=f"m{number}")
        log.user([{"type": "tool_result", "tool_use_id": "a", "content": "r"}])
        log.add("attachment", attachment={"type": "todo"}, rendered=[{"content": "note"}])
        log.reply(text("done"), id=f"n{number}")
        log.lines[at].setdefault(word, "x")
        (source / f"s{number}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in log.lines))
    assert read_both_ways(source, monkeypatch) > 3 * len(WORDS)
