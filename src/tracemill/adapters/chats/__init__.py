"""Chat files and agents' trajectories: formats whose records each hold a whole conversation.

Each module is a `Dialect` of transcripts/dialect.py, which does most of the reading. This file is the `chat` format:
conversations, preference records and trajectory datasets in the shapes that trainers take. plain.py reads the
commonest of its records in bulk, and message_files.py the files whose records are single messages.
"""

import re
from typing import Any

from tracemill.adapters.chats.message_files import conversations_in, holds_messages, note_client_text
from tracemill.adapters.chats.plain import store_plain
from tracemill.adapters.transcripts.dialect import MESSAGES, Dialect, adapter_for
from tracemill.adapters.transcripts.endings import note_ending, note_stop_reasons, unsample_exit_note
from tracemill.adapters.transcripts.masks import flag
from tracemill.adapters.transcripts.shapes import SHAPE_KEYS, is_record, take_conversations
from tracemill.folder.schema.tables import Trace
from tracemill.model.jsontext import finite
from tracemill.model.message import chain
from tracemill.reading.files import SourceFile

_EXCEPTION = re.compile(r"\w+(Error|Exception)")


def take(rest: dict[str, Any], file: SourceFile) -> list[Trace]:
    """Returns a record's one trace, or its chosen and its rejected one."""
    label = _take_label(rest)
    conversations = take_conversations(rest, last_reply_only=label is not None)
    traces = [Trace(trace_id="", preferred=label, messages=chain(messages)) for messages in conversations]
    for trace in traces:
        note_stop_reasons(trace, rest.get("finish_reason") if len(traces) == 1 else None)
    if file.kind == MESSAGES:
        note_client_text(conversations[0])
    if "instance_id" in rest:
        unsample_exit_note(conversations[0])
        note_ending(traces[0], rest.get("exit_status"))
        # However it ended, a dataset's maker chose to keep it.
        traces[0].ok = True
    if "trial_name" in rest and _EXCEPTION.fullmatch(str(rest.get("result"))):
        # As in Harbor's exports, such as OpenThoughts-Agent.
        note_ending(traces[0], rest["result"])
    return traces


def _take_label(rest: dict[str, Any]) -> bool | None:
    """Removes and returns KTO's label, if the record has one."""
    if "chosen" in rest:
        return None
    for key in ("label", "kto_tag"):
        # Beside a whole conversation, a `label` of 0 or 1 is as likely a class, and is left alone.
        if flag(rest.get(key)) is not None and ("completion" in rest or finite(rest[key]) is None):
            return flag(rest.pop(key))
    return None


ADAPTER = adapter_for(
    Dialect(
        name="chat",
        keys=SHAPE_KEYS | {"role", "from"},
        is_record=is_record,
        take=take,
        find=lambda head: MESSAGES if holds_messages(head) else None,
        readers={MESSAGES: conversations_in},
        quick_reader=store_plain,
    )
)
