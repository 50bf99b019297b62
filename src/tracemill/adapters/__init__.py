"""One adapter per log format, and what another package needs in order to add one."""

from tracemill.adapters.kit.base import Adapter, Skip, Unit
from tracemill.adapters.kit.provider_messages import chain, to_conversation
from tracemill.adapters.kit.sink import Sink
from tracemill.errors import BadRecord
from tracemill.reading.head import Head
from tracemill.schema.columns import ToolCall
from tracemill.schema.ids import stable_id
from tracemill.schema.tables import Call, Episode, Message, Run, Timing, Trace

__all__ = [
    "Adapter",
    "BadRecord",
    "Call",
    "Episode",
    "Head",
    "Message",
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
