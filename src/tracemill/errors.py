"""The errors that users see, and the messages that several parts of the package share."""

import glob
import os
import shlex
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class TracemillError(Exception):
    """The work cannot be done. The message names the place, the cause and the remedy."""


class UsageError(TracemillError):
    """An option or argument is wrong."""


class BadRecord(ValueError):
    """One input record cannot be stored. It becomes a row of `rejects` and the build goes on."""


class Notice(str):
    """A message that travels with the warnings, but reports no fault."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> UsageError:
    """Returns the error for a name that is not known, with the closest match and all the choices."""
    choices = list(known)
    hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, choices, n=1))
    return UsageError(f"unknown {what} {name!r}.{hint} Choose from: {', '.join(choices)}")


def unreadable(location: str, error: OSError) -> TracemillError:
    """Returns the error for a source file or folder that cannot be read, with the flag that skips it."""
    pattern = shlex.quote(glob.escape(os.path.basename(location.rstrip("/"))))
    return TracemillError(
        f"{location} cannot be read: {error.strerror or error}. Mend that, or pass over it with --ignore {pattern}"
    )


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Checks that an optional module is installed, and otherwise names the extra that has it."""
    if find_spec(module) is None:
        raise TracemillError(
            f"{purpose} needs {module}, which is not installed. "
            f"Install the `{extra}` extra, tracemill[{extra}]: in a checkout, pip install '.[{extra}]'"
        )
