"""Masks, pairs, groups and arrays, as other programs spell them."""

import json
import random
import re

import numpy as np
import pytest
from provider_logs import assistant, chat, incomplete, text, trained, user
from support import SAMPLES, build, episode, manifest, table, view, write_jsonl

from tracemill.model.ids import stable_id
from tracemill.model.incomplete import Incomplete
from tracemill.reading.files import zstd
from tracemill.reading.framing import Frame
from tracemill.reading.token_json import decode_frame, split_glued


@pytest.fixture
def built(tmp_path):
    return lambda *records, **options: build(
        write_jsonl(tmp_path / "logs/log.jsonl", records), tmp_path / "out", **options
    )


def span(begin, end, train):
    return {"begin_offset": begin, "end_offset": end, "train": train}


def test_masks(built):
    def record(first=(), last=(), **beside):
        return {
            "messages": [user("q"), assistant("no") | dict(first), user("r"), assistant("yes", **dict(last))],
            **beside,
        }

    records = [
        record({"loss_scale": "0.0"}, {"loss_scale": 2}),
        record({"trainable": False}, {"trainable": True}),
        record({"turn_mask": True}, {"turn_mask": False}),
        record({"loss_mask": 0}, {"loss_mask": [1, 1]}),
        record({"label": False}, {"label": True}),
        record({"train_detail": [span(0, 1, False)]}, {"train_detail": [span(0, 2, True)]}),
        record(loss_mask=[0, 0, 0, 1]),
        record(trainable=[False, True]),
        {"prompt": "q", "completion": record()["messages"][1:], "loss_mask": [0, 1]},
        record({"train_detail": [span(0, 0, False), span(1, 1, True)]}),
        record({"content": [text("n", train=False), text("o")]}),
    ]
    out = built(*records, record(trainable=False), record(weight=0), record(loss_mask=[1, 1, 1]))
    assert trained(out) == ["yes"] * len(records) and incomplete(out).count(Incomplete.UNREAD_MASK) == 4


def test_masks_that_could_mean_either(built):
    marks = [{"train": "no"}, {"weight": -1}, {"should_train": False}, {"isTrainable": False}, {"lossWeight": 0}]
    call = {"role": "function_call", "content": '{"name": "f"}', "loss": True}
    out = built(
        *({"messages": [user("q"), assistant("a", **mark)]} for mark in marks),
        {"messages": [user("q"), assistant("a")], "turn_mask": [0, 1]},
        {"messages": [user("q"), assistant("a")], "loss_scale": "last_round"},
        {"messages": [user("q"), assistant("a", loss=False), call]},
        {"messages": [user("q"), assistant("yes")], "loss_scale": "default", "train": False},
    )
    assert incomplete(out) == [Incomplete.UNREAD_MASK] * 8 + [None] and trained(out) == ["yes"]


def test_pairs(built):
    opening = [user("q"), assistant("Which?"), user("r")]
    beside = {"id": "p", "messages": [*opening, assistant("good")], "rejected_response": "bad"}
    out = built(
        beside,
        {"messages": [user("s"), assistant("good")], "rejected_response": [assistant("bad")]},
        {"chosen_messages": [user("t"), assistant("good")], "rejected_messages": [user("t"), assistant("bad")]},
        {"instruction": "u", "chosen_response": "good", "rejected_response": "bad"},
        {"query": "w", "response": "good", "rejected_response": "bad"},
        {"prompt": "x", "completion": "good", "rejected_response": "bad"},
        {"messages": [user("v"), assistant("good")], "rejected_response": None},
        views=["sft", "preference"],
    )
    rows = [(len(row["prompt"]), row["chosen"], row["rejected"]) for row in view(out, "preference")]
    assert rows == [(size, [assistant("good")], [assistant("bad")]) for size in (3, 1, 1, 1, 1, 1)]
    assert trained(out) == ["good"] * 7
    chosen = table(out, "traces")[0]
    assert (chosen["trace_id"], chosen["logged_id"]) == (stable_id("logs/log.jsonl", 1, beside), "p")


def groups(out):
    """For each trace, the position of the first in its group."""
    ids = [trace["group_id"] for trace in table(out, "traces")]
    return [ids.index(each) for each in ids]


