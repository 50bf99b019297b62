"""Write small Claude Code and Codex logs, and read back what was made of them."""

import json
from datetime import UTC, datetime

from support import table, view, write_jsonl


def iso(second):
    return datetime.fromtimestamp(1_767_225_600 + second, UTC).isoformat().replace("+00:00", "Z")


def text(value):
    return {"type": "text", "text": value}


def tool_use(call_id, name="Bash", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


class ClaudeLog:
    """Each method adds a line below the one before, unless given a `parent`, and returns its uuid."""

    def __init__(self, session="s", start=0, **envelope):
        self.session, self.start, self.envelope, self.lines, self.last = session, start, envelope, [], None

    def add(self, kind, parent=..., **fields):
        uuid = f"{self.envelope.get('agentId', self.session)}-{len(self.lines)}"
        line = {"parentUuid": self.last if parent is ... else parent, "type": kind, "uuid": uuid, **self.envelope}
        self.note(**line | fields)
        self.last = uuid
        return uuid

    def note(self, **fields):
        self.lines.append({**fields, "sessionId": self.session, "timestamp": iso(self.start + len(self.lines))})

    def user(self, content, **fields):
        return self.add("user", message={"role": "user", "content": content}, **fields)

    def result(self, call_id, content, **fields):
        return self.user([{"type": "tool_result", "tool_use_id": call_id, "content": content}], **fields)

    def reply(self, block, id=None, output=5, model="claude-test", **fields):
        usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
        message = {"id": id or f"msg-{self.session}-{len(self.lines)}", "role": "assistant", "model": model}
        message |= {"content": [text(block) if type(block) is str else block], "usage": usage}
        usage["output_tokens"] = output
        return self.add("assistant", message=message, **fields)

    def talk(self, *texts):
        for at, each in enumerate(texts):
            (self.reply if at % 2 else self.user)(each)
        return self.last

    def compact(self, summary, **metadata):
        """The summary is the anchor of whatever is preserved."""
        anchor = {"anchorUuid": f"{self.session}-{len(self.lines) + 1}"}
        metadata = {name: anchor | value for name, value in metadata.items()}
        self.add("system", None, subtype="compact_boundary", logicalParentUuid=self.last, compactMetadata=metadata)
        return self.user(summary, isCompactSummary=True)

    def request(self, id, tail, shape="shape", **fields):
        """`tail` gives each message's hash and text. A reply has no text here."""
        for name, content in tail.items():
            if content:
                self.note(type="api-request-blob", hash=name, message={"role": "user", "content": content})
        self.note(type="api-request", id=id, shapeHash=shape, **{"keep": 0, "tail": list(tail)} | fields)

    def shape(self, name, system, *tools):
        tools = [{"name": tool, "description": tool, "input_schema": {"type": "object"}} for tool in tools]
        self.note(type="api-request-shape", shapeHash=name, shape={"system": [text(system)], "tools": tools})

    def fork(self, session, since=0):
        fork = ClaudeLog(session, self.start + 100, **self.envelope)
        fork.lines, fork.last = [line | {"sessionId": session} for line in self.lines[since:]], self.last
        return fork

    def save(self, folder, name=None):
        return write_jsonl(folder / f"{name or self.session}.jsonl", self.lines)


def said(role, value):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": value}]}


class CodexLog:
    def __init__(self, thread="t", first_ordinal=0, **meta):
        self.thread, self.first_ordinal, self.lines, self.total = thread, first_ordinal, [], 0
        self.add("session_meta", id=thread, **meta)

    @property
    def end(self):
        return self.first_ordinal + len(self.lines)

    def add(self, kind, **payload):
        self.lines.append({"timestamp": iso(self.end), "ordinal": self.end, "type": kind, "payload": payload})

    def item(self, **payload):
        self.add("response_item", **payload)

    def say(self, role, value):
        self.item(**said(role, value))

    def call(self, call_id, command="ls"):
        self.item(type="function_call", call_id=call_id, name="shell", arguments=json.dumps({"cmd": command}))

    def output(self, call_id, output):
        self.item(type="function_call_output", call_id=call_id, output=output)

    def count(self, tokens, repeat=False):
        self.total += 0 if repeat else tokens
        last, total = ({"input_tokens": n, "cached_input_tokens": 0, "output_tokens": 1} for n in (tokens, self.total))
        self.add("event_msg", type="token_count", info={"last_token_usage": last, "total_token_usage": total})

    def turn(self, prompt, answer, tokens=10):
        self.say("user", prompt)
        self.add("turn_context", model="gpt-test")
        self.say("assistant", answer)
        self.count(tokens)

    def replay(self, lines):
        for line in lines:
            self.add(line["type"], **line["payload"])

    def save(self, folder, name=None):
        return write_jsonl(folder / f"rollout-{name or self.thread}.jsonl", self.lines)


def conversations(out, trace_id=None):
    """The texts of each `chat` row. A star marks what the row trains."""
    return [
        [
            "*" * trained + str(message["content"])
            for message, trained in zip(row["messages"], row["trained"], strict=True)
        ]
        for row in view(out, "chat")
        if trace_id in (None, row["trace_id"])
    ]


def texts(out, flag):
    return [message["content"] for message in table(out, "messages") if message[flag]]


def totals(out):
    """Counts the calls, turns, tool calls, results and tokens of a build."""
    messages, calls = table(out, "messages"), table(out, "calls")
    found = {
        "answered_calls": len(calls),
        "model_turns": sum(message["sampled"] for message in messages) or len(calls),
        "tool_calls": sum(len(message["tool_calls"] or []) for message in messages if message["sampled"]),
        "tool_results": sum(message["role"] == "tool" for message in messages),
    }
    for column in ("input_tokens", "cached_tokens", "output_tokens"):
        known = [call[column] for call in calls if call[column] is not None]
        found[column] = sum(known) if known else None
    return found
