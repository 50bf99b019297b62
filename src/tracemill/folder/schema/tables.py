"""The tables. Adapters make these rows; the sink fills in the ids and counts that follow from their nesting."""

from typing import Annotated as Column
from typing import Literal

import pyarrow as pa

from tracemill.folder.schema.columns import BOOL, FLOAT, INT32, INT64, TEXT
from tracemill.model.columns import Extra, Int32, Int64, OtherArrays, Row
from tracemill.model.incomplete import LogKind
from tracemill.model.message import Call as Call
from tracemill.model.message import MessageRow

Phase = Literal["train", "eval"]

RunId = Column[str, TEXT, "The run, as in `runs`."]
SourcePath = Column[str, TEXT, "The source file, from the source folder's name down."]
SourceLine = Column[int | None, INT64, "The line or record of that file, from 1."]


class Run(Row, kw_only=True):
    """One row per session, eval or training run."""

    run_id: Column[str, TEXT, "The producer's id if it is globally unique, otherwise derived from the path."]
    format: Column[str, TEXT, "The adapter that read the run."]
    name: Column[str | None, TEXT, "Its own name or its folder's. Namesakes get more of their path."] = None
    path: Column[str, TEXT, "The run's folder or file, from the source folder's name down."]
    model: Column[str | None, TEXT, "The first model that the run names."] = None
    task: Column[str | None, TEXT, "What the run was asked to do, or its environment's name."] = None
    metric_direction: Column[str | None, TEXT, "`maximize` or `minimize`, for a run with ideas."] = None
    baseline_score: Column[float | None, FLOAT, "The score before any idea."] = None
    seed: Column[Int64 | None, INT64, "N from the nearest `seed-N` folder, for a wall-time run."] = None
    findings: Column[str | None, TEXT, "JSON list: the findings that the agent recorded."] = None
    extra: Extra = None


class Event(Row, kw_only=True):
    """One row per logged event."""

    run_id: RunId
    seq: Column[int, INT64, "Position among the run's events, from 0."]
    ts: Column[float | None, FLOAT, "Seconds since the Unix epoch."] = None
    type: Column[str, TEXT, "The event's type, as logged."]
    node_id: Column[str | None, TEXT, "The idea that the event is about."] = None
    data: Column[str | None, TEXT, "JSON: the event's payload."] = None
    extra: Extra = None


class Idea(Row, kw_only=True):
    """One row per idea, the root excluded."""

    run_id: RunId
    node_id: Column[str, TEXT, "The idea's id within its run."]
    parent_id: Column[str | None, TEXT, "The parent idea, or the root."] = None
    depth: Column[Int32 | None, INT32, "Steps from the root."] = None
    step: Column[int, INT32, "Order of proposal, from 0. Ideas known only to the tree come last."] = 0
    cycle: Column[Int32 | None, INT32, "The cycle in which it last ran, or else was proposed."] = None
    hypothesis: Column[str | None, TEXT, "The idea in its latest wording."] = None
    status: Column[str | None, TEXT, "Its state in the tree, such as `done`, `merged` or `pruned`."] = None
    insight: Column[str | None, TEXT, "What was learned. A parent's is summarised from its children."] = None
    result: Column[str | None, TEXT, "The executor's result, in words."] = None
    score: Column[float | None, FLOAT, "The dev score, if it is a finite number."] = None
    test_score: Column[float | None, FLOAT, "The held-out score."] = None
    eval_status: Column[str | None, TEXT, "`scored`, `skipped`, `failed_to_run` or `tampered`."] = None
    merged: Column[bool, BOOL, "Whether the tree or an event says that it was merged."] = False
    attempts: Column[int | None, INT32, "Executor starts. Null if the run has no events."] = None
    tokens: Column[int | None, INT64, "Executor tokens, in and out, over all finished attempts."] = None
    wall_seconds: Column[float | None, FLOAT, "Executor time over all finished attempts."] = None
    reward: Column[float | None, FLOAT, "The score, negated if the run minimises. Null if unscored or tampered."] = None
    gain: Column[float | None, FLOAT, "The reward minus the baseline, signed the same way."] = None
    trunk_id: Column[str | None, TEXT, "The last idea merged before it started, or the root. Null if unknown."] = None
    improvement: Column[float | None, FLOAT, "The reward minus that of `trunk_id`; the root's is the baseline."] = None
    extra: Extra = None


