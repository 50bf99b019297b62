"""Seeded logs to measure on. Each generator fills a folder and says how many rows a complete conversion has."""

import json
import random
import re
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgpack
import msgspec
import numpy as np

Counts = dict[str, int]


@cache
def _corpus() -> tuple[list[str], np.ndarray]:
    """The standard library's source as word pieces, with ids scattered over a vocabulary as a tokenizer's are."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    pieces = re.findall(r" ?[^\W\d]{1,7}|\s+|.", "".join(file.read_text(errors="replace") for file in files))
    return pieces, np.array([zlib.crc32(p.encode()) % (600 if len(p) < 3 else 150_000) for p in pieces], np.int32)


def _passage(rng: random.Random, shortest: int, longest: int) -> tuple[str, np.ndarray]:
    pieces, ids = _corpus()
    size = rng.randint(shortest, longest)
    start = rng.randrange(len(pieces) - size)
    return "".join(pieces[start : start + size]), ids[start : start + size]


def _episodes(seed: int, turns: tuple[int, int], tokens: tuple[int, int], routed: bool) -> Iterator[dict[str, Any]]:
    """Groups of eight rollouts, with their arrays as NumPy."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)

    def node(role: str, number: int, passage: tuple[str, np.ndarray]) -> dict[str, Any]:
        (text, ids), sampled = passage, role == "assistant"
        places = np.arange(len(ids))
        message: dict[str, Any] = {"role": role, "content": text}
        if role == "tool":
            message["tool_call_id"] = "call_0"
        elif sampled and turns[1] > 1:
            message["tool_calls"] = [{"id": "call_0", "type": "function", "name": "run", "arguments": '{"n": 1}'}]
        return {
            "parent": number - 1 if number else None,
            "message": message,
            "sampled": sampled,
            "token_ids": ids,
            "mask": (places >= 3) & sampled,
            "is_content": (places >= 3) & (places < len(ids) - 2 * (not sampled)),
            "logprobs": np.round(-numbers.gamma(0.3, 1, (len(ids) - 3) * sampled), 4),
            **({"routed_experts": numbers.integers(0, 128, (len(ids), 24, 4), np.uint8)} if routed else {}),
        }

    while True:
        key, question = rng.randbytes(16).hex(), _passage(rng, *tokens)
        task = {"type": "Task", "data": {"idx": 0, "prompt": question[0]}, "key": key}
        for _ in range(8):
            roles = ["assistant", "tool"] * rng.randint(*turns)
            nodes = [node("user", 0, question)]
            nodes += [node(role, at, _passage(rng, *tokens)) for at, role in enumerate(roles[:-1], 1)]
            trace = {
                "id": rng.randbytes(16).hex(),
                "task": task,
                "agent": {"config": {"model": "policy"}, "name": "agent", "trainable": True},
                "nodes": nodes,
                "calls": [{"node": at, "model": "policy"} for at in range(1, len(nodes), 2)],
                "rewards": {"score": {"score": rng.random(), "weight": 1.0}},
                "ok": True,
            }
            yield {"id": rng.randbytes(16).hex(), "task": task, "group": {"id": key}, "ok": True, "traces": [trace]}


