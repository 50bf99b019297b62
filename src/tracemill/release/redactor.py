"""Replace findings by placeholders, in plain text and in JSON at any depth of nesting."""

import hmac
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tracemill.release.detector import KINDS, Detector, Policy, Span
from tracemill.release.json_strings import strings_in, with_strings
from tracemill.schema.columns import schema_of
from tracemill.schema.views import VIEW_ROWS

# The words that give messages and rows their shape. Alone they say nothing, and replacing one would break the row.
_STRUCTURE = frozenset(
    "role system user assistant tool content reasoning_content tool_calls tool_call_id id type function name "
    "arguments description parameters text image_url url conversations from value human gpt observation "
    "function_call weight".split()
).union([""], *(schema_of(row_type).names for row_type in VIEW_ROWS.values()))
_LONGEST_WITH_KEY = 400
_BUFFER_CHARACTERS = 2 << 20
_REMEMBERED = 400_000
_ROUNDS = 4


class Finding(NamedTuple):
    kind: str
    rule: str
    value: str
    placeholder: str


class Change(NamedTuple):
    text: str
    findings: list[Finding]


class Redactor:
    def __init__(self, policy: Policy) -> None:
        self._key, self._detector = policy.key, Detector(policy)
        # Hashes of texts that hold nothing. Prompts, tool schemas and history come again and again.
        self._clean: set[int] = set()

    def redact(self, texts: Iterable[str | None]) -> dict[str, Change]:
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

    def values_in(self, texts: Iterable[str | None]) -> Iterator[tuple[str, str]]:
        """The kind and value of each finding. Quicker than `redact`, as nothing is rewritten."""
        for piece, spans in self._search(texts)[1].items():
            data = _encoded(piece)
            yield from ((span.kind, data[span.start : span.end].decode(errors="ignore")) for span in spans)

    def _once(self, texts: Iterable[str | None]) -> dict[str, Change]:
        suspects, spans = self._search(texts)
        changes = {}
        for text in suspects:
            findings: list[Finding] = []
            if (new := self._rewritten("", text, spans, findings)) != text:
                changes[text] = Change(new, findings)
        return changes

    def _search(self, texts: Iterable[str | None]) -> tuple[list[str], dict[str, list[Span]]]:
        """The texts that hold a finding, and the findings of each piece of them."""
        if len(clean := self._clean) > _REMEMBERED:
            clean.clear()
        pieces = {text: _pieces("", text, []) for text in dict.fromkeys(texts) if text and hash(text) not in clean}
        unseen = list({piece: None for found in pieces.values() for piece in found if hash(piece) not in clean})
        spans: dict[str, list[Span]] = {}
        for batch in _batches(unseen):
            spans |= {batch[at]: found for at, found in self._detector.find(list(map(_encoded, batch))).items()}
        suspects = {text: None for text, found in pieces.items() if not spans.keys().isdisjoint(found)}
        clean.update(hash(piece) for piece in unseen if piece not in spans)
        clean.update(hash(text) for text in pieces if text not in suspects)
        return list(suspects), spans

    def _rewritten(self, key: str, text: str, spans: dict[str, list[Span]], findings: list[Finding]) -> str:
        if (inner := strings_in(text)) is not None:
            count = len(findings)
            new = [self._rewritten(name, value, spans, findings) for name, value in inner]
            return with_strings(text, inner, new) if len(findings) > count else text
        found = list(spans.get(text, ()))
        if (pair := _with_key(key, text)) in spans:
            size = len(_encoded(text))
            shift = len(_encoded(pair)) - size - 1
            moved = (span._replace(start=span.start - shift, end=min(span.end - shift, size)) for span in spans[pair])
            found += [span for span in moved if 0 <= span.start < span.end]
        return self._replaced(text, found, findings) if found else text

    def _replaced(self, text: str, spans: list[Span], findings: list[Finding]) -> str:
        data, parts, done = _encoded(text), [], 0
        for start, end, kind, rule in _merged(spans):
            value = data[start:end].decode(errors="ignore")
            digest = hmac.digest(self._key, (value if kind == "secret" else value.lower()).encode(), "sha256")
            findings.append(Finding(kind, rule, value, f"[{kind.upper()}_{digest[:6].hex()}]"))
            parts += [data[done:start].decode(errors="ignore"), findings[-1].placeholder]
            done = end
        return "".join(parts) + data[done:].decode(errors="ignore")


def _encoded(text: str) -> bytes:
    """JSON inside a string can spell a lone surrogate."""
    return text.encode(errors="replace")


def _with_key(key: str, value: str) -> str:
    """The value as an assignment, since many secrets are known only by what they are called. "" if that is no use."""
    if key in _STRUCTURE or not 4 <= len(value) <= _LONGEST_WITH_KEY:
        return ""
    return key + '": "' + value.replace('"', "'").replace("\\", "|") + '"'


def _pieces(key: str, text: str, found: list[str]) -> list[str]:
    """The plain texts to search. JSON is never searched as it is, since its escapes hide the starts of words."""
    if (inner := strings_in(text)) is None:
        if text not in _STRUCTURE:
            found.append(text)
            if pair := _with_key(key, text):
                found.append(pair)
    else:
        for name, value in inner:
            if value not in _STRUCTURE:
                _pieces(name, value, found)
    return found


def _batches(texts: list[str]) -> Iterator[list[str]]:
    first = size = 0
    for at, text in enumerate(texts, 1):
        size += len(text)
        if size >= _BUFFER_CHARACTERS or at == len(texts):
            yield texts[first:at]
            first, size = at, 0


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start < (last := merged[-1]).end:
            named = min(last, span, key=lambda each: (KINDS.index(each.kind), each.rule == "seen-elsewhere"))
            merged[-1] = Span(last.start, max(last.end, span.end), named.kind, named.rule)
        else:
            merged.append(span)
    return merged
