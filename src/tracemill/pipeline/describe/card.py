"""The dataset card. Its header is what makes `load_dataset(folder, view)` work."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tracemill.folder.manifest import Manifest, SourceEntry, ViewEntry
from tracemill.folder.schema.columns import description_of
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.folder.shards import view_files
from tracemill.model.escaping import markdown_table
from tracemill.model.ids import stable_id
from tracemill.options import EXPORTS, VIEWS
from tracemill.storage.blobs import Blob
from tracemill.views.counts import summed


def card(manifest: Manifest, files: Mapping[str, Blob]) -> str:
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
    """`datasets` caches by this header and not by the files, so each description holds a digest of them."""
    lines = [f"{key}: {_yaml(value)}" for key, value in {"tags": ["tracemill"], **metadata}.items()]
    configs = {
        view: {split: f"data/{view}/{split}-*.parquet" for split in entry["rows"]}
        for view, entry in manifest["views"].items()
        if entry["rows"]
    }
    if configs:
        lines.append("configs:")
    for number, (view, splits) in enumerate(configs.items()):
        digest = stable_id({path: blob.sha256 for path, blob in view_files(files, view).items()})
        lines += [f"- config_name: {view}", *(["  default: true"] if number == 0 else [])]
        lines += [f"  description: build {digest}", "  data_files:"]
        lines += [f"  - {{split: {json.dumps(split)}, path: {json.dumps(path)}}}" for split, path in splits.items()]
    return "\n".join(["---", *lines, "---"])


def _yaml(value: object) -> str:
    """JSON is YAML, except that it spells an emoji as two surrogates, which libyaml refuses."""
    return re.sub("[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", json.dumps(value, ensure_ascii=False))


def usage_sections(manifest: Manifest, files: Mapping[str, Blob]) -> list[str]:
    """How to load each view that has rows, how long its rows are and how to train on it."""
    views = {view: entry for view, entry in manifest["views"].items() if entry["rows"]}
    if not views:
        return ["No view has rows."]
    first, splits = next((view, entry["rows"]) for view, entry in views.items())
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
        "longest row. Estimates err on the long side, and count images as nothing."
    )
    return sections


def _export_lines(manifest: Manifest, view: str) -> list[str]:
    length = _suggested_length(manifest, view)
    lines = []
    for export in EXPORTS.values():
        if export.view == view and export.trainer and manifest["exports"].get(path := export.path(), {}).get("rows"):
            lines.append(f"`{path}` is made from it. " + export.trainer.format(path=f"FOLDER/{path}", length=length))
    return lines


def _lengths(entry: ViewEntry) -> tuple[str, dict[str, int] | None]:
    """Text goes by its estimate: the length that a run recorded counts prompts and images that the row may not hold."""
    if estimated := entry.get("estimated_tokens"):
        return "tokens, estimated", estimated
    return "tokens", entry["tokens"]


def _suggested_length(manifest: Manifest, view: str) -> int:
    """Rows are within `--max-tokens`, until a release puts in its placeholders."""
    _, lengths = _lengths(manifest["views"][view])
    length = -(-((lengths["max"] if lengths else 0) + 1) // 1024) * 1024
    limit: int | None = manifest["options"].get("max_tokens")
    return min(length, limit) if limit and manifest["kind"] != "release" else length


KEPT = ["View", "Source", "Rows", "Share of rows", "Trained tokens", "Share of trained tokens", "Tokens lost"]
LOST = ["View", "Source", "Lost because", "Tokens", "Share of the source's tokens"]
_SOURCES_SHOWN = 20

Rows = list[tuple[str, ...]]


def token_rows(views: Mapping[str, ViewEntry]) -> tuple[Rows, Rows]:
    """Under the headers `KEPT` and `LOST`."""
    kept: Rows = []
    lost: Rows = []
    for view, entry in views.items():
        sources = _largest(entry.get("sources", {}))
        rows, trained = (sum(source[key] for source in sources.values()) for key in ("rows", "trained_tokens"))
        for name, source in sources.items():
            missing, own = sum(source["tokens_lost"].values()), source["trained_tokens"]
            if own or missing:
                shares = _share(source["rows"], rows), _share(own, trained)
                kept.append((view, name, f"{source['rows']:,}", shares[0], f"{own:,}", shares[1], f"{missing:,}"))
            for reason, tokens in sorted(source["tokens_lost"].items(), key=lambda item: (-item[1], item[0])):
                lost.append((view, name, reason, f"{tokens:,}", _share(tokens, own + missing)))
    return kept, lost


def token_sections(views: Mapping[str, ViewEntry]) -> list[str]:
    kept, lost = token_rows(views)
    note = "Text is counted with `--tokenizer` if one was given, and else at four characters a token."
    tables = [markdown_table(header, rows) for header, rows in ((KEPT, kept), (LOST, lost)) if rows]
    return ["## Trained tokens", *tables, note] if kept else []


def _largest(sources: Mapping[str, SourceEntry]) -> dict[str, SourceEntry]:
    """A shell's glob makes each file a source, so the smallest are summed."""
    names = sorted(sources, key=lambda name: (-sources[name]["trained_tokens"], name))
    shown, rest = {name: sources[name] for name in names[:_SOURCES_SHOWN]}, [sources[n] for n in names[_SOURCES_SHOWN:]]
    if rest:
        shown[f"{len(rest)} more"] = summed(rest)
    return shown


def _share(part: int, whole: int) -> str:
    return f"{part / (whole or 1):.1%}"
