"""The columns that follow from a trace's messages."""

import json
import random

import pytest
from conversations import built, call, chat, conversation, names, say, step
from support import SAMPLES, build, episode, table, write_jsonl

from tracemill.errors import UsageError

KINDS = ("tool", "failed", "refused", "nonzero", "malformed", "repeated")


def test_the_sample_sessions(tmp_path):
    traces = table(build(SAMPLES / "sessions", tmp_path / "out"), "traces")
    assert {t["path"].split("/")[1]: [t[f"{kind}_calls"] for kind in KINDS] for t in traces} == {
        "edit-the-test.jsonl": [2, 0, 0, 1, 0, 0],
        "fix-rounding.jsonl": [10, 1, 1, 1, 0, 1],
        "give-up.jsonl": [1, 1, 0, 0, 0, 0],
    }
    assert {(t["format"], t["source"], t["finished"]) for t in traces} == {("claude-code", "sessions", True)}


@pytest.mark.parametrize("ids", ["unique", "reused", "none"])
def test_counts_agree_with_a_plain_loop(tmp_path, ids):
    chance, logs, expected = random.Random(ids), [], []
    for number in range(60):
        messages, before, calls, repeats = [say("user", f"q{number}")], set(), 0, 0
        for turn in range(chance.randint(1, 6)):
            made = [
                (f"{n}{turn * (ids == 'unique')}", x, chance.choice("ab"))
                for n, x in enumerate(chance.sample("xyz", 2))
            ]
            messages.append(
                say("assistant", "", tool_calls=[call(None if ids == "none" else i, x=x) for i, x, _ in made])
            )
            for id, _, result in made if ids == "none" else chance.sample(made, 2):
                messages.append(say("tool", result, **({} if ids == "none" else {"tool_call_id": id})))
            now = {each[1:] for each in made}
            calls, repeats, before = calls + 2, repeats + len(now & before), now
        logs.append(chat(*messages, *[say("assistant", "Done")] * (number % 2)))
        expected.append((calls, repeats, None, bool(number % 2)))
    traces = table(built(tmp_path, logs), "traces")
    assert [(t["tool_calls"], t["repeated_calls"], t["failed_calls"], t["finished"]) for t in traces] == expected


def test_a_count_is_null_where_the_log_cannot_tell(tmp_path):
    asks = say("assistant", "", tool_calls=[call("c")])
    cases = [
        (chat("q", "a", "And?", "b"), [0, 0, 0, 0, 0, 0]),
        (chat("q", '<tool_call>{"name": "run"}</tool_call>'), [None] * 6),
        (chat("q", "```bash\nls\n```", "<returncode>1</returncode>", "b"), [None] * 6),
        (chat("q", asks), [1, None, None, None, 0, 0]),
        (chat("q", *step("a", "Exit code: 0"), asks), [2, 0, 0, 0, 0, 0]),
        (chat("q", *step("a", "Exit code: 1"), *step("b", "No such file", x=1)), [2, None, None, 1, 0, 0]),
    ]
    traces = table(built(tmp_path, [log for log, _ in cases]), "traces")
    assert [[trace[f"{kind}_calls"] for kind in KINDS] for trace in traces] == [counts for _, counts in cases]


def test_malformed_calls(tmp_path):
    tools = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object", "required": ["x"]}}}]
    broken = {"id": "c", "type": "function", "function": {"name": "run", "arguments": '{"x": '}}
    cases = [(call("c", x=1), tools), (call("c", y=1), tools), (call("c", "walk"), tools), (broken, None)]
    cases.append((call("c", "walk"), None))
    logs = [chat(f"q{n}", say("assistant", "", tool_calls=[made]), tools=own) for n, (made, own) in enumerate(cases)]
    assert [trace["malformed_calls"] for trace in table(built(tmp_path, logs), "traces")] == [0, 1, 1, 1, 0]


def test_content_id_is_of_the_conversation_alone(tmp_path):
    one = chat("q", *step("a", "r", x=1))
    renamed = json.loads(json.dumps(one).replace('id": "a"', 'id": "other"'))
    others = [chat("q", *step("a", "r", x=2)), chat("qa", "b"), chat("q", "ab"), one | {"tools": [{"name": "run"}]}]
    ids = [trace["content_id"] for trace in table(built(tmp_path, [one, *others]), "traces")]
    moved = build(write_jsonl(tmp_path / "elsewhere/b.jsonl", [*others[::-1], renamed]), tmp_path / "moved")
    assert len(set(ids)) == 5 and [trace["content_id"] for trace in table(moved, "traces")] == ids[::-1]
    # Users keep lists of these.
    assert ids[2] == "48f7acda79f7ac0056babf176a9ca9b7"


def test_tokens_tell_replies_without_text_apart(tmp_path):
    def silent(name, token):
        return conversation(
            name, ("user", "q"), ("assistant", "", {"token_ids": [token], "mask": [True], "logprobs": [0]})
        )

    traces = table(built(tmp_path, [silent("a", 1), silent("b", 2), silent("c", 1)]), "traces")
    assert traces[0]["content_id"] == traces[2]["content_id"] != traces[1]["content_id"]


def test_a_source_is_named_as_it_was_given(tmp_path):
    paths = [write_jsonl(tmp_path / p, [chat(p, "a")]) for p in ("a/x.jsonl", "b/x.jsonl", "b/y.jsonl", "c/d/z.jsonl")]
    traces = table(build([*paths[:3], tmp_path / "c"], tmp_path / "out"), "traces")
    assert [trace["source"] for trace in traces] == ["a/x.jsonl", "b/x.jsonl", "y.jsonl", "c"]


def test_where_sees_a_task_across_shards(tmp_path):
    rewards = {"a0": 0, "b0": 1, "a1": 1, "b1": 1, "a2": None, "c0": 0.5}
    logs = [episode(name, "q" * 900, "a", reward=reward, task=name[0]) for name, reward in rewards.items()]
    out = built(tmp_path, logs, where="task_mean_reward = 0.5 AND task_rollouts = 2", part_mb=0.001)
    assert names(out) == ["a0", "a1", "a2"] and len(list(out.glob("tables/traces/*"))) > 3


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("RANDOM () < 0.5", "another result in each build"),
        ("now() IS NULL", "another result in each build"),
        ("reward > (select avg(reward) from traces)", "subqueries are not supported"),
    ],
)
def test_where_refuses(tmp_path, where, message):
    with pytest.raises(UsageError, match=message):
        built(tmp_path, [episode("a")], where=where)
    assert names(built(tmp_path, [episode("a")], where=f"model <> '{where}'")) == ["a"]
