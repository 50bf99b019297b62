"""Turns logs into rows. Each format has an adapter, which recognises its files and gives their records to a sink.

Start with `base.py`, which says what an adapter is, and `sink.py`, which stores what it reads. The adapters are in
families that do not import each other: `sessions`, `chats`, `calls`, `evals`, `rl` and `arbor`. `registry.py` lists
them, and the other modules here are what several families share.

The names below are what another package needs to add a format, as docs/adapters.md shows.
"""

from tracemill.adapters.base import Adapter, Recognised, Skip, Unit
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Episode, Message, Run, Timing, Trace
from tracemill.model.ids import stable_id
from tracemill.model.incomplete import LogKind
from tracemill.model.message import ToolCall, chain
from tracemill.providers.messages import to_conversation
from tracemill.reading.head import Head

__all__ = [
    "Adapter",
    "BadRecord",
    "Call",
    "Episode",
    "Head",
    "LogKind",
    "Message",
    "Recognised",
    "Run",
    "Sink",
    "Skip",
    "Timing",
    "ToolCall",
    "Trace",
    "Unit",
    "chain",
    "stable_id",
    "to_conversation",
]
