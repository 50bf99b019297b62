"""Tell held-out data by its name: that of a record's `split`, or of its file or folder."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

# The keys of a record that are its split, or may hold it.
SPLIT_KEYS = ("split", "metadata", "meta", "info", "extra_info")

_TRAINING = frozenset(("train", "training"))
_FOLDERS = frozenset(("test", "validation", "valid", "val", "dev"))
# A folder named `eval` is where harnesses write any run that trains nothing, such as a teacher's.
_FILES = _FOLDERS | {"eval", "holdout", "heldout"}
_SPLITS = _FILES | {"testing", "evaluation"}
_LONGEST_NAME = 64


def logged_split(*records: Any) -> str | None:
    """Returns the first held-out split that these records name, themselves or in their metadata."""
    for record in records:
        if type(record) is not dict or record.keys().isdisjoint(SPLIT_KEYS):
            continue
        for key in SPLIT_KEYS:
            logged = record.get(key)
            if key != "split":
                logged = logged.get("split") if type(logged) is dict else None
            if type(logged) is str and (name := _split_name(logged)):
                return name
    return None


@lru_cache(256)
def _split_name(logged: str) -> str | None:
    """Datasets also use `split` for subsets, such as `code` or `easy`. Those are not held out."""
    name = "_".join(re.findall("[a-z0-9]+", logged.lower()))
    words = set(_words(re.sub("(h[eo]ld)_out", r"\1out", name)))
    return name[:_LONGEST_NAME] if words & _SPLITS and not words & _TRAINING else None


def held_out_files(paths: Iterable[str]) -> dict[str, str]:
    """Returns the split of each log that is named as held out, or lies in such a folder, beside one named `train`.

    The two names are alike but for that word and their numbers, as `gsm_test.jsonl` and `gsm_train-01.jsonl` are.
    Beside a plain `train`, any name that opens with the word counts.
    """
    # For each folder, the other words in the names of what it holds for training.
    training: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    paths = list(paths)
    for path in paths:
        for folder, words, _ in _steps(path) if "train" in path.lower() else ():
            if not _TRAINING.isdisjoint(words):
                training[folder].add(tuple(word for word in words if word not in _TRAINING))
    found = {}
    for path in paths if training else ():
        for folder, words, is_file in _steps(path):
            name = next((word for word in words if word in (_FILES if is_file else _FOLDERS)), None)
            if name and folder in training and _TRAINING.isdisjoint(words):
                others = tuple(word for word in words if word != name)
                if others in training[folder] or (words[0] == name and () in training[folder]):
                    found[path] = name
    return found


def _steps(path: str) -> Iterable[tuple[str, list[str], bool]]:
    """Yields for each name on a path its folder, its words, and whether it is the file's."""
    *folders, file = path.split("/")
    for depth, name in enumerate(folders):
        yield "/".join(folders[:depth]), _words(name), False
    yield "/".join(folders), _words(re.sub(r"\.\w+(\.(gz|zst|zstd))?$", "", file)), True


def _words(name: str) -> list[str]:
    """Leaves out numbers, and the end of a shard's name such as `-00000-of-00002-3f9a`."""
    return re.findall("[a-z]+", re.sub(r"-\d+-of-\d+.*", "", name.lower()))
