"""Asks the hooks of `--score` about each conversation that has no stored score, and puts all scores in `traces`."""

import math
import os
import queue
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from tracemill import storage
from tracemill.engine.runner import Runner
from tracemill.engine.score_cache import SCORES_FOLDER, Score, ScoreFile, new_file, score_files, stored_scores
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards
from tracemill.folder.manifest import NAME, files_of, is_built, read_manifest
from tracemill.folder.media import Media
from tracemill.folder.parquet import write_table
from tracemill.folder.shards import Shard
from tracemill.folder.trees import Branch, Tree, trees
from tracemill.model.conversation import Conversation
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, loads
from tracemill.model.numbers import counted
from tracemill.options import Options
from tracemill.options.hooks.hook import Scorer
from tracemill.options.hooks.program import digest_of
from tracemill.pipeline.reconcile.amend import with_columns
from tracemill.pipeline.select.filters import UNUSABLE
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.edits.transform import for_hook

# A task reads a whole row group, so it must not be too small for a quick function.
_FEWEST_CALLS, _MOST_CALLS = 16, 2048
_TASKS_WANTED = 64
# Where logs put what a scorer may need beside the conversation, such as the expected answer.
_TASK_DATA = ("task_key", "task", "extra")

_OLDER_VERSION = "0.2.0"

# For each shard, the key of each trace's score. None for a trace that no view can use.
_Keys = Mapping[int, list[str | None]]


def make_scores(
    all_shards: Mapping[int, Shard], options: Options, runner: Runner, folders: Sequence[str]
) -> dict[int, Shard]:
    """Returns the shards with their scores. New scores are stored in the first of `folders`."""
    with_traces = {number: shard for number, shard in all_shards.items() if "traces" in shard}
    keys = {number: _score_keys(shard) for number, shard in with_traces.items()}
    scores: dict[str, dict[str, Score]] = {}
    missing = {}
    # All counts are told before the first call, while it still costs nothing to stop.
    for scorer in options.score:
        is_reused = scorer.is_reusable and not options.fresh
        scores[scorer.name] = _stored_scores(scorer, keys, runner, folders) if is_reused else {}
        missing[scorer.name] = _missing_rows(scorer, keys, scores[scorer.name], runner)
    for scorer in options.score:
        scores[scorer.name] |= _ask(scorer, missing[scorer.name], with_traces, options, runner, folders[0])

    tasks = []
    for number, shard in with_traces.items():
        column = [dumps({name: known.get(key or "") for name, known in scores.items()}) for key in keys[number]]
        key = stable_id("scores", shard["traces"].sha256, column)
        tasks.append(Task(_column_task, (shard["traces"], column), f"shard {number}", 0, key))
    results = zip(with_traces, runner.run("scores", tasks), strict=True)
    return dict(all_shards) | {number: with_traces[number] | result.files for number, result in results}


