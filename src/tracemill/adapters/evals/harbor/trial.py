"""Stores a Harbor trial as an episode, or as one episode for each step of a task that has several.

The traces come from the agent's logs. The task, the rewards, the exceptions and the times come from result.json and
the verifier's files.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from tracemill.adapters.base import Unit
from tracemill.adapters.codex_header import header_of, system_prompt
from tracemill.adapters.evals.harbor.layout import StepFiles
from tracemill.adapters.evals.harbor.traces import to_traces
from tracemill.adapters.evals.harbor.trajectory import Step, read_documents
from tracemill.adapters.metadata import main_name, main_reward
from tracemill.adapters.registry import adapters
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord, TracemillError
from tracemill.folder.schema.tables import Episode, Message, Run, Timing, Trace
from tracemill.model.fields import expect, extra_fields, identifier
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none, finite, loads
from tracemill.model.times import epoch_seconds, seconds_between
from tracemill.reading import framing
from tracemill.reading.files import SourceFile

_PHASES = ("environment_setup", "agent_setup", "agent_execution", "verifier")
_TASK_KEYS = ("task_name", "task_id", "task_checksum", "source")
_STORED_KEYS = frozenset(("id", "verifier_result", "exception_info", "step_results", *_TASK_KEYS))
# The agent ran into a limit. Harbor grades such a trial like any other.
_LIMITS = frozenset(
    "AgentTimeoutError ContextWindowExceededError ContextLengthExceededError OutputTokenExceededError "
    "OutputLengthExceededError".split()
)

Scores = dict[str, float | None]


@dataclass(kw_only=True)
class _Verdict:
    """How a trial, or one step of it, went: its scores, its exceptions and the time of each phase."""

    scores: Scores = field(default_factory=dict)
    errors: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    starts: dict[str, float | None] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def hit_limit(self) -> bool:
        return any(error["type"] in _LIMITS for error in self.errors)

    @property
    def ok(self) -> bool:
        return all(error["type"] in _LIMITS for error in self.errors)


@dataclass(kw_only=True)
class _Result:
    """What a trial's result.json says."""

    task_name: str
    task: dict[str, Any]
    trial_id: str | None = None
    job_id: str | None = None
    agent: str | None = None
    model: str | None = None
    whole: _Verdict = field(default_factory=_Verdict)
    steps: dict[str, _Verdict] = field(default_factory=dict)


def read_trial(unit: Unit, sink: Sink) -> None:
    """Stores the episodes of one trial, under the run of its job."""
    folder = unit.context["trial"]
    files: dict[str, StepFiles] = defaultdict(lambda: defaultdict(list))
    for file, (step, purpose) in zip(unit.files, unit.context["places"], strict=True):
        files[step][purpose].append(file)
    result_files = files[""]["result"]
    result = (_read_result(result_files[0], sink) if result_files else None) or _result_of_unfinished(folder)
    job = folder.rpartition("/")[0] or folder
    run_id = result.job_id or stable_id("atif", job)
    trial_id = result.trial_id or stable_id("atif", folder)
    earlier: set[Hashable] = set()
    for step, verdict in _verdicts_by_step(result, [step for step in files if step]).items():
        if not verdict.scores and files[step]["reward"]:
            verdict.scores = _read_reward_file(files[step]["reward"][0], sink)
        if step and verdict.scores:
            verdict.scores |= {f"trial/{name}": score for name, score in result.whole.scores.items()}
        episode_id = f"{trial_id}/{step}" if step else trial_id
        if native := files[step]["native"]:
            traces = _native_traces(native, trial_id, sink) or [_empty_trace(episode_id)]
        else:
            traces = _agent_traces(files[step], episode_id, earlier, sink)
        traces += _simulated_user(files[step]["user-agent"], episode_id, sink)
        _apply_verdict(traces, verdict, result)
        episode = Episode(
            run_id=run_id,
            episode_id=episode_id,
            task_key=_task_key(result, step),
            task=dumps({"type": "harbor", "data": result.task | ({"step": step} if step else {})}),
            ok=verdict.ok,
            errors=dumps_or_none(verdict.errors),
            path=unit.file.path,
            line=1,
            extra=dumps_or_none(verdict.extra),
            traces=traces,
        )
        sink.episode(episode)
        dataset = result.task.get("source")
        task = dataset if type(dataset) is str else None
        name = job.rpartition("/")[2]
        sink.run(Run(run_id=run_id, format="atif", name=name, path=job, model=traces[0].model, task=task))


