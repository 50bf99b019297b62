"""Runs the stages of a release in order.

1. `survey.py` learns which values are secret. `checks.py` searches the user's own files in the public folder.
2. `left_out.py` finds what the build's filters removed.
3. `rewrite/` redacts each shard, writes the exports again, and packs the shards into large files.
4. `provenance.py` and `card.py` describe the result. A dry run ends with `leftovers.py` instead of a card.
5. `checks.py` scans the finished files again.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards
from tracemill.folder.manifest import NAME, Manifest, encode_manifest, file_entries
from tracemill.folder.paths import edits_path, shard_paths
from tracemill.model.numbers import counted
from tracemill.options import VIEWS, Options
from tracemill.options.parsing import parse_options
from tracemill.options.release import PUBLISHABLE_TABLES, ReleaseOptions
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.release import provenance
from tracemill.release.card import croissant, release_card
from tracemill.release.checks import Origin, rescan, search_foreign_files
from tracemill.release.left_out import Selection, find_left_out
from tracemill.release.leftovers import Leftover, find_leftovers
from tracemill.release.lists import unmatched_warnings
from tracemill.release.preflight import Plan
from tracemill.release.redaction.detector import scanner
from tracemill.release.redaction.policy import Policy
from tracemill.release.redaction.redactor import Redactor
from tracemill.release.review import redaction_counts
from tracemill.release.rewrite.exports import release_exports, tables_behind
from tracemill.release.rewrite.images import with_inline_media
from tracemill.release.rewrite.packing import pack, plan_files
from tracemill.release.rewrite.shard import ShardRelease, redact_shard
from tracemill.release.survey import Survey, survey
from tracemill.storage.blobs import Blob
from tracemill.version import __version__


class Draft(NamedTuple):
    """A release that is not committed yet, with everything that may still stop it."""

    manifest: Manifest
    files: dict[str, Blob]
    # The tasks that redacted, and those of the second scan that still found something.
    redacted: list[Result]
    remaining: list[Result]
    # The tasks that found fault with a file that the user put into the public folder.
    foreign: list[Result]
    # Warnings for the one who releases, which the manifest does not hold.
    advice: list[str]
    leftovers: list[Leftover]


def run_stages(
    built: Manifest,
    built_files: Mapping[str, Blob],
    public_folder: str | None,
    name: str,
    options: ReleaseOptions,
    plan: Plan,
    runner: Runner,
) -> Draft:
    """Makes the files of a release in the runner's store. It stops early if a file of the user's is at fault."""
    rendering = _rendering_options(built, options)
    if "secret" in options.kinds:
        scanner()  # The first use compiles the rules into a cache, which the workers then share.
    built_files = with_inline_media(built_files, runner)
    surveyed = survey(shards.shards_in(built_files), _first_policy(options, plan), options.names_model, runner)
    policy = surveyed.policy
    advice = plan.warnings + unmatched_warnings(plan.listed, surveyed.matched) + _ordinary_name_warnings(policy)
    foreign = search_foreign_files(public_folder, policy, runner) if public_folder else []
    if foreign and not options.dry_run:
        return Draft({}, {}, [], [], foreign, advice, [])
    selection = find_left_out(built_files, rendering, runner)

    # Redact. A table that is not published is redacted too if an export is made from it.
    published = [table for table in PUBLISHABLE_TABLES if table in options.tables]
    tables = {table: table in published for table in sorted({*published, *tables_behind(built)})}
    tasks = _shard_tasks(built_files, tables, selection, surveyed, rendering, options.decodes_tokens)
    results = runner.run("redact", tasks)
    sizes = {path: size for result in results for path, size in result.metadata["sizes"].items()}
    redacted = {path: result.files[path] for result in results for path in result.metadata["sizes"]}
    public = {path: blob for path, blob in redacted.items() if path.startswith("data/") or tables[path.split("/")[1]]}

    # Make the files to publish.
    exports = release_exports(built, built_files, selection.by_shard, redacted, policy, runner)
    packing = {} if options.dry_run else plan_files(list(public), sizes, published)
    files = pack(packing, public, runner) | exports.files
    cleared = {path: result.files["cleared"] for result in results for path in result.metadata["sizes"]}
    origins = {path: [Origin(public[p].rows or 0, cleared[p]) for p in joined] for path, joined in packing.items()}

    # Describe them, and scan them again.
    clean = provenance.Cleaner(built, Redactor(policy))
    views = provenance.view_entries(built, results, clean)
    models = sorted({model for result in results for model in result.metadata["models"]})
    omitted = provenance.count_omissions(selection, results, views)
    results += exports.results
    manifest: Manifest = {
        "version": __version__,
        "kind": "release",
        "name": clean(name),
        "license": options.license,
        "options": provenance.build_options(built, clean),
        "redaction": provenance.redaction_entry(options, policy),
        "provenance": provenance.provenance(built, models, clean),
        "counts": {key: built["counts"][key] for key in ("records", "stored", "rejected")}
        | {"redactions": redaction_counts(results), **omitted.manifest_counts()},
        "tables": {table: _rows_in(public, table) for table in published},
        "views": views,
        "empty_views": built.get("empty_views", []),
        "exports": exports.entries,
        "warnings": provenance.loss_warnings(built, views) + omitted.warnings(),
    }
    advice += omitted.advice(options)
    if options.dry_run:
        return Draft(manifest, {}, results, [], foreign, advice, find_leftovers(public | exports.files, policy, runner))
    files["README.md"] = runner.store.put_bytes(release_card(manifest, files).encode())
    files["croissant.json"] = runner.store.put_bytes(croissant(manifest))
    manifest["files"] = file_entries(files)
    remaining = rescan(files | {NAME: runner.store.put_bytes(encode_manifest(manifest))}, origins, policy, runner)
    return Draft(manifest, files, results, remaining, [], advice, [])


def _first_policy(options: ReleaseOptions, plan: Plan) -> Policy:
    """Returns the policy that the user's options give, before the survey has added to it."""
    return Policy(
        key=plan.key,
        kinds=options.kinds,
        listed=tuple(sorted({entry.text for entry in plan.listed})),
        allowed=frozenset(options.allow),
        given=tuple(plan.given),
        keep_images=options.keep_images,
    )


