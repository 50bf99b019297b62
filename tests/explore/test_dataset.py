import json
import re
import shutil

import msgpack
import numpy as np
import polars as pl
import pytest
import support
from support import build, episode, node, write_jsonl

import tracemill
from tracemill import TracemillError, UsageError
from tracemill.folder.schema.views import VIEW_ROWS


def opened(tmp_path, *episodes, **options):
    return tracemill.open(build(write_jsonl(tmp_path / "traces.jsonl", episodes), tmp_path / "out", **options))


def encoded(array):
    return {"__nd__": True, "dtype": array.dtype.name, "shape": list(array.shape), "data": array.tobytes()}


def test_repr_gives_every_size_and_escapes_the_folder(tmp_path):
    data = opened(tmp_path / "<b>", episode("a"), episode("b"))
    assert re.search(r"table +messages +4\n", repr(data))
    assert re.search(r"view +sft +2  train 2\n", repr(data))
    assert "&lt;b&gt;" in data._repr_html_()
    assert "<code>messages</code><td>4<" in data._repr_html_()


def test_a_view_can_be_filtered_and_written(built_samples, tmp_path):
    good = tracemill.open(built_samples).view("sft").filter(pl.col("reward") > 0.5)
    good.sink_parquet(tmp_path / "sunk.parquet")
    good.collect().write_parquet(tmp_path / "written.parquet")
    expected = [row["completion"] for row in support.view(built_samples, "sft") if (row["reward"] or 0) > 0.5]
    assert expected
    for name in ("sunk", "written"):
        completions = pl.read_parquet(tmp_path / f"{name}.parquet")["completion"]
        assert [list(map(json.loads, texts)) for texts in completions] == expected
    roles = good.select(pl.col("completion").list.first().str.json_path_match("$.role")).unique().collect()
    assert roles.item() == "assistant"


def test_splits_divide_a_view(built_samples):
    data = tracemill.open(built_samples)
    sizes = {split: data.view("rl", split).collect().height for split in ("train", "test")}
    assert sizes == data.manifest["views"]["rl"]["rows"]
    assert data.view("rl").collect().height == sum(sizes.values())


def test_an_empty_view_has_the_columns_of_a_full_one(built_samples, tmp_path):
    views = [view for view in VIEW_ROWS if view != "sft-tokens"]
    empty, full = opened(tmp_path, episode("a", ok=False), views=views), tracemill.open(built_samples)
    assert sorted(empty.views) == sorted(views)
    assert all(empty.view(view).collect().is_empty() for view in views)
    for view in full.views:
        assert empty.view(view).collect_schema() == full.view(view).collect_schema()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda data: data.table("trace"), "Did you mean 'traces'"),
        (lambda data: data.view("stf"), "unknown view 'stf'"),
        (lambda data: data.view("kto"), "has no view kto; it has sft, rl. Build it with --view kto"),
        (lambda data: data.view("sft", "test"), "unknown split 'test'"),
        (lambda data: data.conversation("nobody"), "no trace has an id that starts with 'nobody'"),
        (lambda data: data.conversation("trace-"), "more than one trace"),
        (lambda data: data.conversation("trace-a", 1), "has no branch 1"),
        (lambda data: data.arrays("trace-a", 2), "has no node 2"),
        (lambda data: data.arrays("trace-a", -1), "has no node -1"),
    ],
)
def test_a_wrong_name_is_explained(tmp_path, use, message):
    with pytest.raises(TracemillError, match=message):
        use(opened(tmp_path, episode("a"), episode("b")))


def test_a_conversation_follows_one_branch(tmp_path):
    call = {"id": "c", "name": "look", "arguments": '{"at": 1}'}
    nodes = [node("user", "q"), node("assistant", "first", 0), node("assistant", "", 0, message={"tool_calls": [call]})]
    data = opened(tmp_path, episode("other"), episode("forked", nodes=nodes))
    assert data.branches("trace-f") == [[0, 1], [0, 2]]
    assert data.conversation("trace-f") == [{"role": "user", "content": "q"}, {"role": "assistant", "content": "first"}]
    reply = data.conversation("trace-forked", branch=-1)[1]
    assert reply["tool_calls"][0]["function"] == {"name": "look", "arguments": {"at": 1}}


