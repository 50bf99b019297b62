"""Declares the rows of the training views, and the decisions that say what each view did with each trace."""

from typing import Annotated as Column
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from tracemill.folder.schema.columns import (
    BOOL,
    BOOLS,
    FLOAT,
    FLOATS,
    INT32,
    INT64,
    INTS,
    JSON_LIST,
    RAW_ARRAY,
    SAMPLING_MASK,
    TEXT,
    TOP_LOGPROBS,
)
from tracemill.model.columns import RawArray, Row, SamplingMask, TopLogprobs


class LossWeights(NamedTuple):
    """A named weight for each token of a row."""

    name: str
    values: np.ndarray


class Picture(NamedTuple):
    """An image as `datasets` stores one."""

    bytes: bytes
    path: None = None


Prompt = Column[list[str], JSON_LIST, "The messages before the first one to train."]
Tools = Column[list[str] | None, JSON_LIST, "Tool definitions, each wrapped in `function`."]
Branch = Column[int, INT32, "The branch of the trace, numbered in leaf order."]
Nodes = Column[list[int], INTS, "The nodes of `messages` that the row trains."]
Length = Column[int | None, INT64, "The row's length as the run recorded it. Null if it recorded none."]
Edited = Column[bool, BOOL, "Whether its context or text is no longer what the model saw."]
Gain = Column[float | None, FLOAT, "The idea's reward minus the baseline."]
Improvement = Column[float | None, FLOAT, "The idea's reward minus that of the trunk that it started from."]
PerToken = Column[np.ndarray | None, FLOATS, "As recorded, one per token; 0 where not sampled."]
Phase = Column[str | None, TEXT, "`train` or `eval`, if the log says."]
Model = Column[str | None, TEXT, "The model that was sampled."]
_PICTURES = pa.list_(pa.struct([("bytes", pa.binary()), ("path", TEXT)]))
_LOSS_WEIGHTS = pa.list_(pa.struct([("name", TEXT), ("values", FLOATS)]))


class ViewRow(Row):
    trace_id: Column[str, TEXT, "The trace that the row comes from."]
    run_id: Column[str, TEXT, "Its run."]
    reward: Column[float | None, FLOAT, "The trace's reward, or the best among the ideas that the row proposes."]


class Sft(ViewRow):
    """A stretch of a branch in which every assistant turn is to be trained: usually the whole conversation."""

    branch: Branch
    nodes: Nodes
    num_tokens: Length
    prompt: Prompt
    completion: Column[list[str], JSON_LIST, "From the first reply to train to the last, tool results included."]
    tools: Tools
    edited: Edited = False


class Chat(ViewRow):
    """A whole branch, for trainers that want one column."""

    branch: Branch
    num_tokens: Length
    messages: Column[list[str], JSON_LIST, "The conversation."]
    trained: Column[list[bool], BOOLS, "For each message, whether it is a reply that no other row trains."]
    tools: Tools
    edited: Edited = False


class Vision(ViewRow):
    """One reply, behind its context and the images in that."""

    branch: Branch
    nodes: Nodes
    num_tokens: Length
    prompt: Prompt
    completion: Column[list[str], JSON_LIST, "The reply."]
    tools: Tools
    images: Column[list[Picture], _PICTURES, "One for each part of type `image` in `prompt`, in order, as logged."]
    edited: Edited = False

    # With this in the file, `datasets` decodes the column as pictures.
    schema_metadata: ClassVar[dict[str, str]] = {
        "huggingface": '{"info":{"features":{"images":{"_type":"List","feature":{"_type":"Image"}}}}}'
    }


class SftTokens(ViewRow):
    """A branch, rendered with a tokenizer, and split only where its template rewrites earlier turns."""

    branch: Branch
    nodes: Nodes
    num_tokens: Column[int, INT64, "The length of `input_ids`."]
    input_ids: Column[np.ndarray, INTS, "The rendered conversation."]
    labels: Column[np.ndarray, INTS, "The id where a token is trained and -100 elsewhere, not shifted."]
    attention_mask: Column[np.ndarray, INTS, "All ones."]
    repeated_tokens: Column[int, INT64, "About how many it repeats of the row before, which the template rewrote."]
    edited: Edited = False