def _rows_in(files: Mapping[str, Blob], table: str) -> int:
    return sum(blob.rows or 0 for path, blob in files.items() if path.startswith(f"tables/{table}/"))


def _rendering_options(built: Manifest, options: ReleaseOptions) -> Options:
    """Returns the build's options with the release's tokenizer and template.

    Raises if a needed one cannot be loaded.
    """
    rendering = parse_options(Options, built["options"])
    rendering = msgspec.structs.replace(
        rendering,
        tokenizer=options.tokenizer or rendering.tokenizer,
        chat_template=options.chat_template or rendering.chat_template,
    )
    handlings = {VIEWS[view].on_release for view, entry in built["views"].items() if entry["rows"]}
    if options.tokenizer or "retokenize" in handlings:
        load_tokenizer(rendering)
    return rendering


def _shard_tasks(
    files: Mapping[str, Blob],
    tables: Mapping[str, bool],
    selection: Selection,
    surveyed: Survey,
    options: Options,
    decodes_tokens: bool,
) -> list[Task]:
    """Returns a task for each shard that redacts its tables and its files of every view."""
    views: dict[int | None, dict[str, Blob]] = defaultdict(dict)
    for path, place in shard_paths(sorted(files)).items():
        if not place.is_table:
            views[place.number][path] = files[path]
    for number, own in views.items():
        if number is not None and (path := edits_path(number)) in files:
            own[path] = files[path]
    tasks = []
    for number, shard in shards.shards_in(files).items():
        given = ShardRelease(
            number=number,
            shard=shard,
            views=views[number],
            tables=tables,
            left_out=selection.by_shard[number],
            policy=surveyed.policy,
            spans=surveyed.spans[number],
            options=options,
            decodes_tokens=decodes_tokens,
        )
        weight = shards.weight_of(shard) + shards.weight_of(views[number])
        tasks.append(Task(redact_shard, (given,), f"shard {number}", weight))
    return tasks


def _ordinary_name_warnings(policy: Policy) -> list[str]:
    """Returns a warning if some user names are also words, and so are not replaced everywhere."""
    listed = {text.lower() for text in policy.listed}
    plain = sum(user.lower() not in listed for user in policy.ordinary_users)
    if not plain:
        return []
    return [
        f"{counted(plain, 'user name')} could also be a word. Such a name is replaced only in home paths and where "
        "it names an account. To replace one everywhere, add --redact NAME."
    ]
