"""Leave out the default views and exports that have no rows, and say why a view that stays is empty."""

from collections.abc import Mapping
from typing import NamedTuple

from tracemill.folder.manifest import ViewEntry
from tracemill.options import EXPORTS, Options
from tracemill.options.building import DEFAULT_EXPORTS
from tracemill.pipeline.export.stage import Exports
from tracemill.pipeline.select.filters import NO_REPLY
from tracemill.views.counts import faults_among, listed_reasons


class Shown(NamedTuple):
    """What the manifest says of the views."""

    entries: dict[str, ViewEntry]
    # The default views that were made and had no rows.
    empty: list[str]
    warnings: list[str]


def without_empty_exports(exports: Exports, options: Options) -> Exports:
    """Returns the exports that have rows or were asked for by name."""
    unasked = {EXPORTS[name].path() for name in DEFAULT_EXPORTS if name not in options.exports}
    empty = {path for path, entry in exports.entries.items() if path in unasked and not entry["rows"]}
    return exports._replace(
        files={path: blob for path, blob in exports.files.items() if path not in empty},
        entries={path: entry for path, entry in exports.entries.items() if path not in empty},
    )


def shown_views(entries: Mapping[str, ViewEntry], exports: Exports, options: Options) -> Shown:
    """Chooses the views that the folder speaks of, and warns of each of those that is empty.

    Most logs leave some default view empty as a matter of course. That is worth a word only if the build trains
    nothing at all, or if a fault emptied the view.
    """
    has_replies = any(entry["traces_left_out"].keys() - {NO_REPLY} for entry in entries.values())
    # Logs of wall times or ideas alone are built for their exports.
    is_for_exports = not has_replies and any(entry["rows"] for entry in exports.entries.values())
    trains_nothing = not is_for_exports and not any(entry["rows"] for entry in entries.values())

    shown, explained = Shown({}, [], []), list[dict[str, int]]()
    for view, entry in entries.items():
        reasons, is_named = entry["traces_left_out"], view in options.named_views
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
