"""The options of a release. After changing one, run `make schemas`."""

import re
from typing import Annotated as Option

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
    """Where a build has an option of the same name, its release runs with that value."""

    license: Option[str | None, Flag(RELEASE, "ID", "The release's licence, such as mit, apache-2.0 or cc-by-4.0.", parse=str.lower)] = None
    name: Option[str | None, Flag(RELEASE, "TEXT", "The title of the release's card. Default: its folder's name.")] = None
    tables: Option[Names, Flag(RELEASE, "NAME", f"Also release this table: {', '.join(PUBLISHABLE_TABLES)}.", alias="table")] = ()
    redact: Option[Names, Flag(RELEASE, "TEXT", "Also redact this text, in any case.")] = ()
    redact_file: Option[Names, Flag(RELEASE, "FILE", "As --redact, for each line of the file.", path=True)] = ()
    secrets_from: Option[Names, Flag(RELEASE, "FILE", "Redact the values of this .env file wherever they stand.", path=True)] = ()
    also_redact: Option[Names, Flag(RELEASE, "KIND", "Also redact this kind: names, of people, which a local model finds.")] = ()
    names_model: Option[str, Flag(RELEASE, "NAME_OR_FOLDER", "The model that finds names.")] = "dslim/bert-base-NER"
    allow: Option[Names, Flag(RELEASE, "TEXT", "Do not redact a finding that is exactly this.")] = ()
    no_redact: Option[Names, Flag(RELEASE, "KIND", f"Do not redact this kind: {', '.join(SWITCHES)}. With tokens, token ids are judged by the logged text alone.")] = ()
    keep_images: Option[bool, Flag(RELEASE, "", "Publish the pixels of images, which nothing searches, and the replies behind them.")] = False
    review: Option[str | None, Flag(RELEASE, "FILE", "The private list of findings. Default: PUBLIC.review.jsonl.", path=True)] = None
    key_file: Option[str | None, Flag(RELEASE, "FILE", "The private key of the stand-ins and placeholders. Default: ~/.config/tracemill/release.key.", path=True)] = None
    dry_run: Option[bool, Flag(RELEASE, "", "Sum up what would be redacted and what would not, and write only the review file.")] = False
    tokenizer: Option[str | None, Flag(RELEASE, "NAME_OR_FOLDER", "The tokenizer that decodes recorded token ids, so that they can be searched and published. Default: the build's.")] = None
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
