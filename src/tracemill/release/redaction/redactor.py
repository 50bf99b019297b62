"""Replaces findings by stand-ins and placeholders, in plain text and in JSON at any depth of nesting.

A text is searched in pieces: each string within it if it is JSON, and else the whole.
"""

import hmac
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.release.redaction.buffer import Span
from tracemill.release.redaction.detector import Detector
from tracemill.release.redaction.json_strings import Text, as_bytes, as_string, strings_in, with_strings
from tracemill.release.redaction.policy import KINDS, SEEN_ELSEWHERE, Policy
from tracemill.release.redaction.stand_ins import StandIns

# The words that give messages and rows their shape. Alone they say nothing, and replacing one would break the row.
_STRUCTURE = frozenset(
    "role system user assistant tool content reasoning_content tool_calls tool_call_id id type function name "
    "arguments description parameters text image_url url conversations from value human gpt observation "
    "function_call weight".split()
).union([""], *(schema_of(row_type).names for row_type in VIEW_ROWS.values()))
# Spares decoding and hashing a long text only to learn that it is not one of them.
_LONGER_THAN_STRUCTURE = 1 + max(map(len, _STRUCTURE))
_LONGEST_WITH_KEY = 400
# Each search has a fixed cost of some milliseconds, and holds several copies of its texts.
_CHUNK_BYTES = 16 << 20
_MOST_CACHED = 400_000
_MOST_ROUNDS = 32


class Finding(NamedTuple):
    """One value that was replaced, with its kind and the rule that found it."""

    kind: str
    rule: str
    value: str
    # What took its place: a stand-in, or a placeholder such as `[SECRET_5d41402abc4b]`.
    placeholder: str


class Change(NamedTuple):
    """A text after redaction, and what was found in it."""

    text: str
    findings: list[Finding]


# By the hash of a piece of text, all that is found in it but known values.
SpanCache = dict[int, Sequence[Span]]