# The row that adapters make, under the name that they know it by.
Message = MessageRow


class Timing(Row, kw_only=True):
    """One row per measured span. Sum the rows that are not `nested`; work done side by side counts in full."""

    run_id: RunId = ""
    trace_id: Column[str | None, TEXT, "The trace that the span belongs to."] = None
    scope: Column[str, TEXT, "What was timed, such as `evaluation`, `generation`, `executor` or `scoring`."]
    side: Column[str | None, TEXT, "The population or agent that spent the time."] = None
    generation: Column[Int64 | None, INT64, "The generation, cycle or training step."] = None
    index: Column[Int64 | None, INT64, "The child evaluated; on a `generation` row, how many there were."] = None
    parallel_workers: Column[Int32 | None, INT32, "The size of the worker pool."] = None
    started_at: Column[float | None, FLOAT, "Seconds since the Unix epoch, where that is logged."] = None
    wall_seconds: Column[float, FLOAT, "How long it took."]
    nested: Column[bool, BOOL, "Whether another row already covers this time."] = False
    node_id: Column[str | None, TEXT, "The idea that the time was spent on."] = None


class Trace(Row, kw_only=True):
    """One row per agent's part in an episode."""

    run_id: RunId = ""
    episode_id: Column[str, TEXT, "The episode, as in `episodes`."] = ""
    trace_id: Column[str, TEXT, "The producer's id if it is globally unique, otherwise derived."]
    content_id: Column[str | None, TEXT, "A hash of the conversation alone. It survives moving the logs."] = None
    format: Column[str | None, TEXT, "The adapter that read it."] = None
    source: Column[str | None, TEXT, "The name of the source folder, or of the file if that was named."] = None
    logged_id: Column[str | None, TEXT, "The id in the log, which may not be unique. `--rewards` can use it."] = None
    group_id: Column[str | None, TEXT, "The episode's group."] = None
    task_key: Column[str | None, TEXT, "The episode's task key."] = None
    family: Column[str | None, TEXT, "Shared by the rollouts of a named task, or a session and its forks."] = None
    question_id: Column[str | None, TEXT, "A hash of the first question, without the system prompt."] = None
    opening_id: Column[str | None, TEXT, "A hash of all the user's turns before the first sampled reply."] = None
    held_out: Column[str | None, TEXT, "The split that the log holds it out in, such as `eval` or `test`."] = None
    step: Column[Int64 | None, INT64, "The training step."] = None
    phase: Column[Phase | None, TEXT, "`train` or `eval`, for the rollouts of a training run."] = None
    agent: Column[str | None, TEXT, "The agent's name."] = None
    model: Column[str | None, TEXT, "The agent's model."] = None
    reward: Column[float | None, FLOAT, "The weighted sum of the scores present. Null if there are none."] = None
    rewards: Column[str | None, TEXT, "JSON: for each name, `{score, weight}` or null."] = None
    scores: Column[str | None, TEXT, "JSON: what each `--score` gave, by its name."] = None
    advantage: Column[float | None, FLOAT, "The advantage that the trainer recorded."] = None
    preferred: Column[bool | None, BOOL, "For a logged preference or KTO label, whether it is the good one."] = None
    metrics: Column[str | None, TEXT, "JSON: measurements that are not rewards."] = None
    ok: Column[bool, BOOL, "The trace's own flag: it ended without an error."] = True
    episode_ok: Column[bool, BOOL, "Its episode's flag."] = True
    trainable: Column[bool, BOOL, "Whether its agent is the policy, and not a judge or simulated user."] = True
    dropped: Column[str | None, TEXT, "Why it is not to be trained, as its producer or adapter says."] = None
    truncated: Column[bool | None, BOOL, "Whether a turn or token limit ended it."] = None
    rewritten: Column[bool, BOOL, "Its text is not all as the model saw and wrote it, so only `rl` takes it."] = False
    stop_condition: Column[str | None, TEXT, "Why it ended, in the producer's words."] = None
    submitted: Column[bool | None, BOOL, "Whether the log says that the agent handed in its work."] = None
    temperature: Column[float | None, FLOAT, "The sampling temperature, if all its calls log the same one."] = None
    nodes: Column[int, INT32, "Its rows in `messages`."] = 0
    replies: Column[int, INT32, "Its sampled messages."] = 0
    tool_calls: Column[int | None, INT32, "The calls in its sampled replies."] = None
    failed_calls: Column[int | None, INT32, "Those marked as errors, less the next two kinds. Null if unknown."] = None
    refused_calls: Column[int | None, INT32, "Those that the user or a permission rule declined."] = None
    nonzero_calls: Column[int | None, INT32, "Commands that ran and exited with another status than 0."] = None
    malformed_calls: Column[int | None, INT32, "Arguments that do not parse, or do not fit the logged tools."] = None
    repeated_calls: Column[int | None, INT32, "Same name, arguments and result as in the reply just before."] = None
    interruptions: Column[int | None, INT32, "Times that the user broke in. Null if the log cannot tell."] = None
    finished: Column[bool | None, BOOL, "It ends on a reply with no call pending, or it was submitted."] = None
    input_tokens: Column[Int64 | None, INT64, "The sum over its calls, or the log's total."] = None
    output_tokens: Column[Int64 | None, INT64, "The sum over its calls, or the log's total."] = None
    opening: Column[str | None, TEXT, "The first 120 characters of the user's request. Null in a release."] = None
    task: Column[str | None, TEXT, "JSON: the agent's own task, or else the episode's."] = None
    tools: Column[str | None, TEXT, "JSON list: the tool definitions, as logged."] = None
    path: SourcePath = ""
    line: SourceLine = None
    arrays: OtherArrays = None
    extra: Extra = None

    messages: list[Message] = []
    calls: list[Call] = []
    timings: list[Timing] = []
    # What its log claims to hold. It is not stored.
    log_kind: LogKind = LogKind.TRANSCRIPT


