"""The files of OpenAI's Batch API, and of Anthropic's: requests in one, results in another, joined on `custom_id`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import xxhash

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.calls.call_log.envelope import open_envelope
from tracemill.adapters.calls.call_log.exchange import read_exchange
from tracemill.adapters.calls.call_log.linking import OpenConversations, Source
from tracemill.adapters.records import expect, objects_in
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Run
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, loads
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing

NAME = "openai-batch"

_SIDE = re.compile(r"(?i)(?<![a-z])(input|output|request|result|response|error|in|out)s?(?![a-z])|[^a-z0-9]")


class _Request(NamedTuple):
    """Where a request's body lies in the scratch file."""

    file: SourceFile
    line: int
    start: int
    size: int
    digest: int


def recognise(head: Head) -> str | None:
    for line in head.first_objects(_has_id):
        if "custom_id" in line and type(line.get("body") or line.get("params")) is dict and "response" not in line:
            return "requests"
        if (
            line.keys() >= {"custom_id", "response", "error"}
            or type(line.get("result") or line.get("response")) is dict
        ):
            is_bare = "custom_id" in line and line.keys() <= {"id", "custom_id", "response", "error", "result"}
            return "results" if is_bare else None
    return None


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit]:
    """A folder that holds both sides stands alone. The files of all other folders are joined with one another."""
    kinds = defaultdict(set)
    for file in files:
        kinds[file.folder].add(file.kind)
    units = defaultdict(list)
    for file in files:
        units[file.folder if len(kinds[file.folder]) > 1 else None].append(file)
    return map(Unit, units.values())


def read(unit: Unit, sink: Sink) -> None:
    """Results come in any order, so the requests wait on disk."""
    requests: dict[str, list[_Request]] = defaultdict(list)
    answered: set[tuple[str, int]] = set()
    with TemporaryFile() as scratch:
        for file in (file for file in unit.files if file.kind == "requests"):
            for record in objects_in(file, sink, _has_id):
                with record as line:
                    body = dumps(expect(line["params"] if "params" in line else line["body"], dict, "`body`")).encode()
                    found = _Request(file, record.line, scratch.tell(), len(body), xxhash.xxh3_64_intdigest(body))
                    requests[str(line["custom_id"])].append(found)
                    scratch.write(body)
        for file in (file for file in unit.files if file.kind != "requests"):
            _read_results(file, sink, requests, scratch, answered)
    for request in (request for found in requests.values() for request in found):
        if (request.file.path, request.line) not in answered:
            sink.counts[request.file.path].skip("a request whose result is not among the sources")


def _read_results(
    file: SourceFile,
    sink: Sink,
    requests: dict[str, list[_Request]],
    scratch: IO[bytes],
    answered: set[tuple[str, int]],
) -> None:
    run = Run(run_id=stable_id(NAME, file.path), format=NAME, name=file.name, path=file.path)
    conversations = OpenConversations(run, sink.episode)
    for record in objects_in(file, sink, _has_id):
        with record as line:
            name = str(line["custom_id"])
            request = _request_for(name, file, requests.get(name, []))
            answered.add((request.file.path, request.line))
            scratch.seek(request.start)
            exchange = read_exchange(
                open_envelope({"id": name, "request": loads(scratch.read(request.size))} | _result(line))
            )
            source = Source(file.path, name=[NAME, name, line.get("id"), exchange and exchange.response_id])
            conversations.add_record(exchange, record, sink, source)
        conversations.close_idle()
    conversations.close_all()


def _request_for(name: str, results: SourceFile, found: list[_Request]) -> _Request:
    """Ids such as `request-1` recur from batch to batch. The names of the files must then say which is meant."""
    if not found:
        raise BadRecord(f"no request has the `custom_id` {name!r:.80}; add the batch's input file to the sources")
    if len({request.digest for request in found}) > 1:
        found = [request for request in found if _SIDE.sub("", request.file.path) == _SIDE.sub("", results.path)]
    if len({request.digest for request in found}) != 1:
        raise BadRecord(
            f"several requests have the `custom_id` {name!r:.80}; put each batch in a folder of its own, or name its "
            "files alike, as in a_input.jsonl and a_output.jsonl"
        )
    return found[0]


def _has_id(value: dict[str, Any]) -> bool:
    return "custom_id" in value


def _result(line: dict[str, Any]) -> dict[str, Any]:
    if "result" not in line:
        return {"response": line.get("response"), "error": line.get("error")}
    result = line["result"]
    return {"response": result["message"]} if "message" in result else {"error": result.get("error") or result["type"]}


ADAPTER = Adapter(name=NAME, recognise=recognise, keys={"custom_id"}, group=group, read=read, default_kind="results")
