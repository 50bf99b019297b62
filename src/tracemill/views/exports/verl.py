"""Writes verl's Parquet files. Its loaders decode no JSON, so messages and tools are plain structs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill.model.jsontext import loads
from tracemill.views.exports import trainers
from tracemill.views.exports.target import ExportTarget, view_rows
from tracemill.views.text import answer_of
from tracemill.views.trainer_json import MessageDict, one_system_message

_TEXT = pa.string()
_MESSAGE = [("role", _TEXT), ("content", _TEXT)]
_PROMPTS = pa.schema(
    [
        ("data_source", _TEXT),
        ("prompt", pa.list_(pa.struct(_MESSAGE))),
        ("reward_model", pa.struct([("style", _TEXT), ("ground_truth", _TEXT)])),
        ("extra_info", pa.struct([("index", pa.int64()), ("trace_id", _TEXT), ("task_key", _TEXT), ("task", _TEXT)])),
    ]
)
_SCALARS = {str: _TEXT, bool: pa.bool_(), int: pa.int64(), float: pa.float64(), type(None): pa.null()}
_DEEPEST = 20
_GROUP_BYTES = 16 << 20
_NO_STRUCT = "its tools or arguments differ in their keys or types, and verl would show the gaps to the model as nulls"

# The types of a conversation's tool definitions and of its calls' arguments. None where it has none.
Layout = tuple[pa.DataType | None, pa.DataType | None]


def write_prompts(target: ExportTarget) -> None:
    """Writes the view `prompts` for verl's RL trainers."""
    _write(target, _PROMPTS, _prompts(target))


def write_sft(target: ExportTarget) -> None:
    """Writes the view `sft` for verl's SFT trainer.

    A column has one type, so a first pass finds the layout that holds the most rows.
    """
    layouts, keys = Counter[Layout](), set[str]()
    for row, layout in _sft_rows(replace(target, left_out=Counter(), shortened=Counter())):
        layouts[layout] += 1
        keys.update(*row["messages"])

    def rows_held(layout: Layout) -> int:
        return sum(layouts[each] for each in {layout, (layout[0], None), (None, layout[1]), (None, None)})

    chosen = max(layouts, key=rows_held, default=(None, None))
    _write(target, _sft_schema(chosen, keys), (row for row, _ in _sft_rows(target, chosen)))


def _sft_schema(layout: Layout, keys: set[str]) -> pa.Schema:
    """Returns the schema for rows of this layout whose messages have these keys."""
    tools, arguments = layout
    fields = _MESSAGE + [(key, _TEXT) for key in ("reasoning_content", "tool_call_id", "name") if key in keys]
    if arguments:
        function = pa.struct([("name", _TEXT), ("arguments", arguments)])
        fields.append(("tool_calls", pa.list_(pa.struct([("id", _TEXT), ("type", _TEXT), ("function", function)]))))
    columns = [("messages", pa.list_(pa.struct(fields)))]
    if tools:
        columns.append(("tools", pa.list_(tools)))
    return pa.schema(columns)


def _prompts(target: ExportTarget) -> Iterator[dict[str, Any]]:
    index = 0
    for row in view_rows(target):
        prompt = one_system_message([loads(text) for text in row["prompt"]])
        task = loads(row["task"] or "{}")
        if any(type(m["content"]) is not str or m.keys() - {"role", "content", "name"} for m in prompt):
            target.left_out["the prompt holds more than text, such as an image or a tool call"] += 1
            continue
        source = task.get("data_source") if type(task) is dict else None
        # An older build has no column `answer`.
        answer = row["answer"] or answer_of(task)
        yield {
            "data_source": source if type(source) is str else "tracemill",
            "prompt": prompt,
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": index} | {key: row[key] for key in ("trace_id", "task_key", "task")},
        }
        index += 1


def _sft_rows(target: ExportTarget, chosen: Layout | None = None) -> Iterator[tuple[dict[str, Any], Layout]]:
    """Yields each row that verl can take, with its layout. With `chosen`, rows of other layouts are left out."""
    for logged, tools in trainers.examples(target):
        # A row counts as shortened only once it is known to be written.
        cuts = replace(target, shortened=Counter())
        checks = trainers.all_trained, trainers.only_text, trainers.json_arguments, _one_result
        if not (messages := trainers.longest_start(cuts, one_system_message(logged), *checks)):
            continue
        arguments = [call["function"]["arguments"] for m in messages for call in m.get("tool_calls", ())]
        try:
            layout = _shared_type(tools), _shared_type(arguments)
            if chosen and any(own and own != wanted for own, wanted in zip(layout, chosen, strict=True)):
                raise _NoStruct
        except _NoStruct:
            target.left_out[_NO_STRUCT] += 1
            continue
        target.shortened.update(cuts.shortened)
        yield {"messages": messages, "tools": tools}, layout


def _one_result(before: MessageDict, message: MessageDict) -> str | None:
    """Refuses a second tool result in a row."""
    is_second = before.get("role") == message["role"] == "tool"
    return "verl renders each message alone, and would part the results of parallel calls" if is_second else None


class _NoStruct(Exception):
    """Parquet would not give the value back as it is."""


def _shared_type(values: Iterable[Any], depth: int = 0) -> pa.DataType | None:
    """Returns the one type of all these values, or None if there are none. Raises `_NoStruct` if they differ."""
    kinds = {_type_of(value, depth) for value in values}
    if len(kinds) > 1:
        raise _NoStruct
    return kinds.pop() if kinds else None


def _type_of(value: Any, depth: int) -> pa.DataType:
    if depth > _DEEPEST or value == {} or (type(value) is int and not -(2**63) <= value < 2**63):
        raise _NoStruct
    if type(value) is dict:
        return pa.struct([(key, _type_of(item, depth + 1)) for key, item in value.items()])
    return pa.list_(_shared_type(value, depth + 1) or _TEXT) if type(value) is list else _SCALARS[type(value)]


def _write(target: ExportTarget, schema: pa.Schema, rows: Iterable[dict[str, Any]]) -> None:
    """Writes rows as Parquet, in row groups of a bounded size."""
    held: list[dict[str, Any]] = []
    size = 0
    with pq.ParquetWriter(target.stream, schema, compression="zstd") as writer:
        for row in rows:
            held.append(row)
            target.rows += 1
            size += len(str(row))
            if size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(held, schema))
                held, size = [], 0
        if held:
            writer.write_table(pa.Table.from_pylist(held, schema))
