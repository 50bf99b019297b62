"""A log as a run, and each epoch of each sample as an episode."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from tracemill.adapters.evals.inspect.callers import POLICY, Caller, calls_by_caller
from tracemill.adapters.evals.inspect.conversation import add_events, events_from_messages
from tracemill.adapters.evals.inspect.messages import Transcript
from tracemill.adapters.iso_times import epoch_seconds
from tracemill.adapters.metadata import main_reward
from tracemill.adapters.records import expect, extra_fields, identifier
from tracemill.adapters.tree import identity
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Episode, Run, Timing, Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none, finite
from tracemill.providers.stop_reasons import hit_limit
from tracemill.reading.files import SourceFile
from tracemill.reading.held_out import logged_split

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_TASK_KEYS = ("input", "choices", "target", "metadata")
_STORED_KEYS = frozenset(
    (*_TASK_KEYS, *"id uuid messages message_refs output scores events events_data attachments error".split())
)


class Log:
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
        transcript = Transcript(sample, self._limit)
        events = [expect(event, dict, "an event") for event in expect(sample.get("events"), list, "`events`")]
        sample_id = identifier(sample["id"], "`id`")
        if sample_id is None:
            raise BadRecord("`id` is empty")
        # A retried run copies its finished samples, and their times with them.
        began = events[0].get("timestamp") if events else self.run.run_id
        episode_id = identifier(sample.get("uuid"), "`uuid`") or stable_id(
            self._task_id, sample_id, sample["epoch"], began
        )
        error = expect(sample.get("error"), dict, "`error`")
        traces = self._traces(sample, events, episode_id, transcript)
        traces[0].logged_id = f"{sample_id}/{sample['epoch']}"
        self._credit(traces[0], sample, transcript)
        task_key = f"{self.run.task}/{sample_id}@{_digest(sample.get('input'), transcript)}"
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
        """The policy's comes first, even if it never called a model."""
        calls = calls_by_caller(events, self.run.model)
        policy = next((caller for caller in calls if caller.kind == "policy"), None)
        own, final = transcript, (sample.get("messages"), sample.get("message_refs"))
        if policy is None:
            policy = Caller("policy", POLICY, self.run.model)
            only_graded = all(caller.name == "scorer" for caller in calls)
            calls[policy] = events_from_messages(sample, policy.model) if only_graded else []
            if calls[policy]:
                own, final = Transcript(sample | {"events_data": {"messages": final[0]}}, self._limit), (final[0], None)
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

    def _credit(self, trace: Trace, sample: dict[str, Any], transcript: Transcript) -> None:
        logged = transcript.resolved(expect(sample.get("scores"), dict, "`scores`"), stored=True)
        scores = dict(each for name, score in logged.items() for each in _scores(name, score["value"]))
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
        trace.timings = [
            Timing(
                scope=scope, side=trace.agent, started_at=None if nested else start, wall_seconds=seconds, nested=nested
            )
            for scope, seconds, nested in (("sample", total, False), ("working", working, total is not None))
            if seconds is not None
        ]


def _scores(name: str, value: Any) -> Iterator[tuple[str, float | None]]:
    """A list or a map gives one score for each entry. Text that is no grade and no number is unknown."""
    if type(value) in (dict, list):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _scores(f"{name}/{key}", item)
    elif type(value) is str:
        yield name, _GRADES.get(value, _WORDS.get(value.lower(), finite(value)))
    else:
        yield name, float(value) if type(value) is bool else finite(value)


def _digest(logged: Any, transcript: Transcript) -> str:
    """Samples are often just numbered, so the same id means another task once the dataset changes."""
    if type(logged) is list:
        return stable_id([identity(message) for message in transcript.conversation(logged, None)])[:12]
    return stable_id(transcript.resolved(logged))[:12]
