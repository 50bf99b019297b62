"""Write single calls in each provider's shape, and read back what is trained."""

import json

from support import table, view


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def text(value, **fields):
    return {"type": "text", "text": value, **fields}


def said(value):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": value}]}


def function(name, arguments, call_id="c"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _context(asked):
    return [user(asked)] if type(asked) is str else asked


def anthropic(asked, *blocks, request=(), **response):
    body = {"content": [text(block) if type(block) is str else block for block in blocks], "stop_reason": "end_turn"}
    return {"request": {"model": "m", "messages": _context(asked), **dict(request)}, "response": body | response}


def responses(asked, *items, request=(), **response):
    body = {"output": [said(item) if type(item) is str else item for item in items], "status": "completed"}
    return {"request": {"model": "m", "input": asked, **dict(request)}, "response": body | response}


def chat(asked, reply, request=(), choice=(), response=(), **record):
    choices = [{"message": assistant(reply) if type(reply) is str else reply, "finish_reason": "stop", **dict(choice)}]
    request = {"model": "m", "messages": _context(asked), **dict(request)}
    return {"request": request, "response": {"choices": choices, **dict(response)}, **record}


def streamed(asked, *deltas, finish_reason="tool_calls"):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish_reason}]
    events = "".join(f"data: {json.dumps({'choices': [{'index': 0, **choice}]})}\n\n" for choice in choices)
    return {"request": {"model": "m", "messages": _context(asked)}, "response": events}


def trained(out):
    """Each reply in the loss: its text, or else the names of its calls."""
    replies = (turn for row in view(out, "sft") for turn in row["completion"] if turn["role"] == "assistant")
    return [turn["content"] or [call["function"]["name"] for call in turn.get("tool_calls", ())] for turn in replies]


def incomplete(out):
    return [message["incomplete"] for message in table(out, "messages") if message["sampled"]]


def results(out, *columns):
    rows = (message for message in table(out, "messages") if message["role"] == "tool")
    return [tuple(row[name] for name in columns) if columns[1:] else row[columns[0]] for row in rows]
