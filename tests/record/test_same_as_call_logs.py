"""A response means the same whether it came through a call log, `Recorder.call` or `rollout.turn`."""

import json

import pytest
from support import build, table, view

from tracemill import Recorder
from tracemill.model.incomplete import Gap, Incomplete, follows

QUESTION = [{"role": "user", "content": "Capital of Peru?"}]
WAYS = ["call log", "call", "rollout"]


def completion(choice=None, output_tokens=2, **fields):
    message = {"role": "assistant", "content": "Lima"}
    usage = {"prompt_tokens": 3, "completion_tokens": output_tokens}
    choices = [{"message": message, "finish_reason": "stop", **(choice or {})}]
    return {"model": "m", "choices": choices, "usage": usage, **fields}


def built(tmp_path, way, response):
    logs = tmp_path / "logs"
    if way == "call log":
        logs.mkdir()
        record = {"request": {"model": "m", "messages": QUESTION}, "response": response, "reward": 1}
        (logs / "calls.jsonl").write_text(json.dumps(record) + "\n")
    else:
        with Recorder(logs, token_trace=True) as run:
            if way == "call":
                run.call(QUESTION, response)
            else:
                with run.rollout("task") as rollout:
                    rollout.turn(QUESTION, response)
                    rollout.reward(1)
    return build(logs, tmp_path / "out", views=["sft"])


def reply_in(out):
    (reply,) = [row for row in table(out, "messages") if row["sampled"]]
    return reply


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (completion(), None),
        (completion({"native_finish_reason": "SAFETY"}), Incomplete.FILTERED),
        (completion({"error": {"code": 502}}), Incomplete.ABORTED),
        (completion(citations=["https://example.com"]), follows(Gap.WITHHELD)),
    ],
)
def test_a_reply_is_trained_only_if_the_whole_response_shows_no_fault(tmp_path, way, response, reason):
    out = built(tmp_path, way, response)
    assert reply_in(out)["incomplete"] == reason
    assert len(view(out, "sft")) == (0 if reason else 1)


@pytest.mark.parametrize("way", WAYS)
def test_token_ids_that_litellm_moved_are_kept(tmp_path, way):
    response = completion({"provider_specific_fields": {"token_ids": [7, 8]}}, prompt_token_ids=[1, 2, 3])
    reply = reply_in(built(tmp_path, way, response))
    assert (reply["token_ids"], reply["mask"]) == ([1, 2, 3, 7, 8], [False, False, False, True, True])


@pytest.mark.parametrize("way", WAYS)
def test_token_ids_that_the_usage_shows_to_be_partial_are_not_trained(tmp_path, way):
    response = completion({"token_ids": [7, 8]}, output_tokens=5, prompt_token_ids=[1, 2, 3])
    assert not reply_in(built(tmp_path, way, response))["token_ids"]


def test_the_callers_finish_reason_wins_over_the_responses(tmp_path):
    with Recorder(tmp_path / "logs") as run, run.rollout("task") as rollout:
        rollout.turn(QUESTION, completion({"finish_reason": "length"}), finish_reason="stop")
    assert reply_in(build(tmp_path / "logs", tmp_path / "out"))["incomplete"] is None
