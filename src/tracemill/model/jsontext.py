"""Parses JSON as real logs write it, and writes it back as strict JSON text."""

import json
import math
import re
from typing import Any

import msgspec

from tracemill.errors import BadRecord

MAX_DEPTH = 200
_CUT_OFF = "not valid JSON: the record is cut off"
LFS_OPENING = "version https://git-lfs.github.com/spec/"
LFS_POINTER = "a Git LFS pointer, not the file itself; `git lfs pull` fetches that"
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"

_SURROGATE = re.compile("[\ud800-\udfff]")


class NonFinite(float):
    """NaN or an infinity. JSON has neither, so `dumps` writes the strings "NaN", "Infinity" and "-Infinity"."""


def _encode_non_finite(value: Any) -> str:
    if isinstance(value, NonFinite):
        return json.dumps(float(value))
    raise BadRecord(f"holds a {type(value).__name__} where JSON is expected")


_decode = msgspec.json.Decoder().decode
_encoder = msgspec.json.Encoder(enc_hook=_encode_non_finite)
_encode = _encoder.encode


def loads(data: bytes | str) -> Any:
    """Decodes JSON, and also accepts NaN, infinities and lone surrogates. Raises `BadRecord`."""
    return loads_counting(data)[0]


def loads_counting(data: bytes | str) -> tuple[Any, int]:
    """Returns the decoded value, and how many lone surrogates became U+FFFD. Raises `BadRecord`."""
    try:
        try:
            return _decode(data), 0
        except (msgspec.DecodeError, UnicodeError):
            return _loads_leniently(data)
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None


def is_cut_off(text: str) -> bool:
    """Returns whether this is the beginning of a JSON object, and no more."""
    try:
        loads(text)
    except BadRecord as error:
        return text.lstrip().startswith("{") and str(error) == _CUT_OFF
    return False


def is_free_text(arguments: str) -> bool:
    """Returns whether a call's arguments are no attempt at a JSON object or list, as a patch or a program is not."""
    # Some logs encode the arguments twice, which puts a quote first.
    opening = arguments.lstrip().removeprefix('"').lstrip()[:1]
    return opening not in ("", "{", "[")


def dumps(value: Any) -> str:
    """Encodes a value as compact JSON text. Raises `BadRecord` if it is nested deeper than `MAX_DEPTH`."""
    try:
        text = _encode(value)
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    if len(text) > 2 * MAX_DEPTH and text.count(b"[") + text.count(b"{") > MAX_DEPTH:
        _check_depth(value)
    return text.decode()


def dumps_or_none(value: Any) -> str | None:
    """Encodes a value for a JSON column, in which an empty list or object is null."""
    return None if value is None or value == {} or value == [] else dumps(value)


def dumps_each(values: list[Any]) -> list[str | None]:
    """Returns `dumps_or_none` of each value, from a single call of the encoder."""
    try:
        texts = _encoder.encode_lines(values).decode().split("\n")[:-1]
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    if max(map(len, texts), default=0) > 2 * MAX_DEPTH:
        for text, value in zip(texts, values, strict=True):
            if text.count("[") + text.count("{") > MAX_DEPTH:
                _check_depth(value)
    return [None if text in ("null", "{}", "[]") else text for text in texts]


def finite(value: Any) -> float | None:
    """Returns a finite number, or a string that spells one, as a float. Returns None for anything else."""
    if value is None or type(value) is bool or not isinstance(value, (float, int, str)):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def without_surrogates(decoded: Any) -> tuple[Any, int]:
    """Returns a copy that Arrow and `dumps` can take, and how many lone surrogates became U+FFFD."""
    replaced = 0

    def clean(value: Any) -> Any:
        nonlocal replaced
        if type(value) is str:
            value, count = _SURROGATE.subn("\ufffd", value)
            replaced += count
        elif type(value) is float and not math.isfinite(value):
            return NonFinite(value)
        elif type(value) is list:
            return [clean(item) for item in value]
        elif type(value) is dict:
            return {clean(key): clean(item) for key, item in value.items()}
        return value

    return clean(decoded), replaced


def _loads_leniently(data: bytes | str) -> tuple[Any, int]:
    """Decodes what msgspec refused with Python's own parser, which accepts more and says where a fault lies."""
    try:
        text = data if isinstance(data, str) else data.decode(errors="surrogatepass")
        value = json.loads(text.removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        raise BadRecord(f"not valid UTF-8 at byte {error.start + 1}") from None
    except json.JSONDecodeError as error:
        if text.startswith(LFS_OPENING):
            raise BadRecord(LFS_POINTER) from None
        if text.startswith(("#", "//", "```"), error.pos):
            raise BadRecord(
                f"not valid JSON: it has {'a Markdown fence' if text[error.pos] == '`' else 'a comment'}"
            ) from None
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise BadRecord(_CUT_OFF) from None
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise BadRecord(f"not valid JSON: {error.msg.removesuffix(' at')} at {place}") from None
    except ValueError:
        raise BadRecord("not valid JSON: a number has too many digits") from None
    return without_surrogates(value)


def _check_depth(value: Any) -> None:
    """Raises `BadRecord` if a value is nested too deep. It goes level by level, so it cannot overflow the stack."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        level = [child for container in containers for child in container]
    raise BadRecord(TOO_DEEP)
