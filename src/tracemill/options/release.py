"""Declares the options of a release. After changing one, run `make schemas`."""

import re
from typing import Annotated

import msgspec

from tracemill.errors import UsageError, unknown_name
from tracemill.options.building import RELEASE, RUN, Names
from tracemill.options.parsing import Count, Flag

# What `--no-redact` and `--also-redact` take, and the kind of finding that each stands for.
SWITCHES = {
    "secrets": "secret",
    "emails": "email",
    "users": "user",
    "phones": "phone",
    "ips": "ip",
    "financial": "financial",
    "names": "name",
}
# These need a model, so they are sought only with `--also-redact`.
_ON_REQUEST = ("names",)
PUBLISHABLE_TABLES = ("runs", "ideas", "episodes", "traces", "messages", "calls", "timings")


# fmt: off
class ReleaseOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The checked options of a release. With `--release`, those that a build also has take the build's values."""

    license: Annotated[str | None, Flag(RELEASE, "ID", parse=str.lower, help=(
        "Publish under this licence, such as mit, apache-2.0 or cc-by-4.0. Only a dry run can do without one."
    ))] = None
    name: Annotated[str | None, Flag(RELEASE, "TEXT", help=(
        "Use this title for the release's card. The default is the name of its folder."
    ))] = None
    tables: Annotated[Names, Flag(RELEASE, "NAME", alias="table", help=(
        f"Also release this table: {', '.join(PUBLISHABLE_TABLES)}."
    ))] = ()
    redact: Annotated[Names, Flag(RELEASE, "TEXT", help=(
        "Also redact this text, in upper or lower case."
    ))] = ()
    redact_file: Annotated[Names, Flag(RELEASE, "FILE", path=True, help=(
        "Also redact each line of this file, as --redact does."
    ))] = ()
    secrets_from: Annotated[Names, Flag(RELEASE, "FILE", path=True, help=(
        "Redact the values in this .env file wherever they occur."
    ))] = ()
    also_redact: Annotated[Names, Flag(RELEASE, "KIND", help=(
        "Also redact this kind of finding. With 'names', a local model finds people's names."
    ))] = ()
    names_model: Annotated[str, Flag(RELEASE, "NAME_OR_FOLDER", advanced=True, help=(
        "Find people's names with this model."
    ))] = "dslim/bert-base-NER"
    allow: Annotated[Names, Flag(RELEASE, "TEXT", help=(
        "Do not redact a finding that is exactly this text."
    ))] = ()
    no_redact: Annotated[Names, Flag(RELEASE, "KIND", help=(
        f"Do not redact this kind of finding: {', '.join(SWITCHES)}. With --no-redact tokens, token ids are judged by "
        "the logged text alone."
    ))] = ()
    keep_images: Annotated[bool, Flag(RELEASE, "", help=(
        "Publish images, and the replies that follow them. Their pixels are not searched for anything private."
    ))] = False
    review: Annotated[str | None, Flag(RELEASE, "FILE", path=True, help=(
        "Write the private list of findings to this file. The default is PUBLIC.review.jsonl."
    ))] = None
    key_file: Annotated[str | None, Flag(RELEASE, "FILE", path=True, advanced=True, help=(
        "Derive stand-ins and placeholders from the private key in this file. The default is "
        "~/.config/tracemill/release.key."
    ))] = None
    dry_run: Annotated[bool, Flag(RELEASE, "", help=(
        "Show what would be redacted and what would be left, and write only the review file."
    ))] = False
    tokenizer: Annotated[str | None, Flag(RELEASE, "NAME_OR_FOLDER", help=(
        "Decode recorded token ids with this tokenizer, so that they can be searched and published. The default is "
        "the build's tokenizer."
    ))] = None
    chat_template: Annotated[str | None, Flag(RELEASE, "FILE", path=True, advanced=True, help=(
        "Read the build's chat template from this file, if it has moved."
    ))] = None
    workers: Annotated[Count | None, Flag(RUN, "N", help=(
        "Run this many worker processes. The default is one for each usable core."
    ))] = None
    ray: Annotated[str | None, Flag(RUN, "ADDRESS", help=(
        "Run the tasks on this existing Ray cluster."
    ))] = None
    # fmt: on

    def __post_init__(self) -> None:
        """Checks the rules that a field's type cannot express. Raises `UsageError`."""
        if self.license is None and not self.dry_run:
            raise UsageError("a release needs --license ID, such as mit, apache-2.0, cc-by-4.0 or other")
        if self.license is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+_-]*", self.license):
            raise UsageError(f"--license {self.license!r} is no licence id. Use one such as mit or apache-2.0")
        for table in self.tables:
            if table in ("events", "rejects"):
                raise UsageError(f"--table {table}: raw events and rejects are never published")
            if table not in PUBLISHABLE_TABLES:
                raise unknown_name("table", table, PUBLISHABLE_TABLES)
        for given, known in ((self.no_redact, [*SWITCHES, "tokens"]), (self.also_redact, [*SWITCHES])):
            for switch in given:
                if switch not in known:
                    raise unknown_name("kind", switch, known)

    @property
    def kinds(self) -> frozenset[str]:
        """Returns the kinds of finding to seek."""
        wanted = (SWITCHES.keys() - _ON_REQUEST).union(self.also_redact).difference(self.no_redact)
        return frozenset(SWITCHES[switch] for switch in wanted)

    @property
    def decodes_tokens(self) -> bool:
        """Says whether recorded token ids must be decoded and searched before they are published."""
        return "tokens" not in self.no_redact
