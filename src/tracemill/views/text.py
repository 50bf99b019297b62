"""The views that hold conversations as text: sft, chat, kto and prompts."""

from collections.abc import Iterator
from typing import NamedTuple

from tracemill.reading.jsontext import dumps, loads
from tracemill.schema.views import Chat, Kto, Prompts, Sft
from tracemill.trees import Branch
from tracemill.views.case import Case, LeftOut

NO_PROMPT = "a reply has nothing before it"


class Stretch(NamedTuple):
    """Positions on a branch's path: from the first reply to train to just after the last."""

    branch: Branch
    start: int
    end: int

    @property
    def replies(self) -> list[int]:
        return [node for node in self.branch.path[self.start : self.end] if node in self.branch.trained]


def stretches(case: Case) -> Iterator[Stretch | LeftOut]:
    """Trainers mask by role, so an assistant turn that must not be trained ends a stretch."""
    nodes = case.tree.nodes
    for branch in case.branches:
        start = end = 0
        for at, node in enumerate(branch.path):
            if node in branch.trained and at == 0:
                yield LeftOut(NO_PROMPT)
            elif node in branch.trained:
                start, end = start or at, at + 1
            elif start and nodes[node].role == "assistant":
                yield Stretch(branch, start, end)
                start = 0
        if start:
            yield Stretch(branch, start, end)


def sft(case: Case) -> Iterator[Sft | LeftOut]:
    for stretch in stretches(case):
        if isinstance(stretch, LeftOut):
            yield stretch
            continue
        path, replies = stretch.branch.path[: stretch.end], stretch.replies
        yield Sft(
            *case.ids,
            reward=case.reward(replies),
            branch=stretch.branch.number,
            nodes=replies,
            num_tokens=case.recorded_length(path),
            prompt=case.messages(path[: stretch.start]),
            completion=case.messages(path[stretch.start :]),
            tools=case.tools(path),
        )


def chat(case: Case) -> Iterator[Chat]:
    for number, path, trained in case.branches:
        yield Chat(
            *case.ids,
            reward=case.reward(trained),
            branch=number,
            num_tokens=case.recorded_length(path),
            messages=case.messages(path),
            trained=[node in trained for node in path],
            tools=case.tools(path),
        )


def kto(case: Case) -> Iterator[Kto | LeftOut]:
    for _, path, trained in case.branches:
        for at, node in enumerate(path):
            if node not in trained:
                continue
            reward = case.reward([node])
            if reward is None or at == 0:
                yield LeftOut("a reply proposed no scored idea" if at else NO_PROMPT)
                continue
            yield Kto(
                *case.ids,
                reward=reward,
                node=node,
                num_tokens=case.recorded_length(path[: at + 1]),
                prompt=case.messages(path[:at]),
                completion=case.messages([node]),
                label=_is_desirable(case, reward),
                tools=case.tools(path),
            )


def _is_desirable(case: Case, reward: float) -> bool:
    if case.options.kto_threshold is not None:
        return reward >= case.options.kto_threshold
    if case.verdict.desirable is None and case.ideas is not None:
        return reward > case.ideas.reward_to_beat
    return bool(case.verdict.desirable)


def prompts(case: Case) -> Iterator[Prompts | LeftOut]:
    path = case.tree.path_to(case.tree.column("sampled").index(True))
    if len(path) == 1:
        yield LeftOut(NO_PROMPT)
        return
    task = case.facts.tasks[case.tree.row].as_py()
    if task and type(logged := loads(task)) is dict and logged.keys() >= {"type", "data"}:
        task = dumps(logged["data"])
    yield Prompts(
        *case.ids,
        task_key=case.trace["task_key"],
        task=task,
        mean_reward=case.verdict.task_reward,
        rollouts=case.verdict.task_rollouts or 0,
        prompt=case.messages(path[:-1]),
        tools=case.tools(path),
    )
