"""Tell when a user's function has changed. Scores may be paid for, so an edit that cannot reach it does not count."""

import ast
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from tracemill.errors import TracemillError

# With these, code can reach names that it does not spell.
_DYNAMIC = {"globals", "eval", "exec"}


class Source(NamedTuple):
    path: str
    text: bytes
    # The modules beside it that it imports, each with its text.
    neighbours: tuple[tuple[str, bytes], ...]
    version: str


def read_source(file: str, function: str, flag: str) -> Source:
    path = Path(os.path.abspath(os.path.expanduser(file)))
    try:
        statements = ast.parse(text := path.read_bytes(), path).body
        needed = _reached_from(function, statements)
        used, everything = (_neighbours(path.parent, each, {}) for each in (needed, statements))
    except OSError as error:
        raise TracemillError(f"{error.filename}: cannot read it: {error.strerror}. Check {flag}.") from None
    except SyntaxError as error:
        raise TracemillError(f"{error.filename}, line {error.lineno}: not Python: {error.msg}. Check {flag}.") from None
    version = _digest([function, *map(ast.unparse, needed), *used.values()])
    return Source(str(path), text, tuple(everything.items()), version)


def _reached_from(function: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    """All but the plain definitions, imports and assignments whose names it never uses."""
    names, reached = {function}, set[ast.stmt]()
    while fresh := [s for s in statements if s not in reached and (not _defined(s) or _defined(s) & names)]:
        reached.update(fresh)
        names.update(node.id for statement in fresh for node in ast.walk(statement) if isinstance(node, ast.Name))
    kept = [s for s in statements if s in reached or names & _DYNAMIC]
    return [s for s in kept if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]


def _defined(statement: ast.stmt) -> set[str]:
    """Empty if the statement may do more than define names."""
    match statement:
        case ast.FunctionDef() | ast.ClassDef() if not statement.decorator_list:
            return {statement.name}
        case ast.Import() | ast.ImportFrom() if statement.names[0].name != "*":
            return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
    return set()


def _neighbours(folder: Path, statements: Iterable[ast.stmt], found: dict[str, bytes]) -> dict[str, bytes]:
    """A package counts whole."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        modules += [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []
        for top in (module.partition(".")[0] for module in modules):
            for file in sorted([*folder.glob(f"{top}.py"), *folder.glob(f"{top}/**/*.py")]):
                name = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
                if name not in found:
                    found[name] = file.read_bytes()
                    _neighbours(folder, ast.parse(found[name], file).body, found)
    return found


def function_version(function: Callable[..., Any]) -> str:
    """By its code and the values that it uses, not by its cell or line, which change when a notebook is run again."""
    return _digest(_described(function, {getattr(function, "__module__", None), "__main__"}, set()))


def _described(value: Any, own_modules: set[str | None], seen: set[int]) -> Iterator[str]:
    parts: Iterable[Any] = ()
    if isinstance(value, (list, tuple)):
        parts = value
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, (set, frozenset)):
        parts = sorted(value, key=repr)
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_consts, value.co_names
    elif isinstance(value, FunctionType) and (value.__module__ in own_modules or not seen):
        used = [value.__globals__.get(name) for name in _names(value.__code__)]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, *used, *cells
    elif isinstance(value, partial):
        own_modules.add(value.func.__module__)
        parts = value.func, value.args, value.keywords
    elif isinstance(value, MethodType):
        parts = value.__func__, value.__self__
    elif hasattr(value, "__wrapped__") and not isinstance(value, ModuleType):
        parts = (value.__wrapped__,)
    elif isinstance(value, type) and value.__module__ in own_modules:
        parts = [item for name, item in vars(value).items() if callable(item) or not name.startswith("_")]
    elif type(value).__module__ in own_modules:
        parts = type(value), *getattr(value, "__dict__", {}).values()
    else:
        text = value.pattern if isinstance(value, re.Pattern) else value
        yield repr(text) if type(text) in (str, bytes) else re.sub(r" at 0x\w+", "", repr(text))
        return
    yield "("
    if id(value) not in seen:
        for part in parts:
            yield from _described(part, own_modules, seen | {id(value)})
    yield ")"


def _names(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
    return [*code.co_names, *inner]


def _digest(parts: Iterable[object]) -> str:
    return sha256(ascii(list(parts)).encode()).hexdigest()[:32]
