"""The views that hold conversations as text: sft, chat, kto and prompts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tracemill.folder.schema.views import Chat, Kto, Prompts, Sft
from tracemill.folder.trees import Branch
from tracemill.model.incomplete import FOLLOWS
from tracemill.model.jsontext import dumps, loads
from tracemill.views.edits.editor import TRANSFORM
from tracemill.views.trainer_json import as_text, holds_media
from tracemill.views.view_input import BEHIND_MEDIA, TOO_LONG, EditedInput, LeftOut, ViewInput

NO_PROMPT = "a reply has nothing before it"


class TrainedSpan(NamedTuple):
    """Positions on a branch's path: from the first reply to train to just after the last."""

    branch: Branch
    start: int
    end: int

    @property
    def replies(self) -> list[int]:
        return [node for node in self.branch.path[self.start : self.end] if node in self.branch.trained]


def spans(item: ViewInput) -> Iterator[TrainedSpan | LeftOut]:
    """Trainers mask by role, so an assistant turn that must not be trained ends a span."""
    nodes = item.tree.nodes
    for branch in item.branches:
        start = end = 0
        for at, node in enumerate(branch.path):
            if node in branch.trained and at == 0:
                yield LeftOut(NO_PROMPT)
            elif node in branch.trained:
                start, end = start or at, at + 1
            elif start and nodes[node].role == "assistant":
                yield TrainedSpan(branch, start, end)
                start = 0
        if start:
            yield TrainedSpan(branch, start, end)
    yield from item.incomplete_replies()


def sft(item: ViewInput) -> Iterator[Sft | LeftOut]:
    for span in spans(item):
        if isinstance(span, LeftOut):
            yield span
            continue
        if span.end > item.room:
            yield LeftOut(TOO_LONG)
            continue
        path, replies = span.branch.path[: span.end], span.replies
        yield Sft(
            *item.ids,
            reward=item.reward(replies),
            branch=span.branch.number,
            nodes=replies,
            num_tokens=item.recorded_length(path),
            prompt=item.messages(path[: span.start]),
            completion=item.messages(path[span.start :]),
            tools=item.tools(path),
        )


def chat(item: ViewInput) -> Iterator[Chat | LeftOut]:
    for number, path, trained in item.branches:
        if len(path) > item.room:
            yield LeftOut(TOO_LONG)
            continue
        yield Chat(
            *item.ids,
            reward=item.reward(trained),
            branch=number,
            num_tokens=item.recorded_length(path),
            messages=item.messages(path),
            trained=[node in trained for node in path],
            tools=item.tools(path),
        )
    yield from item.incomplete_replies()


def kto(item: ViewInput) -> Iterator[Kto | LeftOut]:
    for _, path, trained in item.branches:
        for at, node in enumerate(path):
            if node not in trained:
                continue
            reward = item.reward([node])
            if reward is None or at == 0:
                yield LeftOut("a reply proposed no scored idea" if at else NO_PROMPT)
                continue
            if (label := _is_desirable(item, node, reward)) is None:
                yield LeftOut("the trunk that its ideas started from is unknown")
                continue
            if at >= item.room:
                yield LeftOut(TOO_LONG)
                continue
            yield Kto(
                *item.ids,
                reward=reward,
                node=node,
                num_tokens=item.recorded_length(path[: at + 1]),
                prompt=item.messages(path[:at]),
                completion=item.messages([node]),
                label=label,
                tools=item.tools(path),
            )
    yield from item.incomplete_replies()


def _is_desirable(item: ViewInput, node: int, reward: float) -> bool | None:
    if item.options.kto_threshold is not None:
        return reward >= item.options.kto_threshold
    if item.selection.desirable is None and item.ideas is not None:
        return item.ideas.is_desirable(node)
    return bool(item.selection.desirable)


def prompts(item: ViewInput) -> Iterator[Prompts | LeftOut]:
    path = item.tree.path_to(item.tree.column("sampled").index(True))
    if len(path) == 1:
        yield LeftOut(NO_PROMPT)
        return
    if (why := item.incomplete.get(path[-1], "")).startswith(FOLLOWS):
        yield LeftOut(why)
        return
    edited, asked = False, _asked(item, path)
    if item.needs_edits:
        if (opening := _edited_opening(item, path)) is None:
            yield LeftOut(TRANSFORM)
            return
        item, path = opening
        edited = len(path) - 1 > item.unedited
    if any(holds_media(item.tree.nodes[node].parts) for node in path[:-1]):
        yield LeftOut(BEHIND_MEDIA)
        return
    task = item.context.tasks[item.tree.row].as_py()
    if task and type(logged := loads(task)) is dict and logged.keys() >= {"type", "data"}:
        task = dumps(logged["data"])
    if edited and task and type(data := loads(task)) is dict and asked is not None and data.get("prompt") == asked:
        # This copy would bring back what an edit took out.
        task = dumps(data | {"prompt": _asked(item, path)})
    yield Prompts(
        *item.ids,
        task_key=item.trace["task_key"],
        task=task,
        mean_reward=item.selection.task_reward,
        rollouts=item.selection.task_rollouts or 0,
        prompt=item.messages(path[:-1]),
        tools=item.tools(path),
        answer=answer_of(loads(task)) if task else None,
        edited=edited,
    )


def _asked(item: ViewInput, path: list[int]) -> str | None:
    """The text of the last user message."""
    nodes = map(item.tree.nodes.__getitem__, reversed(path))
    return next((node.content or "" for node in nodes if node.role == "user"), None)


def _edited_opening(item: ViewInput, path: list[int]) -> tuple[EditedInput, list[int]] | None:
    """The edited branch of the first reply, and its path up to that reply. A transform sees the whole branch."""
    found = (edit for branch, edit in zip(item.branches, item.edited, strict=True) if path[-1] in branch.path)
    conversation, _ = next(found, None) or item.context.editor.edit(item.tree, Branch(0, path, frozenset()))
    if conversation is None:
        return None
    nodes = conversation.nodes
    end = next((at for at, node in enumerate(conversation.path) if node == path[-1] or nodes[node].sampled), 0)
    return (EditedInput(item, conversation), conversation.path[: end + 1]) if end else None


# A worked solution comes last, as a task that has both is graded by its short answer.
_KEYS = "answer ground_truth gts target reference_answer expected_answer expected_output reference label solution"
_HOLDERS = ("reward_model", "reward_spec", "info", "extra_info", "metadata")


def answer_of(task: Any) -> str | None:
    if type(task) is not dict:
        return None
    for holder in (task, *map(task.get, _HOLDERS)):
        for value in map(holder.get, _KEYS.split()) if type(holder) is dict else ():
            if value not in (None, "", []):
                return as_text(value[0] if type(value) is list and len(value) == 1 and type(value[0]) is str else value)
    return None
