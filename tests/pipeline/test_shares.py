"""One large call log or Parquet file is shared out among tasks, and gives the rows that it gives when read whole."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builds import rebuild
from support import TABLES_ONLY, digest, manifest, table, write_jsonl

from tracemill.pipeline.plan import stage

SYSTEM = {"role": "system", "content": "s"}


def said(role, text, as_blocks=False):
    return {"role": role, "content": [{"type": "text", "text": text}] if as_blocks else text}


def conversation(name, rng):
    """Yields the calls of one conversation, which are linked in one of the ways that logs have."""
    way = rng.choice(["repeats", "session", "server", "greets", "late question", "server, then repeats"])
    history = [SYSTEM] * (8 if way == "late question" else 1)
    for turn in range(rng.randint(1, 6)):
        # Some are rollouts of one question.
        question = f"{name} asks {turn}" if turn else rng.choice([f"{name} asks", "Shared?"])
        if turn or way != "greets":
            history.append(said("user", question))
        reply, response_id = said("assistant", f"{name} says {turn}"), f"{name}-{turn}"
        record = {"request": {"model": "m", "messages": [said(*each.values(), rng.random() < 0.2) for each in history]}}
        if way == "session":
            record = {"request": {"model": "m", "messages": history[-1:]}, "session_id": name}
        elif turn and (way == "server" or (way == "server, then repeats" and turn == 1)):
            follows = {"previous_response_id": f"{name}-{turn - 1}"}
            record = {"request": {"model": "m", "instructions": "s", "input": question} | follows}
        record["response"] = {"id": response_id, "choices": [{"message": reply, "finish_reason": "stop"}]}
        yield from [record] * rng.choice([1, 1, 1, 2])
        history.append(reply)


def interleaved_calls(seed, count=40):
    rng = random.Random(seed)
    waiting = [list(conversation(f"c{seed}.{at}", rng)) for at in range(count)]
    lines = []
    while waiting := list(filter(None, waiting)):
        lines.append(json.dumps(rng.choice(waiting).pop(0)).encode())
        if rng.random() < 0.05:
            lines.append(rng.choice([b"", b"{torn", b"[]", b'{"request": 1}']))
    return b"\n".join(lines)


def rows(out):
    tables = {name: sorted(map(repr, table(out, name))) for name in ("runs", "episodes", "traces", "messages", "calls")}
    inputs = [{key: value for key, value in entry.items() if "digest" not in key} for entry in manifest(out)["inputs"]]
    return tables, sorted(table(out, "rejects"), key=lambda row: row["line"]), inputs


@pytest.mark.parametrize("save", [bytes, lambda log: b"\xef\xbb\xbf" + log, lambda log: gzip.compress(log, 0)])
def test_calls_that_lie_far_apart_are_linked(tmp_path, save):
    (log := tmp_path / "calls.jsonl").write_bytes(save(interleaved_calls(seed=len(save(b"")))))
    assert rebuild(log, tmp_path / "whole", part_mb=16, **TABLES_ONLY).work["read"]["ran"] == 1
    assert rebuild(log, tmp_path / "shared", part_mb=0.006, workers=1, **TABLES_ONLY).work["read"]["ran"] > 3
    assert rows(tmp_path / "shared") == rows(tmp_path / "whole")
    assert len(table(tmp_path / "shared", "traces")) == 40 and table(tmp_path / "shared", "rejects")


def short_calls(numbers):
    reply = {"choices": [{"message": said("assistant", "a"), "finish_reason": "stop"}]}
    return [{"request": {"model": "m", "messages": [said("user", f"q{at}")]}, "response": reply} for at in numbers]


def test_a_call_log_that_grew_is_read_again_only_where_it_was_continued(tmp_path):
    calls, out = short_calls(range(200)), tmp_path / "out"
    log = write_jsonl(tmp_path / "calls.jsonl", calls)
    first = rebuild(log, out, part_mb=0.006, workers=2).work
    (more,) = short_calls([0])
    more["request"]["messages"] += [said("assistant", "a"), said("user", "And?")]
    work = rebuild(write_jsonl(log, [*calls, more]), out, part_mb=0.006, workers=1).work
    # The two shares of the first piece are evened out again.
    assert first["read"]["ran"] > 10 and (work["link"]["ran"], work["read"]["ran"]) == (1, 2)
    rebuild(log, tmp_path / "fresh", part_mb=0.006, workers=1)
    assert digest(out) == digest(tmp_path / "fresh") and len(table(out, "traces")) == 200


def test_a_call_log_may_grow_but_not_change_while_it_is_read(tmp_path, monkeypatch):
    log, pack = write_jsonl(tmp_path / "calls.jsonl", calls := short_calls(range(100))), stage._pack

    def build_while_saving(records):
        monkeypatch.setattr(stage, "_pack", lambda *given: write_jsonl(log, records) and pack(*given))
        rebuild(log, tmp_path / "out", part_mb=0.006, workers=1, fresh=True, **TABLES_ONLY)

    build_while_saving([*calls, *short_calls([100])])
    assert len(table(tmp_path / "out", "traces")) == 100
    with pytest.raises(Exception, match="was rewritten while it was being read"):
        build_while_saving(short_calls(reversed(range(101))))


@pytest.mark.parametrize("group_rows", [7, 300])
def test_a_parquet_file_is_shared_out_by_rows(tmp_path, group_rows):
    def chat(at):
        return [said("nobody" if at % 97 == 50 else "user", f"Question {at}? " * 9), said("assistant", f"{at}")]

    log = tmp_path / "train.parquet"
    chats = pa.table({"messages": list(map(chat, range(300)))})
    pq.write_table(chats, log, row_group_size=group_rows, use_dictionary=False)
    rebuild(log, tmp_path / "whole", part_mb=16, **TABLES_ONLY)
    assert rebuild(log, out := tmp_path / "shared", part_mb=0.01, workers=1).work["read"]["ran"] > 3
    assert rows(out) == rows(tmp_path / "whole")
    assert [reject["line"] for reject in table(out, "rejects")] == [51, 148, 245]
    assert rebuild(log, out, part_mb=0.01, min_reward=1).work["read"]["ran"] == 0
