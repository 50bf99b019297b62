"""The typed message, the tool parser and the time parser, and what they give in a build."""

import json
import subprocess
import sys

import pytest
from support import build, table, view

from tracemill.model.incomplete import Gap, GapPlace, Incomplete, follows, gap_place, holds
from tracemill.model.message import Image, MessageRow, ToolCall, new_message
from tracemill.model.times import epoch_seconds, seconds_between
from tracemill.model.tool import tools_by_name

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
START = 1_750_000_000


def built(tmp_path, record):
    (tmp_path / "log.jsonl").write_text(json.dumps(record) + "\n")
    return build(tmp_path / "log.jsonl", tmp_path / "out", views=["sft"])


def chat_that_calls(arguments, schema_key):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": json.dumps(arguments)}}
    messages = [{"role": "user", "content": "Oslo?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": messages, "tools": [{"name": "weather", schema_key: SCHEMA}]}


@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_a_tools_schema_reaches_sft(tmp_path, key):
    (row,) = view(built(tmp_path, chat_that_calls({"city": "Oslo"}, key)), "sft")
    tools = [json.loads(tool) if type(tool) is str else tool for tool in row["tools"]]
    assert tools == [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_a_call_that_lacks_a_required_argument_is_malformed(tmp_path, key):
    (trace,) = table(built(tmp_path, chat_that_calls({"town": "Oslo"}, key)), "traces")
    assert trace["malformed_calls"] == 1


def test_a_tool_is_found_under_each_name_that_a_call_may_use():
    logged = [
        {"type": "namespace", "name": "maps", "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}]},
        {"type": "computer_use_preview"},
        {"type": "mcp", "server_label": "docs", "headers": {"key": "secret"}},
    ]
    tools = tools_by_name(json.dumps(logged))
    assert {tools[name].required for name in ("find", "maps.find", "maps__find")} == {frozenset({"city"})}
    assert tools["computer"].required is None
    assert tools["mcp"].is_server and tools["mcp"].definition == {"type": "mcp", "server_label": "docs"}


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_a_call_lasts_as_long_in_any_unit(tmp_path, per_second):
    record = {
        "request": {"model": "m", "messages": [{"role": "user", "content": "Hi"}]},
        "response": {"choices": [{"message": {"role": "assistant", "content": "Hello"}, "finish_reason": "stop"}]},
        "start_time": START * per_second,
        "end_time": (START + 2) * per_second,
    }
    (call,) = table(built(tmp_path, record), "calls")
    assert (call["started_at"], call["wall_seconds"]) == (START, 2)


def test_times_as_text():
    assert epoch_seconds("2025-06-15T15:06:40Z") == epoch_seconds(f"{START}000000") == START
    assert [epoch_seconds(logged) for logged in ("2025-06-15T15:06:40", "soon", None, True, 1e30)] == [None] * 5
    assert seconds_between("2025-06-15T15:06:40", "2025-06-15T15:06:42") == 2
    assert seconds_between("2025-06-15T15:06:40", "2025-06-15T15:06:42Z") is None
    assert seconds_between(START + 2, START) is None


def test_parts_come_back_as_they_were_given():
    parts = ["Look:", Image("https://example.com/a.png"), {"type": "input_audio", "data": "AA=="}, "and listen."]
    message = new_message("assistant", parts, thoughts=["a", None, "b"], calls=[ToolCall("c", "f", "{}")])
    assert message.read_parts() == parts
    assert (message.content, message.reasoning) == ("Look:\nand listen.", "a\nb")
    assert new_message("user", ["only", "text"]) == MessageRow("user", "only\ntext")


def test_every_field_of_the_stored_message_is_a_column_or_known_not_to_be():
    assert sorted([*MessageRow.column_order, "gap", "unknown"]) == sorted(MessageRow.__struct_fields__)


def test_a_stored_reason_tells_where_its_gap_lies():
    assert (gap_place(holds(Gap.ENCRYPTED)), gap_place(follows("a plug-in's gap"))) == tuple(GapPlace)
    assert not any(map(gap_place, [None, *Incomplete]))


def test_the_model_and_the_providers_need_no_arrow():
    program = """
import importlib, pkgutil, sys
for name in ("tracemill.model", "tracemill.providers"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
        importlib.import_module(module.name)
print(sorted({"pyarrow", "polars"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