class Rl(ViewRow):
    """A branch with recorded tokens left to train, of a usable trace that has a reward."""

    branch: Branch
    group_id: Column[str | None, TEXT, "The group that the advantage is measured in."]
    advantage: Column[float | None, FLOAT, "As `--advantage` defines it."]
    num_tokens: Column[int, INT64, "The length of `input_ids`."]
    input_ids: Column[np.ndarray, INTS, "The recorded tokens of the branch."]
    loss_mask: Column[np.ndarray, BOOLS, "True on sampled tokens that no earlier row trains."]
    logprobs: PerToken
    advantages: PerToken
    reference_logprobs: PerToken
    loss_weights: Column[
        list[LossWeights] | None, _LOSS_WEIGHTS, "As recorded, one per token; 0 on nodes that an earlier row holds."
    ]
    routed_experts: Column[RawArray | None, RAW_ARRAY, "Tokens x layers x k, in the widest type on the branch."]
    sampling_mask: Column[SamplingMask | None, SAMPLING_MASK, "`counts` has one entry per token."]
    top_logprobs: Column[TopLogprobs | None, TOP_LOGPROBS, "`counts` has one entry per token."]
    step: Column[int | None, INT64, "The training step."]
    task_key: Column[str | None, TEXT, "The task."]
    truncated: Column[bool | None, BOOL, "Whether a turn or token limit ended the trace."]
    temperature: Column[float | None, FLOAT, "The sampling temperature, if the trace logs just one."]
    trainer_logprobs: PerToken
    entropies: PerToken
    phase: Phase
    model: Model


class RlTree(ViewRow):
    """A trace's rows of `rl` as one tree of tokens, depth first, with each distinct prefix once."""

    group_id: Column[str | None, TEXT, "The group that the advantage is measured in."]
    advantage: Column[float | None, FLOAT, "As `--advantage` defines it. Null if it differs between branches."]
    num_tokens: Column[int, INT64, "The length of `input_ids`."]
    input_ids: Column[np.ndarray, INTS, "The recorded tokens."]
    position_ids: Column[np.ndarray, INTS, "Each token's position on its own path."]
    parents: Column[np.ndarray, INTS, "The index of the token before it on its path, or -1."]
    subtree_end: Column[np.ndarray, INTS, "Token j sees token i if i <= j < `subtree_end[i]`."]
    loss_mask: Column[np.ndarray, BOOLS, "True on the sampled tokens to train."]
    logprobs: PerToken
    advantages: PerToken
    reference_logprobs: PerToken
    trainer_logprobs: PerToken
    entropies: PerToken
    loss_weights: Column[list[LossWeights] | None, _LOSS_WEIGHTS, "As recorded, one per token."]
    routed_experts: Column[
        RawArray | None, RAW_ARRAY, "Tokens x layers x k. A shared token has that of one of its branches."
    ]
    sampling_mask: Column[SamplingMask | None, SAMPLING_MASK, "`counts` has one entry per token."]
    top_logprobs: Column[TopLogprobs | None, TOP_LOGPROBS, "`counts` has one entry per token."]
    step: Column[int | None, INT64, "The training step."]
    task_key: Column[str | None, TEXT, "The task."]
    truncated: Column[bool | None, BOOL, "Whether a turn or token limit ended the trace."]
    temperature: Column[float | None, FLOAT, "The sampling temperature, if the trace logs just one."]
    phase: Phase
    model: Model


class Preference(ViewRow):
    """A better and a worse rollout of one group, or two sibling ideas."""

    rejected_trace_id: Column[str, TEXT, "The trace of the worse side."]
    margin: Column[float, FLOAT, "The chosen reward minus the rejected one."]
    num_tokens: Length
    prompt: Column[list[str], JSON_LIST, "What both sides share."]
    chosen: Column[list[str], JSON_LIST, "The better side."]
    rejected: Column[list[str], JSON_LIST, "The worse side."]
    tools: Tools
    edited: Edited = False


