import asyncio
import json
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import build, table, view

import tracemill
from tracemill import Recorder, UsageError
from tracemill.record import arguments
from tracemill.record.arguments import as_json
from tracemill.record.session import Session


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.fixture
def run(tmp_path):
    with Recorder(tmp_path / "run") as recorder:
        yield recorder


def built(run, **options):
    return build(run.folder, run.folder.parent / "out", views=["rl", "sft"], **options)


def test_every_sampled_token_is_trained_once_behind_its_own_prompt(run):
    rng, expected, rows = random.Random(0), [], 0
    for number in range(40):
        with run.rollout(number, step=1) as rollout:
            messages, ids = [], []
            for turn in range(rng.randint(1, 6)):
                # Histories that are edited, and ids that are tokenized anew, each with or without the other.
                if turn and rng.random() < 0.2:
                    messages = [say("user", f"summary {turn}")]
                if not turn or rng.random() < 0.3:
                    ids, rows = [1000 + turn], rows + 1
                messages = [*messages, say("user", f"q{turn}")]
                prompt, tokens = [*ids, rng.randrange(99)], [rng.randrange(99) for _ in range(rng.randint(1, 4))]
                values = -np.float32([rng.random() for _ in tokens])
                streams = {"logprobs": values, "entropies": -values}
                rollout.turn(messages, f"a{turn}", prompt_ids=prompt, token_ids=tokens, **streams)
                expected += [(prompt + tokens[: at + 1], value, -value) for at, value in enumerate(values.tolist())]
                messages, ids = [*messages, say("assistant", f"a{turn}" + rng.choice(["", "\n"]))], prompt + tokens
            rollout.reward(1)
    found = view(built(run), "rl")
    trained = [
        (row["input_ids"][: at + 1], row["logprobs"][at], row["entropies"][at])
        for row in found
        for at in np.flatnonzero(row["loss_mask"])
    ]
    assert sorted(trained) == sorted(expected) and len(found) == rows


def test_replies_in_every_shape_make_one_conversation(run):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    tools, first = [{"type": "function", "function": {"name": "f"}}], say("assistant", None, tool_calls=[call])
    messages = [say("user", "q")]
    with run.rollout() as rollout:
        rollout.turn(messages, {"model": "m", "choices": [{"message": first}]}, tools=tools)
        messages += [first, say("user", [{"type": "tool_result", "tool_use_id": "c", "content": "1"}])]
        rollout.turn(
            messages, {"role": "assistant", "content": [{"type": "text", "text": "b"}], "stop_reason": "end_turn"}
        )
        messages += [say("assistant", "b"), say("user", "more")]
        rollout.turn(messages, say("assistant", "c"), tools=tools)
        messages += [say("assistant", "c"), say("user", "more")]
        rollout.turn(messages, "d", finish_reason="length")
    out = built(run, train_incomplete=True)
    (row,), (trace,) = view(out, "sft"), table(out, "traces")
    assert [said["content"] for said in row["completion"][1:]] == ["1", "b", "more", "c", "more", "d"]
    assert row["tools"] == tools and (trace["model"], trace["truncated"], trace["reward"]) == ("m", True, None)


def test_a_message_that_is_edited_in_place_starts_a_branch(run):
    messages = [say("user", "q")]
    with run.rollout() as rollout:
        rollout.turn(messages, "a")
        messages[0]["content"] = "edited"
        rollout.turn([*messages, say("assistant", "a"), say("user", "more")], "b")
    rows = view(built(run), "sft")
    assert [[said["content"] for said in row["prompt"]] for row in rows] == [["q"], ["edited", "a", "more"]]


@pytest.mark.parametrize("instructions", [None, "s"])
def test_each_message_is_copied_once(run, monkeypatch, instructions):
    copied, messages = [], []
    monkeypatch.setattr(
        arguments, "as_json", lambda name, value: copied.append((name, len(value))) or as_json(name, value)
    )
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]}]
    with run.rollout() as rollout:
        for _ in range(5):
            rollout.turn([*messages, say("user", "q")], {"output": output, "instructions": instructions})
            messages += say("user", "q"), say("assistant", "a")
    assert sum(count for name, count in copied if name == "messages") == 9
    (row,) = view(built(run), "sft")
    assert "".join(said["content"] for said in row["prompt"] + row["completion"]) == (instructions or "") + "qa" * 5


def test_a_reply_whose_history_the_server_holds_is_not_trained_as_text(run):
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]}]
    for previous in (None, "resp_0"):
        with run.rollout() as rollout:
            rollout.turn("q", {"output": output, "instructions": "s", "previous_response_id": previous})
    (row,) = view(built(run), "sft")
    assert [said["content"] for said in row["prompt"] + row["completion"]] == ["s", "q", "a"]


