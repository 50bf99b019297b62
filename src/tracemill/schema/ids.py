"""Ids and cache keys that are the same on every machine."""

from hashlib import sha256

import msgspec


def stable_id(*parts: object) -> str:
    """32 hex digits that depend only on the JSON form of `parts`, whatever the order of keys."""
    return sha256(msgspec.json.encode(parts, order="deterministic", enc_hook=str)).hexdigest()[:32]
