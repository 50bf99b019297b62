"""Match paths against the globs that name sources, and those that pass over them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from tracemill import storage


def matches(steps: Sequence[str], pattern: Sequence[str], leading: bool = False) -> bool:
    """Whether a path is, or lies below, a match of the glob; with `leading`, also whether it leads to one."""
    if not pattern or not steps:
        return not pattern or leading
    if pattern[0] == "**":
        return matches(steps, pattern[1:], leading) or matches(steps[1:], pattern, leading)
    return fnmatchcase(steps[0], pattern[0]) and matches(steps[1:], pattern[1:], leading)


class IgnorePatterns:
    """A pattern matches at any depth from the source folder's own name down, or as a path from the working folder."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [
            (pattern, ["**", *pattern.rstrip("/").split("/")], storage.absolute(pattern).split("/"))
            for pattern in patterns
            if pattern
        ]
        self.used: set[str] = set()

    def match(self, root: str, relative: str) -> bool:
        if not self._patterns:
            return False
        whole = f"{root}/{relative}".split("/")
        below = whole[root.count("/") :]
        found = {text for text, loose, exact in self._patterns if matches(below, loose) or matches(whole, exact)}
        self.used |= found
        return bool(found)
