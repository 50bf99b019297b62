"""Names, loads and calls a user's function, and sends it to workers. Nothing is read or run until a build needs it."""

import io
import os
import pickle
import re
import signal
import sys
import threading
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from hashlib import sha256
from typing import Any, NamedTuple, NoReturn

from tracemill.errors import TracemillError
from tracemill.options.hooks.program import Program

# In a manifest, in place of the file of a function that was given in Python.
_NO_FILE = "<python>"

# A running hook changes `sys.path`, `sys.modules` and standard input for the whole process, so hooks take turns.
_hook_lock = threading.RLock()
# The files that this process has loaded, by build and path. Those of earlier builds are dropped.
_programs: dict[tuple[str, str], Program] = {}


class _Source(NamedTuple):
    """A hook's file, as the driver read it."""

    path: str
    text: bytes


def start_build(hooks: Iterable["Hook"]) -> None:
    """Makes the hooks forget all that an earlier build loaded. Hooks in one file then share one run of it."""
    build = uuid.uuid4().hex
    for hook in hooks:
        hook.build, hook.source = build, None


class Hook:
    """A function for `--transform`, given as `FILE.py:FUNCTION` or as a Python callable."""

    flag, form = "--transform", "FILE.py:FUNCTION"

    def __init__(self, given: object) -> None:
        """Takes a function or the name of one. Raises ValueError for anything else."""
        self._given: Callable[[Any], Any] | bytes | None = None
        self.build = uuid.uuid4().hex
        self.source: _Source | None = None
        if callable(given):
            self._given, self.file, self.function = given, None, getattr(given, "__name__", type(given).__name__)
            return
        file, _, self.function = str(given).rpartition(":")
        self.file = None if file == _NO_FILE else file
        if self.file is not None and not (file and self.function.isidentifier()):
            raise ValueError(f"write it as {self.form}")

    def __str__(self) -> str:
        return f"{self.file or _NO_FILE}:{self.function}"

    @property
    def names(self) -> tuple[str, ...]:
        """Returns the names that identify the hook in its `version`."""
        return (self.function,)

    @property
    def declared_version(self) -> str | None:
        """Returns the function's `version` attribute, by which the user says when results may be reused."""
        version = getattr(self.load(), "version", None)
        return None if version is None else str(version)

    @property
    def is_reusable(self) -> bool:
        """Tells whether later builds may reuse its results. Nothing shows what a function from Python depends on."""
        return self.file is not None or self.declared_version is not None

    @property
    def version(self) -> str:
        """Returns a hash of the hook. Results are reused while it and the files in `file_log` stay the same."""
        if (declared := self.declared_version) is not None:
            parts: tuple[object, ...] = ("declared", *self.names, declared)
        elif self.file is not None:
            parts = "file", self.function, self._read().text
        else:
            parts = "build", self.build, *self.names
        return sha256(ascii(parts).encode()).hexdigest()[:32]

    @property
    def file_log(self) -> list[tuple[str, str]]:
        """Returns the files that its results in this process depend on. The list grows while the hook runs."""
        return self.program.file_log if self.file is not None and self.declared_version is None else []

    @property
    def folder(self) -> str:
        """Returns the folder of the hook's file, or the working folder if it has none."""
        return os.path.dirname(self._read().path) if self.file is not None else os.curdir

    @property
    def program(self) -> Program:
        """Returns the hook's file as a `Program`, which is compiled once in each process and build."""
        source = self._read()
        if (self.build, source.path) not in _programs:
            try:
                program = Program(*source)
            except (SyntaxError, ValueError) as error:
                line = f", line {number}" if (number := getattr(error, "lineno", None)) else ""
                raise TracemillError(f"{source.path}{line}: not Python: {error.args[0]}. Check {self.flag}.") from None
            with _hook_lock:
                for key in [key for key in _programs if key[0] != self.build]:
                    del _programs[key]
                _programs.setdefault((self.build, source.path), program)
        return _programs[self.build, source.path]

    def _read(self) -> _Source:
        """Reads the file once, in the driver, so that all workers run the same text and need not have the file."""
        if self.file is None:
            raise TracemillError(f"{self.flag} {self} was a function in Python. Give it again, or name its file.")
        if self.source is None:
            path = os.path.abspath(os.path.expanduser(self.file))
            try:
                with open(path, "rb") as file:
                    self.source = _Source(path, file.read())
            except OSError as error:
                raise TracemillError(f"{path}: cannot read it: {error.strerror}. Check {self.flag}.") from None
        return self.source

    def load(self) -> Callable[[Any], Any]:
        """Returns the function, and first runs its file if this process has not yet done so."""
        if self._given is not None:
            self._given = pickle.loads(self._given) if isinstance(self._given, bytes) else self._given
            return self._given
        if not (program := self.program).is_loaded:
            with self.running():
                try:
                    program.load()
                except (Exception, SystemExit) as error:
                    raise TracemillError(
                        f"{self._describe_failure(error)}. {self.flag} cannot load the file."
                    ) from error
        if not callable(function := getattr(program.module, self.function, None)):
            raise TracemillError(f"{self.file} has no function {self.function}. Check {self.flag}.")
        return function  # type: ignore[no-any-return]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Sets the process up for calls of this hook, which any thread may then make."""
        with _hook_lock, _unattended(), nullcontext() if self._given is not None else self.program.running():
            yield

    def call(self, conversation: dict[str, Any]) -> Any:
        """Calls the function on a conversation. The caller must be inside `running`."""
        function, trace = self.load(), dict(conversation["trace"])
        try:
            return function(conversation)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise TracemillError(
                f"{self._describe_failure(error)}. {self.flag} {self} failed on {_describe_trace(trace)}."
            ) from error

    def bad_result(self, cause: object, trace: Mapping[str, Any]) -> TracemillError:
        """Returns the error for a result that cannot be used, naming the function and the trace."""
        code = getattr(self.load(), "__code__", None)
        place = f"{code.co_filename}, line {code.co_firstlineno}" if code else self.file or self.flag
        return TracemillError(
            f"{place}: what {self.function} returned for {_describe_trace(trace)} is of no use: {cause}."
        )

    def _describe_failure(self, error: BaseException) -> str:
        """Names the last line of the user's own file that ran, however deep in a library the error arose."""
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own_file = self._read().path if self.file else frames and frames[0].filename
        own = [f"{frame.filename}, line {frame.lineno}" for frame in frames if frame.filename == own_file]
        cause = f"{type(error).__name__}: {str(error).rstrip('.'):.300}"
        if isinstance(error, SystemExit):
            cause = f"it tried to end the program, with exit({error.code!r:.300})"
        return f"{own[-1] if own else self}: {cause}"

    def __getstate__(self) -> dict[str, Any]:
        """Pickles a function from Python with cloudpickle, so that lambdas and notebook cells reach workers."""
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
    """A function for `--score`, with the name of the score that it gives."""

    flag, form = "--score", "NAME=FILE.py:FUNCTION"

    def __init__(self, given: object) -> None:
        name, function = given if isinstance(given, tuple) else str(given).partition("=")[::2]
        self.name = str(name)
        if not function or not re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII):
            raise ValueError(f"write it as {self.form}, with a name of letters, digits and underscores")
        super().__init__(function)

    def __str__(self) -> str:
        return f"{self.name}={super().__str__()}"

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, self.function


