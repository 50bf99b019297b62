"""Makes the manifest from what each stage reports, and the summary and the card from the manifest."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from tracemill.adapters.records import FileCounts
from tracemill.folder.manifest import Manifest, ViewEntry
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.shards import Shard
from tracemill.options import EXPORTS, Options
from tracemill.pipeline.describe.card import card
from tracemill.pipeline.describe.summary import summary
from tracemill.pipeline.export.stage import Exports
from tracemill.pipeline.plan.stage import InputPlan
from tracemill.pipeline.read.stored import ReadInputs
from tracemill.pipeline.reconcile.stage import Reconciled
from tracemill.pipeline.select.stage import Selection
from tracemill.pipeline.views import Views
from tracemill.storage.blobs import Blob, BlobStore
from tracemill.version import __version__
from tracemill.views.counts import faults_among, listed_reasons
from tracemill.views.reasons import Reason


def make_manifest(
    options: Options,
    plan: InputPlan,
    read: ReadInputs,
    image_files: Mapping[str, str],
    tables: Reconciled,
    selection: Selection,
    views: Views,
    exports: Exports,
) -> Manifest:
    """Returns the manifest of a build, without its list of files."""
    shown = _shown_views(views.entries, exports, options)
    rows = {name: sum(shard[name].rows or 0 for shard in tables.shards.values() if name in shard) for name in TABLES}
    stages = read, tables, shown, selection, views, exports
    skipped = [(skip.file.path, skip.reason) for skip in plan.skipped]
    return {
        "version": __version__,
        "kind": "build",
        "options": options.recorded(),
        "counts": _count_entry(read.total()) | tables.counts | selection.counts,
        "tables": rows,
        "views": shown.entries,
        "empty_views": shown.empty,
        "exports": exports.entries,
        "warnings": [warning for stage in stages for warning in stage.warnings],
        "inputs": [entry | _count_entry(read.counts.get(path, FileCounts())) for path, entry in read.entries.items()],
        "skipped_files": [{"path": path, "reason": reason} for path, reason in (*skipped, *read.skipped)],
        "unrecognised": [file.path for file in plan.unrecognised if file.path not in image_files],
        "image_files": dict(sorted(image_files.items())),
    }


def write_pages(
    manifest: Manifest, shards: Mapping[int, Shard], files: Mapping[str, Blob], store: BlobStore
) -> dict[str, Blob]:
    """Writes the summary and the card, and returns them by their paths in the folder."""
    return {
        "summary.md": store.put_bytes(summary(manifest, shards).encode()),
        "README.md": store.put_bytes(card(manifest, files).encode()),
    }


def _count_entry(counts: FileCounts) -> dict[str, Any]:
    """Returns the counts of records as the manifest holds them."""
    entry = msgspec.structs.asdict(counts)
    del entry["mapped"], entry["unknown"]
    entry |= {"skipped": dict(sorted(counts.skipped.items())), "stored": counts.stored}
    if counts.unknown:
        entry["unknown"] = dict(sorted(counts.unknown.items()))
    return entry


class _ShownViews(NamedTuple):
    """What the manifest says of the views."""

    entries: dict[str, ViewEntry]
    # The default views that were made and had no rows.
    empty: list[str]
    warnings: list[str]


def _shown_views(entries: Mapping[str, ViewEntry], exports: Exports, options: Options) -> _ShownViews:
    """Chooses the views that the folder speaks of, and warns of each of those that is empty.

    Most logs leave some default view empty as a matter of course. That is worth a word only if the build trains
    nothing at all, or if a fault emptied the view.
    """
    has_replies = any(entry["traces_left_out"].keys() - {Reason.NO_REPLY} for entry in entries.values())
    # Logs of wall times or ideas alone are built for their exports.
    is_for_exports = not has_replies and any(entry["rows"] for entry in exports.entries.values())
    trains_nothing = not is_for_exports and not any(entry["rows"] for entry in entries.values())

    # An export with images has rows although its own view may have none.
    filled = {export.view for export in EXPORTS.values() if exports.entries.get(export.path(), {}).get("rows")}
    named = options.named_views - filled.difference(options.views)

    shown = _ShownViews({}, [], [])
    explained: list[dict[str, int]] = []
    for view, entry in entries.items():
        reasons, is_named = entry["traces_left_out"], view in named
        if not (entry["rows"] or is_named or trains_nothing or faults_among(reasons)):
            shown.empty.append(view)
            continue
        shown.entries[view] = entry
        # A further default view adds something only if the logs held tokens for it, which it lost for other reasons.
        adds_something = not explained or (_lost_tokens(entry) and reasons not in explained)
        if not entry["rows"] and (is_named or adds_something):
            explained.append(reasons)
            causes = f"Traces left out: {listed_reasons(reasons)}" if reasons else "The logs hold no traces"
            shown.warnings.append(f"the view {view} is empty. {causes}")
    return shown


def _lost_tokens(entry: ViewEntry) -> bool:
    return any(source["tokens_lost"] for source in entry.get("sources", {}).values())
