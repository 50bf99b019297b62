"""Reads Inspect AI's evaluation logs: `.eval` archives and `.json` documents.

A log is a run, and each epoch of each sample is an episode, which this file puts together. archive.py unpacks the
samples, messages.py reads a sample's messages, and events.py turns its model calls into traces.

A run has the log's `eval_id` and an episode the sample's `uuid`, which are derived for older logs. The record limit
applies to each sample as logged, and again with its attachments and pooled messages in place.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.evals.inspect import archive
from tracemill.adapters.evals.inspect.events import POLICY, Caller, add_events, calls_by_caller, events_from_messages
from tracemill.adapters.evals.inspect.messages import Transcript
from tracemill.adapters.metadata import main_reward
from tracemill.adapters.records import cause_of, is_bad_data
from tracemill.adapters.sink import Sink
from tracemill.adapters.tree import identity
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Episode, Run, Timing, Trace
from tracemill.model.fields import expect, extra_fields, identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none, finite
from tracemill.model.times import epoch_seconds
from tracemill.providers.stop_reasons import hit_limit
from tracemill.reading import long_document
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head, top_level_keys
from tracemill.reading.held_out import logged_split

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_TASK_KEYS = ("input", "choices", "target", "metadata")
_STORED_KEYS = frozenset(
    (*_TASK_KEYS, *"id uuid messages message_refs output scores events events_data attachments error".split())
)

_HEADERS = (*archive.HEADERS, long_document.HEADER)


def recognise(head: Head) -> str | None:
    """Tells whether a file is an `eval` archive or a `json` log."""
    if head.data.startswith(archive.MAGIC):
        return "eval" if archive.is_log(head) else None
    is_like_log = b'"eval"' in head.data and head.opens_with_keys("eval", "created", "task", "task_id")
    return "json" if is_like_log and "eval" in top_level_keys(head.data, until="samples") else None


def read(unit: Unit, sink: Sink) -> None:
    """Stores a log's header as a run, and each of its samples as an episode."""
    file = unit.file
    is_archive = file.kind == "eval"
    entries = archive.entries(file, sink) if is_archive else long_document.entries(file, sink.record_limit, "samples")
    log = None
    for name, (frame, value, surrogates) in entries:
        if frame.fault:
            frame = frame._replace(fault=f"{name}: {frame.fault}")
        for record in sink.decoded(file, [(frame, value, surrogates)]):
            try:
                if name in _HEADERS and log is None:
                    log = _Log(value, file, sink.record_limit)
                    sink.run(log.run)
                elif name in _HEADERS:
                    record.skip("an earlier form of the header")
                elif name == long_document.END:
                    record.skip(archive.SUMMARY)
                elif log is None:
                    raise BadRecord("the log's header is missing or damaged")
                else:
                    sink.episode(log.episode(value, record.line))
            except Exception as error:
                if not is_bad_data(error):
                    raise
                record.reject(f"{name}: {cause_of(error)}")