class Episode(Row, kw_only=True):
    """One row per rollout, even one with no trace."""

    run_id: RunId
    episode_id: Column[str, TEXT, "The producer's id if it is globally unique, otherwise derived."]
    group_id: Column[str | None, TEXT, "The producer's group, or else derived from the run and the task."] = None
    task_key: Column[str | None, TEXT, "The same for every rollout of one task."] = None
    task: Column[str | None, TEXT, "JSON: the task, as logged."] = None
    step: Column[Int64 | None, INT64, "The training step."] = None
    ok: Column[bool, BOOL, "Whether the episode ended without an error."] = True
    errors: Column[str | None, TEXT, "JSON list: what went wrong."] = None
    path: SourcePath
    line: SourceLine = None
    arrays: OtherArrays = None
    extra: Extra = None

    traces: list[Trace] = []
    # Set where the last record of an episode stands for all of it, so that a later record supersedes this one.
    replaceable: bool = False


class Reject(Row, kw_only=True):
    """One row per record that could not be read."""

    path: SourcePath
    line: SourceLine
    reason: Column[str, TEXT, "The cause."]
    raw: Column[bytes, pa.binary(), "The record's bytes; only the first 64 KiB of one past the size limit."]


class Attachment(Row):
    """One row per distinct image or other attachment. `messages.parts` refers to it as `media:TYPE;sha256,HASH`."""

    sha256: Column[str, TEXT, "The hash of `data`, in hexadecimal."]
    media_type: Column[str, TEXT, "As an image's first bytes show it, or else as logged."]
    data: Column[bytes, pa.binary(), "The file, byte for byte."]


TABLES: dict[str, type[Row]] = {
    "runs": Run,
    "events": Event,
    "ideas": Idea,
    "episodes": Episode,
    "traces": Trace,
    "messages": Message,
    "media": Attachment,
    "calls": Call,
    "timings": Timing,
    "rejects": Reject,
}
