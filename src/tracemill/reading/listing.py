"""Turns source arguments into a sorted list of files, whose paths hold nothing absolute.

A source lies below a root folder. Paths begin with the root's label, which is its name, so moving logs changes no row.
"""

import os
import posixpath
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from tracemill import storage
from tracemill.errors import TracemillError, unreadable
from tracemill.folder import manifest
from tracemill.reading.files import SourceFile

_WILDCARD = re.compile(r"[*?[]")
_DIGITS = re.compile(r"(\d+)")
_COMPRESSION_SUFFIXES = ("", ".gz", ".zst", ".zstd")


class _Source(NamedTuple):
    """The files that one source argument names."""

    root: str
    # Each with its path below the root.
    files: list[tuple[str, storage.Stat]]
    # Whether these are all the files below the root.
    whole: bool
    is_file: bool = False


class Listing:
    """The files of all sources, in natural order, so that `step_2` comes before `step_10`.

    `replaced` is the output folder, if it holds a build. A source may then be absent, since its logs may be in there.
    While folders are walked, `on_size` is told the bytes found so far.
    """

    def __init__(
        self,
        sources: Sequence[str],
        ignore: Sequence[str] = (),
        replaced: str | None = None,
        on_size: Callable[[int], None] | None = None,
    ) -> None:
        self._on_size, self._size = on_size, 0
        # The built folders that were met within a source, and skipped.
        self.built_folders: list[str] = []
        # What to say of each source that does not exist.
        self.absent: list[str] = []
        self._replaced, self._patterns, self._ignore = replaced, ignore, IgnorePatterns(ignore)
        self._named_builds: dict[str, str] = {}
        # For each location that was passed over, the root below which it was met.
        self._ignored: dict[str, str] = {}
        # What `find` met outside the listed files. A rebuild must look there again.
        self.looked_for: dict[str, storage.Stat | None] = {}

        found = _without_aliases([_from_session_folder(each) for each in map(self._expand, sources) if each])
        # The built folders that are sources themselves, each with a name that tells it from the others.
        self.built_sources = dict(sorted(_labels(set(self._named_builds.values())).items(), key=lambda item: item[1]))
        found.sort(key=lambda source: source.root)

        outermost = _outermost_roots(found)
        labels = _labels(set(outermost.values()))
        self._roots = {label: root for root, label in labels.items()}
        # The labels of the roots of which only some files were named.
        self._partial = {labels[outermost[source.root]] for source in found if not source.whole}
        self._by_path = {file.path: file for file in _source_files(found, outermost, labels)}
        self.files = sorted(self._by_path.values(), key=natural_order)
        # The files and folders that `ignore` matched, named as the files are.
        self.ignored = sorted(
            _printable(f"{labels[outermost[root]]}{place[len(outermost[root]) :]}")
            for place, root in self._ignored.items()
            if root in outermost
        )

    @property
    def idle_patterns(self) -> list[str]:
        """Returns the patterns of `ignore` that matched nothing."""
        return [pattern for pattern in self._patterns if pattern not in self._ignore.used]

    @property
    def roots(self) -> dict[str, str]:
        """Returns the location of each folder that sources lie in, by its label."""
        return dict(self._roots)

    def is_output(self, folder: str) -> bool:
        """Tells whether a folder is the build that is about to be replaced."""
        if self._replaced is None:
            return False
        # On macOS, names that differ in case can be one folder.
        both_exist = os.path.isdir(folder) and os.path.isdir(self._replaced)
        return os.path.samefile(folder, self._replaced) if both_exist else _real(folder) == _real(self._replaced)

    def locate(self, path: str) -> str:
        """Returns where a file with this path would lie among the sources, or nothing if no source has that name."""
        label = self._label_of(path)
        return "" if label is None else self._roots[label] + path[len(label) :]

    def ignores_stored(self, path: str) -> bool:
        """Tells whether `ignore` matches a log that only a built folder holds."""
        label, _, relative = path.partition("/")
        return self._ignore.match(label, relative)

    def find(self, folder: str, relative: str) -> SourceFile | None:
        """Returns the file at `relative` from `folder`, such as a log's metadata, even if only the log is a source.

        It may be compressed. The result never lies outside its source folder, whatever `relative` says.
        """
        label = self._label_of(folder)
        path = posixpath.normpath(posixpath.join(folder, relative))
        if label is None or not path.startswith(f"{label}/") or "\0" in path:
            return None
        for suffix in _COMPRESSION_SUFFIXES:
            if path + suffix not in self._by_path and label in self._partial:
                location = self._roots[label] + path[len(label) :] + suffix
                if self._ignore.match(self._roots[label], path[len(label) + 1 :] + suffix):
                    continue
                stat = self.looked_for[location] = storage.stat(location)
                if stat:
                    self._by_path[path + suffix] = SourceFile(path + suffix, location, *stat, source=label)
            if found := self._by_path.get(path + suffix):
                return found
        return None

    def find_named_in_log(self, folder: str, relative: str) -> SourceFile | None:
        """Does what `find` does for a path that a log gives: not even a link may leave the source folder."""
        found = self.find(folder, relative)
        if found is None or storage.is_remote(found.location):
            return found
        real = os.path.realpath(found.location)
        return found if any(real.startswith(os.path.realpath(root) + "/") for root in self._roots.values()) else None

    def below(self, folder: str) -> Iterator[SourceFile]:
        """Yields the listed files in a folder, at any depth."""
        paths = self._sorted_paths
        for at in range(bisect_left(paths, f"{folder}/"), bisect_left(paths, f"{folder}0")):
            yield self._by_path[paths[at]]

    @cached_property
    def _sorted_paths(self) -> list[str]:
        return sorted(file.path for file in self.files)

    def _label_of(self, path: str) -> str | None:
        """Returns the label of the root that a path lies below."""
        return next((label for label in self._roots if f"{path}/".startswith(f"{label}/")), None)

    def _expand(self, source: str) -> _Source | None:
        """Returns the files that a source names. Returns None for a built folder, and for a source that is absent."""
        location = storage.absolute(source)
        backend = storage.backend(location)
        if stat := backend.stat(location):
            root, _, name = location.rpartition("/")
            return _Source(root, [] if self._ignores(root, name) else [(name, stat)], whole=False, is_file=True)
        if source and manifest.is_built(location):
            if not self._take_build(location):
                raise TracemillError(f"{source} is a release, whose rows are not whole. Name the built folder.")
            return None
        if source and backend.is_folder(location):
            return _Source(location, self._walk(location), whole=True)
        if wildcard := _WILDCARD.search(location, max(0, len(location) - len(source))):
            if found := self._expand_glob(location, wildcard.start()):
                return found
            self.absent.append(f"{source}: the pattern matches no file. Check it, or name a folder to search.")
        elif os.path.exists(source):
            raise TracemillError(f"{source}: not a regular file or a folder. Save the stream to a file first.")
        else:
            self.absent.append(f"{source}: no such file or folder. Check the path.")
        if self._replaced is None:
            raise TracemillError(self.absent[0])
        return None

    def _expand_glob(self, location: str, first_wildcard: int) -> _Source | None:
        """Returns the files that a glob matches, and takes the built folders that it names. None if neither."""
        root = location[: location.rindex("/", 0, first_wildcard)]
        pattern = location[len(root) + 1 :].split("/")
        met_before = len(self.built_folders)
        files = self._walk(root, pattern) if storage.backend(location).is_folder(root) else ()
        matched = [file for file in files if _matches_glob(file[0].split("/"), pattern)]
        named = [folder for folder in self.built_folders[met_before:] if folder.count("/") == location.count("/")]
        builds = [folder for folder in named if "**" not in pattern and self._take_build(folder)]
        if matched or builds or root in self._ignored.values():
            return _Source(root, matched, whole=False)
        return None

    def _take_build(self, folder: str) -> bool:
        """Makes a folder of ours a source, unless it is a release."""
        if is_build := manifest.read_manifest(folder)["kind"] == "build":
            self._named_builds.setdefault(_real(folder), folder)
        return is_build

    def _walk(self, root: str, pattern: Sequence[str] = ()) -> list[tuple[str, storage.Stat]]:
        """Lists the files below a root, except where the pattern cannot match or `ignore` does."""

        def ignores(relative: str) -> bool:
            is_outside = pattern and not _matches_glob(relative.split("/"), pattern, leading=True)
            return bool(is_outside) or self._ignores(root, relative)

        files = []
        try:
            for relative, stat in storage.backend(root).walk(root, self._skips_folder, ignores):
                files.append((relative, stat))
                self._size += stat.size
                if self._on_size:
                    self._on_size(self._size)
        except OSError as error:
            raise unreadable(error.filename or root, error) from error
        return files

    def _ignores(self, root: str, relative: str) -> bool:
        """Tells whether `ignore` matches a file or folder, and notes it if so."""
        if found := self._ignore.match(root, relative):
            self._ignored[f"{root}/{relative}"] = root
        return found

    def _skips_folder(self, folder: str, names: set[str]) -> bool:
        """Tells whether a folder holds no logs, as a built folder or a cache does. `names` is its content."""
        name = folder.rpartition("/")[2]
        if manifest.NAME in names and manifest.is_built(folder):
            self.built_folders.append(folder)
            return True
        if folder.endswith("/.cache/huggingface/download"):
            # `hf download` keeps its bookkeeping and unfinished files here.
            return True
        return name == ".git" or (name.startswith(".") and name.endswith(manifest.CACHE_FOLDER))


