"""Chat files: conversations and preference records, in OpenAI's, ShareGPT's and TRL's shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

from tracemill.adapters.chat.masks import flag
from tracemill.adapters.chat.shapes import SHAPE_KEYS, has_rejected_beside, is_record, take_conversations
from tracemill.adapters.kit.base import Adapter, Unit
from tracemill.adapters.kit.containers import UNSEEN, recognise_container, records_in
from tracemill.adapters.kit.groups import grouping_in
from tracemill.adapters.kit.opening_prompt import opening_task
from tracemill.adapters.kit.provider_messages import chain, tools_text
from tracemill.adapters.kit.records import Record
from tracemill.adapters.kit.scores import main_reward
from tracemill.adapters.kit.sink import Sink
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing
from tracemill.schema.ids import stable_id
from tracemill.schema.tables import Episode, Message, Run, Trace
from tracemill.text.jsontext import dumps_or_none, finite

_ID_KEYS = ("id", "trace_id", "episode_id", "conversation_id", "uuid")
_TASK_KEYS = ("answer", "reference_answer", "ground_truth", "solution")


def recognise(head: Head) -> str | None:
    return recognise_container(head, SHAPE_KEYS, is_record)


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    return (Unit([file], split="lines" if file.kind == "lines" else None) for file in files)


def read(unit: Unit, sink: Sink) -> None:
    file = unit.file
    run = Run(run_id=stable_id("chat", file.path), format="chat", name=file.name, path=file.path)
    for record in records_in(file, sink, is_record):
        with record:
            episode = _episode(record, run.run_id)
            sink.episode(episode)
            run.model = episode.traces[0].model
            sink.run(run)


def _episode(record: Record, run_id: str) -> Episode:
    # With the content in it, an id from an earlier build never names another conversation that took its line.
    episode_id = stable_id(record.path, record.line, record.value)
    # Each step takes the keys that it understands. What is left goes into `extra`.
    rest = {key: value for key, value in record.value.items() if value is not None}
    label = _take_label(rest)
    conversations = take_conversations(rest, last_reply_only=label is not None)
    task_key, task = opening_task(conversations[0], {key: rest.pop(key) for key in _TASK_KEYS if key in rest})
    tools = tools_text(rest.pop("tools", None) or rest.pop("functions", None))
    model = rest.pop("model") if type(rest.get("model")) is str else None
    logged_id = next((str(rest.pop(key)) for key in _ID_KEYS if type(rest.get(key)) in (str, int)), None)
    grouping = grouping_in(rest, rest.get("metadata"))
    if len(conversations) == 2:
        group_id, grouping = episode_id, grouping._replace(group=None)
        traces = [
            _side(episode_id, logged_id, *side) for side in zip(("chosen", "rejected"), conversations, strict=True)
        ]
        if "chosen" not in record.value and has_rejected_beside(record.value):
            # The record is that conversation, whatever stands beside it.
            traces[0].trace_id, traces[0].logged_id = episode_id, logged_id
    else:
        group_id = None
        traces = [Trace(trace_id=episode_id, logged_id=logged_id, preferred=label, messages=chain(conversations[0]))]
        traces[0].reward, traces[0].rewards = main_reward(_take_scores(rest, label))
    for trace in traces:
        trace.model, trace.tools, trace.extra = model, tools, dumps_or_none(rest)
    episode = Episode(
        run_id=run_id,
        episode_id=episode_id,
        group_id=group_id,
        task_key=task_key,
        task=task,
        path=record.path,
        line=record.line,
        traces=traces,
    )
    grouping.apply(episode)
    return episode


def _side(episode_id: str, logged_id: str | None, side: str, messages: list[Message]) -> Trace:
    reward, rewards = main_reward({"preferred": float(side == "chosen")})
    return Trace(
        trace_id=stable_id(episode_id, side),
        logged_id=logged_id and f"{logged_id}/{side}",
        reward=reward,
        rewards=rewards,
        preferred=side == "chosen",
        messages=chain(messages),
    )


def _take_label(rest: dict[str, Any]) -> bool | None:
    """KTO's verdict. Beside a whole conversation, a `label` of 0 or 1 is as likely a class, and is left alone."""
    for key in ("label", "kto_tag") if "chosen" not in rest else ():
        if flag(rest.get(key)) is not None and ("completion" in rest or finite(rest[key]) is None):
            return flag(rest.pop(key))
    return None


def _take_scores(rest: dict[str, Any], label: bool | None) -> dict[str, float | None]:
    scores: dict[str, Any] = {} if label is None else {"label": label}
    scores |= {key: rest.pop(key) for key in ("reward", "score") if _is_score(rest.get(key))}
    for key in ("rewards", "scores"):
        named = rest.get(key)
        if type(named) is dict and all(value is None or _is_score(value) for value in named.values()):
            scores |= {name: value for name, value in rest.pop(key).items() if name not in scores}
    return {name: float(value) if type(value) is bool else finite(value) for name, value in scores.items()}


def _is_score(value: Any) -> bool:
    return isinstance(value, int | float) or finite(value) is not None


ADAPTER = Adapter(
    name="chat", recognise=recognise, keys=SHAPE_KEYS, group=group, read=read, default_kind=UNSEEN, skips_copies=True
)
