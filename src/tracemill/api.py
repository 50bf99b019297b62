"""The functions that `tracemill` itself offers."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

from tracemill.dataset import Dataset
from tracemill.errors import UsageError
from tracemill.options import make_options, merge_options
from tracemill.pipeline.build import run_build
from tracemill.release.options import take_release_options
from tracemill.release.places import prepare
from tracemill.release.run import run_release

StrPath = str | os.PathLike[str]


def build(
    sources: StrPath | Iterable[StrPath] | None = None,
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    **options: Any,
) -> Dataset:
    """Build a dataset as `build-dataset` does, and open it.

    Each flag is a keyword, as in `views=["sft"]` or `min_reward=0.5`. `config` names a TOML recipe, which the other
    arguments override. Raises `TracemillError`. What the command would warn about goes to `warnings.warn`.

    With `release="public", license="mit"` it also writes a release. What it opens is still the build.
    """
    values = merge_options(config, {"sources": sources, "out": out, **options})
    found, folder = values.pop("sources", []), values.pop("out", None)
    if not folder:
        raise UsageError("no output folder given. Pass `out`, or set it in the recipe.")
    wanted_release = take_release_options(values)
    build_options = make_options(values)
    if wanted_release:
        prepare(folder, *wanted_release)
    for warning in run_build(found, folder, build_options).warnings:
        warnings.warn(warning, stacklevel=2)
    for warning in run_release(folder, *wanted_release).warnings if wanted_release else ():
        warnings.warn(warning, stacklevel=2)
    return Dataset(folder)


def open(out: StrPath) -> Dataset:
    """Open a built or released folder, local or on S3."""
    return Dataset(out)