def natural_order(file: SourceFile) -> tuple[str, str]:
    """Returns a sort key under which `step_2` comes before `step_10`."""
    pieces = _DIGITS.split(file.path)
    pieces[1::2] = [digits.zfill(20) for digits in pieces[1::2]]
    return "".join(pieces), file.path


def _source_files(sources: list[_Source], outermost: dict[str, str], labels: dict[str, str]) -> Iterator[SourceFile]:
    """Yields the files of all sources, each with a path that begins with the label of its outermost root."""
    file_names = Counter(name for source in sources if source.is_file for name, _ in source.files)
    for source in sources:
        root = outermost[source.root]
        prefix = labels[root] + source.root[len(root) :]
        for relative, stat in source.files:
            path = _printable(f"{prefix}/{relative}")
            if not source.is_file:
                name = labels[root]
            elif file_names[relative] == 1:
                name = _printable(relative)
            else:
                name = path
            yield SourceFile(path, f"{source.root}/{relative}", *stat, source=name)


def _from_session_folder(source: _Source) -> _Source:
    """Moves a source that is Arbor's `.coordinator` up to its session, whose other files must be in reach."""
    parent, _, name = source.root.rpartition("/")
    if name != ".coordinator":
        return source
    return _Source(parent, [(f"{name}/{relative}", stat) for relative, stat in source.files], whole=False)


