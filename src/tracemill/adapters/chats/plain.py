"""Reads the commonest chat records in bulk: turns of text, beside keys that do not change them.

It makes Arrow columns without a row object for each message, which halves the time of a build. It declines any other
record, and never rejects one. Its rows must equal those that `take` and `episode_of` would give.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.adapters.batches import Batch
from tracemill.adapters.metadata import GROUPING_KEYS, main_reward, text_opening_task
from tracemill.adapters.records import Record
from tracemill.adapters.sink import Sink
from tracemill.adapters.transcripts import dialect as episodes
from tracemill.adapters.transcripts import shapes
from tracemill.adapters.transcripts.masks import HOLDERS, is_mask_key, masks_under
from tracemill.adapters.transcripts.media import MEDIA_KEYS
from tracemill.adapters.unread_keys import kind_of_key, wrapped_system_prompts
from tracemill.errors import BadRecord
from tracemill.folder.schema.arrow import Nesting
from tracemill.folder.schema.tables import Run
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps
from tracemill.providers.roles import ROLES
from tracemill.reading.held_out import SPLIT_KEYS, logged_split

_BATCH_BYTES = 1 << 20
# Columns have a fixed cost, which fewer messages do not repay.
_FEWEST_MESSAGES = 128
_ROLES = {name: role for name, role in ROLES.items() if role in ("system", "user", "assistant")}
_OPENAI, _SHAREGPT = itemgetter("role", "content"), itemgetter("from", "value")
# Keys that only the full reader understands.
_DECLINED = frozenset(
    (
        *shapes.SHAPE_KEYS,
        *shapes.REJECTED_KEYS,
        *GROUPING_KEYS,
        *MEDIA_KEYS,
        *"label kto_tag instance_id trial_name tools functions toolConfig".split(),
    )
)


class TextChat(NamedTuple):
    """A plain record's episode and its one trace. Every assistant message is sampled."""

    trace_id: str
    logged_id: str | None
    model: str | None
    reward: float | None
    rewards: str | None
    extra: str | None
    held_out: str | None
    task_key: str
    task: str
    roles: Sequence[str]
    texts: Sequence[str]


class _Layout(NamedTuple):
    """A record's keys, sorted by what they mean. The records of a file mostly share one layout."""

    turns: str
    ids: tuple[str, ...]
    models: tuple[str, ...]
    task: tuple[str, ...]
    scores: tuple[str, ...]
    splits: tuple[str, ...]
    holders: tuple[str, ...]


def store_plain(records: Iterable[Record], run: Run, sink: Sink) -> Iterator[Record]:
    """Stores each stretch of plain records, and yields the other records. The order of the file is kept."""
    held: list[Record] = []
    chats: list[TextChat] = []
    size = 0
    for record in records:
        if chat := _plain_chat(record):
            held.append(record)
            chats.append(chat)
            size += len(record.raw)
            if size < _BATCH_BYTES:
                continue
        if held:
            yield from _store(held, chats, run, sink)
            held, chats, size = [], [], 0
        if not chat:
            yield record
    yield from _store(held, chats, run, sink)


def _plain_chat(record: Record) -> TextChat | None:
    """Returns the chat of a plain record, or None for any other record."""
    rest = {key: value for key, value in record.value.items() if value is not None}
    if (layout := _layout_of(tuple(rest))) is None:
        return None
    try:
        return _read(record, rest, layout)
    except (BadRecord, LookupError, TypeError, ValueError, OverflowError, RecursionError):
        return None


@lru_cache(256)
def _layout_of(keys: tuple[str, ...]) -> _Layout | None:
    """Sorts a record's keys by what they mean. Returns None if any of them needs the full reader."""
    turns = next((key for key in shapes.WHOLE_KEYS if key in keys), None)
    others = set(keys) - {turns or "", "prompt"}
    if turns is None or any(key in _DECLINED or is_mask_key(key) or kind_of_key(key) for key in others):
        return None
    known = episodes.ID_KEYS, episodes.MODEL_KEYS, episodes.TASK_KEYS, episodes.SCORE_KEYS, SPLIT_KEYS, HOLDERS
    return _Layout(turns, *(tuple(key for key in group if key in others) for group in known))


def _read(record: Record, rest: dict[str, Any], layout: _Layout) -> TextChat | None:
    """Reads a record whose keys are plain. Returns None, or raises, if its values are not."""
    turns = rest.pop(layout.turns)
    # Each turn must have just a role and a text.
    if sum(map(len, turns)) != 2 * len(turns):
        return None
    names, texts = zip(*map(_OPENAI if "role" in turns[0] else _SHAREGPT, turns))  # noqa: B905, `strict` is slow
    roles = [_ROLES[name] for name in names]
    if "system" in rest:
        if roles[0] == "system":
            return None
        roles, texts = ["system", *roles], (rest.pop("system"), *texts)
    if (
        not all(texts)
        or any(map(str.isspace, texts))
        or ("prompt" in rest and rest["prompt"] not in texts)
        or (type(rest.get("metadata")) is dict and not GROUPING_KEYS.isdisjoint(rest["metadata"]))
        or any(masks_under(rest[key]) for key in layout.holders)
        or (rest and roles[0] != "system" and wrapped_system_prompts(rest))
    ):
        return None
    model = episodes.take_first(rest, layout.models, (str,)) if layout.models else None
    logged_id = episodes.take_first(rest, layout.ids, (str, int)) or None
    task_key, task = text_opening_task(roles, texts, {key: rest.pop(key) for key in layout.task} if layout.task else {})
    reward, rewards = main_reward(episodes.take_scores(rest, None)) if layout.scores else (None, None)
    episode_id = stable_id(record.path, record.line, record.value)
    extra = dumps(rest) if rest else None
    held_out = logged_split(rest, rest.get("metadata")) if layout.splits else None
    return TextChat(episode_id, logged_id, model, reward, rewards, extra, held_out, task_key, task, roles, texts)


def _store(held: list[Record], chats: list[TextChat], run: Run, sink: Sink) -> list[Record]:
    """Stores the chats as one batch. Returns their records instead if they are too few, or if the sink refuses one."""
    if sum(len(chat.roles) for chat in chats) < _FEWEST_MESSAGES:
        return held
    try:
        sink.batch(_batch(held, chats, run))
    except BadRecord:
        return held
    run.model = next((chat.model for chat in chats if chat.model is not None), None)
    sink.run(run)
    return []


def _batch(records: list[Record], chats: list[TextChat], run: Run) -> Batch:
    """Returns the chats as the columns of episodes, traces and messages."""
    traces = dict(zip(TextChat._fields, map(list, zip(*chats, strict=True)), strict=True))
    traces["nodes"] = list(map(len, traces["roles"]))
    episodes = {
        "run_id": [run.run_id] * len(chats),
        "episode_id": traces["trace_id"],
        "task_key": traces.pop("task_key"),
        "task": traces.pop("task"),
        "path": [run.path] * len(chats),
        "line": [record.line for record in records],
    }
    roles, texts = (list(chain.from_iterable(traces.pop(name))) for name in ("roles", "texts"))
    nodes = Nesting(traces["nodes"]).place
    role = pa.array(roles, pa.string())
    parents = pa.array(nodes - 1, pa.int32(), mask=nodes == 0)
    messages = {"parent": parents, "role": role, "content": texts, "sampled": pc.equal(role, "assistant")}
    return Batch(episodes, traces, messages)
