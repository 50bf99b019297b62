"""`tracemill release`, which `build-dataset --release` also runs."""

import time
from typing import Annotated, Any

from tracemill.cli.console import progress_bar, say, warn
from tracemill.cli.flags import value, with_flags
from tracemill.cli.folder import Folder
from tracemill.engine.executors.worker import keep_pandas_out
from tracemill.options.building import RELEASE
from tracemill.options.flag import declared
from tracemill.options.parsing import parse_options
from tracemill.options.release import ReleaseOptions


@with_flags(declared(ReleaseOptions))
def release(
    out: Folder,
    public: Annotated[str | None, value("--out -o", "PUBLIC", "The folder to write.", RELEASE)] = None,
    **given: Any,
) -> None:
    """Write a redacted copy of a built folder, ready to publish."""
    release_and_report(out, public, parse_options(ReleaseOptions, given))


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
