"""Logprobs as providers give them: a list of `{token, logprob}`."""

from typing import Any

from tracemill.adapters.records import expect
from tracemill.folder.schema.tables import Message
from tracemill.model.arrays import FLOAT32, vector


def keep_logprobs(reply: Message, logged: Any) -> None:
    """Set `logprobs` and `token_bytes`. A token's `bytes` win over its text, which may be half a character."""
    entries = expect(logged, list, "`logprobs`")
    if entries:
        reply.logprobs = vector([entry["logprob"] for entry in entries], FLOAT32, "logprobs")
        if all(entry.get("token") is not None for entry in entries):
            reply.token_bytes = [
                bytes(entry["bytes"]) if type(entry.get("bytes")) is list else entry["token"].encode()
                for entry in entries
            ]