class Kto(ViewRow):
    """A reply labelled by its reward."""

    node: Column[int, INT32, "The reply's node in `messages`."]
    num_tokens: Length
    prompt: Prompt
    completion: Column[list[str], JSON_LIST, "The reply."]
    label: Column[bool, BOOL, "Whether the reply is desirable."]
    tools: Tools
    edited: Edited = False


class Prompts(Row):
    """A task, for online RL."""

    trace_id: Column[str, TEXT, "The trace that the prompt was taken from."]
    run_id: Column[str, TEXT, "Its run."]
    task_key: Column[str | None, TEXT, "The task."]
    task: Column[str | None, TEXT, "JSON: the task's data, such as its answer."]
    mean_reward: Column[float | None, FLOAT, "Over the task's usable, scored traces, in runs that `--where` keeps."]
    rollouts: Column[int, INT64, "The task's episodes in those runs that have a usable trace."]
    prompt: Column[list[str], JSON_LIST, "The messages before the first reply."]
    tools: Tools
    answer: Column[str | None, TEXT, "The task's reference answer. JSON if it was not logged as text."]
    edited: Edited = False


class Ideation(ViewRow):
    """An idea, with only what was known before it was proposed."""

    node_id: Column[str, TEXT, "The idea."]
    gain: Gain
    improvement: Improvement
    prompt: Column[list[str], JSON_LIST, "The task, the score to beat, earlier scores and the ancestors' hypotheses."]
    completion: Column[list[str], JSON_LIST, "The hypothesis as first proposed."]


class Skills(ViewRow):
    """A lesson: a win, a dead end or a recorded finding."""

    node_id: Column[str | None, TEXT, "The idea. Null for a finding."]
    kind: Column[str, TEXT, "`win`, `dead_end` or `finding`."]
    hypothesis: Column[str | None, TEXT, "What was tried, or what a finding is about."]
    insight: Column[str | None, TEXT, "What was learned."]
    gain: Gain
    task: Column[str | None, TEXT, "The run's task."]
    improvement: Improvement = None


class Loss(NamedTuple):
    """Tokens of replies that no row trains, with the reason."""

    reason: str
    tokens: int


class Decision(Row, kw_only=True):
    """One row per trace and view. A release has none."""

    trace_id: Column[str, TEXT, "The trace, as in `traces`."]
    content_id: Column[str | None, TEXT, "The hash of its conversation, as in `traces`."]
    source: Column[str | None, TEXT, "Its source, as in `traces`."]
    view: Column[str, TEXT, "The view."]
    reason: Column[str | None, TEXT, "Why the trace is left out: a flag or a sentence. Null if it is kept."]
    split: Column[str, TEXT, "The split that it is in, or would be in."]
    rows: Column[int, INT32, "Its rows in the view. A pair's row counts for the chosen side."] = 0
    trained_tokens: Column[int, INT64, "Tokens of those rows in the loss. Text is measured as for `--max-tokens`."] = 0
    tokens_lost: Column[
        list[Loss] | None,
        pa.list_(pa.struct([("reason", TEXT), ("tokens", INT64)])),
        "Tokens of the replies that no row trains, by reason. Only in the views that train each reply once.",
    ] = None
    rows_left_out: Column[list[str] | None, pa.list_(TEXT), "For a kept trace, a reason for each row it lost."] = None
    copy_of: Column[str | None, TEXT, "Where the reason is `--dedup`, the trace that stayed."] = None
    paired_with: Column[str | None, TEXT, "In `preference`, the other side of its pair."] = None
    rows_hash: Column[int | None, pa.uint64(), "A hash of its rows without their ids, for comparing builds."] = None


# The row class of each view that options/outputs.py declares.
VIEW_ROWS: dict[str, type[Row]] = {
    "sft": Sft,
    "chat": Chat,
    "vision": Vision,
    "sft-tokens": SftTokens,
    "rl": Rl,
    "rl-tree": RlTree,
    "preference": Preference,
    "kto": Kto,
    "prompts": Prompts,
    "ideation": Ideation,
    "skills": Skills,
}
