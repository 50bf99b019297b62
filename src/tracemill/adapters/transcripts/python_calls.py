"""Reads tool calls that are written as Python, one to a line, as in Dolci's `function_calls`. Nothing is run."""

import ast
import re
import warnings
from typing import Any

# A tool's name may have characters that Python's names cannot.
_CALL = re.compile(r"([\w.-]+)(\(.*\))")
_JSON_WORDS = {"true": True, "false": False, "null": None}


def python_calls(text: str) -> list[dict[str, Any]] | None:
    """Returns the name and arguments of each call, or None unless every line is a call with named, plain values."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes that Python does not define
            return [_call(line.strip()) for line in text.split("\n") if line.strip()]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _call(line: str) -> dict[str, Any]:
    found = _CALL.fullmatch(line)
    call = found and ast.parse(f"tool{found[2]}", mode="eval").body
    if not found or not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise ValueError("not a call")
    if call.args or not all(keyword.arg for keyword in call.keywords):
        raise ValueError("an argument has no name")
    return {"name": found[1], "arguments": {keyword.arg: _value(keyword.value) for keyword in call.keywords}}


def _value(node: ast.expr | None) -> Any:
    """Returns a literal as a JSON value."""
    if isinstance(node, ast.Name) and node.id in _JSON_WORDS:
        return _JSON_WORDS[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return list(map(_value, node.elts))
    if isinstance(node, ast.Dict):
        return {str(_value(key)): _value(value) for key, value in zip(node.keys, node.values, strict=True)}
    value = ast.literal_eval(node) if node else ...
    if value is not None and type(value) not in (str, int, float, bool):
        raise ValueError("not a JSON value")
    return value
