"""Routed experts, top logprobs and sampling masks reach `rl` bit for bit, by every route."""

import base64
import io
import random

import numpy as np
import pytest
from support import build, table, view, write_jsonl

import tracemill
from tracemill import Recorder, UsageError
from tracemill.model.token_arrays import routing_array

# Two turns, of which the second extends the first.
IDS = [1, 2, 7, 8, 3, 9]
TURNS = [(2, 4), (5, 6)]
ROUTING = np.arange(300, 324, dtype=np.uint16).reshape(6, 2, 2)
TOP = {7: {7: -0.1, 70: -2.5}, 8: {8: -0.2}, 9: {9: -0.3, 90: -1.5}}
ALLOWED = {7: [7, 70, 71], 8: [8], 9: [9, 90]}


def say(role, content):
    return {"role": role, "content": content}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


def calls(first_row=lambda turn: 0):
    """The messages and the response of each turn, as vLLM gives it: with no routing for the last token."""
    messages = []
    for turn, (start, end) in enumerate(TURNS):
        messages = [*messages, say("user", f"q{turn}")]
        tops = [[{"token": f"token_id:{n}", "logprob": p} for n, p in TOP[token].items()] for token in IDS[start:end]]
        choice = {
            "message": say("assistant", f"a{turn}"),
            "finish_reason": "stop",
            "token_ids": IDS[start:end],
            "logprobs": {"content": [top[0] | {"top_logprobs": top} for top in tops]},
            "routed_experts": npy(ROUTING[first_row(turn) : end - 1]),
            "sampling_mask": [ALLOWED[token] for token in IDS[start:end]],
        }
        yield messages, {"model": "m", "choices": [choice], "prompt_token_ids": IDS[:start]}
        messages = [*messages, choice["message"]]


def by_response(folder, **how):
    with Recorder(folder) as run, run.rollout() as rollout:
        for messages, response in calls(**how):
            rollout.turn(messages, response)


def by_response_without_known_rows(folder):
    by_response(folder, first_row=lambda turn: 3 * turn)


def by_keywords(folder):
    with Recorder(folder) as run, run.rollout() as rollout:
        for (messages, _), (start, end) in zip(calls(), TURNS, strict=True):
            tokens = IDS[start:end]
            rollout.turn(
                messages,
                f"a{len(messages) // 2}",
                prompt_ids=IDS[:start],
                token_ids=tokens,
                top_logprobs=([list(TOP[n]) for n in tokens], [np.float32(list(TOP[n].values())) for n in tokens]),
                sampling_mask=[ALLOWED[token] for token in tokens],
                routed_experts=ROUTING[: end - 1],
            )


def by_recorded_calls(folder):
    with Recorder(folder, token_trace=True) as run:
        for messages, response in calls():
            run.call(messages, response)


def by_call_log(folder):
    write_jsonl(folder / "calls.jsonl", [{"request": {"messages": sent}, "response": got} for sent, got in calls()])


def by_token_row(folder):
    row = {
        "input_ids": [0, *IDS],
        "attention_mask": [0, *[1] * 6],
        "loss_mask": [0, *(int(token in TOP) for token in IDS)],
        "routed_experts": ROUTING[:5].tolist(),
        "top_logprobs": list(TOP.values()),
        "sampling_mask": [ALLOWED.get(token, []) for token in [0, *IDS]],
    }
    write_jsonl(folder / "rows.jsonl", [row])


def rl_rows(folder):
    out = build(
        folder,
        folder.with_name(f"{folder.name}-out"),
        views=["rl"],
        score={"reward_of": lambda _: 1},
        reward="reward_of",
        workers=1,
    )
    return out, view(out, "rl")


@pytest.mark.parametrize(
    "route", [by_response, by_response_without_known_rows, by_keywords, by_recorded_calls, by_call_log, by_token_row]
)
def test_every_route_gives_the_same_arrays(tmp_path, route):
    route(tmp_path / "run")
    _, (row,) = rl_rows(tmp_path / "run")
    assert row["input_ids"] == IDS
    # The second call measured the first reply's last token. Nothing measured the very last.
    expected = ROUTING[[0, 1, 2, 3, 4, 4]]
    assert row["routed_experts"] == {"dtype": "uint16", "shape": [6, 2, 2], "data": expected.tobytes()}
    assert row["sampling_mask"] == {"ids": [7, 70, 71, 8, 9, 90], "counts": [0, 0, 3, 1, 0, 2]}
    assert row["top_logprobs"] == {
        "ids": [7, 70, 8, 9, 90],
        "logprobs": np.float32([-0.1, -2.5, -0.2, -0.3, -1.5]).tolist(),
        "counts": [0, 0, 2, 1, 0, 2],
    }


def test_the_arrays_of_a_dataset_can_be_recorded_again(tmp_path):
    by_response(tmp_path / "first")
    out, rows = rl_rows(tmp_path / "first")
    dataset = tracemill.open(out)
    with Recorder(tmp_path / "second") as run, run.rollout() as rollout:
        for (messages, _), (start, end) in zip(calls(), TURNS, strict=True):
            arrays = dataset.arrays(rows[0]["trace_id"], len(messages))
            rollout.turn(
                messages,
                f"a{len(messages) // 2}",
                prompt_ids=IDS[:start],
                token_ids=IDS[start:end],
                top_logprobs=(arrays["top_logprobs/ids"], arrays["top_logprobs/logprobs"]),
                sampling_mask=arrays["sampling_mask"],
                routed_experts=arrays["routed_experts"],
            )
    _, (again,) = rl_rows(tmp_path / "second")
    assert all(again[name] == rows[0][name] for name in ("top_logprobs", "sampling_mask", "routed_experts"))