def _append(path: Path, episodes: Iterator[dict[str, Any]], size: float = np.inf, count: float = np.inf) -> Counts:
    def binary(array: np.ndarray) -> dict[str, Any]:
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return {"__nd__": True, "dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}

    counts = {"episodes": 0, "messages": 0}
    with path.open("ab") as file:
        while size > 0 and counts["episodes"] < count:
            episode = next(episodes)
            if path.suffix == ".msgpack":
                size -= file.write(msgpack.packb(episode, default=binary))
            else:
                size -= file.write(msgspec.json.encode(episode, enc_hook=np.ndarray.tolist) + b"\n")
            counts["episodes"] += 1
            counts["messages"] += len(episode["traces"][0]["nodes"])
    return counts


def token_heavy(folder: Path, scale: float, seed: int) -> Counts:
    """Appends, if the file is already there."""
    return _append(folder / "traces.jsonl", _episodes(seed, (2, 14), (80, 1200), False), size=1e9 * scale)


def routed(folder: Path, scale: float, seed: int) -> Counts:
    return _append(folder / "episodes.msgpack", _episodes(seed, (2, 14), (80, 1200), True), size=1e9 * scale)


def tiny(folder: Path, scale: float, seed: int) -> Counts:
    return _append(folder / "traces.jsonl", _episodes(seed, (1, 1), (6, 14), False), count=500_000 * scale)


def sessions(folder: Path, scale: float, seed: int) -> Counts:
    rng, counts = random.Random(seed), {"events": 0, "ideas": 0}
    for number in range(max(1, round(2000 * scale))):
        home = folder / f"run_{number}"
        (home / ".coordinator").mkdir(parents=True)
        nodes = {"ROOT": {"id": "ROOT", "parent_id": None, "hypothesis": _passage(rng, 10, 30)[0], "status": "done"}}
        events: list[tuple[str, dict[str, Any]]] = [("session.start", {"task": nodes["ROOT"]["hypothesis"]})]
        for cycle in range(1, rng.randint(5, 12)):
            idea, score, text = {"node_id": str(cycle)}, rng.uniform(40, 60), _passage(rng, 10, 40)[0]
            nodes[str(cycle)] = {
                "id": str(cycle),
                "parent_id": "ROOT",
                "hypothesis": text,
                "status": "done",
                "score": score,
            }
            events += [
                ("idea.proposed", idea | {"hypothesis": text, "parent_id": "ROOT"}),
                ("cycle.start", idea | {"cycle_num": cycle}),
                ("executor.start", idea),
                *(("tool.end", idea | {"name": "Bash", "output_preview": _passage(rng, 20, 60)[0]}) for _ in range(8)),
                ("executor.end", idea | {"score": score, "tokens": rng.randrange(9999), "duration": rng.random()}),
            ]
        tree = {"meta": {"baseline_score": 50}, "root_id": "ROOT", "nodes": nodes}
        (home / ".coordinator/idea_tree.json").write_text(json.dumps(tree, indent=2))
        lines = (json.dumps({"ts": 1.8e9 + at, "type": kind, "data": data}) for at, (kind, data) in enumerate(events))
        (home / "events.jsonl").write_text("\n".join(lines) + "\n")
        counts["events"] += len(events)
        counts["ideas"] += len(nodes) - 1
    return counts


def long_session(folder: Path, scale: float, seed: int) -> Counts:
    """Every line repeats the history, so the file grows with the square of the calls."""
    rng, history, calls = random.Random(seed), [{"role": "user", "content": "Begin."}], 0
    with (folder / "tokens.jsonl").open("wb") as file:
        while file.tell() < 1e9 * scale:
            calls += 1
            call = {"type": "tool_use", "id": f"call_{calls}", "name": "Bash", "input": {"command": "ls"}}
            output = [{"type": "text", "text": _passage(rng, 20, 200)[0]}, call]
            file.write(
                msgspec.json.encode({"turn": calls, "model": "m", "messages": history, "output": output}) + b"\n"
            )
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": _passage(rng, 100, 900)[0]}
            history += [{"role": "assistant", "content": output}, {"role": "user", "content": [result]}]
    return {"calls": calls, "messages": 2 * calls}


def chat(folder: Path, scale: float, seed: int, turns: tuple[int, int] = (1, 3), size: float = 3e8) -> Counts:
    rng, counts = random.Random(seed), {"episodes": 0, "messages": 0}
    lengths = {"user": (10, 80), "assistant": (30, 240)}
    with (folder / "chat.jsonl").open("wb") as file:
        while file.tell() < size * scale:
            roles = list(lengths) * rng.randint(*turns)
            messages = [{"role": role, "content": f"See {_passage(rng, *lengths[role])[0]}"} for role in roles]
            file.write(msgspec.json.encode({"id": rng.randbytes(16).hex(), "messages": messages}) + b"\n")
            counts["episodes"] += 1
            counts["messages"] += len(messages)
    return counts


def long_chat(folder: Path, scale: float, seed: int) -> Counts:
    return chat(folder, scale, seed, (200, 200), 2e7)


def claude_code(folder: Path, scale: float, seed: int, calls: tuple[int, int] = (40, 240)) -> Counts:
    """One session to a file. As in the real logs, a reply has a line for each block, and a result is there twice."""
    rng, size, counts = random.Random(seed), 0, {"episodes": 0, "messages": 0, "lines": 0}
    while size < 5e8 * scale:
        session, parent, count = rng.randbytes(16).hex(), None, rng.randint(*calls)
        shared = {"sessionId": session, "isSidechain": False, "cwd": "/project", "version": "2.1.0"}
        with (folder / f"{session}.jsonl").open("wb") as file:
            for message, rest in _session_lines(rng, count):
                place = {"parentUuid": parent, "uuid": (parent := rng.randbytes(16).hex()), "type": message["role"]}
                line = place | shared | {"timestamp": "2026-01-01T00:00:00.000Z", "message": message} | rest
                size += file.write(msgspec.json.encode(line) + b"\n")
                counts["lines"] += 1
        counts["episodes"] += 1
        counts["messages"] += 1 + 2 * count
    return counts


def _session_lines(rng: random.Random, calls: int) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    yield {"role": "user", "content": f"See {_passage(rng, 20, 80)[0]}"}, {}
    for number in range(calls):
        name, output = rng.randbytes(12).hex(), _passage(rng, 100, 1600)[0]
        usage = {"input_tokens": 3, "cache_read_input_tokens": 900 * number, "output_tokens": rng.randrange(400)}
        reply = {"role": "assistant", "id": f"msg_{name}", "model": "m", "stop_reason": "tool_use", "usage": usage}
        blocks = [
            {"type": "thinking", "thinking": _passage(rng, 20, 140)[0], "signature": rng.randbytes(200).hex()},
            {"type": "text", "text": _passage(rng, 10, 60)[0]},
            {"type": "tool_use", "id": name, "name": "Bash", "input": {"command": _passage(rng, 5, 40)[0]}},
        ]
        yield from ((reply | {"content": [block]}, {}) for block in blocks[rng.randrange(3) :])
        result = {"type": "tool_result", "tool_use_id": name, "content": output}
        yield {"role": "user", "content": [result]}, {"toolUseResult": {"stdout": output, "stderr": ""}}


def codex(folder: Path, scale: float, seed: int) -> Counts:
    """Many short rollouts. Each opens with the same long instructions, and half of its lines are only for display."""
    rng, size, counts = random.Random(seed), 0, {"episodes": 0, "messages": 0, "lines": 0}
    instructions = f"See {_passage(rng, 4000, 4000)[0]}"
    while size < 2e8 * scale:
        thread, calls = rng.randbytes(16).hex(), rng.randint(2, 30)
        meta = {"id": thread, "cwd": "/project", "cli_version": "0.100.0", "base_instructions": {"text": instructions}}
        with (folder / f"rollout-{thread}.jsonl").open("wb") as file:
            for kind, payload in [("session_meta", meta), *_rollout_lines(rng, calls)]:
                line = {"timestamp": "2026-01-01T00:00:00.000Z", "type": kind, "payload": payload}
                size += file.write(msgspec.json.encode(line) + b"\n")
                counts["lines"] += 1
        counts["episodes"] += 1
        counts["messages"] += 3 + 2 * calls
    return counts


def _rollout_lines(rng: random.Random, calls: int) -> Iterator[tuple[str, dict[str, Any]]]:
    def said(role: str, kind: str, event: str) -> Iterator[tuple[str, dict[str, Any]]]:
        text = f"See {_passage(rng, 20, 120)[0]}"
        yield "response_item", {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}
        yield "event_msg", {"type": event, "message": text}

    yield "turn_context", {"model": "m", "cwd": "/project"}
    yield from said("user", "input_text", "user_message")
    for number in range(1, calls + 1):
        call, output = {"call_id": rng.randbytes(12).hex()}, _passage(rng, 30, 900)[0]
        summary = [{"type": "summary_text", "text": _passage(rng, 10, 60)[0]}]
        arguments = json.dumps({"cmd": _passage(rng, 5, 40)[0]})
        usage, total = ({"input_tokens": 900 * times, "output_tokens": 90 * times} for times in (1, number))
        yield "response_item", {"type": "reasoning", "summary": summary, "encrypted_content": rng.randbytes(400).hex()}
        yield "response_item", call | {"type": "function_call", "name": "exec_command", "arguments": arguments}
        yield "event_msg", {"type": "token_count", "info": {"last_token_usage": usage, "total_token_usage": total}}
        yield "event_msg", call | {"type": "exec_command_end", "stdout": output, "exit_code": 0}
        yield "response_item", call | {"type": "function_call_output", "output": f"Exit code: 0\nOutput:\n{output}"}
    yield from said("assistant", "output_text", "agent_message")


def _tool_chats(seed: int) -> Iterator[tuple[list[dict[str, Any]], list[dict[str, Any]]]]:
    """OpenAI's messages and tools. Each chat has one of a few system prompts, and some of the same tools."""
    rng = random.Random(seed)
    prompts = [f"See {_passage(rng, 100, 600)[0]}" for _ in range(20)]
    schema = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    functions = [
        {"name": f"tool_{n}", "description": _passage(rng, 20, 80)[0], "parameters": schema} for n in range(50)
    ]
    while True:
        offered = rng.sample(functions, rng.randint(2, 8))
        messages: list[dict[str, Any]] = [
            {"role": "system", "content": rng.choice(prompts)},
            {"role": "user", "content": f"See {_passage(rng, 10, 80)[0]}"},
        ]
        for _ in range(rng.randint(1, 5)):
            function = {"name": rng.choice(offered)["name"], "arguments": json.dumps({"query": rng.randbytes(6).hex()})}
            call = {"id": f"call_{rng.randbytes(12).hex()}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": _passage(rng, 10, 200)[0]})
        messages.append({"role": "assistant", "content": f"See {_passage(rng, 20, 120)[0]}"})
        yield messages, [{"type": "function", "function": function} for function in offered]


