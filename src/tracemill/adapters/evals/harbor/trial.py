"""A Harbor trial as an episode, or as one episode for each step of a task that has several."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from tracemill.adapters.base import Unit
from tracemill.adapters.codex_header import header_of, system_prompt
from tracemill.adapters.evals.harbor.conversation import to_traces
from tracemill.adapters.evals.harbor.layout import StepFiles
from tracemill.adapters.evals.harbor.outcome import Outcome, Result, read_result, read_reward_file
from tracemill.adapters.evals.harbor.steps import Step
from tracemill.adapters.evals.harbor.trajectory import read_documents
from tracemill.adapters.metadata import main_name, main_reward
from tracemill.adapters.registry import adapters
from tracemill.adapters.sink import Sink
from tracemill.errors import TracemillError
from tracemill.folder.schema.tables import Episode, Message, Run, Timing, Trace
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none, loads
from tracemill.reading import framing
from tracemill.reading.files import SourceFile


def read_trial(unit: Unit, sink: Sink) -> None:
    folder = unit.context["trial"]
    files: dict[str, StepFiles] = defaultdict(lambda: defaultdict(list))
    for file, (step, purpose) in zip(unit.files, unit.context["places"], strict=True):
        files[step][purpose].append(file)
    result = next((read_result(file, sink) for file in files[""]["result"]), None) or _unfinished(folder)
    job = folder.rpartition("/")[0] or folder
    run_id = result.job_id or stable_id("atif", job)
    trial_id = result.trial_id or stable_id("atif", folder)
    earlier: set[Hashable] = set()
    for step, outcome in _outcomes(result, [step for step in files if step]).items():
        if not outcome.scores and files[step]["reward"]:
            outcome.scores = read_reward_file(files[step]["reward"][0], sink)
        if step and outcome.scores:
            outcome.scores |= {f"trial/{name}": score for name, score in result.whole.scores.items()}
        episode_id = f"{trial_id}/{step}" if step else trial_id
        if native := files[step]["native"]:
            traces = _native_traces(native, trial_id, sink) or [_empty_trace(episode_id)]
        else:
            traces = _agent_traces(files[step], episode_id, earlier, sink)
        traces += _simulated_user(files[step]["user-agent"], episode_id, sink)
        _credit(traces, outcome, result)
        episode = Episode(
            run_id=run_id,
            episode_id=episode_id,
            task_key=_task_key(result, step),
            task=dumps({"type": "harbor", "data": result.task | ({"step": step} if step else {})}),
            ok=outcome.ok,
            errors=dumps_or_none(outcome.errors),
            path=unit.file.path,
            line=1,
            extra=dumps_or_none(outcome.extra),
            traces=traces,
        )
        sink.episode(episode)
        dataset = result.task.get("source")
        task = dataset if type(dataset) is str else None
        sink.run(
            Run(run_id=run_id, format="atif", name=job.rpartition("/")[2], path=job, model=traces[0].model, task=task)
        )


def _unfinished(folder: str) -> Result:
    """Harbor names a trial's folder `<task>__<random letters>`."""
    name = folder.rpartition("/")[2].rsplit("__", 1)[0]
    return Result(task_name=name, task={"task_name": name})


def _task_key(result: Result, step: str) -> str:
    """Two datasets in one job may use the same task name, so the checksum counts too."""
    checksum = str(result.task.get("task_checksum", ""))[:12]
    return result.task_name + (checksum and f"@{checksum}") + (step and f"/{step}")


def _outcomes(result: Result, folders: list[str]) -> dict[str, Outcome]:
    """By step. The first step bears the trial's setup, and the last its exception."""
    steps = result.steps | {step: Outcome() for step in folders if step not in result.steps}
    if not steps:
        return {"": result.whole}
    first, last = next(iter(steps)), next(reversed(steps))
    setup = {phase: seconds for phase, seconds in result.whole.seconds.items() if phase.endswith("_setup")}
    steps[first].seconds = setup | steps[first].seconds
    steps[last].errors += result.whole.errors
    return {name: replace(step, extra=step.extra | {"trial": result.whole.extra}) for name, step in steps.items()}


def _empty_trace(episode_id: str) -> Trace:
    """Bears the reward and the times of an agent that left no readable log."""
    return Trace(trace_id=stable_id(episode_id))


def _agent_traces(step_files: StepFiles, episode_id: str, earlier: set[Hashable], sink: Sink) -> list[Trace]:
    """The agent's own trace comes first. No subagent takes its place if its file was rejected."""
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
    """By thread. Nothing else is taken from a rollout that lies beside its conversion."""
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
    """The longest session comes first. Several trials may resume one session, so its id alone is not unique."""
    read_traces = adapters()[str(files[0].format)].read_traces
    if read_traces is None:
        raise TracemillError(f"{files[0].path}: the {files[0].format} adapter cannot read logs inside a Harbor trial")
    traces = list(read_traces(files, sink))
    for trace in traces:
        trace.logged_id, trace.trace_id = trace.trace_id, stable_id(trial_id, trace.trace_id)
    main = max(traces, key=lambda trace: (trace.agent == "main", len(trace.calls)), default=None)
    return sorted(traces, key=lambda trace: trace is not main)


def _simulated_user(files: list[SourceFile], episode_id: str, sink: Sink) -> list[Trace]:
    traces = to_traces(read_documents(files, sink), f"{episode_id} user")
    for trace in traces:
        trace.trainable = False
    return traces


def _credit(traces: list[Trace], outcome: Outcome, result: Result) -> None:
    """Only the agent's own trace is scored, so that a trial counts once in its group however many helpers it had."""
    main = traces[0]
    main.agent, main.model = result.agent or main.agent, main.model or result.model
    own_scores = [name for name in outcome.scores if not name.startswith("trial/")]
    main.reward, main.rewards = main_reward(outcome.scores, main_name(own_scores))
    main.ok, main.truncated = outcome.ok, outcome.hit_limit if result.trial_id else None
    main.stop_condition = outcome.errors[0]["type"] if outcome.errors else None
    for timing in (timing for trace in traces for timing in trace.timings):
        timing.nested |= "agent_execution" in outcome.seconds
    main.timings += [
        Timing(scope=phase, side=main.agent, started_at=outcome.starts.get(phase), wall_seconds=took)
        for phase, took in outcome.seconds.items()
    ]
    for trace in traces:
        trace.family = result.task_name
