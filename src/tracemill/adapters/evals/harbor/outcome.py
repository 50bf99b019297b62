"""What a trial's result.json and its verifier's files say: the task, the rewards, the exceptions and the times."""

from dataclasses import dataclass, field
from typing import Any

from tracemill.adapters.iso_times import epoch_seconds, seconds_between
from tracemill.adapters.records import expect, extra_fields, identifier
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.model.jsontext import dumps, finite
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
class Outcome:
    """Of a trial, or of one step of it."""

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
class Result:
    task_name: str
    task: dict[str, Any]
    trial_id: str | None = None
    job_id: str | None = None
    agent: str | None = None
    model: str | None = None
    whole: Outcome = field(default_factory=Outcome)
    steps: dict[str, Outcome] = field(default_factory=dict)


def read_result(file: SourceFile, sink: Sink) -> Result | None:
    for record in sink.document(file):
        with record as logged:
            dumps(logged)  # Too deep a value must be found while this file can still be rejected.
            agent = expect(logged.get("agent_info"), dict, "`agent_info`")
            steps = expect(logged.get("step_results"), list, "`step_results`")
            return Result(
                task_name=expect(logged["task_name"], str, "`task_name`"),
                task={key: logged[key] for key in _TASK_KEYS if logged.get(key) is not None},
                trial_id=identifier(logged.get("id"), "`id`"),
                job_id=identifier(expect(logged.get("config"), dict, "`config`").get("job_id"), "`job_id`"),
                agent=identifier(agent.get("name"), "the agent's `name`"),
                model=identifier(expect(agent.get("model_info"), dict, "`model_info`").get("name"), "the model"),
                whole=_outcome(logged),
                steps={expect(step["step_name"], str, "`step_name`"): _outcome(step) for step in steps},
            )
    return None


def read_reward_file(file: SourceFile, sink: Sink) -> Scores:
    if file.name.endswith(".json"):
        for record in sink.document(file):
            with record as logged:
                return _scores(logged)
        return {}
    frame = framing.document(file, sink.record_limit)
    with sink.record(file, 1, frame.raw):
        if frame.fault:
            raise BadRecord(frame.fault)
        return _scores({"reward": frame.raw.decode(errors="replace").strip()})
    return {}


def _outcome(logged: dict[str, Any]) -> Outcome:
    outcome = Outcome(
        scores=_scores(expect(logged.get("verifier_result"), dict, "`verifier_result`").get("rewards")),
        extra=extra_fields(logged, _STORED_KEYS),
    )
    if exception := expect(logged.get("exception_info"), dict, "`exception_info`"):
        error = {key.removeprefix("exception_"): value for key, value in exception.items()}
        outcome.errors.append(error | {"type": expect(exception["exception_type"], str, "`exception_type`")})
    for phase in _PHASES:
        span = expect(logged.get(phase), dict, f"`{phase}`")
        if (seconds := seconds_between(span.get("started_at"), span.get("finished_at"))) is not None:
            outcome.seconds[phase], outcome.starts[phase] = seconds, epoch_seconds(span["started_at"])
    return outcome


def _scores(logged: Any) -> Scores:
    scores = {}
    for name, value in expect(logged, dict, "`rewards`").items():
        try:
            scores[name] = None if value is None else finite(float(value))
        except (TypeError, ValueError):
            raise BadRecord(f"reward {name!r:.60} holds {value!r:.40}, which is not a number") from None
    return scores
