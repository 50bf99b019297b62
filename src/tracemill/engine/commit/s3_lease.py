"""Lets one build at a time write to an S3 prefix.

Arrow cannot write an object only if it is absent. So each build puts a lease of its own and then looks for others: of
two that start together, at least one sees the other.
"""

import os
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import xxhash

from tracemill.errors import TracemillError
from tracemill.folder.manifest import CACHE_FOLDER
from tracemill.storage import s3

LEASES = f"{CACHE_FOLDER}/leases"
LIFETIME_SECONDS = 30
_RENEWAL_SECONDS = 5


class Lease:
    """An object under the prefix, which a thread keeps renewing for as long as the build runs."""

    def __init__(self, out: str) -> None:
        self._out, self._folder = out, f"{out}/{LEASES}"
        self._name = f"{_machine_id()}-{os.getpid()}-{uuid.uuid4().hex}"
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        self._put()
        self._renewer.start()
        try:
            self._displace_others()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(TracemillError):
            s3.remove(f"{self._folder}/{self._name}")

    def confirm(self) -> None:
        """Raises an error if the lease is lost. Other leases do not count: a build that is being refused has one."""
        self._pop_own(s3.entries(self._folder))

    def _pop_own(self, leases: dict[str, s3.Entry]) -> s3.Entry:
        """Takes this build's lease out of `leases`, or raises an error if it is not there."""
        if self._name not in leases:
            raise TracemillError(f"another build took over {self._out} while this one was stalled. Run it again.")
        return leases.pop(self._name)

    def _displace_others(self) -> None:
        """Removes the leases of dead builds, and refuses if one is alive. Ages go by the server's clock."""
        leases = s3.entries(self._folder)
        own = self._pop_own(leases)
        for name, other in leases.items():
            if own.modified - other.modified <= LIFETIME_SECONDS and not _holder_is_dead(name):
                raise TracemillError(
                    f"another build is writing {self._out}. Wait for it, or give -o another prefix. "
                    f"If it was killed, the prefix is free within {LIFETIME_SECONDS} seconds."
                )
            s3.remove(f"{self._folder}/{name}")

    def _put(self) -> None:
        s3.write_bytes(f"{self._folder}/{self._name}", b"lease")

    def _renew(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with suppress(TracemillError):
                # A lease that another build removed must stay lost.
                if s3.stat(f"{self._folder}/{self._name}"):
                    self._put()


def _machine_id() -> str:
    """Returns an id that is the same only where process ids mean the same. It is empty if the system has none."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return xxhash.xxh3_64_hexdigest((boot + os.readlink("/proc/self/ns/pid")).encode())
    except OSError:
        return ""


def _holder_is_dead(lease: str) -> bool:
    """Returns whether the process that took this lease ran on this machine and has ended."""
    machine, _, rest = lease.partition("-")
    if not machine or machine != _machine_id():
        return False
    try:
        os.kill(int(rest.partition("-")[0]), 0)
    except (OSError, ValueError) as error:
        return isinstance(error, ProcessLookupError)
    return False
