"""Episodes as dicts: through `read_episodes` and through a build."""

import datetime
import enum
import gzip
import json
import math
import struct
import uuid
from decimal import Decimal
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import SAMPLES, build, episode, manifest, needs_module, node, table

from tracemill import Recorder, TracemillError, UsageError, read_episodes


def exact(value):
    """A form in which equality means the same types and the same bits."""
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(exact, value))
    return type(value), struct.pack("d", value) if type(value) is float else value


def round_trip(folder, info):
    Recorder(folder).episode(episode("a", info=info))
    [found] = read_episodes(folder)
    return found["traces"][0]["info"]


NUMBER_TYPES = st.sampled_from("bool int8 uint8 uint16 int32 int64 uint64 float16 float32 float64 complex64".split())
ARRAYS = arrays.arrays(NUMBER_TYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
TEXT = st.text(st.characters())
LEAVES = st.none() | st.booleans() | st.integers(-(2**80), 2**80) | st.floats() | TEXT | st.binary() | ARRAYS
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(TEXT | st.integers(0, 9), inner))


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(VALUES)
def test_any_value_comes_back_bit_for_bit(tmp_path_factory, value):
    assert exact(round_trip(tmp_path_factory.mktemp("run"), {"value": value})) == exact({"value": value})


class Colour(enum.Enum):
    RED = "red"


