"""Reads OpenAI's and Anthropic's batch files: requests in one, results in another, joined on `custom_id`.

A folder that holds both kinds of file is joined on its own, and files in all other folders with one another. Files
whose paths match but for words such as `input` and `output` are joined only with each other.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import xxhash

from tracemill.adapters.base import Adapter, Unit
from tracemill.adapters.calls.exchange import body_of, open_envelope, read_exchange
from tracemill.adapters.calls.linking import OpenConversations, Source
from tracemill.adapters.metadata import Grouping
from tracemill.adapters.records import objects_in, values_in
from tracemill.adapters.sink import Sink
from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Run
from tracemill.model.fields import expect
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, loads
from tracemill.providers.responses import has_reply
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
    inputs = [file for file in unit.files if file.kind == "requests"]
    outputs = [file for file in unit.files if file.kind != "requests"]
    with TemporaryFile() as scratch:
        requests = _Requests(scratch, set(map(_batch_name, inputs)) & set(map(_batch_name, outputs)))
        for file in inputs:
            requests.set_aside(file, sink)
        requests.find_contested(outputs, sink.record_limit)
        for file in outputs:
            _read_results(file, sink, requests)
    for path, _ in requests.unanswered:
        sink.counts[path].skip("a request whose result is not among the sources")


class _Requests:
    """The requests of a unit.

    Ids such as `request-1` recur in batches, so files whose names match are joined only with each other. All other
    files count as one batch, whose name is None.
    """

    def __init__(self, scratch: IO[bytes], named: set[str]) -> None:
        # The path and line of each request that no result has taken.
        self.unanswered: set[tuple[str, int]] = set()
        self._scratch, self._named = scratch, named
        # By batch and id, the first request with each body.
        self._found: dict[tuple[str | None, str], dict[int, _Request]] = defaultdict(dict)
        self._ids: set[str] = set()
        # The ids that files of the unnamed batch answer in different ways.
        self._contested: set[str] = set()

    def set_aside(self, file: SourceFile, sink: Sink) -> None:
        """Writes the body of each request of a file to the scratch file."""
        batch = self.batch_of(file)
        for record in objects_in(file, sink, _has_id):
            with record as line:
                name, logged = str(line["custom_id"]), line["params"] if "params" in line else line["body"]
                body = dumps(expect(logged, dict, "`body`")).encode()
                request = _Request(file, record.line, self._scratch.tell(), len(body))
                self._scratch.write(body)
                self._found[batch, name].setdefault(xxhash.xxh3_64_intdigest(body), request)
                self._ids.add(name)
                self.unanswered.add((file.path, record.line))

    def find_contested(self, outputs: list[SourceFile], limit: int) -> None:
        """Notes the ids with several replies in the unnamed batch. A request has one, so the others are not its own."""
        unnamed = [file for file in outputs if self.batch_of(file) is None]
        if len(unnamed) < 2:
            return
        replies: dict[str, str] = {}
        for file in unnamed:
            for _, line, _ in values_in(file, limit, _has_id):
                with suppress(LookupError, TypeError, AttributeError):
                    name, response = str(line["custom_id"]), _response_or_error(line).get("response")
                    if has_reply(body_of(response)):
                        digest = stable_id(response)
                        if replies.setdefault(name, digest) != digest:
                            self._contested.add(name)

    def batch_of(self, file: SourceFile) -> str | None:
        name = _batch_name(file)
        return name if name in self._named else None

    def take(self, batch: str | None, name: str) -> tuple[Any, SourceFile]:
        """Returns the body and file of the request that a result answers. Raises `BadRecord` unless that is certain."""
        found = self._found.get((batch, name), {})
        if name not in self._ids:
            raise BadRecord(f"no request has the `custom_id` {name!r:.80}; add the batch's input file to the sources")
        if len(found) != 1 or (batch is None and name in self._contested):
            raise BadRecord(
                f"several batches have the `custom_id` {name!r:.80}; put each with its input file in a folder of its "
                "own, or name its files alike, as in a_input.jsonl and a_output.jsonl"
            )
        (request,) = found.values()
        self.unanswered.discard((request.file.path, request.line))
        self._scratch.seek(request.start)
        return loads(self._scratch.read(request.size)), request.file


def _read_results(file: SourceFile, sink: Sink, requests: _Requests) -> None:
    """Stores the calls of one file of results."""
    run = Run(run_id=stable_id(NAME, file.path), format=NAME, name=file.name, path=file.path)
    conversations = OpenConversations(run, sink.episode)
    batch = requests.batch_of(file)
    for record in objects_in(file, sink, _has_id):
        with record as line:
            name = str(line["custom_id"])
            request, asked_in = requests.take(batch, name)
            exchange = read_exchange(open_envelope({"id": name, "request": request} | _response_or_error(line)))
            # Providers name a file of results by its batch's id, so only the file of requests may say `test`.
            if exchange and asked_in.held_out:
                exchange.grouping = exchange.grouping.or_else(Grouping(held_out=asked_in.held_out))
            source = Source(file.path, name=[NAME, name, line.get("id"), exchange and exchange.response_id])
            conversations.add_record(exchange, record, sink, source)
        conversations.close_idle()
    conversations.close_all()


def _batch_name(file: SourceFile) -> str:
    """Returns what the paths of a batch's files have in common."""
    return _SIDE_WORDS.sub("", file.path)


def _has_id(value: dict[str, Any]) -> bool:
    return "custom_id" in value


def _response_or_error(line: dict[str, Any]) -> dict[str, Any]:
    """Returns the `response` or `error` of a line. Anthropic keeps either under `result`."""
    if "result" not in line:
        return {"response": line.get("response"), "error": line.get("error")}
    result = line["result"]
    return {"response": result["message"]} if "message" in result else {"error": result.get("error") or result["type"]}


ADAPTER = Adapter(name=NAME, recognise=recognise, keys={"custom_id"}, group=group, read=read, default_kind="results")
