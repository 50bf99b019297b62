"""Makes the views that hold conversations as text: sft, chat, kto and prompts."""

from collections.abc import Iterator
from typing import Any

from tracemill.folder.schema.views import Chat, Kto, Prompts, Sft
from tracemill.folder.trees import Branch
from tracemill.model.conversation import Conversation
from tracemill.model.incomplete import GapPlace, gap_place
from tracemill.model.jsontext import dumps, loads
from tracemill.model.message import Message
from tracemill.views.edits.supply import row_tools
from tracemill.views.reasons import LeftOut, Reason
from tracemill.views.trainer_json import as_text, holds_media, tools_json
from tracemill.views.view_input import ViewInput

# What logs call a task's reference answer. A worked solution comes last, as a task that has both is graded by its
# short answer.
_ANSWER_KEYS = (
    "answer ground_truth gts target reference_answer expected_answer expected_output reference label solution"
).split()
# The objects within a task that may hold it.
_ANSWER_HOLDERS = ("reward_model", "reward_spec", "info", "extra_info", "metadata")


def sft(trace: ViewInput, conversation: Conversation) -> Iterator[Sft | LeftOut]:
    """Yields a row for each run of trained replies. Trainers mask by role, so any other assistant turn ends a row."""
    replies: list[int] = []
    for at, node in enumerate(conversation.path):
        if node in conversation.trained:
            if at:
                replies.append(at)
            else:
                yield LeftOut(Reason.NO_PROMPT)
        elif replies and conversation.messages[at].role == "assistant":
            yield _sft_row(trace, conversation, replies)
            replies = []
    if replies:
        yield _sft_row(trace, conversation, replies)


def _sft_row(trace: ViewInput, conversation: Conversation, replies: list[int]) -> Sft | LeftOut:
    """Returns the row that trains the replies at these places."""
    start, end = replies[0], replies[-1] + 1
    if not conversation.fits(end):
        return LeftOut(Reason.TOO_LONG)
    nodes = [conversation.path[at] for at in replies]
    return Sft(
        *trace.ids,
        reward=trace.reward(nodes),
        branch=conversation.branch,
        nodes=nodes,
        num_tokens=trace.recorded_length(conversation, end),
        prompt=trace.json(conversation, 0, start),
        completion=trace.json(conversation, start, end),
        tools=tools_json(row_tools(conversation, end)),
        edited=conversation.is_edited(end),
    )


def chat(trace: ViewInput, conversation: Conversation) -> Iterator[Chat | LeftOut]:
    """Yields the whole conversation as one row."""
    end = len(conversation.path)
    if not conversation.fits(end):
        yield LeftOut(Reason.TOO_LONG)
        return
    yield Chat(
        *trace.ids,
        reward=trace.reward(conversation.trained),
        branch=conversation.branch,
        num_tokens=trace.recorded_length(conversation, end),
        messages=list(map(trace.context.media.inlined_json, trace.json(conversation))),
        trained=[node in conversation.trained for node in conversation.path],
        tools=tools_json(conversation.tools),
        edited=conversation.is_edited(end),
    )


def kto(trace: ViewInput, conversation: Conversation) -> Iterator[Kto | LeftOut]:
    """Yields a labelled row for each trained reply."""
    for at in conversation.trained_places():
        yield _kto_row(trace, conversation, at)


def _kto_row(trace: ViewInput, conversation: Conversation, at: int) -> Kto | LeftOut:
    if at == 0:
        return LeftOut(Reason.NO_PROMPT)
    node, end = conversation.path[at], at + 1
    reward = trace.reward([node])
    if node in trace.verdicts:
        label: bool | None = trace.verdicts[node]
    elif reward is None:
        return LeftOut(Reason.NO_SCORED_IDEA if trace.ideas else Reason.NO_REWARD)
    else:
        label = _is_desirable(trace, node, reward)
    if label is None:
        return LeftOut(Reason.UNKNOWN_TRUNK)
    if not conversation.fits(end):
        return LeftOut(Reason.TOO_LONG)
    return Kto(
        *trace.ids,
        reward=reward,
        node=node,
        num_tokens=trace.recorded_length(conversation, end),
        prompt=trace.json(conversation, 0, at),
        completion=trace.json(conversation, at, end),
        label=label,
        tools=tools_json(row_tools(conversation, end)),
        edited=conversation.is_edited(end),
    )


