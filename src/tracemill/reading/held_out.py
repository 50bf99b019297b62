"""Tells held-out data by its name: that of a record's `split`, or of its file or folder."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

# The keys of a record that are its split, or may hold it.
SPLIT_KEYS = ("split", "metadata", "meta", "info", "extra_info")

_TRAINING_WORDS = frozenset(("train", "training"))
_FOLDER_WORDS = frozenset(("test", "validation", "valid", "val", "dev"))
# A folder named `eval` is where harnesses write any run that trains nothing, such as a teacher's.
_FILE_WORDS = _FOLDER_WORDS | {"eval", "holdout", "heldout"}
_SPLIT_WORDS = _FILE_WORDS | {"testing", "evaluation"}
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
    """Returns a logged split's name if it is held out. Datasets also use `split` for subsets such as `easy`."""
    name = "_".join(re.findall("[a-z0-9]+", logged.lower()))
    words = set(_words(re.sub("(h[eo]ld)_out", r"\1out", name)))
    return name[:_LONGEST_NAME] if words & _SPLIT_WORDS and not words & _TRAINING_WORDS else None


def held_out_files(paths: Iterable[str]) -> dict[str, str]:
    """Returns the split of each log that is named as held out, or lies in such a folder, beside one named `train`.

    The two names are alike but for that word and their numbers, as `gsm_test.jsonl` and `gsm_train-01.jsonl` are.
    Beside a plain `train`, any name that opens with the word counts.
    """
    # For each folder, the other words in the names of what it holds for training.
    training: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    paths = list(paths)
    for path in paths:
        if "train" not in path.lower():
            continue
        for folder, words, _ in _names_on_path(path):
            if not _TRAINING_WORDS.isdisjoint(words):
                training[folder].add(tuple(word for word in words if word not in _TRAINING_WORDS))
    if not training:
        return {}
    found = {}
    for path in paths:
        for folder, words, is_file in _names_on_path(path):
            name = next((word for word in words if word in (_FILE_WORDS if is_file else _FOLDER_WORDS)), None)
            if name and folder in training and _TRAINING_WORDS.isdisjoint(words):
                others = tuple(word for word in words if word != name)
                if others in training[folder] or (words[0] == name and () in training[folder]):
                    found[path] = name
    return found


def _names_on_path(path: str) -> Iterable[tuple[str, list[str], bool]]:
    """Yields for each name on a path its folder, its words, and whether it is the file's."""
    *folders, file = path.split("/")
    for depth, name in enumerate(folders):
        yield "/".join(folders[:depth]), _words(name), False
    yield "/".join(folders), _words(re.sub(r"\.\w+(\.(gz|zst|zstd))?$", "", file)), True


def _words(name: str) -> list[str]:
    """Returns the words of a name, without numbers and without a shard's ending such as `-00000-of-00002-3f9a`."""
    return re.findall("[a-z]+", re.sub(r"-\d+-of-\d+.*", "", name.lower()))
