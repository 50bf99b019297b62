"""Puts one folder in the place of another, in one step where the system can."""

import ctypes
import errno
import os

_AT_FDCWD = -100
# RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS.
_EXCHANGE = 2
_UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ENOTSUP)


def exchange(first: str, second: str) -> bool:
    """Swaps two folders atomically. Returns False if the system or the file system cannot."""
    libc = ctypes.CDLL(None, use_errno=True)
    paths = os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(*paths, _EXCHANGE)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code), second)
    return not failed


def replace_folder(new: str, target: str, aside: str) -> None:
    """Moves `new` to `target`, and the folder that was there, if any, to `new`.

    Where the two cannot be exchanged, the old one passes through `aside`, and `put_back` mends an interruption. Only a
    whole folder ever lies at `aside`: it is never removed from there.
    """
    if not os.path.exists(target):
        os.rename(new, target)
    elif not exchange(new, target):
        os.rename(target, aside)
        try:
            os.rename(new, target)
        finally:
            put_back(target, aside)
        os.rename(aside, new)


def put_back(target: str, aside: str) -> None:
    """Restores the old folder if a replacement stopped halfway."""
    if os.path.isdir(aside) and not os.path.exists(target):
        os.rename(aside, target)


def sync(path: str) -> None:
    """Makes a file, or the entries of a folder, survive a power loss."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
