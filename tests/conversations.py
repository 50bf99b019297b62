"""Small logs for the tests of views, and short ways to look at what is made of them."""

import json

from support import build, episode, manifest, node, view, write_jsonl

TOOLS = [{"name": "search", "description": "Look it up.", "parameters": {"type": "object", "properties": {}}}]


def conversation(name, *turns, **fields):
    """Each turn is a role and a text, and may add the fields of its node, its `parent` among them."""
    nodes = []
    for at, (role, text, *more) in enumerate(turns):
        nodes.append(node(role, text, **{"parent": at - 1 if at else None, **dict(*more)}))
    return episode(name, nodes=nodes, **fields)


def calling(*arguments, prefix="call", **message):
    """The fields of a reply that calls `search` once for each of these arguments."""
    texts = [each if type(each) is str else json.dumps(each) for each in arguments]
    calls = [{"id": f"{prefix}{n}", "name": "search", "arguments": text} for n, text in enumerate(texts)]
    return {"message": {"tool_calls": calls, **message}}


def answering(number=0, prefix="call"):
    return {"message": {"tool_call_id": f"{prefix}{number}"}}


def thinking(text):
    return {"message": {"reasoning_content": text}}


def tangled():
    """A few-shot turn, a tool loop, a fork and a stub. Every text that a model produced starts with REPLY."""
    turns = [
        ("system", "SYSTEM"),
        ("user", "USER0"),
        ("assistant", "FEWSHOT", {"sampled": False}),
        ("user", "USER1"),
        ("assistant", "REPLY1", calling({"q": "REPLY2", "p": 0.7}, reasoning_content="REPLY3")),
        ("tool", "RESULT", answering()),
        ("assistant", "REPLY4", thinking("REPLY5")),
        ("user", "USER2"),
        ("assistant", "REPLY6"),
        ("user", "USER3", {"parent": 6}),
        ("assistant", "REPLY7"),
        ("user", "USER4"),
        ("assistant", "STUB", {"sampled": False}),
        ("user", "USER5"),
        ("assistant", "REPLY8"),
        ("user", "USER6"),
    ]
    return conversation("tangled", *turns, tools=TOOLS)


def built(tmp_path, logs, **options):
    return build(write_jsonl(tmp_path / "logs/traces.jsonl", logs), tmp_path / "out", workers=1, **options)


def names(out, name="sft", split="*"):
    return [row["trace_id"].removeprefix("trace-") for row in view(out, name, split)]


def texts(messages):
    return [message["content"] for message in messages]


def left_out(out, name="sft", unit="traces"):
    return manifest(out)["views"][name][f"{unit}_left_out"]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id, name="run", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def chat(*turns, **more):
    """A chat record. A text is the user's or the assistant's in turn, and a dict is a message."""
    roles = ("user", "assistant")
    return {"messages": [say(roles[at % 2], t) if type(t) is str else t for at, t in enumerate(turns)], **more}


def step(text, result, **arguments):
    """A reply with one call, and its result."""
    return [say("assistant", text, tool_calls=[call(text, **arguments)]), say("tool", result, tool_call_id=text)]


def trained(out):
    return [m["content"] for row in view(out, "sft") for m in row["completion"] if m["role"] == "assistant"]


def source_entry(out, name="sft", source="traces.jsonl"):
    return manifest(out)["views"][name]["sources"][source]
