"""For a dry run: the random-looking strings that a release would publish."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder.paths import schema_for
from tracemill.release.redaction.buffer import Buffer
from tracemill.release.redaction.candidates import Shape, candidates, oddness, token_places
from tracemill.release.redaction.cues import is_harmless, reach_of, words_of
from tracemill.release.redaction.json_strings import Text, as_string, strings_in
from tracemill.release.redaction.patterns import MEDIA
from tracemill.release.redaction.policy import PLACEHOLDER, Policy
from tracemill.release.redaction.redactor import chunks
from tracemill.release.redaction.stand_ins import is_made_up_name
from tracemill.release.rewrite.columns import batches, text_columns, texts_of
from tracemill.release.rewrite.exports import line_batches
from tracemill.storage.blobs import Blob, BlobStore


def find_leftovers(redacted: Mapping[str, Blob], policy: Policy, runner: Runner) -> "list[Leftover]":
    tasks = [Task(_search_file, (path, blob, policy.allowed), path, blob.size) for path, blob in redacted.items()]
    results = runner.run("list what is left", tasks)
    return most_suspicious(Leftover(*found) for result in results for found in result.metadata["leftovers"])


def _search_file(store: BlobStore, path: str, blob: Blob, allowed: frozenset[str]) -> Result:
    found = (leftover for leftover in leftovers_in(_texts(path, blob)) if leftover.value not in allowed)
    return Result({}, {"leftovers": [list(leftover) for leftover in most_suspicious(found)]})


def _texts(path: str, blob: Blob) -> Iterator[Text | None]:
    if path.endswith(".parquet"):
        columns = [name for name in text_columns(schema_for(path)) if not name.endswith("_id")]
        return (text for batch in batches(blob, columns) for text in texts_of(batch))
    return (line for lines in line_batches(blob) for line in lines)


_KEPT = 200
_BY_SHAPE = {"random": 4, "chosen": 1, "digest": 1}


class Leftover(NamedTuple):
    suspicion: float
    value: str
    # The end of the text before it, on one line.
    before: str


def leftovers_in(texts: Iterable[Text | None]) -> Iterator[Leftover]:
    for chunk in chunks(piece for text in filter(None, texts) for piece in _labelled("", text)):
        buffer = Buffer([as_string(text).encode(errors="replace") for text in chunk])
        for start, end, shape in candidates(buffer.plain, token_places(buffer)):
            first, _ = buffer.bounds(buffer.text_at(start))
            value = buffer.raw[start:end].decode()
            before = buffer.plain[max(first, start - 200) : start].decode(errors="ignore")
            if is_made_up_name(buffer.raw[start:end].partition(b"@")[0]):
                continue
            # Most chosen-looking strings are names, such as Conv2dLayer.
            if shape in _BY_SHAPE and (shape != "chosen" or re.search(r"\d\d$|[!#$*?@]", value)):
                shown = " ".join(before.split())[-40:]
                yield Leftover(_suspicion(value, shape, before), value, shown)


def most_suspicious(found: Iterable[Leftover]) -> "list[Leftover]":
    """Each value once, in its most telling place."""
    best: dict[str, Leftover] = {}
    for leftover in found:
        best[leftover.value] = max(leftover, best.get(leftover.value, leftover))
        if len(best) > 10 * _KEPT:
            best = {kept.value: kept for kept in sorted(best.values(), reverse=True)[:_KEPT]}
    return sorted(best.values(), reverse=True)[:_KEPT]


def _suspicion(value: str, shape: Shape, before: str) -> float:
    """By its shape, a length usual for a key, and the words before it."""
    words = words_of(before)
    cue = max((reach_of(word).random for word in words), default=0) / 8
    return _BY_SHAPE[shape] + oddness(value) + (16 <= len(value) <= 100) + (-3 if is_harmless(words) else cue)


def _labelled(key: str, text: Text) -> Iterator[str]:
    if (inner := strings_in(text)) is None:
        plain = re.sub(f"{PLACEHOLDER}|{MEDIA}", "[...]", as_string(text))
        yield f"{key}: {plain}" if key and key not in ("content", "text") else plain
    else:
        for name, value in inner:
            yield from _labelled(name, value)