def test_typed_values_take_their_plain_form(tmp_path):
    pairs = [
        (Colour.RED, "red"),
        (Path("a/b"), "a/b"),
        (datetime.datetime(2026, 1, 2, 3, 4, 5, 6, datetime.UTC), "2026-01-02T03:04:05.000006+00:00"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (Decimal("0.10"), "0.10"),
        ((1, {10, 9}), [1, [9, 10]]),
        ({Colour.RED: 1, (1, 2): 2, 2**70: 3}, {"red": 1, "[1, 2]": 2, str(2**70): 3}),
        (bytearray(b"\xff"), b"\xff"),
        ([np.float32(0.1), np.float64(0.1), np.int8(3), np.True_], [float(np.float32(0.1)), 0.1, 3, True]),
        (np.array(["a", "b"]), ["a", "b"]),
        (np.arange(6, dtype=">i2").reshape(2, 3).T, np.array([[0, 3], [1, 4], [2, 5]], np.int16)),
    ]
    assert exact(round_trip(tmp_path, [pair[0] for pair in pairs])) == exact([pair[1] for pair in pairs])


def test_tensors(tmp_path):
    torch = needs_module("torch")
    learned = torch.tensor([[1.5, -3.0]], requires_grad=True)
    found = round_trip(tmp_path, [learned.T, learned.bfloat16(), learned.half(), torch.tensor(7)])
    values = np.array([[1.5, -3.0]], np.float32)
    assert exact(found) == exact([values.T, values, values.astype(np.float16), np.array(7)])


def test_a_build_keeps_what_json_cannot_hold(tmp_path):
    recorded = episode("a", info={"grid": np.eye(2, dtype=np.uint16), "blob": b"\xff\0"})
    recorded["task"]["data"] = {"seed": -(2**100), "limits": [math.nan, -math.inf, 0.1 + 0.2]}
    with Recorder(tmp_path / "run") as run:
        run.episode(recorded)
    out = build(tmp_path / "run", tmp_path / "out")
    [stored] = table(out, "episodes")
    assert json.loads(stored["task"])["data"] == {"seed": -(2**100), "limits": ["NaN", "-Infinity", 0.1 + 0.2]}
    assert {array["name"]: array["data"] for array in table(out, "traces")[0]["arrays"]} == {
        "info/grid": np.eye(2, dtype=np.uint16).tobytes(),
        "info/blob": b"\xff\0",
    }
    assert not manifest(out)["warnings"]


def test_streams_given_as_lists_are_stored_in_binary_without_rounding(tmp_path):
    recorded = episode("a", nodes=[node("assistant", "hi", logprobs=[-0.1, None], advantages=[0.5, 0.5])])
    Recorder(tmp_path).episode(recorded)
    assert recorded["traces"][0]["nodes"][0]["token_ids"] == [104, 105]
    stored = msgpack.unpackb((tmp_path / "episodes-00001.msgpack").read_bytes())["traces"][0]["nodes"][0]
    assert stored["mask"] == {"__nd__": True, "dtype": "bool", "shape": [2], "data": b"\1\1"}
    found = next(read_episodes(tmp_path))["traces"][0]["nodes"][0]
    assert exact([found["token_ids"], found["logprobs"], found["advantages"]]) == exact(
        [np.array([104, 105], np.int32), np.array([-0.1, math.nan]), np.array([0.5, 0.5], np.float32)]
    )


def test_what_cannot_be_recorded_is_named(tmp_path):
    run, loop = Recorder(tmp_path), []
    loop.append(loop)
    for wrong, message in [
        (episode("a", info={"lock": object()}), r"`traces\.0\.info\.lock` holds a"),
        (episode("a", info=loop), "contains itself"),
        ({"reward": 1}, "must be a verifiers Episode"),
        ([episode("a")], "must be a verifiers Episode"),
    ]:
        with pytest.raises(UsageError, match=message):
            run.episode(wrong)
    assert list(read_episodes(tmp_path)) == []
    with pytest.raises(TracemillError, match="no such file or folder"):
        read_episodes(tmp_path / "missing")


@pytest.mark.parametrize("whole", [0, 1])
def test_episodes_after_a_torn_one_are_readable(tmp_path, whole):
    expected = []
    for kept in (1, 20, 200, -1):
        run = Recorder(tmp_path / "runs" / str(kept))
        path = run.folder / "episodes-00001.msgpack"
        if whole:
            run.episode(episode(f"before{kept}"))
        before = path.read_bytes() if whole else b""
        run.episode(episode(f"torn{kept}"))
        path.write_bytes(torn := before + path.read_bytes()[len(before) :][:kept])
        Recorder(run.folder).episode(episode(f"after{kept}"))
        names = [f"episode-before{kept}"] * whole + [f"episode-after{kept}"]
        with pytest.warns(UserWarning, match=rf"episodes-00001\.msgpack, record {whole + 1} .* cut off"):
            assert [found["id"] for found in read_episodes(run.folder)] == names
        assert path.read_bytes() == torn
        expected += names
    out = build(tmp_path / "runs", tmp_path / "out")
    assert sorted(row["episode_id"] for row in table(out, "episodes")) == sorted(expected)
    assert len(table(out, "rejects")) == 4


def test_reading_the_files_that_verifiers_writes(tmp_path):
    lines = (SAMPLES / "verifiers/train/traces.jsonl").read_bytes()
    (tmp_path / "traces.jsonl.gz").write_bytes(gzip.compress(lines + lines[:50]))
    with pytest.warns(UserWarning, match="line 25 is left out"):
        found = list(read_episodes(tmp_path))
    logged, reply = (
        next(each for row in rows for trace in row["traces"] for each in trace["nodes"] if each["sampled"])
        for rows in (map(json.loads, lines.splitlines()), found)
    )
    assert len(found) == 24 and reply["token_ids"].dtype == np.int32
    assert (reply["token_ids"].tolist(), reply["logprobs"].tolist()) == (logged["token_ids"], logged["logprobs"])


def test_recording_what_was_read_builds_the_same_messages(tmp_path):
    source = SAMPLES / "verifiers/msgpack_arrays/episodes.msgpack"
    with Recorder(tmp_path / "run") as run:
        for found in read_episodes(source):
            run.episode(found)
    messages = table(build(tmp_path / "run", tmp_path / "out"), "messages")
    assert any(row["routed_experts"] for row in messages)
    assert exact(messages) == exact(table(build(source, tmp_path / "expected"), "messages"))