def test_arrays_that_fit_no_column_are_kept_by_name(tmp_path):
    top = [{"token": "a", "logprob": -0.5}, {"token": "?", "bytes": [195], "logprob": -1.0}]
    choice = {"message": say("assistant", "a"), "logprobs": {"content": [top[0] | {"top_logprobs": top}]}}
    response = {"choices": [choice], "sglext": {"routed_experts": base64.b64encode(np.int32([5, 6])).decode()}}
    write_jsonl(tmp_path / "run/calls.jsonl", [{"request": {"messages": [say("user", "q")]}, "response": response}])
    with Recorder(tmp_path / "run/recorded") as run, run.rollout() as rollout:
        rollout.turn("q", response)
    dataset = tracemill.open(out := build(tmp_path / "run", tmp_path / "out", workers=1))
    first, second = (dataset.arrays(trace["trace_id"], 1) for trace in table(out, "traces"))
    for arrays in (first, second):
        assert {name: array.tolist() for name, array in arrays.items() if "/" in name or "routed" in name} == {
            "top_tokens/logprobs": [-0.5, -1.0],
            "top_tokens/counts": [2],
            "top_tokens/bytes": [97, 195],
            "top_tokens/lengths": [1, 1],
            "logged_routed_experts": [5, 6],
        }


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"routed_experts": ROUTING[:2]}, "has 2 rows, but needs one for each of the 4 tokens"),
        ({"routed_experts": ROUTING[:4, 0]}, "tokens x layers x k"),
        ({"routed_experts": ROUTING[:4] / 2}, "integers"),
        ({"top_logprobs": ([[1]], [[-1.0]])}, "`top_logprobs` has 1"),
        ({"top_logprobs": ([[1], [2]], [[-1.0], []])}, "as many logprobs as ids"),
        ({"top_logprobs": np.ones((2, 3))}, "a pair"),
        ({"sampling_mask": [7, 8]}, "a row of values for each token"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(tmp_path, wrong, message):
    with Recorder(tmp_path).rollout() as rollout, pytest.raises(UsageError, match=message):
        rollout.turn("q", "a", prompt_ids=[1, 2], token_ids=[7, 8], **wrong)


def test_a_pickle_is_never_loaded():
    with pytest.raises(ValueError, match="no array in base64"):
        routing_array(npy(np.array([{}])))


def routing_of(ids):
    """Routing that depends on each token and its place."""
    return np.uint8([[[token % 251, at % 251]] for at, token in enumerate(ids)])


def test_histories_that_change_anywhere_are_recorded_exactly(tmp_path):
    rng, expected = random.Random(0), []
    with Recorder(tmp_path / "run") as run:
        for number in range(4):
            with run.rollout(number) as rollout:
                messages = [say("user", "0")]
                for turn in range(1, 50):
                    if rng.random() < 0.2:
                        rng.choice([*messages[:2], *messages[-4:]])["content"] = str(rng.randrange(1000, 2000))
                    prompt = [int(message["content"]) for message in messages for _ in range(3)]
                    # Some replies open with a thought, which later prompts drop.
                    tokens = [9999] * rng.randrange(2) + [turn] * 3
                    given = np.array(prompt) if rng.random() < number / 3 else prompt
                    routing = routing_of(prompt + tokens)
                    rollout.turn(messages, str(turn), prompt_ids=given, token_ids=tokens, routed_experts=routing)
                    expected.append((prompt + tokens, [message["content"] for message in messages] + [str(turn)]))
                    messages += say("assistant", str(turn)), say("user", str(rng.randrange(100, 999)))
                rollout.reward(1)
    out = build(tmp_path / "run", tmp_path / "out", views=["rl"], workers=1)
    paths, found = {}, []
    for row in table(out, "messages"):
        ids, texts = paths.get((row["trace_id"], row["parent"]), ([], []))
        paths[row["trace_id"], row["node"]] = path = ids + (row["token_ids"] or []), [*texts, row["content"]]
        found += [path] * row["sampled"]
    assert found == expected
    assert all(row["routed_experts"]["data"] == routing_of(row["input_ids"]).tobytes() for row in view(out, "rl"))


@pytest.mark.parametrize("as_given", [list, np.array])
def test_a_recording_grows_with_what_is_new(tmp_path, as_given):
    def size(turns):
        with Recorder(folder := tmp_path / str(turns)) as run, run.rollout() as rollout:
            messages, prompt = [say("user", "q")], list(range(50))
            for turn in range(turns):
                tokens = [1, 100 + turn]
                routing = routing_of(prompt + tokens)[:-1]
                rollout.turn(messages, "a", prompt_ids=as_given(prompt), token_ids=tokens, routed_experts=routing)
                # Reasoning is sent back once, and then dropped from the messages and the ids.
                for message in messages[-2:]:
                    message.pop("reasoning_content", None)
                messages += say("assistant", "a") | {"reasoning_content": "t"}, say("user", "more")
                prompt += 100 + turn, 2
        assert [file.name for file in folder.iterdir()] == ["rollouts-00001.msgpack"]
        return (folder / "rollouts-00001.msgpack").stat().st_size

    assert size(200) < 4.1 * size(50)