def _is_desirable(trace: ViewInput, node: int, reward: float) -> bool | None:
    """Returns a reply's label: by `--kto-threshold`, or else by its trace's label or by the ideas that it proposed."""
    if trace.options.kto_threshold is not None:
        return reward >= trace.options.kto_threshold
    if trace.selection.desirable is None and trace.ideas is not None:
        return trace.ideas.is_desirable(node)
    return bool(trace.selection.desirable)


def prompts(trace: ViewInput) -> Iterator[Prompts | LeftOut]:
    """Yields one row, with the messages before the trace's first reply."""
    yield _prompts_row(trace)


def _prompts_row(trace: ViewInput) -> Prompts | LeftOut:
    path = trace.tree.path_to(trace.tree.column("sampled").index(True))
    if len(path) == 1:
        return LeftOut(Reason.NO_PROMPT)
    if gap_place(trace.incomplete.get(path[-1])) is GapPlace.CONTEXT:
        return LeftOut(trace.incomplete[path[-1]])
    prompt = _edited_prompt(trace, path)
    if prompt is None:
        return LeftOut(Reason.TRANSFORM)
    if any(holds_media(message.parts) for message in prompt.messages):
        return LeftOut(Reason.BEHIND_MEDIA)

    task = _task_data(trace)
    edited = prompt.is_edited(len(prompt.path))
    if edited and task:
        logged = [trace.tree.nodes[node] for node in path]
        task = _with_question(task, _question(logged), _question(prompt.messages))
    return Prompts(
        *trace.ids,
        task_key=trace.columns["task_key"],
        task=task,
        mean_reward=trace.selection.task_reward,
        rollouts=trace.selection.task_rollouts or 0,
        prompt=trace.json(prompt),
        tools=tools_json(row_tools(prompt)),
        answer=answer_of(loads(task)) if task else None,
        edited=edited,
    )


def _edited_prompt(trace: ViewInput, path: list[int]) -> Conversation | None:
    """Returns what the edits leave before the reply that ends a path, or None if they leave nothing.

    The reply's whole branch is edited, since a transform expects to see that.
    """
    reply = path[-1]
    holding = (edited for branch, edited in zip(trace.branches, trace.edited, strict=True) if reply in branch.path)
    conversation, _ = next(holding, None) or trace.context.editor.edit(trace.tree, Branch(0, path, frozenset()))
    if conversation is None:
        return None
    for at, node in enumerate(conversation.path):
        if node == reply or conversation.messages[at].sampled:
            return conversation.start(at) if at else None
    return None


def _task_data(trace: ViewInput) -> str | None:
    """Returns the JSON of a trace's task, without the wrapper that verifiers puts around it."""
    task: str | None = trace.context.tasks[trace.tree.row].as_py()
    logged = loads(task) if task else None
    return dumps(logged["data"]) if type(logged) is dict and logged.keys() >= {"type", "data"} else task


def _question(messages: list[Message]) -> str | None:
    """Returns the text of the last user message."""
    return next((message.content or "" for message in reversed(messages) if message.role == "user"), None)


def _with_question(task: str, logged: str | None, edited: str | None) -> str:
    """Replaces a task's own copy of the question, which would bring back what an edit took out."""
    data = loads(task)
    has_copy = type(data) is dict and logged is not None and data.get("prompt") == logged
    return dumps(data | {"prompt": edited}) if has_copy else task


def answer_of(task: Any) -> str | None:
    """Returns a task's reference answer, whatever its log calls it."""
    if type(task) is not dict:
        return None
    holders = [holder for holder in (task, *map(task.get, _ANSWER_HOLDERS)) if type(holder) is dict]
    for holder in holders:
        for value in map(holder.get, _ANSWER_KEYS):
            if value not in (None, "", []):
                is_one_text = type(value) is list and len(value) == 1 and type(value[0]) is str
                return as_text(value[0] if is_one_text else value)
    return None
