"""The last pass: read the finished files afresh, and search every text that is not already known to be clean."""

import codecs
import io
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from tracemill import storage
from tracemill.engine.commit.workspace import EDITABLE
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import manifest, shards
from tracemill.release.redaction.attachments import FullRedactor, is_bare_image
from tracemill.release.redaction.policy import Policy
from tracemill.release.review import Ledger
from tracemill.release.rewrite.columns import batches, redact_batch, text_columns
from tracemill.release.rewrite.exports import line_batches
from tracemill.storage.blobs import Blob, BlobStore, sha256_of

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
    redactor = FullRedactor(policy, known_clean=set[int]().union(*map(_read_hashes, cleared)))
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


_BATCH_CHARACTERS = 4 << 20
_LARGEST_IMAGE = 64 << 20
_SHOWN = 5


def search_foreign_files(public: str, policy: Policy, runner: Runner) -> list[Result]:
    """Returns a result for each file that holds a finding or cannot be searched."""
    folder = storage.absolute(public)
    tasks = [Task(_search_file, (folder, path, policy), path, size) for path, size in _foreign_files(folder)]
    results = runner.run("search your files", tasks)
    return [result for result in results if "review" in result.files or result.metadata["is_binary"]]


def refusal(public: str, faults: list[Result], review: str) -> str:
    """Says which files stop the release, and what to do about them."""
    sentences = []
    if leaking := [fault.metadata["file"] for fault in faults if "review" in fault.files]:
        sentences.append(
            f"{public} holds files of yours with findings: {_listed(leaking)}. {review} gives the lines. "
            "Edit the files or move them out, or keep a harmless value with --allow."
        )
    if binary := [fault.metadata["file"] for fault in faults if fault.metadata["is_binary"]]:
        sentences.append(
            f"{public} holds files of yours that are not UTF-8 text, and so cannot be searched: {_listed(binary)}. "
            "Move them out. With --keep-images, an image without metadata may stay."
        )
    return " ".join(sentences)


def _listed(paths: list[str]) -> str:
    return ", ".join(paths[:_SHOWN]) + (f" and {len(paths) - _SHOWN} more" if paths[_SHOWN:] else "")


def _foreign_files(folder: str) -> Iterator[tuple[str, int]]:
    """Yields the path and size of each file that no release wrote, an edited card included."""
    if not manifest.is_built(folder):
        return
    ours = manifest.read_manifest(folder)["files"]

    def is_passed_over(path: str) -> bool:
        return path == manifest.NAME or path.split("/")[0] == manifest.CACHE_FOLDER or ".git" in path.split("/")

    for path, stat in sorted(storage.backend(folder).walk(folder, lambda *_: False, is_passed_over)):
        if is_passed_over(path):
            continue
        if path not in ours or (path in EDITABLE and sha256_of(f"{folder}/{path}") != ours[path]["sha256"]):
            yield path, stat.size


def _search_file(store: BlobStore, folder: str, path: str, policy: Policy) -> Result:
    redactor, ledger = FullRedactor(policy), Ledger(store, "found in a file of yours")
    for change in redactor.redact([path]).values():
        ledger.note(change.findings, file=path, line=0)
    try:
        first = 1
        for lines in _line_batches(f"{folder}/{path}"):
            # A line may be JSON, and a private key or a table takes several lines.
            changes = redactor.redact([*lines, whole := "".join(lines)])
            noted: set[str] = set()
            for number, line in enumerate(lines, first):
                if line in changes:
                    ledger.note(changes[line].findings, file=path, line=number)
                    noted.update(finding.value for finding in changes[line].findings)
            for finding in changes[whole].findings if whole in changes else ():
                if finding.value not in noted:
                    above = whole.count("\n", 0, max(0, whole.find(finding.value)))
                    ledger.note([finding], file=path, line=first + above)
            first += len(lines)
    except UnicodeError:
        with storage.open_read(f"{folder}/{path}") as file:
            is_allowed = policy.keep_images and is_bare_image(file.read(_LARGEST_IMAGE))
        return ledger.result({}, file=path, is_binary=not is_allowed)
    return ledger.result({}, file=path, is_binary=False)


def _line_batches(location: str) -> Iterator[list[str]]:
    """Raises `UnicodeError` if the file is not text."""
    if location.endswith("/.DS_Store"):
        # The Finder leaves one in every folder that it shows. It holds file names, as UTF-16.
        yield [storage.read_bytes(location).replace(b"\0", b"").decode("ascii", "replace")]
        return
    with storage.open_read(location) as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with storage.open_read(location) as file:
        text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig")
        while lines := text.readlines(_BATCH_CHARACTERS):
            if lines[0].startswith("%PDF") or any("\0" in line for line in lines):
                raise UnicodeError
            yield lines
