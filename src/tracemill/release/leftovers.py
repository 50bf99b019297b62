"""For a dry run: the random-looking strings that a release would publish."""

from collections.abc import Iterator, Mapping

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder.paths import schema_for
from tracemill.release.redaction.json_strings import Text
from tracemill.release.redaction.leftovers import Leftover, leftovers_in, most_suspicious
from tracemill.release.redaction.policy import Policy
from tracemill.release.rewrite.columns import batches, text_columns, texts_of
from tracemill.release.rewrite.exports import line_batches
from tracemill.storage.blobs import Blob, BlobStore


def find_leftovers(redacted: Mapping[str, Blob], policy: Policy, runner: Runner) -> list[Leftover]:
    tasks = [Task(_search_file, (path, blob, policy.allowed), path, blob.size) for path, blob in redacted.items()]
    results = runner.run("list what is left", tasks)
    return most_suspicious(Leftover(*found) for result in results for found in result.metadata["leftovers"])


def _search_file(store: BlobStore, path: str, blob: Blob, allowed: frozenset[str]) -> Result:
    found = (leftover for leftover in leftovers_in(_texts(path, blob)) if leftover.value not in allowed)
    return Result({}, {"leftovers": [list(leftover) for leftover in most_suspicious(found)]})


def _texts(path: str, blob: Blob) -> Iterator[Text | None]:
    if path.endswith(".parquet"):
        columns = [name for name in text_columns(schema_for(path)) if not name.endswith("_id")]
        return (text for batch in batches(blob, columns) for text in texts_of(batch))
    return (line for lines in line_batches(blob) for line in lines)
