"""What `tracemill release` and `build-dataset --release` share: the flags, and the report at the end."""

import time
from typing import Annotated

from tracemill.cli.console import progress_bar, say, warn
from tracemill.cli.flags import value
from tracemill.engine.executors.worker import keep_pandas_out
from tracemill.release.options import PUBLISHABLE_TABLES, SWITCHES, ReleaseOptions

# fmt: off
License = Annotated[str | None, value("--license", "ID", "The release's licence, such as mit, apache-2.0 or cc-by-4.0.")]
Name = Annotated[str | None, value("--name", "TEXT", "The title of the release's card. Default: its folder's name.")]
Tables = Annotated[list[str] | None, value("--table", "NAME", f"Repeatable. Also release this table: {', '.join(PUBLISHABLE_TABLES)}.")]
Redact = Annotated[list[str] | None, value("--redact", "TEXT", "Repeatable. Also redact this text, in any case.")]
RedactFile = Annotated[list[str] | None, value("--redact-file", "FILE", "Repeatable. As --redact, for each line of the file.")]
Allow = Annotated[list[str] | None, value("--allow", "TEXT", "Repeatable. Do not redact a finding that is exactly this.")]
NoRedact = Annotated[list[str] | None, value("--no-redact", "|".join(SWITCHES), "Repeatable. Do not redact this kind.")]
Review = Annotated[str | None, value("--review", "FILE", "The private list of findings. Default: PUBLIC.review.jsonl.")]
KeyFile = Annotated[str | None, value("--key-file", "FILE", "The private key of the placeholders. Default: ~/.config/tracemill/release.key.")]
# fmt: on


def release_and_report(out: str, public: str | None, options: ReleaseOptions) -> None:
    keep_pandas_out()
    from tracemill.release.run import run_release

    began = time.monotonic()
    with progress_bar() as progress:
        outcome = run_release(out, public, options, progress)
    warn(outcome.warnings)
    manifest = outcome.manifest
    counts = {kind: manifest["counts"]["redactions"][kind] for kind in manifest["redaction"]["kinds"]}
    kinds = ", ".join(f"{kind} {n['values']:,} in {n['places']:,} places" for kind, n in counts.items())
    views = ", ".join(f"{view} {sum(entry['rows'].values()):,}" for view, entry in manifest["views"].items())
    say(f"Redacted {kinds or 'nothing: every kind is switched off'}")
    say(f"Kept     {views or 'no views'}")
    say(f"Review   {outcome.review} lists {outcome.findings:,} findings; keep it private")
    if options.dry_run:
        say("This was a dry run; nothing else was written.")
    else:
        say(f"Released {public} in {time.monotonic() - began:.1f} s")
