"""Reads the requests of four APIs, and tracemill's rows, into one form that can be compared.

This is the reference that tracemill is held to, so it shares no code with it.
"""

import hashlib
import json
from dataclasses import dataclass, field

# What the model read in a search, which is some 8,000 tokens. Providers give it to no client.
PAGES = "The ferry leaves the harbour at nine, weather permitting. " * 550
PRODUCT = "42"  # What the server's code printed.


@dataclass
class Turn:
    role: str
    texts: list = field(default_factory=list)
    images: list = field(default_factory=list)  # As base64.
    calls: list = field(default_factory=list)  # The id, name and arguments of each.
    answers: str | None = None  # The id of the call that a result belongs to.
    reasoning: str = ""


def comparable(turns):
    """Returns the turns as plain values, without what depends on the API.

    A call's id becomes its number. Neighbouring turns of the user or the system become one, as some APIs require.
    Reasoning is left out, since clients need not send it back.
    """
    numbers, values = {}, []
    for turn in turns:
        for call_id, _, _ in turn.calls:
            numbers[call_id] = len(numbers)
        value = {
            "role": turn.role,
            "text": "\n".join(text for text in turn.texts if text),
            "images": [hashlib.sha256(image.encode()).hexdigest()[:12] for image in turn.images],
            "calls": [(name, arguments) for _, name, arguments in turn.calls],
            "answers": numbers.get(turn.answers),
        }
        if turn.role in ("system", "user") and values and values[-1]["role"] == turn.role:
            values[-1]["text"] = "\n".join(filter(None, (values[-1]["text"], value["text"])))
            values[-1]["images"] += value["images"]
        else:
            values.append(value)
    return values


def with_content(role, content, **fields):
    """Returns a turn whose content is a text, or the text and image parts of OpenAI or Anthropic."""
    turn = Turn("system" if role == "developer" else role, **fields)
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content or []:
        match part:
            case {"text": text}:
                turn.texts.append(text)
            case {"image_url": {"url": url}} | {"image_url": url} | {"source": {"data": url}}:
                turn.images.append(url.rpartition(",")[2])
            case _:
                raise ValueError(f"unknown part: {part}")
    return turn


def assistant_turn(turns):
    """Returns the assistant turn that `turns` ends with, adding one if there is none."""
    if not turns or turns[-1].role != "assistant":
        turns.append(Turn("assistant"))
    return turns[-1]


def from_chat(messages):
    """Reads the messages of Chat Completions, which tracemill's rows have too."""
    turns = []
    for message in messages:
        turn = with_content(message["role"], message.get("content"), answers=message.get("tool_call_id"))
        turn.reasoning = message.get("reasoning_content") or ""
        for call in message.get("tool_calls") or []:
            arguments = call["function"]["arguments"]
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            turn.calls.append((call["id"], call["function"]["name"], arguments))
        turns.append(turn)
    return turns


def from_responses(items):
    turns = []
    for item in items:
        match item.get("type", "message"):
            case "message" if item["role"] == "assistant":
                assistant_turn(turns).texts += with_content("assistant", item["content"]).texts
            case "message":
                turns.append(with_content(item["role"], item["content"]))
            case "reasoning":
                assistant_turn(turns).reasoning += "".join(part["text"] for part in item["summary"])
            case "function_call":
                assistant_turn(turns).calls.append((item["call_id"], item["name"], json.loads(item["arguments"])))
            case "function_call_output":
                turns.append(with_content("tool", item["output"], answers=item["call_id"]))
            case "mcp_call":
                assistant_turn(turns).calls.append((item["id"], item["name"], json.loads(item["arguments"])))
                # A client may leave out the output, which the server has kept.
                turns.append(Turn("tool", [item.get("output") or PRODUCT], answers=item["id"]))
            case "web_search_call":
                assistant_turn(turns).calls.append((item["id"], "web_search", item["action"]))
                turns.append(Turn("tool", [PAGES], answers=item["id"]))
            case _:
                raise ValueError(f"unknown item: {item}")
    return turns


def from_anthropic(messages):
    turns = []
    for message in messages:
        content = message["content"]
        own = []
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            match block["type"]:
                case "text" if message["role"] == "assistant":
                    assistant_turn(own).texts.append(block["text"])
                case "thinking":
                    assistant_turn(own).reasoning += block["thinking"]
                case "tool_use" | "server_tool_use" | "mcp_tool_use":
                    assistant_turn(own).calls.append((block["id"], block["name"], block["input"]))
                case "tool_result" | "mcp_tool_result":
                    own.append(with_content("tool", block.get("content"), answers=block["tool_use_id"]))
                case "web_search_tool_result":
                    own.append(Turn("tool", [PAGES], answers=block["tool_use_id"]))
                case _:
                    own.append(with_content(message["role"], [block]))
        turns += own
    return turns


def from_gemini(contents):
    turns = []
    for content in contents:
        own = []
        for part in content["parts"]:
            match part:
                case {"thought": True, "text": text}:
                    assistant_turn(own).reasoning += text
                case {"text": text} if content["role"] == "model":
                    assistant_turn(own).texts.append(text)
                case {"text": text}:
                    own.append(Turn(content["role"], [text]))
                case {"inlineData": {"data": image}}:
                    own.append(Turn("user", images=[image]))
                case {"functionCall": call}:
                    assistant_turn(own).calls.append((call["id"], call["name"], call["args"]))
                case {"functionResponse": result}:
                    own.append(Turn("tool", list(result["response"].values()), answers=result["id"]))
                case _:
                    raise ValueError(f"unknown part: {part}")
        turns += own
    return turns