def _read_result(file: SourceFile, sink: Sink) -> _Result | None:
    """Reads a trial's result.json. Returns None if the file is rejected."""
    for record in sink.document(file):
        with record as logged:
            dumps(logged)  # Too deep a value must be found while this file can still be rejected.
            agent = expect(logged.get("agent_info"), dict, "`agent_info`")
            steps = expect(logged.get("step_results"), list, "`step_results`")
            return _Result(
                task_name=expect(logged["task_name"], str, "`task_name`"),
                task={key: logged[key] for key in _TASK_KEYS if logged.get(key) is not None},
                trial_id=identifier(logged.get("id"), "`id`"),
                job_id=identifier(expect(logged.get("config"), dict, "`config`").get("job_id"), "`job_id`"),
                agent=identifier(agent.get("name"), "the agent's `name`"),
                model=identifier(expect(agent.get("model_info"), dict, "`model_info`").get("name"), "the model"),
                whole=_read_verdict(logged),
                steps={expect(step["step_name"], str, "`step_name`"): _read_verdict(step) for step in steps},
            )
    return None


def _result_of_unfinished(folder: str) -> _Result:
    """Makes up for a missing result from the trial's folder, which is named `<task>__<random letters>`."""
    name = folder.rpartition("/")[2].rsplit("__", 1)[0]
    return _Result(task_name=name, task={"task_name": name})


def _read_verdict(logged: dict[str, Any]) -> _Verdict:
    """Reads the verdict of a whole result, or of one of its `step_results`."""
    verdict = _Verdict(
        scores=_read_scores(expect(logged.get("verifier_result"), dict, "`verifier_result`").get("rewards")),
        extra=extra_fields(logged, _STORED_KEYS),
    )
    if exception := expect(logged.get("exception_info"), dict, "`exception_info`"):
        error = {key.removeprefix("exception_"): value for key, value in exception.items()}
        verdict.errors.append(error | {"type": expect(exception["exception_type"], str, "`exception_type`")})
    for phase in _PHASES:
        span = expect(logged.get(phase), dict, f"`{phase}`")
        if (seconds := seconds_between(span.get("started_at"), span.get("finished_at"))) is not None:
            verdict.seconds[phase], verdict.starts[phase] = seconds, epoch_seconds(span["started_at"])
    return verdict


def _read_reward_file(file: SourceFile, sink: Sink) -> Scores:
    """Returns the scores in the verifier's reward.json or reward.txt, or none if the file is rejected."""
    if file.name.endswith(".json"):
        for record in sink.document(file):
            with record as logged:
                return _read_scores(logged)
        return {}
    frame = framing.document(file, sink.record_limit)
    with sink.record(file, 1, frame.raw):
        if frame.fault:
            raise BadRecord(frame.fault)
        return _read_scores({"reward": frame.raw.decode(errors="replace").strip()})
    return {}


def _read_scores(logged: Any) -> Scores:
    """Returns named rewards as numbers. NaN and null stand for no score."""
    scores = {}
    for name, value in expect(logged, dict, "`rewards`").items():
        try:
            scores[name] = None if value is None else finite(float(value))
        except (TypeError, ValueError):
            raise BadRecord(f"reward {name!r:.60} holds {value!r:.40}, which is not a number") from None
    return scores


def _verdicts_by_step(result: _Result, folders: list[str]) -> dict[str, _Verdict]:
    """Returns the verdict of each step, or that of the whole trial under "" if it has no steps.

    The first step gets the trial's setup times, and the last its exception.
    """
    steps = result.steps | {step: _Verdict() for step in folders if step not in result.steps}
    if not steps:
        return {"": result.whole}
    first, last = next(iter(steps)), next(reversed(steps))
    setup = {phase: seconds for phase, seconds in result.whole.seconds.items() if phase.endswith("_setup")}
    steps[first].seconds = setup | steps[first].seconds
    steps[last].errors += result.whole.errors
    return {name: replace(step, extra=step.extra | {"trial": result.whole.extra}) for name, step in steps.items()}