def _ask(
    scorer: Scorer,
    rows_by_shard: Mapping[int, list[int]],
    all_shards: Mapping[int, Shard],
    options: Options,
    runner: Runner,
    folder: str,
) -> dict[str, Score]:
    """Calls the hook for these rows, and returns its scores by their keys. They are also stored in `folder`."""
    count = sum(map(len, rows_by_shard.values()))
    size = min(_MOST_CALLS, max(_FEWEST_CALLS, 4 * options.score_threads, count // _TASKS_WANTED))
    tasks = []
    for number, rows in rows_by_shard.items():
        for at in range(0, len(rows), size):
            location = new_file(folder, scorer.version) if scorer.is_reusable else None
            arguments = all_shards[number], rows[at : at + size], scorer, location, options
            label = f"--score {scorer}, shard {number}"
            tasks.append(Task(_score_task, arguments, label, options.part_bytes, hooks=[scorer]))
    answers = {key: score for result in runner.run(f"score {scorer.name}", tasks) for key, score in result.metadata}
    if None in answers.values():
        runner.is_settled = False
    return answers


def _score_key(trace: Mapping[str, Any]) -> str:
    """Returns what a trace's score is stored under. Stored scores hold this, so it must not change."""
    return f"{trace['content_id']}:{stable_id(*(trace[name] for name in _TASK_DATA))}"


def _score_keys(shard: Shard) -> list[str | None]:
    """Returns the key of each trace's score, or None for a trace that no view can use."""
    columns = ["content_id", *_TASK_DATA]
    keys: list[str | None] = []
    for group in shards.row_groups(shard["traces"], sorted({*columns, *UNUSABLE.meta.root_names()})):
        traces = pl.DataFrame(group).select(*columns, usable=UNUSABLE.is_null())
        keys += [_score_key(trace) if trace["usable"] else None for trace in traces.iter_rows(named=True)]
    return keys


def _stored_scores(scorer: Scorer, keys: _Keys, runner: Runner, folders: Sequence[str]) -> dict[str, Score]:
    """Returns the stored scores that still hold for this hook."""
    _carry_over_older_scores(scorer, (key for shard in keys.values() for key in shard if key), runner, folders)
    stored = stored_scores(folders, scorer.version, scorer.folder)
    runner.note_hook_files(stored.hook_files)
    return stored.scores


def _missing_rows(scorer: Scorer, keys: _Keys, known: Mapping[str, Score], runner: Runner) -> dict[int, list[int]]:
    """Returns the first row for each key that has no score, and tells the user how many there are."""
    missing: dict[int, list[int]] = {number: [] for number in keys}
    asked, reused = set[str](), set[str]()
    for number in keys:
        for row, key in enumerate(keys[number]):
            if key is not None and key in known:
                reused.add(key)
            elif key is not None and key not in asked:
                asked.add(key)
                missing[number].append(row)
    if asked:
        stored = f"{len(reused):,} already stored"
        if not scorer.is_reusable:
            stored = "none is stored for the next build unless the function has a `version`"
        runner.tell(f"--score {scorer.name}: asking for {counted(len(asked), 'score')}; {stored}")
    return missing


def _column_task(store: BlobStore, traces: Blob, column: list[str]) -> Result:
    """Writes the traces with this as their column `scores`."""
    table = shards.read({"traces": traces}, "traces")
    return Result({"traces": write_table(store, with_columns(table, scores=column))})


def _score_task(
    store: BlobStore, shard: Shard, rows: list[int], scorer: Scorer, location: str | None, options: Options
) -> Result:
    """Returns each row's key and score, and stores them at `location` as they arrive."""
    scorer.load()
    file = ScoreFile(location, store, scorer.folder, scorer.file_log) if location else None
    found: list[tuple[str, Score]] = []

    def score(conversation: dict[str, Any], trace: dict[str, Any]) -> None:
        key, value = _score_key(trace), _checked_score(scorer.call(conversation), scorer, trace)
        found.append((key, value))
        if file:
            file.add({key: value})

    # At this stage, each shard still has all the attachments of its messages.
    media = Media.of_shards([shard])
    calls = (partial(score, for_hook(_last_conversation(t), t.trace, media), t.trace) for t in trees(shard, None, rows))
    with scorer.running():
        _call_on_threads(calls, min(options.score_threads, len(rows)))
    return Result(metadata=found)


def _call_on_threads(calls: Iterable[Callable[[], None]], threads: int) -> None:
    """Makes the calls on that many threads. After a failure, those under way still finish; after Ctrl-C, none need.

    A `ThreadPoolExecutor` would keep the process waiting for a call that hangs.
    """
    waiting: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
    finished: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    failures: list[BaseException] = []
    running = 0

    def serve() -> None:
        while call := waiting.get():
            try:
                call()
            except BaseException as error:
                finished.put(error)
            else:
                finished.put(None)

    def wait_for_fewer_than(count: int) -> None:
        nonlocal running
        while running >= count:
            # Ctrl-C may reach another thread, and Python then hears of it only between waits.
            with suppress(queue.Empty):
                failures.extend(filter(None, [finished.get(timeout=0.1)]))
                running -= 1

    for _ in range(threads):
        threading.Thread(target=serve, daemon=True).start()
    try:
        for call in calls:
            wait_for_fewer_than(threads)
            if failures:
                break
            waiting.put(call)
            running += 1
        wait_for_fewer_than(1)
    finally:
        for _ in range(threads):
            waiting.put(None)
    if failures:
        raise failures[0]


def _last_conversation(tree: Tree) -> Conversation:
    """Returns the branch of the last reply that was not withdrawn, which is what a hook scores."""
    replies = [at for at, node in enumerate(tree.nodes) if node.sampled]
    live = frozenset(at for at in replies if not tree.nodes[at].withdrawn)
    last = max(live or replies)
    for at in range(last + 1, tree.size):
        if tree.nodes[at].parent == last and not tree.nodes[at].withdrawn:
            last = at
    return tree.conversation(Branch(0, tree.path_to(last), live))


def _checked_score(value: Any, scorer: Scorer, trace: dict[str, Any]) -> Score:
    """Returns a hook's answer as a score. NaN and infinity count as no score."""
    if value is None or isinstance(value, (bool, np.bool_)):
        return value if value is None else bool(value)
    if not isinstance(value, Real):
        raise scorer.bad_result(f"{value!r:.60} is not a number, a bool or None", trace)
    return float(value) if math.isfinite(value) else None


def _carry_over_older_scores(scorer: Scorer, keys: Iterable[str], runner: Runner, folders: Sequence[str]) -> None:
    """Stores the scores that 0.2.0 had for `keys` under the hook's present version, once for each name.

    That version filed them under a fingerprint of the code that is no longer computed, and by `content_id` alone. The
    tables that it built have the same scores by their names.
    """
    mark = f"carried-{scorer.name}"
    if any(name.endswith(f"-{mark}.jsonl") for name in score_files(folders)):
        return
    out = folders[-1].removesuffix(f"/{SCORES_FOLDER}")
    declared = scorer.declared_version
    older: dict[str, Score] = {}
    if declared and re.fullmatch("[0-9a-f]{32}", declared):
        # The user can name the fingerprint of any older file of scores as the version.
        older = stored_scores(folders, declared, "").scores
    older = older or _older_scores_in_tables(out, scorer)
    if not older:
        return
    files = []
    if declared is None:
        # What those calls read is not known, so every file that the code names counts.
        program = scorer.program
        files = [(path, digest_of(path)) for path in sorted(program.named_paths) if os.path.isfile(path)]
        files += program.file_log
        if changed := _changed_since_build(out, [str(program.module.__file__), *(path for path, _ in files)]):
            runner.tell(
                f"--score {scorer.name}: {changed} may have changed since version {_OLDER_VERSION} stored "
                f"{counted(len(older), 'score')}, so they are not reused. To keep them, stop now and add: "
                f'{scorer.function}.version = "1"'
            )
            return
    by_content = defaultdict(set)
    for key in keys:
        by_content[key.partition(":")[0]].add(key)
    # Where traces with different task data shared a score, it is not known whose it was.
    carried = {min(own): older[content] for content, own in by_content.items() if len(own) == 1 and content in older}
    if carried:
        ScoreFile(new_file(folders[0], scorer.version, mark), runner.store, scorer.folder, files).add(carried)
        runner.tell(
            f"--score {scorer.name}: kept {counted(len(carried), 'score')} of {_OLDER_VERSION}; --fresh asks again"
        )


def _older_scores_in_tables(out: str, scorer: Scorer) -> dict[str, Score]:
    """Returns the scores by `content_id`, if 0.2.0 built this folder with the same name and function."""
    if not is_built(out) or (manifest := read_manifest(out))["version"] != _OLDER_VERSION:
        return {}
    given = manifest["options"].get("score", ())
    if not any(text.startswith(f"{scorer.name}=") and text.endswith(f":{scorer.function}") for text in given):
        return {}
    found = {}
    for shard in shards.shards_in(files_of(out, manifest)).values():
        for trace in shards.rows(shard, "traces", ["content_id", "scores"]):
            if (score := loads(trace["scores"] or "{}").get(scorer.name)) is not None:
                found[trace["content_id"]] = score
    return found


def _changed_since_build(out: str, paths: Sequence[str]) -> str | None:
    """Returns the first file that was written after the folder was. For a folder on S3, that could be any."""
    if storage.is_remote(out):
        return paths[0]
    built = os.stat(f"{out}/{NAME}").st_mtime_ns
    return next((path for path in paths if os.path.isfile(path) and os.stat(path).st_mtime_ns > built), None)
