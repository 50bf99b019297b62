"""Ranks the random-looking strings that no rule took, so that a dry run can show the likeliest secrets."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder.paths import is_exported_image
from tracemill.folder.shards import open_parquet
from tracemill.release.redaction.buffer import Buffer
from tracemill.release.redaction.candidates import Shape, candidates, oddness, token_places
from tracemill.release.redaction.cues import is_harmless, reach_of, words_of
from tracemill.release.redaction.json_strings import Text, as_bytes, plain_strings
from tracemill.release.redaction.patterns import MEDIA
from tracemill.release.redaction.policy import PLACEHOLDER, Policy
from tracemill.release.redaction.redactor import chunks
from tracemill.release.redaction.stand_ins import is_made_up_name
from tracemill.release.rewrite.columns import batches, text_columns, texts_of
from tracemill.release.rewrite.exports import is_token_stream, line_batches
from tracemill.storage.blobs import Blob, BlobStore

_MOST_LISTED = 200
_SUSPICION_BY_SHAPE = {"random": 4, "chosen": 1, "digest": 1}


class Leftover(NamedTuple):
    """A random-looking string that would be published."""

    suspicion: float
    value: str
    # The end of the text before it, on one line.
    before: str


def find_leftovers(redacted: Mapping[str, Blob], policy: Policy, runner: Runner) -> list[Leftover]:
    """Returns the most suspicious strings in the redacted files, the worst first."""
    tasks = [
        Task(_search_file, (path, blob, policy.allowed), path, blob.size)
        for path, blob in redacted.items()
        if not is_exported_image(path)
    ]
    results = runner.run("list what is left", tasks)
    return _most_suspicious(Leftover(*found) for result in results for found in result.metadata["leftovers"])


def _search_file(store: BlobStore, path: str, blob: Blob, allowed: frozenset[str]) -> Result:
    found = (leftover for leftover in _leftovers_in(_texts(path, blob)) if leftover.value not in allowed)
    return Result({}, {"leftovers": [list(leftover) for leftover in _most_suspicious(found)]})


def _texts(path: str, blob: Blob) -> Iterator[Text | None]:
    """Yields the texts of a file, less the columns of ids."""
    if path.endswith(".parquet"):
        with open_parquet(blob) as file:
            columns = [name for name in text_columns(file.schema_arrow) if not name.endswith("_id")]
        return (text for batch in batches(blob, columns) for text in texts_of(batch))
    return iter(()) if is_token_stream(path) else (line for lines in line_batches(blob) for line in lines)


def _leftovers_in(texts: Iterable[Text | None]) -> Iterator[Leftover]:
    """Yields each string in the texts that looks like a secret."""
    for chunk in chunks(piece for text in filter(None, texts) for piece in _labelled(text)):
        buffer = Buffer(list(map(as_bytes, chunk)))
        for start, end, shape in candidates(buffer.plain, token_places(buffer)):
            first, _ = buffer.bounds(buffer.text_at(start))
            value = buffer.raw[start:end].decode()
            before = buffer.plain[max(first, start - 200) : start].decode(errors="ignore")
            if is_made_up_name(buffer.raw[start:end].partition(b"@")[0]):
                continue
            # Most chosen-looking strings are names, such as Conv2dLayer.
            if shape in _SUSPICION_BY_SHAPE and (shape != "chosen" or re.search(r"\d\d$|[!#$*?@]", value)):
                shown = " ".join(before.split())[-40:]
                yield Leftover(_suspicion(value, shape, before), value, shown)


def _most_suspicious(found: Iterable[Leftover]) -> list[Leftover]:
    """Returns the most suspicious values, each once and in its most telling place."""
    best: dict[str, Leftover] = {}
    for leftover in found:
        best[leftover.value] = max(leftover, best.get(leftover.value, leftover))
        if len(best) > 10 * _MOST_LISTED:
            best = {kept.value: kept for kept in sorted(best.values(), reverse=True)[:_MOST_LISTED]}
    return sorted(best.values(), reverse=True)[:_MOST_LISTED]


def _suspicion(value: str, shape: Shape, before: str) -> float:
    """Scores a value by its shape, its length and the words before it."""
    words = words_of(before)
    by_cue = max((reach_of(word).random for word in words), default=0) / 8
    by_words = -3 if is_harmless(words) else by_cue
    has_key_length = 16 <= len(value) <= 100
    return _SUSPICION_BY_SHAPE[shape] + oddness(value) + has_key_length + by_words


def _labelled(text: Text) -> Iterator[str]:
    """Yields the plain strings of a text, each after its key, with placeholders and media blanked out."""
    for key, string in plain_strings(text):
        shown = re.sub(f"{PLACEHOLDER}|{MEDIA}", "[...]", string)
        yield f"{key}: {shown}" if key and key not in ("content", "text") else shown
