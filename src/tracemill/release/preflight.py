"""Checks a request for a release before any work is done, and reads its key and the user's lists."""

import os
import secrets
import tempfile
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from tracemill import storage
from tracemill.errors import TracemillError, UsageError, require_extra
from tracemill.folder import manifest
from tracemill.options.release import ReleaseOptions
from tracemill.release.lists import Entry, env_secrets, listed_entries
from tracemill.release.redaction.names import name_model
from tracemill.storage import local

_SHORTEST_KEY = 16
# What each kind of finding needs of the `release` extra.
_MODULES = {"secret": "kingfisher_sdk", "user": "spylls", "phone": "phonenumbers", "financial": "stdnum"}

# The ids that the Hugging Face Hub takes in a card: https://huggingface.co/docs/hub/repositories-licenses
_ON_THE_HUB = """
mit apache-2.0 cc-by-4.0 cc-by-sa-4.0 cc-by-nc-4.0 cc-by-nc-sa-4.0 cc-by-nc-nd-4.0 cc-by-nd-4.0 cc0-1.0 gpl-3.0 other
afl-3.0 agpl-3.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0 bigscience-openrail-m
bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-nc-2.0
cc-by-nc-3.0 cc-by-nc-nd-3.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-sa-3.0 cdla-permissive-1.0 cdla-permissive-2.0
cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 eupl-1.2
fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 grok2-community h-research intel-research isc lgpl lgpl-2.1
lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4 lppl-1.3c mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1
openmdw-1.0 openrail openrail++ osl-3.0 pddl postgresql unknown unlicense wtfpl zlib
""".split()


class Plan(NamedTuple):
    """The parts of a release that are settled before there is a build."""

    # The path of the private review file.
    review: str
    key: bytes
    listed: list[Entry]
    # The values of `--secrets-from`.
    given: list[str]
    warnings: list[str]


def prepare(out: str, public: str | None, options: ReleaseOptions) -> Plan:
    """Returns the plan of a release, or raises if it cannot succeed, so that a long build need not run first."""
    if not public and not options.dry_run:
        raise UsageError("no folder to write given. Use: tracemill release OUT -o PUBLIC --license ID")
    for kind, module in _MODULES.items():
        if kind in options.kinds:
            require_extra(module, "release", "a release")
    if options.keep_images:
        require_extra("PIL", "release", "--keep-images")
    # The review file is always local. For a remote folder it goes into the current one.
    beside = _resolved(public or out)
    if storage.is_remote(beside):
        beside = beside.rpartition("/")[2]
    review = _resolved(options.review or f"{beside}.review.jsonl")
    settings = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    key_file = _resolved(options.key_file or f"{settings}/tracemill/release.key")
    for flag, path in (("--review", review), ("--key-file", key_file)):
        if storage.is_remote(path) or os.path.isdir(path):
            raise UsageError(f"{flag} {path}: give the name of a local file")
    lists = [*options.redact_file, *options.secrets_from]
    if any(_is_within(review, path) for path in (key_file, *lists)):
        raise UsageError(f"--review {review} would overwrite a file that the release reads. Name another.")
    if public:
        _check_public(out, public, [review, key_file, *lists])
    listed = listed_entries(options)
    given, warnings = env_secrets(options.secrets_from)
    if "name" in options.kinds:
        name_model(options.names_model)
    return Plan(review, _read_key(Path(key_file)), listed, given, warnings + licence_warnings(options.license))


def _resolved(location: str) -> str:
    location = storage.absolute(location)
    return location if storage.is_remote(location) else os.path.realpath(location)


def _is_within(inner: str, outer: str) -> bool:
    # On macOS, `OUT` and `out` are one folder.
    return Path(_resolved(inner).casefold()).is_relative_to(_resolved(outer).casefold())


def _check_public(out: str, public: str, private_files: list[str]) -> None:
    """Raises if releasing to `public` would overwrite other data, or publish a private file."""
    if _is_within(public, out) or _is_within(out, public):
        raise UsageError(f"{public} and the built folder {out} overlap. Release to a folder beside it.")
    for path in private_files:
        if _is_within(path, public):
            raise UsageError(f"{path} is private and lies inside {public}. Keep it somewhere else.")
    folder = _resolved(public)
    if manifest.is_built(folder):
        if manifest.read_manifest(folder)["kind"] != "release":
            raise TracemillError(f"{public} is a build, which a release would replace. Release to another folder.")
    elif os.path.isfile(folder) or (os.path.isdir(folder) and not local.is_empty(folder)):
        raise TracemillError(f"{public} holds data and is not a release. Release to a new or empty folder.")


def _read_key(path: Path) -> bytes:
    """Returns the key in the file, which is made on first use.

    The file appears whole, and only once, even if two releases start together.
    """
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as fresh, suppress(FileExistsError):
                print(secrets.token_hex(32), file=fresh, flush=True)
                os.link(fresh.name, path)
        key = path.read_bytes().strip()
    except OSError as error:
        raise TracemillError(f"{path}: cannot use the key file: {error.strerror}. Name one with --key-file.") from None
    if len(key) < _SHORTEST_KEY:
        raise TracemillError(f"{path}: a key needs {_SHORTEST_KEY} bytes or more. Remove the file to get a new one.")
    return key


def licence_warnings(licence: str | None) -> list[str]:
    """Returns a warning if the Hub does not list the licence. It is no error, since that list grows."""
    if licence is None or licence in _ON_THE_HUB:
        return []
    # Letter for letter, `mit-licence` is nearest to `unlicense`.
    typed = licence.replace("licence", "").replace("license", "").strip("-_") if licence[:2] != "un" else licence
    nearest = max(_ON_THE_HUB, key=lambda known: (known.startswith(typed), SequenceMatcher(None, typed, known).ratio()))
    return [
        f"--license {licence} is not on the Hub's list, so an upload may be refused. The nearest is {nearest}; "
        "for terms of your own, use other."
    ]
