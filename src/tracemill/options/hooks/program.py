"""Runs a hook's file as a program of its own, and notes which of the files beside it the hook depends on.

A result holds for as long as those files are unchanged. Python reports each file that is opened to an audit hook,
which covers imports and data alike, whether they are read when the file is loaded or in a later call.
"""

import ast
import hashlib
import importlib.util
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import PathFinder
from types import FrameType, ModuleType
from typing import Any

# Stands in place of a digest for a file that the hook writes, such as its log or its cache.
WRITTEN = "written"

_TRACEMILL = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_INSTALLED = ("site-packages", "dist-packages")
_FILE_EVENTS = frozenset(("open", "sqlite3.connect", "os.listdir", "os.scandir", "os.rename"))
# Polars, Arrow and other compiled libraries open these without Python, so it is enough that the code names one.
_READ_NATIVELY = re.compile(r".*\.(csv|tsv|parquet|arrow|feather|ndjson|duckdb|safetensors|onnx|gguf|bin|model)")
_FILE_NAME = re.compile(r"[^\0\n\ud800-\udfff]{1,200}")

_running: "Program | None" = None


def digest_of(path: str) -> str:
    """Returns a hash of a file's bytes or of a folder's names. It is empty if there is nothing to read."""
    with suppress(OSError):
        if os.path.isdir(path):
            return hashlib.sha256(ascii(sorted(set(os.listdir(path)) - {"__pycache__"})).encode()).hexdigest()
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


class FileCheck:
    """Compares noted digests with the files as they are now, and hashes each file once."""

    def __init__(self) -> None:
        self._digest_of = cache(digest_of)

    def unchanged(self, files: Mapping[str, str]) -> bool:
        """Tells whether all these files still have their noted digests. Those that the hook writes are ignored."""
        return all(digest == self._digest_of(path) for path, digest in files.items() if digest != WRITTEN)


