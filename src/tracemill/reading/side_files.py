"""Files that an option names, such as scores and benchmarks. Unlike in logs, one bad record fails the build."""

import csv
import io
from collections.abc import Iterable, Iterator
from typing import Any

from tracemill import storage
from tracemill.errors import BadRecord, TracemillError
from tracemill.model.jsontext import LFS_OPENING, LFS_POINTER, loads
from tracemill.reading import framing
from tracemill.reading.decoding import NotUtf8, decode
from tracemill.reading.files import SourceFile

_LIMIT = 2**30

# Each row with its line.
Rows = Iterator[tuple[int, Any]]


class SideFile:
    def __init__(self, location: str, flag: str) -> None:
        location, self._flag = storage.absolute(location), flag
        if storage.backend(location).is_folder(location):
            raise TracemillError(f"{location} is a folder. Give {flag} once for each file in it.")
        if (stat := storage.stat(location)) is None:
            raise TracemillError(f"{location}: no such file. Check {flag}.")
        self.file = SourceFile(location, location, *stat)
        self.first_line = next(framing.lines(self.file, _LIMIT), framing.Frame(1, b"")).raw
        if self.first_line.startswith(LFS_OPENING.encode()):
            raise TracemillError(f"{location} is {LFS_POINTER}.")

    def bad(self, line: int | None, cause: object) -> TracemillError:
        place = self.file.path + (f", line {line}" if line else "")
        if isinstance(cause, NotUtf8):
            return TracemillError(f"{place}: {cause}, and give it to {self._flag} again.")
        return TracemillError(f"{place}: {cause}. Mend the file given to {self._flag}.")

    def content(self) -> str:
        line, raw, fault = framing.document(self.file, _LIMIT)
        if fault:
            raise self.bad(line + raw.count(b"\n"), fault)
        try:
            return decode(raw)
        except NotUtf8 as error:
            raise self.bad(error.line, error) from None

    def lines(self) -> list[str]:
        """Each with its line end, which is always a line feed."""
        return io.StringIO(self.content(), newline=None).readlines()

    def json_lines(self) -> Rows:
        for line, raw, fault in framing.lines(self.file, _LIMIT):
            try:
                if fault:
                    raise BadRecord(fault)
                yield line, loads(decode(raw))
            except BadRecord as error:
                raise self.bad(line, error) from None

    def csv_rows(self, lines: Iterable[str], first: int = 1, **dialect: Any) -> Rows:
        """The rows that hold anything. A quoted cell may run over several lines."""
        csv.field_size_limit(_LIMIT)
        reader, line = csv.reader(lines, strict=True, **dialect), first
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = first + reader.line_num
        except csv.Error as error:
            raise self.bad(line, f"a cell is wrongly quoted, so this is not valid CSV ({error})") from None
