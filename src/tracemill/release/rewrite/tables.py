"""Takes out of a table what redaction cannot reach: local paths, raw bytes and the tokens of changed text."""

import re
from collections.abc import Collection, Sequence
from typing import cast

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.folder.run_names import own_name
from tracemill.release.rewrite.columns import is_among, with_column, with_nulls

_PER_TOKEN = "token_ids mask logprobs advantages token_bytes routed_experts sampling_mask top_logprobs arrays".split()
ID_COLUMNS = ("token_ids", "sampling_mask", "top_logprobs")
# An image or a sound, as a processor hands it to the model.
_MEDIA_ARRAY = re.compile(r"(?i)pixel|image|audio|video|input_features|multi_?modal|(?<![a-z])mm_")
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
# A task's other lists of numbers are its data, so here only the name counts.
_IDS_IN_TASK = r'(?i)("\w*(?:(?:token|input|output|prompt|completion|response)_?ids|tokens)":)\[[-\d,\[\]]*\]'
_TOKEN_TEXT_IN_JSON = rf'("(?:decoded_)?token":)"{_REST_OF_STRING}'


def without_unsearchable(batch: pa.RecordBatch, withheld_traces: Collection[str]) -> pa.RecordBatch:
    """Returns a table's batch without local paths, hidden tokens and arrays that may spell text.

    `withheld_traces` is given for `messages` only. Those traces lose every per-token column.
    """
    names = batch.schema.names
    if {"name", "path"}.issubset(names):
        runs = zip(batch["name"].to_pylist(), batch["path"].to_pylist(), strict=True)
        own = [name and own_name(name, path) for name, path in runs]
        batch = with_column(batch, "name", pa.array(own, batch["name"].type))
    # `opening` may end in the middle of a secret, where no rule would know it.
    for name in {"path", "line", "source", "opening"}.intersection(names):
        batch = with_column(batch, name, pa.nulls(len(batch), batch[name].type))
    if "extra" in names:
        batch = with_column(batch, "extra", _without_paths_and_tokens(batch["extra"]))
    if "arrays" in names and len(batch["arrays"].flatten()):
        arrays = [_measurements(entries) for entries in batch["arrays"].to_pylist()]
        batch = with_column(batch, "arrays", pa.array(arrays, batch["arrays"].type))
    if withheld_traces:
        batch = with_nulls(batch, _PER_TOKEN, is_among(batch["trace_id"], withheld_traces))
    return batch


def without_ids_in_task(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Empties the lists of token ids in task data, which no logged reply vouches for."""
    if "task" not in batch.schema.names:
        return batch
    return with_column(batch, "task", pc.replace_substring_regex(batch["task"], _IDS_IN_TASK, r"\1[]"))


def traces_with_tokens(messages: pa.RecordBatch) -> list[str]:
    """Returns the trace of each message that has token ids or logprobs."""
    return cast(list[str], messages["trace_id"].filter(has_values(messages, [*ID_COLUMNS, "logprobs"])).to_pylist())


def has_values(messages: pa.RecordBatch, names: Sequence[str]) -> pa.Array:
    """Returns, for each message, whether one of these columns holds a list that is not empty."""
    columns = (messages[name] for name in names)
    lists = (pc.struct_field(column, "ids") if pa.types.is_struct(column.type) else column for column in columns)
    return pa.array(sum(pc.list_value_length(each).fill_null(0).to_numpy() for each in lists) > 0)


def _without_paths_and_tokens(extra: pa.Array) -> pa.Array:
    """Returns the JSON of `extra` with `[PATH]` for each path, and without token ids or the texts of tokens."""
    extra = pc.replace_substring_regex(extra, _PATH_IN_JSON, r'\1"[PATH]"')
    extra = pc.replace_substring_regex(extra, _TOKENS_IN_JSON, r"\1\2[]")
    if not pc.any(scored := pc.match_substring_regex(extra, 'logprob":')).as_py():
        return extra
    return pc.if_else(scored, pc.replace_substring_regex(extra, _TOKEN_TEXT_IN_JSON, r'\1""'), extra)


def _measurements(entries: list[dict[str, str]] | None) -> list[dict[str, str]] | None:
    """Keeps the arrays of floats and booleans that are no media. Integers and bytes may spell anything."""
    numbers = (entry for entry in entries or () if entry["dtype"].startswith(("float", "bfloat", "bool")))
    return [entry for entry in numbers if not _MEDIA_ARRAY.search(entry["name"])] or None