def test_conversations_agree_with_the_chat_view(built_samples):
    data, rows = tracemill.open(built_samples), support.view(built_samples, "chat")
    assert any(row["branch"] for row in rows)
    for row in rows:
        assert data.conversation(row["trace_id"], row["branch"])[: len(row["messages"])] == row["messages"]


def test_arrays_come_back_in_their_shape(tmp_path):
    routing = np.arange(24, dtype=np.uint16).reshape(3, 4, 2) * 100
    hidden = np.linspace(0, 1, 6, dtype=np.float16).reshape(3, 2)
    top = np.linspace(-3, 0, 6, dtype=np.float32)
    reply = node(
        "assistant",
        "abc",
        0,
        routed_experts=encoded(routing),
        hidden=encoded(hidden),
        sampling_mask={"ids": [97, 98, 1, 99, 2, 3], "counts": [1, 2, 3]},
        top_logprobs={"ids": [1, 2, 3, 4, 5, 6], "logprobs": encoded(top), "counts": [2, 2, 2]},
    )
    episodes = [episode("before"), episode("a", nodes=[node("user", "q"), reply])]
    (source := tmp_path / "episodes.msgpack").write_bytes(b"".join(map(msgpack.packb, episodes)))
    data = tracemill.open(build(source, tmp_path / "out"))
    arrays = data.arrays("trace-a", 1)
    assert [row.tolist() for row in arrays.pop("sampling_mask")] == [[97], [98, 1], [99, 2, 3]]
    expected = {
        "token_ids": np.array([97, 98, 99], np.int32),
        "mask": np.ones(3, bool),
        "logprobs": np.full(3, -0.5, np.float32),
        "routed_experts": routing,
        "top_logprobs/ids": np.array([[1, 2], [3, 4], [5, 6]], np.int32),
        "top_logprobs/logprobs": top.reshape(3, 2),
        "hidden": hidden,
    }
    assert arrays.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)
        assert arrays[name].flags.writeable
    assert "routed_experts" not in data.arrays("trace-a", 0)


def test_arrays_agree_with_the_table(built_samples):
    data = tracemill.open(built_samples)
    rows = [row for row in support.table(built_samples, "messages") if row["token_bytes"] or row["sampling_mask"]]
    assert any(row["token_bytes"] for row in rows) and any(row["sampling_mask"] for row in rows)
    for row in rows:
        arrays = data.arrays(row["trace_id"], row["node"])
        assert arrays["logprobs"].tolist() == row["logprobs"]
        assert list(arrays.get("token_bytes", [])) == (row["token_bytes"] or [])
        if row["sampling_mask"]:
            assert list(map(len, arrays["sampling_mask"])) == row["sampling_mask"]["counts"]


def test_verify_names_a_damaged_file(tmp_path):
    data = opened(tmp_path, episode("a"))
    assert data.verify() == []
    (tmp_path / "out/summary.md").write_text("changed")
    assert data.verify() == ["summary.md: its checksum differs from the manifest's"]


def test_export_writes_a_whole_file_or_none(built_samples, tmp_path):
    data, file = tracemill.open(built_samples), tmp_path / "new/sft.jsonl"
    assert data.export("sft", file, split="test") == len(support.view(built_samples, "sft", "test"))
    with pytest.raises(UsageError, match="unknown export"):
        data.export("nothing", file)
    assert len(support.jsonl(file)) == len(support.view(built_samples, "sft", "test"))
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("name", ["out[1]", "o*t?", "run_id=7", "100%20 #é"])
def test_a_folder_name_is_taken_literally(built_samples, tmp_path, name):
    data = tracemill.open(shutil.copytree(built_samples, tmp_path / name))
    assert data.runs.collect().equals(tracemill.open(built_samples).runs.collect())
    assert data.view("sft").collect().height == len(support.view(built_samples, "sft"))


def test_a_release_without_tables_opens(views_only):
    data = tracemill.open(views_only)
    assert data.tables == [] and "sft" in repr(data)
    assert data.view("sft").collect().height == len(support.view(views_only, "sft"))
    for use in (lambda: data.ideas, lambda: data.conversation("a")):
        with pytest.raises(TracemillError, match="is a release without the table"):
            use()
