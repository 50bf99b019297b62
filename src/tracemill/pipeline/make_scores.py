"""`--score`: ask the user's functions about each conversation that has no score yet, and put all scores in `traces`."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from tracemill.engine.runner import Runner
from tracemill.engine.score_cache import Score, ScoreFile, known_scores, new_file
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards
from tracemill.folder.frames import shard_frame
from tracemill.folder.parquet import write_table
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Branch, Tree, trees
from tracemill.hooks.hook import Scorer
from tracemill.options import Options
from tracemill.schema.ids import stable_id
from tracemill.selection.filters import UNUSABLE
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.text.jsontext import dumps
from tracemill.transforms.annotate import with_columns
from tracemill.views.edits.conversation import Conversation

# A task reads a whole row group, so it must not be too small for a quick function.
_FEWEST, _MOST, _TASKS = 16, 2048, 64


def make_scores(
    all_shards: Mapping[int, Shard], options: Options, runner: Runner, folders: Sequence[str]
) -> dict[int, Shard]:
    """New scores go into the first of `folders`. A trace that no view can use is not scored."""
    holding = {number: shard for number, shard in all_shards.items() if "traces" in shard}
    contents = {number: _usable_contents(number, shard) for number, shard in holding.items()}
    scores: dict[str, dict[str, Score]] = {}
    for scorer in options.score:
        known = scores[scorer.name] = {} if options.fresh else known_scores(folders, scorer.version)
        missing: dict[int, list[int]] = {number: [] for number in holding}
        for number, row, content in ((n, *found) for n in holding for found in enumerate(contents[n])):
            if content is not None and content not in known:
                known[content] = None
                missing[number].append(row)
        size = min(_MOST, max(_FEWEST, 4 * options.score_threads, sum(map(len, missing.values())) // _TASKS))
        tasks = [
            Task(
                _score_task,
                (holding[number], rows[at : at + size], scorer, new_file(folders[0], scorer.version), options),
                f"--score {scorer.name}, shard {number}",
                options.part_bytes,
            )
            for number, rows in missing.items()
            for at in range(0, len(rows), size)
        ]
        for result in runner.run(f"score {scorer.name}", tasks):
            known.update(result.metadata)
    tasks = []
    for number, shard in holding.items():
        column = [dumps({name: scores[name].get(content or "") for name in scores}) for content in contents[number]]
        key = stable_id("scores", shard["traces"].sha256, column)
        tasks.append(Task(_column_task, (shard["traces"], column), f"shard {number}", 0, key))
    scored = zip(holding, runner.run("scores", tasks), strict=True)
    return dict(all_shards) | {number: holding[number] | result.files for number, result in scored}


def _usable_contents(number: int, shard: Shard) -> pl.Series:
    frame = shard_frame(number, shard, "traces", ["content_id", *set(UNUSABLE.meta.root_names())])
    return frame.select(pl.when(UNUSABLE.is_null()).then("content_id")).to_series()


def _column_task(store: BlobStore, traces: Blob, column: list[str]) -> Result:
    return Result(
        {"traces": write_table(store, with_columns(shards.read({"traces": traces}, "traces"), scores=column))}
    )


def _score_task(
    store: BlobStore, shard: Shard, rows: list[int], scorer: Scorer, location: str, options: Options
) -> Result:
    """After a failure, the calls under way still finish and are kept."""
    file, found = ScoreFile(location, store), dict[str, Score]()

    def score(conversation: dict[str, Any], trace: dict[str, Any]) -> None:
        found[trace["content_id"]] = value = _checked(scorer(conversation), scorer, trace)
        file.add(trace["content_id"], value)

    scorer.load()
    running: set[Future[None]] = set()
    with ThreadPoolExecutor(options.score_threads) as pool:
        for tree in trees(shard, None, rows):
            if len(running) >= options.score_threads:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for call in done:
                    call.result()
            running.add(pool.submit(score, _last_conversation(tree).for_hook(tree.trace), tree.trace))
    for call in running:
        call.result()
    return Result(metadata=found)


def _last_conversation(tree: Tree) -> Conversation:
    """The branch of the last reply that was not withdrawn."""
    replies = [at for at, node in enumerate(tree.nodes) if node.sampled]
    live = frozenset(at for at in replies if not tree.nodes[at].withdrawn)
    last = max(live or replies)
    for at in range(last + 1, tree.size):
        if tree.nodes[at].parent == last and not tree.nodes[at].withdrawn:
            last = at
    return Conversation.of(tree, Branch(0, tree.path_to(last), live))


def _checked(value: Any, scorer: Scorer, trace: dict[str, Any]) -> Score:
    if value is None or isinstance(value, (bool, np.bool_)):
        return value if value is None else bool(value)
    if not isinstance(value, Real):
        raise scorer.bad_result(f"{value!r:.60} is not a number, a bool or None", trace)
    return float(value) if math.isfinite(value) else None
