"""Replace findings by stand-ins and placeholders, in plain text and in JSON at any depth of nesting."""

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
from tracemill.release.redaction.json_strings import Text, as_string, strings_in, with_strings
from tracemill.release.redaction.policy import KINDS, Policy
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
_LOT_BYTES = 16 << 20
_REMEMBERED = 400_000
_ROUNDS = 32


class Finding(NamedTuple):
    kind: str
    rule: str
    value: str
    # What took its place: a stand-in, or a placeholder such as `[SECRET_5d41402abc4b]`.
    placeholder: str


class Change(NamedTuple):
    text: str
    findings: list[Finding]


# By the hash of a piece of text, all that is found in it but known values.
SpanCache = dict[int, Sequence[Span]]


class Redactor:
    """`screened` is the `screening` of a redactor without known values. In its pieces, only those are sought.

    `cleared` is the `clean_texts` of a redactor with this very policy, so nothing can be in those texts.
    """

    def __init__(self, policy: Policy, screened: SpanCache | None = None, cleared: Collection[int] = ()) -> None:
        self._key, self._detector = policy.key, Detector(policy)
        self._stand_ins = StandIns(policy.key, policy.attempts)
        self._screened, self._cleared = screened or {}, cleared
        # By hash, the pieces already searched and the whole texts that hold nothing. Prompts keep coming back.
        self.screening: SpanCache = {}
        self.clean_texts: set[int] = set()

    def redact(self, texts: Iterable[Text | None]) -> dict[str, Change]:
        """What becomes of each text that needs a change."""
        changes = self._once(texts)
        # A replacement can lay bare something beside it, such as the start of a word.
        unsettled = list(changes)
        for _ in range(_ROUNDS):
            further = self._once(changes[text].text for text in unsettled)
            unsettled = [text for text in unsettled if changes[text].text in further]
            for text in unsettled:
                step = further[changes[text].text]
                changes[text] = Change(step.text, changes[text].findings + step.findings)
        return changes

    def redact_one(self, text: str) -> str:
        return change.text if (change := self.redact([text]).get(text)) else text

    def values_in(self, texts: Iterable[Text | None]) -> Iterator[tuple[str, str]]:
        """The kind and value of each finding, in a stream of any length. Nothing is rewritten."""
        for lot in lots(filter(None, texts)):
            for piece, spans in self._search(lot)[1].items():
                yield from ((span.kind, piece[span.start : span.end].decode(errors="ignore")) for span in spans)

    def _once(self, texts: Iterable[Text | None]) -> dict[str, Change]:
        changes = {}
        for lot in lots(filter(None, texts)):
            suspects, spans = self._search(lot)
            for text in suspects:
                findings: list[Finding] = []
                if (new := self._rewritten("", text, spans, findings)) != text:
                    changes[text] = Change(new, findings)
        return changes

    def _search(self, texts: Sequence[Text]) -> tuple[list[str], dict[bytes, Sequence[Span]]]:
        """The texts that hold a finding, and the findings of each piece of them."""
        for cache in (self.screening, self.clean_texts):
            if len(cache) > _REMEMBERED:
                cache.clear()
        unseen: dict[int, bytes] = {}
        owned: dict[int, tuple[Text, list[int]]] = {}
        for text in texts:
            whole = xxh3_64_intdigest(text.encode(errors="surrogatepass") if isinstance(text, str) else text)
            if whole not in owned and whole not in self.clean_texts and whole not in self._cleared:
                pieces = _pieces("", text, [])
                owned[whole] = text, (digests := list(map(xxh3_64_intdigest, pieces)))
                unseen.update(zip(digests, pieces, strict=True))
        fresh = unseen.keys() - self.screening.keys()
        screened = fresh & self._screened.keys()
        for digests, only_known in ((list(screened), True), (list(fresh - screened), False)):
            self._screen(digests, [unseen[digest] for digest in digests], only_known)
        flagged = set(filter(self.screening.get, unseen))
        suspects = {whole: text for whole, (text, digests) in owned.items() if not flagged.isdisjoint(digests)}
        self.clean_texts.update(owned.keys() - suspects.keys())
        return list(map(as_string, suspects.values())), {unseen[digest]: self.screening[digest] for digest in flagged}

    def _screen(self, digests: Sequence[int], pieces: Sequence[bytes], only_known: bool) -> None:
        found = self._detector.find(pieces, only_known) if pieces else {}
        self.screening.update(zip(digests, map(self._screened.get, digests, repeat(())), strict=True))
        for at, spans in found.items():
            self.screening[digests[at]] = (*self.screening[digests[at]], *spans)

    def _rewritten(self, key: str, text: str, spans: dict[bytes, Sequence[Span]], findings: list[Finding]) -> str:
        if (inner := strings_in(text)) is not None:
            count = len(findings)
            new = [self._rewritten(name, value, spans, findings) for name, value in inner]
            return with_strings(text, inner, new) if len(findings) > count else text
        found = list(spans.get(data := _encoded(text), ()))
        if (pair := _with_key(key, data)) in spans:
            size, shift = len(data), len(pair) - len(data) - 1
            moved = (span._replace(start=span.start - shift, end=min(span.end - shift, size)) for span in spans[pair])
            found += [span for span in moved if 0 <= span.start < span.end]
        return self._replaced(data, found, findings) if found else text

    def _replaced(self, data: bytes, spans: list[Span], findings: list[Finding]) -> str:
        parts, done = [], 0
        for start, end, kind, rule in _merged(spans):
            value = data[start:end].decode(errors="ignore")
            findings.append(
                Finding(kind, rule, value, self._stand_ins.of(kind, value) or self._placeholder(kind, value))
            )
            parts += [data[done:start].decode(errors="ignore"), findings[-1].placeholder]
            done = end
        return "".join(parts) + data[done:].decode(errors="ignore")

    def _placeholder(self, kind: str, value: str) -> str:
        same = value if kind == "secret" else unicodedata.normalize("NFC", value.lower())
        return f"[{kind.upper()}_{hmac.digest(self._key, same.encode(), 'sha256')[:6].hex()}]"


