"""Odd inputs and failures that the shortcuts taken for speed must not mishandle."""

import json
import subprocess
import sys

import pytest
from support import build, needs_module, table, write_jsonl


@pytest.mark.parametrize("opening", [":", " :"])
def test_a_key_is_found_though_its_value_opens_with_a_colon(tmp_path, opening):
    asked, answered = f"{opening}wq does what?", f"{opening}wq saves and quits."
    (log := tmp_path / "a.json").write_text(json.dumps([{"instruction": asked, "output": answered}]))
    out = build(log, tmp_path / "out")
    assert [message["content"] for message in table(out, "messages")] == [asked, answered]


def test_a_span_whose_parent_is_an_empty_value_is_a_root(tmp_path):
    attributes = {
        "gen_ai.prompt.0.role": "user",
        "gen_ai.prompt.0.content": "Tide?",
        "gen_ai.completion.0.role": "assistant",
        "gen_ai.completion.0.content": "High.",
    }
    spans = [
        {"trace_id": f"t{at}", "span_id": f"s{at}", "parent_span_id": parent, "attributes": attributes}
        for at, parent in enumerate([None, {}, [], False, 0])
    ]
    out = build(write_jsonl(tmp_path / "spans.jsonl", spans), tmp_path / "out")
    assert table(out, "rejects") == [] and len(table(out, "calls")) == len(spans)


def test_a_failed_build_leaves_no_process_that_loads_the_tokenizer(tmp_path, tokenizer):
    needs_module("torch")
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Tide?", "completion": "High."}])
    (tmp_path / "hook.py").write_text("raise ValueError")
    code = f"""import os, sys, tracemill
try:
    tracemill.build("a.jsonl", "out", tokenizer={str(tokenizer)!r}, transform="hook.py:edit", workers=1)
except tracemill.TracemillError:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        print("no child")
tracemill.build("a.jsonl", "out", tokenizer={str(tokenizer)!r}, workers=1)
print("torch" in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "no child\nFalse\n", done.stderr
