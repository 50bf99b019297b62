"""Finds out who may not read the logs, so that they may not read the build either."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from stat import S_IRGRP, S_IROTH, S_IRWXG, S_IRWXO, S_IXGRP, S_IXOTH

from tracemill import storage


def closed_bits(locations: Iterable[str], out: str) -> int:
    """Returns the mode bits of the group, of others or of both, if one of these files is closed to them.

    A closed folder on the way to a file counts too, unless it also encloses `out`.
    """
    if storage.is_remote(out):
        return 0
    enclosing = set(Path(os.path.realpath(out)).parents)

    @cache
    def of_folders(folder: str) -> int:
        real, bits = Path(os.path.realpath(folder)), 0
        for step in {real, *real.parents} - enclosing:
            bits |= _denied(step.stat().st_mode, S_IXGRP, S_IXOTH)
        return bits

    closed = 0
    for location in locations:
        if not storage.is_remote(location) and os.path.exists(location):
            real = os.path.realpath(location) if os.path.islink(location) else location
            closed |= _denied(os.stat(real).st_mode, S_IRGRP, S_IROTH) | of_folders(os.path.dirname(real))
            if closed == S_IRWXG | S_IRWXO:
                break
    return closed


def close_to(folder: Path, bits: int) -> None:
    """Takes these mode bits from the folder."""
    if (mode := folder.stat().st_mode) & bits:
        folder.chmod(mode & ~bits)


def _denied(mode: int, of_group: int, of_others: int) -> int:
    """Returns all bits of the group if `mode` lacks `of_group`, and all bits of others if it lacks `of_others`."""
    return (0 if mode & of_group else S_IRWXG) | (0 if mode & of_others else S_IRWXO)
