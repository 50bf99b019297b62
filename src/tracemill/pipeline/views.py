"""Makes each shard's training rows by the plan that the selection gave it. The rows come from `tracemill.views`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash

from tracemill.engine.runner import Runner
from tracemill.engine.state import options_key
from tracemill.engine.tasks import Result, Task
from tracemill.folder.manifest import ViewEntry
from tracemill.folder.media import Media
from tracemill.folder.parquet import release_freed
from tracemill.folder.paths import DECISIONS, EDITS, decisions_path, edits_path, view_path
from tracemill.folder.shards import Shard, content_of, view_files, weight_of
from tracemill.model.ids import stable_id
from tracemill.model.numbers import counted
from tracemill.options import Options
from tracemill.reading.tokenizer import store_tokenizer, tokenizer_fingerprint
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.views.counts import ViewCounts, faults_among, listed_reasons, manifest_entry
from tracemill.views.edits.supply import read_supplies
from tracemill.views.images import NO_PROCESSOR, REFUSED
from tracemill.views.shard_views import ShardJob, measure_shard, shard_views
from tracemill.views.trace_rows import DISTINCT, REPEATED, UNDECLARED, WRITTEN

# How many times as long a shard takes with a tokenizer.
_TOKENIZER_COST = 30
# Rows that hold more than this many times the tokens of their conversations get a warning.
_MOST_REPETITION = 1.5
# So does a view `vision` of more than this many times the bytes of the tables' images, unless it is small.
_MOST_IMAGE_COPIES, _SMALL_VIEW_BYTES = 8, 100 << 20
_IMAGES_SHOWN = 5


class ShardPlan(NamedTuple):
    """What the selection decided about the traces of one shard."""

    number: int
    # A `Plan`, as msgpack.
    encoded: bytes
    # The shards that hold the rejected sides of its pairs.
    rejected_shards: list[int]


class Views(NamedTuple):
    """The files of the views, by their paths in the folder, and what the manifest says of each view."""

    files: dict[str, Blob]
    entries: dict[str, ViewEntry]
    warnings: list[str]


def make_views(shards: Mapping[int, Shard], plans: Sequence[ShardPlan], options: Options, runner: Runner) -> Views:
    """Makes the rows of every view, and adds up what they kept and left out."""
    if not options.view_names:
        return Views({}, {}, [])
    files, counts = {}, defaultdict(list)
    tasks = _tasks(views_task, shards, plans, options, runner.store)
    for plan, result in zip(plans, runner.run("views", tasks), strict=True):
        files.update({_path_in_folder(name, plan.number): blob for name, blob in result.files.items()})
        for view, found in result.metadata.items():
            counts[view].append(msgspec.convert(found, ViewCounts, str_keys=True))
    entries = {view: manifest_entry(counts[view]) for view in options.view_names}

    warnings = [
        *_missing_row_warnings(entries, options),
        *_undeclared_tool_warnings(counts),
        *_repetition_warnings(counts.get("sft", []), options),
        *_tree_warnings(counts.get("rl", []), options),
        *_image_warnings([part for parts in counts.values() for part in parts]),
        *_image_copy_warnings(files, shards, options),
    ]
    if options.tokenizes:
        from tracemill.views.tokens.sft_tokens import repetition_warnings

        warnings += repetition_warnings(view_files(files, "sft-tokens").values())
    return Views(files, entries, warnings)


def measure_tokens(
    shards: Mapping[int, Shard], plans: Sequence[ShardPlan], options: Options, runner: Runner
) -> list[Blob]:
    """Returns a file for each plan, with the tokens that each of its traces would train in each view."""
    tasks = _tasks(measure_task, shards, plans, options, runner.store)
    return [result.files["tokens"] for result in runner.run("measure", tasks)]


def _path_in_folder(name: str, shard_number: int) -> str:
    """Returns where a file of a task's result belongs."""
    if name == DECISIONS:
        return decisions_path(shard_number)
    if name == EDITS:
        return edits_path(shard_number)
    view, split, piece = name.split("/")
    return view_path(view, split, shard_number, int(piece))


def _tasks(
    function: Callable[..., Result],
    shards: Mapping[int, Shard],
    plans: Sequence[ShardPlan],
    options: Options,
    store: BlobStore,
) -> list[Task]:
    """Returns a task for each plan. Its key holds the plan, so a shard is reused if its own selection is unchanged."""
    settings = options.view_names, options_key(options, "views"), options.tokenizer and tokenizer_fingerprint(options)
    supplies = read_supplies(options)
    tokenizer = store_tokenizer(options, store) if options.tokenizer else None
    # Loading and storing a tokenizer leave as much memory again, which the workers will need.
    if tokenizer:
        release_freed()
    # Messages name their attachments by hash, so no key needs to hold these files.
    media = Media.of_shards(shards.values())
    hook_names = "".join(f"--transform {hook}, " for hook in options.transform)
    tasks = []
    for number, plan, rejected_numbers in plans:
        shard = shards[number]
        rejected = {other: shards[other] for other in rejected_numbers}
        content = [content_of(each) for each in (shard, *rejected.values())]
        key = stable_id(function.__name__, settings, content, xxhash.xxh3_128_hexdigest(plan))
        weight = weight_of(shard) * (_TOKENIZER_COST if options.tokenizer else 1)
        job = ShardJob(shard, plan, rejected, options, supplies, media, tokenizer)
        tasks.append(Task(function, (job,), f"{hook_names}shard {number}", weight, key, hooks=options.transform))
    return tasks


