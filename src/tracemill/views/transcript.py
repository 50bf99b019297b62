"""One trace as conversations, with each turn marked by what the loss will do with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import polars as pl
import pyarrow.compute as pc

from tracemill.errors import TracemillError
from tracemill.folder import shards
from tracemill.folder.manifest import Manifest
from tracemill.folder.trees import Node, branches, leaves, path_to, trees
from tracemill.selection.filters import UNUSABLE
from tracemill.storage.blobs import Blob
from tracemill.views.trainer_json import text_of

# The views that say which nodes they train, in the order in which they are believed.
_NAMING_VIEWS = ("sft", "sft-tokens")


class Turn(NamedTuple):
    number: int
    node: Node
    trained: bool
    # For an assistant turn that is not trained here, why not.
    note: str | None


class Transcript(NamedTuple):
    trace: dict[str, Any]
    # Every root-to-leaf path, in leaf order.
    branches: list[list[Turn]]
    # The view whose rows decided the marks, or None if they show only what could be trained.
    view: str | None


def find_trace(files: Mapping[str, Blob], trace_id: str) -> tuple[int, int]:
    """The shard and row of the trace with this id, or of the only one whose id starts so."""
    found = []
    for number, shard in shards.shards_in(files).items():
        ids = shards.read(shard, "traces", ["trace_id"])["trace_id"].combine_chunks()
        if (row := ids.index(trace_id).as_py()) >= 0:
            return number, row
        found += [(number, row) for row in pc.indices_nonzero(pc.starts_with(ids, trace_id))[:2].to_pylist()]
    if len(found) != 1:
        how_many = "more than one trace" if found else "no trace"
        raise TracemillError(f"{how_many} has an id that starts with {trace_id!r}. tables/traces lists the ids.")
    return found[0]


def transcript(manifest: Manifest, files: Mapping[str, Blob], shard: int, row: int) -> Transcript:
    if "messages" not in manifest["tables"]:
        raise TracemillError("this release holds no messages. Show the built folder, or release with --table messages.")
    (trace, nodes), *_ = ((tree.trace, tree.nodes) for tree in trees(shards.shards_in(files)[shard], rows=[row]))
    if manifest["options"].get("no_reasoning"):
        nodes = [msgspec.structs.replace(node, content=text_of(node, False), reasoning=None) for node in nodes]
    parents = [node.parent for node in nodes]
    view = next((view for view in _NAMING_VIEWS if view in manifest["views"]), None)
    candidates = branches(parents, [node.sampled for node in nodes], [node.withdrawn for node in nodes])
    home = {node: branch.number for branch in candidates for node in branch.trained}
    usable = pl.DataFrame([{name: trace[name] for name in UNUSABLE.meta.root_names()}]).select(UNUSABLE).item() is None
    trained = _trained_in(files, view, shard, trace["trace_id"]) if view else set(home) if usable else set()

    def turn(branch: int, number: int) -> Turn:
        node, note = nodes[number], None
        if number in trained and home.get(number) == branch:
            return Turn(number, node, True, None)
        if number in trained:
            note = f"trained in branch {home[number]}"
        elif node.role == "assistant":
            unusable = "the trace is not usable" if not usable else f"left out of {view}"
            note = "withdrawn" if node.withdrawn else unusable if node.sampled else "not sampled here"
        return Turn(number, node, False, note)

    paths = [[turn(branch, node) for node in path_to(parents, leaf)] for branch, leaf in enumerate(leaves(parents))]
    return Transcript(trace, paths, view)


def _trained_in(files: Mapping[str, Blob], view: str, shard: int, trace_id: str) -> set[int]:
    own = (blob for path, blob in shards.view_files(files, view).items() if f"-{shard:06d}-" in path)
    groups = (group for blob in own for group in shards.row_groups(blob, ["trace_id", "nodes"]))
    rows = (group.filter(pc.equal(group["trace_id"], trace_id))["nodes"].to_pylist() for group in groups)
    return {node for found in rows for nodes in found for node in nodes}
