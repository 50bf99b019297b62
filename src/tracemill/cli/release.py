"""`tracemill release`, which `build-dataset --release` also runs."""

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from tracemill.cli.console import progress_bar, say, show, warn
from tracemill.cli.flags import flag, with_flags
from tracemill.cli.folder import Folder
from tracemill.engine.executors.worker import keep_pandas_out
from tracemill.model.numbers import counted
from tracemill.options.building import RELEASE
from tracemill.options.parsing import declared, parse_options
from tracemill.options.release import ReleaseOptions

if TYPE_CHECKING:
    from tracemill.release.run import Outcome

_LEFTOVERS_SHOWN = 20
_LONGEST_LEFTOVER = 64


@with_flags(declared(ReleaseOptions))
def release(
    out: Folder,
    public: Annotated[str | None, flag("--out -o", "PUBLIC", "Write the release to this folder.", RELEASE)] = None,
    **given: Any,
) -> None:
    """Checks the flags and releases the folder."""
    # A release makes thousands of short calls, and a second thread would only spin between them.
    os.environ.setdefault("POLARS_MAX_THREADS", "1")
    release_and_report(out, public, parse_options(ReleaseOptions, given))


def release_and_report(out: str, public: str | None, options: ReleaseOptions) -> None:
    """Runs a release, and prints what it redacted and what it kept."""
    keep_pandas_out()
    from tracemill.release.run import run_release

    began = time.monotonic()
    with progress_bar() as progress:
        outcome = run_release(out, public, options, progress)
    if options.dry_run:
        _show_review(outcome)
    warn(outcome.warnings)
    manifest = outcome.manifest
    counts = {kind: manifest["counts"]["redactions"][kind] for kind in manifest["redaction"]["kinds"]}
    found = [f"{kind} {n['values']:,} in {counted(n['places'], 'place')}" for kind, n in counts.items() if n["places"]]
    nothing = "nothing" if counts else "nothing: every kind is switched off"
    views = ", ".join(f"{view} {sum(entry['rows'].values()):,}" for view, entry in manifest["views"].items())
    say(f"Redacted {', '.join(found) or nothing}")
    say(f"Kept     {views or 'no views'}")
    say(f"Review   {outcome.review} lists {outcome.findings:,} findings; keep it private")
    if options.dry_run:
        say("This was a dry run; nothing else was written.")
    else:
        say(f"Released {public} in {time.monotonic() - began:.1f} s")


def _show_review(outcome: "Outcome") -> None:
    """Prints the result of a dry run: the findings by rule, and the suspicious strings that would be left."""
    from tracemill.release.review import count_by_rule

    rules = [
        (kind, rule, f"{values:,}", f"{places:,}", ", ".join(examples))
        for kind, rule, values, places, examples in count_by_rule(outcome.review)
    ]
    if rules:
        _show_table([("Kind", "Rule", "Values", "Places", "Examples"), *rules])
    if not outcome.leftovers:
        show("No random-looking string would be left.\n")
        return
    show("Random-looking strings that would be published, most suspicious first. To redact one, add --redact TEXT.")
    rows = [(_shortened(value), before) for _, value, before in outcome.leftovers[:_LEFTOVERS_SHOWN]]
    more = [("and others, less suspicious", "")] if len(outcome.leftovers) > len(rows) else []
    _show_table([("String", "Stands after"), *rows, *more])


def _shortened(value: str) -> str:
    return value if len(value) <= _LONGEST_LEFTOVER else f"{value[: _LONGEST_LEFTOVER - 3]}..."


def _show_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    show("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))
