"""Reads the completion logs of OpenHands: a file for each call, and a folder for each conversation."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec.structs import replace

from tracemill.adapters.base import Adapter, Recognised, Unit
from tracemill.adapters.calls.exchange import Envelope, body_of, read_exchange
from tracemill.adapters.calls.linking import OpenConversations, Source
from tracemill.adapters.calls.span_files import by_folder, folder_run
from tracemill.adapters.sink import Sink
from tracemill.model.fields import expect
from tracemill.model.jsontext import finite
from tracemill.providers.openai import chat_choices
from tracemill.providers.stop_reasons import hit_limit
from tracemill.reading import framing
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing

NAME = "openhands-completions"

_LOG_NAME = re.compile(r"\d{10}\.\d+(-\w+)*\.json$")
_PROMPT_KEYS = ("messages", "input", "instructions", "tools")
# The other keyword arguments may hold credentials.
_SETTINGS = ("model", "tools", "temperature", "top_p", "max_tokens", "max_completion_tokens", "max_output_tokens")


def recognise(head: Head) -> Recognised | None:
    """Recognises the file of one call, and passes on the call's time. Lines of such records are a call log."""
    if head.data.lstrip()[:1] != b"{" or ".jsonl" in head.file.name:
        return None
    first = next(iter(head.first_objects()), {})
    keys = first.keys()
    is_marked = keys & {"latency_sec", "raw_response"} or keys >= {"kwargs", "timestamp", "cost"}
    if not (is_marked and keys & {"messages", "input"} and keys & {"response", "error"}):
        return None
    if head.container == "lines" and any(islice(framing.lines(head.file, 0), 1, 2)):
        return None
    return Recognised("log", str(finite(first.get("timestamp")) or 0))


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    """Yields a unit for each folder. A file with a log's name joins it even if it is too damaged to recognise."""
    for unit in by_folder(files, listing):
        folder = unit.file.folder
        damaged = (file for file in listing.below(folder) if file.folder == folder and not file.format)
        yield Unit([*unit.files, *(file for file in damaged if _LOG_NAME.search(file.name))])


def read(unit: Unit, sink: Sink) -> None:
    """Stores the calls of one folder as one conversation."""
    run = folder_run(NAME, unit.file)
    conversations = OpenConversations(run, sink.episode)
    for file in unit.files:
        for record in sink.document(file):
            with record as logged:
                exchange = read_exchange(_envelope(logged))
                # The id comes from the first call, so a copy of the folder is stored once.
                source = Source(file.path, name=logged.get("timestamp"))
                if exchange and conversations.add(replace(exchange, session=run.name or NAME), 1, source):
                    run.model = exchange.call.model
                    sink.run(run)
                else:
                    record.skip("no new model call")
    conversations.close_all()


def _envelope(logged: dict[str, Any]) -> Envelope:
    """Returns the request and the response that one file holds."""
    settings = expect(logged.get("kwargs"), dict, "`kwargs`")
    request = {key: settings[key] for key in _SETTINGS if key in settings}
    request |= {key: logged[key] for key in _PROMPT_KEYS if logged.get(key)}
    # The SDK logs the classes of its tools, which the model never saw.
    if any("action_type" in tool or "kind" in tool for tool in request.get("tools") or ()):
        request["tools"] = settings.get("tools")
    response = expect(body_of(logged.get("response")), dict, "`response`")
    raw = expect(body_of(logged.get("raw_response")), dict, "`raw_response`")
    if raw or logged.get("fncall_response"):
        # The prompt describes the tools, and asks for calls as text.
        request.pop("tools", None)
        response = _as_written(raw or response, response)
    end, seconds = finite(logged.get("timestamp")), finite(logged.get("latency_sec"))
    start = end - seconds if end and seconds is not None else None
    rest = {"started_at": start, "wall_seconds": seconds, "cost": logged.get("cost")}
    error = logged.get("error") or (None if response else "no response was logged")
    return Envelope(request, response, error, {key: value for key, value in rest.items() if value is not None})


def _as_written(raw: dict[str, Any], converted: dict[str, Any]) -> dict[str, Any]:
    """Returns the response as the model wrote it, before OpenHands parsed its text into calls."""
    choices = chat_choices(raw)
    # A model may make a native call all the same, which only the converted response has whole.
    if converted and any(choice.message.get("tool_calls") for choice in choices):
        return converted
    for choice in choices:
        if not hit_limit(choice.finish_reason):
            choice.message["content"] = _with_closing_tag(choice.message.get("content") or "")
    return raw | {"usage": raw.get("usage") or converted.get("usage")}


def _with_closing_tag(text: str) -> str:
    """Closes a call that is written as text. The tag is the stop sequence, so only later prompts show it."""
    if text.rfind("<function=") <= text.rfind("</function>"):
        return text
    return text.removesuffix("</").removesuffix("\n") + "\n</function>"


ADAPTER = Adapter(
    name=NAME, recognise=recognise, keys={"kwargs", "latency_sec", "raw_response", "messages"}, group=group, read=read
)
