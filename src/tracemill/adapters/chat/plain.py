"""The quick way to read the commonest chat record: turns of text, beside keys that do not change them.

It declines any other record, and never rejects one. What it gives must be what `take` and `episode_of` would.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from tracemill.adapters.chat import episodes, shapes
from tracemill.adapters.chat.images import MEDIA_KEYS
from tracemill.adapters.chat.masks import is_mask_key
from tracemill.adapters.chat.turns import ROLES
from tracemill.adapters.kit.groups import GROUPING_KEYS, NO_GROUPING, grouping_in
from tracemill.adapters.kit.opening_prompt import text_opening_task
from tracemill.adapters.kit.records import Record
from tracemill.adapters.kit.scores import main_reward
from tracemill.adapters.kit.sink import Sink
from tracemill.adapters.kit.text_chats import TextChat, is_ordinary
from tracemill.adapters.kit.unread_keys import kind_of_key
from tracemill.errors import BadRecord
from tracemill.schema.ids import stable_id
from tracemill.schema.tables import Run
from tracemill.text.jsontext import dumps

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


class _Layout(NamedTuple):
    """Which of the keys that mean something a record has."""

    turns: str
    ids: tuple[str, ...]
    models: tuple[str, ...]
    task: tuple[str, ...]
    scores: tuple[str, ...]


def store_plain(records: Iterable[Record], run: Run, sink: Sink) -> Iterator[Record]:
    """Store the stretches of plain records, and give the others. The order of the file is kept."""
    held: list[Record] = []
    chats: list[TextChat] = []
    size = 0
    for record in records:
        if chat := _chat(record):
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


def _store(held: list[Record], chats: list[TextChat], run: Run, sink: Sink) -> list[Record]:
    if sum(len(chat.roles) for chat in chats) < _FEWEST_MESSAGES:
        return held
    run.model = next((chat.model for chat in chats if chat.model is not None), None)
    sink.run(run)
    sink.text_chats(run, chats)
    return []


@lru_cache(256)
def _layout(keys: tuple[str, ...]) -> _Layout | None:
    turns = next((key for key in shapes.WHOLE_KEYS if key in keys), None)
    others = set(keys) - {turns or "", "prompt"}
    if turns is None or any(key in _DECLINED or is_mask_key(key) or kind_of_key(key) for key in others):
        return None
    known = episodes.ID_KEYS, episodes.MODEL_KEYS, episodes.TASK_KEYS, episodes.SCORE_KEYS
    return _Layout(turns, *(tuple(key for key in group if key in others) for group in known))


def _chat(record: Record) -> TextChat | None:
    rest = {key: value for key, value in record.value.items() if value is not None}
    if (layout := _layout(tuple(rest))) is None:
        return None
    try:
        return _read(record, rest, layout)
    except (BadRecord, LookupError, TypeError, ValueError, OverflowError, RecursionError):
        return None


def _read(record: Record, rest: dict[str, Any], layout: _Layout) -> TextChat | None:
    turns = rest.pop(layout.turns)
    if sum(map(len, turns)) != 2 * len(turns):
        return None
    names, texts = zip(*map(_OPENAI if "role" in turns[0] else _SHAREGPT, turns))  # noqa: B905, `strict` is slow
    roles = [_ROLES[name] for name in names]
    if "system" in rest:
        if roles[0] == "system":
            return None
        roles, texts = ["system", *roles], (rest.pop("system"), *texts)
    if (
        not is_ordinary(roles, texts)
        or ("prompt" in rest and rest["prompt"] not in texts)
        or ("metadata" in rest and grouping_in(rest["metadata"]) is not NO_GROUPING)
    ):
        return None
    model = episodes.take_first(rest, layout.models, (str,)) if layout.models else None
    logged_id = episodes.take_first(rest, layout.ids, (str, int)) or None
    task_key, task = text_opening_task(roles, texts, {key: rest.pop(key) for key in layout.task} if layout.task else {})
    reward, rewards = main_reward(episodes.take_scores(rest, None)) if layout.scores else (None, None)
    episode_id, extra = stable_id(record.path, record.line, record.value), dumps(rest) if rest else None
    return TextChat(episode_id, record.line, logged_id, model, task_key, task, reward, rewards, extra, roles, texts)
