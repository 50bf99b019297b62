"""Trained tokens kept and lost, by source and by reason, as the summary, the card and the report give them."""

from collections.abc import Mapping

from tracemill.folder.manifest import SourceEntry, ViewEntry
from tracemill.model.escaping import markdown_table
from tracemill.views.counts import summed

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
