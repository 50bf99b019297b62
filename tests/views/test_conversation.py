"""The conversation that views share, the form in which it is stored, and the reasons that views give."""

import json

import msgspec
import pyarrow as pa
import pytest

from tracemill.folder.parquet import write_table
from tracemill.folder.schema.columns import JSON_LIST
from tracemill.model.conversation import Conversation
from tracemill.model.message import Message, ToolCall
from tracemill.storage.blobs import BlobStore
from tracemill.views.edits.editor import without_reasoning
from tracemill.views.edits.stored import EditsWriter, StoredEdits
from tracemill.views.output import Measures
from tracemill.views.reasons import Reason
from tracemill.views.tokens.ruler import Ruler

MESSAGES = [
    Message("user", "Go."),
    Message("assistant", None, tool_calls=[ToolCall("c", "run", "{}")], parent=0, sampled=True),
    Message("tool", "fine", tool_call_id="c", parent=1),
    Message("assistant", "Done.", parent=2, sampled=True),
]
WHOLE = Conversation(0, [0, 1, 2, 3], MESSAGES, frozenset({1, 3}), None, intact=4)


def test_a_start_is_not_edited_and_a_window_is_from_its_gap_on():
    start, window = WHOLE.start(2), WHOLE.select([0, 3])
    assert (start.path, start.trained, start.is_edited(2)) == ([0, 1], {1}, False)
    assert (window.path, window.trained, window.is_edited(1), window.is_edited(2)) == ([0, 3], {3}, False, True)


def test_removing_reasoning_twice_changes_nothing_more():
    once = without_reasoning(Message("assistant", "<think>a</think>\n<think>b</think> Done.", reasoning="c"))
    assert (once.content, once.reasoning) == ("Done.", None)
    assert without_reasoning(once) is once


def test_a_stored_conversation_comes_back(tmp_path):
    writer = EditsWriter(BlobStore(str(tmp_path)))
    writer.add([7], WHOLE)
    stored = StoredEdits(writer.finish())
    assert stored.get(7) == msgspec.structs.replace(WHOLE, intact=0) and stored.get(8) is None


def test_a_conversation_that_0_2_0_stored_is_read(tmp_path):
    unset = dict.fromkeys(["content", "parts", "reasoning", "tool_call_id", "name", "tools"])
    calls = [{"id": "c", "name": "run", "arguments": "{}"}]
    reply = unset | {"parent": 0, "role": "assistant", "tool_calls": calls, "sampled": True, "withdrawn": False}
    record = {"branch": 2, "path": [1], "nodes": {1: reply}, "trained": [1], "tools": "[]"}
    table = pa.table({"rows": pa.array([[7]], pa.list_(pa.uint64())), "conversation": [msgspec.msgpack.encode(record)]})
    found = StoredEdits(write_table(BlobStore(str(tmp_path)), table)).get(7)
    assert found == Conversation(2, [1], [MESSAGES[1]], frozenset({1}), "[]", intact=0)


@pytest.mark.parametrize("order", [list, reversed])
def test_measures_do_not_rest_on_the_order_of_keys(order):
    def measures(*messages):
        texts = [json.dumps(dict(order(message.items())), separators=(",", ":")) for message in messages]
        return Measures(pa.record_batch({"completion": pa.array([texts]).cast(JSON_LIST)}))

    quoting = {"role": "tool", "name": "n" * 40, "content": '"role":"assistant"'}
    assert measures(quoting, {"role": "assistant", "content": "x" * 37}).trained_tokens(Ruler(None)).tolist() == [10]
    image = {"role": "user", "name": "n" * 40, "content": [{"type": "image_url", "image_url": {"url": "Zq" * 5000}}]}
    assert measures(image).estimated_lengths()[0] < 100


def test_a_stored_reason_gives_back_its_member():
    assert all(Reason.of(reason.about("{a} (b)")) is reason for reason in Reason)
    assert Reason.of("a reply is empty") is None
