"""Notes each finding, masked, for the private review file, and counts those in what is published."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from tracemill import storage
from tracemill.engine.tasks import Result
from tracemill.release.redaction.attachments import ATTACHMENT, METADATA
from tracemill.release.redaction.policy import KINDS, SEEN_ELSEWHERE
from tracemill.release.redaction.redactor import Change, Finding
from tracemill.release.rewrite.columns import Cells
from tracemill.storage.blobs import Blob, BlobStore

_EXAMPLES = 3


class Fate(StrEnum):
    """What became of a finding. The review file gives it as `outcome`."""

    REDACTED = "redacted"
    # The text only decides which tokens go.
    NOT_PUBLISHED = "not published"
    IN_USERS_FILE = "found in a file of yours"
    SECOND_SCAN = "found by the second scan"


class RuleCount(NamedTuple):
    """How much one rule found, as a dry run prints it."""

    kind: str
    rule: str
    values: int
    places: int
    # A few of the values, masked.
    examples: list[str]


class Ledger:
    """One task's part of the review file. A value counts once in each cell or line that holds it."""

    def __init__(self, store: BlobStore, fate: Fate = Fate.REDACTED) -> None:
        self._store = store
        self._fate = fate
        self._path = store.scratch_path()
        self._lines = 0
        # By kind, the number of places and the distinct placeholders in what is published.
        self._places: Counter[str] = Counter()
        self._values: dict[str, set[str]] = defaultdict(set)

    def note(self, findings: Iterable[Finding], published: bool = True, **place: Any) -> None:
        """Notes the findings at one place, whose keys go into each line of the review."""
        lines = []
        distinct: dict[str, Finding] = {}
        for finding in findings:
            # A rule that recognised the value is more telling than `seen-elsewhere`.
            if finding.rule != SEEN_ELSEWHERE or finding.placeholder not in distinct:
                distinct[finding.placeholder] = finding
        for kind, rule, value, placeholder in distinct.values():
            entry = {"kind": kind, "rule": rule, "masked": _masked(value), "placeholder": placeholder, **place}
            lines.append(msgspec.json.encode(entry | {"outcome": self._fate if published else Fate.NOT_PUBLISHED}))
            if published:
                self._places[kind] += 1
                self._values[kind].add(placeholder)
        if lines:
            with open(self._path, "ab") as file:
                file.write(b"\n".join(lines) + b"\n")
            self._lines += len(lines)

    def note_cells(
        self, cells: Cells, file: str, rows: Sequence[int], redacted: pa.RecordBatch, published: bool
    ) -> None:
        """Notes the findings in a batch. `rows` gives the place in `file` of each row of the batch."""
        names = [name for name in ("trace_id", "run_id") if cells and name in redacted.schema.names][:1]
        ids = {name: redacted[name].to_pylist() for name in names}
        for (row, column), findings in sorted(cells.items()):
            owner = {name: values[row] for name, values in ids.items()}
            self.note(findings, published, file=file, row=rows[row], column=column, **owner)

    def note_lines(self, lines: Sequence[str], changes: Mapping[str, Change], file: str, first: int) -> None:
        """Notes the findings in some lines of a text file. `first` is the number of the first of them."""
        for number, line in enumerate(lines, first):
            if line in changes:
                self.note(changes[line].findings, file=file, line=number)

    def result(self, files: dict[str, Blob], **metadata: Any) -> Result:
        """Returns the task's result: these files and metadata, with the ledger's lines and counts."""
        review = {"review": self._store.put(self._path, self._lines)} if self._lines else {}
        values = {kind: sorted(found) for kind, found in self._values.items()}
        return Result(files | review, {"places": dict(self._places), "values": values, **metadata})


def redaction_counts(results: Sequence[Result]) -> dict[str, dict[str, int]]:
    """Returns, by kind, the number of distinct values and of places that the tasks redacted."""
    return {
        kind: {
            "values": len({value for result in results for value in result.metadata["values"].get(kind, ())}),
            "places": sum(result.metadata["places"].get(kind, 0) for result in results),
        }
        for kind in KINDS
    }


def write_review(path: str, results: Iterable[Result]) -> int:
    """Writes the tasks' findings to a file that only its owner can read, and returns their number."""
    parts = [result.files["review"] for result in results if "review" in result.files]
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as review:
        for part in parts:
            with storage.open_read(part.location) as lines:
                shutil.copyfileobj(lines, review)
    return sum(part.rows or 0 for part in parts)


def count_by_rule(review: str) -> list[RuleCount]:
    """Sums up a review file. A finding in text that only decides which tokens go is a value, but not a place."""
    places: Counter[tuple[str, str]] = Counter()
    masked: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    with open(review, "rb") as lines:
        for entry in map(msgspec.json.decode, lines):
            key = entry["kind"], entry["rule"]
            places[key] += entry["outcome"] == Fate.REDACTED
            masked[key][entry["placeholder"]] = entry["masked"]
    counts = []
    for (kind, rule), values in masked.items():
        examples = list(dict.fromkeys(values.values()))[:_EXAMPLES]
        counts.append(RuleCount(kind, rule, len(values), places[kind, rule], examples))
    kinds = (*KINDS, ATTACHMENT, METADATA)
    return sorted(counts, key=lambda count: (kinds.index(count.kind), -count.places, count.rule))


def _masked(value: str) -> str:
    """Shows enough of a value to recognise it if one knows it, and too little to guess it."""
    shown = min(4, len(value) // 5)
    return f"{value[:shown]}*** ({len(value)} characters)"
