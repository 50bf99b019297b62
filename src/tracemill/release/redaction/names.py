"""Finds people's names with a local model.

It is slow, so it reads each line once, and the names become known values.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from typing import Any

from xxhash import xxh3_64_intdigest

from tracemill.errors import TracemillError, require_extra
from tracemill.release.redaction.json_strings import Text, as_bytes, plain_strings

# Short enough for the model's 512 tokens even if each character is one.
_PASSAGE = re.compile(r"[^\n]{1,400}(?!\S)|\S{400}")
_PASSAGE_CHARACTERS = 400
_WORD = re.compile(r"[^\W\d_]+")
_LOWEST_SCORE = 0.8


@cache
def name_model(name: str) -> Any:
    """Loads a token-classification model, and checks that it has a label for people."""
    for module in ("transformers", "torch"):
        require_extra(module, "names", "--also-redact names")
    from transformers import logging, pipeline

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model = pipeline("token-classification", name, aggregation_strategy="first", trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise TracemillError(f"cannot load the model {name}: {cause} Check --names-model.") from None
    if not any(map(_is_person, model.model.config.label2id)):
        raise TracemillError(f"the model {name} has no label for a person, such as B-PER. Check --names-model.")
    return model


def names_in(texts: Iterable[Text | None], model: str) -> Iterator[str]:
    """Yields each name that the model finds in the texts."""
    for passage in _passages(texts):
        for entity in name_model(model)(passage):
            name = passage[entity["start"] : entity["end"]].strip(" .,")
            is_name = _is_person(entity["entity_group"]) and entity["score"] >= _LOWEST_SCORE and _has_proper_noun(name)
            if is_name and len(name.encode()) >= 3:
                yield name


def _is_person(label: str) -> bool:
    return label.upper().endswith(("PER", "PERSON"))


def _has_proper_noun(text: str) -> bool:
    """Tells whether a word of the text has a capital, or is in a script that has none."""
    return any(len(word) > 1 and (word.istitle() or word.upper() == word.lower()) for word in _WORD.findall(text))


def _passages(texts: Iterable[Text | None]) -> Iterator[str]:
    """Yields the lines not seen before, joined into passages, since each call of the model has a high fixed cost."""
    seen: set[int] = set()
    for _, text in chain.from_iterable(map(plain_strings, filter(None, texts))):
        passage = ""
        for line in map(str.strip, _PASSAGE.findall(text)):
            digest = xxh3_64_intdigest(as_bytes(line))
            if digest in seen or not _has_proper_noun(line):
                continue
            seen.add(digest)
            if passage and len(passage) + len(line) > _PASSAGE_CHARACTERS:
                yield passage
                passage = ""
            passage += as_bytes(line).decode() + "\n"
        if passage:
            yield passage