def _task_key(result: _Result, step: str) -> str:
    """Returns the key of a task or of one step of it. Datasets may share task names, so the checksum counts too."""
    checksum = str(result.task.get("task_checksum", ""))[:12]
    return result.task_name + (checksum and f"@{checksum}") + (step and f"/{step}")


def _empty_trace(episode_id: str) -> Trace:
    """Returns a trace to hold the reward and the times of an agent that left no readable log."""
    return Trace(trace_id=stable_id(episode_id))


def _agent_traces(step_files: StepFiles, episode_id: str, earlier: set[Hashable], sink: Sink) -> list[Trace]:
    """Returns the traces of a step's trajectories, the agent's own first. It is empty if its file was rejected."""
    files = step_files["agent"]
    documents, prompts = read_documents(files, sink), _system_prompts(step_files["rollout"], sink)
    if documents and prompts:
        main = documents[0]
        prompt = prompts.get(str(main.extra.get("session_id")), next(iter(prompts.values())))
        if not any(prompt.strip() in (step.message.content or "") for step in main.steps):
            system = Message(role="system", content=prompt)
            main.steps.insert(0, Step(message=system, results=[], delegated=[], copied=False))
    traces = to_traces(documents, episode_id, earlier)
    return traces if documents and documents[0].file is files[0] else [_empty_trace(episode_id), *traces]


def _system_prompts(rollouts: list[SourceFile], sink: Sink) -> dict[str, str]:
    """Returns the system prompt of each Codex rollout, by thread. Its conversion to ATIF has all the rest."""
    prompts = {}
    for file in rollouts:
        for number, (line, raw, _) in enumerate(framing.lines(file, sink.record_limit)):
            with (record := sink.record(file, line, raw)):
                meta = None if number else loads(raw)
                if meta and (prompt := system_prompt(meta.get("payload", meta))):
                    prompts[header_of(file).thread] = prompt
                else:
                    record.skip("a second log of a Harbor trial")
    return prompts


def _native_traces(files: list[SourceFile], trial_id: str, sink: Sink) -> list[Trace]:
    """Returns the traces of an agent's own logs, with the longest main session first."""
    read_traces = adapters()[str(files[0].format)].read_traces
    if read_traces is None:
        raise TracemillError(f"{files[0].path}: the {files[0].format} adapter cannot read logs inside a Harbor trial")
    traces = list(read_traces(files, sink))
    for trace in traces:
        # Several trials may resume one session, so its id alone is not unique.
        trace.logged_id, trace.trace_id = trace.trace_id, stable_id(trial_id, trace.trace_id)
    main = max(traces, key=lambda trace: (trace.agent == "main", len(trace.calls)), default=None)
    return sorted(traces, key=lambda trace: trace is not main)


def _simulated_user(files: list[SourceFile], episode_id: str, sink: Sink) -> list[Trace]:
    """Returns the traces of the model that played the user. They are never trained."""
    traces = to_traces(read_documents(files, sink), f"{episode_id} user")
    for trace in traces:
        trace.trainable = False
    return traces


def _apply_verdict(traces: list[Trace], verdict: _Verdict, result: _Result) -> None:
    """Gives the agent's own trace the scores and times, so that a trial counts once whatever helpers it had."""
    main = traces[0]
    main.agent = result.agent or main.agent
    main.model = main.model or result.model
    own_scores = [name for name in verdict.scores if not name.startswith("trial/")]
    main.reward, main.rewards = main_reward(verdict.scores, main_name(own_scores))
    main.ok = verdict.ok
    main.truncated = verdict.hit_limit if result.trial_id else None
    main.stop_condition = verdict.errors[0]["type"] if verdict.errors else None
    for timing in (timing for trace in traces for timing in trace.timings):
        timing.nested |= "agent_execution" in verdict.seconds
    main.timings += [
        Timing(scope=phase, side=main.agent, started_at=verdict.starts.get(phase), wall_seconds=took)
        for phase, took in verdict.seconds.items()
    ]
    for trace in traces:
        trace.family = result.task_name