class Redactor:
    """Redacts texts by one policy, and remembers what it has searched.

    Two arguments spare it work that an earlier pass did. `surveyed` is the `searched` of a redactor that had no known
    values, so only those are sought in its pieces. `known_clean` is the `clean_texts` of a redactor with this very
    policy, so those texts are not searched at all.
    """

    def __init__(self, policy: Policy, surveyed: SpanCache | None = None, known_clean: Collection[int] = ()) -> None:
        self._key = policy.key
        self._detector = Detector(policy)
        self._stand_ins = StandIns(policy.key, policy.attempts)
        self._surveyed = surveyed or {}
        self._known_clean = known_clean
        # By hash, the pieces already searched and the whole texts that hold nothing. Prompts keep coming back.
        self.searched: SpanCache = {}
        self.clean_texts: set[int] = set()

    def redact(self, texts: Iterable[Text | None]) -> dict[str, Change]:
        """Returns the new text and the findings of each text that needs a change."""
        changes = self._redact_once(texts)
        # A replacement can lay bare something beside it, such as the start of a word.
        unsettled = list(changes)
        for _ in range(_MOST_ROUNDS):
            further = self._redact_once(changes[text].text for text in unsettled)
            unsettled = [text for text in unsettled if changes[text].text in further]
            if not unsettled:
                break
            for text in unsettled:
                step = further[changes[text].text]
                changes[text] = Change(step.text, changes[text].findings + step.findings)
        return changes

    def redact_one(self, text: str) -> str:
        """Returns the redacted text. For many texts, `redact` is far quicker."""
        return change.text if (change := self.redact([text]).get(text)) else text

    def values_in(self, texts: Iterable[Text | None]) -> Iterator[tuple[str, str]]:
        """Yields the kind and value of each finding, in a stream of any length. Nothing is rewritten."""
        for chunk in chunks(filter(None, texts)):
            for piece, spans in self._search(chunk)[1].items():
                yield from ((span.kind, piece[span.start : span.end].decode(errors="ignore")) for span in spans)

    def _redact_once(self, texts: Iterable[Text | None]) -> dict[str, Change]:
        changes = {}
        for chunk in chunks(filter(None, texts)):
            suspects, spans = self._search(chunk)
            for text in suspects:
                findings: list[Finding] = []
                if (new := self._rewritten("", text, spans, findings)) != text:
                    changes[text] = Change(new, findings)
        return changes

    def _search(self, texts: Sequence[Text]) -> tuple[list[str], dict[bytes, Sequence[Span]]]:
        """Returns the texts that hold a finding, and the findings in each of their pieces."""
        for cache in (self.searched, self.clean_texts):
            if len(cache) > _MOST_CACHED:
                cache.clear()
        # By hash: each piece, and each text that is not known to be clean, with the hashes of its pieces.
        pieces: dict[int, bytes] = {}
        pending: dict[int, tuple[Text, list[int]]] = {}
        for text in texts:
            whole = xxh3_64_intdigest(text.encode(errors="surrogatepass") if isinstance(text, str) else text)
            if whole not in pending and whole not in self.clean_texts and whole not in self._known_clean:
                own = _pieces("", text, [])
                digests = list(map(xxh3_64_intdigest, own))
                pending[whole] = text, digests
                pieces.update(zip(digests, own, strict=True))

        fresh = pieces.keys() - self.searched.keys()
        surveyed = fresh & self._surveyed.keys()
        self._detect(list(surveyed), pieces, only_known=True)
        self._detect(list(fresh - surveyed), pieces, only_known=False)

        flagged = set(filter(self.searched.get, pieces))
        suspects = {whole: text for whole, (text, digests) in pending.items() if not flagged.isdisjoint(digests)}
        self.clean_texts.update(pending.keys() - suspects.keys())
        return list(map(as_string, suspects.values())), {pieces[digest]: self.searched[digest] for digest in flagged}

    def _detect(self, digests: Sequence[int], pieces: dict[int, bytes], only_known: bool) -> None:
        """Runs the detector on these pieces, and caches what it finds together with what the survey found."""
        if not digests:
            return
        found = self._detector.find([pieces[digest] for digest in digests], only_known)
        self.searched.update(zip(digests, map(self._surveyed.get, digests, repeat(())), strict=True))
        for at, spans in found.items():
            self.searched[digests[at]] = (*self.searched[digests[at]], *spans)

    def _rewritten(self, key: str, text: str, spans: dict[bytes, Sequence[Span]], findings: list[Finding]) -> str:
        """Returns a text with its spans replaced, and appends them to `findings`. `key` is its label in JSON."""
        if (inner := strings_in(text)) is not None:
            count = len(findings)
            new = [self._rewritten(name, value, spans, findings) for name, value in inner]
            return with_strings(text, inner, new) if len(findings) > count else text
        data = as_bytes(text)
        found = list(spans.get(data, ()))
        if (pair := _with_key(key, data)) in spans:
            # What was found in the assignment is moved to its place in the value alone.
            size, shift = len(data), len(pair) - len(data) - 1
            moved = (span._replace(start=span.start - shift, end=min(span.end - shift, size)) for span in spans[pair])
            found += [span for span in moved if 0 <= span.start < span.end]
        return self._replaced(data, found, findings) if found else text

    def _replaced(self, data: bytes, spans: list[Span], findings: list[Finding]) -> str:
        """Returns a plain text with these spans replaced, and appends them to `findings`."""
        parts, done = [], 0
        for start, end, kind, rule in _merged(spans):
            value = data[start:end].decode(errors="ignore")
            replacement = self._stand_ins.of(kind, value) or self._placeholder(kind, value)
            findings.append(Finding(kind, rule, value, replacement))
            parts += [data[done:start].decode(errors="ignore"), replacement]
            done = end
        return "".join(parts) + data[done:].decode(errors="ignore")

    def _placeholder(self, kind: str, value: str) -> str:
        """Returns a mark such as `[SECRET_5d41402abc4b]`. Only a secret's depends on the value's case."""
        same = value if kind == "secret" else unicodedata.normalize("NFC", value.lower())
        return f"[{kind.upper()}_{hmac.digest(self._key, same.encode(), 'sha256')[:6].hex()}]"


def _with_key(key: str, value: bytes) -> bytes:
    """Returns the value as an assignment to its key, or nothing if that would not help.

    Many secrets are known only by what they are called.
    """
    if key in _STRUCTURE or not 4 <= len(value) <= _LONGEST_WITH_KEY:
        return b""
    return b'%s": "%s"' % (as_bytes(key), value.replace(b'"', b"'").replace(b"\\", b"|"))


def _pieces(key: str, text: Text, found: list[bytes]) -> list[bytes]:
    """Appends the plain texts to search to `found`, and returns it.

    JSON is never searched as it is, since its escapes hide the starts of words.
    """
    if (inner := strings_in(text)) is None:
        if len(data := as_bytes(text)) >= _LONGER_THAN_STRUCTURE or data.decode() not in _STRUCTURE:
            found.append(data)
            if pair := _with_key(key, data):
                found.append(pair)
    else:
        for name, value in inner:
            if len(value) >= _LONGER_THAN_STRUCTURE or value not in _STRUCTURE:
                _pieces(name, value, found)
    return found


def chunks(texts: Iterable[Text]) -> Iterator[list[Text]]:
    """Yields the texts in lists of about `_CHUNK_BYTES`."""
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        if (size := size + len(text)) >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _merged(spans: list[Span]) -> list[Span]:
    """Joins the spans that overlap. The whole takes the kind that comes first in `KINDS`."""
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start < (last := merged[-1]).end:
            named = min(last, span, key=lambda each: (KINDS.index(each.kind), each.rule == SEEN_ELSEWHERE))
            merged[-1] = Span(last.start, max(last.end, span.end), named.kind, named.rule)
        else:
            merged.append(span)
    return merged
