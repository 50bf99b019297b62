"""The first pass: learn from the tables which values are secret, so that they also go where no context shows it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from tracemill import storage
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.errors import TracemillError
from tracemill.folder import shards
from tracemill.folder.shards import Shard
from tracemill.redaction.json_strings import Text
from tracemill.redaction.policy import Policy
from tracemill.redaction.redactor import Redactor, SpanCache
from tracemill.redaction.validators import is_stand_in, looks_random, mixes_letters_and_digits
from tracemill.release.rewrite.columns import batches, text_columns, texts_of
from tracemill.schema.columns import schema_of
from tracemill.schema.tables import TABLES
from tracemill.storage.blobs import Blob, BlobStore, sha256_of


class Survey(NamedTuple):
    policy: Policy
    models: list[str]
    # For each shard, what the scanner and the patterns found in each text, so that they need not run again.
    screened: dict[int, Blob]


def survey(all_shards: Mapping[int, Shard], policy: Policy, runner: Runner) -> Survey:
    tasks = [Task(_survey_shard, (s, policy), f"shard {n}", shards.weight_of(s)) for n, s in all_shards.items()]
    results = runner.run("survey", tasks)
    metadata = [result.metadata for result in results]
    screened = {number: result.files["screened"] for number, result in zip(all_shards, results, strict=True)}
    secrets, users, models = (
        sorted({v for found in metadata for v in found[key]}) for key in ("secret", "user", "model")
    )
    return Survey(msgspec.structs.replace(policy, secrets=tuple(secrets), users=tuple(users)), models, screened)


def read_screening(blob: Blob) -> SpanCache:
    return msgspec.msgpack.decode(storage.read_bytes(blob.location), type=SpanCache)


def check_whole(blob: Blob) -> None:
    if storage.stat(blob.location) is None or sha256_of(blob.location) != blob.sha256:
        raise TracemillError(f"{blob.location} is missing or differs from the manifest. Build it again with --fresh.")


def _survey_shard(store: BlobStore, shard: Shard, policy: Policy) -> Result:
    redactor = Redactor(msgspec.structs.replace(policy, listed=()))
    found: dict[str, set[str]] = {"secret": set(), "user": set(), "model": set()}
    for kind, value in redactor.values_in(_texts(shard, found["model"])):
        if _is_unmistakable(value) if kind == "secret" else kind == "user" and len(value) >= 3:
            found[kind].add(value)
    screened = store.put_bytes(msgspec.msgpack.encode(redactor.screening))
    return Result({"screened": screened}, {key: sorted(values) for key, values in found.items()})


def _texts(shard: Shard, models: set[str]) -> Iterator[Text | None]:
    """Adds to `models` on the way."""
    for table, blob in shard.items():
        if table == "rejects":
            continue
        check_whole(blob)
        columns = [name for name in text_columns(schema_of(TABLES[table])) if name not in ("arrays", "opening")]
        for batch in batches(blob, columns):
            yield from texts_of(batch)
            if "model" in columns:
                models.update(batch["model"].drop_null().unique().to_pylist())


def _is_unmistakable(secret: str) -> bool:
    """A password such as `postgres` is also a word, which must stay in other places."""
    unusual = mixes_letters_and_digits(secret) or looks_random(secret)
    return 7 <= len(secret) <= 400 and unusual and not is_stand_in(secret)
