"""One adapter per log format, and what another package needs in order to add one."""

from tracemill.adapters.base import Adapter, Skip, Unit
from tracemill.adapters.metadata import main_reward
from tracemill.adapters.records import expect, records_in
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.columns import ToolCall
from tracemill.folder.schema.tables import Call, Episode, Event, Idea, Message, Run, Timing, Trace
from tracemill.model.ids import stable_id
from tracemill.providers.messages import chain, to_conversation
from tracemill.reading.head import Head

__all__ = [
    "Adapter",
    "BadRecord",
    "Call",
    "Episode",
    "Event",
    "Head",
    "Idea",
    "Message",
    "Run",
    "Sink",
    "Skip",
    "Timing",
    "ToolCall",
    "Trace",
    "Unit",
    "chain",
    "expect",
    "main_reward",
    "records_in",
    "stable_id",
    "to_conversation",
]