def _without_aliases(sources: list[_Source]) -> list[_Source]:
    """Drops the files that are named twice, once through a link such as `latest`. The name with no link stays."""
    if len(sources) == 1:
        return sources
    real = {root: _real(root) for root in {s.root for s in sources}}
    seen, kept = set[str](), []
    links_last = sorted(sources, key=lambda each: (real[each.root] != each.root, os.path.islink(each.root), each.root))
    for source in links_last:
        files = {f"{real[source.root]}/{file[0]}": file for file in source.files}
        fresh = [file for place, file in files.items() if place not in seen]
        if fresh or not files:
            kept.append(source._replace(files=fresh))
        seen.update(files)
    return kept


def _outermost_roots(sources: list[_Source]) -> dict[str, str]:
    """Maps each root to the outermost one that covers it, so that a file named twice is listed once."""
    covering = {source.root for source in sources if source.whole or any("/" in name for name, _ in source.files)}
    found = {}
    for source in sources:
        steps = source.root.split("/")
        parents = ("/".join(steps[:end]) for end in range(1, len(steps)))
        found[source.root] = next((parent for parent in parents if parent in covering), source.root)
    return found


def _labels(roots: set[str]) -> dict[str, str]:
    """Returns each root's own name, with as many parents as it takes to tell it from the others."""
    steps = {root: [step for step in root.split("/") if step] or ["root"] for root in roots}
    depth = dict.fromkeys(roots, 1)
    while True:
        labels = {root: _printable("/".join(steps[root][-depth[root] :])) for root in roots}
        uses = Counter(labels.values())
        unclear = [
            root
            for root, label in labels.items()
            if (uses[label] > 1 or (depth[root] > 1 and label.partition("/")[0] in uses))
            and depth[root] < len(steps[root])
        ]
        if not unclear:
            return labels
        for root in unclear:
            depth[root] += 1


def _real(location: str) -> str:
    return location if storage.is_remote(location) else os.path.realpath(location)


def _printable(path: str) -> str:
    """Returns a path with any bytes that are not UTF-8 spelled as escapes."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


class IgnorePatterns:
    """The patterns of `--ignore`, and which of them have matched.

    A pattern matches at any depth from the source folder's own name down, or as a path from the working folder. That is
    not the rule of .gitignore, where a slash inside a pattern ties it to the top.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [
            (pattern, ["**", *pattern.rstrip("/").split("/")], storage.absolute(pattern).split("/"))
            for pattern in patterns
            if pattern
        ]
        self.used: set[str] = set()

    def match(self, root: str, relative: str) -> bool:
        """Tells whether any pattern matches this path below a root."""
        if not self._patterns:
            return False
        whole = f"{root}/{relative}".split("/")
        below = whole[root.count("/") :]
        found = {
            text for text, loose, exact in self._patterns if _matches_glob(below, loose) or _matches_glob(whole, exact)
        }
        self.used |= found
        return bool(found)


def _matches_glob(steps: Sequence[str], pattern: Sequence[str], leading: bool = False) -> bool:
    """Tells whether a path is, or lies below, a match of the glob. With `leading`, it may also lead to one."""
    if not pattern or not steps:
        return not pattern or leading
    if pattern[0] == "**":
        return _matches_glob(steps, pattern[1:], leading) or _matches_glob(steps[1:], pattern, leading)
    return fnmatchcase(steps[0], pattern[0]) and _matches_glob(steps[1:], pattern[1:], leading)
