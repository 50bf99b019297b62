"""The stages of a release in order: survey, redact, pack, export, describe and scan again."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Result, Task
from tracemill.folder import shards
from tracemill.folder.manifest import NAME, Manifest, encode_manifest, file_entries
from tracemill.folder.paths import edits_path, shard_paths
from tracemill.options import VIEWS, Options
from tracemill.options.parsing import parse_options
from tracemill.options.release import PUBLISHABLE_TABLES, ReleaseOptions
from tracemill.redaction.detector import scanner
from tracemill.redaction.known_values import is_distinctive
from tracemill.redaction.leftovers import Leftover
from tracemill.redaction.policy import Policy
from tracemill.redaction.redactor import Redactor
from tracemill.release.collect_secrets import Survey, survey
from tracemill.release.describe import provenance
from tracemill.release.describe.card import release_card
from tracemill.release.describe.croissant import croissant
from tracemill.release.leftovers import find_leftovers
from tracemill.release.lists import idle_warnings
from tracemill.release.preflight import Plan
from tracemill.release.rescan import Origin, rescan
from tracemill.release.review import redaction_counts
from tracemill.release.rewrite.exports import release_exports, tables_behind
from tracemill.release.rewrite.packing import pack, plan_files
from tracemill.release.rewrite.shard import redact_shard
from tracemill.storage.blobs import Blob
from tracemill.text.numbers import counted
from tracemill.version import __version__
from tracemill.views.tokenizer import load_tokenizer


class Draft(NamedTuple):
    manifest: Manifest
    files: dict[str, Blob]
    # The tasks that redacted, and those of the second scan that still found something.
    redacted: list[Result]
    remaining: list[Result]
    # For the one who releases, not for the manifest.
    advice: list[str]
    leftovers: list[Leftover]


def run_stages(
    built: Manifest, built_files: Mapping[str, Blob], name: str, options: ReleaseOptions, plan: Plan, runner: Runner
) -> Draft:
    rendering = _rendering_options(built, options)
    if "secret" in options.kinds:
        scanner()  # The first use compiles the rules into a cache, which the workers then share.
    listed = tuple(sorted({entry.text for entry in plan.listed}))
    policy = Policy(plan.key, options.kinds, listed, frozenset(options.allow), given=tuple(plan.given))
    surveyed = survey(shards.shards_in(built_files), policy, options.names_model, runner)
    policy = surveyed.policy
    advice = plan.warnings + idle_warnings(plan.listed, surveyed.matched) + _advice(policy)

    published = [table for table in PUBLISHABLE_TABLES if table in options.tables]
    tables = {table: table in published for table in sorted({*published, *tables_behind(built)})}
    results = runner.run("redact", _shard_tasks(built_files, tables, surveyed, rendering))
    sizes = {path: size for result in results for path, size in result.metadata["sizes"].items()}
    redacted = {path: result.files[path] for result in results for path in result.metadata["sizes"]}
    public = {path: blob for path, blob in redacted.items() if path.startswith("data/") or tables[path.split("/")[1]]}
    exports = release_exports(built, built_files, redacted, policy, runner)
    packing = {} if options.dry_run else plan_files(list(public), sizes, published)
    files = pack(packing, public, runner) | exports.files
    cleared = {path: result.files["cleared"] for result in results for path in result.metadata["sizes"]}
    origins = {path: [Origin(public[p].rows or 0, cleared[p]) for p in joined] for path, joined in packing.items()}

    clean = provenance.Cleaner(built, Redactor(policy))
    views = provenance.view_entries(built, results, clean)
    stripped = sum(result.metadata["stripped_traces"] for result in results)
    results += exports.results
    manifest: Manifest = {
        "version": __version__,
        "kind": "release",
        "name": clean(name),
        "license": options.license,
        "options": provenance.build_options(built, clean),
        "redaction": provenance.redaction_entry(options, policy),
        "provenance": provenance.provenance(built, surveyed.models, clean),
        "counts": {key: built["counts"][key] for key in ("records", "stored", "rejected")}
        | {"redactions": redaction_counts(results), "traces_without_tokens": stripped},
        "tables": {table: built["tables"][table] for table in published},
        "views": views,
        "empty_views": built.get("empty_views", []),
        "exports": exports.entries,
        "warnings": provenance.loss_warnings(built, views, stripped),
    }
    if options.dry_run:
        return Draft(manifest, {}, results, [], advice, find_leftovers(public | exports.files, policy, runner))
    files["README.md"] = runner.store.put_bytes(release_card(manifest, files).encode())
    files["croissant.json"] = runner.store.put_bytes(croissant(manifest))
    manifest["files"] = file_entries(files)
    remaining = rescan(files | {NAME: runner.store.put_bytes(encode_manifest(manifest))}, origins, policy, runner)
    return Draft(manifest, files, results, remaining, advice, [])


def _rendering_options(built: Manifest, options: ReleaseOptions) -> Options:
    """Those of the build, whose tokenizer may have moved since."""
    rendering = parse_options(Options, built["options"])
    rendering = msgspec.structs.replace(
        rendering,
        tokenizer=options.tokenizer or rendering.tokenizer,
        chat_template=options.chat_template or rendering.chat_template,
    )
    if any(entry["rows"] and VIEWS[view].on_release == "retokenize" for view, entry in built["views"].items()):
        load_tokenizer(rendering)
    return rendering


def _shard_tasks(
    files: Mapping[str, Blob], tables: Mapping[str, bool], surveyed: Survey, options: Options
) -> list[Task]:
    views: dict[int | None, dict[str, Blob]] = defaultdict(dict)
    for path, place in shard_paths(sorted(files)).items():
        if not place.is_table:
            views[place.number][path] = files[path]
    for number, own in views.items():
        if number is not None and (path := edits_path(number)) in files:
            own[path] = files[path]
    return [
        Task(
            redact_shard,
            (number, shard, views[number], tables, surveyed.policy, surveyed.screened[number], options),
            f"shard {number}",
            shards.weight_of(shard) + shards.weight_of(views[number]),
        )
        for number, shard in shards.shards_in(files).items()
    ]


def _advice(policy: Policy) -> list[str]:
    listed = {text.lower() for text in policy.listed}
    if not (plain := sum(not is_distinctive(user) and user.lower() not in listed for user in policy.users)):
        return []
    return [
        f"{counted(plain, 'user name')} could also be a word. Such a name is replaced only in home paths and where "
        "it names an account. To replace one everywhere, add --redact NAME."
    ]