SHAPES = {
    "chat": lambda n, fields: {"messages": [user("q"), assistant(f"a{n}")], **fields},
    "call-log": lambda n, fields: chat("q", f"a{n}", metadata=fields),
    "v0": lambda n, fields: {"prompt": "q", "completion": f"a{n}", "reward": 1, "example_id": 0, **fields},
    "episodes": lambda n, fields: episode(str(n), task="t") | fields,
    "atif": lambda n, fields: {
        "schema_version": "ATIF-v1.7",
        "agent": {"name": "a"},
        "steps": [{"source": "user", "message": "q"}, {"source": "agent", "message": f"a{n}"}],
        "extra": fields,
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_logged_group_decides_and_a_derived_one_stays_within_its_step(shape, built):
    logged = [{"step": 1}, {"step": 1.0}, {"step": 2}, {"step": 2, "phase": "eval"}]
    logged += [{"step": 2, "group_id": "g"}, {"step": 3, "group_id": "g"}, {"step": 3, "group_id": "h"}]
    out = built(*(SHAPES[shape](n, fields) for n, fields in enumerate(logged)))
    assert groups(out) == [0, 0, 2, 3, 4, 4, 6]
    assert [trace["step"] for trace in table(out, "traces")] == [1, 1, 2, 2, 2, 3, 3]


def test_the_phase_of_a_training_run_and_none_for_an_evaluation(tmp_path):
    write_jsonl(tmp_path / "run/rollouts/step_4/eval/all/traces.jsonl", [episode("a")])
    write_jsonl(tmp_path / "run/x.jsonl", [episode("b") | {"run": {"id": "r", "work": {"type": "train", "step": 5}}}])
    write_jsonl(tmp_path / "run/y.jsonl", [episode("c", stop_condition="agent_completed") | {"run": {"type": "eval"}}])
    traces = table(build(tmp_path / "run", tmp_path / "out"), "traces")
    found = [(trace["step"], trace["phase"], trace["submitted"]) for trace in traces]
    assert found == [(4, "eval", None), (5, "train", None), (None, None, True)]


def test_old_verifiers_rows_are_grouped_by_prompt(built):
    rows = [{"id": n // 2, "prompt": f"q{n % 3}", "completion": f"a{n}", "reward": n // 3} for n in range(6)]
    out = built(*rows, views=["preference"])
    assert groups(out) == [0, 1, 2, 0, 1, 2] and len(view(out, "preference")) == 3


def test_compressed_values_and_a_stream_that_ends_early(tmp_path):
    traces = tmp_path / "run/monitors/file/traces"
    write_jsonl(traces / "stream/00000.jsonl", [episode("x", "q", "ab", "r", "cd"), episode("y")])
    # The first four bytes look like UTF-16 text.
    values = b"a\0b\0" + np.float32([0, 1, 2, 0, 3, 0, 7]).tobytes()
    pointers = [("y", 24, 2), ("x", 4, 5), ("x", 24, 3)]
    notes = [
        {"version": 2, "trace_id": f"trace-{name}"}
        | {"branches": [{"index": 0, "advantages": {"bin": 0, "offset": offset, "count": count}}]}
        for name, offset, count in pointers
    ]
    write_jsonl(traces / "annotations/trainer/00000.jsonl", notes)
    (traces / "annotations/trainer/00000.bin.zst").write_bytes(zstd.compress(values[:10]) + zstd.compress(values[10:]))
    out = build(tmp_path / "run", tmp_path / "out")
    assert [row["advantages"] for row in table(out, "messages") if row["sampled"]] == [[1, 2], None, [7]]
    assert [row["reason"] for row in table(out, "rejects")] == ["3 floats at byte 24 do not lie within 00000.bin"]


def test_whole_sample_episodes_survive_on_a_torn_line(tmp_path):
    first, torn, third, fourth = (SAMPLES / "verifiers/eval/traces.jsonl").read_bytes().split(b"\n")[:4]
    (path := tmp_path / "traces.jsonl").write_bytes(first + b"\n" + torn[: len(torn) // 2] + third + fourth + b"\n")
    out = build(path, tmp_path / "out")
    assert [row["episode_id"] for row in table(out, "episodes")] == [
        json.loads(x)["id"] for x in (first, third, fourth)
    ]
    assert manifest(out)["counts"]["rejected"] == 1


def test_a_glued_line_gives_its_whole_records_and_loses_no_byte():
    chance = random.Random(0)
    for _ in range(200):
        records = [{"id": f"é{n}", "inner": {"id": "nested"}, "last": n} for n in range(chance.randint(2, 5))]
        lines = [json.dumps(record, ensure_ascii=False).encode() for record in records]
        torn = chance.randrange(len(lines))
        lines[torn] = lines[torn][: chance.choice([8, 13, 19, 30, len(lines[torn]) - 1])]
        pieces = list(split_glued([decode_frame(Frame(1, b"".join(lines)))], re.compile(rb'\{"id"')))
        assert b"".join(frame.raw for frame, _, _ in pieces) == b"".join(lines)
        assert [value for frame, value, _ in pieces if not frame.fault] == records[:torn] + records[torn + 1 :]
