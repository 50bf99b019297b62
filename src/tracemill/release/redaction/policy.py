"""Declares what a release looks for."""

import msgspec

# Where findings overlap, the first of these names the whole.
KINDS = ("secret", "email", "user", "financial", "phone", "ip", "listed", "name")
PLACEHOLDER = rf"\[(?:{'|'.join(KINDS).upper()})_[0-9a-f]{{12}}\\?\]"
# The rule of a value that is redacted only because another rule found it in another place.
SEEN_ELSEWHERE = "seen-elsewhere"


class Policy(msgspec.Struct, frozen=True):
    """What to redact and what to keep.

    It holds the key and the secrets seen so far, so it is never written to a file.
    """

    key: bytes
    kinds: frozenset[str]
    # The values of `--redact` and `--redact-file`, and those of `--allow`.
    listed: tuple[str, ...] = ()
    allowed: frozenset[str] = frozenset()
    # Found by their context somewhere, and now looked for everywhere.
    secrets: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    # Those of `users` that could also be words, and so go only where they name an account.
    ordinary_users: frozenset[str] = frozenset()
    # The values of `--secrets-from`.
    given: tuple[str, ...] = ()
    # For each value whose first stand-in belongs to another, the attempt that gives it one of its own.
    attempts: dict[str, int] = {}
    # Whether images are published, less their metadata.
    keep_images: bool = False
