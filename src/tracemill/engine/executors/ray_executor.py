"""Runs tasks on a Ray cluster that is already up. Tasks use storage themselves; only names and counts come back."""

import logging
import os
import pickle
import socket
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from tracemill import storage
from tracemill.engine.executors import ray_node
from tracemill.engine.state import code_version
from tracemill.engine.tasks import Result, Task, died_twice
from tracemill.errors import TracemillError, UsageError, require_extra
from tracemill.options import Options
from tracemill.storage.blobs import BlobStore

# One runs and one waits, so that no core idles while the driver answers.
_TASKS_PER_CORE = 2
_CHECK_SECONDS = 300
_CLOSE_SECONDS = 10
_ANSWER_SECONDS = 5
_JOIN_SECONDS = 45
_REMEDY = "Check --ray, and that the cluster is up: tracemill never starts one."


class RayExecutor:
    """An `Executor` on Ray. It checks that every node can read `inputs`, the tokenizer and the work folder."""

    def __init__(self, address: str, options: Options, inputs: Sequence[str]) -> None:
        self._own_connection = _connect(address)
        import ray

        self._ray, self._address, self._most_tasks = ray, address, options.workers
        self._remote = ray.remote(max_retries=1)(_entry_point(code_version()))
        self._settings = ray_node.driver_settings()
        self._running: dict[Any, int] = {}
        self._stores: set[BlobStore] = set()
        try:
            self._on_every_node(_CHECK_SECONDS, ray_node.check_inputs, inputs, options)
        except BaseException:
            self.close()
            raise

    def expect(self, weight: int) -> None:
        """Does nothing, since the cluster starts its own workers."""

    def run(self, tasks: Sequence[Task], store: BlobStore) -> Iterator[tuple[int, Result]]:
        if store not in self._stores:
            proof = store.put_bytes(uuid.uuid4().bytes)
            self._on_every_node(_CHECK_SECONDS, ray_node.check_store, store, proof)
            self._stores.add(store)
        waiting = deque(sorted(range(len(tasks)), key=lambda at: -tasks[at].weight))
        limit = self._task_limit()
        while waiting or self._running:
            while waiting and len(self._running) < limit:
                at = waiting.popleft()
                request = ray_node.encode_call(self._settings, Task.run, tasks[at], store)
                self._running[self._remote.remote(request)] = at
            ready, _ = self._ray.wait(list(self._running), timeout=1)
            if not ready:
                limit = self._task_limit()
            for call in ready:
                at = self._running.pop(call)
                yield at, self._answer(call, tasks[at].label, f"{tasks[at].label}: a Ray node")

    def close(self) -> None:
        try:
            for call in self._running:
                self._ray.cancel(call, force=True)
            if self._running:
                self._ray.wait(list(self._running), num_returns=len(self._running), timeout=_CLOSE_SECONDS)
            for store in self._stores:
                with suppress(TracemillError):
                    if storage.is_remote(store.folder):
                        self._on_every_node(_CLOSE_SECONDS, BlobStore.clear_scratch, store)
        finally:
            if self._own_connection:
                self._ray.shutdown()

    def _nodes(self) -> list[dict[str, Any]]:
        """Returns the living nodes that have a CPU."""
        if nodes := [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]:
            return nodes
        raise TracemillError(f"the Ray cluster at {self._address} has no node with a CPU. Add one, and run it again.")

    def _task_limit(self) -> int:
        """Returns how many tasks to have under way. That changes as nodes come and go."""
        cores = int(sum(node["Resources"]["CPU"] for node in self._nodes()))
        return self._most_tasks or _TASKS_PER_CORE * cores

    def _on_every_node(self, seconds: float, function: Callable[..., None], *arguments: Any) -> None:
        """Calls the function once on each node. An error names the node that it came from."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        request, calls = ray_node.encode_call(self._settings, function, *arguments), {}
        for node in self._nodes():
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            call = self._remote.options(num_cpus=0, scheduling_strategy=there).remote(request)
            calls[call] = f"the Ray node {node['NodeManagerAddress']} ({node['NodeID'][:8]})"
        ready, late = self._ray.wait(list(calls), num_returns=len(calls), timeout=seconds)
        for call in ready:
            try:
                self._answer(call, "a check", "it")
            except TracemillError as error:
                raise TracemillError(f"{calls[call]}: {error}") from None
        if late:
            raise TracemillError(f"{calls[late[0]]} started no worker in {seconds} seconds. Check the cluster's logs.")

    def _answer(self, call: Any, label: str, node: str) -> Any:
        """Returns the result of a finished call, or raises its error."""
        faults = self._ray.exceptions
        try:
            answer = self._ray.get(call)
        except (faults.WorkerCrashedError, faults.NodeDiedError, faults.OutOfMemoryError) as error:
            raise died_twice(label, type(error).__name__) from None
        except faults.RayError as error:
            raise TracemillError(f"{label}: Ray failed: {str(error).strip().splitlines()[-1]}") from None
        if isinstance(answer, str):
            raise TracemillError(f"{node} {answer}. Install the same packages there as on this machine.")
        if isinstance(outcome := pickle.loads(answer), BaseException):
            raise outcome
        return outcome


def _entry_point(expected_code: str) -> Callable[[bytes], bytes | str]:
    """Returns the function that Ray runs, which answers with a pickle, or with the text of a refusal.

    A nested function is sent whole, so it runs even on a node that lacks tracemill.
    """

    def tracemill_task(request: bytes) -> bytes | str:
        try:
            from tracemill.engine import state
            from tracemill.engine.executors import ray_node
        except ImportError as error:
            return f"cannot import tracemill ({error})"
        if state.code_version() != expected_code:
            return "has another version of tracemill, Python, pyarrow, polars, numpy, msgspec or an adapter plug-in"
        return ray_node.serve(request)

    return tracemill_task


def _connect(address: str) -> bool:
    """Joins the cluster, and never starts one.

    Returns False if this process had joined a cluster already. That one is then used, and must be left connected.
    """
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
