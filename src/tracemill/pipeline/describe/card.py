"""Writes the dataset card. Its header is what makes `load_dataset(folder, view)` work."""

import math
from collections.abc import Mapping
from typing import Any

import yaml

from tracemill.folder.manifest import Manifest, SourceEntry, ViewEntry
from tracemill.folder.schema.columns import description_of
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.folder.shards import view_files
from tracemill.model.escaping import markdown_table
from tracemill.model.ids import stable_id
from tracemill.options import EXPORTS, VIEWS
from tracemill.storage.blobs import Blob
from tracemill.views.counts import summed

KEPT = ["View", "Source", "Rows", "Share of rows", "Trained tokens", "Share of trained tokens", "Tokens lost"]
LOST = ["View", "Source", "Lost because", "Tokens", "Share of the source's tokens"]
_SOURCES_SHOWN = 20
Rows = list[tuple[str, ...]]


def card(manifest: Manifest, files: Mapping[str, Blob]) -> str:
    """Returns the card of a built folder. A release makes its own from the same sections."""
    sections = [
        front_matter(manifest, files, {}),
        "# Training data built by tracemill",
        "**This folder is not redacted.** It may hold keys, names and paths from the logs. "
        "Make a folder to publish with `tracemill release`.",
        *usage_sections(manifest, files),
        *token_sections(manifest["views"]),
        "`tables/` holds everything that was read, and `summary.md` says what each view left out.",
    ]
    return "\n\n".join(sections) + "\n"


def front_matter(manifest: Manifest, files: Mapping[str, Blob], metadata: Mapping[str, Any]) -> str:
    """Returns the card's YAML header, with a config for each view that has rows."""
    configs: list[dict[str, Any]] = []
    for view, entry in manifest["views"].items():
        if not entry["rows"]:
            continue
        # `datasets` caches by this header and not by the files, so the description holds a digest of them.
        digest = stable_id({path: blob.sha256 for path, blob in view_files(files, view).items()})
        data_files = [{"split": split, "path": f"data/{view}/{split}-*.parquet"} for split in entry["rows"]]
        default = {} if configs else {"default": True}
        configs.append({"config_name": view, **default, "description": f"build {digest}", "data_files": data_files})
    header = {"tags": ["tracemill"], **metadata}
    if configs:
        header["configs"] = configs
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---"


def usage_sections(manifest: Manifest, files: Mapping[str, Blob]) -> list[str]:
    """Returns the sections on how to load each view, how long its rows are and how to train on it."""
    views = {view: entry for view, entry in manifest["views"].items() if entry["rows"]}
    if not views:
        return ["No view has rows."]
    first = next(iter(views))
    splits = views[first]["rows"]
    split = "train" if "train" in splits else next(iter(splits))
    sections = [
        f'```python\nfrom datasets import load_dataset\n\ndata = load_dataset(FOLDER, "{first}", split="{split}")\n```',
        "This needs `datasets` 4.7 or later.",
    ]
    for view, entry in views.items():
        rows = ", ".join(f"{count} in `{name}`" for name, count in entry["rows"].items())
        sections += [f"## {view}", f"{description_of(VIEW_ROWS[view])} Rows: {rows}."]
        unit, lengths = _lengths(entry)
        if lengths:
            figures = [lengths[name] for name in ("p50", "p90", "p99", "max")]
            sections.append(markdown_table(["Length in", "p50", "p90", "p99", "Longest"], [(unit, *figures)]))
        if trainer := VIEWS[view].trainer:
            sections.append(trainer.format(length=_suggested_length(manifest, view)))
        sections += _export_lines(manifest, view)
    sections.append(
        "TRL's `max_length` defaults to 1024 and drops longer prompts without a warning. The values above cover the "
        "longest row. Estimates err on the long side, and count images as nothing, so add theirs."
    )
    return sections


def _export_lines(manifest: Manifest, view: str) -> list[str]:
    """Returns a line on how to train with each export that was made from this view."""
    length = _suggested_length(manifest, view)
    lines = []
    for export in EXPORTS.values():
        # An export goes on past images through its other view, so it can have rows where its own view has none.
        own = manifest["views"].get(export.view or "")
        source = export.view if own and own["rows"] else export.media_view
        if source == view and export.trainer and manifest["exports"].get(path := export.path(), {}).get("rows"):
            lines.append(f"`{path}` is made from it. " + export.trainer.format(path=f"FOLDER/{path}", length=length))
    return lines


def _lengths(entry: ViewEntry) -> tuple[str, dict[str, int] | None]:
    """Returns the unit and the percentiles of a view's row lengths.

    Text goes by its estimate, since the length that a run recorded counts prompts and images that the row may not hold.
    """
    if estimated := entry.get("estimated_tokens"):
        return "tokens, estimated", estimated
    return "tokens", entry["tokens"]


def _suggested_length(manifest: Manifest, view: str) -> int:
    """Returns a `max_length` that covers the view's longest row."""
    _, lengths = _lengths(manifest["views"][view])
    longest = lengths["max"] if lengths else 0
    length = math.ceil((longest + 1) / 1024) * 1024
    limit: int | None = manifest["options"].get("max_tokens")
    return min(length, limit) if limit else length


def token_rows(views: Mapping[str, ViewEntry]) -> tuple[Rows, Rows]:
    """Returns the rows of two tables of trained tokens by source, which go under the headers `KEPT` and `LOST`."""
    kept: Rows = []
    lost: Rows = []
    for view, entry in views.items():
        sources = _largest_sources(entry.get("sources", {}))
        all_rows = sum(source["rows"] for source in sources.values())
        all_trained = sum(source["trained_tokens"] for source in sources.values())
        for name, source in sources.items():
            rows, trained, losses = source["rows"], source["trained_tokens"], source["tokens_lost"]
            missing = sum(losses.values())
            if trained or missing:
                row_cells = f"{rows:,}", _share(rows, all_rows)
                token_cells = f"{trained:,}", _share(trained, all_trained), f"{missing:,}"
                kept.append((view, name, *row_cells, *token_cells))
            for reason, tokens in sorted(losses.items(), key=lambda item: (-item[1], item[0])):
                lost.append((view, name, reason, f"{tokens:,}", _share(tokens, trained + missing)))
    return kept, lost


def token_sections(views: Mapping[str, ViewEntry]) -> list[str]:
    """Returns the section on trained tokens, which the summary has too."""
    kept, lost = token_rows(views)
    note = "Text is counted with `--tokenizer` if one was given, and else at four characters a token."
    tables = [markdown_table(header, rows) for header, rows in ((KEPT, kept), (LOST, lost)) if rows]
    return ["## Trained tokens", *tables, note] if kept else []


def _largest_sources(sources: Mapping[str, SourceEntry]) -> dict[str, SourceEntry]:
    """Returns the largest sources and one sum of the rest, since a shell's glob makes each file a source."""
    names = sorted(sources, key=lambda name: (-sources[name]["trained_tokens"], name))
    shown = {name: sources[name] for name in names[:_SOURCES_SHOWN]}
    if rest := names[_SOURCES_SHOWN:]:
        shown[f"{len(rest)} more"] = summed([sources[name] for name in rest])
    return shown


def _share(part: int, whole: int) -> str:
    return f"{part / (whole or 1):.1%}"
