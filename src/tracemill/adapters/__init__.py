"""One adapter per log format, and what another package needs in order to add one."""

from tracemill.adapters.kit.base import Adapter, Skip, Unit
from tracemill.adapters.kit.containers import records_in
from tracemill.adapters.kit.message_tree import MessageTree
from tracemill.adapters.kit.provider_messages import chain, to_conversation
from tracemill.adapters.kit.records import expect
from tracemill.adapters.kit.scores import main_reward
from tracemill.adapters.kit.sink import Sink
from tracemill.errors import BadRecord
from tracemill.reading.head import Head
from tracemill.schema.columns import ToolCall
from tracemill.schema.ids import stable_id
from tracemill.schema.tables import Call, Episode, Event, Idea, Message, Run, Timing, Trace

__all__ = [
    "Adapter",
    "BadRecord",
    "Call",
    "Episode",
    "Event",
    "Head",
    "Idea",
    "Message",
    "MessageTree",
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
