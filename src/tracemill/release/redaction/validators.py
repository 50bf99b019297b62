"""Tells real secrets, addresses and names from the code and prose that only match their patterns."""

import re
import sys
import warnings
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tracemill.release.redaction.policy import PLACEHOLDER

# What examples write in the place of a password.
NO_VALUE = ("pass", "password", "passwd", "pwd", "secret", "token")
_EXAMPLE_VALUE = re.compile(
    r"^(?:[<{\[*]|\$[{(]|\$[A-Z_a-z]+$|\$[A-Z_0-9]+$|%[(s]|%\w+%$)|\{\w*\}|\.\.\.|[xX*]{6}|^(.)\1+$"
    r"|example|(?i:your[_-]|change[_-]?me|placeholder|dummy|redacted)"
)
_WORDS = re.compile(r"[_./~-]*(?:(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,}+|[A-Za-z](?![A-Za-z0-9]))\d{0,4}+[_./:-]*+)+")
_VARIABLE = re.compile(r"[A-Za-z_]+\d?(?:[._][A-Za-z_]+\d*)+|(?i:pass(?:word|wd)?|pwd?)\d")
_WITH_FALLBACK = re.compile(r"[A-Za-z_]+(?:\??\.[A-Za-z_]+)+(?:\?\?|\|\|).*")
# The code from the end of a label, as in `ask("Password:"),show("...")`, to the next string.
_BETWEEN_STRINGS = re.compile(r"[),].*\w\(")
_NOT_A_PASSWORD = re.compile(r"(?i)[a-z_.-]*(?:pass|pwd|secret)[a-z_.-]*|none|null|true|false|string|required|[~.]?/.*")
# A header or a class, as in `X-Access-Token` and `GcpTokenProvider`.
_NAMES_A_CREDENTIAL = re.compile(
    r"(?=.*(?:Token|Secret|Key|Credential))(?:X-|_)?(?:[A-Z]+[a-z]{2,}\d*-?)+(?<!\d)(?:Id)?"
)
_TYPE = re.compile(r"(?=.*[a-z]{4})[a-z]?(?:[A-Z][a-z]+){2,}")
_QUALIFIED_TYPE = re.compile(r"[\w.]+P(?:rivate|ublic)Key[A-Za-z]*|_\w+\.[A-Z][A-Za-z]+")
_DOTTED_NAME = re.compile(r"[a-z]+(?:\.[A-Za-z]{0,12}+[a-z]*+\d?)+(?:[/-][a-z]+(?:Id|\d)?)*")
_FILE_PATH = re.compile(r"[~.]*/[a-z.]+/.*|.*\.(?:json|pem|key|txt|ya?ml)")
_CHARACTER_RUN = re.compile(r"[a-z]+|[A-Z]+|\d+")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{16,}")
_TOO_LONG_FOR_A_WORD = re.compile(r"[a-z]{20}|[A-Z]{20}")

_FILE_TYPES = frozenset("png jpg jpeg gif svg webp js ts css json txt html service socket patch yaml yml".split())
# RFC 2606 keeps these for examples and tests, so no one has an address there.
_RESERVED_DOMAIN = re.compile(r"(?:^|\.)example\.(?:com|org|net)$|\.(?:example|test|invalid|localhost)$")
_NO_ONES_MAILBOX = ("git", "noreply", "no-reply")

# Accounts that images and services come with, and what manuals write in the place of a name.
_SHARED_ACCOUNTS = (
    "user users username name you your me my root admin administrator ubuntu debian centos fedora ec2 runner node app "
    "jovyan vscode linuxbrew shared public default guest all agent sandbox test tester data dev work worker project "
    "projects workspace model models code src coder developer azure docker git www pi vagrant postgres codex claude "
    "example demo foo jenkins circleci travis gitlab gitpod codespace conda mamba nonroot openhands sagemaker airflow "
    "hadoop ray python django nginx redis mysql usuario utilisateur benutzer 用户 用户名 管理员"
).split()
_SHARED = re.compile("(?i)(?:{0})(?:[ ._-]?(?:{0}))?[0-9]{{0,2}}".format("|".join(_SHARED_ACCOUNTS)))
_NO_PERSON = re.compile(
    r"(?i)^(?:claude (?:code|opus|sonnet|haiku)|github|copilot|cursor|openhands|foo bar$)|\bbot$|\w\.\w*name$"
)

