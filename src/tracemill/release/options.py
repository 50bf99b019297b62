"""The options of a release, as the command line, a recipe and Python all give them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from tracemill.errors import TracemillError, UsageError, unknown_name
from tracemill.options import Count, plain_value, refused_option

# What `--no-redact` takes, and the kind of finding that each switches off.
SWITCHES = {"secrets": "secret", "emails": "email", "users": "user"}
PUBLISHABLE_TABLES = ("runs", "ideas", "episodes", "traces", "messages", "calls", "timings")

_REPEATABLE = ("tables", "redact", "redact_file", "allow", "no_redact")
# A build has these too, and its release runs with the same values.
_SHARED = ("workers", "ray", "tokenizer", "chat_template")
_SHORTEST_LISTED = 3


class ReleaseOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Each field is the flag of the same name; docs/release.md describes them."""

    license: str | None = None
    name: str | None = None
    tables: tuple[str, ...] = ()
    redact: tuple[str, ...] = ()
    redact_file: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    no_redact: tuple[str, ...] = ()
    review: str | None = None
    key_file: str | None = None
    dry_run: bool = False
    tokenizer: str | None = None
    chat_template: str | None = None
    workers: Count | None = None
    ray: str | None = None

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset(kind for switch, kind in SWITCHES.items() if switch not in self.no_redact)

    def listed_strings(self) -> list[str]:
        places = dict.fromkeys(self.redact, "--redact")
        for path in self.redact_file:
            try:
                lines = Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")
            except (OSError, ValueError) as error:
                raise TracemillError(f"{path}: cannot read it as UTF-8 text: {error}. Check --redact-file.") from None
            places |= {line.strip(): f"{path}, line {at}" for at, line in enumerate(lines, 1) if line.strip()}
        for text, place in places.items():
            if len(text.strip()) < _SHORTEST_LISTED and text.isascii():
                raise UsageError(f"{place}: {text!r} would match inside most words. List at least 3 characters.")
        return sorted(places)


def make_release_options(values: Mapping[str, Any]) -> ReleaseOptions:
    """Check loosely spelled values. `None` means that an option was not given."""
    given: dict[str, Any] = {}
    for spelling, value in values.items():
        if (name := _field(spelling)) not in ReleaseOptions.__struct_fields__:
            raise unknown_name("option", name, ReleaseOptions.__struct_fields__)
        if name == "license" and isinstance(value, str):
            given[name] = value.lower()
        elif value is not None:
            given[name] = plain_value(value, name in _REPEATABLE)
    try:
        options = msgspec.convert(given, ReleaseOptions)
    except msgspec.ValidationError as error:
        name, cause = refused_option(error)
        raise UsageError(f"{_flag(name)}: {cause}") from None
    _check(options)
    return options


def take_release_options(values: dict[str, Any]) -> tuple[str, ReleaseOptions] | None:
    """Remove from a build's values those of its release. Gives the public folder and the options, if there is one."""
    public = values.pop("release", None)
    own = [key for key in values if _field(key) in ReleaseOptions.__struct_fields__ and key not in _SHARED]
    given = {key: values.pop(key) for key in own}
    if public is None and given:
        raise UsageError(f"{_flag(own[0])} is an option of the release. Add --release PUBLIC.")
    if public is None:
        return None
    if not isinstance(public, str) or not public:
        raise UsageError(f"--release cannot be {public!r}: it names the folder to write")
    return public, make_release_options(given | {key: values.get(key) for key in _SHARED})


def _field(spelling: str) -> str:
    return "tables" if spelling == "table" else spelling.replace("-", "_")


def _flag(name: str) -> str:
    return "--table" if name == "tables" else "--" + name.replace("_", "-")


def _check(options: ReleaseOptions) -> None:
    if options.license is None and not options.dry_run:
        raise UsageError("a release needs --license ID, such as mit, apache-2.0, cc-by-4.0 or other")
    if options.license is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+_-]*", options.license):
        raise UsageError(f"--license {options.license!r} is no licence id. Use one such as mit or apache-2.0")
    for table in options.tables:
        if table in ("events", "rejects"):
            raise UsageError(f"--table {table}: raw events and rejects are never published")
        if table not in PUBLISHABLE_TABLES:
            raise unknown_name("table", table, PUBLISHABLE_TABLES)
    for switch in options.no_redact:
        if switch not in SWITCHES:
            raise unknown_name("kind", switch, SWITCHES)
