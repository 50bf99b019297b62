"""`gzip -k` and `zstd` leave the original beside its copy. Reading both would count every record twice."""

from collections.abc import Iterator, Sequence

from tracemill.errors import BadRecord
from tracemill.reading.files import BLOCK, SourceFile

COMPRESSED_COPY = "a compressed copy of the file beside it"


def compressed_copies(files: Sequence[SourceFile]) -> Iterator[SourceFile]:
    """Each recognised file that holds nothing but the start, or all, of an earlier one with the same `name`."""
    first: dict[tuple[str, str], SourceFile] = {}
    for file in files:
        if file.format:
            original = first.setdefault((file.folder, file.name), file)
            if original is not file and _is_start_of(file, original):
                yield file


def _is_start_of(copy: SourceFile, original: SourceFile) -> bool:
    try:
        with copy.open() as copied, original.open() as source:
            while block := copied.read(BLOCK):
                if block != source.read(len(block)):
                    return False
    except BadRecord:
        return False
    return True
