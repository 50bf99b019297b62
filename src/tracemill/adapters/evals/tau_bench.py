"""Reads the trials of tau-bench, and the `simulations` in the results of its successor, tau2-bench."""

from collections.abc import Iterator
from typing import Any

from tracemill.adapters.records import Record
from tracemill.adapters.sink import Sink
from tracemill.adapters.transcripts.dialect import Dialect, adapter_for
from tracemill.adapters.transcripts.endings import note_ending
from tracemill.adapters.transcripts.turns import add_turn, keep_only_called, read_turns, turns_of
from tracemill.folder.schema.tables import Trace
from tracemill.model.fields import expect
from tracemill.model.ids import stable_id
from tracemill.model.incomplete import Gap
from tracemill.model.message import chain
from tracemill.providers.responses import finish_reason_of
from tracemill.providers.usage import read_usage
from tracemill.reading import long_document
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head

_RESULTS = "results"
# The kind of agent whose system prompt holds only the policy.
_PLAIN_AGENT = "llm_agent"


def is_record(record: dict[str, Any]) -> bool:
    """Checks whether a record is a trial of tau-bench or a simulation of tau2-bench."""
    return "task_id" in record and (record.keys() >= {"traj", "reward"} or record.keys() >= {"messages", "reward_info"})


def find(head: Head) -> str | None:
    """Recognises a results file of tau2-bench."""
    is_results = head.data.lstrip().startswith(b"{") and head.opens_with_keys("num_trials", "user_info", "agent_info")
    return _RESULTS if is_results else None


def simulations(file: SourceFile, sink: Sink) -> Iterator[Record]:
    """Yields each simulation, with what the file says once for all: its task, the model and the policy."""
    shared: dict[str, Any] = {}
    tasks: dict[Any, Any] = {}
    for name, decoded in long_document.entries(file, sink.record_limit, "simulations"):
        for record in sink.decoded(file, [decoded]):
            with record as value:
                if name == long_document.HEADER:
                    info = value["info"]
                    tasks = {task["id"]: task for task in value.get("tasks") or ()}
                    policy = (info.get("environment_info") or {}).get("policy")
                    shared = {"model": info["agent_info"].get("llm"), "policy": policy}
                    if (agent := info["agent_info"].get("implementation")) not in (None, _PLAIN_AGENT):
                        shared["agent_implementation"] = agent
                if name in (long_document.HEADER, long_document.END):
                    record.skip("the settings and tasks around the simulations")
                else:
                    own = {key: item for key, item in value.items() if item is not None}
                    record.value = shared | {"task": tasks.get(value["task_id"])} | own
            if not record.settled:
                yield record


def take(rest: dict[str, Any], file: SourceFile) -> list[Trace]:
    """Returns the trace of a trial or a simulation."""
    trace, task = _trial(rest) if "traj" in rest else _simulation(rest)
    task_id, trial = (str(int(n) if type(n) is float else n) for n in (rest["task_id"], rest.get("trial", 0)))
    # Each domain counts its tasks from 0, and the simulated user opens every trial differently.
    trace.task_key = f"{task_id}@{stable_id(task)[:12]}"
    if "id" not in rest:
        trace.logged_id = f"{task_id}/{trial}"
    return [trace]


def _trial(rest: dict[str, Any]) -> tuple[Trace, Any]:
    """Returns the trace of a tau-bench trial, and its task as logged."""
    info = expect(rest.get("info"), dict, "`info`")
    trace = Trace(trace_id="", messages=chain(read_turns(turns_of(rest, "traj"))), ok=not info.get("error"))
    for message in trace.messages:
        if message.role == "tool":
            message.outcome = "failed" if (message.content or "").startswith(("Error", "Unknown action")) else "ok"
    if "reward_info" in info:
        # A trial is judged when it ends, which one that ran out of steps never does.
        trace.truncated = info["reward_info"] is None
        trace.submitted = not trace.truncated
    if task := info.get("task"):
        rest["answer"] = {key: task.get(key) for key in ("actions", "outputs")}
    return trace, task


def _simulation(rest: dict[str, Any]) -> tuple[Trace, Any]:
    """Returns the trace of a tau2-bench simulation, and its task as logged or else its policy."""
    trace, asked = Trace(trace_id=""), False
    for turn in turns_of(rest, "messages"):
        role, response = turn.get("role"), turn.pop("raw_data", None) or {}
        if turn.get("requestor") == "user" or (role == "user" and turn.get("tool_calls")):
            # The user's own tools, which the agent does not see.
            rest.setdefault("unsent", []).append(turn)
            continue
        call = read_usage(turn) if "usage" in turn else None
        if call:
            call.model = rest.get("model")
            # `raw_data` is the whole response, or only its choice.
            call.finish_reason = finish_reason_of(response) or response.get("finish_reason")
        if role == "tool":
            turn |= {"tool_call_id": turn.pop("id", None), "is_error": bool(turn.pop("error", None))}
        message = add_turn(trace, turn, call if role == "assistant" else None)
        # The greeting is scripted, and an agent that works alone has its last call replaced by the stop word.
        is_greeting = not asked and not message.tool_calls
        if is_greeting or message.content == "###STOP###":
            message.sampled = False
        asked = asked or role == "user"
    keep_only_called(trace)
    note_ending(trace, rest.get("termination_reason"))
    trace.submitted = trace.submitted or rest.get("termination_reason") == "user_stop"
    task = rest.pop("task", None)
    rest["system"] = policy = rest.pop("policy", None)
    kinds = str(rest.get("agent_implementation")).split("_")
    ticket = task.get("ticket") if task and "solo" in kinds else None
    if ticket:
        rest["system"] = f"{policy or ''}\n<ticket>\n{ticket}\n</ticket>".lstrip()
    # An agent with the ground truth is told the steps to take, in words that are not logged.
    if trace.messages and ("gt" in kinds or ("solo" in kinds and not ticket)):
        trace.messages[0].gap = Gap.NO_PROMPT
    rest["reward"] = expect(rest.get("reward_info"), dict, "`reward_info`").get("reward")
    if task:
        rest["answer"] = task.get("evaluation_criteria")
    return trace, task or policy


ADAPTER = adapter_for(
    Dialect(
        name="tau-bench",
        keys={"traj", "reward_info", "task_id", "agent_info"},
        is_record=is_record,
        take=take,
        find=find,
        readers={_RESULTS: simulations},
    )
)
