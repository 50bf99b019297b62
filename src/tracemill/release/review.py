"""Note each finding, masked, for the private review file, and count those in what is published."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from tracemill import storage
from tracemill.engine.tasks import Result
from tracemill.release.redaction.attachments import ATTACHMENT, METADATA
from tracemill.release.redaction.policy import KINDS
from tracemill.release.redaction.redactor import Finding
from tracemill.release.rewrite.columns import Cells
from tracemill.storage.blobs import Blob, BlobStore

_EXAMPLES = 3


class RuleCount(NamedTuple):
    kind: str
    rule: str
    values: int
    places: int
    # Masked.
    examples: list[str]


class Ledger:
    """One task's findings. A value counts once in each cell or line that holds it."""

    def __init__(self, store: BlobStore, outcome: str = "redacted") -> None:
        self._store, self._outcome = store, outcome
        self._path, self._lines = store.scratch_path(), 0
        self._places: Counter[str] = Counter()
        self._values: dict[str, set[str]] = defaultdict(set)

    def note(self, findings: Iterable[Finding], published: bool = True, **place: Any) -> None:
        lines = []
        distinct: dict[str, Finding] = {}
        for finding in findings:
            # The rule that knew a value says more than that it came again.
            if finding.rule != "seen-elsewhere" or finding.placeholder not in distinct:
                distinct[finding.placeholder] = finding
        for kind, rule, value, placeholder in distinct.values():
            entry = {"kind": kind, "rule": rule, "masked": _masked(value), "placeholder": placeholder, **place}
            lines.append(msgspec.json.encode(entry | {"outcome": self._outcome if published else "not published"}))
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
        """`rows` gives the place in `file` of each row of the batch."""
        names = [name for name in ("trace_id", "run_id") if cells and name in redacted.schema.names][:1]
        ids = {name: redacted[name].to_pylist() for name in names}
        for (row, column), findings in sorted(cells.items()):
            owner = {name: values[row] for name, values in ids.items()}
            self.note(findings, published, file=file, row=rows[row], column=column, **owner)

    def result(self, files: dict[str, Blob], **metadata: Any) -> Result:
        review = {"review": self._store.put(self._path, self._lines)} if self._lines else {}
        values = {kind: sorted(found) for kind, found in self._values.items()}
        return Result(files | review, {"places": dict(self._places), "values": values, **metadata})


def redaction_counts(results: Sequence[Result]) -> dict[str, dict[str, int]]:
    return {
        kind: {
            "values": len({value for result in results for value in result.metadata["values"].get(kind, ())}),
            "places": sum(result.metadata["places"].get(kind, 0) for result in results),
        }
        for kind in KINDS
    }


def write_review(path: str, results: Iterable[Result]) -> int:
    """Only its owner can read the file. Gives the number of findings."""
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
    values: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    with open(review, "rb") as lines:
        for entry in map(msgspec.json.decode, lines):
            places[rule := (entry["kind"], entry["rule"])] += entry["outcome"] == "redacted"
            values[rule][entry["placeholder"]] = entry["masked"]
    return [
        RuleCount(*rule, len(values[rule]), places[rule], list(dict.fromkeys(values[rule].values()))[:_EXAMPLES])
        for rule in sorted(
            places, key=lambda rule: ((*KINDS, ATTACHMENT, METADATA).index(rule[0]), -places[rule], rule)
        )
    ]


def _masked(value: str) -> str:
    """Enough to recognise a value that one knows, and too little to guess it."""
    shown = min(4, len(value) // 5)
    return f"{value[:shown]}*** ({len(value)} characters)"
