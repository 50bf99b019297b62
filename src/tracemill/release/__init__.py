"""Makes a redacted folder, ready to publish, from a built one.

Start at `run.py`. It checks the request with `preflight.py` and runs the stages of `stages.py`, which names the other
files in the order that they are used. `rewrite/` takes findings out of shards and exports, and `redaction/` finds and
replaces them in text.
"""

import os
import warnings
from typing import TYPE_CHECKING, Unpack

from tracemill.engine.executors.after_fork import run_unforked
from tracemill.options.parsing import parse_options
from tracemill.options.release import ReleaseOptions

if TYPE_CHECKING:
    from tracemill.options.keywords import ReleaseKeywords
    from tracemill.release.run import Outcome

__all__ = ["release"]


def release(
    out: str | os.PathLike[str], public: str | os.PathLike[str] | None = None, **options: "Unpack[ReleaseKeywords]"
) -> "Outcome":
    """Releases the built folder `out` to `public`, as `tracemill release` does.

    Each flag is a keyword, as in `license="mit"` or `redact=["Acme"]`. Raises `TracemillError`. What the command would
    warn about goes to `warnings.warn`.
    """
    from tracemill.release.run import run_release

    checked = parse_options(ReleaseOptions, options)
    target = None if public is None else os.fspath(public)
    outcome = run_unforked(str(out), run_release, os.fspath(out), target, checked)
    for warning in outcome.warnings:
        warnings.warn(warning, stacklevel=2)
    return outcome