def test_a_vllm_response_brings_its_own_ids(run):
    choice = {"message": say("assistant", "a"), "token_ids": [7], "logprobs": {"content": [{"logprob": -0.5}]}}
    with run.rollout({"question": "q", "answer": "a"}, step=3, phase="train") as rollout:
        rollout.turn("q", {"choices": [choice], "prompt_token_ids": [1, 2]}, temperature=0.5)
        rollout.reward(correct=True, format=np.float32(0.25), skipped=None)
    (row,) = view(built(run), "rl")
    assert (row["input_ids"], row["logprobs"]) == ([1, 2, 7], [0, 0, -0.5])
    assert (row["reward"], row["step"], row["temperature"]) == (1.25, 3, 0.5)


def test_groups_stay_within_a_step_and_a_nan_score_is_no_reward(run):
    for step, reward in [(1, 0), (1, 1), (2, 1), (2, float("nan"))]:
        with run.rollout("t", group=0, step=step) as rollout:
            rollout.turn("q", "a", prompt_ids=[1], token_ids=[2])
            rollout.reward(a=reward, b=1)
    assert [row["advantage"] for row in view(built(run), "rl")] == [-0.5, 0.5, 0]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"token_ids": [1, 2], "logprobs": [-1.0]}, "`token_ids` has 2, `logprobs` has 1"),
        ({"logprobs": [-1.0], "entropies": []}, "`entropies` has 0"),
        ({"token_ids": [[1], [2]]}, "flat"),
        ({"token_ids": [1.5]}, "token ids"),
        ({"prompt_ids": [-100]}, "no token id"),
        ({"logprobs": "x"}, "numbers"),
        ({"reply": say("user", "x")}, "assistant message"),
        ({"reply": {"choices": [{"message": say("assistant", "x")}] * 2}}, "several choices"),
        ({"messages": ["x"]}, "role"),
    ],
)
def test_a_wrong_turn_is_refused_at_the_call_and_records_nothing(run, wrong, message):
    with run.rollout() as rollout:
        with pytest.raises(UsageError, match=message):
            rollout.turn(**{"messages": "q", "reply": "wrong"} | wrong)
        rollout.turn("q", "right")
    with pytest.raises(UsageError, match="not open"):
        rollout.reward(1)
    assert [row["content"] for row in table(built(run), "messages")] == ["q", "right"]


@pytest.mark.parametrize("turns", [0, 1])
def test_a_rollout_that_raises_is_recorded_as_failed(run, turns):
    with pytest.raises(TimeoutError), run.rollout() as rollout:
        for _ in range(turns):
            rollout.turn("q", "a", prompt_ids=[1], token_ids=[2])
        rollout.reward(1)
        raise TimeoutError("sandbox")
    out = built(run)
    (episode,) = table(out, "episodes")
    assert not episode["ok"] and json.loads(episode["errors"]) == [{"type": "TimeoutError", "message": "sandbox"}]
    assert view(out, "rl") == view(out, "sft") == []


def test_many_rollouts_are_open_at_once(run):
    async def one(number):
        buffer = np.array([number])
        with run.rollout(number) as rollout:
            await asyncio.sleep(0)
            rollout.turn("q", "a", prompt_ids=buffer, token_ids=buffer)
            buffer[:] = 0
            await asyncio.sleep(0)
            rollout.reward(number)

    async def batch(first):
        await asyncio.gather(*map(one, range(first, first + 10)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: asyncio.run(batch(first)), range(0, 40, 10)))
    assert sorted((row["reward"], row["input_ids"]) for row in view(built(run), "rl")) == [
        (n, [n, n]) for n in range(40)
    ]


def test_a_torn_rollout_costs_only_itself(run):
    def record(reward):
        with run.rollout() as rollout:
            rollout.turn("q", "a")
            rollout.reward(reward)

    record(1), record(2)
    (file,) = run.folder.glob("*.msgpack")
    file.write_bytes(file.read_bytes()[:-9])
    record(3)
    out = built(run)
    assert [trace["reward"] for trace in table(out, "traces")] == [1, 3] and len(table(out, "runs")) == 1
    assert len(table(out, "rejects")) == 1 and list(tracemill.read_episodes(run.folder)) == []


def test_copies_of_a_recorder_read_its_events_once(run, monkeypatch):
    loads, load = [], Session._load_tree
    monkeypatch.setattr(Session, "_load_tree", lambda session: loads.append(1) or load(session))
    for number in range(20):
        pickle.loads(pickle.dumps(run)).idea(number, "h")
    assert loads == [1] and len(run.ideas()) == 20


def test_recording_imports_nothing_that_a_fork_could_interrupt(tmp_path):
    program = """
import sys, numpy as np, tracemill
run = tracemill.Recorder(sys.argv[1])
before = set(sys.modules)
run.episode({"id": "e", "traces": [{"nodes": [{"token_ids": [1], "logprobs": [None]}]}], "x": np.ones(2), "y": {1}})
with run.rollout({"a": np.ones(2)}) as rollout:
    rollout.turn("q", "a", prompt_ids=[1], token_ids=[2], logprobs=[-1.0])
    rollout.reward(1)
assert set(sys.modules) == before, set(sys.modules) - before
assert not {"pyarrow", "polars"} & before
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
