"""Reads OpenAI's and Anthropic's batch files: requests in one, results in another, joined on `custom_id`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import xxhash

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.calls.exchange import open_envelope, read_exchange
from tracemill.adapters.calls.linking import OpenConversations, Source
from tracemill.adapters.records import objects_in
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Run
from tracemill.model.fields import expect
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, loads
from tracemill.reading.files import SourceFile
from tracemill.reading.head import Head
from tracemill.reading.listing import Listing

NAME = "openai-batch"

# Without these words, and without punctuation, the paths of a batch's two files are the same.
_SIDE_WORDS = re.compile(r"(?i)(?<![a-z])(input|output|request|result|response|error|in|out)s?(?![a-z])|[^a-z0-9]")


class _Request(NamedTuple):
    """Where a request was logged, and where its body lies in the scratch file."""

    file: SourceFile
    line: int
    start: int
    size: int
    digest: int


def recognise(head: Head) -> str | None:
    """Tells whether a file holds a batch's `requests` or its `results`."""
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
    """Yields a unit for each folder that holds both requests and results, and one for all the other files."""
    kinds = defaultdict(set)
    for file in files:
        kinds[file.folder].add(file.kind)
    units = defaultdict(list)
    for file in files:
        units[file.folder if len(kinds[file.folder]) > 1 else None].append(file)
    return map(Unit, units.values())


def read(unit: Unit, sink: Sink) -> None:
    """Joins each result to its request and stores the calls. Results come in any order, so requests wait on disk."""
    requests: dict[str, list[_Request]] = defaultdict(list)
    answered: set[tuple[str, int]] = set()
    with TemporaryFile() as scratch:
        for file in unit.files:
            if file.kind == "requests":
                _set_requests_aside(file, sink, requests, scratch)
        for file in unit.files:
            if file.kind != "requests":
                _read_results(file, sink, requests, scratch, answered)
    for found in requests.values():
        for request in found:
            if (request.file.path, request.line) not in answered:
                sink.counts[request.file.path].skip("a request whose result is not among the sources")


def _set_requests_aside(file: SourceFile, sink: Sink, requests: dict[str, list[_Request]], scratch: IO[bytes]) -> None:
    """Writes the body of each request to the scratch file, and lists it in `requests` under its `custom_id`."""
    for record in objects_in(file, sink, _has_id):
        with record as line:
            logged = line["params"] if "params" in line else line["body"]
            body = dumps(expect(logged, dict, "`body`")).encode()
            request = _Request(file, record.line, scratch.tell(), len(body), xxhash.xxh3_64_intdigest(body))
            requests[str(line["custom_id"])].append(request)
            scratch.write(body)


def _read_results(
    file: SourceFile,
    sink: Sink,
    requests: dict[str, list[_Request]],
    scratch: IO[bytes],
    answered: set[tuple[str, int]],
) -> None:
    """Stores the calls of one file of results, and adds the place of each request that it uses to `answered`."""
    run = Run(run_id=stable_id(NAME, file.path), format=NAME, name=file.name, path=file.path)
    conversations = OpenConversations(run, sink.episode)
    for record in objects_in(file, sink, _has_id):
        with record as line:
            name = str(line["custom_id"])
            request = _request_for(name, file, requests.get(name, []))
            answered.add((request.file.path, request.line))
            scratch.seek(request.start)
            call = {"id": name, "request": loads(scratch.read(request.size))} | _response_or_error(line)
            exchange = read_exchange(open_envelope(call))
            source = Source(file.path, name=[NAME, name, line.get("id"), exchange and exchange.response_id])
            conversations.add_record(exchange, record, sink, source)
        conversations.close_idle()
    conversations.close_all()


def _request_for(name: str, results: SourceFile, found: list[_Request]) -> _Request:
    """Returns the request of a result. Ids such as `request-1` recur in batches, so file names may decide."""
    if not found:
        raise BadRecord(f"no request has the `custom_id` {name!r:.80}; add the batch's input file to the sources")
    if len({request.digest for request in found}) > 1:
        batch = _SIDE_WORDS.sub("", results.path)
        found = [request for request in found if _SIDE_WORDS.sub("", request.file.path) == batch]
    if len({request.digest for request in found}) != 1:
        raise BadRecord(
            f"several requests have the `custom_id` {name!r:.80}; put each batch in a folder of its own, or name its "
            "files alike, as in a_input.jsonl and a_output.jsonl"
        )
    return found[0]


def _has_id(value: dict[str, Any]) -> bool:
    return "custom_id" in value


def _response_or_error(line: dict[str, Any]) -> dict[str, Any]:
    """Returns the `response` or `error` of a line. Anthropic keeps either under `result`."""
    if "result" not in line:
        return {"response": line.get("response"), "error": line.get("error")}
    result = line["result"]
    return {"response": result["message"]} if "message" in result else {"error": result.get("error") or result["type"]}


ADAPTER = Adapter(name=NAME, recognise=recognise, keys={"custom_id"}, group=group, read=read, default_kind="results")
