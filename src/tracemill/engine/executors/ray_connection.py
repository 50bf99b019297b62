"""Join a Ray cluster that is already running. Nothing here may start one."""

import logging
import os
import socket
import threading
from concurrent.futures import Future
from urllib.parse import urlsplit

from tracemill.errors import TracemillError, UsageError, require_extra

_ANSWER_SECONDS = 5
_JOIN_SECONDS = 45
_REMEDY = "Check --ray, and that the cluster is up: tracemill never starts one."


def connect(address: str) -> bool:
    """False if this process had joined a cluster already. That one is then used, and must be left connected."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    # Without a host and a port, as for "local", Ray would start a cluster of its own.
    place = None if address == "auto" else _host_and_port(address)
    require_extra("ray", "ray", "--ray")
    if place:
        try:
            socket.create_connection(place, _ANSWER_SECONDS).close()
        except OSError as error:
            raise TracemillError(
                f"no Ray cluster answers at {address} ({error.strerror or error}). {_REMEDY}"
            ) from None
    import ray

    if ray.is_initialized():
        return False
    joined: Future[object] = Future()

    def join() -> None:
        try:
            joined.set_result(ray.init(address, log_to_driver=False, logging_level=logging.ERROR))
        except Exception as error:
            joined.set_exception(error)

    # Ray tries for many minutes if what answers is not a cluster.
    threading.Thread(target=join, daemon=True).start()
    try:
        joined.result(_JOIN_SECONDS)
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".") or f"no answer in {_JOIN_SECONDS} seconds"
        raise TracemillError(f"cannot join the Ray cluster at {address}: {cause}. {_REMEDY}") from None
    return True


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme in ("", "ray") and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError(f"--ray {address!r} is not the address of a running cluster. Give HOST:PORT, or auto.")