class _Log:
    """A log's header, with which its samples are read."""

    def __init__(self, header: dict[str, Any], file: SourceFile, limit: int) -> None:
        self._limit = limit
        spec = expect(header["eval"], dict, "`eval`")
        task = expect(spec["task"], str, "`task`")
        # One `run_id` covers all the tasks of a command, and one `task_id` all the retries of a task.
        self._task_id = spec.get("task_id") or file.path
        self._scorers = [each["name"].rpartition("/")[2] for each in expect(spec.get("scorers"), list, "`scorers`")]
        self.run = Run(
            run_id=identifier(spec.get("eval_id"), "`eval_id`") or stable_id(spec.get("run_id"), self._task_id),
            format="inspect",
            name=file.name,
            path=file.path,
            model=identifier(spec.get("model"), "`model`"),
            task=task,
            extra=dumps_or_none(extra_fields(header, frozenset(("samples", "reductions")))),
        )

    def episode(self, sample: dict[str, Any], number: int) -> Episode:
        """Returns the episode of a sample. `number` is its place in the log, which stands for a line."""
        transcript = Transcript(sample, self._limit)
        events = [expect(event, dict, "an event") for event in expect(sample.get("events"), list, "`events`")]
        sample_id = identifier(sample["id"], "`id`")
        if sample_id is None:
            raise BadRecord("`id` is empty")
        # A retried run copies its finished samples, and their times with them.
        began = events[0].get("timestamp") if events else self.run.run_id
        uuid = identifier(sample.get("uuid"), "`uuid`")
        episode_id = uuid or stable_id(self._task_id, sample_id, sample["epoch"], began)
        error = expect(sample.get("error"), dict, "`error`")
        traces = self._traces(sample, events, episode_id, transcript)
        traces[0].logged_id = f"{sample_id}/{sample['epoch']}"
        self._add_scores_and_times(traces[0], sample, transcript)
        task_key = f"{self.run.task}/{sample_id}@{_input_digest(sample.get('input'), transcript)}"
        for trace in traces:
            trace.family, trace.held_out = task_key, logged_split(sample)
            trace.dropped = "invalidated" if sample.get("invalidation") else None
        task = {key: transcript.resolved(sample[key], stored=True) for key in _TASK_KEYS if sample.get(key) is not None}
        extra = transcript.resolved(extra_fields(sample, _STORED_KEYS), stored=True)
        event_counts = Counter(str(event.get("event")) for event in events)
        return Episode(
            run_id=self.run.run_id,
            episode_id=episode_id,
            task_key=task_key,
            task=dumps({"type": "inspect", "data": {"sample_id": sample_id, **task}}),
            ok=not error,
            errors=dumps([{"type": "Error", **extra_fields(error, frozenset(["traceback_ansi"]))}]) if error else None,
            path=self.run.path,
            line=number,
            extra=dumps(extra | {"event_counts": dict(event_counts)}),
            traces=traces,
        )

    def _traces(
        self, sample: dict[str, Any], events: list[dict[str, Any]], episode_id: str, transcript: Transcript
    ) -> list[Trace]:
        """Returns a trace for each caller of a model. The policy's comes first, even if it never called one."""
        calls = calls_by_caller(events, self.run.model)
        policy = next((caller for caller in calls if caller.kind == "policy"), None)
        own, final = transcript, (sample.get("messages"), sample.get("message_refs"))
        if policy is None:
            policy = Caller("policy", POLICY, self.run.model)
            only_graded = all(caller.name == "scorer" for caller in calls)
            calls[policy] = events_from_messages(sample, policy.model) if only_graded else []
            if calls[policy]:
                # Those events refer to the sample's messages as their pool.
                own = Transcript(sample | {"events_data": {"messages": final[0]}}, self._limit)
                final = (final[0], None)
        traces: list[Trace] = []
        for caller in sorted(calls, key=lambda caller: caller != policy):
            trace = Trace(
                trace_id=stable_id(episode_id, len(traces)),
                agent=caller.name,
                model=caller.model,
                trainable=caller.kind != "helper",
            )
            if caller == policy:
                add_events(trace, calls[caller], final, own)
            else:
                add_events(trace, calls[caller], (None, None), transcript)
            traces.append(trace)
        return traces

    def _add_scores_and_times(self, trace: Trace, sample: dict[str, Any], transcript: Transcript) -> None:
        """Gives the policy's trace the sample's scores, how it ended, and how long it took."""
        logged = transcript.resolved(expect(sample.get("scores"), dict, "`scores`"), stored=True)
        scores = dict(each for name, score in logged.items() for each in _flat_scores(name, score["value"]))
        if scores and len(logged) < len(self._scorers):
            # A scorer gave nothing. That does not make another the only one, which would be the reward.
            scores |= {name: None for name in self._scorers if name not in logged}
        trace.reward, trace.rewards = main_reward(scores)
        trace.extra = dumps({"scores": logged}) if logged else None
        trace.ok = not sample.get("error")
        limit = expect(sample.get("limit"), dict, "`limit`")
        last_reason = trace.calls[-1].finish_reason if trace.calls else None
        trace.stop_condition = f"{limit.get('type')}_limit" if limit else last_reason
        trace.truncated = bool(limit) or bool(hit_limit(last_reason))
        total, working = finite(sample.get("total_time")), finite(sample.get("working_time"))
        start = epoch_seconds(sample.get("started_at"))
        for scope, seconds, nested in (("sample", total, False), ("working", working, total is not None)):
            if seconds is not None:
                began = None if nested else start
                timing = Timing(scope=scope, side=trace.agent, started_at=began, wall_seconds=seconds, nested=nested)
                trace.timings.append(timing)


def _flat_scores(name: str, value: Any) -> Iterator[tuple[str, float | None]]:
    """Yields a score, or one for each entry of a list or a map. Text that is no grade and no number gives None."""
    if type(value) in (dict, list):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _flat_scores(f"{name}/{key}", item)
    elif type(value) is str:
        yield name, _GRADES.get(value, _WORDS.get(value.lower(), finite(value)))
    else:
        yield name, float(value) if type(value) is bool else finite(value)


def _input_digest(logged: Any, transcript: Transcript) -> str:
    """Returns a short digest of a sample's input. Samples are often just numbered, so an id names no task."""
    if type(logged) is list:
        return stable_id([identity(message) for message in transcript.conversation(logged, None)])[:12]
    return stable_id(transcript.resolved(logged))[:12]


ADAPTER = Adapter(name="inspect", recognise=recognise, read=read, default_kind="json")
