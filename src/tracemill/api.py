"""`tracemill.build` and `tracemill.open`, and the check of a build's arguments, which `build-dataset` shares.

`--help` imports this module, so whatever needs Arrow or Polars is imported inside the functions.
"""

import os
import tomllib
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from tracemill.errors import TracemillError, UsageError, unknown_name
from tracemill.options.building import NOT_FILES, RELEASE, WRITE, Options
from tracemill.options.keywords import BuildOptions, StrPath
from tracemill.options.parsing import Flag, Option, declared, normalised, parse_options
from tracemill.options.release import ReleaseOptions
from tracemill.reading.files import decode

if TYPE_CHECKING:
    from tracemill.explore.dataset import Dataset

_SOURCES = Flag(WRITE, "SOURCE", "Read these logs.", path=True)
_OUT = Flag(WRITE, "OUT", "Build this folder.", path=True)
_PUBLIC = Flag(RELEASE, "PUBLIC", "Also write a redacted copy to PUBLIC, as `tracemill release` does.", path=True)
_RELEASE_ONLY = {name: option for name, option in declared(ReleaseOptions).items() if name not in declared(Options)}
# What a build takes besides its sources and its folder.
BUILD_OPTIONS = declared(Options) | {"release": Option("release", _PUBLIC)} | _RELEASE_ONLY
# Every key of a recipe.
_KEYS = {"sources": Option("sources", _SOURCES, repeatable=True), "out": Option("out", _OUT)} | BUILD_OPTIONS


class Request(NamedTuple):
    """What a user asks a build to do, checked before any work starts."""

    sources: list[str]
    out: str
    options: Options
    # The public folder and its options, if the build is to be released.
    release: tuple[str, ReleaseOptions] | None


def build(
    sources: StrPath | Iterable[StrPath] | None = None,
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    **options: Unpack[BuildOptions],
) -> "Dataset":
    """Builds a dataset as `build-dataset` does, and opens it.

    Each flag is a keyword, as in `views=["sft"]` or `min_reward=0.5`. `config` names a TOML recipe, which the other
    arguments override. Raises `TracemillError`. What the command would warn about goes to `warnings.warn`.

    With `release="public", license="mit"` it also writes a release. What it opens is still the build.
    With `watch=True` it returns only once it is interrupted.
    """
    from tracemill.explore.dataset import Dataset
    from tracemill.pipeline.watch import keep_building

    request = read_request(config, {"sources": sources, "out": out, **options})
    if request.options.watch:
        keep_building(request.sources, request.out, request.options, partial(_build_once, request), warnings.warn)
    else:
        _build_once(request, request.options)
    return Dataset(request.out)


def _build_once(request: Request, options: Options) -> None:
    """Runs a build, and then releases it if that was asked for."""
    from tracemill.engine.executors.after_fork import run_unforked
    from tracemill.pipeline.build import run_build
    from tracemill.release.run import run_release

    run = partial(run_build, warn=warnings.warn)
    for warning in run_unforked(request.out, run, request.sources, request.out, options).warnings:
        warnings.warn(warning, stacklevel=3)
    if request.release:
        for warning in run_unforked(request.out, run_release, request.out, *request.release).warnings:
            warnings.warn(warning, stacklevel=3)


def open(out: StrPath) -> "Dataset":
    """Opens a built or released folder, local or on S3."""
    from tracemill.explore.dataset import Dataset

    return Dataset(out)


def read_request(recipe: StrPath | None, given: Mapping[str, Any]) -> Request:
    """Checks the flags or keywords in `given`, together with the recipe that they override."""
    values = (read_recipe(recipe) if recipe else {}) | normalised(_KEYS, given)
    for name in values:
        if name not in _KEYS:
            raise unknown_name("option", name, _KEYS)
    sources, out = values.pop("sources", []), values.pop("out", None)
    if not out:
        raise UsageError("no output folder given. Name one with -o OUT, or as `out` in a recipe or in Python.")
    if out == "-":
        raise UsageError("-o needs a folder. To print one export, use: tracemill export OUT NAME -o -")
    for name, value in values.items():
        # A shell variable that is not set must not switch an option off.
        if value == "" and _KEYS[name].flag.path:
            raise UsageError(f"{_KEYS[name].spelling} is empty. Name a file, or leave the option out.")
    release = _take_release(values)
    options = parse_options(Options, values)
    if release:
        from tracemill.release.preflight import prepare

        prepare(out, *release)
    return Request(sources, out, options, release)


def read_recipe(path: StrPath) -> dict[str, Any]:
    """Returns the options in a TOML recipe, `sources` and `out` included. Its paths are relative to the recipe."""
    try:
        values = normalised(_KEYS, tomllib.loads(decode(Path(path).read_bytes())))
    except OSError as error:
        raise TracemillError(f"{path}: cannot read the recipe: {error.strerror}. Check --config.") from None
    except ValueError as error:
        raise UsageError(f"{path}: not a TOML recipe: {error}") from None
    for name, value in values.items():
        if name in _KEYS and _KEYS[name].flag.path:
            locate = partial(_beside_recipe, path, name)
            values[name] = list(map(locate, value)) if _KEYS[name].repeatable else locate(value)
        elif name == "tokenizer" and type(value) is str and os.path.isdir(folder := _beside_recipe(path, name, value)):
            # Any other value is the name of a model.
            values[name] = folder
    return values


def _beside_recipe(recipe: StrPath, name: str, value: Any) -> str:
    """Returns the value of the option `name`, with the path in it taken from the recipe's folder."""
    if type(value) is not str:
        raise UsageError(f"{recipe}: `{name}` must be a path in quotes, not {value!r:.60}")
    if "://" in value or value in NOT_FILES.get(name, ()):
        return value
    # A score is written NAME=FILE.py:FUNCTION.
    label = value[: value.find("=") + 1] if name == "score" else ""
    file = Path(value.removeprefix(label)).expanduser()
    return label + str(Path(recipe).parent / file)


def _take_release(values: dict[str, Any]) -> tuple[str, ReleaseOptions] | None:
    """Removes the release's options from a build's values, and returns them with the public folder, if any."""
    public = values.pop("release", None)
    own = {name: values.pop(name) for name in list(values) if name in _RELEASE_ONLY}
    if public is None and own:
        raise UsageError(f"{_KEYS[next(iter(own))].spelling} is an option of the release. Add --release PUBLIC.")
    if public is None:
        return None
    if not isinstance(public, str) or not public:
        raise UsageError(f"--release cannot be {public!r}: it names the folder to write")
    shared = {name: values.get(name) for name in declared(ReleaseOptions)}
    return public, parse_options(ReleaseOptions, shared | own)