def views_task(store: BlobStore, job: ShardJob) -> Result:
    return Result(*shard_views(store, job))


def measure_task(store: BlobStore, job: ShardJob) -> Result:
    return Result({"tokens": measure_shard(store, job)})


def _missing_row_warnings(entries: Mapping[str, Mapping[str, Any]], options: Options) -> list[str]:
    """Warns of the splits and rows that a view lacks. `describe` warns of views that are empty."""
    warnings = []
    for view, entry in entries.items():
        if not entry["rows"]:
            continue
        if options.split.keys().isdisjoint(entry["rows"]):
            warnings.append(f"the view {view} has only held-out rows, in split {', '.join(entry['rows'])}")
        elif empty := [split for split in options.split if split not in entry["rows"]]:
            warnings.append(f"the view {view} has no rows in split {', '.join(empty)}: too few tasks hash into it")
        for unit in ("traces", "rows"):
            if faults := faults_among(entry[f"{unit}_left_out"]):
                warnings.append(f"the view {view} left out {unit}: {listed_reasons(faults)}")
    return warnings


def _undeclared_tool_warnings(counts: Mapping[str, list[ViewCounts]]) -> list[str]:
    """Warns of the first view whose rows call tools that they do not declare."""
    for view, parts in counts.items():
        if undeclared := _remarks(parts)[UNDECLARED]:
            return [
                f"in the view {view}, {undeclared:,} of {sum(part.traces_kept for part in parts):,} traces call tools "
                "that they do not declare, which teaches a model to invent tools. The file of --tools lacks their "
                "schemas. Add them there, or leave out --tools to have them inferred."
            ]
    return []


def _repetition_warnings(sft: Sequence[ViewCounts], options: Options) -> list[str]:
    """Warns if masks or windows make the rows of `sft` cost far more to train than they need to."""
    remarks = _remarks(sft)
    has_masks, has_windows = options.masks_more or options.transform, options.overflow == "window"
    if not (has_masks or has_windows) or remarks[WRITTEN] <= _MOST_REPETITION * remarks[DISTINCT]:
        return []
    factor = remarks[WRITTEN] / remarks[DISTINCT]
    sentences = [f"the rows of sft hold {factor:.1f} times the tokens of their conversations."]
    if has_masks:
        sentences.append("After each masked reply, a new row repeats all that came before.")
    if has_windows:
        sentences.append("Windows overlap, and a higher --max-tokens makes fewer.")
    sentences.append(f"--view sft-tokens needs only one row for each {'window' if has_windows else 'conversation'}.")
    sentences.append("So does --view chat, for a trainer that reads its column `trained`.")
    return [" ".join(sentences)]


def _tree_warnings(rl: Sequence[ViewCounts], options: Options) -> list[str]:
    """Names the view `rl-tree` if the rows of `rl` repeat most of their tokens."""
    repeated = _remarks(rl)[REPEATED]
    tokens = sum(length * rows for part in rl for length, rows in part.tokens.items())
    if "rl-tree" in options.view_names or repeated <= tokens / 2:
        return []
    return [
        f"{repeated / tokens:.0%} of the tokens in rl repeat the start of another row of their trace, as when a "
        "template drops earlier reasoning. --view rl-tree holds each prefix once."
    ]


def _image_warnings(parts: Sequence[ViewCounts]) -> list[str]:
    """Names the images that were refused, and says if their tokens had to be estimated."""
    remarks, warnings = _remarks(parts), []
    if refused := sorted(remark.removeprefix(REFUSED) for remark in remarks if remark.startswith(REFUSED)):
        lines = [f"the view vision refuses {counted(len(refused), 'image')}, and leaves out the replies behind:"]
        more = [f"and {len(refused) - _IMAGES_SHOWN:,} more"] if len(refused) > _IMAGES_SHOWN else []
        warnings.append("\n  ".join([*lines, *refused[:_IMAGES_SHOWN], *more]))
    if errors := [remark.removeprefix(NO_PROCESSOR) for remark in remarks if remark.startswith(NO_PROCESSOR)]:
        warnings.append(f"the tokens of images are estimated, since the model's processor failed: {min(errors)}")
    return warnings


def _image_copy_warnings(files: Mapping[str, Blob], shards: Mapping[int, Shard], options: Options) -> list[str]:
    """Names `--max-images` if the rows of `vision` mostly repeat earlier images."""
    written = sum(blob.size for blob in view_files(files, "vision").values())
    distinct = sum(shard["media"].size for shard in shards.values() if "media" in shard)
    if options.max_images or not distinct or written < max(_SMALL_VIEW_BYTES, _MOST_IMAGE_COPIES * distinct):
        return []
    return [
        f"the view vision takes {written / distinct:.0f} times the room of the images, since each row holds all that "
        "came before its reply. --max-images N keeps only the latest."
    ]


def _remarks(parts: Sequence[ViewCounts]) -> Counter[str]:
    """Adds up what the shards of one view counted for the warnings."""
    return sum((Counter(part.remarks) for part in parts), Counter[str]())
