"""Reads what the user names for redaction: lists of strings, and the values of .env files."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from tracemill.errors import TracemillError, UsageError, require_extra
from tracemill.options.release import ReleaseOptions
from tracemill.reading.files import NotUtf8, decode
from tracemill.release.redaction.folding import folded
from tracemill.release.redaction.validators import NO_VALUE

_SHORTEST_LISTED = 3
_LINES_SHOWN = 20
# As a line of CSV, JSON or YAML, or a word processor, leaves an entry.
_QUOTED = re.compile(r"""(?:- )?["'`“”„‘’«「](.*)["'`“”‘’»」][,;]*|(.*?)[,;]*""", re.DOTALL)
_CREDENTIAL = re.compile(r"(?i)pass|pwd?(?![a-z])|secret|token(?!s|iz)|key|credential|salt|(?<![a-z])pin(?![a-z])")
_SETTINGS = frozenset(
    "true false none null enabled disabled localhost development production staging testing debug info warning error "
    "critical verbose default postgres postgresql root admin test".split()
).union(NO_VALUE)
# A number, an address of this machine, or a reference to another variable.
_NO_SECRET = re.compile(r"-?[\d.]+|(?:\w+://)?(?:localhost|127\.0\.0\.1|0\.0\.0\.0)(?::\d+)?/?|\$\{\w+\}|\$[A-Z_]+")


class Entry(NamedTuple):
    """A listed string, and the place where the user listed it."""

    text: str
    # None for one given with `--redact`.
    file: str | None = None
    line: int = 0


def listed_entries(options: ReleaseOptions) -> list[Entry]:
    """Returns the strings of `--redact` and `--redact-file`. Raises if a file is empty or an entry too short."""
    typed = [Entry(text) for text in options.redact]
    for path in options.redact_file:
        lines = enumerate(_read(path, "--redact-file"), 1)
        listed = [Entry(line, path, number) for number, line in lines if folded(line).strip(" ,;")]
        if not listed:
            raise TracemillError(f"{path} lists nothing to redact. Give each entry a line, or leave out --redact-file.")
        typed += listed
    entries = [entry._replace(text=_unquoted(entry.text)) for entry in typed]
    for text, file, line in entries:
        visible = folded(text).strip()
        if len(visible) < _SHORTEST_LISTED and visible.isascii():
            place = f"{file}, line {line}" if file else "--redact"
            raise UsageError(f"{place}: {text!r} would match inside most words. List at least 3 characters.")
    return entries


def unmatched_warnings(entries: Sequence[Entry], matched: Collection[str]) -> list[str]:
    """Returns warnings for the entries that occur nowhere. `matched` holds those that do, folded."""
    warnings = []
    lines_by_file = defaultdict(list)
    for entry in entries:
        if folded(entry.text) in matched:
            continue
        if entry.file:
            lines_by_file[entry.file].append(str(entry.line))
        else:
            warnings.append(f"--redact {entry.text!r} matched nothing. Check its spelling.")
    for file, lines in lines_by_file.items():
        place = f"{file}, {'lines' if len(lines) > 1 else 'line'} {first_few(lines, _LINES_SHOWN)}"
        warnings.append(f"{place}: matched nothing. Check the spelling, and give each entry a line.")
    return warnings


def env_secrets(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the values of these .env files in every spelling, and warnings for those that were passed over."""
    secrets: set[str] = set()
    warnings = []
    for path in paths:
        settings = list(_settings(path))
        for line, name, value in settings:
            if not _is_trivial(name, value):
                secrets.update(_spellings(value))
            elif re.search("(?i)(?:password|secret|token|key)$", name) and not value.startswith("$"):
                warnings.append(f"{path}, line {line}: the value of {name} is too short or common to redact everywhere")
        if all(_is_trivial(name, value) for _, name, value in settings):
            warnings.append(f"{path} holds no value to redact. Check --secrets-from.")
    return sorted(secrets), warnings


def _read(path: str, flag: str) -> io.StringIO:
    """Returns the text of a file. It reads the file once, so that it may be a pipe."""
    try:
        return io.StringIO(decode(Path(path).expanduser().read_bytes()), newline=None)
    except OSError as error:
        raise TracemillError(f"{path}: cannot read it: {error.strerror}. Check {flag}.") from None
    except NotUtf8 as error:
        raise TracemillError(f"{path}, line {error.line}: {error}, and give it to {flag} again.") from None


def _unquoted(text: str) -> str:
    """Returns an entry without the quotes around it or a comma after it."""
    entry = _QUOTED.fullmatch(text.strip().strip("\ufeff\u200b"))
    assert entry
    return (entry[2] if entry[1] is None else entry[1].replace('""', '"')).strip()


def _settings(path: str) -> Iterator[tuple[int, str, str]]:
    """Yields the line, name and value of each variable in a .env file."""
    require_extra("dotenv", "release", "--secrets-from")
    from dotenv.parser import parse_stream

    for name, value, (text, line), failed in parse_stream(_read(path, "--secrets-from")):
        # The parser counts the blank lines above a setting as its start.
        line += text[: len(text) - len(text.lstrip())].count("\n")
        if failed or (name and value is None and not re.fullmatch("[A-Z][A-Z0-9_]*", name)):
            raise TracemillError(f"{path}, line {line}: not NAME=VALUE. Mend the file given to --secrets-from.")
        if name and value and value.strip():
            yield line, name, value.strip()


def _is_trivial(name: str, value: str) -> bool:
    """Tells whether a value is too short or common to redact everywhere. 481516 is a setting, unless it is a PIN."""
    if value.lower() in _SETTINGS:
        return True
    if _CREDENTIAL.search(name):
        if value.isdigit():
            return len(value) < 6
        return len(value) < 4 or bool(_NO_SECRET.fullmatch(value))
    if value.isdigit():
        return len(value) < 10
    return len(value) < 8 or bool(_NO_SECRET.fullmatch(value))


def _spellings(value: str) -> set[str]:
    """Returns the forms in which logs show a value: as it is, in a URL or a literal, line by line, or its password
    alone.
    """
    lines = {line for line in value.splitlines() if len(line) >= 16 and not line.startswith("-----")}
    inner = {part for found in re.findall(r"://[^/:@]*:(.{4,})@", value) for part in (found, unquote(found))}
    return {value, quote(value, safe=""), json.dumps(value)[1:-1], *lines, *(inner - _SETTINGS)}


def first_few(items: Sequence[str], shown: int) -> str:
    """Spells a list for a message, as in `a, b and 7 more`."""
    more = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more