def _encoded(text: Text) -> bytes:
    """JSON inside a string can spell a lone surrogate."""
    return text.encode(errors="replace") if isinstance(text, str) else bytes(text)


def _with_key(key: str, value: bytes) -> bytes:
    """The value as an assignment, since many secrets are known only by what they are called. Empty if of no use."""
    if key in _STRUCTURE or not 4 <= len(value) <= _LONGEST_WITH_KEY:
        return b""
    return b'%s": "%s"' % (_encoded(key), value.replace(b'"', b"'").replace(b"\\", b"|"))


def _pieces(key: str, text: Text, found: list[bytes]) -> list[bytes]:
    """The plain texts to search. JSON is never searched as it is, since its escapes hide the starts of words."""
    if (inner := strings_in(text)) is None:
        if len(data := _encoded(text)) >= _LONGER_THAN_STRUCTURE or data.decode() not in _STRUCTURE:
            found.append(data)
            if pair := _with_key(key, data):
                found.append(pair)
    else:
        for name, value in inner:
            if len(value) >= _LONGER_THAN_STRUCTURE or value not in _STRUCTURE:
                _pieces(name, value, found)
    return found


def lots(texts: Iterable[Text]) -> Iterator[list[Text]]:
    lot, size = [], 0
    for text in texts:
        lot.append(text)
        if (size := size + len(text)) >= _LOT_BYTES:
            yield lot
            lot, size = [], 0
    if lot:
        yield lot


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start < (last := merged[-1]).end:
            named = min(last, span, key=lambda each: (KINDS.index(each.kind), each.rule == "seen-elsewhere"))
            merged[-1] = Span(last.start, max(last.end, span.end), named.kind, named.rule)
        else:
            merged.append(span)
    return merged