def _describe_trace(trace: Mapping[str, Any]) -> str:
    line = f", line {trace['line']}" if trace["line"] else ""
    return f"the trace {trace['trace_id']} ({trace['path']}{line})"


class _NoInput(io.TextIOBase):
    """Standard input for a hook, which fails at once instead of waiting."""

    def read(self, size: int | None = -1, /) -> NoReturn:
        raise EOFError("it waits for input, which a hook cannot get. Pass the value in a file or a variable")

    def readline(self, size: int = -1, /) -> NoReturn:  # type: ignore[override]
        self.read()

    @property
    def buffer(self) -> "_NoInput":
        return self


@contextmanager
def _unattended() -> Iterator[None]:
    """Turns waiting for input and ending the process into errors, and lets Ctrl-C break any wait."""
    stdin, end_process, process = sys.stdin, os._exit, os.getpid()

    def leave(status: int) -> NoReturn:
        # This is how a process that the hook forked has to end.
        if os.getpid() != process:
            end_process(status)
        raise SystemExit(status)

    # Polars has the system resume a wait that Ctrl-C breaks, so that Python would never hear of it.
    signal.siginterrupt(signal.SIGINT, True)
    sys.stdin, os._exit = _NoInput(), leave
    try:
        yield
    finally:
        sys.stdin, os._exit = stdin, end_process
