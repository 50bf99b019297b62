"""The `Recorder`, through which a program records its run."""

import errno
import hashlib
import multiprocessing
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

from tracemill.errors import TracemillError, UsageError, unknown_name
from tracemill.model.ideas.changes import DIRECTIONS
from tracemill.record import arguments
from tracemill.record.calls import call_event, parse_response, token_lines
from tracemill.record.episodes import pack_episode
from tracemill.record.files import LOCK_FILE, append_lines, append_packed, json_lines, locked
from tracemill.record.rollouts import Rollout
from tracemill.record.session import Session, save_early_settings
from tracemill.record.timings import Span, append_timings, checked_span


@lru_cache(8)
def _shared_session(recorder_id: str, folder: Path) -> Session:
    """Returns the one session of a recorder in this process.

    A pool unpickles a recorder anew for each task, and each copy would otherwise read all events again.
    """
    return Session(folder)


def _writer_id(recorder_id: str) -> str:
    """Returns the id by which a build tells a restart. The workers of one program share theirs."""
    if multiprocessing.parent_process() is None:
        return recorder_id
    # A program draws this key as it starts, and its children inherit it.
    return hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:32]


class Recorder:
    """Writes a run's ideas, model calls, timings and rollouts to a folder that `build-dataset` reads.

    An existing folder is resumed. Each record is in its file when its method returns, so a kill costs at most the
    one being written. Threads and processes may share a recorder, or open their own on the same folder.

    `token_trace` keeps the text of model calls. `export_trajectory` writes trajectory.jsonl on close. `task`,
    `metric_direction` and `baseline_score` describe the run; one that is left out keeps its recorded value.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        token_trace: bool = False,
        export_trajectory: bool = True,
        *,
        task: str | None = None,
        metric_direction: Literal["maximize", "minimize"] | None = None,
        baseline_score: float | None = None,
    ) -> None:
        settings: dict[str, Any] = {}
        if task is not None:
            settings["task"] = arguments.text("task", task)
        if metric_direction is not None:
            if metric_direction not in DIRECTIONS:
                raise unknown_name("metric direction", str(metric_direction), DIRECTIONS)
            settings["metric_direction"] = metric_direction
        if baseline_score is not None:
            settings["baseline_score"] = arguments.number("baseline_score", baseline_score)
        if "://" in os.fspath(folder):
            raise UsageError(f"{folder}: a recorder writes to a local folder. Copy that elsewhere afterwards.")
        self.folder = Path(folder).expanduser().resolve()
        self.token_trace = token_trace
        self.export_trajectory = export_trajectory
        self._closed = False
        self._id = uuid.uuid4().hex
        self._writer = {"id": _writer_id(self._id), "opened_at": time.time()}
        self._reset_process_state()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not os.access(self.folder, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            if settings and not self._has_session():
                save_early_settings(self.folder, settings)
            # Another recorder may have begun one just now, without these settings.
            if self._has_session():
                with self._locked_session() as session:
                    session.configure(settings)
                    session.save_tree()
        except OSError as error:
            raise TracemillError(f"cannot record to {self.folder}: {error.strerror}") from error

    def idea(self, node_id: str | int, hypothesis: str, parent_id: str | int | None = None) -> None:
        """Records an idea as proposed by the latest `call` of this thread or asyncio task, if there is one.

        Recording the same idea again changes nothing.
        """
        self._check_open()
        node_id = arguments.word("node_id", node_id)
        hypothesis = arguments.text("hypothesis", hypothesis)
        parent_id = None if parent_id is None else arguments.word("parent_id", parent_id)
        with self._locked_session() as session:
            session.propose(node_id, hypothesis, parent_id, self._latest_turn.get())

    def result(
        self,
        node_id: str | int,
        score: float | None = None,
        status: str | None = None,
        insight: str | None = None,
        *,
        test_score: float | None = None,
    ) -> None:
        """Records how an idea fared. What is left out keeps its value, except that an open idea becomes `done`."""
        self._check_open()
        given = {
            "score": (arguments.number, score),
            "status": (arguments.word, status),
            "insight": (arguments.text, insight),
            "test_score": (arguments.number, test_score),
        }
        outcome = {name: check(name, value) for name, (check, value) in given.items() if value is not None}
        with self._locked_session() as session:
            session.complete(arguments.word("node_id", node_id), outcome)

    def ideas(self) -> dict[str, dict[str, Any]]:
        """Returns the ideas by id: `parent_id`, `hypothesis`, `status`, `score`, `test_score` and `insight`."""
        if not self._has_session():
            return {}
        with self._locked_session() as session:
            return session.ideas()

    def call(self, messages: Any, response: Any, *, system: Any = None, tools: Any = None) -> None:
        """Records what was sent and the OpenAI or Anthropic response, as SDK objects or dicts.

        Without `token_trace`, only the model, the token counts and the finish reason are kept.
        """
        self._check_open()
        parsed = parse_response(response)
        lines = token_lines(messages, parsed, system, tools) if self.token_trace else []
        with self._locked_session() as session:
            turn = session.note_call(call_event(parsed))
            if lines:
                append_lines(self.folder / "tokens.jsonl", json_lines({"turn": turn} | line for line in lines))
        # Of several choices, any one may be behind the next idea.
        self._latest_turn.set(turn if len(parsed.replies) == 1 else None)

    @contextmanager
    def timed(
        self,
        scope: str,
        *,
        side: str | None = None,
        generation: int | None = None,
        index: int | None = None,
        parallel_workers: int | None = None,
    ) -> Iterator[None]:
        """Records how long the block takes, even if it raises."""
        self._check_open()
        span = checked_span(scope, side, generation, index, parallel_workers)
        started_at, start = time.time(), time.perf_counter()
        try:
            yield
        finally:
            self._append_timings([(span, time.perf_counter() - start, started_at)])

    @contextmanager
    def timed_batch(
        self, size: int, *, side: str | None = None, generation: int | None = None, parallel_workers: int | None = None
    ) -> Iterator[None]:
        """Times a pool of `size` members: an `evaluation` row with an equal share for each, and a `generation` row."""
        self._check_open()
        size = arguments.whole("size", size, 0)
        whole = checked_span("generation", side, generation, size, parallel_workers)
        started_at, start = time.time(), time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            members = [(whole._replace(scope="evaluation", member=at), seconds / size, None) for at in range(size)]
            self._append_timings([*members, (whole, seconds, started_at)])

    def rollout(
        self,
        task: Any = None,
        *,
        group: str | int | None = None,
        step: int | None = None,
        phase: Literal["train", "eval"] | None = None,
        model: str | None = None,
    ) -> Rollout:
        """Opens a rollout for a `with` block. It is written when the block ends, as failed if the block raises.

        Advantages are measured among the rollouts of one step and phase that share a `group`, or else a `task`.
        Those that a restart records again are a group of their own.
        """
        self._check_open()
        return Rollout(self.folder, self._writer, task, group, step, phase, model)

    def episode(self, episode: Any) -> None:
        """Records a verifiers Episode or its dict, with every array in binary."""
        self._check_open()
        append_packed(self.folder, "episodes", pack_episode(episode))

    def close(self) -> None:
        """Saves the idea tree and writes trajectory.jsonl, if there are ideas or calls. Closing again does nothing."""
        if not self._closed and self._has_session():
            with self._locked_session() as session:
                session.save_tree()
                if self.export_trajectory:
                    session.write_trajectory()
        self._closed = True

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{'closed ' if self._closed else ''}Recorder of {self.folder}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_session", "_latest_turn")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_process_state()

    def _reset_process_state(self) -> None:
        """Sets the attributes that cannot be pickled."""
        self._session: Session | None = None
        self._latest_turn: ContextVar[int | None] = ContextVar("latest_turn", default=None)

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError(f"the recorder of {self.folder} is closed. Open a new Recorder on the folder to go on.")

    def _has_session(self) -> bool:
        """Returns whether the folder has any of Arbor's files. Rollouts, episodes and timings need none."""
        return (self.folder / "events.jsonl").exists() or (self.folder / LOCK_FILE).parent.exists()

    @contextmanager
    def _locked_session(self) -> Iterator[Session]:
        """Locks the folder, and yields its session with all that other recorders have written."""
        if self._session is None:
            (self.folder / LOCK_FILE).parent.mkdir(exist_ok=True)
        with locked(self.folder / LOCK_FILE):
            is_first = self._session is None
            self._session = self._session or _shared_session(self._id, self.folder)
            self._session.catch_up()
            if is_first:
                # A new session takes over the settings that were given before it.
                self._session.configure({})
            yield self._session

    def _append_timings(self, spans: list[tuple[Span, float, float | None]]) -> None:
        with locked(path := self.folder / "walltime.csv"):
            append_timings(path, spans)
