"""Writes numbers as people read them."""


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in "1 trace" or "1,200 traces"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
