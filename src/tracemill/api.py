"""The functions that `tracemill` itself offers."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Unpack

from tracemill.engine.executors.after_fork import run_unforked
from tracemill.explore.dataset import Dataset
from tracemill.options.keywords import BuildOptions, StrPath
from tracemill.pipeline.build import run_build
from tracemill.release.run import run_release
from tracemill.request import read_request


def build(
    sources: StrPath | Iterable[StrPath] | None = None,
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    **options: Unpack[BuildOptions],
) -> Dataset:
    """Build a dataset as `build-dataset` does, and open it.

    Each flag is a keyword, as in `views=["sft"]` or `min_reward=0.5`. `config` names a TOML recipe, which the other
    arguments override. Raises `TracemillError`. What the command would warn about goes to `warnings.warn`.

    With `release="public", license="mit"` it also writes a release. What it opens is still the build.
    """
    request = read_request(config, {"sources": sources, "out": out, **options})
    run = partial(run_build, warn=warnings.warn)
    for warning in run_unforked(request.out, run, request.sources, request.out, request.options).warnings:
        warnings.warn(warning, stacklevel=2)
    if request.release:
        for warning in run_unforked(request.out, run_release, request.out, *request.release).warnings:
            warnings.warn(warning, stacklevel=2)
    return Dataset(request.out)


def open(out: StrPath) -> Dataset:
    """Open a built or released folder, local or on S3."""
    return Dataset(out)
