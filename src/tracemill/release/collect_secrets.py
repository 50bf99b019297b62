"""The first pass: learn from the tables which values are secret, so that they also go where no context shows it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from tracemill import storage
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.errors import TracemillError
from tracemill.folder import shards
from tracemill.folder.schema.columns import schema_of
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.shards import Shard
from tracemill.options.release import PUBLISHABLE_TABLES
from tracemill.release import answers
from tracemill.release.redaction.attachments import with_attached_texts
from tracemill.release.redaction.candidates import is_made_of_words, oddness
from tracemill.release.redaction.folding import folded
from tracemill.release.redaction.json_strings import Text
from tracemill.release.redaction.names import names_in
from tracemill.release.redaction.people import is_ordinary
from tracemill.release.redaction.policy import Policy
from tracemill.release.redaction.redactor import Redactor, SpanCache
from tracemill.release.redaction.stand_ins import PERSONAL, avoid_clashes
from tracemill.release.redaction.validators import is_stand_in, looks_random, mixes_letters_and_digits
from tracemill.release.rewrite.columns import batches, text_columns, texts_of
from tracemill.storage.blobs import Blob, BlobStore, sha256_of

_NOTED = ("secret", "listed", *sorted(PERSONAL))
# A shorter user name goes only where a rule finds it.
_SHORTEST_USER = 3


class Survey(NamedTuple):
    policy: Policy
    # The listed strings that occur, folded.
    matched: frozenset[str]
    # For each shard, what the rules found in each text, so that they need not run again.
    screened: dict[int, Blob]


def survey(all_shards: Mapping[int, Shard], policy: Policy, names_model: str, runner: Runner) -> Survey:
    tasks = [
        Task(_survey_shard, (shard, policy, names_model), f"shard {number}", shards.weight_of(shard))
        for number, shard in all_shards.items()
    ]
    results = runner.run("survey", tasks)
    screened = {number: result.files["screened"] for number, result in zip(all_shards, results, strict=True)}
    found = {key: tuple(sorted({value for result in results for value in result.metadata[key]})) for key in _NOTED}
    users = tuple(user for user in found["user"] if len(user) >= _SHORTEST_USER)
    policy = msgspec.structs.replace(
        policy,
        secrets=found["secret"],
        users=users,
        names=found["name"],
        ordinary_users=frozenset(filter(is_ordinary, users)),
        attempts=avoid_clashes(policy.key, ((kind, value) for kind in PERSONAL for value in found[kind])),
    )
    return Survey(policy, frozenset(found["listed"]), screened)


def read_screening(blob: Blob) -> SpanCache:
    return msgspec.msgpack.decode(storage.read_bytes(blob.location), type=SpanCache)


def check_whole(blob: Blob) -> None:
    if storage.stat(blob.location) is None or sha256_of(blob.location) != blob.sha256:
        raise TracemillError(f"{blob.location} is missing or differs from the manifest. Build it again with --fresh.")


def _survey_shard(store: BlobStore, shard: Shard, policy: Policy, names_model: str) -> Result:
    redactor = Redactor(msgspec.structs.replace(policy, given=()))
    found: dict[str, set[str]] = {key: set() for key in _NOTED}
    for kind, value in redactor.values_in(_texts(shard)):
        if kind == "listed":
            found[kind].add(folded(value))
        elif kind != "secret" or _is_unmistakable(value):
            found[kind].add(value)
    if "secret" in policy.kinds and "messages" in shard:
        answered = answers.secrets_in_answers(batches(shard["messages"], answers.COLUMNS), redactor)
        found["secret"].update(filter(_is_unmistakable, answered))
    if "name" in policy.kinds:
        published = {table: blob for table, blob in shard.items() if table in PUBLISHABLE_TABLES}
        found["name"].update(names_in(_texts(published), names_model))
    screened = store.put_bytes(msgspec.msgpack.encode(redactor.screening))
    return Result({"screened": screened}, {key: sorted(values) for key, values in found.items()})


def _texts(shard: Shard) -> Iterator[Text | None]:
    for table, blob in shard.items():
        if table == "rejects":
            continue
        check_whole(blob)
        columns = [name for name in text_columns(schema_of(TABLES[table])) if name not in ("arrays", "opening")]
        for batch in batches(blob, columns):
            yield from with_attached_texts(texts_of(batch))


def _is_unmistakable(secret: str) -> bool:
    """A password such as `postgres` is also a word, which must stay in other places."""
    unusual = mixes_letters_and_digits(secret) or looks_random(secret)
    if secret.isalpha() and is_made_of_words(secret) and oddness(secret) < 0.5:
        return False
    return 7 <= len(secret) <= 400 and unusual and not is_stand_in(secret)
