"""Alpaca's `instruction`, `input` and `output`, with LLaMA-Factory's `history` and preference pairs."""

from typing import Any

from tracemill.adapters.records import expect


def is_record(record: dict[str, Any]) -> bool:
    answers = [record.get(key) for key in (("chosen", "rejected") if "chosen" in record else ("output",))]
    return type(record.get("instruction")) is str and all(type(answer) in (str, int, float) for answer in answers)


def to_chat(record: dict[str, Any]) -> dict[str, Any]:
    rest = dict(record)
    pairs = [
        expect(pair, list, "an entry of `history`") for pair in expect(rest.pop("history", None), list, "`history`")
    ]
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    # Dolly's name for the input.
    context = rest.pop("context") if type(rest.get("context")) is str and not rest.get("input") else None
    asked = [rest.pop("instruction"), expect(rest.pop("input", None) or context or "", str, "`input`")]
    turns.append({"role": "user", "content": "\n".join(filter(None, asked))})
    if "chosen" not in rest:
        turns.append({"role": "assistant", "content": str(rest.pop("output"))})
    return rest | {"messages": turns}