class Program:
    """A hook's file in one process and one build, with the modules beside it that it has imported."""

    def __init__(self, path: str, text: bytes) -> None:
        self._path, self._folder = path, os.path.dirname(path)
        self._code = compile(text, path, "exec", dont_inherit=True)
        self.module = ModuleType(f"tracemill_hook_{abs(hash(path))}")
        self.module.__file__ = path
        self.is_loaded = False

        # Each file with its digest or WRITTEN, in the order of use. A later entry overrides an earlier one.
        self.file_log: list[tuple[str, str]] = []
        # Every path that a string or a module's name in the code could stand for.
        self.named_paths: set[str] = set()
        self._noted: dict[str, str] = {}
        self._code_files = {path}
        self._lock = threading.RLock()
        self._note_names(text)

        importlib.invalidate_caches()
        beside = {module.name for module in pkgutil.iter_modules([self._folder])}
        own = set(filter(_is_free_name, beside))
        # As for a script, the folder comes first, unless that would hide an installed package.
        self._search_path = [self._folder, *sys.path] if own == beside else [*sys.path, self._folder]
        self._modules = {self.module.__name__: self.module}
        # The caller may hold older versions of the same modules, or others of the same names.
        self._clashing_modules = [
            name
            for name, module in list(sys.modules.items())
            if name != "__main__" and (name.partition(".")[0] in own or self._is_own_module(module))
        ]

    def load(self) -> None:
        """Runs the file's top-level code."""
        exec(self._code, self.module.__dict__)
        self.is_loaded = True

    @contextmanager
    def running(self) -> Iterator[None]:
        """Gives this program its own modules and search path for a while, and notes the files that it uses."""
        global _running
        _start_auditing()
        displaced = {
            name: sys.modules.pop(name) for name in (*self._clashing_modules, *self._modules) if name in sys.modules
        }
        sys.modules.update(self._modules)
        outer, search_path, count = _running, sys.path, len(sys.modules)
        _running, sys.path = self, self._search_path
        try:
            yield
        finally:
            _running, sys.path, self._search_path = outer, search_path, sys.path
            if len(sys.modules) != count:
                self._modules |= {
                    name: module
                    for name, module in list(sys.modules.items())
                    if name != "__main__" and self._is_own_module(module)
                }
            for name in self._modules:
                sys.modules.pop(name, None)
            sys.modules.update(displaced)

    def is_beside(self, path: str) -> bool:
        """Tells whether a path lies in the hook's folder or below, outside hidden folders and installed packages."""
        inside = path.removeprefix(self._folder.rstrip(os.sep) + os.sep)
        if inside in (path, "") or path.startswith(_TRACEMILL + os.sep):
            return False
        return not any(name.startswith(".") or name in _INSTALLED for name in inside.split(os.sep)[:-1])

    def observe(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Notes the file of an audit event, if the hook's code caused the event and the file lies beside it."""
        given = arguments[1 if event == "os.rename" else 0]
        if not isinstance(given, (str, bytes, os.PathLike)) or not self._is_hook_calling():
            return
        path = os.path.abspath(os.fsdecode(given))
        if ".pyc" in path:
            # Python trusts a .pyc while its source has the same size and second. This error makes it read the source.
            with suppress(ValueError):
                if self.is_beside(importlib.util.source_from_cache(path[: path.rindex(".pyc")] + ".pyc")):
                    raise FileNotFoundError(path)
        elif path != self._path and self.is_beside(path) and _FILE_NAME.fullmatch(path[-200:]):
            writes = event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
            self._note(path, bool(writes))

    def _note(self, path: str, writes: bool = False) -> None:
        """Adds a file to `file_log` when it is first read, and again when it is first written."""
        with self._lock:
            if self._noted.get(path) == WRITTEN or (path in self._noted and not writes):
                return
            # Hashing opens the file too, so it must count as noted first.
            self._noted[path] = ""
            self._noted[path] = WRITTEN if writes else digest_of(path)
            self.file_log.append((path, self._noted[path]))
            if writes and self.is_beside(folder := os.path.dirname(path)):
                self._note(folder, writes=True)
            elif path.endswith(".py") and not writes:
                self._code_files.add(path)
                with suppress(OSError, SyntaxError, ValueError), open(path, "rb") as file:
                    self._note_names(file.read())

    def _note_names(self, source: bytes) -> None:
        """Notes the paths beside the hook that this code's strings and imports could stand for."""
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Constant(value=str(name)) if _FILE_NAME.fullmatch(name):
                    pass
                case ast.alias(name=module) | ast.ImportFrom(module=str(module)):
                    name = module.replace(".", os.sep) + ".py"
                case _:
                    continue
            if self.is_beside(path := os.path.normpath(os.path.join(self._folder, name))):
                self.named_paths.add(path)
                if _READ_NATIVELY.fullmatch(path):
                    self._note(path)

    def _is_hook_calling(self) -> bool:
        """Tells whether the hook's code is on this thread's stack. Other threads read the build's own files."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename not in self._code_files:
            frame = frame.f_back
        return frame is not None

    def _is_own_module(self, module: object) -> bool:
        """Tells whether a module was imported from beside the hook's file."""
        # Asking for an attribute would make a lazy module import things.
        fields = module.__dict__ if type(module) is ModuleType else {}
        file = fields.get("__file__")
        if file is None and fields.get("__path__") is not None:
            # A folder with no __init__.py. Its name may be taken by such a folder beside another hook.
            names = str(fields.get("__name__")).split(".")
            return os.path.isdir(os.path.join(self._folder, *names)) and _is_free_name(names[0])
        return isinstance(file, str) and file.endswith(".py") and self.is_beside(os.path.abspath(file))


def _is_free_name(name: str) -> bool:
    """Tells whether neither the standard library nor an installed package has a module of this name."""
    installed = [folder for folder in sys.path if os.path.basename(folder) in _INSTALLED]
    return name not in sys.stdlib_module_names and name != "tracemill" and not PathFinder.find_spec(name, installed)


@cache
def _start_auditing() -> None:
    """Installs the audit hook, once, since Python cannot remove one."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _FILE_EVENTS and (program := _running):
            program.observe(event, arguments)

    sys.addaudithook(audit)
