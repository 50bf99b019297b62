"""Take out of a table what redaction cannot reach: local paths, raw bytes and the tokens of changed text."""

from collections.abc import Collection
from typing import cast

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.release.rewrite.columns import with_column

_PER_TOKEN = "token_ids mask logprobs advantages token_bytes routed_experts sampling_mask top_logprobs arrays".split()
_REST_OF_STRING = r'(?:[^"\\]|\\.)*"'
_PATH_IN_JSON = (
    r'(?i)("\w*(?:path|dir|directory|cwd|file|folder|root|workspace|worktree|uri)":)"(?:~?/|\w:\\|file:)'
    + _REST_OF_STRING
)
# Ids and pieces of text spell what no pattern can see. Any long list of whole numbers may be ids.
_TOKENS_IN_JSON = (
    r'(?i)("\w*(?:ids|bytes)":)\[\d+(?:,\d+)*\]'
    rf'|("\w*(?:tokens|top_logprobs)":)\[(?:[^\[\]"]|"{_REST_OF_STRING})*\]'
    r"|\[-?\d+(?:,-?\d+){7,}\]"
)
_TOKEN_TEXT_IN_JSON = rf'("(?:decoded_)?token":)"{_REST_OF_STRING}'


def publishable(batch: pa.RecordBatch, tainted_traces: Collection[str]) -> pa.RecordBatch:
    """`tainted_traces` is given for `messages` only."""
    names = batch.schema.names
    # `opening` may end in the middle of a secret, where no rule would know it.
    for name in {"path", "line", "source", "opening"}.intersection(names):
        batch = with_column(batch, name, pa.nulls(len(batch), batch[name].type))
    if "extra" in names:
        batch = with_column(batch, "extra", _without_paths_and_tokens(batch["extra"]))
    if "arrays" in names and len(batch["arrays"].flatten()):
        arrays = [_measurements(entries) for entries in batch["arrays"].to_pylist()]
        batch = with_column(batch, "arrays", pa.array(arrays, batch["arrays"].type))
    if tainted_traces:
        ids = batch["trace_id"].to_pylist()
        kept = pa.array([None if trace in tainted_traces else row for row, trace in enumerate(ids)], pa.int64())
        for name in _PER_TOKEN:
            batch = with_column(batch, name, batch[name].take(kept))
    return batch


def traces_with_tokens(messages: pa.RecordBatch) -> list[str]:
    ids, logprobs = (pc.list_value_length(messages[name]).fill_null(0) for name in ("token_ids", "logprobs"))
    return cast(list[str], messages["trace_id"].filter(pc.greater(pc.add(ids, logprobs), 0)).to_pylist())


def _without_paths_and_tokens(extra: pa.Array) -> pa.Array:
    extra = pc.replace_substring_regex(extra, _PATH_IN_JSON, r'\1"[PATH]"')
    extra = pc.replace_substring_regex(extra, _TOKENS_IN_JSON, r"\1\2[]")
    if not pc.any(scored := pc.match_substring_regex(extra, 'logprob":')).as_py():
        return extra
    return pc.if_else(scored, pc.replace_substring_regex(extra, _TOKEN_TEXT_IN_JSON, r'\1""'), extra)


def _measurements(entries: list[dict[str, str]] | None) -> list[dict[str, str]] | None:
    """Integers and bytes under a name that we do not know may spell anything."""
    return [entry for entry in entries or () if entry["dtype"].startswith(("float", "bfloat", "bool"))] or None