def _write_chats(path: Path, size: float, seed: int, lines_of: Callable[..., Iterable[dict[str, Any]]]) -> Counts:
    """Writes the lines that `lines_of(messages, tools, id)` makes of each chat with tools."""
    counts, chats = {"episodes": 0, "messages": 0, "lines": 0}, _tool_chats(seed)
    with path.open("wb") as file:
        while file.tell() < size:
            messages, tools = next(chats)
            counts["episodes"] += 1
            counts["messages"] += len(messages)
            for line in lines_of(messages, tools, f"{counts['episodes']:032x}"):
                file.write(msgspec.json.encode(line) + b"\n")
                counts["lines"] += 1
    return counts


def tool_chat(folder: Path, scale: float, seed: int) -> Counts:
    def lines_of(messages: list[Any], tools: list[Any], name: str) -> Iterator[dict[str, Any]]:
        yield {"id": name, "messages": messages, "tools": tools}

    return _write_chats(folder / "chat.jsonl", 2e8 * scale, seed, lines_of)


def _model_calls(messages: list[Any], tools: list[Any], name: str) -> Iterator[dict[str, Any]]:
    """Yields the request and the response of each reply."""
    for at in range(2, len(messages), 2):
        choice = {
            "index": 0,
            "message": messages[at],
            "finish_reason": "stop" if messages[at]["content"] else "tool_calls",
        }
        yield {
            "request": {"model": "m", "messages": messages[:at], "tools": tools},
            "response": {"id": f"chatcmpl-{name}-{at}", "object": "chat.completion", "model": "m", "choices": [choice]},
        }


