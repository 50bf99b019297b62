"""Assign splits by a hash of each key alone, so that adding logs never moves one."""

from bisect import bisect_right
from collections.abc import Mapping
from hashlib import sha256
from itertools import accumulate


def split_of(key: str, shares: Mapping[str, float]) -> str:
    """The splits divide the range of the hash with `train` first and the others by name."""
    names = sorted(shares, key=lambda name: (name != "train", name))
    place = int.from_bytes(sha256(key.encode()).digest()[:8]) / 2**64
    return names[min(bisect_right(list(accumulate(shares[name] for name in names)), place), len(names) - 1)]


def main_split(shares: Mapping[str, float]) -> str:
    """The split whose exports carry no suffix."""
    return "train" if "train" in shares else min(shares)