# After `/home/`, these are the pages of a site.
_PAGES = frozenset("index about login logout settings profile dashboard account search contact feed components".split())
_SOURCE_FILE = re.compile(
    r"(?i)\.(?:[jt]sx?|vue|svelte|s?css|(?:cs)?html?|py|rb|php|go|java|kt|cs|dart|json|md|png|svg)$"
)
_PATH_BEFORE = re.compile(r"(?a)(?:[\w.@~/-]|\[\w+\]|\(\w+\))*\Z")
# A flag as in `-I/home`, the letter of an escape, the end of a colour code, or the side of a diff.
_BEFORE_ROOT = re.compile(r"|-\w+|[A-Za-z]|\d+m")
_SITE = re.compile(r"\w\.(?:com|org|net|io|dev|app)$")
# No home folder lies anywhere below the first of these, nor right inside the second.
_SOURCE_TREES = frozenset("@ src api node_modules components pages views routes templates".split())
_SOURCE_FOLDERS = frozenset("app features modules screens lib public static assets controllers ui docs tests".split())
# As in `/gpfs/fs1/cluster/home`.
_DEEPEST_MOUNT = 3

# Words of programming that the dictionary lacks.
_JARGON = frozenset(
    "config configs conf utils util async repo repos auth backend frontend navbar json yaml html http https "
    "linux unix macos android numpy pytorch tensorflow cuda kafka mongo mongodb sqlite rust golang nodejs "
    "nextjs webapp webpack bash sudo init args impl eval evals venv temp bench testbed devops proj stdin "
    "stdout runtime plugin plugins dataset tokenizer llama qwen gemini openai anthropic github huggingface "
    "jupyter kubernetes".split()
)
# Software that may have an account or a home folder. To replace its name everywhere would break the code.
_SOFTWARE = sys.stdlib_module_names.union(
    "cpython pypy distutils setuptools pytest scipy sklearn matplotlib pydantic fastapi uvicorn gunicorn "
    "gradio streamlit langchain ollama vllm sglang mlflow wandb kaggle colab miniconda miniforge rstudio "
    "matlab pyspark laravel symfony wordpress drupal odoo maven gradle dotnet npm pnpm deno nuxt vite eslint "
    "typescript javascript rustup homebrew ansible terraform vercel netlify heroku supabase firebase grafana "
    "prometheus kibana elasticsearch opensearch clickhouse rabbitmq mariadb postgresql mssql minio traefik "
    "apache httpd gitea keycloak buildkite buildbot slurm mlir llvm cmake bazel ffmpeg opencv qemu podman".split()
)
# A shorter name may be any abbreviation, as `std` and `tmp` are.
_SHORTEST_NAME = 4
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^ ._-]")


class Hit(NamedTuple):
    """One match of a pattern, with the value in it."""

    match: re.Match[str]
    value: str
    # The text on either side of the whole match.
    before: bytes
    after: bytes


def looks_random(value: str) -> bool:
    """Tells whether a value switches between capitals, small letters and digits as keys do, and words seldom do."""
    runs = len(_CHARACTER_RUN.findall(value))
    if any(map(mixes_letters_and_digits, _UNBROKEN.findall(value))) or _TOO_LONG_FOR_A_WORD.search(value):
        return True
    if _WORDS.fullmatch(value):
        return len(value) >= 10 and runs > (0.35 if len(value) >= 16 else 0.5) * len(value)
    return runs >= 4 and any(map(str.isalpha, value))


def mixes_letters_and_digits(value: str) -> bool:
    return any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def is_example_value(value: str) -> bool:
    """Tells whether a value only shows where a secret would go, as `$TOKEN`, `<your key>` and `xxxxxxxx` do."""
    return bool(_EXAMPLE_VALUE.search(value)) or value.lower() in NO_VALUE


def is_key(hit: Hit) -> bool:
    """Tells whether the value is random and no example."""
    return looks_random(hit.value) and not is_example_value(hit.value)


def is_vendor_key(hit: Hit) -> bool:
    """Tells whether a value with a vendor's prefix is a key, and not the end of a word such as `task-...`."""
    return not (hit.value.startswith(("sk", "xai")) and hit.before[-1:].isalpha()) and is_key(hit)


def is_assigned_secret(hit: Hit) -> bool:
    """Tells whether what is assigned to a name such as `password` is a secret, and not code, a path or prose."""
    key, value = hit.match["key"], hit.value
    quoted = hit.match["bare"] is None
    if is_example_value(value) or "://" in value or (" " in value and key.lower() != "passphrase"):
        return False
    if _NAMES_A_CREDENTIAL.fullmatch(value) or (not quoted and _QUALIFIED_TYPE.fullmatch(value)):
        return False
    if not quoted and not key.isupper() and _TYPE.fullmatch(value):
        return False
    # The value is a function that is called, or a container that is indexed.
    if not quoted and hit.after[:1] in (b"(", b"[") and re.fullmatch(r"=*[\w.]+(?:(?:::|[?=])[\w.]+)*", value):
        return False
    if (_BETWEEN_STRINGS if quoted else _WITH_FALLBACK).fullmatch(value):
        return False
    if not quoted and _VARIABLE.fullmatch(value) and not key.isupper():
        return len(value) >= 20 and "." not in value and looks_random(value)
    # Without quotes a plain word is most often a variable or prose, except in an environment file.
    literal = quoted or (key.isupper() and hit.match["sign"] == "=")
    if "pass" not in key.lower() and _DOTTED_NAME.fullmatch(value):
        return False
    # Many things are called a token or a key, so those values must look more like a secret than a password must.
    if key.lower() in ("token", "_key"):
        return len(value) >= 16 and looks_random(value) and not _FILE_PATH.fullmatch(value)
    if "pass" not in key.lower() and key.lower() != "pwd":
        unusual = looks_random(value) or (literal and mixes_letters_and_digits(value))
        return len(value) >= 8 and unusual and not _FILE_PATH.fullmatch(value)
    if len(value) < 6 or _NOT_A_PASSWORD.fullmatch(value):
        return False
    return literal or mixes_letters_and_digits(value) or (len(value) >= 12 and looks_random(value))


