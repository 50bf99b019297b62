"""Carry over the scores that version 0.2.0 stored, so that an upgrade does not pay for them again.

It filed them under a fingerprint of the code that is no longer computed, and by `content_id` alone. The tables that
it built have the same scores by their names.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tracemill import storage
from tracemill.engine.runner import Runner
from tracemill.engine.score_cache import SCORES_FOLDER, Score, ScoreFile, new_file, score_files, stored_scores
from tracemill.folder import shards
from tracemill.folder.manifest import NAME, files_of, is_built, read_manifest
from tracemill.model.jsontext import loads
from tracemill.model.numbers import counted
from tracemill.options.hooks.hook import Scorer
from tracemill.options.hooks.program import digest_of

_OLDER = "0.2.0"


def carry_over_scores(scorer: Scorer, keys: Iterable[str], runner: Runner, folders: Sequence[str]) -> None:
    """Stores the older scores of `keys` under the scorer's present version. That happens once for each name."""
    mark = f"carried-{scorer.name}"
    if any(name.endswith(f"-{mark}.jsonl") for name in score_files(folders)):
        return
    out, declared = folders[-1].removesuffix(f"/{SCORES_FOLDER}"), scorer.declared_version
    # The user can name the fingerprint of any older file of scores as the version.
    older = stored_scores(folders, declared, "").scores if declared and re.fullmatch("[0-9a-f]{32}", declared) else {}
    if not (older := older or _in_tables(out, scorer)):
        return
    files = []
    if declared is None:
        # What those calls read is not known, so every file that the code names counts.
        program = scorer.program
        files = [(path, digest_of(path)) for path in sorted(program.named_paths) if os.path.isfile(path)]
        files += program.file_log
        if changed := _changed_since_build(out, [str(program.module.__file__), *(path for path, _ in files)]):
            runner.tell(
                f"--score {scorer.name}: {changed} may have changed since version {_OLDER} stored "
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
        runner.tell(f"--score {scorer.name}: kept {counted(len(carried), 'score')} of {_OLDER}; --fresh asks again")


def _in_tables(out: str, scorer: Scorer) -> dict[str, Score]:
    """Returns the scores by `content_id`, if 0.2.0 built this folder with the same name and function."""
    if not is_built(out) or (manifest := read_manifest(out))["version"] != _OLDER:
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
