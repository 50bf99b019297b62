"""Searches the files that are about to be published, and so decides whether the release may appear.

The second scan reads the release's own finished files afresh. The foreign files are those that the user put into the
public folder, which a release carries over.
"""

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
from tracemill.errors import TracemillError
from tracemill.folder import manifest, shards
from tracemill.folder.paths import is_exported_image
from tracemill.release.lists import first_few
from tracemill.release.redaction.attachments import FullRedactor, is_bare_image
from tracemill.release.redaction.policy import Policy
from tracemill.release.review import Fate, Ledger
from tracemill.release.rewrite.columns import batches, redact_batch, text_columns
from tracemill.release.rewrite.exports import is_token_stream, line_batches
from tracemill.storage.blobs import Blob, BlobStore, sha256_of

_BATCH_CHARACTERS = 4 << 20
_LARGEST_IMAGE = 64 << 20
_FILES_SHOWN = 5


class Origin(NamedTuple):
    """A stretch of a finished file that came from one shard."""

    rows: int
    # Hashes of that shard's texts in which no rule found anything.
    cleared: Blob


def write_hashes(store: BlobStore, hashes: set[int]) -> Blob:
    """Stores the hashes of the texts that a shard's redactor found clean, for the second scan."""
    return store.put_bytes(array("Q", hashes).tobytes())


def _read_hashes(blob: Blob) -> Sequence[int]:
    return array("Q", storage.read_bytes(blob.location))


def rescan(
    files: Mapping[str, Blob], origins: Mapping[str, Sequence[Origin]], policy: Policy, runner: Runner
) -> list[Result]:
    """Searches every text that is not known to be clean. Returns the results of the tasks that found something."""
    # The card and the manifest are our own words and checksums, around values that were redacted one by one.
    for_own_words = msgspec.structs.replace(policy, listed=(), users=(), names=(), given=())
    tasks = []
    for path, blob in sorted(files.items()):
        if is_token_stream(path):
            continue
        if is_exported_image(path):
            tasks.append(Task(_scan_image, (path, blob, policy), path, blob.size))
            continue
        if not path.endswith(".parquet"):
            is_export = "/" in path
            tasks.append(Task(_scan_lines, (path, blob, policy if is_export else for_own_words), path, blob.size))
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
    """Yields the files of hashes for the shards that these rows came from."""
    at = 0
    for rows, cleared in origins:
        if at < end and at + rows > start:
            yield cleared
        at += rows


def _scan_group(
    store: BlobStore, path: str, blob: Blob, group: int, first_row: int, cleared: Sequence[Blob], policy: Policy
) -> Result:
    """Searches one row group of a Parquet file."""
    redactor = FullRedactor(policy, known_clean=set[int]().union(*map(_read_hashes, cleared)))
    ledger = Ledger(store, Fate.SECOND_SCAN)
    with shards.open_parquet(blob) as file:
        columns = text_columns(file.schema_arrow)
    for batch in batches(blob, columns, [group]):
        if "images" in columns:
            _check_images(path, batch["images"].flatten().field("bytes").unique().to_pylist(), policy)
        redacted, cells = redact_batch(batch, redactor)
        ledger.note_cells(cells, path, range(first_row, first_row + len(batch)), redacted, published=True)
        first_row += len(batch)
    return ledger.result({}, file=path)


def _scan_image(store: BlobStore, path: str, blob: Blob, policy: Policy) -> Result:
    _check_images(path, [storage.read_bytes(blob.location)], policy)
    return Result()


def _check_images(path: str, images: Sequence[bytes], policy: Policy) -> None:
    """Ends the release unless these images were asked for, and have no metadata."""
    if not all(policy.keep_images and is_bare_image(data) for data in images):
        raise TracemillError(
            f"the second scan found an image in {path} that may not be published. Nothing was written."
        )


def _scan_lines(store: BlobStore, path: str, blob: Blob, policy: Policy) -> Result:
    """Searches a text file line by line."""
    redactor, ledger, first = FullRedactor(policy), Ledger(store, Fate.SECOND_SCAN), 1
    for lines in line_batches(blob):
        ledger.note_lines(lines, redactor.redact(lines), path, first)
        first += len(lines)
    return ledger.result({}, file=path)


def search_foreign_files(public: str, policy: Policy, runner: Runner) -> list[Result]:
    """Returns a result for each file that holds a finding or cannot be searched."""
    folder = storage.absolute(public)
    tasks = [Task(_search_foreign_file, (folder, path, policy), path, size) for path, size in _foreign_files(folder)]
    results = runner.run("search your files", tasks)
    return [result for result in results if "review" in result.files or result.metadata["is_binary"]]


def refusal(public: str, faults: list[Result], review: str) -> str:
    """Returns the message that says which foreign files stop the release, and what to do about them."""
    sentences = []
    if leaking := [fault.metadata["file"] for fault in faults if "review" in fault.files]:
        sentences.append(
            f"{public} holds files of yours with findings: {first_few(leaking, _FILES_SHOWN)}. "
            f"{review} gives the lines. "
            "Edit the files or move them out, or keep a harmless value with --allow."
        )
    if binary := [fault.metadata["file"] for fault in faults if fault.metadata["is_binary"]]:
        sentences.append(
            f"{public} holds files of yours that are not UTF-8 text, and so cannot be searched: "
            f"{first_few(binary, _FILES_SHOWN)}. Move them out. With --keep-images, an image without metadata may stay."
        )
    return " ".join(sentences)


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


def _search_foreign_file(store: BlobStore, folder: str, path: str, policy: Policy) -> Result:
    """Searches a file's name and text. The result's `is_binary` says that it could not be searched."""
    redactor, ledger = FullRedactor(policy), Ledger(store, Fate.IN_USERS_FILE)
    # The file's name is published too, and counts as its line 0.
    for change in redactor.redact([path]).values():
        ledger.note(change.findings, file=path, line=0)
    try:
        first = 1
        for lines in _decoded_lines(f"{folder}/{path}"):
            # A line may be JSON, and a private key or a table takes several lines.
            whole = "".join(lines)
            changes = redactor.redact([*lines, whole])
            ledger.note_lines(lines, changes, path, first)
            noted = {finding.value for line in changes.keys() & lines for finding in changes[line].findings}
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


def _decoded_lines(location: str) -> Iterator[list[str]]:
    """Yields the lines of a file in batches. Raises `UnicodeError` if the file is not text."""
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
