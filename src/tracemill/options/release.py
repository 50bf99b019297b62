"""The options of a release. After changing one, run `make schemas`."""

import re
from pathlib import Path
from typing import Annotated as Option

import msgspec

from tracemill.errors import TracemillError, UsageError, unknown_name
from tracemill.options.building import RELEASE, RUN, Names
from tracemill.options.flag import Count, Flag

# What `--no-redact` takes, and the kind of finding that each switches off.
SWITCHES = {"secrets": "secret", "emails": "email", "users": "user"}
PUBLISHABLE_TABLES = ("runs", "ideas", "episodes", "traces", "messages", "calls", "timings")

_SHORTEST_LISTED = 3


# fmt: off
class ReleaseOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Where a build has an option of the same name, its release runs with that value."""

    license: Option[str | None, Flag(RELEASE, "ID", "The release's licence, such as mit, apache-2.0 or cc-by-4.0.", parse=str.lower)] = None
    name: Option[str | None, Flag(RELEASE, "TEXT", "The title of the release's card. Default: its folder's name.")] = None
    tables: Option[Names, Flag(RELEASE, "NAME", f"Also release this table: {', '.join(PUBLISHABLE_TABLES)}.", alias="table")] = ()
    redact: Option[Names, Flag(RELEASE, "TEXT", "Also redact this text, in any case.")] = ()
    redact_file: Option[Names, Flag(RELEASE, "FILE", "As --redact, for each line of the file.", path=True)] = ()
    allow: Option[Names, Flag(RELEASE, "TEXT", "Do not redact a finding that is exactly this.")] = ()
    no_redact: Option[Names, Flag(RELEASE, "|".join(SWITCHES), "Do not redact this kind.")] = ()
    review: Option[str | None, Flag(RELEASE, "FILE", "The private list of findings. Default: PUBLIC.review.jsonl.", path=True)] = None
    key_file: Option[str | None, Flag(RELEASE, "FILE", "The private key of the placeholders. Default: ~/.config/tracemill/release.key.", path=True)] = None
    dry_run: Option[bool, Flag(RELEASE, "", "Write only the review file of the release.")] = False
    tokenizer: Option[str | None, Flag(RELEASE, "NAME_OR_FOLDER", "The build's tokenizer, if it has moved.")] = None
    chat_template: Option[str | None, Flag(RELEASE, "FILE", "The build's template, if it has moved.", path=True)] = None
    workers: Option[Count | None, Flag(RUN, "N", "Default: the usable cores.")] = None
    ray: Option[str | None, Flag(RUN, "ADDRESS", "Run the tasks on this existing Ray cluster.")] = None
    # fmt: on

    def __post_init__(self) -> None:
        if self.license is None and not self.dry_run:
            raise UsageError("a release needs --license ID, such as mit, apache-2.0, cc-by-4.0 or other")
        if self.license is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+_-]*", self.license):
            raise UsageError(f"--license {self.license!r} is no licence id. Use one such as mit or apache-2.0")
        for table in self.tables:
            if table in ("events", "rejects"):
                raise UsageError(f"--table {table}: raw events and rejects are never published")
            if table not in PUBLISHABLE_TABLES:
                raise unknown_name("table", table, PUBLISHABLE_TABLES)
        for switch in self.no_redact:
            if switch not in SWITCHES:
                raise unknown_name("kind", switch, SWITCHES)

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
