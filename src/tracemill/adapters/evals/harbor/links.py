"""The files that a trajectory names: its continuation and its subagents.

Files are grouped on every rebuild, but recognised once. So the names are found on recognition and kept in the kind.
"""

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress

from tracemill.errors import BadRecord
from tracemill.model.jsontext import loads
from tracemill.reading.files import BLOCK, SourceFile
from tracemill.reading.listing import Listing

_KIND = "trajectory"
_LINK = re.compile(rb'"(?:trajectory_path|continued_trajectory_ref)"\s*:\s*("(?:[^"\\]|\\.){1,1024}")')
_OVERLAP = 4096


def kind_with_links(file: SourceFile) -> str:
    """`trajectory`, then one line for each path named."""
    names: dict[str, None] = {}
    with suppress(BadRecord), file.open() as stream:
        text = b""
        while block := stream.read(BLOCK):
            text = text[-_OVERLAP:] + block
            if b"trajectory_" in text:
                names.update(dict.fromkeys(map(loads, _LINK.findall(text))))
    return "\n".join([_KIND, *names])


def is_trajectory(file: SourceFile) -> bool:
    return file.format == "atif" and (file.kind or "").startswith(_KIND)


def linked_to(file: SourceFile, listing: Listing) -> list[SourceFile]:
    """A file that was not among the sources, or is too damaged to recognise, is searched here."""
    names = (file.kind or kind_with_links(file)).split("\n")[1:]
    found = (listing.find_named_in_log(file.folder, name) for name in names)
    return [other for other in found if other and (other.format is None or is_trajectory(other))]


def with_linked(files: Iterable[SourceFile], listing: Listing, taken: set[str]) -> list[SourceFile]:
    """These files and all that they lead to, less those in `taken`, to which they are added."""
    found, waiting = [], list(files)
    for file in waiting:
        if file.path not in taken:
            taken.add(file.path)
            found.append(file)
            waiting += linked_to(file, listing)
    return found


def address(file: SourceFile, named: str | None = None) -> str:
    """What links call the file, or the one that it names, whether or not it was compressed since."""
    return posixpath.normpath(posixpath.join(file.folder, re.sub(r"\.(gz|zst|zstd)$", "", named or file.name)))
