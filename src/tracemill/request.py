"""What a user asks a build to do, checked before any work starts."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tracemill.errors import UsageError
from tracemill.options import Options, make_options, merge_options
from tracemill.release.options import ReleaseOptions, take_release_options
from tracemill.release.preflight import prepare


class Request(NamedTuple):
    sources: list[str]
    out: str
    options: Options
    # The public folder and its options, if the build is to be released.
    release: tuple[str, ReleaseOptions] | None


def read_request(recipe: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Request:
    """`given` holds flags or keywords, which override the recipe."""
    values = merge_options(recipe, given)
    sources, out = values.pop("sources", []), values.pop("out", None)
    if not out:
        raise UsageError("no output folder given. Name one with -o OUT, or as `out` in a recipe or in Python.")
    if out == "-":
        raise UsageError("-o needs a folder. To print one export, use: tracemill export OUT NAME -o -")
    release = take_release_options(values)
    options = make_options(values)
    if release:
        prepare(out, *release)
    return Request(sources, out, options, release)