def call_log(folder: Path, scale: float, seed: int) -> Counts:
    """A line for each call, which repeats its conversation so far."""
    return _write_chats(folder / "calls.jsonl", 1e8 * scale, seed, _model_calls)


def spans(folder: Path, scale: float, seed: int) -> Counts:
    """An OTLP document for each conversation, with a span for each call, as OpenInference writes them."""

    def lines_of(messages: list[Any], tools: list[Any], name: str) -> Iterator[dict[str, Any]]:
        logged = []
        for number, call in enumerate(_model_calls(messages, tools, name), 1):
            values = {
                "openinference.span.kind": "LLM",
                "llm.model_name": "m",
                "input.value": json.dumps(call["request"]),
                "output.value": json.dumps(call["response"]),
            }
            sides = {"input": call["request"]["messages"], "output": [call["response"]["choices"][0]["message"]]}
            for side, listed in sides.items():
                for at, message in enumerate(listed):
                    prefix = f"llm.{side}_messages.{at}.message"
                    values |= {f"{prefix}.{key}": message[key] for key in ("role", "content") if message[key]}
            start = (1_800_000_000 + 2 * number) * 10**9
            span = {"traceId": name, "spanId": f"{name[-12:]}{number:04x}", "name": "ChatCompletion"}
            times = {"startTimeUnixNano": str(start), "endTimeUnixNano": str(start + 10**9)}
            attributes = [{"key": key, "value": {"stringValue": value}} for key, value in values.items()]
            logged.append(span | times | {"attributes": attributes})
        yield {"resourceSpans": [{"scopeSpans": [{"scope": {"name": "openinference"}, "spans": logged}]}]}

    return _write_chats(folder / "spans.jsonl", 2e8 * scale, seed, lines_of)
