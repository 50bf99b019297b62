"""Logprobs and expert routing from a bounded sample of a run's usable traces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np
from polars import col

from tracemill.explore.report.runs import USABLE
from tracemill.folder.frames import shard_frame
from tracemill.folder.schema.arrays import to_numpy
from tracemill.folder.schema.columns import RawArray
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Tree, trees

_Item = TypeVar("_Item")

_SHARDS = 8
_TRACES = 200
_TOKENS_PER_MESSAGE = 4096
_LAYERS, _EXPERTS = 256, 2048
LOGPROB_EDGES = np.linspace(-20, 0, 201)


@dataclass
class TokenSample:
    traces: int = 0
    # How many logprobs lie between each two of `LOGPROB_EDGES`. The outer bins also hold what lies beyond them.
    logprobs: np.ndarray = field(default_factory=lambda: np.zeros(len(LOGPROB_EDGES) - 1, np.int64))
    # How often each layer chose each expert.
    choices: np.ndarray = field(default_factory=lambda: np.zeros((_LAYERS, _EXPERTS), np.int64))

    def add(self, tree: Tree) -> None:
        self.traces += 1
        logprobs = tree.batch.numbers("logprobs")
        values = logprobs.flat[logprobs.offsets[tree.first] : logprobs.offsets[tree.first + tree.size]]
        self.logprobs += np.histogram(values.clip(LOGPROB_EDGES[0], 0), LOGPROB_EDGES)[0]
        for logged in filter(None, tree.column("routed_experts")):
            routed = to_numpy(RawArray(**logged))
            routed = routed[:: len(routed) // _TOKENS_PER_MESSAGE + 1, :_LAYERS].astype(np.int64)
            cells = routed + _EXPERTS * np.arange(routed.shape[1])[:, None]
            np.add.at(self.choices.reshape(-1), cells[(routed >= 0) & (routed < _EXPERTS)], 1)

    def expert_load(self) -> np.ndarray:
        """Layers x experts: each expert's share of its layer's choices. Empty if no routing was recorded."""
        layers, experts = self.choices.nonzero()
        used = self.choices[: layers.max(initial=-1) + 1, : experts.max(initial=-1) + 1]
        return cast(np.ndarray, used / used.sum(axis=1, keepdims=True).clip(1))


def sample_tokens(all_shards: Mapping[int, Shard], run_ids: Sequence[str]) -> dict[str, TokenSample]:
    """Evenly spaced traces from a few evenly spaced shards, so that the cost does not grow with a run."""
    homes: dict[str, list[int]] = {run_id: [] for run_id in run_ids}
    for number, shard in all_shards.items():
        for run_id in homes.keys() & set(shard_frame(number, shard, "traces", ["run_id"])["run_id"].unique()):
            homes[run_id].append(number)
    samples = {run_id: TokenSample() for run_id in run_ids}
    for run_id, numbers in homes.items():
        for number in (chosen := evenly_spaced(numbers, _SHARDS)):
            if "messages" in (shard := all_shards[number]):
                traces = shard_frame(number, shard, "traces", ["run_id", *USABLE.meta.root_names()])
                rows = traces.filter(USABLE, col("run_id") == run_id)["row"].to_list()
                for tree in trees(shard, ["trace_id"], evenly_spaced(rows, _TRACES // len(chosen))):
                    samples[run_id].add(tree)
    return samples


def evenly_spaced(items: Sequence[_Item], most: int) -> list[_Item]:
    """The first and the last are among them."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(most, len(items)))]
