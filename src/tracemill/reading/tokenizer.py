"""Loads the tokenizer and the chat template that `--tokenizer` and `--chat-template` name."""

import copy
import hashlib
import io
import json
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tracemill import storage
from tracemill.errors import TracemillError, require_extra
from tracemill.model.ids import stable_id
from tracemill.options import Options
from tracemill.reading.files import decode
from tracemill.storage.blobs import Blob, BlobStore

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)
# A program that loads a tokenizer with torch hidden, and prints it pickled.
_WITHOUT_TORCH = """
import pickle, sys
sys.path[:], sys.modules["torch"], out, sys.stdout = sys.argv[2:], None, sys.stdout.buffer, sys.stderr
from tracemill.reading.tokenizer import _from_pretrained
pickle.dump(_from_pretrained(sys.argv[1]), out)
"""
# The checksum of the tokenizer that this process last stored or read, and that tokenizer.
_latest_stored: list[Any] = []


def load_tokenizer(options: Options) -> Any:
    """Returns the tokenizer with its chat template. A process loads each one only once."""
    template = None
    if options.chat_template:
        try:
            template = io.StringIO(decode(Path(options.chat_template).read_bytes()), newline=None).read()
        except (OSError, ValueError) as error:
            raise TracemillError(f"{options.chat_template}: cannot read the chat template: {error}") from None
    name = options.tokenizer or ""
    tokenizer = _with_template(name, template, _file_times(name))
    if not tokenizer.chat_template and "sft-tokens" in options.named_views:
        raise TracemillError(f"the tokenizer {name} has no chat template. Give one with --chat-template FILE")
    if options.chat_template:
        _check_syntax(tokenizer, options.chat_template)
    return tokenizer


@contextmanager
def loading_ahead(name: str | None) -> Iterator[None]:
    """Gives a `load_tokenizer` within the block a head start. No process that loads it outlives the block."""
    if not name or not find_spec("transformers"):
        yield
        return
    with closing(_loader(name, _file_times(name))) as loader:
        loader.begin()
        yield


def tokenizer_fingerprint(options: Options) -> str:
    """Returns a hash that changes whenever the tokens might."""
    tokenizer = load_tokenizer(options)
    parts = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, str(tokenizer.special_tokens_map)
    return stable_id(*parts, version("transformers"))


def store_tokenizer(options: Options, store: BlobStore) -> Blob:
    """Stores the loaded tokenizer for the workers, each of which would take seconds to load it by its name."""
    tokenizer = load_tokenizer(options)
    blob = store.put_bytes(pickle.dumps(tokenizer))
    _latest_stored[:] = blob.sha256, tokenizer
    return blob


def stored_tokenizer(blob: Blob) -> Any:
    """Returns the tokenizer that `store_tokenizer` stored."""
    if _latest_stored[:1] != [blob.sha256]:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        pickled = storage.read_bytes(blob.location)
        # Unpickling runs code, and others may be able to write to the store.
        if hashlib.sha256(pickled).hexdigest() != blob.sha256:
            raise TracemillError(f"{blob.location} changed during the build. Build again.")
        _latest_stored[:] = blob.sha256, _for_encoding(pickle.loads(pickled))
    return _latest_stored[1]


def _file_times(name: str) -> object:
    """Returns what a cache's key must hold beside the name, so that a folder which has changed is loaded again."""
    files = os.scandir(name) if os.path.isdir(name) else ()
    return tuple(sorted((file.name, file.stat().st_mtime_ns) for file in files))


@lru_cache(2)
def _with_template(name: str, template: str | None, file_times: object) -> Any:
    """Returns a copy of the tokenizer with this template, or with its own if `template` is None."""
    require_extra("transformers", "tokenize", "--tokenizer")
    tokenizer = copy.copy(_loader(name, file_times).tokenizer)
    tokenizer.chat_template = _with_fixed_date(tokenizer.chat_template if template is None else template)
    return tokenizer


@lru_cache(2)
def _loader(name: str, file_times: object) -> "_Loader":
    return _Loader(name)


class _Loader:
    """Loads one tokenizer, and keeps it.

    AutoTokenizer imports torch if it can, which takes seconds. Hiding torch here would break a caller's models, so
    another process does the loading.
    """

    def __init__(self, name: str) -> None:
        self._name, self._is_loaded = name, False
        self._child: subprocess.Popen[bytes] | None = None

    def begin(self) -> None:
        """Starts the other process, if one is needed and none runs."""
        if not (self._is_loaded or self._child) and "torch" not in sys.modules and find_spec("torch"):
            command = [sys.executable, "-c", _WITHOUT_TORCH, self._name, *sys.path]
            self._child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def close(self) -> None:
        """Ends the other process, so that a later build does not get the answer of one that was interrupted."""
        child, self._child = self._child, None
        if child:
            with child:
                child.kill()

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, checked to give character offsets."""
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        self.begin()
        name, child = self._name, self._child
        if child is None:
            found = _from_pretrained(name)
        else:
            with closing(self):
                # Unpickling needs this, and it takes a second that would otherwise come after the wait.
                import_module("transformers")
                pickled, _ = child.communicate()
            found = pickle.loads(pickled) if child.returncode == 0 else f"status {child.returncode}."
        if type(found) is str:
            raise TracemillError(f"cannot load the tokenizer {name}: {found} Give a model's name or a folder.")
        if not hasattr(found, "backend_tokenizer"):
            raise TracemillError(f"the tokenizer {name} gives no character offsets. Use one with a tokenizer.json.")
        self._is_loaded = True
        return _for_encoding(found)


def _for_encoding(tokenizer: Any) -> Any:
    """Switches off a tokenizer's truncation and padding, and restores a setting that pickling loses."""
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.encode_special_tokens = tokenizer.split_special_tokens
    return tokenizer


def _from_pretrained(name: str) -> Any:
    """Returns the tokenizer, or else a sentence that says why it cannot be loaded."""
    try:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        return str(error).strip().partition("\n")[0]


def _with_fixed_date(template: Any) -> Any:
    """Replaces today's date in a template with a fixed one, so that builds do not differ from day to day."""
    if isinstance(template, dict):
        return {name: _with_fixed_date(each) for name, each in template.items()}
    return template and _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), template)


def _check_syntax(tokenizer: Any, path: str) -> None:
    """Checks that the template is valid Jinja, by rendering one message with it."""
    from jinja2 import TemplateSyntaxError

    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise TracemillError(f"{path}, line {error.lineno}: not a Jinja template: {error.message}") from None
    except Exception:
        # A template may refuse this conversation and take the real ones. Those that it refuses are counted.
        return
