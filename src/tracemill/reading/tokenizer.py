"""Load the tokenizer and chat template that sft-tokens renders with."""

import copy
import io
import json
import os
import pickle
import re
import subprocess
import sys
from datetime import date
from functools import lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tracemill.errors import TracemillError, require_extra
from tracemill.model.ids import stable_id
from tracemill.options import Options
from tracemill.reading.files import decode

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)
_WITHOUT_TORCH = """
import pickle, sys
sys.path[:], sys.modules["torch"], out, sys.stdout = sys.argv[2:], None, sys.stdout.buffer, sys.stderr
from tracemill.reading.tokenizer import _from_pretrained
pickle.dump(_from_pretrained(sys.argv[1]), out)
"""


def load_tokenizer(options: Options) -> Any:
    template = None
    if options.chat_template:
        try:
            template = io.StringIO(decode(Path(options.chat_template).read_bytes()), newline=None).read()
        except (OSError, ValueError) as error:
            raise TracemillError(f"{options.chat_template}: cannot read the chat template: {error}") from None
    name = options.tokenizer or ""
    changes = tuple(sorted((f.name, f.stat().st_mtime_ns) for f in os.scandir(name))) if os.path.isdir(name) else ()
    tokenizer = _load(name, template, changes)
    if not tokenizer.chat_template and "sft-tokens" in options.named_views:
        raise TracemillError(f"the tokenizer {name} has no chat template. Give one with --chat-template FILE")
    if options.chat_template:
        _check_syntax(tokenizer, options.chat_template)
    return tokenizer


def tokenizer_fingerprint(options: Options) -> str:
    """Changes whenever the tokens may."""
    tokenizer = load_tokenizer(options)
    parts = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, str(tokenizer.special_tokens_map)
    return stable_id(*parts, version("transformers"))


@lru_cache(2)
def _load(name: str, template: str | None, changes: object) -> Any:
    tokenizer = copy.copy(_pretrained(name, changes))
    tokenizer.chat_template = _undated(tokenizer.chat_template if template is None else template)
    return tokenizer


@lru_cache(2)
def _pretrained(name: str, changes: object) -> Any:
    require_extra("transformers", "tokenize", "--tokenizer")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if "torch" in sys.modules or not find_spec("torch"):
        tokenizer = _from_pretrained(name)
    else:
        # AutoTokenizer imports torch if it can, which takes seconds. Hiding it here would break a caller's models.
        child = subprocess.run([sys.executable, "-c", _WITHOUT_TORCH, name, *sys.path], capture_output=True)
        tokenizer = pickle.loads(child.stdout) if child.returncode == 0 else f"status {child.returncode}."
    if type(tokenizer) is str:
        raise TracemillError(f"cannot load the tokenizer {name}: {tokenizer} Give a model's name or a folder.")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TracemillError(f"the tokenizer {name} gives no character offsets. Use one with a tokenizer.json.")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.encode_special_tokens = tokenizer.split_special_tokens
    return tokenizer


def _from_pretrained(name: str) -> Any:
    """The tokenizer, or why it cannot be had."""
    try:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        return str(error).strip().partition("\n")[0]


def _undated(template: Any) -> Any:
    """Some templates print today's date, which would make each day's build differ."""
    if isinstance(template, dict):
        return {name: _undated(each) for name, each in template.items()}
    return template and _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), template)


def _check_syntax(tokenizer: Any, path: str) -> None:
    from jinja2 import TemplateSyntaxError

    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise TracemillError(f"{path}, line {error.lineno}: not a Jinja template: {error.message}") from None
    except Exception:
        # A template may refuse this conversation and take the real ones. Those that it refuses are counted.
        return
