"""Derives ids and cache keys that are the same on every machine."""

from hashlib import sha256

import msgspec

_encode = msgspec.json.Encoder(order="deterministic", enc_hook=str).encode


def stable_id(*parts: object) -> str:
    """Returns 32 hex digits that depend only on the JSON form of `parts`, whatever the order of keys."""
    return sha256(_encode(parts)).hexdigest()[:32]
