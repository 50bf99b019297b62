"""The functions that `tracemill` itself offers."""

import os
import tomllib
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from tracemill.errors import TracemillError, UsageError
from tracemill.options.building import RELEASE, TOOL_WORDS, WRITE, Options
from tracemill.options.keywords import BuildOptions, StrPath
from tracemill.options.parsing import Flag, Option, declared, normalised, parse_options
from tracemill.options.release import ReleaseOptions
from tracemill.reading.files import decode

if TYPE_CHECKING:
    from tracemill.explore.dataset import Dataset

_SOURCES = Flag(WRITE, "SOURCE", "The logs.", path=True, alias="source")
_OUT = Flag(WRITE, "OUT", "The folder to build.", path=True, alias="output")
_PUBLIC = Flag(RELEASE, "PUBLIC", "Then write a redacted copy here, as `tracemill release` does.", path=True)
_OF_RELEASE = {name: option for name, option in declared(ReleaseOptions).items() if name not in declared(Options)}
# What a build takes besides its sources and its folder.
BUILD_OPTIONS = declared(Options) | {"release": Option("release", _PUBLIC)} | _OF_RELEASE
_KEYS = {"sources": Option("sources", _SOURCES, repeatable=True), "out": Option("out", _OUT)} | BUILD_OPTIONS


class Request(NamedTuple):
    sources: list[str]
    out: str
    options: Options
    # The public folder and its options, if the build is to be released.
    release: tuple[str, ReleaseOptions] | None


def read_request(recipe: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Request:
    """`given` holds flags or keywords, which override the recipe."""
    values = (read_recipe(recipe) if recipe else {}) | normalised(_KEYS, given)
    sources, out = values.pop("sources", []), values.pop("out", None)
    if not out:
        raise UsageError("no output folder given. Name one with -o OUT, or as `out` in a recipe or in Python.")
    if out == "-":
        raise UsageError("-o needs a folder. To print one export, use: tracemill export OUT NAME -o -")
    for name, value in values.items():
        # A shell variable that is not set must not switch an option off.
        if value == "" and name in _KEYS and _KEYS[name].flag.path:
            raise UsageError(f"{_KEYS[name].spelling} is empty. Name a file, or leave the option out.")
    release = _take_release(values)
    options = parse_options(Options, values)
    if release:
        from tracemill.release.preflight import prepare

        prepare(out, *release)
    return Request(sources, out, options, release)


def read_recipe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The options in a TOML recipe, `sources` and `out` included. Its paths are relative to the recipe."""
    try:
        values = normalised(_KEYS, tomllib.loads(decode(Path(path).read_bytes())))
    except OSError as error:
        raise TracemillError(f"{path}: cannot read the recipe: {error.strerror}. Check --config.") from None
    except ValueError as error:
        raise UsageError(f"{path}: not a TOML recipe: {error}") from None

    def anchored(name: str, value: Any) -> str:
        if type(value) is not str:
            raise UsageError(f"{path}: `{name}` must be a path in quotes, not {value!r:.60}")
        label = value[: value.find("=") + 1] if name == "score" else ""
        if "://" in value or (name == "tools" and value in TOOL_WORDS):
            return value
        return label + str(Path(path).parent / Path(value.removeprefix(label)).expanduser())

    for name, value in values.items():
        if name in _KEYS and _KEYS[name].flag.path:
            values[name] = [anchored(name, item) for item in value] if _KEYS[name].repeatable else anchored(name, value)
        elif name == "tokenizer" and type(value) is str and os.path.isdir(anchored(name, value)):
            values[name] = anchored(name, value)
    return values


def _take_release(values: dict[str, Any]) -> tuple[str, ReleaseOptions] | None:
    """Remove from a build's values those of its release. Gives the public folder and the options, if there is one."""
    public = values.pop("release", None)
    own = {name: values.pop(name) for name in list(values) if name in _OF_RELEASE}
    if public is None and own:
        raise UsageError(f"{_KEYS[next(iter(own))].spelling} is an option of the release. Add --release PUBLIC.")
    if public is None:
        return None
    if not isinstance(public, str) or not public:
        raise UsageError(f"--release cannot be {public!r}: it names the folder to write")
    return public, parse_options(ReleaseOptions, {name: values.get(name) for name in declared(ReleaseOptions)} | own)


def build(
    sources: StrPath | Iterable[StrPath] | None = None,
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    **options: Unpack[BuildOptions],
) -> "Dataset":
    """Build a dataset as `build-dataset` does, and open it.

    Each flag is a keyword, as in `views=["sft"]` or `min_reward=0.5`. `config` names a TOML recipe, which the other
    arguments override. Raises `TracemillError`. What the command would warn about goes to `warnings.warn`.

    With `release="public", license="mit"` it also writes a release. What it opens is still the build.
    """
    from tracemill.engine.executors.after_fork import run_unforked
    from tracemill.explore.dataset import Dataset
    from tracemill.pipeline.build import run_build
    from tracemill.release.run import run_release

    request = read_request(config, {"sources": sources, "out": out, **options})
    run = partial(run_build, warn=warnings.warn)
    for warning in run_unforked(request.out, run, request.sources, request.out, request.options).warnings:
        warnings.warn(warning, stacklevel=2)
    if request.release:
        for warning in run_unforked(request.out, run_release, request.out, *request.release).warnings:
            warnings.warn(warning, stacklevel=2)
    return Dataset(request.out)


def open(out: StrPath) -> "Dataset":
    """Open a built or released folder, local or on S3."""
    from tracemill.explore.dataset import Dataset

    return Dataset(out)