def is_pgpass(hit: Hit) -> bool:
    """Tells whether the last field of a line like those of `.pgpass` is a password."""
    is_word = hit.value.isalpha() and hit.value.islower()
    return not is_word and not is_example_value(hit.value) and hit.value.count(":") <= 1


def is_given_password(hit: Hit) -> bool:
    """Tells whether the word after a program's password flag could be a password."""
    value = hit.value
    return len(value) >= 6 and (mixes_letters_and_digits(value) or looks_random(value)) and not is_example_value(value)


def is_cookie(hit: Hit) -> bool:
    """Tells whether a cookie header holds a long random value."""
    parts = re.findall(r"=([^\s;]+)", re.sub(PLACEHOLDER, "", hit.value))
    return any(len(part) >= 16 and looks_random(part) for part in parts)


def is_email(hit: Hit) -> bool:
    """Tells whether the match is someone's address, and not code, a file's name, a URL's password or an example."""
    local, _, domain = re.sub("%(?:25)?40", "@", hit.value.lower()).partition("@")
    is_code = hit.after[:1] in (b"(", b"_") or domain.startswith(("self.", "np.", "torch."))
    is_file = domain.rpartition(".")[2] in _FILE_TYPES
    is_url_password = re.search(rb"://[^\s/@]*:[^\s/@]*\Z", hit.before)
    return not (is_code or is_file or is_url_password or local in _NO_ONES_MAILBOX or _RESERVED_DOMAIN.search(domain))


def is_author(hit: Hit) -> bool:
    """Tells whether an author's name is a person's, and not that of a bot or a shared account."""
    return not _SHARED.fullmatch(hit.value) and not _NO_PERSON.search(hit.value)


def is_user(hit: Hit) -> bool:
    """Tells whether the folder after `/home` or `/Users` is named for a person."""
    name = hit.value
    if _SHARED.fullmatch(name) or name.lower() in _PAGES or (_SOURCE_FILE.search(name) and hit.after != b"/"):
        return False
    if not re.match(r"/(?:home|Users|c/)", hit.match[0]):
        return True
    # In `https://example.com/home/news`, the last word is a page. The value of a parameter may be a path.
    if re.search(rb"https?://[^\s\"'=]*\Z", hit.before):
        return False
    path = _PATH_BEFORE.search(hit.before.decode(errors="ignore"))
    return _is_home_folder(path[0] if path else "", name)


def _is_home_folder(parent: str, name: str) -> bool:
    """Tells whether `PARENT/home/NAME` is someone's home folder, and not a part of a program or a site."""
    if _BEFORE_ROOT.fullmatch(parent):
        return True
    folders = parent.lower().split("/")
    if not _SOURCE_TREES.isdisjoint(folders) or folders[-1] in _SOURCE_FOLDERS or _SITE.search(folders[0]):
        return False
    is_mount = not folders[0] and len(folders) <= 1 + _DEEPEST_MOUNT and not {"home", "users"}.intersection(folders)
    return is_mount or not is_ordinary(name)


@lru_cache(4096)
def is_ordinary(name: str) -> bool:
    """Tells whether a name could as well be a word or several, as `mark` and `build-agent` could, and `alice` not."""
    if not name.isascii():
        return len(name) < 3
    if len(name) < _SHORTEST_NAME or not any(map(str.isalpha, name)):
        return True
    parts = _NAME_PART.findall(name.lower() if name[1].isupper() else name)
    return all(part.isalpha() for part in parts) and all(map(_is_word, map(str.lower, parts)))


def _is_word(word: str) -> bool:
    """Tells whether a word in small letters is English or names software.

    The dictionary spells people's names with a capital, so it does not know them in small letters.
    """
    return word in _JARGON or word in _SOFTWARE or bool(_dictionary().lookup(word))


@cache
def _dictionary() -> Any:
    from spylls.hunspell import Dictionary

    # It leaves its files for the garbage collector to close.
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        return Dictionary.from_files("en_US")
