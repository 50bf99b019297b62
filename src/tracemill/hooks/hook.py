"""Name, load, send and call a user's function. Nothing is read or run until a build needs it."""

import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any

from tracemill.errors import TracemillError
from tracemill.hooks.versions import Source, function_version, read_source

# In a manifest, in place of the file of a function that was given in Python.
_NO_FILE = "<python>"


class Hook:
    flag, form = "--transform", "FILE.py:FUNCTION"

    def __init__(self, given: object) -> None:
        """Raises ValueError if it is neither a function nor the name of one."""
        self._given: Callable[[Any], Any] | bytes | None = None
        if callable(given):
            self._given, self.file, self.function = given, None, getattr(given, "__name__", type(given).__name__)
            return
        file, _, self.function = str(given).rpartition(":")
        self.file = None if file == _NO_FILE else file
        if self.file is not None and not (file and self.function.isidentifier()):
            raise ValueError(f"write it as {self.form}")

    def __str__(self) -> str:
        return f"{self.file or _NO_FILE}:{self.function}"

    @cached_property
    def _source(self) -> Source:
        """Read once, by the driver, so that all workers run the same text and need not have the file."""
        if self.file is None:
            raise TracemillError(f"{self.flag} {self} was a function in Python. Give it again, or name its file.")
        return read_source(self.file, self.function, self.flag)

    @cached_property
    def version(self) -> str:
        return function_version(self._given) if callable(self._given) else self._source.version

    def load(self) -> Callable[[Any], Any]:
        if self._given is not None:
            self._given = pickle.loads(self._given) if isinstance(self._given, bytes) else self._given
            return self._given
        source = self._source
        try:
            function = getattr(_module(source.path, source.text, source.neighbours), self.function, None)
        except (Exception, SystemExit) as error:
            raise TracemillError(f"{self._failure(error)}. {self.flag} cannot load the file.") from error
        if not callable(function):
            raise TracemillError(f"{self.file} has no function {self.function}. Check {self.flag}.")
        return function  # type: ignore[no-any-return]

    def __call__(self, conversation: dict[str, Any]) -> Any:
        function, trace = self.load(), dict(conversation["trace"])
        try:
            return function(conversation)
        except (Exception, SystemExit) as error:
            raise TracemillError(f"{self._failure(error)}. {self.flag} failed on {_named(trace)}.") from error

    def bad_result(self, cause: object, trace: Mapping[str, Any]) -> TracemillError:
        code = getattr(self.load(), "__code__", None)
        place = f"{code.co_filename}, line {code.co_firstlineno}" if code else self.file or self.flag
        return TracemillError(f"{place}: what {self.function} returned for {_named(trace)} is of no use: {cause}.")

    def _failure(self, error: BaseException) -> str:
        """The last line of the user's own file that ran, however deep in a library the error arose."""
        frames = traceback.extract_tb(error.__traceback__)[1:]
        home = self._source.path if self.file else frames and frames[0].filename
        own = [f"{frame.filename}, line {frame.lineno}" for frame in frames if frame.filename == home]
        return f"{own[-1] if own else self}: {type(error).__name__}: {str(error).rstrip('.'):.300}"

    def __getstate__(self) -> dict[str, Any]:
        if not callable(self._given):
            return self.__dict__
        import cloudpickle

        try:
            return self.__dict__ | {"_given": cloudpickle.dumps(self._given)}
        except Exception as error:
            raise TracemillError(
                f"{self.flag}: {self.function} cannot be sent to a worker: {error}. "
                "Make clients and locks inside the function, or build with workers=1."
            ) from None


class Scorer(Hook):
    flag, form = "--score", "NAME=FILE.py:FUNCTION"

    def __init__(self, given: object) -> None:
        name, function = given if isinstance(given, tuple) else str(given).partition("=")[::2]
        self.name = str(name)
        if not function or not re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII):
            raise ValueError(f"write it as {self.form}, with a name of letters, digits and underscores")
        super().__init__(function)

    def __str__(self) -> str:
        return f"{self.name}={super().__str__()}"


def _named(trace: Mapping[str, Any]) -> str:
    line = f", line {trace['line']}" if trace["line"] else ""
    return f"the trace {trace['trace_id']} ({trace['path']}{line})"


@lru_cache(16)
def _module(path: str, text: bytes, neighbours: tuple[tuple[str, bytes], ...]) -> ModuleType:
    """As for a script, modules beside the file can be imported. A notebook may hold older versions of them."""
    folder = os.path.dirname(path)
    if folder not in sys.path:
        sys.path.append(folder)
    for name, _ in neighbours:
        if (getattr(sys.modules.get(name), "__file__", None) or "").startswith(folder + os.sep):
            del sys.modules[name]
    module = ModuleType(f"tracemill_hook_{abs(hash(path))}")
    module.__file__, sys.modules[module.__name__] = path, module
    exec(compile(text, path, "exec"), module.__dict__)
    return module
