"""The last pass: read the finished files afresh, and search every text that is not already known to be clean."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from tracemill import storage
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards
from tracemill.release.redaction.attachments import FullRedactor
from tracemill.release.redaction.policy import Policy
from tracemill.release.review import Ledger
from tracemill.release.rewrite.columns import batches, redact_batch, text_columns
from tracemill.release.rewrite.exports import line_batches
from tracemill.storage.blobs import Blob, BlobStore

_OUTCOME = "found by the second scan"


class Origin(NamedTuple):
    """A stretch of a finished file that came from one shard."""

    rows: int
    # Hashes of that shard's texts in which no rule found anything.
    cleared: Blob


def write_hashes(store: BlobStore, hashes: set[int]) -> Blob:
    return store.put_bytes(array("Q", hashes).tobytes())


def _read_hashes(blob: Blob) -> Sequence[int]:
    return array("Q", storage.read_bytes(blob.location))


def rescan(
    files: Mapping[str, Blob], origins: Mapping[str, Sequence[Origin]], policy: Policy, runner: Runner
) -> list[Result]:
    """The results of the tasks that found something."""
    # The card and the manifest are our own words and checksums, around values that were redacted one by one.
    for_own_words = msgspec.structs.replace(policy, listed=(), users=(), names=(), given=())
    tasks = []
    for path, blob in sorted(files.items()):
        if not path.endswith(".parquet"):
            tasks.append(Task(_scan_lines, (path, blob, policy if "/" in path else for_own_words), path, blob.size))
            continue
        first_row = 0
        with shards.open_parquet(blob) as file:
            for group in range(file.num_row_groups):
                metadata = file.metadata.row_group(group)
                cleared = list(_covering(origins.get(path, ()), first_row, first_row + metadata.num_rows))
                arguments = path, blob, group, first_row, cleared, policy
                tasks.append(Task(_scan_group, arguments, path, metadata.total_byte_size))
                first_row += metadata.num_rows
    return [result for result in runner.run("scan again", tasks) if "review" in result.files]


def _covering(origins: Sequence[Origin], start: int, end: int) -> Iterator[Blob]:
    at = 0
    for rows, cleared in origins:
        if at < end and at + rows > start:
            yield cleared
        at += rows


def _scan_group(
    store: BlobStore, path: str, blob: Blob, group: int, first_row: int, cleared: Sequence[Blob], policy: Policy
) -> Result:
    redactor = FullRedactor(policy, cleared=set[int]().union(*map(_read_hashes, cleared)))
    ledger = Ledger(store, _OUTCOME)
    with shards.open_parquet(blob) as file:
        columns = text_columns(file.schema_arrow)
    for batch in batches(blob, columns, [group]):
        redacted, cells = redact_batch(batch, redactor)
        ledger.note_cells(cells, path, range(first_row, first_row + len(batch)), redacted, published=True)
        first_row += len(batch)
    return ledger.result({}, file=path)


def _scan_lines(store: BlobStore, path: str, blob: Blob, policy: Policy) -> Result:
    redactor, ledger, first = FullRedactor(policy), Ledger(store, _OUTCOME), 1
    for lines in line_batches(blob):
        changes = redactor.redact(lines)
        for number, line in enumerate(lines, first):
            if line in changes:
                ledger.note(changes[line].findings, file=path, line=number)
        first += len(lines)
    return ledger.result({}, file=path)
