"""Surveys the tables for secrets and names, so that these also go where no context shows what they are."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
import polars as pl
import pyarrow as pa

from tracemill import storage
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.errors import TracemillError
from tracemill.folder import shards
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.shards import Shard
from tracemill.options.release import PUBLISHABLE_TABLES
from tracemill.release.redaction.attachments import with_attached_texts
from tracemill.release.redaction.candidates import is_made_of_words, oddness
from tracemill.release.redaction.folding import folded
from tracemill.release.redaction.json_strings import Text, strings_in
from tracemill.release.redaction.names import names_in
from tracemill.release.redaction.policy import Policy
from tracemill.release.redaction.redactor import Redactor, SpanCache
from tracemill.release.redaction.stand_ins import PERSONAL, avoid_clashes
from tracemill.release.redaction.validators import is_example_value, is_ordinary, looks_random, mixes_letters_and_digits
from tracemill.release.rewrite.columns import batches, text_columns, texts_of
from tracemill.storage.blobs import Blob, BlobStore, sha256_of

_LEARNED_KINDS = ("secret", "listed", *sorted(PERSONAL))
# A shorter user name goes only where a rule finds it.
_SHORTEST_USER = 3

_ANSWER_COLUMNS = ("trace_id", "role", "content", "tool_calls", "tool_call_id")

# A longer answer gives its own context. Of the question, only the end is read.
_LONGEST_ANSWER, _QUESTION_CHARACTERS = 1000, 300
# A line, or a string of JSON, that is one word with a digit or a capital inside it.
_BARE_WORD = r"""(?:^|\n|\\n|": ?")[ \t]*[^\s"]{3,}[0-9A-Z][^\s"]*[ \r]*(?:$|\n|")"""
_BARE_LINE = re.compile(r"(?m)^[ \t]*(\S{6,200})[ \r]*$")
# The arguments that say what a call does. A description may mention a password without asking for one.
_ACTIONS = frozenset("command cmd code script input keystrokes path file_path".split())
# These print a commit, a container's id or a checksum, whatever else the command mentions.
_PRINTS_AN_ID = re.compile(r"\bgit |\b(?:docker|podman) (?:run|create|build)|(?:md5|sha\d*)sum|\bls |\bfind ")
# How far back a call is looked for, in messages, when its result is in the next batch.
_CARRIED_MESSAGES = 64


class Survey(NamedTuple):
    """What the first pass over a build has learned."""

    # The release's policy, with the values that the survey found.
    policy: Policy
    # The listed strings that occur, folded.
    matched: frozenset[str]
    # For each shard, what the rules found in each text, so that they need not run again.
    spans: dict[int, Blob]


def survey(all_shards: Mapping[int, Shard], policy: Policy, names_model: str, runner: Runner) -> Survey:
    """Searches every shard, and returns a policy that knows the values which were found."""
    tasks = [
        Task(_survey_shard, (shard, policy, names_model), f"shard {number}", shards.weight_of(shard))
        for number, shard in all_shards.items()
    ]
    results = runner.run("survey", tasks)
    spans = {number: result.files["spans"] for number, result in zip(all_shards, results, strict=True)}
    found = {}
    for kind in _LEARNED_KINDS:
        found[kind] = tuple(sorted({value for result in results for value in result.metadata[kind]}))
    users = tuple(user for user in found["user"] if len(user) >= _SHORTEST_USER)
    policy = msgspec.structs.replace(
        policy,
        secrets=found["secret"],
        users=users,
        names=found["name"],
        ordinary_users=frozenset(filter(is_ordinary, users)),
        attempts=avoid_clashes(policy.key, ((kind, value) for kind in PERSONAL for value in found[kind])),
    )
    return Survey(policy, frozenset(found["listed"]), spans)


def read_spans(blob: Blob) -> SpanCache:
    """Reads what the survey found in each text of a shard."""
    return msgspec.msgpack.decode(storage.read_bytes(blob.location), type=SpanCache)


def check_whole(blob: Blob) -> None:
    """Raises if a file of the build is missing or has changed."""
    if storage.stat(blob.location) is None or sha256_of(blob.location) != blob.sha256:
        raise TracemillError(f"{blob.location} is missing or differs from the manifest. Build it again with --fresh.")


def _survey_shard(store: BlobStore, shard: Shard, policy: Policy, names_model: str) -> Result:
    """Searches one shard. Returns the values by kind, and a file with the spans of each text."""
    # Its spans are handed to a redactor that seeks all known values itself.
    redactor = Redactor(msgspec.structs.replace(policy, given=()))
    found: dict[str, set[str]] = {key: set() for key in _LEARNED_KINDS}
    for kind, value in redactor.values_in(_texts(shard)):
        if kind == "listed":
            found[kind].add(folded(value))
        elif kind != "secret" or _is_unmistakable(value):
            found[kind].add(value)
    if "secret" in policy.kinds and "messages" in shard:
        answered = _secrets_in_answers(batches(shard["messages"], _ANSWER_COLUMNS), redactor)
        found["secret"].update(filter(_is_unmistakable, answered))
    if "name" in policy.kinds:
        published = {table: blob for table, blob in shard.items() if table in PUBLISHABLE_TABLES}
        found["name"].update(names_in(_texts(published), names_model))
    spans = store.put_bytes(msgspec.msgpack.encode(redactor.searched))
    return Result({"spans": spans}, {key: sorted(values) for key, values in found.items()})


def _texts(shard: Shard) -> Iterator[Text | None]:
    """Yields every text of a shard's tables, and the content of the text attachments in them."""
    for table, blob in shard.items():
        if table == "rejects":
            continue
        check_whole(blob)
        columns = [name for name in text_columns(schema_of(TABLES[table])) if name not in ("arrays", "opening")]
        for batch in batches(blob, columns):
            yield from with_attached_texts(texts_of(batch))


def _is_unmistakable(secret: str) -> bool:
    """Tells whether a secret may be replaced everywhere. A password such as `postgres` is also a word."""
    unusual = mixes_letters_and_digits(secret) or looks_random(secret)
    if secret.isalpha() and is_made_of_words(secret) and oddness(secret) < 0.5:
        return False
    return 7 <= len(secret) <= 400 and unusual and not is_example_value(secret)


def _secrets_in_answers(messages: Iterable[pa.RecordBatch], redactor: Redactor) -> Iterator[str]:
    """Yields the secrets that one message asks for and the next one gives.

    The output of `openssl rand -hex 32`, or a reply to "What is the password?", is a bare string. Only the message
    before it tells what it is, so the two are searched together. `messages` are the batches of a `messages` table.
    """
    earlier = None
    for batch in messages:
        rows = pl.DataFrame(batch).with_columns(is_new=True)
        rows = rows if earlier is None else pl.concat([earlier, rows])
        earlier = rows.tail(_CARRIED_MESSAGES).with_columns(is_new=False)
        exchanges = list(_exchanges(rows))
        texts = ["\n".join([question, *lines]) for question, lines in exchanges]
        yield from (value for kind, value in redactor.values_in(texts) if kind == "secret")


def _exchanges(rows: pl.DataFrame) -> Iterator[tuple[str, list[str]]]:
    """Yields the end of each question or command with the bare lines of its answer."""
    content, trace = pl.col("content"), pl.col("trace_id")
    answers = (
        rows.with_columns(previous=pl.when(trace == trace.shift()).then(content.shift()))
        .filter("is_new", pl.col("role").is_in(["user", "tool"]), content.str.len_bytes() <= _LONGEST_ANSWER)
        .filter(content.str.contains(_BARE_WORD))
    )
    if answers.is_empty():
        return
    call = pl.col("tool_calls").struct
    calls = (
        rows.select("trace_id", "tool_calls")
        .explode("tool_calls")
        .select("trace_id", tool_call_id=call["id"], arguments=call["arguments"])
        .unique(["trace_id", "tool_call_id"], keep="last")
    )
    answers = answers.join(calls, on=["trace_id", "tool_call_id"], how="left", validate="m:1")
    for answer, arguments, previous in answers.select("content", "arguments", "previous").iter_rows():
        question = _action(arguments) if arguments else (previous or "")
        question = " ".join(question[-_QUESTION_CHARACTERS:].split()).rstrip("` ")
        inner = strings_in(answer)
        printed = answer if inner is None else "\n".join(text for key, text in inner if key in ("output", "stdout"))
        if question and not _PRINTS_AN_ID.search(question) and (lines := _BARE_LINE.findall(printed)):
            yield f"$ {question}", lines


def _action(arguments: str) -> str:
    """Returns the arguments of a call that say what it does, such as its command."""
    inner = strings_in(arguments)
    return arguments if inner is None else " ".join(text for key, text in inner if key in _ACTIONS)
