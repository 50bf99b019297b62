"""The lock on an open file that builds and recorders use to keep other processes out of a folder."""

import fcntl


def lock_file(descriptor: int, *, wait: bool) -> bool:
    """Locks an open file. Returns False if another holds the lock and `wait` is false.

    The system frees the lock when the file is closed or its holder dies. Locking one descriptor twice does no harm.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        if wait:
            raise
        return False
    return True
