"""Writes the view `sft-tokens` for LLaMA-Factory and verl.

Their loaders for text train every assistant turn, so a row of text must end at its first masked one. Tokens with a
mask lose nothing.
"""

import json
from collections.abc import Collection, Iterator
from importlib import resources
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill.folder import shards
from tracemill.views.exports.target import ExportTarget
from tracemill.views.tokens.encoder import IGNORED

_NUMBERS = pa.list_(pa.int32())
_LLAMAFACTORY = pa.schema([("input_ids", _NUMBERS), ("attention_mask", _NUMBERS), ("labels", _NUMBERS)])
_VERL = pa.schema([("input_ids", _NUMBERS), ("loss_mask", pa.list_(pa.bool_()))])


def write_llamafactory(target: ExportTarget) -> None:
    """Writes one split as the Arrow stream that `datasets.load_from_disk` reads."""
    with pa.ipc.new_stream(target.stream, _LLAMAFACTORY) as writer:
        for ids, labels in _token_columns(target):
            # An older build has no column `attention_mask`.
            ones = pa.ListArray.from_arrays(ids.offsets, pa.repeat(pa.scalar(1, pa.int32()), len(ids.values)))
            writer.write_batch(pa.record_batch([ids, ones, labels], _LLAMAFACTORY))


def saved_dataset(file_names: Collection[str]) -> dict[str, bytes]:
    """Returns the files that make a folder of Arrow streams what `DatasetDict.save_to_disk` would have written."""
    streams = [PurePosixPath("exports", name) for name in file_names]
    state = dict.fromkeys(("_fingerprint", "_split", "_format_type", "_format_columns"))
    no_format = {"_format_kwargs": {}, "_output_all_columns": False}
    files: dict[PurePosixPath, object] = {}
    for stream in streams:
        files[stream.parents[1] / "dataset_dict.json"] = {"splits": [each.parent.name for each in streams]}
        files[stream.with_name("state.json")] = {"_data_files": [{"filename": stream.name}], **state, **no_format}
        files[stream.with_name("dataset_info.json")] = {}
    return {str(path): json.dumps(content).encode() + b"\n" for path, content in files.items()}


def write_verl(target: ExportTarget) -> None:
    """Writes one split as the Parquet file that `verl_dataset.py` reads."""
    with pq.ParquetWriter(target.stream, _VERL, compression="zstd") as writer:
        for ids, labels in _token_columns(target):
            mask = pa.ListArray.from_arrays(labels.offsets, labels.values.to_numpy() != IGNORED)
            writer.write_batch(pa.record_batch([ids, mask], _VERL))


def verl_dataset(file_names: Collection[str]) -> dict[str, bytes]:
    """Returns the dataset class through which verl reads the files, as tracemill need not be installed beside it."""
    return {"exports/verl_dataset.py": resources.files(__package__).joinpath("verl_dataset.py").read_bytes()}


def _token_columns(target: ExportTarget) -> Iterator[tuple[pa.ListArray, pa.ListArray]]:
    """Yields the ids and the labels of the target's split in batches, and counts their rows."""
    for blob in shards.view_files(target.files, target.view, target.split).values():
        for group in shards.row_groups(blob, ["input_ids", "labels"]):
            for batch in group.to_batches():
                target.rows += len(batch)
                yield batch["input_ids"].cast(_NUMBERS), batch["labels"].cast(_NUMBERS)
