"""Plain chat records go to the sink as columns. That must give what the full reader gives."""

import ast
import inspect
import json
import random
from pathlib import Path

import pytest
from support import ROOT, build, manifest, table

from tracemill.adapters.chats import plain
from tracemill.adapters.checker import check
from tracemill.adapters.metadata import grouping_in
from tracemill.adapters.sink import Sink
from tracemill.adapters.unread_keys import note_unread_keys
from tracemill.model.outcome import outcome_of
from tracemill.providers.messages import to_messages
from tracemill.providers.roles import find_role
from tracemill.reading.held_out import logged_split

ADAPTERS = ROOT / "src/tracemill/adapters"
HELPERS = (grouping_in, check, note_unread_keys, logged_split, outcome_of, to_messages, find_role)
READERS = [
    *sorted((ADAPTERS / "transcripts").glob("*.py")),
    ADAPTERS / "chats/__init__.py",
    ADAPTERS / "chats/plain.py",
    *(Path(inspect.getsourcefile(function)) for function in HELPERS),
]
# Every string in the readers' source, so that a key or a mark which they learn is tried here too.
STRINGS = sorted(
    {
        node.value
        for file in READERS
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and type(node.value) is str
    }
)
KEYS = sorted({word for text in STRINGS for word in text.split() if word.isidentifier()} | {"history", "my_mask"})
USUAL_KEYS = "id uuid source model model_name system prompt metadata reward score scores resolved answer split".split()
TEXTS = ["", " \n", "\u2003", "<image>", "see\n[image]", "a <video> tag", "redacted-by-litellm", "\ud800", "é\0", "hi"]
TURNS = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
VALUES = [None, True, False, 0, 1, 2**70, 10**400, 0.5, float("nan"), "", " ", "1", "false", "hi", "eval", "ValueError"]
VALUES += [
    [],
    [0, 1],
    ["a.png"],
    TURNS,
    {},
    {"a": 1},
    {"step": 3},
    {"split": "test"},
    {"tools": []},
    json.loads("[" * 250 + "]" * 250),
]


def odd_record(rng):
    speaker, said, names = rng.choice(
        [("role", "content", ("user", "assistant")), ("from", "value", ("human", "gpt")), ("role", "content", KEYS)]
        if rng.random() < 0.1
        else [("role", "content", ("user", "assistant")), ("from", "value", ("human", "gpt"))]
    )
    roles = [names[at % 2] if rng.random() < 0.8 else rng.choice([*names, "system"]) for at in range(rng.randrange(6))]
    turns = [{speaker: role, said: rng.choice(["hi", f"text {rng.random()}"])} for role in roles]
    for turn in turns:
        if rng.random() < 0.1:
            turn[said] = rng.choice(rng.choice([TEXTS, STRINGS, VALUES]))
        if rng.random() < 0.03:
            turn[rng.choice(KEYS)] = rng.choice(VALUES)
        if rng.random() < 0.01:
            del turn[said]
    if turns and rng.random() < 0.03:
        turns[rng.randrange(len(turns))] = rng.choice([*VALUES, json.dumps(TURNS[0])])
    record = {rng.choice(USUAL_KEYS): rng.choice(VALUES) for _ in range(rng.randrange(3))}
    key = rng.choice(["messages", "conversations", "conversation"])
    return record | {key: turns if rng.random() < 0.97 else rng.choice(VALUES)}


def records(rng):
    yield from [{"messages": TURNS}] * 50
    yield from (odd_record(rng) for _ in range(1500))
    for key in KEYS:
        yield from ({"messages": TURNS, key: value} for value in ("true", [0, 0], rng.choice(VALUES)))
    for text in STRINGS + TEXTS:
        yield {"messages": [TURNS[0] | {"content": text}, TURNS[1]]}
        yield {"messages": [TURNS[0], TURNS[1] | {"content": text}, *TURNS[: rng.randrange(3)]]}


@pytest.mark.parametrize(("seed", "container"), [(0, "lines"), (1, "array")])
def test_columns_agree_with_the_full_reader(tmp_path, monkeypatch, seed, container):
    lines = list(map(json.dumps, records(random.Random(seed))))
    source = tmp_path / "chat.json"
    if container == "lines":
        lines[60::100] = [line[:-3] for line in lines[60::100]]
    source.write_text("\n".join(lines) if container == "lines" else f"[{','.join(lines)}]")
    taken, store = [], Sink.batch
    monkeypatch.setattr(Sink, "batch", lambda sink, batch: (store(sink, batch), taken.extend(batch.traces["nodes"])))
    monkeypatch.setattr(plain, "_FEWEST_MESSAGES", 1 + 6 * seed)
    quick = build(source, tmp_path / "quick", views=["none"], workers=1)
    assert len(lines) / 2 < len(taken) < len(lines) * 0.9
    monkeypatch.setattr(plain, "_plain_chat", lambda record: None)
    full = build(source, tmp_path / "full", views=["none"], workers=1)
    for name in ("runs", "episodes", "traces", "messages", "rejects"):
        for ours, theirs in zip(table(quick, name), table(full, name), strict=True):
            assert ours == theirs
    for key in ("inputs", "warnings"):
        assert manifest(quick)[key] == manifest(full)[key]
